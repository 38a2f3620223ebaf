"""Finds a row's images and opens them. Downloads are kept, so that no step waits for a server."""

import base64
import hashlib
import io
import multiprocessing
import re
import time
import warnings
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from email.utils import mktime_tz, parsedate_tz
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from urllib.request import url2pathname

import httpx
import numpy as np
import psutil
from huggingface_hub import cached_assets_path

from gold import disk
from gold.data.example import Example
from gold.data.messages import IMAGE_COLUMNS, RefusedRowError, by_plain_name
from gold.options.data import ColumnOptions
from gold.tokens.chat import IMAGE, Message

# Downloads the images that rows give as addresses, and keeps a copy so that no step waits for a server.


_TIMEOUT_SECONDS = 30.0
_ATTEMPTS, _THREADS = 3, 8
# A server that limits its clients is there, and worth more patience than one that is down.
_ATTEMPTS_WHEN_LIMITED, _LONGEST_PAUSE_SECONDS = 7, 60.0
_under_way: dict[str, Future[bytes]] = {}


@contextmanager
def downloading(addresses: Iterable[str], max_bytes: int) -> Iterator[None]:
    """Asks for `addresses` side by side. Within the context, `download` takes those answers."""
    pool = ThreadPoolExecutor(_THREADS)
    _under_way.update({address: pool.submit(_get, address, max_bytes) for address in addresses})
    try:
        yield
    finally:
        _under_way.clear()
        pool.shutdown(cancel_futures=True)


def download(address: str, max_bytes: int, refresh: bool) -> bytes:
    """Returns what is at `address`, or more than `max_bytes` of its start if it is longer than that.

    Unless `refresh` is set, a copy that this program has made will do. The address may hold something else
    by now, so one from an earlier program does only if the download fails: a resumed run needs its rows.
    """
    copy = cached_assets_path("gold", "images") / hashlib.sha256(address.encode()).hexdigest()
    if not refresh and copy.exists() and copy.stat().st_mtime >= _program_start():
        return copy.read_bytes()
    try:
        content = _under_way[address].result() if address in _under_way else _get(address, max_bytes)
    except httpx.HTTPError:
        if not copy.exists():
            raise
        content = copy.read_bytes()
    if len(content) <= max_bytes:
        # Another process may be reading the copy.
        disk.replace(copy, content)
    return content


def _program_start() -> float:
    """Returns when this process started, or for a loader's worker, when its parent did."""
    parent = multiprocessing.parent_process()
    return psutil.Process(parent.pid if parent else None).create_time()


def _may_pass(error: BaseException) -> bool:
    if isinstance(error, httpx.HTTPStatusError):
        return error.response.is_server_error or error.response.status_code in (408, 429)
    return isinstance(error, httpx.TransportError)


def _get(address: str, max_bytes: int) -> bytes:
    from tenacity import RetryCallState, Retrying, retry_if_exception

    def response_of(state: RetryCallState) -> httpx.Response:
        """A blank one if the server gave none."""
        return getattr(state.outcome and state.outcome.exception(), "response", httpx.Response(0))

    def has_tried_enough(state: RetryCallState) -> bool:
        is_limited = response_of(state).status_code == httpx.codes.TOO_MANY_REQUESTS
        return state.attempt_number >= (_ATTEMPTS_WHEN_LIMITED if is_limited else _ATTEMPTS)

    def pause(state: RetryCallState) -> float:
        asked = seconds_until(response_of(state).headers.get("Retry-After", ""))
        return min(max(2.0**state.attempt_number / 4, asked), _LONGEST_PAUSE_SECONDS)

    retrying = Retrying(retry=retry_if_exception(_may_pass), stop=has_tried_enough, wait=pause, reraise=True)
    return retrying(_get_once, address, max_bytes)


def _get_once(address: str, max_bytes: int) -> bytes:
    content = bytearray()
    with httpx.stream("GET", address, timeout=_TIMEOUT_SECONDS, follow_redirects=True) as response:
        for chunk in response.raise_for_status().iter_bytes():
            content += chunk
            if len(content) > max_bytes:
                break
    return bytes(content)


def seconds_until(retry_after: str) -> float:
    """The wait that a Retry-After header asks for, as seconds or as a date. 0 if it is neither."""
    with suppress(ValueError):
        return max(0.0, float(retry_after))
    with suppress(ValueError, OverflowError):
        date = parsedate_tz(retry_after)
        if date:
            return mktime_tz(date) - time.time()
    return 0.0


# Finds a row's images and opens them.


IMAGE_NAME = re.compile(r"\.(png|jpe?g|jfif|gif|webp|avif|heic|bmp|tiff?|p[bgnp]m|jp2)$", re.IGNORECASE)
_TAG, _QWEN_TAG = "<image>", re.compile("<img>([^<>]*)</img>")
# With a space after it, it may be the subject of a sentence.
_TAG_IN_ITS_PLACE = re.compile(r"\A\s*<image>(?! )|\n<image>\s*\Z")
NAMED_FOR_IMAGES = re.compile("image|img|photo|picture|thumbnail|screenshot", re.IGNORECASE)
# Of PNG and JPEG files.
_STARTS, _STARTS_IN_BASE64 = (b"\x89PNG", b"\xff\xd8\xff"), ("iVBORw0KGgo", "/9j/", "data:image/")
MAX_PIXELS, MAX_IMAGE_BYTES = 80_000_000, 256_000_000
# A processor that scales the shorter side up to its own size makes a vast image of a thin one.
MAX_ASPECT_RATIO = 1000
_LONGEST_NAME = 255


