"""Finds a row's images and opens them."""

import base64
import io
import re
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from urllib.request import url2pathname

import httpx

from gold.data.episode import Episode
from gold.data.messages import IMAGE_COLUMNS, RefusedRowError, by_plain_name
from gold.options.data import ColumnOptions
from gold.tokens.chat import IMAGE, Message

IMAGE_NAME = re.compile(r"\.(png|jpe?g|gif|webp|bmp|tiff?)$", re.IGNORECASE)
_TAG = "<image>"
_FETCH_SECONDS = 30.0
_LONGEST_NAME = 255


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
    # A part may give its image's place in the column.
    if indices := [source for source in own if type(source) is int]:
        if max(indices) >= len(given) or min(indices) < 0:
            raise RefusedRowError(f"a part has the index {max(indices)}, but the row has {len(given)} images")
        own = [given[source] if type(source) is int else source for source in own]
        given = [image for index, image in enumerate(given) if index not in indices]
    if (empty := sum(source is None for source in own)) != len(given):
        raise RefusedRowError(
            f"its turns leave room for {empty} of the row's images, but it has {len(given)}"
        )
    rest = iter(given)
    return (
        [{key: value for key, value in turn.items() if key != "images"} for turn in turns],
        tuple(next(rest) if source is None else source for source in own),
    )


def refuse_missing(turns: Sequence[Message], row: Mapping[Any, Any]) -> None:
    """Of a row with no image. Beside a column for images, the tag is no mere text."""
    has_column = any(str(name).strip().lower() in IMAGE_COLUMNS for name in row)
    if has_column and any(_TAG in turn["content"] for turn in turns if turn["role"] == "user"):
        raise RefusedRowError(f"its text has {_TAG}, but its image is missing")


def without_images(episode: Episode) -> Episode:
    if not episode.images:
        return episode
    assert not isinstance(episode.prompt, str)
    turns = [{**turn, "content": turn["content"].replace(IMAGE, "")} for turn in episode.prompt]
    return replace(episode, prompt=turns, images=())


def _plain(source: Any) -> Any:
    """`datasets` gives bytes and a path, OpenAI's format a `url`, and Anthropic's that or `data`."""
    if isinstance(source, Mapping):
        fields = by_plain_name(source)
        if fields.get("type") == "base64" and "data" in fields:
            return f"data:;base64,{fields['data']}"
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
    """Upright, and in RGB on white."""
    try:
        from PIL import Image, ImageOps
    except ImportError as error:
        raise ImportError("images need the pillow package: install gold's [vision] extra") from error

    check_allowed(source := _plain(source), options)
    try:
        is_open = isinstance(source, Image.Image)
        image = ImageOps.exif_transpose(source if is_open else Image.open(io.BytesIO(_read(source, options))))
        if image.mode.startswith("I;16"):
            image = image.point(lambda value: value / 257).convert("L")
        # What is transparent is usually black beneath, which would hide dark lines.
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert(
            "RGB"
        )
    # Pillow's decoders and the HTTP client each have their own kinds.
    except Exception as error:
        raise RefusedRowError(f"its image {source!r:.120} cannot be read: {error!s:.300}") from None


def _read(source: Any, options: ColumnOptions) -> bytes:
    if isinstance(source, bytes):
        return source
    if not isinstance(source, str | Path):
        raise TypeError("it is no PIL image, path, bytes or URL")
    if is_address(name := str(source).strip()):
        return httpx.get(name, timeout=_FETCH_SECONDS, follow_redirects=True).raise_for_status().content
    if name.startswith("data:"):
        return base64.b64decode(name.partition(",")[2])
    if name.startswith("file://"):
        name = url2pathname(urlsplit(name).path)
    elif len(name) > _LONGEST_NAME and "." not in name:
        raise ValueError("it is too long for a path. If it is base64, put 'data:;base64,' before it")
    return (Path(options.image_folder or "").expanduser() / Path(name).expanduser()).read_bytes()


def unread_image_columns(episode: Episode) -> list[str]:
    """Of a row without images, those that look as if they held some."""

    def is_image(value: Any) -> bool:
        value = _plain(value[0] if isinstance(value, list) and value else value)
        return hasattr(value, "getpixel") or (isinstance(value, str) and bool(IMAGE_NAME.search(value[-8:])))

    unread = (name for name in episode.row if str(name).strip().lower() not in episode.columns)
    return [] if episode.images else [str(name) for name in unread if is_image(episode.row[name])]
