"""The options of vLLM sampling."""

import json
import warnings
from dataclasses import dataclass, fields
from typing import Annotated, Any
from urllib.parse import urlsplit

from gold.options.fields import (
    Length,
    NonNegativeInt,
    OneOf,
    Port,
    Positive,
    PositiveInt,
    PositiveShare,
    changed,
    option,
    refuse_without,
)

ENGINES = {
    "colocate": "gold.vllm.colocate:ColocatedEngine",
    "server": "gold.vllm.server:ServerEngine",
}
"""For each `vllm_mode`, the `StudentCopy` that samples."""

ENGINE_ARGUMENTS = {
    "vllm_gpu_memory_utilization": "gpu_memory_utilization",
    "vllm_tensor_parallel_size": "tensor_parallel_size",
    "vllm_max_model_length": "max_model_len",
    "vllm_model_impl": "model_impl",
    "vllm_enable_sleep_mode": "enable_sleep_mode",
}
"""The options of a colocated engine, with vLLM's names for them."""

_SERVER_OPTIONS = (
    "vllm_server_base_url",
    "vllm_server_host",
    "vllm_server_port",
    "vllm_server_timeout",
    "vllm_group_port",
)
_RESERVED_ARGUMENTS = {
    **{argument: f"use {name}" for name, argument in ENGINE_ARGUMENTS.items()},
    **dict.fromkeys(
        ["model", "tokenizer", "revision", "load_format"], "the engine is built from the student in memory"
    ),
    **dict.fromkeys(
        ["distributed_executor_backend", "data_parallel_size", "pipeline_parallel_size"],
        "the engine runs in the training processes",
    ),
    "logprobs_mode": "sampler_gap needs raw log-probabilities",
    "seed": "each request is seeded from the run's seed",
}


@dataclass(kw_only=True)
class VLLMOptions:
    use_vllm: bool = option(False, "Sample the student's training completions with vLLM.")
    vllm_mode: Annotated[str, OneOf(*ENGINES)] = option(
        "colocate", "colocate: in the training processes. server: from `vllm serve`."
    )
    vllm_server_base_url: str | None = option(None, "The server's URL, instead of its host and port.")
    vllm_server_host: str = option("127.0.0.1", "The server's host.")
    vllm_server_port: Port = option(8001, "The server's port.")
    vllm_server_timeout: Positive = option(
        240.0, "Seconds to wait for the server to start, and for an answer."
    )
    vllm_group_port: Port = option(51216, "The trainer's port, where the server joins it for NCCL transfers.")
    vllm_gpu_memory_utilization: PositiveShare | None = option(
        None, "A colocated engine's share of the device's memory. Unset: what training can spare."
    )
    vllm_tensor_parallel_size: PositiveInt = option(
        1, "How many training processes share one colocated engine."
    )
    vllm_max_model_length: Length | None = option(
        None, "A colocated engine's context. Unset: fits max_length."
    )
    vllm_model_impl: Annotated[str, OneOf("vllm", "transformers", "auto")] = option(
        "vllm", "A colocated engine's model code: vllm, transformers or auto."
    )
    vllm_structured_outputs_regex: str | None = option(None, "A pattern that vLLM's completions follow.")
    vllm_sync_frequency: PositiveInt = option(1, "Send vLLM the student's weights once in so many steps.")
    vllm_enable_sleep_mode: bool = option(False, "Free a colocated engine's memory while training.")
    vllm_engine_kwargs: dict[str, Any] | str | None = option(None, "More arguments for a colocated vllm.LLM.")
    max_staleness: NonNegativeInt = option(
        0, "How many steps old a sample's weights may be. Above 0, a server samples a step ahead."
    )

    def check_vllm_options(self) -> None:
        if not self.use_vllm:
            refuse_without(self, "use_vllm=True", ["max_staleness"])
            # Scripts for TRL give these always, and turn only use_vllm on and off.
            unused = changed(self, [entry.name for entry in fields(VLLMOptions)])
            if unused:
                warnings.warn(f"use_vllm is off, so nothing reads {', '.join(unused)}", stacklevel=1)
            return
        if 0 < self.max_staleness < self.vllm_sync_frequency:
            raise ValueError(
                f"with vllm_sync_frequency={self.vllm_sync_frequency} samples get that many steps old, "
                f"but max_staleness={self.max_staleness}"
            )
        if self.vllm_structured_outputs_regex == "":
            raise ValueError("vllm_structured_outputs_regex is empty: give a pattern, or leave it unset")
        if self.vllm_mode == "server":
            self._check_server_options()
        elif self.vllm_mode == "colocate":
            self._check_colocate_options()

    @property
    def vllm_server_url(self) -> str:
        host = self.vllm_server_host
        is_bare_ipv6 = host.count(":") > 1 and not host.startswith("[")
        address = f"http://{f'[{host}]' if is_bare_ipv6 else host}:{self.vllm_server_port}"
        return (self.vllm_server_base_url or address).rstrip("/")

    @property
    def vllm_extra_arguments(self) -> dict[str, Any]:
        """`vllm_engine_kwargs`, which a command line gives as JSON."""
        arguments = self.vllm_engine_kwargs or {}
        try:
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        except json.JSONDecodeError as error:
            raise ValueError(f"vllm_engine_kwargs is not valid JSON: {error}") from None
        if not isinstance(arguments, dict):
            raise ValueError(f"vllm_engine_kwargs must be a dict or a JSON object, got {arguments!r}")
        return arguments

    def _check_server_options(self) -> None:
        needed = "vllm_mode='colocate': a server takes its settings from `vllm serve`"
        refuse_without(self, needed, [*ENGINE_ARGUMENTS, "vllm_engine_kwargs"])
        names = changed(self, ["vllm_server_host", "vllm_server_port"])
        if self.vllm_server_base_url and names:
            raise ValueError(f"set either vllm_server_base_url or {names[0]}, not both")
        if "@" in self.vllm_server_url:
            raise ValueError("the vLLM server's address must hold no login: put its key in VLLM_API_KEY")
        if not is_http_url(self.vllm_server_url):
            raise ValueError(
                f"the vLLM server's address must look like http://host:8001, got {self.vllm_server_url!r}: "
                "check vllm_server_base_url or vllm_server_host"
            )

    def _check_colocate_options(self) -> None:
        refuse_without(self, "vllm_mode='server': a colocated engine uses no server", _SERVER_OPTIONS)
        refuse_without(
            self, "vllm_mode='server': a colocated engine takes turns with training", ["max_staleness"]
        )
        if self.vllm_enable_sleep_mode and self.vllm_sync_frequency > 1:
            raise ValueError(
                "vllm_sync_frequency must be 1 with vllm_enable_sleep_mode: "
                "sleeping discards the weights, so every rollout sends them"
            )
        for name in self.vllm_extra_arguments:
            if name in _RESERVED_ARGUMENTS:
                raise ValueError(f"vllm_engine_kwargs cannot set {name}: {_RESERVED_ARGUMENTS[name]}")


def is_http_url(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False
