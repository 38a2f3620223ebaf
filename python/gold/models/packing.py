"""Lays the rows of a batch end to end, each with its own causal attention, so that padding costs nothing.

Rows are kept apart by `CausalRows` where a model's attention takes it. Otherwise transformers does that, when
it is given positions that restart and no attention mask. With `CausalRows`, rows that begin alike can also
share those tokens, which then stand in the lines once.
"""

import heapq
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import PreTrainedConfig, PreTrainedModel

from gold.models.precision.dtypes import in_float32, runs_in_half
from gold.models.transfer import to_device
from gold.patches import attention_of

# Causal attention within each row of a batch, packed or not, with no dense mask.
#
# transformers hands a four-dimensional mask to torch's attention as it is. Like torch's own `CausalBias`,
# this one is empty, and takes over that call. Gradient checkpointing keeps it, and no model has to be
# changed.


_COPIES = (Tensor.to, Tensor.detach, Tensor.contiguous)


@contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """cuDNN, which torch prefers on an H100, plans anew for each shape, and no two batches have the same."""
    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_enabled)


class CausalRows(Tensor):
    buckets: Sequence[Tensor]
    """Each is [rows, length]: where rows of like length lie in the flattened lines. Empty if not packed."""
    sources: Tensor | None
    """Where each position of the lines lies in the flattened buckets."""

    @staticmethod
    def of(
        device: torch.device, buckets: Sequence[Tensor] = (), sources: Tensor | None = None
    ) -> "CausalRows":
        mask = torch.empty((1, 1, 0, 0), dtype=torch.bool, device=device).as_subclass(CausalRows)
        mask.buckets, mask.sources = buckets, sources
        return mask

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is scaled_dot_product_attention:
            return _attend(*args, **kwargs or {})
        if func in _COPIES and isinstance(args[0], cls):
            return args[0]
        return super().__torch_function__(func, types, args, kwargs)


def _attend(query: Tensor, key: Tensor, value: Tensor, attn_mask: CausalRows, **options: Any) -> Tensor:
    options, buckets = {**options, "is_causal": True}, attn_mask.buckets
    if attn_mask.sources is None:
        return _causal(query, key, value, options)
    places = torch.cat([bucket.flatten() for bucket in buckets]).to(query.device)
    sizes = [bucket.numel() for bucket in buckets]
    sides = [
        states.transpose(1, 2).flatten(0, 1).index_select(0, places).split(sizes)
        for states in (query, key, value)
    ]
    outputs = []
    for bucket, *parts in zip(buckets, *sides, strict=True):
        queries, keys, values = (part.unflatten(0, bucket.shape).transpose(1, 2) for part in parts)
        outputs.append(_causal(queries, keys, values, options).transpose(1, 2).flatten(0, 1))
    output = outputs[0] if len(outputs) == 1 else torch.cat(outputs)
    lines = output.index_select(0, attn_mask.sources.to(query.device))
    return lines.unflatten(0, (query.shape[0], query.shape[2])).transpose(1, 2)


