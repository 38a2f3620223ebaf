"""A teacher that is a model in this process."""

import copy
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import PreTrainedModel

from gold.generation.base import Generator
from gold.generation.local import ModelGenerator
from gold.loss.projections import HeadDistributions, LogitBuffer, project
from gold.models.backbone import Backbones
from gold.models.loading import is_name, load_model, sharing_copy
from gold.models.norms import fused_norms
from gold.models.origin import identify_teacher
from gold.models.precision.dtypes import compute_dtype
from gold.models.precision.weights import freeze_teacher
from gold.models.profile import Profile
from gold.models.setup import frozen_dtype, student_options
from gold.models.sharding import is_sharded, loading, only_first_process_loads, place_teacher
from gold.options.models import ModelOptions
from gold.teachers.base import Request
from gold.types import ModelSource


@dataclass
class LocalTeacher:
    model: Any
    backbones: Backbones
    buffer: LogitBuffer
    identity: dict[str, Any] = field(default_factory=dict)
    is_remote = False

    @classmethod
    def load(
        cls,
        source: ModelSource | None,
        student: PreTrainedModel,
        student_name: str | os.PathLike[str] | None,
        args: ModelOptions,
        weights: bool,
        use_vision: bool,
    ) -> "LocalTeacher":
        """`source` is a model, a name, or None for a copy of `student`, which may have a name."""
        model, identity = load_unplaced(source, student, student_name, args, weights, use_vision)
        freeze_teacher(model, student, args)
        if weights:
            place_teacher(model, args)
        return cls(model, Backbones(args.pad_to_multiple_of), LogitBuffer(), identity)

    @property
    def profile(self) -> Profile:
        return Profile.of(self.model)

    @contextmanager
    def submit(self, request: Request) -> Iterator[HeadDistributions]:
        """Runs only when it is entered, so that one batch's hidden states exist at a time."""
        inputs = request.input_ids, request.attention_mask
        backbone = self.backbones.of(self.model, "teacher", *inputs)
        with torch.no_grad(), fused_norms(self.model):
            hidden_states = backbone.hidden_states(self.model, *inputs, request.pixels)
        with backbone.frozen_head() as head:
            yield HeadDistributions(hidden_states, request.positions, project(head, self.buffer, False))

    @property
    def generator(self) -> Generator:
        return ModelGenerator(self.model)

    def describe(self) -> dict[str, Any]:
        return self.identity


def load_unplaced(
    source: ModelSource | None,
    student: PreTrainedModel,
    student_name: str | os.PathLike[str] | None,
    args: ModelOptions,
    weights: bool,
    use_vision: bool,
) -> tuple[Any, dict[str, Any]]:
    """The model as it was saved, and its identity. An object is copied, so the user's stays as it is."""
    options = {
        "dtype": "auto" if compute_dtype(args) else frozen_dtype(args.device, source, args.teacher_options),
        **args.teacher_options,
    }
    if source is None and student_name is not None:
        source, options = student_name, student_options(args)
    if not is_name(source) and only_first_process_loads():
        raise ValueError("with fsdp_cpu_ram_efficient_loading a model object may be empty: name the teacher")
    if source is None and is_sharded(student):
        raise ValueError("a sharded student cannot be copied to be its own teacher: name the teacher")
    # An average is kept under the names of the student's weights.
    is_whole = args.teacher_model_kind == "ema" and hasattr(student.config, "vision_config")
    if source is None:
        source = copy.deepcopy(student)
    elif not is_name(source):
        source = sharing_copy(source, set(student.parameters()))
    with loading(args):
        model = load_model(source, "teacher", options, weights, use_vision, saves_whole=is_whole)
    identity = identify_teacher(model, source, args.teacher_options)
    return model.eval(), identity
