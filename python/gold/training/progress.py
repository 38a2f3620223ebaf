"""What a run prints: one bar on a terminal, and aligned lines elsewhere. Trackers get every metric."""

import sys
import textwrap
from collections.abc import Callable
from typing import Any

from tqdm.auto import tqdm
from transformers import PrinterCallback, ProgressCallback, TrainerCallback

from gold.training.defaults.choices import HEADING, Choices

_COLUMNS = {
    "loss": ("loss", ".3f"),
    "bits_per_byte": ("bits/byte", ".3f"),
    "top1_agreement": ("agreement", ".0%"),
    "stop_rate": ("stops", ".0%"),
    "tokens_per_second": ("tokens/s", ",.0f"),
}
_WIDTH = 11


def _shown(logs: dict[str, Any], prefix: str) -> dict[str, str]:
    if f"{prefix}on_policy_loss" not in logs:
        # It would be the data's, and read as the student's.
        logs = {name: value for name, value in logs.items() if name != f"{prefix}stop_rate"}
    reward = {"reward": format(logs[f"{prefix}reward"], ".3f")} if f"{prefix}reward" in logs else {}
    return {
        title: format(logs[prefix + name], form) if prefix + name in logs else ""
        for name, (title, form) in _COLUMNS.items()
    } | reward


def _prefix(logs: dict[str, Any]) -> str | None:
    """Empty for a training log, that of an evaluation, or None for any other."""
    if "loss" in logs:
        return ""
    return next(
        (name.removesuffix("completion_length") for name in logs if name.endswith("completion_length")), None
    )


class LogLines(PrinterCallback):
    _columns = 0

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        if not state.is_world_process_zero or (prefix := _prefix(logs or {})) is None:
            return
        if len(shown := _shown(logs, prefix)) > self._columns:
            self._write(["step", *shown])
            self._columns = len(shown)
        step = f"{state.global_step}/{state.max_steps}" if state.max_steps else ""
        self._write([step, *shown.values()], prefix.removesuffix("_"))

    def _write(self, cells: list[str], kind: str = "") -> None:
        tqdm.write(("".join(cell.rjust(_WIDTH) for cell in cells) + f"  {kind}").rstrip(), sys.stdout)
        sys.stdout.flush()


class Progress(ProgressCallback):
    """Subclasses keep `trainer.remove_callback(ProgressCallback)` and its like working."""

    def __init__(self) -> None:
        self._bar: Any = None
        self._lines, self._evaluated = LogLines(), 0

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.is_world_process_zero and sys.stderr.isatty():
            form = "{desc} {bar} {n}/{total} [{elapsed}<{remaining}{postfix}]"
            self._bar = tqdm(
                desc="Training",
                total=state.max_steps,
                initial=state.global_step,
                bar_format=form,
                dynamic_ncols=True,
            )

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._bar is not None:
            self._bar.update(state.global_step - self._bar.n)

    def on_prediction_step(
        self, args: Any, state: Any, control: Any, eval_dataloader: Any = None, **_: Any
    ) -> None:
        self._evaluated += 1
        if self._bar is not None:
            self._bar.set_description_str(f"Evaluating, batch {self._evaluated}")

    def on_evaluate(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._evaluated = 0
        if self._bar is not None:
            self._bar.set_description_str("Training")

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        if self._bar is not None and "loss" in logs:
            shown = _shown(logs, "")
            self._bar.set_postfix_str(
                ", ".join(
                    f"{title} {shown[title]}" for title in ("loss", "agreement", "stops") if shown[title]
                )
            )
        if self._bar is None or "loss" not in logs or not sys.stdout.isatty():
            self._lines.on_log(args, state, control, logs)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._bar is not None:
            self._bar.close()
        self._bar = None

    def on_predict(self, *args: Any, **kwargs: Any) -> None:
        self._evaluated = 0


class ShowChoices(TrainerCallback):
    """Opens the run with what gold chose. It asks only then, since resuming may change that."""

    def __init__(self, choices: Callable[[], Choices]) -> None:
        self._choices = choices

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.is_world_process_zero and (text := self._choices().text()):
            tqdm.write(f"{HEADING}\n{textwrap.indent(text, '  ')}\n", sys.stdout)


def replace_printers(trainer: Any) -> None:
    """transformers' own, but neither a notebook's nor one that the user gave."""
    usual = trainer.callback_handler.callbacks[-1:]
    for callback in usual:
        if own := {ProgressCallback: Progress, PrinterCallback: LogLines}.get(type(callback)):
            trainer.remove_callback(callback)
            trainer.add_callback(own())
