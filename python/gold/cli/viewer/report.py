"""How two tokenizers get on over many rows."""

import heapq
import unicodedata
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from gold.cli.viewer.spans import Token, in_order, show, show_text
from gold.data.example import Turns
from gold.tokens.aligner import Aligner
from gold.tokens.vocabulary import Vocabulary

Report = dict[str, Any]
_LISTED = 5
_SHOWN_CHARACTERS = 40


def make_report(aligner: Aligner, rows: Iterable[Turns]) -> Report:
    totals: Counter[str] = Counter()
    used: tuple[Counter[int], Counter[int]] = Counter(), Counter()
    longest: list[tuple[int, int, int, str]] = []
    for turns in rows:
        student, teacher = ([turn[side].completion for turn in turns] for side in (0, 1))
        totals.update(unanswered=not any(student))
        alignment = aligner.align(student, teacher)
        flat = [[id for ids in side for id in ids] for side in (student, teacher)]
        for counter, ids in zip(used, flat, strict=True):
            counter.update(ids)
        sizes = alignment.spans[:, 1::2] - alignment.spans[:, 0::2]
        totals.update(rows=1, groups=len(sizes), one_to_one=int((sizes == 1).all(axis=1).sum()))
        totals.update(
            student=int(alignment.left_out[:, 0].sum()), teacher=int(alignment.left_out[:, 1].sum())
        )
        for index in sizes.sum(axis=1).argsort()[-_LISTED:]:
            text = aligner.student.core.decode(flat[0][slice(*alignment.spans[index, :2])])
            longest.append((int(sizes[index].sum()), int(sizes[index, 0]), int(sizes[index, 1]), text))
        longest = heapq.nlargest(_LISTED, set(longest))
    unanswered = totals["unanswered"]
    if unanswered:
        said = (
            f"{unanswered:,} of {totals['rows']:,} rows have no completion, and only completions are aligned"
        )
        if unanswered == totals["rows"]:
            raise ValueError(
                f"{said}. Name their column with --dataset_completion_field, or run `gold generate`"
            )
        warnings.warn(said, stacklevel=2)
    if not totals["groups"]:
        raise ValueError("no row has a completion that both tokenizers spell, so there is nothing to align")
    report: Report = {name: totals[name] for name in ("rows", "groups", "one_to_one")}
    report["matched_ids"] = len(aligner.matches)
    report["longest_groups"] = [
        dict(zip(("student", "teacher", "text"), group[1:], strict=True)) for group in longest
    ]
    for side, vocabulary in enumerate((aligner.student, aligner.teacher)):
        matched = {*aligner.matches[:, side].tolist(), *vocabulary.stop_ids}
        report[vocabulary.role] = {
            "ids": len(vocabulary.core),
            "tokens": used[side].total(),
            "left_out": totals[vocabulary.role],
            "unmatched": _by_kind(
                vocabulary, Counter({id: n for id, n in used[side].items() if id not in matched})
            ),
        }
    return report


def _by_kind(vocabulary: Vocabulary, counts: Counter[int]) -> list[dict[str, Any]]:
    kinds: dict[str, list[tuple[str, int]]] = defaultdict(list)
    for id, count in counts.most_common():
        token = Token.of(vocabulary, id)
        kinds[_kind(token.spelling)].append((show(token), count))
    entries: list[dict[str, Any]] = [
        {"kind": kind, "tokens": sum(count for _, count in tokens), "commonest": tokens[:_LISTED]}
        for kind, tokens in kinds.items()
    ]
    return sorted(entries, key=lambda entry: -entry["tokens"])


def _kind(spelling: bytes) -> str:
    try:
        text = spelling.decode().strip()
    except UnicodeDecodeError:
        return "partial characters"
    if not text:
        return "whitespace" if spelling else "special"
    letter = next((character for character in text if unicodedata.category(character)[0] in "LM"), None)
    if letter:
        script = unicodedata.name(letter, "other").replace("-", " ").split()[0]
        return script if script == "CJK" else script.capitalize()
    return "digits" if any(map(str.isdigit, text)) else "punctuation and symbols"


def report_lines(report: Report) -> Iterator[str]:
    student, teacher, matched = report["student"], report["teacher"], report["matched_ids"]
    shares = (
        f"{matched / student['ids']:.0%} of the student's, {matched / teacher['ids']:.0%} of the teacher's"
    )
    yield f"matched ids: {matched:,} ({shares})"
    one_to_one = report["one_to_one"] / report["groups"]
    yield f"rows: {report['rows']:,}, groups: {report['groups']:,} ({one_to_one:.1%} one-to-one)"
    yield "\nlongest groups, in student and teacher tokens"
    for group in report["longest_groups"]:
        text = show_text(group["text"][:_SHOWN_CHARACTERS]) + "…" * (len(group["text"]) > _SHOWN_CHARACTERS)
        yield f"  {group['student']:>4} {group['teacher']:>4}  {text}"
    for role, side in (("student", student), ("teacher", teacher)):
        share = sum(entry["tokens"] for entry in side["unmatched"]) / side["tokens"]
        yield f"\n{role}: {side['tokens']:,} tokens, {side['left_out']:,} left out, {share:.1%} with no match"
        for entry in side["unmatched"]:
            commonest = "  ".join(f"{in_order(text)} ×{count:,}" for text, count in entry["commonest"])
            yield f"  {entry['kind']:<24}{entry['tokens']:>8,}  {commonest}"
