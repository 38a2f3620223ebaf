"""The flags that name models and data, and their parser."""

import argparse
import os
import sys
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Annotated, Any

import datasets
import huggingface_hub
import torch
import transformers
from transformers import BitsAndBytesConfig, HfArgumentParser

from gold.cli.config_file import read_config
from gold.cli.help import summary
from gold.models.loading import import_peft
from gold.options.fields import (
    OneOf,
    OptionalDtype,
    PositiveInt,
    changed,
    check_bounds,
    option,
)


@dataclass
class DataArguments:
    dataset_name: str | None = option(
        None, "A hub name, a folder, or a JSONL, JSON, CSV, Parquet or Arrow file."
    )
    dataset_config: str | None = option(None, "The configuration of a hub data set.")
    dataset_train_split: str = option("train", "The split to train on.")
    dataset_test_split: str = option("test", "The split to evaluate on.")
    dataset_streaming: bool = option(False, "Stream the rows. Needs max_steps.")


@dataclass
class FunctionArguments:
    """The trainer's arguments that are functions. Each is named as file.py:function or module:function."""

    reward_funcs: list[str] | None = option(None, "Functions that reward a sample, as file.py:function.")
    tools: list[str] | None = option(None, "Functions that a sample can call, as file.py:function.")
    environment_factory: str | None = option(
        None, "A class whose methods a sample can call, as file.py:Class."
    )


@dataclass
class ModelArguments:
    model_name_or_path: str | None = option(None, "The student: a hub name or a folder.")
    model_revision: str | None = option(None, "The student's branch, tag or commit.")
    dtype: OptionalDtype = option(None, "Both models' dtype: auto, float32, bfloat16 or float16.")
    attn_implementation: str | None = option(None, "Both models' attention, such as sdpa or eager.")
    use_peft: bool = option(False, "Train a LoRA adapter.")
    lora_r: PositiveInt = option(16, "LoRA's rank.")
    lora_alpha: PositiveInt = option(32, "LoRA's scale.")
    lora_dropout: float = option(0.05, "LoRA's dropout. Needs disable_dropout false.")
    lora_target_modules: list[str] | None = option(None, "The modules to adapt. Unset: all-linear.")
    lora_target_parameters: list[str] | None = option(None, "The parameters to adapt.")
    lora_modules_to_save: list[str] | None = option(None, "Modules to train in full.")
    lora_task_type: Annotated[str, OneOf("CAUSAL_LM")] = option(
        "CAUSAL_LM", "The adapter's task, which must be CAUSAL_LM."
    )
    use_rslora: bool = option(False, "Scale LoRA by the square root of its rank.")
    use_dora: bool = option(False, "Use weight-decomposed LoRA.")
    load_in_4bit: bool = option(False, "Quantise the student to 4 bits. Needs use_peft and bitsandbytes.")
    load_in_8bit: bool = option(False, "Quantise the student to 8 bits. Needs use_peft and bitsandbytes.")
    bnb_4bit_quant_type: Annotated[str, OneOf("nf4", "fp4")] = option("nf4", "nf4 or fp4.")
    bnb_4bit_quant_storage: str | None = option(None, "The dtype that holds the packed 4-bit weights.")
    use_bnb_nested_quant: bool = option(False, "Quantise the quantisation constants too.")

    def __post_init__(self) -> None:
        check_bounds(self)
        if self.load_in_4bit and self.load_in_8bit:
            raise ValueError("choose one of load_in_4bit and load_in_8bit")
        needs = {
            "use_peft": ("lora_", "use_rslora", "use_dora", "load_in_"),
            "load_in_4bit": ("bnb_", "use_bnb_"),
        }
        for switch, prefixes in needs.items():
            dependent = changed(
                self, [entry.name for entry in fields(self) if entry.name.startswith(prefixes)]
            )
            if dependent and not getattr(self, switch):
                raise ValueError(f"--{dependent[0]} needs --{switch}")

    def shared_options(self) -> dict[str, Any]:
        """The `from_pretrained` arguments of both models."""
        return {name: getattr(self, name) for name in changed(self, ["dtype", "attn_implementation"])}

    def student_options(self, compute_dtype: torch.dtype) -> dict[str, Any]:
        options = self.shared_options()
        if self.model_revision is not None:
            options["revision"] = self.model_revision
        if self.load_in_4bit or self.load_in_8bit:
            options["quantization_config"] = BitsAndBytesConfig(
                load_in_4bit=self.load_in_4bit,
                load_in_8bit=self.load_in_8bit,
                bnb_4bit_compute_dtype=compute_dtype if self.dtype in (None, "auto") else self.dtype,
                bnb_4bit_quant_type=self.bnb_4bit_quant_type,
                bnb_4bit_quant_storage=self.bnb_4bit_quant_storage,
                bnb_4bit_use_double_quant=self.use_bnb_nested_quant,
            ).to_dict()
        return options

    def peft_config(self) -> Any:
        if not self.use_peft:
            return None
        modules = self.lora_target_modules
        return import_peft("--use_peft").LoraConfig(
            task_type=self.lora_task_type,
            r=self.lora_r,
            lora_alpha=self.lora_alpha,
            lora_dropout=self.lora_dropout,
            target_modules="all-linear" if modules == ["all-linear"] else modules,
            target_parameters=self.lora_target_parameters,
            modules_to_save=self.lora_modules_to_save,
            use_rslora=self.use_rslora,
            use_dora=self.use_dora,
        )


