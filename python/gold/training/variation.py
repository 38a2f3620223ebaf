"""Varies a step's prompts, so that a few real ones teach what would otherwise take many.

A varied row has no answer, and so it gets one in the step, as any bare prompt does.
"""

import copy
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import chain, islice
from random import Random
from typing import Any, NamedTuple, TypeVar

from accelerate.utils import gather_object

from gold.data.example import Example
from gold.data.messages import typed_rows
from gold.data.rows import usable_examples
from gold.data.scan import preview
from gold.data.variation import (
    PromptMixer,
    Tasks,
    can_vary,
    names_by_form,
    plain,
    questions_in,
    renamed,
    reserved_texts,
    words_in,
)
from gold.models.origin import digest
from gold.models.sharding import gather_param
from gold.models.similar_words import similar_words
from gold.rollout.new_prompts import PromptSampler, Request, write_prompts
from gold.teachers.local import LocalTeacher
from gold.tokens.chat import IMAGE
from gold.tokens.vocabulary import load_tokenizer
from gold.training.batch import StepBatch
from gold.training.continuations import find_continuations
from gold.training.contrasts import Examiner, Swap, try_swaps
from gold.training.defaults.agreement import variable_examples
from gold.training.defaults.lengths import has_longer_prompt
from gold.training.parts import RunParts
from gold.training.run_data import by_name
from gold.training.sampling import Writers
from gold.types import RowSource

T = TypeVar("T")

ANSWERS_AT_ONCE = 64
"""A model writes so many answers in little more time than one step's few."""
# A written prompt comes up several times in a run. The other times it is mixed, as a real one is.
_AS_WRITTEN_CHANCE = 0.5
# The most variations that start from a contrast or a continuation, and not from a real prompt.
_MOST_FOUND_SHARE = 0.5
# The search for those asks the teacher less than half as often as the run's steps do.
_MOST_TRIES, _VARIED_ROWS_A_TRY = 512, 2.5
# For the run's record: of so many rows, whose prompts have at most so many characters.
_MOST_RECORDED, _LONGEST_RECORDED = 8192, 300
_MOST_JUDGED_IN_A_STREAM = 100_000


@dataclass
class _Task:
    """What a task's varied prompts are made from."""

    examples: list[Example]
    written: list[str] = field(default_factory=list)
    contrasts: list[Swap] = field(default_factory=list)
    continuations: list[str] = field(default_factory=list)
    mixer: PromptMixer = field(init=False)

    @property
    def real(self) -> list[str]:
        return [example.question for example in self.examples]

    def vary(self, example: Example, random: Random) -> str:
        real, written, contrasts = len(self.examples), self.written, self.contrasts
        if example.images:
            return self.mixer.vary(example.question, random)
        if written and random.random() < len(written) / (len(written) + real):
            return self._one_of(written, random)
        if contrasts and random.random() < self._share_of(contrasts):
            contrast = random.choice(contrasts)
            return self.mixer.vary(contrast.prompt, random, contrast.new)
        if self.continuations and random.random() < self._share_of(self.continuations):
            return self._one_of(self.continuations, random)
        return self.mixer.vary(example.question, random)

    def _one_of(self, written: Sequence[str], random: Random) -> str:
        prompt = random.choice(written)
        return prompt if random.random() < _AS_WRITTEN_CHANCE else self.mixer.vary(prompt, random)

    def _share_of(self, found: Sequence[object]) -> float:
        return min(len(found) / (len(found) + len(self.examples)), _MOST_FOUND_SHARE)


class _Search(NamedTuple):
    """For a task's contrasts or continuations."""

    task: _Task
    order: list[object]
    """All that the result depends on, by which a resumed run finds it again."""
    teacher: int
    examiner: Examiner
    tries: int


class _Reserved(NamedTuple):
    """The questions that no variation may be, in their `plain` form."""

    untaught: set[str]
    """Those that judge the student, or have a weight of 0."""
    own_answers: set[str]
    """Those with an answer in the data that the teacher is not known to give."""


