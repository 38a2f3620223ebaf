"""Greedy answers, in plain torch, so that gold does not mark its own work."""

import statistics
from typing import Any

import torch

from scored.tasks import Row, Task

BATCH = 64


def answer(model: Any, tokenizer: Any, rows: list[Row], max_tokens: int) -> list[str]:
    prompts = tokenizer([row["prompt"] for row in rows])["input_ids"]
    order, texts = sorted(range(len(rows)), key=lambda index: len(prompts[index])), {}
    for start in range(0, len(rows), BATCH):
        indices = order[start : start + BATCH]
        written = _continue(model.eval(), [prompts[at] for at in indices], tokenizer.eos_token_id, max_tokens)
        texts |= dict(zip(indices, map(tokenizer.decode, written), strict=True))
    return [texts[index] for index in range(len(rows))]


@torch.no_grad()
def _continue(model: Any, prompts: list[list[int]], stop: int, max_tokens: int) -> list[list[int]]:
    """Unlike `generate`, this drops a row that has stopped, which halves the benchmark's scoring time."""
    width = max(map(len, prompts))
    ids = torch.tensor([[stop] * (width - len(prompt)) + prompt for prompt in prompts])
    mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts])
    live, cache, written = torch.arange(len(prompts)), None, [[] for _ in prompts]
    for _ in range(max_tokens):
        positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        output = model(
            ids,
            attention_mask=mask,
            position_ids=positions,
            cache=cache,
            use_cache=True,
            logits_to_keep=1,
        )
        ids, cache = output.logits.argmax(-1), output.cache
        (going,) = (ids[:, 0] != stop).nonzero(as_tuple=True)
        if not len(going):
            break
        if len(going) < len(live):
            cache.batch_select_indices(going)
        live, ids, mask = live[going], ids[going], torch.nn.functional.pad(mask[going], (0, 1), value=1)
        for row, id in zip(live.tolist(), ids[:, 0].tolist(), strict=True):
            written[row].append(id)
    return written


def mean_score(task: Task, split: str, answers: list[str]) -> float:
    pairs = zip(answers, task.splits[split], strict=True)
    return statistics.mean(task.score(text, row["completion"]) for text, row in pairs)
