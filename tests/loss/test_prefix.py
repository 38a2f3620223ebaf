"""What `prefix` must and must not see, and its value against a slow reading of the definition."""

import itertools
import math
import random
from collections import defaultdict

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from gold import Aligner, DistillationLoss, GOLDCollator
from oracle import dense_loss
from support import NAMES, TEXTS, aligner, chat, encode, random_logits

pytestmark = pytest.mark.slow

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


@pytest.mark.parametrize("names", [("pythia", "smollm2"), ("pieces", "bytes"), ("bytes", "pieces")])
def test_samples_of_any_ids_give_a_finite_loss_whatever_the_chunks(names):
    pair, generator = aligner(*names), random.Random(0)
    collator, core = GOLDCollator(pair), pair.student.core
    odd = [
        id for id in range(len(core)) if not core.token_bytes(id).strip() and id not in pair.student.stop_ids
    ]
    samples = [
        [generator.choice(generator.choice([odd, range(len(core))])) for _ in range(6)] for _ in range(8)
    ]
    batch = collator.with_completions(collator([{"prompt": "Q"}] * len(samples)), samples)
    student, teacher = random_logits(pair, batch, dtype=torch.float32)
    values = [DistillationLoss(pair, beta=1.0, chunk_size=size)(student, teacher, batch) for size in (2, 99)]
    assert 0 < values[0].item() == pytest.approx(values[1].item(), rel=1e-5)
    assert torch.autograd.grad(values[0], student)[0].isfinite().all()


class Reading:
    """One side under the definition, with dictionaries and no help from the Rust walk."""

    def __init__(self, vocabulary, logits, ids, atom_of):
        self.vocabulary, self.ids, self.atom_of = vocabulary, ids, atom_of
        self.rows = logits.softmax(-1).tolist()
        # (row, id, bytes left) of each token that may still write the text, with its probability.
        self.candidates, self.row, self.left, self.path = {}, -1, b"", 1.0

    def spell(self, id):
        return b"$" if id in self.vocabulary.stop_ids else self.vocabulary.core.token_bytes(id) or b"?"

    def next_atoms(self):
        """The mass on each next atom, and whether a token begins here."""
        begins = not self.left
        if begins:
            if self.row >= 0:
                self.path = self.candidates.pop((self.row, self.ids[self.row], b""))
            self.row += 1
            self.left = self.spell(self.ids[self.row])
            for id, mass in enumerate(self.rows[self.row]):
                self.candidates[self.row, id, self.spell(id)] = self.path * mass
        masses = defaultdict(float)
        for (_, _, left), mass in self.candidates.items():
            masses[self.atom_of(left)] += mass
        return masses, begins

    def advance(self, realised, step):
        self.left = self.left[step:]
        kept = (item for item in self.candidates.items() if self.atom_of(item[0][2]) in realised)
        self.candidates = {(row, id, left[step:]): mass for (row, id, left), mass in kept}


def slow_loss(sides):
    total, reach = 0.0, 1.0
    while sides[0].row < len(sides[0].ids) - 1:
        steps = [side.next_atoms() for side in sides]
        realised, classes = {side.atom_of(side.left) for side in sides}, []
        for masses, _ in steps:
            classes.append(defaultdict(float))
            for atom, mass in masses.items():
                possible = all(atom in other for other, begins in steps if not begins)
                classes[-1]["realised" if atom in realised else atom if possible else "REST"] += mass
        s, t = (
            {name: side[name] / sum(side[key] for key in classes[0]) for name in classes[0]}
            for side in classes
        )
        reach = 1.0 if steps[0][1] else reach
        total += reach * sum(t[name] * math.log(t[name] / s[name]) for name in s if t[name])
        reach *= t["realised"]
        for side in sides:
            side.advance(realised, min(map(len, realised)))
    return total


