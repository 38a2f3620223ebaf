"""A stand-in for `vllm serve` and for a chat server, which runs a tiny model and can fail on request.

tests/real_vllm has the real server.
"""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from gold.tokens.vocabulary import Vocabulary


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
        self.server.requests.append((self.path, body))
        self.server.key = self.headers.get("Authorization")
        status, answer, *headers = self.server.fault(self.path, body) or self.server.answer(self.path, body)
        self.send_response(status)
        for header in headers:
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(answer if isinstance(answer, bytes) else json.dumps(answer).encode())

    do_GET = do_POST

    def log_message(self, *_):
        """Keeps requests out of the tests' output."""


class StandIn(ThreadingHTTPServer):
    """`fault(path, body)` runs first, and may return a status, an answer and headers. Sampling is greedy."""

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url, self.requests, self.fault = f"http://127.0.0.1:{self.server_port}", [], lambda *_: None
        self.model, self.tokenizer = (
            AutoModelForCausalLM.from_pretrained(folder),
            AutoTokenizer.from_pretrained(folder),
        )
        self.card = {"id": "served", "root": folder, "owned_by": "vllm", "max_model_len": 2048}
        self.max_logprobs, self.has_token_endpoint = 20, False
        # In dev mode, the version of its weights.
        self.label = None
        # If set, chat scores are after the request's temperature, or else after this one, as SGLang's are.
        self.own_temperature = None
        self._markup = Vocabulary("teacher", self.tokenizer, (), None, True).markup

    def paths(self):
        return [path for path, _ in self.requests]

    def answer(self, path, body):
        if path == "/v1/models":
            return 200, {"data": [self.card]}
        if path == "/weight_info":
            return (200, {"weight_version": self.label}) if self.label else (404, "")
        if body["model"] != self.card["id"]:
            return 404, {"error": f"The model `{body['model']}` does not exist."}
        settings = body.get("sampling_params", body)
        if (k := settings.get("prompt_logprobs") or settings.get("top_logprobs") or 0) > self.max_logprobs:
            return 400, {"error": f"Requested prompt logprobs of {k}, which is greater than max allowed"}
        if path == "/tokenize":
            return 200, {"tokens": self.tokenizer(body["prompt"], add_special_tokens=False)["input_ids"]}
        if path == "/inference/v1/generate" and self.has_token_endpoint:
            scores, start = self._scores(body["token_ids"], k), settings["prompt_logprob_start"] + 1
            return 200, {"choices": [{}], "prompt_logprobs": [None] * start + scores[start:]}
        if path == "/v1/completions" and k:
            choices = [
                {"index": at, "prompt_logprobs": self._scores(ids, k)}
                for at, ids in enumerate(body["prompt"])
            ]
            return 200, {"choices": choices[::-1]}
        if path == "/v1/completions":
            ids = self._greedy(body["prompt"], body["max_tokens"], body["stop_token_ids"])
            return 200, {"choices": [{"token_ids": ids}]}
        return (200, {"choices": [self._chat(body, k)]}) if path == "/v1/chat/completions" else (404, "")

    @torch.no_grad()
    def _scores(self, ids, k, temperature=1):
        assert len(ids) < self.card["max_model_len"]
        logits = self.model(torch.tensor([ids])).logits[0] / temperature
        rows = zip(logits.log_softmax(-1), ids[1:], strict=False)
        listed = (
            {id: {"logprob": row[id].item()} for id in [own, *row.topk(k).indices.tolist()]}
            for row, own in rows
        )
        return [None, *listed]

    @torch.no_grad()
    def _greedy(self, prompt, limit, stops):
        ids = []
        while len(ids) < limit and not set(ids) & set(stops):
            ids.append(self.model(torch.tensor([prompt + ids])).logits[0, -1].argmax().item())
        return ids

    def _chat(self, body, k):
        """It says `self.reply`, with the model's scores."""
        prompt = self.tokenizer.apply_chat_template(body["messages"], add_generation_prompt=True)["input_ids"]
        ids = self._markup.literal(" " + self.reply)
        temperature = (self.own_temperature and body.get("temperature", self.own_temperature)) or 1

        def entry(id, scores):
            return {"token": "", "bytes": list(self._markup.spellings([id])[0]), **scores[id]}

        content = [
            entry(own, scores) | {"top_logprobs": [entry(id, scores) for id in scores]}
            for own, scores in zip(
                ids, self._scores(prompt + ids, k, temperature)[len(prompt) :], strict=True
            )
        ]
        message = {"role": "assistant", "content": self.reply, "tool_calls": None}
        return {"message": message, "finish_reason": "stop", "logprobs": {"content": content} if k else None}

    def handle_error(self, *_):
        """A client that has given up closes its connection."""


@contextmanager
def serving(folder):
    with StandIn(folder) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()
