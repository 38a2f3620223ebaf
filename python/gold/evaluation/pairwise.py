"""Has a judge model say which of two answers is better. It gets both orders, as most favour one."""

import json
import math
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from gold.data.rows import read_row
from gold.evaluation.answers import Answer
from gold.evaluation.comparison import Comparison, Pair
from gold.evaluation.models import Loaded, ReadingOptions
from gold.evaluation.report import prompt_text, shortened
from gold.evaluation.served import USUAL_TIMEOUT, ServedModel, is_served
from gold.rollout.functions import name_of
from gold.tokens.vocabulary import Vocabulary, load_tokenizer

_QUESTION = """\
Two assistants have answered the same request.

[Request]
{request}
{tools}{reference}
[Answer 1]
{first}

[Answer 2]
{second}

Which answer is better: more correct, more helpful and closer to what was asked? Length is no merit. \
Reply with only 1 or 2."""
# To name an answer is not to choose it, as in "Answer 1 is wrong".
_BARE_CHOICE = re.compile(
    r"\W*(?:answer\W*)?([12])[*\]'\"]*(?:[.)] |, (?:because|since|as) |[.!)]? *(?:\n|$))", re.IGNORECASE
)
_ONLY_A_DIGIT = re.compile(r"\W*([12])\W*$")
_VERDICT = re.compile(
    r"\W*(?:(?:final|better|choice|verdict)\W+|answer\W*:\W*)+(?:answer\W*)?([12])\W*", re.IGNORECASE
)
# With a bullet before it or a colon after it, it would be an item or a heading.
_LAST_CHOICE = re.compile(r"(?!\s*[-*•] )\W*(?:answer\W*)?([12])[^\w:]*", re.IGNORECASE)
# Other words, as in "better written" or "better in style", make it a mere remark.
_UNQUALIFIED = (
    r" *(?:[^\w ]|$)"
    r"| (?:than|because|since|as|due|based|suited|overall|here|and|(?:for|in) this)\b"
    r"| (?:answer|response|one|choice|option)\b"
)
_WORDED_CHOICE = re.compile(
    rf"\b([12])\W* is (?:the |much |clearly )?(?:better|best)(?={_UNQUALIFIED})"
    r"|(?:I prefer|I choose|(?:better|best) (?:answer|one) is|\\boxed(?:\{\\text)?|\AThe answer is)"
    r"\W*(?:answer\W*)?([12])\b(?![.,/:]\d)",
    re.IGNORECASE,
)
# With nothing said against it, and no word of the other answer, a remark decides too.
_SOLE_REMARK = re.compile(r"\D*\b([12])\W* is (?:the |much |clearly )?(?:better|best)\b\D*", re.IGNORECASE)
_RESERVATION = re.compile(r"\b(but|however|(al)?though|while|yet|other|second|first)\b", re.IGNORECASE)
_DENIAL = re.compile(r"(?:n['’]t|\bnot) (?:think|say|believe) (?:that )?(?:answer )?[12]\b", re.IGNORECASE)
_LONGEST_TEXT = 6000
_ROOM = 16


class PairwiseJudge:
    """Is reached when it is made, so that a wrong name stops a run before it starts. Weights load later."""

    def __init__(
        self,
        name: str,
        trust_remote_code: bool,
        folder: Path,
        timeout: float = USUAL_TIMEOUT,
        batch_size: int = ReadingOptions.batch_size,
    ) -> None:
        """Its replies are kept in `folder`."""
        self._name, self._folder = name, folder
        self._options = ReadingOptions(trust_remote_code=trust_remote_code, batch_size=batch_size)
        self._served = ServedModel(name, None, timeout, folder) if is_served(name) else None
        if not (self._served or load_tokenizer(name, trust_remote_code=trust_remote_code).chat_template):
            raise ValueError(f"the judge {name} has no chat template, so it could not follow its instruction")

    def judge(self, comparison: Comparison) -> None:
        """Adds its preferences for each pair of models. All processes call this together."""
        pairs = [pair for pair in comparison.pairs if pair.model.answers and pair.other.answers]
        asked = {pair.names: _questions(comparison, pair) for pair in pairs}
        distinct = list(
            dict.fromkeys(text for rows in asked.values() for both in rows for text in both or ())
        )
        replies = self._replies(distinct)
        choices = {
            text: math.nan if reply.was_prompt_cut else _choice(reply.text, reply.has_stopped)
            for text, reply in zip(distinct, replies, strict=True)
        }
        name = self._served.name if self._served else Path(self._name).name
        comparison.caveats += [f"The judge is {name}.", *(self._served.caveats if self._served else ())]
        unread = sum(map(math.isnan, choices.values()))
        if unread:
            outcome = "the judge is" if 2 * unread > len(choices) else "their rows are"
            comparison.caveats.append(
                f"{unread:,} of the judge's {len(choices):,} replies chose neither answer, so {outcome} "
                "left out."
            )
        if cut := sum(reply.as_reference is None for reply in replies):
            comparison.caveats.append(f"In {cut:,} of them, its reasoning used up the room for a reply.")
        if too_long := sum(reply.was_prompt_cut for reply in replies):
            comparison.caveats.append(f"For {too_long:,} of them, the question was too long for it to read.")
        if 2 * unread > len(choices):
            return
        for names, rows in asked.items():
            if unanswered := rows.count(None):
                comparison.caveats.append(
                    f'The judge leaves out {unanswered:,} rows against "{names[1]}", which gave no answer.'
                )
            if unanswered < len(rows):
                comparison.preferences[names] = [_preference(both, choices) for both in rows]
        decided = [(choices[both[0]], choices[both[1]]) for rows in asked.values() for both in rows if both]
        by_place = sum(first == second for first, second in decided)
        if 2 * by_place > len(decided):
            comparison.caveats.append(
                f"In {by_place:,} of {len(decided):,} pairs the judge chose by place, which counts as a "
                "tie. A stronger judge would tell more."
            )

    def _replies(self, questions: Sequence[str]) -> list[Answer]:
        rows = [{"messages": [{"role": "user", "content": text}]} for text in questions]
        if not rows:
            return []
        if self._served:
            examples = [read_row(row, self._options) for row in rows]
            return self._served.answer(examples, "Asking the judge", self._options.batch_size)
        tokenizer = load_tokenizer(self._name, trust_remote_code=self._options.trust_remote_code)
        reasons = Vocabulary("teacher", tokenizer, [], len(tokenizer), True).turn.reasoning.is_own
        # One that reasons gets the room that its context leaves.
        room: Any = None if reasons else _ROOM
        options = replace(self._options, max_completion_length=room, dtype="auto")
        return Loaded(self._name, options, rows, True, False).answer("the judge", rows, self._folder)


