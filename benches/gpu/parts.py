"""Runs one part of the check, and writes its figures. Usage: python -m gpu.parts NAME SETTINGS_JSON.

It begins when a line comes on its input, so that it can import its libraries ahead.
"""

import json
import os
import sys
import warnings
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import torch

# Triton reads this once, and importing the trainer imports Triton.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

from common import hardware

import gold
from gpu import benchmarks, checks, commands
from gpu.standins import ROLES, Standins

LIBRARIES = (
    *("torch", "triton", "transformers", "accelerate", "tokenizers", "numpy"),
    *("datasets", "peft", "bitsandbytes", "pytest", "pytest-xdist", "trl", "flash-attn", "vllm"),
)


def machine(standins: Standins) -> dict[str, Any]:
    found: dict[str, Any] = {"gold": gold.__version__, "python": sys.version.split()[0], "host": hardware()}
    for name in LIBRARIES:
        try:
            found[name] = version(name)
        except PackageNotFoundError:
            found[name] = None
    if standins.reduced:
        return found
    device = torch.cuda.get_device_properties()
    sizes = {"capability": f"{device.major}.{device.minor}", "memory_gb": device.total_memory / 1e9}
    return {**found, "device": device.name, "cuda": torch.version.cuda, **sizes}


def main() -> None:
    name, settings = sys.argv[1], json.loads(sys.argv[2])
    standins = Standins(Path(settings["scratch"]), settings["reduced"])
    if not (standins.reduced or torch.cuda.is_available()):
        sys.exit(f"torch {torch.__version__} finds no CUDA device. --reduced checks the script on the CPU.")
    if not sys.stdin.readline():
        sys.exit("the check was stopped")
    # Figures of the slow paths must not pass for those of the fast ones.
    warnings.filterwarnings(
        "error", "gold cannot use its Triton kernels|this model samples without CUDA graphs"
    )
    torch.manual_seed(0)
    if name in ROLES:
        side = ROLES.index(name)
        figures = standins.save(side, settings["tokenizers"] and settings["tokenizers"][side])
    elif name == "machine":
        figures = machine(standins)
    else:
        figures = (vars(checks) | vars(commands) | vars(benchmarks))[name](standins)
    (standins.scratch / f"{name}.json").write_text(json.dumps(figures))


if __name__ == "__main__":
    main()
