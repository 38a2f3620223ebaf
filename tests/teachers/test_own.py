"""The student as its own teacher."""

import copy

import pytest
import torch
from peft import LoraConfig, PromptTuningConfig
from transformers import AutoModelForCausalLM, TrainerCallback

from gold import GOLDConfig
from support import losses, weights

ADAPTERS = {
    "full": None,
    "lora": LoraConfig(target_modules=["q_proj"], init_lora_weights=False, task_type="CAUSAL_LM"),
    "lora on the head": LoraConfig(target_modules=["q_proj", "lm_head"], task_type="CAUSAL_LM"),
    "a head in full": LoraConfig(
        target_modules=["q_proj"], modules_to_save=["lm_head"], task_type="CAUSAL_LM"
    ),
    "pissa": LoraConfig(target_modules=["q_proj"], init_lora_weights="pissa", task_type="CAUSAL_LM"),
    "prompt": PromptTuningConfig(num_virtual_tokens=2, task_type="CAUSAL_LM"),
}
STEPS = {"max_steps": 3, "optim": "sgd", "learning_rate": 0.5, "teacher_system_prompt": "Be brief."}

pytestmark = pytest.mark.slow


@pytest.fixture
def make(make_trainer):
    def make(kind, adapter="full", **options):
        own = {
            "teacher_model": None,
            "teacher_model_kind": kind,
            "peft_config": copy.deepcopy(ADAPTERS[adapter]),
        }
        return make_trainer(**{**own, **STEPS, **options})

    return make


def assert_train_alike(first, second):
    for trainer in (first, second):
        trainer.train()
    assert losses(first) == pytest.approx(losses(second), rel=1e-4)
    torch.testing.assert_close(weights(first.model), weights(second.model), atol=1e-5, rtol=1e-4)


def held_bytes(*models):
    return sum(
        {weight.data_ptr(): weight.nbytes for model in models for weight in model.parameters()}.values()
    )


@pytest.mark.parametrize("adapter", ADAPTERS)
@pytest.mark.parametrize("source", [{"lmbda": 0.5}, {"seq_kd": True}], ids=str)
def test_base_is_the_student_as_it_was_given(make, student, adapter, source):
    assert_train_alike(make("base", adapter, **source), make(None, adapter, teacher_model=student, **source))


@pytest.mark.parametrize("adapter", ADAPTERS)
def test_live_is_an_average_that_keeps_nothing(make, adapter):
    assert_train_alike(make("live", adapter), make("ema", adapter, teacher_update_rate=1.0))


@pytest.mark.parametrize("kind", ["base", "live", "ema"])
@pytest.mark.parametrize("bf16", [False, True])
def test_with_lora_there_is_one_copy_of_the_base(make, kind, bf16):
    trainer = make(kind, "lora", bf16=bf16)
    trainer.train()
    adapter = sum(weight.nbytes for weight in trainer.model.parameters() if weight.requires_grad)
    assert held_bytes(trainer.model, trainer.teacher_model) == held_bytes(trainer.model) + adapter * (
        kind == "ema"
    )
    assert all(log["grad_norm"] > 0 for log in trainer.state.log_history[:-1])


def test_the_base_of_an_adapter_that_goes_on_training_has_that_adapter(make, tmp_path):
    (first := make("base", "lora")).train()
    first.save_model(folder := str(tmp_path / "adapter"))
    trainer = make("base", model=folder)
    assert held_bytes(trainer.model, trainer.teacher_model) < 1.1 * held_bytes(trainer.model)
    assert_train_alike(trainer, make(None, model=folder, teacher_model=folder))


@pytest.mark.parametrize(("adapter", "options"), [("full", {}), ("lora", {}), ("full", {"bf16": True})])
def test_the_average_follows_its_definition(make, adapter, options):
    class Averaging(TrainerCallback):
        def on_train_begin(self, args, state, control, model, **_):
            self.weights = weights(model).double()

        def on_step_end(self, args, state, control, model, **_):
            if state.global_step % 2 == 0:
                self.weights = 0.99 * self.weights + 0.01 * weights(model)

    averaging, rates = Averaging(), {"teacher_update_rate": 0.01, "teacher_sync_steps": 2}
    trainer = make("ema", adapter, max_steps=5, callbacks=[averaging], **rates, **options)
    first = weights(trainer.teacher_model)
    trainer.train()
    torch.testing.assert_close(weights(trainer.teacher_model).double(), averaging.weights, atol=2e-7, rtol=0)
    assert (weights(trainer.teacher_model) - first).abs().max() > 1e-5


