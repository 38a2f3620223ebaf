"""Reads a row of a data set, in any of its shapes, as an example."""

import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any

from gold.data import stored
from gold.data.example import Example
from gold.data.images import MAX_IMAGE_BYTES, addresses_among, downloading, place_images, refuse_missing
from gold.data.messages import (
    IMAGE_COLUMNS,
    MEDIA,
    Label,
    RefusedRowError,
    as_written,
    by_plain_name,
    from_json,
    is_conversation,
    is_dialogue,
    listed_images,
    read_answer,
    read_messages,
    read_text,
    refuse_media,
)
from gold.options.data import ColumnOptions, PromptRules
from gold.tokens.chat import IMAGE, Message, after_question
from gold.tokens.turn import FIELDS

MAX_ROW_CHARACTERS, MAX_DEPTH = 10_000_000, 64
# The middle of a vast turn is cut before it is tokenized, but nothing cuts many turns of middling size.
MAX_TURNS, MAX_CONVERSATION_CHARACTERS = 10_000, 2_000_000
TOO_LARGE = f"is larger than the limit of {MAX_ROW_CHARACTERS:,} characters for a row"
TEACHER_ID = "teacher_id"
ANSWER_COLUMNS = ("completion", "output", "answer", "response")
_ROWS_AHEAD = 64
_KEYS_OF_CHOICES = {"text", "label"}
_NO_TURN = {"role": "assistant", "content": ""}
_WRITTEN_BY_TEMPLATE = ("tool_calls", *FIELDS)


class _Cells:
    """A row's values by name, whatever its case, and which of them have been read."""

    def __init__(self, row: Mapping[str, Any]) -> None:
        self.row = {name: value.name if isinstance(value, Label) else value for name, value in row.items()}
        self.values = by_plain_name(self.row)
        self.read: set[str] = set()
        self._sizes: dict[str, int] = {}

    def __contains__(self, name: str) -> bool:
        return name.lower() in self.values

    def take(self, name: str) -> Any:
        self.read.add(name.lower())
        value = self.row.get(name) if name in self and name in self.row else self.values.get(name.lower())
        self._sizes[name.lower()] = _size(value, name) if value is not None else 0
        if sum(self._sizes.values()) > MAX_ROW_CHARACTERS:
            names = " with ".join(repr(column) for column, size in self._sizes.items() if size)
            raise RefusedRowError(f"{names} {TOO_LARGE}")
        return as_written(value)

    def need(self, name: str) -> Any:
        if name not in self:
            raise ValueError(f"the row has no {name!r}, but only {list(self.values)}")
        return self.take(name)

    def hide(self, name: str) -> Any:
        """Takes a column, so that nothing else can read it."""
        value = self.take(name)
        self.values.pop(name.lower(), None)
        return value

    def text(self, name: str) -> str:
        return read_text(self.take(name), name) if name in self else ""

    def first(self, *names: str) -> str:
        return next((name for name in names if name in self), names[0])


def _size(value: object, name: str, depth: int = 0) -> int:
    if depth > MAX_DEPTH:
        raise RefusedRowError(f"{name!r} is nested more than {MAX_DEPTH} deep")
    if not isinstance(value, Mapping | list):
        return len(value) if isinstance(value, str) else 1
    return sum(
        _size(item, name, depth + 1) for item in (value.values() if isinstance(value, Mapping) else value)
    )


def prompt_rules(tokenizers: Iterable[Any]) -> PromptRules:
    """How a run with these tokenizers reads bare prompts. None stands for a chat server's."""
    chatting = [each for each in tokenizers if each is None or each.chat_template]
    endings = (
        after_question(each, add_generation_prompt=True).strip() for each in chatting if each is not None
    )
    return PromptRules(bool(chatting), tuple(filter(None, endings)), ANSWER_COLUMNS, is_strict=True)


