"""Makes the tokens that open and close reasoning spell the same bytes on both sides, so that they pair."""

from gold import _core
from gold.tokens.chat import TAG
from gold.tokens.vocabulary import Vocabulary


def paired_cores(student: Vocabulary, teacher: Vocabulary) -> tuple[_core.Vocabulary, _core.Vocabulary]:
    sides = student, teacher
    if not any(side.turn.reasoning.is_own for side in sides):
        return student.core, teacher.core
    spellings: list[list[tuple[int, bytes]]] = [[], []]
    openings, closings = (
        [_opening_tag(side) for side in sides],
        [side.turn.reasoning.end_tag for side in sides],
    )
    for tags in (openings, closings):
        ids = [side.added_ids.get(tag) for side, tag in zip(sides, tags, strict=True)]
        # A tag of several tokens can only spell itself.
        fixed = {tag for tag, id in zip(tags, ids, strict=True) if id is None}
        if all(tags) and len(fixed) < 2:
            tags[:] = [fixed.pop() if fixed else tags[0]] * 2
            for listed, id in zip(spellings, ids, strict=True):
                listed += [] if id is None else [(id, tags[0].encode())]
    student_core, teacher_core = (
        _core.Vocabulary(*side.core.__getnewargs__()[:3], (listed, closing.encode()))
        for side, listed, closing in zip(sides, spellings, closings, strict=True)
    )
    return student_core, teacher_core


def _opening_tag(vocabulary: Vocabulary) -> str:
    """Nothing if the opening begins as other things do, like a channel of gpt-oss."""
    form = vocabulary.turn.reasoning
    tag = TAG.match(form.opening.strip())
    return tag[0] if tag and tag[0] not in form.closing else ""
