"""A program written against release 85e923d. It uses the names and flags that were new in that release.

It must never be edited to suit a later release. Run it in a copy of `7dc3c8b/` with `85e923d/` laid over it,
whose `numbers.json` holds what each part returned under that release.
"""

import json
from pathlib import Path

from datasets import load_dataset
from transformers import AutoModelForCausalLM, AutoTokenizer

from gold import Aligner, GOLDConfig, GOLDTrainer, save_student
from release.program import gold, without_times

UPGRADE = {}
"""Options that a changelog's upgrade step adds to every run."""

QUIET = {"logging_steps": 1, "disable_tqdm": True, "use_cpu": True, "top_k": 1}
SHORT = {**QUIET, "learning_rate": 1e-2, "max_steps": 3, "max_completion_length": 6}
PAIR = {"model_name_or_path": "student", "teacher_model_name_or_path": "teacher"}
STORED_RUNS = {
    # One tokenizer, raw prompts, and the release's own rate, recipe, lengths and number of epochs.
    "plain": {**PAIR, "teacher_model_name_or_path": "run/checkpoint-2", "dataset_name": "sheet.csv"},
    "adapter": {
        **PAIR,
        "dataset_name": "sheet.csv",
        "dataset_test_size": 3,
        "use_peft": True,
        "lora_r": 2,
        "learning_rate": 1e-2,
        "max_completion_length": 6,
    },
}
"""The flags of `NAME/checkpoint-2`, beside `QUIET` and `save_steps=2`."""
STORE = "--teacher_model_name_or_path teacher --dataset_name sheet.csv --max_completion_length 6"
EVALUATION = """--model student run/checkpoint-2 --teacher teacher --dataset_name data --json
    --dataset_test_size 3 --max_answers 2 --scorers exact contains last_number token_f1 json_fields
    --max_completion_length 4"""


def flags(**options):
    return " ".join(f"--{name} '{value}'" for name, value in options.items())


def sheet():
    return list(load_dataset("csv", data_files="sheet.csv", split="train"))


def logs_of(folder):
    last = max(Path(folder).glob("checkpoint-*"), key=lambda path: int(path.name.partition("-")[2]))
    return without_times(json.loads((last / "trainer_state.json").read_text())["log_history"])


def resuming_by_command(name):
    gold(
        f"train {flags(**STORED_RUNS[name], **QUIET, save_steps=2, output_dir=name)} --resume_from_checkpoint"
    )
    return logs_of(name)


def resuming():
    args = GOLDConfig("plain", **QUIET, save_steps=2)
    trainer = GOLDTrainer("student", "run/checkpoint-2", args, train_dataset=sheet())
    trainer.train(resume_from_checkpoint=True)
    return without_times(trainer.state.log_history)


def training_from_the_store():
    models = flags(model_name_or_path="student", dataset_name="store")
    gold(f"train {models} {flags(**SHORT, **UPGRADE)} --teacher_top_k 3 --output_dir taught")
    return logs_of("taught")


def generating():
    gold(f"generate {STORE} --chat_prompts false --teacher_top_k 4 --batch_size 5 --output_dir anew")
    kept = ["prompt", "completion", "is_cut_off", "is_by_teacher", "source_row", "top_ids"]
    return [{name: row[name] for name in kept} for row in load_dataset("anew", split="train")]


def evaluating():
    table = json.loads(gold(f"eval {EVALUATION} --output_dir judged"))
    return table, list(map(json.loads, Path("judged/gold_eval.jsonl").read_text("utf-8").splitlines()))


def exporting():
    gold("export --model adapter/checkpoint-2 --output_dir merged")
    model = AutoModelForCausalLM.from_pretrained("merged")
    save_student(model, Aligner("merged", "teacher"), "saved")
    norms = [weight.norm().item() for weight in AutoModelForCausalLM.from_pretrained("saved").parameters()]
    return norms, AutoTokenizer.from_pretrained("saved").chat_template


def is_long(completions, **_):
    return [len(str(completion)) for completion in completions]


def add(a: int, b: int) -> int:
    """Adds two numbers.

    Args:
        a: One number.
        b: The other.
    """
    return a + b


RECIPES = {
    "nothing set": ({}, {}),
    "warm start": ({"lmbda": 1.0, "lmbda_warmup_steps": 1, "seq_kd": True, "reasoning": "drop"}, {}),
    "several teachers": (
        {
            "teacher_model_name_or_path": {"other": "teacher", "same": "run/checkpoint-2"},
            "teacher_weights": {"same": 3},
        },
        {},
    ),
    "self-teaching": (
        {
            "teacher_model_name_or_path": None,
            "teacher_model_kind": "ema",
            "teacher_update_rate": 0.5,
            "teacher_sync_steps": 2,
            "teacher_system_prompt": "Be brief.",
            "use_privileged_context": True,
            "privileged_context_column": "completion",
            "teacher_prompt_template": "{privileged_context} {prompt}",
        },
        {},
    ),
    "rewards": (
        {"lmbda": 1.0, "num_generations": 2, "reward_weights": [2.0], "distillation_weight": 0.7},
        {"reward_funcs": [is_long]},
    ),
    "tools": (
        {"chat_prompts": True, "max_tool_calling_iterations": 1, "tool_timeout": 5.0},
        {"tools": [add]},
    ),
}


def training(name):
    options, functions = RECIPES[name]
    args = GOLDConfig(name, **{"teacher_model_name_or_path": "teacher", **SHORT, **options, **UPGRADE})
    trainer = GOLDTrainer("student", args=args, train_dataset=sheet(), **functions)
    trainer.train()
    return without_times(trainer.state.log_history)


PARTS = {
    **{f"resuming {name}": lambda name=name: resuming_by_command(name) for name in STORED_RUNS},
    "resuming in Python": resuming,
    "gold generate": generating,
    "gold eval": evaluating,
    "gold export": exporting,
}
"""No default that a later release moves may change these."""
PARTS_WITH_DEFAULTS = {
    "a store": training_from_the_store,
    **{name: lambda name=name: training(name) for name in RECIPES},
}
"""These leave options unset."""
