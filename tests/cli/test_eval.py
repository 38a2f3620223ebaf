import json
import re
import shutil
import tracemalloc
from pathlib import Path
from unittest.mock import Mock

import pytest
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from PIL import Image
from transformers import AutoModelForCausalLM, AutoTokenizer

import gold
from gold.cli import main
from gold.data.holdout import trained_on
from gold.data.lineage import lineage_of
from gold.data.rows import read_row
from gold.data.sources import open_splits
from gold.data.stored import TeacherInfo
from gold.evaluation.answers import Answer
from gold.evaluation.comparison import ModelResult, prepare_comparison
from gold.evaluation.options import JudgingOptions
from gold.evaluation.report import Report, examples_text
from gold.evaluation.scorers import exact_match
from gold.options.data import ColumnOptions
from gold.training.run import record
from support import chat, demo_rows, save_model


def evaluate(capsys, tmp_path, model, rows, *flags):
    Dataset.from_list(rows).to_json(tmp_path / "rows.jsonl")
    capsys.readouterr()
    paths = [f"--dataset_name={tmp_path}/rows.jsonl", f"--output_dir={tmp_path}/alone"]
    answers = (
        [] if any(re.match("--(answer|scorers|teacher)", flag) for flag in flags) else ["--max_answers=0"]
    )
    status = main(["eval", "--model", model, *paths, *answers, *flags, "--json"])
    output = capsys.readouterr()
    return scores_in(output.out) if status == 0 else output.err


def scores_in(printed):
    """The rows and the last student's scores."""
    found = json.loads(printed)
    return {
        name: found[name] for name in found.keys() - {"format_version", "models", "differences", "groups"}
    }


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


def test_a_row_that_training_passes_over_is_not_scored(capsys, tmp_path, student):
    rows = [{"question": "Why?", "answer": "So."}, {"question": "How?", "answer": "Thus."}]
    expected = evaluate(capsys, tmp_path, student, rows)
    with pytest.warns(UserWarning, match="1 of 3 rows cannot be scored, such as row 1"):
        found = evaluate(capsys, tmp_path, student, [rows[0], {"question": None, "answer": "No."}, rows[1]])
    assert found == expected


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
    assert evaluate(*arguments)["exact_match"] == 0.5
    assert evaluate(*arguments, r"--answer_pattern=\d+")["exact_match"] == 1.0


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
    printed, saved = compare(capsys, tmp_path, models[:2], demo_rows()[:3], "--teacher", models[2], *flags)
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


def test_one_model_is_judged_as_it_is_beside_another(capsys, tmp_path, monkeypatch, models):
    printed, saved = compare(capsys, tmp_path, models[:2], demo_rows()[:3], "--json")
    flags = [f"--dataset_name={tmp_path}/rows.jsonl", "--max_completion_length=6"]
    monkeypatch.chdir(tmp_path)
    assert main(["eval", "--model", models[0], *flags]) == 0
    beside = json.loads(printed)["models"][0]
    assert re.search(rf"\nbits_per_byte +{beside['bits_per_byte']:.3f}\n", capsys.readouterr().out)
    assert main(["eval", "--model", models[0], *flags, "--json"]) == 0
    (alone,) = json.loads(capsys.readouterr().out)["models"]
    assert alone | {"costs": None} == beside | {"costs": None}
    assert len((tmp_path / "runs/eval/1/gold_eval.jsonl").read_bytes().splitlines()) == len(saved)


