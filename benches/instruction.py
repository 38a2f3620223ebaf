"""Does a model that teaches itself, with an instruction that only the teacher sees, then follow it?

The questions are from model-written templates. Those that are scored have new subjects.
"""

import argparse
import random
import re
import statistics
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from common import TEACHER, print_table
from peft import LoraConfig
from sweep import SEEDS, Scores, remembered
from transformers import AutoModelForCausalLM, AutoTokenizer, PrinterCallback

from gold import GOLDConfig, GOLDTrainer
from gold.models.cpu_matmul import onednn_products, prefers_onednn

INSTRUCTION = "You are a gruff pirate captain. Speak only in heavy pirate slang, with arr, ye and matey."
PIRATE_WORDS = re.compile(
    r"\b(ye|yer|aye|ahoy|avast|arr+|mateys?|hearty|hearties|savvy|landlubbers?)\b", re.IGNORECASE
)
FORMS = (
    "What is {}?",
    "Tell me about {}.",
    "Why do people like {}?",
    "How would you describe {} to a child?",
)
NEW_FORMS = ("Give me one fact about {}.", "Is {} useful?")
SUBJECTS = """the moon, bread, a violin, rain, chess, a volcano, tea, a bicycle, the ocean, a library, honey,
jazz, a desert, football, a telescope, winter, a castle, cheese, a train, poetry, a forest, the internet,
salt, a bridge, coffee, a rainbow, a camera, the piano, a garden, electricity, a museum, rice, a lighthouse,
tennis, glass, a river"""
HELD_OUT = 8


def follows(answer: str) -> bool:
    return bool(PIRATE_WORDS.search(answer))


def questions() -> tuple[list[str], list[str]]:
    subjects = [subject.strip() for subject in SUBJECTS.split(",")]
    trained = [form.format(subject) for subject in subjects[HELD_OUT:] for form in FORMS]
    return random.Random(0).sample(trained, len(trained)), [
        form.format(subject) for subject in subjects[:HELD_OUT] for form in (*FORMS, *NEW_FORMS)
    ]


@torch.no_grad()
def score(model: Any, instruction: str | None = None) -> Scores:
    tokenizer = AutoTokenizer.from_pretrained(TEACHER, padding_side="left")
    system = [{"role": "system", "content": instruction}] if instruction else []
    turns = [[*system, {"role": "user", "content": asked}] for asked in questions()[1]]
    prompts = tokenizer.apply_chat_template(
        turns, add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    with onednn_products() if prefers_onednn() else nullcontext():
        ids = model.eval().generate(**prompts, max_new_tokens=32, do_sample=False, use_cache=True)
    answers = tokenizer.batch_decode(ids[:, prompts["input_ids"].shape[1] :], skip_special_tokens=True)
    print(*(f"  {answer!r}" for answer in answers[::11]), "", sep="\n", flush=True)
    return {"follows": 100 * statistics.mean(map(follows, answers))}


def teach_itself(kind: str, seed: int, folder: Path) -> Scores:
    args = GOLDConfig(
        str(folder / "student"),
        defaults="trl",
        teacher_model_kind=kind,
        teacher_system_prompt=INSTRUCTION,
        lmbda=1.0,
        max_completion_length=16,
        learning_rate=1e-3,
        max_steps=40,
        per_device_train_batch_size=4,
        seed=seed,
        gradient_checkpointing=False,
        save_strategy="no",
        disable_tqdm=True,
    )
    rows = [{"question": asked} for asked in questions()[0]]
    lora = LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32, target_modules="all-linear")
    trainer = GOLDTrainer(TEACHER, args=args, train_dataset=rows, peft_config=lora)
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    return score(trainer.model)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--folder", type=Path, default=Path("runs/instruction"), help="Keeps what is finished."
    )
    parser.add_argument("--kinds", nargs="+", default=["base"], choices=["base", "live", "ema"])
    args, table = parser.parse_args(), []
    model = AutoModelForCausalLM.from_pretrained(TEACHER, dtype=torch.float32)
    for label, instruction in (("without the instruction", None), ("with the instruction", INSTRUCTION)):
        scores = remembered(args.folder / f"{label}.json", partial(score, model, instruction))
        table.append([f"before, {label}", f"{scores['follows']:.0f}"])
    for kind in args.kinds:
        runs = (
            remembered(args.folder / kind / f"{seed}.json", partial(teach_itself, kind, seed, args.folder))
            for seed in SEEDS
        )
        table.append(
            [f"after, without it, from `{kind}`", ", ".join(f"{run['follows']:.0f}" for run in runs)]
        )
    print_table("Held-out answers that follow the instruction, in %", ["model", "by seed"], table)


if __name__ == "__main__":
    main()
