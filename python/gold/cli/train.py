"""`gold train`: GOLDTrainer from flags."""

from collections.abc import Sequence
from typing import Any

from gold.cli.arguments import DataArguments, ModelArguments, parse
from gold.config import GOLDConfig
from gold.data.sources import open_splits
from gold.trainer import GOLDTrainer


def main(argv: Sequence[str]) -> None:
    model, data, args = parse(
        argv, "gold train", "Distil a teacher into a student.", ModelArguments, DataArguments, GOLDConfig
    )
    for name, value in (
        ("model_name_or_path", model.model_name_or_path),
        ("dataset_name", data.dataset_name),
    ):
        if value is None:
            raise ValueError(f"--{name} is required")
    args.model_init_kwargs = {**model.student_options(), **(args.model_init_kwargs or {})}
    if args.teacher_model_name_or_path is not None:
        args.teacher_model_init_kwargs = {**model.shared_options(), **(args.teacher_model_init_kwargs or {})}

    splits = open_splits(
        data.dataset_name, data.dataset_config, data.dataset_streaming, data.dataset_train_split
    )
    evaluates = (
        args.do_eval or args.eval_on_start or data.dataset_test_split != DataArguments.dataset_test_split
    )
    trainer = GOLDTrainer(
        model=model.model_name_or_path,
        args=args,
        train_dataset=_split(splits, data.dataset_train_split, "dataset_train_split"),
        eval_dataset=_split(splits, data.dataset_test_split, "dataset_test_split") if evaluates else None,
        peft_config=model.peft_config(),
    )
    trainer.train(resume_from_checkpoint=_checkpoint(args.resume_from_checkpoint))
    trainer.save_model()
    if evaluates:
        trainer.evaluate()
    if trainer.is_world_process_zero():
        print(f"Saved the student to {args.output_dir}")


def _split(splits: dict[str, Any], name: str, flag: str) -> Any:
    if name not in splits:
        raise ValueError(f"the data has no split {name!r} for --{flag}; it has {list(splits)}")
    return splits[name]


def _checkpoint(flag: str | None) -> str | bool | None:
    """`true` means the last checkpoint in the output folder."""
    return None if flag is None else {"true": True, "false": None}.get(flag.lower(), flag)
