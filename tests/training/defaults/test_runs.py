"""Whole runs with no settings."""

import csv
import json
import shutil
from collections import Counter

import pytest
import torch
from peft import LoraConfig
from safetensors.torch import load_file

from gold import GOLDTrainer
from gold.cli import main
from gold.generation.base import Generations
from gold.generation.local import ModelGenerator
from gold.rollout.teacher_answers import without_loop
from gold.teachers.local import LocalTeacher
from gold.training.defaults import memory, schedule
from support import Recording, save_model, tiny_model, weights

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

SHORT = {"max_completion_length": 6, "num_train_epochs": 4}


@pytest.fixture
def command(student, teacher, rows, tmp_path, capsys):
    """Runs a command on a sheet of 30 rows, and returns what it printed."""

    def run(name, *flags, answers=True):
        with (tmp_path / "sheet.csv").open("w", newline="") as file:
            writer = csv.DictWriter(file, list(rows(1, answers)[0]))
            writer.writeheader()
            writer.writerows(rows(30, answers))
        models = ["--model_name_or_path", student, "--teacher_model_name_or_path", teacher]
        places = ["--dataset_name", str(tmp_path / "sheet.csv"), "--output_dir", str(tmp_path / "out")]
        capsys.readouterr()
        assert main([name, *models, *places, *flags]) == 0
        return capsys.readouterr().out

    return run


@pytest.fixture
def written(monkeypatch):
    """How often a local teacher has answered each prompt."""
    counts = Counter()

    class Counting(ModelGenerator):
        def generate(self, prompts, config):
            # Its speed is measured with no stop token.
            counts.update(map(tuple, prompts if config.eos_token_id else ()))
            return super().generate(prompts, config)

    monkeypatch.setattr(LocalTeacher, "generator", property(lambda teacher: Counting(teacher.model)))
    return counts


def choices_in(printed):
    return printed.partition("Chosen for this run")[2].partition("\n\n")[0]


def record_of(folder):
    return json.loads((folder / "gold_run.json").read_text())


def test_a_command_with_no_flags_teaches_and_ends_with_its_table(
    command, plain_trainer, student, teacher, tmp_path
):
    # This way round, the student's template has no think block that only a pretrained model would write.
    models = "--model_name_or_path", teacher, "--teacher_model_name_or_path", student
    printed = command("train", *models)
    table = {
        line.split()[0]: line.split()[1:]
        for line in printed.partition("held-out  ")[2].partition("\n\n")[0].splitlines()
    }
    before, after = map(float, table["token_f1"][:2])
    assert before < 0.1 < 0.5 < after
    assert "did not improve" not in printed

    assert printed.startswith("Chosen for this run")
    assert choices_in(printed) == choices_in(command("check", *models))
    record, trainer = record_of(tmp_path / "out"), plain_trainer(model=teacher, teacher_model=student)
    assert f"--learning_rate {record['settings']['learning_rate']:g}" in choices_in(printed)
    assert record["choices"] == trainer._run.files.record["choices"]


def test_a_run_that_did_not_move_says_why(command, plain_trainer, tmp_path):
    printed = command("train", "--learning_rate", "1e-7", "--num_train_epochs", "4")
    assert "did not improve. The likely cause is that the rate, 1e-07, is too low" in printed.splitlines()[-1]
    assert "is too low" in (tmp_path / "out/gold_report.html").read_text()
    with pytest.warns(UserWarning, match="did not improve.*rate, 1e-07, is too low"):
        plain_trainer(learning_rate=1e-7, **SHORT).train()


def test_a_teacher_with_nothing_to_teach_is_named_as_the_cause(plain_trainer, rows, student, tmp_path):
    twin = tiny_model("bytes")
    twin.lm_head.weight.data *= 1.01
    twin.save_pretrained(folder := shutil.copytree(student, tmp_path / "twin"))
    with pytest.warns(UserWarning, match="agreed with the teacher from the start"):
        plain_trainer(teacher_model=str(folder), train_dataset=rows(30, answers=False), **SHORT).train()


@pytest.mark.parametrize(("flags", "prompts"), [(["--vary_prompts=0"], 30), ([], 31)])
def test_the_teacher_answers_each_bare_prompt_once(command, written, flags, prompts):
    """The prompts differ only in a number, so one variation alone is none of the real ones."""
    command("train", "--max_completion_length", "6", "--num_train_epochs", "4", *flags, answers=False)
    assert Counter(written.values()) == {1: prompts}


def test_answers_are_used_where_there_are_any(plain_trainer, rows, written):
    data = rows(6) + rows(9, answers=False)[6:]
    trainer = plain_trainer(Recording, train_dataset=data, **SHORT)
    trainer.train()
    taught = Counter(trainer.processing_class.decode(turn.completion[:-1]) for turn in trainer.samples())
    assert all(taught["<think></think>" + row["Answer"]] == 4 for row in data[:6])
    # The answered prompts are asked too, to see whether the teacher agrees.
    assert (len(written), set(written.values())) == (9, {1})
    assert not any(batch["on_policy"].any() for batch in trainer.batches)


