"""Finds the last number or formula of a text, and has math-verify compare two of them."""

import re
import threading
from decimal import Decimal
from typing import Any

from math_verify import LatexExtractionConfig, parse, verify

UNSIGNED = r"\d{1,3}(?:,\d{3})+(?!\d)(?:\.\d+)?|\d+(?:\.\d+)?|(?<![\w.])\.\d+"
SIGN = r"(?<![\w)])[-−–]"
_BRACES = r"\{(?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*\}"
# What is read by LaTeX's rules wherever it stands: \frac{3}{4}, \frac34, \sqrt{2}, \pi and powers.
_COMMAND = (
    rf"(?:\\[dt]?frac *(?:{_BRACES}|\d) *(?:{_BRACES}|\d)|\\sqrt(?:\[\d+\])? *(?:{_BRACES}|\d+)|\\pi\b"
    rf"|(?:\\times|\\cdot|×) *10(?=\^)|(?<=\d)\^(?:{_BRACES}|-?\d+))"
)
_CANDIDATE = re.compile(
    # As in Markdown, "$5 or $6" is money: a formula has no space inside its dollars, and no digit after them.
    r"(?P<formula>\$\$[^$]+\$\$|(?<!\\)\$(?!\s)(?:[^$\n\\]|\\.)+(?<!\s)\$(?!\d)"
    r"|\\\((?:(?!\\[()]).)+\\\)|\\\[(?:(?!\\[][])[\s\S])+\\\])"
    rf"|(?P<bare>(?:{SIGN})?(?:(?:{UNSIGNED}) ?)?{_COMMAND}(?: ?{_COMMAND})*(?:/\d+)?)"
    rf"|(?P<sign>{SIGN})?[$€£]?(?P<digits>{UNSIGNED})"
    rf"(?:(?P<exponent>[eE][-+]?\d{{1,3}}\b)| ?/ ?(?P<denominator>{UNSIGNED}))?"
)
_BOXED = re.compile(rf"\\boxed *{_BRACES}")
_TEXT = re.compile(rf"\\(?:text|mathrm|mbox) *{_BRACES}|\\[a-zA-Z]+")
_PROSE = re.compile(r"[^\W\d]{2}|[^\x20-\x7e]|[#$:]")
_NOTATION = re.compile(r"[\\^+]|^[(\[].*,|[a-z] *-")
_SECONDS = 5
_LONGEST_FORMULA = 2000


def have_same_last_number(answer: str, reference: str) -> bool:
    """False too if either has none."""
    found, wanted = _last_value(answer), _last_value(reference)
    if found is None or wanted is None:
        return False
    # math-verify would round both to six decimals.
    if isinstance(found, Decimal) and isinstance(wanted, Decimal):
        return found == wanted
    found, wanted = (_parse(f"{each:f}") if isinstance(each, Decimal) else each for each in (found, wanted))
    return verify(wanted, found, timeout_seconds=_time_limit())


def _last_value(text: str) -> Any:
    """A plain number as a Decimal, anything else as math-verify has parsed it, or None.

    The last box counts, if there is one. Then a text that is all one formula, as a data set's answers are.
    """
    text = text.replace("{,}", ",").replace("\\%", "%").strip()
    boxes = _BOXED.findall(text)
    if boxes:
        return _formula_value(boxes[-1].partition("{")[2][:-1])
    is_formula = _NOTATION.search(text) and not _PROSE.search(_TEXT.sub(" ", text))
    whole = _formula_value(text.removesuffix(".")) if is_formula else None
    if whole is not None:
        return whole
    for found in reversed(list(_CANDIDATE.finditer(text))):
        if (value := _candidate_value(found)) is not None:
            return value
    return None


def _candidate_value(found: re.Match[str]) -> Any:
    if found["bare"]:
        return _parse(found["bare"])
    if found["formula"]:
        formula = re.sub(r"^(\$+|\\[(\[])|(\$+|\\[)\]])$", "", found["formula"])
        # "So there are 12 values of $n$" ends with 12.
        return _formula_value(formula) if re.search(r"\d|\\pi|\\infty", formula) else None
    number = ("-" if found["sign"] else "") + found["digits"].replace(",", "")
    if found["denominator"]:
        return _parse(f"{number}/{found['denominator'].replace(',', '')}")
    return Decimal(number + (found["exponent"] or ""))


def _formula_value(formula: str) -> Any:
    """A percent sign is dropped, as it is in prose."""
    formula = formula.strip().removesuffix("%")
    found = _CANDIDATE.fullmatch(formula)
    return _candidate_value(found) if found and found["digits"] else _parse(formula)


def _parse(formula: str) -> Any:
    """Only as LaTeX, since math-verify's other reader passes what a model wrote to `eval`."""
    if len(formula) > _LONGEST_FORMULA:
        return None
    formula = re.sub("[−–]", "-", formula).replace("×", "\\times ").replace("%", "\\%")
    formula = re.sub(r"\^(-?\d+)", r"^{\1}", formula)
    config = [LatexExtractionConfig()]
    return parse(f"$${formula}$$", config, "no_fallback", parsing_timeout=_time_limit()) or None


def _time_limit() -> Any:
    """math-verify limits the time by a signal, which only the main thread can receive."""
    return _SECONDS if threading.current_thread() is threading.main_thread() else None
