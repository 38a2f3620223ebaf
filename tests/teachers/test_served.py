import itertools
import json
import shutil
import threading
import time
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, GenerationConfig

from gold.cli import main
from gold.teachers.base import UnavailableError
from gold.vllm.scoring import is_same_model
from proving import proves
from support import Recording, demo_rows, losses, tiny_model, weights

pytestmark = pytest.mark.slow
SCORING = "/v1/completions"


@pytest.fixture
def connect(served, make_trainer):
    settings = {"teacher_model_server_url": served.url + "/v1/", "teacher_model": None, "optim": "sgd"}
    return lambda *kind, **arguments: make_trainer(*kind, **settings | arguments)


def after(requests, answer):
    """A fault that spares the first so many scoring requests."""
    counter = itertools.count()
    return lambda path, _: answer() if path == SCORING and next(counter) >= requests else None


@pytest.mark.parametrize(
    ("settings", "has_token_endpoint"),
    [
        ({"gradient_accumulation_steps": 3, "max_steps": 5}, False),
        ({"lmbda": 0.5, "max_steps": 4, "beta": 1.0, "dataloader_num_workers": 1}, True),
        ({"seq_kd": True, "top_k": 1, "objective": "hybrid"}, False),
        ({"objective": "uld", "max_length": 20, "teacher_top_k": 3}, True),
    ],
)
def test_it_teaches_what_a_local_top_k_does(served, connect, make_trainer, settings, has_token_endpoint):
    served.has_token_endpoint, settings = has_token_endpoint, settings | {"eval_dataset": demo_rows()[:3]}
    local, remote = make_trainer(**{"teacher_top_k": 20, "optim": "sgd"} | settings), connect(**settings)
    for trainer in (local, remote):
        trainer.train()
    assert losses(remote) == pytest.approx(losses(local), rel=1e-4)
    torch.testing.assert_close(weights(remote.model), weights(local.model))
    for name in ("eval_loss", "eval_teacher_top_k_mass", "eval_teacher_bits_per_byte"):
        assert remote.evaluate()[name] == pytest.approx(local.evaluate()[name], rel=1e-4)
    assert 0 < remote.state.log_history[0]["teacher_top_k_mass"] < 1
    assert (SCORING in served.paths()) != has_token_endpoint
    assert remote.teacher_model is None


def test_python_parses_none_of_the_scores(served, connect, monkeypatch):
    """Its parser would hold the interpreter's lock, and so keep the step from launching kernels."""
    trainer, parsed, decode = connect(), [], json.JSONDecoder.decode
    monkeypatch.setattr(
        json.JSONDecoder, "decode", lambda self, text: parsed.append(text) or decode(self, text)
    )
    trainer.train()
    assert any('"prompt_logprobs"' in text for text in parsed), "the stand-in's own parsing should be seen"
    assert not any('"logprob"' in text for text in parsed)


@proves("teacher_model_server_url")
def test_a_batch_is_one_request_and_is_sent_a_step_ahead(served, connect):
    class Watching(Recording):
        def compute_loss(self, *args, **kwargs):
            deadline = time.monotonic() + 5
            while served.paths().count(SCORING) < 2 and time.monotonic() < deadline:
                time.sleep(0.01)
            self.sent = [*getattr(self, "sent", []), served.paths().count(SCORING)]
            return super().compute_loss(*args, **kwargs)

    trainer = connect(Watching)
    served.requests.clear()
    trainer.train()
    assert trainer.sent == [2, 2]


def test_an_on_policy_answer_is_awaited_after_the_students_forward_pass(served, connect):
    trainer, has_run = connect(lmbda=1.0, max_steps=1), threading.Event()
    trainer.model.model.register_forward_hook(lambda *_: has_run.set() if torch.is_grad_enabled() else None)
    served.fault = after(0, lambda: None if has_run.wait(10) else (400, "the student is waiting"))
    assert trainer.train().global_step == 1


