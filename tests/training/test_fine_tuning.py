"""`objective="sft"`, and the baseline that `gold train` makes with it."""

import json
from unittest.mock import Mock

import pytest
import torch
from transformers import AutoModelForCausalLM

from gold import GOLDTrainer
from gold.cli import main
from gold.models.loading import load_model
from gold.teachers.local import LocalTeacher
from processes import run_in_two
from support import chat, losses, save_model, weights
from training.test_varied_prompts import QUESTIONS, Stop, taught

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*answers are cut off")]
SFT = {"objective": "sft", "uld_crossentropy_weight": None, "lmbda": None}
ANSWERED = [chat(question, str(number)) for number, question in enumerate(QUESTIONS)]


@pytest.mark.parametrize("has_teacher", [False, True])
def test_it_is_the_students_own_cross_entropy(make_trainer, student, teacher, has_teacher):
    run = {"train_dataset": ANSWERED[:2], "max_steps": 1, "optim": "sgd", "max_grad_norm": 0}
    trainer = make_trainer(**SFT, **run, teacher_model=teacher if has_teacher else None)
    batch, model = trainer.data_collator(ANSWERED[:2]), AutoModelForCausalLM.from_pretrained(student)
    loss = model(batch["input_ids"], batch["attention_mask"], labels=batch["labels"]).loss
    loss.backward()
    torch.optim.SGD(model.parameters(), 1e-2).step()
    trainer.train()
    assert losses(trainer) == pytest.approx([loss.item()], rel=1e-5)
    torch.testing.assert_close(weights(trainer.model), weights(model))
    assert "top1_agreement" not in trainer.state.log_history[0]


def test_a_teacher_only_writes_the_answers_that_are_missing(make_trainer, monkeypatch):
    rows = list(map(chat, QUESTIONS))
    wanted = {
        each.question: each.completion for each in taught(make_trainer(train_dataset=rows, max_steps=6))
    }
    monkeypatch.setattr(LocalTeacher, "submit", lambda *_: pytest.fail("the teacher scored"))
    seen = taught(make_trainer(**SFT, train_dataset=rows, max_steps=40))
    assert {each.question: each.completion for each in seen} == wanted


def test_it_resumes(make_trainer, tmp_path):
    run = SFT | {"teacher_model": None, "max_steps": 4}
    whole = make_trainer(**run, output_dir=str(tmp_path / "whole"))
    whole.train()
    make_trainer(**run, callbacks=[Stop(2)]).train()
    resumed = make_trainer(**run)
    resumed.train(resume_from_checkpoint=True)
    assert torch.equal(weights(resumed.model), weights(whole.model))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"teacher_model": None, "train_dataset": [chat("Why?")]}, "needs answers, and 1 rows have none"),
        ({"lmbda": 0.5}, "leave out lmbda"),
        ({"beta": 0.5}, "beta needs another objective than sft"),
        ({"uld_crossentropy_weight": 0}, "cannot be 0"),
        ({"teacher_model": None, "teacher_model_kind": "ema"}, "its kind must be base"),
        ({"reward_funcs": lambda **_: []}, "cannot use rewards"),
    ],
)
def test_what_it_cannot_use_is_refused(make_trainer, settings, message):
    with pytest.raises(ValueError, match=message):
        make_trainer(**SFT | settings)


