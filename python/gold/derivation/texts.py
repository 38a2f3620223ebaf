"""The text that a student is fitted to and measured on, and those measurements."""

import math
import random
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from transformers import PreTrainedModel

from gold.data.encoder import Encoder
from gold.data.example import Example
from gold.data.holdout import HeldOut, Prompts, Subset, trained_on
from gold.data.layout import other_columns, refuse_mixed_splits, split_marks
from gold.data.lineage import MOST_JUDGED_KEYS, Seen, last_keys, lineage_of, seen_in_training
from gold.data.messages import RefusedRowError, typed_rows
from gold.data.rows import read_row, report_faulty_rows
from gold.data.scan import check_completion_field
from gold.data.sources import open_splits, pick_split
from gold.data.split_names import judging_split
from gold.derivation.options import DeriveOptions
from gold.derivation.tokenizer import texts_of
from gold.derivation.writing import MOST_TOKENS, Author
from gold.models.precision.centring import PreciseHead
from gold.models.profile import Profile
from gold.tokens.adapters import record_of
from gold.tokens.vocabulary import Vocabulary
from gold.training.defaults.schedule import keys_fit_to_judge, usual_held_out_size

_MOST_ROWS, _MOST_SAMPLED, _MOST_HELD_OUT = 100_000, 256, 48
_WINDOW, _WINDOWS_A_BATCH, _MOST_WINDOWS = 256, 6, 96


class Texts(NamedTuple):
    training: list[Example]
    """In a random order. Once they are `answered`, the first have answers."""
    held_out: list[Example]
    """Of the rows that `gold train` holds out too. Empty if the rows are too few."""
    seen: Seen
    """The keys of both kinds, by which later commands know the data again."""

    @classmethod
    def of(cls, dataset: Any, options: DeriveOptions) -> "Texts":
        """`dataset` is a name, or the rows, or a mapping of splits."""
        split = options.dataset_train_split
        if isinstance(dataset, str):
            splits = open_splits(dataset, options.dataset_config, False, split)
        else:
            given = dataset if isinstance(dataset, Mapping) else {split: dataset}
            splits = {name: typed_rows(rows) for name, rows in given.items()}
        rows = pick_split(splits, split, "dataset_train_split")
        rows = rows if hasattr(rows, "__len__") else list(rows)
        numbers, test = list(range(len(rows))), judging_split(name for name in splits if name != split)
        held_out: Any = _unseen_rows(splits[test], rows, options) if test else []
        held = None if test else _as_training_holds_out(rows, options)
        if held is not None:
            numbers, held_out = [number for number in numbers if number not in held.numbers], held.of(rows)
        random.Random(options.seed).shuffle(numbers)
        training = _read(rows, numbers[:_MOST_ROWS], options)
        if not training:
            raise ValueError("the data has no rows")
        check_completion_field(options, any(each.completion is not None for each in training), rows[0])
        refuse_mixed_splits(
            {mark for each in training for mark in split_marks(other_columns(each))}, "the data"
        )
        judged = random.Random(options.seed).sample(range(len(held_out)), min(len(held_out), _MOST_HELD_OUT))
        seen = seen_in_training(rows, options, held, is_stream=False)
        if test:
            seen = seen._replace(judged=last_keys(islice(held_out, MOST_JUDGED_KEYS), options))
        return cls(training, _read(held_out, judged, options), seen)

    def answered(self, author: Author) -> "Texts":
        """Returns them with the model's answers to any bare prompts that are measured on."""
        first = author.answer(self.training[:_MOST_SAMPLED] + self.held_out)
        count = len(first) - len(self.held_out)
        return Texts(first[:count] + self.training[_MOST_SAMPLED:], first[count:], self.seen)

    def batches(self, vocabulary: Vocabulary, context: int | None) -> list[Tensor]:
        """Returns the first rows' ids as [windows, length], with no padding.

        A short row is cut where its window ends, so that most windows begin as a text does.
        """
        encoder, length = Encoder(vocabulary), min(_WINDOW, context or _WINDOW)
        windows: list[list[int]] = [[]]
        for example in self.training[:_MOST_SAMPLED]:
            ids = [id for turn in _turns(encoder, example.shortened(MOST_TOKENS)) for id in turn]
            # The answer is what a student has to predict, so it must not all be cut off a long row.
            ids = encoder.keep_end(ids, MOST_TOKENS)
            while ids:
                room = length - len(windows[-1])
                windows[-1] += ids[:room]
                ids = ids[room:] if len(ids) > length else []
                windows += [[]] if len(windows[-1]) == length else []
        full = windows[:-1] or windows
        random.Random(0).shuffle(full)
        return list(torch.tensor(full[:_MOST_WINDOWS]).split(_WINDOWS_A_BATCH))


