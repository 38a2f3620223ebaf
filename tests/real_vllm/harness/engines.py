"""Tiny students, the settings that run vLLM on a CPU, and the check that an engine follows its student."""

import contextlib
import copy
import json
import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

from distributed import worker
from distributed.setups import environment_of
from gold.generation.base import seeded
from support import chat, demo_rows, encode, tiny_model, tokenizer

CONTEXT = 128
CPU_ARGUMENTS = {
    "worker_cls": "cpu_worker.Worker",
    "enforce_eager": True,
    "max_num_seqs": 8,
    "kv_cache_memory_bytes": 2**24,
    "compilation_config": {"custom_ops": ["none"]},
    "kernel_config": {"enable_jit_warmup": False},
    "block_size": 32,
}
COLOCATED = {"vllm_engine_kwargs": CPU_ARGUMENTS, "vllm_gpu_memory_utilization": 0.1}
TRAINING = {
    "use_vllm": True,
    "lmbda": 1.0,
    "learning_rate": 0.03,
    "lr_scheduler_type": "constant",
    "max_length": CONTEXT,
    "max_completion_length": 4,
}
# The first fills a block, so that a prefix cache which was not reset would serve it.
PROMPTS = [encode("bytes", "Hugging Face distils 204 apples into 20. " * 3)[:40], encode("bytes", "Name a")]


def student_model(kind="llama", seed=0, name="bytes", **settings):
    """vLLM's CPU attention has no head size below 32."""
    config = tiny_model(name, kind, **settings).config
    config.head_dim = 32
    torch.manual_seed(seed)
    return AutoModelForCausalLM.from_config(config)


def save_student(folder, name="bytes", **settings):
    student_model(name=name, **settings).save_pretrained(folder)
    tokenizer(name).save_pretrained(folder)
    return str(folder)


def sample(trainer, prompts=PROMPTS, step=None, seed=0, **settings):
    config = copy.deepcopy(trainer.generation_config)
    vars(config).update(settings)
    with seeded(trainer.args.device, seed):
        step = trainer.state.global_step if step is None else step
        trainer._run.vllm.follow(trainer.model, step)
        return trainer._run.vllm.generate(prompts, config)


def engine_greedy(trainer, prompts=PROMPTS, step=None):
    return sample(trainer, prompts, step, do_sample=False, eos_token_id=None).ids


@torch.no_grad()
def student_greedy(trainer, prompts=PROMPTS):
    rows = [list(prompt) for prompt in prompts]
    for row in rows:
        for _ in range(trainer.args.max_completion_length):
            row.append(trainer.model(input_ids=torch.tensor([row])).logits[0, -1].argmax().item())
    return [row[len(prompt) :] for row, prompt in zip(rows, prompts, strict=True)]


def gaps(trainer):
    return [entry["sampler_gap"] for entry in trainer.state.log_history if "sampler_gap" in entry]


def assert_follows_training(trainer):
    before = engine_greedy(trainer)
    assert before == student_greedy(trainer)
    trainer.train()
    after = engine_greedy(trainer)
    assert after == student_greedy(trainer)
    assert after != before
    assert len(gaps(trainer)) == trainer.args.max_steps
    assert max(gaps(trainer)) < 1e-3


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def run_on_two_processes(folder, **settings):
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    launch += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    script = [Path(__file__).with_name("two_processes.py"), folder, json.dumps(settings)]
    with subprocess.Popen([*launch, *script]) as process:
        try:
            return process.wait(timeout=480)
        finally:
            # torchrun ends its workers when it is asked to stop, but not when it is killed.
            process.terminate()


def gaps_under_sharding(folder, student, teacher, **settings):
    """Trains under accelerate's own FSDP2 and ZeRO-3, and returns each run's `sampler_gap` at each step."""
    settings |= {**TRAINING, "max_steps": 2, "per_device_train_batch_size": 1, "logging_steps": 1}
    settings |= {"bf16": False, "save_strategy": "no", "disable_tqdm": True}
    adapter = {"target_modules": ["q_proj", "down_proj"], "lora_alpha": 64}
    data = {"student": student, "teacher": teacher, "rows": demo_rows()[:4], "held_out": demo_rows()[:2]}
    jobs = {
        f"{setup} {kind}": {
            **data,
            "lora": lora,
            "environment": environment_of(setup),
            "settings": {**settings, "output_dir": str(folder / f"{setup} {kind}")},
        }
        for setup in ("fsdp2", "zero3")
        for kind, lora in (("full", None), ("lora", adapter))
    }
    (folder / "jobs.json").write_text(json.dumps(list(jobs.values())))
    shared = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "DS_ACCELERATOR": "cpu"}
    processes = [
        subprocess.Popen(
            [sys.executable, worker.__file__, folder / "jobs.json"],
            env={**os.environ, **shared, "RANK": rank, "LOCAL_RANK": rank},
        )
        for rank in "01"
    ]
    try:
        assert [process.wait(timeout=480) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    results = {name: json.loads((folder / f"{name}.0.json").read_text()) for name in jobs}
    assert not [result["error"] for result in results.values() if "error" in result]
    return {name: [entry["sampler_gap"] for entry in result["logs"]] for name, result in results.items()}


class Server:
    """`vllm serve`, which a test can restart with other flags."""

    def __init__(self, model, log):
        self.model, self.port, self._log, self._process = model, free_port(), log, None

    def start(self, *flags, dev_mode=True):
        self.stop()
        command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", self.model, *flags]
        arguments = {"host": "127.0.0.1", "port": self.port, "dtype": "float32", "max_model_len": CONTEXT}
        for name, value in {**arguments, "gpu_memory_utilization": 0.1, **CPU_ARGUMENTS}.items():
            command.append(f"--{name.replace('_', '-')}")
            if value is not True:
                command.append(value if isinstance(value, str) else json.dumps(value))
        with self._log.open("a") as log:
            self._process = subprocess.Popen(
                command,
                env={**os.environ, "VLLM_SERVER_DEV_MODE": str(int(dev_mode))},
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def stop(self):
        if self._process is not None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
            self._process = None


def assert_loops_with_tools(make):
    def add(a: int) -> int:
        """Adds one.

        Args:
            a: A number.
        """
        return a + 1

    # The pattern makes every turn a call.
    call = re.escape('{"name": "add", "arguments": {"a": 1}}').replace("\\ ", " ")
    options = {"vllm_structured_outputs_regex": call, "max_tool_calling_iterations": 1, "max_steps": 1}
    trainer = make(tools=[add], train_dataset=[chat("Q")] * 2, max_completion_length=110, **options)
    trainer.train()
    log = trainer.state.log_history[0]
    assert (log["tools/call_frequency"], log["tools/failure_frequency"]) == (1, 0)
    assert log["sampler_gap"] < 1e-3
