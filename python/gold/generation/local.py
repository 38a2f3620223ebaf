"""Samples from a model in this process: by gold's own loop where it can, or else by transformers'."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad as pad_tensor
from transformers import GenerationConfig, LogitsProcessor, LogitsProcessorList, PreTrainedModel

from gold.data.tensors import IGNORE_INDEX, PIXELS, Pixels, Tensors, joined_pixels, pad, pad_prompts, unpad
from gold.generation.base import Generations, Generator
from gold.generation.decoder import Decoder, can_decode
from gold.models.cpu_matmul import fast_linear_layers, sampling_product
from gold.models.loading import base_of
from gold.models.norms import fused_norms
from gold.models.packing import without_cudnn_attention
from gold.models.precision.centring import PreciseHead
from gold.models.precision.check import mend_before_sampling
from gold.models.profile import Profile
from gold.models.sharding import is_sharded
from gold.models.transfer import for_model, to_device

# Draws tokens with a temperature, top-k and top-p. Equally likely ids are kept or cut together.


NOT_FINITE = "its logits are not finite"
_BLOCK = 256
_DRAWING = {"do_sample": False, "temperature": None, "top_k": None, "top_p": None}
_UNRELATED = {"max_new_tokens", "eos_token_id", "pad_token_id", "suppress_tokens", "use_cache"}


def draw(logits: Tensor, temperature: float, top_k: int, top_p: float) -> Tensor:
    """[rows, 1] ids. A draw from outside the nucleus rules out all ids no likelier, and is repeated."""
    masses = _masses(logits, temperature, top_k)
    limits = top_p * masses.sum(dim=1, keepdim=True)
    if not limits.isfinite().all():
        raise FloatingPointError(NOT_FINITE)
    ids = torch.empty_like(limits, dtype=torch.long)
    rows = torch.arange(len(masses), device=masses.device)
    while len(rows):
        totals = _running_totals(masses)
        drawn = torch.searchsorted(totals, (1 - torch.rand_like(totals[:, -1:])) * totals[:, -1:])
        ids[rows] = drawn
        if top_p == 1:
            break
        likelier = masses.where(masses > masses.gather(1, drawn), 0)
        (again,) = (likelier.sum(dim=1) >= limits[:, 0]).nonzero(as_tuple=True)
        rows, masses, limits = rows[again], likelier[again], limits[again]
    return ids


def draw_without_waiting(logits: Tensor, temperature: float, top_k: int, top_p: float) -> Tensor:
    """The same distribution in a fixed number of calls, for a GPU. A row that is not finite gets -1."""
    masses, order = _masses(logits, temperature, top_k), None
    if top_p < 1:
        masses, order = masses.sort(dim=1, descending=True)
    totals = _running_totals_by_block(masses)
    nucleus, last_id = totals[:, -1:], masses.shape[1] - 1
    # No mass is over one, so only NaN fails this.
    is_finite = nucleus > 0
    if top_p < 1:
        least = masses.gather(1, torch.searchsorted(totals, top_p * nucleus).clamp(max=last_id))
        nucleus = totals.gather(1, (masses >= least).sum(dim=1, keepdim=True).clamp(min=1) - 1)
    drawn = torch.searchsorted(totals, (1 - torch.rand_like(nucleus)) * nucleus).clamp(max=last_id)
    return (drawn if order is None else order.gather(1, drawn)).where(is_finite, -1)


def _masses(logits: Tensor, temperature: float, top_k: int) -> Tensor:
    if 0 < top_k < logits.shape[1]:
        logits = logits.masked_fill(logits < logits.topk(top_k).values[:, -1:], -torch.inf)
    return ((logits - logits.amax(dim=1, keepdim=True)).float() / temperature).exp()


def _running_totals(masses: Tensor) -> Tensor:
    # Single precision would lose the small masses. Apple's GPUs have no other.
    return masses.cumsum(dim=-1, dtype=None if masses.is_mps else torch.float64)


def _running_totals_by_block(masses: Tensor) -> Tensor:
    """The same, with the last repeated to fill a block. A GPU would sum a whole row on one processor."""
    blocks = pad_tensor(masses, (0, -masses.shape[1] % _BLOCK)).view(len(masses), -1, _BLOCK)
    within = _running_totals(blocks)
    sums = within[..., -1:]
    return (within + (sums.cumsum(dim=1) - sums)).flatten(1)


class TopPSampler(LogitsProcessor):
    """Leaves greedy search only the token that was drawn."""

    def __init__(self, config: GenerationConfig) -> None:
        self._settings = config.temperature, config.top_k, config.top_p

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        return torch.full_like(scores, -torch.inf).scatter_(1, draw(scores, *self._settings), 0.0)


def is_plain(config: GenerationConfig) -> bool:
    """Whether each token is chosen from its own logits alone, by settings that are all given."""
    if config.do_sample and any(getattr(config, name) is None for name in _DRAWING):
        return False
    return config.to_diff_dict().keys() <= {*_DRAWING, *_UNRELATED, "transformers_version"}


def generate_arguments(config: GenerationConfig) -> dict[str, Any]:
    """What makes `generate` sample as `config` says, with `draw` unless it asks for more."""
    if not (is_plain(config) and config.do_sample):
        return {"generation_config": config}
    greedy = copy.deepcopy(config)
    vars(greedy).update(_DRAWING)
    return {"generation_config": greedy, "logits_processor": LogitsProcessorList([TopPSampler(config)])}


# gold's own sampling loop, which spends no work on finished rows and seldom waits for a GPU.


# A GPU is left to write this many tokens before the host looks which rows have stopped.
_TOKENS_BETWEEN_WAITS = 8
# Dropping finished rows copies the cache, so it waits until there is this share of them.
_FINISHED_SHARE = 0.2
# On a GPU it also costs a new graph, and a few rows more or less take the same time.
_FINISHED_SHARE_ON_GPU, _FEWEST_FINISHED_ON_GPU = 0.5, 32


def decode(model: PreTrainedModel, prompts: Sequence[list[int]], config: GenerationConfig) -> list[list[int]]:
    """What follows each prompt, with its stop token if it has one. `config` is plain."""
    limit, on_cpu = config.max_new_tokens, model.device == torch.device("cpu")
    stop_ids = stop_ids_of(config)
    suppressed = to_device(config.suppress_tokens, model.device) if config.suppress_tokens else None
    samples: list[list[int]] = [[] for _ in prompts]
    # The samples whose rows are in the decoder, and what it has drawn for them since the host last looked.
    open_samples, drawn = samples, []
    decoder = Decoder(model, prompts, limit)
    for length in range(1, limit + 1):
        drawn.append(_choose(decoder.logits(), config, suppressed))
        decoder.append(drawn[-1].clamp(min=0))
        if not (on_cpu or len(drawn) == _TOKENS_BETWEEN_WAITS or length == limit):
            continue
        unfinished = _extend(open_samples, torch.cat(drawn, dim=1).tolist(), stop_ids)
        drawn = []
        if not unfinished or length == limit:
            break
        if _is_worth_dropping(len(open_samples) - len(unfinished), len(open_samples), on_cpu):
            decoder.keep(unfinished)
            open_samples = [open_samples[row] for row in unfinished]
    return samples


def stop_ids_of(config: GenerationConfig) -> set[int]:
    """transformers takes one id, several, or None."""
    return set(torch.tensor([] if config.eos_token_id is None else config.eos_token_id).reshape(-1).tolist())


def _choose(logits: Tensor, config: GenerationConfig, suppressed: Tensor | None) -> Tensor:
    """[rows, 1] ids, with -1 for a row that cannot be drawn from."""
    logits = logits.float() if suppressed is None else logits.float().index_fill(1, suppressed, -torch.inf)
    if not config.do_sample:
        return logits.argmax(dim=1, keepdim=True)
    method = draw if logits.is_cpu else draw_without_waiting
    return method(logits, config.temperature, config.top_k, config.top_p)


def _extend(samples: Sequence[list[int]], drawn: Sequence[list[int]], stop_ids: set[int]) -> list[int]:
    """Adds to each sample until it has stopped. Returns the rows of those that have not."""
    for sample, ids in zip(samples, drawn, strict=True):
        for id in ids:
            if sample and sample[-1] in stop_ids:
                break
            if id < 0:
                raise FloatingPointError(NOT_FINITE)
            sample.append(id)
    return [row for row, sample in enumerate(samples) if sample[-1] not in stop_ids]


def _is_worth_dropping(finished: int, rows: int, on_cpu: bool) -> bool:
    if on_cpu:
        return finished >= _FINISHED_SHARE * rows
    return finished >= max(_FINISHED_SHARE_ON_GPU * rows, _FEWEST_FINISHED_ON_GPU)


@dataclass(frozen=True)
class ModelGenerator(Generator):
    model: Any
    context: Callable[[], AbstractContextManager[Any]] = nullcontext
    """What the model runs under, such as autocast."""

    def generate(self, prompts: list[list[int]], config: GenerationConfig) -> Generations:
        with self.context():
            return sample(self.model, prompts, config)


@torch.no_grad()
def sample(
    model: PreTrainedModel, prompts: list[list[int]], config: GenerationConfig, pixels: Pixels | None = None
) -> Generations:
    """Returns what follows each prompt. `pixels` are their images, unless the prompts bring their own."""
    # A process with no prompt must still take part in gathering sharded weights.
    rows, pixels = prompts or [[0]], pixels or joined_pixels(prompts)
    mend_before_sampling(model, max(rows, key=len) or [0])
    with _ready_to_sample(model, len(rows), config):
        is_simple = is_plain(config) and all(rows) and not (is_sharded(model) or pixels)
        if config.max_new_tokens and is_simple and can_decode(model):
            write = partial(decode, model)
        else:
            write = partial(_by_transformers, model, pixels=pixels)
        may_go_on = not (is_sharded(model) or pixels)
        samples = _within_positions(write, rows, config, Profile.of(model).context_length, may_go_on)
    return Generations(samples[: len(prompts)])


def _within_positions(
    write: Callable[[list[list[int]], GenerationConfig], list[list[int]]],
    prompts: list[list[int]],
    config: GenerationConfig,
    positions: int | None,
    may_go_on: bool,
) -> list[list[int]]:
    """Ends each sample where a model's `positions` do.

    All rows stop when the longest has to. If they `may_go_on`, those that have more room then do.
    """
    wanted = config.max_new_tokens
    if not (positions and wanted and positions - wanted < max(map(len, prompts)) < positions):
        return write(prompts, config)
    stop_ids, config = stop_ids_of(config), copy.copy(config)
    samples: list[list[int]] = [[] for _ in prompts]
    rooms = {row: min(wanted, positions - len(prompt)) for row, prompt in enumerate(prompts)}
    while rooms:
        config.max_new_tokens = min(rooms.values())
        written = write([prompts[row] + samples[row] for row in rooms], config)
        for row, ids in zip(rooms, written, strict=True):
            samples[row] += ids
            rooms[row] -= len(ids)
        rooms = {
            row: room
            for row, room in rooms.items()
            if may_go_on and room and samples[row][-1] not in stop_ids
        }
    return samples


def generate(
    model: PreTrainedModel, inputs: Tensors, config: GenerationConfig
) -> tuple[Tensor, Tensor, Tensor]:
    """`sample` for padded prompts.

    Returns the `input_ids`, `attention_mask` and `labels` with the samples.
    """
    prompts = inputs["prompts"]
    mask = inputs.get("prompt_attention_mask", torch.ones_like(prompts))
    samples = sample(model, unpad(prompts, mask), config, inputs.get(PIXELS)).ids
    prompts, mask, labels = (each.to(model.device) for each in (prompts, mask, pad(samples, IGNORE_INDEX)))
    is_sampled = labels != IGNORE_INDEX
    return (
        torch.cat([prompts, labels.where(is_sampled, config.pad_token_id or 0)], dim=1),
        torch.cat([mask, is_sampled.to(mask)], dim=1),
        torch.cat([torch.full_like(prompts, IGNORE_INDEX), labels], dim=1),
    )


@contextmanager
def _ready_to_sample(model: PreTrainedModel, rows: int, config: GenerationConfig) -> Iterator[None]:
    base = base_of(model)
    own_config, was_training = base.generation_config, model.training
    # The model's own settings, such as a repetition penalty, would fill every gap in `config`.
    base.generation_config = GenerationConfig()
    steps = config.max_new_tokens or 0
    head = PreciseHead(model.get_output_embeddings(), partial(sampling_product, rows=rows, steps=steps))
    try:
        with (
            head.applied(),
            nullcontext() if is_sharded(model) else fast_linear_layers(model, rows, steps),
            fused_norms(model),
            without_cudnn_attention(),
            # A compiled model would be compiled again for each shape.
            torch.compiler.set_stance("force_eager"),
        ):
            model.eval()
            yield
    finally:
        base.generation_config = own_config
        model.train(was_training)


def _by_transformers(
    model: PreTrainedModel, prompts: list[list[int]], config: GenerationConfig, pixels: Pixels | None
) -> list[list[int]]:
    ids, mask = (values.to(model.device) for values in pad_prompts(prompts, pad_id=0).values())
    images = {} if pixels is None else for_model(pixels.inputs(ids), model.device, model.dtype)
    # Every process must join each pass of a sharded model.
    output = model.generate(
        input_ids=ids,
        attention_mask=mask,
        synced_gpus=is_sharded(model),
        **images,
        **generate_arguments(config),
    )
    stop_ids, samples = stop_ids_of(config), []
    for row in getattr(output, "sequences", output)[:, ids.shape[1] :].tolist():
        end = next((place + 1 for place, id in enumerate(row) if id in stop_ids), len(row))
        samples.append(row[:end])
    return samples