def _unseen_rows(test_rows: Any, training_rows: Any, options: DeriveOptions) -> Subset:
    repeated = trained_on(test_rows, training_rows, options, lineage_of(record_of(options.model, {})))
    return Subset(test_rows, [number for number in range(len(test_rows)) if number not in repeated])


def _as_training_holds_out(rows: Any, options: DeriveOptions) -> HeldOut | None:
    prompts = Prompts(rows, options)
    unseen = keys_fit_to_judge(prompts, lineage_of(record_of(options.model, {})))
    size = usual_held_out_size(prompts, unseen)
    return prompts.hold_out(size, unseen or ()) if size else None


def _read(rows: Any, numbers: Sequence[int], options: DeriveOptions) -> list[Example]:
    """As in training, a warning counts the rows that cannot be read."""
    examples, faults = [], []
    for number in numbers:
        try:
            examples.append(read_row(rows[number], options))
        except ValueError as error:
            fault = f"{rows.place(number) if hasattr(rows, 'place') else f'row {number}'}: {error}"
            if isinstance(error, RefusedRowError):
                raise ValueError(fault) from None
            faults.append(fault)
    report_faulty_rows(faults, len(numbers), "read")
    if any(example.images for example in examples):
        raise ValueError("the rows have images, but a derived student reads only text. Remove them")
    return examples


def _turns(encoder: Encoder, example: Example) -> list[list[int]]:
    """Returns the example's ids, as contexts and answers in turn. The last are its last answer's."""
    return [ids for turn in encoder.encode(example).turns.values() for ids in turn]


def tokens_per_byte(vocabulary: Vocabulary, examples: Sequence[Example]) -> float:
    texts = [text for example in examples for text in texts_of(example)]
    tokens = sum(len(vocabulary.markup.literal(text)) for text in texts)
    return tokens / max(sum(len(text.encode()) for text in texts), 1)


def bits_per_byte(model: PreTrainedModel, vocabulary: Vocabulary, examples: Sequence[Example]) -> float:
    """Returns how well the model predicts the start of each example's last answer."""
    encoder, head = Encoder(vocabulary), PreciseHead(model.get_output_embeddings())
    length = min(Profile.of(model).context_length or MOST_TOKENS, MOST_TOKENS)
    # No byte takes more than a token, so this leaves room for a prompt.
    most_bytes = length * 3 // 4
    nats = size = 0.0
    for example in examples:
        # It is cut by its bytes, so that each tokenizer is measured on the same text.
        start = (example.completion or "").encode(errors="replace")[:most_bytes].decode(errors="ignore")
        cut = replace(example.shortened(length), completion=start, is_cut_off=True, sample=None)
        *earlier, answer = _turns(encoder, cut)
        # Reasoning and calls are not part of that text, and may be longer still.
        answer = answer[: most_bytes + 1]
        if not answer:
            continue
        context = encoder.keep_end([id for ids in earlier for id in ids], length - len(answer))
        ids = torch.tensor([context + answer], device=model.device)
        with head.applied():
            logits = model(input_ids=ids[:, :-1], use_cache=False, logits_to_keep=len(answer)).logits
        nats += float(
            cross_entropy(logits[0, -len(answer) :].float(), ids[0, len(context) :], reduction="sum")
        )
        # A space that the template puts before the answer is none of its text.
        size += int(vocabulary.core.byte_lengths(answer).sum()) - len(vocabulary.lead(example.conversational))
    return nats / math.log(2) / size if size else math.nan
