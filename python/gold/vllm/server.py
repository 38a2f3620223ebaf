"""Samples the student from `vllm serve`, if that can take its weights. Only the main process talks to it."""

import re
import uuid
import warnings
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future
from itertools import chain
from typing import Any, NamedTuple

import torch
from accelerate import Accelerator
from accelerate.utils import gather_object
from torch import nn
from transformers import AutoConfig, GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase

from gold.generation.base import Generations, StudentCopy
from gold.models.collectives import in_background, on_all_processes, on_main_process
from gold.options.fields import changed
from gold.vllm import transfer
from gold.vllm.client import STUDENTS_LABEL, Client
from gold.vllm.sampling import (
    SamplingRequest,
    completion_scores,
    is_sync_due,
    sampling_requests,
    scoring_request,
)
from gold.vllm.weights import WeightExporter

# Finds out what a server runs, and refuses one that cannot take the student's weights.


_ARCHITECTURE = (
    *("model_type", "intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim"),
    *("hidden_act", "rope_parameters", "sliding_window", "layer_types", "attention_bias", "mlp_bias"),
    *("num_experts", "num_local_experts", "num_experts_per_tok", "quantization_config"),
    *("rms_norm_eps", "layer_norm_eps", "layer_norm_epsilon", "logit_scale", "logits_scaling"),
    *("attn_logit_softcapping", "final_logit_softcapping"),
)
_PROBE = "Hugging Face distils 204 apples.\n"


class Served(NamedTuple):
    config: dict[str, Any]
    """vLLM's whole configuration."""
    has_own_head: bool

    @property
    def context(self) -> int:
        return self.config["model_config"]["max_model_len"]

    @property
    def dtype(self) -> torch.dtype:
        return getattr(torch, self.config["model_config"]["dtype"].removeprefix("torch."))

    @property
    def logprobs_mode(self) -> str:
        return self.config["model_config"]["logprobs_mode"]


def inspect_server(client: Client, checkpoint: WeightExporter) -> Served:
    """Waits for the server to start. It is only read from, so a refusal leaves it as it was."""
    client.get("/health")
    config = client.get("/server_info?config_format=json")["vllm_config"]
    client.get("/weight_info")
    names = list(client.post("/weight_checker", {"action": "checksum"})["checksums"])
    layout = client.post("/collective_rpc", {"method": "get_model_inspection"})["results"][0]
    served = Served(config, has_own_head=any(re.search(r"\b(lm_head|embed_out)\.", name) for name in names))
    student, model = checkpoint.config.get_text_config(), config["model_config"]
    found = {
        "vocab_size": set(map(int, re.findall(r"\borg_vocab_size=(\d+)", layout))),
        "num_hidden_layers": _depths(names),
    }
    differences = [
        f"its {name} is {max(sizes)}, and the student's is {getattr(student, name)}"
        for name, sizes in found.items()
        if sizes and hasattr(student, name) and getattr(student, name) not in sizes
    ]
    widths = set(map(int, re.findall(r"\bembedding_dim=(\d+)", layout)))
    if widths and checkpoint.embedding_width not in widths:
        differences.append(f"its embeddings are {max(widths)} wide, not {checkpoint.embedding_width}")
    differences = differences or _config_differences(model, student)
    if differences:
        raise ValueError(
            f"{client.name} serves another model, {model['model']!r}: {differences[0]}. Serve the student"
        )
    if not (checkpoint.is_tied or served.has_own_head):
        raise ValueError(
            f"{client.name} ties the head to the embeddings, but the student trains them apart. Serve a "
            "copy of the model that was saved untied, or use vllm_mode='colocate'"
        )
    if not served.logprobs_mode.endswith("_logprobs"):
        raise ValueError(f"{client.name} returns logits: restart it without --logprobs-mode")
    if served.dtype != torch.float32 and "head_dtype" not in (model["hf_overrides"] or {}):
        warnings.warn(
            f"{client.name} rounds its logits to half precision, which spoils the samples of some models. "
            """Start it with --hf-overrides '{"head_dtype": "float32"}\'""",
            stacklevel=2,
        )
    return served


