"""Fewer layers and narrower MLPs."""

import json
from unittest.mock import Mock

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import gold
from gold.derivation.layers import rebuilt
from gold.derivation.stack import Stack
from gold.models.precision.check import set_float32_attention
from support import demo_rows, save_model, tiny_model, tokenizer

ROWS = demo_rows()[:60]
IDS = torch.arange(3, 43)[None]
SLIDING = {"sliding_window": 4, "layer_types": ["full_attention", "sliding_attention"] * 2}
FAMILIES = {
    "llama": {},
    "gpt2": {"n_inner": 48},
    "gpt_neox": {},
    "phi3": {},
    "qwen3": {"use_sliding_window": True, **SLIDING},
    "gemma3_text": SLIDING,
    "smollm3": {"no_rope_layers": [1, 1, 0, 1]},
    "granite": {"residual_multiplier": 0.3},
}


def mlps_last_matrices(model):
    names = ("down_proj", "mlp.c_proj", "dense_4h_to_h")
    return [module for name, module in model.named_modules() if name.endswith(names)]


def silence(model, index):
    """Has the layer add nothing to the hidden states."""
    ends = ("o_proj", "down_proj", "c_proj", "attention.dense", "dense_4h_to_h")
    for name, module in model.named_modules():
        if f".{index}." in name and name.endswith(ends):
            for weight in module.parameters():
                weight.data.zero_()


def saved(model, folder):
    model.save_pretrained(folder)
    tokenizer("bytes").save_pretrained(folder)
    return folder


@torch.no_grad()
def predictions(model):
    model = model if isinstance(model, torch.nn.Module) else AutoModelForCausalLM.from_pretrained(model)
    return model.eval()(IDS).logits.float().softmax(-1)


@pytest.mark.parametrize("kind", FAMILIES)
def test_the_layer_that_does_nothing_goes_and_the_others_keep_their_settings(kind, tmp_path):
    model = tiny_model("bytes", kind, num_hidden_layers=4, **FAMILIES[kind])
    silence(model, 1)
    summary = gold.derive(saved(model, tmp_path / "source"), tmp_path / "cut", ROWS, num_layers=3)
    assert summary.kept_layers == [0, 2, 3]
    assert summary.after.bits_per_byte == pytest.approx(summary.before.bits_per_byte, rel=1e-3)
    # The text is ten times as long as the window, so a layer of the wrong kind would show.
    torch.testing.assert_close(predictions(tmp_path / "cut"), predictions(model), atol=1e-3, rtol=0)
    assert AutoConfig.from_pretrained(tmp_path / "cut").num_hidden_layers == 3


@pytest.mark.parametrize("kind", FAMILIES)
def test_the_neurons_that_do_nothing_go(kind, tmp_path):
    model = tiny_model("bytes", kind, num_hidden_layers=4, **FAMILIES[kind])
    for down in mlps_last_matrices(model):
        (down.weight.T if kind == "gpt2" else down.weight).data[:, 1::3] = 0
    summary = gold.derive(saved(model, tmp_path / "source"), tmp_path / "cut", ROWS, intermediate_size=32)
    assert summary.after.million_parameters < summary.before.million_parameters
    torch.testing.assert_close(predictions(tmp_path / "cut"), predictions(model), atol=1e-3, rtol=0)


def test_a_kept_layer_makes_up_for_a_dropped_one(tmp_path, monkeypatch):
    source = save_model(tmp_path / "source", "bytes", num_hidden_layers=3)
    ids = torch.tensor(
        [tokenizer("bytes").apply_chat_template(demo_rows()[70]["messages"], return_dict=False)]
    )

    def distance(name):
        gold.derive(source, tmp_path / name, ROWS, num_layers=2)
        models = map(AutoModelForCausalLM.from_pretrained, (source, tmp_path / name))
        whole, cut = (model.model(ids).last_hidden_state for model in models)
        return (whole - cut).norm().item()

    refitted = distance("refitted")
    monkeypatch.setattr("gold.derivation.mlps.refit", lambda *_: None)
    assert refitted < 0.95 * distance("plain")