def read_row(row: Mapping[str, Any], columns: ColumnOptions) -> Example:
    if not isinstance(row, Mapping):
        raise ValueError(f"a row must be a mapping of columns, got {row!r:.80}")
    cells = _Cells(row)
    for name in MEDIA:
        if name in cells and not (isinstance(value := cells.values[name], list | str) and not value):
            raise refuse_media("the row", repr(name))
    options = from_json(cells.take("chat_template_kwargs"), "'chat_template_kwargs'") or {}
    if not isinstance(options, Mapping):
        raise ValueError(f"'chat_template_kwargs' must be a mapping, got {options!r:.80}")
    tools = from_json(cells.take("tools"), "'tools'")
    if tools:
        options = {"tools": tools, **options}

    context, name = None, columns.privileged_context_column
    is_stored = stored.is_stored(row)
    if columns.use_privileged_context:
        # A store has it under the default name.
        context = _privileged_context(
            cells, cells.first(name, ColumnOptions.privileged_context_column) if is_stored else name
        )
    if is_stored:
        columns = ColumnOptions()
    # A row that has both lists the one among the others.
    given = listed_images(cells.values.get("images")) or listed_images(cells.values.get("image"))
    if given:
        cells.read.update(name for name in IMAGE_COLUMNS if name in cells)
        if columns.chat_prompts is None:
            columns = ColumnOptions.columns_of(columns)
            columns.chat_prompts = True
    prompt, answer = _stored_text(cells) if is_stored else _prompt_and_answer(cells, columns)
    named = columns.dataset_completion_field
    if named and named in cells and named.lower() not in cells.read:
        raise ValueError(
            f"dataset_completion_field={named!r} has no prompt to answer: set dataset_prompt_field"
        )
    prompt_turns, last_turn, weight = 0, None, 1.0
    images: tuple[Any, ...] = ()
    if isinstance(prompt, str) and (given or IMAGE in prompt + (answer or "")):
        raise RefusedRowError(
            "it has an image, which needs a conversation and not raw text. Put what to ask about it in a "
            "column `question`, and any caption in `answer`"
        )
    if isinstance(prompt, list):
        has_own_system = prompt[0]["role"] == "system" or "messages" in cells.read
        system = "" if has_own_system else cells.text(cells.first("system", "system_prompt"))
        if system:
            prompt = [{"role": "system", "content": system}, *prompt]
        prompt_turns = len(prompt)
        _check_length(prompt + (answer or []))
        prompt, last_turn = _split_last_turn(prompt, answer)
        (*prompt, last), images = place_images([*prompt, last_turn or _NO_TURN], given)
        if not images:
            refuse_missing(prompt, row)
            if columns.prompt_rules.is_strict and not any(turn["content"].strip() for turn in prompt):
                raise ValueError("its prompt is blank")
        prompt, last_turn, weight = _apply_turn_weights(prompt, last_turn and last)
        if last_turn is None and columns.prompt_rules.are_open_chats_prompts:
            prompt = [{**turn, "weight": 0} if turn["role"] == "assistant" else turn for turn in prompt]
        # Turns after the last that is taught are dropped.
        images = images[: sum(turn["content"].count(IMAGE) for turn in prompt)]
        answer = last_turn and last_turn["content"]
        if last_turn and not any(map(last_turn.get, _WRITTEN_BY_TEMPLATE)):
            last_turn = None
    if answer is not None and not is_stored:
        _refuse_rejected(cells, columns.prompt_rules.judged_column)
    weight *= math.prod(_weight(cells.values.get(name, 1.0), name) for name in ("weight", "loss_weight"))
    if context and isinstance(prompt, list) and not any(turn["role"] == "user" for turn in prompt):
        raise ValueError("it has no user's turn to add the privileged context to")
    example = Example(
        *(prompt, answer, last_turn, prompt_turns, dict(options), weight, frozenset(cells.read)),
        privileged_context=context,
        row=row,
        images=images,
        teacher_id=_teacher_id(
            cells.values.get(cells.first(TEACHER_ID, "teacher id", "teacher-id", "teacherid"), "")
        ),
    )
    return _with_stored(example, cells.values) if is_stored else example


