"""A tiny random model of nearly any architecture."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

SIZES = {
    "vocab_size": 720,
    **dict.fromkeys(["hidden_size", "embed_dim", "out_hidden_size", "text_hidden_size"], 32),
    **dict.fromkeys(["num_attention_heads", "num_key_value_heads", "num_heads"], 2),
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"], 4),
    **dict.fromkeys(["num_experts_per_tok", "moe_k", "num_hidden_layers", "depth"], 2),
    **dict.fromkeys(["n_group", "topk_group", "first_k_dense_replace"], 1),
    "head_dim": 16,
}


def _shrunk(values, settings):
    layers, shrunk = values.get("num_hidden_layers"), {}
    for name, value in values.items():
        if name in settings:
            value = settings[name]
        elif isinstance(value, dict) and name.endswith("_config"):
            value = _shrunk(value, settings)
        elif type(value) is int and name.endswith("token_id"):
            value = min(value, 719)
        elif type(value) is int:
            value = SIZES.get(name, 48 if "intermediate_size" in name else value)
        elif isinstance(value, list) and len(value) == layers:
            value = [value[0], value[-1]]
        shrunk[name] = value
    return shrunk


def shrunk_model(kind, seed=0, **settings):
    usual = AutoConfig.for_model(kind)
    config = type(usual).from_dict(_shrunk(usual.to_dict(), settings))
    auto = AutoModelForCausalLM if kind in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES else AutoModelForImageTextToText
    with torch.device("meta"):
        assert auto.from_config(config).num_parameters() < 3e7
    torch.manual_seed(seed)
    model = auto.from_config(config, dtype=torch.float32)
    for weight in model.parameters():
        weight.data += 0.05 * torch.randn_like(weight)
    return model
