"""A run reads a table's types, outlives a dead link, and never tokenizes a vast row in one piece."""

import functools
import http.server
import json
import re
import threading

import pytest
from datasets import ClassLabel, Dataset
from vision_models import picture, save_vision_model

from gold.cli import main
from gold.data.excerpts import Splitter
from gold.data.sources import open_splits
from gold.options.data import ColumnOptions
from gold.tokens.markup import Markup
from support import Recording, aligner, chat, save_model

pytestmark = pytest.mark.filterwarnings("ignore")


def taught(trainer):
    trainer.train()
    return {
        trainer.processing_class.decode(each.completion, skip_special_tokens=True)
        for each in trainer.samples()
    }


def labelled(**columns):
    table = Dataset.from_dict({"question": ["Q", "R"], **{name: [1, 0] for name in columns}})
    for name, names in columns.items():
        table = table.cast_column(name, ClassLabel(names=names))
    return table


@pytest.mark.parametrize("format", ["torch", "numpy", "pandas"])
@pytest.mark.parametrize("streaming", [False, True])
def test_a_data_sets_format_does_not_change_its_answers(make_trainer, format, streaming):
    for answer in (4.1, {"n": 1}):
        table = Dataset.from_list([{"question": "Q", "answer": answer}] * 2)
        rows = (table.to_iterable_dataset() if streaming else table).with_format(format)
        assert taught(make_trainer(Recording, train_dataset=rows, max_steps=1)) == {json.dumps(answer)}


@pytest.mark.parametrize("streaming", [False, True])
def test_a_data_set_teaches_labels_by_name_and_calls_as_written(make_trainer, streaming):
    calls = [{"name": "f", "arguments": {key: 1}} for key in ("day", "hour")]
    calling = Dataset.from_list(
        [
            {"prompt": chat("Q")["messages"], "completion": [{"role": "assistant", "tool_calls": [call]}]}
            for call in calls
        ]
    )
    for table, expected in (
        (labelled(answer=["ham", "spam"]), {"ham", "spam"}),
        (calling, set(map(json.dumps, calls))),
    ):
        rows = table.to_iterable_dataset() if streaming else table
        trainer = make_trainer(Recording, train_dataset=rows, max_steps=1)
        assert taught(trainer) == expected
        assert trainer.train_dataset is rows


def test_a_store_keeps_a_teachers_name(teacher, tmp_path):
    labelled(teacher_id=["maths", "code"]).to_parquet(tmp_path / "a.parquet")
    flags = [f"--teacher_model_name_or_path={teacher}", f"--dataset_name={tmp_path}/a.parquet"]
    assert not main(["generate", *flags, "--max_completion_length=2", f"--output_dir={tmp_path}/store"])
    rows = open_splits(str(tmp_path / "store"), None, False, "train")["train"]
    assert [row["teacher_id"] for row in rows] == ["code", "maths"]


def test_a_dead_link_costs_its_row_and_no_step_needs_the_server(make_trainer, tmp_path, monkeypatch):
    picture("red").save(tmp_path / "red.png")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    model = save_vision_model(tmp_path, "llava")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        rows = [{**chat("Q", name), "image": f"{url}/{name}.png"} for name in ("red", "gone")]
        options = {"model": model, "teacher_model": model, "uld_crossentropy_weight": 1.0, "max_steps": 1}
        try:
            with pytest.warns(UserWarning, match=r"(?s)1 of 2 rows.*train_dataset\[1\].*404"):
                trainer = make_trainer(Recording, train_dataset=rows, fetch_images=True, **options)
        finally:
            server.shutdown()
    trainer.train()
    ((image,),) = trainer.batches[0]["row_images"].rows
    assert image.tobytes() == picture("red").tobytes()


def test_a_vast_question_is_measured_by_its_ends(make_trainer, monkeypatch):
    sizes, encode = [], Markup.encode
    monkeypatch.setattr(
        Markup, "encode", lambda self, text: sizes.append(len(text)) or encode(self, text[:99])
    )
    make_trainer(train_dataset=[chat("204 zebras " * 800_000, "A")])
    assert 1_000_000 < max(sizes) < 1_100_000


