"""A sheet of a few dozen rows is judged on the right ones, by the right score, also once it has grown."""

import json
import random
from pathlib import Path

import pytest

import gold
from gold.cli import main
from gold.data.holdout import Prompts, trained_on
from gold.options.data import ColumnOptions

pytestmark = pytest.mark.filterwarnings("ignore")


def tickets(numbers, questions=5):
    return [
        {"system": f"Ticket {n}", "question": f"Is it {kind}?", "answer": ["yes", "no"][(n + kind) % 2]}
        for n in numbers
        for kind in range(questions)
    ]


@pytest.mark.parametrize(("documents", "questions"), [(10, 4), (100, 5)])
def test_every_stock_question_is_taught(documents, questions):
    rows = tickets(range(documents), questions)
    assert len(Prompts(rows, ColumnOptions()).hold_out(4).numbers) == 4


def test_a_question_goes_with_all_its_personas():
    rows = tickets(range(5), questions=30)
    held = Prompts(rows, ColumnOptions()).hold_out(4).numbers
    assert (len(held), len({rows[number]["question"] for number in held})) == (5, 1)
    reworded = [row | {"system": "Be kind."} for row in rows[:8]]
    assert len(trained_on(reworded, rows, ColumnOptions())) == 8


def test_a_new_document_is_no_leak_whatever_its_answer():
    assert not trained_on(tickets(range(8, 12)), tickets(range(8)), ColumnOptions())


@pytest.fixture
def train(student, teacher, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(rows, *flags, folder="run"):
        Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
        models = f"--model_name_or_path={student}", f"--teacher_model_name_or_path={teacher}"
        short = "--max_steps=2", "--max_completion_length=4", "--vary_prompts=0"
        assert (
            main(["train", *models, "--dataset_name=rows.jsonl", f"--output_dir={folder}", *short, *flags])
            == 0
        )

    return run


def trips(count):
    return [{"question": f"Fly {n}", "answer": f"Go {n}"} for n in range(count)]


def scored(*models):
    return gold.evaluate(list(models), "rows.jsonl", max_completion_length=2).comparison


def test_rows_that_were_added_since_are_scored(train):
    train(trips(40), folder="first")
    train(trips(80), folder="second")
    assert len(scored("first").rows) == 4 + 40
    untrained = [{row["question"] for row in scored(name).rows} for name in ("first", "second")]
    assert {row["question"] for row in scored("first", "second").rows} == set.intersection(*untrained)


def test_the_baseline_keeps_the_held_out_rows_of_a_run_whose_sheet_grew(train):
    train(trips(40), "--baseline")
    train(trips(120), "--max_steps=3", "--resume_from_checkpoint", "--resume_despite_changes")
    run, baseline = (json.loads(Path(each, "gold_run.json").read_text()) for each in ("run", "run/_baseline"))
    assert set(run["held_out"]["keys"]) == set(baseline["lineage"][-1]["judged"])
    assert set(run["held_out"]["keys"]).isdisjoint(baseline["lineage"][-1]["trained"])


def test_two_held_out_labels_are_scored_as_the_sheets_labels(train, capsys):
    generator = random.Random(0)
    train([{"question": f"Mail {n}", "answer": generator.choice(["spam", "not spam"])} for n in range(24)])
    assert "\naccuracy" in capsys.readouterr().out
    assert scored("run").main_score == "accuracy"


def test_a_held_out_prompt_that_was_cut_is_named_under_the_table(make_trainer):
    held_out = [*trips(2), {"question": "far " * 200, "answer": "Go"}]
    report = make_trainer(eval_dataset=held_out, max_length=64).write_report()
    assert "1 of these prompts were too long" in str(report)