@pytest.fixture
def command(student, teacher, tmp_path):
    """Returns the flags of a short run on `rows`, into the folder `name`."""

    def flags(name, rows, *more):
        (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
        models = f"--model_name_or_path={student}", f"--teacher_model_name_or_path={teacher}"
        files = f"--dataset_name={tmp_path}/rows.jsonl", f"--output_dir={tmp_path}/{name}"
        return ["train", *models, *files, "--max_steps=8", "--max_completion_length=4", *more]

    return flags


def first_answers(folder):
    return json.loads((folder / "gold_answers.jsonl").read_text().splitlines()[0])["answers"]


def record(folder):
    return json.loads((folder / "gold_run.json").read_text())


@pytest.mark.parametrize("rows", [ANSWERED, list(map(chat, QUESTIONS))], ids=["answered", "bare"])
def test_the_baseline_is_the_run_that_a_user_would_make(command, tmp_path, capsys, rows):
    assert main(command("run", rows, "--baseline")) == 0
    printed = capsys.readouterr().out
    assert main(command("own", rows, "--objective=sft", "--metric_for_best_model=token_f1")) == 0
    baseline, own = (
        AutoModelForCausalLM.from_pretrained(tmp_path / name) for name in ("run/_baseline", "own")
    )
    assert torch.equal(weights(baseline), weights(own))
    assert record(tmp_path / "run/_baseline")["held_out"] == record(tmp_path / "run")["held_out"]
    assert record(tmp_path / "run/_baseline")["settings"]["metric_for_best_model"] == "token_f1"
    answers = first_answers(tmp_path / "run")
    assert list(answers) == ["before", "fine-tuning", "after", "teacher"]
    assert answers["fine-tuning"] == first_answers(tmp_path / "own")["after"]
    for text in (
        printed,
        (tmp_path / "run/README.md").read_text(),
        (tmp_path / "run/gold_report.html").read_text(),
    ):
        assert "after − fine-tuning" in text
        assert "training seconds" in text


def test_the_baseline_reads_a_long_prompt_whole_as_its_run_does(command, tmp_path, monkeypatch):
    def train(self, *args, **kwargs):
        (row,) = self._run.parts.tokenizer.tokenize_rows([long])
        prompts.append(self.processing_class.decode(row.student.prompt))
        return usual(self, *args, **kwargs)

    long, prompts, usual = chat("Start " + "zq " * 50), [], GOLDTrainer.train
    monkeypatch.setattr(GOLDTrainer, "train", train)
    short = save_model(tmp_path / "short", "bytes", kind="gpt2", max_position_embeddings=256, seed=1)
    flags = command("run", [*map(chat, QUESTIONS), long], "--baseline", "--max_steps=1")
    flags = [flag for flag in flags if not flag.startswith(("--model_name", "--max_completion"))]
    assert main([*flags, f"--model_name_or_path={short}"]) == 0
    assert ["Start" in prompt for prompt in prompts] == [True, True]


def test_a_run_that_is_resumed_without_its_judge_keeps_the_verdicts(command, served, tmp_path):
    served.reply = "1"
    assert main(command("run", ANSWERED, f"--judge={served.url}")) == 0
    judged = (tmp_path / "run/gold_report.html").read_text()
    assert main(command("run", ANSWERED, "--resume_from_checkpoint=true")) == 0
    assert (tmp_path / "run/_earlier_evals/1/gold_report.html").read_text() == judged


def test_the_runs_models_are_freed_before_the_baseline_trains(command, monkeypatch):
    def train(self, *args, **kwargs):
        held.append(
            sum(len(weights(model)) for each in trainers for model in (each.model, each.teacher_model))
        )
        trainers.append(self)
        return usual(self, *args, **kwargs)

    held, trainers, usual = [], [], GOLDTrainer.train
    monkeypatch.setattr(GOLDTrainer, "train", train)
    assert main(command("run", ANSWERED, "--baseline")) == 0
    assert held == [0, 0]


def test_a_copy_that_does_not_fit_the_device_is_not_judged(command, tmp_path, monkeypatch):
    def load(*args, **kwargs):
        model = load_model(*args, **kwargs)
        model.to = Mock(side_effect=torch.OutOfMemoryError)
        model.get_input_embeddings().register_forward_pre_hook(Mock(side_effect=RuntimeError("two devices")))
        return model

    monkeypatch.setattr("gold.evaluation.run.load_model", load)
    assert main(command("run", ANSWERED, "--baseline", "--use_peft", "--bf16", "--dtype=bfloat16")) == 0
    assert "The student ran as in training" in (tmp_path / "run/gold_report.html").read_text()


REWARD = "def short(completions, **_):\n    return [-len(str(each)) for each in completions]\n"


@pytest.mark.parametrize("kind", ["adapter", "store", "teachers", "rewards", "itself", "resumed", "stream"])
def test_any_run_has_a_baseline(command, teacher, tmp_path, kind):
    flags = command("run", list(map(chat, QUESTIONS)), "--baseline")
    if kind == "store":
        assert (
            main(
                [
                    "generate",
                    *flags[2:4],
                    "--max_completion_length=4",
                    "--varied_prompts=9",
                    f"--output_dir={tmp_path}/store",
                ]
            )
            == 0
        )
        flags = [*flags[:2], f"--dataset_name={tmp_path}/store", *flags[4:]]
    elif kind == "teachers":
        other = {"teacher_model_name_or_path": save_model(tmp_path / "other", "bytes", seed=3), "beta": 0.5}
        flags[2] = f"--teacher_model_name_or_path={json.dumps({'a': teacher, 'b': other})}"
    elif kind == "itself":
        flags[2:3] = "--teacher_model_kind=ema", "--teacher_system_prompt=Be brief."
    elif kind == "rewards":
        (tmp_path / "reward.py").write_text(REWARD)
        flags += [f"--reward_funcs={tmp_path}/reward.py:short", "--num_generations=2"]
    elif kind == "stream":
        flags += ["--dataset_streaming"]
    elif kind == "resumed":
        assert main([*flags[:-1], "--save_steps=8"]) == 0
        flags += ["--resume_from_checkpoint=true", "--save_steps=8"]
    assert main([*flags, *["--use_peft"] * (kind == "adapter")]) == 0
    baseline = tmp_path / "run/_baseline"
    assert (record(baseline)["objective"], record(baseline)["settings"]["max_steps"]) == ("sft", 8)
    assert (baseline / "adapter_config.json").exists() == (kind == "adapter")
    assert "fine-tuning" in first_answers(tmp_path / "run")
    assert len(record(baseline)["lineage"][-1]["trained"]) == 10
    if kind == "rewards":
        assert "| bits_per_byte" not in (tmp_path / "run/README.md").read_text()


def test_a_baseline_starts_again_when_its_run_is_resumed_with_a_change(command, tmp_path):
    flags = command("run", ANSWERED, "--save_steps=4", "--save_total_limit=9")
    assert main([*flags, "--baseline"]) == 0
    assert (
        main([*flags, f"--resume_from_checkpoint={tmp_path}/run/checkpoint-4", "--learning_rate=2e-4"]) == 0
    )
    assert record(tmp_path / "run/_baseline")["settings"]["learning_rate"] == 2e-4
    assert "fine-tuning" in first_answers(tmp_path / "run")


def test_a_resumed_run_keeps_its_baseline_and_does_not_train_it_again(command, tmp_path, monkeypatch):
    flags = command("run", ANSWERED, "--save_steps=8")
    assert main([*flags, "--baseline"]) == 0
    answers = first_answers(tmp_path / "run")
    monkeypatch.setattr("gold.GOLDTrainer.training_step", lambda *_: pytest.fail("trained again"))
    assert main([*flags, "--resume_from_checkpoint=true"]) == 0
    assert first_answers(tmp_path / "run") == answers


@pytest.mark.parametrize(
    ("flag", "message"), [("--dataset_test_size=0", "needs held-out rows"), ("--objective=sft", "already")]
)
def test_a_baseline_that_cannot_be_had_is_refused_before_the_run(command, tmp_path, capsys, flag, message):
    flags = command("run", ANSWERED, "--baseline", flag)
    assert (main(flags), main(["check", *flags[1:]])) == (1, 1)
    assert capsys.readouterr().err.count(message) == 2
    assert not list(tmp_path.glob("run/*.safetensors"))


def test_a_stopped_run_gives_its_baseline_the_settings_that_it_began_with(command, tmp_path, monkeypatch):
    flags = command("run", ANSWERED, "--save_steps=4", "--metric_for_best_model=distillation_loss")
    with monkeypatch.context() as patch:
        patch.setattr("gold.evaluation.run.Judge.compare", Mock(side_effect=KeyboardInterrupt))
        assert main([*flags, "--baseline", "--learning_rate=1e-4", "--max_length=64"]) == 130
    assert main([*flags, "--resume_from_checkpoint=true"]) == 0
    settings = record(tmp_path / "run/_baseline")["settings"]
    assert (settings["learning_rate"], settings["max_length"]) == (1e-4, 64)


def test_a_teacher_that_the_run_would_replace_is_refused(command, tmp_path, capsys):
    teacher = save_model(tmp_path / "run/checkpoint-8", "pieces", seed=1)
    assert main(command("run", ANSWERED, "--baseline", f"--teacher_model_name_or_path={teacher}")) == 1
    assert "the run would replace" in capsys.readouterr().err


SCRIPT = """
import os, sys, torch
from gold import GOLDTrainer
from gold.cli import main
folder, rank = sys.argv[1], int(os.environ["RANK"])
torch.distributed.init_process_group("gloo", f"file://{folder}/rendezvous", rank=rank, world_size=2)
assert main(sys.argv[2:]) == 0
"""


def test_two_processes_train_the_baseline_together(command, tmp_path):
    run_in_two(SCRIPT, tmp_path, *command("run", ANSWERED, "--baseline", "--use_cpu", "--max_steps=2"))
    assert record(tmp_path / "run/_baseline")["processes"] == 2
    assert "fine-tuning" in first_answers(tmp_path / "run")
