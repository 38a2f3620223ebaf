"""The client against a stand-in that can fail. tests/real_vllm runs it against the real server."""

import json
import math
import socket
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, TrainerCallback

from proving import proves
from support import Recording, chat, save_model

EMBEDDING = "model.embed_tokens.weight"
ONLY_CROSS_ENTROPY = {"uld_distillation_weight": 0.0, "uld_crossentropy_weight": 1.0}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        path = self.path.partition("?")[0]
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
        self.server.paths.append(path)
        self.server.key = self.headers.get("Authorization")
        status, answer = self.server.faults.get(path, lambda: None)() or (200, self.server.answer(path, body))
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    do_GET = do_POST

    def log_message(self, *_):
        """Keeps requests out of the tests' output."""


class StandIn(ThreadingHTTPServer):
    """`faults` maps a path to a function that runs first, and may return a status and an answer."""

    def __init__(self, model):
        super().__init__(("127.0.0.1", 0), Handler)
        self.faults, self.paths, self.requests, self.scores = {}, [], [], [-1.0, -2.0]
        self.model = {"model": model, "dtype": "torch.float32", "max_model_len": 256, "revision": None}
        self.model |= {"logprobs_mode": "raw_logprobs", "hf_config_path": None, "hf_overrides": {}}
        self.layout = "Embedding(embedding_dim=32, org_vocab_size=710)"
        self.names = [EMBEDDING, "model.layers.0.mlp.weight", "lm_head.weight"]
        self.restart()

    def restart(self):
        self.label, self.weights = "default", None

    def answer(self, path, body):
        if path == "/update_weight_version":
            self.label = body["new_version"]
        elif path == "/collective_rpc" and body["method"] == "reload_weights":
            self.weights = load_file(next(Path(body["kwargs"]["weights_path"]).iterdir()))
        elif path == "/v1/completions":
            self.requests.append(body)
            # The first id tells the test whether the weights had come.
            ids = [5 if self.weights is None else 6, 7]
            choice = {
                "token_ids": ids,
                "logprobs": {"token_logprobs": self.scores},
                "finish_reason": "length",
            }
            choice["prompt_logprobs"] = [{str(id): {"logprob": -3.0}} for id in body["prompt"]]
            return {"choices": [{**choice, "weight_versions": [{"version": self.label}]}]}
        config = {
            "model_config": self.model,
            "weight_transfer_config": None,
            "device_config": {"device": "cpu"},
        }
        return {
            "/server_info": {"vllm_config": config},
            "/weight_info": {"weight_version": self.label},
            "/weight_checker": {"checksums": {f"dp0:tp0:{name}": "" for name in self.names}},
            "/collective_rpc": {"results": [self.layout]},
            "/reset_prefix_cache": {"success": True},
            "/tokenize": {"tokens": [1]},
        }.get(path)

    def handle_error(self, *_):
        """A client that has given up closes its connection."""


@pytest.fixture
def server(student):
    with StandIn(student) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def connect(server, make_trainer):
    settings = {"use_vllm": True, "vllm_mode": "server", "vllm_server_port": server.server_port, "lmbda": 1.0}
    return lambda **arguments: make_trainer(**{**settings, **arguments})


def sample(trainer, prompts=([3, 4],), step=0):
    trainer._run.vllm.follow(trainer.model, step)
    return trainer._run.vllm.generate(list(prompts), trainer.generation_config)


def once(fault):
    faults = [fault]
    return lambda: faults.pop()() if faults else None


@proves("use_vllm", "vllm_sync_frequency")
def test_training_sends_weights_when_due_and_leaves_no_folder(server, connect, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "made-up")
    trainer = connect(max_steps=3, vllm_sync_frequency=2)
    trainer.train()
    assert server.paths.count("/reset_prefix_cache") == 2
    assert len({request["seed"] for request in server.requests}) == 6
    assert "sampler_gap" in trainer.state.log_history[0]
    assert server.key == "Bearer made-up"
    trainer._run.vllm.forget_weights()
    assert sample(trainer, step=3) == ([[6, 7]], [[-1.0, -2.0]])
    assert torch.equal(server.weights[EMBEDDING], trainer.model.state_dict()[EMBEDDING])
    assert not list(Path(trainer.args.output_dir).rglob("*.safetensors"))


def test_the_transfer_is_given_a_device_with_an_index(connect, monkeypatch):
    """With no launcher, accelerate's has none, and NCCL refuses it."""
    trainer, devices = connect(), []
    monkeypatch.setattr("gold.GOLDConfig.device", torch.device("cpu:0"))
    monkeypatch.setattr("gold.vllm.transfer.can_use_nccl", lambda _, device: devices.append(device))
    trainer._run.vllm._connect()
    assert trainer.accelerator.device.index is None
    assert [device.index for device in devices] == [0]


