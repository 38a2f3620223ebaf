"""Shortens a row for both models at once, cutting completions only between groups."""

from collections.abc import Sequence

from gold.align import Aligner
from gold.data.batch import Sample
from gold.data.encoder import Encoder


def keep_start(
    samples: Sequence[Sample], encoders: Sequence[Encoder], aligner: Aligner, max_length: int, reserve: int
) -> list[Sample]:
    """Drops the end. A prompt that leaves no room at all gives up its start for `reserve` tokens."""
    contexts = [
        context
        if len(context) < max_length
        else encoder.keep_end(context, max_length - min(len(completion), reserve))
        for (context, completion), encoder in zip(samples, encoders, strict=True)
    ]
    room = [max_length - len(context) for context in contexts]
    ends = [(0, 0), *(group[1::2] for group in _groups(samples, aligner)), _lengths(samples)]
    cut = max(end for end in ends if end[0] <= room[0] and end[1] <= room[1])
    return [Sample(contexts[side], samples[side].completion[: cut[side]]) for side in (0, 1)]


def keep_end(
    samples: Sequence[Sample], encoders: Sequence[Encoder], aligner: Aligner, max_length: int
) -> list[Sample]:
    """Drops the start. If the completion alone is too long, its start becomes context."""
    lengths = _lengths(samples)
    starts = [(0, 0), *(group[0::2] for group in _groups(samples, aligner)), lengths]
    cut = min(start for start in starts if max(lengths[0] - start[0], lengths[1] - start[1]) < max_length)
    return [
        Sample(encoder.keep_end(context + ids[:start], max_length - len(ids) + start), ids[start:])
        for (context, ids), encoder, start in zip(samples, encoders, cut, strict=True)
    ]


def _lengths(samples: Sequence[Sample]) -> tuple[int, int]:
    return len(samples[0].completion), len(samples[1].completion)


def _groups(samples: Sequence[Sample], aligner: Aligner) -> list[tuple[int, int, int, int]]:
    return aligner.align([samples[0].completion], [samples[1].completion]).groups(0)
