"""Compares the estimate of `gold check` with the peak resident memory of `gold train`, on the CPU."""

import json
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from common import STUDENT, TEACHER, make_rows, print_table
from transformers import AutoTokenizer

CASES = {
    "no flags": [],
    "a top k": ["--teacher_top_k", "20"],
    "LoRA": ["--use_peft"],
    "sampling": ["--lmbda", "1", "--lmbda_warmup_steps", "0", "--max_completion_length", "128"],
    "checkpointing": ["--gradient_checkpointing"],
    "distilgpt2": ["--model_name_or_path", "distilbert/distilgpt2"],
    "SmolLM2 from pythia": ["--model_name_or_path", TEACHER, "--teacher_model_name_or_path", STUDENT],
}
GOLD = [sys.executable, "-m", "gold"]


def estimate_and_peak(rows: Path, flags: list[str]) -> tuple[float, float]:
    """In gigabytes."""
    with tempfile.TemporaryDirectory() as folder:
        models = ["--model_name_or_path", STUDENT, "--teacher_model_name_or_path", TEACHER]
        run = ["--dataset_name", str(rows), "--output_dir", folder, "--max_steps", "3"]
        flags = [*models, *run, "--use_cpu", *flags]
        report = subprocess.run([*GOLD, "check", *flags], capture_output=True, text=True, check=True).stdout
        training = subprocess.Popen(
            [*GOLD, "train", *flags], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )
        _, status, usage = os.wait4(training.pid, 0)
        if status:
            raise RuntimeError(f"gold train {' '.join(flags)} failed")
    (total,) = re.findall(r"total, before any sharding: ([\d.]+) GB", report)
    # Linux counts in kibibytes.
    return float(total), usage.ru_maxrss * 1024 / 1e9


def run() -> None:
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(2) as pool:
        rows = Path(folder, "rows.json")
        rows.write_text(
            json.dumps(make_rows(AutoTokenizer.from_pretrained(STUDENT), [60, 120, 180, 240] * 6))
        )
        results = list(pool.map(lambda flags: estimate_and_peak(rows, flags), CASES.values()))
    table = [
        [name, f"{estimate:.2f}", f"{peak:.2f}", f"{estimate / peak - 1:+.0%}"]
        for name, (estimate, peak) in zip(CASES, results, strict=True)
    ]
    print_table(
        "pythia-70m from SmolLM2-135M, three steps of 8 rows", ["run", "estimate", "peak", "error"], table
    )
