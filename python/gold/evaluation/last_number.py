"""Finds the last number or formula of a text, and has math-verify compare two of them."""

import re
import threading
from decimal import Decimal
from fractions import Fraction
from typing import Any
from unicodedata import normalize

from math_verify import LatexExtractionConfig, parse, verify

UNSIGNED = r"\d{1,3}(?:,\d{3})+(?!\d)(?:\.\d+)?|\d+(?:\.\d+)?|(?<![\w.])\.\d+"
UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"
# After a word, a dash is a hyphen, unless the script has no spaces.
SIGN = rf"(?<![^\W{UNSPACED}])(?<!\))[-−–]"
_NESTING = 8
_BRACES = r"\{(?:[^{}]|" * _NESTING + r"\{[^{}]*\}" + r")*\}" * _NESTING
# What is read by LaTeX's rules wherever it stands: \frac{3}{4}, \frac34, \sqrt{2}, \pi and powers.
_COMMAND = (
    rf"(?:\\[dt]?frac *(?:{_BRACES}|\d) *(?:{_BRACES}|\d)|\\sqrt(?:\[\d+\])? *(?:{_BRACES}|\d+)|\\pi\b"
    rf"|\\(?:ln|log) *(?:{_BRACES}|\(\d+\)|\d+)|\be\^(?:{_BRACES}|-?\d+)"
    rf"|(?:\\times|\\cdot|×) *10(?=\^)|(?<=\d)\^(?:{_BRACES}|-?\d+))"
)
_TERM = rf"(?:(?:\d+/)?(?:{UNSIGNED})(?: ?[*/])? ?)?{_COMMAND}(?: ?{_COMMAND})*(?: ?/\d+)?"
_PLUS = r" ?[-+−] ?"
# The 2 of cm^2 or of a_{2} is no number of its own.
_NO_INDEX = r"(?<![\d^_])(?<![\^_]\{)"
_BOUND, _ORDER = rf"[-−]?(?:{UNSIGNED})(?:/\d+)?", r" ?(?:[<>]=?|[≤≥]) ?"
# The letter of a tag, such as <b>, is none.
_VARIABLE = r"\b[a-z]\b(?<![</][a-z](?=>))"
_INEQUALITY = rf"(?:{_BOUND}{_ORDER})?{_VARIABLE}{_ORDER}{_BOUND}|{_BOUND}{_ORDER}{_VARIABLE}"
_CANDIDATE = re.compile(
    # As in Markdown, "$5 or $6" is money: a formula has no space inside its dollars, and no digit after them.
    r"(?P<formula>\$\$[^$]+\$\$|(?<!\\)\$(?!\s)(?:[^$\n\\]|\\.)+(?<!\s)\$(?!\d)"
    r"|\\\((?:(?!\\[()]).)+\\\)|\\\[(?:(?!\\[][])[\s\S])+\\\])"
    # A formula with nothing around it, such as x < 3 or 1 + 2\sqrt{3}.
    rf"|(?P<bare>{_INEQUALITY}|(?:{SIGN})?(?:\d+{_PLUS})?{_TERM}(?:{_PLUS}(?:{_TERM}|{UNSIGNED}))*)"
    r"|(?P<clock>(?<![\d:])\d\d?:[0-5]\d:[0-5]\d(?![\d:]))"
    rf"|(?P<sign>{SIGN})?(?:(?P<whole>\d+) (?=\d+/\d))?[$€£]?{_NO_INDEX}(?P<digits>{UNSIGNED})"
    rf"(?:(?P<exponent>[eE][-+]?\d{{1,3}}\b)|(?: ?/ ?|:)(?P<denominator>{UNSIGNED}))?"
)
_TIME = re.compile(r"\d\d?:[0-5]\d")
_HAS_NUMBER = re.compile(rf"{_NO_INDEX}\d|\^|\\pi|\\infty")
_VULGAR_FRACTION = re.compile("[¼-¾⅐-⅞]")
_SUPERSCRIPT = re.compile(r"(?<=\d)⁻?[⁰¹²³⁴-⁹]+")
_BOXED = re.compile(rf"\\boxed *{_BRACES}")
_TEXT = re.compile(rf"\\(?:text|mathrm|mbox) *{_BRACES}|\\[a-zA-Z]+")
_PROSE = re.compile(r"[^\W\d_]{2}|[^\x20-\x7e]|[#$:]")
# A letter after a number is a variable, as in 2x, unless it is usual as a unit.
_NOTATION = re.compile(r"[\\^+]|^[(\[].*,|[a-z] *-|^[-\d. ]+,[-\d., ]+$|\d ?[a-cinp-rx-z]\b")
_COUNTED_THING = re.compile(r"\d +[^\W\d]{3}")
_THIN_SPACE = re.compile(r"(?<=\d)(?:\\,|,\\!|\\ |['’\u00a0\u2009\u202f])(?=\d{3}(?!\d))")
# With plain spaces, "12 100" may be two numbers.
_SPACED_THOUSANDS = re.compile(r"(?<![\d.,])[1-9]\d{0,2}(?:(?: \d{3}){2,}| 0\d\d)(?!\d)")
_DECIMAL_COMMA = re.compile(r"(?<![\d,.(\[{$])(0(?=,)|\d+(?=,\d\d?\b)),(\d+)(?![\d)\]}$]|[,.]\d)")
_DOTTED_THOUSANDS = re.compile(r"(?<![\d.,(\[{])[1-9]\d{0,2}(?:\.\d{3})+(?=,\d\d?\b)")
_SCIENTIFIC = re.compile(
    r"(?<![\d.,^])(\d+(?:\.\d+|,\d\d?)?) ?(?:[×x*·]|\\times|\\cdot) ?"
    r"10\^(\{)?\+?([-−]?\d{1,3})(?(2)\}|(?!\d))"
)
_TIMES = re.compile(r"(?<=\d) x (?=\d)")
_SOLVED = re.compile(r"\s*[a-zA-Z](?:_\w)?\s*=")
_LAKHS = re.compile(r"(?<![\d,])\d\d?(?:,\d\d)+,\d{3}(?!\d)")
_ITALICS = re.compile(r"(?<![\w})])_([^\s_]+)_(?!\w)")
# It would part the sign from its number. A dollar may be escaped, or else open a formula after a dash.
CURRENCY_AFTER_A_SIGN = re.compile(r"(?<=[-−–])(?:\\\$|[€£¥₹₽₩]|\$(?![^$]*\S\$(?!\d)))(?=\d)")
# So would emphasis, brackets, or a space that no dash of the prose can be taken for.
_GAP_AFTER_A_SIGN = re.compile(
    r"(?<![\w)}])(?<!\d\*\*)([-−–])(?:\*\*(?=\d)|\(([\d./]+)\)(?![\w^\\(])|(?<=is .) (?=\\))"
)
_ROOT = re.compile(r"√ ?(\d+)|(?<![\\a-z])sqrt\((\d+)\)")
_REPEATING = re.compile(
    r"(?<![\d.])(\d{1,3}(?:,\d{3}){1,6}|\d{0,20})\.(\d{0,20})"
    r"\\(?:overline|bar|dot) *(\{\d{1,20}\}|\d)(?!\d|\\dot)"
)
_SECONDS = 5
_LONGEST_FORMULA = 2000


