"""Compares what each objective teaches. Finished runs are kept, so the command can be started again."""

import argparse
import hashlib
from pathlib import Path

import arithmetic
import indented_code
import real_pair
from common import hardware
from methods import METHODS

import gold._core

PARTS = ("real", "arithmetic", "code")


def fingerprint(questions: Path | None) -> str:
    """Changes with gold, with the benchmarks and with their data, so that no stale result is reused."""
    sources = [*Path(gold.__file__).parent.rglob("*.py"), *Path(__file__).parent.glob("*.py")]
    files = [*sorted(sources), Path(gold._core.__file__), *filter(None, [questions])]
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()[:12]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--questions", type=Path, help="GSM8K's train.jsonl, for the real pair")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--folder", type=Path, default=Path("runs/quality"), help="where results are kept")
    args = parser.parse_args()
    if "real" in args.parts and args.questions is None:
        parser.error("the real pair needs --questions")
    folder = args.folder / fingerprint(args.questions)
    print(hardware())
    if "real" in args.parts:
        real_pair.run(folder / "real", args.questions, args.methods)
    if "arithmetic" in args.parts:
        arithmetic.run(folder / "arithmetic", args.methods)
    if "code" in args.parts:
        indented_code.run(folder / "code")


if __name__ == "__main__":
    main()
