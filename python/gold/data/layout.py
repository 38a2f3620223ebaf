"""Refuses rows that each could be read, but that together show a layout which would be taught wrongly."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from gold.data.example import Example
from gold.data.messages import Label, by_plain_name, is_conversation
from gold.data.rows import TEACHER_ID
from gold.data.shapes import PASSAGE_COLUMNS, PASSAGES_OR_ANSWERS, is_unread_passage, quotes_question
from gold.data.split_names import splits_in
from gold.options.data import ColumnOptions, opens_a_template

MOST_INSTRUCTIONS, _ROWS_AN_INSTRUCTION = 9, 3
# One word in ASCII that has a digit, or anything with no letter, such as a date.
_ROW_ID = re.compile(r"(?=\D*\d)[!-~]+|[\W\d]*")
_ENDINGS_BY_CHANCE = 2


class Layout:
    """Sees each usable row of a data set."""

    def __init__(self, special_tokens: tuple[str, ...], columns: ColumnOptions) -> None:
        self._special_tokens = special_tokens
        named = columns.dataset_prompt_field, columns.dataset_completion_field
        self._passages = set(PASSAGES_OR_ANSWERS) - {name.strip().lower() for name in named if name}
        self._prefills: set[str | None] = set()
        self._answers = self._templated = 0
        self._endings: list[str] = []
        """The special tokens that answers end with."""
        self._with_passage: Counter[str] = Counter()
        self._is_prompt_named = columns.dataset_prompt_field is not None
        self._instructed = 0
        self._uninstructed: list[int] = []
        """The rows that have an `input`, and a blank cell for its instruction."""
        self._given_away: Counter[str] = Counter()
        """By column, the rows whose passage is mostly their answer, or has it beside their question."""
        self._without_passage: dict[str, list[int]] = defaultdict(list)
        """By column, the rows in which it was taken for the whole row, written out."""

    def see(self, example: Example, index: int) -> None:
        if len(self._prefills) < 2:
            self._prefills.add(_prefill(example))
        cells = {} if example.is_document or example.stored else by_plain_name(example.row)
        if "input" in example.columns and not self._is_prompt_named:
            self._see_input(example, cells, index)
        if example.stored or not example.completion:
            return
        self._answers += 1
        self._templated += example.is_document and opens_a_template(example.completion)
        answer = example.completion.rstrip()
        is_html = "<s>" in answer and not example.is_document
        if answer.endswith(self._special_tokens) and not is_html:
            self._endings.append(next(filter(answer.endswith, self._special_tokens)))
        for column in cells.keys() & self._passages:
            if column in example.columns:
                self._with_passage[column] += 1
                passage = str(cells[column])
                question = example.question.partition("\n\n")[0].strip()
                is_telling = 2 * len(answer) >= len(passage) or quotes_question(passage, question, answer)
                self._given_away[column] += answer in passage and is_telling
            elif isinstance(cells[column], str) and cells[column].strip() not in example.question:
                self._without_passage[column].append(index)

    def _see_input(self, example: Example, cells: Mapping[str, Any], index: int) -> None:
        if str(cells.get("instruction", "")).strip():
            self._instructed += 1
        elif {"prompt", "question", "query"}.isdisjoint(example.columns):
            has_column = any(str(name).strip().lower() == "instruction" for name in example.row)
            if has_column:
                self._uninstructed.append(index)

    def check(self, name: str, place: Callable[[int], str]) -> None:
        """`name` is the data set's, and `place` names one of its rows."""
        # Such turns that differ from row to row are answers. One that all rows have is only an opening.
        if len(self._prefills) == 1 and all(self._prefills):
            raise ValueError(
                f"every prompt of {name} ends with the assistant's turn {self._prefills.pop()!r:.80}. gold "
                "cannot have a model continue a turn, and would teach that as the whole answer. Remove it"
            )
        if 2 * self._templated > self._answers:
            raise ValueError(
                f"the texts of {name} are written in a chat template, whose markers would be taught as plain "
                "text. Give each conversation as `messages`, and every model reads it in its own template"
            )
        if len(self._endings) > max(self._answers / 2, _ENDINGS_BY_CHANCE):
            raise ValueError(
                f"the answers or texts of {name} end with {self._endings[0]!r}, which would be taught as "
                "plain text. Remove it: gold adds each model's own stop token"
            )
        if 0 < self._instructed < len(self._uninstructed):
            raise ValueError(
                f"{len(self._uninstructed):,} rows such as {place(self._uninstructed[0])} have an input but "
                "no instruction, as after merged cells are saved as CSV. Fill it in for every row"
            )
        for column, count in sorted(self._given_away.items()):
            if count > max(self._with_passage[column] / 4, 1) and column != "text":
                raise ValueError(
                    f"the column {column!r} of {name} seems to give the answer away in {count:,} rows. "
                    "Remove it, or if the prompts are about it, rename it to 'context'"
                )
        for column, rows in sorted(self._without_passage.items()):
            if len(rows) < self._with_passage[column]:
                raise ValueError(
                    f"the column {column!r} is a part of most prompts, but in {place(rows[0])} it seems to "
                    "repeat the row with its answer. If it is always to be read, rename it to 'context'"
                )


