"""Ways to score an answer against its reference."""

import ast
import json
import math
import re
import statistics
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from functools import partial
from numbers import Real
from typing import Any
from unicodedata import normalize

import numpy as np

from gold.data.messages import is_printed_array
from gold.evaluation.intervals import Tally
from gold.evaluation.last_number import CURRENCY_AFTER_A_SIGN, SIGN, UNSIGNED, UNSPACED, have_same_last_number
from gold.rollout.answers import Row
from gold.rollout.functions import USER_ERRORS, FunctionError, call, load_function, name_of, own_copy

Scores = dict[str, float | list[float] | Tally]
"""By name: one number for all rows, or one for each with NaN for a row that is not scored, or a tally."""
Scorer = Callable[[list[str], list[Row]], Scores]
"""Each row has its `reference`, or None."""

_SIGNED = re.compile(rf"({SIGN})?[$€£]?({UNSIGNED})")
_WORD = re.compile(rf"{_SIGNED.pattern}(?![^\W{UNSPACED}])|[{UNSPACED}]|[^\s{UNSPACED}]+")
# C++ and C# are not C, and x < 5 is not x > 5.
_MEANINGFUL_SIGNS = re.compile(r"\b[a-z](\+\+|#)(?!\w)|[<>≤≥≠]")
_TAG_OR_ARROW = re.compile(r"</?[a-z_|][^<>\s]*>|[-=]>|<-(?!\d)")
_COMPARISON = re.compile("[<>!]=|[<>≤≥≠]")
_SIGNS = {"<=": "≤", ">=": "≥", "!=": "≠"}
_GAP_BEFORE_AN_OBJECT = re.compile(r"[^\S\n]*\n\s*(?=\{)")
_CAPITAL = re.compile(r"\(?[A-Z][.)]?")
_LATIN_WORD = re.compile(r"[A-Za-z0-9]+(?:['’_][A-Za-z]+)?")
# A chat model may put a line such as "Here is the JSON:" before it.
_OPENS_AS_JSON = re.compile(r"\s*(.*[:：]\s*\n\s*(?=```(json)?\s*[{\[]|[{\[]))?[{\[`]")
_REPEATED_WORDS = 4
LABEL_IN_TEXT = "label_in_text"
FIELD = "field: "
"""Begins the name of a score that is for one field of JSON."""
_AROUND_A_CLASS = "\"'*`. 。।۔“”„‘’«»「」『』"
_MOST_FIELDS, _MOST_CLASSES = 32, 256
_MOST_USUAL_CLASSES, _MOST_WORDS_OF_A_CLASS = 32, 4
_FEWEST_ROWS_WITH_A_REPEAT, _FEW_ROWS = 3, 7


def words(text: str) -> list[str]:
    """In lower case, with no punctuation. A number is one, as are < and a character of an unspaced script."""
    text = unicodedata.normalize("NFKC", text).casefold()
    text = CURRENCY_AFTER_A_SIGN.sub("", text)
    text = _TAG_OR_ARROW.sub(lambda found: re.sub("[<>]", " ", found[0]), text)
    text = _COMPARISON.sub(lambda found: f" {_SIGNS.get(found[0], found[0])} ", text)
    kept = {at for found in _MEANINGFUL_SIGNS.finditer(text) for at in range(*found.span())}
    spaced = "".join(
        " " if unicodedata.category(c)[0] in "PS" and not (_is_in_number(text, at) or at in kept) else c
        for at, c in enumerate(text)
    )
    return [str(_value(found)) if found[2] else found[0] for found in _WORD.finditer(spaced)]


def _is_in_number(text: str, at: int) -> bool:
    before, after = text[at - 1 : at], text[at + 1 : at + 2]
    if not after.isdigit():
        return False
    if before.isdigit():
        return text[at] in ".,"
    return text[at] in ".-−–" and not re.match(rf"[^\W_{UNSPACED}]|\.", before)


def _value(number: re.Match[str]) -> str:
    text = format(Decimal(number[2].replace(",", "")), "f")
    sign = "-" if number[1] else ""
    return sign + (text.rstrip("0").rstrip(".") if "." in text else text)


def exact(answer: str, reference: str) -> float:
    return float(answer.strip() == reference.strip())


