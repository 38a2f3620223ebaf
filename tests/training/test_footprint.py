"""The estimate of memory, against the tensors that a step really holds."""

import pytest
import torch
from peft import LoraConfig
from transformers import BitsAndBytesConfig

from gold import GOLDConfig
from gold.models.backbone import Backbone
from gold.training.build import Builder
from gold.training.defaults import memory
from gold.training.defaults.memory import choose_batch, largest_batch
from support import chat, save_model, tiny_model, tokenizer

pytestmark = pytest.mark.slow

SIZES = {"hidden_size": 64, "num_hidden_layers": 6, "num_attention_heads": 4}
KINDS = {
    "llama": {"intermediate_size": 256, "num_key_value_heads": 1},
    "qwen3": {"intermediate_size": 192, "num_key_value_heads": 2},
    "gpt_neox": {"intermediate_size": 256},
    "gpt2": {"intermediate_size": 256},
}


def saved_bytes(model, ids, bf16):
    """What the backward pass keeps, apart from weights and their rounded copies."""
    saved = {}

    def keep(tensor):
        if ids.numel() in tensor.shape or len(ids) == len(tensor):
            saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
        backbone = Backbone(model, "student")
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            backbone.hidden_states(model.train(), ids, torch.ones_like(ids))
    return sum(saved.values())


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_the_activations_are_those_that_autograd_keeps(make_trainer, kind, bf16, lora):
    trainer = make_trainer(
        model=tiny_model("bytes", kind, **SIZES, **KINDS[kind]),
        processing_class=tokenizer("bytes"),
        peft_config=LoraConfig(task_type="CAUSAL_LM", r=1) if lora else None,
        bf16=bf16,
    )
    ids = torch.randint(3, 700, (7, 50))
    estimate = trainer._run.parts.footprint.by_purpose(7, False, ids.numel())["activations"]
    assert estimate == pytest.approx(saved_bytes(trainer.model, ids, bf16), rel=0.25)


def test_an_empty_model_counts_as_its_quantised_weights_will(tmp_path):
    experts = {"num_experts": 8, "moe_intermediate_size": 64, "num_experts_per_tok": 2}
    folder = save_model(tmp_path / "experts", "bytes", kind="qwen3_moe", **SIZES, **experts)
    four_bits = {
        "quantization_config": BitsAndBytesConfig(
            load_in_4bit=True, llm_int8_skip_modules=["experts", "lm_head"]
        )
    }
    args = GOLDConfig(str(tmp_path / "run"), use_cpu=True, model_init_kwargs=four_bits, dataset_test_size=0)
    sizes = []
    for weights in (False, True):
        lora = LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"])
        builder = Builder(args, folder, folder, [chat("Q", "A")], None, peft_config=lora, weights=weights)
        sizes.append(builder.build().peak_memory()["student"])
    assert sizes[0] == pytest.approx(sizes[1], rel=0.05)


def test_a_teacher_that_writes_needs_its_own_cache(make_trainer, tmp_path):
    deep = save_model(tmp_path / "deep", "pieces", num_hidden_layers=64)
    trainer = make_trainer(teacher_model=deep, train_dataset=[chat("Q")] * 2, max_completion_length=1000)
    # For 2 rows, keys and values of 32 float32 numbers in each layer.
    cache = 2 * 1000 * 64 * 2 * 32 * 4
    assert trainer._run.parts.peak_memory()["teacher's sampling"] == pytest.approx(cache, rel=0.05)


def test_a_rare_long_row_does_not_make_a_whole_batch_long():
    assert largest_batch([100] * 50, 8) == 800
    assert 1700 <= largest_batch([100] * 49 + [1000], 8) <= 3500


def test_the_batch_is_chosen_for_an_adapters_base_as_it_is_held(make_trainer, monkeypatch):
    def choose(choices, footprint, rows):
        sizes.append(footprint.by_purpose(1, True)["student"])
        choose_batch(choices, footprint, rows)

    sizes = []
    monkeypatch.setattr("gold.training.build.choose_batch", choose)
    trainer = make_trainer(peft_config=LoraConfig(task_type="CAUSAL_LM", r=1), bf16=True)
    assert trainer.model.get_input_embeddings().weight.dtype == torch.bfloat16
    assert sizes == [trainer._run.parts.peak_memory()["student"]]


def test_no_batch_is_shrunk_whose_accumulation_would_take_more(make_trainer, tmp_path, monkeypatch):
    """With short rows and many weights, the gradients that accumulation holds outweigh the activations."""
    wide = save_model(
        tmp_path / "wide", "bytes", hidden_size=512, intermediate_size=2048, num_hidden_layers=4
    )
    options = {"model": wide, "per_device_train_batch_size": None, "train_dataset": [chat("Q", "A")] * 8}
    options |= {"max_length": 16, "max_completion_length": 2, "bf16": True}
    footprint = make_trainer(**options)._run.parts.footprint
    whole = footprint.total(8, True)
    monkeypatch.setattr(memory, "device_memory", lambda _: 1.01 * whole)
    parts = make_trainer(**options)._run.parts
    assert parts.choices.args.per_device_train_batch_size == 8
    assert sum(parts.peak_memory().values()) <= whole


@pytest.mark.parametrize(("share", "remedy"), [(1.5, "use_peft"), (0.5, "Store or serve the teacher")])
def test_a_run_that_no_batch_makes_fit_is_told_what_would(make_trainer, monkeypatch, recwarn, share, remedy):
    models, training = make_trainer()._run.parts.footprint.least()
    monkeypatch.setattr(memory, "device_memory", lambda _: models + training)
    make_trainer()
    monkeypatch.setattr(memory, "device_memory", lambda _: share * models)
    make_trainer(optim="sgd")
    assert not [each for each in recwarn if "out of memory" in str(each.message)]
    with pytest.warns(UserWarning, match=f"likely to run out of memory.*{remedy}"):
        make_trainer()


def test_a_sharded_run_that_nothing_seems_to_fit_takes_one_row(make_trainer, monkeypatch):
    """It cannot split a batch that was too large."""
    footprint = make_trainer()._run.parts.footprint
    monkeypatch.setattr(memory.Footprint, "total", lambda _, size, *__: 100 - size)
    assert memory._largest_size_that_fits(footprint, 8, room=1) == 8
    monkeypatch.setattr(memory, "asked_sharding", lambda _: "fsdp")
    assert memory._largest_size_that_fits(footprint, 8, room=1) == 1
