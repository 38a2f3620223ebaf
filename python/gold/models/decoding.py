"""gold's own sampling loop, which spends no work on finished rows and seldom waits for a GPU."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from gold.models.decoder import Decoder
from gold.models.top_p import NOT_FINITE, draw, draw_without_waiting
from gold.models.transfer import to_device

# A GPU is left to write this many tokens before the host looks which rows have stopped.
_TOKENS_BETWEEN_WAITS = 8
# Dropping finished rows copies the cache, so it waits until there is this share of them.
_FINISHED_SHARE = 0.2
# On a GPU it also costs a new graph, and a few rows more or less take the same time.
_FINISHED_SHARE_ON_GPU, _FEWEST_FINISHED_ON_GPU = 0.5, 32


def decode(model: Any, prompts: Sequence[list[int]], config: GenerationConfig) -> list[list[int]]:
    """What follows each prompt, with its stop token if it has one. `config` is plain."""
    limit, on_cpu = config.max_new_tokens, model.device == torch.device("cpu")
    stop_ids = stop_ids_of(config)
    suppressed = to_device(config.suppress_tokens, model.device) if config.suppress_tokens else None
    samples: list[list[int]] = [[] for _ in prompts]
    # The samples whose rows are in the decoder, and what it has drawn for them since the host last looked.
    open_samples, drawn = samples, []
    decoder = Decoder(model, prompts, limit)
    for length in range(1, limit + 1):
        drawn.append(_choose(decoder.logits(), config, suppressed))
        decoder.append(drawn[-1].clamp(min=0))
        if not (on_cpu or len(drawn) == _TOKENS_BETWEEN_WAITS or length == limit):
            continue
        unfinished = _extend(open_samples, torch.cat(drawn, dim=1).tolist(), stop_ids)
        drawn = []
        if not unfinished or length == limit:
            break
        if _is_worth_dropping(len(open_samples) - len(unfinished), len(open_samples), on_cpu):
            decoder.keep(unfinished)
            open_samples = [open_samples[row] for row in unfinished]
    return samples


def stop_ids_of(config: GenerationConfig) -> set[int]:
    """transformers takes one id, several, or None."""
    return set(torch.tensor([] if config.eos_token_id is None else config.eos_token_id).reshape(-1).tolist())


def _choose(logits: Tensor, config: GenerationConfig, suppressed: Tensor | None) -> Tensor:
    """[rows, 1] ids, with -1 for a row that cannot be drawn from."""
    logits = logits.float() if suppressed is None else logits.float().index_fill(1, suppressed, -torch.inf)
    if not config.do_sample:
        return logits.argmax(dim=1, keepdim=True)
    method = draw if logits.is_cpu else draw_without_waiting
    return method(logits, config.temperature, config.top_k, config.top_p)


def _extend(samples: Sequence[list[int]], drawn: Sequence[list[int]], stop_ids: set[int]) -> list[int]:
    """Adds to each sample until it has stopped. Returns the rows of those that have not."""
    for sample, ids in zip(samples, drawn, strict=True):
        for id in ids:
            if sample and sample[-1] in stop_ids:
                break
            if id < 0:
                raise FloatingPointError(NOT_FINITE)
            sample.append(id)
    return [row for row, sample in enumerate(samples) if sample[-1] not in stop_ids]


def _is_worth_dropping(finished: int, rows: int, on_cpu: bool) -> bool:
    if on_cpu:
        return finished >= _FINISHED_SHARE * rows
    return finished >= max(_FINISHED_SHARE_ON_GPU * rows, _FEWEST_FINISHED_ON_GPU)
