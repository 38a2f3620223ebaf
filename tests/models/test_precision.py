"""bfloat16 on the CPU, with pretrained models and with heads whose logits lie far from zero."""

import copy
import math
import warnings

import pytest
import torch
from peft import LoraConfig
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, GenerationConfig, TrainerCallback

from gold.config import GOLDConfig, _has_native_bf16
from gold.generation.local import sample
from gold.models.backbone import Backbone
from gold.models.precision import check
from gold.models.precision.check import (
    check_rounding,
    has_float32_attention,
    has_float32_layers,
    set_float32_attention,
)
from gold.models.setup import frozen_dtype
from gold.training.run import record
from support import HUB, ONE_SGD_STEP, UNEQUAL, demo_rows, tiny_model, tokenizer, weights

pytestmark = pytest.mark.slow

PRETRAINED = {"pythia": HUB["pythia"], "distilgpt2": "distilbert/distilgpt2"}
ROWS = demo_rows()[:4]


class OwnLinear(torch.nn.Linear):
    def forward(self, states):
        return torch.nn.functional.linear(states, self.weight)


def off_centre(kind="gpt_neox", head="plain", **settings):
    """As in pythia-70m, the head's rows share a part that puts every logit near 1,000."""
    model = tiny_model("bytes", kind, tie_word_embeddings=False, **settings)
    layer = model.get_output_embeddings()
    if head == "bias":
        layer.bias = torch.nn.Parameter(1000 + torch.randn(layer.out_features))
    else:
        layer.weight.data += 200 * torch.randn(layer.in_features)
    if head == "subclass":
        layer.__class__ = OwnLinear
    elif head == "hooked":
        layer.register_forward_hook(lambda *_: None)
    return model


HEADS = {
    "plain": ({}, None),
    "bias": ({"head": "bias"}, None),
    "subclass": ({"head": "subclass"}, None),
    "hooked": ({"head": "hooked"}, None),
    "scaled": ({"kind": "granite", "logits_scaling": 2.0}, None),
    "capped": ({"kind": "gemma2", "final_logit_softcapping": 5000.0}, None),
    "adapted": ({"kind": "llama"}, LoraConfig(task_type="CAUSAL_LM", target_modules=["lm_head", "v_proj"])),
}


@pytest.mark.parametrize("name", HEADS)
def test_any_head_gets_float32s_loss_and_step(make_trainer, name):
    settings, adapter = HEADS[name]

    def run(bf16):
        trainer = make_trainer(
            model=off_centre(**settings),
            processing_class=tokenizer("bytes"),
            peft_config=copy.deepcopy(adapter),
            eval_dataset=ROWS,
            bf16=bf16,
            **ONE_SGD_STEP,
        )
        trained = [weight for weight in trainer.model.parameters() if weight.requires_grad]
        before = [weight.detach().clone() for weight in trained]
        trainer.train()
        step = torch.cat([(new - old).flatten() for new, old in zip(trained, before, strict=True)])
        return trainer.state.log_history[0]["loss"], step

    (exact, exact_step), (loss, step) = run(False), run(True)
    assert loss == pytest.approx(exact, rel=0.01)
    assert (step - exact_step).norm() < 0.15 * exact_step.norm()


def test_an_off_centre_teacher_is_rounded_without_harm(make_trainer, tmp_path):
    off_centre().save_pretrained(tmp_path / "teacher")
    tokenizer("bytes").save_pretrained(tmp_path / "teacher")
    exact, rounded = (
        make_trainer(teacher_model=str(tmp_path / "teacher"), eval_dataset=ROWS, bf16=bf16).evaluate()
        for bf16 in (False, True)
    )
    for name in ("eval_loss", "eval_teacher_bits_per_byte"):
        assert rounded[name] == pytest.approx(exact[name], rel=0.005)


