"""`gold train`: GOLDTrainer from flags."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from gold.cli.arguments import DataArguments, ModelArguments, parse
from gold.config import GOLDConfig
from gold.data.sources import open_splits, pick_split
from gold.data.store import find_tokenizer
from gold.models.precision.dtypes import compute_dtype
from gold.options.fields import changed
from gold.training.preparation import find_store
from gold.training.run import record
from gold.training.run.folder import begin_start, check_free, follow
from gold.training.trainer import GOLDTrainer

_COMPARED = ("bits_per_byte", "loss", "cross_entropy", "top1_agreement")


class Job(NamedTuple):
    args: GOLDConfig
    student: str
    train_dataset: Any
    eval_dataset: Any
    peft_config: Any


def read_job(argv: Sequence[str], program: str, description: str) -> Job:
    model, data, args = parse(argv, program, description, ModelArguments, DataArguments, GOLDConfig)
    for name, value in (
        ("model_name_or_path", model.model_name_or_path),
        ("dataset_name", data.dataset_name),
    ):
        if value is None:
            raise ValueError(f"--{name} is required")
    if changed(model, ["lora_dropout"]) and model.lora_dropout and args.disable_dropout:
        warnings.warn("lora_dropout does nothing unless disable_dropout is false", stacklevel=1)
    student_options = model.student_options(compute_dtype(args) or torch.float32)
    args.model_init_kwargs = {**student_options, **args._mapping("model_init_kwargs")}
    if args.teacher_model_name_or_path is not None and args.teacher_model_server_url is None:
        args.teacher_model_init_kwargs = {
            **model.shared_options(),
            **args._mapping("teacher_model_init_kwargs"),
        }

    splits = open_splits(
        data.dataset_name, data.dataset_config, data.dataset_streaming, data.dataset_train_split
    )
    train_dataset = pick_split(splits, data.dataset_train_split, "dataset_train_split")
    if not (args.teacher_model_name_or_path or args.teacher_tokenizer_name_or_path) and find_store(
        train_dataset, "train_dataset"
    ):
        args.teacher_tokenizer_name_or_path = find_tokenizer(data.dataset_name)
    test_split = data.dataset_test_split
    evaluates = (
        args.do_eval
        or args.eval_on_start
        or test_split in splits
        or test_split != DataArguments.dataset_test_split
    )
    return Job(
        args,
        model.model_name_or_path,
        train_dataset,
        pick_split(splits, test_split, "dataset_test_split") if evaluates else None,
        model.peft_config(),
    )


def main(argv: Sequence[str]) -> None:
    args, student, train_dataset, eval_dataset, peft_config = read_job(
        argv, "gold train", "Distil a teacher into a student."
    )
    # Inside `train`, since DeepSpeed cannot evaluate before it. A resumed run has it in its history.
    args.eval_on_start = evaluates = eval_dataset is not None
    folder, checkpoint = Path(args.output_dir), _checkpoint(args.resume_from_checkpoint)
    if checkpoint:
        student = follow(student, folder)
        args.teacher_model_name_or_path = args.teacher_model_name_or_path and follow(
            args.teacher_model_name_or_path, folder
        )
    elif args.process_index == 0:
        check_free(folder)
        begin_start(folder, record.settings(args))
    trainer = GOLDTrainer(
        student, args=args, train_dataset=train_dataset, eval_dataset=eval_dataset, peft_config=peft_config
    )
    with trainer._holding(folder):
        trainer.train(resume_from_checkpoint=checkpoint)
        trainer.save_model()
    after = trainer.evaluate() if evaluates else {}
    if trainer.is_world_process_zero():
        if evaluates:
            before = next(entry for entry in trainer.state.log_history if "eval_loss" in entry)
            print(_comparison(before, after))
        print(f"Saved the student to {args.output_dir}")


def _comparison(before: dict[str, float], after: dict[str, float]) -> str:
    lines = [f"\n{'held-out':<16}{'before':>9}{'after':>9}{'teacher':>9}"]
    for name in _COMPARED:
        values = before.get(f"eval_{name}"), after.get(f"eval_{name}"), after.get(f"eval_teacher_{name}")
        if values[1] is not None:
            lines.append(
                f"{name:<16}"
                + "".join(" " * 9 if value is None else f"{value:9.3f}" for value in values).rstrip()
            )
    return "\n".join(lines)


def _checkpoint(flag: str | None) -> str | bool | None:
    """`true` means the last checkpoint in the output folder."""
    return None if flag is None else {"true": True, "false": None}.get(flag.lower(), flag)
