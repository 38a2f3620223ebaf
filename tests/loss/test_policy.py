"""The policy gradient of samples that older weights wrote, summed over every sample that there can be."""

import itertools

import pytest
import torch

from gold.data.tensors import ADVANTAGE, IGNORE_INDEX
from gold.loss.criterion import Criterion
from gold.loss.policy import with_importance
from gold.loss.projections import HeadDistributions, LogitBuffer, project
from gold.options.loss import LossOptions
from support import aligner


@pytest.mark.parametrize(("ids", "temperature"), [([40, 41, 42], 1.0), ([40, 41], 0.6), ([40, 41], 1.5)])
def test_stale_samples_give_the_gradient_of_the_expected_reward(ids, temperature):
    pair, generator = aligner("bytes", "bytes"), torch.Generator().manual_seed(0)
    # Row 0 of a table predicts a sample's first token, and row 1 + i its second after `ids[i]`.
    student = torch.randn(1 + len(ids), len(ids), generator=generator).requires_grad_()
    sampler = student.detach() + 0.1 * torch.randn(student.shape, generator=generator)
    samples = torch.tensor(list(itertools.product(range(len(ids)), repeat=2)))
    states = torch.stack([torch.zeros_like(samples[:, 0]), 1 + samples[:, 0]], dim=1)
    rewards = torch.randn(len(samples), generator=generator)

    def log_probabilities(table, temperature):
        return (table / temperature).log_softmax(dim=1)[states, samples]

    expected_reward = (log_probabilities(student, temperature).sum(dim=1).exp() * rewards).sum()
    (expected,) = torch.autograd.grad(-expected_reward, student)

    labels = torch.nn.functional.pad(torch.tensor(ids)[samples], (1, 0), value=IGNORE_INDEX)
    batch = {
        "labels": labels,
        "teacher_labels": labels,
        "weight": log_probabilities(sampler, temperature).sum(dim=1).exp(),
        ADVANTAGE: rewards,
        "sampler_log_probabilities": torch.nn.functional.pad(log_probabilities(sampler, 1), (1, 0)),
    }
    logits = torch.full((*labels.shape, len(pair.student.core)), -1e3)
    logits[:, :2, ids] = student[states]
    options = LossOptions.of(None, temperature=temperature)
    options.uld_distillation_weight = 0.0
    criterion = Criterion(pair, options)
    plan = with_importance(criterion.plan(batch), logits, None, batch, temperature)
    teacher = HeadDistributions(logits.detach(), plan.teacher.positions, project(None, LogitBuffer(), False))
    criterion.score(logits, None, teacher, plan).loss.backward()
    torch.testing.assert_close(student.grad * samples.numel(), expected, atol=1e-5, rtol=1e-4)
