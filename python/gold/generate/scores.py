"""From an example's ids and a teacher's top k to the score columns of a row."""

from bisect import bisect_left
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gold.data.encoder import Encoder
from gold.data.example import Example
from gold.data.stored import SCORE_COLUMNS
from gold.loss.top_k import LEAST_TAIL, TopK
from gold.vllm.scoring import Text

# Parquet keeps a dictionary of so few values. The error is relative, so it is least for likely tokens.
_SIGNIFICANT_BITS = 7


class TokenScores(NamedTuple):
    ids: list[int]
    log_probabilities: list[float]
    log_tail: float


CERTAIN = TokenScores([], [], 0.0)
"""For a token that the teacher wrote but did not score."""


def whole_text(encoder: Encoder, example: Example) -> Text:
    """With every token that any run may supervise."""
    text = Text([], [])
    for context, completion in encoder.encode(example).turns.values():
        text.ids.extend(context + completion)
        text.scored.extend(range(len(text.ids) - len(completion), len(text.ids)))
    return text


def prompt_length(encoder: Encoder, example: Example) -> int:
    """How many ids of `whole_text` come before the last answer."""
    *earlier, last = encoder.encode(example).turns.values()
    return sum(len(context) + len(completion) for context, completion in earlier) + len(last.context)


def windows(text: Text, length: int, prompt: int) -> Iterator[Text]:
    """Pieces of at most `length` ids that score each token once.

    Each opens with the text's first `prompt` ids. In later pieces, at least half of the rest is context too.
    """
    waiting, room = text.scored, length - prompt
    while waiting:
        limit = length if waiting[0] < length else waiting[0] + max(room // 2, 1)
        scored = waiting[: bisect_left(waiting, limit)]
        end = scored[-1] + 1
        skipped = max(end - length, 0)
        ids = text.ids[: min(prompt, end)] + text.ids[prompt + skipped : end]
        yield Text(ids, [at - skipped for at in scored])
        waiting = waiting[len(scored) :]


def compact(top: TopK, mass: float) -> Iterator[TokenScores]:
    """Each token's likeliest entries until they hold `mass`, and its own."""
    ids, logs = top.ids.cpu().numpy(), top.log_probabilities.cpu().double().numpy().clip(min=-9999)
    if np.isnan(logs).any():
        raise FloatingPointError("the teacher's output is not finite. Try bfloat16 or float32 for its dtype")
    is_own = ids == ids[:, :1]
    is_first = ~is_own | (is_own.cumsum(axis=1) == 2)
    masses = np.exp(logs) * is_first
    is_kept = is_first & (is_own | (masses.cumsum(axis=1) - masses < mass) | (mass == 1))
    is_kept[:, 0] = ~(is_kept & is_own).any(axis=1)
    tails = top.tails.cpu().numpy() + (masses * ~is_kept).sum(axis=1)
    # A realised token that is not among the likeliest goes last.
    ids, logs, is_kept = (np.roll(values, -1, axis=1) for values in (ids, _rounded(logs), is_kept))
    for row, log_tail in enumerate(_rounded(np.log(tails.clip(min=LEAST_TAIL))).tolist()):
        yield TokenScores(ids[row, is_kept[row]].tolist(), logs[row, is_kept[row]].tolist(), log_tail)


def _rounded(values: NDArray[np.float64]) -> NDArray[np.float64]:
    fractions, exponents = np.frexp(values)
    return np.ldexp(np.round(fractions * 2**_SIGNIFICANT_BITS), exponents - _SIGNIFICANT_BITS)


def score_columns(text: Text, scores: Iterator[TokenScores]) -> dict[str, Any]:
    """Takes as many of `scores` as `text` has scored tokens."""
    by_place: list[Any] = [(None, None, None)] * len(text.ids)
    for at in text.scored:
        by_place[at] = next(scores)
    return dict(zip(SCORE_COLUMNS, [text.ids, *map(list, zip(*by_place, strict=True))], strict=True))
