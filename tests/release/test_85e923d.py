"""Release 85e923d's program still runs, and what that release stored still opens.

`85e923d/` holds model-written rows, a store, an answers file, and two runs that it left at step 2 of 6.
"""

import json
import shutil
from pathlib import Path

import pytest

from release import program_85e923d as program
from release.program import gold
from release.test_release import STORED as EARLIER
from release.test_release import assert_holds

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

STORED = Path(__file__).with_name("85e923d")
NUMBERS = json.loads((STORED / "numbers.json").read_text())
# The release dropped an answer's bytes that were no character, and so scored it as if it had none. These are
# its answers' lengths since that was corrected.
for model, length in zip(NUMBERS["gold eval"][0]["models"], [6.0, 6.0, 4.5], strict=True):
    model["answer_length"] = length


def without_broken_bytes(results):
    return json.loads(json.dumps(results, ensure_ascii=False).replace("\ufffd", ""))


@pytest.fixture(autouse=True)
def _in_a_copy(tmp_path, monkeypatch):
    shutil.copytree(EARLIER, tmp_path / "copy")
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "copy", dirs_exist_ok=True))


@pytest.mark.parametrize("part", program.PARTS)
def test_the_released_program_gets_its_numbers(part):
    found = program.PARTS[part]()
    assert_holds(without_broken_bytes(found) if part == "gold eval" else found, NUMBERS[part], part)


@pytest.mark.parametrize("part", program.PARTS_WITH_DEFAULTS)
def test_a_run_that_leaves_options_unset_still_trains(part):
    logs = program.PARTS_WITH_DEFAULTS[part]()
    assert [log["step"] for log in logs if "loss" in log] == [1, 2, 3]


@pytest.mark.parametrize("part", program.PARTS_WITH_DEFAULTS)
def test_the_changelogs_upgrade_step_gives_the_releases_numbers(part, monkeypatch):
    monkeypatch.setitem(program.UPGRADE, "defaults", "trl")
    assert_holds(program.PARTS_WITH_DEFAULTS[part](), NUMBERS[part], part)


@pytest.mark.parametrize("name", program.STORED_RUNS)
def test_a_released_run_resumes_with_the_settings_that_it_had(name):
    released = json.loads(Path(name, "gold_run.json").read_text())
    program.resuming_by_command(name)
    resumed = json.loads(Path(name, "gold_run.json").read_text())
    assert resumed["earlier_settings"] == []
    assert resumed["fingerprints"] == released["fingerprints"]


def test_answers_are_still_written_as_the_release_wrote_them():
    settings = program.STORED_RUNS["adapter"] | program.QUIET | {"output_dir": "again", "defaults": "trl"}
    gold(f"train {program.flags(**settings)}")
    written, released = (
        list(map(json.loads, Path(path).read_text("utf-8").splitlines()))
        for path in ("again/gold_answers.jsonl", "gold_answers.jsonl")
    )
    assert_holds(without_broken_bytes(written), released, "answers")
