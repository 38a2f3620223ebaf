"""`gold generate`: a teacher's answers and scores, as a data set."""

import warnings
from collections.abc import Sequence

import pyarrow.parquet

from gold.cli.arguments import parse
from gold.data.manifest import read_manifest
from gold.generate.job import write_store
from gold.generate.options import GenerateOptions

_MANY_CUT_OFF = 0.2


def main(argv: Sequence[str]) -> None:
    (options,) = parse(
        argv, "gold generate", "Run a teacher once, and store what it teaches.", GenerateOptions
    )
    try:
        shards = write_store(options)
    except (ConnectionError, TimeoutError) as error:
        raise ConnectionError(f"{error}\nAny rows so far are kept. To go on, repeat the command") from error
    if not shards:
        return
    is_cut_off = pyarrow.parquet.read_table(shards, columns=["is_cut_off"])[0].to_numpy()
    asked = sum(split["rows"] for split in (read_manifest(shards[0].parent.parent) or {})["splits"].values())
    if not len(is_cut_off):
        raise ValueError(f"none of the {asked:,} answers has a high enough reward, so the store is empty")
    if is_cut_off.mean() > _MANY_CUT_OFF:
        warnings.warn(
            f"{is_cut_off.mean():.0%} of the answers are cut off, and so do not teach the student to stop. "
            "For longer ones, raise max_completion_length",
            stacklevel=1,
        )
    size = sum(path.stat().st_size for path in shards) / 1e6
    details = f"{is_cut_off.sum():,} cut off, {size:,.1f} MB"
    if options.reward_funcs:
        details += f", without {asked - len(is_cut_off):,} of too low a reward"
    print(f"Stored {len(is_cut_off):,} rows ({details}) in {options.output_dir}")