def contains(answer: str, reference: str) -> float:
    """As whole words, so that 12 is not in 120."""
    wanted = words(reference)
    if _CAPITAL.fullmatch(reference.strip()):
        # The letter of a choice is not the word "a", nor the "d" of "I'd".
        is_named = wanted[0].upper() in _LATIN_WORD.findall(answer)
        return float(is_named or words(answer) == wanted)
    if not wanted:
        return float(reference.strip() in answer if reference.strip() else not answer.strip())
    return float(f" {' '.join(wanted)} " in f" {' '.join(words(answer))} ")


def last_number(answer: str, reference: str) -> float:
    return float(have_same_last_number(answer, reference))


def token_f1(answer: str, reference: str) -> float:
    return _f1(words(answer), words(reference)) if words(reference) else exact(answer, reference)


def json_fields(answer: str, reference: str) -> float:
    found, wanted = _answer_object(answer, reference), _reference_object(reference)
    if found is None and wanted is None:
        # Among JSON, such a row is a refusal or a plain reply.
        return token_f1(answer, reference)
    if found is None or wanted is None:
        return 0.0
    found_items, wanted_items = (
        [Counter(_fields(item)) for item in (each if isinstance(each, list) else [each])]
        for each in (found, wanted)
    )
    total = sum(item.total() for item in found_items + wanted_items)
    return 2 * _shared_fields(found_items, wanted_items) / total if total else 1.0


def _answer_object(answer: str, reference: str) -> Any:
    """An answer may have Python's quotes only if its reference has, since it was then taught them."""
    return _reference_object(answer) if _first_object(reference) is None else _first_object(answer)


def _reference_object(reference: str) -> Any:
    wanted = _first_object(reference)
    if wanted is None:
        # A sheet from pandas has Python's quotes. With keys such as tuples, it is no JSON at all.
        with suppress(TypeError):
            return _first_object(json.dumps(_as_data(reference), default=str))
    return wanted


def json_valid(answer: str, reference: str) -> float:
    """Whether a program could load the answer as it stands. Parallel tool calls are a line each."""
    are_calls = len(_parallel_calls(answer)) == answer.strip().count("\n") + 1
    if are_calls or (_is_json_lines(answer) and _is_json_lines(reference)):
        return 1.0
    with suppress(ValueError, RecursionError):
        # NaN and Infinity are no JSON, and `int` raises for both.
        return float(isinstance(json.loads(answer, parse_constant=int), dict | list))
    return 0.0


def json_by_field(answers: list[str], rows: list[Row]) -> Scores:
    """For each of the references' commonest fields, whether it is right, on the rows where either has it."""

    def values_by_field(value: object) -> dict[str, Counter[Any]]:
        values: dict[str, Counter[Any]] = defaultdict(Counter)
        for *path, leaf in _fields(value) if value is not None else ():
            values[".".join(path)][leaf] += 1
        return values

    objects = [_reference_object(row["reference"] or "") for row in rows]
    wanted = list(map(values_by_field, objects))
    # A row whose reference is no JSON is not scored.
    found = [
        {} if right is None else values_by_field(_answer_object(text, row["reference"]))
        for text, row, right in zip(answers, rows, objects, strict=True)
    ]
    names = Counter(name for fields in wanted for name in fields if name)
    return {
        FIELD + name: [
            float(given.get(name) == right.get(name)) if name in given or name in right else math.nan
            for given, right in zip(found, wanted, strict=True)
        ]
        for name, _ in names.most_common(_MOST_FIELDS)
    }


def class_of(text: str) -> str:
    """Without case, quotes and a full stop. Other signs stay, since A+ is not A-."""
    name = " ".join(normalize("NFKC", text).casefold().split()).strip(_AROUND_A_CLASS) or text.strip()
    # One blank in a column makes floats of its whole numbers.
    return name.removesuffix(".0") if re.fullmatch(r"-?\d+\.0", name) else name


def right_class(reference: str) -> str:
    """A list of one label stands for that label."""
    choices = _right_answers(reference, has_choices=False)
    return class_of(choices[0] if choices else reference)


def accuracy(answer: str, reference: str) -> float:
    return float(class_of(answer) == class_of(reference))


