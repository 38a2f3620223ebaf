"""`gold align`: how two tokenizers split one text, one row or a whole data set."""

import argparse
import io
import json
import os
import re
import shutil
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import fields, replace
from importlib import import_module
from itertools import islice
from pathlib import Path
from typing import Any

from gold import disk
from gold.cli.viewer.report import make_report, report_lines
from gold.cli.viewer.spans import add_captions, draw, find_spans, records, write_page
from gold.data.context import Reading
from gold.data.encoder import Encoder
from gold.data.example import Encoded, Example, Turns, shared_turns
from gold.data.messages import by_plain_name
from gold.data.rows import prompt_rules, read_row
from gold.data.samples import transcribe
from gold.options.data import ColumnOptions, PromptRules
from gold.tokens.aligner import Aligner
from gold.tokens.vocabulary import load_tokenizer

_COLUMNS = [entry.name for entry in fields(ColumnOptions) if entry.name != "teacher_system_prompt"]
_NEEDS = {
    **dict.fromkeys(["row", "max_rows", "dataset_config", "dataset_split", *_COLUMNS], "dataset_name"),
    "objective": "models",
}
_MOST_CHARACTERS = 1_000_000
_MOST_BYTES = 4 * _MOST_CHARACTERS


def _path(text: str) -> Path:
    return Path(text).expanduser()


def _truth(text: str) -> bool:
    """The words that the other commands take for a switch."""
    if text.lower() not in ("yes", "true", "t", "y", "1", "no", "false", "f", "n", "0"):
        raise argparse.ArgumentTypeError(f"expected true or false, got {text!r}")
    return text.lower() in ("yes", "true", "t", "y", "1")


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="gold align", description="Show which tokens spell the same text.")
    parser.add_argument("--student", required=True, help="the student's tokenizer: a hub name or a folder")
    parser.add_argument("--teacher", required=True, help="the teacher's tokenizer")
    source = parser.add_argument_group("input, one of").add_mutually_exclusive_group()
    source.add_argument("text", nargs="?", help="an answer; with - or no input at all, standard input")
    source.add_argument("--file", type=_path, help="a file that holds the answer")
    source.add_argument("--student_ids", metavar="IDS", help="an answer that the student sampled, as 1,2,3")
    source.add_argument("--dataset_name", metavar="NAME", help="a hub name, a folder or a file to report on")
    parser.add_argument("--prompt", help="the user's message before the answer, read through both templates")
    data = parser.add_argument_group("data sets")
    data.add_argument("--row", type=int, help="draw this row, counted from 0, in place of the report")
    data.add_argument("--max_rows", type=int, default=10_000, help="how many rows the report reads")
    data.add_argument("--dataset_config", metavar="NAME", help="the configuration of a hub data set")
    data.add_argument("--dataset_split", metavar="NAME", default="train")
    for entry in fields(ColumnOptions):
        is_switch = isinstance(entry.default, bool) or "const" in entry.metadata
        kind: dict[str, Any] = {"metavar": "NAME"}
        if is_switch:
            kind = {"nargs": "?", "const": True, "type": _truth, "metavar": "true|false"}
            negation: dict[str, Any] = {
                "action": "store_false",
                "default": entry.default,
                "help": argparse.SUPPRESS,
            }
            data.add_argument(f"--no-{entry.name}", dest=entry.name, **negation)
        data.add_argument(f"--{entry.name}", default=entry.default, help=entry.metadata["help"], **kind)
    output = parser.add_argument_group("output")
    output.add_argument("--models", action="store_true", help="load both models, and show each group's loss")
    output.add_argument("--objective", default="auto", choices=["auto", "jsd", "uld", "hybrid", "prefix"])
    output.add_argument("--json", action="store_true", help="print JSON")
    output.add_argument("--html", type=_path, metavar="FILE", help="also write a page")
    args = parser.parse_args(argv)

    def given(name: str) -> bool:
        return getattr(args, name) != parser.get_default(name)

    if given("teacher_system_prompt") and not (given("prompt") or given("dataset_name")):
        parser.error("--teacher_system_prompt needs --prompt or --dataset_name")
    for name, needed in _NEEDS.items():
        if given(name) and not given(needed):
            parser.error(f"--{name} needs --{needed}")
    if given("dataset_name") and given("prompt"):
        parser.error("a data set's rows have their own prompts, so drop --prompt")
    if given("dataset_name") and not given("row") and (given("html") or given("models")):
        parser.error("--html and --models draw one text, so pick one with --row")
    inputs = [_path(str(path)).resolve() for path in (args.file, args.dataset_name) if path]
    if given("html") and args.html.resolve() in inputs:
        parser.error(f"--html would overwrite the input, {args.html}")
    if (args.row or 0) < 0 or args.max_rows < 1:
        parser.error("--row cannot be negative, and --max_rows must be at least 1")
    if not any(map(given, ("text", "file", "student_ids", "dataset_name"))) and sys.stdin.isatty():
        parser.error("give a text, --file, --student_ids or --dataset_name, or pipe a text in")
    return args


