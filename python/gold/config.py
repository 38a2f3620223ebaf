"""Every training option, and the checks that run before any model loads."""

import copy
import json
import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass, field, fields
from pathlib import Path
from typing import Any, ClassVar

import torch
from transformers import TrainingArguments
from transformers.utils import is_torch_bf16_gpu_available, is_torch_xla_available

from gold.models.collectives import is_launched_on_cpus
from gold.options.credentials import without_credentials
from gold.options.data import DataOptions
from gold.options.fields import (
    TRL_DEFAULTS,
    UNSET_LENGTH,
    NonNegativeInt,
    OneOf,
    PositiveInt,
    changed,
    check_bounds,
    chosen,
    is_greater_better,
    option,
    refuse_without,
    switch,
    unwrap_numpy,
)
from gold.options.loss import LossOptions
from gold.options.models import ModelOptions
from gold.options.refusals import RefusedOptions, check_refusals
from gold.options.sampling import NewPromptOptions, RewardOptions, SamplingOptions, ToolOptions, check_weights
from gold.options.teachers import OF_ONE_TEACHER, about_teacher, own_options
from gold.options.vllm import VLLMOptions

logger = logging.getLogger(__name__)

# transformers 5.23 renamed the option, and reads the new name.
CHECKPOINTING_NAMES = ("gradient_checkpointing", "activation_checkpointing")
_NEEDED_BY_TRANSFORMERS = (
    *("learning_rate", "warmup_steps", "num_train_epochs", "gradient_accumulation_steps", "save_steps"),
    *("per_device_train_batch_size", "per_device_eval_batch_size", "eval_strategy", "save_strategy"),
    "max_grad_norm",
)


def _has_native_bf16() -> bool:
    """A T4 only emulates it, which is slower than float32."""
    if torch.cuda.is_available():
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return is_torch_bf16_gpu_available()


