"""Checks gold on a GPU with no network: the kernels, sampling, runs of each kind, and the benchmarks.

Each part has a process of its own, and its result is saved in one JSON report as soon as it ends. The check
fails if a part fails. A speed that misses its aim is only reported.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import reduce
from pathlib import Path
from typing import IO, Any, NamedTuple

ROOT = Path(__file__).resolve().parent.parent
REPORT_FORMAT = 1
MODELS = ("student", "teacher")
CHECKS = ("commands", "kernels", "sampling", "bf16", "fp16", "top_k", "lora", "four_bits", "out_of_memory")
TESTS = (
    *("tests/loss/test_triton.py", "tests/loss/test_counts.py"),
    *("tests/models/test_packing.py", "tests/models/test_decoding.py", "tests/models/test_norms.py"),
)
BENCHMARKS = ("loss", "step", "sampling_time", "shared_prompt", "on_policy", "memory", "planning")
# A part is skipped where Python lacks one of these.
NEEDS = {
    "commands": ["datasets"],
    "lora": ["peft"],
    "four_bits": ["peft", "bitsandbytes"],
    **{path: ["pytest", "peft"] for path in TESTS},
}
# Without a GPU, the kernels are interpreted, which is slow.
REDUCED_TESTS = "each_kind_of_wait or no_dense_mask or nothing_to_supervise or waits_once_in_eight"
# The checks may take this share of the time, so that a hang leaves some for the benchmarks.
FIRST_SHARE = 0.6
# Checks run side by side, if each can have this much of the device's memory and two cores.
GB_FOR_A_CHECK = 10
# For an H100: where each figure is in the report, and the most that it should be.
AIMS = {
    "heads and prefix, against heads and cross-entropy": (
        ("loss", "two tokenizers", "prefix", "ratio"),
        1.15,
    ),
    "extra GB for prefix": (("loss", "two tokenizers", "prefix", "extra_gb"), 2.0),
    "a top k, against whole logits": (("loss", "top_k_ratio"), 1.0),
    "an off-policy step, against a plain step": (("step", "ratio"), 1.05),
    "the same in training, with the optimizer": (("step", "training_ratio"), 1.05),
    "an on-policy step, against TRL's": (("on_policy", "ratio"), 0.2),
    "the largest error of the memory's estimate": (("memory", "largest_error"), 0.2),
    "ms to plan prefix": (("planning", "prose"), 4.5),
}


class Started(NamedTuple):
    process: subprocess.Popen[bytes]
    log: IO[str]


class Check:
    def __init__(self, args: argparse.Namespace, scratch: Path) -> None:
        self._args, self._scratch, self._start = args, scratch, time.monotonic()
        self._saving = threading.Lock()
        self._chosen = [name for name in (*CHECKS, *TESTS, *BENCHMARKS) if name in (args.only or [name])]
        self.parts: dict[str, dict[str, Any]] = {
            name: {"result": "not run"} for name in ("machine", *MODELS, *self._chosen)
        }
        paths = [scratch / "site", ROOT / "benches", *filter(None, [os.environ.get("PYTHONPATH")])]
        self._environment = {
            **os.environ,
            "PYTHONPATH": os.pathsep.join(map(str, paths)),
            "HF_HUB_OFFLINE": "1",
            "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        }
        # The run is on one device.
        first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
        self._environment["CUDA_VISIBLE_DEVICES"] = "" if args.reduced else first

    def run(self) -> None:
        if wheels := self._args.wheels:
            install = ["pip", "install", "--no-index", "--no-deps", "--no-compile", "--target"]
            started = self._start_module([*install, str(self._scratch / "site"), *wheels])
            if not self._finish("install", started, FIRST_SHARE):
                return
        # These import their libraries while the machine is examined.
        models = {name: self._start_part(name) for name in MODELS}
        if not self._run_part("machine"):
            for process, _ in models.values():
                process.kill()
            return
        with ThreadPoolExecutor(len(MODELS)) as pool:
            if not all(list(pool.map(lambda name: self._finish(name, models[name], FIRST_SHARE), MODELS))):
                return
        machine = self.parts["machine"]["figures"]
        for name in self._chosen:
            if missing := [library for library in NEEDS.get(name, ()) if not machine[library]]:
                self._record(name, {"result": "skipped", "output": [f"needs {' and '.join(missing)}"]})
        waiting = [name for name in self._chosen if self.parts[name]["result"] == "not run"]
        # They import their libraries meanwhile, and then have the machine to themselves, one at a time.
        benchmarks = {name: self._start_part(name) for name in waiting if name in BENCHMARKS}
        at_once = min(machine.get("memory_gb", 1e3) // GB_FOR_A_CHECK, (os.cpu_count() or 1) // 2)
        checks = [name for name in waiting if name not in BENCHMARKS]
        # The tests take the longest, and next to no memory.
        with ThreadPoolExecutor(max(int(at_once), 2)) as pool:
            list(pool.map(self._run_part, sorted(checks, key=lambda name: name not in TESTS)))
        for name, started in benchmarks.items():
            self._finish(name, started, 1.0)

    def report(self) -> dict[str, Any]:
        figures = {name: part.get("figures", {}) for name, part in self.parts.items()}
        aims = {}
        for name, (path, most) in AIMS.items():
            measured = reduce(
                lambda found, key: (found or {}).get(key), path, {} if self._args.reduced else figures
            )
            aims[name] = {
                "aim": most,
                "measured": measured,
                "met": None if measured is None else measured <= most,
            }
        return {
            "format": REPORT_FORMAT,
            "passed": all(part["result"] in ("passed", "skipped") for part in self.parts.values()),
            "reduced": self._args.reduced,
            "tokenizers": "given" if self._args.tokenizers else "learnt",
            "seconds": round(time.monotonic() - self._start),
            "aims": aims,
            "parts": self.parts,
        }

    def _run_part(self, name: str) -> bool:
        return self._finish(name, self._start_part(name), FIRST_SHARE)

    def _start_part(self, name: str) -> Started:
        args = self._args
        if name in TESTS:
            chosen = ["-m", "not ci_only", *(["-k", REDUCED_TESTS] if args.reduced else [])]
            places = ["-p", "no:cacheprovider", "--basetemp", str(self._scratch / Path(name).stem)]
            # Compiling each kernel for each dtype takes minutes on one core.
            if name == TESTS[0] and self.parts["machine"]["figures"]["pytest-xdist"] and not args.reduced:
                chosen += ["--numprocesses", "4"]
            return self._start_module(["pytest", "--quiet", "--tb=short", *chosen, *places, name])
        settings = {"scratch": str(self._scratch), "reduced": args.reduced, "tokenizers": args.tokenizers}
        return self._start_module(["gpu.parts", name, json.dumps(settings)])

    def _start_module(self, command: list[str]) -> Started:
        log = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        process = subprocess.Popen(
            [sys.executable, "-u", "-m", *command],
            cwd=ROOT,
            env=self._environment,
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
        )
        return Started(process, log)

    def _finish(self, name: str, started: Started, share: float) -> bool:
        """Lets a part begin, by a line on its input, and waits until `share` of the whole time has gone."""
        start, (process, log) = time.monotonic(), started
        try:
            process.communicate(b"\n", timeout=self._start + share * self._args.seconds - start)
            result = "failed" if process.returncode else "passed"
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
            result = "out of time"
        with log:
            log.seek(0)
            lines = log.read().splitlines()[-5 if result == "passed" else -200 :]
        part = {"result": result, "seconds": round(time.monotonic() - start), "output": lines}
        if (figures := self._scratch / f"{name}.json").exists():
            part["figures"] = json.loads(figures.read_text())
        self._record(name, part)
        return result == "passed"

    def _record(self, name: str, part: dict[str, Any]) -> None:
        with self._saving:
            self.parts[name] = part
            self._args.report.write_text(json.dumps(self.report(), indent=2) + "\n")
            print(f"{name}: {part['result']}" + (f", {part['seconds']} s" if "seconds" in part else ""))
            for line in part["output"][-8:] if part["result"] != "passed" else ():
                print(f"    {line}")
            sys.stdout.flush()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--wheels",
        nargs="+",
        type=os.path.abspath,
        help="gold's, and any that Python lacks; only used meanwhile",
    )
    parser.add_argument(
        "--tokenizers",
        nargs=2,
        type=os.path.abspath,
        metavar=("LLAMA3", "QWEN3"),
        help="folders; else two are learnt",
    )
    parser.add_argument("--only", nargs="+", choices=[*CHECKS, *TESTS, *BENCHMARKS], help="run these parts")
    parser.add_argument("--report", type=Path, default=Path("gpu-report.json"))
    parser.add_argument("--seconds", type=float, default=530, help="when to stop (default: %(default)s)")
    parser.add_argument("--reduced", action="store_true", help="tiny models and a few tests, on the CPU")
    args = parser.parse_args()
    if missing := [
        path for path in (*(args.wheels or ()), *(args.tokenizers or ())) if not Path(path).exists()
    ]:
        parser.error(f"{missing[0]} does not exist")
    if args.report.is_dir() or not os.access(args.report.parent, os.W_OK):
        parser.error(f"the report cannot be written to {args.report}")
    with tempfile.TemporaryDirectory(prefix="gold-check-") as scratch:
        check = Check(args, Path(scratch))
        check.run()
    report = check.report()
    for name, aim in report["aims"].items():
        if aim["measured"] is not None:
            print(f"{name}: {aim['measured']:.2f} (the aim is {aim['aim']})")
    print(
        f"{'Passed' if report['passed'] else 'Failed'} in {report['seconds']} s. The report is {args.report}"
    )
    sys.exit(not report["passed"])


if __name__ == "__main__":
    main()