def test_a_book_is_tokenized_in_pieces_and_has_the_same_windows(monkeypatch):
    pair, book = aligner("bytes", "pieces"), {"text": "204 zebras, é.\n" * 30_000}
    split = Splitter(ColumnOptions(), [pair.student, pair.teacher], 512)
    sizes, offsets = [], Markup.offsets
    monkeypatch.setattr(Markup, "offsets", lambda self, text: sizes.append(len(text)) or offsets(self, text))
    windows = split(book)
    assert max(sizes) <= 200_000
    monkeypatch.setattr("gold.data.excerpts._PIECE", re.compile("(?s).+"))
    assert split(book) == windows


def test_gold_align_names_a_row_that_is_too_long(student, teacher, tmp_path, capsys):
    (tmp_path / "a.jsonl").write_text(json.dumps({"text": "a " * 600_000}))
    flags = [f"--student={student}", f"--teacher={teacher}", f"--dataset_name={tmp_path}/a.jsonl"]
    assert main(["align", *flags, "--row=0"])
    assert "limit of 1,000,000 characters" in capsys.readouterr().err


def test_gold_align_refuses_a_text_that_is_too_long(student, teacher, tmp_path, capsys):
    flags = ["align", f"--student={student}", f"--teacher={teacher}", f"--file={tmp_path}/a.txt"]
    for count, more, cause in ((600_000, [], "limit of 1,000,000"), (5000, ["--models"], "reads only")):
        (tmp_path / "a.txt").write_text("é " * count, encoding="utf-8")
        assert main([*flags, *more])
        assert cause in capsys.readouterr().err


def test_a_prompt_past_golds_own_limit_is_said_to_be_so(make_trainer, tmp_path):
    student, teacher = (
        save_model(tmp_path / name, name, max_position_embeddings=2**17) for name in ("bytes", "pieces")
    )
    rows = [chat("🦓" * 9000, "Lost.")]
    with pytest.raises(ValueError, match=r"more than 32,768 tokens.*set a higher max_length"):
        make_trainer(model=student, teacher_model=teacher, train_dataset=rows)


def test_a_late_turn_is_not_taught_without_its_system_turn(make_trainer):
    turns = [{"role": "system", "content": "Be brief."}]
    for question, answer in (("Why?", "So."), ("How?", "Thus."), ("okapi " * 2000, "Far."), ("And?", "No.")):
        turns += chat(question, answer)["messages"]
    rows = [{"messages": turns, "privileged_context": "A hint."}]
    trainer = make_trainer(Recording, train_dataset=rows, use_privileged_context=True)
    assert taught(trainer) == {"So.", "Thus."}


def test_an_answer_is_not_taught_without_its_question(make_trainer):
    long = {"question": "Where?", "context": "okapi " * 2000, "answer": "Lost."}
    rows = [
        long,
        chat("Why?", "So."),
        {"messages": chat("How?", "Thus.")["messages"] + chat(long["context"], "Far.")["messages"]},
    ]
    with pytest.warns(UserWarning, match=r"1 of 3 rows have a prompt that .*train_dataset\[0\]"):
        trainer = make_trainer(Recording, train_dataset=rows)
    assert taught(trainer) == {"So.", "Thus."}
    with pytest.raises(ValueError, match="1 of 1 rows have a prompt that is more than a model can read"):
        make_trainer(train_dataset=[long])
    assert taught(make_trainer(Recording, train_dataset=[long], truncation_mode="keep_start")) == {"Lost."}


def test_a_stream_keeps_its_types_through_map(make_trainer):
    labels = labelled(answer=["ham", "spam"]).to_iterable_dataset()
    objects = Dataset.from_list([{"question": "Q", "answer": {key: 1}} for key in "ab"]).to_iterable_dataset()
    for rows, expected in (
        (labels.map(lambda _: {"note": 1}).take(2), {"ham", "spam"}),
        (labels.map(lambda row: {"answer": "ny"[row["answer"]]}), {"n", "y"}),
        (objects.map(lambda _: {"question": "Why?"}), {'{"a": 1}', '{"b": 1}'}),
    ):
        assert taught(make_trainer(Recording, train_dataset=rows, max_steps=1)) == expected


def test_gold_align_leaves_its_input_as_it_is(student, teacher, tmp_path, capsys):
    text = json.dumps(chat("Q")["messages"])
    (path := tmp_path / "answer.html").write_text(text)
    flags = ["align", f"--student={student}", f"--teacher={teacher}", f"--file={path}"]
    assert main([*flags, "--json"]) == 0
    assert "".join(group["text"] for group in json.loads(capsys.readouterr().out)["groups"]).endswith(text)
    with pytest.raises(SystemExit):
        main([*flags, f"--html={path}"])
    assert path.read_text() == text
