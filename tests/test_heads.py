import pytest
import torch
from peft import LoraConfig, get_peft_model

from gold.heads import Body
from support import tiny_model


def assert_reproduces_logits(model, body):
    ids = torch.randint(3, 700, (2, 5))
    states = body.states(model.eval(), ids, torch.ones_like(ids))
    torch.testing.assert_close(
        states if body.head is None else body.head(states), model(input_ids=ids).logits
    )


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", {}),
        ("qwen2", {"tie_word_embeddings": True}),
        ("gpt2", {}),
        ("gpt_neox", {}),
        ("phi", {}),
        ("gemma2", {"final_logit_softcapping": 3.0}),
        ("cohere", {"logit_scale": 0.25}),
        ("granite", {"logits_scaling": 6.0}),
        ("llama", {"final_logit_softcapping": 3.0, "logit_scale": 0.25}),
    ],
)
def test_the_head_gives_the_true_logits(kind, settings):
    model = tiny_model("bytes", kind, **settings)
    body = Body(model, "student")
    assert (body.head is not None, body.width) == (True, model.config.vocab_size)
    assert_reproduces_logits(model, body)


@pytest.mark.parametrize("settings", [{"target_modules": ["lm_head"]}, {"modules_to_save": ["lm_head"]}])
def test_adapters_on_the_head_are_part_of_it(settings):
    model = get_peft_model(
        tiny_model("bytes"), LoraConfig(init_lora_weights=False, task_type="CAUSAL_LM", **settings)
    )
    body = Body(model, "student")
    assert any(parameter.requires_grad for parameter in body.head.parameters())
    assert_reproduces_logits(model, body)


def test_an_unknown_head_falls_back_to_the_models_own():
    model = tiny_model("bytes")
    model.register_forward_hook(lambda _, __, output: type(output)(logits=output.logits.sin()))
    with pytest.warns(UserWarning, match="computed at once"):
        body = Body(model, "student")
    assert_reproduces_logits(model, body)
