"""The arithmetic on single entries that the kernels share."""

import triton
import triton.language as tl

from gold.loss import reference

# Four entries a thread. With more, their registers leave an H100 too few threads to hide its loads.
BLOCK = tl.constexpr(1024)
MOST_SLICES = tl.constexpr(16)
LOG_ZERO = tl.constexpr(reference.LOG_ZERO)
# Where a running maximum starts. From −∞, a block of masked logits would make NaN.
LOWEST = tl.constexpr(-3.4028234e38)
TINY = tl.constexpr(1.1754944e-38)


@triton.jit
def program() -> tl.tensor:
    """This program's number, wide enough to multiply by a vocabulary."""
    return tl.program_id(0).to(tl.int64)


def slices_of(width: int) -> int:
    """How many programs share a row of logits that is gathered from.

    With one, a thousand rows would be read at once. Those do not fit the GPU's cache, so each logit would
    bring its neighbours from memory again.
    """
    return min(triton.cdiv(width, 8 * BLOCK.value), MOST_SLICES.value)


@triton.jit
def program_and_slice(slices: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """This program's row or term, and which of its `slices` it has: every so many-th block."""
    return (tl.program_id(0) // slices).to(tl.int64), tl.program_id(0) % slices


@triton.jit
def log_mass(logits: tl.tensor, peak: tl.tensor, inverse_temperature: tl.tensor, top: tl.tensor) -> tl.tensor:
    """Tempered logits, shifted so that `peak` becomes `top`. NaN stays NaN."""
    # Fused by hand, so that every kernel rounds alike and puts an entry in the same bucket.
    logs = tl.fma(logits.to(tl.float32) - peak, inverse_temperature, top)
    return tl.where(logs < LOG_ZERO, LOG_ZERO, logs)


@triton.jit
def divergence(log_s: tl.tensor, log_t: tl.tensor, beta: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Each entry's share of D(s, t), and its slope in ln s."""
    s, t = tl.exp(log_s), tl.exp(log_t)
    if beta == 0:
        slope = s - t
        share = t * (log_t - log_s) + slope
    elif beta == 1:
        slope = s * (log_s - log_t)
        share = slope + (t - s)
    else:
        log_m = tl.log(beta * t + (1 - beta) * s + TINY)
        slope = (1 - beta) * s * (log_s - log_m)
        share = beta * t * (log_t - log_m) + slope
    return share, slope
