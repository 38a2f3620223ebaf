"""Refuses rows that each could be read, but that together show a layout which would be taught wrongly."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping

from gold.data.example import Example
from gold.data.messages import by_plain_name
from gold.data.shapes import PASSAGES_OR_ANSWERS
from gold.options.data import opens_a_template

_ENDINGS_BY_CHANCE = 2


class Layout:
    """Sees each usable row of a data set."""

    def __init__(self, special_tokens: tuple[str, ...]) -> None:
        self._special_tokens = special_tokens
        self._prefills: set[str | None] = set()
        self._answers = self._templated = 0
        self._endings: list[str] = []
        """The special tokens that answers end with."""
        self._with_passage: Counter[str] = Counter()
        self._without_passage: dict[str, list[int]] = defaultdict(list)
        """By column, the rows in which it was taken for the whole row, written out."""

    def see(self, example: Example, index: int) -> None:
        if len(self._prefills) < 2:
            self._prefills.add(_prefill(example))
        if example.stored or not example.completion:
            return
        self._answers += 1
        self._templated += example.is_document and opens_a_template(example.completion)
        answer = example.completion.rstrip()
        is_html = "<s>" in answer and not example.is_document
        if answer.endswith(self._special_tokens) and not is_html:
            self._endings.append(next(filter(answer.endswith, self._special_tokens)))
        cells = {} if example.is_document else by_plain_name(example.row)
        for column in cells.keys() & PASSAGES_OR_ANSWERS:
            if column in example.columns:
                self._with_passage[column] += 1
            elif isinstance(cells[column], str) and cells[column].strip() not in example.question:
                self._without_passage[column].append(index)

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
