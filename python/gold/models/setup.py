"""Finds and checks the tokenizers that the options ask for, and makes the student trainable."""

import copy
import math
import os
import random
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import torch
from torch.nn.functional import cross_entropy
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from gold import disk
from gold.models.loading import (
    base_of,
    embedding_rows,
    hub_options,
    import_peft,
    is_name,
    sharing_copy,
)
from gold.models.objects import check_has_not_grown, is_frozen_by_a_merged_adapter
from gold.models.origin import identify_base, origin_of, set_origin, trained_tokenizer
from gold.models.precision.check import allow_float32
from gold.models.precision.weights import widen_trained_weights
from gold.models.sharding import is_sharded
from gold.models.vision import freeze_vision_tower
from gold.options.models import ModelOptions
from gold.tokens.adapters import without_adapter
from gold.tokens.vocabulary import load_tokenizer
from gold.types import ModelSource

if TYPE_CHECKING:
    from peft import PeftConfig

# Whether a tokenizer is the one that a model's embeddings were trained with.


_PLAIN_TEXT = (
    "The weather was fine in the morning, so we went for a walk along the river. On the way back it began "
    "to rain, and we had to wait under a bridge. When we got home, my sister made a pot of tea, and we sat "
    "by the window and talked about what we would do the next day."
)
_WRITTEN_TOKENS = 16
# As shares of a uniform guess's entropy, and of the loss on the same tokens in a random order.
_ENTROPY_OF_A_TRAINED_MODEL = 0.4
_LOSS_OF_A_READER = 0.9


def check_against_own(
    tokenizer: PreTrainedTokenizerBase, name: str, options: dict[str, Any], role: str, option: str
) -> None:
    """Refuses a `tokenizer` whose ids mean something else in the one that is saved with the model `name`.

    It may have more tokens, and other special ones, as a chat model's has beside its base's.
    """
    try:
        own = load_tokenizer(name, **options)
    except (OSError, ValueError):
        return
    if not (hasattr(own, "backend_tokenizer") and hasattr(tokenizer, "backend_tokenizer")):
        return
    added = own.added_tokens_decoder.keys() | tokenizer.added_tokens_decoder.keys()
    given = {id: token for token, id in tokenizer.get_vocab().items()}
    differing = {
        id: token
        for token, id in own.get_vocab().items()
        if id not in added and given.get(id, token) != token
    }
    if differing:
        id = min(differing)
        raise ValueError(
            f"{option} is not the tokenizer of the {role} {name!r}: {len(differing):,} ids differ, and the "
            f"model reads id {id} as {differing[id]!r}, not {given[id]!r}. Leave it out, since gold needs no "
            "shared tokenizer. To change a model's tokenizer, use `gold derive --tokenizer`"
        )


