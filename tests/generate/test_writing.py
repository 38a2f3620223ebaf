"""`gold generate` with a teacher in the process, and the folder that it leaves."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time

import pytest
import torch
from datasets import ClassLabel, Dataset, DatasetDict, Features, Value, load_dataset
from families import family
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, GenerationConfig
from vision_models import save_vision_model

from gold.cli import main
from gold.data.encoder import Encoder
from gold.data.rows import read_row
from gold.data.stored import has_added_prompt
from gold.generate import authors, job
from gold.generate.authors import compact, prompt_length, whole_text, windows
from gold.generation.base import Generations
from gold.loss.top_k import TopK
from gold.options.data import ColumnOptions
from gold.tokens.vocabulary import Vocabulary
from support import aligner, chat, save_model, tiny_model, tokenizer

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*answers are cut off")]
PROMPTS = [{"question": f"Name {number} things."} for number in range(7)]


def answers(rows):
    return [row["messages"][-1]["content"] for row in rows]


def test_prompts_are_answered_and_completions_are_kept(generate, teacher, tmp_path, capsys):
    given = [{"question": "Why?", "id": 1, "tags": ["a"]}, {"question": "A", "answer": "204 </s>", "id": 2.5}]
    rows = generate(given, "--teacher_top_k", 5)
    model, tokens = AutoModelForCausalLM.from_pretrained(teacher), tokenizer("pieces")
    prompt = tokens.apply_chat_template(
        chat("Why?")["messages"], add_generation_prompt=True, return_tensors="pt"
    )
    greedy = model.generate(**prompt, max_new_tokens=6)[0, -6:].tolist()
    assert answers(rows) == [aligner("bytes", "pieces").teacher.text(greedy, True), "204 </s>"]
    assert [rows[:][name] for name in ("is_cut_off", "id", "tags")] == [
        [True, False],
        [1, 2.5],
        [["a"], None],
    ]
    assert [row["teacher_input_ids"][-1] == tokens.eos_token_id for row in rows] == [False, True]
    ids, top_ids, top_logprobs = (rows[1][name] for name in ("teacher_input_ids", "top_ids", "top_logprobs"))
    logs = model(torch.tensor([ids])).logits[0, -2].log_softmax(-1)
    assert top_ids[-1] == list(dict.fromkeys([*logs.topk(5).indices.tolist(), ids[-1]]))
    assert top_logprobs[-1] == pytest.approx(logs[top_ids[-1]].tolist(), rel=2**-7)
    assert top_ids[0] is None
    assert json.loads(rows[0]["teacher_info"])["format_version"] == 1
    assert teacher not in (tmp_path / "store/README.md").read_text()
    printed = capsys.readouterr()
    assert "2/2" in printed.err
    assert "Stored 2 rows (1 cut off" in printed.out


def test_sampling_follows_the_teachers_own_settings_and_then_the_flags(generate, teacher, tmp_path):
    shutil.copytree(teacher, warm := tmp_path / "warm")
    GenerationConfig(do_sample=True, temperature=3.0).save_pretrained(warm)

    def run(*flags, **options):
        return answers(generate(PROMPTS[:3], *flags, name=str(len(list(tmp_path.iterdir()))), **options))

    greedy, sampled = run(), run(teacher=warm)
    assert greedy == run("--temperature", 0, teacher=warm) == run("--top_k", 1, teacher=warm)
    assert greedy == run("--top_p", 1e-6) == run("--min_p", 1)
    assert greedy != sampled == run("--temperature", 3) != run("--seed", 1, teacher=warm)
    assert greedy != run("--repetition_penalty", 0.1)


def test_seq_kd_keeps_the_old_answer_beside_the_teachers(generate):
    (row,) = generate(
        [{"prompt": "Count:", "completion": " 204", "weight": 2}], "--seq_kd", "--chat_prompts=false"
    )
    assert (row["source_completion"], row["weight"]) == (" 204", 2)
    assert row["completion"] != " 204"


def test_every_split_is_stored_unless_some_are_named(generate, tmp_path):
    DatasetDict(train=Dataset.from_list(PROMPTS), test=Dataset.from_list(PROMPTS[:2])).save_to_disk(
        tmp_path / "d"
    )
    for name, flags, sizes in (
        ("all", [], {"train": 7, "test": 2}),
        ("one", ["--dataset_splits", "train"], {"train": 7}),
    ):
        generate(tmp_path / "d", *flags, name=name)
        assert load_dataset(str(tmp_path / name), cache_dir=tmp_path / "cache").num_rows == sizes


@pytest.mark.parametrize(
    ("sample", "flags", "turn"),
    [
        ("<think>\nHm.\n</think>\n\nNoon.<|im_end|>", [], {"content": "Noon.", "reasoning_content": "Hm."}),
        ("<think>\nHm.\n</think>\n\nNoon.<|im_end|>", ["--reasoning", "drop"], {"content": "Noon."}),
        ("<think>\nHm, ", [], {"content": "<think>\nHm, "}),
        ('<tool_call>\n{"name": "f", "arguments": {"a": null}}\n</tool_call><|im_end|>', [], {"content": ""}),
    ],
)
def test_a_turn_is_stored_in_parts_and_read_back_as_written(
    generate, tmp_path, monkeypatch, sample, flags, turn
):
    tiny_model("bytes", padding=32).save_pretrained(tmp_path / "thinker")
    (tokens := family("qwen3")).save_pretrained(tmp_path / "thinker")
    monkeypatch.setattr("gold.generation.local.sample", lambda *_: Generations([tokens(sample)["input_ids"]]))
    (row,) = generate(PROMPTS[:1], *flags, teacher=tmp_path / "thinker")
    assert row["messages"][-1].items() >= ({"reasoning_content": None} | turn).items()
    scored = [id for id, entries in zip(row["teacher_input_ids"], row["top_ids"], strict=True) if entries]
    assert tokens.decode(scored) == ("Noon.<|im_end|>" if flags else sample)
    assert not read_row(row, ColumnOptions()).stored.is_edited


def test_processes_share_the_rows_and_a_failure_loses_none(generate, teacher, monkeypatch, tmp_path):
    monkeypatch.setattr(job, "ROWS_A_SHARD", 3)
    whole, write, written = generate(PROMPTS, name="whole"), authors.TokenAuthor.write, []

    def failing(self, examples):
        if len(written) == 2 and os.environ.pop("FAIL", None):
            raise OSError("out of memory")
        written.extend(examples)
        return write(self, examples)

    monkeypatch.setattr(authors.TokenAuthor, "write", failing)
    command = f"generate --dataset_name {tmp_path}/rows.jsonl --output_dir {tmp_path}/store --batch_size 1"
    command += f" --max_completion_length 6 --teacher_model_name_or_path {teacher}"
    os.environ.update(WORLD_SIZE="2", RANK="1")
    assert (main(command.split()), len(written)) == (0, 3)
    written.clear()
    os.environ.update(RANK="0", FAIL="1")
    assert main(command.split()) == 1
    os.environ.update(WORLD_SIZE="1")
    assert generate(PROMPTS, "--batch_size", 4).select_columns(["messages", "source_row"])[:] == {
        "messages": whole[:]["messages"],
        "source_row": list(range(7)),
    }
    assert len(written) == 4
    assert not (tmp_path / "store/.parts").exists()


def test_a_killed_run_ends_as_an_unbroken_one(generate, teacher, tmp_path):
    flags = ["--temperature", "1", "--batch_size", "1"]
    whole = generate(PROMPTS * 8, *flags, name="whole")
    named = ["--teacher_model_name_or_path", teacher, "--dataset_name", tmp_path / "rows.jsonl"]
    command = [sys.executable, "-m", "gold", "generate", *flags, *named, "--max_completion_length", "6"]
    with subprocess.Popen([*command, "--output_dir", tmp_path / "store"]) as process:
        while process.poll() is None and len(list(tmp_path.glob("store/.parts/*/*.parquet"))) < 3:
            time.sleep(0.005)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    assert generate(PROMPTS * 8, *flags)[:] == whole[:]


def test_a_folder_is_never_mixed_or_overwritten(generate, student, tmp_path, capsys):
    first = generate(PROMPTS)[:]
    for arguments, options, message in (
        ([PROMPTS, "--temperature", 1], {}, "temperature=0.0, not 1.0"),
        ([PROMPTS, "--teacher_top_k", 3], {}, "teacher_top_k=32"),
        ([PROMPTS[1:]], {}, "other rows"),
        ([PROMPTS], {"teacher": student}, "another teacher"),
        ([PROMPTS], {"name": "."}, "holds files that are not a store's"),
    ):
        assert generate(*arguments, **options) == 1
        assert message in capsys.readouterr().err
    assert generate(PROMPTS)[:] == first


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--temperature 0 --top_p 0.5", "top_p needs a temperature above 0"),
        ("--vllm_engine_kwargs {}", "vllm_engine_kwargs needs use_vllm"),
        ("--teacher_server_api chat", "needs teacher_model_server_url"),
        ("--teacher_model_init_kwargs 5", "must be a JSON object"),
        ("--max_length 6", "leaves no room for a prompt"),
    ],
)
def test_a_flag_that_cannot_work_is_refused(generate, capsys, flags, message):
    assert generate(PROMPTS, *flags.split()) == 1
    assert message in capsys.readouterr().err


def test_a_prompt_is_never_cut_and_its_row_waits_for_a_higher_max_length(generate, teacher, capsys):
    long = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why so? " * 20}]
    rows = [PROMPTS[0], {"messages": long}, {"messages": [*long, {"role": "assistant", "content": "So."}]}]
    with pytest.warns(
        UserWarning, match=r"(?s)line 2\): its prompt .* max_length is 64.*line 3\): its prompt"
    ):
        assert generate(rows, "--max_length", 64)[:]["source_row"] == [0]
    assert "without 2 that have no answer" in capsys.readouterr().out
    assert generate(rows, "--max_length", 512)[:] == generate(rows, name="fresh")[:]


def test_a_long_answer_is_scored_after_its_whole_prompt(generate, teacher, capsys):
    rows = [chat("Why?", "204 zebras ran far. " * 12)]
    (row,) = generate(rows, "--max_length", 64)
    ids, prompt = row["teacher_input_ids"], row["top_ids"].count(None)
    window = ids[:prompt] + ids[prompt - 64 :]
    logs = AutoModelForCausalLM.from_pretrained(teacher)(torch.tensor([window])).logits[0, -2].log_softmax(-1)
    assert len(ids) > 64
    assert row["top_logprobs"][-1] == pytest.approx(logs[row["top_ids"][-1]].tolist(), rel=2**-7)
    assert generate(rows, "--max_length", 512) == 1, "its scores would be other ones"
    assert "max_length=64" in capsys.readouterr().err


def test_a_vast_row_is_named_and_never_tokenized(generate, monkeypatch):
    encode = Encoder.encode

    def watched(self, example, *more):
        assert len(str(example)) < 1000
        return encode(self, example, *more)

    monkeypatch.setattr(Encoder, "encode", watched)
    rows = [{"text": "a b " * 2_250_000}, {"question": "a b " * 300_000}, PROMPTS[0]]
    with pytest.warns(UserWarning, match=r"(?s)line 1\).*limit of 1,000,000 characters.*line 2\)"):
        assert generate(rows)[:]["source_row"] == [2]


@pytest.mark.parametrize("room", [100, 3000, 10_000, 30_000])
def test_a_full_disk_is_an_error_and_the_command_then_goes_on(generate, tmp_path, capsys, room):
    resource = pytest.importorskip("resource")
    flags = ["--batch_size", 1, "--teacher_top_k", 300, "--max_completion_length", 16]
    whole = generate(PROMPTS, *flags, name="whole")[:]
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    # Python ignores the signal, so a write past this size fails as on a full disk.
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        status = generate(tmp_path / "rows.jsonl", *flags)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert status == 1
    assert f"cannot write {tmp_path / 'store'}" in capsys.readouterr().err
    assert generate(PROMPTS, *flags)[:] == whole


def test_load_dataset_gives_each_store_its_own_rows(generate, tmp_path):
    assert len(generate(PROMPTS[:1], name="x/store")) == 1
    assert len(generate(PROMPTS[:2], name="y/store")) == 2
    shutil.rmtree(tmp_path / "y/store")
    assert generate(PROMPTS[4:6], name="y/store")[0]["messages"][0]["content"] == PROMPTS[4]["question"]


OTHER_COLUMNS = {
    "numbers": [[1, 2, 3], []],
    "nested": [[["a"], []], [[None, "b"]]],
    "same_keys": [{"a": 1, "b": [0.3]}, {"a": 2, "b": []}],
    "other_keys": [{"a": 1}, {"b": None}],
    "mixed": ["[1]", [1]],
    "amount": [14, 2.5],
    "amounts": [[1, 2.5], [3]],
    "vast": [2**60 + 1, 0.5],
    "flag": [True, 1],
    "empty": [{}, {}],
}


def test_other_columns_keep_their_types(generate, tmp_path):
    rows = [PROMPTS[at] | {name: values[at] for name, values in OTHER_COLUMNS.items()} for at in range(2)]
    stored = generate(rows)
    assert all(stored[:][name] == OTHER_COLUMNS[name] for name in ("numbers", "nested", "same_keys"))
    # As reward functions get them, also from a store that was written from this one.
    for store in (stored, generate(tmp_path / "store", name="again")):
        read = [read_row(row, ColumnOptions()).row for row in store]
        assert repr({name: [row[name] for row in read] for name in OTHER_COLUMNS}) == repr(OTHER_COLUMNS)


@pytest.mark.parametrize("room", [1, 2, 9, 30, 500])
@pytest.mark.parametrize(
    "row", [{"messages": chat("Why so? " * 4, "204 zebras " * 5)["messages"] * 2}, {"text": "Once, " * 20}]
)
def test_windows_score_every_token_once_and_keep_the_prompt(row, room):
    encoder = Encoder(Vocabulary("teacher", tokenizer("pieces"), (), None, True))
    example = read_row(row, ColumnOptions())
    text, prompt = whole_text(encoder, example), prompt_length(encoder, example)
    length = prompt + room
    pieces = list(windows(text, length, prompt))
    assert all(piece.ids[:prompt] == text.ids[:prompt] for piece in pieces)
    assert [piece.ids[at] for piece in pieces for at in piece.scored] == [text.ids[at] for at in text.scored]
    assert all(len(piece.ids) <= length and piece.scored[0] > 0 for piece in pieces)


@pytest.mark.parametrize("mass", [0.5, 0.99, 1.0])
def test_fewer_entries_hold_the_mass_and_the_tail_the_rest(mass):
    logits = 4 * torch.randn(200, 50, generator=torch.Generator().manual_seed(0))
    realised = torch.arange(200) % 50
    for own, row, scores in zip(
        realised, logits, compact(TopK.of_logits(logits, realised, 8), mass), strict=True
    ):
        likeliest = row.softmax(-1).topk(8)
        needed = likeliest.indices[likeliest.values.cumsum(0) - likeliest.values < mass + (mass == 1)]
        assert scores.ids == list(dict.fromkeys([*needed.tolist(), own.item()]))
        total = torch.tensor([*scores.log_probabilities, scores.log_tail]).exp().sum()
        assert total == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize("name", ["answer", "Answer"])
def test_a_column_of_answers_keeps_its_name_when_the_teacher_answers_anew(generate, name):
    (row,) = generate([{"question": "Two and two?", name: "four"}], "--seq_kd")
    assert (row[name], row["source_completion"], row["is_by_teacher"]) == ("four", "four", True)


@pytest.mark.filterwarnings("ignore")
def test_a_teacher_is_not_scored_against_its_own_answers_beside_the_datas(
    generate, student, teacher, tmp_path, capsys
):
    generate([{"question": "Why?"}, {"question": "How?", "answer": "So."}])
    command = f"eval --model={student} --teacher={teacher} --dataset_name={tmp_path}/store"
    command += f" --output_dir={tmp_path}/out --dataset_test_split=train --max_completion_length=6"
    assert main(command.split()) == 0
    assert "against the data's, which 1 of them have" in " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize("flags", [[], ["--reasoning", "drop"]])
@pytest.mark.parametrize(
    "answer", ["<think>\nHm.\n</think>\nNoon.", '<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>']
)
def test_a_reward_reads_what_the_teacher_wrote_also_once_it_is_mended(
    generate, tmp_path, monkeypatch, answer, flags
):
    tiny_model("bytes", padding=32).save_pretrained(tmp_path / "thinker")
    (tokens := family("qwen3")).save_pretrained(tmp_path / "thinker")
    answers = [tokens(answer + "<|im_end|>")["input_ids"]]
    (tmp_path / "judge.py").write_text(
        "def first(completions, **_):\n    return [1]\n"
        "def mended(completions, completion_ids, **_):\n"
        f"    return [1 + (completions[0][0]['content'] == {answer!r}) + (completion_ids == {answers})]"
    )
    monkeypatch.setattr("gold.generation.local.sample", lambda *_: Generations([answers.pop()]))
    for name in ("first", "mended"):
        reward = ["--reward_funcs", f"{tmp_path}/judge.py:{name}"]
        (row,) = generate(PROMPTS[:1], *flags, *reward, teacher=tmp_path / "thinker")
    assert row["teacher_reward"] == 3


def test_varied_prompts_stay_marked_when_their_store_is_scored_again(generate, student, tmp_path):
    rows = [{"question": f"Add {number} to {number * number}"} for number in range(12)]
    first = generate(rows, "--varied_prompts", 5)
    second = generate(tmp_path / "store", name="again", teacher=student)
    assert sum(map(has_added_prompt, second)) == sum(map(has_added_prompt, first)) == 5


def test_one_prompt_about_a_column_that_goes_unread_is_refused(generate, capsys):
    rows = [{"prompt": "Sum it up.", "article": f"It rained on day {n}."} for n in range(3)]
    assert generate(rows) == 1
    assert "no model reads the columns ['article']" in capsys.readouterr().err
    assert len(generate(rows, "--dataset_prompt_field", "prompt")) == 3


def test_a_teacher_that_reads_images_is_not_asked_without_them(generate, tmp_path, capsys):
    teacher = save_vision_model(tmp_path, "llava")
    assert generate([{"question": "What is it?", "image_path": "a.png"}], teacher=teacher) == 1
    assert "the teacher would never be shown" in capsys.readouterr().err


def test_a_store_that_went_through_pandas_teaches_the_same(generate, make_trainer):
    rows = generate([{"question": f"Why {n}?"} for n in range(3)])
    first, second = (
        make_trainer(teacher_model=None, train_dataset=each, max_steps=1).train().training_loss
        for each in (rows, rows.to_pandas().to_dict("records"))
    )
    assert first == pytest.approx(second)


def test_a_store_of_raw_prompts_says_so_to_a_student_with_a_template(generate, make_trainer):
    rows = generate([{"prompt": "Why?"}], "--chat_prompts", "false")
    assert "gold generate --chat_prompts" in make_trainer(
        teacher_model=None, train_dataset=rows
    )._run.parts.choices.text().replace("\n", " ")


def test_labels_and_short_floats_stay_numbers(generate, tmp_path):
    features = Features(question=Value("string"), kind=ClassLabel(names=["a", "b"]), score=Value("float32"))
    source = Dataset.from_list([{"question": "Why?", "kind": 1, "score": 0.35}], features)
    source.to_parquet(tmp_path / "rows.parquet")
    (row,) = generate(tmp_path / "rows.parquet")
    assert (row["kind"], row["score"]) == (1, source[0]["score"])


def test_another_models_tokenizer_is_refused_for_the_teacher(generate, student, capsys):
    assert generate(PROMPTS, "--teacher_tokenizer_name_or_path", student) == 1
    assert "is not the tokenizer of the teacher" in capsys.readouterr().err


def test_a_process_that_leaves_the_store_unfinished_says_why(teacher, tmp_path, monkeypatch, capsys):
    (tmp_path / "rows.csv").write_text("prompt\nWhy?\nHow?\n")
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "1")
    command = f"generate --dataset_name {tmp_path}/rows.csv --output_dir {tmp_path}/store"
    assert main(f"{command} --max_completion_length 2 --teacher_model_name_or_path {teacher}".split()) == 0
    assert "Process 1 of WORLD_SIZE=2 has written its share" in capsys.readouterr().out


def test_new_prompts_beside_the_datas_own_answers_are_pointed_out(generate):
    rows = [{"question": f"Add {number} to {number * number}", "answer": "No."} for number in range(12)]
    with pytest.warns(UserWarning, match="rows keep the data's answers.*--seq_kd"):
        generate(rows, "--varied_prompts", 5)


def test_a_store_does_not_pass_for_one_of_its_columns(generate, make_trainer):
    store = generate([{"question": f"Why {n}?", "label": "So."} for n in range(3)])
    with pytest.raises(ValueError, match="and not its column 'label'"):
        make_trainer(train_dataset=store, teacher_model=None, dataset_completion_field="label")


def test_an_adapter_is_named_as_the_teacher_and_not_its_base(generate, make_trainer, teacher, tmp_path):
    lora = LoraConfig(init_lora_weights=False)
    get_peft_model(AutoModelForCausalLM.from_pretrained(teacher), lora).save_pretrained(tmp_path / "tuned")
    generate(PROMPTS, teacher=tmp_path / "tuned")
    make_trainer(teacher_model=str(tmp_path / "tuned")).save_model()
    assert all("`tuned`" in (tmp_path / folder / "README.md").read_text() for folder in ("store", "run"))


def test_a_rotary_teacher_is_not_asked_past_its_trained_length(generate, tmp_path):
    teacher = save_model(tmp_path / "rotary", "bytes", max_position_embeddings=1024)
    rows = [{"question": "Why?"}, {"question": "zq " * 400}]
    with pytest.warns(UserWarning, match="1 of 2 rows have no answer"):
        assert len(generate(rows, teacher=teacher)) == 1