class DeadLinkError(ValueError):
    """An address gives no image."""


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
    indices = [source for source in own if type(source) is int]
    if indices:
        if max(indices) >= len(given) or min(indices) < 0:
            raise RefusedRowError(f"a part has the index {max(indices)}, but the row has {len(given)} images")
        own = [given[source] if type(source) is int else source for source in own]
        given = [image for index, image in enumerate(given) if index not in indices]
    empty = sum(source is None for source in own)
    if empty != len(given):
        raise RefusedRowError(
            f"its turns leave room for {empty} of the row's images, but it has {len(given)}"
        )
    rest = iter(given)
    return (
        [{key: value for key, value in turn.items() if key != "images"} for turn in turns],
        tuple(next(rest) if source is None else source for source in own),
    )


def refuse_missing(turns: Sequence[Message], row: Mapping[Any, Any], is_strict: bool) -> None:
    """Refuses a row with no image whose text stands for one.

    Beside a column for images, LLaVA's tag always does. If `is_strict`, so does that tag in its usual place,
    and Qwen-VL's around a path.
    """
    has_column = any(str(name).strip().lower() in IMAGE_COLUMNS for name in row)
    for text in (turn["content"] for turn in turns if turn["role"] == "user"):
        if (has_column and _TAG in text) or (is_strict and _TAG_IN_ITS_PLACE.search(text)):
            raise RefusedRowError(f"its text has {_TAG}, but its image is missing")
        found = _QWEN_TAG.search(text) if is_strict else None
        if found and (IMAGE_NAME.search(found[1]) or is_address(found[1])):
            raise RefusedRowError(
                f"its text names an image as {found[0]!r:.80}. Put {_TAG} there, and the path in `image`"
            )


def without_images(example: Example) -> Example:
    if not example.images:
        return example
    assert not isinstance(example.prompt, str)
    turns = [{**turn, "content": turn["content"].replace(IMAGE, "")} for turn in example.prompt]
    return replace(example, prompt=turns, images=())


def _plain(source: Any) -> Any:
    """`datasets` gives bytes and a path, OpenAI's format a `url`, and Anthropic's that or `data`."""
    if isinstance(source, Mapping):
        fields = by_plain_name(source)
        if fields.get("type") == "base64" and "data" in fields:
            return f"data:;base64,{fields['data']}"
        return next((fields[key] for key in ("bytes", "path", "url") if fields.get(key)), source)
    return source


def is_address(source: Any) -> bool:
    source = _plain(source)
    return isinstance(source, str) and source.strip().lower().startswith(("http://", "https://"))


def addresses_among(sources: Sequence[Any]) -> set[str]:
    return {_plain(source).strip() for source in sources if is_address(source)}


def content_fingerprint(source: Any, options: ColumnOptions) -> str:
    """As `fingerprint`, but always of the pixels that a model sees. An address is not downloaded for this."""
    # Whoever opens the image next says why it cannot be read.
    with suppress(ValueError):
        source = source if is_address(source) else open_image(source, options)
    return fingerprint(source)


def fingerprint(source: Any) -> str:
    """Returns a checksum of an image's pixels or bytes, or else its path or address."""
    source = _plain(source)
    if hasattr(source, "getpixel") and source.width * source.height > MAX_PIXELS:
        # It will be refused, so it is not decoded.
        return str(source.size)
    data = source.tobytes() if hasattr(source, "tobytes") else source
    return str(zlib.crc32(data)) if isinstance(data, bytes) else str(source)


def check_allowed(source: Any, options: ColumnOptions) -> None:
    if is_address(source) and not options.fetch_images:
        raise RefusedRowError(
            f"its image {_plain(source)!r:.200} is an address. To download such, set fetch_images"
        )


def open_image(source: Any, options: ColumnOptions, refresh: bool = False) -> Any:
    """Returns the image upright, and in RGB on white. With `refresh`, an address is downloaded anew.

    An address that gives no image raises DeadLinkError, which leaves its row out: links die, and that
    is no fault of the data's. Any other image that cannot be read stops the run.
    """
    try:
        from PIL import Image, ImageOps
    except ImportError as error:
        raise ImportError("images need the pillow package: install gold's [vision] extra") from error

    source = _plain(source)
    check_allowed(source, options)
    try:
        if isinstance(source, Image.Image):
            _check_size(source)
            return _in_rgb(ImageOps.exif_transpose(source))
        image = _open_header(io.BytesIO(_read(source, options, refresh)))
        ImageOps.exif_transpose(image, in_place=True)
        return _in_rgb(image)
    # Pillow's decoders and the HTTP client each have their own kinds.
    except Exception as error:
        kind = DeadLinkError if is_address(source) else RefusedRowError
        shown = source[:120] if isinstance(source, bytes | str) else source
        message = f"its image {shown!r:.120} cannot be read: {error!s:.300}"
        if isinstance(error, FileNotFoundError) and not IMAGE_NAME.search(str(source).strip()):
            message += ". If that column holds no pictures, give it another name"
        raise kind(message) from None


