"""Finds the tokenizers that the options ask for, and makes the student trainable."""

import os
import warnings
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedConfig

from gold.models.loading import embedding_rows, hub_options, import_peft, is_name
from gold.models.vision import freeze_vision_tower
from gold.options.models import ModelOptions
from gold.tokens.vocabulary import adapter_base, load_tokenizer, tokenizer_source


def _name_of(model: Any) -> str:
    return os.fspath(model) if is_name(model) else model.config.name_or_path


def choose_teacher(student: Any, teacher: Any, args: ModelOptions, has_store: bool) -> Any:
    """The teacher as an object or a name, or None for a server's, a store's or a copy of the student."""
    if student is None:
        raise ValueError("GOLDTrainer needs a student: pass a model or its name as `model`")
    named = args.teacher_model_name_or_path
    if is_name(teacher) and named not in (None, os.fspath(teacher)):
        raise ValueError(f"teacher_model is {teacher!r} but teacher_model_name_or_path is {named!r}")
    teacher = named if teacher is None else teacher
    if (
        is_name(teacher)
        and Path(teacher).expanduser().is_dir()
        and Path(teacher).expanduser().resolve() == Path(args.output_dir).resolve()
    ):
        raise ValueError(f"output_dir is the teacher's folder, {teacher}: the student would take its place")
    for model, option in ((student, "model_init_kwargs"), (teacher, "teacher_model_init_kwargs")):
        if getattr(args, option) and not is_name(model):
            raise ValueError(f"{option} is set, but that model is not loaded from a name")
    is_elsewhere = has_store or args.teacher_model_server_url
    if teacher is None and (
        args.teacher_model_revision or (args.teacher_tokenizer_name_or_path and not is_elsewhere)
    ):
        raise ValueError("the teacher's revision or tokenizer is set, but no teacher is given")
    return None if teacher is student and not is_name(student) else teacher


def student_tokenizer(student: Any, given: Any, args: ModelOptions) -> Any:
    if given is None and not _name_of(student):
        raise ValueError("the student has no name to load a tokenizer from: pass processing_class")
    tokenizer = load_tokenizer(
        tokenizer_source(_name_of(student)) if given is None else given,
        **hub_options(args.student_options),
    )
    for name in ("eos_token", "pad_token"):
        if (token := getattr(args, name)) is not None:
            if token not in tokenizer.get_vocab():
                raise ValueError(f"{name}={token!r} is not a token of the student's tokenizer")
            setattr(tokenizer, name, token)
    if args.chat_template_path is not None:
        tokenizer.chat_template = _read_template(args.chat_template_path)
    return tokenizer


def _read_template(source: str) -> str:
    source = os.path.expanduser(source)
    if Path(source).is_file() or source.endswith((".jinja", ".j2")):
        return Path(source).read_text(encoding="utf-8-sig")
    if not (template := load_tokenizer(source).chat_template):
        raise ValueError(f"chat_template_path={source!r} has no chat template")
    return template


def teacher_tokenizer(student: Any, teacher: Any, student_tokenizer: Any, args: ModelOptions) -> Any:
    if teacher is None:
        return student_tokenizer
    own = str(args.teacher_model_name_or_path or _name_of(teacher))
    if source := args.teacher_tokenizer_name_or_path or own:
        options = args.teacher_options if source == own else {"trust_remote_code": args.trust_remote_code}
        return load_tokenizer(tokenizer_source(source), **hub_options(options))
    if is_name(student) or embedding_rows(student) != embedding_rows(teacher):
        raise ValueError(
            "the teacher has no name to load a tokenizer from: set teacher_tokenizer_name_or_path"
        )
    warnings.warn(
        "the teacher has no name, so it is taken to share the student's tokenizer. "
        "If it does not, set teacher_tokenizer_name_or_path",
        stacklevel=2,
    )
    return student_tokenizer


def frozen_dtype(device: torch.device, model: Any, options: dict[str, Any]) -> torch.dtype | str:
    """The dtype to load the named `model` in, if it is only read and there is no mixed precision."""
    # Most CPUs have no fast half-precision products.
    if device.type == "cpu":
        return torch.float32
    if (
        device.type == "cuda"
        and is_name(model)
        and not torch.cuda.is_bf16_supported(including_emulation=False)
    ):
        name = os.path.expanduser(model)
        config = PreTrainedConfig.get_config_dict(adapter_base(name) or name, **hub_options(options))[0]
        # A GPU such as a T4 only emulates it, which is slower than float32. float16 could overflow.
        if "bfloat16" in (config.get("dtype"), config.get("torch_dtype")):
            return torch.float32
    return "auto"


def student_options(args: ModelOptions) -> dict[str, Any]:
    return {"dtype": torch.float32, **args.student_options}


def make_trainable(student: Any, peft_config: Any, args: ModelOptions, sees: bool) -> Any:
    if peft_config is not None:
        peft = import_peft("peft_config")
        if isinstance(student, peft.PeftModel):
            raise ValueError(
                "the student already has an adapter: drop peft_config, or merge the adapter first"
            )
        with warnings.catch_warnings():
            # peft mends this itself, for GPT-2's transposed layers.
            warnings.filterwarnings("ignore", "fan_in_fan_out is set to")
            student = peft.get_peft_model(student, peft_config)
    if sees and args.freeze_vision_tower and hasattr(student.config, "vision_config"):
        freeze_vision_tower(student)
    dtypes = {weight.dtype for weight in student.parameters() if weight.requires_grad}
    if not dtypes:
        raise ValueError("the student has no trainable weight. Load an adapter with is_trainable=True")
    if torch.float16 in dtypes:
        warnings.warn("the student's float16 weights would overflow in training; using float32", stacklevel=2)
        student.float()
    elif torch.bfloat16 in dtypes and args.learning_rate < 1e-5:
        warnings.warn(
            f"most steps of size {args.learning_rate} are lost in the student's bfloat16 weights. "
            "Load it in float32, and use bf16=True for speed",
            stacklevel=2,
        )
    adapter = getattr(student, "active_peft_config", None)
    if args.gradient_checkpointing and getattr(adapter, "peft_type", None) == "PREFIX_TUNING":
        raise ValueError("prefix tuning uses the cache, so it needs gradient_checkpointing=False")
    if args.disable_dropout:
        _disable_dropout(student)
    return student


def _disable_dropout(model: torch.nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
        # Attention layers, among others, keep a bare rate and call the function.
        for name, value in vars(module).items():
            if "dropout" in name and isinstance(value, float):
                setattr(module, name, 0.0)
