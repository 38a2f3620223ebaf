"""Replays a model's pass as a CUDA graph: one launch in place of the many hundreds that Python would make."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

# Kernels that sum in no fixed order may differ this much between two passes.
_TOLERANCE = 0.02


@dataclass
class _Recorder:
    """One device's stream for captures. Its last graph is kept only so that the next reuses that memory."""

    stream: torch.cuda.Stream
    last_graph: torch.cuda.CUDAGraph | None = None


_RECORDERS: dict[torch.device, _Recorder] = {}


def as_graph(forward: Callable[[], Tensor], device: torch.device) -> Callable[[], Tensor]:
    """A faster `forward`, or `forward` itself if it cannot be captured.

    `forward` must take all that changes between calls from tensors that are changed in place, and must give
    the same result when it is called twice. Each call writes over the result of the one before, and a new
    graph ends the use of the device's last.
    """
    with torch.cuda.device(device):
        try:
            graph, output, expected = _capture(forward, device)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            return _without_graph(forward, str(error).partition("\n")[0])
        graph.replay()
        # A library that launches on a stream of its own is left out of the graph, with no error.
        if (output - expected).norm() > _TOLERANCE * expected.norm():
            return _without_graph(forward, "its replay gives another result")

    def replay() -> Tensor:
        with torch.cuda.device(device):
            graph.replay()
        return output

    return replay


def _capture(
    forward: Callable[[], Tensor], device: torch.device
) -> tuple[torch.cuda.CUDAGraph, Tensor, Tensor]:
    """The graph, the tensor that it writes, and the result of an ordinary pass.

    `torch.cuda.graph` is not used, since it empties the allocator's cache, which every step would refill.
    """
    if device not in _RECORDERS:
        _RECORDERS[device] = _Recorder(torch.cuda.Stream())
    recorder, graph, usual_stream = _RECORDERS[device], torch.cuda.CUDAGraph(), torch.cuda.current_stream()
    recorder.stream.wait_stream(usual_stream)
    try:
        with torch.cuda.stream(recorder.stream):
            # A capture that fails midway leaves torch in a bad state, so a wait is looked for beforehand.
            with _refusing_waits():
                expected = forward()
            pool = recorder.last_graph.pool() if recorder.last_graph else None
            graph.capture_begin(pool=pool, capture_error_mode="thread_local")
            try:
                output = forward()
            finally:
                graph.capture_end()
    finally:
        usual_stream.wait_stream(recorder.stream)
    recorder.last_graph = graph
    return graph, output, expected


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
