"""Times a step from a store, and one against a server that keeps up, against a fine-tuning step."""

import json
import tempfile
import threading
import time
from functools import cache, partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import torch
from common import STUDENT, TEACHER, Stopwatch, make_rows, median_seconds, print_table
from datasets import load_dataset
from step_time import completion_logits
from transformers import AutoModelForCausalLM, AutoTokenizer

from gold import GOLDConfig, GOLDTrainer, cli


def replaying_server() -> ThreadingHTTPServer:
    """Speaks vLLM's slower endpoint. It works each answer out once, as if it had hardware of its own.

    It answers after `server.delay` seconds.
    """
    teacher, tokenizer = (
        AutoModelForCausalLM.from_pretrained(TEACHER, dtype=torch.float32),
        AutoTokenizer.from_pretrained(TEACHER),
    )

    @torch.no_grad()
    def scores(ids: list[int], k: int) -> list[Any]:
        rows = zip(teacher(torch.tensor([ids])).logits[0].log_softmax(-1), ids[1:], strict=False)
        return [None] + [
            {
                id: {"logprob": row[id].item(), "rank": rank, "decoded_token": tokenizer.decode(id)}
                for rank, id in enumerate([own, *row.topk(k).indices.tolist()])
            }
            for row, own in rows
        ]

    @cache
    def answer(path: str, request: bytes) -> str:
        body = json.loads(request or "{}")
        if path == "/v1/models":
            return json.dumps({"data": [{"id": TEACHER, "max_model_len": 8192}]})
        if path == "/tokenize":
            return json.dumps({"tokens": tokenizer(body["prompt"], add_special_tokens=False)["input_ids"]})
        prompts = enumerate(body.get("prompt", ()))
        choices = [
            {"index": at, "prompt_logprobs": scores(ids, body["prompt_logprobs"])} for at, ids in prompts
        ]
        return json.dumps({"choices": choices}) if choices else ""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            text = answer(self.path, self.rfile.read(int(self.headers.get("Content-Length", 0))))
            time.sleep(server.delay if text else 0)
            self.send_response_only(200 if text else 404)
            self.end_headers()
            self.wfile.write(text.encode())

        def do_POST(self) -> None:
            self.do_GET()

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.delay = 0.0
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return server


def run(lengths: list[int], repeats: int) -> None:
    """gold's steps include reading the rows, and parsing the server's answer. No step has the optimizer."""
    student = AutoModelForCausalLM.from_pretrained(STUDENT, dtype=torch.float32).train()
    rows = make_rows(AutoTokenizer.from_pretrained(STUDENT), lengths)
    with tempfile.TemporaryDirectory() as folder, replaying_server() as server:
        Path(folder, "rows.json").write_text(json.dumps(rows))
        paths = ["--dataset_name", f"{folder}/rows.json", "--output_dir", f"{folder}/store"]
        cli.main(["generate", "--teacher_model_name_or_path", TEACHER, "--chat_prompts=false", *paths])
        options = {"per_device_train_batch_size": len(rows), "train_sampling_strategy": "sequential"}
        options |= {
            "defaults": "trl",
            "lmbda": 0.0,
            "use_cpu": True,
            "gradient_checkpointing": False,
            "learning_rate": 1e-5,
        }
        stored = GOLDTrainer(
            student,
            args=GOLDConfig(folder, **options),
            train_dataset=load_dataset(f"{folder}/store", split="train"),
        )
        address = {
            "teacher_model_server_url": f"http://127.0.0.1:{server.server_port}",
            "chat_prompts": False,
        }
        served = GOLDTrainer(student, args=GOLDConfig(folder, **options, **address), train_dataset=rows)
        batch = served.data_collator(rows)

        def fine_tuning_step() -> None:
            labels = batch["labels"]
            torch.nn.functional.cross_entropy(
                completion_logits(student, batch, ""), labels[labels != -100]
            ).backward()

        def gold_step(trainer: GOLDTrainer) -> None:
            loaded = trainer._run.hooks.collation.collate(list(trainer.train_dataset))
            (inputs,), counts = trainer.get_batch_samples(iter([loaded]), 1, trainer.args.device)
            trainer.compute_loss(trainer.model, inputs, num_items_in_batch=counts).backward()

        steps = {
            "fine-tuning": fine_tuning_step,
            "from a store": partial(gold_step, stored),
            "served, not asked ahead": partial(gold_step, served),
        }
        medians = median_seconds(steps, repeats, before=student.zero_grad)
        server.shutdown()
    table = [[name, f"{time:.2f}", f"{time / medians['fine-tuning']:.2f}"] for name, time in medians.items()]
    print_table(
        f"pythia-70m from SmolLM2-135M, lengths {lengths}", ["step", "seconds", "× fine-tuning"], table
    )


def overlap(lengths: list[int], steps: int = 6) -> None:
    """Whole steps through `train`, against a server that takes no time and one that takes 80% of a step."""
    student = AutoModelForCausalLM.from_pretrained(STUDENT, dtype=torch.float32)
    rows = make_rows(AutoTokenizer.from_pretrained(STUDENT), lengths) * steps
    options = {"per_device_train_batch_size": len(lengths), "train_sampling_strategy": "sequential"}
    options |= {"max_steps": steps, "dataset_test_size": 0, "save_strategy": "no", "disable_tqdm": True}
    with tempfile.TemporaryDirectory() as folder, replaying_server() as server:
        options["teacher_model_server_url"] = f"http://127.0.0.1:{server.server_port}"

        def step_seconds(delay: float) -> float:
            server.delay, stopwatch = 0.0, Stopwatch()
            args = GOLDConfig(folder, chat_prompts=False, use_cpu=True, **options)
            trainer = GOLDTrainer(student, args=args, train_dataset=rows, callbacks=[stopwatch])
            server.delay = delay
            trainer.train()
            return stopwatch.median

        instant = step_seconds(0)
        slow = step_seconds(0.8 * instant)
        server.shutdown()
    times = {"no time": instant, "80% of a step": slow}
    table = [[name, f"{time:.2f}", f"{time / instant:.2f}"] for name, time in times.items()]
    print_table("A step with a served teacher", ["the server takes", "seconds", "× the first"], table)
