"""Adds written and varied prompts to a store, and holds rows out before new prompts are made from them."""

import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import chain
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

from filelock import FileLock
from tqdm.auto import tqdm

from gold.data.example import Example
from gold.data.holdout import Prompts
from gold.data.routing import Router
from gold.data.rows import read_row
from gold.data.scan import Scan, preview
from gold.data.split_names import judging_split
from gold.data.stored import ORIGIN_OF_PROMPTS, SOURCE_COLUMN, read_manifest
from gold.data.variation import PromptMixer, Tasks, can_vary, plain, questions_in, reserved_texts
from gold.generate import engines
from gold.generate.authors import Author, prompt_sampler
from gold.generate.options import GenerateOptions
from gold.generate.spare import Spare, writing
from gold.generate.tasks import checksum
from gold.options.data import ColumnOptions
from gold.rollout.new_prompts import Ask, NewPrompts, Request, TooFewPromptsError, write_prompts
from gold.training.defaults.schedule import usual_held_out_size

_MOST_LENDERS = 1024
_TRIES_A_VARIATION = 20
# Of the written prompts, where the data has too few to spare any.
_HELD_OUT_ONE_IN = 10


class Added(NamedTuple):
    """A row with a new prompt. It has no answer, and none of the columns of the row that it came from."""

    example: Example
    source: str

    @property
    def columns(self) -> dict[str, Any]:
        return {SOURCE_COLUMN: self.source}


class Source(NamedTuple):
    """What goes into one split of a store."""

    rows: Any
    scan: Scan
    numbers: Sequence[int]
    """Of those of the `rows` that belong to it."""
    added: Sequence[Added] = ()


