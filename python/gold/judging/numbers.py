"""Finds the last number or formula of a text, and has math-verify compare two of them."""

import re
import threading
from decimal import Decimal
from typing import Any
from unicodedata import normalize

from math_verify import LatexExtractionConfig, parse, verify

UNSIGNED = r"\d{1,3}(?:,\d{3})+(?!\d)(?:\.\d+)?|\d+(?:\.\d+)?|(?<![\w.])\.\d+"
SIGN = r"(?<![\w)])[-−–]"
_BRACES = r"\{(?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*\}"
# What is read by LaTeX's rules wherever it stands: \frac{3}{4}, \frac34, \sqrt{2}, \pi and powers.
_COMMAND = (
    rf"(?:\\[dt]?frac *(?:{_BRACES}|\d) *(?:{_BRACES}|\d)|\\sqrt(?:\[\d+\])? *(?:{_BRACES}|\d+)|\\pi\b"
    rf"|(?:\\times|\\cdot|×) *10(?=\^)|(?<=\d)\^(?:{_BRACES}|-?\d+))"
)
_TERM = rf"(?:(?:{UNSIGNED}) ?)?{_COMMAND}(?: ?{_COMMAND})*(?:/\d+)?"
_PLUS = r" ?[-+−] ?"
# The 2 of cm^2 or of a_{2} is no number of its own.
_NO_INDEX = r"(?<![\d^_])(?<![\^_]\{)"
_CANDIDATE = re.compile(
    # As in Markdown, "$5 or $6" is money: a formula has no space inside its dollars, and no digit after them.
    r"(?P<formula>\$\$[^$]+\$\$|(?<!\\)\$(?!\s)(?:[^$\n\\]|\\.)+(?<!\s)\$(?!\d)"
    r"|\\\((?:(?!\\[()]).)+\\\)|\\\[(?:(?!\\[][])[\s\S])+\\\])"
    # LaTeX with nothing around it, such as 1 + 2\sqrt{3}.
    rf"|(?P<bare>(?:{SIGN})?(?:\d+{_PLUS})?{_TERM}(?:{_PLUS}(?:{_TERM}|{UNSIGNED}))*)"
    rf"|(?P<sign>{SIGN})?(?:(?P<whole>\d+) (?=\d+/\d))?[$€£]?{_NO_INDEX}(?P<digits>{UNSIGNED})"
    rf"(?:(?P<exponent>[eE][-+]?\d{{1,3}}\b)|(?: ?/ ?|:)(?P<denominator>{UNSIGNED}))?"
)
_HAS_NUMBER = re.compile(rf"{_NO_INDEX}\d|\^|\\pi|\\infty")
_VULGAR_FRACTION = re.compile("[¼-¾⅐-⅞]")
_BOXED = re.compile(rf"\\boxed *{_BRACES}")
_TEXT = re.compile(rf"\\(?:text|mathrm|mbox) *{_BRACES}|\\[a-zA-Z]+")
_PROSE = re.compile(r"[^\W\d]{2}|[^\x20-\x7e]|[#$:]")
_NOTATION = re.compile(r"[\\^+]|^[(\[].*,|[a-z] *-|^[-\d. ]+,[-\d., ]+$")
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
    text = re.sub(r"√ ?(\d+)", r"\\sqrt{\1}", text).replace("π", "\\pi ").strip()
    text = _VULGAR_FRACTION.sub(lambda found: " " + normalize("NFKC", found[0]).replace("⁄", "/"), text)
    # Several answers, as in $1$, $2$, are one list.
    text = re.sub(r"(?<=\S)\$, ?\$", ", ", text)
    boxes = _BOXED.findall(text)
    if boxes:
        text = boxes[-1].partition("{")[2][:-1]
        # A box may hold words, as in \boxed{\text{5 apples}}.
        is_formula = not text.startswith("\\text")
    else:
        is_formula = bool(_NOTATION.search(text)) and not _PROSE.search(_TEXT.sub(" ", text))
    whole = _formula_value(text.removesuffix(".")) if is_formula else None
    return _last_candidate(text) if whole is None else whole


def _last_candidate(text: str) -> Any:
    for found in reversed(list(_CANDIDATE.finditer(text))):
        value = _candidate_value(found)
        if value is not None:
            return value
    return None


def _candidate_value(found: re.Match[str]) -> Any:
    if found["bare"]:
        return _parse(found["bare"])
    if found["formula"]:
        formula = re.sub(r"^(\$+|\\[(\[])|(\$+|\\[)\]])$", "", found["formula"])
        # "So there are 12 values of $n$" ends with 12.
        if not _HAS_NUMBER.search(formula):
            return None
        value = _formula_value(formula)
        return _last_candidate(formula) if value is None else value
    sign, digits = "-" if found["sign"] else "", found["digits"].replace(",", "")
    if found["denominator"]:
        denominator = found["denominator"].replace(",", "")
        return _parse(rf"{sign}({found['whole'] or 0} + \frac{{{digits}}}{{{denominator}}})")
    return Decimal(sign + digits + (found["exponent"] or ""))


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
