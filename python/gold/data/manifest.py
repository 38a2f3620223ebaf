"""What a store's folder says of itself. Reading it needs no pyarrow, so the trainer does not either."""

import json
from pathlib import Path
from typing import Any

from gold.data.stored import check_version

MANIFEST, TOKENIZER = "gold_store.json", "tokenizer"


def read_manifest(folder: Path) -> dict[str, Any] | None:
    if not (path := folder / MANIFEST).is_file():
        return None
    try:
        manifest = json.loads(path.read_bytes())
        check_version(manifest["format_version"], path)
        return {**manifest, "splits": dict(manifest["splits"])}
    except (json.JSONDecodeError, UnicodeError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is damaged: {error!r}") from None