def test_with_no_answers_the_teachers_are_the_reference(capsys, tmp_path, student, teacher):
    printed, saved = compare(
        capsys, tmp_path, [student, teacher], [chat(f"Why {n}?") for n in range(8)], "--teacher", teacher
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
    assert (
        main(
            [
                "eval",
                "--model",
                student,
                f"--dataset_name={folder}",
                f"--output_dir={tmp_path}",
                "--max_answers=0",
                "--json",
            ]
        )
        == 0
    )
    assert json.loads(capsys.readouterr().out)["rows"] == 2


def test_three_models_are_three_students(capsys, tmp_path, models):
    printed, saved = compare(capsys, tmp_path, models, [chat("Why?")], "--json")
    assert [sorted(model) for model in json.loads(printed)["models"]] == [
        ["answer_length", "costs", "intervals", "name", "repetition", "stop_rate"]
    ] * 3
    assert saved[0]["reference"] is None


def test_earlier_results_in_the_folder_are_kept(capsys, tmp_path, student):
    for question in "ABC":
        _, saved = compare(capsys, tmp_path, [student], [chat(question, "Yes")])
    assert saved[0]["prompt"] == chat("C")["messages"]
    for number, question in (("1", "A"), ("2", "B")):
        place = tmp_path / "out/_earlier_evals" / number
        assert (
            json.loads((place / "gold_eval.jsonl").read_text("utf-8"))["prompt"] == chat(question)["messages"]
        )
        assert (place / "gold_eval.html").exists()


def test_a_scorer_that_fails_does_so_after_one_model_and_loses_no_answer(capsys, tmp_path, models):
    (tmp_path / "own.py").write_text("def leave(completions, rows):\n    raise SystemExit")
    flags = ["--model", *models, f"--scorers={tmp_path}/own.py:leave", f"--output_dir={tmp_path}/out"]
    said = evaluate(capsys, tmp_path, models[0], [chat("Q", "A")], *flags, "--max_completion_length=4")
    assert "leave, called with (completions, rows), raised SystemExit" in said
    assert len(json.loads((tmp_path / "out/gold_eval.jsonl").read_text("utf-8"))["answers"]) == 1


def test_a_stores_scores_are_not_held_in_memory(capsys, tmp_path, student):
    info = TeacherInfo("teacher", None, None, "fingerprint", top_k=20).to_json()
    row = {"prompt": "Q", "completion": "A", "teacher_info": info, "top_logprobs": [[-0.5] * 20] * 200}
    peaks = []
    for count in (10, 10, 110):
        Dataset.from_list([row] * count).to_parquet(path := tmp_path / f"{count}.parquet")
        tracemalloc.start()
        assert (
            main(
                [
                    "eval",
                    "--model",
                    student,
                    f"--dataset_name={path}",
                    f"--output_dir={tmp_path}",
                    "--max_answers=0",
                ]
            )
            == 0
        )
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    # As Python's floats, a row's scores take 140 KB.
    assert peaks[2] - peaks[1] < 100 * 30_000


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("flags", [[], ["--use_peft"], ["--dtype=bfloat16"]], ids=str)
def test_a_run_in_bfloat16_reports_the_scores_of_the_saved_student(capsys, tmp_path, student, teacher, flags):
    (data := tmp_path / "data").mkdir()
    for split, rows in (("train", demo_rows()[:2]), ("test", demo_rows()[2:14])):
        (data / f"{split}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    shared = [f"--dataset_name={data}", f"--output_dir={tmp_path}/run", "--max_completion_length=24"]
    models = [f"--model_name_or_path={student}", f"--teacher_model_name_or_path={teacher}"]
    assert main(["train", *models, *shared, "--bf16", "--use_cpu", "--max_steps=1", "--lmbda=0", *flags]) == 0
    bits = re.search(r"\nbits_per_byte +\S+ +(\S+)", capsys.readouterr().out)[1]
    assert main(["eval", f"--model={tmp_path}/run", *shared, "--json"]) == 0
    assert f"{json.loads(capsys.readouterr().out)['bits_per_byte']:.3f}" == bits
    reported, evaluated = (
        [json.loads(line)["answers"][name] for line in (tmp_path / "run" / file).read_bytes().splitlines()]
        for name, file in (("after", "gold_answers.jsonl"), ("run", "gold_eval.jsonl"))
    )
    assert reported == evaluated


@pytest.mark.parametrize(("command", "status"), [("eval", 0), ("train", 1)])
def test_a_closed_pipe_is_a_success_only_for_a_command_that_had_just_to_print(command, status, monkeypatch):
    monkeypatch.setattr(f"gold.cli.{command}.main", Mock(side_effect=BrokenPipeError))
    monkeypatch.setattr("gold.cli.os", Mock())
    monkeypatch.setattr("sys.stdout", Mock())
    assert main([command]) == status


def test_a_teacher_that_cannot_see_gives_no_references_about_images(capsys, tmp_path, student, teacher):
    Image.new("RGB", (8, 8)).save(tmp_path / "a.png")
    rows = [{"question": "What is this?", "image": "a.png"}]
    assert "cannot be the references" in evaluate(capsys, tmp_path, student, rows, "--teacher", teacher)


def test_a_teacher_keeps_its_instruction_by_its_weights_and_not_its_name(
    capsys, tmp_path, make_trainer, teacher
):
    def references(name, *flags):
        _, saved = compare(
            capsys, tmp_path, [str(tmp_path / "run")], [chat("Why?")], f"--teacher={name}", *flags
        )
        return saved[0]["reference"]

    make_trainer(teacher_system_prompt="Be brief.").save_model()
    renamed = shutil.copytree(teacher, tmp_path / "renamed")
    namesake = save_model(tmp_path / Path(teacher).name, "pieces", seed=5)
    assert references(renamed) == references(renamed, "--teacher_system_prompt=Be brief.")
    with pytest.warns(UserWarning, match="the run's teacher had a system prompt"):
        assert references(namesake) != references(namesake, "--teacher_system_prompt=Be brief.")


def test_a_teacher_that_never_ends_its_reasoning_gives_no_references(capsys, tmp_path, student, teacher):
    thinking = AutoTokenizer.from_pretrained(teacher)
    thinking.chat_template += "{% if add_generation_prompt %}<think>\n{% endif %}"
    thinking.save_pretrained(folder := str(shutil.copytree(teacher, tmp_path / "thinking")))
    printed, saved = compare(capsys, tmp_path, [folder], [chat("Why?")], "--teacher", folder)
    assert saved[0]["reference"] is None
    assert "exact" not in printed


def test_trained_prompts_in_a_test_file_of_its_own_are_not_scored(capsys, tmp_path, make_trainer):
    rows = [chat(f"Question {number}", "Yes.") for number in range(20)]
    make_trainer(train_dataset=rows[:10]).save_model()
    with pytest.warns(UserWarning, match="3 of the 13 rows have prompts that were trained on"):
        assert evaluate(capsys, tmp_path, str(tmp_path / "run"), rows[7:])["rows"] == 10


def test_a_student_of_raw_text_reads_that_beside_a_chat_model_too(capsys, tmp_path, make_trainer, models):
    plain = []
    for number, folder in enumerate(models[:2]):
        plain.append(str(shutil.copytree(folder, tmp_path / f"plain{number}")))
        Path(plain[-1], "chat_template.jinja").unlink()
    rows = [{"prompt": f"{letter}=", "completion": "12"} for letter in "ABCD"]
    make_trainer(model=plain[0], teacher_model=plain[1], train_dataset=rows[:2]).save_model()
    alone = evaluate(capsys, tmp_path, str(tmp_path / "run"), rows[2:])
    printed, _ = compare(
        capsys, tmp_path, [str(tmp_path / "run")], rows[2:], "--json", "--teacher", models[2]
    )
    assert json.loads(printed)["models"][0]["bits_per_byte"] == alone["bits_per_byte"]


def test_one_of_several_teachers_keeps_its_instruction(capsys, tmp_path, make_trainer, teacher, models):
    entries = {
        "a": {"teacher_model_name_or_path": teacher, "teacher_system_prompt": "Be brief."},
        "b": models[1],
    }
    make_trainer(teacher_model=None, teacher_model_name_or_path=entries).save_model()
    arguments = capsys, tmp_path, [str(tmp_path / "run")], [chat("Why?")], f"--teacher={teacher}"
    assert compare(*arguments)[1] == compare(*arguments, "--teacher_system_prompt=Be brief.")[1]


def test_a_run_that_taught_only_completions_is_scored_on_them(capsys, tmp_path, make_trainer):
    turns = chat("Why?", "Because of 204 zebras.")["messages"] + chat("So?", "Yes.")["messages"]
    rows = [{"prompt": turns[:-1], "completion": turns[-1:]}]
    trainer = make_trainer(completion_only_loss=True)
    trainer.save_model()
    reported = pytest.approx(trainer.evaluate(rows)["eval_bits_per_byte"], rel=1e-5)
    arguments = capsys, tmp_path, str(tmp_path / "run"), rows
    assert evaluate(*arguments)["bits_per_byte"] == reported
    assert evaluate(*arguments, "--completion_only_loss=false")["bits_per_byte"] != reported


def test_the_terminal_shows_a_students_worst_row_and_counts_its_endless_answers():
    rows = [chat(f"Question {number}", "Yes.") for number in range(4)]
    examples = [read_row(row, ColumnOptions()) for row in rows]
    comparison = prepare_comparison(rows, examples, JudgingOptions(), None)
    right, wrong, near = (Answer(text, "", text == "Yes.", []) for text in ("Yes.", "No no no", "Yes no"))
    comparison.results = [
        ModelResult("before", [wrong] * 4),
        ModelResult("after", [right, near, right, wrong]),
        ModelResult("teacher", [near, wrong, wrong, wrong]),
    ]
    comparison.has_teacher = True
    comparison.score()
    assert re.findall(r"Question (\d)", examples_text(comparison, 80)) == ["0", "3"]
    assert 'The answers of "after" did not end in 2 of them.' in str(Report("", comparison))
    assert comparison.gaps_closed(comparison.results[1])["token_f1"] > 1


@pytest.mark.parametrize(("size", "count"), [(12, 12), (0.5, 13)])
def test_a_share_of_other_data_is_picked_from_the_prompts_that_are_new(
    capsys, tmp_path, make_trainer, size, count
):
    rows = [chat(f"Question {number}", "Yes.") for number in range(50)]
    make_trainer(train_dataset=rows[:30], dataset_test_size=6).save_model()
    flags = f"--dataset_test_size={size}", "--scorers=exact", "--max_completion_length=2"
    assert evaluate(capsys, tmp_path, str(tmp_path / "run"), rows[24:], *flags)["rows"] == count
    lines = (tmp_path / "alone/gold_eval.jsonl").read_text().splitlines()
    scored = [json.loads(line)["prompt"][0]["content"] for line in lines]
    (run,) = lineage_of(record.read(tmp_path / "run"))
    assert not trained_on(map(chat, scored), (), ColumnOptions(), [run])


@pytest.mark.parametrize(("count", "classes"), [(256, "ab"), (192, "abc"), (160, "abcde"), (1024, "abcd")])
def test_the_rows_that_are_answered_do_not_follow_a_pattern_in_the_data(count, classes):
    rows = [{"question": f"Review {n}", "answer": classes[n % len(classes)]} for n in range(count)]
    examples = [read_row(row, ColumnOptions()) for row in rows]
    references = prepare_comparison(rows, examples, JudgingOptions(), 128).references
    assert len(references) == 128
    assert min(map(references.count, classes)) > 0.6 * 128 / len(classes)


@pytest.mark.parametrize(
    "cell",
    [
        "<think>\nFrance.\n</think>\n\nParis",
        [{"role": "assistant", "content": "Paris"}],
        {"value": "Paris", "aliases": ["Paris"], "normalized_aliases": ["paris"]},
    ],
)
def test_a_named_column_of_answers_is_read_as_any_answer_is(cell):
    row = {"question": "Capital?", "answer": cell}
    assert JudgingOptions(answer_column="answer").reference(row, read_row(row, ColumnOptions())) == "Paris"


def test_the_first_questions_of_trained_conversations_are_not_scored(capsys, tmp_path, make_trainer):
    rows = [chat(f"Question {number}", "Yes.") for number in range(20)]
    longer = [{"messages": row["messages"] + chat("Sure?", "Yes.")["messages"]} for row in rows]
    make_trainer(train_dataset=longer, dataset_test_size=4).save_model()
    with pytest.warns(UserWarning, match="only the 4 rows that were held out"):
        assert evaluate(capsys, tmp_path, str(tmp_path / "run"), rows)["rows"] == 4


def test_a_split_that_is_named_gives_the_rows_and_a_repeated_source_is_said(student, tmp_path):
    for split in ("train", "test"):
        rows = (json.dumps({"question": f"{split} {number}", "answer": "A"}) for number in range(6))
        (tmp_path / "data").mkdir(exist_ok=True)
        (tmp_path / f"data/{split}.jsonl").write_text("\n".join(rows))
    flags = [f"--model={student}", "--dataset_name=other", f"--dataset_name={tmp_path}/data"]
    flags += ["--dataset_test_split=test", "--dataset_test_size=2", "--max_completion_length=2"]
    with pytest.warns(UserWarning, match="--dataset_name takes one value, so .* replaces 'other'"):
        assert main(["eval", *flags, f"--output_dir={tmp_path}/out"]) == 0
    answers = (tmp_path / "out/gold_eval.jsonl").read_text()
    assert (answers.count('"test '), answers.count('"train ')) == (2, 0)


def test_a_teacher_that_was_trained_on_the_rows_is_pointed_out(make_trainer, student, tmp_path):
    rows = [chat(f"Question {number}", "Yes.") for number in range(6)]
    make_trainer(train_dataset=rows[:4]).save_model()
    report = gold.evaluate(student, rows, teacher=str(tmp_path / "run"), max_completion_length=2)
    assert "The teacher was trained on 4 of these rows" in str(report)
    run = {"teacher_model": str(tmp_path / "run"), "output_dir": str(tmp_path / "later")}
    trainer = make_trainer(train_dataset=rows[5:], eval_dataset=rows[:5], teacher_system_prompt="Hi.", **run)
    assert "The teacher was trained on 4 of these rows" in str(trainer.write_report())