def main(argv: Sequence[str]) -> None:
    args = _parse(argv)
    args.prompt_rules = PromptRules()
    ColumnOptions.columns_of(args).check_context_options()
    text = None if args.dataset_name or args.student_ids is not None else _read_text(args)
    with nullcontext() if args.models else _torch_hidden():
        aligner = Aligner(*(load_tokenizer(name) for name in (args.student, args.teacher)))
        if args.dataset_name is not None:
            import_module("datasets")
    encoders = Encoder(aligner.student), Encoder(aligner.teacher)
    args.prompt_rules = prompt_rules([aligner.student.tokenizer, aligner.teacher.tokenizer])
    if args.dataset_name is not None and args.row is None:
        report = make_report(aligner, _all_rows(encoders, args))
        print(json.dumps(report) if args.json else "\n".join(report_lines(report)))
        return
    turns = _one_row(encoders, args) if args.dataset_name is not None else _answer(encoders, args, text)
    has_context = args.dataset_name is not None or args.prompt is not None
    spans = [span for span in find_spans(aligner, turns) if has_context or span.kind != "context"]
    if args.row is not None and all(span.kind == "context" for span in spans):
        warnings.warn(f"row {args.row} has no completion, so only its prompt is shown", stacklevel=1)
    add_captions(spans)
    names = args.student, args.teacher
    if args.models:
        from gold.cli.viewer.heat import add_heat

        add_heat(spans, turns, aligner, names, args.objective)
    if args.html is not None:
        args.html.write_text(write_page(spans, names), encoding="utf-8")
    if args.json:
        print(json.dumps({"groups": list(records(spans))}))
    else:
        colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
        print(draw(spans, shutil.get_terminal_size().columns, colour))


@contextmanager
def _torch_hidden() -> Iterator[None]:
    """transformers and datasets import torch if they find it at first, and that takes seconds."""
    # They remember what they found, so a program that only calls `main` is left alone.
    if sys.argv[1:2] != ["align"] or "torch" in sys.modules:
        yield
        return
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        del sys.modules["torch"]


def _read_text(args: argparse.Namespace) -> str:
    if args.file is None and args.text not in (None, "-"):
        try:
            return args.text.encode().decode()
        except UnicodeEncodeError as error:
            raise ValueError(f"the text is not valid UTF-8 at character {error.start}") from None
    name = args.file or "standard input"
    with nullcontext(sys.stdin.buffer) if args.file is None else args.file.open("rb") as file:
        data = file.read(_MOST_BYTES + 1)
    with disk.as_text(io.BytesIO(data), name, newline="") as decoded:
        if len(data) > _MOST_BYTES or len(text := decoded.read()) > _MOST_CHARACTERS:
            raise ValueError(
                f"{name} is longer than the limit of {_MOST_CHARACTERS:,} characters for aligning"
            )
    return text


