"""`gold align`: how two tokenizers split one text."""

import argparse
import codecs
import json
import os
import shutil
import sys
from collections.abc import Iterator, Sequence

from gold.align import Aligner
from gold.cli.drawing import Span, draw


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="gold align", description="Show which tokens spell the same text.")
    parser.add_argument("--student", required=True, help="the student's tokenizer: a hub name or a folder")
    parser.add_argument("--teacher", required=True, help="the teacher's tokenizer")
    parser.add_argument("--json", action="store_true", help="print the groups as JSON")
    parser.add_argument("text")
    args = parser.parse_args(argv)
    try:
        args.text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"the text is not valid UTF-8 at character {error.start}") from None
    spans = list(find_spans(Aligner(args.student, args.teacher), args.text))
    if args.json:
        print(json.dumps({"groups": list(_records(spans))}))
    else:
        colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
        print(draw(spans, shutil.get_terminal_size().columns, colour))


def find_spans(aligner: Aligner, text: str) -> Iterator[Span]:
    """The groups of `text` and the spans left out between them, in order."""
    sides = aligner.student, aligner.teacher
    ids = [
        side.tokenizer(text, add_special_tokens=False, split_special_tokens=True, verbose=False)["input_ids"]
        for side in sides
    ]
    tokens = [[(id, side.core.token_bytes(id)) for id in row] for side, row in zip(sides, ids, strict=True)]
    ours = theirs = 0
    end = (len(ids[0]), len(ids[0]), len(ids[1]), len(ids[1]))
    for s_start, s_end, t_start, t_end in [*aligner.align([ids[0]], [ids[1]]).groups(0), end]:
        if (ours, theirs) != (s_start, t_start):
            yield Span(tokens[0][ours:s_start], tokens[1][theirs:t_start], matched=False)
        if s_start < s_end:
            yield Span(tokens[0][s_start:s_end], tokens[1][t_start:t_end], matched=True)
        ours, theirs = s_end, t_end


def _records(spans: Sequence[Span]) -> Iterator[dict[str, object]]:
    # A character that is split over several groups goes to the one that completes it.
    decoder = codecs.getincrementaldecoder("utf-8")(errors="ignore")
    for span in spans:
        ours, theirs = (b"".join(spelling for _, spelling in side) for side in (span.student, span.teacher))
        # The sides of a group differ by at most a leading space, which is not the text's.
        spelled = min(ours, theirs, key=len) if span.matched else ours or theirs
        yield {
            "text": decoder.decode(spelled),
            "student": [id for id, _ in span.student],
            "teacher": [id for id, _ in span.teacher],
            "matched": span.matched,
        }
