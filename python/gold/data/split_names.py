"""The words by which files, sheets and columns name the splits of a data set."""

import re
from collections.abc import Iterable

_SPLITS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["validation", "validate", "valid", "val", "dev"], "validation"),
    **dict.fromkeys(
        ["test", "tests", "testing", "eval", "evals", "evaluation", "holdout", "heldout"], "test"
    ),
}


def is_split_name(name: str) -> bool:
    return name.lower() in _SPLITS


def judging_split(names: Iterable[str]) -> str | None:
    """Returns the first of the splits `names` that is for testing, or else for validation."""
    meant = {name: _SPLITS.get(name.lower()) for name in names}
    return next((name for kind in ("test", "validation") for name in meant if meant[name] == kind), None)


def splits_in(name: str) -> set[str]:
    """Returns the splits that the words of `name` stand for."""
    words = re.findall(r"(?i:h[eo]ld[-_ ]?out)(?![a-z])|[A-Z]?[a-z]+|[A-Z]+", name)
    # The last of several capitals may also begin the next word, as in FAQTest and TESTData.
    words += re.findall(r"(?<=[A-Z])[A-Z][a-z]+|[A-Z]+(?=[A-Z][a-z])", name)
    stems = (re.sub("[-_ ]", "", word).lower().removesuffix("set").removesuffix("data") for word in words)
    return {_SPLITS[stem] for stem in stems if stem in _SPLITS}