def _answer(encoders: Sequence[Encoder], args: argparse.Namespace, text: str | None) -> Turns:
    """With no prompt it has no stop token, and models read it as the start of a document."""
    conversational = args.prompt is not None or not args.models
    # As messages, since a cell that looks like JSON would be read as turns.
    turns = [{"role": "user", "content": args.prompt or ""}]
    turns += [] if text is None else [{"role": "assistant", "content": text}]
    row = {"messages": turns} if conversational else {"text": text or ""}
    example = replace(read_row(row, ColumnOptions()), is_cut_off=args.prompt is None)
    sides = _encode(encoders, example, args)
    if text is not None:
        return shared_turns(sides)
    is_shared = encoders[0].vocabulary.core.spells_like(encoders[1].vocabulary.core)
    prompts = [side.prompt for side in sides]
    return [transcribe(_read_ids(args.student_ids), 0, encoders, prompts, conversational, is_shared)]


def _encode(encoders: Sequence[Encoder], example: Example, args: argparse.Namespace) -> list[Encoded]:
    """The student's ids and the teacher's, which hold the text that only it reads."""
    student, teacher = encoders
    context = ColumnOptions.columns_of(args)
    return [student.encode(example), Reading(teacher, example, context, None).encoded]


def _read_ids(listed: str) -> list[int]:
    words = re.findall(r"[^\s,\[\]]+", listed)
    wrong = [word for word in words if not word.isdecimal() or len(word) > 9]
    if wrong:
        raise ValueError(f"--student_ids takes token ids, as in 1,2,3, but got {wrong[0]!r}")
    return list(map(int, words))


def _open_rows(args: argparse.Namespace) -> Any:
    from gold.data.sources import open_splits, pick_split

    is_remote = not _path(args.dataset_name).exists()
    splits = open_splits(args.dataset_name, args.dataset_config, is_remote, args.dataset_split)
    return pick_split(splits, args.dataset_split, "dataset_split")


def _encode_row(encoders: Sequence[Encoder], row: Mapping[str, Any], args: argparse.Namespace) -> Turns:
    example = read_row(row, ColumnOptions.columns_of(args, args.prompt_rules))
    if len(str(example.prompt)) + len(example.completion or "") > _MOST_CHARACTERS:
        raise ValueError(f"it is longer than the limit of {_MOST_CHARACTERS:,} characters for aligning a row")
    if example.images and args.models:
        raise ValueError("--models shows the models no images, so its figures for this row would be wrong")
    return shared_turns(_encode(encoders, example, args))


def _check_context(rows: Iterable[Mapping[str, Any]], args: argparse.Namespace) -> None:
    column = args.privileged_context_column
    first_rows = islice(rows, max(args.max_rows, (args.row or 0) + 1))
    has_context = (column.strip().lower() in by_plain_name(row) for row in first_rows)
    if args.use_privileged_context and not any(has_context):
        raise ValueError(
            f"--use_privileged_context finds nothing in a column {column!r}. Name the column with "
            "--privileged_context_column"
        )


def _one_row(encoders: Sequence[Encoder], args: argparse.Namespace) -> Turns:
    rows = _open_rows(args)
    _check_context(rows, args)
    for row in islice(rows, args.row, None):
        return _encode_row(encoders, row, args)
    raise ValueError(f"{args.dataset_name} has no row {args.row}")


def _all_rows(encoders: Sequence[Encoder], args: argparse.Namespace) -> Iterator[Turns]:
    faults, rows = [], _open_rows(args)
    _check_context(rows, args)
    for index, row in enumerate(islice(rows, args.max_rows)):
        try:
            yield _encode_row(encoders, row, args)
        except ValueError as error:
            faults.append(f"row {index}: {error}")
    if faults:
        warnings.warn(f"{len(faults):,} rows cannot be used. The first is {faults[0]}", stacklevel=1)
