"""Gives a step's samples their advantages, wherever each prompt's samples lie among the processes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from accelerate import PartialState
from accelerate.utils import gather_object

from gold.config import GOLDConfig
from gold.data.batch import ADVANTAGE, Batch
from gold.data.scan import stable_text
from gold.loss.plan import EpisodeBatch
from gold.models.identity import digest
from gold.options.fields import refuse_without
from gold.rollout.functions import fail_together
from gold.rollout.rewards import Rewarded, Rewards, advantages
from gold.training.tally import Entry

Describe = Callable[[Batch, int], str]


def check_rewards(rewards: Rewards, args: GOLDConfig) -> None:
    if not rewards:
        refuse_without(args, "reward_funcs", ["reward_weights", "distillation_weight"])
        return
    if args.lmbda == 0:
        raise ValueError("rewards are for the student's own samples, so lmbda must be above 0")
    if args.teachers_share < 1 and args.num_generations < 2:
        raise ValueError(
            "rewards are compared between samples of one prompt, so num_generations must be at least 2"
        )
    if args.teachers_share < 1 and not rewards.can_count:
        raise ValueError("every one of the reward_weights is 0, so the rewards would teach nothing")
    if args.teachers_share == 0 and args.has_off_policy_steps and not args.uld_crossentropy_weight:
        raise ValueError("with distillation_weight=0, off-policy steps would teach nothing: set lmbda=1")


class Outcome(NamedTuple):
    batches: list[EpisodeBatch]
    entries: list[Entry]
    columns: dict[tuple[int, int], dict[str, Any]]
    """For the log of completions, by batch and row."""


def _reward(
    rewards: Rewards, batches: Sequence[EpisodeBatch], describe: Describe, state: Any
) -> tuple[list[tuple[int, int]], Rewarded]:
    """The batch and the row of each sample of the student's, and their rewards."""
    places = [(number, row) for number, batch in enumerate(batches) for row in batch.student_samples]

    def run() -> Rewarded:
        if not all(batches[number].episodes for number, _ in places):
            raise ValueError(
                "rewards cannot follow rows through a loader of your own, or with dispatch_batches"
            )
        episodes = [batches[number].episodes[row] for number, row in places]
        return rewards(episodes, lambda at: describe(batches[places[at][0]].tensors, places[at][1]), state)

    return places, fail_together(run)


def _entries(rewards: Rewards, rewarded: Rewarded, index: int) -> list[Entry]:
    names = ["reward", *(f"rewards/{name}/mean" for name in rewards.names)]
    values = [rewarded.totals[index], *rewarded.values[index]]
    return [(name, float(value)) for name, value in zip(names, values, strict=True) if not math.isnan(value)]


def with_advantages(
    rewards: Rewards, batches: Sequence[EpisodeBatch], policy_weight: float, describe: Describe, state: Any
) -> Outcome:
    """All processes call this together."""
    places, rewarded = _reward(rewards, batches, describe, state)
    shares = gather_object(
        [[(_group(batches[n], row), total) for (n, row), total in zip(places, rewarded.totals, strict=True)]]
    )
    everyone, process = [sample for share in shares for sample in share], PartialState().process_index
    found, spreads = advantages([group for group, _ in everyone], np.array([total for _, total in everyone]))
    own = found[sum(map(len, shares[:process])) :]
    scaled = [torch.zeros(len(batch.tensors["labels"])) for batch in batches]
    entries, columns = list(rewarded.metrics), {}
    for index, (number, row) in enumerate(places):
        scaled[number][row] = policy_weight * own[index]
        entries += (scores := _entries(rewards, rewarded, index))
        extra = {
            name: values[index] for name, values in rewarded.columns.items() if len(values) == len(places)
        }
        columns[number, row] = (
            extra
            | {name.removesuffix("/mean"): value for name, value in scores}
            | {"advantage": float(own[index])}
        )
    for spread in spreads if process == 0 else ():
        entries += [("reward_std", spread), ("frac_reward_zero_std", float(spread == 0))]
    return Outcome(
        [
            replace(batch, tensors={**batch.tensors, ADVANTAGE: values}, plans=None) if places else batch
            for batch, values in zip(batches, scaled, strict=True)
        ],
        entries,
        columns,
    )


def entries_by_row(
    rewards: Rewards, batch: EpisodeBatch, describe: Describe, state: Any
) -> list[list[Entry]]:
    places, rewarded = _reward(rewards, [batch], describe, state)
    by_row = {
        row: _entries(rewards, rewarded, index) + rewarded.metrics for index, (_, row) in enumerate(places)
    }
    return [by_row.get(row, []) for row in range(len(batch.tensors["labels"]))]


def _group(batch: EpisodeBatch, row: int) -> tuple[int, str]:
    """Streams that processes read apart number their rows alike."""
    number = int(batch.tensors["row_number"][row]) if "row_number" in batch.tensors else 0
    return number, digest([stable_text(batch.episodes[row].row).encode(errors="replace")])
