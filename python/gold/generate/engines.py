"""What runs a teacher on its own ids: transformers, vLLM in this process, or a vLLM server."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers import GenerationConfig, PreTrainedTokenizerBase

from gold.data.tensors import Prompt, pad
from gold.generate.options import LOCAL_TOP_K, GenerateOptions
from gold.generate.spare import Spare
from gold.generate.tasks import checksum, run_all
from gold.generation.base import Generations, Generator
from gold.loss.projections import LogitBuffer
from gold.loss.top_k import TopK
from gold.models.backbone import Backbones
from gold.models.loading import hub_options, load_model
from gold.models.origin import describe_name, digest, identify_teacher
from gold.models.profile import Profile, generation_defaults, trained_length
from gold.models.setup import check_against_own, frozen_dtype
from gold.teachers.base import Request
from gold.teachers.local import LocalTeacher
from gold.teachers.served import ServedTeacher, top_k_of
from gold.tokens.vocabulary import load_tokenizer
from gold.vllm import scoring
from gold.vllm.client import TeacherClient
from gold.vllm.sampling import sampling_requests
from gold.vllm.scoring import Entries, Text

SIGNATURE = "signature"
"""The trait that holds a served model's scores for a fixed text, which are compared with a tolerance."""
_TOKENS_AT_A_TIME = 256
_MODEL_FILES = ("config.json", "adapter_config.json", "*.safetensors", "pytorch_model*.bin")
_PIECES_A_FILE, _PIECE_BYTES = 1024, 4096
_SHAPING_ENGINE_ARGUMENTS = ("quantization", "kv_cache_dtype", "hf_overrides", "logprobs_mode")
# vLLM would take these for its own workers'.
_LAUNCHER_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_", "TORCHELASTIC_")


class Engine(NamedTuple):
    tokenizer: Any
    identity: dict[str, Any]
    profile: Profile
    defaults: GenerationConfig
    k: int
    generator: Generator
    score: Callable[[Sequence[Text]], list[TopK]]
    """The scored tokens of all texts, in any number of pieces."""
    traits: dict[str, Any]
    """What shapes the scores beside `identity`. A store goes on only while they stay the same."""
    embeddings: torch.Tensor | None = None
    """Of the teacher's input, if it runs in transformers."""


class _VLLMGenerator(Generator):
    """A teacher in a vLLM engine of this process."""

    def __init__(self, llm: Any) -> None:
        self._llm = llm
        self.context: int = llm.llm_engine.model_config.max_model_len

    def generate(self, prompts: list[list[int]], config: GenerationConfig) -> Generations:
        results = self.run(sampling_requests(prompts, config, None, self.context))
        return Generations([list(result.outputs[0].token_ids) for result in results])

    def run(self, requests: Sequence[tuple[list[int], dict[str, Any]]]) -> list[Any]:
        """Returns vLLM's result for each prompt with its settings."""
        from vllm import SamplingParams

        parameters = [SamplingParams(**settings | {"detokenize": False}) for _, settings in requests]
        return self._llm.generate(
            [{"prompt_token_ids": ids} for ids, _ in requests], parameters, use_tqdm=False
        )


@dataclass(frozen=True)
class _SavingGenerator(Generator):
    """A served teacher, each of whose completions is saved at once, so that none is ever asked for twice."""

    teacher: ServedTeacher
    spare: Spare
    seed: int

    def generate(self, prompts: list[list[int]], config: GenerationConfig) -> Generations:
        settings = checksum([self.teacher.describe(), config.to_diff_dict(), self.seed])
        jobs = zip(self.teacher.generator.jobs(prompts, config), prompts, strict=True)
        return Generations(run_all([partial(self._fetch, job, prompt, settings) for job, prompt in jobs]))

    def _fetch(self, job: Callable[[], list[int]], prompt: list[int], settings: str) -> list[int]:
        assert isinstance(prompt, Prompt), "a reply is saved under its row's key"
        return self.spare.reply_or_fetch(prompt.key, checksum([settings, prompt]), job)


def own_tokenizer(options: GenerateOptions) -> Any:
    """Returns the tokenizer of a teacher that runs in this process."""
    teacher, hub = str(options.teacher_model_name_or_path), hub_options(options.teacher_options)
    if not options.teacher_tokenizer_name_or_path:
        return load_tokenizer(teacher, **hub)
    tokenizer = load_tokenizer(
        options.teacher_tokenizer_name_or_path, trust_remote_code=options.trust_remote_code
    )
    check_against_own(tokenizer, teacher, hub, "teacher", "teacher_tokenizer_name_or_path")
    return tokenizer


