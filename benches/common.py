"""What the benchmarks share: the real pair, the hardware line and tables."""

import platform
from collections.abc import Sequence
from pathlib import Path

import torch
import transformers

STUDENT = "EleutherAI/pythia-70m"
TEACHER = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEMO_DATA = Path(__file__).parent.parent / "examples/demo/data"


def hardware() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    name = next((line.split(":")[1].strip() for line in lines if "model name" in line), platform.processor())
    return (
        f"{name} ({torch.backends.cpu.get_cpu_capability()}), {torch.get_num_threads()} threads, "
        f"torch {torch.__version__}, transformers {transformers.__version__}"
    )


def print_table(title: str, header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    print(f"\n{title}\n")
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(row)} |", flush=True)
