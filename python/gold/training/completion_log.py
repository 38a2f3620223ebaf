"""Shows a step's completions: on the terminal, in a file and in the active trackers."""

import json
import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from accelerate.utils import gather_object

from gold.config import GOLDConfig
from gold.data.tokenize import TokenizedExample
from gold.tokens.vocabulary import Vocabulary
from gold.training.batch import StepBatch

FILE_NAME = "completions.jsonl"
_COLUMNS = ["step", "on_policy", "prompt", "completion"]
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
        print(f"\nStep {step}, {kind}", *(f"  {name}: {record[name]!r}" for name in _COLUMNS[2:]), sep="\n")
    with (Path(args.output_dir) / FILE_NAME).open("a", encoding="utf-8") as file:
        file.writelines(json.dumps(record, ensure_ascii=False, default=str) + "\n" for record in records)
    for tracker in args.report_to:
        if tracker == "wandb":
            _to_wandb(records, step, args.wandb_log_unique_prompts)
        elif tracker == "tensorboard":
            _to_tensorboard(records, step, callbacks)
        else:
            warnings.warn(f"completions are not sent to {tracker}; they are in {FILE_NAME}", stacklevel=2)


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
        "prompt": vocabulary.tokenizer.decode(turn.context),
        "completion": vocabulary.text(turn.completion, example.conversational),
    }
    return record | {name: value for name, value in example.notes.items() if name not in record}


def _to_wandb(records: list[Record], step: int, unique_prompts: bool) -> None:
    import wandb

    if unique_prompts:
        records = list({record["prompt"]: record for record in records}.values())
    table = wandb.Table(columns=_COLUMNS, data=[[record[name] for name in _COLUMNS] for record in records])
    wandb.log({"completions": table, "train/global_step": step})


def _to_tensorboard(records: list[Record], step: int, callbacks: Sequence[Any]) -> None:
    # Indented, so that TensorBoard's Markdown shows the text as it is.
    text = "\n\n".join(f"    {record['prompt']!r}\n    {record['completion']!r}" for record in records)
    for writer in filter(None, (getattr(callback, "tb_writer", None) for callback in callbacks)):
        writer.add_text("completions", text, step)
