"""Σ |sort(student) − sort(teacher)| over the unmatched ids, without sorting either vector.

The value and the gradient need only one sign an entry: whether it is above the other side's entry of
the same rank. Both vectors are counted into the same buckets, which gives each bucket's range of ranks
on each side. Where the two ranges do not overlap, the whole bucket shares a sign. The other buckets
are *contested*, and only their entries are listed and sorted, by a stable radix sort within one program.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from gold.loss.cuda.elements import BLOCK, program
from gold.loss.cuda.launch import launch
from gold.loss.cuda.rows import Vectors, base_logits, load_logs

# A pass sorts by two bits. The counts of the digits 0, 1 and 2 share one int64, so one scan serves all.
COUNT_BITS = tl.constexpr(21)
LONGEST = tl.constexpr(2**21 - 1)
SIGN_BIT = tl.constexpr(-(2**31))


@triton.jit
def sort_descending(logits: tl.tensor, ids: tl.tensor, spare: tl.tensor, length: tl.tensor) -> None:
    """Sorts `ids` in place. Has a barrier at each end, so the caller needs none."""
    # Widened to float32, a narrower type has zeros in its low bits. An even count of passes ends in `ids`.
    lowest_bit: tl.constexpr = (23 - logits.dtype.element_ty.fp_mantissa_width) // 4 * 4
    tl.debug_barrier()
    if length > 1:
        source, target = ids, spare
        for bit in range(lowest_bit, 32, 2):
            _distribute(logits, source, target, length, bit)
            source, target = target, source


@triton.jit
def _distribute(
    logits: tl.tensor, source: tl.tensor, target: tl.tensor, length: tl.tensor, bit: tl.tensor
) -> None:
    counts = tl.full((BLOCK,), 0, tl.int64)
    for start in range(0, length, BLOCK):
        counts += _read_digits(logits, source, start + tl.arange(0, BLOCK), length, bit)[2]
    totals = tl.sum(counts)

    seen = tl.full((), 0, tl.int64)
    for start in range(0, length, BLOCK):
        places = start + tl.arange(0, BLOCK)
        ids, digits, ones = _read_digits(logits, source, places, length, bit)
        before = seen + tl.cumsum(ones, 0) - ones
        seen += tl.sum(ones)
        # An entry goes after all with a lower digit, and after the earlier ones with its own.
        destinations = tl.where(digits == 3, places, 0)
        for digit in tl.static_range(3):
            earlier = ((before >> digit * COUNT_BITS) & LONGEST).to(tl.int32)
            total = ((totals >> digit * COUNT_BITS) & LONGEST).to(tl.int32)
            destinations += tl.where(digits > digit, total, 0)
            destinations += tl.where(digits == digit, earlier, tl.where(digits == 3, -earlier, 0))
        tl.store(target + destinations, ids, places < length)
    tl.debug_barrier()


@triton.jit
def _read_digits(
    logits: tl.tensor, source: tl.tensor, places: tl.tensor, length: tl.tensor, bit: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The ids at `places`, two bits of each one's key, and what each adds to the packed counts."""
    inside = places < length
    ids = tl.load(source + places, inside, 0)
    bits = tl.load(logits + ids, inside, 0.0).to(tl.float32).to(tl.int32, bitcast=True)
    # Read as unsigned, a key rises as the logit falls, and is the same for both zeros.
    keys = tl.where(bits < 0, bits, -bits ^ SIGN_BIT)
    digits = (keys >> bit) & 3
    return ids, digits, (inside & (digits < 3)).to(tl.int64) << (digits * COUNT_BITS).to(tl.int64)


# The last bucket starts 102 nats down, where float32 ends. It holds zeros, whose sign does not matter.
BUCKETS, BUCKETS_PER_NAT = tl.constexpr(4096), tl.constexpr(40.0)
# The verdict on a bucket that the student wins. Its negative is a win of the teacher.
AHEAD = tl.constexpr(2**30)
PROGRAMS_PER_PROCESSOR = 2


class Entries(NamedTuple):
    """The entries of one side's vectors that are compared by rank."""

    vectors: Vectors
    ids: Tensor
    length: int


def sorted_l1(student: Entries, teacher: Entries, distances: Tensor, groups: int) -> Tensor:
    """Fills `distances`, [groups, 2], with each distance and the sum of its slopes in ln s.

    Returns [groups, student's width], which holds each sign at the student's compared ids.
    """
    device = distances.device
    counts = [torch.zeros((groups, BUCKETS.value), dtype=torch.int32, device=device) for _ in range(2)]
    for entries, histogram in zip((student, teacher), counts, strict=True):
        launch(count_buckets, groups, entries, histogram)
    verdicts = torch.empty_like(counts[0])
    launch(judge_buckets, groups, *counts, verdicts)
    del counts, histogram

    # Every entry may be contested, so a few programs take turns with the groups and reuse their lists.
    processors = torch.cuda.get_device_properties(device).multi_processor_count if distances.is_cuda else 1
    programs = min(groups, PROGRAMS_PER_PROCESSOR * processors)
    lists = verdicts.new_empty((programs, 3, max(student.length, teacher.length)))
    signs = torch.empty((groups, student.vectors.rows.width), dtype=torch.int8, device=device)
    arguments = student, teacher, verdicts, lists, lists.shape[2], signs, distances, groups
    launch(sign_entries, programs, *arguments)
    return signs


