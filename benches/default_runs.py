"""Compares `gold train` with no settings against fine-tuning with a swept rate. Finished runs are kept."""

import argparse
import itertools
import json
from pathlib import Path

import torch
from common import STUDENT, hardware, print_table
from defaults.runs import SHEETS, STEPS, USUAL_SEED, Case, Runs
from defaults.tasks import load
from defaults.teachers import remember_states

GPT2 = "distilbert/distilgpt2"
GPT2_RATES, PYTHIA_RATES = (2.5e-4, 5e-4, 1e-3), (5e-5, 1e-4, 2e-4)
SMALL_PYTHIA, SMALL_PYTHIA_RATES = "EleutherAI/pythia-31m", (1e-4, 2e-4, 4e-4)
CASES = {
    **{f"{task}-distilgpt2": Case(task, GPT2, "smollm2", GPT2_RATES) for task in ("json", "numbers", "code")},
    **{
        f"{task}-pythia": Case(task, STUDENT, "smollm2", PYTHIA_RATES) for task in ("json", "numbers", "code")
    },
    "lora": Case("numbers", STUDENT, "smollm2", (5e-4, 1e-3, 2e-3), lora=True),
    "other-pair": Case("trips", SMALL_PYTHIA, "distilgpt2", SMALL_PYTHIA_RATES),
    "unseen": Case("stock", STUDENT, "distilgpt2", PYTHIA_RATES),
    "one-tokenizer": Case("trips", SMALL_PYTHIA, "pythia-70m", SMALL_PYTHIA_RATES),
}
METHODS = ("gold", "fine-tuning")


def cells(runs: Runs, case: Case, sheet: str) -> list[str]:
    """Fine-tuning's finished runs on `sheet`, and then gold's."""

    def score(rate: float | None) -> str:
        path = runs.path(sheet, rate)
        if not path.exists():
            return ""
        result = json.loads(path.read_text())
        return f"{result['test']:.1f}" + f" in {result['steps']} steps" * (result["steps"] != STEPS[sheet])

    return [", ".join(f"{score(rate)} ({rate:g})" for rate in case.rates if score(rate)), score(None)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--e2e", type=Path, required=True, help="holds e2e-train.jsonl and e2e-test.jsonl")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--sheets", nargs="+", choices=SHEETS, default=SHEETS)
    parser.add_argument("--methods", nargs="*", choices=METHODS, default=METHODS, help="none: only print")
    parser.add_argument("--rates", nargs="+", type=float, help="only these of fine-tuning's rates")
    parser.add_argument(
        "--seeds", nargs="+", type=int, default=[USUAL_SEED], help="each run is made with each"
    )
    parser.add_argument("--folder", type=Path, default=Path("runs/defaults"), help="where results are kept")
    args = parser.parse_args()
    # The gradients of unlikely tokens underflow, which would slow the baseline down.
    torch.set_flush_denormal(True)
    print(hardware())
    table = []
    for name, seed in itertools.product(args.cases, args.seeds):
        case = CASES[name]
        runs = Runs(args.folder, name, case, load(case.task, args.e2e), seed)
        rates = [None] if "gold" in args.methods else []
        rates += (args.rates or case.rates) if "fine-tuning" in args.methods else ()
        with remember_states():
            for sheet, rate in itertools.product(args.sheets, rates):
                runs.run(sheet, rate)
        table += [[name, str(seed), sheet, *cells(runs, case, sheet)] for sheet in SHEETS]
    print_table("Test score in %", ["case", "seed", "sheet", "fine-tuning (rate)", "gold"], table)


if __name__ == "__main__":
    main()