@pytest.mark.parametrize(
    "answer",
    [
        (429, "", ("Retry-After", "1")),
        (500, ""),
        (529, ""),
        (200, {"error": {"code": 502, "message": "Provider returned error"}}),
        (200, {"choices": [{"index": 0, "finish_reason": "abort"}]}),
    ],
)
def test_a_passing_fault_changes_nothing(served, connect, answer):
    usual, troubled, answers = connect(), connect(), [answer] * 2
    usual.train()
    served.fault = after(0, lambda: answers.pop() if answers else None)
    troubled.train()
    assert (losses(troubled), answers) == (losses(usual), [])


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda: (429, "slow down"), "429.*slow down.*still after teacher_server_timeout=2 s"),
        (lambda: time.sleep(30), "did not answer /v1/completions within"),
        (lambda: (200, {"choices": []}), "does not answer as vLLM does"),
        (lambda: (200, {"choices": [{"prompt_logprobs": [None, -0.5]}]}), "does not answer as vLLM does"),
        (lambda: (200, {"choices": [{"prompt_logprobs": [None] * 99}] * 2}), "a token has no scores"),
    ],
)
def test_a_run_that_gives_up_saves_and_then_resumes_exactly(served, connect, tmp_path, fault, message):
    settings = {"max_steps": 4, "gradient_accumulation_steps": 2, "teacher_server_timeout": 2, "lmbda": 1.0}
    unbroken, broken = connect(**settings, output_dir=str(tmp_path / "whole")), connect(**settings)
    unbroken.train()
    served.fault = after(5, fault)
    with pytest.raises(UnavailableError, match=f"(?s){message}.*Saved .*checkpoint-2"):
        broken.train()
    served.fault = lambda *_: None
    resumed = connect(**settings | {"teacher_server_timeout": 60})
    resumed.train(resume_from_checkpoint=True)
    assert torch.equal(weights(resumed.model), weights(unbroken.model))


def raised(positions):
    return [position and {id: {"logprob": 2.0} for id in position} for position in positions]


@pytest.mark.parametrize(
    ("field", "change", "message"),
    [
        ("prompt_logprobs", raised, "returns logits"),
        ("prompt_logprobs", lambda positions: [*positions, positions[-1]], "more tokens than the text has"),
        ("token_ids", lambda ids: [*ids[1:], 10**6], "of the teacher's ids"),
        ("token_ids", lambda ids: ids * 9, "of the teacher's ids"),
        ("token_ids", lambda ids: [], "of the teacher's ids"),
    ],
)
def test_every_answer_is_checked_and_not_only_the_first(served, connect, field, change, message):
    def spoilt(path, body):
        status, answer = served.answer(path, body)
        for choice in answer["choices"] if path == SCORING else ():
            if field in choice:
                choice[field] = change(choice[field])
        return status, answer

    trainer = connect(seq_kd=True)
    served.fault = spoilt
    with pytest.raises(UnavailableError, match=message):
        trainer.train()


def test_a_server_that_comes_back_with_other_weights_teaches_nothing(served, connect):
    trainer, answers = connect(), [(503, "restarting")]
    before = weights(trainer.model)
    served.model = tiny_model("pieces", seed=5)
    served.fault = after(0, lambda: answers.pop() if answers else None)
    with pytest.raises(UnavailableError, match="came back with other weights"):
        trainer.train()
    assert torch.equal(weights(trainer.model), before)


@proves("teacher_server_timeout")
def test_a_server_that_is_starting_is_waited_for_only_so_long(served, connect):
    answers = [(503, "")] * 3
    served.fault = lambda *_: answers.pop() if answers else None
    with pytest.raises(ConnectionError, match=r"teacher_server_timeout=0\.1 s"):
        connect(teacher_server_timeout=0.1)


