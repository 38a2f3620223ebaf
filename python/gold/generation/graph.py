"""Replays a model's pass as a CUDA graph: one launch in place of the many hundreds that Python would make."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gold.patches import stop_allocating_to_pool

# Kernels that sum in no fixed order may differ this much between two passes.
_GRAPH_TOLERANCE = 0.02


@dataclass
class _Recorder:
    """What one device's captures share."""

    streams: list[torch.cuda.Stream]
    """Two take turns, since a graph that is dropped may free the workspace that cuBLAS has on its stream."""
    last_graph: torch.cuda.CUDAGraph | None = None
    """Kept only so that the next reuses its memory."""


_RECORDERS: dict[torch.device, _Recorder] = {}
_Captured = tuple[torch.cuda.CUDAGraph, Tensor, Tensor]


def as_graph(forward: Callable[[], Tensor], device: torch.device) -> Callable[[], Tensor]:
    """A faster `forward`, or `forward` itself if it cannot be captured.

    `forward` must take all that changes between calls from tensors that are changed in place, and must give
    the same result when it is called twice. Each call writes over the result of the one before, and a new
    graph ends the use of the device's last.
    """
    with torch.cuda.device(device):
        try:
            graph, output, expected = _capture_within_memory(forward, device)
        except RuntimeError as error:
            return _without_graph(forward, str(error).partition("\n")[0])
        graph.replay()
        # A library that launches on a stream of its own is left out of the graph, with no error.
        if (output - expected).norm() > _GRAPH_TOLERANCE * expected.norm():
            return _without_graph(forward, "its replay gives another result")

    def replay() -> Tensor:
        with torch.cuda.device(device):
            graph.replay()
        return output

    return replay


def _capture_within_memory(forward: Callable[[], Tensor], device: torch.device) -> _Captured:
    with suppress(torch.OutOfMemoryError):
        return _capture(forward, device)
    # A graph cannot use the blocks that training has left in the allocator's cache.
    torch.cuda.empty_cache()
    return _capture(forward, device)


def _capture(forward: Callable[[], Tensor], device: torch.device) -> _Captured:
    """The graph, the tensor that it writes, and the result of an ordinary pass.

    `torch.cuda.graph` is not used, since it empties the allocator's cache, which every step would refill.
    """
    if device not in _RECORDERS:
        _RECORDERS[device] = _Recorder([torch.cuda.Stream(), torch.cuda.Stream()])
    recorder, usual_stream = _RECORDERS[device], torch.cuda.current_stream()
    stream = recorder.streams[0]
    stream.wait_stream(usual_stream)
    # Taken out, so that a capture that fails is not followed by another in the same memory.
    last_graph, recorder.last_graph = recorder.last_graph, None
    try:
        with torch.cuda.stream(stream):
            # Most causes of a failure are waits, and this names them.
            with _refusing_waits():
                expected = forward()
            graph, output = _record(
                forward, last_graph.pool() if last_graph else torch.cuda.graph_pool_handle()
            )
    finally:
        usual_stream.wait_stream(stream)
    recorder.last_graph = graph
    recorder.streams.reverse()
    return graph, output, expected


def _record(forward: Callable[[], Tensor], pool: Any) -> tuple[torch.cuda.CUDAGraph, Tensor]:
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(pool=pool, capture_error_mode="thread_local")
    try:
        return graph, forward()
    finally:
        _end_capture(graph, pool)


def _end_capture(graph: torch.cuda.CUDAGraph, pool: Any) -> None:
    try:
        graph.capture_end()
    except RuntimeError:
        # torch's allocator and generator still take the capture to be going on, so the next draw would fail.
        stop_allocating_to_pool(pool)
        # Only a capture that ends well sets the generator right.
        trivial = torch.cuda.CUDAGraph()
        trivial.capture_begin(capture_error_mode="thread_local")
        torch.zeros(1, device="cuda")
        trivial.capture_end()
        raise


@contextmanager
def _refusing_waits() -> Iterator[None]:
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(mode)


def _without_graph(forward: Callable[[], Tensor], cause: str) -> Callable[[], Tensor]:
    warnings.warn(f"this model samples without CUDA graphs, and so more slowly: {cause}", stacklevel=2)
    return forward