def _quieten() -> None:
    """Bars for loading what is already on the disk. Those for downloads stay."""
    if sys.argv[1:2] and sys.argv[1] in ("train", "check", "derive", "eval", "export", "generate"):
        datasets.disable_progress_bars()
        transformers.logging.disable_progress_bar()
        if sys.stderr.isatty() and not os.environ.get("HF_HUB_DISABLE_PROGRESS_BARS"):
            huggingface_hub.utils.enable_progress_bars()


def _multiple(text: str) -> int | str:
    return text if text == "auto" else int(text)


class _Collect(argparse.Action):
    """Adds the values of a repeated flag to its list. Unlike argparse's `extend`, it drops the default."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        parser.lists[self.dest] = [*parser.lists.get(self.dest, ()), *values]
        setattr(namespace, self.dest, parser.lists[self.dest])


class _OnlyOne(argparse.Action):
    """For flags that people repeat to name several. A script may also repeat one to replace its own value."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        (earlier,) = parser.lists.get(self.dest, [values])
        if earlier != values:
            warnings.warn(f"--{self.dest} takes one value, so {values!r} replaces {earlier!r}", stacklevel=1)
        parser.lists[self.dest] = [values]
        setattr(namespace, self.dest, values)


class _Parser(HfArgumentParser):
    """Changes the flags whose dataclass fields cannot say all that they take."""

    lists: dict[str, list[Any]]
    """The values so far of each flag that takes several, or might seem to."""

    def parse_in_turn(self, *sources: list[str]) -> argparse.Namespace:
        """The values of all `sources` of flags. A later one replaces what an earlier one set, lists too."""
        namespace = argparse.Namespace()
        for flags in sources:
            self.lists = {}
            self.parse_args(flags, namespace)
        return namespace

    def add_argument(self, *names: str, **options: Any) -> Any:
        if options.get("nargs") == "+":
            options["action"] = _Collect
        elif names[0] in ("--dataset_name", "--teacher", "--teacher_model_name_or_path"):
            options["action"] = _OnlyOne
        if "--pad_to_multiple_of" in names:
            options["type"] = _multiple
        # transformers' default is false, which would hide a false that was typed.
        if "--do_train" in names:
            options["default"] = True
        return super().add_argument(*names, **options)


def parse(argv: Sequence[str], command: str, *classes: type) -> tuple[Any, ...]:
    """Returns one instance of each dataclass, from any `--config FILE` and then from the flags, which win."""
    program, description = f"gold {command}", summary(command)
    _quieten()
    parser = _Parser(
        classes,
        prog=program,
        description=description,
        usage="%(prog)s [--config FILE] [flags]",
        allow_abbrev=False,
    )
    finder = argparse.ArgumentParser(prog=program, add_help=False, allow_abbrev=False)
    for each in (parser, finder):
        each.add_argument(
            "--config",
            metavar="FILE",
            action="append",
            help="A YAML file of these flags. Later files and flags win.",
        )
    found, flags = finder.parse_known_args(argv)
    given: list[list[str]] = []
    for path in found.config or ():
        # Values go through the parser as flags, so both are converted and checked alike.
        settings, unset = read_config(path, classes)
        given = [
            flag for flag in given if flag[0].removeprefix("--").partition("=")[0] not in unset
        ] + settings
        parser.set_defaults(**unset)
    values = vars(parser.parse_in_turn(*given, flags))
    return tuple(
        cls(**{entry.name: values[entry.name] for entry in fields(cls) if entry.init}) for cls in classes
    )
