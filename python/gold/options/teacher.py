"""The options that say where the teacher is."""

from dataclasses import dataclass

from gold.options.fields import option, refuse_without, require_positive
from gold.options.vllm import is_http_url

SERVED_TOP_K = 20
"""The most that a stock vLLM or OpenAI's API gives."""


@dataclass
class ServerOptions:
    teacher_model_server_url: str | None = option(
        None, "A `vllm serve` that runs the teacher, such as http://host:8000.", kw_only=True
    )
    teacher_server_timeout: float = option(
        240.0, "Seconds to wait for that server's answer, retries included.", kw_only=True
    )

    def check_server_options(self) -> None:
        if (url := self.teacher_model_server_url) is None:
            refuse_without(self, "teacher_model_server_url", ["teacher_server_timeout"])
            return
        require_positive(self, "teacher_server_timeout")
        if "@" in url or "?" in url:
            raise ValueError(
                "teacher_model_server_url must hold no login or query: put its key in VLLM_API_KEY"
            )
        if not is_http_url(url):
            raise ValueError(f"teacher_model_server_url must look like http://host:8000, got {url!r}")

    @property
    def teacher_server_root(self) -> str:
        return (self.teacher_model_server_url or "").rstrip("/").removesuffix("/v1")