def check_tokenizer(client: Client, tokenizer: PreTrainedTokenizerBase) -> None:
    """The server spells tokens with its own tokenizer when it follows a pattern."""
    served = client.post("/tokenize", {"prompt": _PROBE, "add_special_tokens": False})["tokens"]
    if served != tokenizer(_PROBE, add_special_tokens=False)["input_ids"]:
        raise ValueError(
            f"vllm_structured_outputs_regex needs the student's tokenizer, but {client.name} has another"
        )


def _depths(names: list[str]) -> set[int]:
    """The length of each stack of layers."""
    stacks = defaultdict(set)
    for name in names:
        match = re.match(r"(\D*)\.(\d+)\.", name.rpartition(":")[2])
        if match:
            stacks[match[1]].add(match[2])
    return set(map(len, stacks.values()))


def _config_differences(model: dict[str, Any], student: PreTrainedModel) -> list[str]:
    """A server does not publish its model's config, but this machine usually has a copy."""
    try:
        config = AutoConfig.from_pretrained(
            model["hf_config_path"] or model["model"],
            revision=model["revision"],
            local_files_only=True,
            trust_remote_code=False,
        ).get_text_config()
    except (OSError, ValueError):
        return []
    overrides = model["hf_overrides"] if isinstance(model["hf_overrides"], dict) else {}
    pairs = {
        name: (overrides.get(name, getattr(config, name, None)), getattr(student, name, None))
        for name in _ARCHITECTURE
    }
    return [
        f"its {name} is {served!r}, and the student's is {own!r}"
        for name, (served, own) in pairs.items()
        if served != own
    ]


# Sampling from `vllm serve`. Only the main process talks to it.


_ATTEMPTS = 3