def test_a_server_that_is_down_is_given_up_on(connect):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(ConnectionError, match=r"cannot reach .* after vllm_server_timeout=0\.1 s"):
            connect(vllm_server_port=unused.getsockname()[1], vllm_server_timeout=0.1)


def test_a_server_that_is_starting_is_waited_for(server, connect):
    server.faults["/health"] = once(lambda: (503, "starting"))
    assert sample(connect()).ids == [[6, 7]]


def test_a_slow_server_is_given_up_on(server, connect):
    trainer = connect()
    trainer._run.vllm._client._timeout = 0.2
    server.faults["/v1/completions"] = lambda: time.sleep(30)
    with pytest.raises(TimeoutError, match="did not answer /v1/completions within"):
        sample(trainer)


@pytest.mark.parametrize(
    ("path", "answer", "message"),
    [
        ("/health", (404, ""), "does not look like vLLM"),
        ("/health", (401, ""), "VLLM_API_KEY"),
        ("/server_info", (404, ""), "VLLM_SERVER_DEV_MODE=1"),
        ("/server_info", (200, {}), "does not answer as vLLM"),
        ("/weight_info", (404, ""), "too old"),
        ("/reset_prefix_cache", (200, {"success": False}), "could not reset its prefix cache"),
        ("/v1/completions", (400, "bad pattern"), "status 400: .*bad pattern"),
    ],
)
def test_refusals_are_explained(path, answer, message, server, connect):
    server.faults[path] = lambda: answer
    with pytest.raises((OSError, ValueError), match=message):
        sample(connect())


def test_a_failed_sync_is_not_taken_for_done(server, connect):
    trainer = connect()
    server.faults["/collective_rpc"] = once(lambda: (500, "no such folder"))
    with pytest.raises(OSError, match=r"no such folder.*must be able to read"):
        sample(trainer)
    with pytest.warns(UserWarning, match="sending the student's again"):
        assert sample(trainer).ids == [[6, 7]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"layout": "Embedding(embedding_dim=32, org_vocab_size=99)"}, "another model.*vocab_size is 99"),
        ({"layout": "Embedding(embedding_dim=64, org_vocab_size=710)"}, "another model.*64 wide"),
        ({"names": ["h.0.weight", "h.1.weight"]}, "another model.*num_hidden_layers is 2"),
        ({"names": [EMBEDDING]}, "ties the head"),
    ],
)
def test_another_model_is_refused_untouched(change, message, server, connect):
    vars(server).update(change)
    with pytest.raises(ValueError, match=message):
        connect()
    assert server.label == "default"


@pytest.mark.parametrize(
    ("name", "value"), [("hidden_act", "gelu"), ("rms_norm_eps", 0.01), ("mlp_bias", True)]
)
def test_a_model_of_the_same_shape_is_told_apart_by_its_config(server, connect, tmp_path, name, value):
    server.model["model"] = save_model(tmp_path / "other", "bytes", **{name: value})
    with pytest.raises(ValueError, match=f"another model.*{name} is {value!r}"):
        connect()
    server.model["model"] = str(tmp_path / "only/on/the/server")
    assert sample(connect()).ids == [[6, 7]]


def test_options_that_this_server_cannot_honour_are_refused(connect):
    with pytest.raises(ValueError, match="vllm_group_port does nothing"):
        connect(vllm_group_port=5000)
    with pytest.raises(ValueError, match="needs the student's tokenizer"):
        connect(vllm_structured_outputs_regex="a")


@pytest.mark.parametrize("moment", ["/weight_info", "/resume", "/v1/completions"])
def test_a_restart_at_any_moment_brings_the_weights_back(moment, server, connect):
    trainer = connect(vllm_sync_frequency=9)
    if moment != "/resume":
        sample(trainer)
    server.faults[moment] = once(server.restart)
    with pytest.warns(UserWarning, match="was restarted"):
        assert sample(trainer, step=1).ids == [[6, 7]]


def test_a_restart_with_another_model_is_refused(server, connect):
    trainer = connect()
    server.restart()
    server.layout = "Embedding(org_vocab_size=99)"
    with pytest.warns(UserWarning, match="was restarted"), pytest.raises(ValueError, match="another model"):
        sample(trainer)


def test_a_server_that_keeps_restarting_is_given_up_on(server, connect):
    server.faults["/v1/completions"] = server.restart
    with pytest.warns(UserWarning, match="restarted"), pytest.raises(ConnectionError, match="3 times"):
        sample(connect())


def test_a_short_context_cuts_completions_and_refuses_prompts(server, connect):
    server.model |= {"max_model_len": 4, "logprobs_mode": "processed_logprobs"}
    trainer = connect()
    with pytest.warns(UserWarning, match="cuts completions short"):
        ((scored, unscored),) = sample(trainer).log_probabilities
    assert (server.requests[0]["max_tokens"], scored) == (2, -3.0)
    assert math.isnan(unscored)
    with pytest.raises(ValueError, match="a prompt of 4 tokens fills"):
        sample(trainer, [[3] * 4])


