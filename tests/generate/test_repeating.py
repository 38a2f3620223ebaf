"""Repeating `gold generate` after a stop, or after the data, a reward function or the teacher has changed."""

import csv
import importlib
import json
import shutil
import signal
import subprocess
import sys
import threading
import time
from itertools import count
from pathlib import Path

import pyarrow.parquet
import pytest
from datasets import load_dataset
from transformers import AutoTokenizer

from gold.data.sources import open_splits
from gold.tokens.chat import QUESTION

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:.*answers are cut off", "ignore:the store will hold only text"),
    pytest.mark.filterwarnings("ignore:.*cannot be used"),
]
RELEASED = Path(__file__).parents[1] / "release"
UNUSABLE = "?"


class Seller:
    """A chat server that gives a new answer each time, and notes what it has sold."""

    def __init__(self):
        self.sold, self.unpaid, self.refused, self._numbers = [], set(), set(), count()

    def __call__(self, path, body):
        if path == "/v1/models" or body["messages"][0] == QUESTION:
            return None
        prompt = body["messages"][0]["content"]
        if prompt in self.unpaid:
            return 402, "no credit"
        if prompt in self.refused:
            return 413, "too large"
        self.sold.append(prompt)
        return 200, {"choices": [{"message": {"content": f"{prompt}{next(self._numbers)}"}}]}


@pytest.fixture
def seller(served):
    served.card |= {"owned_by": "someone"}
    served.reply, served.fault = "Hi.", Seller()
    return served.fault


@pytest.fixture
def buy(served, seller, generate, monkeypatch):
    """Stores a row for each letter, and returns the letters that the store has, or the exit status."""
    monkeypatch.setattr("gold.generate.job.ROWS_A_SHARD", 3)

    def run(letters, *flags, **more):
        rows = [{"other": 1} if text == UNUSABLE else {"question": text, "label": text} for text in letters]
        rows = [row | more for row in rows]
        rows = generate(
            rows, "--teacher_model_server_url", served.url, "--batch_size", 2, *flags, teacher=None
        )
        if isinstance(rows, int):
            return rows
        answers = [row["messages"][-1]["content"] for row in rows]
        assert len(set(answers)) == len(answers)
        for row, answer in zip(rows, answers, strict=True):
            assert row["messages"][0]["content"] == row["label"] == answer[0] == letters[row["source_row"]]
        return "".join(rows[:]["label"])

    return run


@pytest.mark.parametrize(
    "edited",
    ["ABCDEFGH", "A?CDEFGH", "A?BCDEFG", "XA?BCYDEFGH", "HGFEDCBA", "AA?BCDDEFGHA", "A?BCDEZGH"],
    ids=["the unusable row", "an answered row", "the last row", "insert", "reorder", "duplicate", "mend"],
)
def test_after_a_stop_the_data_may_be_edited_and_each_row_is_bought_once(buy, seller, edited):
    seller.unpaid = {"H"}
    assert buy("A?BCDEFGH") == 1
    seller.unpaid = set()
    wanted = edited.replace(UNUSABLE, "")
    assert buy(edited) == wanted
    assert sorted(seller.sold) == sorted([*wanted, *set("ABCDEFG") - set(wanted)])


def test_a_finished_store_grows_with_its_data_and_is_never_cut_down(buy, seller, tmp_path, capsys):
    assert buy("ABCD") == "ABCD"
    assert buy("EDCBAA") == "EDCBAA"
    assert buy("AB") == 1
    assert "other rows, 4 of which this data lacks" in capsys.readouterr().err
    assert buy("EDCBAA") == "EDCBAA"
    assert sorted(seller.sold) == list("AABCDE")
    assert not (tmp_path / "store/.spare").exists()


def test_the_answer_to_a_deleted_row_is_there_when_the_row_returns(buy, seller, capsys):
    seller.unpaid = {"E"}
    assert buy("ABCDE") == 1
    assert buy("XYZ") == 1
    assert "other rows" in capsys.readouterr().err
    assert buy("AD") == "AD"
    assert buy("ABCD") == "ABCD"
    assert sorted(seller.sold) == list("ABCD")


def test_a_store_with_no_answer_yet_takes_other_settings(buy, seller):
    seller.unpaid = {"A"}
    assert buy("A") == 1
    assert buy("B", "--temperature", 0.5) == "B"


