"""A run's baseline: plain fine-tuning of the same student, on the same rows, for as long."""

import copy
import gc
import re
from dataclasses import fields
from pathlib import Path

from torch.utils.data import IterableDataset

from gold.config import GOLDConfig
from gold.data.holdout import Subset
from gold.data.stored import has_added_prompt
from gold.evaluation.comparison import Comparison, ModelResult
from gold.evaluation.options import BITS
from gold.models.sharding import asked_sharding, is_sharded
from gold.options.loss import OF_DISTILLATION
from gold.options.sampling import NewPromptOptions, RewardOptions
from gold.options.teachers import NAME, own_options
from gold.options.vllm import VLLMOptions
from gold.training.build import Builder
from gold.training.run.folder import BASELINE
from gold.training.trainer import GOLDTrainer
from gold.types import RowSource

BASELINE_NAME = "fine-tuning"
_UNSET = (
    *OF_DISTILLATION,
    *(entry.name for group in (RewardOptions, NewPromptOptions, VLLMOptions) for entry in fields(group)),
    *("uld_crossentropy_weight", "lmbda", "lmbda_warmup_steps", "vary_prompts", "sharpen_teacher"),
    "hidden_state_weight",
    *("num_generations", "generation_batch_size", "teacher_update_rate", "teacher_sync_steps"),
    # The baseline has its own checkpoints, and is not published.
    *("resume_from_checkpoint", "push_to_hub", "push_to_hub_revision", "overwrite_hub_revision"),
    *("wandb_entity", "wandb_project", "wandb_run_group", "wandb_log_unique_prompts"),
)
# A resumed run may have these from its record, and not from its flags.
_AS_IN_THE_RUN = (
    *("defaults", "warmup_steps", "per_device_train_batch_size", "gradient_accumulation_steps"),
    *("max_length", "max_completion_length", "truncation_mode"),
)
_NOT_OF_FINE_TUNING = re.compile("distillation|matched|policy|teacher|agreement|supervised|reward|sampler|/")


def baseline_options(given: GOLDConfig, run: Builder, is_stream: bool, steps: int | None) -> GOLDConfig:
    """`given` are the user's options, of which the `run` was built. `steps` is None until it has begun."""
    chosen = run.args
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
    args.is_batch_chosen = given.per_device_train_batch_size is None
    # Left to gold, the rate comes out the same, with the clipping that suits cross-entropy.
    if not run.has_suited_rate():
        args.learning_rate, args.max_grad_norm = chosen.learning_rate, chosen.max_grad_norm
    if not is_stream:
        args.dataset_test_size = chosen.dataset_test_size
    args.objective, args.output_dir, args.report_to = "sft", str(Path(given.output_dir) / BASELINE), []
    args.max_steps, args.eval_on_start = steps or args.max_steps, False
    # The teacher answers the rows that have no answer. With TRL's defaults, it would only under `seq_kd`.
    args.seq_kd = given.seq_kd if chosen.defaults == "trl" else None
    args.teacher_model_kind = given.teacher_model_kind and "base"
    if given.teacher_entries:
        args.teacher_model_name_or_path = {
            id: _only_writing(own) for id, own in given.teacher_entries.items()
        }
    if _NOT_OF_FINE_TUNING.search(given.metric_for_best_model or ""):
        args.metric_for_best_model = args.greater_is_better = None
    return args


def _only_writing(entry: object) -> object:
    """Returns one teacher's entry, without the options of its loss."""
    if not isinstance(entry, dict):
        return entry
    kept = {name: value for name, value in entry.items() if name not in (*_UNSET, "objective")}
    return kept | ({"teacher_model_kind": "base"} if kept.get("teacher_model_kind") else {})


def check_models_stay(student: str, args: GOLDConfig) -> None:
    """Refuses a model that the run would write over before the baseline has loaded it."""
    entries = (args.teacher_entries or {}).values()
    names = [own_options(entry).get(NAME) for entry in entries] or [args.teacher_model_name_or_path]
    folder = Path(args.output_dir).resolve()
    for name in filter(None, [student, *names]):
        path = Path(name).expanduser().resolve()
        if path.parent == folder and path.name.startswith(("checkpoint-", BASELINE)):
            raise ValueError(f"the run would replace {name}. Choose another output_dir")


def pick_by_main_score(args: GOLDConfig, comparison: Comparison) -> None:
    """Has the baseline keep the checkpoint with the best answers, if the held-out rows are few enough.

    On few rows, fine-tuning's held-out loss starts to rise long before its answers are at their best.
    """
    name, answers_all = comparison.main_score, len(comparison.rows) == len(comparison.prompts)
    if name in comparison.last_student.scores and answers_all and args.metric_for_best_model is None:
        # Trainer adds its prefix only to a name that lacks it.
        args.metric_for_best_model = f"eval_{name}" if name.startswith("eval_") else name
        args.greater_is_better = True


def own_prompts(rows: RowSource) -> RowSource:
    """Returns `rows` without the prompts that `gold generate` has added, unless there are no others."""
    if isinstance(rows, IterableDataset):
        return rows
    own = [number for number, row in enumerate(rows) if not has_added_prompt(row)]
    return Subset(rows, own) if 0 < len(own) < len(rows) else rows


def add_to(comparison: Comparison, baseline: ModelResult) -> None:
    """Puts the baseline beside the student, without any metrics that are of other texts."""
    student, baseline.is_baseline = comparison.last_student, True
    del baseline.metrics["loss"]
    # A student that samples is evaluated on its own answers to bare prompts, which have no bits per byte.
    if any(
        size and not own_size for (_, size), (_, own_size) in zip(baseline.bits, student.bits, strict=False)
    ):
        baseline.bits = []
        for name in ("cross_entropy", BITS):
            baseline.metrics.pop(name, None)
    comparison.results.insert(1, baseline)
    comparison.score()


def free_memory(trainer: GOLDTrainer) -> None:
    """Empties the models and the optimizer of a trainer that is done with, to make room for others."""
    if trainer.optimizer is not None:
        trainer.optimizer.state.clear()
    teachers = [pairing.teacher.model for pairing in trainer._run.parts.pairings]
    for model in (trainer.model, *teachers):
        if model is None or is_sharded(model):
            continue
        # The trainer, its judge and their hooks all refer to the models, so deleting a name frees nothing.
        for weight in model.parameters():
            weight.grad, weight.data = None, weight.data.new_empty(0)
    gc.collect()
