"""The options of a run's baseline: plain fine-tuning of the same student, on the same rows, for as long."""

import copy
import gc
from dataclasses import fields
from pathlib import Path

from gold.config import GOLDConfig
from gold.models.sharding import asked_sharding
from gold.options.loss import OF_DISTILLATION
from gold.options.prompts import NewPromptOptions
from gold.options.sampling import RewardOptions
from gold.options.vllm import VLLMOptions
from gold.training.run.folder import BASELINE
from gold.training.trainer import GOLDTrainer

BASELINE_NAME = "fine-tuning"
_UNSET = (
    *OF_DISTILLATION,
    *(entry.name for group in (RewardOptions, NewPromptOptions, VLLMOptions) for entry in fields(group)),
    *("uld_crossentropy_weight", "lmbda", "lmbda_warmup_steps", "vary_prompts"),
    *("num_generations", "generation_batch_size", "teacher_update_rate", "teacher_sync_steps"),
    # The baseline is neither resumed nor published.
    *("resume_from_checkpoint", "push_to_hub", "push_to_hub_revision", "overwrite_hub_revision"),
    *("wandb_entity", "wandb_project", "wandb_run_group", "wandb_log_unique_prompts"),
)
# The rate and its warm-up follow from the student and the steps, and so come out the same.
_AS_IN_THE_RUN = (
    "dataset_test_size",
    "defaults",
    "per_device_train_batch_size",
    "gradient_accumulation_steps",
)


def baseline_options(given: GOLDConfig, chosen: GOLDConfig, steps: int | None = None) -> GOLDConfig:
    """`given` are the user's options, and `chosen` the run's. `steps` is None until the run has begun."""
    if given.is_fine_tuning and not (given.vary_prompts or given.new_prompts):
        raise ValueError("this run is plain fine-tuning already")
    if asked_sharding(given):
        raise ValueError("a sharded run cannot train a second model. Make another run, with --objective sft")
    args = copy.copy(given)
    defaults = {entry.name: entry.default for entry in fields(GOLDConfig)}
    for name in _UNSET:
        setattr(args, name, defaults[name])
    for name in _AS_IN_THE_RUN:
        setattr(args, name, getattr(chosen, name))
    args.objective, args.output_dir, args.report_to = "sft", str(Path(given.output_dir) / BASELINE), []
    args.max_steps = steps or args.max_steps
    # Where the student would have sampled, fine-tuning needs the teacher's answers.
    args.seq_kd, args.teacher_model_kind = given.seq_kd or None, given.teacher_model_kind and "base"
    if given.teacher_entries:
        args.teacher_model_name_or_path = {
            id: _only_writing(own) for id, own in given.teacher_entries.items()
        }
    if "reward" in (given.metric_for_best_model or "") or "agreement" in (given.metric_for_best_model or ""):
        args.metric_for_best_model = args.greater_is_better = None
    return args


def _only_writing(entry: object) -> object:
    """Returns one teacher's entry, without the options of its loss."""
    if not isinstance(entry, dict):
        return entry
    kept = {name: value for name, value in entry.items() if name not in (*_UNSET, "objective")}
    return kept | ({"teacher_model_kind": "base"} if kept.get("teacher_model_kind") else {})


def free_memory(trainer: GOLDTrainer) -> None:
    """Drops the optimizer's state of a finished run, which is twice the size of its student."""
    trainer.optimizer.state.clear()
    gc.collect()
