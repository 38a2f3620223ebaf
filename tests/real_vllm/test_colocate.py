import copy
import gc
import re
import weakref

import pytest
import torch
from engines import (
    COLOCATED,
    PROMPTS,
    TRAINING,
    assert_follows_training,
    assert_loops_with_tools,
    engine_greedy,
    gaps,
    gaps_under_sharding,
    run_on_two_processes,
    sample,
    save_student,
    student_greedy,
    student_model,
)
from peft import LoraConfig

from support import tokenizer


@pytest.fixture
def colocated(make_trainer, monkeypatch):
    """Its students are objects, which have no folder that vLLM could load."""
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
    import cpu_worker  # noqa: F401

    def make(model=None, **arguments):
        model = model or student_model("qwen3", tie_word_embeddings=True)
        settings = {**TRAINING, **COLOCATED, **arguments}
        return make_trainer(model=model, processing_class=tokenizer("bytes"), **settings)

    return make


def test_a_tied_student_is_followed_and_sampled_as_asked(colocated):
    (set_threads := torch.set_num_threads)(2)
    trainer = colocated(vllm_max_model_length=96)
    assert torch.get_num_threads() == 2
    set_threads(1)
    assert_follows_training(trainer)
    config = trainer._run.vllm._llm.llm_engine.vllm_config
    assert (config.model_config.max_model_len, config.cache_config.gpu_memory_utilization) == (96, 0.1)

    copies = [PROMPTS[1]] * 3
    drawn = sample(trainer, copies).ids
    assert len(set(map(tuple, drawn))) == 3
    assert drawn == sample(trainer, copies).ids != sample(trainer, copies, seed=1).ids

    greedy = engine_greedy(trainer)
    assert sample(trainer, top_k=1).ids == sample(trainer, top_p=1e-6).ids == greedy
    first = greedy[0][0]
    assert sample(trainer, do_sample=False, eos_token_id=[0, first]).ids[0] == [first]
    assert first not in sample(trainer, do_sample=False, suppress_tokens=[first]).ids[0]
    assert sample(trainer, []).ids == []


def test_lora_on_the_head_of_a_tied_student_survives_sleep(colocated):
    adapter = LoraConfig(target_modules=["q_proj", "down_proj", "lm_head"], lora_alpha=64, use_dora=True)
    trainer = colocated(peft_config=adapter, vllm_enable_sleep_mode=True)
    assert_follows_training(trainer)
    llm = trainer._run.vllm._llm
    assert llm.llm_engine.is_sleeping()
    assert not any(llm.apply_model(lambda model: any(weight.any() for weight in model.parameters())))
    assert engine_greedy(trainer) == student_greedy(trainer)


def test_weights_are_sent_only_as_often_as_asked(colocated):
    trainer = colocated(vllm_sync_frequency=2, max_steps=4, vllm_model_impl="transformers")
    trainer.train()
    assert [gap < 1e-3 for gap in gaps(trainer)] == [True, False, True, False]
    assert trainer._run.vllm._llm.llm_engine.model_config.using_transformers_backend()


def test_a_resumed_run_samples_from_the_checkpoint(colocated, tmp_path):
    trainer = colocated(max_steps=3, save_strategy="steps", save_steps=2)
    trainer.train()
    unbroken = copy.deepcopy(trainer.model.state_dict())
    # The engine now holds other weights for the very step that the run resumes at.
    trainer._run.vllm.forget_weights()
    engine_greedy(trainer, step=2)
    trainer.train(resume_from_checkpoint=str(tmp_path / "run/checkpoint-2"))
    assert max(gaps(trainer)) < 1e-3
    torch.testing.assert_close(trainer.model.state_dict(), unbroken, rtol=0, atol=0)


def test_completions_follow_the_pattern(colocated):
    trainer = colocated(vllm_structured_outputs_regex=r"\d\d", max_steps=1)
    trainer.train()
    assert gaps(trainer)[0] < 1e-3
    for *text, stop in sample(trainer).ids:
        assert re.fullmatch(r"\d\d", tokenizer("bytes").decode(text))
        assert stop in trainer.generation_config.eos_token_id
    trainer.args.vllm_structured_outputs_regex = "(unclosed"
    with pytest.raises(ValueError, match="vLLM refuses the sampling settings"):
        sample(trainer)


def test_a_model_that_transformers_renames_is_followed(colocated):
    model = student_model("gpt_neox")
    model.config.num_attention_heads = 1
    assert_follows_training(colocated(type(model)(model.config)))


def test_under_mixed_precision_the_engine_computes_as_the_student_does(colocated):
    trainer = colocated(bf16=True)
    trainer.train()
    assert trainer._run.vllm._llm.llm_engine.model_config.dtype == torch.bfloat16
    assert max(gaps(trainer)) < 0.1


def test_logits_far_from_zero_are_not_rounded(colocated):
    model = student_model()
    model.lm_head.weight.data += 4 * torch.randn(model.config.hidden_size).sign()
    model.lm_head.weight.data = model.lm_head.weight.data.bfloat16().float()
    trainer = colocated(model, bf16=True, max_steps=1)
    trainer.train()
    assert gaps(trainer)[0] < 0.1


def test_a_dropped_trainer_frees_its_engine_but_not_the_process_group(colocated):
    engine = colocated()._run.vllm
    (model,) = engine._llm.apply_model(weakref.ref)
    del engine
    for _ in range(2):
        gc.collect()
    assert model() is None
    assert torch.distributed.is_initialized()


def test_an_unknown_engine_argument_is_named(colocated):
    with pytest.raises(ValueError, match=r"vllm_engine_kwargs.*'turbo'"):
        colocated(vllm_engine_kwargs={"turbo": True})


def test_two_processes_share_one_engine(tmp_path):
    assert run_on_two_processes(tmp_path, vllm_tensor_parallel_size=2, **COLOCATED) == 0


def test_each_process_has_an_engine_under_fsdp_and_zero(teacher, tmp_path):
    student = save_student(tmp_path / "student", tie_word_embeddings=True)
    for run, (first, updated) in gaps_under_sharding(tmp_path, student, teacher, **COLOCATED).items():
        assert max(first, updated) < 1e-3, run


def test_a_tool_loop_samples_each_turn_from_the_engine(colocated):
    assert_loops_with_tools(colocated)
