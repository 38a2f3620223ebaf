"""Refuses an adapter that would not be saved as it was trained, or not be loaded onto the same base."""

import warnings
from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING, Any

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from gold.models.loading import hub_options, import_peft, is_adapter_layer
from gold.models.objects import is_tied_as_saved
from gold.models.origin import files_fingerprint, identify_base, origin_of
from gold.tokens.vocabulary import load_tokenizer

if TYPE_CHECKING:
    from peft import PeftConfig

# peft saves an adapter of any other name into a subfolder, where no loader looks.
_NAME = "default"


def check_adapter(student: PreTrainedModel, peft_config: "PeftConfig | None", is_strict: bool) -> None:
    """Checks the student's own adapter, or the one that `peft_config` will add.

    Without `is_strict`, what TRL's trainers allow only draws a warning.
    """
    layers = list(filter(is_adapter_layer, student.modules()))
    if hasattr(student, "active_peft_config"):
        if peft_config is not None:
            raise ValueError(
                "the student already has an adapter: drop peft_config, or merge the adapter first"
            )
        refuse_unloaded_adapter(student)
        if any(getattr(layer, "merged", False) for layer in layers):
            raise ValueError("the student's adapter is merged, and so cannot learn. Call unmerge_adapter()")
        faults = saving_faults(student)
    elif layers:
        raise ValueError(
            "the student has an adapter's layers in it, from add_adapter, from_pretrained or an earlier "
            "trainer's peft_config. For a new adapter, load the base again. To train that one further, pass "
            "its folder or its PeftModel, such as trainer.model"
        )
    elif peft_config:
        faults = [
            *_unknown_layers(student, peft_config),
            *_unsaved_base(student),
            *_unrepeatable_start(peft_config),
        ]
    else:
        return
    report_faults(faults, is_strict)


def refuse_unloaded_adapter(student: Any) -> None:
    """`merge_and_unload` takes the layers out of a `PeftModel`, which would then save an empty adapter."""
    can_be_unloaded = hasattr(student, "active_peft_config") and hasattr(student, "merge_and_unload")
    if can_be_unloaded and not any(map(is_adapter_layer, student.modules())):
        raise ValueError(
            "the student's adapter has been unloaded, so its PeftModel is empty. Use the model that "
            "merge_and_unload() returned. To save that one, assign it to trainer.model first"
        )


def has_trained_lora(student: Any) -> bool:
    """LoRA's second matrix starts at zero, unless the adapter was given another start."""
    config = getattr(student, "active_peft_config", None)
    if getattr(config, "init_lora_weights", None) not in (True, "gaussian"):
        return False
    weights = (weight for name, weight in student.named_parameters() if "lora_B" in name)
    return any(weight.any() for weight in weights if not weight.is_meta)


def report_faults(faults: list[str], is_strict: bool) -> None:
    for fault in faults:
        if is_strict:
            raise ValueError(fault)
        warnings.warn(fault, stacklevel=2)


def saving_faults(student: PreTrainedModel) -> list[str]:
    """Returns the reasons why the adapter of a `PeftModel`, saved alone, would load as another model."""
    return [
        *_other_names(student),
        *unsaved_weights(student, student.active_adapters[0]),
        *_unsaved_base(student),
        *_unrepeatable_start(student.active_peft_config),
    ]


def frozen_new_tokens(
    student: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, taught: Collection[int]
) -> Iterator[str]:
    """Yields a fault if the user has added one of the `taught` ids, and its row of the head is frozen."""
    head, origin = student.get_output_embeddings(), origin_of(student)
    if head is None or not student.config.name_or_path:
        return
    trained = [name for name, weight in head.named_parameters() if weight.requires_grad]
    if any("trainable_tokens" not in name for name in trained):
        return
    try:
        own = load_tokenizer(
            origin.adapter_folder or student.config.name_or_path, **hub_options(origin.options)
        )
    except (OSError, ValueError):
        return
    # For a folder that has no tokenizer, transformers may make up an empty one.
    known = own.get_vocab() if 2 * len(own) > len(tokenizer) else tokenizer.get_vocab()
    new = {id: token for token, id in tokenizer.get_added_vocab().items() if token not in known}
    rows = {id for part in head.modules() for id in vars(part).get("token_indices", {}).get(_NAME, ())}
    frozen = [token for id, token in new.items() if id in taught and id not in rows]
    if frozen:
        ends = student.get_input_embeddings(), head
        names = [name.rpartition(".")[2] for name, layer in student.named_modules() if layer in ends]
        is_tied = getattr(student.config.get_text_config(), "tie_word_embeddings", False)
        indices = sorted(new) if is_tied else dict.fromkeys(names, sorted(new))
        yield (
            f"the adapter leaves the head's rows for the new tokens {frozen!r:.200} frozen, so the student "
            f"could never learn to write them. Give it trainable_token_indices={indices!r:.300}"
        )


