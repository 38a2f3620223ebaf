"""A vLLM engine inside the training processes, and how much of the device it takes."""

import gc
import os
import random
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.utils import gather_object
from torch import nn
from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase

from gold.generation.base import Generations, StudentCopy
from gold.models.collectives import on_all_processes
from gold.models.sharding import asked_sharding
from gold.options.vllm import ENGINE_ARGUMENTS
from gold.patches import cancel_vllm_clean_up, outside_zero
from gold.vllm.sampling import (
    SamplingRequest,
    completion_scores,
    is_sync_due,
    sampling_requests,
    scoring_request,
)
from gold.vllm.weights import WeightExporter

# How much of the device a colocated engine takes, unless the user has said.


# A gradient and Adam's two moments, in float32.
_TRAINING_BYTES_A_WEIGHT = 12
LARGEST_SHARE = 0.9


def spare_share(student: PreTrainedModel, dtype: torch.dtype, args: Any) -> float:
    """Of what training will leave free, activations need about half, unless the engine sleeps meanwhile."""
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(args.device)
    sizes = {weight: getattr(weight, "ds_numel", weight.numel()) for weight in student.parameters()}
    to_come = sum(
        size * (_TRAINING_BYTES_A_WEIGHT * weight.requires_grad + weight.element_size() * weight.is_cpu)
        for weight, size in sizes.items()
    )
    spare = free - to_come / (args.world_size if asked_sharding(args) else 1)
    given = spare * (0.8 if args.vllm_enable_sleep_mode else 0.5)
    needed = sum(sizes.values()) * dtype.itemsize / args.vllm_tensor_parallel_size
    if given <= needed:
        raise ValueError(
            f"vLLM's copy of the student needs {needed / 1e9:.1f} GB, but the device can spare only "
            f"{max(given, 0) / 1e9:.1f} GB beside training. Use vllm_mode='server', a served teacher or "
            "an adapter, or set vllm_gpu_memory_utilization yourself"
        )
    return min(given / total, LARGEST_SHARE)


# A vLLM engine inside the training processes.


_DISCARD_WEIGHTS = 2


