"""Fits a run to the lengths of its rows: chooses its limits, and splits the rows that are taught in parts."""

from functools import partial
from typing import Any

from transformers import PreTrainedModel

from gold.config import GOLDConfig
from gold.data.collator import GOLDCollator
from gold.data.excerpts import Splitter, TurnSplitter
from gold.data.tokenize import ExampleTokenizer
from gold.models.collectives import on_main_process
from gold.models.profile import Profile
from gold.options.data import ColumnOptions
from gold.options.fields import is_unset
from gold.training.defaults.choices import Choices
from gold.training.defaults.lengths import (
    MOST_TOKENS,
    Longest,
    choose_lengths,
    has_longer_prompt,
    readable_length,
)
from gold.training.distiller import Pairing
from gold.training.run_data import RunData, indexable


def fit_lengths(
    choices: Choices,
    data: RunData,
    model: PreTrainedModel,
    pairings: list[Pairing],
    tokenizer: ExampleTokenizer,
    may_keep_prompts: bool,
) -> tuple[Longest, int | None]:
    """Returns the longest lengths, and `RunFacts.readable`. `tokenizer` cuts no row."""
    args, teachers = choices.args, [pairing.teacher for pairing in pairings]
    rows: list[Any] = []
    for dataset, _, scan in data.datasets.scans:
        indices = scan.longest_prompts.indices | scan.longest_answers.indices
        rows += map(indexable(dataset).__getitem__, indices)
    longest = on_main_process(lambda: Longest.of(rows, tokenizer))
    limits = [profile.context_length for profile in (Profile.of(model), *(each.profile for each in teachers))]
    readable = readable_length([model, *(teacher.model for teacher in teachers)], limits)
    # Documents are taught in windows, so any length will do for them.
    may_grow = bool(data.training and data.training.has_unread_rows and not data.training.longest_document)
    is_open = args.can_sample or data.lacks_answers or (may_grow and args.teacher_fills_in)
    reasons = any(pairing.criterion.aligner.teacher.turn.reasoning.is_own for pairing in pairings)
    # To set a lower `max_length` is to ask for cuts.
    keeps_prompts = may_keep_prompts and (is_unset(args, "max_length") or args.max_length == readable)
    if data.datasets.has_episodes:
        choices.choose("lengths", "an environment may add any text to a prompt", max_length=readable)
    elif may_grow:
        choices.choose("lengths", "the stream's later rows may be of any length", max_length=readable)
    choose_lengths(choices, longest, readable, is_open, reasons, keeps_prompts)
    # A user who sets a lower `max_length`, or a way to truncate, has asked for rows to be cut.
    may_cut = args.truncation_mode != "split" or data.datasets.has_own_collator
    if not may_cut and args.max_length and readable <= args.max_length <= longest.prompt + 1:
        data.datasets.is_too_long = partial(has_longer_prompt, tokenizer, args.max_length)
    return longest, readable if keeps_prompts else None


def split_rows(choices: Choices, data: RunData, tokenizer: ExampleTokenizer, may_split_turns: bool) -> None:
    """Has long documents taught in windows, and conversations turn by turn where that teaches more."""
    args, datasets, max_length = choices.args, data.datasets, tokenizer.options.max_length
    if args.truncation_mode == "split" and max_length is not None:
        vocabularies = [
            tokenizer.pairs[0].aligner.student,
            *(pair.aligner.teacher for pair in tokenizer.pairs),
        ]
        datasets.splitter = Splitter(ColumnOptions.columns_of(args), vocabularies, max_length)
    # A run that only samples is about each row's last turn.
    if may_split_turns and args.teaches_data and args.defaults != "trl":
        datasets.turn_splitter = TurnSplitter(tokenizer.pairs, datasets.is_too_long)
    if data.training is None:
        return
    excerpts = datasets.find_excerpts(indexable(datasets.training_source), data.training, is_training=True)
    conversations = excerpts.keys() & set(data.training.several_answers)
    documents = excerpts.keys() - conversations
    if documents:
        count = sum(len(excerpts[number]) for number in documents)
        reason = f"{len(documents):,} long documents are taught to their ends, in {count:,} windows"
        choices.note("lengths", reason, truncation_mode="split")
    if conversations:
        reason = "or else their earlier turns would lose their think blocks or the teacher's context"
        choices.note("recipe", f"{len(conversations):,} conversations are taught a turn at a time, {reason}")


def row_length(args: GOLDConfig, data: RunData, longest: Longest, collator: GOLDCollator) -> int:
    """The most tokens that a row of this run is likely to have."""
    samples = args.can_sample or data.lacks_answers
    # A byte is never less than a token.
    documents = max((scan.longest_document for scan in data.scans), default=0)
    length = max(longest.row, longest.prompt + args.max_completion_length * samples, documents)
    return min(length or MOST_TOKENS, collator.max_length or MOST_TOKENS)
