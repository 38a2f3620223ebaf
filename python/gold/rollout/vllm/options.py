"""The options of vLLM sampling."""

from dataclasses import dataclass, fields
from typing import Any

from gold.options import changed, refused_option


@dataclass
class VLLMOptions:
    use_vllm: bool = refused_option(False)
    vllm_mode: str = refused_option("colocate")
    vllm_server_base_url: str | None = refused_option(None)
    vllm_server_host: str = refused_option("127.0.0.1")
    vllm_server_port: int = refused_option(8001)
    vllm_server_timeout: float = refused_option(240.0)
    vllm_group_port: int = refused_option(51216)
    vllm_gpu_memory_utilization: float = refused_option(0.9)
    vllm_tensor_parallel_size: int = refused_option(1)
    vllm_max_model_length: int | None = refused_option(None)
    vllm_model_impl: str = refused_option("vllm")
    vllm_structured_outputs_regex: str | None = refused_option(None)
    vllm_sync_frequency: int = refused_option(1)
    vllm_enable_sleep_mode: bool = refused_option(False)
    vllm_engine_kwargs: dict[str, Any] | str | None = refused_option(None)

    def check_vllm_options(self) -> None:
        if names := changed(self, [entry.name for entry in fields(VLLMOptions)]):
            raise ValueError(f"{names[0]}={getattr(self, names[0])!r} is not supported: gold has no vLLM back end")
