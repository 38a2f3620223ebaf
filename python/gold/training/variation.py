"""Varies a step's prompts, so that a few real ones teach what would otherwise take many.

A varied row has no answer, and so it gets one in the step, as any bare prompt does.
"""

import math
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain, islice
from random import Random
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize
from torch.utils.data import IterableDataset

from gold.data.example import Example
from gold.data.messages import typed_rows
from gold.data.rows import read_row
from gold.data.scan import Scan, preview
from gold.data.tokenize import ExampleTokenizer
from gold.data.variation import PromptMixer, can_vary, is_unspaced, is_word
from gold.models.sharding import gather_param
from gold.tokens.chat import IMAGE
from gold.tokens.vocabulary import Vocabulary
from gold.training.batch import StepBatch
from gold.training.build import RunParts, by_name
from gold.training.preflight import STREAMS_ARE_NOT_VARIED
from gold.types import RowSource

_MOST_PROMPTS = 1024
"""Of more, only so many lend their words to the others."""
_SIMILAR_WORDS, _COMMON_WORDS = 12, 256
# These bound the memory for comparing words.
_MOST_WORDS = _IDS_AT_A_TIME = 4096


class Variation:
    """Varies the rows of one data set. It keeps no state, so a resumed run varies them alike."""

    def __init__(
        self, parts: RunParts, rows: RowSource, scan: Scan, judged: Iterable[Mapping[str, Any]]
    ) -> None:
        """`scan` is of the training `rows`, and `judged` are the rows that judge the student.

        All processes call this together.
        """
        args = parts.choices.args
        self._share, self._seed, self._tokenizer = args.vary_prompts, args.seed, parts.tokenizer
        self._examples = list(_variable_examples(typed_rows(rows), scan.usable, parts.tokenizer))
        self._judged = {_plain(question) for question in _questions(judged, parts.tokenizer)}

        vocabularies = [parts.student_vocabulary, *(pair.aligner.teacher for pair in parts.tokenizer.pairs)]
        marks = {IMAGE, *(mark for each in vocabularies for mark in _added_tokens(each))}
        by_teacher = defaultdict(list)
        for example in self._examples:
            by_teacher[example.teacher_id].append(example.question)
        # The rows of two specialists are two tasks, each with its own instruction and words.
        self._mixers = {id: PromptMixer(questions, marks) for id, questions in by_teacher.items()}

        words = sorted({word for mixer in self._mixers.values() for word in mixer.rare_words()})
        similar = _similar_words_of_a_teacher(words, parts)
        for mixer in self._mixers.values():
            mixer.similar_words = {word: similar[word] for word in mixer.rare_words() if word in similar}

    def vary(self, batch: StepBatch, step: int) -> StepBatch:
        """Returns `batch` with a share of its rows varied. Which process has a row makes no difference."""
        examples = []
        for example in batch.examples:
            # Rows from a user's own loader have no numbers.
            row = ascii(example.question) if example.number is None else example.number
            random = Random(f"{self._seed} {step} {row}")
            examples.append(self._varied(example, random) if random.random() < self._share else example)
        return batch.with_prompts(examples, self._tokenizer)

    def samples(self, count: int) -> list[tuple[str, str]]:
        """Returns a few real prompts, each with a variation, for people to read."""
        random = Random(self._seed)
        pairs = ((each.question, self._varied(each, random).question) for each in self._examples)
        return list(islice(((real, varied) for real, varied in pairs if real != varied), count))

    def _varied(self, example: Example, random: Random) -> Example:
        mixer = self._mixers.get(example.teacher_id)
        if mixer is None or not _can_vary(example, self._tokenizer):
            return example
        question = mixer.vary(example.question, random)
        # Where prompts come from a template, a variation may well be one that is held out.
        if question == example.question or _plain(question) in self._judged:
            return example
        return example.unanswered().with_question(lambda _: question)


def variation_of(parts: RunParts, train_dataset: RowSource | None, judged: Iterable[Any]) -> Variation | None:
    """Returns what varies the run's prompts, if it does that. All processes call this together.

    `judged` are evaluation sets, beside the run's own, whose prompts must not be made.
    """
    if not parts.choices.args.vary_prompts or train_dataset is None or parts.training is None:
        return None
    is_stream = isinstance(train_dataset, IterableDataset)
    # gold chose for the rows that the trainer was made with, and a user may have assigned others.
    if "vary_prompts" in parts.choices.replaced and (is_stream or parts.training.completions):
        return None
    if is_stream:
        raise ValueError(STREAMS_ARE_NOT_VARIED)
    distinct = {id(each): each for each in (parts.eval_dataset, *judged)}.values()
    named = chain.from_iterable(by_name(None, each).items() for each in distinct)
    rows = chain.from_iterable(preview(each, name) for name, each in named)
    return Variation(parts, train_dataset, parts.training, rows)


