"""JSON requests to a vLLM server, each with a deadline."""

import json
import os
import time
from collections.abc import Callable, Sequence
from functools import partial
from http import HTTPStatus
from typing import Any

import httpx

from gold.models.collectives import in_threads

_PAUSE_SECONDS = 0.25
_PASSING_FAULTS = (HTTPStatus.BAD_GATEWAY, HTTPStatus.SERVICE_UNAVAILABLE, HTTPStatus.GATEWAY_TIMEOUT)
_MISSING = {
    "/health": "does not look like vLLM: the address must be the server's root, without /v1",
    "/server_info": "is not in dev mode, so it takes no weights: restart it with VLLM_SERVER_DEV_MODE=1",
    "/weight_info": "is too old to say which weights it holds: gold needs vLLM 0.35 or later",
}


class RefusedError(OSError):
    """The server answered with an error."""


class Client:
    def __init__(self, url: str, timeout: float) -> None:
        self.name = f"the vLLM server at {url}"
        self._timeout, key = timeout, os.environ.get("VLLM_API_KEY")
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        # No connection is kept, since the server may restart, and no proxy is to see the key.
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        self._session = httpx.Client(
            base_url=url, headers=headers, timeout=timeout, limits=limits, trust_env=False
        )
        self.local_address = ""
        """This machine's address on the route to the server, once a request has been made."""

    def get(self, path: str) -> Any:
        return self.wait_for([partial(self._retrying, "GET", path, None)], path)[0]

    def post(self, path: str, body: Any = None) -> Any:
        return self.post_all(path, [body or {}])[0]

    def post_all(self, path: str, bodies: Sequence[Any]) -> list[Any]:
        """Sends them at the same time, so that the server can batch them."""
        return self.wait_for([partial(self._retrying, "POST", path, body) for body in bodies], path)

    def post_once(self, path: str, body: Any, meanwhile: Callable[[], Any] = lambda: None) -> Any:
        """For a request that must not be repeated. Returns the result of `meanwhile`."""
        return self.wait_for([partial(self._request, "POST", path, body), meanwhile], path)[1]

    def wait_for(self, jobs: Sequence[Callable[[], Any]], path: str) -> list[Any]:
        # The extra moment lets a request that timed out by itself say why.
        return in_threads(jobs, self._timeout + 2 * _PAUSE_SECONDS, self._too_slow(path))

    def _retrying(self, method: str, path: str, body: Any) -> Any:
        deadline = time.monotonic() + self._timeout
        while True:
            try:
                return self._request(method, path, body)
            except ConnectionError as error:
                if time.monotonic() >= deadline:
                    raise ConnectionError(
                        f"{error}, still after vllm_server_timeout={self._timeout:g} s. Is it running?"
                    ) from error
            time.sleep(_PAUSE_SECONDS)

    def _request(self, method: str, path: str, body: Any) -> Any:
        try:
            with self._session.stream(method, path, json=body) as response:
                self.local_address = response.extensions["network_stream"].get_extra_info("client_addr")[0]
                response.read()
        except httpx.TimeoutException as error:
            raise TimeoutError(self._too_slow(path)) from error
        except httpx.RequestError as error:
            raise ConnectionError(f"cannot reach {self.name} ({error})") from error
        return self._parsed(path.partition("?")[0], response.status_code, response.text)

    def _parsed(self, path: str, status: int, text: str) -> Any:
        answer = f"{self.name} answered {path} with status {status}: {' '.join(text.split())[:500]}"
        if status in _PASSING_FAULTS:
            raise ConnectionError(answer)
        if status == HTTPStatus.NOT_FOUND and path in _MISSING:
            raise RefusedError(f"{self.name} {_MISSING[path]}")
        if status == HTTPStatus.UNAUTHORIZED:
            raise RefusedError(f"{self.name} wants its API key: set VLLM_API_KEY")
        if status != HTTPStatus.OK:
            raise RefusedError(answer)
        try:
            return json.loads(text or "null")
        except json.JSONDecodeError:
            raise RefusedError(f"{answer}, which is not JSON") from None

    def _too_slow(self, path: str) -> str:
        return f"{self.name} did not answer {path} within vllm_server_timeout={self._timeout:g} s"