def _preference(both: tuple[str, ...] | None, choices: dict[str, float]) -> float:
    """Returns the share of `both` orders in which the judge chose the pair's first answer."""
    if both is None:
        return math.nan
    return (choices[both[0]] + 1 - choices[both[1]]) / 2 if both else 0.5


def _questions(comparison: Comparison, pair: Pair) -> list[tuple[str, ...] | None]:
    """Returns for each row the question with the pair's first answer first, and then with it second.

    Equal answers are a tie, and need none. A row that the teacher did not get to answer has None.
    """
    found: list[tuple[str, ...] | None] = []
    is_teacher = comparison.has_teacher and pair.other is comparison.results[-1]
    for row, example in enumerate(comparison.examples):
        if is_teacher and pair.other.answers[row].as_reference is None:
            found.append(None)
            continue
        own, other = (shortened(result.answers[row].text.strip(), _LONGEST_TEXT) for result in pair)
        # The teacher's answer is no proof of what is right, least of all against the teacher.
        right = None if comparison.is_agreement else comparison.references[row]
        tools = example.template_options.get("tools")
        described = shortened(json.dumps(tools, ensure_ascii=False, default=name_of), _LONGEST_TEXT)
        parts = {
            "tools": f"\n[Tools that they may call]\n{described}\n" if tools else "",
            "request": shortened(prompt_text(example, turns=None), _LONGEST_TEXT),
            "reference": "" if right is None else f"\n[A right answer]\n{shortened(right, _LONGEST_TEXT)}\n",
        }
        orders = [] if own == other else [(own, other), (other, own)]
        found.append(tuple(_QUESTION.format(first=first, second=second, **parts) for first, second in orders))
    return found


def _choice(reply: str, is_whole: bool = True) -> float:
    """Returns 1 if the judge chose the first answer, 0 for the second, and NaN if that is not clear."""
    reply = _DENIAL.sub("", reply)
    lines = reply.strip().splitlines() or [""]
    worded = {each[1] or each[2] for each in _WORDED_CHOICE.finditer(reply)}

    def are_headings(pattern: re.Pattern[str]) -> bool:
        return len({found[1] for found in map(pattern.match, lines) if found}) > 1

    # A reply that is cut off may end on a heading, or on a list's number.
    last = lines[-1] if is_whole else ""
    with_label = " ".join(lines[-2:]) if is_whole else ""
    verdict = _VERDICT.fullmatch(last) or _VERDICT.fullmatch(with_label)
    if not (verdict or are_headings(_ONLY_A_DIGIT)):
        verdict = _ONLY_A_DIGIT.fullmatch(lines[0])
    verdict = verdict or _LAST_CHOICE.fullmatch(last)
    # A number at the start may be that of a list's first item.
    if not (verdict or worded or are_headings(_BARE_CHOICE)):
        verdict = _BARE_CHOICE.match(reply)
    if not verdict and is_whole and not _RESERVATION.search(reply):
        verdict = _SOLE_REMARK.fullmatch(reply)
    chosen = {verdict[1]} if verdict else worded
    return float("1" in chosen) if len(chosen) == 1 else math.nan
