"""Varies a step's prompts, so that a few real ones teach what would otherwise take many.

A varied row has no answer, and so it gets one in the step, as any bare prompt does.
"""

import copy
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cache, partial
from itertools import chain, islice
from random import Random
from typing import Any

from accelerate.utils import gather_object
from torch.utils.data import IterableDataset

from gold.data.example import Example
from gold.data.messages import typed_rows
from gold.data.scan import Scan, preview
from gold.data.variation import (
    PromptMixer,
    can_vary,
    is_unspaced,
    plain,
    questions_in,
    renamed,
    reserved_texts,
    words_by_form,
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
from gold.training.build import RunParts, by_name
from gold.training.defaults.agreement import variable_examples
from gold.training.preflight import STREAMS_ARE_NOT_VARIED
from gold.types import RowSource

# A written prompt comes up several times in a run. The other times it is mixed, as a real one is.
_AS_WRITTEN_CHANCE = 0.5


class Variation:
    """Varies the rows of one data set. A step leaves no state behind, so a resumed run varies them alike."""

    def __init__(
        self, parts: RunParts, rows: RowSource, scan: Scan, judged: Iterable[Mapping[str, Any]]
    ) -> None:
        """`scan` is of the training `rows`, and `judged` are the rows that judge the student.

        All processes call this together.
        """
        self._parts, self._args, self._tokenizer = parts, parts.choices.args, parts.tokenizer
        self._examples = list(variable_examples(typed_rows(rows), scan.usable, parts.tokenizer))
        self._disputed = parts.agreement.disputed if parts.agreement else frozenset()
        """These keep their own answers, which then weigh more than those that the teacher gives anyway."""
        self._forbidden = questions_in(judged, parts.tokenizer.options) | self._disputed

        # The rows of two specialists are two tasks, each with its own instruction and words.
        self._real: dict[str | None, list[str]] = defaultdict(list)
        for example in self._examples:
            self._real[example.teacher_id].append(example.question)
        self._written: dict[str | None, list[str]] = {id: [] for id in self._real}
        self._mixers = self._make_mixers()
        self._names = {
            form: [word for word in words if len(word) > 2 or is_unspaced(word)]
            for form, words in words_by_form(parts.tokenizer.pairs[0].aligner.teacher).items()
        }

    def add_new_prompts(self, saved: dict[str, list[str]]) -> list[str]:
        """Has a model write the run's new prompts, unless they are `saved`, and returns them.

        All processes call this together.
        """
        args = self._args
        own_writer = cache(self._load_writer)
        for id, real in self._real.items():
            count = max(round(args.new_prompts * len(real) / len(self._examples)), 1)
            order = count, sorted(real), args.task_description, args.seed
            key = digest([ascii([*order, args.prompt_writer]).encode()])
            if key not in saved:
                sampler = own_writer() if args.prompt_writer else self._teacher_as_writer(id)
                saved[key] = write_prompts(partial(self._ask, sampler), *order, self._forbidden).prompts
            self._written[id] = [prompt for prompt in saved[key] if plain(prompt) not in self._forbidden]
        self._mixers = self._make_mixers()
        return list(chain.from_iterable(self._written.values()))

    def vary(self, batch: StepBatch, step: int) -> StepBatch:
        """Returns `batch` with a share of its rows varied. Which process has a row makes no difference."""
        examples = []
        for example in batch.examples:
            random = self._random(example, f"{step}")
            is_drawn = random.random() < self._args.vary_prompts
            examples.append(self._varied(example, random) if is_drawn else example)
        return batch.with_prompts(examples, self._tokenizer)

    def rename(self, batch: StepBatch, step: int) -> StepBatch:
        """Returns `batch` with other words for some that the teacher's answers copy from their prompts.

        The teacher then scores the new text. Cross-entropy would teach it as right, so it rules this out.
        """
        if self._args.uld_crossentropy_weight or type(batch) is not StepBatch:
            return batch
        # What an answer has though its prompt lacks it, such as the name of a field, is no copy.
        unasked = set[str]().union(
            *(words_in(each.completion or "") - words_in(each.question) for each in batch.examples)
        )
        examples = [
            self._renamed(each, unasked, self._random(each, f"{step} names")) for each in batch.examples
        ]
        return batch.with_prompts(examples, self._tokenizer)

    def samples(self, count: int) -> list[tuple[str, str]]:
        """Returns a few real prompts, each with a variation, for people to read."""
        random = Random(self._args.seed)
        pairs = ((each.question, self._varied(each, random).question) for each in self._examples)
        return list(islice(((real, varied) for real, varied in pairs if real != varied), count))

    def _random(self, example: Example, occasion: str) -> Random:
        # Rows from a user's own loader have no numbers.
        row = ascii(example.question) if example.number is None else example.number
        return Random(f"{self._args.seed} {occasion} {row}")

    def _may_change(self, example: Example) -> bool:
        is_variable = can_vary(example, self._tokenizer.options.prompt_rules, self._tokenizer.router)
        return (
            is_variable
            and example.teacher_id in self._mixers
            and plain(example.question) not in self._disputed
        )

    def _varied(self, example: Example, random: Random) -> Example:
        if not self._may_change(example):
            return example
        id, question = example.teacher_id, example.question
        written = [] if example.images else self._written[id]
        if written and random.random() < len(written) / (len(written) + len(self._real[id])):
            question = random.choice(written)
        if question == example.question or random.random() >= _AS_WRITTEN_CHANCE:
            question = self._mixers[id].vary(question, random)
        # Where prompts come from a template, a variation may well be one that is held out.
        if question == example.question or plain(question) in self._forbidden:
            return example
        return example.unanswered().with_question(lambda _: question)

    def _renamed(self, example: Example, unasked: set[str], random: Random) -> Example:
        answer, turn = example.completion or "", example.last_turn
        is_plain_answer = not (
            example.is_cut_off or example.images or (turn and turn.keys() - {"role", "content"})
        )
        if not (example.sampled_by == "teacher" and is_plain_answer and self._may_change(example)):
            return example
        if random.random() >= self._args.vary_prompts:
            return example
        names = self._mixers[example.teacher_id].new_names(example.question, answer, self._names, random)
        names = {word: name for word, name in names.items() if word not in unasked}
        question, answer = renamed(example.question, names), renamed(answer, names)
        if not names or plain(question) in self._forbidden:
            return example
        example = replace(
            example, completion=answer, last_turn=turn and turn | {"content": answer}, sample=None
        )
        return example.with_question(lambda _: question)

    def _make_mixers(self) -> dict[str | None, PromptMixer]:
        parts = self._parts
        vocabularies = [parts.student_vocabulary, *(pair.aligner.teacher for pair in parts.tokenizer.pairs)]
        marks = {IMAGE, *(mark for each in vocabularies for mark in reserved_texts(each.tokenizer))}
        mixers = {id: PromptMixer(real + self._written[id], marks) for id, real in self._real.items()}
        words = sorted({word for mixer in mixers.values() for word in mixer.rare_words()})
        similar = _similar_words_of_a_teacher(words, parts)
        for mixer in mixers.values():
            mixer.similar_words = {word: similar[word] for word in mixer.rare_words() if word in similar}
        return mixers

    def _teacher_as_writer(self, id: str | None) -> PromptSampler:
        """Returns the teacher with that id. For rows that name none, it is the first that can write."""
        able = [pairing for pairing in self._parts.pairings if pairing.teacher.generator is not None]
        criterion, teacher, _ = next((pairing for pairing in able if pairing.id == id), able[0])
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


def variation_of(parts: RunParts, train_dataset: RowSource | None, judged: Iterable[Any]) -> Variation | None:
    """Returns what varies the run's prompts, if it does that. All processes call this together.

    `judged` are evaluation sets, beside the run's own, whose prompts must not be made.
    """
    args = parts.choices.args
    if not args.vary_prompts or train_dataset is None or parts.training is None:
        return None
    is_stream = isinstance(train_dataset, IterableDataset)
    # gold chose for the rows that the trainer was made with, and a user may have assigned others.
    is_golds_idea = "vary_prompts" in parts.choices.replaced and not args.new_prompts
    if is_golds_idea and (is_stream or (parts.training.completions and not parts.agreement)):
        return None
    if is_stream:
        raise ValueError(STREAMS_ARE_NOT_VARIED)
    distinct = {id(each): each for each in (parts.eval_dataset, *judged)}.values()
    named = chain.from_iterable(by_name(None, each).items() for each in distinct)
    rows = chain.from_iterable(preview(each, name) for name, each in named)
    return Variation(parts, train_dataset, parts.training, rows)


def _similar_words_of_a_teacher(words: list[str], parts: RunParts) -> dict[str, list[str]]:
    """Asks the first teacher that has embeddings here which never change. Empty if none has."""
    for spec, pairing in zip(parts.teachers.specs, parts.pairings, strict=True):
        model = pairing.teacher.model
        if model is not None and spec.args.teacher_model_kind is None:
            embeddings = gather_param(model.get_input_embeddings().weight)
            if not embeddings.is_meta:
                return similar_words(words, pairing.criterion.aligner.teacher, embeddings)
    return {}
