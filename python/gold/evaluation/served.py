"""A model behind an OpenAI-compatible chat server, which answers held-out rows or judges answers."""

import warnings
from collections.abc import Sequence
from pathlib import Path

from gold.data.example import Example
from gold.data.rows import read_row
from gold.evaluation.answers import Answer, as_answer, in_batches
from gold.generate.chat import ChatAuthor
from gold.generate.chat_api import EMPTY, ONLY_REASONING
from gold.generate.job import connect
from gold.generate.options import GenerateOptions
from gold.generate.spare import Spare
from gold.generate.tasks import LeftOut, Row, Task, checksum
from gold.options.data import ColumnOptions
from gold.vllm.client import RefusedError, TeacherClient

# A server stops by itself, and a model that reasons needs the room.
_USUAL_ROOM, _SLIPS_ALLOWED = 2048, 3
USUAL_TIMEOUT = GenerateOptions.teacher_server_timeout
_PARTS_OF_A_CONTEXT = 4


def is_served(name: str) -> bool:
    return "://" in name


class _Client(TeacherClient):
    title, timeout_option = "the server", "server_timeout"


class ServedModel:
    def __init__(self, name: str, room: int | None, timeout: float, folder: Path) -> None:
        """`name` is the server's address, and after a # any of its models. Replies are kept in `folder`."""
        url, _, model = name.partition("#")
        options = GenerateOptions(
            teacher_model_server_url=url,
            teacher_model_name_or_path=model or None,
            max_completion_length=room or _USUAL_ROOM,
            temperature=0.0,
            teacher_server_api="chat",
            teacher_server_timeout=timeout,
            dataset_name=name,
            output_dir=str(folder),
        )
        client, found = connect(options, _Client)
        if room is None and "context" in found:
            # vLLM refuses a limit that does not fit beside the prompt.
            options.max_completion_length = min(_USUAL_ROOM, found["context"] // _PARTS_OF_A_CONTEXT)
        self.name, self._address, self._model = found["id"], name, found
        self._asked = self._only_reasoned = 0
        """How many prompts have been asked, and how many of those got reasoning and no answer."""
        self.caveats: list[str] = []
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "the store will hold only text")
            try:
                self._author = ChatAuthor(client, found, options, Spare(folder, options))
            except RefusedError as error:
                # OpenAI's reasoning models take only their own.
                if "temperature" not in str(error):
                    raise
                options.temperature = None
                self._author = ChatAuthor(client, found, options, Spare(folder, options))
                self.caveats.append(f"{self.name} takes no temperature, so its replies are samples.")

    def check(self, examples: Sequence[Example]) -> None:
        if not (examples and all(example.conversational and not example.images for example in examples)):
            raise ValueError(f"{self._address} can only answer conversations: no raw text, and no images")

    def answer(self, examples: Sequence[Example], title: str, batch_size: int) -> list[Answer]:
        return in_batches(title, self._ask, examples, batch_size)

    def _ask(self, batch: list[Example]) -> list[Answer]:
        keys = [checksum([self._address, self._model, each.prompt, each.template_options]) for each in batch]
        # Equal prompts are asked once.
        tasks = {
            key: Task(each.unanswered(), key, f"the prompt {each.question!r:.60}")
            for key, each in zip(keys, batch, strict=True)
        }
        replies = dict(zip(tasks, self._author.write(list(tasks.values())), strict=True))
        again = [key for key, reply in replies.items() if reply == ONLY_REASONING]
        self._asked += len(tasks)
        self._only_reasoned += len(again)
        if self._only_reasoned > max(self._asked / 2, _SLIPS_ALLOWED):
            raise ConnectionError(f"{self._address}: for most prompts, {ONLY_REASONING.cause}")
        # The server may have slipped. If it happens twice, the model has no answer.
        replies |= zip(again, self._author.write([tasks[key] for key in again]), strict=True)
        for key, reply in replies.items():
            # A failure of the server says nothing about its model, so it must not count as a wrong answer.
            if isinstance(reply, LeftOut) and reply.is_server_error and reply not in (EMPTY, ONLY_REASONING):
                raise ConnectionError(f"{self._address} gave no answer to {tasks[key].place}: {reply.cause}")
        return [_as_answer(replies[key]) for key in keys]


def _as_answer(reply: Row | LeftOut) -> Answer:
    if isinstance(reply, LeftOut):
        return Answer("", "", not reply.is_at_limit, [])
    return as_answer(read_row(reply, ColumnOptions()))
