"""What a store costs in bytes, and how much of the whole teacher's gain in bits per byte it keeps.

The pair, the questions and the schedule are those of real_pair.py, at the rate that is best there.
"""

import argparse
import json
import statistics
from functools import partial
from pathlib import Path
from typing import Any

import methods
import torch
from common import STUDENT, TEACHER, memoise_body, print_table
from datasets import load_dataset
from real_pair import MAX_ANSWER_TOKENS, MAX_QUESTION_CHARACTERS, SIZES, bits_per_byte
from sweep import SEEDS, Scores, remembered
from transformers import AutoModelForCausalLM, AutoTokenizer

from gold import Aligner, GOLDCollator, cli
from gold.data.stored import read_teacher
from gold.tokens.chat import plain_template

STORES = {"default": "", "mass": "--teacher_top_k 64 --teacher_top_mass 0.99"}
SCHEDULE = {"learning_rate": 3e-5, "per_device_train_batch_size": 4, "num_train_epochs": 1}


def make_store(folder: Path, name: str, questions_file: Path) -> Any:
    """Every store has the text of the first."""
    source, flags = folder / "default", STORES[name]
    if name == "default":
        questions = [json.loads(line)["question"] for line in questions_file.read_text().splitlines()]
        short = (json.dumps({"question": text}) for text in questions if len(text) <= MAX_QUESTION_CHARACTERS)
        source = folder / "questions"
        source.mkdir(parents=True, exist_ok=True)
        for split in ("train", "test"):
            (source / f"{split}.jsonl").write_text("\n".join(next(short) for _ in range(SIZES[split])))
        flags = f"--temperature 0.9 --top_k 50 --max_completion_length {MAX_ANSWER_TOKENS} --batch_size 48"
    paths = ["--dataset_name", str(source), "--output_dir", str(folder / name)]
    if cli.main(["generate", "--teacher_model_name_or_path", TEACHER, *paths, *flags.split()]):
        raise SystemExit(1)
    return load_dataset(str(folder / name))


def sizes(folder: Path, store: Any) -> list[str]:
    """Of the training split's whole files, text and prompts included, for each scored token."""
    entries = [len(ids) for row in store["train"]["top_ids"] for ids in row if ids]
    size = sum(path.stat().st_size for path in folder.glob("data/train-*"))
    return [f"{statistics.mean(entries):.1f}", f"{size / len(entries):.1f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--questions", type=Path, required=True, help="JSONL with a `question` in each row.")
    parser.add_argument("--folder", type=Path, default=Path("runs/stored"), help="Keeps finished parts.")
    parser.add_argument("--stores", nargs="+", choices=STORES, default=list(STORES))
    args = parser.parse_args()
    load = partial(AutoModelForCausalLM.from_pretrained, dtype=torch.float32)
    tokenizer, first = (
        AutoTokenizer.from_pretrained(STUDENT),
        make_store(args.folder, "default", args.questions),
    )
    tokenizer.chat_template = plain_template(tokenizer)
    collator = GOLDCollator(Aligner(tokenizer, TEACHER))

    def score(student: Any) -> Scores:
        return {"test": bits_per_byte(student, "", collator, list(first["test"]))}

    def train(teacher: Any, rows: Any, seed: int) -> Scores:
        methods.train(
            "prefix",
            student := load(STUDENT),
            teacher,
            collator,
            rows,
            SCHEDULE | {"seed": seed},
            {"lmbda": 0.0},
        )
        return score(student)

    def over_seeds(name: str, teacher: Any, rows: Any) -> list[float]:
        paths = {seed: args.folder / "runs" / f"{name}-{seed}.json" for seed in SEEDS}
        return [remembered(path, partial(train, teacher, rows, seed))["test"] for seed, path in paths.items()]

    memoise_body(teacher := load(TEACHER), {})
    # Rows that claim no scores go to the teacher itself.
    unscored = {
        "teacher_info": read_teacher(first["train"][0]["teacher_info"])._replace(top_k=None).to_json()
    }
    runs = {
        "the whole teacher": (
            ["", ""],
            over_seeds("whole", teacher, [row | unscored for row in first["train"]]),
        )
    }
    for name in args.stores:
        store = first if name == "default" else make_store(args.folder, name, args.questions)
        runs[STORES[name] or name] = sizes(args.folder / name, store), over_seeds(name, None, store["train"])
    untrained = remembered(args.folder / "runs/untrained.json", lambda: score(load(STUDENT)))["test"]
    gains = [untrained - statistics.mean(scores) for _, scores in runs.values()]
    table = [
        [name, *size, f"{untrained - gain:.4f} ± {statistics.stdev(scores):.4f}", f"{gain / gains[0]:.1%}"]
        for (name, (size, scores)), gain in zip(runs.items(), gains, strict=True)
    ]
    header = ["teacher", "entries a token", "bytes a token", "bits per byte", "share of the gain"]
    print_table(f"pythia-70m, which scores {untrained:.4f} untrained", header, table)


if __name__ == "__main__":
    main()