def small_tokenizer(*merges):
    tokens = ["<eos>", *"riveds 2048", *("".join(merge.split("|")) for merge in merges)]
    vocabulary = {token.replace(" ", "Ġ"): id for id, token in enumerate(tokens)}
    backend = Tokenizer(models.BPE(vocabulary, [tuple(merge.split("|")) for merge in merges]))
    backend.pre_tokenizer, backend.decoder = (
        pre_tokenizers.ByteLevel(False, use_regex=False),
        decoders.ByteLevel(),
    )
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<eos>")


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("text", ["riverside", "2048 204 20", "ride rivers 48 side"])
def test_the_value_is_that_of_the_definition(order, text):
    tokenizers = [
        small_tokenizer("r|i", "v|e", "r|s", "ve|rs", "i|d", "id|e", "4|8", "2|0", "20|4", "ri|d"),
        small_tokenizer("r|i", "v|e", "ri|ve", "rive|r", "river|s", "i|d", "id|e", "s|ide", "r|s", "ve|rs"),
    ][::order]
    assert_is_the_definition(tokenizers, text)


@pytest.mark.parametrize("seed", range(40))
def test_the_walk_is_that_of_the_definition_on_random_merges(seed):
    generator = random.Random(seed)
    text = "".join(generator.choices("rive", k=16))

    def random_tokenizer():
        """Its merges are of neighbours in the text, so each makes a token that it emits."""
        pieces, merges = list(text), []
        for _ in range(generator.randint(2, 7)):
            start = generator.randrange(len(pieces) - 1)
            if "".join(pieces[start : start + 2]) not in {merge.replace("|", "") for merge in merges}:
                merges.append("|".join(pieces[start : start + 2]))
                pieces = small_tokenizer(*merges).tokenize(text)
        return small_tokenizer(*merges)

    assert_is_the_definition([random_tokenizer(), random_tokenizer()], text)


def assert_is_the_definition(tokenizers, text):
    pair = Aligner(*tokenizers)
    batch = GOLDCollator(pair)([{"prompt": " ", "completion": text}])
    shared = {token.replace("Ġ", " ").encode() for token in tokenizers[0].vocab.keys() & tokenizers[1].vocab}

    def atom_of(left):
        prefixes = (left[:length] for length in range(len(left), 0, -1))
        return next((atom for atom in prefixes if atom in shared | {b"$"}), "REST")

    logits, sides = random_logits(pair, batch, spread=1.0), []
    for vocabulary, rows, key in zip(
        (pair.student, pair.teacher), logits, ("labels", "teacher_labels"), strict=True
    ):
        labels = batch[key][0, 1:]
        sides.append(
            Reading(vocabulary, rows[0, :-1][labels != -100], labels[labels != -100].tolist(), atom_of)
        )
    loss, expected = DistillationLoss(pair, objective="prefix"), slow_loss(sides)
    for value in (loss(*logits, batch), dense_loss(loss, *logits, batch)):
        assert (value * loss.count(batch)[0]).item() == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("sampled", ["1", "<0x31>"])
def test_a_fallback_byte_is_pushed_down_and_its_ordinary_twin_up(sampled):
    pair = aligner("pieces", "bytes")
    collator, ids = GOLDCollator(pair), pair.student.tokenizer.convert_tokens_to_ids
    batch = collator.with_completions(collator([chat("Q")]), [ids(["▁a", sampled, "</s>"])])
    student = torch.zeros(*batch["labels"].shape, len(pair.student.core), requires_grad=True)
    DistillationLoss(pair)(student, certain_logits(pair.teacher, batch["teacher_labels"]), batch).backward()
    assert student.grad[0, -3, ids("1")] < 0 < student.grad[0, -3, ids("<0x31>")]


def test_the_manuals_example():
    def make(*numbers):
        vocabulary = {text: id for id, text in enumerate(["<eos>", "x", "0", "1", "2", "3", *numbers])}
        backend = Tokenizer(models.BPE(vocabulary, [tuple(number) for number in numbers]))
        backend.decoder = decoders.Fuse()
        return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<eos>")

    def logits(width, *rows):
        return (torch.tensor([[[row.get(id, 1e-12) for id in range(width)] for row in (*rows, {})]])).log()

    loss = DistillationLoss(Aligner(make("20", "21", "30"), make()))
    batch = {"labels": torch.tensor([[-100, 6]]), "teacher_labels": torch.tensor([[-100, 4, 2]])}
    teacher = logits(6, {4: 0.8, 5: 0.2}, {2: 0.9, 3: 0.1})
    assert loss(logits(9, {6: 0.2, 7: 0.3, 8: 0.5}), teacher, batch) == pytest.approx(0.633, abs=5e-4)
    assert loss(logits(9, {6: 0.72, 7: 0.08, 8: 0.2}), teacher, batch) == pytest.approx(0, abs=1e-5)
