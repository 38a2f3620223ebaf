"""What `prefix` must and must not see, and its value against a slow reading of the definition."""

import itertools
import math
from collections import defaultdict

import pytest
import torch

from gold import DistillationLoss, GOLDCollator
from support import NAMES, TEXTS, aligner, chat, encode, random_logits

CERTAIN = 40.0


def certain_logits(vocabulary, labels, instead=None, sureness=CERTAIN):
    """Sure of each realised token, but of `instead[n]` at the n-th one."""
    wanted = labels.roll(-1, 1).clamp(min=0)
    positions = (labels[0, 1:] != -100).nonzero()[:, 0]
    for index, id in (instead or {}).items():
        wanted[0, positions[index]] = id
    return sureness * torch.nn.functional.one_hot(wanted, len(vocabulary.core)).float()


def total(names, row, instead=None, objective="prefix", sureness=CERTAIN):
    """The sum of the terms when the teacher is sure of the text."""
    pair = aligner(*names)
    batch, loss = GOLDCollator(pair)([row]), DistillationLoss(pair, objective=objective)
    student = certain_logits(pair.student, batch["labels"], instead, sureness)
    teacher = certain_logits(pair.teacher, batch["teacher_labels"], None, sureness)
    return (loss(student, teacher, batch) * loss.count(batch)[0]).item()


def token(name, text):
    (id,) = encode(name, text)
    return id


def test_auto_is_prefix_across_tokenizers_and_jsd_within_one():
    assert DistillationLoss(aligner("bytes", "pieces")).objective == "prefix"
    assert DistillationLoss(aligner("bytes", "bytes")).objective == "jsd"
    with pytest.raises(ValueError, match="prefix needs groups"):
        DistillationLoss(aligner("bytes", "pieces"), use_extended_uld=False)


@pytest.mark.parametrize("names", [("pythia", "smollm2"), ("gpt2", "pieces"), ("pieces", "bytes")])
@pytest.mark.parametrize("objective", ["prefix", "uld"])
def test_models_sure_of_the_same_text_score_zero_however_they_split_it(names, objective):
    for text in TEXTS[:8]:
        assert total(names, chat("Q", text), objective=objective) == pytest.approx(0, abs=1e-4)


@pytest.mark.parametrize("teacher", ["smollm2", "pieces"])
@pytest.mark.parametrize(
    ("text", "position", "wrong"),
    [
        ("It is 204", 2, " 205"),
        ("204", 0, "304"),
        ("7", 0, "8"),
        ("The end", 0, "7"),
        ("20 apples", 0, "204"),
    ],
)
def test_a_student_sure_of_other_digits_scores_high(teacher, text, position, wrong):
    instead = {position: token("gpt2", wrong)}
    assert total(("gpt2", teacher), chat("Q", text), instead) > CERTAIN / 2


def test_uld_cannot_see_a_wrong_digit():
    assert total(("gpt2", "smollm2"), chat("Q", "7"), {0: token("gpt2", "8")}, "uld") == pytest.approx(
        0, abs=1e-4
    )


def test_no_certainty_clamps_the_loss():
    loss = total(("gpt2", "smollm2"), chat("Q", "7"), {0: token("gpt2", "8")}, sureness=1e4)
    assert loss == pytest.approx(1e4, rel=1e-2)


def test_a_teacher_sure_to_stop_raises_the_students_stop_though_spelled_differently():
    pair = aligner("bytes", "pieces")
    batch = GOLDCollator(pair)([chat("Q", "a")])
    student = torch.zeros(*batch["labels"].shape, len(pair.student.core), requires_grad=True)
    DistillationLoss(pair)(student, certain_logits(pair.teacher, batch["teacher_labels"]), batch).backward()
    assert (student.grad[0, -2] < 0).nonzero()[:, 0].tolist() == sorted(pair.student.stop_ids)


@pytest.mark.parametrize(
    ("names", "position", "teachers_choice", "raised"),
    [
        # Pythia lists a newline with spaces as a token, but never emits it.
        (("pythia", "smollm2"), 0, "\n" + 7 * " ", 8 * " "),
        (("pythia", "smollm2"), 1, " return", "return"),
        (("smollm2", "pythia"), 1, 8 * " ", "\n" + 7 * " "),
        (("smollm2", "pythia"), 2, "return", " return"),
    ],
)
def test_code_is_taught_in_the_students_own_indents(names, position, teachers_choice, raised):
    pair = aligner(*names)
    batch = GOLDCollator(pair)([{"prompt": "if a:", "completion": "\n    pass"}])
    student = torch.zeros(*batch["labels"].shape, len(pair.student.core), requires_grad=True)
    instead = {position: token(names[1], teachers_choice)}
    gradients = [
        torch.autograd.grad(DistillationLoss(pair)(student, teacher, batch), student)[0][0]
        for teacher in (certain_logits(pair.teacher, batch["teacher_labels"], how) for how in (instead, None))
    ]
    strongest = (gradients[0] - gradients[1]).min(dim=0).values.argmin()
    assert pair.student.core.token_bytes(strongest) == raised.encode()


