import itertools
import json
import pickle
import random
import subprocess
import sys
import tracemalloc
from collections import defaultdict

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer

from gold import Aligner, _core
from support import HUB, LOSSY, NAMES, TEXTS, aligner, encode, spell, tokenizer

ALPHABET = [
    *"abcdefgh  \n\t0123456789.,=>",
    "é",
    "e\u0301",
    "中",
    "文",
    "🎉",
    "ا",
    "\x04",
    "▁",
    " the",
    "    ",
]


def checked_groups(pair, student_ids, teacher_ids):
    """One row's groups, after checking that they are ordered, equal in bytes and as short as can be."""
    alignment = pair.align([student_ids], [teacher_ids])
    groups, ends = alignment.groups(0), (0, 0)
    for index, (s_start, s_end, t_start, t_end) in enumerate(groups):
        assert ends[0] <= s_start < s_end
        assert ends[1] <= t_start < t_end
        sides = [(pair.student, student_ids[s_start:s_end]), (pair.teacher, teacher_ids[t_start:t_end])]
        ours, theirs = (spell(*side) for side in sides)
        assert ours == theirs or (index == 0 and (ours == b" " + theirs or theirs == b" " + ours))
        inner = [
            {len(spell(side, ids[cut:])) for cut in range(len(ids))} - {0, len(ours), len(theirs)}
            for side, ids in sides
        ]
        assert not inner[0] & inner[1]
        ends = s_end, t_end
    ours, theirs = spell(pair.student, student_ids), spell(pair.teacher, teacher_ids)
    if ours and theirs and (ours in (theirs, b" " + theirs) or theirs == b" " + ours):
        assert sum(group[1] - group[0] for group in groups) == len(student_ids)
        assert sum(group[3] - group[2] for group in groups) == len(teacher_ids)
        assert not alignment.left_out.any()
    return groups


def random_split(vocabulary, data, rng, cache={}):  # noqa: B006
    """Any tokens that spell `data`, not the ones that the encoder would pick."""
    if vocabulary not in cache:
        cache[vocabulary] = {vocabulary.core.token_bytes(id): id for id in range(len(vocabulary.core))}
    ids, by_bytes = [], cache[vocabulary]
    while data:
        piece = rng.choice([data[:n] for n in range(1, min(9, len(data) + 1)) if data[:n] in by_bytes])
        ids.append(by_bytes[piece])
        data = data[len(piece) :]
    return ids


@pytest.mark.parametrize(("student", "teacher"), list(itertools.combinations(NAMES, 2)))
def test_groups_spell_equal_bytes_on_every_pair(student, teacher):
    pair, rng = aligner(student, teacher), random.Random(0)
    texts = TEXTS + ["".join(rng.choices(ALPHABET, k=rng.randrange(40))) for _ in range(60)]
    groups = [checked_groups(pair, encode(student, text), encode(teacher, text)) for text in texts]
    assert len(groups[0]) >= 6


@pytest.mark.parametrize("name", [name for name in NAMES if name not in LOSSY])
def test_token_bytes_spell_what_the_tokenizer_decodes(name):
    vocabulary = aligner(name, "bytes").student
    for text in TEXTS:
        ids = encode(name, "x" + text)
        decoded = tokenizer(name).backend_tokenizer.decode(ids)
        assert spell(vocabulary, ids).decode().removeprefix(" ") == decoded


@pytest.mark.parametrize(
    ("student", "teacher"), [("gpt2", "pieces"), ("bytes", "pythia"), ("pieces", "pieces")]
)
def test_non_canonical_splits_are_covered_whole(student, teacher):
    pair, rng = aligner(student, teacher), random.Random(1)
    for _ in range(300):
        data = "".join(rng.choices(ALPHABET, k=rng.randrange(1, 40))).encode()
        assert checked_groups(
            pair, random_split(pair.student, data, rng), random_split(pair.teacher, data, rng)
        )


@pytest.mark.parametrize("student", ["gpt2", "pieces"])
def test_invalid_bytes_cost_only_the_groups_that_hold_them(student):
    pair, rng = aligner(student, "bytes"), random.Random(2)
    for _ in range(300):
        words = [word.encode() for word in rng.choices(["中", " the", "é", "12", "🎉", " cat"], k=12)]
        ours, theirs, stray = [], [], 0
        for word in words:
            if rng.random() < 0.3:
                ours += random_split(pair.student, rng.choice([b"\xff", b"\xc0", b"\xfe"]), rng)
                stray += 1
            ours += random_split(pair.student, word, rng)
            theirs += random_split(pair.teacher, word, rng)
        checked_groups(pair, ours, theirs)
        assert pair.align([ours], [theirs]).left_out.tolist() == [[stray, 0]]


def test_random_ids_give_valid_groups():
    pair, rng = aligner("bytes", "pieces"), random.Random(3)
    for _ in range(300):
        ours = rng.choices(range(3, 702), k=rng.randrange(60))
        theirs = encode("pieces", pair.student.core.decode(ours))
        checked_groups(pair, ours, theirs)


