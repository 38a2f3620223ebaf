"""What a run prints and logs: a bar on a terminal or lines elsewhere, and its completions."""

import json
import logging
import re
import sys
import textwrap
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from accelerate.utils import gather_object
from tqdm.auto import tqdm
from transformers import (
    PrinterCallback,
    ProgressCallback,
    TrainerCallback,
    TrainerControl,
    TrainerState,
    TrainingArguments,
)

from gold.config import GOLDConfig
from gold.data.tokenize import TokenizedExample
from gold.tokens.vocabulary import Vocabulary
from gold.training.batch import StepBatch
from gold.training.defaults.choices import HEADING, Choices

logger = logging.getLogger(__name__)

# What a run prints: one bar on a terminal, and aligned lines elsewhere. Trackers get every metric.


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

    def on_log(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        logs: Any = None,
        **_: object,
    ) -> None:
        prefix = _prefix(logs or {})
        if not state.is_world_process_zero or prefix is None:
            return
        shown = _shown(logs, prefix)
        if not getattr(args, "can_sample", True):
            del shown["stops"]
        if len(shown) > self._columns:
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

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object
    ) -> None:
        if state.is_world_process_zero and sys.stderr.isatty():
            form = "{desc} {bar} {n}/{total} [{elapsed}<{remaining}{postfix}]"
            self._bar = tqdm(
                desc="Training",
                total=state.max_steps,
                initial=state.global_step,
                bar_format=form,
                dynamic_ncols=True,
            )

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object
    ) -> None:
        if self._bar is not None:
            self._bar.update(state.global_step - self._bar.n)

    def on_prediction_step(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        eval_dataloader: Any = None,
        **_: object,
    ) -> None:
        self._evaluated += 1
        if self._bar is not None:
            self._bar.set_description_str(f"Evaluating, batch {self._evaluated}")

    def on_evaluate(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object
    ) -> None:
        self._evaluated = 0
        if self._bar is not None:
            self._bar.set_description_str("Training")

    def on_log(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        logs: Any = None,
        **_: object,
    ) -> None:
        if self._bar is not None and "loss" in logs:
            shown = _shown(logs, "")
            self._bar.set_postfix_str(
                ", ".join(
                    f"{title} {shown[title]}" for title in ("loss", "agreement", "stops") if shown[title]
                )
            )
        if self._bar is None or "loss" not in logs or not sys.stdout.isatty():
            self._lines.on_log(args, state, control, logs)

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object
    ) -> None:
        if self._bar is not None:
            self._bar.close()
        self._bar = None

    def on_predict(self, *args: Any, **kwargs: Any) -> None:
        self._evaluated = 0


class ShowChoices(TrainerCallback):
    """Opens the run with what gold chose. It asks only then, since resuming may change that."""

    def __init__(self, choices: Callable[[], Choices]) -> None:
        self._choices = choices

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object
    ) -> None:
        if state.is_world_process_zero and (text := self._choices().text()):
            tqdm.write(f"{HEADING}\n{textwrap.indent(text, '  ')}\n", sys.stdout)


def replace_printers(trainer: Any) -> None:
    """transformers' own, but neither a notebook's nor one that the user gave."""
    usual = trainer.callback_handler.callbacks[-1:]
    for callback in usual:
        own = {ProgressCallback: Progress, PrinterCallback: LogLines}.get(type(callback))
        if own:
            trainer.remove_callback(callback)
            trainer.add_callback(own())


# Shows a step's completions: on the terminal, in a file and in the active trackers.


FILE_NAME = "completions.jsonl"
_COMPLETION_COLUMNS = ["step", "on_policy", "prompt", "completion"]
Record = dict[str, Any]


def log_completions(
    batches: Sequence[StepBatch],
    step: int,
    vocabulary: Vocabulary,
    args: GOLDConfig,
    callbacks: Sequence[Any],
) -> None:
    """Every process calls this, and the first writes for all."""
    rows = [row for batch in batches for row in batch.rows]
    records = gather_object(
        [
            _record(row, step, vocabulary)
            for row in rows
            if row.student.is_supervised and not row.example.is_filler
        ]
    )
    if args.process_index != 0:
        return
    for record in records[: args.num_completions_to_print]:
        kind = "on-policy" if record["on_policy"] else "off-policy"
        print(
            f"\nStep {step}, {kind}",
            *(f"  {name}: {record[name]!r}" for name in _COMPLETION_COLUMNS[2:]),
            sep="\n",
        )
    with (Path(args.output_dir) / FILE_NAME).open("a", encoding="utf-8") as file:
        file.writelines(json.dumps(record, ensure_ascii=False, default=str) + "\n" for record in records)
    for tracker in args.report_to:
        if tracker == "wandb":
            _to_wandb(records, step, args.wandb_log_unique_prompts)
        elif tracker == "tensorboard":
            _to_tensorboard(records, step, callbacks)
        else:
            logger.warning(f"completions are not sent to {tracker}; they are in {FILE_NAME}")


def is_log(path: Path) -> bool:
    """Whether the file begins as `log_completions` writes one. A kill may have cut it short."""
    with path.open("rb") as file:
        return b'{"step":'.startswith(file.read(8))


def rewind(folder: Path, step: int) -> None:
    """Drops the steps after `step`, which a resumed run takes again, and a line that a kill cut short."""
    if not (folder / FILE_NAME).exists():
        return
    with (folder / FILE_NAME).open("r+b") as file:
        size = 0
        for line in file:
            written = re.match(rb'\{"step": ?(\d+)', line)
            if not line.endswith(b"\n") or (written and int(written[1]) > step):
                break
            size += len(line)
        file.truncate(size)


def _record(row: TokenizedExample, step: int, vocabulary: Vocabulary) -> Record:
    example, turn = row.example, row.student.last_turn
    record = {
        "step": step,
        "on_policy": example.is_on_policy,
        "prompt": vocabulary.tokenizer.decode(turn.context, clean_up_tokenization_spaces=False),
        "completion": vocabulary.text(turn.completion, example.conversational),
    }
    return record | {name: value for name, value in example.notes.items() if name not in record}


def _to_wandb(records: list[Record], step: int, unique_prompts: bool) -> None:
    import wandb

    if unique_prompts:
        records = list({record["prompt"]: record for record in records}.values())
    table = wandb.Table(
        columns=_COMPLETION_COLUMNS,
        data=[[record[name] for name in _COMPLETION_COLUMNS] for record in records],
    )
    wandb.log({"completions": table, "train/global_step": step})


def _to_tensorboard(records: list[Record], step: int, callbacks: Sequence[Any]) -> None:
    # Indented, so that TensorBoard's Markdown shows the text as it is.
    text = "\n\n".join(f"    {record['prompt']!r}\n    {record['completion']!r}" for record in records)
    for writer in filter(None, (getattr(callback, "tb_writer", None) for callback in callbacks)):
        writer.add_text("completions", text, step)
