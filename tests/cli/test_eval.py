import json
import re

import pytest
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from gold.cli import main
from gold.data.sources import open_splits
from gold.judging.scorers import exact_match
from support import chat, demo_rows, save_model


def evaluate(capsys, tmp_path, model, rows, *flags):
    Dataset.from_list(rows).to_json(tmp_path / "rows.jsonl")
    capsys.readouterr()
    status = main(["eval", "--model", model, "--dataset_name", str(tmp_path / "rows.jsonl"), *flags])
    output = capsys.readouterr()
    return json.loads(output.out) if status == 0 else output.err


def test_bits_per_byte_are_the_trainers(capsys, tmp_path, make_trainer, student, teacher):
    rows = demo_rows()[:5]
    reported = make_trainer().evaluate(rows)
    for model, name in ((student, "eval_bits_per_byte"), (teacher, "eval_teacher_bits_per_byte")):
        results = evaluate(capsys, tmp_path, model, rows, "--batch_size=2")
        assert results == {
            "rows": 5,
            "bits_per_byte": pytest.approx(reported[name], rel=1e-5),
            "truncation_rate": 0,
        }


def test_exact_match_on_a_student_that_has_learned_its_answers(capsys, tmp_path, make_trainer):
    taught = [{"prompt": "A=", "completion": "It is 12"}, {"prompt": "B=", "completion": "It is 345"}]
    trainer = make_trainer(
        train_dataset=taught,
        chat_prompts=False,
        max_steps=60,
        uld_crossentropy_weight=1.0,
        uld_distillation_weight=0,
    )
    trainer.train()
    trainer.save_model(tmp_path / "taught")
    rows = [{"prompt": "A=", "right": "It is 12"}, {"prompt": "B=", "right": "#### 345"}]
    arguments = (
        capsys,
        tmp_path,
        str(tmp_path / "taught"),
        rows,
        "--answer_column=right",
        "--chat_prompts=false",
    )
    assert evaluate(*arguments) == {"rows": 2, "exact_match": 0.5}
    assert evaluate(*arguments, r"--answer_pattern=\d+") == {"rows": 2, "exact_match": 1.0}


@pytest.mark.parametrize(
    ("completion", "expected", "pattern", "agree"),
    [
        ("it is 7", "12", r"\d+(\.\d+)?", False),
        ("3 or 1.5", "#### 1.5", r"\d+(\.\d+)?", True),
        (" 12", 12.0, None, True),
        ("0", 12.0, r"\d+", False),
        ("none", "none", r"\d+", False),
    ],
)
def test_what_counts_as_a_match(completion, expected, pattern, agree):
    assert exact_match(pattern, completion, str(expected)) == agree


@pytest.fixture(scope="module")
def models(student, teacher, tmp_path_factory):
    return [student, save_model(tmp_path_factory.mktemp("after"), "bytes", seed=3), teacher]


def compare(capsys, tmp_path, models, rows, *flags):
    Dataset.from_list(rows).to_json(tmp_path / "rows.jsonl")
    paths = [f"--dataset_name={tmp_path}/rows.jsonl", f"--output_dir={tmp_path}/out"]
    assert main(["eval", "--model", *models, *paths, "--max_completion_length=6", *flags]) == 0
    lines = (tmp_path / "out/gold_eval.jsonl").read_text("utf-8").split("\n")[:-1]
    return capsys.readouterr().out, list(map(json.loads, lines))


def test_models_stand_side_by_side_with_the_gap_that_was_closed(capsys, tmp_path, models):
    (tmp_path / "own.py").write_text("def size(completions, rows):\n    return list(map(len, completions))")
    flags = "--json", "--scorers", "token_f1", f"{tmp_path}/own.py:size"
    printed, saved = compare(capsys, tmp_path, models, demo_rows()[:3], *flags)
    results = json.loads(printed)["models"]
    for name, result in zip(models, results, strict=True):
        alone = evaluate(capsys, tmp_path, name, demo_rows()[:3])
        assert result["bits_per_byte"] == alone["bits_per_byte"]
        assert result["size"] == pytest.approx(
            sum(len(row["answers"][result["name"]]["answer"]) for row in saved) / 3
        )
    before, after, teacher = (result["bits_per_byte"] for result in results)
    expected = pytest.approx((after - before) / (teacher - before)) if teacher < before else None
    assert results[1]["gap_closed"].get("bits_per_byte") == expected
    assert saved[0]["reference"] == demo_rows()[0]["messages"][-1]["content"]


def test_with_no_answers_the_teachers_are_the_reference(capsys, tmp_path, student, teacher):
    printed, saved = compare(
        capsys, tmp_path, [student, teacher], [chat("Why?"), chat("How?")], "--teacher", teacher
    )
    assert re.search(r"gap closed\nexact +0.000 +1.000 +1.000 +100%\n", printed)
    assert "scored against the teacher's" in printed
    assert all(name in printed for name in ("stop_rate", "answer_length", "repetition"))
    assert [row["reference"] for row in saved] == [
        list(row["answers"].values())[-1]["answer"] for row in saved
    ]


def test_csv_cells_are_text_as_written(tmp_path):
    (tmp_path / "rows.csv").write_text("prompt,answer,weight\nNone,007,2\nNA,1.50,\n")
    assert list(open_splits(str(tmp_path / "rows.csv"), None, False, "test")["test"]) == [
        {"prompt": "None", "answer": "007", "weight": 2.0},
        {"prompt": "NA", "answer": "1.50", "weight": None},
    ]


def test_a_bare_adapter_uses_its_base_models_tokenizer(capsys, tmp_path, student):
    get_peft_model(AutoModelForCausalLM.from_pretrained(student), LoraConfig()).save_pretrained(
        tmp_path / "lora"
    )
    rows = demo_rows()[:1]
    assert evaluate(capsys, tmp_path, str(tmp_path / "lora"), rows) == evaluate(
        capsys, tmp_path, student, rows
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "nothing to score"),
        (["--answer_column=answer"], "row 0: there is no 'answer'"),
        (
            ["--answer_column=messages", "--max_length=64", "--max_completion_length=64"],
            "no room for a prompt",
        ),
        (["--scorers=f1"], "a scorer is one of exact, contains"),
        (["--scorers=missing.py:f"], "cannot load the scorer missing.py:f"),
        (["--answer_pattern=x"], "needs --answer_column"),
        (["--answer_column=answer", "--answer_pattern=("], "malformed"),
    ],
)
def test_mistakes_are_explained(capsys, tmp_path, student, flags, message):
    assert message in evaluate(capsys, tmp_path, student, [chat("Q")], *flags)


def test_data_with_no_test_split_is_scored_on_its_validation_split(capsys, tmp_path, student):
    (folder := tmp_path / "splits").mkdir()
    for split, count in (("train", 3), ("validation", 2)):
        (folder / f"{split}.jsonl").write_text(
            "\n".join(json.dumps(chat(f"Q{n}", "A")) for n in range(count))
        )
    assert main(["eval", "--model", student, "--dataset_name", str(folder)]) == 0
    assert json.loads(capsys.readouterr().out)["rows"] == 2
