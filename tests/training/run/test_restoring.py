"""A checkpoint gives back every weight, or an error."""

import pytest
import torch
import transformers
from peft import LoraConfig
from safetensors.torch import load_file, save_file
from transformers import CONFIG_MAPPING

from gold.training.run import record
from shrinking import shrunk_model
from support import HUB, demo_rows, tiny_model, tokenizer, weights
from training.run.stopping import SAVING, After, CrashError, crash, resumed

pytestmark = pytest.mark.slow

INKLING = {
    "unpadded_vocab_size": 712,
    "eos_token_id": 0,
    "swa_num_attention_heads": 2,
    "swa_num_key_value_heads": 2,
    "swa_head_dim": 16,
    "n_layers_per_attn_res_block": 1,
}
# Between them, these have every operation in transformers' conversion mapping.
CONVERTED = {
    "gpt_neox": {},
    "mistral3": {},
    "qwen3_5_text": {},
    "ergo": {},
    "qwen3_vl_moe": {},
    "mixtral": {},
    "hrm_text": {},
    "kimi_k25": {"qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "v_head_dim": 16},
    "sarvam_moe": {},
    "ernie4_5_vl_moe": {
        "moe_intermediate_size": [16, 8],
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [3, 3, 2]},
    },
    "dory": {
        "num_hidden_layers": 6,
        **dict.fromkeys(["n_input_layers", "n_recurrent_layers", "n_output_layers"], 2),
        "layer_types": ["full_attention", "mlp"] * 3,
    },
    "inkling2_text": INKLING,
    "inkling2_loop_text": {
        **INKLING,
        "num_hidden_layers": 3,
        "layer_types": ["hybrid"] * 3,
        "loop_layer_index_start": 1,
        "loop_layer_index_end": 2,
    },
}


@pytest.mark.parametrize("kind", CONVERTED)
def test_weights_that_transformers_converts_come_back(make_trainer, tmp_path, kind):
    if kind not in CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {kind}")
    if kind == "ernie4_5_vl_moe" and transformers.__version__.startswith("5.17."):
        pytest.skip("this transformers rejects the model's own default for its vision tower")

    def make(**options):
        model = shrunk_model(kind, **CONVERTED[kind])
        return make_trainer(
            model=model, processing_class=tokenizer("bytes"), save_strategy="steps", save_steps=1, **options
        )

    unbroken = make()
    unbroken.train()
    again = make()
    again.train(str(tmp_path / "run/checkpoint-1"))
    assert torch.equal(weights(again.model), weights(unbroken.model))

    first = []
    best = make(
        callbacks=[After(1, lambda model: first.append(weights(model)))],
        eval_dataset=demo_rows()[:1],
        eval_strategy="steps",
        load_best_model_at_end=True,
        metric_for_best_model="runtime",
        greater_is_better=True,
    )
    best.evaluate = lambda **_: {"eval_runtime": -best.state.global_step}
    best.train()
    assert torch.equal(weights(best.model), first[0])
    assert not torch.equal(first[0], weights(unbroken.model))


def test_pythias_head_comes_back_from_a_checkpoint_as_the_release_wrote_it(make_trainer, tmp_path):
    options = {"model": HUB["pythia"], "train_dataset": [{"prompt": "One, two,", "completion": " three"}] * 4}
    options |= {"learning_rate": 1e-4, "optim": "sgd", "save_strategy": "steps", "save_steps": 1}
    unbroken = make_trainer(**options)
    unbroken.train()
    checkpoint = tmp_path / "run/checkpoint-1"
    released = {name: value for name, value in record.read(checkpoint).items() if name != "run_id"}
    record.write(checkpoint, released)
    again = make_trainer(**options)
    again.train(str(checkpoint))
    assert torch.equal(weights(again.model), weights(unbroken.model))


def lora(**settings):
    return {"peft_config": LoraConfig(task_type="CAUSAL_LM", **settings)}


@pytest.mark.parametrize("is_adapter", [False, True])
@pytest.mark.parametrize("fault", ["lacks 1 of the student's weights", "has 1 weights too many"])
def test_a_missing_or_stray_weight_is_an_error(make_trainer, tmp_path, is_adapter, fault):
    make_trainer(save_strategy="steps", **(lora() if is_adapter else {})).train()
    checkpoint = tmp_path / "run/checkpoint-2"
    (path,) = checkpoint.glob("*.safetensors")
    tensors = load_file(path)
    name = next(name for name in tensors if "v_proj" in name)
    if "lacks" in fault:
        del tensors[name]
    else:
        tensors[name.replace("v_proj", "w_proj")] = tensors[name].clone()
    save_file(tensors, path, {"format": "pt"})
    (checkpoint / record.FILE_NAME).unlink()
    with pytest.raises(ValueError, match=f"{fault}, such as .*[vw]_proj"):
        make_trainer(**(lora() if is_adapter else {})).train(str(checkpoint))


@pytest.mark.parametrize(
    ("saved", "loaded", "message"),
    [
        ({}, lora(), "holds a whole model, but the student is an adapter"),
        (lora(), {}, "holds an adapter, but the student is a whole model"),
        (lora(r=2), lora(r=4), "does not fit the student"),
        ({}, {"model": tiny_model("bytes", intermediate_size=16)}, "does not fit the student"),
    ],
)
def test_another_shape_of_student_is_an_error(make_trainer, saved, loaded, message):
    make_trainer(save_strategy="steps", **saved).train()
    with pytest.raises(ValueError, match=message):
        resumed(make_trainer, **loaded, processing_class=tokenizer("bytes"), resume_despite_changes=True)


def test_an_adapter_resumes_only_on_its_own_base(make_trainer, tmp_path):
    def options(seed):
        return {"model": tiny_model("bytes", seed=seed), "processing_class": tokenizer("bytes"), **lora()}

    unbroken = make_trainer(**SAVING, **options(0), output_dir=str(tmp_path / "unbroken"))
    unbroken.train()
    with pytest.raises(CrashError):
        make_trainer(**SAVING, **options(0), callbacks=[After(3, crash)]).train()
    with pytest.raises(ValueError, match="differs in the base model"):
        resumed(make_trainer, **options(1))
    assert torch.equal(resumed(make_trainer, **options(0)), weights(unbroken.model))