def expert_names(student: PreTrainedModel) -> set[str]:
    """The names by which peft finds a mixture's experts, though they are one weight and no layers."""
    is_mixture = any("experts" in name and weight.ndim == 3 for name, weight in student.named_parameters())
    return {"gate_proj", "up_proj", "down_proj", "w1", "w2", "w3"} if is_mixture else set()


def _unrepeatable_start(peft_config: "PeftConfig") -> Iterator[str]:
    """These change the base by chance or by data, which loading the adapter cannot repeat."""
    start = str(getattr(peft_config, "init_lora_weights", None))
    if start.startswith(("pissa_niter", "corda", "lora_ga")):
        yield (
            f"init_lora_weights={start!r} changes the base in a way that cannot be repeated, so the saved "
            "adapter would be loaded onto other weights. Use 'pissa', 'olora' or the default"
        )


def _other_names(student: PreTrainedModel) -> Iterator[str]:
    if student.active_adapters != [_NAME]:
        yield (
            f"the student's active adapter is {student.active_adapters}, but a saved student is the one "
            f"named {_NAME!r}. Load it with no adapter_name"
        )


def unsaved_weights(student: PreTrainedModel, adapter_name: str) -> Iterator[str]:
    """Yields a fault if the student trains weights that the adapter with that name is saved without."""
    trained = {name: weight for name, weight in student.named_parameters() if weight.requires_grad}
    outside = {name: weight for name, weight in trained.items() if adapter_name not in name.split(".")}
    if not outside:
        return
    # peft also saves some of the base's own weights, such as biases and embeddings that have grown.
    weights = student.state_dict(keep_vars=True)
    saved = import_peft("an adapter").get_peft_model_state_dict(student, weights, adapter_name)
    kept = {id(weight) for weight in saved.values()}
    lost = [name for name, weight in outside.items() if id(weight) not in kept]
    if lost:
        yield (
            f"{len(lost)} weights outside the adapter would be trained but not saved, such as {lost[0]}. "
            "Freeze them, or name their layers in modules_to_save"
        )


def _unknown_layers(student: PreTrainedModel, peft_config: "PeftConfig") -> Iterator[str]:
    """peft passes over a name that no layer has, so Llama's names would adapt only half of Phi's layers."""
    layers = dict(student.named_modules())
    known = sorted({name.rpartition(".")[2] for name, layer in layers.items() if hasattr(layer, "weight")})
    for option in ("target_modules", "modules_to_save"):
        names = getattr(peft_config, option, None)
        found = {*layers, *expert_names(student)} if option == "target_modules" else set(layers)
        if names and not isinstance(names, str):
            unknown = sorted(name for name in names if not any(each.endswith(name) for each in found))
            if unknown:
                yield f"the student has no layers {unknown}, which {option} names. It has {known}"


def _unsaved_base(student: PreTrainedModel) -> Iterator[str]:
    if not origin_of(student).is_users:
        return
    origin = identify_base(student)
    if not origin.name:
        warnings.warn(
            "the student has no name, so its adapter is saved without a base to load it onto. Save the base "
            "with save_pretrained, and start from that folder",
            stacklevel=2,
        )
    if origin.fingerprint != files_fingerprint(origin.folder) or not is_tied_as_saved(student):
        yield (
            f"the student's weights were changed after they were loaded from {origin.name!r}, so its adapter "
            "would be loaded onto other ones. Save it with save_pretrained, and start from that folder"
        )