def in_transformers(options: GenerateOptions, tokenizer: PreTrainedTokenizerBase) -> Engine:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    device = torch.device(accelerator.type, _local_rank()) if accelerator else torch.device("cpu")
    if accelerator:
        torch.accelerator.set_device_index(device)
    name, hub = options.teacher_model_name_or_path, options.teacher_options
    keywords = {"dtype": options.dtype or frozen_dtype(device, name, hub), **hub}
    if accelerator:
        keywords.setdefault("device_map", device)
    model = load_model(name, "teacher", keywords).eval()
    teacher, k = LocalTeacher(model, Backbones(), LogitBuffer()), options.teacher_top_k or LOCAL_TOP_K

    @torch.no_grad()
    def score(texts: Sequence[Text]) -> list[TopK]:
        ids, mask = pad([text.ids for text in texts], 0), pad([[1] * len(text.ids) for text in texts], 0)
        places = np.concatenate(
            [row * ids.shape[1] + np.array(text.scored) for row, text in enumerate(texts)]
        )
        pieces = (slice(at, at + _TOKENS_AT_A_TIME) for at in range(0, len(places), _TOKENS_AT_A_TIME))
        with teacher.submit(Request(ids, mask, places - 1, ())) as predictions:
            return [
                TopK.of_logits(predictions.logits(piece), ids.flatten()[places[piece]], k) for piece in pieces
            ]

    # Where the model is put, and how it is fetched, does not change its scores.
    ignored = ("dtype", "device_map", "max_memory", *hub_options(hub))
    given = {key: value for key, value in hub.items() if key not in ignored}
    identity = identify_teacher(model, options.teacher_model_name_or_path, keywords)
    profile = teacher.profile._replace(context_length=trained_length(model))
    return Engine(
        tokenizer,
        identity,
        profile,
        model.generation_config,
        k,
        teacher.generator,
        score,
        _local_traits(str(name), hub)
        | {"dtype": _dtype_name(model.dtype), "teacher_model_init_kwargs": checksum(given)},
        model.get_input_embeddings().weight,
    )


def in_vllm(options: GenerateOptions, tokenizer: PreTrainedTokenizerBase) -> Engine:
    name, hub = os.path.expanduser(str(options.teacher_model_name_or_path)), options.teacher_options
    extra, k = options.keywords("vllm_engine_kwargs"), options.teacher_top_k or LOCAL_TOP_K
    _take_own_devices(extra.get("tensor_parallel_size", 1))
    try:
        import vllm
    except ModuleNotFoundError as error:
        raise ImportError(
            f"use_vllm needs the vllm package ({error}): install gold's [vllm] extra"
        ) from error
    profile = Profile.without_weights(name, tokenizer, hub)
    k = min(k, profile.head_width)
    arguments = {
        **hub,
        "tokenizer": tokenizer.name_or_path,
        "dtype": options.dtype or ("auto" if torch.accelerator.is_available() else "float32"),
        "max_logprobs": k,
        "max_model_len": min(options.max_length + 1, profile.context_length or options.max_length + 1),
        # Some models' logits lie too far from zero for half precision.
        "hf_overrides": {"head_dtype": "float32"},
    }
    try:
        llm = vllm.LLM(name, **arguments | extra)
    except TypeError as error:
        raise ValueError(f"vLLM refuses vllm_engine_kwargs: {error}") from error
    generator = _VLLMGenerator(llm)

    def score(texts: Sequence[Text]) -> list[TopK]:
        results = generator.run([(text.ids, scoring.scoring_settings(text, k)) for text in texts])
        return [
            top_k_of([text], [Entries.of_objects(result.prompt_logprobs).at(text.scored)], profile.head_width)
            for text, result in zip(texts, results, strict=True)
        ]

    identity = describe_name(name, hub)
    identity["fingerprint"] = digest([str(identity["commit"] or name).encode()])
    profile = profile._replace(context_length=generator.context - 1)
    shaping = {key: extra[key] for key in _SHAPING_ENGINE_ARGUMENTS if key in extra}
    traits = _local_traits(name, hub) | {
        "dtype": _dtype_name(llm.llm_engine.model_config.dtype),
        "vllm_engine_kwargs": checksum(shaping),
    }
    return Engine(tokenizer, identity, profile, generation_defaults(name, hub), k, generator, score, traits)


def on_server(options: GenerateOptions, client: TeacherClient, spare: Spare) -> Engine:
    names = options.teacher_model_name_or_path, options.teacher_tokenizer_name_or_path
    teacher = ServedTeacher(client, *names, options.teacher_options, options.teacher_top_k)

    return Engine(
        teacher.tokenizer,
        teacher.describe(),
        teacher.profile,
        generation_defaults(teacher.tokenizer.name_or_path, options.teacher_options),
        teacher.k,
        _SavingGenerator(teacher, spare, options.seed),
        lambda texts: [teacher.score(texts)],
        {SIGNATURE: teacher.server.signature},
    )


def _dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _local_traits(name: str, hub: dict[str, Any]) -> dict[str, Any]:
    """A checksum of a model's configuration and weights, from its folder or else its commit on the hub."""
    folder = Path(name).expanduser()
    if not folder.is_dir():
        return {"set of model files": describe_name(name, hub)["commit"]}
    paths = sorted(path for pattern in _MODEL_FILES for path in folder.glob(pattern))
    return {"set of model files": digest(piece for path in paths for piece in _pieces_of(path))}


def _pieces_of(path: Path) -> Iterator[bytes]:
    """All of a small file, and evenly spread pieces of a large one."""
    size = path.stat().st_size
    with path.open("rb") as file:
        for start in range(0, size, max(size // _PIECES_A_FILE, _PIECE_BYTES)):
            file.seek(start)
            yield file.read(_PIECE_BYTES)


def _local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", 0))


def _take_own_devices(count: int) -> None:
    """Under a launcher, each process has an engine to itself."""
    if "LOCAL_RANK" not in os.environ:
        return
    first, visible = _local_rank() * count, os.environ.get("CUDA_VISIBLE_DEVICES")
    devices = list(map(str, range(first + count))) if visible is None else visible.split(",")
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(devices[first : first + count])
    for name in [name for name in os.environ if name.startswith(_LAUNCHER_VARIABLES)]:
        del os.environ[name]
