"""Checks that on-policy `prefix` keeps a student's code indented and its tokens canonical."""

import ast
import inspect
import math
from collections.abc import Iterable
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import methods
import torch
from common import STUDENT, TEACHER, print_table
from sweep import Scores, remembered
from transformers import AutoModelForCausalLM, AutoTokenizer

from gold import Aligner, GOLDCollator

MODULES = (
    "calendar",
    "difflib",
    "heapq",
    "inspect",
    "ipaddress",
    "shutil",
    "statistics",
    "tarfile",
    "turtle",
)
HELD_OUT, STEPS, BATCH, TOKENS = 48, 40, 4, 48


def make_prompts() -> list[str]:
    """The signature and one-line summary of functions in Python's standard library."""
    prompts = set()
    for name in MODULES:
        for node in ast.walk(ast.parse(Path(inspect.getfile(import_module(name))).read_text())):
            if isinstance(node, ast.FunctionDef) and (summary := ast.get_docstring(node)):
                prompts.add(
                    f'def {node.name}({ast.unparse(node.args)}):\n    """{summary.splitlines()[0]}"""'
                )
    order = torch.randperm(len(prompts), generator=torch.Generator().manual_seed(0))
    return [sorted(prompts)[index] for index in order]


def _percent(flags: Iterable[bool]) -> float:
    values = list(flags)
    return 100 * sum(values) / len(values) if values else math.nan


def inspect_samples(model: Any, name: str, prompts: list[str]) -> Scores:
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    aligner = Aligner(tokenizer, tokenizer)
    torch.manual_seed(0)
    inputs = tokenizer(prompts, padding=True, return_tensors="pt")
    options = {
        "do_sample": True,
        "temperature": 0.9,
        "top_k": 50,
        "max_new_tokens": TOKENS,
        "use_cache": True,
    }
    sampled = model.eval().generate(**inputs, **options)[:, inputs["input_ids"].shape[1] :].tolist()
    sampled = [[id for id in ids if id not in tokenizer.all_special_ids] for ids in sampled]
    texts = tokenizer.batch_decode(sampled)
    print(*map(repr, texts[:4]), sep="\n")
    # A token is canonical where encoding the sample's text gives that very token again.
    spans = aligner.align(sampled, tokenizer(texts)["input_ids"]).spans
    canonical = ((spans[:, 1] - spans[:, 0] == 1) & (spans[:, 3] - spans[:, 2] == 1)).sum()
    indents = [
        len(line) - len(line.lstrip(" ")) for text in texts for line in text.split("\n")[1:] if line.strip()
    ]
    return {
        "canonical tokens": 100 * int(canonical) / max(sum(map(len, sampled)), 1),
        "lines indented by 4n": _percent(indent % 4 == 0 for indent in indents),
        "lines indented at all": _percent(indent > 0 for indent in indents),
        "whitespace characters": _percent(map(str.isspace, "".join(texts))),
    }


def run(folder: Path) -> None:
    load = partial(AutoModelForCausalLM.from_pretrained, dtype=torch.float32)
    prompts = make_prompts()

    def distil() -> Any:
        student, rows = load(STUDENT), [{"prompt": prompt} for prompt in prompts[HELD_OUT:]]
        collator = GOLDCollator(Aligner(STUDENT, TEACHER, conversational=False), max_completion_length=TOKENS)
        schedule = {"learning_rate": 3e-5, "max_steps": STEPS, "per_device_train_batch_size": BATCH}
        options = {"lmbda": 1.0, "max_completion_length": TOKENS}
        methods.train("prefix", student, load(TEACHER), collator, rows, schedule, options)
        return student

    def measure(make: Any, name: str) -> Scores:
        return inspect_samples(make(), name, prompts[:HELD_OUT])

    subjects = {
        "teacher": (partial(load, TEACHER), TEACHER),
        "before": (partial(load, STUDENT), STUDENT),
        "after": (distil, STUDENT),
    }
    scores = {
        label: remembered(folder / f"{label}.json", partial(measure, *how)) for label, how in subjects.items()
    }
    table = [[label, *(f"{value:.1f}" for value in row.values())] for label, row in scores.items()]
    print_table("Sampled Python, in %", ["model", *scores["after"]], table)
