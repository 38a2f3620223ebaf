"""The parts that measure, with stand-ins of full size in bfloat16. Each figure is a ratio within one run."""

import gc
from argparse import Namespace
from functools import partial
from importlib.util import find_spec
from typing import Any

import cuda_loss
import planning_time
import torch
from common import Stopwatch, median_seconds
from step_time import gold_step, make_trainer
from transformers import GenerationConfig

from gold import Aligner
from gold.data.tensors import pad_prompts
from gold.generation.local import sample
from gold.models.backbone import Backbone
from gpu.checks import Figures, lora_config
from gpu.standins import Standins

# TRL's defaults, which gold shares.
DRAWING = {"do_sample": True, "temperature": 0.9, "top_k": 0, "top_p": 0.95}


def _repeats(standins: Standins) -> int:
    return 1 if standins.reduced else 5


def loss(standins: Standins) -> Figures:
    sizes = {"hidden": standins.shapes[0].hidden_size, "tokens": standins.tokens, "chunk_size": None}
    args = Namespace(device=standins.device, dtype="bfloat16", repeats=_repeats(standins), **sizes)
    student, teacher = standins.folders
    two = cuda_loss.compare(Aligner(student, teacher), ["prefix", "hybrid", "uld"], args)
    return {
        "two tokenizers": two,
        "one tokenizer": cuda_loss.compare(Aligner(student, student), ["jsd"], args),
        "top_k_ratio": two[f"prefix, top {cuda_loss.TOP_K}"]["ms"] / two["prefix"]["ms"],
    }