def test_an_answer_that_is_stuck_is_taught_only_up_to_its_loop():
    loop = list(range(10, 30))
    assert without_loop([1, 2, *loop * 9], [0]) == [1, 2, *loop, *loop[:4]]
    for whole in ([1, 2, *loop * 9, 0], list(range(1, 200)), [*loop, 1, *loop], []):
        assert without_loop(whole, [0]) == whole


def test_the_best_student_is_kept(plain_trainer, rows, tmp_path):
    # The held-out answers contradict the others, so the student gets worse at them as it learns.
    held = [{**row, "Answer": "Nobody knows"} for row in rows(4)]
    only_the_answers = {"uld_distillation_weight": 0, "teach_empty_reasoning": False}
    trainer = plain_trainer(eval_dataset=held, learning_rate=2e-3, **only_the_answers)
    trainer.train()
    losses = {log["step"]: log["eval_loss"] for log in trainer.state.log_history[1:] if "eval_loss" in log}
    best = min(losses, key=losses.get)
    assert (len(losses), best < trainer.state.max_steps) == (4, True)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(losses[best])
    assert {path.name for path in (tmp_path / "run").glob("checkpoint-*")} == {
        f"checkpoint-{best}",
        "checkpoint-80",
    }


def test_a_lead_that_could_be_chance_does_not_replace_the_last_student(plain_trainer, tmp_path):
    class Wavering(GOLDTrainer):
        def evaluate(self, *args, **kwargs):
            logs = {"eval_loss": {0: 5.0, 8: 0.30}.get(self.state.global_step, 0.31)}
            self.log(logs)
            self.control.should_evaluate = False
            return logs

    trainer = plain_trainer(Wavering, **SHORT)
    trainer.train()
    assert trainer.state.best_global_step == 8
    last = load_file(tmp_path / "run/checkpoint-16/model.safetensors")
    assert torch.equal(trainer.model.lm_head.weight, last["lm_head.weight"])


@pytest.mark.parametrize("kind", ["plain", "adapter", "several teachers"])
def test_resuming_never_chooses_anew(
    plain_trainer, rows, student, teacher, written, kind, tmp_path, monkeypatch
):
    def make():
        more = {
            "adapter": {"peft_config": LoraConfig(r=2)},
            "several teachers": {"teacher_model": {"a": teacher, "b": other}},
        }
        data = rows(30, answers=False)
        return plain_trainer(
            train_dataset=data,
            max_completion_length=6,
            vary_prompts=0,
            save_total_limit=9,
            **more.get(kind, {}),
        )

    other = save_model(tmp_path / "other", "bytes", seed=2)
    monkeypatch.setattr(schedule, "_MOST_EPOCHS", 4)
    whole = make()
    whole.train()
    for step in (8, 12, 16):
        shutil.rmtree(tmp_path / f"run/checkpoint-{step}")
    written.clear()

    # A later gold, on a smaller machine, would choose all of these differently.
    monkeypatch.setattr(schedule, "_MOST_EPOCHS", 7)
    monkeypatch.setattr(schedule, "_HELD_SHARE", 0.3)
    monkeypatch.setattr("gold.training.defaults.rate._HIGHEST_RATE", 1e-5)
    monkeypatch.setattr(memory, "device_memory", lambda args: 1.0)
    resumed = make()
    assert (resumed.args.learning_rate, resumed.args.per_device_train_batch_size) == (1e-5, 1)
    resumed.train(resume_from_checkpoint=True)
    assert resumed.state.global_step == 16
    assert torch.equal(weights(resumed.model), weights(whole.model))
    assert (record_of(tmp_path / "run")["earlier_settings"], written) == ([], {})


@pytest.mark.parametrize("kind", ["base", "ema"])
def test_a_run_with_trls_defaults_keeps_them_and_its_adapters_layers(plain_trainer, kind, tmp_path):
    def make(**settings):
        own = {"teacher_model": None, "teacher_model_kind": kind, "teacher_system_prompt": "Hm."}
        short = {"learning_rate": 1e-2, "max_completion_length": 6, "max_steps": 4, "save_steps": 2}
        return plain_trainer(peft_config=LoraConfig(r=2), **own, **short, **settings)

    whole = make(defaults="trl")
    whole.train()
    resumed = make()
    resumed.train(resume_from_checkpoint=tmp_path / "run/checkpoint-2")
    assert torch.equal(weights(resumed.model), weights(whole.model))


def test_a_run_that_is_resumed_to_sample_drops_the_weight_of_the_datas_answers(plain_trainer):
    (first := plain_trainer(**SHORT)).train()
    resumed = plain_trainer(**SHORT | {"num_train_epochs": 5}, lmbda=1.0)
    resumed.train(resume_from_checkpoint=True)
    assert (first.args.uld_crossentropy_weight, resumed.args.uld_crossentropy_weight) == (3, 0)


