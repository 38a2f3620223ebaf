"""Every feature's losses, metrics and gradients, pinned so that a change to the code cannot move them unseen.

After a change that is meant to move them, `GOLD_WRITE_PINS=1 pytest tests/pins` writes `pins.json` anew.
"""

import copy
import json
import os
from pathlib import Path

import pytest
import torch
from datasets import load_dataset
from peft import LoraConfig
from transformers import AutoTokenizer, DataCollatorWithPadding
from vision_models import picture, save_vision_model

from gold import Aligner, GOLDCollator, GOLDTrainer
from gold.cli import main
from serving import serving
from support import ROOT, chat, weights

# Models on the GPU draw other samples.
pytestmark = [pytest.mark.slow, pytest.mark.ci_only, pytest.mark.filterwarnings("ignore")]

PINS = Path(__file__).with_name("pins.json")
STUDENT, TEACHER, TWIN = (
    str(ROOT / "tests/release/7dc3c8b" / name) for name in ("student", "teacher", "run/checkpoint-2")
)
DIALOGUE = [
    *chat("Why so?", "204 zebras ran far.")["messages"],
    *chat("And then?", "They slept.")["messages"],
]
ROWS = [
    chat("A", "Yes."),
    {"messages": DIALOGUE, "weight": 2.0},
    chat("Who plays football in the park today?", "Rosa plays football with 12 friends."),
    chat("B", "12"),
    chat("Count.", "1, 2, 3"),
]
PROMPTS = [chat(f"Question {number}") for number in range(5)]
ROUTED = [row | {"teacher_id": id} for row, id in zip(ROWS, ["b", None, "a", None, "b"], strict=True)]
NOTED = [row | {"privileged_context": "It is twelve."} for row in ROWS]
SETTINGS = {
    "model": STUDENT,
    "teacher_model": TEACHER,
    "train_dataset": ROWS,
    "eval_dataset": [*ROWS[1:3], PROMPTS[0]],
    "optim": "sgd",
    "learning_rate": 0.05,
    "max_grad_norm": 0.0,
    "gradient_accumulation_steps": 2,
    "gradient_checkpointing": False,
}
SAMPLING = {"lmbda": 1.0}
SEVERAL = {"teacher_model": {"a": TEACHER, "b": TWIN}, "teacher_weights": {"a": 3}, "train_dataset": ROUTED}
OWN_TEACHER = {"teacher_model": None, "teacher_system_prompt": "Be brief."}


def length(completions, **_):
    return [float(len(str(completion))) for completion in completions]


def today() -> int:
    """Gives the day of the month."""
    return 7


class Calling(GOLDTrainer):
    """Its student calls `today` once, and then samples."""

    def generate_on_policy_outputs(self, model, inputs, generation_config, pad_token_id=None):
        *_, labels, prompts, _ = super().generate_on_policy_outputs(model, inputs, generation_config)
        call = self.processing_class.encode('{"name": "today", "arguments": {}}', add_special_tokens=False)
        rows = [
            ids[ids >= 0][:4] if 'today"' in prompt else torch.tensor(call)
            for prompt, ids in zip(prompts, labels, strict=True)
        ]
        rows = [torch.cat([ids, torch.tensor(generation_config.eos_token_id[:1])]) for ids in rows]
        return None, None, torch.nn.utils.rnn.pad_sequence(rows, True, -100), None, None


class Halving(GOLDTrainer):
    def compute_loss(self, model, inputs, *args, **kwargs):
        labels = inputs["labels"].clone()
        labels[0] = -100
        inputs = {**inputs, "labels": labels, "weight": inputs["weight"] / 2}
        return super().compute_loss(model, inputs, *args, **kwargs)


class Shouting(GOLDCollator):
    def torch_call(self, rows):
        return super().torch_call([chat(row["messages"][0]["content"].upper(), "YES") for row in rows])


def lora():
    return LoraConfig(target_modules=["q_proj", "lm_head"], init_lora_weights=False)


def padder():
    return DataCollatorWithPadding(AutoTokenizer.from_pretrained(STUDENT, pad_token="<|eos|>"))


def store(folder):
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, ROWS + PROMPTS[:1])))
    flags = [f"--dataset_name={folder}/rows.jsonl", f"--output_dir={folder}/store", "--temperature=0"]
    assert (
        main(["generate", f"--teacher_model_name_or_path={TEACHER}", "--max_completion_length=6", *flags])
        == 0
    )
    rows = list(load_dataset(str(folder / "store"), split="train", cache_dir=str(folder / "cache")))
    return {"train_dataset": rows, "eval_dataset": rows[:2]}


def images(folder):
    rows = [row | {"image": picture("red")} if number % 2 else row for number, row in enumerate(ROWS)]
    models = {
        "model": save_vision_model(folder, "gemma3"),
        "teacher_model": save_vision_model(folder, "llava"),
    }
    return {**models, "train_dataset": rows, "eval_dataset": rows[:2]}


