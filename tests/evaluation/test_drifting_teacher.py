"""A teacher that follows the student cannot be what the student is scored against."""

import json

import pytest

import gold
from gold.cli import main
from support import tiny_model

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
ROWS = [{"question": f"What is {number} and 1?"} for number in range(24)]
SETTINGS = {
    "teacher_system_prompt": "Be brief.",
    "learning_rate": 0.03,
    "max_steps": 6,
    "max_completion_length": 4,
    "dataset_test_size": 6,
}


def references(path):
    return [json.loads(line)["reference"] for line in path.read_text("utf-8").splitlines()]


def first_teachers_answers(student, run):
    context = {name: SETTINGS[name] for name in ("teacher_system_prompt", "max_completion_length")}
    return gold.evaluate(run, ROWS, student, **context).comparison.references


@pytest.mark.parametrize("kind", ["live", "ema"])
def test_the_references_are_from_before_training(student, tmp_path, capsys, kind):
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    flags = [f"--model_name_or_path={student}", f"--teacher_model_kind={kind}", "--baseline"]
    flags += [f"--dataset_name={tmp_path}/rows.jsonl", f"--output_dir={tmp_path}/run"]
    flags += [f"--{name}={value}" for name, value in SETTINGS.items()]
    for more in ([], ["--resume_from_checkpoint"]):
        assert main(["train", *flags, *more]) == 0
        assert "its answers are those from before training" in capsys.readouterr().out
        expected = first_teachers_answers(student, tmp_path / "run")
        assert references(tmp_path / "run/gold_answers.jsonl") == expected


def test_a_resumed_runs_scorers_have_the_same_references(student, tmp_path):
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    (tmp_path / "own.py").write_text(
        "def size(_, rows):\n    return [hash(row['reference']) % 99 for row in rows]"
    )
    flags = [
        f"--model_name_or_path={student}",
        "--teacher_model_kind=live",
        "--eval_steps=2",
        "--save_steps=2",
    ]
    flags += [f"--dataset_name={tmp_path}/rows.jsonl", f"--output_dir={tmp_path}/run"]
    flags += [f"--scorers={tmp_path}/own.py:size", *(f"--{name}={value}" for name, value in SETTINGS.items())]
    for more in ([], [f"--resume_from_checkpoint={tmp_path}/run/checkpoint-4"]):
        assert main(["train", *flags, *more]) == 0
    history = json.loads((tmp_path / "run/checkpoint-6/trainer_state.json").read_text())["log_history"]
    sizes = [log["eval_size"] for log in history if "eval_size" in log]
    assert len(sizes) > 3
    assert len(set(sizes)) == 1


def test_a_trainers_report_loads_the_first_student_or_has_no_references(make_trainer, student, tmp_path):
    settings = SETTINGS | {"teacher_model": None, "teacher_model_kind": "live", "train_dataset": ROWS}
    trainer = make_trainer(**settings | {"lmbda": 1.0})
    trainer.train()
    trainer.save_model()
    assert trainer.write_report().comparison.references == first_teachers_answers(student, tmp_path / "run")

    in_memory = {"model": tiny_model("bytes"), "processing_class": trainer.processing_class}
    trainer = make_trainer(**settings | in_memory | {"lmbda": 1.0})
    trainer.train()
    report = trainer.write_report()
    assert set(report.comparison.references) == {None}
    assert "its answers are no reference" in str(report)
