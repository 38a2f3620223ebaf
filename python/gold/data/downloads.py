"""Downloads the images that rows give as addresses, and keeps a copy so that no step waits for a server."""

import hashlib
import multiprocessing
import tempfile
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from email.utils import mktime_tz, parsedate_tz
from pathlib import Path

import httpx
import psutil
from huggingface_hub import cached_assets_path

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
        with tempfile.NamedTemporaryFile(dir=copy.parent, delete=False) as file:
            file.write(content)
        Path(file.name).replace(copy)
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
        if date := parsedate_tz(retry_after):
            return mktime_tz(date) - time.time()
    return 0.0
