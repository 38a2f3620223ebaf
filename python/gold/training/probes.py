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
from gold.loss.hidden_states import Probe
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

    def start(self, student: Any, teachers: Sequence[Any], args: GOLDConfig, checkpoint: Path | None) -> None:
        """Makes new probes for the `teachers`' models, or takes up those in the `checkpoint` that resumes."""
        self._weight, own = args.hidden_state_weight, state_width(student)
        widths = enumerate(map(state_width, teachers if self._weight else ()))
        self._probes = {index: Probe(own, width).to(args.device) for index, width in widths if own and width}
        for index, probe in self._probes.items():
            if checkpoint is not None and _path(checkpoint, index).exists():
                _restore(probe, _path(checkpoint, index))

    def losses(self, states: Tensor, targets: Mapping[int, Target], groups: float) -> Iterator[Tensor]:
        """Yields each teacher's term for the student's `states`, in a step with so many `groups`.

        `targets` are by the teachers' indices. All processes call this together.
        """
        for index, probe in self._probes.items():
            pairs = self._pairs(states, targets[index], groups) if index in targets else None
            # Where gold could not find a model's head, it has only its logits.
            if pairs is None or (pairs[0].shape[1], pairs[1].shape[1]) != probe.weight.shape:
                pairs = probe.weight.T[:0], probe.weight[:0], probe.weight[:0, 0]
            yield probe(*pairs)

    def _pairs(self, states: Tensor, target: Target, groups: float) -> tuple[Tensor, Tensor, Tensor] | None:
        """Returns each model's states at the start of each group, and the weights. A store has no states."""
        criterion, teacher, plan = target
        if not isinstance(teacher, HeadDistributions):
            return None
        weights = plan.weights(self._weight * criterion.weights(groups, 0)[0], 0)[0]
        return (
            _rows(states.flatten(0, 1), plan.student.positions[plan.groups[:, 0]]),
            _rows(teacher.hidden_states, plan.groups[:, 2]),
            to_device(weights.astype(np.float32), states.device),
        )

    def on_step_end(self, *_: object, **__: object) -> None:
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
