"""Refuses an optimizer or a schedule of the user's own with which steps would teach nothing."""

from typing import Any

from torch import nn
from torch.optim.lr_scheduler import LambdaLR
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

# A schedule may well end a little early, as when its steps were counted by hand.
_MOST_IDLE_SHARE = 0.1


def check_holds_weights(optimizer: Any, student: nn.Module) -> None:
    held = {id(weight) for group in optimizer.param_groups for weight in group["params"]}
    if held.isdisjoint(id(weight) for weight in student.parameters() if weight.requires_grad):
        raise ValueError(
            "the optimizer holds none of the weights that the student trains. Load the student and add any "
            "adapter yourself, and make the optimizer from that model"
        )


class CheckSchedule(TrainerCallback):
    """Waits for training to begin, since only then is a resumed run's place in its schedule known."""

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any
    ) -> None:
        schedule = getattr(parts["lr_scheduler"], "scheduler", parts["lr_scheduler"])
        left = state.max_steps - state.global_step
        if not isinstance(schedule, LambdaLR) or left < 2:
            return
        end = schedule.last_epoch + left
        last_steps = end - 1, end - 2 - int(_MOST_IDLE_SHARE * (left - 2))
        if not any(curve(step) for curve in schedule.lr_lambdas for step in last_steps):
            raise ValueError(
                f"the schedule's rate is 0 well before the end of the run's {left:,} steps. Set max_steps or "
                "num_train_epochs to its length, or give the trainer a new one"
            )