def macro_f1(answers: list[str], rows: list[Row], has_choices: bool = False) -> Scores:
    """The mean F1 of the classes that the references have. `has_choices` is as for `against_references`."""
    # A reference with several right answers is of the class that it names first.
    spellings = {
        at: list(map(class_of, [*_right_answers(row["reference"], has_choices), row["reference"]]))
        for at, row in enumerate(rows)
        if row["reference"] is not None
    }
    right = {at: names[0] for at, names in spellings.items()}
    columns = {name: column for column, name in enumerate(sorted(set(right.values())))}
    if len(columns) > _MOST_CLASSES:
        raise ValueError(f"macro_f1 is for up to {_MOST_CLASSES} classes, but there are {len(columns):,}")
    # F1 is the hits, over the mean of how often a class is right and how often it is given.
    hits, occasions = np.zeros((2, len(rows), len(columns)))
    for at, name in right.items():
        given = right_class(answers[at])
        given = name if given in spellings[at] else given
        hits[at, columns[name]] = given == name
        occasions[at, columns[name]] += 0.5
        if given in columns:
            occasions[at, columns[given]] += 0.5
    return {"macro_f1": Tally(hits, occasions)}


def label_in_text(answers: list[str], rows: list[Row]) -> Scores:
    """Whether an answer names its reference's label and no other, as "It is positive." does."""
    references = [row["reference"] for row in rows if row["reference"] is not None]
    capitals = {right_class(each): each for each in references if _CAPITAL.fullmatch(each.strip())}
    labels = set(map(right_class, references))

    def is_right(answer: str, right: str) -> bool:
        named = [label for label in labels if contains(answer, capitals.get(label, label))]
        whole = [each for each in named if _stands_alone(each, named, answer)]
        return class_of(answer) == right or whole == [right]

    return {
        LABEL_IN_TEXT: [
            math.nan if row["reference"] is None else float(is_right(answer, right_class(row["reference"])))
            for answer, row in zip(answers, rows, strict=True)
        ]
    }


def _stands_alone(label: str, named: list[str], answer: str) -> bool:
    """Whether `answer` has `label` outside the longer labels that are `named`, as "spam" is in "not spam"."""
    longer = [each for each in named if each != label and contains(each, label)]
    rest = f" {' '.join(words(answer))} "
    for each in longer:
        rest = re.sub(rf"(?<= ){re.escape(' '.join(words(each)))}(?= )", "\n", rest)
    return not longer or f" {' '.join(words(label))} " in rest


def _shared_fields(found: list[Counter[Any]], wanted: list[Counter[Any]]) -> int:
    """Pairs the items of two lists, the most alike first, and counts the fields that the pairs share."""
    pairs = [((a & b).total(), i, j) for i, a in enumerate(found) for j, b in enumerate(wanted)]
    shared, unpaired_found, unpaired_wanted = 0, set(range(len(found))), set(range(len(wanted)))
    for count, i, j in sorted(pairs, reverse=True):
        if i in unpaired_found and j in unpaired_wanted:
            shared += count
            unpaired_found.remove(i)
            unpaired_wanted.remove(j)
    return shared


def _f1(found: Sequence[Any], wanted: Sequence[Any]) -> float:
    shared = (Counter(found) & Counter(wanted)).total()
    return 2 * shared / (len(found) + len(wanted)) if found or wanted else 1.0


def _first_object(text: str) -> Any:
    """Or the list of objects that it opens, or a text that is one list. It may stand in prose or a fence."""
    text = re.sub(r"\A\s*```\w*|```\s*\Z", "", text)
    if calls := _parallel_calls(text):
        return calls
    start = re.search(r'(\[\s*)?\{\s*["}]|\A\s*\[(?=[^{]*\]\s*\Z)', text)
    found = _leading_objects(text[start.start() :])[0] if start else []
    return found if len(found) > 1 else next(iter(found), None)


def _parallel_calls(text: str) -> list[Any]:
    """The calls that `text` ends with, a line each, if there are several."""
    calls = []
    for line in reversed(text.strip().splitlines()):
        call = _as_data(line)
        if not (isinstance(call, dict) and call.keys() == {"name", "arguments"}):
            break
        calls.append(call)
    return calls[::-1] if len(calls) > 1 else []


def _leading_objects(text: str) -> tuple[list[Any], str]:
    """The JSON value that `text` begins with and the objects on its next lines, and the text after them."""
    decoder, text = json.JSONDecoder(parse_float=_whole_or_float), text.lstrip()
    found, end = [], 0
    with suppress(ValueError, RecursionError):
        value, end = decoder.raw_decode(text)
        found.append(value)
        while isinstance(value, dict) and (gap := _GAP_BEFORE_AN_OBJECT.match(text, end)):
            value, end = decoder.raw_decode(text, gap.end())
            found.append(value)
    return found, text[end:]


