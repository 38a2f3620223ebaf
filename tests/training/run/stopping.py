"""Runs that stop on the way, and what they leave."""

import json

from transformers import TrainerCallback

from processes import exit_codes
from support import demo_rows, weights

SAVING = {"save_strategy": "steps", "save_steps": 2, "max_steps": 6, "lmbda": 0.5}


class After(TrainerCallback):
    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_step_end(self, args, state, control, model, **_):
        if state.global_step == self.step:
            self.action(model)


class CrashError(Exception):
    pass


def crash(*_):
    raise CrashError


def checkpoints(folder):
    return sorted(path.name for path in folder.iterdir() if path.is_dir())


def resumed(make_trainer, **options):
    trainer = make_trainer(**{**SAVING, **options})
    trainer.train(resume_from_checkpoint=True)
    return weights(trainer.model)


def train_flags(student, teacher, folder, **options):
    """`gold train` as `make_trainer(**SAVING)`."""
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, demo_rows()[:8])))
    settings = {
        **SAVING,
        "model_name_or_path": student,
        "teacher_model_name_or_path": teacher,
        "dataset_name": folder / "rows.jsonl",
        "output_dir": folder / "run",
        "learning_rate": 1e-2,
        "max_completion_length": 8,
        "per_device_train_batch_size": 2,
        "teach_empty_reasoning": False,
        "use_cpu": True,
        **options,
    }
    return ["train", *(f"--{name}={value}" for name, value in settings.items())]


def exit_code(prelude, flags):
    """Of `gold` in a process of its own, after `prelude` has laid its trap."""
    program = f"import os, sys\n{prelude}\nfrom gold.cli import main\nsys.exit(main(sys.argv[1:]))"
    return exit_codes(program, flags)[0]