def test_a_short_context_cuts_rows_with_a_warning(served, connect):
    served.card["max_model_len"] = 24
    with pytest.warns(UserWarning, match="reads only 23 tokens.*--max-model-len"):
        trainer = connect(lmbda=0.5, max_steps=4, max_length=1024)
    trainer.train()
    assert trainer.state.log_history[0]["truncation_rate"] > 0


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"teacher_top_k": 21}, "Lower teacher_top_k=21, or start the server with --max-logprobs 21"),
        ({"teacher_tokenizer_name_or_path": "@student"}, "whose tokenizer is not that of"),
        ({"teacher_model": tiny_model("pieces")}, "name and not its weights"),
        ({"teacher_model_name_or_path": "org/larger"}, "and not 'org/larger'"),
        ({"shard_teacher": True}, "shard_teacher does nothing"),
        ({"teacher_model_server_url": "http://me:secret@127.0.0.1"}, "must hold no login"),
        ({"teacher_model_server_url": "127.0.0.1:8000"}, "must look like"),
    ],
)
def test_what_cannot_work_is_refused_at_the_start(connect, student, settings, message):
    with pytest.raises(ValueError, match=message):
        connect(**{name: student if value == "@student" else value for name, value in settings.items()})


def test_a_chat_server_is_sent_to_gold_generate(served, connect):
    served.card = {"id": "chat", "owned_by": "someone"}
    with pytest.raises(ValueError, match=r"is not vLLM.*gold generate"):
        connect()


def test_the_key_is_sent_and_never_written(served, student, tmp_path, monkeypatch, capsys):
    flags = f"--model_name_or_path {student} --teacher_model_server_url {served.url} --max_steps 1 --lmbda 0"
    (tmp_path / "a.csv").write_text("question,answer\nQ,A")
    command = f"train {flags} --dataset_name {tmp_path}/a.csv --output_dir {tmp_path}/run".split()
    served.fault = lambda *_: None if served.key else (401, "")
    assert main(command) == 1
    assert "set VLLM_API_KEY" in capsys.readouterr().err
    monkeypatch.setenv("VLLM_API_KEY", "made-up-key")
    assert main(command) == main(["check", *command[1:]]) == 0
    served.fault = lambda *_: (403, f"no access for {served.key}")
    assert main(command) == 1
    written = [path.read_bytes() for path in Path(tmp_path).rglob("*") if path.is_file()]
    assert not any(b"made-up-key" in content for content in [*written, "".join(capsys.readouterr()).encode()])


def test_a_server_that_has_sampled_for_a_student_does_not_teach(served, connect):
    with pytest.raises(ValueError, match="use_vllm would replace"):
        connect(use_vllm=True, vllm_mode="server", vllm_server_base_url=served.url, lmbda=1.0)
    served.label = "gold-0123"
    with pytest.raises(ValueError, match="is, or was, the sampler"):
        connect()


@pytest.mark.parametrize(
    ("name", "other", "is_same"),
    [
        ("Qwen/Qwen3-8B", "/models/Qwen3-8B/", True),
        ("runs/math/final", "/mnt/math/final", True),
        ("runs/math/final", "runs/code/final", False),
        ("a/checkpoint-500/merged", "b/checkpoint-500/merged", False),
        ("ckpts/merged", "/merged", True),
        ("final_model", "/mnt/math/final_model", True),
    ],
)
def test_a_folder_with_a_stock_name_is_known_by_the_one_above(name, other, is_same):
    assert is_same_model(name, other) == is_same


def test_a_run_does_not_resume_with_other_weights_behind_the_same_name(served, connect):
    connect(max_steps=1, save_strategy="steps").train()
    served.model = tiny_model("pieces", seed=5)
    with pytest.raises(ValueError, match="differs in the served model of"):
        connect().train(resume_from_checkpoint=True)


def test_a_served_adapter_stops_where_its_base_does(served, connect, teacher, tmp_path):
    base = shutil.copytree(teacher, tmp_path / "base")
    GenerationConfig(eos_token_id=[2, 9]).save_pretrained(base)
    get_peft_model(AutoModelForCausalLM.from_pretrained(base), LoraConfig()).save_pretrained(
        tmp_path / "lora"
    )
    served.card["root"] = str(tmp_path / "lora")
    assert 9 in connect()._run.parts.pairings[0].criterion.aligner.teacher.stop_ids
