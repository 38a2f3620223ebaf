"""What is sent to vLLM, loaded as a checkpoint by transformers, must compute what the student does."""

import copy

import pytest
import torch
from peft import IA3Config, LoraConfig, PromptTuningConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from gold.vllm import weights
from gold.vllm.weights import WeightExporter
from support import tiny_model

IDS = torch.tensor([[5, 80, 300, 7, 41]])
EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 2}


def exported(student, dtype=torch.float32):
    checkpoint = WeightExporter(student)
    with checkpoint.weights(student, dtype, with_head=not checkpoint.is_tied) as tensors:
        return checkpoint, {name: tensor.clone() for name, tensor in tensors}


@torch.no_grad()
def trained(model, adapter):
    student = get_peft_model(model, adapter)
    for weight in student.parameters():
        if weight.requires_grad:
            weight.add_(0.1 * torch.randn_like(weight))
    return student


def assert_exports_itself(student, folder, tolerance=1e-4):
    state = copy.deepcopy(student.state_dict())
    checkpoint, tensors = exported(student)
    torch.testing.assert_close(student.state_dict(), state, rtol=0, atol=0)
    checkpoint.config.save_pretrained(folder)
    save_file(tensors, folder / "model.safetensors")
    loaded = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    torch.testing.assert_close(loaded(IDS).logits, student(IDS).logits.float(), rtol=0, atol=tolerance)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [("llama", {"tie_word_embeddings": True}), ("gpt2", {}), ("gpt_neox", {}), ("mixtral", EXPERTS)],
)
def test_names_and_layouts_are_those_of_a_saved_checkpoint(kind, settings, tmp_path):
    student = tiny_model("bytes", kind, **settings)
    student.save_pretrained(tmp_path)
    torch.testing.assert_close(
        exported(student)[1], load_file(tmp_path / "model.safetensors"), rtol=0, atol=0
    )


@pytest.mark.filterwarnings("ignore:.*(tie|fan_in_fan_out)")
@pytest.mark.parametrize(
    ("kind", "adapter"),
    [
        ("llama", LoraConfig(target_modules="all-linear", use_rslora=True)),
        ("llama", LoraConfig(target_modules="all-linear", use_dora=True)),
        ("llama", LoraConfig(target_modules=["embed_tokens"])),
        ("llama", LoraConfig(target_modules=["lm_head"])),
        ("llama", LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head", "norm"])),
        ("llama", LoraConfig(target_modules=["q_proj"], trainable_token_indices=[5, 7])),
        ("llama", LoraConfig(trainable_token_indices={"embed_tokens": [5, 7], "lm_head": [5, 7]})),
        ("llama", IA3Config()),
        ("gpt2", LoraConfig(target_modules=["c_attn"], bias="all")),
        ("mixtral", LoraConfig(target_modules=[], target_parameters=["gate_up_proj", "down_proj"])),
    ],
)
def test_adapters_are_merged_without_touching_the_student(kind, adapter, tmp_path):
    model = tiny_model("bytes", kind, tie_word_embeddings=True, **(EXPERTS if kind == "mixtral" else {}))
    assert_exports_itself(trained(model, adapter).eval(), tmp_path)


@pytest.mark.parametrize(("bits", "tolerance"), [(4, 1e-3), (8, 0.5)])
def test_a_quantised_student_is_dequantised(bits, tolerance, student, tmp_path):
    """The 8-bit layers round their inputs as well."""
    quantisation = BitsAndBytesConfig(**{f"load_in_{bits}bit": True})
    model = AutoModelForCausalLM.from_pretrained(student, quantization_config=quantisation)
    adapter = LoraConfig(target_modules=["q_proj", "down_proj"], lora_alpha=64)
    assert_exports_itself(trained(model, adapter).train(), tmp_path, tolerance)


def test_weights_are_copies_in_the_dtype_of_the_engine():
    student = tiny_model("bytes")
    assert {tensor.dtype for tensor in exported(student, torch.bfloat16)[1].values()} == {torch.bfloat16}
    own = {weight.data_ptr() for weight in student.parameters()}
    with WeightExporter(student).weights(student, torch.float32, with_head=True) as tensors:
        assert own.isdisjoint(tensor.data_ptr() for _, tensor in tensors)


def test_buckets_hold_every_tensor_once(monkeypatch):
    monkeypatch.setattr(weights, "_BUCKET_BYTES", 8)
    buckets = weights.in_buckets((name, torch.zeros(1)) for name in "abcde")
    assert ["".join(bucket) for bucket in buckets] == ["ab", "cd", "e"]


def test_students_that_no_plain_model_equals_are_refused():
    prompted = PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    with pytest.raises(ValueError, match="merges into the weights"):
        WeightExporter(get_peft_model(tiny_model("bytes"), prompted))
    altered = tiny_model("bytes")
    altered.model.norm = torch.nn.Identity()
    with pytest.raises(ValueError, match=r"lacks model\.norm\.weight"):
        exported(altered)


@pytest.mark.filterwarnings("ignore:.*lora_bias")
def test_an_adapters_bias_needs_one_to_merge_into(tmp_path):
    adapter = LoraConfig(target_modules=["q_proj"], lora_bias=True)
    assert_exports_itself(trained(tiny_model("bytes", attention_bias=True), adapter), tmp_path)
    with pytest.raises(ValueError, match="lora_bias into layers that have no bias"):
        WeightExporter(trained(tiny_model("bytes"), adapter))
