"""Starts kernels, and tells a kernel that cannot start from any other error."""

from typing import Any


class KernelError(RuntimeError):
    """A kernel did not compile or load, and so has written nothing."""


def launch(kernel: Any, programs: int, *arguments: Any, warps: int = 8) -> None:
    if not programs:
        return
    try:
        # Triton 3.9 warns unless fusion is chosen, because its default is about to change.
        kernel[(programs,)](*arguments, num_warps=warps, enable_fp_fusion=True)
    # Triton passes on whatever its front end, ptxas, the C compiler or the driver raises.
    except Exception as error:
        raise KernelError(f"{kernel.__name__}: {error}") from error
