"""A stable sort of a list of ids by their logits, in linear time, within one program."""

import triton
import triton.language as tl

from gold.loss.cuda.elements import BLOCK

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
