"""Updates a run's averaged teachers after each step, and keeps them in its checkpoints."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote

from transformers import TrainerCallback

from gold.teachers.averaged import AveragedTeacher


def _path(checkpoint: Path, id: str | None) -> Path:
    """In a folder of its own, since vLLM would read a file beside the student's as part of the student."""
    return checkpoint / "ema_teacher" / f"weights{'' if id is None else '-' + quote(id, '')}.safetensors"


class Averaging(TrainerCallback):
    def __init__(self, teachers: Mapping[str | None, AveragedTeacher]) -> None:
        self._teachers = teachers
        self.resumed_from: Path | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        for id, teacher in self._teachers.items():
            if self.resumed_from and (path := _path(self.resumed_from, id)).exists():
                teacher.restore(path)
            elif self.resumed_from:
                teacher.update(1.0)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        for teacher in self._teachers.values():
            if state.global_step % teacher.period == 0:
                teacher.update(teacher.rate)

    def save(self, checkpoint: Path, writes: bool) -> None:
        for id, teacher in self._teachers.items():
            teacher.save(_path(checkpoint, id), writes)
