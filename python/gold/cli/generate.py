"""`gold generate`: a teacher's answers and scores, as a data set."""

import math
import warnings
from collections.abc import Sequence
from itertools import islice
from pathlib import Path

import pyarrow.parquet

from gold.cli.arguments import parse
from gold.data.stored import MANIFEST, UNANSWERED, read_manifest
from gold.evaluation.report import shortened, visible
from gold.generate.job import Outcome, rank_and_processes, write_store
from gold.generate.options import GenerateOptions
from gold.generate.spare import SPARE
from gold.rollout.new_prompts import FILE_NAME

_MANY_CUT_OFF = 0.2
_MOST_NAMED = 50
_SHOWN_PROMPTS, _SHOWN_CHARACTERS = 5, 200


def main(argv: Sequence[str]) -> None:
    (options,) = parse(argv, "generate", GenerateOptions)
    try:
        outcome = write_store(options)
    except OSError as error:
        if not Path(options.output_dir, MANIFEST).expanduser().is_file():
            raise
        raise OSError(f"{error}\nAny answers so far are kept. To go on, repeat the command") from error
    shards, asked, left_out, added = outcome
    if not shards:
        rank, processes = rank_and_processes()
        print(
            f"Process {rank} of WORLD_SIZE={processes} has written its share. The last one finishes the store"
        )
        return
    if left_out:
        _report_left_out(outcome)
    unanswered = (read_manifest(Path(options.output_dir).expanduser()) or {}).get(UNANSWERED, 0)
    if unanswered > len(left_out):
        warnings.warn(
            f"{unanswered - len(left_out):,} rows got no answer earlier, and are not asked again, since this "
            f"copy of the store lacks the folder {SPARE} that says why. Repeat the command in the original",
            stacklevel=1,
        )
    is_cut_off = pyarrow.parquet.read_table(shards, columns=["is_cut_off"])[0].to_numpy()
    answered = asked - len(left_out)
    if not len(is_cut_off):
        raise ValueError(f"none of the {answered:,} answers has a high enough reward, so the store is empty")
    if is_cut_off.mean() > _MANY_CUT_OFF:
        warnings.warn(
            f"{is_cut_off.mean():.0%} of the answers are cut off, and so do not teach the student to stop. "
            "For longer ones, raise max_completion_length",
            stacklevel=1,
        )
    size = sum(path.stat().st_size for path in shards) / 1e6
    details = f"{is_cut_off.sum():,} cut off, {size:,.1f} MB"
    if options.reward_funcs:
        details += f", without {answered - len(is_cut_off):,} of too low a reward"
    if left_out:
        details += f", without {len(left_out):,} that have no answer"
    print(f"Stored {len(is_cut_off):,} rows ({details}) in {options.output_dir}")
    if added:
        print(f"{len(added):,} prompts are new. {Path(options.output_dir, FILE_NAME)} lists them, such as:")
        for prompt in added[:: math.ceil(len(added) / _SHOWN_PROMPTS)]:
            print(f"  {shortened(visible(prompt), _SHOWN_CHARACTERS)}")


def _report_left_out(outcome: Outcome) -> None:
    """Names the rows that have no answer: in an error if that is all of them, or the server failed most."""
    notes = outcome.left_out
    lines = [f"{len(notes):,} of {outcome.asked:,} rows have no answer, and are left out of the store:"]
    lines += [f"  {place}: {note.cause}" for place, note in islice(notes.items(), _MOST_NAMED)]
    if len(notes) > _MOST_NAMED:
        lines.append(f"  and {len(notes) - _MOST_NAMED:,} more, whose numbers `source_row` skips")
    failed = sum(note.is_server_error for note in notes.values())
    if failed:
        lines.append(f"The same command asks again for the {failed:,} that the server failed.")
    if len(notes) == outcome.asked or failed > outcome.asked / 2:
        raise ValueError("\n".join(lines))
    warnings.warn("\n".join(lines), stacklevel=1)