def are_mostly_open_chats(rows: Iterable[Any], columns: ColumnOptions) -> bool:
    """Whether some `rows` have earlier answers but no last one, and most have no last one.

    Where only a few end so, as in ShareGPT, they are conversations that were broken off.
    """
    examples = []
    for row in rows:
        with suppress(ValueError):
            examples.append(read_row(row, columns))
    unanswered = [example for example in examples if example.completion is None]
    return 2 * len(unanswered) > len(examples) and any(each.has_earlier_answers for each in unanswered)


def _check_length(turns: list[Message]) -> None:
    if len(turns) > MAX_TURNS:
        raise ValueError(f"it has {len(turns):,} turns, more than the limit of {MAX_TURNS:,}")
    sizes = sorted(len(turn["content"]) for turn in turns)
    if sum(sizes[:-2]) > MAX_CONVERSATION_CHARACTERS:
        raise ValueError(
            f"its turns, apart from the two longest, have more than the limit of "
            f"{MAX_CONVERSATION_CHARACTERS:,} characters"
        )


def downloading_ahead(rows: Iterable[Any], columns: ColumnOptions) -> Iterator[Any]:
    """Yields `rows`, while threads download the images that the next few give as addresses."""
    if not columns.fetch_images:
        yield from rows
        return
    remaining = iter(rows)
    while group := list(islice(remaining, _ROWS_AHEAD)):
        images: list[Any] = []
        for row in group:
            # Whoever reads the row next says what is wrong with it.
            with suppress(ValueError):
                images += read_row(row, columns).images
        with downloading(addresses_among(images), MAX_IMAGE_BYTES):
            yield from group


def _refuse_rejected(cells: _Cells, judged_column: str | None) -> None:
    """Raises for an answer that preference data, as for KTO, marks as bad.

    That data has a `label` beside a `completion` or a conversation. In any other shape it is a class, as
    it is in the `judged_column`.
    """
    marks: dict[str, tuple[str, ...]] = {"kto_tag": ("false", "0")}
    if cells.read & {"completion", "messages", "conversations", "conversation"}:
        marks["label"] = ("false",)
    marks.pop((judged_column or "").strip().lower(), None)
    for name, rejections in marks.items():
        if name not in cells.read and str(cells.values.get(name)).strip().lower() in rejections:
            raise ValueError(f"its {name!r} is false, which marks an answer that is not to be imitated")


def _privileged_context(cells: _Cells, name: str) -> str | None:
    value = cells.hide(name)
    if value is None or (isinstance(value, str | list | Mapping) and not value):
        return None
    is_data = isinstance(value, list | Mapping)
    text = read_text(json.dumps(value, ensure_ascii=False, default=str) if is_data else value, name)
    return text if text.strip() else None


def _teacher_id(value: object) -> str | None:
    return (read_text(value, TEACHER_ID) if isinstance(value, float) else str(value)).strip() or None


def _stored_text(cells: _Cells) -> tuple[str | list[Message], Any]:
    """It was read once already, so a teacher's answer is never taken for anything but text."""
    if "messages" in cells:
        return list(map(stored.read_message, cells.take("messages"))), None
    return read_text(cells.need("prompt"), "prompt"), cells.text(
        "completion"
    ) if "completion" in cells else None


def _with_stored(example: Example, row: Mapping[str, Any]) -> Example:
    example = replace(
        example, is_cut_off=bool(row.get("is_cut_off")), prompt_turns=row.get("prompt_turns", 0)
    )
    is_edited = row.get("text_checksum") != stored.text_checksum(example)
    teacher, scores = (
        stored.read_teacher(row[stored.TEACHER_COLUMN]),
        list(map(row.get, stored.SCORE_COLUMNS)),
    )
    columns = example.columns.union(stored.OWN_COLUMNS)
    return replace(
        example,
        stored=stored.Stored(teacher, is_edited, bool(row.get("is_by_teacher")), scores),
        columns=columns,
        row=stored.with_source_values(example.row),
    )