@pytest.mark.parametrize("name", ["plain", "bias", "subclass", "scaled"])
def test_sampling_reads_precise_logits(make_trainer, name):
    model = off_centre(**HEADS[name][0])
    prompts = {"prompts": torch.arange(10, 210).view(50, 4)}
    likeliest = model(prompts["prompts"]).logits[:, -1].argmax(dim=1)
    trainer = make_trainer(model=model, processing_class=tokenizer("bytes"), bf16=True)
    ids, *_ = trainer.generate_on_policy_outputs(model, prompts, GenerationConfig(max_new_tokens=1))
    assert (ids[:, -1] == likeliest).sum() >= 45
    assert "forward" not in vars(model.get_output_embeddings())


@pytest.mark.parametrize(("student", "teacher"), [("pythia", "distilgpt2"), ("distilgpt2", "pythia")])
def test_pretrained_models_score_nearly_as_in_float32(make_trainer, student, teacher):
    def evaluate(bf16):
        pair = {"model": PRETRAINED[student], "teacher_model": PRETRAINED[teacher]}
        trainer = make_trainer(**pair, eval_dataset=ROWS, bf16=bf16)
        return trainer, trainer.evaluate()

    _, exact = evaluate(False)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer, rounded = evaluate(True)
    for name in ("eval_bits_per_byte", "eval_teacher_bits_per_byte"):
        assert rounded[name] == pytest.approx(exact[name], abs=0.02)
    assert rounded["eval_loss"] == pytest.approx(exact["eval_loss"], rel=0.03)
    assert not [entry for entry in caught if "half precision" in str(entry.message)]
    spared = list(map(has_float32_attention, (trainer.model, trainer.teacher_model)))
    assert spared == [student == "pythia", teacher == "pythia"]
    found = {
        **trainer._run.step.distiller._backbones._found,
        **trainer._run.parts.pairings[0].teacher.backbones._found,
    }
    assert [backbone._packer.packs for backbone in found.values()] == [True, True]


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gpt_neox", "mixtral", "gemma2", "mamba", "bloom"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_packing_is_on_in_bfloat16_where_it_is_in_float32(kind, dtype):
    model = tiny_model("bytes", kind, num_hidden_layers=4).to(dtype)
    with torch.autocast("cpu", enabled=dtype == torch.float32):
        assert Backbone(model, "student")._packer.packs == (kind not in ("mamba", "bloom"))


def dtypes(model, trained):
    return {weight.dtype for weight in model.parameters() if weight.requires_grad == trained}


@pytest.mark.parametrize("source", ["name", "object", "copy"])
def test_frozen_weights_are_held_in_bfloat16(make_trainer, teacher, source):
    given = {"name": teacher, "object": AutoModelForCausalLM.from_pretrained(teacher), "copy": None}[source]
    trainer = make_trainer(
        teacher_model=given,
        peft_config=LoraConfig(task_type="CAUSAL_LM"),
        bf16=True,
        lmbda=0.5,
        seq_kd=True,
        teacher_system_prompt="Be brief.",
    )
    trainer.train()
    assert dtypes(trainer.teacher_model, False) == dtypes(trainer.model, False) == {torch.bfloat16}
    assert (dtypes(trainer.teacher_model, True), dtypes(trainer.model, True)) == (set(), {torch.float32})
    assert trainer.teacher_model.model.rotary_emb.inv_freq.dtype == torch.float32
    assert trainer.model.generate(torch.tensor([[5]]), min_new_tokens=2, max_new_tokens=2).shape == (1, 3)


def test_pythia_gets_float32s_gradient(make_trainer):
    def step(bf16):
        trainer = make_trainer(model=HUB["pythia"], bf16=bf16, **ONE_SGD_STEP)
        before = weights(trainer.model)
        trainer.train()
        return weights(trainer.model) - before

    exact = step(False)
    assert (step(True) - exact).norm() < 0.15 * exact.norm()


