"""Compiles the kernel launches pickled in a file, without a GPU. Prints a line for each binary.

It is a program because a process that interprets Triton cannot also compile it.
"""

import importlib
import pickle
import sys
from pathlib import Path

import triton
from triton.backends.compiler import GPUTarget


class AbsentGpu:
    """As much of a driver as compiling needs."""

    def __init__(self, capability):
        self.capability = capability

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)

    def get_current_device(self):
        # Triton keeps one target for each device.
        return self.capability

    def get_current_stream(self, device):
        return None


if __name__ == "__main__":
    launches = pickle.loads(Path(sys.argv[1]).read_bytes())
    for capability in map(int, sys.argv[2:]):
        triton.runtime.driver.set_active(AbsentGpu(capability))
        for module, name, dtype, arguments, options in launches:
            kernel = getattr(importlib.import_module(module), name)
            if kernel.warmup(*arguments, grid=(1,), **options).asm["cubin"]:
                print(name, dtype, capability)
