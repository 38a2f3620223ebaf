"""A store's README, which is its data set card."""

from typing import Any

import yaml

from gold.data.stored import CONVERTED_COLUMN
from gold.training.run.hub import public_name

_TEXT = """\
# Answers of {name}

Written with `gold generate` by the model {name}. Completions that the source data had are kept{kept}.
{scores}

    gold train --model_name_or_path STUDENT --dataset_name THIS_DATA_SET

| column | holds |
|---|---|
| `messages`, or `prompt` and `completion` | The text. A message's other fields are JSON in `extra`. |
| `is_cut_off` | Whether the answer hit the length limit. It then gets no stop token. |
| `is_by_teacher` | Whether the model wrote the answer, or only scored the source data's. |
| `source_row` | The row's place in the source data. |
| `row_key` | A checksum of what the teacher was asked, by which `gold generate` knows the row again. |
| `teacher_info` | The teacher, and the format's version, as JSON. |
{score_columns}{converted}{filtered}
Rows may be filtered and reordered. {editing}`gold_store.json` has the settings.
"""
_SCORE_COLUMNS = """\
| `teacher_input_ids` | The text as the tokenizer in `tokenizer/` reads it. |
| `top_ids`, `top_logprobs` | For each token of an answer, the likeliest ids and its own, at temperature 1. |
| `tail_logprobs` | The logarithm of the probability of all other ids. |
"""
_CONVERTED = """\
| `converted_columns` | The row's cells that hold JSON, or a whole number as a float, to fit their column. |
"""


def card(manifest: dict[str, Any]) -> str:
    name, k = manifest["teacher"]["name"], manifest["teacher"]["top_k"]
    # The header lists no `configs`: `datasets` would then key its cache by the header and the folder's last
    # name, and give one store's rows for another. It finds the splits by the shards' names.
    header = {"tags": ["gold", "distillation", "synthetic"]}
    text = _TEXT.format(
        name="`" + public_name(name).replace("`", "") + "`",
        kept=" in `source_completion`" * manifest["settings"]["seq_kd"],
        scores=f"Each token has the model's top {k}, so it can teach a student with any tokenizer:"
        if k
        else "It holds no scores, so training on it is fine-tuning:",
        score_columns=_SCORE_COLUMNS * bool(k),
        converted=_CONVERTED * (CONVERTED_COLUMN in manifest["columns"]),
        filtered="\nOnly answers with a high enough `teacher_reward` were kept.\n"
        * bool(manifest["settings"]["reward_funcs"]),
        editing="One whose text is edited must be scored again. " * bool(k),
    )
    return f"---\n{yaml.safe_dump(header, sort_keys=False)}---\n\n{text}"
