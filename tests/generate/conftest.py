import json
import shutil

import pytest
from datasets import load_dataset

from gold.cli import main


@pytest.fixture
def generate(teacher, tmp_path):
    """Writes `rows` to a store, and returns its rows, or the exit status of a command that fails."""

    def run(rows, *flags, name="store", teacher=teacher):
        if isinstance(rows, list):
            (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
            rows = tmp_path / "rows.jsonl"
        flags = [
            "--max_completion_length",
            6,
            "--dataset_name",
            rows,
            "--output_dir",
            tmp_path / name,
            *flags,
        ]
        status = main(
            ["generate", *map(str, flags + ["--teacher_model_name_or_path", teacher] * bool(teacher))]
        )
        return status or load_dataset(str(tmp_path / name), split="train", cache_dir=tmp_path / "cache")

    yield run
    shutil.rmtree(tmp_path / "cache", ignore_errors=True)
