"""Tells what gold and its libraries wrote into a data set's folder from the data.

Otherwise a run whose `output_dir` lies in that folder would train, the second time, on its own answers.
"""

import re
from collections.abc import Iterable
from pathlib import PurePath

from gold.data.manifest import MANIFEST

_OF_A_MODEL = (
    r"(tokenizer|tekken|vocab|added_tokens|special_tokens_map|chat_template|.*_config|.*\.index)\.json"
    r"|(merges|vocab)\.txt|.*\.(safetensors|bin|pt|pth|model|jinja|py)"
)
_OF_A_RUN = (
    r"gold_(run\.json|answers\.jsonl|report\.html)|completions\.jsonl|checkpoint-\d+|_.*"
    r"|(teacher_answers|trainer_state|(all|train|eval)_results)\.json"
)
# For each file that marks a folder, the names there that are output. Elsewhere they may well be data.
_OUTPUTS = {
    "gold_run.json": re.compile(f"{_OF_A_RUN}|{_OF_A_MODEL}"),
    "gold_eval.html": re.compile(r"gold_eval\.(html|jsonl)"),
    MANIFEST: re.compile(re.escape(MANIFEST)),
    **dict.fromkeys(
        ["adapter_config.json", "tokenizer_config.json", "generation_config.json"], re.compile(_OF_A_MODEL)
    ),
}
_TRACKERS = {"wandb", "mlruns"}


def without_outputs(paths: Iterable[PurePath]) -> list[PurePath]:
    """Returns `paths` without the files of runs, models and reports. They are relative to the data's folder.

    Files are left out one by one, since an output folder may hold the user's data too.
    """
    paths = list(paths)
    patterns: dict[PurePath, list[re.Pattern[str]]] = {}
    for path in paths:
        if path.name in _OUTPUTS:
            patterns.setdefault(path.parent, []).append(_OUTPUTS[path.name])

    def is_output(path: PurePath) -> bool:
        if path.name.startswith("events.out.tfevents.") or _TRACKERS.intersection(path.parent.parts):
            return True
        return any(
            pattern.fullmatch(entry.name)
            for entry in (path, *path.parents)
            for pattern in patterns.get(entry.parent, ())
        )

    return [path for path in paths if not is_output(path)]


def stores_among(paths: Iterable[PurePath]) -> set[PurePath]:
    """Returns the folders that `gold generate` wrote. It writes only into a folder of its own."""
    return {path.parent for path in paths if path.name == MANIFEST}