def test_a_mended_reward_function_filters_the_same_answers_again(buy, seller, tmp_path, monkeypatch):
    def judged(body, *flags):
        (tmp_path / "judge.py").write_text(f"import liked\ndef good(label, **_):\n    return {body}\n")
        return buy("ABCDE", "--reward_funcs", f"{tmp_path}/judge.py:good", *flags)

    monkeypatch.setattr(sys, "path", sys.path.copy())
    (tmp_path / "liked.py").write_text("LETTERS = 'E'")
    assert judged("1 / 0") == 1
    assert judged("[text in 'AD' for text in label]") == "AD"
    assert judged("[0 for text in label]") == 1
    assert judged("[text in liked.LETTERS for text in label]") == "E"
    (tmp_path / "liked.py").write_text("LETTERS = 'BCE'")
    importlib.reload(sys.modules["liked"])
    assert judged("[text in liked.LETTERS for text in label]") == "BCE"
    assert judged("[text in liked.LETTERS for text in label]", "--min_reward", 0) == "ABCDE"
    assert sorted(seller.sold) == list("ABCDE")
    assert not (tmp_path / "store/.spare").exists()
    del sys.modules["liked"]


def test_processes_share_the_rows_of_edited_data(buy, seller, served, generate, monkeypatch):
    assert buy("ABCD") == "ABCD"
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "1")
    with monkeypatch.context() as patch:
        # The first process to end leaves no shard to load.
        patch.setattr("datasets.load.load_dataset_builder", lambda *_, **__: sys.exit())
        with pytest.raises(SystemExit):
            buy("XABYCD")
    monkeypatch.setenv("RANK", "0")
    assert buy("XABYCD") == "XABYCD"
    assert sorted(seller.sold) == list("ABCDXY")


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT, signal.SIGTERM], ids=lambda stop: stop.name)
def test_a_stop_in_mid_batch_loses_no_answer(buy, seller, served, tmp_path, stop):
    may_answer = threading.Event()

    def slow(path, body):
        if body and body["messages"][0]["content"] == "C":
            may_answer.wait(120)
            if stop == signal.SIGKILL:
                return 503, ""
        return seller(path, body)

    served.fault = slow
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps({"question": text}) + "\n" for text in "ABC"))
    flags = ["--teacher_model_server_url", served.url, "--max_completion_length", "6"]
    flags += ["--dataset_name", tmp_path / "rows.jsonl", "--output_dir", tmp_path / "store"]
    # A shell starts background jobs with SIGINT ignored.
    program = "import signal, gold.cli; signal.signal(2, signal.default_int_handler); gold.cli.main()"
    with subprocess.Popen([sys.executable, "-c", program, "generate", *flags], stderr=subprocess.PIPE) as run:
        while run.poll() is None and len(list(tmp_path.glob("store/.spare/replies/*.json"))) < 2:
            time.sleep(0.01)
        run.send_signal(stop)
        is_waiting = any(b"Waiting for the answers" in line for line in run.stderr)
        may_answer.set()
        run.communicate()
    assert is_waiting == (stop != signal.SIGKILL)
    served.fault = seller
    assert buy("ABC") == "ABC"
    assert sorted(seller.sold) == list("ABC")


def test_a_store_does_not_go_on_with_a_teacher_that_has_changed(generate, teacher, tmp_path, capsys):
    own, rows = shutil.copytree(teacher, tmp_path / "own"), [{"question": "Why?"}]

    def refusal(*flags):
        assert generate(rows, *flags, teacher=own) == 1
        shutil.copytree(teacher, own, dirs_exist_ok=True)
        return capsys.readouterr().err

    first = generate(rows, teacher=own)[:]
    assert "dtype was float32, not bfloat16" in refusal("--dtype", "bfloat16")
    assert "teacher_model_init_kwargs" in refusal("--teacher_model_init_kwargs", '{"rms_norm_eps": 0.5}')
    tokens = AutoTokenizer.from_pretrained(own)
    tokens.chat_template = "Be brief. " + tokens.chat_template
    tokens.save_pretrained(own)
    assert "chat template" in refusal()
    config = json.loads((own / "config.json").read_text())
    (own / "config.json").write_text(json.dumps(config | {"rms_norm_eps": 0.5}))
    assert "model files" in refusal()
    assert generate(rows, "--dtype", "float32", teacher=own.rename(tmp_path / "moved"))[:] == first