class ColocatedEngine(StudentCopy):
    """Each run of `vllm_tensor_parallel_size` consecutive processes shares one engine."""

    def __init__(
        self,
        student: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        args: Any,
        accelerator: Accelerator,
    ) -> None:
        if accelerator.num_processes % args.vllm_tensor_parallel_size:
            raise ValueError(
                f"vllm_tensor_parallel_size={args.vllm_tensor_parallel_size} must divide the number of "
                f"training processes, which is {accelerator.num_processes}"
            )
        self._args, self._process = args, accelerator.process_index
        self._checkpoint = WeightExporter(student)
        self._student = student
        # The student may have no folder, or one that no longer describes it.
        self._folder = tempfile.TemporaryDirectory(prefix="gold-vllm-")
        # Some models' logits lie too far from zero for half precision.
        self._checkpoint.config.head_dtype = "float32"
        self._checkpoint.config.save_pretrained(self._folder.name)
        tokenizer.save_pretrained(self._folder.name)
        with _keeping_global_state(args.device), outside_zero():
            self._vllm = on_all_processes(_import_vllm)
            self._llm = on_all_processes(lambda: self._start(student, _engine_dtype(student, accelerator)))
        _leave_to_garbage_collection(self._llm)
        self._model_config = self._llm.llm_engine.model_config
        if args.vllm_enable_sleep_mode:
            self._sleep()

    @property
    def context(self) -> int:
        return self._model_config.max_model_len

    def generate(self, prompts: list[list[int]], config: GenerationConfig) -> Generations:
        args, student, step = self._args, self._student, self._step
        regex, context = args.vllm_structured_outputs_regex, self.context
        requests = on_all_processes(lambda: sampling_requests(prompts, config, regex, context))
        if is_sync_due(step, self._synced_step, args.vllm_sync_frequency):
            self.forget_weights()
            on_all_processes(lambda: self._send_weights(student))
            self._synced_step = step
        before, after = self._requests_of_partners(requests)
        ids, scores = on_all_processes(lambda: self._complete(before + requests + after))
        if args.vllm_enable_sleep_mode:
            self._sleep()
        own = slice(len(before), len(before) + len(requests))
        return Generations(ids[own], scores[own])

    def _start(self, student: PreTrainedModel, dtype: torch.dtype) -> Any:
        args, config = self._args, self._checkpoint.config
        is_launched = torch.distributed.is_initialized() and "RANK" in os.environ
        arguments = {
            **{argument: getattr(args, name) for name, argument in ENGINE_ARGUMENTS.items()},
            "model": self._folder.name,
            "load_format": "dummy",
            "dtype": dtype,
            "distributed_executor_backend": "external_launcher" if is_launched else "uni",
            "trust_remote_code": args.trust_remote_code,
            "language_model_only": config.get_text_config() is not config,
            # Such a cache would take the memory that training needs.
            "enable_extensible_kv_cache": False,
            **args.vllm_extra_arguments,
        }
        if args.vllm_gpu_memory_utilization is None:
            share = spare_share(student, dtype, args) if args.device.type == "cuda" else LARGEST_SHARE
            arguments["gpu_memory_utilization"] = share
        if args.vllm_max_model_length is None and args.max_length is not None:
            positions = getattr(config.get_text_config(), "max_position_embeddings", None)
            arguments["max_model_len"] = min(args.max_length, positions or args.max_length)
        try:
            return self._vllm.LLM(**arguments)
        except TypeError as error:
            if not any(repr(name) in str(error) for name in args.vllm_extra_arguments):
                raise
            raise ValueError(f"vLLM refuses vllm_engine_kwargs: {error}") from error

    def _sleep(self) -> None:
        self._llm.sleep(level=_DISCARD_WEIGHTS)
        self.forget_weights()

    def _send_weights(self, student: nn.Module) -> None:
        checkpoint, sleeps = self._checkpoint, self._args.vllm_enable_sleep_mode
        with checkpoint.weights(student, self._model_config.dtype, not checkpoint.is_tied) as weights:
            if sleeps:
                _release_cached_memory()
                # The cache wakes last, which leaves its memory for the gathered weights.
                self._llm.wake_up(tags=["weights"])
            self._llm.collective_rpc("reload_weights", kwargs={"weights_iterator": weights})
        if sleeps:
            _release_cached_memory()
            self._llm.wake_up()
        if not self._llm.reset_prefix_cache():
            raise OSError("vLLM could not reset its prefix cache, so it would sample with the old weights")

    def _requests_of_partners(
        self, requests: list[SamplingRequest]
    ) -> tuple[list[SamplingRequest], list[SamplingRequest]]:
        """Those of the processes before and after this one in its engine, which all run the same batch."""
        size, process = self._args.vllm_tensor_parallel_size, self._process
        if size == 1:
            return [], []
        shares, first = gather_object([requests]), process - process % size
        return (
            [request for share in shares[first:process] for request in share],
            [request for share in shares[process + 1 : first + size] for request in share],
        )

    def _complete(self, requests: list[SamplingRequest]) -> tuple[list[list[int]], list[list[float]]]:
        outputs = [result.outputs[0] for result in self._generate(requests)]
        ids = [list(output.token_ids) for output in outputs]
        if not self._args.vllm_structured_outputs_regex:
            return ids, [_scores(output.logprobs, output.token_ids) for output in outputs]
        rows = [(request.prompt, completion) for request, completion in zip(requests, ids, strict=True)]
        results = self._generate([scoring_request(*row, self.context) for row in rows])
        return ids, [
            completion_scores(_scores(result.prompt_logprobs[len(prompt) :], completion), completion)
            for result, (prompt, completion) in zip(results, rows, strict=True)
        ]

    def _generate(self, requests: list[SamplingRequest]) -> list[Any]:
        if not requests:
            return []
        prompts = [{"prompt_token_ids": request.prompt} for request in requests]
        try:
            return self._llm.generate(prompts, list(map(self._parameters, requests)), use_tqdm=False)
        except self._vllm.exceptions.VLLMClientError as error:
            raise ValueError(f"vLLM refuses the sampling settings: {error}") from error

    def _parameters(self, request: SamplingRequest) -> Any:
        settings = {**request.settings, "detokenize": False}
        structure = settings.get("structured_outputs")
        if structure:
            settings["structured_outputs"] = self._vllm.sampling_params.StructuredOutputsParams(**structure)
        return self._vllm.SamplingParams(**settings)


def _scores(candidates: list[dict[int, Any]], ids: list[int]) -> list[float]:
    return [position[id].logprob for position, id in zip(candidates, ids, strict=False)]


def _import_vllm() -> Any:
    # Weights are handed over as tensors, so the engine must not move to a process of its own.
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    try:
        import vllm.exceptions
        import vllm.sampling_params
    except ModuleNotFoundError as error:
        raise ImportError(
            f"vllm_mode='colocate' needs the vllm package ({error}): install gold's [vllm] extra"
        ) from error
    return vllm


def _leave_to_garbage_collection(llm: Any) -> None:
    cancel_vllm_clean_up(llm)
    # That clean-up is also what undoes the engine's gc.freeze().
    gc.unfreeze()


def _engine_dtype(student: PreTrainedModel, accelerator: Accelerator) -> torch.dtype:
    """The one that the student computes in."""
    mixed = {"bf16": torch.bfloat16, "fp16": torch.float16}
    return mixed.get(accelerator.mixed_precision) or next(student.get_input_embeddings().parameters()).dtype


def _release_cached_memory() -> None:
    if torch.accelerator.is_available():
        torch.accelerator.empty_cache()


@contextmanager
def _keeping_global_state(device: torch.device) -> Iterator[None]:
    """Starting vLLM reseeds every generator, turns TF32 off and leaves torch one thread."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    precision, threads = torch.backends.cuda.matmul.fp32_precision, torch.get_num_threads()
    # On the CPU, it also replaces this function by one that does nothing.
    set_threads = torch.set_num_threads
    try:
        with torch.random.fork_rng(devices=[] if device.type == "cpu" else [device], device_type=device.type):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        set_threads(threads)
        if precision == "tf32":
            torch.set_float32_matmul_precision("high")