def _can_vary(example: Example, tokenizer: ExampleTokenizer) -> bool:
    return can_vary(example, tokenizer.options.prompt_rules, tokenizer.router)


def _variable_examples(rows: Any, usable: Sequence[int], tokenizer: ExampleTokenizer) -> Iterator[Example]:
    for number in usable[:: math.ceil(len(usable) / _MOST_PROMPTS)]:
        # A user's collator may read rows that gold cannot.
        with suppress(ValueError):
            example = read_row(rows[number], tokenizer.options)
            if _can_vary(example, tokenizer):
                yield example


def _questions(rows: Iterable[Mapping[str, Any]], tokenizer: ExampleTokenizer) -> Iterator[str]:
    """Yields what the user says in each of the turns of `rows`."""
    for row in rows:
        with suppress(ValueError):
            prompt = read_row(row, tokenizer.options).prompt
            if isinstance(prompt, str):
                yield prompt
            else:
                yield from (turn["content"] for turn in prompt if turn["role"] == "user")


def _plain(question: str) -> str:
    """Without the case and spacing, which make no other prompt of one that is held out."""
    return " ".join(question.casefold().split())


def _added_tokens(vocabulary: Vocabulary) -> list[str]:
    """Some tokenizers also add runs of spaces, which are only text."""
    added = (token.content.strip() for token in vocabulary.tokenizer.added_tokens_decoder.values())
    return [token for token in added if token and not token.isalnum()]


def _similar_words_of_a_teacher(words: list[str], parts: RunParts) -> dict[str, list[str]]:
    """Asks the first teacher that has embeddings here which never change. Empty if none has."""
    for spec, pairing in zip(parts.teachers.specs, parts.pairings, strict=True):
        model = pairing.teacher.model
        if model is not None and spec.args.teacher_model_kind is None:
            embeddings = gather_param(model.get_input_embeddings().weight)
            if not embeddings.is_meta:
                return similar_words(words, pairing.criterion.aligner.teacher, embeddings)
    return {}


@torch.no_grad()
def similar_words(words: Sequence[str], vocabulary: Vocabulary, embeddings: Tensor) -> dict[str, list[str]]:
    """Returns, for each of `words` that is one token, the words with the nearest embeddings.

    They have its script and its capitals, so "Monday" gets other days, and "twenty" other numbers.
    """
    ids_by_form: dict[tuple[object, ...], dict[str, int]] = defaultdict(dict)
    for id in range(min(len(vocabulary.core), len(embeddings))):
        text = vocabulary.core.token_bytes(id).decode(errors="replace")
        word = text.removeprefix(" ")
        # Where words have spaces, a token without one is only the end of a word.
        if is_word(word) and word == word.strip() and (text != word) != is_unspaced(word):
            ids_by_form[_form(word)][word] = id

    found = {}
    for known in ids_by_form.values():
        asked = [word for word in words if word in known][:_MOST_WORDS]
        if asked and len(known) > 1:
            others = list(known)
            nearness = _nearness([known[word] for word in asked], list(known.values()), embeddings)
            nearest = nearness.topk(min(_SIMILAR_WORDS + 1, len(known))).indices.tolist()
            for word, places in zip(asked, nearest, strict=True):
                found[word] = [others[place] for place in places if others[place] != word]
    return found


def _nearness(asked: list[int], ids: list[int], embeddings: Tensor) -> Tensor:
    """Returns the cosine between the embedding of each of the `asked` ids, and that of each of `ids`."""
    # All embeddings share one large part, and those of common words, which have low ids, another. Neither
    # says what a word means: with them, "the" would be similar to everything.
    centre = embeddings.mean(dim=0, dtype=torch.float32)
    commonness = normalize(embeddings[ids[:_COMMON_WORDS]].float().mean(dim=0) - centre, dim=0)

    def meanings(some: list[int]) -> Tensor:
        centred = embeddings[some].float() - centre
        return normalize(centred - torch.outer(centred @ commonness, commonness))

    own = meanings(asked)
    chunks = (ids[start : start + _IDS_AT_A_TIME] for start in range(0, len(ids), _IDS_AT_A_TIME))
    return torch.cat([own @ meanings(chunk).T for chunk in chunks], dim=1)


def _form(word: str) -> tuple[object, ...]:
    script = unicodedata.name(word[0], "").partition(" ")[0]
    return script, word.islower(), word.istitle(), word.isupper()
