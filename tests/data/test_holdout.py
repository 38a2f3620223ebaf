import json

import pytest

from gold.cli import main
from gold.data.holdout import Prompts, trained_on
from gold.options.data import ColumnOptions
from gold.training.preparation import Preparation
from support import Recording, chat, demo_rows

ROWS = [{"question": f"Q{number % 20}", "answer": str(number)} for number in range(40)]


def split(rows, size):
    held = Prompts(rows, ColumnOptions()).hold_out(size)
    return [row for number, row in enumerate(rows) if number not in held.numbers], list(held.of(rows))


def questions(rows):
    return {row.get("question") for row in rows}


def conversation(*texts):
    roles = ["user", "assistant"] * len(texts)
    return {"messages": [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]}


@pytest.mark.parametrize("size", [0.2, 4])
def test_no_prompt_is_on_both_sides_whatever_the_order(size):
    kept, held = split([*ROWS, {"note": "unusable"}], size)
    assert (len(kept), len(held)) == (33, 8)
    assert questions(kept).isdisjoint(questions(held))
    assert questions(split(ROWS[::-1], size)[1]) == questions(held)


@pytest.mark.parametrize(
    "form",
    [
        lambda text: {"prompt": text},
        lambda text: {"Prompt": text, "Answer": "A"},
        lambda text: {"instruction": text, "output": "B"},
        lambda text: chat(text, "C"),
    ],
)
def test_the_same_prompts_are_held_out_in_any_form_and_however_often_they_occur(form):
    held = Prompts([form(f"Q{number}") for number in range(20)], ColumnOptions()).hold_out(8)
    assert {f"Q{number}" for number in held.numbers} == questions(split(ROWS, 8)[1])
    assert len(held.numbers) == 8


def test_case_and_spacing_do_not_make_another_prompt():
    rows = [{"prompt": text} for number in range(20) for text in (f"Say {number}", f" say  {number}\n")]
    held = [row["prompt"].split()[-1] for row in split(rows, 4)[1]]
    assert (len(held), len(set(held))) == (8, 4)


def test_distinct_questions_are_picked_as_the_first_version_picked_them():
    first, now = (Prompts(demo_rows(), ColumnOptions(), version).hold_out(0.1) for version in (1, 2))
    assert first.numbers == now.numbers


@pytest.mark.parametrize("first", [1, 2])
def test_the_rows_for_the_turns_of_one_conversation_stay_together(first):
    talks = [[f"{part}{number}" for part in "abcdef"] for number in range(20)]
    rows = [conversation(*talk[: 2 * turns]) for talk in talks for turns in range(first, 4)]
    kept, held = split(rows, 12)
    assert len(held) == 12
    assert not [row for row in held if json.dumps(row["messages"][-1]) in json.dumps(kept)]


def test_a_shared_opening_does_not_hold_out_most_of_the_data():
    few_shot = [conversation("1+1?", "2", f"{number}+1?", "?") for number in range(2, 42)]
    assert len(split(few_shot, 4)[1]) == 4
    others = [chat(f"Q{number}", "A") for number in range(10)]
    assert len(split([chat("1+1?", "2"), *few_shot, *others], 9)[1]) == 9


def test_a_prompt_is_trained_on_also_as_an_earlier_turn():
    rows = [chat("a", "x"), chat("c", "x"), conversation("a", "b", "c", "x"), chat("z", "x")]
    assert trained_on(rows, [conversation("a", "b", "c", "d")], ColumnOptions()) == {0, 2}


def test_evaluation_rows_that_are_trained_on_are_not_scored(make_trainer):
    rows = demo_rows()
    with pytest.warns(UserWarning, match=r"2 of the 5 rows of eval_dataset .* first is eval_dataset\[0\]"):
        leaking = make_trainer(Recording, train_dataset=rows[:8], eval_dataset=rows[6:11])
    clean = make_trainer(train_dataset=rows[:8], eval_dataset=rows[8:11])
    assert leaking.evaluate()["eval_loss"] == clean.evaluate()["eval_loss"]
    with pytest.warns(UserWarning, match="all of eval_dataset is trained on"):
        make_trainer(train_dataset=rows[:8], eval_dataset=rows[:2])


def test_a_run_that_picked_its_rows_in_the_first_way_resumes_with_them(make_trainer, tmp_path, monkeypatch):
    settings = {"train_dataset": ROWS, "dataset_test_size": 8, "save_strategy": "steps", "save_steps": 1}
    with monkeypatch.context() as patch:
        patch.setattr(Preparation.parts, "__defaults__", (None, 1))
        (first := make_trainer(**settings, max_steps=1)).train()
    for path in tmp_path.glob("run/**/gold_run.json"):
        path.write_text(json.dumps({**json.loads(path.read_text()), "held_out": None}))
    resumed = make_trainer(**settings, max_steps=2)
    assert len(resumed.eval_dataset) == 16
    resumed.train(resume_from_checkpoint=True)
    assert list(resumed.eval_dataset) == list(first.eval_dataset)
    assert len(resumed.eval_dataset) == 8


def test_something_must_be_left_to_train_on():
    with pytest.raises(ValueError, match="leaves none of the 40 rows"):
        split(ROWS, 40)


@pytest.mark.parametrize("streaming", [[], ["--dataset_streaming"]])
def test_gold_eval_scores_only_what_the_run_held_out(student, teacher, tmp_path, streaming):
    """The run has more prompts than the file that is scored, so the same size would pick others there."""
    rows = [{"question": f"Q{number}", "answer": "A"} for number in range(60)]
    for name, part in (("all", rows), ("half", rows[:30])):
        (tmp_path / f"{name}.jsonl").write_text("\n".join(map(json.dumps, part)))
    flags = [f"--model_name_or_path={student}", f"--teacher_model_name_or_path={teacher}", "--max_steps=1"]
    flags += [f"--dataset_name={tmp_path}/all.jsonl", f"--output_dir={tmp_path}/run", *streaming]
    assert main(["train", *flags, "--max_completion_length=2"]) == 0
    scoring = [
        f"--dataset_name={tmp_path}/half.jsonl",
        f"--output_dir={tmp_path}/run",
        "--dataset_test_size=6",
    ]
    assert main(["eval", "--model", student, f"{tmp_path}/run", *scoring, "--max_completion_length=2"]) == 0

    def prompts(name):
        lines = (tmp_path / "run" / name).read_text().splitlines()
        return {json.loads(line)["prompt"][0]["content"] for line in lines}

    assert prompts("gold_eval.jsonl") == prompts("gold_answers.jsonl") & questions(rows[:30])
    assert 0 < len(prompts("gold_eval.jsonl")) < 6