def _is_json_lines(text: str) -> bool:
    found, rest = _leading_objects(text)
    return len(found) > 1 and not rest.strip()


def _whole_or_float(text: str) -> int | float:
    """So that 1.0 is 1, also inside a list."""
    number = float(text)
    return int(number) if number.is_integer() else number


def _fields(value: object, path: tuple[str, ...] = ()) -> list[tuple[Any, ...]]:
    if isinstance(value, list) and not path:
        return [field for item in value for field in _fields(item)]
    if isinstance(value, dict) and (value or not path):
        return [field for key, item in value.items() for field in _fields(item, (*path, key))]
    if path and isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
        # Each of the entities or line items under a key counts, in any order.
        return [(*path, json.dumps(item, sort_keys=True)) for item in value]
    return [(*path, value if type(value) in (int, float) else json.dumps(value, sort_keys=True))]


def exact_match(pattern: str | None, answer: str, reference: str) -> float:
    """With `pattern`, only its last match counts."""
    reference = reference.strip()
    # One decimal in a column makes floats of its whole numbers.
    if re.fullmatch(r"-?\d+\.0", reference) and reference not in answer:
        reference = reference.removesuffix(".0")
    if pattern is None:
        return exact(answer, reference)
    # A pattern such as \d* also matches the nothing at the end of any text.
    found, wanted = ([each for each in re.finditer(pattern, text) if each[0]] for text in (answer, reference))
    if not found:
        return 0.0
    if wanted:
        return float(found[-1][0] == wanted[-1][0])
    # A bare reference may be what a group holds, as B is in "Answer: ([A-D])".
    return float(reference in (found[-1][0], *found[-1].groups()))


def repetition(answer: str) -> float:
    """The share of its runs of four words that came before."""
    parts = words(answer)
    runs = [tuple(parts[at : at + _REPEATED_WORDS]) for at in range(len(parts) - _REPEATED_WORDS + 1)]
    return 1 - len(set(runs)) / len(runs) if runs else 0.0


BUILT_IN = {
    score.__name__: score
    for score in (exact, contains, last_number, token_f1, json_fields, json_valid, accuracy)
}
OF_ALL_ROWS: dict[str, Scorer] = {
    "macro_f1": macro_f1,
    "json_by_field": json_by_field,
    LABEL_IN_TEXT: label_in_text,
}
"""The built-in scorers that need all answers at once."""
USUAL = ("exact", "contains", "token_f1")


def is_built_in(name: str) -> bool:
    """Whether the score with that name is one of gold's, which all compare an answer with its reference."""
    return name in (*BUILT_IN, *OF_ALL_ROWS, "exact_match") or name.startswith(FIELD)


def suited_to(references: Sequence[str | None]) -> tuple[str, ...]:
    """Returns the scorers that join the usual ones if the references are mostly JSON, or a few labels."""
    given = [text for text in references if text is not None]
    objects = sum(bool(_OPENS_AS_JSON.match(text) and _fields_with_names(text)) for text in given)
    if 2 * objects > len(given):
        return "json_fields", "json_valid", "json_by_field"
    classes = set(map(right_class, given))
    are_short = all(len(name.split()) <= _MOST_WORDS_OF_A_CLASS and name[:1] not in "{[" for name in classes)
    do_repeat = 2 <= len(classes) <= min(len(given) / 2, _MOST_USUAL_CLASSES)
    # A sheet of a few dozen rows has only three or four held out, where one repeat is all that can show.
    if _FEWEST_ROWS_WITH_A_REPEAT <= len(given) <= _FEW_ROWS:
        do_repeat = len(classes) <= len(given) // 2 + 1
    return ("accuracy", "macro_f1", LABEL_IN_TEXT) if are_short and do_repeat else ()


def _fields_with_names(reference: str) -> list[tuple[Any, ...]]:
    """Empty for a list of plain values, and for a reference that only wraps its right answers."""
    wanted = None if _right_answers(reference, has_choices=True) else _reference_object(reference)
    return [] if wanted is None else [field for field in _fields(wanted) if len(field) > 1]