def delicate(part):
    """The first layer's `part` works with small differences between large numbers."""
    model = tiny_model("bytes", "gpt_neox")
    layer = model.gpt_neox.layers[0]
    (layer.attention.query_key_value if part == "attention" else layer.mlp.dense_4h_to_h).bias.data += 500
    if part == "attention":
        layer.attention.query_key_value.bias.data.view(2, 3, -1)[:, 0::2] = 0
        layer.attention.query_key_value.bias.data.view(2, 3, -1)[:, 1, :4] = 0
    return {"model": model, "processing_class": tokenizer("bytes"), "bf16": True}


def test_what_cannot_be_mended_draws_a_warning(make_trainer):
    with pytest.warns(UserWarning, match=r"student's predictions: .* is \d\.\d+ nats.* set bf16=False"):
        make_trainer(**delicate("mlp")).train()


@pytest.mark.filterwarnings("error:half precision changes")
def test_attention_that_overflows_float16_is_mended():
    model, ids = tiny_model("bytes", "gpt_neox", attn_implementation="eager"), torch.arange(5, 25)[None]
    model.gpt_neox.layers[0].attention.query_key_value.bias.data.view(2, 3, -1)[:, :2, -1] = 300
    with torch.autocast("cpu", torch.float16):
        assert model(ids).logits.isnan().any()
        check_rounding(model, "student", ids, torch.ones_like(ids))
        assert model(ids).logits.isfinite().all()


def test_float32_attention_has_a_gradient_with_the_linear_function_of_zero_3(monkeypatch):
    replacement = pytest.importorskip("deepspeed.runtime.zero.linear").zero3_linear_wrap
    model, ids = delicate("attention")["model"].bfloat16(), torch.arange(5, 25)[None]
    set_float32_attention(model, True)
    weight = model.gpt_neox.layers[0].attention.query_key_value.weight
    expected = torch.autograd.grad(model(ids, labels=ids).loss, weight)[0]
    monkeypatch.setattr(torch.nn.functional, "linear", replacement)
    gradient = torch.autograd.grad(model(ids, labels=ids).loss, weight)[0]
    assert (gradient - expected).norm() < 0.05 * expected.norm()
    assert torch.nn.functional.linear is replacement


@pytest.fixture
def _gold_chooses_bf16(monkeypatch):
    """As on a GPU that has it."""
    set_up = GOLDConfig.__post_init__

    def choose(args):
        is_unset = args.bf16 is None
        args.bf16 = is_unset or args.bf16
        set_up(args)
        args.is_bf16_chosen = is_unset

    monkeypatch.setattr(GOLDConfig, "__post_init__", choose)


@pytest.mark.usefixtures("_gold_chooses_bf16")
@pytest.mark.filterwarnings("error:half precision changes")
def test_a_precision_that_gold_chose_does_not_change_the_student(make_trainer):
    def step(bf16):
        trainer = make_trainer(**delicate("mlp") | {"bf16": bf16}, **ONE_SGD_STEP)
        before = weights(trainer.model)
        trainer.train()
        assert has_float32_layers(trainer.model) == (bf16 is None)
        assert not has_float32_layers(trainer.teacher_model)
        return weights(trainer.model) - before

    exact = step(False)
    assert (step(None) - exact).norm() < 0.1 * exact.norm()


@pytest.mark.usefixtures("_gold_chooses_bf16")
def test_a_quantised_student_is_not_refused_for_its_rounding(make_trainer, monkeypatch, caplog):
    monkeypatch.setattr(check, "HARMLESS", -1)
    with pytest.raises(ValueError, match="half precision changes"):
        make_trainer().train()
    trainer = make_trainer(
        model_init_kwargs={"quantization_config": BitsAndBytesConfig(load_in_8bit=True)},
        teacher_model=None,
        teacher_model_kind="base",
        teacher_system_prompt="Hm.",
        peft_config=LoraConfig(target_modules=["q_proj"]),
    )
    with pytest.warns(UserWarning, match="half precision changes the student's"):
        trainer.train()
    assert trainer.state.global_step == 2
    assert "MatMul8bitLt" not in caplog.text


