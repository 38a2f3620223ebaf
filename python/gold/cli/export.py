"""`gold export`: a student as plain weights, with any adapter merged in."""

import json
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import torch
from transformers import PreTrainedModel

from gold.cli.arguments import parse
from gold.models.derived import copy_derivation
from gold.models.loading import load_model, untie_head
from gold.models.profile import Profile, generation_defaults
from gold.models.saving import copy_processor, make_weights_readable, ready_to_serve, save_processor
from gold.options.fields import (
    OneOf,
    check_bounds,
    option,
)
from gold.tokens.adapters import find_file
from gold.tokens.chat import RAW_MARK
from gold.tokens.vocabulary import Vocabulary, load_tokenizer
from gold.training.run import hub, record


@dataclass
class ExportArguments:
    model: str | None = option(None, "A student, an adapter or a checkpoint: a folder or a hub name.")
    output_dir: str | None = option(None, "A new or empty folder.")
    dtype: Annotated[str, OneOf("float32", "bfloat16", "float16")] = option(
        "float32", "Of the saved weights: float32, bfloat16 or float16."
    )
    trust_remote_code: bool = option(False, "Let the model and its tokenizer run their own code.")

    def __post_init__(self) -> None:
        check_bounds(self)
        for name in ("model", "output_dir"):
            if getattr(self, name) is None:
                raise ValueError(f"--{name} is required")


def main(argv: Sequence[str]) -> None:
    (args,) = parse(argv, "export", ExportArguments)
    target = Path(args.output_dir).expanduser()
    if target.is_file() or any(target.glob("*")):
        raise ValueError(f"{target} is not empty. Choose another output_dir")
    options = {"trust_remote_code": args.trust_remote_code}
    tokenizer = load_tokenizer(args.model, **options)
    model = load_model(args.model, "model", {"dtype": torch.float32, **options}, use_vision=True).eval()
    if hasattr(model, "peft_config"):
        model = _merged(model, tokenizer("One, two, three, four", return_tensors="pt")["input_ids"])
    if find_file(args.model, "generation_config.json", {}):
        model.generation_config = generation_defaults(args.model, {})
    template = find_file(args.model, "chat_template.jinja", {})
    is_raw = template is not None and template.read_bytes().startswith(RAW_MARK.encode())
    vocabulary = Vocabulary("model", tokenizer, Profile.of(model).stop_ids, None, not is_raw)
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch, ready_to_serve(model, vocabulary):
        staged = Path(scratch, "model")
        if not all(weight.isfinite().all() for weight in model.to(getattr(torch, args.dtype)).parameters()):
            raise ValueError(f"some weights are not finite in {args.dtype}. Try --dtype float32")
        model.save_pretrained(staged)
        tokenizer.save_pretrained(staged)
        # The base's files first, for an adapter that was trained on text and has none of its own.
        save_processor(model, vocabulary, staged)
        copy_processor(args.model, {}, staged)
        copy_derivation(args.model, staged)
        _add_older_names(staged / "config.json")
        make_weights_readable(staged)
        run = record.copy_record(args.model, staged)
        if run:
            hub.write_card(staged / "README.md", run, model, vocabulary)
            if card := find_file(args.model, "README.md", {}):
                # The scores were measured in float32, and rounding may change them.
                hub.keep_edits(card, staged / "README.md", keeps_scores=args.dtype == "float32")
        shutil.copytree(staged, target, copy_function=shutil.move, dirs_exist_ok=True)
    print(f"Saved plain weights to {args.output_dir}")


def _add_older_names(path: Path) -> None:
    """llama.cpp's converter knows GPT-NeoX's rotary share only by its older name."""
    config = json.loads(path.read_bytes())
    if config["model_type"] == "gpt_neox":
        config["rotary_pct"] = config["rope_parameters"].get("partial_rotary_factor", 1.0)
        path.write_text(json.dumps(config, indent=2))


@torch.no_grad()
def _merged(model: PreTrainedModel, ids: torch.Tensor) -> Any:
    kind, base = model.active_peft_config.peft_type.value, model.get_base_model()
    if model.active_peft_config.is_prompt_learning or not hasattr(model, "merge_and_unload"):
        raise ValueError(f"a {kind} adapter changes no weights, so it cannot be merged")
    ends = base.get_input_embeddings(), base.get_output_embeddings()
    # An adapter on the head or on the embeddings would otherwise be added to both.
    if any(hasattr(end, "base_layer") or hasattr(end, "modules_to_save") for end in ends):
        untie_head(base)
    before = model(input_ids=ids).logits.softmax(-1)
    try:
        merged = model.merge_and_unload(safe_merge=True)
    except RuntimeError as error:
        raise ValueError(f"this {kind} adapter cannot be merged: {error}") from error
    if merged.get_output_embeddings().weight is merged.get_input_embeddings().weight:
        # `ensure_weight_tying` keeps them one weight. It is saved once, so loading must tie them again.
        merged.config.tie_word_embeddings = merged.config.get_text_config().tie_word_embeddings = True
    change = (merged(input_ids=ids).logits.softmax(-1) - before).abs().sum(-1).max()
    if change > 0.02:
        raise ValueError(f"merging this {kind} adapter would move {change / 2:.1%} of a token's probability")
    return merged