@pytest.mark.parametrize("teachers_choice", ["\n" + 32 * " ", "\n\n" + 3 * " ", 2 * " " + "\n"])
def test_no_teacher_asks_for_a_token_that_the_student_never_emits(teachers_choice):
    pair = aligner("pythia", "smollm2")
    batch = GOLDCollator(pair)([{"prompt": "if a:", "completion": "\n    pass"}])
    texts = [pair.student.core.token_bytes(id) for id in range(len(pair.student.core))]
    student = torch.zeros(*batch["labels"].shape, len(texts))
    student[..., [id for id, text in enumerate(texts[:50254]) if b"  " in text]] = -1000
    teacher = certain_logits(pair.teacher, batch["teacher_labels"], {0: token("smollm2", teachers_choice)})
    # A uniform guess costs 11 nats a term, and one such token would cost 1,000.
    assert DistillationLoss(pair)(student, teacher, batch) < 50


@pytest.mark.parametrize(("student", "teacher"), list(itertools.combinations(NAMES, 2)))
def test_the_loss_is_finite_on_every_pair(student, teacher):
    pair = aligner(student, teacher)
    batch = GOLDCollator(pair)([chat("Q", "204 Hugging 中🎉 e\u0301\x04\n    x")])
    ours, theirs = random_logits(pair, batch, spread=30.0, dtype=torch.float32)
    for beta in (0.0, 1.0):
        loss = DistillationLoss(pair, objective="prefix", beta=beta)(ours, theirs, batch)
        assert 0 < loss.item() < math.inf
        assert torch.autograd.grad(loss, ours)[0].isfinite().all()


class Reading:
    """One side under the definition, with dictionaries and no help from the Rust tables."""

    def __init__(self, vocabulary, atoms, logits, labels):
        self.vocabulary, self.atoms = vocabulary, atoms
        self.ids = labels[labels != -100].tolist()
        self.rows = logits[:-1][labels[1:] != -100].softmax(-1).tolist()

    def split(self, id, unspaced=False):
        if id in self.vocabulary.stop_ids:
            return ("STOP",)
        data, pieces = self.vocabulary.core.token_bytes(id), ()
        if not data:
            return ("OTHER",)
        data = data.removeprefix(b" ") if unspaced else data
        while data:
            piece = next((data[:n] for n in range(len(data), 0, -1) if data[:n] in self.atoms), None)
            pieces, data = (*pieces, piece or "OTHER"), data[len(piece or "?") :]
        return pieces

    def after(self, row, spelled, unspaced):
        masses = defaultdict(float)
        for id, mass in enumerate(self.rows[row]):
            atoms = (*self.split(id, unspaced), "REST")
            if atoms[: len(spelled)] == spelled:
                masses[atoms[len(spelled)]] += mass
        return masses

    def steps(self, start, end, fresh, spaced):
        """(masses, in mid-token, realised atom) before each atom of a group."""
        for row in range(start, end):
            unspaced = spaced and row == 0
            atoms = self.split(self.ids[row], unspaced)
            for depth, atom in enumerate(atoms):
                if depth or unspaced:
                    yield self.after(row, atoms[:depth], unspaced), True, atom
                    continue
                masses, was_unspaced = defaultdict(float, REST=1.0), spaced and row == 1
                if not (fresh and row == start):
                    masses = self.after(row - 1, self.split(self.ids[row - 1], was_unspaced), was_unspaced)
                ended = masses.pop("REST")
                for first, mass in self.after(row, (), False).items():
                    masses[first] += ended * mass
                yield masses, False, atom


def slow_term(steps):
    realised, sides = {atom for _, _, atom in steps}, []
    for masses, _, _ in steps:
        sides.append(defaultdict(float))
        for atom, mass in masses.items():
            possible = all(atom in other for other, inside, _ in steps if inside)
            sides[-1]["realised" if atom in realised else atom if possible else "REST"] += mass
    shared = sides[0].keys() & sides[1].keys()
    s, t = ([side[name] / sum(side[name] for name in shared) for name in shared] for side in sides)
    return sum(theirs * math.log(theirs / ours) for ours, theirs in zip(s, t, strict=True))


@pytest.mark.parametrize("names", [("bytes", "pieces"), ("pieces", "bytes")])
@pytest.mark.parametrize("text", ["204 or 20 apples", "Imagine a colorful telescope", "a▁b 中 the end"])
def test_the_value_is_that_of_the_definition(names, text):
    pair = aligner(*names)
    batch = GOLDCollator(pair)([chat("Q", text)])
    logits = random_logits(pair, batch, padding=(4, 0))
    vocabularies, labels = (pair.student, pair.teacher), (batch["labels"][0], batch["teacher_labels"][0])
    atoms = set.intersection(
        *({side.core.token_bytes(id) for id in range(len(side.core))} for side in vocabularies)
    )
    sides = [Reading(vocabularies[side], atoms, logits[side][0], labels[side]) for side in (0, 1)]
    groups, expected, ends = pair.align([sides[0].ids], [sides[1].ids]).groups(0), 0.0, None
    for group in groups:
        walks = [
            sides[side].steps(*group[2 * side : 2 * side + 2], group[0::2] != ends, names[side] == "pieces")
            for side in (0, 1)
        ]
        for steps in zip(*walks, strict=False):
            expected += slow_term(steps)
            if steps[0][2] != steps[1][2]:
                break
        ends = group[1::2]
    assert DistillationLoss(pair)(*logits, batch).item() == pytest.approx(expected / len(groups), rel=1e-9)
