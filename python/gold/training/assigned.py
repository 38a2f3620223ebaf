"""What the rows that a trainer was made with settle for any that a user assigns to it later."""

from typing import Any, NamedTuple

from gold.data.holdout import HeldOut
from gold.data.stored import TeacherInfo
from gold.options.data import ColumnOptions
from gold.training.loaders import Datasets, find_held_out
from gold.types import RowSource


class FirstRows(NamedTuple):
    held_out: HeldOut | None
    held_out_rows: Any
    dataset_test_size: float
    has_images: bool

    @classmethod
    def of(cls, datasets: Datasets, dataset_test_size: float) -> "FirstRows":
        has_images = any(scan.num_image_rows for *_, scan in datasets.scans)
        return cls(datasets.held_out, datasets.held_out_rows, dataset_test_size, has_images)

    def held_out_of(self, rows: RowSource | None, columns: ColumnOptions) -> HeldOut | None:
        """Returns the same held-out prompts, with their places among the new `rows`."""
        if self.held_out is None or rows is None:
            return self.held_out
        return self.held_out._replace(numbers=find_held_out(rows, self.held_out, self.held_out_rows, columns))

    def check_images(self, has_images: bool) -> None:
        """The models were loaded with or without their vision towers."""
        if has_images and not self.has_images:
            raise ValueError("these rows have images, and the trainer's first had none. Make a new trainer")


def check_same_teacher(store: TeacherInfo, first: TeacherInfo | None) -> None:
    """Refuses an assigned `store` that does not suit a teacher which was set up for the `first`."""
    if first and store.fingerprint != first.fingerprint:
        raise ValueError(
            f"these rows are from the teacher {store.name!r}, and the trainer's first were from "
            f"{first.name!r}. Make a new trainer"
        )
    if (store.context or {}) != ((first and first.context) or {}):
        raise ValueError(
            "these rows' teacher had another context of its own, such as a teacher_system_prompt, than the "
            "trainer's first. Make a new trainer"
        )
