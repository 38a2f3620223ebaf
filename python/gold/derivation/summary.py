"""What `gold derive` has done, what that cost, and the command that heals it."""

import shlex
import textwrap
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from gold.derivation.embeddings import Transplant
from gold.derivation.options import ABOUT_THE_DATA, DeriveOptions
from gold.models.derived import TEXTS
from gold.options.fields import changed

_WIDTH = 100


class Figures(NamedTuple):
    million_parameters: float
    megabytes: float
    layers: int
    vocabulary: int
    tokens_per_byte: float
    bits_per_byte: float


# The title of each figure, and its decimals.
_LINES = (
    *(("parameters, in millions", 1), ("weights, in MB", 0), ("layers", 0), ("vocabulary", 0)),
    *(("tokens per byte", 3), ("bits per byte", 3)),
)


@dataclass(frozen=True)
class Summary:
    """Prints as a table of the source and its student, with the command that heals the student."""

    options: DeriveOptions
    before: Figures
    after: Figures
    kept_layers: list[int]
    transplant: Transplant
    held_out_rows: int
    """That the last two figures are of. With none, they are of rows that the student was fitted to."""
    written_texts: int
    can_be_a_draft: bool
    """Whether it has the very vocabulary of the model that its tokenizer comes from."""

    @property
    def healing_command(self) -> str:
        """It has `DATA` in the place of rows that were given in Python."""
        options, folder = self.options, str(self.options.output_dir).rstrip("/")
        data = str(Path(folder, TEXTS)) if self.written_texts else options.dataset_name or "DATA"
        flags = {
            "model_name_or_path": folder,
            "teacher_model_name_or_path": options.model,
            "dataset_name": data,
            **{
                name: getattr(options, name)
                for name in changed(options, [*ABOUT_THE_DATA, "trust_remote_code"])
            },
            "output_dir": f"{folder}-healed",
        }
        pairs = (f"--{name} {shlex.quote(str(value))}" for name, value in flags.items())
        return " \\\n    ".join(["gold train", *pairs])

    def __str__(self) -> str:
        lines = [f"{'':24}{'source':>10}{'student':>10}{'change':>9}"]
        for (title, digits), old, new in zip(_LINES, self.before, self.after, strict=True):
            change = f"{new / old - 1:+.1%}" if old and new != old else ""
            lines.append(f"{title:24}{old:>10,.{digits}f}{new:>10,.{digits}f}{change:>9}".rstrip())
        notes = textwrap.fill(" ".join(self._notes()), _WIDTH)
        return "\n".join([*lines, "", notes, "", "To heal the student, run", "", self.healing_command])

    def _notes(self) -> list[str]:
        notes = []
        if self.written_texts:
            notes.append(f"The source wrote {self.written_texts:,} texts of its own.")
        if self.held_out_rows:
            notes.append(f"Tokens and bits per byte are of {self.held_out_rows:,} held-out rows.")
        else:
            notes.append("No row could be held out, so tokens and bits per byte flatter the student.")
        dropped = [str(index) for index in range(self.before.layers) if index not in self.kept_layers]
        if dropped:
            notes.append(f"Counting from 0, the dropped layers are {', '.join(dropped)}.")
        if self.transplant.start:
            notes.append(f"{len(self.transplant.new_ids):,} new tokens start from {self.transplant.start}.")
        if self.can_be_a_draft:
            large = self.options.tokenizer
            notes.append(f"To make it a draft for {large}, name that as the teacher below, and add --seq_kd.")
        return notes
