"""Reads a row of a data set as an example: its text, images, weight and teacher."""

import json
import math
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np

from gold.data import stored
from gold.data.example import Example
from gold.data.images import (
    MAX_IMAGE_BYTES,
    addresses_among,
    downloading,
    place_images,
    refuse_missing,
)
from gold.data.messages import (
    IMAGE_COLUMNS,
    MEDIA,
    WEIGHT_COLUMNS,
    RefusedRowError,
    RejectedAnswerError,
    from_json,
    listed_images,
    read_text,
    refuse_media,
)
from gold.data.shapes import ANSWER_COLUMNS, Cells, prompt_and_answer
from gold.options.data import ColumnOptions, PromptRules
from gold.tokens.chat import IMAGE, Message, after_question
from gold.tokens.turn import FIELDS

# The middle of a vast turn is cut before it is tokenized, but nothing cuts many turns of middling size.
MAX_TURNS, MAX_CONVERSATION_CHARACTERS = 10_000, 2_000_000
TEACHER_ID = "teacher_id"
_SYSTEM_COLUMNS = ("system", "system_prompt", "system prompt", "system_message", "system message")
_MASKS = {
    **dict.fromkeys(["loss", "train", "training", "loss_mask", "step_loss_mask"], ("false", "0")),
    "masked": ("true", "1"),
}
_ROWS_AHEAD = 64
_NO_TURN = {"role": "assistant", "content": ""}
_WRITTEN_BY_TEMPLATE = ("tool_calls", *FIELDS)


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
    cells, is_strict = Cells(row), columns.prompt_rules.is_strict
    for name in MEDIA:
        if name in cells and not (isinstance(value := cells.values[name], list | str) and not value):
            raise refuse_media("the row", repr(name))
    options = from_json(cells.take("chat_template_kwargs"), "'chat_template_kwargs'") or {}
    if not isinstance(options, Mapping):
        raise ValueError(f"'chat_template_kwargs' must be a mapping, got {options!r:.80}")
    tools = cells.structured("tools")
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
    prompt, answer = _stored_text(cells) if is_stored else prompt_and_answer(cells, columns)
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
        is_whole = is_stored or ("messages" in cells.read and not is_strict)
        has_own_system = prompt[0]["role"] == "system" or is_whole
        system = "" if has_own_system else cells.passages(cells.first(*_SYSTEM_COLUMNS))
        if system:
            prompt = [{"role": "system", "content": system}, *prompt]
        if is_strict and not is_stored and _lists_tools(prompt[0], tools):
            options = {name: value for name, value in options.items() if name != "tools"}
        prompt_turns = len(prompt)
        _check_length(prompt + (answer or []))
        if is_strict and not is_stored:
            prompt, answer = _with_masks_as_weights(prompt), answer and _with_masks_as_weights(answer)
        prompt, last_turn = _split_last_turn(prompt, answer)
        if is_strict and not is_stored and last_turn and _is_blank(last_turn):
            last_turn = None
        (*prompt, last), images = place_images([*prompt, last_turn or _NO_TURN], given)
        if not images:
            refuse_missing(prompt, row, is_strict and not is_stored)
            is_blank = not any(turn["content"].strip() for turn in prompt)
            if is_blank and is_strict and not columns.prompt_rules.may_be_blank:
                raise ValueError("its prompt is blank")
        prompt, last_turn, weight = _apply_turn_weights(prompt, last_turn and last)
        if last_turn is None and prompt[-1]["role"] == "user" and columns.prompt_rules.are_open_chats_prompts:
            prompt = _as_context(prompt)
        # Turns after the last that is taught are dropped.
        images = images[: sum(turn["content"].count(IMAGE) for turn in prompt)]
        answer = last_turn and last_turn["content"]
        if last_turn and not any(map(last_turn.get, _WRITTEN_BY_TEMPLATE)):
            last_turn = None
    if answer is not None and not is_stored:
        _refuse_rejected(cells, columns.prompt_rules.judged_column)
    weight *= math.prod(_weight(cells.values.get(name, 1.0), name) for name in WEIGHT_COLUMNS)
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
    if not is_stored:
        return example
    example = _with_stored(example, cells.values)
    if is_strict and row.get("is_by_teacher") and isinstance(prompt, list) and prompt[-1]["role"] == "user":
        # As when the teacher answers during a run, only its answer is taught.
        return replace(example, prompt=_as_context(prompt))
    return example


