"""The commands as the tutorial runs them, on small models that really learn."""

import json
import math
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from common import DEMO_DATA

import gold
from gold.cli import main
from gpu.checks import Figures, require
from gpu.standins import REDUCED, Standins, build_model, learn_tokenizer

NOTES, PROMPTS = DEMO_DATA.parent / "notes.csv", DEMO_DATA.parent / "prompts.csv"


def commands(standins: Standins) -> Figures:
    """Fine-tunes a teacher, and teaches from it live, from a store and after `gold derive`."""
    folder = standins.scratch / "commands"
    student, untrained, teacher = (folder / name for name in ("student", "untrained", "teacher"))
    store, derived = folder / "store", folder / "derived"
    for shape, place in zip(REDUCED, (student, untrained), strict=True):
        tokenizer = learn_tokenizer(shape)
        tokenizer.save_pretrained(place)
        build_model(replace(shape, layers=3), tokenizer, "cpu", torch.bfloat16).save_pretrained(place)
    _train(untrained, NOTES, teacher, objective="sft")

    _run("generate", teacher_model_name_or_path=teacher, dataset_name=PROMPTS, output_dir=store)
    _run("derive", model=teacher, num_layers=2, tokenizer=student, num_texts=64, output_dir=derived)
    _train(student, PROMPTS, folder / "live", teacher_model_name_or_path=teacher, baseline=True)
    _train(student, store, folder / "stored")
    _train(derived, PROMPTS, folder / "healed", teacher_model_name_or_path=teacher)

    students = [folder / name for name in ("student", "live", "stored", "healed")]
    scored = gold.evaluate(students, store, teacher, max_completion_length=32).as_json()["models"]
    bits = {model["name"]: model["bits_per_byte"] for model in scored}
    in_run = _token_f1(folder / "stored")
    in_eval = gold.evaluate(folder / "stored", store).as_json()["token_f1"]
    figures = {"bits_per_byte": bits, "token_f1_in_run": in_run, "token_f1_in_eval": in_eval}
    has_learnt = all(bits[each.name] < bits["student"] / 2 for each in students[1:])
    require(has_learnt, figures, "a student has not learnt")
    is_same = in_run > 0 and math.isclose(in_run, in_eval)
    return require(is_same, figures, "gold eval gives another score than the run")


def _run(command: str, **flags: Any) -> None:
    if main([command, *(f"--{name}={value}" for name, value in flags.items())]):
        raise SystemExit(f"gold {command} failed, with {flags}")


def _train(student: Path, data: Path, folder: Path, **flags: Any) -> None:
    # gold's own rate is for pretrained weights, and would take these thousands of steps.
    flags |= {"learning_rate": 3e-3, "max_steps": 200, "disable_tqdm": True}
    _run("train", model_name_or_path=student, dataset_name=data, output_dir=folder, **flags)


def _token_f1(run: Path) -> float:
    """The student's, as in the run's table."""
    rows = map(json.loads, (run / "gold_answers.jsonl").read_bytes().splitlines())
    return fmean(row["answers"]["after"]["scores"]["token_f1"] for row in rows)