def _causal(query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> Tensor:
    if torch.compiler.is_compiling():
        return scaled_dot_product_attention(query, key, value, **options)
    with without_cudnn_attention():
        return scaled_dot_product_attention(query, key, value, **options)


# Packing must save this share of the work to be worth its copies or its mask.
_LEAST_SAVING = 0.1
# A further call to attention costs about as much as this many more pairs of positions.
_PAIRS_A_CALL = 1 << 17


class SharedStart(NamedTuple):
    """The first `length` tokens of `row` are those of `donor`."""

    row: int
    donor: int
    length: int


class Layout(NamedTuple):
    starts: np.ndarray
    """Of each row's own tokens, in the flattened lines."""
    shape: tuple[int, int]
    shared: Sequence[SharedStart] = ()
    """A donor comes before the rows that take from it."""

    def places(self, mask: np.ndarray) -> np.ndarray:
        """Where each token of the batch lies in the flattened lines."""
        places = self.starts[:, None] + np.arange(mask.shape[1])
        for row, donor, length in self.shared:
            places[row] -= length
            places[row, :length] = places[donor, :length]
        return places * mask


class Arranged(NamedTuple):
    inputs: dict[str, Any]
    """For the model, on its device."""
    restore: Callable[[Tensor], Tensor]
    """Puts its states back into the batch's shape."""


def find_packer(
    model: PreTrainedModel, run: Callable[..., Tensor] | None, multiple: int | None = None
) -> "Packer":
    """`run` gives the model's states for keyword inputs, and is None if it must not pack."""
    find = partial(Packer, model.config.get_text_config(), model.device, multiple, run)
    if runs_in_half(model):
        # Rounding looks like a leak. But some kernels take nothing but half precision, and raise anything.
        with suppress(Exception), in_float32():
            packer = find()
            if packer.packs:
                return packer
    return find()


class Packer:
    """Finds out by trial what a model allows, and arranges its batches so."""

    def __init__(
        self,
        config: PreTrainedConfig,
        device: torch.device,
        multiple: int | None,
        run: Callable[..., Tensor] | None,
    ) -> None:
        self._device, self._multiple = device, multiple or 1
        self._longest_line = getattr(config, "max_position_embeddings", None) or np.inf
        # The length of a line at which attention under a mask costs as much as the rest of a layer.
        self._break_even = 6 * getattr(config, "hidden_size", 1)
        windows = (getattr(config, name, None) for name in ("sliding_window", "attention_chunk_size"))
        self._window = min((size for size in windows if isinstance(size, int) and size > 0), default=np.inf)
        attention = attention_of(config)
        self._is_flash, self._is_sdpa = "flash" in attention, attention == "sdpa"
        self._takes_causal_rows = bool(run and self._is_sdpa and self._keeps_apart(run, as_causal_rows=True))
        # Positions alone are the second choice, for a model or a row that `CausalRows` cannot serve.
        needs_positions = not self._takes_causal_rows or self._window < np.inf
        self._takes_positions = bool(run and needs_positions and self._keeps_apart(run, as_causal_rows=False))
        self._shares_starts = bool(run and self._takes_causal_rows and self._reads_shared_starts(run))
        self.packs = self._takes_causal_rows or self._takes_positions

    def arrange(
        self, ids: Tensor, attention_mask: Tensor, is_compiled: bool = False, may_share: bool = False
    ) -> Arranged:
        """From tensors on the host. A compiled model gets every batch in the same form."""
        mask = attention_mask.numpy() != 0
        lengths = mask.sum(axis=1)
        if (mask != (np.arange(mask.shape[1]) < lengths[:, None])).any() or not lengths.any():
            return self._padded(ids, to_device(attention_mask, self._device))
        if self._takes_causal_rows and lengths.max() <= self._window:
            shared = _shared_starts(ids.numpy(), lengths) if may_share and self._shares_starts else []
            layout = self._fewest_lines(lengths, shared)
            saves = np.prod(layout.shape) <= (1 - _LEAST_SAVING) * mask.size
            if saves and not is_compiled:
                return self._packed(ids, mask, layout, as_causal_rows=True)
            return self._padded(ids, CausalRows.of(self._device))
        if (
            self._takes_positions
            and not is_compiled
            and (cheaper := self._cheaper_layout(lengths, mask.shape))
        ):
            return self._packed(ids, mask, cheaper, as_causal_rows=False)
        # No token reads the padding after it, and a mask that hides nothing is left out.
        return self._padded(
            ids, to_device(torch.ones_like(ids) if self._is_sdpa else attention_mask, self._device)
        )

    def _padded(self, ids: Tensor, mask: Tensor) -> Arranged:
        inputs = {"input_ids": to_device(ids, self._device), "attention_mask": mask}
        # Prompt tuning puts virtual tokens first.
        return Arranged(inputs, lambda states: states[:, -ids.shape[1] :])

    def _packed(self, ids: Tensor, mask: np.ndarray, layout: Layout, as_causal_rows: bool) -> Arranged:
        rows, columns = np.nonzero(mask)
        places, sources = layout.places(mask), np.zeros(layout.shape, dtype=np.int64)
        sources.flat[places[mask]] = rows * mask.shape[1] + columns
        # What is left of a line is one-token sequences.
        positions = sources % mask.shape[1]
        inputs: dict[str, Any] = {
            "input_ids": to_device(ids.numpy().take(sources), self._device),
            "position_ids": to_device(positions, self._device),
        }
        if as_causal_rows:
            inputs["attention_mask"] = self._causal_rows(places, mask, sources.size)
        elif self._is_flash:
            # Or else each layer would find them, and wait for the device to do so.
            bounds = np.append(np.flatnonzero(positions == 0), positions.size)
            placed, longest = to_device(bounds, self._device, torch.int32), int(np.diff(bounds).max())
            inputs |= {"cu_seq_lens_q": placed, "cu_seq_lens_k": placed}
            inputs |= {"max_length_q": longest, "max_length_k": longest}

        def restore(states: Tensor) -> Tensor:
            index = to_device(places.ravel(), states.device)
            return states.flatten(0, 1).index_select(0, index).unflatten(0, mask.shape)

        return Arranged(inputs, restore)

    def _causal_rows(self, places: np.ndarray, mask: np.ndarray, size: int) -> CausalRows:
        """Rows of like length share a call to attention, in which they are padded on the right."""
        lengths = mask.sum(axis=1)
        order = np.argsort(-lengths, kind="stable")[: np.count_nonzero(lengths)]
        buckets, sources, used = [], np.zeros(size, dtype=np.int64), 0
        while len(order):
            width = lengths[order[0]]
            # What the rows from each on would save by a call of their own.
            savings = (width**2 - lengths[order] ** 2) * np.arange(len(order), 0, -1)
            is_apart = (savings > _PAIRS_A_CALL) & (lengths[order] < 0.7 * width)
            rows, order = np.split(order, [is_apart.argmax() or len(order)])
            bucket, is_real = places[rows, :width], mask[rows, :width]
            sources[bucket[is_real]] = used + np.flatnonzero(is_real)
            buckets.append(to_device(bucket, self._device))
            used += bucket.size
        return CausalRows.of(self._device, buckets, to_device(sources, self._device))

    def _fewest_lines(self, lengths: np.ndarray, shared: Sequence[SharedStart]) -> Layout:
        own = lengths.copy()
        for row, _, length in shared:
            own[row] -= length
        count = int(own.sum() // self._longest_line) + 1
        layout = self._layout(own, count)
        while layout.shape[1] > self._longest_line and count < len(own):
            count = count + 1
            layout = self._layout(own, count)
        return layout._replace(shared=shared)

    def _cheaper_layout(self, lengths: np.ndarray, padded: tuple[int, ...]) -> Layout | None:
        if self._is_flash:
            # Flash attention finds the sequences only in a single line.
            return None if (lengths == padded[1]).all() else self._layout(lengths, 1)
        fewest = max(int(lengths.sum() // min(self._longest_line, self._break_even + padded[1])), 1)
        counts = np.unique(np.geomspace(fewest, len(lengths), 12).round().astype(int))
        layouts = [self._layout(lengths, count) for count in counts]
        layouts = [layout for layout in layouts if layout.shape[1] <= self._longest_line]
        best = min(layouts, key=lambda layout: self._cost(layout.shape), default=None)
        return best if best and self._cost(best.shape) <= (1 - _LEAST_SAVING) * self._cost(padded) else None

    def _cost(self, shape: tuple[int, ...]) -> float:
        return shape[0] * shape[1] * (1 + shape[1] / self._break_even)

    def _layout(self, lengths: np.ndarray, count: int) -> Layout:
        """The longest row goes to the emptiest line."""
        lines, places = [(0, line) for line in range(count)], np.zeros((len(lengths), 2), dtype=np.int64)
        for row in np.argsort(-lengths, kind="stable"):
            places[row] = used, line = lines[0]
            heapq.heapreplace(lines, (used + int(lengths[row]), line))
        width = max(lines)[0]
        width += -width % self._multiple
        return Layout(places @ [1, width], (count, width))

    def _keeps_apart(self, run: Callable[..., Tensor], as_causal_rows: bool) -> bool:
        """Whether the model reads a packed row as it would alone, whatever stands before it."""
        layout = Layout(np.array([0, 3]), (1, 8))
        trials = [([3, 2, 3], layout), ([2, 3, 2], layout)]
        return self._reads_as_alone(run, trials, as_causal_rows)

    def _reads_shared_starts(self, run: Callable[..., Tensor]) -> bool:
        """Whether it does so too where the row's first tokens are another's, and lie apart from its own."""
        after = Layout(np.array([0, 3]), (1, 6), [SharedStart(1, 0, 2)])
        before = Layout(np.array([3, 0]), (1, 6), after.shared)
        return self._reads_as_alone(run, [([3, 2, 3], after), ([3, 2, 3], before)], as_causal_rows=True)

    def _reads_as_alone(
        self, run: Callable[..., Tensor], trials: Sequence[tuple[list[int], Layout]], as_causal_rows: bool
    ) -> bool:
        """Each of the two `trials` packs three ids together with the same row of five."""
        row, mask = [3, 2, 2, 3, 2], np.arange(5) < [[3], [5]]
        ones = torch.ones((1, 5), dtype=torch.long, device=self._device)
        alone = run(**self._padded(torch.tensor([row]), ones).inputs)
        states = []
        for other, layout in trials:
            inputs, restore = self._packed(torch.tensor([[*other, 2, 2], row]), mask, layout, as_causal_rows)
            try:
                output = run(**inputs)
                if as_causal_rows:
                    # A batch that is not packed comes with no positions, and OPT reads them off the mask.
                    run(**self._padded(torch.tensor([row]), CausalRows.of(self._device)).inputs)
            # A model that takes no such inputs fails in whatever way it likes.
            except Exception:
                return False
            if output.shape != (*layout.shape, *alone.shape[2:]):
                return False
            states.append(restore(output)[1:])
        first, second = states
        leak, error = ((first - other).float().norm() / alone.float().norm() for other in (second, alone))
        # A recurrent layer leaks little of the sequence before, but more than experts differ in rounding.
        return bool(
            leak <= 16 * torch.finfo(torch.float32).eps and error <= 4 * torch.finfo(torch.bfloat16).eps
        )


def _shared_starts(ids: np.ndarray, lengths: np.ndarray) -> list[SharedStart]:
    """In sorted order, a row has the most in common with the one before it."""
    order = sorted(range(len(ids)), key=lambda row: ids[row, : lengths[row]].tobytes())
    shared = []
    for donor, row in pairwise(order):
        shorter = min(lengths[donor], lengths[row])
        is_alike = ids[donor, :shorter] == ids[row, :shorter]
        shared.append(SharedStart(row, donor, int(shorter if is_alike.all() else is_alike.argmin())))
    return shared