def have_same_last_number(answer: str, reference: str) -> bool:
    """False too if either has none."""
    found, wanted = _last_value(answer), _last_value(reference)
    if found is None or wanted is None:
        return False
    if isinstance(found, str) or isinstance(wanted, str):
        return found == wanted
    # math-verify would round both to six decimals.
    if isinstance(found, Decimal) and isinstance(wanted, Decimal):
        return found == wanted
    decimals = max([6, *(2 - each.adjusted() for each in (found, wanted) if isinstance(each, Decimal))])
    found, wanted = (_parse(f"{each:f}") if isinstance(each, Decimal) else each for each in (found, wanted))
    return verify(wanted, found, float_rounding=decimals, timeout_seconds=_time_limit())


def _last_value(text: str) -> Any:
    """A plain number as a Decimal, a time as text, anything else as math-verify has parsed it, or None.

    The last box counts, if there is one. Then a text that is all one formula, as a data set's answers are.
    """
    text = CURRENCY_AFTER_A_SIGN.sub("", text).replace("{,}", ",").replace("\\%", "%").strip()
    text = _SPACED_THOUSANDS.sub(lambda found: found[0].replace(" ", ""), _THIN_SPACE.sub("", text))
    text = _LAKHS.sub(lambda found: found[0].replace(",", ""), _ITALICS.sub(r"\1", text))
    text = _GAP_AFTER_A_SIGN.sub(r"\1\2", text)
    text = _ROOT.sub(r"\\sqrt{\1\2}", text).replace("π", "\\pi ").strip()
    text = _SUPERSCRIPT.sub(lambda found: f"^{{{normalize('NFKC', found[0])}}}", text)
    text = _SCIENTIFIC.sub(lambda found: f"{found[1].replace(',', '.')}E{found[3].replace('−', '-')}", text)
    text = _DOTTED_THOUSANDS.sub(lambda found: found[0].replace(".", ""), _TIMES.sub(" * ", text))
    text = _VULGAR_FRACTION.sub(lambda found: " " + normalize("NFKC", found[0]).replace("⁄", "/"), text)
    text = _REPEATING.sub(_as_fraction, text)
    # Several answers, as in $1$, $2$, are one list.
    text = re.sub(r"(?<=\S)\$, ?\$", ", ", text)
    boxes = _BOXED.findall(text)
    if boxes:
        text = boxes[-1].partition("{")[2][:-1]
        # A box may hold words, as in \boxed{\text{5 apples}}.
        has_words = text.startswith("\\text") or _COUNTED_THING.search(text)
        is_formula = not (has_words and re.search(r"\d", text))
    else:
        is_formula = bool(_NOTATION.search(text)) and not _PROSE.search(_TEXT.sub(" ", text))
    whole = _formula_value(text.removesuffix(".")) if is_formula else None
    return _last_candidate(_DECIMAL_COMMA.sub(r"\1.\2", text)) if whole is None else whole


