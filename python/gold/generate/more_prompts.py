"""Adds written and varied prompts to a store, and holds rows out before new prompts are made from them."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from itertools import chain
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

from filelock import FileLock
from tqdm.auto import tqdm

from gold.data.example import Example
from gold.data.files import judging_split
from gold.data.holdout import Prompts
from gold.data.routing import Router
from gold.data.rows import read_row
from gold.data.scan import Scan, preview
from gold.data.stored import read_manifest
from gold.data.variation import PromptMixer, can_vary, plain, questions_in, reserved_texts
from gold.generate import engines
from gold.generate.authors import Author, prompt_sampler
from gold.generate.options import GenerateOptions
from gold.generate.spare import Spare, writing
from gold.generate.tasks import checksum
from gold.rollout.new_prompts import Ask, NewPrompts, Request, write_prompts
from gold.training.defaults.schedule import usual_held_out_size

SOURCE_COLUMN = "prompt_source"
ORIGIN_OF_PROMPTS = "origin_of_prompts"
"""In the manifest: a checksum of what the added prompts were made from."""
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
        rows, _, numbers, _ = self._sources["train"]
        examples = (read_row(rows[number], options) for number in numbers[:_MOST_LENDERS])
        self._lenders = [
            example
            for example in examples
            if can_vary(example, options.prompt_rules, Router())
            and plain(example.question) not in self._judged
        ]
        if numbers and not self._lenders:
            raise ValueError(
                "no row has a prompt that new ones could be modelled on. Documents, rows with a privileged "
                "context, conversations whose earlier answers are taught, and very long prompts do not count"
            )
        if options.varied_prompts and not judging_split(self._sources):
            raise ValueError("varied_prompts needs a test split, or at least 10 prompts to hold some out")

    def origin(self, author: Author) -> str:
        options = self._options
        writer = options.prompt_writer or author.info.fingerprint
        prompts = sorted({example.question for example in self._lenders})
        return checksum([prompts, sorted(self._judged), options.task_description, writer, options.seed])

    def add(self, author: Author, folder: Path, spare: Spare) -> dict[str, Source]:
        """Returns the sources with the new prompts. Every process, and every repeat, gets the same ones."""
        origin = self.origin(author)
        if (read_manifest(folder) or {}).get(ORIGIN_OF_PROMPTS, origin) != origin:
            raise ValueError(
                f"{folder} is a store whose new prompts were made from other prompts, or with another "
                "writer, task_description or seed. Repeat its command, or choose another output_dir"
            )
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
        # The first process writes the prompts, and the others then find its replies.
        with FileLock(folder / ".lock-prompts"):
            written = self._write(author, spare)
        random = Random(self._options.seed)
        added = [Added(self._asking(prompt, random), "written") for prompt in written.prompts]
        sources = self._sources.copy()
        if not judging_split(sources):
            # Nothing was made from those after the first few.
            places = range(written.examples, len(added), _HELD_OUT_ONE_IN)
            held = [added[at] for at in places]
            added = [each for at, each in enumerate(added) if at not in places]
            sources |= {"test": sources["train"]._replace(numbers=[], added=held)} if held else {}
        added += self._vary(author, {plain(prompt) for prompt in written.prompts})
        return sources | {"train": sources["train"]._replace(added=added)}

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

    def _write(self, author: Author, spare: Spare) -> NewPrompts:
        options, origin = self._options, self.origin(author)
        if not options.new_prompts:
            return NewPrompts([], 0)
        writer: Callable[[], Ask] = (
            cache(self._load_writer) if options.prompt_writer else lambda: author.write_prompts
        )

        def ask(requests: list[Request]) -> list[str | None]:
            key = checksum([origin, [request.key for request in requests]])
            replies = spare.reply(key, key)
            if replies is None:
                replies = writer()(requests)
                # A round with no reply at all may have met an outage, and is tried again.
                if any(replies):
                    spare.save_reply(key, key, replies)
                for request in requests:
                    spare.forget_reply(request.key)
            progress.update(len(requests))
            return replies

        real = sorted(example.question for example in self._lenders)
        with tqdm(desc="Asking for prompts", unit=" replies") as progress:
            return write_prompts(
                ask, options.new_prompts, real, options.task_description, options.seed, self._judged
            )

    def _load_writer(self) -> Ask:
        own = self._options
        options = GenerateOptions(
            teacher_model_name_or_path=own.prompt_writer,
            trust_remote_code=own.trust_remote_code,
            dataset_name=str(own.dataset_name),
            output_dir=own.output_dir,
        )
        return prompt_sampler(engines.in_transformers(options, engines.own_tokenizer(options)))

    def _asking(self, prompt: str, random: Random) -> Example:
        """Returns a row that asks `prompt`, with the system turn and the tools of one of the data's."""
        if not self._lenders:
            return read_row({"prompt": [{"role": "user", "content": prompt}]}, self._options)
        return random.choice(self._lenders).unanswered().with_question(lambda _: prompt)

    def _vary(self, author: Author, taken: set[str]) -> list[Added]:
        """Returns distinct variations, none of which is a real prompt or one of those that are `taken`."""
        count, random = self._options.varied_prompts, Random(self._options.seed)
        if not count:
            return []
        lenders = sorted(self._lenders, key=lambda example: example.question)
        mixer = PromptMixer((example.question for example in lenders), reserved_texts(author.tokenizer))
        mixer.similar_words = author.similar_words(mixer.rare_words())
        taken = taken | self._judged | {plain(example.question) for example in lenders}
        added = []
        for number in range(_TRIES_A_VARIATION * count):
            example = lenders[number % len(lenders)].unanswered()
            example = example.with_question(lambda question: mixer.vary(question, random))
            if plain(example.question) not in taken:
                taken.add(plain(example.question))
                added.append(Added(example, "varied"))
            if len(added) == count:
                return added
        warnings.warn(
            f"these prompts gave only {len(added):,} distinct variations, not {count:,}", stacklevel=1
        )
        return added