@dataclass
class GOLDConfig(
    ToolOptions,
    RewardOptions,
    NewPromptOptions,
    DataOptions,
    ModelOptions,
    SamplingOptions,
    LossOptions,
    VLLMOptions,
    RefusedOptions,
    TrainingArguments,
):
    """`transformers.TrainingArguments` plus the options of distillation.

    Each option either takes effect or is refused with the reason. The rate, the recipe, the lengths and the
    batch are None unless you set them. The trainer chooses them in its own copy, `trainer.args`.

    >>> GOLDConfig("runs/student", top_p=2)
    Traceback (most recent call last):
    ValueError: top_p must be between 0 and 1, got 2
    """

    _VALID_DICT_FIELDS: ClassVar[list[str]] = [
        *TrainingArguments._VALID_DICT_FIELDS,
        "model_init_kwargs",
        "teacher_model_init_kwargs",
        "dataset_kwargs",
        "vllm_engine_kwargs",
        "processor_kwargs",
        "teacher_processor_kwargs",
    ]

    learning_rate: float = chosen("The peak learning rate. Unset: from the student's weights.")
    warmup_steps: float = chosen("Steps until that peak, or their share if below 1. Unset: a tenth.")
    max_grad_norm: float = chosen("The longest gradient of a step, or 0. Unset: what suits the chosen rate.")
    num_train_epochs: float = chosen("Passes over the training rows. Unset: from their number.")
    per_device_train_batch_size: PositiveInt = chosen(
        "Rows at a time in a process. Unset: what fits, up to 8."
    )
    per_device_eval_batch_size: int = chosen("Rows at a time when evaluating. Unset: what fits, up to 8.")
    gradient_accumulation_steps: PositiveInt = chosen(
        "Batches in a step. Unset: what makes up for a small batch."
    )
    eval_strategy: str = chosen("When to evaluate: no, steps or epoch. Unset: at each checkpoint.")
    eval_on_start: bool | None = switch("Evaluate before the first step. Unset: if it evaluates later.")
    save_strategy: str = chosen(
        "When to save a checkpoint: no, steps, epoch or best. Unset: as it evaluates."
    )
    save_steps: float = chosen("Steps between checkpoints. Unset: 500, or fewer to find the best student.")
    load_best_model_at_end: bool | None = switch("End with the best student. Unset: on with held-out rows.")
    logging_steps: float = option(10, "Log every so many steps, or at this share of all steps if below 1.")
    logging_nan_inf_filter: bool = option(False, "Hide non-finite losses from the logs.")
    gradient_checkpointing: bool | None = switch("Recompute activations to save memory. Unset: if needed.")
    bf16: bool | None = switch("bfloat16 mixed precision. Unset: on where it is faster.")
    remove_unused_columns: bool = option(
        False, "Columns are always kept for the collator, and out of the model."
    )

    _: KW_ONLY
    wandb_entity: str | None = option(None, "The Weights & Biases entity.")
    wandb_project: str | None = option(None, "The Weights & Biases project.")
    wandb_run_group: str | None = option(None, "The Weights & Biases group.")
    wandb_log_unique_prompts: bool = option(True, "Send Weights & Biases one completion for each prompt.")
    log_completions: bool = option(False, "Print completions, and write them to a file and to the trackers.")
    log_completions_steps: PositiveInt = option(100, "Log the completions of every so many steps.")
    num_completions_to_print: NonNegativeInt | None = option(None, "How many of them to print. Unset: all.")

    hub_model_revision: str = option("main", "The branch of the hub repository to push to.")
    push_to_hub_revision: bool = option(False, "Push to the hub, but not over another run's model.")
    overwrite_hub_revision: bool = option(False, "Push even if that branch holds another run's model.")
    push_completions: bool = option(False, "Push completions.jsonl and the report too, which quote the data.")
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
        self.teacher_model_name_or_path = self.teacher_entries or self.teacher_model_name_or_path
        self.teacher_weights = self.weights_by_teacher or None
        self._read_trls_spellings()
        self.check()
        for name in ("deepspeed", "fsdp_config", "accelerator_config"):
            path = getattr(self, name)
            if isinstance(path, str):
                setattr(self, name, os.path.expanduser(path))
        if self.dataset_num_proc is not None and self.dataset_num_proc > 1:
            self.dataloader_num_workers: int = self.dataloader_num_workers or self.dataset_num_proc
        if self.bf16 is None and not (self.fp16 or self.use_cpu) and _has_native_bf16():
            self.bf16 = self.is_bf16_chosen = True
        elif self.bf16 and not (torch.accelerator.is_available() or is_torch_xla_available()):
            # transformers allows bf16 on the CPU only if it is asked for by name.
            self.use_cpu: bool = True
        self.use_cpu = self.use_cpu or is_launched_on_cpus()
        if self._checkpointing_is_unset and self._fsdp_checkpoints_activations():
            self.gradient_checkpointing = False
        self.push_to_hub: bool = self.push_to_hub or self.push_to_hub_revision
        if self.hub_model_revision != "main":
            if self.hub_revision not in (None, self.hub_model_revision):
                raise ValueError("hub_revision and hub_model_revision name different branches")
            self.hub_revision: str | None = self.hub_model_revision
        elif not self.push_to_hub_revision:
            refuse_without(self, "hub_model_revision or push_to_hub_revision", ["overwrite_hub_revision"])
        if self.remove_unused_columns:
            logger.warning("remove_unused_columns is turned off: the collator reads whole rows")
            self.remove_unused_columns = False
        if self.metric_for_best_model and self.greater_is_better is None:
            self.greater_is_better: bool | None = is_greater_better(self.metric_for_best_model)
        typed = {name: getattr(self, name) for name in ("model_init_kwargs", "teacher_model_init_kwargs")}
        with warnings.catch_warnings(), self._with_stand_ins():
            # The old name is gold's own too, and works with every version of transformers.
            warnings.filterwarnings("ignore", "`gradient_checkpointing` is deprecated")
            super().__post_init__()
        for name, text in typed.items():
            # transformers makes a number of the revision "1.10".
            keywords = getattr(self, name)
            if isinstance(text, str) and isinstance(keywords, dict):
                keywords |= {
                    key: value for key, value in json.loads(text).items() if key.endswith("revision")
                }
        if self.per_device_train_batch_size and self.gradient_accumulation_steps:
            prompts = self._prompts_in_a_step()
            if self.generation_batch_size is None:
                self.generation_batch_size = self._derived_generation_batch_size = prompts
        if self.device.type == "cpu":
            self.dataloader_pin_memory = False
        if self.accelerator_config.dispatch_batches is None:
            # Dispatching a stream from one process would need every batch to have the same length.
            self.accelerator_config.dispatch_batches = False
        if "wandb" not in self.report_to:
            refuse_without(
                self,
                "report_to='wandb'",
                [entry.name for entry in fields(self) if entry.name.startswith("wandb_")],
            )

    def _read_trls_spellings(self) -> None:
        """Turns the names and values that TRL's other trainers use into gold's."""
        if self.max_new_tokens is not None:
            if self.max_completion_length not in (None, self.max_new_tokens):
                raise ValueError("max_new_tokens is another name for max_completion_length: set only one")
            self.max_completion_length, self.max_new_tokens = self.max_new_tokens, None
        if self.pad_to_multiple_of == "auto":
            self.pad_to_multiple_of = None

    @property
    def _checkpointing_is_unset(self) -> bool:
        return all(getattr(self, name, None) is None for name in CHECKPOINTING_NAMES)

    @contextmanager
    def _with_stand_ins(self) -> Iterator[None]:
        """transformers checks its options as they are made, and cannot take None for those that are unset."""
        given = {name: getattr(self, name) for name in _NEEDED_BY_TRANSFORMERS if getattr(self, name) is None}
        stand_ins = {name: TRL_DEFAULTS[name] for name in given}
        if given.keys() & {"eval_strategy", "save_strategy", "save_steps"}:
            # Whether evaluations and checkpoints go together is known only once they have been chosen.
            given["load_best_model_at_end"] = self.load_best_model_at_end
            stand_ins["load_best_model_at_end"] = False
        if self._checkpointing_is_unset:
            given |= {name: None for name in CHECKPOINTING_NAMES if hasattr(self, name)}
        for name, value in stand_ins.items():
            setattr(self, name, value)
        yield
        for name, value in given.items():
            # transformers may have set one from an option of another name.
            if name not in stand_ins or getattr(self, name) == stand_ins[name]:
                setattr(self, name, value)

    def check(self) -> None:
        """Raises on a bad value. The trainer checks again, since fields can be assigned to."""
        unwrap_numpy(self)
        check_refusals(self)
        check_bounds(self)
        self.check_loss_options()
        self.check_vllm_options()
        self._check_teachers()
        self.check_sampling_options()
        self.check_new_prompt_options()
        if self.is_fine_tuning:
            self._check_fine_tuning()
        check_weights(self.reward_weights)
        self.check_data_options()
        OneOf("random", "sequential").check("train_sampling_strategy", self.train_sampling_strategy)
        has_both_lengths = self.max_completion_length and self.max_length not in (None, UNSET_LENGTH)
        if self.can_sample and has_both_lengths and self.max_completion_length >= (self.max_length or 0):
            raise ValueError(
                f"max_completion_length={self.max_completion_length} leaves no room for a prompt "
                f"in max_length={self.max_length}"
            )
        if self.use_vllm and self.lmbda == 0:
            raise ValueError("use_vllm does nothing with lmbda=0: vLLM samples only from the student")
        if self.corrects_stale_samples and self.neftune_noise_alpha:
            raise ValueError(
                "the noise of neftune_noise_alpha would be taken for vLLM's staleness. Leave it out, or "
                "leave out max_staleness and vllm_sync_frequency"
            )
        if not self.log_completions:
            refuse_without(
                self,
                "log_completions=True",
                ["log_completions_steps", "num_completions_to_print", "wandb_log_unique_prompts"],
            )

    @property
    def corrects_stale_samples(self) -> bool:
        """Whether vLLM samples with older weights than the student's, and the loss makes up for that."""
        syncs_rarely = self.use_vllm and self.vllm_sync_frequency > 1 and self.defaults != "trl"
        return self.max_staleness > 0 or syncs_rarely

    def _check_fine_tuning(self) -> None:
        if self.lmbda or self.lmbda_warmup_steps or self.use_vllm:
            raise ValueError(
                "objective='sft' would only harden the student's own samples: leave out lmbda and use_vllm"
            )
        if self.teacher_model_kind in ("live", "ema"):
            raise ValueError("under objective='sft' a teacher only writes answers, so its kind must be base")

    def _check_teachers(self) -> None:
        entries = self.teacher_entries
        if entries is None:
            self.check_server_options()
            self.check_self_teaching_options()
            return
        given = changed(self, OF_ONE_TEACHER)
        if given:
            raise ValueError(f"there are several teachers, so {given[0]} belongs in the entry of one of them")
        configs = [self._for_teacher(id, entry) for id, entry in entries.items()]
        if not any(config.teacher_model_server_url for config in configs):
            refuse_without(self, "a teacher on a server", ["teacher_server_timeout"])

    def _for_teacher(self, id: str, entry: object) -> "GOLDConfig":
        """The options of one of several teachers, as if it were the only one."""
        config = copy.copy(self)
        with about_teacher(id):
            own = own_options(entry)
            if (own.get("objective", self.objective) == "sft") != self.is_fine_tuning:
                raise ValueError("objective='sft' holds for all teachers, or for none")
            unread = ["teacher_model_name_or_path", "teacher_weights"]
            if "teacher_model_server_url" in own or "teacher_model_kind" in own:
                unread += ["teacher_model_init_kwargs"]
            # An average of the student's weights is a model of its own, and can be split.
            if "teacher_model_server_url" in own or own.get("teacher_model_kind") in ("base", "live"):
                unread += ["shard_teacher"]
            if "teacher_model_server_url" not in own:
                unread += ["teacher_server_timeout"]
            for name, value in ({name: getattr(ModelOptions, name) for name in unread} | own).items():
                setattr(config, name, value)
            config.check()
        return config

    def to_dict(self) -> dict[str, Any]:
        """What trackers are sent."""
        return without_credentials(super().to_dict())

    def __getstate__(self) -> dict[str, Any]:
        state = dict(vars(self))
        if not state.pop("_is_being_saved", False):
            return state
        # A checkpoint's pickle names no class of gold's but this one.
        state.pop("prompt_rules", None)
        return without_credentials(state)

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

    def _forget_derived_batch(self) -> None:
        """Unsets a `generation_batch_size` that only followed from the batch, which may be assigned anew."""
        if self.generation_batch_size == getattr(self, "_derived_generation_batch_size", None):
            self.generation_batch_size = self._derived_generation_batch_size = None

    def _prompts_in_a_step(self) -> int | None:
        """The distinct prompts of each process, or None if a prompt's copies lie on several processes."""
        rows = self.per_device_train_batch_size * self.gradient_accumulation_steps
        prompts, remainder = divmod(rows, self.num_generations)
        step = (
            f"a step has {rows} rows per process (per_device_train_batch_size x gradient_accumulation_steps)"
        )
        if (
            remainder
            and self.generation_batch_size is None
            and rows * self.world_size % self.num_generations == 0
        ):
            return None
        if remainder:
            raise ValueError(f"{step}, which num_generations={self.num_generations} does not divide")
        if self.generation_batch_size not in (None, prompts):
            raise ValueError(
                f"{step}, so with num_generations={self.num_generations} generation_batch_size must be "
                f"{prompts} or unset, got {self.generation_batch_size}"
            )
        return prompts
