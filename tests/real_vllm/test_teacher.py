"""A teacher with another tokenizer, on a stock `vllm serve` and in `gold generate`, and a served student."""

import copy
import json
import subprocess
import sys
import threading

import pytest
from datasets import load_dataset
from engines import CONTEXT, CPU_ARGUMENTS, Server, save_student, student_greedy
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback

import gold
from gold.cli import main
from gold.vllm.client import TeacherClient
from support import chat, demo_rows, losses, tokenizer

SETTINGS = {"lmbda": 1.0, "max_steps": 3, "optim": "sgd", "max_length": CONTEXT - 1, "teacher_top_k": 20}


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    """With no padded ids: a random model puts them in its top k, and vLLM dies when it spells one."""
    return save_student(tmp_path_factory.mktemp("teacher"), "pieces", seed=1, padding=0)


@pytest.fixture(scope="module")
def server(teacher, tmp_path_factory):
    server = Server(teacher, tmp_path_factory.mktemp("log") / "server.log")
    server.url = f"http://127.0.0.1:{server.port}"
    server.start(dev_mode=False)
    yield server
    server.stop()


@pytest.fixture
def connect(server, make_trainer):
    return lambda **settings: make_trainer(
        **SETTINGS | settings, teacher_model=None, teacher_model_server_url=server.url
    )


@pytest.fixture
def store(teacher, tmp_path):
    (tmp_path / "rows.json").write_text(
        json.dumps([{"question": "Why so?"}, {"question": "How?"}, demo_rows()[0]])
    )

    def run(name, *flags, launch=main):
        paths = ["--dataset_name", tmp_path / "rows.json", "--output_dir", tmp_path / name]
        common = ["--teacher_model_name_or_path", teacher, "--max_completion_length", 4, "--temperature", 0]
        assert launch(["generate", *map(str, [*paths, *common, "--teacher_top_k", 8, *flags])]) == 0
        return load_dataset(str(tmp_path / name), split="train", cache_dir=tmp_path / "cache")[:]

    return run


def assert_alike(rows, local):
    assert rows["messages"] == local["messages"]
    for theirs, own in zip(rows["top_logprobs"], local["top_logprobs"], strict=True):
        assert [log for logs in theirs for log in logs or ()] == pytest.approx(
            [log for logs in own for log in logs or ()], rel=0.02
        )


@pytest.mark.parametrize("settings", [{}, {"beta": 1.0}, {"lmbda": 0.0, "seq_kd": True, "top_k": 1}])
def test_a_stock_server_gives_the_local_loss(connect, make_trainer, settings):
    served, local = connect(**settings), make_trainer(**SETTINGS | settings)
    for trainer in (served, local):
        trainer.train()
    assert losses(served) == pytest.approx(losses(local), rel=1e-4)
    assert not served._run.parts.pairings[0].teacher.server._has_token_endpoint


def test_its_cap_on_k_and_another_tokenizer_are_found_at_the_start(connect, student):
    with pytest.raises(ValueError, match="--max-logprobs 21"):
        connect(teacher_top_k=21)
    with pytest.raises(ValueError, match="whose tokenizer is not that of"):
        connect(teacher_tokenizer_name_or_path=student)


def test_a_store_from_the_server_is_the_local_one(server, store, teacher):
    assert_alike(store("served", "--teacher_model_server_url", server.url), store("local"))
    chat = ["--teacher_server_api", "chat", "--teacher_tokenizer_name_or_path", teacher]
    rows = store("chat", "--teacher_model_server_url", server.url, *chat)
    assert rows["is_cut_off"] == [True, True, False]
    assert any(rows["top_ids"][0])


def test_a_restart_is_waited_out_and_the_token_endpoint_gives_the_same_loss(server, connect, make_trainer):
    class Restart(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 1:
                server.stop()
                threading.Timer(0.5, server.start, ["--enable-scale-out"], {"dev_mode": False}).start()

    local, restarted = make_trainer(**SETTINGS), connect(callbacks=[Restart()])
    for trainer in (local, restarted):
        trainer.train()
    (fast := connect()).train()
    assert fast._run.parts.pairings[0].teacher.server._has_token_endpoint
    assert losses(restarted) == pytest.approx(losses(local), rel=1e-4)
    assert losses(fast) == pytest.approx(losses(local), rel=1e-4)


def test_an_exported_adapter_is_served_as_it_was_trained(server, make_trainer, tmp_path):
    tokens = copy.deepcopy(tokenizer("bytes"))
    tokens.chat_template = None
    adapter = LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"], init_lora_weights=False)
    trainer = make_trainer(
        model=save_student(tmp_path / "base"), processing_class=tokens, peft_config=adapter
    )
    trainer.train()
    trainer.save_model()
    assert main(f"export --model {tmp_path}/run --output_dir {tmp_path}/plain".split()) == 0
    server.model = str(tmp_path / "plain")
    server.start(dev_mode=False)
    body = {**chat("Why so?"), "temperature": 0, "max_tokens": 4, "return_token_ids": True}
    (choice,) = TeacherClient(server.url, 240).post("/v1/chat/completions", body)["choices"]
    trainer.args.max_completion_length = 4
    assert [choice["token_ids"]] == student_greedy(
        trainer, trainer.data_collator([chat("Why so?")])["prompts"].tolist()
    )


def test_a_derived_student_is_served_as_transformers_runs_it(server, teacher, tmp_path):
    changes = {"tokenizer": teacher, "add_tokens": 20, "num_layers": 1, "intermediate_size": 32}
    gold.derive(
        save_student(tmp_path / "source", num_hidden_layers=2), tmp_path / "cut", demo_rows()[:40], **changes
    )
    server.model = str(tmp_path / "cut")
    server.start(dev_mode=False)
    row = {"messages": demo_rows()[0]["messages"][:1]}
    body = {**row, "temperature": 0, "max_tokens": 4, "return_token_ids": True}
    reply = TeacherClient(server.url, 240).post("/v1/chat/completions", body)
    tokens = AutoTokenizer.from_pretrained(server.model)
    prompt = tokens.apply_chat_template(row["messages"], add_generation_prompt=True, return_tensors="pt")
    ids = AutoModelForCausalLM.from_pretrained(server.model).generate(**prompt, max_new_tokens=4)
    assert reply["prompt_token_ids"] + reply["choices"][0]["token_ids"] == ids[0].tolist()


def test_a_store_from_an_engine_in_the_process_is_the_local_one(store):
    engine = json.dumps(CPU_ARGUMENTS | {"gpu_memory_utilization": 0.1})
    flags = ["--use_vllm", "--vllm_engine_kwargs", engine, "--max_length", CONTEXT - 1]
    rows = store("vllm", *flags, launch=lambda words: subprocess.call([sys.executable, "-m", "gold", *words]))
    assert_alike(rows, store("local"))