@triton.jit
def _read(entries: Entries, group: tl.tensor, places: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The ids at `places`, their logarithms and their buckets. Past the end, the entries are zeros."""
    inside = places < entries.length
    ids = tl.load(entries.ids + places, inside, 0)
    logs = load_logs(entries.vectors, group, ids, inside)
    depths = logs * -BUCKETS_PER_NAT
    # NaN fails the comparison, and so stays within the table.
    return ids, logs, tl.where(depths < BUCKETS - 1, tl.maximum(depths, 0.0), BUCKETS - 1.0).to(tl.int32)


@triton.jit
def count_buckets(entries: Entries, counts: tl.tensor) -> None:
    group = program()
    for start in range(0, entries.length, BLOCK):
        buckets = _read(entries, group, start + tl.arange(0, BLOCK))[2]
        tl.atomic_add(counts + group * BUCKETS + buckets, 1, buckets < BUCKETS - 1, sem="relaxed")


@triton.jit
def judge_buckets(student_counts: tl.tensor, teacher_counts: tl.tensor, verdicts: tl.tensor) -> None:
    """A contested bucket's verdict is how much further on a rank stands in the teacher's list."""
    buckets = program() * BUCKETS + tl.arange(0, BUCKETS)
    student_count, teacher_count = tl.load(student_counts + buckets), tl.load(teacher_counts + buckets)
    gain = student_count - teacher_count
    lead = tl.cumsum(gain, 0) - gain
    ahead, behind = lead >= teacher_count, lead + student_count <= 0
    unlisted_lead = tl.cumsum(tl.where(ahead | behind, gain, 0), 0)
    tl.store(verdicts + buckets, tl.where(ahead, AHEAD, tl.where(behind, -AHEAD, unlisted_lead)))


@triton.jit(do_not_specialize=["groups"])
def sign_entries(
    student: Entries,
    teacher: Entries,
    all_verdicts: tl.tensor,
    lists: tl.tensor,
    capacity: tl.tensor,
    all_signs: tl.tensor,
    distances: tl.tensor,
    groups: tl.tensor,
) -> None:
    student_list = lists + program() * 3 * capacity
    teacher_list = student_list + capacity
    spare = teacher_list + capacity
    for turn in range(tl.program_id(0), groups, tl.num_programs(0)):
        group = tl.cast(turn, tl.int64)
        verdicts = all_verdicts + group * BUCKETS
        signs = all_signs + group * student.vectors.rows.width
        student_sum, student_length = _sign_uncontested(student, group, verdicts, student_list, signs, 1)
        teacher_sum, teacher_length = _sign_uncontested(teacher, group, verdicts, teacher_list, signs, -1)
        sort_descending(base_logits(student.vectors, group), student_list, spare, student_length)
        sort_descending(base_logits(teacher.vectors, group), teacher_list, spare, teacher_length)
        student_side = student.vectors, student_list, student_length
        teacher_side = teacher.vectors, teacher_list, teacher_length
        student_sum += _sign_contested(student_side, teacher_side, group, verdicts, signs, 1)
        teacher_sum += _sign_contested(teacher_side, student_side, group, verdicts, signs, -1)
        tl.store(distances + 2 * group, student_sum + teacher_sum)
        tl.store(distances + 2 * group + 1, student_sum)
        # The next group overwrites the lists.
        tl.debug_barrier()


@triton.jit
def _sign_uncontested(
    entries: Entries,
    group: tl.tensor,
    verdicts: tl.tensor,
    listed: tl.tensor,
    signs: tl.tensor,
    side: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Σ sign · entry, and how many entries were listed instead. `side` is 1 for the student, else -1."""
    signed = tl.full((BLOCK,), 0, tl.float32)
    length = tl.full((), 0, tl.int32)
    for start in range(0, entries.length, BLOCK):
        places = start + tl.arange(0, BLOCK)
        ids, logs, buckets = _read(entries, group, places)
        verdict = tl.load(verdicts + buckets) * side
        sign = (verdict == AHEAD).to(tl.int32) - (verdict == -AHEAD).to(tl.int32)
        signed += sign * tl.exp(logs)
        if side == 1:
            tl.store(signs + ids, sign.to(tl.int8), (places < entries.length) & (sign != 0))
        contested = (sign == 0).to(tl.int32)
        tl.store(listed + length + tl.cumsum(contested, 0) - 1, ids, sign == 0)
        length += tl.sum(contested)
    return tl.sum(signed), length


@triton.jit
def _sign_contested(
    own: tl.tuple,
    other: tl.tuple,
    group: tl.tensor,
    verdicts: tl.tensor,
    signs: tl.tensor,
    side: tl.constexpr,
) -> tl.tensor:
    """Σ sign · entry over one side's sorted list.

    A partner in another bucket may be unlisted, but what stands in its place compares the same way.
    """
    vectors, listed, length = own
    other_vectors, other_listed, other_length = other
    signed = tl.full((BLOCK,), 0, tl.float32)
    for start in range(0, length, BLOCK):
        places = start + tl.arange(0, BLOCK)
        ids, logs, buckets = _read(Entries(vectors, listed, length), group, places)
        partners = places + tl.load(verdicts + buckets) * side
        exists = (places < length) & (partners >= 0) & (partners < other_length)
        partner_logs = load_logs(other_vectors, group, tl.load(other_listed + partners, exists, 0), exists)
        sign = tl.where(
            partners < 0, -1, (logs > partner_logs).to(tl.int32) - (logs < partner_logs).to(tl.int32)
        )
        signed += sign * tl.exp(logs)
        if side == 1:
            tl.store(signs + ids, sign.to(tl.int8), places < length)
    return tl.sum(signed)