class MorePrompts:
    """Checks the data when it is made, before the teacher loads. `add` then makes the prompts."""

    def __init__(
        self, sources: dict[str, Source], splits: Mapping[str, Any], options: GenerateOptions
    ) -> None:
        """`sources` are to be stored, and `splits` are all that the data has."""
        if sources and "train" not in sources:
            raise ValueError(f"new prompts are made for the train split, but the store has {list(sources)}")
        self._options, self._sources = options, dict(sources) or {"train": Source([], Scan("train"), [])}
        others = (preview(rows, name) for name, rows in splits.items() if name != "train")
        self._judged = questions_in(chain.from_iterable(others), options)
        if not judging_split(self._sources):
            self._hold_out()
        rows, scan, numbers, _ = self._sources["train"]
        # Where the teacher answers a conversation, its earlier answers are only read.
        columns = ColumnOptions.columns_of(
            options, options.prompt_rules._replace(are_open_chats_prompts=True)
        )
        examples = (read_row(rows[number], columns) for number in numbers[:_MOST_LENDERS])
        lenders = [
            example.unanswered()
            for example in examples
            if can_vary(example, options.prompt_rules, Router())
            and plain(example.question) not in self._judged
        ]
        # Sorted, so that moving the data's rows changes nothing.
        self._tasks = Tasks(sorted(lenders, key=lambda each: (each.question, _as_asked(each), each.weight)))
        self._real = sorted({example.question for example in lenders})
        self.origin = ""
        """A checksum of what the prompts are made from. `add` sets it."""
        if numbers and not lenders:
            raise ValueError(
                "no row has a prompt that new ones could be modelled on. Documents, rows with a privileged "
                "context, conversations whose earlier answers are taught, and very long prompts do not count"
            )
        if scan.own_answers and not options.seq_kd:
            warnings.warn(
                f"the teacher answers the new prompts in its own way, and {scan.own_answers:,} rows keep the "
                "data's answers. A student learns both. For the teacher's alone, set --seq_kd",
                stacklevel=1,
            )
        if options.varied_prompts and not judging_split(self._sources):
            raise ValueError("varied_prompts needs a test split, or at least 10 prompts to hold some out")

    def add(self, author: Author, folder: Path, spare: Spare) -> dict[str, Source]:
        """Returns the sources with the new prompts. Every process, and every repeat, gets the same ones."""
        options = self._options
        ask, writer = self._writer(author)
        self.origin = checksum(
            [self._real, sorted(self._judged), options.task_description, writer, options.seed]
        )
        if (read_manifest(folder) or {}).get(ORIGIN_OF_PROMPTS, self.origin) != self.origin:
            raise ValueError(
                f"{folder} is a store whose new prompts were made from other prompts, or with another "
                "writer, task_description or seed. Repeat its command, or choose another output_dir"
            )
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
        # The first process writes the prompts, and the others then find its replies.
        with FileLock(folder / ".lock-prompts"):
            added, held = self._written_rows(ask, spare)
        for task, count in sorted(self._tasks.shares(options.varied_prompts).items()):
            added += self._varied_rows(self._tasks.examples[task], count, author, added)
        sources = self._sources | {"train": self._sources["train"]._replace(added=added)}
        return sources | ({"test": sources["train"]._replace(numbers=[], added=held)} if held else {})

    def _hold_out(self) -> None:
        """Makes a test split of the rows that a run on the data would hold out.

        A run on the store could otherwise be judged on the rows that its new prompts were made from.
        """
        rows, scan, numbers, _ = self._sources["train"]
        prompts = Prompts(preview(rows, "train"), self._options)
        size = usual_held_out_size(prompts)
        if size:
            held = prompts.hold_out(size).numbers
            self._sources["train"] = Source(rows, scan, [each for each in numbers if each not in held])
            self._sources["test"] = Source(rows, scan, [each for each in numbers if each in held])
            self._judged |= questions_in((rows[number] for number in held), self._options)

    def _writer(self, author: Author) -> tuple[Ask, str]:
        """Returns the model that writes prompts, and its fingerprint."""
        own = self._options
        if not own.prompt_writer:
            return author.write_prompts, author.info.fingerprint
        options = GenerateOptions(
            teacher_model_name_or_path=own.prompt_writer,
            trust_remote_code=own.trust_remote_code,
            dataset_name=str(own.dataset_name),
            output_dir=own.output_dir,
        )
        engine = engines.in_transformers(options, engines.own_tokenizer(options))
        return prompt_sampler(engine), engine.identity["fingerprint"]

    def _written_rows(self, ask: Ask, spare: Spare) -> tuple[list[Added], list[Added]]:
        """Returns those to train on, and any that are held out because the data has no rows to spare."""
        count = self._options.new_prompts
        shares = self._tasks.shares(count) if self._real else Counter({"": count})
        trained: list[Added] = []
        held: list[Added] = []
        for task, share in sorted(shares.items()):
            lenders = self._tasks.examples.get(task, [])
            real = [example.question for example in lenders]
            written = self._write(ask, share, real, spare, is_main_task=share == max(shares.values()))
            # Nothing was made from those after the first few.
            spared = () if judging_split(self._sources) else range(written.examples, share, _HELD_OUT_ONE_IN)
            for at, prompt in enumerate(written.prompts):
                row = Added(self._asking(prompt, lenders), "written")
                (held if at in spared else trained).append(row)
        return trained, held

    def _write(self, ask: Ask, count: int, real: list[str], spare: Spare, is_main_task: bool) -> NewPrompts:
        """Has `count` prompts written like the `real` ones. Each round of replies is saved."""
        options, attempts = self._options, checksum([self.origin, real])

        def ask_once(requests: list[Request]) -> list[str | None]:
            key = checksum([self.origin, [request.key for request in requests]])
            replies = spare.reply(key, key)
            if replies is None:
                replies = ask(requests)
                spare.save_reply(key, key, replies)
                for request in requests:
                    spare.forget_reply(request.key)
            asked.extend(requests)
            progress.update(len(requests))
            return replies

        asked: list[Request] = []
        spent = spare.reply(attempts, attempts) or 0
        with tqdm(desc="Asking for prompts", unit=" replies") as progress:
            try:
                return write_prompts(
                    ask_once,
                    count,
                    real,
                    options.task_description,
                    options.seed,
                    self._judged,
                    spent,
                    is_main_task,
                )
            except TooFewPromptsError as error:
                spare.save_reply(attempts, attempts, len(asked))
                raise ValueError(
                    f"{error}. If a chat server's replies were cut off, raise max_completion_length. A "
                    "repeat keeps the usable prompts, and asks for more"
                ) from None

    def _asking(self, prompt: str, lenders: list[Example]) -> Example:
        """Returns a row that asks `prompt`, with the system turn and the tools of one of the `lenders`."""
        if not lenders:
            return read_row({"prompt": [{"role": "user", "content": prompt}]}, self._options)
        return Random(ascii(prompt)).choice(lenders).with_question(lambda _: prompt)

    def _varied_rows(
        self, lenders: list[Example], count: int, author: Author, added: list[Added]
    ) -> list[Added]:
        """Returns distinct variations, none of which is a real prompt or repeats one of the `added` rows."""
        random = Random(self._options.seed)
        mixer = PromptMixer((example.question for example in lenders), reserved_texts(author.tokenizer))
        mixer.similar_words = author.similar_words(mixer.rare_words())
        taken = self._judged | set(map(plain, self._real))
        # Only an equal row displaces a variation. Or else more written prompts would drop a stored answer.
        rows = {_as_asked(each.example) for each in added}
        varied = []
        for number in range(_TRIES_A_VARIATION * count):
            example = lenders[number % len(lenders)]
            example = example.with_question(lambda question: mixer.vary(question, random))
            if plain(example.question) not in taken and _as_asked(example) not in rows:
                varied.append(Added(example, "varied"))
            taken.add(plain(example.question))
            if len(varied) == count:
                return varied
        warnings.warn(
            f"{len(lenders):,} prompts gave only {len(varied):,} distinct variations, not {count:,}",
            stacklevel=1,
        )
        return varied


def _as_asked(example: Example) -> str:
    return checksum([example.prompt, example.template_options])