@pytest.mark.parametrize(
    ("student", "teacher", "text", "left_out"),
    [
        ("gpt2", "pythia", "one e\u0301 two", (" e\u0301", " é")),
        ("gpt2", "smollm2", "one \x04 two", ("\x04", "")),
        ("gpt2", "t5", "one " + "中文" * 100 + " two", (" " + "中文" * 100, " ")),
    ],
)
def test_alignment_resumes_right_after_a_difference(student, teacher, text, left_out):
    pair, ids = aligner(student, teacher), (encode(student, text), encode(teacher, text))
    groups = checked_groups(pair, *ids)
    for side, vocabulary in enumerate((pair.student, pair.teacher)):
        grouped = {position for group in groups for position in range(*group[2 * side : 2 * side + 2])}
        rest = [id for position, id in enumerate(ids[side]) if position not in grouped]
        assert spell(vocabulary, rest).strip() == left_out[side].encode().strip()
        assert pair.align([ids[0]], [ids[1]]).left_out[0, side] == len(rest)


def test_a_lossy_tokenizer_aligns_every_word_that_it_keeps():
    text = "".join(f"{'中文' * 20} Paris\n\n    and London " for _ in range(30))
    pair, ours = aligner("gpt2", "t5"), encode("gpt2", text)
    spelled = [spell(pair.student, ours[g[0] : g[1]]) for g in checked_groups(pair, ours, encode("t5", text))]
    assert (spelled.count(b" Paris"), spelled.count(b" London")) == (30, 30)


def test_stop_tokens_match_by_role_and_padding_is_ignored():
    pair = aligner("pythia", "smollm2")
    ours, theirs = encode("pythia", "Hi there"), encode("smollm2", "Hi there")
    alignment = pair.align([[0, *ours, 0, 0], ours], [[*theirs, 2], [*theirs, 2]])
    assert alignment.groups(0) == [(1, 2, 0, 1), (2, 3, 1, 2), (3, 4, 2, 3)]
    assert alignment.groups(1) == alignment.groups(-1) == [(0, 1, 0, 1), (1, 2, 1, 2)]
    assert alignment.stopped.tolist() == [True, False]


def test_stop_ids_come_from_template_tokenizer_and_arguments():
    ids = tokenizer("bytes").convert_tokens_to_ids
    end, eos, turn = ids(["<|end|>", "<|eos|>", "<|turn|>"])
    for conversational, main, other in [(True, end, eos), (False, eos, end)]:
        pair = Aligner(
            tokenizer("bytes"), tokenizer("pieces"), student_stop_ids=turn, conversational=conversational
        )
        assert pair.student.stop_ids == (main, other, turn)
        assert [row for row in pair.matches.tolist() if row[0] < 3] == [[main, 2]]
        assert pair.align([[turn]], [[2]]).groups(0) == [(0, 1, 0, 1)]


@pytest.mark.parametrize("name", [name for name in NAMES if name not in LOSSY])
def test_among_equal_bytes_the_emitted_id_matches(name):
    pair = aligner(name, name)
    matched = set(pair.matches[:, 0].tolist())
    assert (pair.matches[:, 0] == pair.matches[:, 1]).all()
    by_bytes = defaultdict(list)
    for id in range(len(pair.student.core)):
        by_bytes[pair.student.core.token_bytes(id)].append(id)
    assert matched & set(by_bytes.pop(b"")) == {pair.student.stop_ids[0]}
    for spelling, ids in by_bytes.items():
        assert len(matched & set(ids)) == 1
        if len(ids) > 1:
            assert set(encode(name, "\x7f" + spelling.decode())) & set(ids) <= matched


def test_matches_go_by_bytes_not_by_spelling():
    pair = aligner("gpt2", "xlm-r")
    matches = dict(pair.matches.tolist())
    ours, theirs = tokenizer("gpt2").convert_tokens_to_ids, tokenizer("xlm-r").convert_tokens_to_ids
    assert matches[ours("Ġthe")] == theirs("▁the")
    assert matches[ours("Ã©")] == theirs("é")
    assert ours("é") not in matches
    assert len(set(matches.values())) == len(pair.matches)


def test_lists_arrays_and_tensors_agree_and_spans_need_no_copy():
    pair = aligner("gpt2", "pythia")
    ours, theirs = [encode("gpt2", TEXTS[0])] * 2000, [encode("pythia", TEXTS[0])] * 2000
    expected = pair.align(ours[:1], theirs[:1]).groups(0)
    for convert in (
        list,
        np.array,
        torch.tensor,
        np.asfortranarray,
        lambda rows: [torch.tensor(row, dtype=torch.int32) for row in rows],
        lambda rows: [np.array(row, np.uint16) for row in rows],
        lambda rows: np.array(rows, ">i8"),
        lambda rows: np.repeat(rows, 2, axis=1)[:, ::2],
    ):
        alignment = pair.align(convert(ours), convert(theirs))
        assert all(alignment.groups(row) == expected for row in range(2000))
    assert torch.from_numpy(alignment.spans).data_ptr() == alignment.spans.ctypes.data
    assert alignment.spans[-1, 1] == 2000 * len(ours[0])
    assert len(pair.align([], [])) == 0


