"""A column of right answers, also of true and false, which in preference data would mark bad rows."""

import json

import pytest

from gold.cli import main
from gold.data.rows import read_row
from gold.evaluation.options import JudgingOptions
from gold.options.data import ColumnOptions


@pytest.mark.filterwarnings("ignore")
def test_rows_are_scored_whether_their_label_is_true_or_false(student, teacher, tmp_path):
    rows = [{"prompt": f"Is {n} even?", "completion": "Hm.", "label": n % 2 == 0} for n in range(12)]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    flags = [f"--dataset_name={tmp_path}/rows.jsonl", f"--output_dir={tmp_path}/out", "--answer_column=label"]
    flags += ["--max_completion_length=2"]

    def references(name):
        return [json.loads(line)["reference"] for line in (tmp_path / "out" / name).read_bytes().splitlines()]

    assert main(["eval", "--model", student, *flags]) == 0
    assert references("gold_eval.jsonl") == ["true", "false"] * 6
    models = [f"--model_name_or_path={student}", f"--teacher_model_name_or_path={teacher}"]
    assert main(["train", *models, *flags, "--dataset_test_size=8", "--max_steps=1"]) == 0
    assert main(["eval", "--model", student, *flags, "--dataset_test_size=8"]) == 0
    assert references("gold_answers.jsonl") == references("gold_eval.jsonl")
    assert len(references("gold_answers.jsonl")) == 8


@pytest.mark.parametrize("blank", [None, "", " "])
def test_a_blank_right_answer_is_no_reference(blank):
    row = {"question": "Why?", "gold": blank}
    with pytest.raises(ValueError, match="there is no 'gold', or it is blank"):
        JudgingOptions(answer_column="gold").reference(row, read_row(row, ColumnOptions()))
