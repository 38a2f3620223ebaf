"""Gives a step's samples their advantages, wherever each prompt's samples lie among the processes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from accelerate import PartialState
from accelerate.utils import gather_object
from transformers import TrainerState

from gold.data.example import Example
from gold.data.scan import stable_text
from gold.models.origin import digest
from gold.rollout.functions import fail_together
from gold.rollout.rewards import Rewarded, Rewards, advantages
from gold.training.metrics import Entry, Meter

Describe = Callable[[Example], str]
"""Names an example's row in an error."""


def add_advantages(
    rewards: Rewards,
    examples: Sequence[Example],
    policy_weight: float,
    describe: Describe,
    state: TrainerState,
    meter: Meter,
    is_stream: bool,
) -> list[Example]:
    """Returns `examples` with an advantage on each of the student's samples.

    All processes call this together.
    """
    places, rewarded = _reward(rewards, examples, describe, state)
    own = [
        (_row_key(examples[place], is_stream), total)
        for place, total in zip(places, rewarded.totals, strict=True)
    ]
    by_process, process = gather_object([own]), PartialState().process_index
    samples = [sample for share in by_process for sample in share]
    if policy_weight and len(samples) > 1 and len({group for group, _ in samples}) == len(samples):
        raise ValueError(
            "rewards compare the samples for one prompt, but no row came twice in this step. Have your "
            "get_train_dataloader give each row num_generations times in a row, and your collator keep "
            "those copies alike"
        )
    found, spreads = advantages([group for group, _ in samples], np.array([total for _, total in samples]))
    first = sum(map(len, by_process[:process]))

    finished = list(examples)
    meter.entries += rewarded.metrics
    for index, place in enumerate(places):
        advantage, entries = float(found[first + index]), _entries(rewards, rewarded, index)
        meter.entries += entries
        # What the functions passed to `log_extra` can be given to rows only if there is a value for each.
        notes = {
            name: values[index] for name, values in rewarded.columns.items() if len(values) == len(places)
        }
        notes |= {name.removesuffix("/mean"): value for name, value in entries} | {"advantage": advantage}
        finished[place] = replace(examples[place], advantage=policy_weight * advantage, notes=notes)
    if process == 0:
        for spread in spreads:
            meter.entries += [("reward_std", spread), ("frac_reward_zero_std", float(spread == 0))]
    return finished


def reward_entries(
    rewards: Rewards, examples: Sequence[Example], describe: Describe, state: TrainerState
) -> list[list[Entry]]:
    """Returns each held-out example's rewards as metrics. One that is no sample of the student's has none."""
    places, rewarded = _reward(rewards, examples, describe, state)
    by_place = {
        place: _entries(rewards, rewarded, index) + rewarded.metrics for index, place in enumerate(places)
    }
    return [by_place.get(place, []) for place in range(len(examples))]


def _reward(
    rewards: Rewards, examples: Sequence[Example], describe: Describe, state: TrainerState
) -> tuple[list[int], Rewarded]:
    """Returns the places of the student's samples among `examples`, and their rewards."""
    places = [
        place for place, example in enumerate(examples) if example.is_on_policy and not example.is_filler
    ]
    samples = [examples[place] for place in places]
    return places, fail_together(lambda: rewards(samples, lambda index: describe(samples[index]), state))


def _entries(rewards: Rewards, rewarded: Rewarded, index: int) -> list[Entry]:
    names = ["reward", *(f"rewards/{name}/mean" for name in rewards.names)]
    values = [rewarded.totals[index], *rewarded.values[index]]
    return [(name, float(value)) for name, value in zip(names, values, strict=True) if not math.isnan(value)]


def _row_key(example: Example, is_stream: bool) -> tuple[int, str]:
    """Tells the copies of one row from others, even if a transform has changed each in another way."""
    # Each process numbers its own stream.
    if example.number is not None and not is_stream:
        return example.number, ""
    return example.number or 0, digest([stable_text(example.row).encode(errors="replace")])