@pytest.mark.parametrize("convert", [np.array, torch.tensor])
def test_arrays_are_read_where_they_lie(convert):
    pair, ids = aligner("gpt2", "pythia"), convert([[7] * 1000] * 200)
    pair.align(ids[:1], ids[:1])
    tracemalloc.start()
    try:
        alignment = pair.align(ids, ids)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(alignment) == 200
    assert peak < ids.nbytes / 10


@pytest.mark.parametrize("wrong", [-100, 2**32 + 7, 10**6])
def test_a_wrong_id_in_an_array_is_named(wrong):
    with pytest.raises(ValueError, match=str(wrong)):
        aligner("gpt2", "pythia").align(np.array([[7, wrong]]), np.array([[7, 7]]))


class Rows(torch.utils.data.Dataset):
    def __init__(self, pair):
        self.pair = pair

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return len(self.pair.align([[40, 41] * 500] * 40, [[40, 41] * 500] * 40).spans)


def test_objects_pickle_and_work_after_a_fork():
    pair = pickle.loads(pickle.dumps(aligner("bytes", "bytes")))
    assert np.array_equal(pair.matches, aligner("bytes", "bytes").matches)
    assert pickle.loads(pickle.dumps(pair.align([[40]], [[40]]))).groups(0) == [(0, 1, 0, 1)]
    assert Rows(pair)[0] == 40_000
    loader = torch.utils.data.DataLoader(
        Rows(pair), num_workers=2, multiprocessing_context="fork", timeout=60
    )
    assert [batch.item() for batch in loader] == [40_000] * 2


@pytest.mark.parametrize(
    ("student_ids", "error", "message"),
    [
        ([[5, -100]], ValueError, r"student_ids\[0\]\[1\]: token id -100"),
        ([[10**9]], ValueError, "1000000000"),
        ([[10**30]], ValueError, "10{30}"),
        ([[1.5]], TypeError, r"\[0\]\[0\] is 1.5"),
        ([[None]], TypeError, "None"),
        ([[5], [6]], ValueError, "2 rows but teacher_ids has 1"),
        ([5], TypeError, "single row"),
        (["text"], TypeError, "'text'"),
        (None, TypeError, "None"),
        (np.zeros((1, 1, 2), int), TypeError, r"is \[0, 0\]"),
    ],
)
def test_bad_ids_are_named(student_ids, error, message):
    with pytest.raises(error, match=message):
        aligner("bytes", "pieces").align(student_ids, [[5]])


def test_ids_in_a_padded_head_are_left_out():
    pair = Aligner(tokenizer("pythia"), tokenizer("pythia"), student_head_width=50304)
    alignment = pair.align([[100, 50303, 200]], [[100, 200]])
    assert (alignment.groups(0), alignment.left_out.tolist()) == ([(0, 1, 0, 1), (2, 3, 1, 2)], [[1, 0]])
    with pytest.raises(ValueError, match="50304"):
        pair.align([[50304]], [[1]])
    with pytest.raises(IndexError, match="row 1"):
        alignment.groups(1)


def test_unusable_tokenizers_are_refused_with_the_reason(tmp_path):
    with pytest.raises(ValueError, match=r"teacher tokenizer .*bert.* discards the whitespace"):
        Aligner(HUB["gpt2"], "google-bert/bert-base-uncased")
    with pytest.raises(TypeError, match="got int"):
        Aligner(3, HUB["gpt2"])
    (tmp_path / "tokenizer.json").write_text('{"model": 3}')
    with pytest.raises(ValueError, match=tmp_path.name):
        Aligner(tmp_path, HUB["gpt2"])


def test_damaged_json_raises_and_never_panics():
    source, rng = tokenizer("pieces").backend_tokenizer.to_str(), random.Random(4)
    outcomes = set()
    for _ in range(400):
        pipeline = node = json.loads(source)
        while True:
            key = rng.choice(list(node) if isinstance(node, dict) else range(len(node)))
            if not (isinstance(node[key], dict | list) and node[key] and rng.random() < 0.7):
                break
            node = node[key]
        node[key] = rng.choice([None, -1, 2**40, "", "▁", [], {}, [[]], 1.5, True])
        try:
            outcomes.add(len(_core.Vocabulary(json.dumps(pipeline), [], None)) > 0)
        except ValueError:
            outcomes.add("refused")
    assert outcomes == {True, "refused"}


def test_a_bare_tokenizers_object_works():
    bare = Tokenizer.from_str(tokenizer("bytes").backend_tokenizer.to_str())
    assert Aligner(bare, tokenizer("bytes")).shares_vocabulary


def test_aligning_needs_no_torch(student, teacher):
    program = (
        "import sys; sys.modules['torch'] = None; import gold; assert 'transformers' not in sys.modules;"
        f"print(gold.Aligner({student!r}, {teacher!r}).align([[0]], [[2]]).groups(0))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[(0, 1, 0, 1)]\n"
