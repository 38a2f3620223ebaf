"""A row's tokens as a sequence of spans: context, groups, and what was left out between them."""

import codecs
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from gold.data.example import Turns
from gold.tokens.aligner import Aligner
from gold.tokens.vocabulary import Vocabulary


class Token(NamedTuple):
    id: int
    spelling: bytes
    name: str | None
    """Only for a token that spells nothing, such as a special one."""

    @classmethod
    def of(cls, vocabulary: Vocabulary, id: int) -> "Token":
        spelling = vocabulary.core.token_bytes(id)
        is_named = not spelling and id < len(vocabulary.core)
        return cls(id, spelling, vocabulary.tokenizer.convert_ids_to_tokens(id) if is_named else None)


class Opinion(NamedTuple):
    """One model on one group."""

    probability: float
    alternatives: list[tuple[Token, float]]
    """Its likeliest tokens at the start of the group."""


class Heat(NamedTuple):
    loss: float
    student: Opinion
    teacher: Opinion


@dataclass
class Span:
    kind: Literal["context", "group", "left out"]
    student: list[Token]
    teacher: list[Token]
    start: int = 0
    """The index of its first student token among those of all the row's completions."""
    heat: Heat | None = None
    caption: str = ""
    """The characters that begin in it, if a token holds only part of one."""

    @property
    def sides(self) -> tuple[list[Token], list[Token]]:
        return self.student, self.teacher

    @property
    def spelling(self) -> bytes:
        student, teacher = (b"".join(token.spelling for token in side) for side in self.sides)
        # The sides of a group differ by at most a leading space, which is not the text's.
        return min(student, teacher, key=len) if self.kind == "group" else student or teacher


def find_spans(aligner: Aligner, turns: Turns) -> Iterator[Span]:
    def tokens(student: Sequence[int], teacher: Sequence[int]) -> tuple[list[Token], list[Token]]:
        return [Token.of(aligner.student, id) for id in student], [
            Token.of(aligner.teacher, id) for id in teacher
        ]

    offset = 0
    for (student_context, student), (teacher_context, teacher) in turns:
        if student_context or teacher_context:
            yield Span("context", *tokens(student_context, teacher_context))
        done, end = (0, 0), (len(student), len(student), len(teacher), len(teacher))
        for s_start, s_end, t_start, t_end in [*aligner.align([student], [teacher]).groups(0), end]:
            if done != (s_start, t_start):
                yield Span(
                    "left out",
                    *tokens(student[done[0] : s_start], teacher[done[1] : t_start]),
                    offset + done[0],
                )
            if s_start < s_end:
                yield Span("group", *tokens(student[s_start:s_end], teacher[t_start:t_end]), offset + s_start)
            done = s_end, t_end
        offset += len(student)


def add_captions(spans: Sequence[Span]) -> None:
    decoder, waiting = codecs.getincrementaldecoder("utf-8")(errors="ignore"), None
    for span in (span for span in spans if span.kind == "group"):
        text = decoder.decode(span.spelling)
        if waiting is not None and text:
            waiting.caption, text, waiting = waiting.caption + text[0], text[1:], None
        if any(
            token.spelling.decode(errors="ignore").encode() != token.spelling
            for side in span.sides
            for token in side
        ):
            span.caption = text
        waiting = waiting or (span if decoder.getstate()[0] else None)


def summary(spans: Sequence[Span]) -> str:
    shown = [span for span in spans if span.kind != "context"]
    groups = [span for span in shown if span.kind == "group"]
    one_to_one = sum(len(group.student) == len(group.teacher) == 1 for group in groups)
    losses = [span.heat.loss for span in groups if span.heat]
    text = (
        f"student tokens: {sum(len(span.student) for span in shown)}, "
        f"teacher tokens: {sum(len(span.teacher) for span in shown)}, "
        f"groups: {len(groups)} ({one_to_one} one-to-one), left out: {len(shown) - len(groups)}"
    )
    if not losses:
        return text
    untaught = f", not taught: {len(groups) - len(losses)}" if len(losses) < len(groups) else ""
    return f"{text}{untaught}, mean loss: {sum(losses) / len(losses):.3f}"


def records(spans: Sequence[Span]) -> Iterator[dict[str, object]]:
    """The groups and the spans left out, for JSON."""
    # A character that is split over several groups goes to the one that completes it.
    decoder = codecs.getincrementaldecoder("utf-8")(errors="ignore")
    for span in (span for span in spans if span.kind != "context"):
        record: dict[str, object] = {
            "text": decoder.decode(span.spelling),
            "student": [token.id for token in span.student],
            "teacher": [token.id for token in span.teacher],
            "matched": span.kind == "group",
        }
        if span.heat:
            record["loss"] = span.heat.loss
            for role, opinion in (("student", span.heat.student), ("teacher", span.heat.teacher)):
                record[f"{role}_probability"] = opinion.probability
                record[f"{role}_alternatives"] = [[token.id, share] for token, share in opinion.alternatives]
        yield record