def _prefill(example: Example) -> str | None:
    """Returns the row's answer if it is the last turn of its `prompt`, which TRL has a model continue."""
    turns = by_plain_name(example.row).get("prompt")
    last = turns[-1] if isinstance(turns, list) and turns else None
    if not (isinstance(last, Mapping) and last.get("role") == "assistant"):
        return None
    return example.completion if last.get("content") == example.completion else None


def other_columns(example: Example) -> dict[str, Any]:
    return {key: value for key, value in by_plain_name(example.row).items() if key not in example.columns}


def split_marks(others: Mapping[str, Any]) -> set[str]:
    """Returns the splits that a row's column `split` names. With none, it is a training row."""
    mark = others.get("split", "")
    return splits_in(str(mark.name if isinstance(mark, Label) else mark)) or {"train"}


def refuse_mixed_splits(marks: set[str], name: str) -> None:
    """`marks` are the `split_marks` of the rows of `name`, all of which would be learnt from."""
    if marks > {"train"}:
        raise ValueError(
            f"the column 'split' marks rows of {name} as {sorted(marks)}, but all would "
            "be trained on. Give each split a file, such as train.csv and test.csv, or remove the column"
        )


def why_prompts_lack_their_input(examples: Sequence[Example], known: Collection[str] = ()) -> str | None:
    """Where rows share a few prompts, what those ask about is most likely in a column that no model reads.

    The columns in `known` have another use.
    """
    prompts = len({repr(each.prompt) for each in examples})
    are_few = prompts == 1 or (
        prompts <= MOST_INSTRUCTIONS and len(examples) >= _ROWS_AN_INSTRUCTION * prompts
    )
    if len(examples) < 2 or not are_few or any(each.images for each in examples):
        return None
    texts = defaultdict(set)
    for example in examples:
        for name, value in other_columns(example).items():
            if isinstance(value, str) and not _ROW_ID.fullmatch(value):
                texts[name].add(value)
    # A column with only a few values sorts the rows, as `source` or `split` does.
    distinct = {name for name, values in texts.items() if 2 * len(values) > len(examples)}
    unread = sorted(distinct - {*known, TEACHER_ID, "split"})
    if not (unread and examples[0].prompt):
        return None
    shared = "all rows have the same prompt" if prompts == 1 else f"the rows have only {prompts} prompts"
    return (
        f"{shared}, and no model reads the columns {unread!r:.200}. If one holds what "
        "is asked about, rename it to 'input'"
    )


def why_a_passage_is_unread(examples: Sequence[Example], known: Collection[str]) -> str | None:
    """Where most rows have no answer, and a passage that the teacher would not be shown."""
    unread = Counter(
        name for example in examples if example.completion is None for name in _unread_passages(example)
    )
    for name, count in unread.items():
        if name in known or 2 * count <= len(examples):
            continue
        cells = by_plain_name(examples[0].row)
        # A conversation is read as it stands, with nothing added to its question.
        is_chat = any(is_conversation(cells.get(column)) for column in examples[0].columns)
        remedy = "write it into them" if is_chat else "rename it to 'context'"
        if name in PASSAGES_OR_ANSWERS:
            remedy += f". If it is their answer, set --dataset_completion_field {name}"
        return f"the teacher would answer without the column {name!r}. If the prompts are about it, {remedy}"
    return None


def _unread_passages(example: Example) -> list[str]:
    prompt = example.prompt
    asked = prompt if isinstance(prompt, str) else " ".join(turn["content"] for turn in prompt)
    others = other_columns(example)
    names = [name for name in ("context", *PASSAGE_COLUMNS, *PASSAGES_OR_ANSWERS) if name in others]
    return [name for name in names if is_unread_passage(_first_passage(others[name]), asked)]


def _first_passage(value: object) -> object:
    """Of a retriever's passages, which are texts or objects that have one."""
    first = value[0] if isinstance(value, list) and value else value
    if isinstance(first, Mapping):
        return max((each for each in first.values() if isinstance(each, str)), key=len, default=None)
    return first