def test_a_released_store_goes_on_with_the_answers_that_it_has(generate, tmp_path, monkeypatch):
    """Its rows have no keys. It is put back to where it had written five of them."""
    store = shutil.copytree(RELEASED / "85e923d/store", tmp_path / "store")
    (shard,) = (store / "data").iterdir()
    released = pyarrow.parquet.read_table(shard)
    (store / ".parts" / shard.stem).mkdir(parents=True)
    pyarrow.parquet.write_table(released.slice(0, 5), store / ".parts" / shard.stem / "part.parquet")
    shard.unlink()
    with (RELEASED / "85e923d/sheet.csv").open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file))[1:]
    monkeypatch.chdir(RELEASED / "7dc3c8b")
    flags = ["--seq_kd", "--chat_prompts", "false", "--teacher_top_k", 4]
    written = generate(rows, *flags, teacher=Path("teacher").resolve())[:]
    assert all(
        written[name] == released[name].to_pylist()[1:] for name in ("prompt", "completion", "top_ids")
    )
    # The release knew its teacher by a relative path.
    is_released = [json.loads(text)["name"] == "teacher" for text in written["teacher_info"]]
    assert is_released == [True] * 4 + [False] * 7


def test_a_command_that_is_running_already_is_refused(buy, seller, served, capsys):
    statuses = []

    def start_another(path, body):
        if seller.sold and not statuses:
            statuses.append("started")
            statuses.append(buy("ABC"))
        return seller(path, body)

    served.fault = start_another
    assert buy("ABC", "--batch_size", 1) == "ABC"
    assert statuses == ["started", 1]
    assert "another `gold generate` is writing" in capsys.readouterr().err
    assert seller.sold == list("ABC")


def test_a_helper_that_a_reward_imports_late_counts_as_its_code(buy, seller, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    (tmp_path / "late").mkdir()
    (tmp_path / "judge.py").write_text(
        "def good(label, **_):\n    from late import key\n    return [text in key.LETTERS for text in label]"
    )
    for letters in ("A", "BC"):
        (tmp_path / "late/key.py").write_text(f"LETTERS = {letters!r}")
        assert buy("ABC", "--reward_funcs", f"{tmp_path}/judge.py:good") == letters
        del sys.modules["late"], sys.modules["late.key"]


def test_a_store_does_not_go_on_with_other_stop_tokens(generate, teacher, tmp_path, capsys):
    own, rows = shutil.copytree(teacher, tmp_path / "own"), [{"question": "Why?"}]
    generate(rows, teacher=own)
    config = json.loads((own / "generation_config.json").read_text())
    (own / "generation_config.json").write_text(
        json.dumps(config | {"eos_token_id": [config["eos_token_id"], 99]})
    )
    assert generate(rows, teacher=own) == 1
    assert "a teacher that stopped at the ids" in capsys.readouterr().err


def test_another_model_under_llama_cpps_alias_is_another_teacher(buy, served, capsys):
    served.card |= {"meta": {"size": 100}}
    assert buy("A") == "A"
    served.card |= {"meta": {"size": 200}}
    assert buy("AB") == 1
    assert "size on the server was 100, not 200" in capsys.readouterr().err


def test_a_store_that_is_copied_over_its_earlier_self_has_each_row_once(buy, tmp_path):
    buy("ABC")
    copy = shutil.copytree(tmp_path / "store", tmp_path / "copy")
    buy("ABCDE")
    shutil.copytree(tmp_path / "store", copy, dirs_exist_ok=True)
    with pytest.warns(UserWarning, match="leaves out train-00000-of-00001.parquet"):
        rows = open_splits(str(copy), None, False, "train")["train"]
    assert [row["label"] for row in rows] == list("ABCDE")


@pytest.mark.parametrize("made", ["partial(maker.among, letters={!r})", "maker.make({!r})"])
def test_a_reward_that_is_made_elsewhere_is_known_by_its_own_file(buy, tmp_path, monkeypatch, made):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    (tmp_path / "maker.py").write_text(
        "def among(label, letters, **_):\n    return [text in letters for text in label]\n"
        "def make(letters):\n    return lambda label, **_: among(label, letters)"
    )
    for letters in ("A", "BC"):
        (tmp_path / "judge.py").write_text(
            f"import maker\nfrom functools import partial\ngood = {made.format(letters)}"
        )
        assert buy("ABC", "--reward_funcs", f"{tmp_path}/judge.py:good") == letters
    del sys.modules["maker"]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda rows: rows.slice(1), "1 rows removed"),
        (lambda rows: rows.append_column("grade", pyarrow.array([5, 4, 3])), "the added columns ['grade']"),
        (
            lambda rows: rows.drop_columns("label").append_column("label", [list("xbc")]),
            "rows that were edited",
        ),
    ],
)
def test_a_store_that_was_curated_is_not_written_anew(buy, seller, tmp_path, capsys, edit, message):
    buy("abc")
    (shard,) = (tmp_path / "store/data").iterdir()
    pyarrow.parquet.write_table(edit(pyarrow.parquet.read_table(shard)), shard)
    curated = shard.read_bytes()
    assert buy("abcd") == 1
    assert message in capsys.readouterr().err
    assert (shard.read_bytes(), sorted(seller.sold)) == (curated, list("abc"))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("is_edited", [False, True])
