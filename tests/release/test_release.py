"""Release 7dc3c8b's program still gets its numbers, and what that release stored still opens.

`7dc3c8b/` holds two random models, model-written rows, and a run that the release left at step 2 of 4.
"""

import dataclasses
import json
import shutil
from pathlib import Path

import pytest
import torch

from gold import GOLDConfig
from release import program
from release.program import PARTS, STORED_RUN

STORED = Path(__file__).with_name("7dc3c8b")
NUMBERS = json.loads((STORED / "numbers.json").read_text())
# The release's `prefix` left tokens untaught. These are its values since that was corrected.
CORRECTED = json.loads(Path(__file__).with_name("7dc3c8b_corrected.json").read_text())


@pytest.fixture(autouse=True)
def _in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "copy"))
    # The changelog's step for a script that reads the scores.
    monkeypatch.setattr(program, "EVALUATION", f"{program.EVALUATION} --json")


def assert_holds(actual, released, where):
    """A later release may add keys."""
    if isinstance(released, dict):
        for key, value in released.items():
            assert_holds(actual[key], value, f"{where}[{key!r}]")
    elif isinstance(released, list):
        for index, pair in enumerate(zip(actual, released, strict=True)):
            assert_holds(*pair, f"{where}[{index}]")
    else:
        is_float = isinstance(released, float)
        assert actual == (pytest.approx(released, rel=1e-3, abs=1e-6) if is_float else released), where


@pytest.mark.parametrize("part", NUMBERS)
def test_the_released_program_gets_its_numbers(part):
    released = NUMBERS[part] | CORRECTED[part] if part in CORRECTED else NUMBERS[part]
    assert_holds(PARTS[part](), released, part)


def test_the_released_arguments_unpickle_whole():
    args = torch.load("run/checkpoint-2/training_args.bin", weights_only=False)
    assert type(args) is GOLDConfig
    args.check()
    assert {name: getattr(args, name) for name in STORED_RUN} == STORED_RUN
    assert args.to_dict().keys() >= {entry.name for entry in dataclasses.fields(GOLDConfig) if entry.init}
