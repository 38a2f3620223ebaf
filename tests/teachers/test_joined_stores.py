"""`gold train` joins its teachers' stores with the data set, and loses or leaks no row of any."""

import json
from pathlib import Path

import pytest
from datasets import Dataset, DatasetDict

from gold.cli import main
from gold.cli.job import read_job

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:.*(answers are cut off|have test prompts|has varied)"),
]


def questions(word, numbers, **columns):
    return [{"question": f"{word} to gate {n} on day {n + 7}", **columns} for n in numbers]


def save(name, **splits):
    DatasetDict({split: Dataset.from_list(rows) for split, rows in splits.items()}).save_to_disk(name)


def asked(rows):
    return [row.get("question") or row["messages"][0]["content"] for row in rows]


@pytest.fixture
def flags(student, teacher, tmp_path, monkeypatch):
    """Makes a store of the data `source`. Returns the flags of a run with it and a live teacher."""
    monkeypatch.chdir(tmp_path)

    def make(*more):
        files = "--dataset_name=source", "--output_dir=store", "--max_completion_length=2"
        assert not main(["generate", f"--teacher_model_name_or_path={teacher}", *files, *more])
        teachers = json.dumps({"kept": "store", "live": str(teacher)})
        models = f"--model_name_or_path={student}", f"--teacher_model_name_or_path={teachers}"
        return [*models, "--output_dir=run", "--use_cpu"]

    return make


def test_a_split_with_another_name_is_joined_or_refused(flags):
    save("source", train=questions("Fly", range(4)), test=questions("Fly", [4]))
    save("data", train_sft=questions("Sail", range(6)), test_sft=questions("Sail", [6, 7]))
    given = [*flags(), "--dataset_name=data"]
    with pytest.raises(ValueError, match=r"data has no split 'train'.*train_sft"):
        read_job(given, "train")
    job = read_job([*given, "--dataset_train_split=train_sft", "--dataset_test_split=test_sft"], "train")
    assert asked(job.train_dataset) == asked(questions("Sail", range(6)) + questions("Fly", range(4)))
    assert asked(job.eval_dataset) == asked(questions("Sail", [6, 7]) + questions("Fly", [4]))


@pytest.mark.parametrize("has_test_split", [False, True])
def test_no_source_judges_on_prompts_that_a_store_has_varied(flags, has_test_split):
    save("source", train=questions("Fly", range(12)), test=questions("Fly", [12]))
    rows = questions("Fly", range(12)) + questions("Sail", range(12))
    save("data", **{"train": questions("Walk", [1]), "test": rows} if has_test_split else {"train": rows})
    given = [*flags("--varied_prompts=20"), "--dataset_name=data"]
    job = read_job(given + ["--dataset_test_size=10"] * (not has_test_split), "train")
    assert len(job.eval_dataset) > 10
    assert set(asked(job.eval_dataset)).isdisjoint(asked(questions("Fly", range(12))))


def test_a_test_size_is_refused_where_every_source_has_a_test_split(flags):
    for name, word in (("source", "Fly"), ("data", "Sail")):
        save(name, train=questions(word, range(4)), test=questions(word, [4]))
    with pytest.raises(ValueError, match="already does"):
        read_job([*flags(), "--dataset_name=data", "--dataset_test_size=2"], "train")


def test_the_report_rewards_no_row_of_a_store(flags):
    save("source", train=questions("Fly", range(2)), test=questions("Fly", [4]))
    save("data", train=questions("Sail", range(4), result="ab"), test=questions("Sail", [4], result="ab"))
    Path("size.py").write_text("def size(completions, result, **_):\n    return list(map(len, result))\n")
    more = "--reward_funcs=size.py:size --num_generations=2 --max_steps=1 --max_completion_length=2"
    assert not main(["train", *flags(), "--dataset_name=data", *more.split()])
    answers = Path("run/gold_answers.jsonl").read_text().splitlines()
    assert ['"reward": 2.0' in line for line in answers] == [True, False]


def test_the_live_teacher_is_judged_on_the_prompts_that_a_varied_store_held_out(flags):
    save("source", train=questions("Fly", range(20)))
    job = read_job([*flags("--varied_prompts=20"), "--dataset_name=source"], "train")
    assert [row.get("teacher_id") for row in job.eval_dataset] == [None, None, "kept", "kept"]


def test_a_test_split_that_is_trained_on_is_not_replaced(flags):
    save("source", train=questions("Fly", [1]), test=questions("Fly", [2]))
    save("data", validation=questions("Sail", [3]), test=questions("Sail", [4]))
    job = read_job([*flags(), "--dataset_name=data", "--dataset_train_split=test"], "train")
    assert asked(job.train_dataset) == asked(questions("Sail", [4]) + questions("Fly", [2]))
