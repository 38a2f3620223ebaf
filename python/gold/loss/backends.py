"""Scores one chunk of logits and gives the gradient of its weighted sum: in Rust, Triton or torch."""

import warnings
from collections.abc import Sequence
from functools import cached_property
from typing import ClassVar, Protocol

import torch
from torch import Tensor

from gold import _core
from gold.loss import reference, top_k
from gold.loss.chunks import Chunk, Scores
from gold.loss.cuda.launch import KernelError
from gold.loss.objective import Objective
from gold.loss.projections import LogitBuffer
from gold.loss.top_k import TopK
from gold.models.transfer import to_device

# The CPU back end: the kernels of the Rust core, which read float32 or float64.


def widened(logits: Tensor) -> Tensor:
    return logits.to(torch.promote_types(logits.dtype, torch.float32))


class RustBackend:
    def __init__(self, objective: Objective) -> None:
        self.objective, self._students, self._teachers = objective, LogitBuffer(), LogitBuffer()
        settings, matches = (objective.temperatures, objective.beta), objective.matches
        if objective.atoms is not None:
            self._kernel = _core.Kernel.prefix(objective.atoms, *settings)
        elif objective.name == "jsd":
            swapped = next((tuple(pair) for pair in matches.tolist() if pair[0] != pair[1]), None)
            self._kernel = _core.Kernel.jsd(objective.widths, *settings, swapped)
        else:
            matches = matches if objective.name == "hybrid" else matches[:0]
            self._kernel = _core.Kernel.hybrid(
                objective.widths, *settings, matches, objective.part_weights, objective.bayesian
            )

    def prepare(self, chunks: Sequence[Chunk], device: torch.device) -> None:
        """The kernels read each chunk's arrays where they are."""

    def __call__(
        self, student_logits: Tensor, teacher: Tensor | TopK, chunk: Chunk, needs_gradient: bool
    ) -> tuple[Scores, Tensor | None]:
        dtype = torch.promote_types(student_logits.dtype, torch.float32)
        student_logits = self._students.converted(student_logits, dtype)
        if isinstance(teacher, TopK):
            teacher = self.fill(teacher, student_logits, chunk)
        logits = student_logits.numpy(), self._teachers.converted(teacher, dtype).numpy()
        threads = torch.get_num_threads()
        sides = zip(logits, (chunk.student_ids, chunk.teacher_ids), self.objective.matched, strict=True)
        statistics = [_core.row_statistics(*side, threads) for side in sides]
        terms = self._kernel.run(logits, chunk, needs_gradient, threads)
        return Scores(
            *map(torch.from_numpy, (terms, *statistics))
        ), student_logits if needs_gradient else None

    def fill(self, top: TopK, student_logits: Tensor, chunk: Chunk) -> Tensor:
        """The teacher's whole rows, in one kernel. The next call reuses their memory."""
        filled = self._teachers.take(*top.shape, student_logits)
        floats = student_logits, top.log_probabilities, top.log_tails, filled
        arrays = tuple(values.to(student_logits.dtype).numpy() for values in floats)
        self._tail.fill(arrays, top.ids.numpy(), top_k.student_rows(chunk).tolist(), torch.get_num_threads())
        return filled

    @cached_property
    def _tail(self) -> _core.Tail:
        carriers, owners = top_k.classes(self.objective)
        return _core.Tail(carriers.tolist(), owners.tolist(), self.objective.temperatures)


# Scores one chunk of logits and gives the gradient of its weighted sum.


# Every chunk costs a pass over both heads and over a gradient, so chunks are as large as memory allows.
_SMALL_CHUNK, _LARGE_CHUNK = 256, 1024
_CPU_CHUNK_LOGITS = 100_000_000


class Backend(Protocol):
    objective: Objective

    def prepare(self, chunks: Sequence[Chunk], device: torch.device) -> None:
        """Called once a batch, before any of its chunks is scored."""

    def __call__(
        self, student_logits: Tensor, teacher: Tensor | TopK, chunk: Chunk, needs_gradient: bool
    ) -> tuple[Scores, Tensor | None]:
        """Logits are contiguous and on one device, in any float types. The student's may be overwritten."""


def backend_for(device_type: str, objective: Objective) -> Backend:
    if device_type == "cpu":
        return RustBackend(objective)
    return CudaBackend(objective) if device_type == "cuda" else TorchBackend(objective)