def against_references(name: str, score: Callable[[str, str], float], has_choices: bool = False) -> Scorer:
    """A scorer that gives `score` of each answer and its reference. A row with none is not scored.

    With `has_choices`, a reference that is a list of texts holds several right answers, and any will do.
    """

    def best(answer: str, reference: str | None) -> float:
        if reference is None:
            return math.nan
        choices = _right_answers(reference, has_choices)
        # A model may have learned to write the list itself.
        if not choices or isinstance(_as_data(answer), list):
            choices.append(reference)
        return max(score(answer, choice) for choice in choices)

    return lambda answers, rows: {
        name: [best(answer, row["reference"]) for answer, row in zip(answers, rows, strict=True)]
    }


def _right_answers(reference: str, has_choices: bool) -> list[str]:
    """The answers in a reference that only wraps them, as ["14"] does. Of any other, none."""
    items = _as_data(reference)
    # SQuAD and the data sets that copy its columns.
    if isinstance(items, dict) and items.keys() == {"text", "answer_start"}:
        # The right answer to an unanswerable question is empty.
        items = items["text"] or [""]
    if not isinstance(items, list):
        return []
    if len(items) == 1 and isinstance(items[0], int | float):
        return [json.dumps(items[0])]
    are_texts = all(isinstance(item, str) for item in items)
    return items if are_texts and (has_choices or len(items) == 1) else []


def _as_data(text: str) -> Any:
    """The list or the object that `text` spells, in JSON or as pandas writes one to a CSV file, or None."""
    if text.lstrip().startswith(("[", "{")) and not is_printed_array(text):
        for read in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return read(text.strip())
    return None


def load_scorer(name: str | Callable[..., Any], has_choices: bool = False) -> Scorer:
    """A built-in one, `file.py:function` or a function. `has_choices` is as for `against_references`."""
    if callable(name):
        return partial(_call, name_of(name), name)
    if name in BUILT_IN:
        return against_references(name, BUILT_IN[name], has_choices)
    if name == "macro_f1":
        return lambda answers, rows: macro_f1(answers, rows, has_choices)
    if name in OF_ALL_ROWS:
        return OF_ALL_ROWS[name]
    if ":" not in name:
        known = ", ".join([*BUILT_IN, *OF_ALL_ROWS])
        raise ValueError(f"a scorer is one of {known}, or file.py:function, got {name!r}")
    return partial(_call, name, load_function(name, "scorer"))


def _call(name: str, function: Callable[..., Any], answers: list[str], rows: list[Row]) -> Scores:
    try:
        result = call(partial(function, list(answers), own_copy(rows)))
    except USER_ERRORS as error:
        raise FunctionError(
            f"the scorer {name}, called with (completions, rows), raised {error!r}"
        ) from error
    by_name = result if isinstance(result, Mapping) else {name.rpartition(":")[2]: result}
    return {str(key): _checked(name, value, len(rows)) for key, value in by_name.items()}


def _checked(name: str, result: Any, rows: int) -> float | list[float]:
    """What the scorer `name` gave, as floats. A row for which it gave None gets NaN."""
    result = result.tolist() if hasattr(result, "tolist") else result
    is_by_row = isinstance(result, list | tuple) and len(result) == rows
    values = result if is_by_row else [result]
    for row, value in enumerate(values):
        if value is None and is_by_row:
            continue
        if not isinstance(value, Real | np.bool_):
            raise FunctionError(
                f"the scorer {name} must return a number, one for each row, or a dict of those, "
                f"got {result!r:.80}"
            )
        if not math.isfinite(value):
            place = f" for answer {row}" if is_by_row else ""
            raise FunctionError(
                f"the scorer {name} gave {value}{place}, which no mean can hold. "
                "Give a finite number, or None to leave a row out"
            )
    numbers = [math.nan if value is None else float(value) for value in values]
    return numbers if is_by_row else numbers[0]


def means(scores: Scores) -> dict[str, float]:
    """Each scorer's mean over the rows that it scored. One that scored none is left out."""
    found = {name: _mean(values) for name, values in scores.items()}
    return {name: value for name, value in found.items() if value is not None}


def _mean(values: float | list[float] | Tally) -> float | None:
    if isinstance(values, list):
        kept = [value for value in values if not math.isnan(value)]
        return statistics.fmean(kept) if kept else None
    return values.value if isinstance(values, Tally) else values
