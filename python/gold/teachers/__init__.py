"""Teachers, one kind a file."""

from typing import Any

from gold.options.models import ModelOptions
from gold.teachers.local import LocalTeacher
from gold.teachers.protocol import Teacher


def load_teacher(source: Any, student: Any, student_name: Any, args: ModelOptions, weights: bool) -> Teacher:
    """The one place that picks a kind. Without `weights`, it will not be asked to score."""
    return LocalTeacher.load(source, student, student_name, args, weights)
