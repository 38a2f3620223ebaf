"""A model behind an OpenAI-compatible chat server, which answers held-out rows or judges answers."""

import warnings
from collections.abc import Sequence
from pathlib import Path

from gold.data.example import Example
from gold.data.rows import read_row
from gold.evaluation.answers import Answer, as_answer, in_batches
from gold.generate.chat import ChatAuthor
from gold.generate.chat_api import EMPTY
from gold.generate.job import connect
from gold.generate.options import GenerateOptions
from gold.generate.spare import Spare
from gold.generate.tasks import LeftOut, Row, Task, checksum
from gold.options.data import ColumnOptions
from gold.vllm.client import RefusedError, TeacherClient

# A server stops by itself, and a model that reasons needs the room.
_USUAL_ROOM, _ROWS_AT_A_TIME = 2048, 16
_PARTS_OF_A_CONTEXT = 4


def is_served(name: str) -> bool:
    return "://" in name


class _Client(TeacherClient):
    title, timeout_option = "the server", "timeout"


class ServedModel:
    def __init__(self, name: str, room: int | None, folder: Path) -> None:
        """`name` is the server's address, and after a # any of its models. Replies are kept in `folder`."""
        url, _, model = name.partition("#")
        options = GenerateOptions(
            teacher_model_server_url=url,
            teacher_model_name_or_path=model or None,
            max_completion_length=room or _USUAL_ROOM,
            temperature=0.0,
            dataset_name=name,
            output_dir=str(folder),
        )
        client, found = connect(options, _Client)
        if room is None and "context" in found:
            # vLLM refuses a limit that does not fit beside the prompt.
            options.max_completion_length = min(_USUAL_ROOM, found["context"] // _PARTS_OF_A_CONTEXT)
        self.name, self._address, self._model = found["id"], name, found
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

    def answer(self, examples: Sequence[Example], title: str) -> list[Answer]:
        def work(batch: list[Example]) -> list[Answer]:
            keys = [
                checksum([self._address, self._model, each.prompt, each.template_options]) for each in batch
            ]
            # Equal prompts are asked once.
            tasks = {
                key: Task(each.unanswered(), key, f"the prompt {each.question!r:.60}")
                for key, each in zip(keys, batch, strict=True)
            }
            replies = dict(zip(tasks, self._author.write(list(tasks.values())), strict=True))
            return [self._as_answer(replies[key], tasks[key]) for key in keys]

        return in_batches(title, work, examples, _ROWS_AT_A_TIME)

    def _as_answer(self, reply: Row | LeftOut, task: Task) -> Answer:
        if not isinstance(reply, LeftOut):
            example = read_row(reply, ColumnOptions())
            return as_answer(example)
        # A failure of the server says nothing about its model, so it must not count as a wrong answer.
        if reply.is_server_error and reply != EMPTY:
            raise ConnectionError(f"{self._address} gave no answer to {task.place}: {reply.cause}")
        return Answer("", "", not reply.is_at_limit, [])