@pytest.mark.usefixtures("_gold_chooses_bf16")
@pytest.mark.filterwarnings("error:half precision changes")
def test_a_precision_that_gold_chose_does_not_change_the_teacher(make_trainer, tmp_path):
    model = delicate("mlp")["model"]
    model.gpt_neox.layers[0].mlp.dense_4h_to_h.bias.data += torch.randn(32)
    model.save_pretrained(tmp_path / "teacher")
    tokenizer("bytes").save_pretrained(tmp_path / "teacher")
    exact, chosen = (
        make_trainer(teacher_model=str(tmp_path / "teacher"), eval_dataset=ROWS, bf16=bf16).evaluate()
        for bf16 in (False, None)
    )
    name = "eval_teacher_bits_per_byte"
    assert chosen[name] == pytest.approx(exact[name], rel=0.001)
    assert dtypes(make_trainer().teacher_model, False) == {torch.bfloat16}


@pytest.mark.usefixtures("_gold_chooses_bf16")
def test_a_resumed_run_keeps_its_layers_in_float32(make_trainer, tmp_path):
    saving = {"save_strategy": "steps", "save_steps": 1, "lmbda": 1.0, "bf16": None}
    unbroken = make_trainer(**delicate("mlp") | saving)
    unbroken.train()
    assert record.read(tmp_path / "run/checkpoint-1")["float32_layers"] == ["student"]
    again = make_trainer(**delicate("mlp") | saving)
    again.train(str(tmp_path / "run/checkpoint-1"))
    assert torch.equal(weights(again.model), weights(unbroken.model))


@pytest.mark.parametrize("last", ["train", "evaluate"])
def test_the_student_is_given_back_without_autocast(make_trainer, last):
    model, ids, seen = off_centre("llama"), torch.arange(5, 25)[None], set()
    trainer = make_trainer(model=model, processing_class=tokenizer("bytes"), bf16=True, eval_dataset=ROWS)

    class Calling(TrainerCallback):
        def on_step_end(self, *_, **__):
            seen.add(torch.equal(model(ids).logits, type(model).forward(model, ids).logits))

    trainer.add_callback(Calling)
    trainer.train()
    getattr(trainer, last)()
    assert seen == {False}
    assert torch.equal(model(ids).logits, type(model).forward(model, ids).logits)


def test_the_precision_cannot_be_assigned(make_trainer):
    trainer = make_trainer(bf16=True)
    trainer.args.bf16 = False
    with pytest.raises(ValueError, match="bf16 was True when the trainer was made"):
        trainer.train()


@pytest.mark.usefixtures("_gold_chooses_bf16")
def test_a_base_that_could_not_run_alone_in_bfloat16_is_not_rounded(make_trainer, tmp_path):
    model = off_centre("llama")
    model.save_pretrained(tmp_path / "base")
    tokenizer("bytes").save_pretrained(tmp_path / "base")
    trainer = make_trainer(model=str(tmp_path / "base"), peft_config=LoraConfig())
    ids = torch.arange(5, 25)[None]
    assert torch.equal(trainer.model(ids).logits, model(ids).logits)


@pytest.mark.parametrize("target", ["lm_head", "embed_tokens"])
def test_an_adapter_on_the_head_or_the_embeddings_saves_them_exactly(make_trainer, student, tmp_path, target):
    trainer = make_trainer(peft_config=LoraConfig(target_modules=[target]), bf16=True)
    trainer.train()
    trainer.save_model()
    saved, own = (
        load_file(tmp_path / "run/adapter_model.safetensors"),
        load_file(f"{student}/model.safetensors"),
    )
    (name,) = (name for name in own if target in name)
    (kept,) = (weight for key, weight in saved.items() if key.endswith(f"{target}.base_layer.weight"))
    assert torch.equal(kept, own[name])


