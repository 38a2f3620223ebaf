"""Values of an Arrow table that say more than a plain int or dict does.

To a reward function or a collator they are the int and the dict that `datasets` gives. gold reads them
through `as_written`.
"""

from datetime import date, datetime, time
from typing import Any


class Label(int):
    """The number of a class, from a column of `ClassLabel`s."""

    name: str | None
    """None for a row that has no label, which `datasets` numbers -1."""


class Struct(dict[str, Any]):
    """An object from a column in which every object has the keys of all, with None for those it lacked."""


def as_written(value: Any) -> Any:
    """Returns `value` as JSON would have held it: labels by name, dates as text, and no filler in structs."""
    if isinstance(value, Label):
        return value.name
    if isinstance(value, Struct):
        return {key: as_written(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [as_written(item) for item in value]
    if isinstance(value, date | time):
        return date_text(value)
    return value


def date_text(value: date | time) -> str:
    """Returns ISO 8601. Spreadsheets and pandas keep a date as its midnight, which is left out."""
    if isinstance(value, datetime) and value.time() == time():
        return str(value.date())
    return str(value)


def typed_rows(rows: Any) -> Any:
    """Returns `rows`, or for a data set of `datasets`, a view of it with its `Label`s and `Struct`s."""
    if not hasattr(rows, "features"):
        return rows
    # Training on a list must work without `datasets`, as on a machine that only checks its GPU.
    from gold.data.arrow import typed_view

    return typed_view(rows)