# Each feature's arguments, or a function that makes them in a folder.
FEATURES = {
    "prefix": {},
    "uld": {"objective": "uld", "uld_crossentropy_weight": 0.5},
    "hybrid": {"objective": "hybrid", "beta": 0.5},
    "one tokenizer": {"teacher_model": TWIN, "lmbda": 0.5, "max_steps": 3},
    "top k": {"teacher_top_k": 5},
    "cut at the end": {"max_length": 20, "max_completion_length": 6, "truncation_mode": "keep_start"},
    "cut at the start": {"max_length": 20, "max_completion_length": 6, "truncation_mode": "keep_end"},
    "windows": {"train_dataset": [{"text": "Rosa plays football. " * 12}] * 2, "max_length": 32},
    "padding": {"pad_to_multiple_of": 16, **SAMPLING},
    "on-policy": SAMPLING,
    "on-policy, cut": {**SAMPLING, "max_length": 16},
    "the teacher samples": {"seq_kd": True},
    "the teacher fills in": {"train_dataset": ROWS[:2] + PROMPTS[:3]},
    "teacher's context": {"train_dataset": NOTED, "use_privileged_context": True, "eval_dataset": NOTED[:2]},
    "teacher's context, on-policy": {"teacher_system_prompt": "Be brief.", "max_length": 24, **SAMPLING},
    "several teachers": SEVERAL,
    "several teachers, cut": {**SEVERAL, "max_length": 20, "max_completion_length": 6},
    "several teachers, on-policy": {**SEVERAL, **SAMPLING},
    "several teachers sample": {**SEVERAL, "seq_kd": True},
    "several teachers, rewards": {**SEVERAL, **SAMPLING, "reward_funcs": [length], "num_generations": 2},
    "several teachers, compute_loss": {**SEVERAL, "trainer_class": Halving},
    "store": lambda folder: {**store(folder), "teacher_model": None},
    "store and teacher": lambda folder: {**store(folder), "lmbda": 0.5, "max_steps": 3},
    "averaged teacher": {**OWN_TEACHER, "teacher_model_kind": "ema", "teacher_update_rate": 0.5},
    "live teacher": {**OWN_TEACHER, "teacher_model_kind": "live", **SAMPLING},
    "base teacher": lambda _: {**OWN_TEACHER, "teacher_model_kind": "base", "peft_config": lora()},
    "adapter": lambda _: {"peft_config": lora()},
    "rewards": {**SAMPLING, "reward_funcs": [length], "num_generations": 2},
    "tools": {**SAMPLING, "tools": [today], "trainer_class": Calling, "max_completion_length": 90},
    "images": images,
    "images, on-policy": lambda folder: {**images(folder), **SAMPLING},
    "ordinary collator": lambda _: {"data_collator": padder(), "lmbda": 0.5, "max_steps": 3},
    "collator subclass": lambda _: {
        "data_collator": Shouting(Aligner(STUDENT, TEACHER), max_completion_length=8),
        "lmbda": 0.5,
        "max_steps": 3,
    },
    "compute_loss": {"trainer_class": Halving},
    "workers": {"dataloader_num_workers": 1, "lmbda": 0.5, "max_steps": 3},
}


def measure(trainer):
    """The logs' numbers, and the student's whole update as its length and three random projections."""
    before = weights(trainer.model).double()
    trainer.train()
    # A copy is scored whole, with the rows that are trained on.
    trainer.evaluate(copy.copy(trainer.eval_dataset))
    numbers = {
        f"{number} {name}": value
        for number, log in enumerate(trainer.state.log_history)
        for name, value in log.items()
        if not any(word in name for word in ("second", "time", "flos"))
    }
    update = weights(trainer.model).double() - before
    directions = torch.randn(3, len(update), dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    projections = (directions @ update / update.norm()).tolist()
    return numbers | {"update": update.norm().item()} | dict(zip("xyz", projections, strict=True))


def assert_pinned(name, numbers):
    pins = json.loads(PINS.read_text())
    if os.environ.get("GOLD_WRITE_PINS"):
        pins[name] = {key: float(f"{value:.6g}") for key, value in numbers.items()}
        lines = [f"{json.dumps(each)}: {json.dumps(values)}" for each, values in pins.items()]
        PINS.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    assert numbers == pytest.approx(pins[name], rel=1e-3, abs=1e-3)


@pytest.mark.parametrize("name", FEATURES)
def test_a_feature_has_its_pinned_numbers(name, make_trainer, tmp_path):
    arguments = FEATURES[name](tmp_path) if callable(FEATURES[name]) else FEATURES[name]
    assert_pinned(name, measure(make_trainer(**SETTINGS | arguments)))


def test_a_served_teacher_has_its_pinned_numbers(make_trainer):
    with serving(TEACHER) as server:
        arguments = {"teacher_model": None, "teacher_model_server_url": server.url, "eval_dataset": ROWS[:2]}
        assert_pinned("served teacher", measure(make_trainer(**SETTINGS | arguments)))
