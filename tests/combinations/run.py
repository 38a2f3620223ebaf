"""Trains one combination of features and notes what happened."""

import copy
import json
import os
import re
import sys
from pathlib import Path

import torch
from datasets import load_dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, TrainerCallback

from gold import GOLDConfig, GOLDTrainer

EPOCHS, HELD_OUT = 3, 4


def length(completions, **_):
    return [float(len(str(completion))) for completion in completions]


def today() -> int:
    """Gives the day of the month."""
    return 7


class Stop(TrainerCallback):
    """In the middle of the second epoch, whose order of rows is not the first's."""

    def on_step_end(self, args, state, control, **_):
        if state.epoch > 1:
            control.should_save = control.should_training_stop = True


class Watching(GOLDTrainer):
    """Notes the number in the question of each row that is trained on."""

    def training_step(self, model, inputs, *args, **kwargs):
        for ids, labels in zip(inputs["input_ids"], inputs["labels"], strict=True):
            if (labels >= 0).any():
                self.taught.append(int(re.search(r"item (\d+)", self.processing_class.decode(ids))[1]))
        return super().training_step(model, inputs, *args, **kwargs)


def given_by_user(job):
    """The trainer's arguments for the job's features."""
    features, folder = job["features"], Path(job["folder"])
    rows = [json.loads(line) for line in (folder / "rows.jsonl").read_text().splitlines()]
    teachers = {"a": job["teacher"], "b": job["other_teacher"]}
    if "store" in features:
        rows = list(load_dataset(str(folder / "store"), split="train", cache_dir=str(folder / "cache")))
        teachers["a"] = str(folder / "store")
    if "several teachers" in features:
        teacher = teachers
    elif "store" in features and not {"rewards", "tools"} & set(features):
        teacher = None
    else:
        teacher = (
            job["teacher"] if "images" in features else AutoModelForCausalLM.from_pretrained(job["teacher"])
        )
    if "store" in features and "several teachers" in features:
        # Only rows of a live teacher can be sampled for.
        rows = [row | {"teacher_id": "ab"[number % 2]} for number, row in enumerate(rows)]
    args = GOLDConfig(
        str(folder / "run"),
        learning_rate=1e-2,
        num_train_epochs=EPOCHS,
        dataset_test_size=HELD_OUT,
        per_device_train_batch_size=2 if "two processes" in features else 4,
        num_generations=2 if "rewards" in features else 1,
        max_completion_length=6,
        disable_tqdm=True,
        use_cpu=True,
        # The reward has nothing to do with the teacher. At half the loss, it can outweigh a short run.
        **({"distillation_weight": 0.9} if "rewards" in features else {}),
    )
    return {
        "model": job["student"],
        "teacher_model": teacher,
        "args": args,
        "train_dataset": rows,
        "peft_config": LoraConfig(target_modules=["q_proj", "v_proj", "lm_head"])
        if "adapter" in features
        else None,
        "reward_funcs": [length] if "rewards" in features else None,
        "tools": [today] if "tools" in features else None,
    }


def snapshot(given):
    def contents(value):
        if isinstance(value, torch.nn.Module):
            return [weight.tolist() for weight in value.parameters()]
        return copy.deepcopy(value.to_dict() if hasattr(value, "to_dict") else value)

    return {name: contents(value) for name, value in given.items()}


def run(job):
    given, taught = given_by_user(job), []
    before, is_resumed = snapshot(given), "resuming" in job["features"]
    for resume, callbacks in [(None, [Stop()]), (True, [])] if is_resumed else [(None, [])]:
        trainer = Watching(**given, callbacks=callbacks)
        trainer.taught = taught
        trainer.train(resume)
    trainer.save_model()
    first = next(log for log in trainer.state.log_history if "eval_loss" in log)
    return {
        "taught": taught,
        "held_out": [row["number"] for row in trainer.eval_dataset],
        "first": first,
        "last": trainer.evaluate(),
        "changed": [name for name, value in snapshot(given).items() if value != before[name]],
    }


def main():
    """One of two processes."""
    path, rank = Path(sys.argv[1]), int(os.environ["RANK"])
    torch.distributed.init_process_group("gloo", f"file://{path}.rendezvous", rank=rank, world_size=2)
    path.with_suffix(f".{rank}").write_text(json.dumps(run(json.loads(path.read_text()))))
    torch.distributed.destroy_process_group()
