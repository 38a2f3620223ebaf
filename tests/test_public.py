"""What programs written against gold rely on. A name or an argument may be added here, but never changed."""

import dataclasses
import inspect
import json
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from accelerate.state import AcceleratorState
from transformers import TrainingArguments

import gold
from support import ROOT, demo_rows, losses

PINNED = json.loads(Path(__file__).with_name("public.json").read_text())


def signature(path):
    """Names, kinds and defaults, without annotations."""
    found = gold
    for name in path.split("."):
        found = getattr(found, name)
    whole = inspect.signature(found)
    bare = [parameter.replace(annotation=parameter.empty) for parameter in whole.parameters.values()]
    return str(whole.replace(parameters=bare, return_annotation=whole.empty))


def own_defaults():
    inherited = {entry.name for entry in dataclasses.fields(TrainingArguments)}
    return {
        entry.name: entry.default
        for entry in dataclasses.fields(gold.GOLDConfig)
        if entry.name not in inherited
    }


def test_the_public_interface_is_as_pinned():
    assert gold.__all__ == PINNED["names"]
    assert {path: signature(path) for path in PINNED["signatures"]} == PINNED["signatures"]
    assert own_defaults() == PINNED["GOLDConfig"]
    assert gold.GOLDConfig.__module__ == "gold.config", "checkpoints hold it as a pickle"


def test_importing_gold_loads_neither_torch_nor_transformers():
    program = "import sys; from gold import Aligner; print({'torch', 'transformers'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"


@pytest.mark.parametrize("lmbda", [0.0, 1.0])
def test_the_custom_loop_gives_the_trainers_losses(make_trainer, student, teacher, lmbda, monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    AcceleratorState._reset_state(reset_partial_state=True)
    rows, shared = demo_rows()[:12], {"lmbda": lmbda, "top_k": 1}
    by_hand = runpy.run_path(ROOT / "examples/custom_loop.py")["distil"](
        [student, teacher], rows, 3, **shared
    )
    schedule = {
        "learning_rate": 2e-5,
        "lr_scheduler_type": "constant",
        "train_sampling_strategy": "sequential",
    }
    trainer = make_trainer(
        **shared,
        **schedule,
        train_dataset=rows,
        max_steps=3,
        per_device_train_batch_size=4,
        max_completion_length=32,
    )
    trainer.train()
    assert by_hand == pytest.approx(losses(trainer), rel=1e-5)


def test_the_trainer_needs_no_library_that_a_bare_gpu_machine_lacks():
    optional = {"datasets", "pyarrow", "tenacity", "math_verify", "openpyxl"}
    program = f"import sys; sys.modules.update(dict.fromkeys({optional})); from gold import GOLDTrainer"
    subprocess.run([sys.executable, "-c", program], check=True)
