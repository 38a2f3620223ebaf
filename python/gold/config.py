"""Every training option, and the checks that run before any model loads."""

import warnings
from dataclasses import dataclass, fields
from typing import Any, ClassVar

from transformers import TrainingArguments
from transformers.utils import is_torch_bf16_gpu_available

from gold.loss.options import LossOptions
from gold.options import (
    changed,
    option,
    refused_option,
    require_at_least,
    require_one_of,
    require_positive,
    require_share,
    switch,
)
from gold.rollout.vllm.options import VLLMOptions

_NO_PACKING = "gold lays each batch's rows end to end by itself, so padding already costs next to nothing"
_NO_HUB_REVISIONS = "gold pushes to the branch in hub_revision"

REFUSED = {
    **dict.fromkeys(["packing", "packing_strategy", "eval_packing", "padding_free"], _NO_PACKING),
    **dict.fromkeys(
        ["hub_model_revision", "overwrite_hub_revision", "push_to_hub_revision"], _NO_HUB_REVISIONS
    ),
    "dataset_kwargs": "rows are tokenized by the collator, so there is no preparation step to configure",
    "loss_type": "choose the loss with objective and uld_crossentropy_weight",
    "activation_offloading": "use gradient checkpointing, which is on by default, to save activation memory",
    "callbacks": "pass callback objects to GOLDTrainer(callbacks=...)",
    "label_smoothing_factor": "the teacher's distribution is the target; use a temperature to smooth it",
    "use_liger_kernel": "gold applies the head in chunks itself, and Liger's would bypass it",
    **dict.fromkeys(
        ["bf16_full_eval", "fp16_full_eval"], "it would round the student's weights for good; use bf16"
    ),
    "parallelism_config": "tensor and context parallel training are not supported",
    "fsdp": "sharded training is not supported; use DDP",
    "deepspeed": "sharded training is not supported; use DDP",
}
"""Options that gold knows but does not carry out, with the reason that it gives when one is set."""


@dataclass
class GOLDConfig(LossOptions, VLLMOptions, TrainingArguments):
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
    bf16: bool | None = switch("bfloat16 mixed precision. Unset: on where the accelerator supports it.")
    remove_unused_columns: bool = option(
        False, "Columns are always kept for the collator, and out of the model."
    )

    lmbda: float = option(0.5, "The chance that a step trains on the student's own samples.")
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
    trust_remote_code: bool = option(False, "Let named models and tokenizers run their own code.")
    disable_dropout: bool = option(True, "Turn off the student's dropout.")

    max_length: int | None = option(1024, "The most tokens of prompt and completion that a model reads.")
    truncation_mode: str = option("keep_start", "Which end of a long row to keep: keep_start or keep_end.")
    chat_template_path: str | None = option(
        None, "A Jinja file, or a tokenizer, with the student's template."
    )
    dataset_text_field: str = option("text", "The column of plain text, for rows with no prompt or messages.")
    dataset_num_proc: int | None = option(
        None, "Processes that tokenize rows: the same as dataloader_num_workers."
    )
    eos_token: str | None = option(None, "A token to make the student's EOS.")
    pad_token: str | None = option(None, "A token to pad the student's rows with.")
    shuffle_dataset: bool = option(False, "Shuffle streams and sequential runs too. Others always are.")
    pad_to_multiple_of: int | None = option(None, "Pad each batch's length up to a multiple of this.")
    completion_only_loss: bool | None = option(None, "Prompts are never supervised, so False is an error.")
    assistant_only_loss: bool = option(False, "Require conversations. Other roles are never supervised.")

    wandb_entity: str | None = option(None, "The Weights & Biases entity.")
    wandb_project: str | None = option(None, "The Weights & Biases project.")
    wandb_run_group: str | None = option(None, "The Weights & Biases group.")
    wandb_log_unique_prompts: bool = option(True, "Send Weights & Biases one completion for each prompt.")
    log_completions: bool = option(False, "Print completions, and write them to a file and to the trackers.")
    log_completions_steps: int = option(100, "Log the completions of every so many steps.")
    num_completions_to_print: int | None = option(None, "How many of them to print. Unset: all.")

    dataset_kwargs: dict[str, Any] | str | None = refused_option(None)
    packing: bool = refused_option(False)
    packing_strategy: str = refused_option("bfd")
    eval_packing: bool | None = refused_option(None)
    padding_free: bool = refused_option(False)
    loss_type: str = refused_option("nll")
    activation_offloading: bool = refused_option(False)
    callbacks: list[str] | None = refused_option(None)
    hub_model_revision: str = refused_option("main")
    overwrite_hub_revision: bool = refused_option(False)
    push_to_hub_revision: bool = refused_option(False)

    def __post_init__(self) -> None:
        self.check()
        self._derive_generation_batch_size()
        if self.dataset_num_proc is not None and self.dataset_num_proc > 1:
            self.dataloader_num_workers: int = self.dataloader_num_workers or self.dataset_num_proc
        if self.bf16 is None:
            self.bf16 = not (self.fp16 or self.use_cpu) and is_torch_bf16_gpu_available()
        if self.gradient_checkpointing is None:
            # transformers 5.23 renamed the option, and warns of the old name.
            name = (
                "activation_checkpointing"
                if hasattr(self, "activation_checkpointing")
                else "gradient_checkpointing"
            )
            if getattr(self, name) is None:
                setattr(self, name, True)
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
        self._check_refusals()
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

    def _refuse_without(self, needed: str, names: list[str]) -> None:
        if dependent := changed(self, names):
            raise ValueError(f"{dependent[0]} needs {needed}")

    @property
    def can_sample(self) -> bool:
        return self.lmbda > 0 or self.seq_kd

    def _check_refusals(self) -> None:
        defaults = {entry.name: entry.default for entry in fields(self)}
        for name in changed(self, REFUSED):
            value = getattr(self, name)
            # False and [] are other ways to leave an option unset.
            if value or defaults[name]:
                raise ValueError(f"{name}={value!r} is not supported: {REFUSED[name]}")
        if not self.average_tokens_across_devices:
            raise ValueError(
                "average_tokens_across_devices=False is not supported: counts span all processes"
            )
        if self.completion_only_loss is False:
            raise ValueError("completion_only_loss=False is not supported: each model reads its own prompt")

    def _check_sampling(self) -> None:
        require_share(self, "lmbda", "top_p")
        require_positive(self, "top_p")
        require_at_least(self, 0, "top_k")
        require_at_least(
            self,
            1,
            "max_completion_length",
            "num_generations",
            "per_device_train_batch_size",
            "gradient_accumulation_steps",
        )
        if self.seq_kd and self.lmbda == 1:
            warnings.warn(
                "seq_kd never applies with lmbda=1: the student writes every completion", stacklevel=2
            )
        if self.num_generations > 1 and self.lmbda < 1 and not self.seq_kd:
            warnings.warn(
                "with lmbda below 1, off-policy steps repeat each row num_generations times", stacklevel=2
            )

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
        require_one_of(self, "truncation_mode", "keep_start", "keep_end")
        require_one_of(self, "train_sampling_strategy", "random", "sequential")
        if self.can_sample and self.max_length is not None and self.max_completion_length >= self.max_length:
            raise ValueError(
                f"max_completion_length={self.max_completion_length} leaves no room for a prompt "
                f"in max_length={self.max_length}"
            )
