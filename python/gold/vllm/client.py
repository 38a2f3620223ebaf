"""JSON requests to a server, each with a deadline, and repeated while the server's fault may pass."""

import json
import os
import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from http import HTTPStatus
from typing import TYPE_CHECKING, Any

import httpx

from gold.data.images import seconds_until
from gold.models.collectives import in_threads
from gold.options.credentials import key_variable_for

if TYPE_CHECKING:
    from tenacity import RetryCallState

STUDENTS_LABEL = "gold-"
"""Begins the version of the weights that a run sends to a server."""
_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.25, 8.0
_PASSING_FAULTS = frozenset([408, 429, 502, 503, 504])
# Beside HTTP's own, 520 to 524 are a proxy's that cannot reach the server, and 529 is "overloaded".
_TEACHERS_PASSING_FAULTS = _PASSING_FAULTS | {409, 500, 520, 521, 522, 523, 524, 529}
_BROKEN_OFF = (
    *("abort", "aborted", "cancelled", "canceled", "error", "failed", "interrupted", "timeout"),
    *("insufficient_system_resource", "network_error"),
)
# Hosted APIs report an empty account under 400, 403 and 429 as well as 402.
_NO_CREDIT = re.compile(r"credit balance|insufficient[ _](balance|credit|funds|quota)", re.IGNORECASE)
# Some versions of llama.cpp answer a prompt that is too long with 500.
_TOO_LONG = "exceed_context_size_error"
_LONGEST_ERROR_BYTES = 2**16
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


class AccountError(RefusedError):
    """The server refuses the key, or the account has no credit, so no other request would fare better."""


class _BusyError(ConnectionError):
    retry_after = 0.0


class Client:
    """Talks to the student's server."""

    title, timeout_option, passing_faults = "the vLLM server", "vllm_server_timeout", _PASSING_FAULTS

    def __init__(self, url: str, timeout: float, key_variable: str | None = None) -> None:
        """`key_variable` is the environment variable with the key. By default it is the one for `url`."""
        self.name, self._timeout = f"{self.title} at {url}", timeout
        self._key_variable = key_variable or key_variable_for(url)
        self._key = key = os.environ.get(self._key_variable, "").strip()
        if not (key.isascii() and key.isprintable()):
            raise ValueError(f"{self._key_variable} holds characters that no API key has")
        self._session = httpx.Client(
            base_url=url,
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=timeout,
            # No connection is kept, since the server may restart.
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
            # Neither a proxy nor the target of a redirect is to see the key or the rows.
            trust_env=url.startswith("https"),
            follow_redirects=False,
        )
        self.local_address = ""
        """This machine's address on the route to the server, once a request has been made."""
        self.retries = 0
        """Grows whenever a request is repeated, after which the server may be another one."""
        self.most_bytes: int | None = None
        """The size past which an answer is refused."""

    def get(self, path: str) -> Any:
        return self.wait_for([partial(self.request, "GET", path, None)], path)[0]

    def has_had_a_student(self) -> bool:
        """Whether a run has taken the server for its sampler. Only one in dev mode can have been, or say."""
        with suppress(OSError, LookupError, TypeError):
            return str(self._send("GET", "/weight_info", None)["weight_version"]).startswith(STUDENTS_LABEL)
        return False

    def post(self, path: str, body: object = None) -> Any:
        return self.post_all(path, [body or {}])[0]

    def post_all(
        self, path: str, bodies: Sequence[Any], read: Read | None = None, parse: Parse = json.loads
    ) -> list[Any]:
        """Sends `bodies` together, so that the server can batch them. The first failure ends them all."""
        requests = [partial(self.request, "POST", path, body, read, parse) for body in bodies]
        return self.wait_for(requests, path)

    def post_once(self, path: str, body: object, meanwhile: Callable[[], Any] = lambda: None) -> Any:
        """For a request that must not be repeated. Returns the result of `meanwhile`."""
        return self.wait_for([partial(self._send, "POST", path, body), meanwhile], path)[1]

    def wait_for(self, jobs: Sequence[Callable[[], Any]], path: str) -> list[Any]:
        # The extra moment lets a request that timed out by itself say why.
        return in_threads(jobs, self._timeout + 2 * _PAUSE_SECONDS, self._too_slow(path))

    def request(
        self, method: str, path: str, body: object, read: Read | None = None, parse: Parse = json.loads
    ) -> Any:
        """Returns `read` of the answer. A ConnectionError, also from `read`, repeats the request.

        No attempt begins after the timeout, but one that has begun gets the whole timeout.
        """
        # Training without a server must work without it, as on a machine that only checks its GPU.
        import tenacity

        def attempt() -> Any:
            answer = self._send(method, path, body, parse)
            return read(answer) if read else answer

        backoff = tenacity.wait_exponential(_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS, exp_base=1.5)
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(ConnectionError),
            stop=tenacity.stop_after_delay(self._timeout),
            wait=partial(self._pause, backoff),
            before_sleep=self._count_retry,
            reraise=True,
        )
        try:
            return retrying(attempt)
        except ConnectionError as error:
            advice = "" if isinstance(error, _BusyError) else ". Is it running?"
            raise ConnectionError(
                f"{error}, still after {self.timeout_option}={self._timeout:g} s{advice}"
            ) from error

    def _pause(self, backoff: Callable[[Any], float], state: "RetryCallState") -> float:
        assert state.outcome is not None
        wanted = getattr(state.outcome.exception(), "retry_after", 0.0)
        left = self._timeout - (state.seconds_since_start or 0.0)
        return max(min(max(backoff(state), wanted), left), 0.0)

    def _count_retry(self, _: "RetryCallState") -> None:
        self.retries += 1

    def _send(self, method: str, path: str, body: object, parse: Parse = json.loads) -> Any:
        try:
            with self._session.stream(method, path, json=body) as response:
                self.local_address = response.extensions["network_stream"].get_extra_info("client_addr")[0]
                content = self._read(path, response)
        except httpx.TimeoutException as error:
            raise TimeoutError(self._too_slow(path)) from error
        except httpx.RequestError as error:
            raise ConnectionError(f"cannot reach {self.name} ({self.shown(str(error))})") from error
        status = self._status(response.status_code, content)
        if status == HTTPStatus.OK:
            with suppress(ValueError, RecursionError):
                return parse(content or b"null")
        raise self._error(path.partition("?")[0], status, response.headers, content, body)

    def _read(self, path: str, response: httpx.Response) -> bytes:
        # httpx times each read alone, and a busy server may send blank lines for as long as it likes.
        deadline, pieces, size = time.monotonic() + self._timeout, [], 0
        for piece in response.iter_bytes():
            pieces.append(piece)
            size += len(piece)
            if time.monotonic() > deadline:
                raise TimeoutError(self._too_slow(path))
            if self.most_bytes is not None and size > self.most_bytes:
                raise RefusedError(f"{self.name} answered {path} with more than {self.most_bytes:,} bytes")
        return b"".join(pieces)

    def _status(self, status: int, content: bytes) -> int:
        """The status that an answer is treated by."""
        return status

    def _error(self, path: str, status: int, headers: httpx.Headers, content: bytes, body: object) -> OSError:
        text = content[:_LONGEST_ERROR_BYTES].decode(errors="replace")
        answer = f"{self.name} answered {path} with status {status}: {self.shown(text)}"
        if status == HTTPStatus.UNAUTHORIZED:
            wish = "refuses the key in" if self._key else "wants its API key: set"
            return AccountError(f"{self.name} {wish} {self._key_variable}")
        # An error may quote a prompt that is about money.
        if status == HTTPStatus.PAYMENT_REQUIRED or (
            _NO_CREDIT.search(text) and not _NO_CREDIT.search(str(body))
        ):
            # OpenRouter says how long to wait where only the requests in flight hold the credit.
            may_pass = "Retry-After" in headers
            if not may_pass:
                return AccountError(answer)
        else:
            may_pass = status in self.passing_faults and _TOO_LONG not in text
        if may_pass:
            busy = _BusyError(answer)
            busy.retry_after = seconds_until(headers.get("Retry-After", ""))
            return busy
        if status == HTTPStatus.NOT_FOUND and path in _MISSING:
            return RefusedError(f"{self.name} {_MISSING[path]}")
        if status == HTTPStatus.OK:
            answer += ", which is not JSON"
        elif httpx.codes.is_redirect(status):
            target = self.shown(headers.get("Location", ""))
            answer += f". gold follows no redirect: if you trust {target!r}, give that address"
        refusal = RefusedError(answer)
        refusal.status = status
        return refusal

    def shown(self, text: str) -> str:
        """A server's words, fit for a message: short, printable, and without the key, which some quote."""
        if self._key:
            text = text.replace(self._key, "***")
        return "".join(filter(str.isprintable, " ".join(text.split())[:500]))

    def _too_slow(self, path: str) -> str:
        return f"{self.name} did not answer {path} within {self.timeout_option}={self._timeout:g} s"


