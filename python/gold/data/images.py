"""Finds a row's images and opens them."""

import base64
import io
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from gold.data.episode import Episode
from gold.data.messages import RefusedRowError, by_plain_name
from gold.options.data import ColumnOptions
from gold.tokens.chat import IMAGE, Message

_TAG = "<image>"
_FETCH_SECONDS = 30.0


def place_images(turns: list[Message], given: Sequence[Any]) -> tuple[list[Message], tuple[Any, ...]]:
    """`turns` with a mark for each image, and the images in that order.

    `given` are a column's. They fill empty image parts or LLaVA's tags, or else open the first question.
    """
    if any(turn["role"] == "assistant" and IMAGE in turn["content"] for turn in turns):
        raise RefusedRowError("an assistant's turn holds an image, but gold teaches only text")
    if given and not any(IMAGE in turn["content"] for turn in turns):
        asking = [index for index, turn in enumerate(turns) if turn["role"] != "assistant"]
        texts = {index: turns[index]["content"].replace(_TAG, IMAGE) for index in asking}
        if not any(IMAGE in text for text in texts.values()):
            first = [index for index in asking if turns[index]["role"] == "user"][:1]
            texts = {index: IMAGE * len(given) + texts[index] for index in first}
        turns = [{**turn, "content": texts.get(index, turn["content"])} for index, turn in enumerate(turns)]
    own = [source for turn in turns for source in turn.get("images") or [None] * turn["content"].count(IMAGE)]
    if (empty := sum(source is None for source in own)) != len(given):
        raise RefusedRowError(
            f"its turns leave room for {empty} of the row's images, but it has {len(given)}"
        )
    rest = iter(given)
    return (
        [{key: value for key, value in turn.items() if key != "images"} for turn in turns],
        tuple(next(rest) if source is None else source for source in own),
    )


def without_images(episode: Episode) -> Episode:
    if not episode.images:
        return episode
    assert not isinstance(episode.prompt, str)
    turns = [{**turn, "content": turn["content"].replace(IMAGE, "")} for turn in episode.prompt]
    return replace(episode, prompt=turns, images=())


def _plain(source: Any) -> Any:
    """`datasets` gives bytes and a path, and OpenAI's format a `url`."""
    if isinstance(source, Mapping):
        fields = by_plain_name(source)
        return next((fields[key] for key in ("bytes", "path", "url") if fields.get(key)), source)
    return source


def is_address(source: Any) -> bool:
    return isinstance(source := _plain(source), str) and source.strip().lower().startswith(
        ("http://", "https://")
    )


def fingerprint(source: Any) -> str:
    source = _plain(source)
    data = source.tobytes() if hasattr(source, "tobytes") else source
    return str(zlib.crc32(data)) if isinstance(data, bytes) else str(source)


def check_allowed(source: Any, options: ColumnOptions) -> None:
    if is_address(source) and not options.fetch_images:
        raise RefusedRowError(
            f"its image {_plain(source)!r:.200} is an address. To download such, set fetch_images"
        )


def open_image(source: Any, options: ColumnOptions) -> Any:
    """Upright, and in RGB."""
    try:
        from PIL import Image
    except ImportError as error:
        raise ImportError("images need the pillow package: install gold's [vision] extra") from error
    from transformers.image_utils import load_image

    check_allowed(source := _plain(source), options)
    try:
        if is_address(source):
            return load_image(source.strip(), timeout=_FETCH_SECONDS)
        if isinstance(source, str) and source.startswith("data:"):
            return load_image(Image.open(io.BytesIO(base64.b64decode(source.partition(",")[2]))))
        if isinstance(source, str | Path):
            path = Path(options.image_folder or "").expanduser() / Path(str(source).strip()).expanduser()
            with Image.open(path) as image:
                return load_image(image)
        return load_image(Image.open(io.BytesIO(source)) if isinstance(source, bytes) else source)
    # Pillow's decoders and the HTTP client each have their own kinds.
    except Exception as error:
        raise RefusedRowError(f"its image {source!r:.120} cannot be read: {error}") from None
