"""How long a run is, which rows it holds out, and when it looks at them to find its best student."""

import math
import warnings
from collections.abc import Sequence

from transformers import IntervalStrategy, SchedulerType
from transformers.trainer_utils import SaveStrategy

from gold.data.holdout import ENTANGLED, HeldOut, Prompts
from gold.data.lineage import Seen, unseen_keys, untrained_keys
from gold.data.scan import preview
from gold.models.collectives import on_main_process
from gold.models.sharding import asked_sharding
from gold.options.fields import is_greater_better
from gold.training.defaults.choices import Choices
from gold.types import RowSource

_HELD_SHARE, _LEAST_HELD, _MOST_HELD = 0.1, 2, 256
_LEAST_PROMPTS_TO_HOLD_OUT = 10

_LEAST_STEPS, _MOST_EPOCHS, _USUAL_EPOCHS = 128, 20, 3
_STEPS_IF_ALL_VARY = 512
# Rows are read again only while the run stays below this many.
_MOST_ROWS_READ = 60_000
_WARMUP_SHARE, _MOST_WARMUP_STEPS = 0.1, 200
_SCHEDULES_WITHOUT_WARMUP = ("constant", "reduce_lr_on_plateau", "greedy")

_EVALUATIONS, _MOST_STEPS_BETWEEN_CHECKPOINTS = 4, 500
_LEAST_STEPS_TO_COMPARE, _MOST_CHECKPOINTS = 16, 32
# The best and the newest, of checkpoints that were gold's idea.
_CHECKPOINTS_KEPT = 2
# On a few held-out rows, smaller differences are chance: as a share of the metric, and in nats of a loss.
_CLEAR_SHARE, _CLEAR_LOSS = 0.05, 0.05


def choose_held_out(
    choices: Choices,
    rows: RowSource | None,
    is_stream: bool,
    has_eval_rows: bool,
    version: int,
    lineage: Sequence[Seen],
) -> HeldOut | None:
    """The training rows to set aside for judging the student, if any. All processes call this together.

    If `is_stream`, the `rows` are its first. `lineage` is the data of the runs that made the student.
    """
    args = choices.args
    if args.dataset_test_size and has_eval_rows:
        raise ValueError("dataset_test_size holds rows out, but the evaluation set already does")
    if args.dataset_test_size and rows is None:
        raise ValueError("dataset_test_size holds rows out of a train_dataset, but there is none")
    if args.dataset_test_size and is_stream:
        raise ValueError("dataset_test_size cannot split a stream")
    if has_eval_rows and choices.is_open("dataset_test_size"):
        choices.note("held out", "none, since the data has rows of its own to judge the student on")
    if has_eval_rows or rows is None:
        choices.insist(dataset_test_size=0)
    if not choices.is_open("dataset_test_size"):
        choices.choose("held out", "", dataset_test_size=0)
    if args.dataset_test_size == 0:
        return None

    prompts = on_main_process(lambda: Prompts(preview(rows, "train_dataset"), args, version))
    unseen = keys_fit_to_judge(prompts, lineage, args.dataset_test_size)
    size = usual_held_out_size(prompts, unseen)
    if not size and prompts.entangled:
        choices.choose("held out", f"none, since {ENTANGLED}", dataset_test_size=0)
    elif not size:
        reason = (
            f"with fewer than {_LEAST_PROMPTS_TO_HOLD_OUT} prompts none can be spared, so there is no table"
        )
        choices.choose("held out", reason, dataset_test_size=0)
    elif is_stream:
        choices.fill(dataset_test_size=size)
        choices.note(
            "held out",
            f"{size} of the stream's first rows judge the student. For none, set --dataset_test_size 0",
        )
    else:
        reason = f"of the {prompts.count:,} prompts, these are never trained on, and judge the student"
        choices.choose("held out", reason, dataset_test_size=size)
    if not (args.dataset_test_size and prompts.rows):
        return None
    held_out = prompts.hold_out(args.dataset_test_size, unseen or ())
    if unseen is None or held_out.keys & prompts.families.keys() <= unseen:
        return held_out
    if unseen:
        warnings.warn(
            f"the student's earlier run held out only {prompts.count_in(unseen):,} of these prompts, and may "
            "have trained on the others that are held out now. Leave dataset_test_size unset to judge it on "
            "those alone",
            stacklevel=2,
        )
    else:
        warnings.warn(
            "the student's earlier run trained on this data and held none of it out, so the rows that are "
            "held out now may flatter it. To judge it, give rows that it has not seen",
            stacklevel=2,
        )
    return held_out._replace(may_be_trained_on=True)


