"""Brings the record of an earlier release's run up to date, so that other code reads only today's form."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from gold.config import GOLDConfig
from gold.options.fields import TRL_DEFAULTS

_ONCE_THE_DEFAULT_MEMORY_SHARE = 0.9


def upgrade_record(saved: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `saved` with the settings and facts that its release did not write, as they then were.

    `held_out` and `run_id` stay out where they are missing, since the record cannot tell them.
    """
    settings = dict(saved["settings"])
    if "chosen" not in saved:
        # That release chose nothing, and had TRL's defaults.
        settings = {"defaults": "trl"} | settings
        if settings.get("vllm_gpu_memory_utilization") == _ONCE_THE_DEFAULT_MEMORY_SHARE:
            settings["vllm_gpu_memory_utilization"] = None
    # An option that came later is at TRL's value, or else at its default: both leave a run as it was.
    gained = {entry.name: entry.default for entry in fields(GOLDConfig) if entry.kw_only}
    lacking = {"chosen": [], "shares_files": False, "functions": {}, "earlier_settings": []}
    return lacking | dict(saved) | {"settings": gained | TRL_DEFAULTS | settings}