@pytest.mark.parametrize("adapter", ["full", "lora on the head"])
@pytest.mark.parametrize("kind", ["base", "live", "ema"])
def test_a_run_resumes_to_the_same_bits(make, tmp_path, kind, adapter):
    options = {"save_strategy": "steps", "save_steps": 2, "max_steps": 4, "lmbda": 0.5}
    (whole := make(kind, adapter, **options)).train()
    resumed = make(kind, adapter, **options, output_dir=str(tmp_path / "resumed"))
    resumed.train(str(tmp_path / "run/checkpoint-2"))
    assert torch.equal(weights(resumed.model), weights(whole.model))
    assert torch.equal(weights(resumed.teacher_model), weights(whole.teacher_model))


def test_a_checkpoint_without_its_average_is_not_taken_for_whole(make, tmp_path):
    make("ema", save_strategy="steps", save_steps=2).train()
    (tmp_path / "run/checkpoint-2/ema_teacher/weights.safetensors").unlink()
    with pytest.raises(ValueError, match="has no ema_teacher"):
        make("ema").train(str(tmp_path / "run/checkpoint-2"))


def test_an_average_that_a_resumed_run_gains_starts_from_the_checkpoint(make, tmp_path):
    make("base", save_strategy="steps", save_steps=2).train()
    checkpoint = str(tmp_path / "run/checkpoint-2")
    with pytest.raises(ValueError, match="differs in the teacher"):
        make("ema").train(checkpoint)
    trainer = make("ema", resume_despite_changes=True, teacher_sync_steps=9)
    trainer.train(checkpoint)
    assert torch.equal(
        weights(trainer.teacher_model), weights(AutoModelForCausalLM.from_pretrained(checkpoint))
    )


@pytest.mark.parametrize("adapter", ["full", "lora on the head"])
def test_it_can_be_one_of_several(make, student, teacher, adapter):
    kinds = {
        "old": {"teacher_model_kind": "base"},
        "mean": {"teacher_model_kind": "ema", "teacher_update_rate": 1.0},
    }
    named = {"old": student, "mean": {"teacher_model_kind": "live"}}
    assert_train_alike(
        *(make(None, adapter, teacher_model_name_or_path={"a": teacher, **each}) for each in (kinds, named))
    )


def test_what_cannot_teach_is_refused(make, teacher):
    with pytest.raises(ValueError, match="teacher_system_prompt, use_privileged_context"):
        make("live", teacher_system_prompt=None).train()
    with pytest.raises(ValueError, match="leave out teacher_model"):
        make("base", teacher_model=teacher)
    for options, message in (
        ({"teacher_model_kind": "self"}, "must be one of"),
        ({"teacher_model_kind": "base", "teacher_update_rate": 0.5}, "needs teacher_model_kind='ema'"),
        ({"teacher_model_kind": "ema", "teacher_update_rate": 0}, "above 0"),
        ({"teacher_model_kind": "ema", "teacher_sync_steps": 0.5}, "whole number"),
        ({"teacher_model_kind": "live", "teacher_model_name_or_path": "x"}, "leave out teacher_model_name"),
    ):
        with pytest.raises(ValueError, match=message):
            GOLDConfig("unused", **options)


def test_a_student_that_reads_an_instruction_as_the_teacher_gets_one_recipe(make_trainer, student):
    unset = {"teacher_system_prompt": "Be brief.", "lmbda": None, "learning_rate": None}
    ways = {"teacher_model_kind": "base"}, {}, {"teacher_model_name_or_path": student}
    runs = [make_trainer(teacher_model=None, **unset, **way).args for way in ways]
    assert {(args.lmbda, args.learning_rate) for args in runs} == {(1, runs[0].learning_rate)}
