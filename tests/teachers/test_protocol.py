"""A new kind of teacher, which is no model to gold and reads only text, needs no other change."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForCausalLM

from gold.data.encoder import Encoder
from gold.models.profile import Profile
from support import aligner, demo_rows, losses, weights


class Elsewhere:
    model, generator, is_remote = None, None, False

    def __init__(self, spec, *_):
        self._reader, self._encoder = (
            AutoModelForCausalLM.from_pretrained(spec.source),
            Encoder(aligner("bytes", "pieces").teacher),
        )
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
def test_it_teaches_what_the_local_teacher_does(make_trainer, monkeypatch, lmbda):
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
    monkeypatch.setattr("gold.teachers.resolve.load_teacher", Elsewhere)
    other = make_trainer(**options)
    other.train()
    assert other._parts.pairings[0].teacher.events == ["submitted", "submitted", "read", "read"] * 2
    assert losses(other) == pytest.approx(losses(local), rel=1e-4)
    torch.testing.assert_close(weights(other.model), weights(local.model))
    assert other.evaluate()["eval_loss"] == pytest.approx(local.evaluate()["eval_loss"], rel=1e-4)