def check_nameless_teacher(teacher: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> None:
    """Refuses the student's `tokenizer` for a teacher that has learnt some language but cannot read it."""
    can_run = not is_sharded(teacher) and hasattr(tokenizer, "backend_tokenizer")
    can_read = _can_read(teacher, tokenizer) if can_run else None
    if can_read is None:
        warnings.warn(
            "the teacher has no name, so it is taken to share the student's tokenizer. Its predictions "
            "cannot confirm that. If it does not, set teacher_tokenizer_name_or_path",
            stacklevel=3,
        )
    elif not can_read:
        raise ValueError(
            "the teacher has no name to load a tokenizer from, and in the student's tokenizer it predicts "
            "plain English no better than shuffled tokens: set teacher_tokenizer_name_or_path"
        )


@torch.no_grad()
def _can_read(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> bool | None:
    """Whether the order of a text's tokens helps the model. None if it is too little trained to tell."""
    ids = tokenizer(_PLAIN_TEXT)["input_ids"]
    ids = ids[: getattr(model.config.get_text_config(), "max_position_embeddings", len(ids))]
    shuffled = ids[:1] + random.Random(0).sample(ids[1:], len(ids) - 1)
    if max(ids) >= model.get_input_embeddings().num_embeddings:
        return False

    def logits(tokens: list[int]) -> torch.Tensor:
        inputs = torch.tensor([tokens], device=model.device)
        output = model(input_ids=inputs, attention_mask=torch.ones_like(inputs), use_cache=False)
        return output.logits[0, -len(tokens) :].float().cpu()

    def loss(tokens: list[int]) -> float:
        return float(cross_entropy(logits(tokens)[:-1], torch.tensor(tokens[1:])))

    if loss(ids) < _LOSS_OF_A_READER * loss(shuffled):
        return True
    # A trained model is sure of the text that it writes itself, whatever its tokenizer.
    written, entropy = ids[:1], 0.0
    for _ in range(min(_WRITTEN_TOKENS, len(ids) - 1)):
        last = logits(written)[-1]
        entropy += float(torch.special.entr(last.softmax(-1)).sum()) / math.log(len(last))
        written.append(int(last.argmax()))
    return False if entropy < _ENTROPY_OF_A_TRAINED_MODEL * (len(written) - 1) else None


# Finds the tokenizers that the options ask for, and makes the student trainable.


def _name_of(model: ModelSource) -> str:
    return os.fspath(model) if is_name(model) else model.config.name_or_path


def choose_teacher(
    student: ModelSource, teacher: ModelSource | None, args: ModelOptions, has_store: bool
) -> Any:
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


def student_tokenizer(student: ModelSource, given: object, args: ModelOptions) -> PreTrainedTokenizerBase:
    """The tokenizer with the options' changes. It is a copy of one that the user has `given`."""
    own, hub = _name_of(student), hub_options(args.student_options)
    if given is None:
        given = trained_tokenizer(student)
    if given is None and not own:
        raise ValueError("the student has no name to load a tokenizer from: pass processing_class")
    tokenizer = load_tokenizer(own if given is None else given, **hub)
    if given is None and not is_name(student):
        check_has_not_grown(student, tokenizer, "student", "Pass their tokenizer as processing_class")
    if given is not None and not is_name(given):
        tokenizer = copy.deepcopy(tokenizer)
    # An adapter that is passed as an object has only its base's name, and may bring embeddings of its own.
    has_new_embeddings = not is_name(student) and hasattr(student.get_input_embeddings(), "modules_to_save")
    if given not in (None, trained_tokenizer(student)) and own and not has_new_embeddings:
        check_against_own(tokenizer, own, hub, "student", "processing_class")
    for name in ("eos_token", "pad_token"):
        token = getattr(args, name)
        if token is not None:
            if token not in tokenizer.get_vocab():
                raise ValueError(f"{name}={token!r} is not a token of the student's tokenizer")
            setattr(tokenizer, name, token)
    if args.chat_template_path is not None:
        tokenizer.chat_template = _read_template(args.chat_template_path)
    return tokenizer


def _read_template(source: str) -> str:
    source = os.path.expanduser(source)
    if Path(source).is_file() or source.endswith((".jinja", ".j2")):
        return disk.read_text(Path(source))
    template = load_tokenizer(source).chat_template
    if not template:
        raise ValueError(f"chat_template_path={source!r} has no chat template")
    return template


def teacher_tokenizer(
    student: ModelSource,
    teacher: ModelSource | None,
    student_tokenizer: PreTrainedTokenizerBase,
    args: ModelOptions,
) -> Any:
    if teacher is None:
        return student_tokenizer
    trained = trained_tokenizer(teacher)
    if trained is not None and not (args.teacher_tokenizer_name_or_path or args.teacher_model_name_or_path):
        return copy.deepcopy(trained)
    own = str(args.teacher_model_name_or_path or _name_of(teacher))
    hub = hub_options(args.teacher_options)
    source = args.teacher_tokenizer_name_or_path or own
    if source:
        options = hub if source == own else {"trust_remote_code": args.trust_remote_code}
        tokenizer = load_tokenizer(source, **options)
        if _name_of(teacher) not in ("", source):
            option = "teacher_tokenizer_name_or_path" if source != own else f"the tokenizer of {source!r}"
            check_against_own(tokenizer, _name_of(teacher), hub, "teacher", option)
        elif not (args.teacher_tokenizer_name_or_path or is_name(teacher)):
            check_has_not_grown(teacher, tokenizer, "teacher", "Set teacher_tokenizer_name_or_path")
        return tokenizer
    if is_name(student) or embedding_rows(student) != embedding_rows(teacher):
        raise ValueError(
            "the teacher has no name to load a tokenizer from: set teacher_tokenizer_name_or_path"
        )
    check_nameless_teacher(sharing_copy(teacher, ()).eval(), student_tokenizer)
    return student_tokenizer


def frozen_dtype(device: torch.device, model: ModelSource, options: dict[str, Any]) -> torch.dtype | str:
    """The dtype to load the named `model` in, if it is only read and there is no mixed precision."""
    # Most CPUs have no fast half-precision products.
    if device.type == "cpu":
        return torch.float32
    if (
        device.type == "cuda"
        and is_name(model)
        and not torch.cuda.is_bf16_supported(including_emulation=False)
    ):
        name, hub = without_adapter(model, hub_options(options))
        config = PreTrainedConfig.get_config_dict(name, **hub)[0]
        # A GPU such as a T4 only emulates it, which is slower than float32. float16 could overflow.
        if "bfloat16" in (config.get("dtype"), config.get("torch_dtype")):
            return torch.float32
    return "auto"


def student_options(args: ModelOptions) -> dict[str, Any]:
    return {"dtype": torch.float32, **args.student_options}


def make_trainable(
    student: PreTrainedModel, peft_config: "PeftConfig | None", args: ModelOptions, use_vision: bool
) -> Any:
    """The student as it is trained: with its adapter, and with what learns in float32."""
    if peft_config is not None or hasattr(student, "active_peft_config"):
        # Before a new adapter, since some kinds rewrite their base as they start.
        set_origin(base_of(student), identify_base(student))
    if peft_config is not None:
        peft = import_peft("peft_config")
        with warnings.catch_warnings():
            # peft mends this itself, for GPT-2's transposed layers.
            warnings.filterwarnings("ignore", "fan_in_fan_out is set to")
            student = peft.get_peft_model(student, copy.deepcopy(peft_config))
    adapter = getattr(student, "active_peft_config", None)
    if adapter is not None:
        adapter.revision = origin_of(student).revision or adapter.revision
    if not _is_trainable(student):
        raise ValueError("the student has no trainable weight. Load an adapter with is_trainable=True")
    if adapter is None and is_frozen_by_a_merged_adapter(student):
        raise ValueError(
            "the adapter that was merged into the student has left all its layers frozen. Call "
            "requires_grad_(True) on it, or give it a new adapter with peft_config"
        )
    if use_vision and args.freeze_vision_tower and hasattr(student.config, "vision_config"):
        freeze_vision_tower(student)
        if not _is_trainable(student):
            raise ValueError("only the student's vision tower would train. Set freeze_vision_tower=False")
    widen_trained_weights(student, args)
    allow_float32(student, args)
    if args.gradient_checkpointing and getattr(adapter, "peft_type", None) == "PREFIX_TUNING":
        raise ValueError("prefix tuning uses the cache, so it needs gradient_checkpointing=False")
    if args.disable_dropout:
        _disable_dropout(student)
    else:
        _restore_dropout(student)
    return student


def _is_trainable(model: torch.nn.Module) -> bool:
    return any(weight.requires_grad for weight in model.parameters())


_DROPOUT_RATES: WeakKeyDictionary[torch.nn.Module, dict[str, float]] = WeakKeyDictionary()


def _disable_dropout(model: torch.nn.Module) -> None:
    for module in model.modules():
        # Attention layers, among others, keep a bare rate and call the function.
        names = [name for name in vars(module) if "dropout" in name]
        for name in ["p"] if isinstance(module, torch.nn.Dropout) else names:
            rate = getattr(module, name)
            if isinstance(rate, float) and rate:
                _DROPOUT_RATES.setdefault(module, {})[name] = rate
                setattr(module, name, 0.0)


def _restore_dropout(model: torch.nn.Module) -> None:
    """For a student that an earlier trainer has had."""
    for module in model.modules():
        for name, rate in _DROPOUT_RATES.pop(module, {}).items():
            setattr(module, name, getattr(module, name) or rate)