class Variation:
    """Varies the rows of one data set. A step leaves no state behind, so a resumed run varies them alike."""

    def __init__(
        self,
        parts: RunParts,
        examples: list[Example],
        reserved: _Reserved,
        writers: Writers | None,
        saved: dict[str, list[Any]],
    ) -> None:
        """Without `writers`, no model is asked for anything.

        `saved` has the prompts that the run has found before, and gains those that are found now. All
        processes call this together.
        """
        self._parts, self._args, self._tokenizer = parts, parts.choices.args, parts.tokenizer
        self._examples, self._saved = examples, saved
        self._disputed = reserved.own_answers if parts.agreement else set()
        """These keep their own answers, which then weigh more than those that the teacher gives anyway."""
        self._forbidden = reserved.untaught | reserved.own_answers
        self._names = cache(lambda teacher: names_by_form(parts.tokenizer.pairs[teacher].aligner.teacher))
        self._sorting = Tasks(examples)
        self._tasks = {name: _Task(own) for name, own in self._sorting.examples.items()}
        if writers and self._args.new_prompts:
            self._write_prompts()
        searches = self._searches(writers) if writers and self._args.teacher_fills_in else []
        if writers and not self._args.new_prompts:
            self._find_continuations(searches, writers)
        self._make_mixers()
        self._find_contrasts(searches)

    @property
    def written(self) -> list[str]:
        """The new prompts that a model has written."""
        return [prompt for task in self._tasks.values() for prompt in task.written + task.continuations]

    def vary(self, batch: StepBatch, epoch: int) -> StepBatch:
        """Returns `batch` with a share of its rows varied. Which process has a row makes no difference."""
        return batch.with_prompts([self._in_epoch(each, epoch) for each in batch.examples], self._tokenizer)

    def epochs_around(self, epoch: int) -> range:
        """Returns the epochs whose varied prompts the teachers answer together with those of `epoch`."""
        count = math.ceil(ANSWERS_AT_ONCE / max(self._args.vary_prompts * len(self._examples), 1))
        first = epoch - (epoch - 1) % count
        return range(first, first + count)

    def varied_in(self, epochs: Iterable[int], longest: float = math.inf) -> list[Example]:
        """Returns the varied rows that `vary` gives in those `epochs`, of questions up to the `longest`."""
        examples = [each for each in self._examples if len(each.question) <= longest]
        pairs = ((each, self._in_epoch(each, epoch)) for epoch in epochs for each in examples)
        return [varied for real, varied in pairs if varied is not real]

    def short_variations(self) -> list[str]:
        """Returns the run's first varied prompts, of those so short that other data may well have them."""
        epochs = range(1, math.ceil(min(self._rows_of_the_run, _MOST_RECORDED) / max(len(self._examples), 1)))
        return sorted({each.question for each in self.varied_in(epochs, _LONGEST_RECORDED)})

    @property
    def _rows_of_the_run(self) -> float:
        args = self._args
        if args.max_steps > 0:
            return args.max_steps * args.train_batch_size * args.gradient_accumulation_steps * args.world_size
        return args.num_train_epochs * len(self._examples)

    def _in_epoch(self, example: Example, epoch: int) -> Example:
        random = self._random(example, f"{epoch}")
        return self._varied(example, random) if random.random() < self._args.vary_prompts else example

    def rename(self, batches: list[StepBatch], step: int) -> list[StepBatch]:
        """Returns a step's `batches` with other words for some that the answers copy from their prompts.

        The teacher then scores the new text. Cross-entropy would teach it as right, so it rules this out.
        All processes call this together.
        """
        if self._args.uld_crossentropy_weight:
            return batches
        # What an answer has though its prompt lacks it, such as the name of a field, is no copy.
        # It is taken from the whole step, so that it does not matter how that is divided.
        answers = (each for batch in batches for each in batch.examples)
        own = [word for each in answers for word in words_in(each.completion or "") - words_in(each.question)]
        unasked = set(gather_object(own))

        def renamed_batch(batch: StepBatch) -> StepBatch:
            examples = [
                self._renamed(each, unasked, self._random(each, f"{step} names")) for each in batch.examples
            ]
            return batch.with_prompts(examples, self._tokenizer)

        return [renamed_batch(batch) if type(batch) is StepBatch else batch for batch in batches]

    def samples(self, count: int) -> list[tuple[str, str]]:
        """Returns a few real prompts, each with a variation, for people to read."""
        random = Random(self._args.seed)
        pairs = ((each.question, self._varied(each, random).question) for each in self._examples)
        return list(islice(((real, varied) for real, varied in pairs if real != varied), count))

    def _random(self, example: Example, occasion: str) -> Random:
        # Rows from a user's own loader have no numbers.
        row = ascii(example.question) if example.number is None else example.number
        return Random(f"{self._args.seed} {occasion} {row}")

    def _task_of(self, example: Example) -> _Task | None:
        """Returns None for a row that has to stay as it is."""
        is_variable = can_vary(example, self._tokenizer.options.prompt_rules, self._tokenizer.router)
        # One turn of a conversation looks like a row whose earlier answers are not taught.
        is_excerpt = self._parts.training and example.number in (self._parts.training.excerpts or ())
        if not is_variable or is_excerpt or plain(example.question) in self._disputed:
            return None
        return self._tasks.get(self._sorting.of(example))

    def _varied(self, example: Example, random: Random) -> Example:
        task = self._task_of(example)
        question = task.vary(example, random) if task else example.question
        # Where prompts come from a template, a variation may well be one that is held out.
        if question == example.question or plain(question) in self._forbidden:
            return example
        varied = example.unanswered().with_question(lambda _: question)
        # It would lose its start, and with it any system turn.
        limit = self._tokenizer.options.max_length
        is_too_long = limit and not varied.images and has_longer_prompt(self._tokenizer, limit, varied)
        return example if is_too_long else varied

    def _renamed(self, example: Example, unasked: set[str], random: Random) -> Example:
        answer, turn = example.completion or "", example.last_turn
        is_plain_answer = not (
            example.is_cut_off or example.images or (turn and turn.keys() - {"role", "content"})
        )
        task = self._task_of(example) if example.sampled_by == "teacher" and is_plain_answer else None
        if task is None or random.random() >= self._args.vary_prompts:
            return example
        teacher = (example.sample and example.sample.teacher) or 0
        names = task.mixer.new_names(example.question, answer, self._names(teacher), random)
        names = {word: name for word, name in names.items() if word not in unasked}
        question, answer = renamed(example.question, names), renamed(answer, names)
        if not names or plain(question) in self._forbidden:
            return example
        example = replace(
            example, completion=answer, last_turn=turn and turn | {"content": answer}, sample=None
        )
        return example.with_question(lambda _: question)

    def _make_mixers(self) -> None:
        parts, tasks = self._parts, self._tasks.values()
        vocabularies = [parts.student_vocabulary, *(pair.aligner.teacher for pair in parts.tokenizer.pairs)]
        marks = {IMAGE, *(mark for each in vocabularies for mark in reserved_texts(each.tokenizer))}
        for task in tasks:
            task.mixer = PromptMixer(task.real + task.written + task.continuations, marks)
        words = sorted({word for task in tasks for word in task.mixer.rare_words()})
        similar = _similar_words_of_a_teacher(words, parts)
        for task in tasks:
            task.mixer.similar_words = {
                word: similar[word] for word in task.mixer.rare_words() if word in similar
            }

    def _once(self, order: list[object], find: Callable[[], list[T]]) -> list[T]:
        """Returns what is saved for that `order`, or else finds it."""
        key = digest([ascii(order).encode()])
        if key not in self._saved:
            self._saved[key] = find()
        return self._saved[key]

    def _searches(self, writers: Writers) -> list[_Search]:
        """Returns a search for each task that has a teacher in this process."""
        args, teachers, searches = self._args, _frozen_teachers(self._parts), []
        all_tries = min(int(args.vary_prompts * self._rows_of_the_run / _VARIED_ROWS_A_TRY), _MOST_TRIES)
        for name, tries in sorted(self._sorting.shares(all_tries).items()):
            task = self._tasks[name]
            shares = self._tokenizer.router.shares(task.examples[0])
            index = next((index for index in teachers if shares[index]), None)
            if index is not None:
                examiner = Examiner(
                    teachers[index],
                    writers.of_teacher(index, keep_in=writers.answers.ids, is_varying=False),
                    writers.of_teacher(index, keep_in=None, is_varying=True),
                    [each for each in task.examples if self._task_of(each) and not each.images],
                    args.seed,
                )
                searches.append(_Search(task, [name, sorted(task.real), args.seed], index, examiner, tries))
        return searches

    def _find_continuations(self, searches: list[_Search], writers: Writers) -> None:
        for task, order, index, examiner, tries in searches:
            writer = writers.teachers_generator(index), self._tokenizer.pairs[index].aligner.teacher
            find = partial(find_continuations, examiner, *writer, tries, self._forbidden)
            found = self._once(["continuations", *order], find)
            task.continuations = [prompt for prompt in found if plain(prompt) not in self._forbidden]

    def _find_contrasts(self, searches: list[_Search]) -> None:
        for task, order, _, examiner, tries in searches:
            find = partial(try_swaps, examiner, task.mixer, tries)
            found = (Swap(*saved) for saved in self._once(["swaps", *order], find))
            swaps = [swap for swap in found if plain(swap.prompt) not in self._forbidden]
            task.contrasts = [swap for swap in swaps if swap.is_contrast]
            task.mixer.tried_words = {
                word: [swap.new for swap in swaps if swap.old == word and swap.makes_sense]
                for word in {swap.old for swap in swaps}
            }

    def _write_prompts(self) -> None:
        args, own_writer = self._args, cache(self._load_writer)
        shares = self._sorting.shares(args.new_prompts)

        def write(task: _Task, count: int) -> list[str]:
            writer = own_writer() if args.prompt_writer else self._teacher_as_writer(task.examples[0])
            return write_prompts(
                partial(self._ask, writer),
                count,
                sorted(task.real),
                args.task_description,
                args.seed,
                self._forbidden,
                must_succeed=count == max(shares.values()),
            ).prompts

        for name, count in sorted(shares.items()):
            task = self._tasks[name]
            order = [count, name, sorted(task.real), args.task_description, args.seed, args.prompt_writer]
            written = self._once(order, partial(write, task, count))
            task.written = [prompt for prompt in written if plain(prompt) not in self._forbidden]

    def _teacher_as_writer(self, example: Example) -> PromptSampler:
        """Returns the teacher with the largest share of `example`, of those that can write."""
        shared = zip(self._tokenizer.router.shares(example), self._parts.pairings, strict=True)
        able = [(share, pairing) for share, pairing in shared if pairing.teacher.generator is not None]
        criterion, teacher, _ = max(able, key=lambda each: each[0])[1]
        assert teacher.generator is not None
        tokenizer = criterion.aligner.teacher.tokenizer
        return PromptSampler(teacher.generator, tokenizer, teacher.profile, self._args.device)

    def _load_writer(self) -> PromptSampler:
        # It is placed as a teacher is, but has neither the teacher's revision nor its other arguments.
        args, name = copy.copy(self._args), self._args.prompt_writer
        args.teacher_model_init_kwargs = args.teacher_model_revision = args.teacher_model_kind = None
        tokenizer = load_tokenizer(name, **args.teacher_options)
        writer = LocalTeacher.load(name, self._parts.student, None, args, weights=True, use_vision=False)
        return PromptSampler(writer.generator, tokenizer, writer.profile, args.device)

    def _ask(self, sampler: PromptSampler, requests: list[Request]) -> list[str | None]:
        """Shares `requests` out among the processes."""
        rank, processes = self._args.process_index, self._args.world_size
        # A sharded model needs every process, even one that has no request left.
        own = requests[rank::processes] or requests[:1]
        shares = gather_object([sampler(own)])
        return [shares[at % processes][at // processes] for at in range(len(requests))]


def variation_of(
    parts: RunParts,
    train_dataset: RowSource | None,
    judged: Iterable[Any],
    writers: Writers | None = None,
    saved: dict[str, list[Any]] | None = None,
) -> Variation | None:
    """Returns what varies the run's prompts, if it does that. All processes call this together.

    `judged` are evaluation sets, beside the run's own, whose prompts must not be made. `writers` and `saved`
    are as for `Variation`.
    """
    args = parts.choices.args
    if not args.vary_prompts or train_dataset is None or parts.training is None:
        return None
    distinct = {id(each): each for each in (parts.eval_dataset, *judged)}.values()
    named = chain.from_iterable(by_name(None, each).items() for each in distinct)
    rows = chain.from_iterable(preview(each, name, _MOST_JUDGED_IN_A_STREAM) for name, each in named)
    reserved = _Reserved(questions_in(rows, parts.tokenizer.options), set())
    training_rows, scan = typed_rows(train_dataset), parts.training
    if scan.completions or scan.weighted < len(scan.usable):
        _reserve_own_rows(reserved, map(training_rows.__getitem__, scan.usable), parts)
    examples = list(variable_examples(training_rows, scan.usable, parts.tokenizer))
    return Variation(parts, examples, reserved, writers, {} if saved is None else saved)


def _reserve_own_rows(reserved: _Reserved, rows: Iterable[Any], parts: RunParts) -> None:
    """Adds the training `rows` that the teacher's answer to an equal variation would contradict."""
    agreed = parts.agreement.exchanges if parts.agreement else frozenset()
    for example in chain.from_iterable(usable_examples([row], parts.tokenizer.options) for row in rows):
        if example.weight == 0:
            reserved.untaught.add(plain(example.question))
        elif example.completion is not None and (example.question, example.completion) not in agreed:
            reserved.own_answers.add(plain(example.question))


def _frozen_teachers(parts: RunParts) -> dict[int, LocalTeacher]:
    """Returns, by their indices, the teachers whose weights are in this process and never change."""
    return {
        index: pairing.teacher
        for index, (spec, pairing) in enumerate(zip(parts.teachers.specs, parts.pairings, strict=True))
        if isinstance(pairing.teacher, LocalTeacher) and spec.args.teacher_model_kind is None
    }


def _similar_words_of_a_teacher(words: list[str], parts: RunParts) -> dict[str, list[str]]:
    """Asks the first of the `_frozen_teachers`. Empty if there is none, or its weights are not loaded."""
    for index, teacher in _frozen_teachers(parts).items():
        embeddings = gather_param(teacher.model.get_input_embeddings().weight)
        if not embeddings.is_meta:
            return similar_words(words, parts.pairings[index].criterion.aligner.teacher, embeddings)
    return {}
