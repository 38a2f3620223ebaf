"""Finds a row's prompt and answer among its columns, in each of the shapes that data sets have."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from gold.data.messages import (
    Label,
    RefusedRowError,
    as_written,
    by_plain_name,
    from_json,
    is_conversation,
    is_data,
    is_dialogue,
    is_missing,
    read_answer,
    read_messages,
    read_text,
)
from gold.options.data import ColumnOptions
from gold.tokens.chat import Message
from gold.tokens.turn import FIELDS

MAX_ROW_CHARACTERS, MAX_DEPTH = 10_000_000, 64
TOO_LARGE = f"is larger than the limit of {MAX_ROW_CHARACTERS:,} characters for a row"
ANSWER_COLUMNS = ("completion", "output", "answer", "response")

PASSAGE_COLUMNS = ("passage", "contexts", "documents", "schema")
# In a row with no answer, these may be the answer.
PASSAGES_OR_ANSWERS = ("text", "body", "article", "document")
# A shorter input may stand in a prompt by chance, as "no" does in "spam or not".
_LEAST_CHARACTERS_OF_A_COPY = 20
# Such as "[INST]", "<|im_start|>user" and "Correct answer:".
_MARKUP = re.compile(r"\[/?\w+\]|<[^<>\s]+>|\w+( \w+)?[:：]|user\n|assistant\n|\W")
_MOST_MARKUP = 200
_CHOICE_COLUMN = re.compile(r"(op)?[a-e]|(option|choice)[ _]?[a-e1-5]")
# Beside an answer that names none of them, these are other models' answers.
_LETTERED_ANSWER_COLUMN = re.compile(r"answer[ _]?[a-e]")
_LABEL_OF_A_CHOICE = re.compile(r"(?i)\W*(answer[ _]?)?([a-e0-5]\W*$|[a-e](\W*\n|[.):] ))")
_LONGEST_CHOICE = 100
_KEYS_OF_PASSAGES = {"text", "content", "contents", "page_content", "passage_text", "sentences", "contexts"}
_KEYS_OF_CHOICES = {"text", "label"}
_SWITCHES = ("on", "off", "true", "false", "low", "medium", "high")

PromptAndAnswer = tuple[str | list[Message], Any]
"""A text and its continuation, or messages and those that answer them. Either answer may be None."""


class Cells:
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

    def passages(self, name: str) -> str:
        """The text of a column. A retriever's passages become paragraphs, and any other data JSON."""
        value = self.take(name) if name in self else None
        if name == "context" and isinstance(value, Mapping) and {"contexts", "labels"} <= value.keys():
            # PubMedQA has its labels, and predictions of the answer, beside them.
            value = value["contexts"]
        if not isinstance(value, list | Mapping) or _has_typed_parts(value):
            return self.text(name)
        # The keys of an input's objects say what each value is.
        if not value or _are_passages(value, may_have_objects=name != "input"):
            return "\n\n".join(_texts_in(value))
        return read_text(json.dumps(value, ensure_ascii=False, default=str), name)

    def structured(self, name: str) -> Any:
        """A column's list or object, which may be written as JSON. Other text is left unread."""
        value = self.values.get(name)
        if isinstance(value, str) and value.strip() and not value.lstrip().startswith(("[", "{")):
            return None
        return from_json(self.take(name), repr(name))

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


def _has_typed_parts(value: Any) -> bool:
    has_types = isinstance(value, list) and any(
        isinstance(part, Mapping) and "type" in part for part in value
    )
    return has_types and not is_data(value)


def _are_passages(value: object, may_have_objects: bool) -> bool:
    """Whether nothing that matters is lost if `value` is written as its texts alone."""
    if isinstance(value, Mapping):
        has_text = may_have_objects and not _KEYS_OF_PASSAGES.isdisjoint(by_plain_name(value))
        return has_text and all(_are_passages(item, True) for item in value.values() if item is not None)
    if isinstance(value, list):
        return all(_are_passages(item, may_have_objects) for item in value)
    return isinstance(value, str)


