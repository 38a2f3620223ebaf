"""Checks gold on a GPU with no network: the CUDA tests, a bfloat16 run with a resume, and the benchmarks.

It writes one JSON report, and fails if a part fails. A speed that misses its aim is only reported.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import reduce
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
REPORT_FORMAT = 1
TESTS = ("tests/loss/test_triton.py", "tests/loss/test_counts.py", "tests/models/test_packing.py")
# Without a GPU, the kernels are interpreted, which is slow.
REDUCED_TESTS = "each_kind_of_wait or no_dense_mask or nothing_to_supervise"
# The tests and the run may take this share of the time, so that a hang leaves some for the benchmarks.
FIRST_SHARE = 0.65
# For an H100: where each figure is in the report, and the most that it should be.
AIMS = {
    "heads and prefix, against heads and cross-entropy": (
        ("loss", "two tokenizers", "prefix", "ratio"),
        1.15,
    ),
    "extra GB for prefix": (("loss", "two tokenizers", "prefix", "extra_gb"), 2.0),
    "an off-policy step, against a plain step": (("step", "ratio"), 1.05),
    "ms to plan prefix": (("planning", "prose"), 5.0),
}


class Check:
    def __init__(self, args: argparse.Namespace, scratch: Path) -> None:
        self._args, self._scratch, self._start = args, scratch, time.monotonic()
        self.parts: dict[str, dict[str, Any]] = {}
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
        install = ["pip", "install", "--no-index", "--no-deps", "--target", str(self._scratch / "site")]
        if self._args.wheels and not self._module("install", [*install, *self._args.wheels], FIRST_SHARE):
            return
        if not self._part("machine", FIRST_SHARE):
            return
        with ThreadPoolExecutor(1 if self._args.reduced else len(TESTS) + 2) as pool:
            made = [pool.submit(self._part, role, FIRST_SHARE) for role in ("student", "teacher")]
            tests = [pool.submit(self._tests, path) for path in TESTS]
            if has_models := all(model.result() for model in made):
                self._part("training", FIRST_SHARE)
            for test in tests:
                test.result()
        # These have the machine to themselves.
        for name in ("loss", "step", "planning") if has_models else ():
            self._part(name, 1.0)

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
            "passed": all(part["result"] == "passed" for part in self.parts.values()),
            "reduced": self._args.reduced,
            "tokenizers": "given" if self._args.tokenizers else "learnt",
            "seconds": round(time.monotonic() - self._start),
            "aims": aims,
            "parts": self.parts,
        }

    def _tests(self, path: str) -> None:
        chosen = ["-m", "not ci_only", *(["-k", REDUCED_TESTS] if self._args.reduced else [])]
        places = ["-p", "no:cacheprovider", "--basetemp", str(self._scratch / Path(path).stem)]
        self._module(path, ["pytest", "--quiet", "--tb=short", *chosen, *places, path], FIRST_SHARE)

    def _part(self, name: str, share: float) -> bool:
        args = self._args
        settings = {"scratch": str(self._scratch), "reduced": args.reduced, "tokenizers": args.tokenizers}
        if passed := self._module(name, ["gpu.parts", name, json.dumps(settings)], share):
            self.parts[name]["figures"] = json.loads((self._scratch / f"{name}.json").read_text())
        return passed

    def _module(self, name: str, command: list[str], share: float) -> bool:
        """Runs a Python module until `share` of the whole time has gone."""
        start = time.monotonic()
        with tempfile.TemporaryFile("w+", errors="replace") as log:
            try:
                code = subprocess.run(
                    [sys.executable, "-u", "-m", *command],
                    cwd=ROOT,
                    env=self._environment,
                    stdout=log,
                    stderr=log,
                    timeout=self._start + share * self._args.seconds - start,
                ).returncode
                result = "failed" if code else "passed"
            except subprocess.TimeoutExpired:
                result = "out of time"
            log.seek(0)
            lines = log.read().splitlines()[-5 if result == "passed" else -200 :]
        self.parts[name] = {"result": result, "seconds": round(time.monotonic() - start), "output": lines}
        print(f"{name}: {result}, {self.parts[name]['seconds']} s", flush=True)
        if result != "passed":
            print(*(f"    {line}" for line in lines[-8:]), sep="\n", flush=True)
        return result == "passed"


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
    args.report.write_text(json.dumps(report, indent=2) + "\n")
    for name, aim in report["aims"].items():
        if aim["measured"] is not None:
            print(f"{name}: {aim['measured']:.2f} (the aim is {aim['aim']})")
    print(
        f"{'Passed' if report['passed'] else 'Failed'} in {report['seconds']} s. The report is {args.report}"
    )
    sys.exit(not report["passed"])


if __name__ == "__main__":
    main()