def test_attention_is_in_float32_for_the_first_sample_already():
    model, seen = delicate("attention")["model"], []
    model.gpt_neox.layers[0].attention.dense.register_forward_hook(lambda *call: seen.append(call[2].dtype))
    with torch.autocast("cpu", torch.bfloat16):
        sample(model, [list(range(5, 25))], GenerationConfig(max_new_tokens=2))
    assert seen[-1] == torch.float32


def test_the_config_knows_who_chose_bfloat16(monkeypatch, tmp_path):
    monkeypatch.setattr("gold.config._has_native_bf16", lambda: True)
    monkeypatch.setattr("transformers.training_args.is_torch_bf16_gpu_available", lambda: True)
    assert GOLDConfig(str(tmp_path)).is_bf16_chosen
    assert not GOLDConfig(str(tmp_path), bf16=True).is_bf16_chosen


@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize("saved_modules", [None, ["lm_head"]], ids=["full", "adapter with a head"])
def test_small_steps_add_up_in_a_bfloat16_student(make_trainer, student, saved_modules, bf16):
    adapter = saved_modules and LoraConfig(task_type="CAUSAL_LM", modules_to_save=saved_modules)
    model = AutoModelForCausalLM.from_pretrained(student, dtype=torch.bfloat16)
    before = model.lm_head.weight.detach().float()
    trainer = make_trainer(model=model, peft_config=adapter, learning_rate=2e-5, bf16=bf16, lmbda=0.5)
    trainer.train()
    assert dtypes(trainer.model, True) == {torch.float32}
    assert (trainer.model.get_output_embeddings().weight != before).float().mean() > 0.9


def test_a_resumed_run_keeps_attention_in_float32(make_trainer, tmp_path):
    saving = {"save_strategy": "steps", "save_steps": 1, "lmbda": 1.0}
    unbroken = make_trainer(**delicate("attention"), **saving)
    unbroken.train()
    assert "student" in record.read(tmp_path / "run/checkpoint-1")["float32_attention"]
    again = make_trainer(**delicate("attention"), **saving)
    again.train(str(tmp_path / "run/checkpoint-1"))
    assert torch.equal(weights(again.model), weights(unbroken.model))


def test_a_given_dtype_is_kept(make_trainer):
    trainer = make_trainer(teacher_model_init_kwargs={"dtype": "float32"}, bf16=True)
    assert dtypes(trainer.teacher_model, False) == {torch.float32}


def test_saved_weights_are_the_plain_models(make_trainer, tmp_path):
    model = off_centre("llama")
    model.model.embed_tokens.requires_grad_(False)
    before = copy.deepcopy(model)
    trainer = make_trainer(
        model=model, processing_class=tokenizer("bytes"), bf16=True, lmbda=1.0, learning_rate=1e-4
    )
    trainer.train()
    trainer.save_model()
    saved = load_file(tmp_path / "run/model.safetensors")
    assert saved.keys() == before.state_dict().keys()
    for name, weight in before.named_parameters():
        assert torch.equal(saved[name], weight) != weight.requires_grad
        assert torch.allclose(saved[name], weight, atol=1e-3)


@pytest.mark.skipif(torch.accelerator.is_available(), reason="needs a machine with only a CPU")
def test_bfloat16_needs_no_other_flag_on_a_cpu(tmp_path):
    args = GOLDConfig(str(tmp_path), bf16=True)
    assert (args.device.type, args.mixed_precision) == ("cpu", "bf16")


def test_emulated_bfloat16_is_not_the_default(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation=True: including_emulation)
    assert not _has_native_bf16()


