"""Loads the two models and their tokenizers from objects or names."""

import copy
import os
import warnings
from pathlib import Path
from typing import Any

import torch
from transformers import (
    set_seed,
)

from gold.config import GOLDConfig
from gold.models.loading import embedding_rows, hub_options, import_peft, is_name, load_model
from gold.models.precision.dtypes import compute_dtype
from gold.models.sharding.teacher import loading, only_first_process_loads
from gold.models.sharding.weights import is_sharded
from gold.tokens.vocabulary import Vocabulary, load_tokenizer, tokenizer_source


def _name_of(model: Any) -> str:
    return os.fspath(model) if is_name(model) else model.config.name_or_path


def _student_options(args: GOLDConfig) -> dict[str, Any]:
    return {"trust_remote_code": args.trust_remote_code, **_mapping(args, "model_init_kwargs")}


def _teacher_options(args: GOLDConfig) -> dict[str, Any]:
    revision = {"revision": args.teacher_model_revision} if args.teacher_model_revision else {}
    options = _mapping(args, "teacher_model_init_kwargs")
    if revision and options.get("revision", args.teacher_model_revision) != args.teacher_model_revision:
        raise ValueError("teacher_model_revision and teacher_model_init_kwargs name different revisions")
    return {"trust_remote_code": args.trust_remote_code, **options, **revision}


def _mapping(args: GOLDConfig, name: str) -> dict[str, Any]:
    options = getattr(args, name) or {}
    if not isinstance(options, dict):
        raise ValueError(f"{name} must be a dict or a JSON object, got {options!r}")
    return options


def choose_teacher(student: Any, teacher: Any, args: GOLDConfig) -> Any:
    """The teacher as an object or a name, or None for a copy of the student."""
    if student is None:
        raise ValueError("GOLDTrainer needs a student: pass a model or its name as `model`")
    named = args.teacher_model_name_or_path
    if is_name(teacher) and named not in (None, os.fspath(teacher)):
        raise ValueError(f"teacher_model is {teacher!r} but teacher_model_name_or_path is {named!r}")
    teacher = named if teacher is None else teacher
    for model, option in ((student, "model_init_kwargs"), (teacher, "teacher_model_init_kwargs")):
        if getattr(args, option) and not is_name(model):
            raise ValueError(f"{option} is set, but that model is not loaded from a name")
    if teacher is None and (args.teacher_model_revision or args.teacher_tokenizer_name_or_path):
        raise ValueError("the teacher's revision or tokenizer is set, but no teacher is given")
    return None if teacher is student and not is_name(student) else teacher


def student_tokenizer(student: Any, given: Any, args: GOLDConfig) -> Any:
    if given is None and not _name_of(student):
        raise ValueError("the student has no name to load a tokenizer from: pass processing_class")
    tokenizer = load_tokenizer(
        tokenizer_source(_name_of(student)) if given is None else given,
        **hub_options(_student_options(args)),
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
    if Path(source).is_file() or source.endswith((".jinja", ".j2")):
        return Path(source).read_text(encoding="utf-8-sig")
    if not (template := load_tokenizer(source).chat_template):
        raise ValueError(f"chat_template_path={source!r} has no chat template")
    return template


def teacher_tokenizer(student: Any, teacher: Any, student_tokenizer: Any, args: GOLDConfig) -> Any:
    if teacher is None:
        return student_tokenizer
    own = args.teacher_model_name_or_path or _name_of(teacher)
    if source := args.teacher_tokenizer_name_or_path or own:
        options = _teacher_options(args) if source == own else {"trust_remote_code": args.trust_remote_code}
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


def frozen_dtype(device: torch.device) -> torch.dtype | str:
    # Most CPUs have no fast half-precision products.
    return torch.float32 if device.type == "cpu" else "auto"


def load_models(
    student: Any, teacher: Any, peft_config: Any, args: GOLDConfig, weights: bool
) -> tuple[Any, Any]:
    """The trainable student, and the teacher in evaluation mode."""
    # Adapters and new heads are initialised before Trainer seeds anything.
    set_seed(args.seed)
    student_options = {"dtype": torch.float32, **_student_options(args)}
    teacher_dtype = "auto" if compute_dtype(args) else frozen_dtype(args.device)
    teacher_options = {"dtype": teacher_dtype, **_teacher_options(args)}
    if teacher is None and is_name(student):
        teacher, teacher_options = student, student_options
    if not is_name(teacher) and only_first_process_loads():
        raise ValueError("with fsdp_cpu_ram_efficient_loading a model object may be empty: name the teacher")
    student = load_model(student, "student", student_options, weights)
    if teacher is None and is_sharded(student):
        raise ValueError("a sharded student cannot be copied to be its own teacher: name the teacher")
    with loading(args):
        teacher = load_model(
            copy.deepcopy(student) if teacher is None else teacher, "teacher", teacher_options, weights
        )
    if peft_config is not None:
        student = _with_adapter(student, peft_config)
    _make_trainable(student, args)
    if args.disable_dropout:
        _disable_dropout(student)
    return student, teacher.eval()


def _make_trainable(student: Any, args: GOLDConfig) -> None:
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


def _with_adapter(student: Any, peft_config: Any) -> Any:
    peft = import_peft("peft_config")
    if isinstance(student, peft.PeftModel):
        raise ValueError("the student already has an adapter: drop peft_config, or merge the adapter first")
    return peft.get_peft_model(student, peft_config)


def _disable_dropout(model: torch.nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
        # Attention layers, among others, keep a bare rate and call the function.
        for name, value in vars(module).items():
            if "dropout" in name and isinstance(value, float):
                setattr(module, name, 0.0)


def check_fit(vocabulary: Vocabulary, width: int) -> None:
    """Refuses a tokenizer that can emit ids which the model does not have."""
    beyond = (id for id in range(width, len(vocabulary.core)) if vocabulary.core.token_bytes(id))
    needed = (id for id in (*vocabulary.stop_ids, vocabulary.tokenizer.pad_token_id or 0) if id >= width)
    if (id := next(beyond, None) or next(needed, None)) is not None:
        raise ValueError(
            f"the {vocabulary.role}'s tokenizer {vocabulary.tokenizer.name_or_path!r} uses id {id}, "
            f"but the model has only {width} ids. It is another model's, or the embeddings need resizing"
        )


def context_length(model: Any) -> int | None:
    """The most positions that the model can read. Rotary embeddings have no hard limit."""
    config = model.config.get_text_config()
    return (
        None if getattr(config, "rope_parameters", None) else getattr(config, "max_position_embeddings", None)
    )


def usable_length(max_length: int | None, sampled_tokens: int, *readers: Any) -> int | None:
    """`max_length`, lowered to what every model can read. It must leave room for a prompt."""
    length = min(filter(None, [max_length, *map(context_length, readers)]), default=None)
    if length is not None and sampled_tokens >= length:
        raise ValueError(
            f"max_completion_length={sampled_tokens} leaves no room for a prompt in {length} positions"
        )
    return length


def stop_ids(model: Any, width: int) -> list[int]:
    ids = model.generation_config.eos_token_id
    # Small models are often built from a config whose default EOS they do not have.
    return [id for id in ([ids] if isinstance(ids, int) else ids or []) if 0 <= id < width]
