"""`gold eval`: `gold.evaluate` from flags."""

import json
import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from accelerate import PartialState

from gold.cli.arguments import parse
from gold.evaluation.evaluate import EvalOptions, Evaluation
from gold.evaluation.report import examples_text, new_folder
from gold.options.fields import option
from gold.rollout.functions import FunctionError

_FOLDERS = Path("runs/eval")


@dataclass
class OutputArguments:
    output_dir: str | None = option(None, "For the answers and the page. Unset: a new folder in runs/eval.")
    json: bool = option(False, "Print JSON, and the tables to standard error.")


def main(argv: Sequence[str]) -> None:
    args, output = parse(argv, "eval", EvalOptions, OutputArguments)
    if not args.dataset_name:
        raise ValueError("--dataset_name is required")
    given = Path(output.output_dir).expanduser() if output.output_dir else None
    evaluation = Evaluation(args, given or _FOLDERS)

    def save() -> Path:
        return evaluation.report.save(given or new_folder(_FOLDERS)).parent

    try:
        evaluation.run()
    except FunctionError as error:
        if not PartialState().is_main_process:
            raise
        raise FunctionError(f"{error}\nThe answers so far are in {save()}") from error
    except KeyboardInterrupt:
        print("\nThe answers so far are kept. The same command goes on from them.", file=sys.stderr)
        raise
    if not PartialState().is_main_process:
        return
    folder = save()
    evaluation.forget_answers()
    shown = examples_text(evaluation.comparison, shutil.get_terminal_size().columns)
    said = f"Wrote the report and the answers to {folder}\n{shown}\n\n{evaluation.report}"
    print(said, file=sys.stderr if output.json else sys.stdout)
    if output.json:
        print(json.dumps(evaluation.report.as_json()))
