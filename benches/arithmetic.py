"""Small models learn multi-digit multiplication across tokenizers that split numbers differently."""

import random
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import methods
import torch
from common import print_table
from sweep import Scores, remembered, sweep
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config, PreTrainedTokenizerFast

from gold import Aligner, GOLDCollator

DIGITS_PER_TOKEN = {"digits": 1, "pairs": 2}
SIZES = {"validation": 300, "test": 1000, "train": 22_000}
RATES = (2e-3, 5e-3, 1e-2)
STEPS, TEACHER_STEPS, BATCH = 500, 1500, 32
MAX_ANSWER_TOKENS = 7
SUPERVISE_STOP = {"uld_skip_student_eos": False, "uld_skip_teacher_eos": False}


class Setting(NamedTuple):
    student: str
    teacher: str
    lmbda: float
    warm_start: float = 0.0

    def __str__(self) -> str:
        policy = "warm start" if self.warm_start else "on-policy" if self.lmbda else "off-policy"
        return f"{self.student} from {self.teacher}, {policy}"


SETTINGS = [
    Setting("digits", "pairs", 0.0),
    Setting("digits", "pairs", 1.0),
    Setting("pairs", "digits", 0.0),
    Setting("pairs", "digits", 1.0),
    Setting("pairs", "digits", 1.0, warm_start=0.5),
]


def make_problems() -> dict[str, list[dict[str, str]]]:
    """Distinct five-digit numbers times three, with five-digit answers."""
    numbers = iter(random.Random(0).sample(range(10_000, 33_334), sum(SIZES.values())))
    rows = ({"prompt": f"{number}*3=", "completion": str(number * 3)} for number in numbers)
    return {name: [next(rows) for _ in range(size)] for name, size in SIZES.items()}


def make_tokenizer(digits: int) -> Any:
    """Reads up to `digits` digits at a time from the left, as Llama 3 reads three."""
    numbers = [str(number).zfill(width) for width in range(1, digits + 1) for number in range(10**width)]
    vocabulary = {token: id for id, token in enumerate(["<pad>", "<eos>", "*", "=", *numbers])}
    merges = [(number[:-1], number[-1]) for number in numbers if len(number) > 1]
    backend = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=True))
    pieces = pre_tokenizers.Split(Regex(rf"\d{{1,{digits}}}"), "isolated")
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [pieces, pre_tokenizers.ByteLevel(False, use_regex=False)]
    )
    backend.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>", eos_token="<eos>")


def make_model(tokenizer: Any, seed: int) -> Any:
    torch.manual_seed(seed)
    special = {"bos_token_id": None, "pad_token_id": 0, "eos_token_id": 1}
    no_dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    # At this width the default initial scale of 0.02 leaves some seeds stuck, whatever the method.
    sizes = {"n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 32, "initializer_range": 0.1}
    return AutoModelForCausalLM.from_config(
        GPT2Config(vocab_size=len(tokenizer), **sizes, **special, **no_dropout)
    )


def accuracy(model: Any, tokenizer: Any, problems: dict[str, list[dict[str, str]]]) -> Scores:
    scores = {}
    for name in ("validation", "test"):
        prompts = tokenizer([row["prompt"] for row in problems[name]], return_tensors="pt")
        output = model.eval().generate(
            **prompts, max_new_tokens=MAX_ANSWER_TOKENS, do_sample=False, use_cache=True
        )
        texts = tokenizer.batch_decode(output, skip_special_tokens=True)
        right = [
            text == row["prompt"] + row["completion"] for text, row in zip(texts, problems[name], strict=True)
        ]
        scores[name] = 100 * sum(right) / len(right)
    return scores


def schedule(rate: float, seed: int, steps: int) -> dict[str, Any]:
    return {
        "learning_rate": rate,
        "seed": seed,
        "max_steps": steps,
        "warmup_steps": steps // 10,
        "per_device_train_batch_size": BATCH,
    }


def run(folder: Path, chosen: list[str]) -> None:
    problems = make_problems()
    tokenizers = {name: make_tokenizer(digits) for name, digits in DIGITS_PER_TOKEN.items()}

    def train_teacher(name: str) -> Scores:
        teacher, collator = (
            make_model(tokenizers[name], seed=100),
            GOLDCollator(Aligner(tokenizers[name], tokenizers[name])),
        )
        methods.train(
            "fine-tuning", teacher, None, collator, problems["train"], schedule(3e-3, 100, TEACHER_STEPS), {}
        )
        teacher.save_pretrained(folder / name)
        tokenizers[name].save_pretrained(folder / name)
        return accuracy(teacher, tokenizers[name], problems)

    def distil(method: str, setting: Setting, rate: float, seed: int) -> Scores:
        student_kind, teacher_kind, lmbda, warm_start = setting
        teacher_kind = student_kind if method == "jsd" else teacher_kind
        student, teacher = (
            make_model(tokenizers[student_kind], seed),
            AutoModelForCausalLM.from_pretrained(folder / teacher_kind),
        )
        aligner = Aligner(
            tokenizers[student_kind],
            AutoTokenizer.from_pretrained(folder / teacher_kind),
            conversational=False,
        )
        collator = GOLDCollator(aligner, max_completion_length=MAX_ANSWER_TOKENS)
        options = {"lmbda": lmbda, "max_completion_length": MAX_ANSWER_TOKENS}
        options |= {"lmbda_warmup_steps": warm_start} if warm_start else {}
        options |= SUPERVISE_STOP if method in ("uld", "hybrid", "trl") else {}
        methods.train(
            method,
            student,
            teacher,
            collator,
            problems["train"],
            schedule(rate, seed, STEPS),
            options,
        )
        return accuracy(student, tokenizers[student_kind], problems)

    teachers = {
        name: remembered(folder / f"{name}.json", partial(train_teacher, name))["test"] for name in tokenizers
    }
    table = [["teacher", *(f"{teachers[setting.teacher]:.1f}" for setting in SETTINGS)]]
    for method in ["jsd", *chosen]:
        table.append([methods.LABELS[method]])
        for setting in SETTINGS:
            if (method == "fine-tuning" and setting.lmbda) or (method == "trl" and setting.warm_start):
                table[-1].append("")
                continue
            outcome = sweep(folder / method / str(setting), partial(distil, method, setting), RATES, max)
            table[-1].append(f"{outcome.summary(1)} ({outcome.rate:g})")
    print_table("Five-digit numbers times three: % correct (rate)", ["method", *map(str, SETTINGS)], table)
