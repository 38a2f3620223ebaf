"""A new kind of teacher or of generator takes one class, and one line that names it."""

import copy
import json
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from gold.cli import main
from gold.data.encoder import Encoder
from gold.generation.base import StudentCopy
from gold.generation.local import ModelGenerator
from gold.models.profile import Profile
from gold.options.vllm import ENGINES
from gold.teachers.base import ExternalTeacher
from support import aligner, chat, demo_rows, losses, weights


class Elsewhere(ExternalTeacher):
    """It is no model to gold, and reads only text."""

    @staticmethod
    def is_chosen(name, args):
        return str(name).startswith("elsewhere:")

    @staticmethod
    def open(name, args):
        return Elsewhere(name.removeprefix("elsewhere:"))

    def __init__(self, folder):
        self._reader = AutoModelForCausalLM.from_pretrained(folder)
        self.tokenizer = AutoTokenizer.from_pretrained(folder)
        self._encoder = Encoder(aligner("bytes", "pieces").teacher)
        self.profile, self.events = Profile.of(self._reader), []

    @torch.no_grad()
    def submit(self, request):
        self.events.append("submitted")
        rows = []
        for example in request.examples:
            ((context, completion),) = self._encoder.encode(example).turns.values()
            rows.append(self._reader(torch.tensor([context + completion])).logits[0, len(context) - 1 : -1])
        logits = torch.cat(rows)
        assert len(logits) == len(request.positions)
        return nullcontext(
            SimpleNamespace(logits=lambda tokens: self.events.append("read") or logits[tokens])
        )

    def describe(self):
        return {"name": "elsewhere", "revision": None, "commit": None, "fingerprint": "0"}


@pytest.mark.parametrize("lmbda", [0.0, 1.0])
def test_it_teaches_what_the_local_teacher_does(make_trainer, teacher, monkeypatch, lmbda):
    options = {
        "lmbda": lmbda,
        "gradient_accumulation_steps": 2,
        "eval_dataset": demo_rows()[:2],
        "optim": "sgd",
        # As text, a sample with a stray </think> would read as reasoning.
        "top_k": 1,
    }
    local = make_trainer(**options)
    local.train()
    monkeypatch.setattr("gold.teachers.resolve.EXTERNAL_TEACHERS", [Elsewhere])
    other = make_trainer(**options, teacher_model=f"elsewhere:{teacher}")
    other.train()
    assert other._run.parts.pairings[0].teacher.events == ["submitted", "submitted", "read", "read"] * 2
    assert losses(other) == pytest.approx(losses(local), rel=1e-4)
    torch.testing.assert_close(weights(other.model), weights(local.model))
    assert other.evaluate()["eval_loss"] == pytest.approx(local.evaluate()["eval_loss"], rel=1e-4)


def test_a_teacher_that_cannot_write_leaves_bare_prompts_to_the_student(make_trainer, teacher, monkeypatch):
    monkeypatch.setattr("gold.teachers.resolve.EXTERNAL_TEACHERS", [Elsewhere])
    rows = [chat("Why?"), chat("How?")]
    trainer = make_trainer(teacher_model=f"elsewhere:{teacher}", train_dataset=rows, lmbda=None, top_k=1)
    assert (trainer.args.lmbda, trainer.args.seq_kd) == (1, False)
    assert trainer.train().training_loss > 0


def test_the_report_has_the_answers_of_one_that_can(student, teacher, monkeypatch, tmp_path):
    monkeypatch.setattr("gold.teachers.resolve.EXTERNAL_TEACHERS", [Elsewhere])
    monkeypatch.setattr(Elsewhere, "generator", property(lambda self: ModelGenerator(self._reader)))
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, demo_rows()[:10])))
    flags = [f"--model_name_or_path={student}", f"--teacher_model_name_or_path=elsewhere:{teacher}"]
    flags += [f"--dataset_name={tmp_path}/rows.jsonl", f"--output_dir={tmp_path}/run", "--max_steps=1"]
    assert main(["train", *flags, "--max_completion_length=4"]) == 0
    first = json.loads((tmp_path / "run/gold_answers.jsonl").read_text().splitlines()[0])
    assert "teacher" in first["answers"]


class OtherEngine(StudentCopy):
    def __init__(self, *_):
        self.steps = []

    def generate(self, prompts, config):
        self.steps.append(self._step)
        return ModelGenerator(copy.deepcopy(self._student)).generate(prompts, config)


def test_another_engine_samples_what_the_student_does(make_trainer, monkeypatch):
    own = make_trainer(lmbda=1.0, top_k=1)
    own.train()
    monkeypatch.setitem(ENGINES, "colocate", f"{__name__}:OtherEngine")
    other = make_trainer(lmbda=1.0, top_k=1, use_vllm=True)
    other.train()
    assert other._run.vllm.steps == [0, 1]
    assert losses(other) == pytest.approx(losses(own), rel=1e-4)