def _texts_in(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield read_text(value, "a passage")
    elif isinstance(value, list | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _texts_in(item)


def prompt_and_answer(cells: Cells, columns: ColumnOptions) -> PromptAndAnswer:
    text, completion = columns.dataset_text_field, columns.dataset_completion_field
    answer, is_strict = completion or cells.first(*ANSWER_COLUMNS), columns.prompt_rules.is_strict
    name = columns.dataset_messages_field
    if name is not None:
        return read_messages(cells.need(name), name), None
    name = columns.dataset_prompt_field
    if name is not None:
        return _pair(cells, name, answer, columns)
    if "messages" in cells:
        return _conversation(cells, "messages", answer, columns)
    if "prompt" in cells:
        answer = completion or cells.first(*columns.prompt_rules.answer_columns)
        is_whole_row = is_strict and _prompt_is_whole_row(cells, answer)
        return _pair(cells, "instruction" if is_whole_row else "prompt", answer, columns)
    # Alpaca and its like hold each row a second time, as `text` in one model's format.
    if text == "text" or text not in cells:
        name = cells.first("conversations", "conversation")
        if name in cells:
            return _conversation(cells, name, answer, columns)
        name = cells.first("instruction", "question")
        if name not in cells and is_strict and answer in cells:
            name = "query"
        is_to_be_answered = is_strict and _has_blank_answer(cells, columns)
        if name in cells and (answer in cells or is_to_be_answered or text not in cells):
            return _pair(cells, name, answer, columns)
    if text in cells:
        is_named = text != ColumnOptions.dataset_text_field or completion is not None
        is_answered = answer in cells and str(cells.values[answer]).strip() not in cells.text(text)
        if is_answered and is_strict and not is_named:
            raise RefusedRowError(
                f"no model would read its {answer!r}, since {text!r} is a document. To teach that answer, "
                f"set dataset_prompt_field={text!r}. Otherwise remove its column"
            )
        return "", cells.text(text)
    name = cells.first("query", "input")
    # Beside other columns and no answer, these are too vague: one of the others may be the answer.
    if name in cells and (answer in cells or len(cells.values) == 1):
        return _pair(cells, name, answer, columns)
    raise ValueError(
        f"a row needs 'messages', 'conversations', 'prompt', 'instruction', 'question' or {text!r}, but "
        f"has only {list(cells.values)}. Name others with dataset_prompt_field and dataset_completion_field. "
        "In a table, the header must come first"
    )


def _conversation(cells: Cells, name: str, answered: str, columns: ColumnOptions) -> PromptAndAnswer:
    """One that ends on a question may have its answer in a column of its own."""
    messages = read_messages(cells.take(name), name)
    if columns.prompt_rules.is_strict and messages[-1]["role"] == "user" and answered in cells:
        return _pair(cells, name, answered, columns)
    return messages, None


def _has_blank_answer(cells: Cells, columns: ColumnOptions) -> bool:
    """Whether the row has a column for its answer but leaves it empty, as in a partly labelled sheet."""
    names = [columns.dataset_completion_field.lower()] if columns.dataset_completion_field else ANSWER_COLUMNS
    answers = (value for name, value in cells.row.items() if str(name).strip().lower() in names)
    return any(not each.strip() if isinstance(each, str) else is_missing(each) for each in answers)


def _prompt_is_whole_row(cells: Cells, answered: str) -> bool:
    """Whether `prompt` is the instruction and its answer, written out as one text for training."""
    prompt, instruction, answer = (cells.values.get(name) for name in ("prompt", "instruction", answered))
    if not (isinstance(prompt, str) and isinstance(instruction, str) and isinstance(answer, str)):
        return False
    _, found, rest = prompt.partition(instruction.strip() or prompt)
    return bool(found and answer.strip()) and rest.rstrip().endswith(answer.strip())


def _is_users_turn(cells: Cells, name: str, columns: ColumnOptions) -> bool:
    """Whether the text in the column `name` goes through the chat templates."""
    if columns.chat_prompts is not None:
        return columns.chat_prompts
    if columns.prompt_rules.is_in_template(cells.need(name)):
        return False
    return columns.prompt_rules.is_chat or name != "prompt"


def _pair(cells: Cells, asked: str, answered: str, columns: ColumnOptions) -> PromptAndAnswer:
    prompt, answer = cells.need(asked), cells.take(answered) if answered in cells else None
    as_chat, is_strict = _is_users_turn(cells, asked, columns), columns.prompt_rules.is_strict
    if is_strict:
        answer = unwrapped(answer)
        if as_chat and isinstance(answer, str) and not answer.strip():
            answer = None
    if not (as_chat or is_conversation(prompt) or is_dialogue(answer)):
        is_whole = asked == "prompt" or not is_strict
        text = read_text(prompt, asked) if is_whole else _question(cells, asked, answer, columns)
        return text, None if answer is None else read_answer(answer, answered)
    if is_conversation(prompt):
        messages = read_messages(prompt, asked)
    elif as_chat:
        question = _question(cells, asked, answer, columns)
        history = (cells.structured("history") if "history" in cells else None) or []
        messages = [*_read_history(history), {"role": "user", "content": question}]
    else:
        messages = [{"role": "user", "content": read_text(prompt, asked)}]
    # Beside a conversation, an empty list is no turns. Beside a question, it is an answer.
    if answer is None or (isinstance(answer, list) and not answer and is_conversation(prompt)):
        return messages, None
    if is_dialogue(answer):
        turns = read_messages(answer, answered)
        # Preference data repeats the prompt in each of its answers.
        if is_strict and messages[-1] in turns[:-1]:
            return turns[:-1], turns[-1:]
        return messages, turns
    return messages, [{"role": "assistant", "content": read_answer(answer, answered), **_reasoning(cells)}]


def unwrapped(answer: Any) -> Any:
    """The text or the turn in an answer that has the form of SQuAD's, of TriviaQA's or of one message."""
    if not isinstance(answer, Mapping):
        return answer
    if answer.keys() == {"text", "answer_start"} and isinstance(answer["text"], list):
        return next(iter(answer["text"]), None)
    if {"value", "aliases", "normalized_aliases"} <= answer.keys():
        return answer["value"]
    return [answer] if answer.get("role") == "assistant" or answer.get("from") == "gpt" else answer


def _reasoning(cells: Cells) -> dict[str, str]:
    """The columns that hold an answer's reasoning. One that only says whether there is any stays unread."""
    unread = {name: cells.values.get(name) for name in FIELDS if name not in cells.read}
    texts = {name: text for name, text in unread.items() if isinstance(text, str)}
    return {name: cells.text(name) for name, text in texts.items() if text.lower() not in _SWITCHES}


def _question(cells: Cells, asked: str, answer: object, columns: ColumnOptions) -> str:
    """Returns the column `asked`, with the instruction, input and passages that belong to it."""
    text, is_strict = read_text(cells.need(asked), asked), columns.prompt_rules.is_strict
    # A column that the user has named is the whole question, but for its input and context.
    is_named = columns.dataset_prompt_field is not None
    own, first = text.strip(), cells.first("input", "context")
    if is_strict and asked == "prompt" and not is_named and isinstance(cells.values.get("instruction"), str):
        instruction = cells.text("instruction").strip()
        text = text if instruction in text else f"{instruction}\n\n{text}"

    # The right answer must not be given away.
    judged = (columns.prompt_rules.judged_column or "").strip().lower()
    if first not in cells.read and first != judged:
        given = cells.passages(first)
        # Data sets often have the whole prompt in one column, and its parts in others.
        is_telling = len(given.strip()) >= _LEAST_CHARACTERS_OF_A_COPY or own.endswith(given.strip())
        is_copy = is_strict and asked == "prompt" and is_telling and given.strip() in text
        if given.strip() and not is_copy:
            text += f"\n\n{given}"

    others = ["context"] if is_named else ["context", "question"]
    if is_strict and not is_named:
        has_place_for_answer = answer is not None or _has_blank_answer(cells, columns)
        others += [*PASSAGE_COLUMNS, *(PASSAGES_OR_ANSWERS if has_place_for_answer else ())]
    for name in others:
        value = cells.values.get(name)
        written = str(value), own, "" if answer is None else str(answer).strip()
        if name == "text":
            is_whole_row = _is_whole_row(*written, may_be_edited=asked == "instruction")
        else:
            is_whole_row = name in PASSAGES_OR_ANSWERS and _has_question_and_answer(*written)
        is_nested = name in ("context", *PASSAGE_COLUMNS) and isinstance(value, list | Mapping)
        is_text = isinstance(value, str) or (is_nested and is_strict)
        if is_text and not (name in cells.read or name == judged or is_whole_row):
            passage = cells.passages(name)
            if passage.strip() not in text:
                text += f"\n\n{passage}"
    if is_strict and not is_named:
        _refuse_unread_choices(cells, asked, text, answer)
    if is_strict and not is_named and answer is None and judged in cells:
        _refuse_unread_passage(cells, text, judged)
    return text


def _is_whole_row(text: str, question: str, answer: str, may_be_edited: bool) -> bool:
    """Whether `text` is a row written out in some model's format, which would give its answer away.

    A text that `may_be_edited`, as by "Correct the grammar", may be nearly its own answer.
    """
    size, answer = _LEAST_CHARACTERS_OF_A_COPY, answer.strip()
    # A passage may well end with the few words that are asked for, or quote the question.
    is_much_of_it = not may_be_edited and len(answer) >= max(size, len(text) / 2)
    ends_with_answer = answer in text[-len(answer) - size :]
    if ends_with_answer and (is_much_of_it or question[:size] in text):
        return True
    return question in text and (answer in text or len(question) >= len(text) / 2)


def quotes_question(text: str, question: str, answer: str) -> bool:
    """A field to extract, such as "Date of birth", is named in its document without being quoted."""
    if question not in text:
        return False
    is_sentence = len(question) >= _LEAST_CHARACTERS_OF_A_COPY or question.endswith(tuple("?？؟.。"))
    # A document says other things too. A row that is written out has only labels and tags around its parts.
    rest = text.replace(question, "\n").replace(answer, "\n")
    return is_sentence or (len(rest) <= _MOST_MARKUP and not _MARKUP.sub("", rest))


def _has_question_and_answer(text: str, question: str, answer: str) -> bool:
    """An article may have the question as its headline and the answer somewhere, but it has much else too."""
    if not (answer and quotes_question(text, question, answer) and answer in text):
        return False
    ends_with_answer = answer in text[-len(answer) - _LEAST_CHARACTERS_OF_A_COPY :]
    return ends_with_answer or 3 * (len(question) + len(answer)) >= len(text)


def _refuse_unread_choices(cells: Cells, asked: str, question: str, answer: object) -> None:
    """Raises if a question lacks its row's choices. gold cannot tell how its answer labels them."""
    found = {name: cells.values[name] for name in ("choices", "options", "answer_choices") if name in cells}
    # Numbers in columns such as `a` and `b` are more often those of a sum, unless the answer names one.
    named = list(filter(_CHOICE_COLUMN.fullmatch, cells.values))
    lettered = list(filter(_LETTERED_ANSWER_COLUMN.fullmatch, cells.values))
    if answer is None or _names_a_choice(str(answer), [str(cells.values[name]) for name in lettered]):
        named += lettered
    is_quiz = str(answer).strip().lower() in named
    one_each = [
        name for name in named if is_quiz or len(name) > 1 or re.search(r"[^\W\d]", str(cells.values[name]))
    ]
    if len(one_each) > 1:
        found[f"columns {', '.join(one_each)}"] = [cells.values[name] for name in one_each]
    for name, choices in found.items():
        words = set(re.findall(r"\w\w+|[^\Wa-zA-Z]", str(choices))) - _KEYS_OF_CHOICES
        if name not in cells.read and not all(word in question for word in words):
            raise RefusedRowError(
                f"no model would read its {name}. Write them into {asked!r}, or "
                f"to ask without them, set dataset_prompt_field={asked!r}"
            )


def _names_a_choice(answer: str, choices: list[str]) -> bool:
    """Whether `answer` opens with a label such as "B)", or is one of the `choices`, with any number."""
    short = {choice.strip() for choice in choices if len(choice) <= _LONGEST_CHOICE}
    numbered = re.match(r"\W*[0-5][.):] +(.*)", answer)
    return bool(_LABEL_OF_A_CHOICE.match(answer)) or (numbered[1] if numbered else answer).strip() in short


def _refuse_unread_passage(cells: Cells, question: str, judged: str) -> None:
    """Raises if a question that is `judged` against a column lacks its row's passage.

    Were it read only under that flag, a student's prompts would not be known again without it.
    """
    for name in PASSAGES_OR_ANSWERS:
        value = cells.values.get(name)
        if name in (*cells.read, judged) or not is_unread_passage(value, question):
            continue
        if not _is_whole_row(str(value), question, str(cells.values[judged]), may_be_edited=True):
            raise RefusedRowError(
                f"no model would read its {name!r}. Rename that to 'context', or to ask without it, set "
                "dataset_prompt_field"
            )


def is_unread_passage(value: object, question: str) -> bool:
    if not isinstance(value, str):
        return False
    # One word is a name, and a prompt may have been made from a text's start.
    passage, asked = (" ".join(text.split()) for text in (value, question))
    return " " in passage and passage[:_LEAST_CHARACTERS_OF_A_COPY] not in asked


def _read_history(pairs: object) -> list[Message]:
    if not isinstance(pairs, list) or not all(
        isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs
    ):
        raise ValueError(f"'history' must be a list of [question, answer] pairs, got {pairs!r:.80}")
    turns = (turn for pair in pairs for turn in zip(("user", "assistant"), pair, strict=True))
    return [{"role": role, "content": read_text(text, "'history'")} for role, text in turns]
