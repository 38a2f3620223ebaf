"""The options that say how the models are loaded."""

from dataclasses import dataclass
from typing import Any

from transformers import TrainingArguments

from gold.options.fields import option, switch
from gold.options.teacher import ServerOptions


@dataclass
class ModelOptions(ServerOptions, TrainingArguments):
    """With transformers' own, which give the device, the precision and the sharding."""

    model_init_kwargs: dict[str, Any] | str | None = option(
        None, "from_pretrained arguments for a named student."
    )
    teacher_model_name_or_path: str | None = option(None, "The teacher. Unset: a frozen copy of the student.")
    teacher_model_revision: str | None = option(None, "The teacher's branch, tag or commit.")
    teacher_model_init_kwargs: dict[str, Any] | str | None = option(
        None, "from_pretrained arguments for a named teacher."
    )
    teacher_tokenizer_name_or_path: str | None = option(None, "The teacher's tokenizer. Unset: its own.")
    shard_teacher: bool | None = switch("Split the teacher between the processes. Unset: only under ZeRO-3.")
    trust_remote_code: bool = option(False, "Let named models and tokenizers run their own code.")
    disable_dropout: bool = option(True, "Turn off the student's dropout.")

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
