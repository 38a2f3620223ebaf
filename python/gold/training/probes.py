"""A run's probes of hidden states: their terms of the loss, their updates, and their place in checkpoints."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import TrainerCallback

from gold.config import GOLDConfig
from gold.loss.criterion import Target
from gold.loss.hidden_states import Probe, StatePairs
from gold.loss.projections import HeadDistributions
from gold.models.transfer import to_device

FORMAT_VERSION = 1


def state_width(model: Any) -> int | None:
    """The features that a model's head reads. None for a teacher whose weights are elsewhere."""
    return None if model is None else getattr(model.get_output_embeddings(), "in_features", None)


class Probes(TrainerCallback):
    """Has a probe for each teacher with hidden states, if the run matches those."""

    def __init__(self) -> None:
        self._probes: dict[int, Probe] = {}
        """By each teacher's index."""
        self._weight = 0.0
        self.is_surveyed = False
        """Whether the probes have seen all of this step's batches."""

    def start(self, student: Any, teachers: Sequence[Any], args: GOLDConfig, checkpoint: Path | None) -> None:
        """Makes new probes for the `teachers`' models, or takes up those in the `checkpoint` that resumes."""
        self._weight, self.is_surveyed, own = args.hidden_state_weight, False, state_width(student)
        widths = enumerate(map(state_width, teachers if self._weight else ()))
        self._probes = {index: Probe(own, width).to(args.device) for index, width in widths if own and width}
        for index, probe in self._probes.items():
            if checkpoint is not None and _path(checkpoint, index).exists():
                _restore(probe, _path(checkpoint, index))

    @property
    def teachers(self) -> list[int]:
        """The indices of those that have a probe."""
        return list(self._probes)

    def pairs(self, states: Tensor, targets: Mapping[int, Target], groups: float) -> list[StatePairs]:
        """Returns, for each probe, both models' states at the start of each of a batch's groups.

        `states` are the student's, `targets` are by the teachers' indices, and the step has so many `groups`.
        """
        found = []
        for index, probe in self._probes.items():
            pairs = self._pairs_with(targets[index], states, groups) if index in targets else None
            # Where gold could not find a model's head, it has only its logits.
            if pairs is None or (pairs.student.shape[1], pairs.teacher.shape[1]) != probe.weight.shape:
                pairs = StatePairs(probe.weight.T[:0], probe.weight[:0], probe.weight[:0, 0])
            found.append(pairs)
        return found

    def _pairs_with(self, target: Target, states: Tensor, groups: float) -> StatePairs | None:
        """Returns None for a store, which has no states."""
        criterion, teacher, plan = target
        if not isinstance(teacher, HeadDistributions):
            return None
        weights = plan.weights(self._weight * criterion.weights(groups, 0)[0], 0)[0]
        return StatePairs(
            _rows(states.flatten(0, 1), plan.student.positions[plan.groups[:, 0]]),
            _rows(teacher.hidden_states, plan.groups[:, 2]).to(states.device),
            to_device(weights.astype(np.float32), states.device),
        )

    def survey(self, batches: Sequence[list[StatePairs]]) -> None:
        """Takes the `pairs` of all of a step's batches, before any of their `losses`."""
        for probe, own in zip(self._probes.values(), zip(*batches, strict=True), strict=True):
            probe.survey(own)
        self.is_surveyed = True

    def losses(self, pairs: list[StatePairs]) -> Iterator[Tensor]:
        """Yields each probe's term for a batch. Without a `survey`, the batch is the whole step.

        All processes call this together.
        """
        for probe, own in zip(self._probes.values(), pairs, strict=True):
            if not self.is_surveyed:
                probe.survey([own])
            yield probe(own)

    def on_step_end(self, *_: object, **__: object) -> None:
        self.is_surveyed = False
        for probe in self._probes.values():
            probe.update()

    def save(self, checkpoint: Path) -> None:
        for index, probe in self._probes.items():
            _path(checkpoint, index).parent.mkdir(exist_ok=True)
            save_file(probe.state_dict(), _path(checkpoint, index), {"format_version": str(FORMAT_VERSION)})


def _path(checkpoint: Path, index: int) -> Path:
    """In a folder of its own, since vLLM would read a file beside the student's as part of the student."""
    return checkpoint / "probes" / f"teacher-{index}.safetensors"


def _restore(probe: Probe, path: Path) -> None:
    with safe_open(path, "pt") as file:
        version = int(file.metadata()["format_version"])
    if version > FORMAT_VERSION:
        raise ValueError(f"{path} has format {version}, which needs a newer gold")
    saved = load_file(path)
    # A run may go on despite a change of teachers.
    if saved["weight"].shape == probe.weight.shape:
        probe.load_state_dict(saved)


def _rows(states: Tensor, numbers: NDArray[np.int64]) -> Tensor:
    return states.index_select(0, to_device(np.ascontiguousarray(numbers), states.device))
