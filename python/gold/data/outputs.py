"""Tells what gold and its libraries wrote into a data set's folder from the data.

Otherwise a run whose `output_dir` lies in that folder would train, the second time, on its own answers.
"""

import re
from collections.abc import Iterable
from pathlib import PurePath

from gold.data.manifest import MANIFEST

# A folder with one of these is a run's, a checkpoint, a model or a tokenizer.
_MARKS = ("gold_run.json", "adapter_config.json", "tokenizer_config.json", "generation_config.json")
_ANYWHERE = re.compile(
    r"gold_(run|answers|report|eval|store)([._-]\d+)*\.(jsonl?|html)|events\.out\.tfevents\..*"
)
_BESIDE_A_MARK = re.compile(
    r"_.*|gold_.*|checkpoint-\d+|completions\.jsonl|(teacher_answers|tokenizer|tekken|vocab|chat_template)\..*"
    r"|.*(config|_results|_state|_tokens|_tokens_map|\.index)\.json"
    r"|merges\.txt|.*\.(safetensors|bin|pt|pth|model|jinja|py)"
)
_TRACKERS = {"wandb", "mlruns"}


def without_outputs(paths: Iterable[PurePath]) -> list[PurePath]:
    """Returns `paths` without the files of runs, models and reports. They are relative to the data's folder.

    Files are left out one by one, since an output folder may hold the user's data too.
    """
    paths = list(paths)
    marked = {path.parent for path in paths if path.name in _MARKS}

    def is_output(path: PurePath) -> bool:
        if _ANYWHERE.fullmatch(path.name) or _TRACKERS.intersection(path.parent.parts):
            return True
        return any(
            entry.parent in marked and _BESIDE_A_MARK.fullmatch(entry.name) for entry in (path, *path.parents)
        )

    return [path for path in paths if not is_output(path)]


def stores_among(paths: Iterable[PurePath]) -> set[PurePath]:
    """Returns the folders that `gold generate` wrote. It writes only into a folder of its own."""
    return {path.parent for path in paths if path.name == MANIFEST}