def _prompt_and_answer(cells: _Cells, columns: ColumnOptions) -> tuple[str | list[Message], Any]:
    """A text and its continuation, or messages and those that answer them. Either answer may be None."""
    text, completion = columns.dataset_text_field, columns.dataset_completion_field
    answer = completion or cells.first(*ANSWER_COLUMNS)
    name = columns.dataset_messages_field
    if name is not None:
        return read_messages(cells.need(name), name), None
    name = columns.dataset_prompt_field
    if name is not None:
        return _pair(cells, name, answer, columns)
    if "messages" in cells:
        return read_messages(cells.take("messages"), "messages"), None
    if "prompt" in cells:
        answer = completion or cells.first(*columns.prompt_rules.answer_columns)
        return _pair(cells, "prompt", answer, columns)
    # Alpaca and its like hold each row a second time, as `text` in one model's format.
    if text == "text" or text not in cells:
        name = cells.first("conversations", "conversation")
        if name in cells:
            return read_messages(cells.take(name), name), None
        name = cells.first("instruction", "question")
        if name in cells and (answer in cells or text not in cells):
            return _pair(cells, name, answer, columns)
    if text in cells:
        is_named = text != ColumnOptions.dataset_text_field or completion is not None
        is_answered = answer in cells and str(cells.values[answer]).strip() not in cells.text(text)
        if is_answered and columns.prompt_rules.is_strict and not is_named:
            raise RefusedRowError(
                f"no model would read its {answer!r}, since {text!r} is a document. To teach that answer, "
                f"set dataset_prompt_field={text!r}. Otherwise remove its column"
            )
        return "", cells.text(text)
    raise ValueError(
        f"a row needs 'messages', 'conversations', 'prompt', 'instruction', 'question' or {text!r}, but "
        f"has only {list(cells.values)}. Name others with dataset_prompt_field and dataset_completion_field. "
        "In a table, the header must come first"
    )


def _is_users_turn(cells: _Cells, name: str, columns: ColumnOptions) -> bool:
    """Whether the text in the column `name` goes through the chat templates."""
    if columns.chat_prompts is not None:
        return columns.chat_prompts
    if columns.prompt_rules.is_in_template(cells.need(name)):
        return False
    return columns.prompt_rules.is_chat or name != "prompt"


def _pair(
    cells: _Cells, asked: str, answered: str, columns: ColumnOptions
) -> tuple[str | list[Message], Any]:
    prompt, answer = cells.need(asked), cells.take(answered) if answered in cells else None
    as_chat = _is_users_turn(cells, asked, columns)
    if as_chat and columns.prompt_rules.is_strict and isinstance(answer, str) and not answer.strip():
        answer = None
    if not (as_chat or is_conversation(prompt) or is_dialogue(answer)):
        is_whole = asked == "prompt" or not columns.prompt_rules.is_strict
        text = read_text(prompt, asked) if is_whole else _users_turn(cells, asked, True, columns)
        return text, None if answer is None else read_answer(answer, answered)
    if is_conversation(prompt):
        messages = read_messages(prompt, asked)
    else:
        messages = [{"role": "user", "content": _users_turn(cells, asked, as_chat, columns)}]
        if as_chat and "history" in cells:
            messages = _read_history(from_json(cells.take("history"), "'history'") or []) + messages
    # Beside a conversation, an empty list is no turns. Beside a question, it is an answer.
    if answer is None or (isinstance(answer, list) and not answer and is_conversation(prompt)):
        return messages, None
    if is_dialogue(answer):
        return messages, read_messages(answer, answered)
    unread = (name for name in FIELDS if name not in cells.read)
    reasoning = {name: cells.text(name) for name in unread if isinstance(cells.values.get(name), str)}
    return messages, [{"role": "assistant", "content": read_answer(answer, answered), **reasoning}]