def test_a_late_row_neither_hides_an_edit_nor_passes_for_one(buy, seller, tmp_path, capsys, is_edited):
    seller.refused = {"b"}
    assert buy("abc", note="") == "ac"
    (shard,) = (tmp_path / "store/data").iterdir()
    if is_edited:
        rows = pyarrow.parquet.read_table(shard)
        place = rows.schema.get_field_index("note")
        pyarrow.parquet.write_table(rows.set_column(place, rows.field(place), [["good", "bad"]]), shard)
    seller.refused = set()
    assert buy("abc", note="") == "abc"
    assert buy("abcd", note="") == (1 if is_edited else "abcd")
    assert ("rows that were edited" in capsys.readouterr().err) == is_edited


def test_a_store_that_was_saved_under_another_name_is_not_bought_again(buy, seller, tmp_path, capsys):
    buy("abcd")
    data = tmp_path / "store/data"
    rows = pyarrow.parquet.read_table(data)
    shutil.rmtree(data)
    data.mkdir()
    pyarrow.parquet.write_table(rows.slice(1), data / "train-00000-of-00001.parquet")
    assert buy("abcde") == 1
    assert "was saved anew" in capsys.readouterr().err
    assert (len(list(data.iterdir())), sorted(seller.sold)) == (1, list("abcd"))


@pytest.mark.filterwarnings("ignore:1 of . rows have no answer")
def test_a_copy_without_spare_work_names_what_it_lacks_and_can_grow(buy, served, seller, tmp_path):
    def refusing(path, body):
        is_refused = path != "/v1/models" and body["messages"][0]["content"] == "b"
        return (422, "not that") if is_refused else seller(path, body)

    served.fault = refusing
    assert buy("abc") == "ac"
    shutil.rmtree(tmp_path / "store/.spare")
    with pytest.warns(UserWarning, match="1 rows got no answer earlier"):
        assert buy("abc") == "ac"
    assert buy("abcd") == "acd"


def test_rows_that_were_removed_before_a_repeat_stay_removed(buy, tmp_path, capsys):
    buy("abc")
    path, (shard,) = tmp_path / "store/gold_store.json", (tmp_path / "store/data").iterdir()
    path.write_text(
        json.dumps({name: each for name, each in json.loads(path.read_text()).items() if name != "cells"})
    )
    pyarrow.parquet.write_table(pyarrow.parquet.read_table(shard).slice(1), shard)
    assert (buy("abc"), buy("abcd")) == ("bc", 1)
    assert "1 rows removed" in capsys.readouterr().err


def test_an_edited_card_stays(buy, tmp_path):
    buy("ab")
    with (tmp_path / "store/README.md").open("a") as card:
        card.write("Licence: CC0")
    buy("abc")
    assert (tmp_path / "store/README.md").read_text().endswith("Licence: CC0")


def test_a_server_gets_only_the_keys_of_its_api(served, seller, generate):
    sent = []
    served.fault = lambda path, body: sent.append(body) or seller(path, body)
    turn = {"role": "user", "content": "a", "name": "Ann"}
    generate(
        [{"messages": [turn | {"email": "ann@example.com"}]}],
        "--teacher_model_server_url",
        served.url,
        teacher=None,
    )
    assert sent[-1]["messages"] == [turn]


def test_datasets_does_not_take_an_unfinished_store_for_a_whole_one(buy, seller, tmp_path):
    seller.unpaid = {"f"}
    assert buy("abcdef") == 1
    assert list(tmp_path.glob("store/data/*.parquet"))
    with pytest.raises(FileNotFoundError, match="unfinished store, repeat gold generate"):
        load_dataset(str(tmp_path / "store"), cache_dir=tmp_path / "cache")
    seller.unpaid = set()
    assert buy("abcdef") == "abcdef"