def is_safe_to_decode(encoded: Mapping[str, Any]) -> bool:
    """Whether an image of `datasets`, as bytes and a path, is within the limits by its header."""
    try:
        with _open_header(io.BytesIO(encoded["bytes"]) if encoded["bytes"] else encoded["path"]):
            return True
    except ValueError:
        return False
    except OSError:
        # It may be in an archive or on the hub, where only `datasets` finds it.
        return True


def _open_header(file: Any) -> Any:
    """Returns an image of a size within the limits, whose pixels are not decoded yet."""
    from PIL import Image

    try:
        with warnings.catch_warnings():
            # Pillow's own limits lie above gold's.
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)
            image = Image.open(file)
    except Image.DecompressionBombError:
        raise ValueError(f"it has more than the limit of {MAX_PIXELS:,} pixels. Scale it down") from None
    _check_size(image)
    return image


def _check_size(image: Any) -> None:
    size = f"{image.width:,} x {image.height:,}"
    if image.width * image.height > MAX_PIXELS:
        raise ValueError(f"at {size}, it has more than the limit of {MAX_PIXELS:,} pixels. Scale it down")
    if max(image.size) > MAX_ASPECT_RATIO * min(image.size):
        raise ValueError(
            f"at {size}, one side is more than the limit of {MAX_ASPECT_RATIO:,} times the other"
        )


def _in_rgb(image: Any) -> Any:
    from PIL import Image

    if image.mode.startswith(("I", "F")):
        image = _in_eight_bits(image)
    if image.mode == "La":
        image = image.convert("LA")
    if not (image.mode.endswith(("A", "a")) or image.mode == "P" or "transparency" in image.info):
        return image.convert("RGB")
    # What is transparent is usually black beneath, which would hide dark lines.
    white, image = Image.new("RGB", image.size, "white"), image.convert("RGBA")
    white.paste(image, mask=image)
    return white


def _in_eight_bits(image: Any) -> Any:
    """Returns a grey image of 16 or 32 bits in 8. Pillow would turn every value above 255 white."""
    from PIL import Image

    values = np.nan_to_num(np.array(image, np.float32), copy=False, posinf=0, neginf=0)
    is_clear = values == image.info["transparency"] if "transparency" in image.info else None
    darkest, brightest = float(values.min()), float(values.max())
    # Only 16-bit modes say what white is. For the others it is the first usual value that fits.
    usual = {"F": (1, 255, 65535), "I": (255, 65535)}.get(image.mode, (65535,))
    white = next((value for value in usual if brightest <= value), brightest)
    black = 0.0
    if darkest < 0:
        black, white = darkest, max(brightest, 0.0)
    values -= black
    values *= 255 / (white - black)
    if is_clear is not None:
        values[is_clear] = 255
    return Image.fromarray(values.round(out=values).astype(np.uint8))


def _read(source: Any, options: ColumnOptions, refresh: bool) -> bytes:
    """Returns the bytes of an image's file."""
    if isinstance(source, bytes):
        return source
    if not isinstance(source, str | Path):
        raise TypeError("it is no PIL image, path, bytes or URL")
    name = str(source).strip()
    if name.startswith("data:"):
        return base64.b64decode(name.partition(",")[2])
    if is_address(name):
        content = download(name, MAX_IMAGE_BYTES, refresh)
        _check_file_size(len(content))
        return content
    if name.startswith("file://"):
        name = url2pathname(urlsplit(name).path)
    elif len(name) > _LONGEST_NAME and "." not in name:
        raise ValueError("it is too long for a path. If it is base64, put 'data:;base64,' before it")
    path = Path(options.image_folder or "").expanduser() / Path(name).expanduser()
    _check_file_size(path.stat().st_size)
    return path.read_bytes()


def _check_file_size(size: int) -> None:
    if size > MAX_IMAGE_BYTES:
        raise ValueError(f"its file is larger than the limit of {MAX_IMAGE_BYTES // 10**6} MB")


def unread_image_columns(example: Example) -> list[str]:
    """Of a row without images, those that look as if they held some."""

    def is_image(column: str, value: object) -> bool:
        value = _plain(value[0] if isinstance(value, list) and value else value)
        if is_address(value) and NAMED_FOR_IMAGES.search(column):
            return True
        if isinstance(value, str):
            name = value.partition("?")[0] if is_address(value) else value
            return bool(IMAGE_NAME.search(name[-8:])) or value.startswith(_STARTS_IN_BASE64)
        return hasattr(value, "getpixel") or (isinstance(value, bytes) and value.startswith(_STARTS))

    unread = (name for name in example.row if str(name).strip().lower() not in example.columns)
    return [] if example.images else [str(name) for name in unread if is_image(str(name), example.row[name])]
