"""The private names of `datasets` that gold uses. Those of other libraries are in `gold.patches`."""

from typing import Any


def features_before_map(stream: Any) -> Any:
    """`map` makes a stream forget its columns' types, which only the steps inside it still have."""
    step = getattr(stream, "_ex_iterable", None)
    while step is not None and not step.features:
        step = getattr(step, "ex_iterable", None)
    return {} if step is None else step.features