def _users_turn(cells: _Cells, asked: str, as_chat: bool, columns: ColumnOptions) -> str:
    """Returns the column `asked`, with the input, context and question that belong to it."""
    text = read_text(cells.need(asked), asked)
    if not as_chat:
        return text
    first = cells.first("input", "context")
    # A column that the user has named is the whole question.
    others = ["context"] if columns.dataset_prompt_field else ["context", "question"]
    for name in [first, *others]:
        if name in cells.read or not (name == first or isinstance(cells.values.get(name), str)):
            continue
        extra = _passages(cells, name)
        # Data sets often have the whole prompt in one column, and its parts in others.
        may_be_whole = name != first or (asked == "prompt" and columns.prompt_rules.is_strict)
        if extra.strip() and not (may_be_whole and extra.strip() in text):
            text += f"\n\n{extra}"
    if columns.prompt_rules.is_chat and not columns.dataset_prompt_field:
        _refuse_unread_choices(cells, asked, text)
    return text


def _passages(cells: _Cells, name: str) -> str:
    """The text of a column, which may be a list of passages."""
    value = cells.values.get(name)
    if isinstance(value, list) and all(isinstance(passage, str) for passage in value):
        return "\n\n".join(cells.take(name))
    return cells.text(name)


def _refuse_unread_choices(cells: _Cells, asked: str, question: str) -> None:
    """Raises if a question lacks its row's choices. gold cannot tell how its answer labels them."""
    columns = {name: cells.values.get(name, "") for name in ("choices", "options")}
    if all(letter in cells for letter in "abc"):
        columns["columns A, B and C"] = [cells.values[letter] for letter in "abc"]
    for name, choices in columns.items():
        is_listed = isinstance(choices, list | Mapping) or str(choices).startswith(("[", "{"))
        words = set(re.findall(r"\w\w+|[^\Wa-zA-Z]", str(choices))) - _KEYS_OF_CHOICES
        if is_listed and name not in cells.read and not all(word in question for word in words):
            raise RefusedRowError(
                f"no model would read its {name}. Write them into {asked!r}, or "
                f"to ask without them, set dataset_prompt_field={asked!r}"
            )


def _read_history(pairs: object) -> list[Message]:
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise ValueError(f"'history' must be a list of [question, answer] pairs, got {pairs!r:.80}")
    turns = (turn for pair in pairs for turn in zip(("user", "assistant"), pair, strict=True))
    return [{"role": role, "content": read_text(text, "'history'")} for role, text in turns]


def _split_last_turn(
    prompt: list[Message], answer: list[Message] | None
) -> tuple[list[Message], Message | None]:
    *earlier, last = prompt + (answer or [])
    if last["role"] != "assistant":
        if answer:
            raise ValueError(f"the completion must end with an assistant turn, not {last['role']!r}")
        return prompt, None
    if not earlier:
        raise ValueError("a conversation needs a turn before the assistant's")
    return earlier, last


def _apply_turn_weights(
    prompt: list[Message], last: Message | None
) -> tuple[list[Message], Message | None, float]:
    """A turn's weight of 0 makes it context, as in OpenAI's format. Any other becomes the row's."""
    turns = [*prompt, *filter(None, [last])]
    weights = {
        index: _weight(turn.get("loss_weight", turn.get("weight", 1)), "loss_weight")
        for index, turn in enumerate(turns)
        if turn["role"] == "assistant"
    }
    taught = set(weights.values()) - {0}
    if len(taught) > 1:
        raise ValueError(
            f"its turns have the weights {sorted(taught)}, but a row can have only one besides 0"
        )
    turns = [{**turn, "weight": 0} if weights.get(index) == 0 else turn for index, turn in enumerate(turns)]
    if last is None:
        return turns, None, max(taught, default=1.0)
    end = max((index for index, weight in weights.items() if weight), default=len(prompt))
    return turns[:end], turns[end], max(taught, default=0.0)


def _weight(value: Any, name: str) -> float:
    try:
        number = float(value)
    except (TypeError, ValueError):
        raise RefusedRowError(
            f"the column {name!r} scales a row's loss, so it must be a number such as 1.5, but holds "
            f"{value!r:.80}. If it means something else, rename it"
        ) from None
    if not 0 <= number < math.inf:
        raise ValueError(f"{name!r} must be a finite number that is not negative, got {value!r:.80}")
    return number