def keys_fit_to_judge(
    prompts: Prompts, lineage: Sequence[Seen], size: float | None = None
) -> set[str] | None:
    """Returns the keys of the `prompts` that a student's earlier runs did not teach. None if it had none."""
    # A student that was trained on this data before has not seen only what was held out then.
    unseen = unseen_keys(lineage, prompts, size)
    if unseen is None and lineage:
        # This is other data, which may yet share a few prompts with the earlier.
        return untrained_keys(lineage, prompts)
    return unseen


def usual_held_out_size(prompts: Prompts, unseen: set[str] | None = None) -> int:
    """How many of the `prompts` to hold out, or 0 if they are too few. It is no more than any `unseen`."""
    if len(prompts.families.keys() - prompts.entangled) < _LEAST_PROMPTS_TO_HOLD_OUT:
        return 0
    free = prompts.count - len(prompts.entangled)
    size = min(max(round(_HELD_SHARE * free), _LEAST_HELD), _MOST_HELD)
    return min(size, prompts.count_in(unseen)) if unseen else size


def choose_steps(choices: Choices, rows: int | None, is_healing: bool) -> int:
    """Chooses the epochs and the warm-up. Returns the run's steps. `rows` is None for a stream."""
    args, steps = choices.args, choices.args.max_steps
    if steps == 0:
        raise ValueError("max_steps=0 leaves no step to take. Leave it out, and gold chooses the steps")
    rows_a_batch = args.per_device_train_batch_size * args.world_size
    rounded = math.floor if args.dataloader_drop_last else math.ceil
    batches = rounded((rows or 0) * args.num_generations / rows_a_batch)
    if rows and not batches:
        raise ValueError(
            f"dataloader_drop_last leaves nothing of {rows:,} rows, in batches of {rows_a_batch}"
        )
    steps_an_epoch = math.ceil(batches / args.gradient_accumulation_steps)
    if steps <= 0 and rows:
        for_few_rows = min(math.ceil(_LEAST_STEPS / steps_an_epoch), _MOST_EPOCHS)
        if args.vary_prompts:
            # Varied rows are new in every epoch, so a longer run keeps teaching.
            for_few_rows = math.ceil((_LEAST_STEPS + _STEPS_IF_ALL_VARY * args.vary_prompts) / steps_an_epoch)
            # Written prompts are drawn at random, so this many draws teach most of them.
            for_few_rows = max(for_few_rows, 1 + math.ceil(2 * args.new_prompts / (args.vary_prompts * rows)))
        epochs = max(for_few_rows, 1 if is_healing else min(_MOST_ROWS_READ // rows, _USUAL_EPOCHS), 1)
        reason = f"{rows:,} rows then give {epochs * steps_an_epoch:,} steps"
        choices.choose("steps", reason, num_train_epochs=float(epochs))
        steps = math.ceil(args.num_train_epochs * steps_an_epoch)
        if steps <= 0:
            raise ValueError(f"num_train_epochs={args.num_train_epochs:g} leaves no step to take")
    choices.fill(num_train_epochs=float(_USUAL_EPOCHS))
    is_asked_to_vary = args.new_prompts or (args.vary_prompts and "vary_prompts" not in choices.replaced)
    if is_asked_to_vary and steps <= steps_an_epoch:
        raise ValueError(
            f"{'new_prompts' if args.new_prompts else 'vary_prompts'} would do nothing: the first epoch is "
            f"never varied, and the run's {steps:,} steps do not outlast its {steps_an_epoch:,}"
        )

    # A user may have assigned its name.
    args.lr_scheduler_type = SchedulerType(args.lr_scheduler_type)
    if args.lr_scheduler_type.value in _SCHEDULES_WITHOUT_WARMUP:
        choices.fill(warmup_steps=0)
    elif steps == 1 and args.warmup_steps and args.defaults != "trl":
        raise ValueError("a warm-up begins at a rate of 0, so a run of one step would learn nothing")
    warmup = min(int(_WARMUP_SHARE * max(steps, 0)), _MOST_WARMUP_STEPS)
    schedule = f"--lr_scheduler_type {args.lr_scheduler_type.value}"
    reason = (
        f"it warms up, then follows {schedule}" if warmup else f"the run is too short to warm up ({schedule})"
    )
    choices.choose("rate", reason, warmup_steps=warmup)
    return steps


def choose_evaluations(choices: Choices, steps: int, has_eval_rows: bool, metric: str | None) -> None:
    """Saves at each evaluation, so that the run can end with the best by `metric`, if there is one."""
    args = choices.args
    if not has_eval_rows:
        if args.eval_strategy not in (None, "no") or args.load_best_model_at_end:
            name = "load_best_model_at_end" if args.load_best_model_at_end else "eval_strategy"
            raise ValueError(f"{name} needs held-out rows: give an evaluation set, or set dataset_test_size")
        choices.insist(eval_strategy="no", eval_on_start=False, load_best_model_at_end=False)
    is_wanted = args.dataset_test_size or args.eval_steps or args.load_best_model_at_end
    if choices.is_open("eval_strategy") and (is_wanted or steps >= _LEAST_STEPS_TO_COMPARE):
        _choose_when_to_evaluate(choices, steps)
    choices.fill(eval_strategy="no", eval_steps=None, eval_on_start=False)
    _choose_when_to_save(choices, steps)
    args.eval_strategy, args.save_strategy = (
        IntervalStrategy(args.eval_strategy),
        SaveStrategy(args.save_strategy),
    )
    _choose_student(choices, metric)


def _choose_when_to_evaluate(choices: Choices, steps: int) -> None:
    args = choices.args
    if args.save_strategy == "epoch" and args.eval_steps is None:
        choices.fill(eval_strategy="epoch", eval_on_start=True)
        return
    interval = math.ceil(steps / _EVALUATIONS) if steps >= _LEAST_STEPS_TO_COMPARE else steps
    interval = min(interval, _MOST_STEPS_BETWEEN_CHECKPOINTS)
    choices.fill(eval_strategy="steps", eval_steps=args.save_steps or interval, eval_on_start=True)


def _choose_when_to_save(choices: Choices, steps: int) -> None:
    """With each evaluation, unless the user's are so many that checkpoints would slow the run down."""
    args = choices.args
    is_long = steps >= _LEAST_STEPS_TO_COMPARE or args.dataset_test_size or args.load_best_model_at_end
    if is_long and choices.is_open("save_steps") and args.save_strategy in (None, args.eval_strategy):
        if args.eval_strategy == "epoch" and args.save_strategy is None:
            choices.fill(save_strategy="epoch", save_total_limit=_CHECKPOINTS_KEPT)
        elif args.eval_strategy == "steps":
            interval = args.eval_steps if args.eval_steps >= 1 else args.eval_steps * steps
            is_affordable = steps / interval <= _MOST_CHECKPOINTS or args.load_best_model_at_end
            if is_affordable and interval < _MOST_STEPS_BETWEEN_CHECKPOINTS:
                choices.fill(save_steps=args.eval_steps, save_total_limit=_CHECKPOINTS_KEPT)
    choices.fill(save_strategy="steps", save_steps=_MOST_STEPS_BETWEEN_CHECKPOINTS, save_total_limit=None)


def _choose_student(choices: Choices, metric: str | None) -> None:
    args, obstacle = choices.args, _obstacle_to_keeping_the_best(choices, metric)
    if args.load_best_model_at_end is None and obstacle:
        choices.insist(load_best_model_at_end=False)
        choices.note("student", f"the last one is kept, since {obstacle}")
    elif args.load_best_model_at_end is None:
        name = args.metric_for_best_model or metric
        reason = f"the last one is kept, unless a checkpoint has a clearly better held-out {name}"
        choices.choose("student", reason, load_best_model_at_end=True)
    elif args.load_best_model_at_end and args.save_strategy not in (args.eval_strategy, "best"):
        raise ValueError("load_best_model_at_end needs the same eval_strategy and save_strategy")
    if args.load_best_model_at_end:
        # A resumed run has the metric that it had. Where that was none, it gets one now.
        choices.fill(metric_for_best_model=None, greater_is_better=None)
        choices.insist(metric_for_best_model=metric or "loss")
        choices.insist(greater_is_better=is_greater_better(args.metric_for_best_model))


def is_clearly_better(best: float, last: float, is_loss: bool) -> bool:
    """Whether an earlier checkpoint's lead is worth giving up the last student, which has seen more."""
    return abs(best - last) > max(_CLEAR_SHARE * abs(last), _CLEAR_LOSS if is_loss else 0)


def _obstacle_to_keeping_the_best(choices: Choices, metric: str | None) -> str | None:
    args = choices.args
    if args.eval_strategy == "no":
        return "the run does not evaluate as it goes"
    if args.eval_strategy != args.save_strategy or (
        args.eval_strategy == "steps" and args.eval_steps != args.save_steps
    ):
        return "the run does not save a checkpoint at each evaluation"
    if args.save_only_model and asked_sharding(args):
        return "a sharded run cannot go back to a checkpoint that holds only the model"
    if not (metric or args.metric_for_best_model):
        return "no held-out metric compares fairly between this run's steps"
    return None
