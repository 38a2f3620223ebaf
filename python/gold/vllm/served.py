"""Finds out what a server runs, and refuses one that cannot take the student's weights."""

import re
import warnings
from collections import defaultdict
from typing import Any, NamedTuple

import torch
from transformers import AutoConfig

from gold.vllm.client import Client
from gold.vllm.weights import WeightExporter

_ARCHITECTURE = (
    *("model_type", "intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim"),
    *(
        "hidden_act",
        "rope_parameters",
        "sliding_window",
        "attention_bias",
        "num_experts",
        "num_local_experts",
    ),
    "quantization_config",
)
_PROBE = "Hugging Face distils 204 apples.\n"


class Served(NamedTuple):
    config: dict[str, Any]
    """vLLM's whole configuration."""
    has_own_head: bool

    @property
    def context(self) -> int:
        return self.config["model_config"]["max_model_len"]

    @property
    def dtype(self) -> torch.dtype:
        return getattr(torch, self.config["model_config"]["dtype"].removeprefix("torch."))

    @property
    def logprobs_mode(self) -> str:
        return self.config["model_config"]["logprobs_mode"]


def inspect_server(client: Client, checkpoint: WeightExporter) -> Served:
    """Waits for the server to start. It is only read from, so a refusal leaves it as it was."""
    client.get("/health")
    config = client.get("/server_info?config_format=json")["vllm_config"]
    client.get("/weight_info")
    names = list(client.post("/weight_checker", {"action": "checksum"})["checksums"])
    layout = client.post("/collective_rpc", {"method": "get_model_inspection"})["results"][0]
    served = Served(config, has_own_head=any(re.search(r"\b(lm_head|embed_out)\.", name) for name in names))
    student, model = checkpoint.config.get_text_config(), config["model_config"]
    found = {
        "vocab_size": set(map(int, re.findall(r"\borg_vocab_size=(\d+)", layout))),
        "num_hidden_layers": _depths(names),
    }
    differences = [
        f"its {name} is {max(sizes)}, and the student's is {getattr(student, name)}"
        for name, sizes in found.items()
        if sizes and hasattr(student, name) and getattr(student, name) not in sizes
    ]
    widths = set(map(int, re.findall(r"\bembedding_dim=(\d+)", layout)))
    if widths and checkpoint.embedding_width not in widths:
        differences.append(f"its embeddings are {max(widths)} wide, not {checkpoint.embedding_width}")
    if differences := differences or _config_differences(model, student):
        raise ValueError(
            f"{client.name} serves another model, {model['model']!r}: {differences[0]}. Serve the student"
        )
    if not (checkpoint.is_tied or served.has_own_head):
        raise ValueError(
            f"{client.name} ties the head to the embeddings, but the student trains them apart. Serve a "
            "copy of the model that was saved untied, or use vllm_mode='colocate'"
        )
    if not served.logprobs_mode.endswith("_logprobs"):
        raise ValueError(f"{client.name} returns logits: restart it without --logprobs-mode")
    if served.dtype != torch.float32 and "head_dtype" not in (model["hf_overrides"] or {}):
        warnings.warn(
            f"{client.name} rounds its logits to half precision, which spoils the samples of some models. "
            """Start it with --hf-overrides '{"head_dtype": "float32"}\'""",
            stacklevel=2,
        )
    return served


def check_tokenizer(client: Client, tokenizer: Any) -> None:
    """The server spells tokens with its own tokenizer when it follows a pattern."""
    served = client.post("/tokenize", {"prompt": _PROBE, "add_special_tokens": False})["tokens"]
    if served != tokenizer(_PROBE, add_special_tokens=False)["input_ids"]:
        raise ValueError(
            f"vllm_structured_outputs_regex needs the student's tokenizer, but {client.name} has another"
        )


def _depths(names: list[str]) -> set[int]:
    """The length of each stack of layers."""
    stacks = defaultdict(set)
    for name in names:
        if match := re.match(r"(\D*)\.(\d+)\.", name.rpartition(":")[2]):
            stacks[match[1]].add(match[2])
    return set(map(len, stacks.values()))


def _config_differences(model: dict[str, Any], student: Any) -> list[str]:
    """A server does not publish its model's config, but this machine usually has a copy."""
    try:
        config = AutoConfig.from_pretrained(
            model["hf_config_path"] or model["model"],
            revision=model["revision"],
            local_files_only=True,
            trust_remote_code=False,
        ).get_text_config()
    except (OSError, ValueError):
        return []
    overrides = model["hf_overrides"] if isinstance(model["hf_overrides"], dict) else {}
    pairs = {
        name: (overrides.get(name, getattr(config, name, None)), getattr(student, name, None))
        for name in _ARCHITECTURE
    }
    return [
        f"its {name} is {served!r}, and the student's is {own!r}"
        for name, (served, own) in pairs.items()
        if served != own
    ]
