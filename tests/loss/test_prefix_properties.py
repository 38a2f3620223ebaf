"""Seeded properties of `prefix`, over real and random tokenizers and texts."""

import functools
import random

import pytest
import torch
from torch.nn.functional import one_hot

from gold import DistillationLoss, GOLDCollator
from support import FOLDERS, TEXTS, aligner, chat, demo_rows, random_pair

CERTAIN = 60.0
REAL = [
    ("gpt2", "smollm2"),
    ("pythia", "smollm2"),
    ("smollm2", "pythia"),
    ("pieces", "gpt2"),
    ("bytes", "pieces"),
    *((name, other) for name in FOLDERS for other in ("smollm2", *FOLDERS) if other != name),
]
PAIRS = [*REAL, *range(6)]
CROSSING = '{"area": "riverside", "familyFriendly": "no", "id": 20480}\n\nHugging\n    if x:\n        1987'


@functools.lru_cache(maxsize=1)
def setting(names):
    """A collator, a loss and rows, for two tokenizers' names or for a seed."""
    generator = random.Random(str(names))
    if isinstance(names, int):
        pair, texts = random_pair(names)
    else:
        answers = [row["messages"][-1]["content"] for row in demo_rows()]
        texts = [CROSSING, *TEXTS[:8], *generator.sample(answers, 2), *generator.sample(TEXTS[8:], 2)]
        pair, texts = aligner(*names), [text[:100] for text in texts]
    has_templates = pair.student.tokenizer.chat_template and pair.teacher.tokenizer.chat_template
    rows = [chat("Q", text) if has_templates else {"prompt": "Q\n", "completion": text} for text in texts]
    return GOLDCollator(pair), DistillationLoss(pair, objective="prefix"), rows


def completion(batch, prefix=""):
    labels = batch[f"{prefix}labels"][0]
    return labels[labels != -100]


def score(loss, student, teacher, ids):
    """The sum of the terms, for one row of logits a token of each side's `ids`."""
    labels = [torch.cat([torch.tensor([-100]), side])[None] for side in ids]
    batch = {"labels": labels[0], "teacher_labels": labels[1]}
    logits = (torch.cat([side, side[:1].detach()])[None] for side in (student, teacher))
    return loss(*logits, batch) * loss.count(batch)[0]


def certain_of(vocabulary, ids):
    return CERTAIN * one_hot(ids, len(vocabulary.core)).float()


def noise(vocabulary, ids):
    generator = torch.Generator().manual_seed(len(ids))
    return torch.randn(len(ids), len(vocabulary.core), generator=generator).requires_grad_()


@pytest.mark.parametrize("names", PAIRS, ids=str)
def test_against_a_certain_teacher_it_is_the_cross_entropy_of_the_students_own_encoding(names):
    collator, loss, rows = setting(names)
    pair, taught, total = loss.aligner, 0, 0
    for row in rows:
        ours, theirs = ids = [completion(collator([row]), prefix) for prefix in ("", "teacher_")]
        logits = noise(pair.student, ours)
        (gradient,) = torch.autograd.grad(score(loss, logits, certain_of(pair.teacher, theirs), ids), logits)
        errors = (gradient - logits.softmax(-1) + one_hot(ours, logits.shape[1])).abs().sum(-1)
        # The last token is a stop, and any stop will do.
        grouped = [
            at for start, end, *_ in pair.align([ours], [theirs]).groups(0)[:-1] for at in range(start, end)
        ]
        taught, total = taught + int((errors[grouped] < 1e-3).sum()), total + len(grouped)
    assert taught >= 0.99 * total > 100


@pytest.mark.parametrize("names", [("pieces", "bytes"), ("bytes", "pieces"), 0], ids=str)
def test_free_logits_fitted_to_a_certain_teacher_write_the_students_own_encoding(names):
    collator, loss, rows = setting(names)
    for row in rows[:3]:
        ours, theirs = ids = [completion(collator([row]), prefix) for prefix in ("", "teacher_")]
        logits, teacher = noise(loss.aligner.student, ours), certain_of(loss.aligner.teacher, theirs)
        optimizer = torch.optim.Adam([logits], lr=0.5)
        for _ in range(30):
            optimizer.zero_grad()
            score(loss, logits, teacher, ids).backward()
            optimizer.step()
        assert logits.argmax(-1)[:-1].tolist() == ours[:-1].tolist()
        assert logits[-1].argmax() in loss.aligner.student.stop_ids


@pytest.mark.parametrize("names", PAIRS, ids=str)
def test_on_policy_a_wrong_token_is_pushed_down_and_the_right_one_up(names):
    collator, loss, rows = setting(names)
    pair, generator, raised_own = loss.aligner, random.Random(0), []
    spell = pair.student.core.token_bytes
    words = [id for id in range(len(pair.student.core)) if spell(id).isalnum()]
    for row in rows:
        batch = collator([row])
        right, wanted = completion(batch), completion(batch, "teacher_")
        alignment = pair.align([right], [wanted])
        groups = [] if alignment.left_out.any() else alignment.groups(0)
        inner = [at for a, b, c, d in groups if (b - a, d - c) != (1, 1) for at in range(a, b) if at < 24]
        rests = [b"".join(map(spell, right[at:].tolist())) for at in range(len(right))]
        for at in generator.sample(inner, min(len(inner), 5)):
            wrong = next(id for id in generator.sample(words, 20) if spell(id)[0] not in rests[at][:2])
            sample = collator.with_completions(batch, [[*right[:at].tolist(), wrong, int(right[-1])]])
            ours, theirs = ids = completion(sample), completion(sample, "teacher_")
            if pair.align([ours], [theirs]).left_out.any():
                continue
            # The teacher is certain of the right text for as long as its own tokens have followed it.
            shared = min(len(theirs), len(wanted))
            known = min(int((theirs[:shared] == wanted[:shared]).cumprod(0).sum()) + 1, shared)
            teacher = torch.zeros(len(theirs), len(pair.teacher.core))
            teacher[:known] = certain_of(pair.teacher, wanted[:known])
            unsaid = b"".join(map(pair.teacher.core.token_bytes, wanted[known:].tolist()))
            if len(unsaid) >= len(rests[at]):
                # Its tokens left the right text's before the mistake, so no row of its speaks of it.
                continue
            # The student finds its own sample likely.
            logits = noise(pair.student, ours) + certain_of(pair.student, ours) / 6
            (grads,) = torch.autograd.grad(score(loss, logits, teacher, ids), logits)
            assert grads[at, wrong] > 0
            raised = (grads[: at + 1] < 0).nonzero().tolist()
            assert any(
                spell(id) and id != ours[row] and rests[row].startswith(spell(id)) for row, id in raised
            )
            raised_own.append(bool(grads[at, right[at]] < 0))
    # Otherwise it is another spelling of the right text: the teacher has not said what follows its token.
    assert sum(raised_own) >= 0.7 * len(raised_own) > 10


@pytest.mark.parametrize("name", ["smollm2", "pythia", "pieces", "bytes", *FOLDERS])
@pytest.mark.parametrize("beta", [0.0, 0.5, 1.0])
def test_equal_models_score_zero(name, beta):
    pair = aligner(name, name)
    ids = completion(GOLDCollator(pair)([{"prompt": "Q\n", "completion": CROSSING}]))
    logits = noise(pair.student, ids)
    value = score(DistillationLoss(pair, objective="prefix", beta=beta), logits, logits.detach(), [ids, ids])
    assert abs(value) < 1e-4
    assert torch.autograd.grad(value, logits)[0].abs().max() < 1e-5