@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize(
    ("objective", "beta"), [("jsd", 0.0), ("jsd", 0.5), ("jsd", 1.0), ("prefix", 0.0), ("hybrid", 0.5)]
)
def test_equal_models_log_no_negative_divergence(make_trainer, student, objective, beta, bf16):
    # A copy is refused as a teacher, so this one differs in ids that no text has.
    twin = AutoModelForCausalLM.from_pretrained(student)
    twin.get_input_embeddings().weight.data[-8:] += 1
    trainer = make_trainer(
        teacher_model=twin, objective=objective, beta=beta, bf16=bf16, learning_rate=1e-7, max_steps=4
    )
    trainer.train()
    logged = [value for entry in trainer.state.log_history for name, value in entry.items() if "loss" in name]
    assert 0 <= min(logged) <= max(logged) < 0.01


def spoil(model, value):
    layer = model.get_output_embeddings()
    layer.bias = torch.nn.Parameter(torch.zeros(layer.out_features), requires_grad=False)
    layer.bias[260:400] = value


@pytest.mark.parametrize("phase", ["train", "evaluate"])
@pytest.mark.parametrize(
    ("role", "value", "options", "cause"),
    [
        ("teacher", math.nan, {}, "teacher's output is not finite"),
        ("teacher", math.inf, {"objective": "uld"}, "teacher's output is not finite"),
        ("teacher", -math.inf, {"beta": 1.0}, "teacher's logits hold -inf"),
        ("student", math.nan, {}, "student's output is not finite"),
        ("student", -math.inf, {}, "student's logits hold -inf"),
        ("student", -math.inf, {"bf16": True}, "student's logits hold -inf"),
        ("student", -math.inf, {"objective": "hybrid", "beta": 0.0}, "student's logits hold -inf"),
    ],
)
def test_the_model_that_spoils_the_loss_is_named(make_trainer, phase, role, value, options, cause):
    trainer = make_trainer(eval_dataset=ROWS, **options)
    spoil(trainer.model if role == "student" else trainer.teacher_model, value)
    before = weights(trainer.model)
    with pytest.raises(FloatingPointError, match=cause):
        getattr(trainer, phase)()
    torch.testing.assert_close(weights(trainer.model), before, rtol=0, atol=0, equal_nan=True)


def test_a_teacher_that_cannot_sample_is_named(make_trainer):
    trainer = make_trainer(seq_kd=True)
    spoil(trainer.teacher_model, math.nan)
    with pytest.raises(FloatingPointError, match="the teacher cannot sample"):
        trainer.train()


def test_masked_ids_that_the_loss_can_bear_do_not_stop_it(make_trainer):
    trainer = make_trainer(beta=0.5, train_dataset=UNEQUAL)
    spoil(trainer.teacher_model, -math.inf)
    spoil(trainer.model, -math.inf)
    with pytest.warns(UserWarning, match="student's logits hold -inf"):
        assert math.isfinite(trainer.train().training_loss)


@pytest.mark.parametrize("error", [AssertionError, ValueError, RuntimeError])
def test_a_model_whose_kernels_take_only_half_precision_still_teaches(make_trainer, teacher, error):
    def only_half(layer, inputs):
        if inputs[0].dtype == torch.float32:
            raise error("only half precision is supported")

    model = AutoModelForCausalLM.from_pretrained(teacher, dtype=torch.bfloat16)
    model.model.layers[0].mlp.register_forward_pre_hook(only_half)
    trainer = make_trainer(teacher_model=model, bf16=True, seq_kd=True)
    with pytest.warns(UserWarning, match="cannot compare the teacher's half precision.*only half precision"):
        assert math.isfinite(trainer.train().training_loss)


@pytest.mark.parametrize(
    ("has_bf16", "saved", "loaded"),
    [(False, torch.bfloat16, torch.float32), (False, torch.float16, "auto"), (True, torch.bfloat16, "auto")],
)
def test_a_gpu_that_emulates_bfloat16_gets_no_teacher_in_it(has_bf16, saved, loaded, monkeypatch, tmp_path):
    tiny_model("bytes").to(saved).save_pretrained(tmp_path)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: has_bf16)
    assert frozen_dtype(torch.device("cuda"), tmp_path, {}) == loaded