def test_a_flag_given_on_resuming_wins_over_the_record(command, tmp_path):
    command("train", "--num_train_epochs", "4")
    first = record_of(tmp_path / "out")["settings"]
    printed = command("train", "--num_train_epochs", "8", "--resume_from_checkpoint")
    assert "32/32" in printed
    assert record_of(tmp_path / "out")["earlier_settings"] == [
        {"until_step": 16, "settings": {"num_train_epochs": 4}}
    ]
    assert record_of(tmp_path / "out")["settings"]["warmup_steps"] == first["warmup_steps"] == 1


def test_the_best_student_can_be_picked_by_a_score_of_the_table(command, tmp_path, capsys):
    command("train", "--num_train_epochs", "4", "--metric_for_best_model", "token_f1")
    state = json.loads((tmp_path / "out/checkpoint-16/trainer_state.json").read_text())
    assert state["best_metric"] == max(log.get("eval_token_f1", 0) for log in state["log_history"][1:])
    with pytest.raises(AssertionError):
        command("train", "--metric_for_best_model", "bleu")
    assert "metric_for_best_model is 'bleu', but the run has only" in capsys.readouterr().err


def test_documents_get_their_table_too(student, teacher, tmp_path, capsys):
    lines = (
        json.dumps({"text": f"Story {n}. " + "It went on. " * 40, "label": n % 2 == 0}) for n in range(12)
    )
    (tmp_path / "texts.jsonl").write_text("\n".join(lines))
    models = ["--model_name_or_path", student, "--teacher_model_name_or_path", teacher]
    places = ["--dataset_name", str(tmp_path / "texts.jsonl"), "--output_dir", str(tmp_path / "out")]
    assert main(["train", *models, *places, "--max_length", "128", "--num_train_epochs", "1"]) == 0
    printed = " ".join(capsys.readouterr().out.split())
    for expected in ("10 long documents are taught to their ends", "To teach labels", "bits_per_byte"):
        assert expected in printed
    held = ["--dataset_test_size", "2", "--max_length", "128"]
    assert main(["eval", "--model", student, *places, *held, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["truncation_rate"] == 0


def test_a_store_of_bare_prompts_teaches_with_no_flags(command, student, teacher, tmp_path, capsys):
    command("check", answers=False)
    sheet, store = str(tmp_path / "sheet.csv"), str(tmp_path / "store")
    source = ["--teacher_model_name_or_path", teacher, "--max_completion_length", "6"]
    assert main(["generate", *source, "--dataset_name", sheet, "--output_dir", store]) == 0
    assert (
        main(
            [
                "train",
                "--model_name_or_path",
                student,
                "--dataset_name",
                store,
                "--output_dir",
                str(tmp_path / "out"),
            ]
        )
        == 0
    )
    assert "gap closed" in capsys.readouterr().out
    settings = record_of(tmp_path / "out")["settings"]
    assert (settings["lmbda"], settings["uld_crossentropy_weight"]) == (0, 0)
    before, after = (load_file(f"{folder}/model.safetensors") for folder in (student, tmp_path / "out"))
    assert (after["lm_head.weight"] - before["lm_head.weight"]).abs().max() > 0.01


@pytest.mark.parametrize(
    ("reasons", "flags", "is_long"),
    [
        (True, [], True),
        (False, ["--answer_column=Answer"], True),
        (False, [], False),
        (True, ["--max_completion_length=64"], False),
    ],
)
def test_a_teacher_has_room_to_work_out_the_datas_short_answers(
    command, tmp_path, monkeypatch, reasons, flags, is_long
):
    limits = []

    def generate(_, prompts, config):
        # The speed of a model is measured with no stop token.
        if config.eos_token_id:
            limits.append(config.max_new_tokens)
        return Generations([[5] for _ in prompts])

    monkeypatch.setattr(ModelGenerator, "generate", generate)
    thinker = ["--teacher_model_name_or_path", save_model(tmp_path / "thinker", "bytes", seed=3)]
    command("train", "--max_steps=1", *flags, *(thinker if reasons else []))
    *students, teachers = limits
    assert set(students) == {64}
    assert teachers >= 1024 if is_long else teachers == 64


def test_answers_that_never_end_get_one_score_in_the_table_and_in_gold_eval(command, tmp_path, capsys):
    command("train", "--max_steps=1", "--learning_rate=1e-6")
    places = ["--model", str(tmp_path / "out"), "--dataset_name", str(tmp_path / "sheet.csv")]
    assert main(["eval", *places, "--output_dir", str(tmp_path / "out")]) == 0
    in_run, again = (
        [json.loads(line)["answers"][model] for line in (tmp_path / "out" / name).read_text().splitlines()]
        for model, name in (("after", "gold_answers.jsonl"), ("out", "gold_eval.jsonl"))
    )
    assert not all(answer["stopped"] for answer in in_run)
    assert in_run == again
