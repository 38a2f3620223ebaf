"""JSON requests to a server, each with a deadline."""

import json
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from http import HTTPStatus
from typing import Any

import httpx

from gold.models.collectives import in_threads

_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.25, 8.0
_PASSING_FAULTS = (
    *(HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.BAD_GATEWAY),
    *(HTTPStatus.SERVICE_UNAVAILABLE, HTTPStatus.GATEWAY_TIMEOUT),
)
_MISSING = {
    "/health": "does not look like vLLM: the address must be the server's root, without /v1",
    "/server_info": "is not in dev mode, so it takes no weights: restart it with VLLM_SERVER_DEV_MODE=1",
    "/weight_info": "is too old to say which weights it holds: gold needs vLLM 0.35 or later",
}

Read = Callable[[Any], Any]
Parse = Callable[[bytes], Any]


class RefusedError(OSError):
    """The server answered with an error."""

    status: int | None = None


class UnauthorizedError(RefusedError):
    pass


class _BusyError(ConnectionError):
    retry_after = 0.0


class Client:
    """To the student's server."""

    title, timeout_option, passing_faults = "the vLLM server", "vllm_server_timeout", set(_PASSING_FAULTS)

    def __init__(self, url: str, timeout: float, key_variable: str = "VLLM_API_KEY") -> None:
        self.name, self._timeout, self._key_variable = f"{self.title} at {url}", timeout, key_variable
        self._key = key = os.environ.get(key_variable, "").strip()
        if not (key.isascii() and key.isprintable()):
            raise ValueError(f"{key_variable} holds characters that no API key has")
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        # No connection is kept, since the server may restart, and no proxy is to see the key.
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        self._session = httpx.Client(
            base_url=url, headers=headers, timeout=timeout, limits=limits, trust_env=url.startswith("https")
        )
        self.local_address = ""
        """This machine's address on the route to the server, once a request has been made."""

    def get(self, path: str) -> Any:
        return self.wait_for([partial(self._retrying, "GET", path, None)], path)[0]

    def post(self, path: str, body: Any = None) -> Any:
        return self.post_all(path, [body or {}])[0]

    def post_all(
        self, path: str, bodies: Sequence[Any], read: Read | None = None, parse: Parse = json.loads
    ) -> list[Any]:
        """Sends them together, so that the server can batch them. A ConnectionError in `read` repeats one."""
        return self.wait_for(
            [partial(self._retrying, "POST", path, body, read, parse) for body in bodies], path
        )

    def post_once(self, path: str, body: Any, meanwhile: Callable[[], Any] = lambda: None) -> Any:
        """For a request that must not be repeated. Returns the result of `meanwhile`."""
        return self.wait_for([partial(self._request, "POST", path, body), meanwhile], path)[1]

    def wait_for(self, jobs: Sequence[Callable[[], Any]], path: str) -> list[Any]:
        # The extra moment lets a request that timed out by itself say why.
        return in_threads(jobs, self._timeout + 2 * _PAUSE_SECONDS, self._too_slow(path))

    def _retrying(
        self, method: str, path: str, body: Any, read: Read | None = None, parse: Parse = json.loads
    ) -> Any:
        deadline, pause = time.monotonic() + self._timeout, _PAUSE_SECONDS
        while True:
            try:
                answer = self._request(method, path, body, parse)
                return read(answer) if read else answer
            except ConnectionError as error:
                if (left := deadline - time.monotonic()) <= 0:
                    advice = "" if isinstance(error, _BusyError) else ". Is it running?"
                    raise ConnectionError(
                        f"{error}, still after {self.timeout_option}={self._timeout:g} s{advice}"
                    ) from error
                time.sleep(min(max(pause, getattr(error, "retry_after", 0)), left))
            pause = min(pause * 1.5, _LONGEST_PAUSE_SECONDS)

    def _request(self, method: str, path: str, body: Any, parse: Parse = json.loads) -> Any:
        try:
            with self._session.stream(method, path, json=body) as response:
                self.local_address = response.extensions["network_stream"].get_extra_info("client_addr")[0]
                response.read()
        except httpx.TimeoutException as error:
            raise TimeoutError(self._too_slow(path)) from error
        except httpx.RequestError as error:
            raise ConnectionError(f"cannot reach {self.name} ({error})") from error
        return self._parsed(path.partition("?")[0], response, parse)

    def _parsed(self, path: str, response: httpx.Response, parse: Parse) -> Any:
        if (status := response.status_code) == HTTPStatus.OK:
            with suppress(ValueError):
                return parse(response.content or b"null")
        # Some servers quote the request's headers.
        text = response.text.replace(self._key, "***") if self._key else response.text
        answer = f"{self.name} answered {path} with status {status}: {_shown(text)}"
        if status in self.passing_faults:
            busy = _BusyError(answer)
            busy.retry_after = (
                int(wait) if (wait := response.headers.get("Retry-After", "")).isdecimal() else 0
            )
            raise busy
        if status == HTTPStatus.NOT_FOUND and path in _MISSING:
            raise RefusedError(f"{self.name} {_MISSING[path]}")
        if status == HTTPStatus.UNAUTHORIZED:
            wish = "refuses the key in" if self._key else "wants its API key: set"
            raise UnauthorizedError(f"{self.name} {wish} {self._key_variable}")
        refusal = RefusedError(answer + ", which is not JSON" * (status == HTTPStatus.OK))
        refusal.status = status
        raise refusal

    def _too_slow(self, path: str) -> str:
        return f"{self.name} did not answer {path} within {self.timeout_option}={self._timeout:g} s"


class TeacherClient(Client):
    """Its requests change nothing, so even those that a dying engine fails can be repeated."""

    title, timeout_option = "the teacher's server", "teacher_server_timeout"
    passing_faults = Client.passing_faults | {HTTPStatus.INTERNAL_SERVER_ERROR}

    def finished(self, choice: dict[str, Any]) -> dict[str, Any]:
        self.check_finish(choice.get("finish_reason"))
        return choice

    def check_finish(self, reason: str | None) -> None:
        """A server that shuts down answers with the requests that it has broken off."""
        if reason in ("abort", "error"):
            raise ConnectionError(f"{self.name} breaks off its requests")

    @contextmanager
    def expecting(self, api: str) -> Iterator[None]:
        try:
            yield
        except (LookupError, TypeError, AttributeError) as error:
            raise ValueError(f"{self.name} does not answer as {api} does ({error!r:.200})") from error


def _shown(text: str) -> str:
    return "".join(filter(str.isprintable, " ".join(text.split())[:500]))