def _as_fraction(found: re.Match[str]) -> str:
    """Spells a repeating decimal, which math-verify cannot read."""
    whole, decimals, repeating = (re.sub(r"\D", "", part) for part in found.groups())
    tail = Fraction(int(repeating), 10 ** len(repeating) - 1)
    value = (int(whole + decimals or 0) + tail) / 10 ** len(decimals)
    return rf"\frac{{{value.numerator}}}{{{value.denominator}}}"


def _last_candidate(text: str) -> Any:
    for found in reversed(list(_CANDIDATE.finditer(text))):
        value = _candidate_value(found)
        if value is not None:
            return value
    return None


def _candidate_value(found: re.Match[str]) -> Any:
    if found["clock"]:
        return found["clock"].lstrip("0")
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
        # As ratios, 2:30 and 1:15 would be equal, and so would all that are divided by zero.
        if _TIME.fullmatch(found[0]) or not Decimal(denominator):
            return f"{sign}{Decimal(digits)}:{denominator}"
        return _parse(rf"{sign}({found['whole'] or 0} + \frac{{{digits}}}{{{denominator}}})")
    return Decimal(sign + digits + (found["exponent"] or ""))


def _formula_value(formula: str) -> Any:
    """A percent sign is dropped, as it is in prose."""
    formula = _result_of(formula).strip().removesuffix("%")
    found = _CANDIDATE.fullmatch(formula)
    return _candidate_value(found) if found and found["digits"] else _parse(formula)


def _result_of(formula: str) -> str:
    """Returns what a calculation comes to, as 42 of 12 + 30 = 42. An equation or a list stays whole."""
    steps = re.split(r"[,;] |\n", formula.strip())
    *sides, result = re.split(r"(?<![<>!])=", steps[-1])
    is_arithmetic = sides and not re.search("[a-df-zA-DF-Z]", _TEXT.sub("", sides[-1]))
    is_solved = _SOLVED.match(steps[-1]) and not all(map(_SOLVED.match, steps))
    return result if is_arithmetic or is_solved else formula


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
