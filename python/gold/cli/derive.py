"""`gold derive`: `gold.derive` from flags."""

from collections.abc import Sequence

from gold.cli.arguments import parse
from gold.derivation.derive import Derivation
from gold.derivation.options import DeriveOptions


def main(argv: Sequence[str]) -> None:
    (options,) = parse(argv, "derive", DeriveOptions)
    summary = Derivation(options).run()
    print(f"Saved the student to {options.output_dir}\n\n{summary}")
