"""Measures speed and memory, as ratios within one run."""

import argparse

import absent_teacher
import alignment_time
import kernel_time
import peak_memory
import planning_time
import scaling
import step_time
import torch
from common import STUDENT, TEACHER, hardware, two_layer_models
from transformers import AutoModelForCausalLM

REAL_PARTS = (
    "step",
    "on-policy",
    "on-policy-bf16",
    "on-policy-mixed",
    "absent-teacher",
    "overlap",
    "two-teachers",
    "memory",
)
LARGE_PARTS = ("large-step", "kernels", "alignment", "planning", "length", "longest")
MIXED = [16, 24, 32, 48, 64, 96, 160, 256]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=[*REAL_PARTS, *LARGE_PARTS])
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--without-trl", action="store_true", help="TRL takes most of the time")
    parser.add_argument(
        "--tokenizers",
        nargs=3,
        metavar=("LLAMA3", "QWEN3", "GEMMA3"),
        help=f"names or folders, for the parts {', '.join(LARGE_PARTS)}",
    )
    args = parser.parse_args()
    parts = args.parts or [*REAL_PARTS, *(LARGE_PARTS if args.tokenizers else ())]
    if args.tokenizers is None and (needy := [part for part in parts if part in LARGE_PARTS]):
        parser.error(f"{needy[0]} needs --tokenizers")
    llama, qwen, gemma = args.tokenizers or [None] * 3
    torch.manual_seed(0)
    print(hardware())

    def real_pair() -> step_time.Contest:
        names = [STUDENT, TEACHER]
        models = [AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32) for name in names]
        return step_time.Contest("pythia-70m from SmolLM2-135M", models, names, not args.without_trl)

    def large_pair() -> step_time.Contest:
        names = [llama, qwen]
        return step_time.Contest("Two layers, 256 wide", two_layer_models(names), names, not args.without_trl)

    runs = {
        "step": lambda: real_pair().off_policy([200] * 4, args.repeats, mixed=[560, 140, 60, 40]),
        "on-policy": lambda: real_pair().on_policy([128] * 4, args.repeats),
        "on-policy-bf16": lambda: real_pair().on_policy([128] * 4, args.repeats, ["prefix"], bf16=True),
        "on-policy-mixed": lambda: real_pair().on_policy(MIXED, args.repeats, ["prefix"]),
        "absent-teacher": lambda: absent_teacher.run([200] * 4, args.repeats),
        "overlap": lambda: absent_teacher.overlap([100] * 4),
        "memory": peak_memory.run,
        "two-teachers": lambda: real_pair().two_teachers("distilbert/distilgpt2", [200] * 4, args.repeats),
        "large-step": lambda: large_pair().off_policy([280], args.repeats),
        "kernels": lambda: kernel_time.run([llama, qwen], args.repeats),
        "alignment": lambda: alignment_time.run([llama, gemma], args.repeats),
        "planning": lambda: planning_time.run([llama, qwen], 8192, args.repeats),
        "length": lambda: scaling.run([llama, qwen], [[280], [2800]], step_time.OBJECTIVES, args.repeats),
        "longest": lambda: scaling.run([gemma, llama], [[4096] * 8], ["prefix"], repeats=1),
    }
    for part in parts:
        runs[part]()


if __name__ == "__main__":
    main()
