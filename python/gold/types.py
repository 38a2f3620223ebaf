"""The kinds of argument that several packages take. Only type checkers need the libraries they name."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, Union

if TYPE_CHECKING:
    from datasets import Dataset, IterableDataset
    from transformers import PreTrainedModel

ModelSource: TypeAlias = Union[str, os.PathLike[str], "PreTrainedModel"]
"""A model's name on the hub, its folder, or the model itself."""
RowSource: TypeAlias = Union["Dataset", "IterableDataset", Sequence[Any]]
"""A data set, a stream, or a list of rows."""
