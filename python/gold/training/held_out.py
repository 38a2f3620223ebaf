"""Says what the held-out scores of a student in training mean."""

from collections.abc import Mapping

from transformers import TrainerState

from gold.config import GOLDConfig
from gold.training.defaults.choices import Choices
from gold.training.defaults.schedule import is_clearly_better

# A loss that fell by less than this share has not moved.
_LEAST_FALL = 0.05
_RATE_TOO_LOW, _RATE_TOO_HIGH = 0.2, 4.0
_FEW_STEPS = 32
_NOTHING_TO_LEARN = 0.01
NO_IMPROVEMENT = "The held-out scores did not improve."
Metrics = Mapping[str, float]


def has_moved(first: Metrics, last: Metrics, args: GOLDConfig) -> bool:
    """Whether the evaluation `last` is clearly better than `first`, by rewards if any teach."""
    if _is_by_reward(first, last, args):
        return last["eval_reward"] > first["eval_reward"]
    return last["eval_loss"] < (1 - _LEAST_FALL) * first["eval_loss"]


def _is_by_reward(first: Metrics, last: Metrics, args: GOLDConfig) -> bool:
    return "eval_reward" in first and "eval_reward" in last and args.teachers_share < 1


def explain(first: Metrics, last: Metrics, args: GOLDConfig, steps: int, suited_rate: float) -> str:
    """The message for a run that did not improve from the evaluation `first` to `last`."""
    if has_moved(first, last, args):
        gain = "samples' reward rose" if _is_by_reward(first, last, args) else "loss fell"
        opening = f"The held-out {gain}, but the scores of the answers did not improve."
    else:
        opening = NO_IMPROVEMENT
    return f"{opening} {_cause(first, last, args, steps, suited_rate)}"


def _cause(first: Metrics, last: Metrics, args: GOLDConfig, steps: int, suited_rate: float) -> str:
    rate, remedy = args.learning_rate, f"Try --learning_rate {suited_rate:g}, which gold would choose."
    if args.distillation_weight == 0 or ("eval_reward" in first and first["eval_loss"] < _NOTHING_TO_LEARN):
        return "Only rewards teach in this run, and only where the samples of one prompt get different ones."
    if first["eval_loss"] < _NOTHING_TO_LEARN:
        return "The student agreed with the teacher from the start, so this teacher has nothing to teach it."
    if rate < _RATE_TOO_LOW * suited_rate:
        return f"The likely cause is that the rate, {rate:g}, is too low for this student. {remedy}"
    if rate > _RATE_TOO_HIGH * suited_rate:
        return f"The likely cause is that the rate, {rate:g}, is too high for this student. {remedy}"
    if steps < _FEW_STEPS:
        flag = "--max_steps" if args.max_steps > 0 else "--num_train_epochs"
        return f"The likely cause is that {steps} steps are too few. Raise {flag}."
    if last.get("eval_truncation_rate", 0) > 0.5:
        return (
            "The likely cause is that most answers are cut. Raise --max_completion_length and --max_length."
        )
    if has_moved(first, last, args):
        return "Read them in the report. The teacher may be poor at this task, or the scorers may not fit it."
    return "The likely cause is that the training rows are too few, or too unlike the held-out ones."


def prefers_last_student(state: TrainerState, args: GOLDConfig, choices: Choices) -> bool:
    """Whether a run that was not asked for its best checkpoint has none clearly better than the last."""
    if "load_best_model_at_end" not in choices.replaced or args.defaults == "trl":
        return False
    name = "eval_" + args.metric_for_best_model.removeprefix("eval_")
    last = next((log[name] for log in reversed(state.log_history) if name in log), None)
    return last is not None and not is_clearly_better(state.best_metric, last, name.endswith("loss"))
