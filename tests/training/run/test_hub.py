"""Pushes to a stand-in for the hub on this machine."""

import base64
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import pytest
from huggingface_hub import ModelCard, constants
from peft import LoraConfig
from safetensors.torch import load

from gold.cli import main
from proving import proves
from support import demo_rows

pytestmark = pytest.mark.slow

REPOSITORY = "tester/student"
COMMIT = "c" * 40


class StandIn(BaseHTTPRequestHandler):
    """One repository, whose branches map file names to bytes."""

    def answer(self):
        path, branches = unquote(self.path.partition("?")[0]), self.server.branches
        body = self.rfile.read(int(self.headers.get("content-length") or 0))
        url, status, reply = f"{self.server.url}/{REPOSITORY}", 200, {}
        action, branch, name = re.fullmatch(
            rf"(?:(?:/api/models)?/{REPOSITORY})?/?([^/]*)/?([^/]*)/?(.*)", path
        ).groups()
        if path == "/api/repos/create":
            reply = {"url": url}
        elif action == "refs":
            listed = [
                {"name": name, "ref": f"refs/heads/{name}", "targetCommit": COMMIT} for name in branches
            ]
            reply = {"branches": listed, "converts": [], "tags": []}
        elif action == "branch":
            branches[branch] = dict(branches["main"])
        elif action == "preupload" and branch in branches:
            files = json.loads(body)["files"]
            reply = {"files": [{**file, "uploadMode": "regular", "shouldIgnore": False} for file in files]}
        elif action == "commit" and branch in branches:
            lines = list(map(json.loads, body.splitlines()))
            for line in (line for line in lines if line["key"] == "deletedFile"):
                del branches[branch][line["value"]["path"]]
            files = [line["value"] for line in lines if line["key"] == "file"]
            branches[branch].update({file["path"]: base64.b64decode(file["content"]) for file in files})
            reply = {"commitUrl": f"{url}/commit/{COMMIT}", "commitOid": COMMIT}
        elif path != "/api/validate-yaml" and not (action == "resolve" and name in branches.get(branch, ())):
            status = 404
        content = json.dumps(reply).encode()
        self.send_response(status)
        headers = {"Content-Length": len(content), "X-Repo-Commit": COMMIT, "ETag": '"e"'}
        for key, value in (headers | ({"X-Error-Code": "EntryNotFound"} if status == 404 else {})).items():
            self.send_header(key, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else content)

    do_GET = do_POST = do_HEAD = answer

    def log_message(self, *_):
        pass


@pytest.fixture
def branches(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), StandIn) as server:
        server.url, server.branches = f"http://127.0.0.1:{server.server_port}", {"main": {}}
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", server.url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        # Clients that were made before now keep the endpoint that they were made with.
        monkeypatch.setattr("transformers.utils.hub._hf_api", None, raising=False)
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", server.url)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server.branches
        server.shutdown()


HUB = {"hub_model_id": REPOSITORY, "hub_token": "stand-in"}


@pytest.mark.parametrize("lora", [False, True])
def test_a_push_holds_the_model_its_record_and_a_card(make_trainer, teacher, branches, lora):
    trainer = make_trainer(**HUB, peft_config=LoraConfig(task_type="CAUSAL_LM") if lora else None)
    trainer.train()
    trainer.push_to_hub()
    files = branches["main"]
    assert load(files["adapter_model.safetensors" if lora else "model.safetensors"])
    assert {"gold_run.json", "tokenizer.json"} <= files.keys()
    card = ModelCard(files["README.md"].decode())
    assert "gold" in card.data.tags
    assert re.search(r"Distilled from `teacher\d+` .* objective was `prefix`", card.text)
    assert teacher not in card.text


@proves("hub_model_revision", "overwrite_hub_revision")
def test_a_revision_is_made_and_not_overwritten_by_another_run(make_trainer, branches):
    options = {**HUB, "push_to_hub_revision": True, "hub_model_revision": "v1", "save_strategy": "steps"}
    trainer = make_trainer(**options)
    trainer.train()
    assert (branches["main"], "model.safetensors" in branches.get("v1", ())) == ({}, True)
    trainer.save_model()
    make_trainer(**options).train(resume_from_checkpoint=True)
    first = branches["v1"]["model.safetensors"]
    with pytest.raises(ValueError, match="holds another run's model"):
        make_trainer(**options, seed=1).train()
    assert branches["v1"]["model.safetensors"] == first
    make_trainer(**options, seed=1, overwrite_hub_revision=True).train()
    assert branches["v1"]["model.safetensors"] != first


@proves("push_completions", "push_to_hub_revision")
def test_completions_are_pushed_only_if_asked(make_trainer, tmp_path, branches):
    logging = {"log_completions": True, "log_completions_steps": 1}
    for asked in (False, True):
        pushing = {"push_to_hub_revision": True, "overwrite_hub_revision": True, "push_completions": asked}
        trainer = make_trainer(**HUB, **logging, **pushing, save_strategy="steps", save_steps=1)
        trainer.train()
        trainer.save_model()
        pushed = [name for name in branches["main"] if "completions" in name or name.startswith("_")]
        assert pushed == ["completions.jsonl"] * asked
    assert (tmp_path / "run/_earlier/1/completions.jsonl").exists()


def test_a_new_branch_does_not_pass_for_the_run_on_main(make_trainer, branches):
    branches["main"]["gold_run.json"] = b"{}"
    settings = {"push_to_hub": True, "hub_model_id": REPOSITORY, "hub_model_revision": "v1", "max_steps": 1}
    # The first attempt ends before it has pushed anything.
    make_trainer(**settings).train()
    trainer = make_trainer(**settings)
    trainer.train()
    trainer.save_model()
    assert (branches["main"], "model.safetensors" in branches["v1"]) == ({"gold_run.json": b"{}"}, True)


def test_the_command_pushes_its_scores_but_not_its_baseline_or_its_report(
    student, teacher, branches, tmp_path
):
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, demo_rows()[:12])))
    flags = [f"--model_name_or_path={student}", f"--teacher_model_name_or_path={teacher}", "--max_steps=1"]
    flags += [
        f"--dataset_name={tmp_path}/rows.jsonl",
        f"--output_dir={tmp_path}/run",
        "--max_completion_length=4",
    ]
    flags += [f"--{name}={value}" for name, value in HUB.items()]
    assert main(["train", *flags, "--push_to_hub", "--baseline"]) == 0
    assert "| held-out | before | fine-tuning | after | teacher |" in branches["main"]["README.md"].decode()
    assert not [name for name in branches["main"] if name.startswith(("_", "gold_report", "gold_answers"))]
