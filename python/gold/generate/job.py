"""One process's share of writing a store."""

import os
import re
import warnings
from collections.abc import Callable
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow
import torch
from tqdm.auto import tqdm

from gold.data.episode import Episode
from gold.data.messages import RefusedRowError
from gold.data.rows import prompt_rules, read_row
from gold.data.scan import RowValidator, Scan, check_contexts, place, scan_dataset
from gold.data.sources import open_splits, pick_split
from gold.data.stored import FORMAT_VERSION, REWARD_COLUMN
from gold.generate import engines
from gold.generate.authors import Author, TokenAuthor
from gold.generate.chat import ChatAuthor
from gold.generate.columns import Columns, other_columns
from gold.generate.filtering import with_rewards
from gold.generate.options import GenerateOptions
from gold.generate.writer import ROWS_A_SHARD, StoreWriter, check_free
from gold.models.generation import seeded
from gold.options.context import CONTEXT_OPTIONS
from gold.options.data import ColumnOptions, DataOptions
from gold.rollout.rewards import Rewards
from gold.vllm.client import RefusedError, TeacherClient, UnauthorizedError
from gold.vllm.scoring import pick_model

_SHAPING = (
    "max_completion_length",
    "max_length",
    "seq_kd",
    "reasoning",
    "seed",
    "teacher_top_mass",
    "reward_funcs",
    "reward_weights",
    "min_reward",
)


class _Teacher(NamedTuple):
    tokenizer: Any
    """None for a chat server, which has its own template."""
    load: Callable[[bool], Author]
    """Takes whether the rows are conversations."""
    batch_size: int


def write_store(options: GenerateOptions) -> list[Path]:
    """Returns the shards, or none if another process has yet to finish."""
    rank, processes = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    check_free(folder := Path(str(options.output_dir)).expanduser())
    splits = open_splits(str(options.dataset_name), options.dataset_config, False, "train")
    splits = {name: pick_split(splits, name, "dataset_splits") for name in options.dataset_splits or splits}
    if odd := [name for name in splits if not re.fullmatch(r"\w+(\.\w+)*", name)]:
        raise ValueError(f"a split's name must be letters, digits and underscores, got {odd[0]!r}")
    rewards = Rewards(options.reward_funcs, options.reward_weights)
    teacher, columns = _find_teacher(options), Columns()
    options.prompt_rules = prompt_rules([teacher.tokenizer])
    scans = {
        name: _scan(rows, name, teacher.tokenizer, columns, options, rank > 0)
        for name, rows in splits.items()
    }
    author = teacher.load(sum(scan.conversations - scan.texts for scan in scans.values()) >= 0)
    schema = columns.schema(author.info.top_k is not None)
    if rewards:
        if all(scan.completions == len(scan.usable) for scan in scans.values()) and not options.seq_kd:
            raise ValueError("every row has a completion, so reward_funcs have nothing to filter. Set seq_kd")
        schema = schema.append(pyarrow.field(REWARD_COLUMN, pyarrow.float64()))
    shards = {
        name: [
            scan.usable[first : first + ROWS_A_SHARD] for first in range(0, len(scan.usable), ROWS_A_SHARD)
        ]
        for name, scan in scans.items()
    }
    manifest = {
        "format_version": FORMAT_VERSION,
        "teacher": author.info._asdict(),
        "settings": author.sampling
        | {name: getattr(options, name) for name in (*_SHAPING, *CONTEXT_OPTIONS)},
        "splits": {
            name: {"rows": len(scan.usable), "shards": len(shards[name]), "fingerprint": scan.fingerprint}
            for name, scan in scans.items()
        },
        "columns": {column.name: str(column.type) for column in schema},
    }
    writer, size = (
        StoreWriter(folder, manifest, schema, author.tokenizer),
        options.batch_size or teacher.batch_size,
    )
    work = [
        (name, shard, numbers, [n for n in writer.missing(name, shard, numbers) if n % processes == rank])
        for name in splits
        for shard, numbers in enumerate(shards[name])
    ]
    total = sum(number % processes == rank for _, _, numbers, _ in work for number in numbers)
    done = total - sum(len(own) for *_, own in work)
    with tqdm(desc="Writing", total=total, initial=done, unit="row", disable=rank > 0) as progress:
        for name, shard, numbers, own in work:
            for batch in (own[first : first + size] for first in range(0, len(own), size)):
                episodes, others = zip(
                    *(_read(splits[name][number], options) for number in batch), strict=True
                )
                with seeded(_device(), options.seed, list(splits).index(name), batch[0]):
                    rows = author.write(episodes)
                if rewards:
                    places = [place(splits[name], name, number) for number in batch]
                    rows = with_rewards(rewards, episodes, rows, author.tokenizer, places.__getitem__)
                added = zip(rows, others, batch, strict=True)
                writer.add(
                    name, shard, [columns.typed(more) | row | {"source_row": n} for row, more, n in added]
                )
                progress.update(len(batch))
            writer.missing(name, shard, numbers)
    return writer.finish()


