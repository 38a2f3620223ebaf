"""Chat teachers, each tuned once on its task and kept in a folder."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any
from unittest.mock import patch

import methods
import torch
from scored.answers import answer, mean_score
from scored.tasks import Row, Task
from scored.teachers import TUNINGS, load

from gold import Aligner, GOLDCollator
from gold.models.backbone import Backbone
from gold.models.cpu_matmul import onednn_products, prefers_onednn
from gold.tokens.chat import plain_template

# SmolLM2's own template without its default system turn, which would be a third of every row.
CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
_ROWS_OF_OTHER_TASKS = 800
PROMPTS = 192
"""How many the students are given."""


@contextmanager
def fast_products() -> Iterator[None]:
    """Gives plain torch gold's matrix products, which on AMD halve the time of all that is not gold."""
    with onednn_products() if prefers_onednn() else nullcontext():
        yield


def as_chat(row: Row) -> Row:
    return {"question": row["prompt"].strip(), "answer": row["completion"]}


@fast_products()
def chat_answers(folder: Path, rows: list[Row], max_tokens: int) -> list[str]:
    """The greedy answers of the model in `folder`, asked through the template that it was saved with."""
    model, tokenizer = load(folder)
    chats = [[{"role": "user", "content": row["prompt"].strip()}] for row in rows]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
    return answer(model, tokenizer, [{"prompt": prompt} for prompt in prompts], max_tokens)


def chat_teacher(folder: Path, task: Task, name: str) -> Path:
    """The teacher's folder. Its `answers.json` has its answers to the students' prompts, and its score."""
    folder, tuning = folder / f"teacher-{name}", TUNINGS[name]
    if (folder / "answers.json").exists():
        return folder
    model, tokenizer = load(tuning.model)
    tokenizer.chat_template = CHATML if tokenizer.chat_template else plain_template(tokenizer)
    schedule = {
        "learning_rate": tuning.rate,
        "warmup_steps": 0.1,
        "per_device_train_batch_size": 8,
        "num_train_epochs": 1,
    }
    rows = list(map(as_chat, task.splits["teacher"][: tuning.rows.get(task.name, _ROWS_OF_OTHER_TASKS)]))
    collator = GOLDCollator(Aligner(tokenizer, tokenizer))
    with fast_products():
        methods.train("fine-tuning", model, None, collator, rows, schedule, {})
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    train = chat_answers(folder, task.splits["train"], task.max_tokens)
    test = chat_answers(folder, task.splits["test"], task.max_tokens)
    (folder / "answers.json").write_text(
        json.dumps({"train": train, "score": mean_score(task, "test", test)})
    )
    return folder


@contextmanager
def remember_states() -> Iterator[None]:
    """A frozen teacher reads the same rows in every epoch, so its hidden states are computed once a row."""
    known: dict[tuple[int, ...], torch.Tensor] = {}
    usual = Backbone.hidden_states

    def hidden_states(
        backbone: Backbone, model: Any, ids: torch.Tensor, mask: torch.Tensor, *more: Any
    ) -> Any:
        if any(weight.requires_grad for weight in model.parameters()):
            return usual(backbone, model, ids, mask, *more)
        rows = [tuple(row[real].tolist()) for row, real in zip(ids, mask.bool(), strict=True)]
        if new := [number for number, row in enumerate(rows) if row not in known]:
            for number, states in zip(new, usual(backbone, model, ids[new], mask[new]), strict=True):
                known[rows[number]] = states[: len(rows[number])].clone()
        states = torch.zeros(*ids.shape, model.config.hidden_size)
        states[mask.bool()] = torch.cat([known[row] for row in rows])
        return states

    with patch.object(Backbone, "hidden_states", hidden_states):
        yield
