"""Downloads the images that rows give as addresses, and keeps a copy so that no step waits for a server."""

import hashlib
import multiprocessing
import tempfile
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import httpx
import psutil
from huggingface_hub import cached_assets_path

_TIMEOUT_SECONDS = 30.0
_ATTEMPTS, _THREADS = 3, 8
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

    Unless `refresh` is set, a copy that this program has made will do. One from an earlier program never
    does, since the address may hold something else by now.
    """
    copy = cached_assets_path("gold", "images") / hashlib.sha256(address.encode()).hexdigest()
    if not refresh and copy.exists() and copy.stat().st_mtime >= _program_start():
        return copy.read_bytes()
    content = _under_way[address].result() if address in _under_way else _get(address, max_bytes)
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
    from tenacity import Retrying, retry_if_exception, stop_after_attempt, wait_exponential

    retrying = Retrying(
        retry=retry_if_exception(_may_pass),
        stop=stop_after_attempt(_ATTEMPTS),
        wait=wait_exponential(multiplier=0.5),
        reraise=True,
    )
    return retrying(_get_once, address, max_bytes)


def _get_once(address: str, max_bytes: int) -> bytes:
    content = bytearray()
    with httpx.stream("GET", address, timeout=_TIMEOUT_SECONDS, follow_redirects=True) as response:
        for chunk in response.raise_for_status().iter_bytes():
            content += chunk
            if len(content) > max_bytes:
                break
    return bytes(content)