def _device() -> torch.device:
    """The one that samples. Asking must not start CUDA in a process that has not used it."""
    is_idle = torch.cuda.is_available() and not torch.cuda.is_initialized()
    accelerator = None if is_idle else torch.accelerator.current_accelerator(check_available=True)
    return (
        torch.device(accelerator.type, torch.accelerator.current_device_index())
        if accelerator
        else torch.device("cpu")
    )


def _read(row: Any, options: GenerateOptions) -> tuple[Episode, dict[str, Any]]:
    episode = read_row(row, options)
    others = other_columns(row, episode)
    if episode.privileged_context:
        # Under this name no student reads it, and a teacher beside the store can.
        others[GenerateOptions.privileged_context_column] = episode.privileged_context
    if options.seq_kd and episode.completion is not None and episode.prompt:
        has_parts = episode.last_turn is not None
        others.setdefault("source_completion", episode.last_turn if has_parts else episode.completion)
        episode = replace(episode, completion=None, last_turn=None, is_cut_off=False)
    return episode, others


def _scan(
    rows: Any, name: str, tokenizer: Any, columns: Columns, options: GenerateOptions, quiet: bool
) -> Scan:
    def check(episode: Episode) -> None:
        if (
            tokenizer is None
            and not episode.conversational
            and (episode.completion is None or options.seq_kd)
        ):
            raise RefusedRowError("a chat server takes no raw text. Set chat_prompts=True")

    reading = DataOptions(**{entry.name: getattr(options, entry.name) for entry in fields(ColumnOptions)})
    reading.prompt_rules = options.prompt_rules
    validator = RowValidator(reading, True, [tokenizer] * (tokenizer is not None), check)
    validator.refusal_of_images = "it has an image, which a store cannot hold. Train from the teacher itself"
    scan = scan_dataset(rows, name, validator, False, quiet)
    check_contexts(scan, options)
    for number in scan.usable:
        columns.see(*_read(rows[number], options))
    if (
        tokenizer is None
        and scan.completions
        and options.teacher_tokenizer_name_or_path
        and not options.seq_kd
    ):
        warnings.warn(
            f"a chat server cannot score the {scan.completions:,} completions of {name}, so they are "
            "stored as certain. For it to answer those rows, set seq_kd",
            stacklevel=2,
        )
    return scan


def _find_teacher(options: GenerateOptions) -> _Teacher:
    """Weights load only once the rows have been checked."""
    if options.teacher_model_server_url is None:
        tokenizer = engines.own_tokenizer(options)
        start, size = (engines.in_vllm, 256) if options.use_vllm else (engines.in_transformers, 16)
        return _Teacher(
            tokenizer, lambda is_chat: TokenAuthor(start(options, tokenizer), options, is_chat), size
        )
    client, model = _connect(options)
    if options.teacher_server_api == "chat" or (
        options.teacher_server_api == "auto" and model.get("owned_by") != "vllm"
    ):
        return _Teacher(None, lambda _: ChatAuthor(client, model["id"], options), 16)
    engine = engines.on_server(options, client)
    return _Teacher(engine.tokenizer, lambda is_chat: TokenAuthor(engine, options, is_chat), 256)


def _connect(options: GenerateOptions) -> tuple[TeacherClient, dict[str, Any]]:
    name, api = options.teacher_model_name_or_path, options.teacher_server_api
    variable = "OPENAI_API_KEY" if api != "vllm" and not os.environ.get("VLLM_API_KEY") else "VLLM_API_KEY"
    client = TeacherClient(options.teacher_server_root, options.teacher_server_timeout, variable)
    try:
        with client.expecting("an OpenAI-compatible server"):
            model = pick_model(client, name)
    except UnauthorizedError:
        raise
    except (RefusedError, ValueError):
        # A chat server need not list its models.
        if name is None or api == "vllm":
            raise
        model = {}
    return client, model if name is None or model.get("owned_by") == "vllm" else {"id": name}
