"""The options that say how the models are loaded."""

import math
from dataclasses import dataclass
from numbers import Real
from typing import Annotated, Any

from transformers import TrainingArguments

from gold.options.fields import (
    OneOf,
    Positive,
    PositiveShare,
    changed,
    chosen,
    option,
    refuse_without,
    switch,
)
from gold.options.teachers import ServerOptions, by_id


@dataclass(kw_only=True)
class ModelOptions(ServerOptions, TrainingArguments):
    """With transformers' own, which give the device, the precision and the sharding."""

    model_init_kwargs: dict[str, Any] | str | None = option(
        None, "from_pretrained arguments for a named student."
    )
    teacher_model_name_or_path: dict[str, Any] | str | None = option(
        None, "The teacher, or a mapping from ids to teachers. Unset: a frozen copy of the student."
    )
    teacher_model_revision: str | None = option(None, "The teacher's branch, tag or commit.")
    teacher_model_init_kwargs: dict[str, Any] | str | None = option(
        None, "from_pretrained arguments for a named teacher."
    )
    teacher_tokenizer_name_or_path: str | None = option(None, "The teacher's tokenizer. Unset: its own.")
    shard_teacher: bool | None = switch("Split the teacher between the processes. Unset: only under ZeRO-3.")
    trust_remote_code: bool = option(False, "Let named models and tokenizers run their own code.")
    new_token_rate_factor: Positive = chosen(
        "Times the rate, for the rows of the tokens that gold derive added. Unset: 10, if there are any."
    )
    disable_dropout: bool = option(True, "Turn off the student's dropout.")
    processor_kwargs: dict[str, Any] | str | None = option(
        None, "Arguments for the student's image processor."
    )
    teacher_processor_kwargs: dict[str, Any] | str | None = option(
        None, "Arguments for the teacher's image processor."
    )
    freeze_vision_tower: bool = option(True, "With images, leave the student's image encoder as it is.")
    teacher_weights: dict[str, float] | str | None = option(
        None, "By id, each teacher's weight in a row with no teacher_id. Unset: 1."
    )
    teacher_model_kind: Annotated[str | None, OneOf(None, "base", "live", "ema")] = option(
        None, "The student teaches itself: as it began (base), as it is (live) or averaged (ema)."
    )
    teacher_update_rate: PositiveShare = option(
        0.05, "How far an update moves an ema teacher to the student."
    )
    teacher_sync_steps: int = option(1, "Update an ema teacher once in so many steps.")

    is_bf16_chosen = False
    """Whether `bf16` is on because gold turned it on, and not the user."""
    is_batch_chosen = False
    """Whether the batch's size is set only because gold chose it for another run."""
    may_choose_bf16_on_cpu = False
    """Only the commands may. accelerate has one precision for a process, which a program shares with gold."""

    @property
    def teacher_entries(self) -> dict[str, Any] | None:
        """By id, if there are several teachers."""
        return by_id(self.teacher_model_name_or_path, "teacher_model_name_or_path")

    @property
    def weights_by_teacher(self) -> dict[str, float]:
        weights = by_id(self.teacher_weights, "teacher_weights")
        if weights is None and self.teacher_weights is not None:
            raise ValueError(f"teacher_weights must map ids to numbers, got {self.teacher_weights!r:.80}")
        for id, weight in (weights or {}).items():
            if not (isinstance(weight, Real) and 0 <= float(weight) < math.inf):
                raise ValueError(
                    f"teacher_weights[{id!r}] must be a number that is not negative, got {weight!r}"
                )
        return weights or {}

    def check_self_teaching_options(self) -> None:
        if self.teacher_model_kind != "ema":
            refuse_without(self, "teacher_model_kind='ema'", ["teacher_update_rate", "teacher_sync_steps"])
        if not isinstance(self.teacher_sync_steps, int) or self.teacher_sync_steps < 1:
            raise ValueError(
                f"teacher_sync_steps must be a whole number above 0, got {self.teacher_sync_steps!r}"
            )
        if self.teacher_model_kind is not None:
            others = ["teacher_model_name_or_path", "teacher_model_server_url", "teacher_model_init_kwargs"]
            given = changed(self, others)
            if given:
                raise ValueError(
                    f"teacher_model_kind makes the student its own teacher, so leave out {given[0]}"
                )

    @property
    def student_options(self) -> dict[str, Any]:
        return {"trust_remote_code": self.trust_remote_code, **self._mapping("model_init_kwargs")}

    @property
    def teacher_options(self) -> dict[str, Any]:
        options, revision = self._mapping("teacher_model_init_kwargs"), self.teacher_model_revision
        if revision and options.get("revision", revision) != revision:
            raise ValueError("teacher_model_revision and teacher_model_init_kwargs name different revisions")
        return {"trust_remote_code": self.trust_remote_code, **options} | (
            {"revision": revision} if revision else {}
        )

    def _mapping(self, name: str) -> dict[str, Any]:
        options = getattr(self, name) or {}
        if not isinstance(options, dict):
            raise ValueError(f"{name} must be a dict or a JSON object, got {options!r}")
        return options
