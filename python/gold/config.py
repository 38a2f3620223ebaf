"""Every training option, and the checks that run before any model loads."""

import json
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, ClassVar

import torch
from transformers import TrainingArguments
from transformers.utils import is_torch_bf16_gpu_available, is_torch_xla_available

from gold.data.rows import ColumnOptions
from gold.options.credentials import without_credentials
from gold.options.fields import (
    changed,
    option,
    require_at_least,
    require_one_of,
    require_positive,
    require_share,
    switch,
)
from gold.options.loss import LossOptions
from gold.options.refusals import RefusedOptions, check_refusals
from gold.options.vllm import VLLMOptions


def _has_native_bf16() -> bool:
    """A T4 only emulates it, which is slower than float32."""
    if torch.cuda.is_available():
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return is_torch_bf16_gpu_available()


@dataclass
class GOLDConfig(LossOptions, ColumnOptions, VLLMOptions, RefusedOptions, TrainingArguments):
    """`transformers.TrainingArguments` plus the options of distillation.

    Each option either takes effect or is refused with the reason. Gradient checkpointing is on unless
    it is turned off.
    """

    _VALID_DICT_FIELDS: ClassVar[list[str]] = [
        *TrainingArguments._VALID_DICT_FIELDS,
        "model_init_kwargs",
        "teacher_model_init_kwargs",
        "dataset_kwargs",
        "vllm_engine_kwargs",
    ]

    learning_rate: float = option(1e-7, "The initial learning rate.")
    logging_steps: float = option(10, "Log every so many steps, or at this share of all steps if below 1.")
    logging_nan_inf_filter: bool = option(False, "Hide non-finite losses from the logs.")
    gradient_checkpointing: bool | None = switch("Recompute activations to save memory. Unset: on.")
    bf16: bool | None = switch("bfloat16 mixed precision. Unset: on where the accelerator has it natively.")
    remove_unused_columns: bool = option(
        False, "Columns are always kept for the collator, and out of the model."
    )

    lmbda: float = option(0.5, "The chance that a step trains on the student's own samples.")
    lmbda_warmup_steps: float = option(
        0,
        "Steps at the start that are never on-policy, or their share of all steps if below 1.",
        kw_only=True,
    )
    seq_kd: bool = option(False, "On the other steps, train on the teacher's samples instead of the data's.")
    top_p: float = option(0.95, "Sample from the likeliest tokens that hold this much probability.")
    top_k: int = option(0, "Sample from this many of the likeliest tokens. 0: no limit.")
    max_completion_length: int = option(128, "The most tokens to sample for a prompt.")
    num_generations: int = option(1, "How many copies of each prompt a step holds, each sampled separately.")
    generation_batch_size: int | None = option(
        None, "Distinct prompts per process per step. Always batch size x accumulation / num_generations."
    )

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

    max_length: int | None = option(1024, "The most tokens of prompt and completion that a model reads.")
    truncation_mode: str = option("keep_start", "Which end of a long row to keep: keep_start or keep_end.")
    chat_template_path: str | None = option(
        None, "A Jinja file, or a tokenizer, with the student's template."
    )
    dataset_num_proc: int | None = option(
        None, "Processes that tokenize rows: the same as dataloader_num_workers."
    )
    eos_token: str | None = option(None, "A token to make the student's EOS.")
    pad_token: str | None = option(None, "A token to pad the student's rows with.")
    shuffle_dataset: bool = option(False, "Shuffle streams and sequential runs too. Others always are.")
    pad_to_multiple_of: int | None = option(None, "Pad each batch's length up to a multiple of this.")
    completion_only_loss: bool | None = option(
        None, "Supervise no assistant turn of the prompt. False is an error."
    )
    assistant_only_loss: bool = option(False, "Require conversations. Other roles are never supervised.")

    wandb_entity: str | None = option(None, "The Weights & Biases entity.")
    wandb_project: str | None = option(None, "The Weights & Biases project.")
    wandb_run_group: str | None = option(None, "The Weights & Biases group.")
    wandb_log_unique_prompts: bool = option(True, "Send Weights & Biases one completion for each prompt.")
    log_completions: bool = option(False, "Print completions, and write them to a file and to the trackers.")
    log_completions_steps: int = option(100, "Log the completions of every so many steps.")
    num_completions_to_print: int | None = option(None, "How many of them to print. Unset: all.")

    hub_model_revision: str = option("main", "The branch of the hub repository to push to.")
    push_to_hub_revision: bool = option(False, "Push to the hub, but not over another run's model.")
    overwrite_hub_revision: bool = option(False, "Push even if that branch holds another run's model.")
    push_completions: bool = option(
        False, "Push completions.jsonl too, which quotes the training data.", kw_only=True
    )
    resume_from_checkpoint: str | None = field(
        default=None,
        metadata={
            "help": "A checkpoint to go on from. With no value, the last whole one.",
            "nargs": "?",
            "const": "true",
        },
    )
    resume_despite_changes: bool = option(
        False, "Resume even if the teacher, a tokenizer or the data differ."
    )

    def __post_init__(self) -> None:
        self.check()
        self._derive_generation_batch_size()
        if self.dataset_num_proc is not None and self.dataset_num_proc > 1:
            self.dataloader_num_workers: int = self.dataloader_num_workers or self.dataset_num_proc
        if self.bf16 is None:
            self.bf16 = not (self.fp16 or self.use_cpu) and _has_native_bf16()
        elif self.bf16 and not (torch.accelerator.is_available() or is_torch_xla_available()):
            # transformers allows bf16 on the CPU only if it is asked for by name.
            self.use_cpu: bool = True
        if self.gradient_checkpointing is None:
            # transformers 5.23 renamed the option, and warns of the old name.
            name = (
                "activation_checkpointing"
                if hasattr(self, "activation_checkpointing")
                else "gradient_checkpointing"
            )
            if getattr(self, name) is None:
                setattr(self, name, not self._fsdp_checkpoints_activations())
        self.push_to_hub: bool = self.push_to_hub or self.push_to_hub_revision
        if self.hub_model_revision != "main":
            if self.hub_revision not in (None, self.hub_model_revision):
                raise ValueError("hub_revision and hub_model_revision name different branches")
            self.hub_revision: str | None = self.hub_model_revision
        elif not self.push_to_hub_revision:
            self._refuse_without("hub_model_revision or push_to_hub_revision", ["overwrite_hub_revision"])
        if self.remove_unused_columns:
            warnings.warn("remove_unused_columns is turned off: the collator reads whole rows", stacklevel=2)
            self.remove_unused_columns = False
        super().__post_init__()
        if self.device.type == "cpu":
            self.dataloader_pin_memory = False
        if self.accelerator_config.dispatch_batches is None:
            # Dispatching a stream from one process would need every batch to have the same length.
            self.accelerator_config.dispatch_batches = False
        if "wandb" not in self.report_to:
            self._refuse_without(
                "report_to='wandb'", [entry.name for entry in fields(self) if entry.name.startswith("wandb_")]
            )

    def check(self) -> None:
        """Raises on a bad value. The trainer checks again, since fields can be assigned to."""
        check_refusals(self)
        self.check_loss_options()
        self.check_vllm_options()
        self._check_sampling()
        self._check_data()
        require_at_least(self, 1, "log_completions_steps")
        require_at_least(self, 0, "num_completions_to_print")
        if not self.log_completions:
            self._refuse_without(
                "log_completions=True",
                ["log_completions_steps", "num_completions_to_print", "wandb_log_unique_prompts"],
            )

    def to_dict(self) -> dict[str, Any]:
        """What trackers are sent."""
        return without_credentials(super().to_dict())

    def __getstate__(self) -> dict[str, Any]:
        state = dict(vars(self))
        return without_credentials(state) if state.pop("_is_being_saved", False) else state

    @contextmanager
    def _being_saved(self) -> Iterator[None]:
        """Trainer pickles its arguments into the output folder, and pushes that file to the hub."""
        self._is_being_saved = True
        try:
            yield
        finally:
            del self._is_being_saved

    def _fsdp_checkpoints_activations(self) -> bool:
        config = self.fsdp_config or {}
        if isinstance(config, str):
            config = json.loads(config if config.startswith("{") else Path(config).read_bytes())
        name = "activation_checkpointing"
        values = config.get(name), config.get(f"fsdp_{name}"), os.environ.get(f"FSDP_{name.upper()}")
        return any(str(value).lower() == "true" for value in values)

    def _refuse_without(self, needed: str, names: list[str]) -> None:
        if dependent := changed(self, names):
            raise ValueError(f"{dependent[0]} needs {needed}")

    @property
    def can_sample(self) -> bool:
        return self.lmbda > 0 or self.seq_kd

    @property
    def has_off_policy_steps(self) -> bool:
        return self.lmbda < 1 or self.lmbda_warmup_steps > 0

    def _check_sampling(self) -> None:
        require_share(self, "lmbda", "top_p")
        require_positive(self, "top_p")
        require_at_least(self, 0, "top_k", "lmbda_warmup_steps")
        if self.lmbda == 0:
            self._refuse_without("lmbda above 0", ["lmbda_warmup_steps"])
        require_at_least(
            self,
            1,
            "max_completion_length",
            "num_generations",
            "per_device_train_batch_size",
            "gradient_accumulation_steps",
        )
        if self.seq_kd and not self.has_off_policy_steps:
            warnings.warn(
                "seq_kd never applies with lmbda=1: the student writes every completion", stacklevel=2
            )
        if self.num_generations > 1 and self.has_off_policy_steps and not self.seq_kd:
            warnings.warn("off-policy steps repeat each row num_generations times", stacklevel=2)

    def _derive_generation_batch_size(self) -> None:
        rows = self.per_device_train_batch_size * self.gradient_accumulation_steps
        prompts, remainder = divmod(rows, self.num_generations)
        step = (
            f"a step has {rows} rows per process (per_device_train_batch_size x gradient_accumulation_steps)"
        )
        if remainder:
            raise ValueError(f"{step}, which num_generations={self.num_generations} does not divide")
        if self.generation_batch_size not in (None, prompts):
            raise ValueError(
                f"{step}, so with num_generations={self.num_generations} generation_batch_size must be "
                f"{prompts} or unset, got {self.generation_batch_size}"
            )
        self.generation_batch_size = prompts

    def _check_data(self) -> None:
        require_at_least(self, 2, "max_length")
        require_at_least(self, 1, "pad_to_multiple_of", "dataset_num_proc")
        if self.dataset_messages_field and (self.dataset_prompt_field or self.dataset_completion_field):
            raise ValueError(
                "dataset_messages_field holds whole conversations, so name no prompt or completion"
            )
        require_one_of(self, "truncation_mode", "keep_start", "keep_end")
        require_one_of(self, "train_sampling_strategy", "random", "sequential")
        if self.can_sample and self.max_length is not None and self.max_completion_length >= self.max_length:
            raise ValueError(
                f"max_completion_length={self.max_completion_length} leaves no room for a prompt "
                f"in max_length={self.max_length}"
            )