def test_a_mixture_of_experts_loses_layers_and_its_dense_ones_follow(tmp_path):
    experts = {
        "num_experts": 2,
        "num_experts_per_tok": 1,
        "moe_intermediate_size": 16,
        "mlp_only_layers": [2],
    }
    model = tiny_model("bytes", "qwen3_moe", num_hidden_layers=3, **experts)
    silence(model, 1)
    model.model.layers[1].mlp.experts.down_proj.data.zero_()
    source = saved(model, tmp_path / "source")
    gold.derive(source, tmp_path / "cut", ROWS, num_layers=2)
    assert json.loads((tmp_path / "cut/config.json").read_text())["mlp_only_layers"] == [1]
    torch.testing.assert_close(predictions(tmp_path / "cut"), predictions(model), atol=1e-3, rtol=0)
    with pytest.raises(ValueError, match="cannot safely narrow a Qwen3MoeForCausalLM"):
        gold.derive(source, tmp_path / "narrow", ROWS, intermediate_size=8)


def test_layers_that_depend_on_their_place_are_refused_before_any_text_is_written(tmp_path, monkeypatch):
    source = save_model(
        tmp_path / "source", "bytes", kind="gpt2", num_hidden_layers=4, scale_attn_by_inverse_layer_idx=True
    )
    monkeypatch.setattr("gold.derivation.writing.Author.write", lambda *_: pytest.fail("it wrote"))
    with pytest.raises(ValueError, match="cannot safely cut a GPT2LMHeadModel"):
        gold.derive(source, tmp_path / "cut", num_layers=2)
    assert [path.name for path in tmp_path.iterdir()] == ["source"]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_student_has_its_sources_dtype_and_untouched_weights_stay_exact(dtype, tmp_path):
    model = tiny_model("bytes", num_hidden_layers=3).to(dtype)
    summary = gold.derive(saved(model, tmp_path / "source"), tmp_path / "cut", ROWS, num_layers=2)
    cut = AutoModelForCausalLM.from_pretrained(tmp_path / "cut", dtype="auto")
    assert cut.dtype == dtype
    for layer, index in zip(cut.model.layers, summary.kept_layers, strict=True):
        assert torch.equal(layer.self_attn.q_proj.weight, model.model.layers[index].self_attn.q_proj.weight)


def test_a_hybrid_model_keeps_its_last_attention_layer_and_generates(tmp_path):
    model = tiny_model("bytes", "lfm2", num_hidden_layers=4, full_attn_idxs=[2], block_multiple_of=8)
    model.model.layers[2].self_attn.out_proj.weight.data.zero_()
    model.model.layers[2].feed_forward.w2.weight.data.zero_()
    source = saved(model, tmp_path / "source")
    assert 2 in gold.derive(source, tmp_path / "cut", ROWS, num_layers=2).kept_layers
    cut = AutoModelForCausalLM.from_pretrained(tmp_path / "cut")
    assert cut.generate(IDS, max_new_tokens=2, min_new_tokens=2).shape[1] == IDS.shape[1] + 2
    with pytest.raises(ValueError, match="2 kinds of layer"):
        gold.derive(source, tmp_path / "one", ROWS, num_layers=1)
    with pytest.raises(ValueError, match="cannot safely narrow a Lfm2ForCausalLM: its config"):
        gold.derive(source, tmp_path / "narrow", ROWS, intermediate_size=24)


def test_a_model_with_several_states_for_a_token_is_refused(tmp_path):
    sizes = {"vocab_size_per_layer_input": 710, "hidden_size_per_layer_input": 8, "laurel_rank": 4}
    settings = {"num_hidden_layers": 4, "num_kv_shared_layers": 0, "activation_sparsity_pattern": [0.0] * 4}
    source = save_model(tmp_path / "source", "bytes", kind="gemma3n_text", **sizes, **settings)
    with pytest.raises(ValueError, match="cannot safely cut a Gemma3nForCausalLM"):
        gold.derive(source, tmp_path / "cut", ROWS, intermediate_size=24)


def test_a_source_whose_attention_sampling_left_in_float32_can_be_cut(tmp_path, monkeypatch):
    """As on a GPU, where a half-precision model is not widened, and memory would be set aside for a copy."""
    source = save_model(tmp_path, "bytes", kind="gpt_neox", num_hidden_layers=3)
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16)
    set_float32_attention(model, True)
    monkeypatch.setattr("transformers.modeling_utils.caching_allocator_warmup", reserve := Mock())
    with torch.no_grad():
        assert torch.equal(predictions(rebuilt(Stack(model), [0, 1, 2], {})), predictions(model))
    reserve.assert_not_called()