def chunk_size_for(device_type: str, dtype: torch.dtype, ids: int) -> int:
    """For two vocabularies with `ids` between them."""
    if device_type == "cpu":
        return min(max(_CPU_CHUNK_LOGITS // ids, _SMALL_CHUNK), _LARGE_CHUNK)
    return _LARGE_CHUNK if device_type == "cuda" and CudaBackend.uses_triton(dtype) else _SMALL_CHUNK


class TorchBackend:
    """Runs the dense definition on the chunk, on any device."""

    def __init__(self, objective: Objective) -> None:
        self.objective = objective
        self._classes: dict[torch.device, list[Tensor]] = {}

    def prepare(self, chunks: Sequence[Chunk], device: torch.device) -> None:
        """The definition moves each chunk's arrays itself."""

    def __call__(
        self, student_logits: Tensor, teacher: Tensor | TopK, chunk: Chunk, needs_gradient: bool
    ) -> tuple[Scores, Tensor | None]:
        student_logits = widened(student_logits)
        if isinstance(teacher, TopK):
            teacher = self._fill(teacher, student_logits, chunk)
        teacher_logits = teacher.to(student_logits.dtype)
        logits = student_logits.detach().requires_grad_(needs_gradient)
        with torch.enable_grad(), torch.autocast(logits.device.type, enabled=False):
            scores = reference.scores(logits, teacher_logits, chunk, self.objective)
            total = scores.weighted_sum(self.objective.part_weights, chunk.group_weights, chunk.token_weights)
        gradient = torch.autograd.grad(total, logits)[0] if needs_gradient else None
        return Scores(*(values.detach() for values in scores)), gradient

    def _fill(self, top: TopK, student_logits: Tensor, chunk: Chunk) -> Tensor:
        device = student_logits.device
        if device not in self._classes:
            self._classes[device] = [to_device(ids, device) for ids in top_k.classes(self.objective)]
        rows = to_device(top_k.student_rows(chunk), device)
        with torch.autocast(device.type, enabled=False):
            return top_k.fill(top, student_logits, rows, self._classes[device], self.objective.temperatures)


class CudaBackend:
    """Runs the Triton kernels. Uses torch for float64, and for good once Triton has failed."""

    has_failed: ClassVar[bool] = False

    def __init__(self, objective: Objective) -> None:
        self.objective = objective
        self._fallback = TorchBackend(objective)
        self._kernels: Backend = self._fallback
        if self._loads_triton():
            from gold.loss.cuda.backend import TritonBackend

            try:
                self._kernels = TritonBackend(objective)
            except KernelError as error:
                self._give_up(error)

    @classmethod
    def uses_triton(cls, *dtypes: torch.dtype) -> bool:
        return torch.float64 not in dtypes and cls._loads_triton()

    @classmethod
    def _loads_triton(cls) -> bool:
        if not cls.has_failed:
            try:
                import gold.loss.cuda.backend  # noqa: F401
            # A Triton that is installed but does not fit can raise anything.
            except Exception as error:
                cls._give_up(error)
        return not cls.has_failed

    @classmethod
    def _give_up(cls, error: Exception) -> None:
        cls.has_failed = True
        warnings.warn(
            "gold cannot use its Triton kernels, so the loss runs in plain torch, which is slower and "
            f"needs more memory. {type(error).__name__}: {error}",
            stacklevel=2,
        )

    def prepare(self, chunks: Sequence[Chunk], device: torch.device) -> None:
        if not self.has_failed:
            self._kernels.prepare(chunks, device)

    def __call__(
        self, student_logits: Tensor, teacher: Tensor | TopK, chunk: Chunk, needs_gradient: bool
    ) -> tuple[Scores, Tensor | None]:
        teacher_dtype = teacher.dtype if isinstance(teacher, Tensor) else torch.float32
        if self.uses_triton(student_logits.dtype, teacher_dtype):
            try:
                return self._kernels(student_logits, teacher, chunk, needs_gradient)
            except KernelError as error:
                self._give_up(error)
        return self._fallback(student_logits, teacher, chunk, needs_gradient)


class TopKBackend:
    """Adds to a top k's scores the probability that it covers. With `k`, any teacher is first cut to that."""

    def __init__(self, backend: Backend, k: int | None) -> None:
        self.objective, self.prepare = backend.objective, backend.prepare
        self._backend, self._k = backend, k

    def __call__(
        self, student_logits: Tensor, teacher: Tensor | TopK, chunk: Chunk, needs_gradient: bool
    ) -> tuple[Scores, Tensor | None]:
        if isinstance(teacher, TopK):
            top = teacher.narrowed(self._k) if self._k else teacher
        elif self._k:
            top = TopK.of_logits(teacher, chunk.teacher_ids, self._k)
        else:
            return self._backend(student_logits, teacher, chunk, needs_gradient)
        scores, gradient = self._backend(student_logits, top, chunk, needs_gradient)
        covered = (1 - top.tails.clamp(min=0))[:, None].to(scores.teacher)
        return scores._replace(teacher=torch.cat([scores.teacher, covered], dim=1)), gradient