def step(standins: Standins) -> Figures:
    """An off-policy step, against the student's cross-entropy and the teacher's pass.

    It is timed alone with no optimizer, and then in a row through `train`, against a bare loop.
    """
    rows, (student, teacher) = standins.rows([standins.tokens // 8] * 8), map(standins.model, (0, 1))
    steps_in_a_row = _repeats(standins) + 3
    options = standins.options("step") | {"max_steps": steps_in_a_row, "per_device_train_batch_size": 8}
    # No two are alike, or else the teacher would read them once.
    all_rows = standins.rows([standins.tokens // 8] * 8 * steps_in_a_row)
    trainer = make_trainer("prefix", [student, teacher], standins.folders, all_rows, **options)
    batch = {key: values.to(standins.device) for key, values in trainer.data_collator(rows).items()}
    places = {
        prefix: (batch[f"{prefix}labels"].flatten() != -100).nonzero()[:, 0] for prefix in ("", "teacher_")
    }

    def logits(model: Any, prefix: str) -> torch.Tensor:
        # The padding is on the right, so causal attention needs no mask.
        states = model.base_model(batch[f"{prefix}input_ids"], use_cache=False).last_hidden_state
        return model.get_output_embeddings()(states.flatten(0, 1).index_select(0, places[prefix] - 1))

    def plain() -> None:
        with torch.autocast(standins.device, torch.bfloat16):
            with torch.no_grad():
                logits(teacher, "teacher_")
            value = torch.nn.functional.cross_entropy(
                logits(student, ""), batch["labels"].flatten()[places[""]]
            )
        value.backward()

    steps = {"plain": plain, "gold": partial(gold_step, trainer, rows)}
    seconds = median_seconds(steps, _repeats(standins), student.zero_grad)

    # In training, the host tokenizes a batch while the device is still busy with the one before.
    stopwatches = {"plain_training": Stopwatch(waits=False), "gold_training": Stopwatch(waits=False)}
    trainer.add_callback(stopwatches["gold_training"])
    trainer.train()
    for _ in range(steps_in_a_row):
        plain()
        torch.nn.utils.clip_grad_norm_(student.parameters(), trainer.args.max_grad_norm)
        trainer.optimizer.step()
        student.zero_grad()
        stopwatches["plain_training"].on_step_end()
    seconds |= {name: stopwatch.median for name, stopwatch in stopwatches.items()}
    return _milliseconds(seconds) | {
        "ratio": seconds["gold"] / seconds["plain"],
        "training_ratio": seconds["gold_training"] / seconds["plain_training"],
    }


def sampling_time(standins: Standins) -> Figures:
    """Milliseconds a token, after prompts of 32, in gold's loop and in transformers' `generate`."""
    student, tokens, figures = standins.model(0).eval(), standins.tokens // 64, {}
    config = GenerationConfig(max_new_tokens=tokens, pad_token_id=0, **DRAWING)
    student.generation_config = GenerationConfig()
    for rows in (8, 64):
        prompts = torch.randint(300, 1000, (rows, 32)).tolist()
        ids = pad_prompts(prompts, 0)["prompts"].to(student.device)
        steps = {
            "generate": partial(
                student.generate, ids, attention_mask=torch.ones_like(ids), generation_config=config
            ),
            "gold": partial(sample, student, prompts, config),
        }
        with torch.autocast(standins.device, torch.bfloat16):
            seconds = median_seconds(steps, 1)
        each = _milliseconds({name: time / tokens for name, time in seconds.items()})
        figures[f"{rows} rows"] = each | {"ratio": seconds["gold"] / seconds["generate"]}
    return figures


@torch.no_grad()
def shared_prompt(standins: Standins) -> Figures:
    """Sixteen rows that share all but their last eighth, against rows of that length that share nothing."""
    (student, teacher), length = (standins.model(side).eval() for side in (0, 1)), standins.tokens // 8
    apart = torch.randint(300, 1000, (16, length))
    alike = torch.cat([apart[:1, : -length // 8].expand(16, -1), apart[:, -length // 8 :]], dim=1)
    figures = {}
    with torch.autocast(standins.device, torch.bfloat16):
        backbone, one_token = Backbone(teacher, "teacher"), GenerationConfig(max_new_tokens=1)
        readers = {
            "teacher": lambda ids: backbone.hidden_states(teacher, ids, torch.ones_like(ids)),
            "sampler": lambda ids: sample(student, ids.tolist(), one_token),
        }
        for name, read in readers.items():
            steps = {"apart": partial(read, apart), "alike": partial(read, alike)}
            seconds = median_seconds(steps, _repeats(standins))
            figures[name] = _milliseconds(seconds) | {"ratio": seconds["alike"] / seconds["apart"]}
    return figures


def on_policy(standins: Standins) -> Figures:
    """Whole steps through `train`, of 8 samples of 256 tokens. TRL's are timed where it is installed."""
    seconds, teacher = {}, standins.model(1)
    rows = [dict.fromkeys(row, row["completion"]) for row in standins.rows([32] * 32)]
    options = {"lmbda": 1.0, "max_completion_length": standins.tokens // 32, "per_device_train_batch_size": 8}
    for method in ("prefix", "hybrid", *(["trl"] if find_spec("trl") else [])):
        settings = standins.options("on_policy") | options | {"max_steps": 3 if method == "trl" else 4}
        trainer = make_trainer(method, [standins.model(0), teacher], standins.folders, rows, **settings)
        if method == "trl":
            # It stops at text that NFC changes, and a random student writes some.
            trainer.teacher_tokenizer.backend_tokenizer.normalizer = None
        trainer.add_callback(stopwatch := Stopwatch())
        trainer.train()
        seconds[method] = stopwatch.median
        del trainer
        gc.collect()
    return _milliseconds(seconds) | (
        {"ratio": seconds["prefix"] / seconds["trl"]} if "trl" in seconds else {}
    )


def memory(standins: Standins) -> Figures:
    """`gold check`'s estimate, against the most that torch allocates in two steps of 8 rows."""
    length = standins.tokens // 8
    cases: dict[str, dict[str, Any]] = {
        "full": {},
        "checkpointed": {"gradient_checkpointing": True},
        "two batches a step": {"gradient_accumulation_steps": 2},
        "top k": {"teacher_top_k": 20},
        "sampling": {"lmbda": 1.0, "max_completion_length": length // 8, "per_device_train_batch_size": 32},
    }
    if find_spec("peft"):
        cases |= {"LoRA": {}, "LoRA, checkpointed": {"gradient_checkpointing": True}}
    figures, teacher = {}, standins.model(1)
    for name, options in cases.items():
        student = standins.model(0)
        if "LoRA" in name:
            from peft import get_peft_model

            student = get_peft_model(student, lora_config())
        rows = standins.rows([8] * 64 if "lmbda" in options else [length] * 32)
        options = standins.options("memory") | {"max_steps": 2, "per_device_train_batch_size": 8} | options
        trainer = make_trainer("prefix", [student, teacher], standins.folders, rows, **options)
        parts = trainer._run.parts.peak_memory()
        figures[name] = {"parts_gb": {purpose: round(size / 1e9, 2) for purpose, size in parts.items()}}
        if not standins.reduced:
            torch.cuda.reset_peak_memory_stats()
            trainer.train()
            peak = torch.cuda.max_memory_allocated()
            figures[name] |= {"peak_gb": peak / 1e9, "error": sum(parts.values()) / peak - 1}
        del trainer, student
        gc.collect()
    return figures | {"largest_error": max(abs(case.get("error", 0)) for case in figures.values())}


def planning(standins: Standins) -> Figures:
    return planning_time.run(standins.folders, standins.tokens, _repeats(standins))


def _milliseconds(seconds: dict[str, float]) -> Figures:
    return {f"{name}_ms": 1000 * time for name, time in seconds.items()}
