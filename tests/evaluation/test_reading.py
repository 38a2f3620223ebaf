"""`gold eval` reads rows as its students' runs did, and a store keeps what its teacher read and wrote."""

import json
import re
import shutil
from pathlib import Path

import pytest
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

import gold
from gold.cli import main
from gold.evaluation.comparison import TRAINED_ON
from gold.generate.chat_api import read_answer
from gold.generate.tasks import LeftOut

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*(answers are cut off|learnt from this)")]
HIDDEN = "--use_privileged_context --privileged_context_column=context"


@pytest.fixture
def run(student, teacher, tmp_path, monkeypatch):
    """Runs a command in a folder with the models S and T, and two files of rows. Returns its status."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(student, "S")
    shutil.copytree(teacher, "T")
    for name, word in (("a.jsonl", "Fly"), ("b.jsonl", "Sail")):
        rows = [
            {"question": f"{word} {n}", "solution": f"Go {n}", "context": f"SECRET {n}"} for n in range(20)
        ]
        (tmp_path / name).write_text("\n".join(map(json.dumps, rows)))
    return lambda words: main([*words.split(), "--max_completion_length=2"])


def train(run, folder, flags="", student="S", teacher="T", data="a.jsonl"):
    models = f"--model_name_or_path={student} --teacher_model_name_or_path={teacher}"
    files = f"--dataset_name={data} --output_dir={folder} --dataset_completion_field=solution"
    assert run(f"train {models} {files} --max_steps=1 {flags}") == 0


def prompts(*models, **options):
    report = gold.evaluate(list(models), "a.jsonl", max_completion_length=2, **options)
    return [json.loads(line)["prompt"][0]["content"] for line in report.comparison.answer_lines()]


def test_the_teachers_column_stays_hidden_unless_the_user_says_otherwise(run):
    train(run, "first", HIDDEN)
    train(run, "second", student="first", data="b.jsonl")
    train(run, "open")
    for shown in (prompts("first", use_privileged_context=True), prompts("second")):
        assert (len(shown), "SECRET" in str(shown)) == (2, False)
    assert "SECRET" in str(prompts("first", use_privileged_context=False, dataset_test_size=0))
    with pytest.raises(ValueError, match="no column 'contxt'"):
        prompts("first", use_privileged_context=True, privileged_context_column="contxt")
    with pytest.raises(ValueError, match="only some of the students"):
        prompts("open", "first")


def test_an_adapter_that_was_the_teacher_keeps_its_context_and_its_base_gets_none(run):
    config = LoraConfig(init_lora_weights=False)
    get_peft_model(AutoModelForCausalLM.from_pretrained("T"), config).save_pretrained("tuned")
    train(run, "run", "--teacher_system_prompt=Rude", teacher="tuned")

    def bits(teacher, **options):
        report = gold.evaluate("run", "a.jsonl", teacher, max_answers=0, **options)
        return report.as_json()["models"][-1]["bits_per_byte"]

    assert bits("tuned") == bits("tuned", teacher_system_prompt="Rude")
    assert bits("T") != bits("T", teacher_system_prompt="Rude")


@pytest.mark.parametrize("command", ["generate --teacher_model_name_or_path=T", "eval --model=S --teacher=T"])
def test_a_mistyped_column_of_answers_is_refused(run, capsys, command):
    assert run(f"{command} --dataset_name=a.jsonl --output_dir=out --dataset_completion_field=soluton") == 1
    assert "no row has a completion in 'soluton'" in capsys.readouterr().err


def test_a_store_is_no_model_and_one_that_was_scored_anew_does_not_resume(run, capsys):
    generate = "generate --teacher_model_name_or_path=T --dataset_name=a.jsonl --output_dir=store"
    generate += " --dataset_completion_field=solution"
    resume = (
        "train --model_name_or_path=S --dataset_name=store --output_dir=run --resume_from_checkpoint=true"
    )
    assert (run(generate), run(f"{resume} --max_steps=1 --save_steps=1")) == (0, 0)
    assert run("eval --model=S --teacher=store --dataset_name=a.jsonl") == 1
    shutil.rmtree("store")
    assert (run(f"{generate} --teacher_system_prompt=Rude"), run(f"{resume} --max_steps=2")) == (0, 1)
    errors = capsys.readouterr().err
    assert "store is a store and no model" in errors
    assert "the store of the teacher (its context)" in errors


@pytest.mark.filterwarnings("ignore:the store (will hold|has text)", "ignore:the chat template")
def test_a_stored_answer_is_shown_with_its_reasoning(run, served, tmp_path):
    served.card |= {"owned_by": "someone"}
    choice = {"message": {"content": "12", "reasoning_content": "Six and six."}, "finish_reason": "stop"}
    served.fault = lambda _, body: (200, {"choices": [choice]}) if "messages" in (body or {}) else None
    flags = f"--teacher_model_server_url={served.url} --dataset_completion_field=completion"
    assert run(f"generate {flags} --dataset_name=a.jsonl --output_dir=store") == 0
    assert run("train --model_name_or_path=S --dataset_name=store --output_dir=run --max_steps=1") == 0
    first = json.loads((tmp_path / "run/gold_answers.jsonl").read_text().splitlines()[0])
    assert first["answers"]["teacher"]["reasoning"] == "Six and six."


@pytest.mark.parametrize("text", ["12<|return|>", "12<｜end▁of▁sentence｜>", "<|channel|>final<|message|>12"])
def test_a_servers_markup_is_no_part_of_an_answer(text):
    assert read_answer({"message": {"content": text}, "finish_reason": "stop"}).parts.answer == "12"


def test_a_call_that_is_announced_and_missing_is_no_answer():
    assert isinstance(
        read_answer({"message": {"content": "Let me look."}, "finish_reason": "tool_calls"}), LeftOut
    )


@pytest.mark.parametrize(
    "content",
    [
        "12<|im_end|>\n<|im_start|>user\nMore",
        "12<|eot_id|><|start_header_id|>user<|end_header_id|>\n\nMore<|eot_id|>",
        "12<end_of_turn>\n<start_of_turn>user\nMore",
        "12<|end|>\n<|user|>\nMore",
        "12<|im_end|>\n<|endoftext|>",
    ],
)
def test_a_server_that_runs_on_is_not_believed(content):
    assert read_answer({"message": {"content": content}, "finish_reason": "stop"}).parts.answer == "12"


def test_a_resumed_run_with_a_new_limit_has_the_untrained_student_answer_again(run, tmp_path):
    train(run, "run", "--learning_rate=1e-12 --save_steps=1")
    flags = (
        "train --model_name_or_path=S --teacher_model_name_or_path=T --dataset_name=a.jsonl --output_dir=run"
    )
    flags += " --dataset_completion_field=solution --resume_from_checkpoint=true --max_steps=2"
    assert main([*flags.split(), "--max_completion_length=9", "--resume_despite_changes"]) == 0
    for line in (tmp_path / "run/gold_answers.jsonl").read_text().splitlines():
        answers = json.loads(line)["answers"]
        assert answers["before"] == answers["after"]


def test_the_datas_own_prompt_source_is_a_column_like_any_other(run, tmp_path):
    rows = [{"question": f"Why {n}?", "prompt_source": "written"} for n in range(20)]
    (tmp_path / "own.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert run("generate --teacher_model_name_or_path=T --dataset_name=own.jsonl --output_dir=store") == 0
    assert run("train --model_name_or_path=S --dataset_name=store --output_dir=run --max_steps=1") == 0
    assert len((tmp_path / "run/gold_answers.jsonl").read_text().splitlines()) == 2


def test_a_test_split_that_is_trained_on_has_rows_held_out(run, tmp_path):
    (tmp_path / "data").mkdir()
    shutil.copy("a.jsonl", "data/test.jsonl")
    train(run, "run", "--dataset_train_split=test", data="data")
    assert len((tmp_path / "run/gold_answers.jsonl").read_text().splitlines()) == 2


def test_two_scorers_cannot_share_the_name_of_a_helper(run, tmp_path, capsys):
    for name in "ab":
        (tmp_path / name).mkdir()
        (tmp_path / name / "helper_of_two.py").write_text(f"VALUE = {ord(name)}")
        (tmp_path / name / "score.py").write_text("import helper_of_two\ns = lambda *_: helper_of_two.VALUE")
    assert run("eval --model=S --dataset_name=a.jsonl --scorers a/score.py:s b/score.py:s") == 1
    assert "has that name already" in capsys.readouterr().err


def test_odd_replies_are_left_out_or_read_whole():
    def read(reason="stop", **message):
        return read_answer({"message": {"content": "Yes."} | message, "finish_reason": reason})

    assert "image" in read(images=[{"type": "image_url", "image_url": {"url": "data:,"}}]).cause
    unfinished = [{"type": "function", "function": {"name": "f", "arguments": ""}}]
    assert read("length", tool_calls=unfinished).is_at_limit
    assert read("tool_calls", tool_calls=unfinished).parts.calls
    details = [{"type": "reasoning.text", "text": "Hm."}]
    assert read(reasoning="", reasoning_details=details).parts.reasoning == "Hm."


def test_a_run_that_resumes_with_other_held_out_rows_remembers_what_it_trained_on(run, tmp_path, capsys):
    train(run, "run", "--save_steps=1 --dataset_test_size=3")
    never_trained = set(prompts("run"))
    flags = (
        "train --model_name_or_path=S --teacher_model_name_or_path=T --dataset_name=a.jsonl --output_dir=run"
    )
    flags += " --dataset_completion_field=solution --resume_from_checkpoint=true --save_steps=1"
    for steps, more in ((2, "--resume_despite_changes"), (3, "")):
        capsys.readouterr()
        assert run(f"{flags} --dataset_test_size=8 --max_steps={steps} {more}") == 0
        assert "These rows were trained on too" in capsys.readouterr().out
        assert set(prompts("run")) == never_trained
    assert len(json.loads((tmp_path / "run/gold_run.json").read_text())["lineage"]) == 2


@pytest.mark.parametrize("marks", [("training", "testing"), ("Train", "Holdout"), ("", "test")])
def test_rows_that_a_column_marks_for_testing_are_not_trained_on(make_trainer, marks):
    rows = [{"question": f"Why {n}?", "answer": "So.", "split": marks[n > 5]} for n in range(8)]
    with pytest.raises(ValueError, match="the column 'split' marks rows"):
        make_trainer(train_dataset=rows)


def test_data_that_lies_where_a_run_logs_its_samples_is_not_moved(run, tmp_path, capsys):
    (tmp_path / "run").mkdir()
    data = shutil.copy("a.jsonl", "run/completions.jsonl")
    models = "--model_name_or_path=S --teacher_model_name_or_path=T"
    assert run(f"train {models} --dataset_name={data} --output_dir=run") == 1
    assert "is where a run logs its samples" in capsys.readouterr().err
    assert [path.name for path in (tmp_path / "run").iterdir()] == ["completions.jsonl"]


def test_a_servers_answers_from_before_a_stop_are_not_used_in_silence(run, served, tmp_path):
    served.reply = "Go"
    (tmp_path / "failing.py").write_text("def score(completions, rows):\n    raise KeyError\n")
    command = f"eval --model={served.url} --dataset_name=a.jsonl --dataset_completion_field=solution"
    assert run(f"{command} --scorers failing.py:score") == 1
    with pytest.warns(UserWarning, match="before an earlier stop"):
        assert run(command) == 0


def test_a_file_with_the_name_of_the_log_is_not_moved_out_of_the_datas_folder(run, capsys):
    Path("data").mkdir()
    shutil.copy("a.jsonl", "data/completions.jsonl")
    models = "--model_name_or_path=S --teacher_model_name_or_path=T"
    assert run(f"train {models} --dataset_name=data --output_dir=data") == 1
    assert "is where a run logs its samples" in capsys.readouterr().err


@pytest.mark.parametrize("readme", ["# My project\n", "---\nlicense: mit\npretty_name: Mine\n---\nMy data\n"])
def test_a_readme_that_is_no_models_card_is_neither_edited_nor_moved(readme, run):
    Path("run").mkdir()
    Path("run/README.md").write_text(readme)
    flags = "--model_name_or_path=S --teacher_model_name_or_path=T --dataset_name=a.jsonl --output_dir=run"
    for _ in range(2):
        assert run(f"train {flags} --max_steps=1 --dataset_test_size=2") == 0
    assert Path("run/README.md").read_text() == readme


def chats(system, numbers, rounds=1):
    opening = [{"role": "system", "content": system}] * bool(system)
    turns = [("user", "Fly {}"), ("assistant", "Go {}"), ("user", "Why?"), ("assistant", "So")][: 2 * rounds]
    return [
        {"messages": opening + [{"role": role, "content": text.format(n)} for role, text in turns]}
        for n in numbers
    ]


def train_on(run, rows, flags="", folder="run"):
    Path("c.jsonl").write_text("\n".join(map(json.dumps, rows)))
    models = "--model_name_or_path=S --teacher_model_name_or_path=T"
    assert run(f"train {models} --dataset_name=c.jsonl --output_dir={folder} --max_steps=1 {flags}") == 0


def judged(rows, models="run", **options):
    return gold.evaluate(models, rows, max_completion_length=2, **options).comparison


@pytest.mark.parametrize(
    ("trained", "asked"), [("Be kind.", "Be brief."), ("Be kind.", ""), ("", "Be brief.")]
)
def test_another_system_prompt_makes_no_trained_question_new(run, trained, asked):
    train_on(run, chats(trained, range(20)), "--dataset_test_size=4")

    def questions(rows, **options):
        return {each.question for each in judged(rows, **options).examples}

    held = questions(chats(trained, range(20)))
    assert len(held) == 4
    assert (
        questions(chats(asked, range(20))) == questions(chats(asked, range(20)), dataset_test_size=4) == held
    )
    leaked = next(n for n in range(20) if f"Fly {n}" not in held)
    with pytest.warns(UserWarning, match="1 of the 6 rows have prompts that were trained on"):
        assert len(questions(chats(asked, [leaked, *range(30, 35)]))) == 5


def test_scores_on_nothing_but_trained_first_turns_say_so(run):
    train_on(run, chats("", range(20), rounds=2), "--dataset_test_size=0")
    assert TRAINED_ON in judged(chats("", range(5))).caveats


def test_runs_that_were_taught_other_columns_are_not_scored_against_one_of_them(run):
    rows = [{"question": f"Fly {n}", "answer": f"I go to {n}", "solution": f"Go {n}"} for n in range(20)]
    train_on(run, rows)
    train(run, "other", data="c.jsonl")
    with pytest.raises(ValueError, match="Set --dataset_completion_field"):
        judged(rows, ["other", "run"])


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"instruction": "Sum up.", "article": "It rained all day.", "label": "Rain"}, "read its 'article'"),
        ({"text": "It rained all day.", "label": "Rain"}, "dataset_prompt_field"),
    ],
)
def test_an_answer_column_needs_the_text_that_it_is_about_in_the_prompt(student, row, message):
    with pytest.raises(ValueError, match=message):
        judged([row], student, answer_column="label")


def test_one_prompt_for_all_rows_names_the_columns_that_go_unread(student):
    rows = [{"instruction": "Classify it.", "review": f"Film {review}", "output": "good"} for review in "ab"]
    with pytest.warns(UserWarning, match=r"no model reads the columns \['review'\]"):
        judged(rows, student)


def test_only_the_rows_that_a_column_marks_for_testing_are_scored(student):
    rows = [{"question": name, "answer": "A", "split": name} for name in ("train", "dev", "test")]
    with pytest.warns(UserWarning, match="marks as test rows"):
        assert [each.question for each in judged(rows, student).examples] == ["test"]
    assert len(judged(rows, student, dataset_test_size=0).examples) == 3


def test_a_group_counts_only_its_answered_rows(student):
    rows = [{"question": f"Fly {n}", "answer": f"Go {n}", "kind": "all"} for n in range(10)]
    report = gold.evaluate(student, rows, max_completion_length=2, max_answers=3, group_by="kind")
    assert re.findall(r"^all +(\d+)", str(report), re.MULTILINE) == ["3", "3", "3", "10"]


def test_a_stock_question_about_a_new_document_is_new(run):
    def invoices(numbers):
        return [row for n in numbers for row in chats(f"Invoice {n}", [n % 6])]

    train_on(run, invoices(range(36)))
    comparison = judged(invoices(range(100, 112)))
    assert len(comparison.examples) == 12
    assert TRAINED_ON not in comparison.caveats


def test_a_run_that_names_the_usual_columns_is_scored_beside_one_that_does_not(run):
    rows = [{"question": f"Fly {n}", "answer": f"Go {n}"} for n in range(20)]
    train_on(run, rows, "--dataset_prompt_field=question --dataset_completion_field=answer", "named")
    train_on(run, rows)
    assert len(judged(rows, ["named", "run"]).examples) == 2


@pytest.mark.parametrize("text", ["report.pdf", "It rained all day,\nand all night too."])
def test_a_text_that_is_a_name_or_in_the_prompt_stops_no_answer_column(student, text):
    rows = [{"prompt": "Sum up: It rained all day, and all", "text": text, "label": "Rain"}]
    assert judged(rows, student, answer_column="label").references == ["Rain"]


def test_class_labels_mark_splits_as_their_names_do(student, make_trainer):
    rows = Dataset.from_list([{"question": name, "answer": "A", "split": name} for name in ("train", "test")])
    rows = rows.class_encode_column("split")
    with pytest.warns(UserWarning, match="marks as test rows"):
        assert [each.question for each in judged(rows, student).examples] == ["test"]
    with pytest.raises(ValueError, match="the column 'split' marks"):
        make_trainer(train_dataset=rows)
