"""Does a student learn its own think block, on-policy alone, from a teacher with another format?

The teacher is SmolLM2-135M-Instruct, tuned to reason about sums in gpt-oss's channels. The student is
pythia-70m with Qwen3's template, whose tags are new tokens to it. It is given questions and no answers.
"""

import argparse
import itertools
import random
import re
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, set_seed

from gold import GOLDConfig, GOLDTrainer

CHANNELS = ["<|start|>", "<|end|>", "<|channel|>", "<|message|>", "<|call|>", "<|return|>"]
WELL_FORMED = re.compile(r"<think>((?:(?!think>).)+)</think>((?:(?!think>).)+)<\|im_end\|>", re.DOTALL)
HELD_OUT = 64


def problems() -> list[tuple[str, str, str]]:
    """Questions, with their reasoning and their answers."""
    names, things = ["Tom", "Ann", "Bob", "Sue"], ["apples", "books", "pens", "cups"]
    made = [
        (
            f"{name} has {a} {thing} and gets {b} more. How many now?",
            f"{name} starts with {a}. We add {b}. That makes {a + b}.",
            f"{name} has {a + b} {thing}.",
        )
        for name, thing, a, b in itertools.product(names, things, range(2, 8), range(2, 8))
    ]
    return random.Random(0).sample(made, len(made))


def load(name: str, template: str, special: list[str], added: list[str]) -> tuple[Any, Any]:
    """The last of `special` ends a turn."""
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    # New tokens start at the mean, and not in a padded head's rows, which pretraining has pushed far down.
    model.resize_token_embeddings(len(tokenizer))
    tokenizer.add_tokens(special, special_tokens=True)
    tokenizer.add_tokens(added)
    tokenizer.eos_token = tokenizer.pad_token = special[-1]
    path = distribution("trl").locate_file(f"trl/chat_templates/{template}.jinja")
    tokenizer.chat_template = path.read_text("utf-8")
    model.resize_token_embeddings(len(tokenizer))
    model.generation_config.eos_token_id = tokenizer.eos_token_id
    return model, tokenizer


def tune_teacher(folder: Path, rows: list[tuple[str, str, str]], steps: int) -> None:
    model, tokenizer = load("HuggingFaceTB/SmolLM2-135M-Instruct", "gptoss", CHANNELS, [])
    # New tokens start out alike, and the head is tied to them, so they need the faster rate.
    embeddings = model.get_input_embeddings().weight
    others = [weight for weight in model.parameters() if weight is not embeddings]
    optimizer = torch.optim.AdamW([{"params": others}, {"params": [embeddings], "lr": 3e-3}], lr=2e-4)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, steps)
    for step in range(steps):
        turns = [
            [{"role": "user", "content": asked}, {"role": "assistant", "content": said, "thinking": thought}]
            for asked, thought, said in rows[4 * step : 4 * step + 4]
        ]
        batch = tokenizer.apply_chat_template(turns, padding=True, return_tensors="pt")
        labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)[:, -48:]
        logits = model(**batch, logits_to_keep=49).logits[:, :-1]
        torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def report(title: str, model: Any, tokenizer: Any, rows: list[tuple[str, str, str]]) -> None:
    turns = [[{"role": "user", "content": asked}] for asked, *_ in rows]
    prompts = tokenizer.apply_chat_template(
        turns,
        add_generation_prompt=True,
        padding=True,
        return_tensors="pt",
        tokenizer_kwargs={"padding_side": "left"},
    )
    ids = model.eval().generate(**prompts, max_new_tokens=48, do_sample=False)[
        :, prompts["input_ids"].shape[1] :
    ]
    texts = ["".join(text.partition(tokenizer.eos_token)[:2]) for text in tokenizer.batch_decode(ids)]
    formed = sum(bool(WELL_FORMED.fullmatch(text)) for text in texts)
    right = sum(
        text.endswith(said + tokenizer.eos_token) for text, (*_, said) in zip(texts, rows, strict=True)
    )
    print(f"{title}: {formed} of {len(rows)} open, close, answer and stop; {right} answers are exact")
    print(*(f"  {text!r}" for text in texts[:3]), sep="\n", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path("runs/reasoning"), help="Keeps the teacher.")
    parser.add_argument("--steps", type=int, default=240)
    args, rows = parser.parse_args(), problems()
    held_out, rows, teacher = rows[:HELD_OUT], rows[HELD_OUT:], args.folder / "teacher"
    if not teacher.exists():
        set_seed(0)
        tune_teacher(teacher, rows, 80)
    report(
        "teacher",
        AutoModelForCausalLM.from_pretrained(teacher),
        AutoTokenizer.from_pretrained(teacher),
        held_out,
    )
    set_seed(0)
    student, tokenizer = load(
        "EleutherAI/pythia-70m", "qwen3", ["<|im_start|>", "<|im_end|>"], ["<think>", "</think>"]
    )
    report("student before", student, tokenizer, held_out)
    config = GOLDConfig(
        str(args.folder / "student"),
        defaults="trl",
        lmbda=1.0,
        learning_rate=1e-4,
        max_steps=args.steps,
        max_completion_length=32,
        per_device_train_batch_size=4,
        gradient_checkpointing=False,
        logging_steps=20,
        save_strategy="no",
    )
    questions = [{"question": asked} for asked, *_ in rows]
    GOLDTrainer(student, str(teacher), config, train_dataset=questions, processing_class=tokenizer).train()
    report("student after", student, tokenizer, held_out)


if __name__ == "__main__":
    main()
