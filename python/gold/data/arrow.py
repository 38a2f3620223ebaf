"""Hands over the rows of an Arrow table with what only its column types know about them.

That is the names of its classes, a short float's digits, that a None in a struct is filler, and an image's
size before it is decoded. A long document's scores stay in the table until they are read.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import datasets
import numpy as np
import pyarrow
import pyarrow.compute

from gold.data.images import is_safe_to_decode
from gold.data.messages import Label, ShortFloat, Struct
from gold.data.patches import features_before_map
from gold.data.stored import SCORE_COLUMNS
from gold.types import RowSource

_LISTS = (datasets.List, datasets.LargeList)
_SHORT_FLOATS = (datasets.Value("float32"), datasets.Value("float16"))
_MOST_SCORED_TOKENS = 4096


def typed_view(rows: RowSource) -> Any:
    """Returns a view of a data set of `datasets` whose values are those of `typed_row`.

    Anything else comes back as it is, and so does a data set with a transform of its own.
    """
    if not isinstance(rows, datasets.Dataset | datasets.IterableDataset):
        return rows
    # A format such as "torch" would round 4.1 to 4.0999999, and have an object's numbers taught as tensors.
    if isinstance(rows, datasets.IterableDataset):
        rows = rows.with_format(None)
        if rows.features is None:
            # By now its images are decoded, or are meant not to be.
            earlier = with_encoded_images(typed_columns(features_before_map(rows)))
            return rows.map(partial(typed_row, earlier)) if earlier else rows
    elif rows.format["type"] not in (None, "custom"):
        rows = rows.with_format(None, None if rows.format["output_all_columns"] else rows.format["columns"])
    if isinstance(rows, datasets.Dataset) and _has_long_scores(rows):
        return LongStore(rows)
    features = typed_columns(rows.features or {})
    if not features:
        return rows
    if isinstance(rows, datasets.IterableDataset):
        return rows.cast(with_encoded_images(rows.features)).map(partial(typed_row, features))
    if rows.format["type"] is not None:
        return rows
    view = rows.with_transform(partial(_typed_batch, features), rows.format["columns"])
    # The view has its own copy of the features. Casting would write the whole table again.
    view.info.features.update(with_encoded_images(features))
    return view


def _has_long_scores(rows: datasets.Dataset) -> bool:
    if rows.format["type"] is not None or not set(SCORE_COLUMNS) <= set(rows.format["columns"]):
        return False
    lengths = pyarrow.compute.list_value_length(rows.data[SCORE_COLUMNS[0]])
    return (pyarrow.compute.max(lengths).as_py() or 0) > _MOST_SCORED_TOKENS


class LongStore:
    """A store whose rows are taught in windows. Each window would otherwise convert all its row's scores."""

    def __init__(self, rows: datasets.Dataset) -> None:
        self._texts = typed_view(rows.select_columns(rows.format["columns"]).remove_columns([*SCORE_COLUMNS]))
        self._scores = rows.select_columns([*SCORE_COLUMNS]).with_format("arrow")

    def __len__(self) -> int:
        return len(self._texts)

    def __getitem__(self, index: int) -> dict[str, Any]:
        cells = [column[0].values for column in self._scores[index].columns]
        scores = [None if cell is None else _Unconverted(cell) for cell in cells]
        return self._texts[index] | dict(zip(SCORE_COLUMNS, scores, strict=True))

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return map(self.__getitem__, range(len(self)))


class _Unconverted(Sequence[Any]):
    """A list that stays in Arrow's memory, but for the parts that are read."""

    def __init__(self, values: pyarrow.Array) -> None:
        self._values = values

    def __len__(self) -> int:
        return len(self._values)

    def __getitem__(self, place: int | slice) -> Any:
        part = self._values[place]
        return part.to_pylist() if isinstance(place, slice) else part.as_py()

    def __reduce__(self) -> tuple[Any, ...]:
        # Arrow would pickle the other rows of its buffer too.
        return list, (self[:],)


def typed_columns(features: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the features of the columns that hold structs, class labels, images or a short float."""

    def is_typed(feature: Any) -> bool:
        if isinstance(feature, _LISTS):
            return is_typed(feature.feature)
        return isinstance(feature, dict | datasets.ClassLabel | datasets.Image)

    # A list of short floats is an embedding or a store's scores, which would only be slow to go through.
    return {name: kind for name, kind in features.items() if is_typed(kind) or kind in _SHORT_FLOATS}


def with_encoded_images(feature: Any) -> Any:
    """Returns a feature, or a mapping of them, under which `datasets` leaves images as bytes and a path."""
    if isinstance(feature, dict):
        return type(feature)({name: with_encoded_images(inner) for name, inner in feature.items()})
    if isinstance(feature, _LISTS):
        return replace(feature, feature=with_encoded_images(feature.feature))
    return replace(feature, decode=False) if isinstance(feature, datasets.Image) else feature


def typed_row(features: Mapping[str, Any], row: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a row, whose images are still encoded, with its `Struct`s, `Label`s and decoded images."""
    return {name: _typed(features.get(name), value) for name, value in row.items()}


def _typed_batch(features: Mapping[str, Any], batch: Mapping[str, list[Any]]) -> dict[str, list[Any]]:
    return {name: [_typed(features.get(name), value) for value in values] for name, values in batch.items()}


def _typed(feature: Any, value: Any) -> Any:
    """A value of another kind than its feature stays as it is. A stream's `map` may have changed it."""
    if value is None:
        return None
    if isinstance(feature, dict) and isinstance(value, Mapping):
        return Struct(typed_row(feature, value))
    if feature in _SHORT_FLOATS and type(value) is float:
        number = ShortFloat(value)
        number.written = float(str(np.dtype(feature.dtype).type(value)))
        return number
    if isinstance(feature, _LISTS) and isinstance(value, list) and feature.feature not in _SHORT_FLOATS:
        return [_typed(feature.feature, item) for item in value]
    if isinstance(feature, datasets.ClassLabel) and type(value) is int and value < feature.num_classes:
        label = Label(value)
        label.name = feature.int2str(value) if value >= 0 else None
        return label
    if isinstance(feature, datasets.Image) and feature.decode and is_safe_to_decode(value):
        try:
            return feature.decode_example(value)
        except (OSError, ValueError, SyntaxError):
            # It stays encoded, and whoever opens it says why it cannot be read, with its row.
            return value
    return value
