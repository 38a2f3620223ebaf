"""What the readers of text files share."""

import re
from typing import Any

from gold.data.rows import MAX_ROW_CHARACTERS

Located = tuple[int, Any]
"""The line on which a row starts, and the row. A table's line of totals has None for a row."""

# JSON may spend six characters on one.
MAX_WRITTEN = 6 * MAX_ROW_CHARACTERS
# What `surrogateescape` makes of bytes that are not text.
_UNDECODED = re.compile("[\udc80-\udcff]")


class LineError(Exception):
    """The line and the cause."""


def check_decoded(text: str, first_line: int) -> None:
    if found := _UNDECODED.search(text):
        line = first_line + text.count("\n", 0, found.start())
        raise LineError(line, f"byte {ord(found[0]) & 0xFF:#x} is not UTF-8. Save the file as UTF-8")