def report_faulty_rows(faults: list[str], total: int, use: str) -> None:
    """Warns that some of `total` rows cannot be put to a `use`, such as "scored". Raises if most cannot."""
    if faults:
        message = f"{len(faults):,} of {total:,} rows cannot be {use}, such as {faults[0]}"
        if 2 * len(faults) > total:
            raise ValueError(message)
        warnings.warn(message, stacklevel=2)


def _lists_tools(turn: Message, tools: object) -> bool:
    """Whether `turn` is a system turn with the schemas of all `tools`, as in Hermes's data.

    A template would otherwise write them a second time.
    """
    if turn["role"] != "system" or not tools or not isinstance(tools, list):
        return False
    functions = [tool.get("function", tool) if isinstance(tool, Mapping) else tool for tool in tools]
    listed = re.findall(r"""["']name["']:\s*["']([^"']+)""", turn["content"])
    is_schema = "parameters" in turn["content"]
    return is_schema and all(isinstance(each, Mapping) and each.get("name") in listed for each in functions)


def _as_context(turns: list[Message]) -> list[Message]:
    """Returns `turns` with none that is to be taught."""
    return [{**turn, "weight": 0} if turn["role"] == "assistant" else turn for turn in turns]


def usable_examples(rows: Iterable[Any], columns: ColumnOptions) -> list[Example]:
    """Reads those `rows` that can be read. The scan says what is wrong with the others."""
    examples = []
    for row in rows:
        with suppress(ValueError):
            examples.append(read_row(row, columns))
    return examples


def are_mostly_open_chats(rows: Iterable[Any], columns: ColumnOptions) -> bool:
    """Whether most `rows` end on an unanswered question, and some of those have earlier answers.

    Where only a few end so, as in ShareGPT, they are conversations that were broken off.
    """
    examples = usable_examples(rows, columns)
    unanswered = [example for example in examples if example.completion is None and example.question]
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


def _refuse_rejected(cells: Cells, judged_column: str | None) -> None:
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
            raise RejectedAnswerError(
                f"its {name!r} is false, which marks an answer that is not to be imitated"
            )


def _privileged_context(cells: Cells, name: str) -> str | None:
    value = cells.hide(name)
    # pandas gives a Parquet file's lists as arrays.
    value = value.tolist() if hasattr(value, "tolist") else value
    if value is None or (isinstance(value, str | list | Mapping) and not value):
        return None
    is_data = isinstance(value, list | Mapping)
    text = read_text(json.dumps(value, ensure_ascii=False, default=str) if is_data else value, name)
    return text if text.strip() else None


def _teacher_id(value: object) -> str | None:
    return (read_text(value, TEACHER_ID) if isinstance(value, float) else str(value)).strip() or None


def _stored_text(cells: Cells) -> tuple[str | list[Message], Any]:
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
    teacher = stored.read_teacher(row[stored.TEACHER_COLUMN])
    scores = [_as_lists(row.get(name)) for name in stored.SCORE_COLUMNS]
    columns = example.columns.union(stored.OWN_COLUMNS)
    return replace(
        example,
        stored=stored.Stored(teacher, is_edited, bool(row.get("is_by_teacher")), scores),
        columns=columns,
        row=stored.with_source_values(example.row),
    )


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


def _is_blank(turn: Message) -> bool:
    """Such an answer is a placeholder, or what a failed request has left."""
    return not (turn["content"].strip() or any(map(turn.get, _WRITTEN_BY_TEMPLATE)))


def _with_masks_as_weights(turns: list[Message]) -> list[Message]:
    """Returns `turns` with a weight of 0 for each answer that is marked, in any tool's way, as not taught."""

    def is_masked(turn: Message) -> bool:
        return any(str(turn.get(key)).lower() in values for key, values in _MASKS.items())

    return [
        {**turn, "weight": 0} if turn["role"] == "assistant" and is_masked(turn) else turn for turn in turns
    ]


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


def _as_lists(column: Any) -> Any:
    """pandas gives a store's lists as arrays."""
    return list(map(_as_lists, column.tolist())) if isinstance(column, np.ndarray) else column