class TeacherClient(Client):
    """Talks to a teacher. Its requests change nothing, so even those that an engine fails can be repeated."""

    title, timeout_option = "the teacher's server", "teacher_server_timeout"
    passing_faults = _TEACHERS_PASSING_FAULTS

    def _status(self, status: int, content: bytes) -> int:
        """A gateway sends 200 before its model has answered, and so has to put a failure in the body."""
        if status != HTTPStatus.OK or len(content) > _LONGEST_ERROR_BYTES:
            return status
        if not content.strip():
            return HTTPStatus.BAD_GATEWAY
        error = None
        if b'"error"' in content:
            with suppress(ValueError, RecursionError, AttributeError):
                answer = json.loads(content)
                error = answer if answer.get("object") == "error" else answer.get("error")
        if not error:
            return status
        code = error.get("code") if isinstance(error, dict) else None
        return code if isinstance(code, int) and httpx.codes.is_error(code) else HTTPStatus.BAD_GATEWAY

    def first_choice(self, answer: dict[str, Any]) -> dict[str, Any]:
        """The choice of an answer to one prompt. One that the server broke off raises ConnectionError."""
        if not answer.get("choices"):
            raise ValueError(f"{self.name} answered with no choices: {self.shown(json.dumps(answer))}")
        choice = answer["choices"][0]
        self.check_finish("error" if choice.get("error") else choice.get("finish_reason"))
        return choice

    def check_finish(self, reason: str | None) -> None:
        """A server that shuts down, or runs short of memory, answers with what it had written by then."""
        if str(reason).lower() in _BROKEN_OFF:
            raise _BusyError(f"{self.name} breaks off its answers, with the finish reason {reason!r}")

    @contextmanager
    def expecting(self, api: str) -> Iterator[None]:
        """Turns the errors of reading an answer of another shape into one that names the server."""
        try:
            yield
        except (LookupError, TypeError, AttributeError) as error:
            cause = self.shown(repr(error))[:200]
            raise ValueError(f"{self.name} does not answer as {api} does ({cause})") from error
