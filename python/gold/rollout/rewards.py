"""Calls reward functions as TRL does, and turns their rewards into advantages."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from transformers import TrainerState

from gold.data.example import Example
from gold.data.samples import sampled_messages
from gold.data.stored import is_stored, with_source_answer
from gold.rollout.functions import (
    USER_ERRORS,
    Function,
    FunctionError,
    as_functions,
    call,
    code_fingerprint,
    name_of,
    own_copy,
    unused_name,
)
from gold.tokens.chat import IMAGE, with_parts

Floats = NDArray[np.float64]
_LEAST_SPREAD = 1e-4
# A function's own metric must not be averaged into one of these, by which a checkpoint may be picked.
_GOLDS = ("loss", "reward", "reward_std", "frac_reward_zero_std")

_OF_A_STORE = ". A store keeps the columns of its source's prompts only as `prompts`, so read that"


class Rewarded(NamedTuple):
    values: Floats
    """[examples, functions], with NaN for None."""
    totals: Floats
    """Their weighted sums. NaN where every function gave None."""
    metrics: list[tuple[str, float]]
    columns: dict[str, list[Any]]
    """What the functions have passed to `log_metric` and `log_extra`."""


class Rewards:
    def __init__(
        self, functions: Any, weights: Sequence[float] | None, environments: Sequence[str] = ()
    ) -> None:
        """`environments` name the classes whose `get_reward` counts too, with a weight of 1."""
        self._functions = as_functions(functions, "reward function")
        if weights is not None and len(weights) != len(self._functions):
            raise ValueError(
                f"reward_weights has {len(weights)} weights for {len(self._functions)} reward_funcs"
            )
        self._weights = [1.0] * len(self._functions) if weights is None else list(weights)
        self.code_fingerprint = code_fingerprint(self._functions)
        self._functions += map(_of_environment, environments)
        self._weights += [1.0] * len(environments)

    def __bool__(self) -> bool:
        return bool(self._functions)

    @property
    def names(self) -> list[str]:
        names: list[str] = []
        for function in self._functions:
            names.append(unused_name(name_of(function), names))
        return names

    @property
    def can_count(self) -> bool:
        """Whether some function has a weight other than 0."""
        return any(self._weights)

    def __call__(
        self, examples: Sequence[Example], place: Callable[[int], str], state: TrainerState | None = None
    ) -> Rewarded:
        """`place` names the row of an example."""
        metrics: list[tuple[str, float]] = []
        columns: dict[str, list[Any]] = defaultdict(list)
        shared = {
            "trainer_state": state,
            "log_metric": lambda name, value: metrics.append((unused_name(name, _GOLDS), float(value))),
            "log_extra": lambda column, values: columns[column].extend(values),
        }
        values = np.full((len(examples), len(self._functions)), np.nan)
        for index, (function, name) in enumerate(
            zip(self._functions, self.names, strict=True) if examples else ()
        ):
            results = _results(function, name, examples, shared, place)
            values[:, index] = [_number(result, name, place, row) for row, result in enumerate(results)]
        totals = np.where(np.isnan(values).all(axis=1), np.nan, np.nansum(values * self._weights, axis=1))
        return Rewarded(values, totals, metrics, dict(columns))


def _of_environment(name: str) -> Function:
    def reward(environments: list[Any], **_: object) -> list[Any]:
        return [call(each.get_reward) if type(each).__name__ == name else None for each in environments]

    reward.__name__ = name
    return reward


def _arguments(examples: Sequence[Example]) -> dict[str, list[Any]]:
    """The keywords of a reward function, each with a value for each example. It may change them."""
    rows = [with_source_answer(each.row) for each in examples]
    names = dict.fromkeys(name for row in rows for name in row if name not in ("prompt", "completion"))
    columns = {str(name): [row.get(name) for row in rows] for name in names}
    prompts, completions, ids = zip(*map(_texts, examples), strict=True)
    texts = {"prompts": list(prompts), "completions": list(completions), "completion_ids": list(ids)}
    arguments = own_copy(columns | texts)
    environments = [each.sample and each.sample.environment for each in examples]
    if any(each is not None for each in environments):
        arguments["environments"] = environments
    return arguments


def _texts(example: Example) -> tuple[Any, Any, list[int]]:
    """A sample's prompt, completion and ids."""
    assert example.sample is not None
    if isinstance(example.prompt, str):
        return example.prompt, example.sample.text, example.sample.ids
    prompt = example.prompt[: example.prompt_turns] if example.is_tool_loop else example.prompt
    prompt = [with_parts(turn) if example.images and IMAGE in turn["content"] else turn for turn in prompt]
    return prompt, sampled_messages(example), example.sample.ids


def _results(
    function: Function,
    name: str,
    examples: Sequence[Example],
    shared: dict[str, Any],
    place: Callable[[int], str],
) -> Sequence[Any]:
    try:
        results = call(function, **_arguments(examples) | shared)
    except USER_ERRORS as error:
        # Only a call for each row can tell which is at fault.
        arguments = _arguments(examples)
        for row in range(len(examples)):
            try:
                call(function, **{key: values[row : row + 1] for key, values in arguments.items()} | shared)
            except USER_ERRORS as own:
                if repr(own) == repr(error):
                    message = f"the reward function {name} raised {own!r} on {place(row)}"
                    if is_stored(examples[row].row) and isinstance(own, TypeError | KeyError):
                        message += _OF_A_STORE
                    raise FunctionError(message) from own
        raise FunctionError(
            f"the reward function {name} raised {error!r} on the batch that begins with {place(0)}"
        ) from error
    results = results.tolist() if hasattr(results, "tolist") else results
    if not isinstance(results, list | tuple) or len(results) != len(examples):
        raise FunctionError(
            f"the reward function {name} must return a list with a number or None for each of its "
            f"{len(examples)} completions, got {results!r:.80}"
        )
    return results


def _number(result: object, name: str, place: Callable[[int], str], row: int) -> float:
    if result is None:
        return math.nan
    if not (hasattr(result, "__float__") and getattr(result, "ndim", 0) == 0 and math.isfinite(result)):
        raise FunctionError(
            f"the reward function {name} gave {result!r:.80} for {place(row)}, not a finite number or None"
        )
    return float(result)


def advantages(groups: Sequence[Hashable], rewards: Floats) -> tuple[Floats, list[float]]:
    """Each reward against the others of its group, and each group's standard deviation. NaN takes no part."""
    members = defaultdict(list)
    for index in np.flatnonzero(~np.isnan(rewards)).tolist():
        members[groups[index]].append(index)
    found, spreads = np.zeros(len(rewards)), []
    for own in (own for own in members.values() if len(own) > 1):
        # The mean of equal numbers can differ from them by rounding.
        centred = rewards[own] - rewards[own[0]]
        spreads.append(float(centred.std(ddof=1)))
        found[own] = (centred - centred.mean()) / (spreads[-1] + _LEAST_SPREAD)
    return found, spreads
