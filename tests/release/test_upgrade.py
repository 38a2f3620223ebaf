"""The records of earlier releases, brought up to date."""

import json
from dataclasses import fields
from pathlib import Path

import pytest

from gold import GOLDConfig
from gold.training.run.record import upgrade_record

RECORDS = sorted(Path(__file__).parent.rglob("gold_run.json"))


@pytest.mark.parametrize("path", RECORDS, ids=lambda path: "/".join(path.parts[-4:-1]))
def test_a_released_record_keeps_what_it_had_and_gains_the_rest(path):
    saved = json.loads(path.read_text())
    upgraded = upgrade_record(saved)
    assert saved == json.loads(path.read_text())
    assert upgrade_record(upgraded) == upgraded

    meant = saved["settings"] | {"vllm_gpu_memory_utilization": None}
    assert upgraded["settings"].items() >= meant.items()
    assert all(upgraded[name] == value for name, value in saved.items() if name != "settings")
    own_options = {entry.name for entry in fields(GOLDConfig) if entry.kw_only}
    assert upgraded["settings"].keys() >= own_options
    assert (upgraded["settings"]["defaults"], upgraded["chosen"]) == ("trl", [])


def test_a_record_of_today_keeps_its_settings(make_trainer, tmp_path):
    make_trainer().train()
    saved = json.loads((tmp_path / "run/gold_run.json").read_text())
    assert upgrade_record(saved)["settings"] == saved["settings"]