class ServerEngine(StudentCopy):
    """Labels the weights that it sends, and accepts only samples that carry that label."""

    def __init__(
        self,
        student: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        args: Any,
        accelerator: Accelerator,
    ) -> None:
        self._args, self._accelerator, self._tokenizer = args, accelerator, tokenizer
        self._checkpoint = WeightExporter(student)
        self._client = Client(args.vllm_server_url, args.vllm_server_timeout)
        self._transfer: transfer.FolderTransfer | transfer.NCCLTransfer | None = None
        self._student = student
        self._label = ""
        self._served = on_main_process(self._connect)

    @property
    def context(self) -> int:
        return self._served.context

    def generate(self, prompts: list[list[int]], config: GenerationConfig) -> Generations:
        return self.submit(prompts, config)()

    def submit(self, prompts: list[list[int]], config: GenerationConfig) -> Callable[[], Generations]:
        """Starts sampling. All processes call the result together, and before they submit again."""
        student, step = self._student, self._step
        regex, context = self._args.vllm_structured_outputs_regex, self.context
        shares = gather_object([on_all_processes(lambda: sampling_requests(prompts, config, regex, context))])
        requests = list(chain.from_iterable(shares))
        first = sum(map(len, shares[: self._accelerator.process_index]))
        own, started = slice(first, first + len(prompts)), self._start(requests, student, step)

        def finish() -> Generations:
            for attempt in range(_ATTEMPTS):
                sampling = self._start(requests, student, step) if attempt else started
                result = on_main_process(sampling.result)
                if result is not None:
                    return Generations(result[0][own], result[1][own])
                self.forget_weights()
            raise ConnectionError(
                f"{self._client.name} lost the student's weights {_ATTEMPTS} times in one step. "
                "It keeps restarting, or another run uses it too"
            )

        return finish

    def _start(self, requests: list[SamplingRequest], student: nn.Module, step: int) -> Future[Any]:
        if not on_main_process(self._has_label):
            self.forget_weights()
            self._served = on_main_process(self._reconnect)
        if is_sync_due(step, self._synced_step, self._args.vllm_sync_frequency):
            self.forget_weights()
            on_all_processes(lambda: self._send_weights(student))
            self._synced_step = step
        return in_background(lambda: self._complete(requests) if self._accelerator.is_main_process else None)

    def _connect(self) -> Served:
        # With no launcher, the accelerator's device has no index, which NCCL needs.
        args, client, device = self._args, self._client, self._args.device
        try:
            served = inspect_server(client, self._checkpoint)
        except (KeyError, TypeError) as error:
            raise ValueError(f"{client.name} does not answer as vLLM 0.35 does ({error!r})") from error
        if args.vllm_structured_outputs_regex:
            check_tokenizer(client, self._tokenizer)
        uses_nccl = transfer.can_use_nccl(served.config, device)
        if not uses_nccl and changed(args, ["vllm_group_port"]):
            raise ValueError(
                "vllm_group_port does nothing, since the weights go through a folder. NCCL needs CUDA and "
                "vllm on both sides, and a server with --weight-transfer-config"
            )
        self._relabel()
        self._transfer = (
            transfer.NCCLTransfer(client, args.vllm_group_port, device)
            if uses_nccl
            else transfer.FolderTransfer(client, args.output_dir)
        )
        return served

    def _reconnect(self) -> Served:
        warnings.warn(
            f"{self._client.name} was restarted or given other weights; sending the student's again",
            stacklevel=2,
        )
        self._disconnect()
        return self._connect()

    def _disconnect(self) -> None:
        if self._transfer is not None:
            self._transfer.close()
        self._transfer = None

    def _has_label(self) -> bool:
        return (
            self._transfer is not None and self._client.get("/weight_info")["weight_version"] == self._label
        )

    def _relabel(self) -> None:
        """A restart or another run replaces the label."""
        self._label = STUDENTS_LABEL + uuid.uuid4().hex
        self._client.post("/update_weight_version", {"new_version": self._label})

    def _send_weights(self, student: nn.Module) -> None:
        client, served = self._client, self._served
        with self._checkpoint.weights(student, served.dtype, served.has_own_head) as weights:
            if self._transfer is None:
                # The other processes only join the gathers.
                return
            try:
                # Labelling afterwards would hide a restart in between.
                self._relabel()
                # A paused server lends its cache's memory to the update, and never runs half of one.
                client.post("/pause")
                self._transfer.send(weights)
            except Exception:
                self._disconnect()
                raise
        client.post("/resume")
        if not client.post("/reset_prefix_cache")["success"]:
            raise OSError(
                f"{client.name} could not reset its prefix cache, so it would sample with the old weights. "
                "Does something else use it?"
            )

    def _complete(self, requests: list[SamplingRequest]) -> tuple[list[list[int]], list[list[float]]] | None:
        """The ids and their log-probabilities, or None if any were not made by the weights last sent."""
        choices = self._choices(requests)
        if choices is None:
            return None
        ids = [choice["token_ids"] for choice in choices]
        if self._served.logprobs_mode == "raw_logprobs" and not self._args.vllm_structured_outputs_regex:
            return ids, [choice["logprobs"]["token_logprobs"] for choice in choices]
        rows = [(request.prompt, completion) for request, completion in zip(requests, ids, strict=True)]
        choices = self._choices([scoring_request(*row, self._served.context) for row in rows])
        if choices is None:
            return None
        return ids, [
            completion_scores(_scores(choice["prompt_logprobs"][len(prompt) :], completion), completion)
            for choice, (prompt, completion) in zip(choices, rows, strict=True)
        ]

    def _choices(self, requests: list[SamplingRequest]) -> list[dict[str, Any]] | None:
        # A request has one seed, so each prompt needs its own.
        returned = {"return_token_ids": True, "return_weight_versions": True}
        bodies = [{"prompt": request.prompt, **request.settings, **returned} for request in requests]
        choices = [answer["choices"][0] for answer in self._client.post_all("/v1/completions", bodies)]
        for choice in choices:
            labels = {span["version"] for span in choice.get("weight_versions") or ()}
            if labels != {self._label} or choice["finish_reason"] not in ("stop", "length"):
                return None
        return choices


def _scores(candidates: list[dict[str, Any]], ids: list[int]) -> list[float]:
    return [position[str(id)]["logprob"] for position, id in zip(candidates, ids, strict=False)]