def test_more_suppressed_ids_than_vllm_takes_are_refused(connect):
    trainer = connect()
    trainer.generation_config.suppress_tokens = list(range(1025))
    with pytest.raises(ValueError, match="can suppress only 1024"):
        sample(trainer)


@proves("max_staleness")
def test_the_next_step_is_sampled_while_this_one_trains(server, connect):
    held, seen = [], []

    class Watching(TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, **_):
            wanted = 2 * min(state.global_step + 2, 3)
            deadline = time.monotonic() + 3
            while len(server.requests) < wanted and time.monotonic() < deadline:
                time.sleep(0.01)
            seen.append(len(server.requests))
            held.append(torch.equal(server.weights[EMBEDDING], trainer.model.state_dict()[EMBEDDING]))

    trainer = connect(max_steps=3, max_staleness=1, callbacks=[Watching()])
    trainer.train()
    # Nothing is sampled for a step that will not come, so the last weights are not sent.
    assert (seen, held) == ([4, 6, 6], [True, True, False])
    ahead, server.requests = server.requests, []
    connect(max_steps=3).train()
    asked = [sorted((body["seed"], body["prompt"]) for body in bodies) for bodies in (ahead, server.requests)]
    assert asked[0] == asked[1]


def test_samples_made_ahead_are_made_again_after_a_restart(server, connect):
    trainer = connect(trainer_class=Recording, max_steps=3, max_staleness=1)
    server.faults["/v1/completions"] = lambda: server.restart() if len(server.requests) in (2, 3) else None
    with pytest.warns(UserWarning, match="was restarted"):
        trainer.train()
    assert [sample.completion for sample in trainer.samples()] == [[6, 7]] * 6


@pytest.mark.parametrize("sampled", [-1.0, -30.0])
def test_a_stale_token_counts_by_the_odds_of_the_text_before_it(server, connect, student, sampled):
    server.scores = [sampled, -2.0]
    trainer = connect(
        trainer_class=Recording,
        max_steps=1,
        max_staleness=1,
        per_device_train_batch_size=1,
        **ONLY_CROSS_ENTROPY,
    )
    trainer.train()
    logits = AutoModelForCausalLM.from_pretrained(student)(trainer.batches[0]["input_ids"]).logits[0, -3:-1]
    first, second = torch.nn.functional.cross_entropy(logits, torch.tensor([6, 7]), reduction="none").tolist()
    weight, log = min(math.exp(-first - sampled), 2), trainer.state.log_history[0]
    assert (weight == 2) == (sampled == -30)
    assert log["loss"] == pytest.approx((first + weight * second) / 2, rel=1e-4)
    assert log["importance_weight"] == pytest.approx((1 + weight) / 2, rel=1e-4)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"vllm_mode": "colocate", "vllm_server_port": 8001}, "takes turns"),
        ({"vllm_sync_frequency": 3}, "steps old"),
    ],
)
def test_staleness_that_cannot_be_kept_is_refused(connect, settings, message):
    with pytest.raises(ValueError, match=message):
        connect(max_staleness=2, **settings)


def test_a_server_that_fails_costs_no_step(server, connect):
    trainer = connect(max_steps=4)
    server.faults["/v1/completions"] = lambda: (400, "broken") if trainer.state.global_step == 2 else None
    with pytest.raises(ConnectionError, match=r"(?s)broken.*Saved .*checkpoint-2"):
        trainer.train()
    server.faults = {}
    assert connect(max_steps=4).train(resume_from_checkpoint=True).global_step == 4


def test_a_prompt_that_the_server_has_no_room_for_is_named_at_once(server, connect):
    with pytest.raises(ValueError, match=r"train_dataset\[2\] has a prompt of .* context of 256"):
        connect(train_dataset=[chat("Q"), chat("Why?"), chat("zq " * 200)]).train()
    assert server.weights is None


def test_sampling_of_the_users_own_is_not_passed_over(connect):
    trainer = connect()
    trainer.generation_config.bad_words_ids = [[6]]
    with pytest.raises(ValueError, match=r"not sent generation_config\.bad_words_ids"):
        trainer.train()
    trainer = connect()
    trainer.generate_on_policy_outputs = lambda *_: None
    with pytest.warns(UserWarning, match="no step calls your generate_on_policy_outputs"):
        trainer.train()


def test_samples_between_two_syncs_are_weighted(connect):
    trainer = connect(vllm_sync_frequency=2)
    trainer.train()
    assert trainer.state.log_history[1]["importance_weight"] != 1
    with pytest.raises(ValueError, match="taken for vLLM's staleness"):
        connect(vllm_sync_frequency=2, neftune_noise_alpha=5.0)
