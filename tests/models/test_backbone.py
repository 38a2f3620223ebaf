import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from gold.models.backbone import Backbone
from gold.models.profile import Profile
from support import Recording, tiny_model


def assert_reproduces_logits(model, backbone):
    """Returns how many positions the model worked on, for 41 real ones in a batch of 120."""
    ids = torch.randint(3, 700, (6, 20))
    real = torch.arange(20) < torch.tensor([3, 20, 0, 9, 1, 8])[:, None]
    sizes = []
    with model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: sizes.append(ids[0].numel())):
        states = backbone.hidden_states(model.eval(), ids, real.long())[real]
    torch.testing.assert_close(
        states if backbone.head is None else backbone.head(states),
        model(input_ids=ids).logits[real],
        atol=1e-4,
        rtol=1e-4,
    )
    return sizes[0]


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", {}),
        ("qwen2", {"tie_word_embeddings": True}),
        ("gpt2", {}),
        ("gpt_neox", {}),
        ("phi", {}),
        ("mixtral", {}),
        ("gemma2", {"final_logit_softcapping": 3.0}),
        ("cohere", {"logit_scale": 0.25}),
        ("granite", {"logits_scaling": 6.0}),
        ("llama", {"final_logit_softcapping": 3.0, "logit_scale": 0.25}),
    ],
)
def test_the_head_gives_the_true_logits(kind, settings):
    model = tiny_model("bytes", kind, **settings)
    backbone = Backbone(model, "student")
    assert (backbone.head is not None, Profile.of(model).head_width) == (True, model.config.vocab_size)
    assert assert_reproduces_logits(model, backbone) <= 42


@pytest.mark.parametrize("kind", ["mamba", "bloom"])
def test_models_that_would_mix_packed_rows_are_given_padding(kind):
    model = tiny_model("bytes", kind)
    assert assert_reproduces_logits(model, Backbone(model, "student")) == 120


@pytest.mark.parametrize("bits", [4, 8])
def test_a_quantised_model_keeps_its_logits(student, bits):
    quantisation = BitsAndBytesConfig(**{f"load_in_{bits}bit": True}, llm_int8_threshold=0.0)
    model = AutoModelForCausalLM.from_pretrained(student, quantization_config=quantisation)
    backbone = Backbone(model, "student")
    assert model.is_quantized
    assert backbone.head is not None
    assert_reproduces_logits(model, backbone)


@pytest.mark.parametrize("settings", [{"target_modules": ["lm_head"]}, {"modules_to_save": ["lm_head"]}])
def test_adapters_on_the_head_are_part_of_it(settings):
    model = get_peft_model(
        tiny_model("bytes"), LoraConfig(init_lora_weights=False, task_type="CAUSAL_LM", **settings)
    )
    backbone = Backbone(model, "student")
    assert any(parameter.requires_grad for parameter in backbone.head.parameters())
    assert_reproduces_logits(model, backbone)


def test_an_unknown_head_falls_back_to_the_models_own(caplog):
    model = tiny_model("bytes")
    model.register_forward_hook(lambda _, __, output: type(output)(logits=output.logits.sin()))
    backbone = Backbone(model, "student")
    assert "computed at once" in caplog.text
    assert_reproduces_logits(model, backbone)


def test_neftunes_noise_has_its_padded_size_under_packing(make_trainer):
    rows = [{"prompt": "~" * length, "completion": "a"} for length in (60, *[35] * 7)]
    trainer = make_trainer(
        Recording, neftune_noise_alpha=5.0, train_dataset=rows, per_device_train_batch_size=8, max_steps=1
    )
    embeddings, seen = trainer.model.get_input_embeddings(), []

    def note(norm, states):
        if torch.is_grad_enabled():
            seen.append(states[0].detach())

    embeddings.weight.data *= 1e-4
    trainer.model.model.layers[0].input_layernorm.register_forward_pre_hook(note)
    trainer.train()
    length = trainer.batches[0]["input_ids"].shape[1]
    assert seen[0].shape[1] > 1.1 * length
    assert seen[0].abs().max() == pytest.approx(5.0 / (length * embeddings.embedding_dim) ** 0.5, rel=0.01)


def test_finding_the_states_under_autocast_makes_no_copy_of_the_head():
    model, ids = tiny_model("bytes"), torch.tensor([[5, 9, 6]])
    backbone = Backbone(model, "student")
    with torch.autocast("cpu", torch.bfloat16), torch.profiler.profile(record_shapes=True) as profile:
        backbone.hidden_states(model, ids, torch.ones_like(ids))
    cast = [event.input_shapes[0] for event in profile.events() if event.name == "aten::_to_copy"]
    assert list(model.model.layers[0].mlp.up_proj.weight.shape) in cast
    assert list(model.lm_head.weight.shape) not in cast
