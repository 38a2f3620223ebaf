import re

import pytest
import store_communicator
import torch
from engines import (
    TRAINING,
    Server,
    assert_follows_training,
    assert_loops_with_tools,
    engine_greedy,
    free_port,
    gaps,
    run_on_two_processes,
    sample,
    save_student,
    student_greedy,
    student_model,
)
from peft import LoraConfig

from gold.vllm import transfer, weights
from support import tokenizer

TRL_FLAGS = (
    *("--weight-transfer-config", '{"backend": "nccl"}', "--logprobs-mode", "processed_logprobs"),
    *("--max-logprobs", "100", "--model-impl", "vllm", "--enable-scale-out"),
)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    server = Server(save_student(folder / "student", tie_word_embeddings=True), folder / "log.txt")
    # Sampling must not pick these up.
    (folder / "student/generation_config.json").write_text('{"repetition_penalty": 0.2, "top_k": 1}')
    server.start()
    yield server
    server.stop()


@pytest.fixture
def served(server, make_trainer):
    settings = {**TRAINING, "vllm_mode": "server", "vllm_server_port": server.port}

    def make(model=None, **arguments):
        model = model or student_model(tie_word_embeddings=True, seed=3)
        return make_trainer(model=model, processing_class=tokenizer("bytes"), **{**settings, **arguments})

    return make


def test_a_tied_student_is_followed_through_a_folder(served, monkeypatch):
    monkeypatch.setattr(weights, "_BUCKET_BYTES", 2**14)
    trainer = served()
    assert_follows_training(trainer)
    copies = [[5, 6, 7]] * 3
    drawn = sample(trainer, copies).ids
    assert len(set(map(tuple, drawn))) == 3
    assert sample(trainer, copies).ids == drawn
    first = engine_greedy(trainer)[0][0]
    assert sample(trainer, do_sample=False, eos_token_id=[first]).ids[0] == [first]
    assert first not in sample(trainer, do_sample=False, suppress_tokens=[first]).ids[0]


def test_a_lora_student_is_followed(served):
    assert_follows_training(served(peft_config=LoraConfig(target_modules="all-linear", lora_alpha=64)))


def test_a_tool_loop_samples_each_turn_from_the_server(served):
    assert_loops_with_tools(served)


def test_a_new_run_resumes_to_the_same_weights(served, tmp_path):
    unbroken = served(save_strategy="steps", save_steps=1)
    unbroken.train()
    resumed = served()
    resumed.train(resume_from_checkpoint=str(tmp_path / "run/checkpoint-1"))
    assert max(gaps(resumed)) < 1e-3
    torch.testing.assert_close(resumed.model.state_dict(), unbroken.model.state_dict(), rtol=0, atol=0)


def test_completions_follow_the_pattern_and_stale_weights_show(served):
    trainer = served(vllm_structured_outputs_regex=r"\d\d", vllm_sync_frequency=2)
    trainer.train()
    assert [gap < 1e-3 for gap in gaps(trainer)] == [True, False]
    for *text, stop in sample(trainer).ids:
        assert re.fullmatch(r"\d\d", tokenizer("bytes").decode(text))
        assert stop in trainer.generation_config.eos_token_id


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"padding": 16}, "another model.*vocab_size"),
        ({"kind": "qwen3"}, "another model.*model_type"),
        ({"tie_word_embeddings": False}, "ties the head"),
    ],
)
def test_a_student_that_the_server_cannot_become_is_refused(settings, message, served):
    with pytest.raises(ValueError, match=message):
        served(student_model(**settings))


def test_two_processes_with_whole_and_sharded_students(server, tmp_path):
    url = f"http://127.0.0.1:{server.port}"
    assert run_on_two_processes(tmp_path, vllm_mode="server", vllm_server_base_url=url) == 0


@pytest.mark.parametrize(
    ("backend", "server_device", "device", "expected"),
    [
        ({"backend": "nccl"}, "cuda", "cuda:1", True),
        ({"backend": "nccl"}, "cuda", "cpu", False),
        ({"backend": "nccl"}, "cpu", "cuda", False),
        ({"backend": "ipc"}, "cuda", "cuda", False),
        (None, "cuda", "cuda", False),
    ],
)
def test_nccl_is_chosen_only_where_it_works(backend, server_device, device, expected):
    config = {"weight_transfer_config": backend, "device_config": {"device": server_device}}
    assert transfer.can_use_nccl(config, torch.device(device)) is expected


def test_a_server_restarted_as_for_trl_takes_weights_either_way(server, served, monkeypatch):
    trainer = served(vllm_sync_frequency=9)
    before = engine_greedy(trainer)
    server.start(*TRL_FLAGS)
    with pytest.warns(UserWarning, match="was restarted"):
        assert engine_greedy(trainer) == before == student_greedy(trainer)

    monkeypatch.setattr(store_communicator.TARGET, store_communicator.StoreCommunicator)
    monkeypatch.setattr(transfer, "can_use_nccl", lambda *_: True)
    monkeypatch.setattr(weights, "_BUCKET_BYTES", 2**14)
    with pytest.raises(ConnectionError, match=r"vllm_group_port=.*must be free"):
        served(vllm_group_port=server.port)
    native = served(student_model(tie_word_embeddings=True, seed=4), vllm_group_port=free_port())
    assert isinstance(native._run.vllm._transfer, transfer.NCCLTransfer)
    assert_follows_training(native)

    # The group is formed anew, on the same port, after another run has used the server.
    trainer._run.vllm._relabel()
    assert engine_greedy(trainer, step=9) == before
    with pytest.warns(UserWarning, match="was restarted"):
        assert engine_greedy(native) == student_greedy(native)


def test_samples_made_a_step_ahead_are_stale_and_weighted(served):
    trainer = served(max_staleness=1, max_steps=3, learning_rate=1e-3)
    trainer.train()
    importance = [entry["importance_weight"] for entry in trainer.state.log_history if "loss" in entry]
    assert gaps(trainer)[0] < 1e-3 < min(gaps(trainer)[1:])
    assert [abs(weight - 1) < 1e-4 for weight in importance] == [True, False, False]
