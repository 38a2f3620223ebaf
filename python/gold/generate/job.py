"""One process's share of writing a store."""

import os
import re
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow
from tqdm.auto import tqdm
from transformers import PreTrainedTokenizerBase

from gold.data.example import Example
from gold.data.excerpts import SingleTurn, turns_for_a_store
from gold.data.messages import RefusedRowError
from gold.data.rows import prompt_rules, read_row
from gold.data.scan import (
    Scan,
    check_completion_field,
    check_contexts,
    is_unfinished_thought,
    place,
    refuse_prompts_without_input,
    scan_dataset,
)
from gold.data.shapes import ANSWER_COLUMNS
from gold.data.sources import open_splits, pick_split
from gold.data.split_names import judging_split
from gold.data.stored import (
    EARLIER_TURN_COLUMN,
    FORMAT_VERSION,
    KEY_COLUMN,
    ORIGIN_OF_PROMPTS,
    REWARD_COLUMN,
    SAMPLE_COLUMN,
    has_added_prompt,
    read_manifest,
)
from gold.data.validators import RowValidator
from gold.generate import engines
from gold.generate.authors import Author, TokenAuthor
from gold.generate.chat import ChatAuthor
from gold.generate.columns import Columns, other_columns
from gold.generate.filtering import with_rewards
from gold.generate.more_prompts import Added, MorePrompts, Source
from gold.generate.options import GenerateOptions
from gold.generate.spare import Spare
from gold.generate.tasks import LeftOut, Row, RowKeys, Task, checksum
from gold.generate.writer import ROWS_A_SHARD, Shard, StoreWriter, check_store_is_free
from gold.models.vision import can_read_images
from gold.options.data import CONTEXT_OPTIONS, ColumnOptions, DataOptions
from gold.rollout.rewards import Rewards
from gold.tokens.chat import writes_system_turn_last
from gold.types import RowSource
from gold.vllm.client import AccountError, RefusedError, TeacherClient
from gold.vllm.scoring import pick_model

MOST_ROW_CHARACTERS = 1_000_000
# Each of them is stored with all the turns before it.
MOST_SPLIT_TURNS = 256
_MOST_WASTED_ANSWERS = 32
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

_TurnSplitter = Callable[[Example], Sequence[SingleTurn | None]]
"""Gives the turns of a row that each get a row of the store, if any."""


class _Teacher(NamedTuple):
    tokenizer: Any
    """None for a chat server, which has its own template."""
    load: Callable[[bool], Author]
    """Takes whether the rows are conversations."""
    batch_size: int


class Outcome(NamedTuple):
    shards: list[Path]
    """Empty if another process has yet to finish."""
    asked: int
    """How many rows the store would have, with none left out."""
    left_out: dict[str, LeftOut]
    """By the place of each row that has no answer, the reason."""
    added: list[str]
    """The prompts that were written or varied."""


class _Entry(NamedTuple):
    """Where a row of the store comes from."""

    number: int | None
    """Of a usable row of the data. None for an added prompt."""
    turn: SingleTurn | None = None
    """None unless that row is stored a turn at a time."""
    added: Added | None = None


class _Split(NamedTuple):
    rows: Any
    scan: Scan
    """Of the split of the data that the rows come from."""
    entries: dict[str, _Entry]
    """By key, in the store's order."""
    fingerprint: str
    """Of those rows' numbers, keys, weights and other columns."""

    def place(self, key: str) -> str:
        number, turn, added = self.entries[key]
        if number is None:
            assert added is not None
            return f"the {added.source} prompt {added.example.question!r:.60}"
        return place(self.rows, self.scan.name, number) + (f", turn {turn.position + 1}" if turn else "")


def _check_prompts_are_whole(source: Source, options: GenerateOptions, has_rewards: bool) -> None:
    """Raises before the teacher is paid to answer without an image or a text that its rows are about."""
    teacher = options.teacher_model_name_or_path
    if teacher and source.scan.unread_images and can_read_images(teacher, options.teacher_options):
        raise ValueError(
            f"the column {min(source.scan.unread_images)!r} seems to hold images, which the teacher would "
            "never be shown, since a store holds none. Name it `image` and train with the teacher "
            "itself, or remove it to ask about the text alone"
        )
    # Rewards and a teacher's context are other uses for a column, and naming the prompt's says what is meant.
    if source.scan.unanswered and not has_rewards:
        refuse_prompts_without_input(map(source.rows.__getitem__, source.scan.usable), options)


def write_store(options: GenerateOptions) -> Outcome:
    """Writes the rows of this process that the store in `output_dir` lacks."""
    rank, _ = rank_and_processes()
    folder = Path(str(options.output_dir)).expanduser()
    check_store_is_free(folder)
    splits_of_data = _open_sources(options)
    source_store = read_manifest(Path(options.dataset_name).expanduser()) if options.dataset_name else None
    if source_store:
        # Rows that are scored again keep their teacher's context. A store that has been begun keeps its own.
        options.adopt_teacher_context((read_manifest(folder) or source_store)["settings"])
    rewards = Rewards(options.reward_funcs, options.reward_weights)
    reward_code = rewards.code_fingerprint if rewards else None
    spare, columns, row_keys = Spare(folder, options), Columns(), RowKeys()
    teacher = _find_teacher(options, spare)
    options.prompt_rules = prompt_rules([teacher.tokenizer])
    sources = {}
    for name in options.dataset_splits or splits_of_data:
        rows, turns_of = splits_of_data[name], _turn_splitter(name, teacher.tokenizer, options)
        scan = _scan(rows, name, teacher.tokenizer, turns_of, options, quiet=rank > 0)
        sources[name] = Source(rows, scan, scan.usable)
    scans = [source.scan for source in sources.values()]
    unread = set[str]().union(*(scan.other_columns for scan in scans))
    check_completion_field(options, any(scan.completions for scan in scans), unread)
    for source in sources.values():
        _check_prompts_are_whole(source, options, bool(rewards))
    if unread and rank == 0 and not source_store:
        print(f"The teacher does not read the columns {sorted(unread)!r:.200}", file=sys.stderr)
    if not options.seq_kd and all(scan.last_answers == len(scan.usable) for scan in scans):
        if rewards:
            raise ValueError("every row has a completion, so reward_funcs have nothing to filter. Set seq_kd")
        if teacher.tokenizer is None and not options.adds_prompts:
            raise ValueError(
                "every row has a completion, which a chat server cannot score, so it would never be asked. "
                "For its own answers, set --seq_kd. To teach the data's, give that to `gold train`"
            )
    more = MorePrompts(sources, splits_of_data, options) if options.adds_prompts else None

    author = teacher.load(sum(scan.conversations - scan.texts for scan in scans) >= 0)
    if more is not None:
        sources = more.add(author, folder, spare)
    splits = {
        name: _index(source, _turn_splitter(name, teacher.tokenizer, options), columns, row_keys, options)
        for name, source in sources.items()
    }
    schema = columns.schema(author.info.top_k is not None)
    if rewards:
        schema = schema.append(pyarrow.field(REWARD_COLUMN, pyarrow.float64()))
        schema = schema.append(pyarrow.field(SAMPLE_COLUMN, pyarrow.string()))
    shards = [shard for name, split in splits.items() for shard in _shards(name, split)]
    manifest = _manifest(author, splits, shards, schema, reward_code, options)
    origin = more.origin if more else (source_store or {}).get(ORIGIN_OF_PROMPTS)
    if origin:
        manifest[ORIGIN_OF_PROMPTS] = origin
    writer = StoreWriter(folder, manifest, schema, spare)
    added = [each.example.question for source in sources.values() for each in source.added]
    with writer.as_only_process_of(rank):
        writer.open(author.tokenizer, {key for split in splits.values() for key in split.entries})
        if added:
            writer.save_prompts(added)
        _Job(options, author, rewards, columns, spare, writer).run(splits, shards, teacher.batch_size)
        left_out = _left_out(splits, spare)
        finished = writer.finish(len(left_out))
    return Outcome(finished, sum(len(shard.keys) for shard in shards), left_out, added)


def rank_and_processes() -> tuple[int, int]:
    return int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


class _SourceRow(NamedTuple):
    number: int | None
    task: Task
    others: dict[str, Any]
    """The columns that gold does not read."""


@dataclass
class _Job:
    """Takes batches of rows from the data to the disk."""

    options: GenerateOptions
    author: Author
    rewards: Rewards
    columns: Columns
    spare: Spare
    writer: StoreWriter
    wasted: int | None = 0
    """How many answers have been cut off before they began. None once one was not."""

    def run(self, splits: dict[str, _Split], shards: list[Shard], batch_size: int) -> None:
        """Writes this process's rows that are missing."""
        rank, processes = rank_and_processes()
        own = {key for split in splits.values() for key in list(split.entries)[rank::processes]}
        work = [(shard, [key for key in self.writer.missing(shard) if key in own]) for shard in shards]
        total = len(own)
        done, left_out = total - sum(len(keys) for _, keys in work), 0
        with tqdm(desc="Writing", total=total, initial=done, unit="row", disable=rank > 0) as progress:
            for shard, keys in work:
                self.spare.load_rows(keys)
                for batch in self.batches(splits[shard.split], keys, batch_size):
                    left_out += self.write(shard, batch)
                    if left_out:
                        progress.set_postfix_str(f"{left_out:,} left out", refresh=False)
                    progress.update(len(batch))
                self.writer.join(shard)

    def batches(self, split: _Split, keys: list[str], size: int) -> Iterator[list[_SourceRow]]:
        """The rows with these `keys`, read. A batch has `size` rows by default, or fewer long ones."""
        batch: list[_SourceRow] = []
        characters = 0
        for key in keys:
            number, turn, added = split.entries[key]
            if added is None:
                example, others = _one_turn(*_read(split.rows[number], self.options), turn)
            else:
                example, others = added.example, added.columns
            batch.append(_SourceRow(number, Task(example, key, split.place(key)), others))
            # The scores of a completion take a few hundred times the memory of its text.
            characters += len(example.completion or "")
            if len(batch) == (self.options.batch_size or size) or characters >= MOST_ROW_CHARACTERS:
                yield batch
                batch, characters = [], 0
        if batch:
            yield batch

    def write(self, shard: Shard, batch: list[_SourceRow]) -> int:
        """Stores `batch`, and asks the teacher only for what is not spare. Returns how many are left out."""
        results: dict[str, Row | LeftOut] = {**self.spare.rows([each.task.key for each in batch])}
        new = [each.task for each in batch if each.task.key not in results]
        if new:
            results.update(zip((task.key for task in new), self.author.write(new), strict=True))
        results |= self._shorter_answers(batch, results)
        rows, answered, left_out = [], [], {}
        for number, task, others in batch:
            result = results[task.key]
            if isinstance(result, LeftOut):
                left_out[task.key] = result
                continue
            source_row = None if has_added_prompt(task.example.row) else number
            own = {"weight": task.example.weight, "source_row": source_row, KEY_COLUMN: task.key}
            rows.append(self.columns.typed(others) | result | own)
            answered.append(task)
        if self.rewards:
            examples = [task.example for task in answered]
            try:
                rows = with_rewards(
                    self.rewards, examples, rows, self.author.encoder, lambda at: answered[at].place
                )
            except BaseException:
                # The function can be mended, and the answers need not be written again.
                self.writer.set_aside(rows)
                raise
        self.writer.add(shard, rows, left_out)
        self._stop_if_limit_is_too_low(list(results.values()))
        return len(left_out)

    def _stop_if_limit_is_too_low(self, results: list[Row | LeftOut]) -> None:
        """Spares a long job that would end with nothing to teach. Its answers so far are kept."""
        if self.wasted is None:
            return
        # A row that was left out for another cause tells nothing about the limit.
        answers = [each for each in results if not isinstance(each, LeftOut) or each.is_at_limit]
        self.wasted = self.wasted + len(answers) if all(map(self._is_wasted, answers)) else None
        _, processes = rank_and_processes()
        if self.wasted is None or self.wasted * processes < _MOST_WASTED_ANSWERS:
            return
        if self.writer.has_a_whole_answer():
            # An earlier command or another process has had easier rows.
            self.wasted = None
            return
        raise ValueError(
            f"on its first {self.wasted} rows, the teacher used up max_completion_length "
            "before it began to answer, as in reasoning. Repeat this with a higher one. "
            "To store unfinished reasoning, set --reasoning keep_unfinished"
        )

    def _is_wasted(self, result: Row | LeftOut) -> bool:
        if isinstance(result, LeftOut):
            return True
        is_wanted = self.options.reasoning == "keep_unfinished"
        return not is_wanted and is_unfinished_thought(read_row(result, ColumnOptions()))

    def _shorter_answers(self, batch: list[_SourceRow], results: dict[str, Row | LeftOut]) -> dict[str, Row]:
        """The cut-off answers of the rows that cannot get longer ones. A server's failure is tried again."""
        failures = {
            key: result
            for key, result in results.items()
            if isinstance(result, LeftOut) and (result.is_rejected or not result.is_server_error)
        }
        kept = self.spare.rows(list(failures), cut_off=True)
        for _, task, _ in batch:
            if task.key in kept and failures[task.key].is_rejected:
                self.spare.note_rejected_limit(task.key)
                warnings.warn(
                    f"{task.place} keeps its cut-off answer. Try a lower max_completion_length, since "
                    f"{failures[task.key].cause}",
                    stacklevel=1,
                )
        return kept


def _open_sources(options: GenerateOptions) -> dict[str, Any]:
    """The rows of each split of the data, once it is clear that those which are asked for can be stored."""
    if options.dataset_name is None:
        return {}
    splits = open_splits(options.dataset_name, options.dataset_config, False, "train")
    stored = {name: pick_split(splits, name, "dataset_splits") for name in options.dataset_splits or splits}
    odd = [name for name in stored if not re.fullmatch(r"\w+(\.\w+)*", name)]
    if odd:
        raise ValueError(f"a split's name must be letters, digits and underscores, got {odd[0]!r}")
    return splits | stored


def _index(
    source: Source,
    turns_of: _TurnSplitter,
    columns: Columns,
    row_keys: RowKeys,
    options: GenerateOptions,
) -> _Split:
    """Gives each row of the store its key, and shows it to `columns`."""
    entries, fingerprint = {}, ""
    for number in source.numbers:
        example, others = _read(source.rows[number], options)
        for turn in turns_of(example) or [None]:
            part, its_others = _one_turn(example, others, turn)
            columns.see(part, its_others)
            key = row_keys.of_example(part)
            entries[key] = _Entry(number, turn)
            fingerprint = checksum([fingerprint, number, key, example.weight, others])
    for added in source.added:
        columns.see(added.example, added.columns)
        key = row_keys.of_example(added.example)
        entries[key] = _Entry(None, added=added)
        fingerprint = checksum([fingerprint, key, added.example.weight, added.columns])
    return _Split(source.rows, source.scan, entries, fingerprint)


def _turn_splitter(
    split: str, tokenizer: PreTrainedTokenizerBase | None, options: GenerateOptions
) -> _TurnSplitter:
    # A student is judged on a conversation's last answer, so those that it is judged on stay whole.
    if judging_split([split]) or options.seq_kd:
        return lambda _: []
    is_late = tokenizer is not None and options.teacher_system_prompt and writes_system_turn_last(tokenizer)
    return partial(
        turns_for_a_store, keeps_reasoning=options.reasoning != "drop", has_late_instruction=bool(is_late)
    )


def _one_turn(
    example: Example, others: dict[str, Any], turn: SingleTurn | None
) -> tuple[Example, dict[str, Any]]:
    """The example and the other columns that are stored for one `turn` of a row, or with None for all."""
    if turn is None:
        return example, others
    is_earlier = turn.position < min(example.prompt_turns, len(example.prompt))
    return turn.of(example), others | {EARLIER_TURN_COLUMN: is_earlier}


def _shards(name: str, split: _Split) -> Iterator[Shard]:
    keys = list(split.entries)
    for position, first in enumerate(range(0, len(keys), ROWS_A_SHARD)):
        yield Shard(name, position, keys[first : first + ROWS_A_SHARD])


def _manifest(
    author: Author,
    splits: dict[str, _Split],
    shards: list[Shard],
    schema: pyarrow.Schema,
    reward_code: str | None,
    options: GenerateOptions,
) -> dict[str, Any]:
    """The content of `gold_store.json`. Its `layout` covers all that a shard depends on but the answers."""
    sizes = {
        name: {
            "rows": len(split.entries),
            "shards": sum(shard.split == name for shard in shards),
            "fingerprint": split.scan.fingerprint,
        }
        for name, split in splits.items()
    }
    columns = {column.name: str(column.type) for column in schema}
    filters = [reward_code, options.reward_funcs, options.reward_weights, options.min_reward]
    return {
        "format_version": FORMAT_VERSION,
        "teacher": author.info._asdict(),
        "teacher_traits": author.traits,
        "settings": author.sampling
        | {name: getattr(options, name) for name in (*_SHAPING, *CONTEXT_OPTIONS)},
        "splits": sizes,
        "columns": columns,
        "layout": checksum([[split.fingerprint for split in splits.values()], sizes, columns, filters]),
    }


def _left_out(splits: dict[str, _Split], spare: Spare) -> dict[str, LeftOut]:
    found: dict[str, LeftOut] = {}
    for split in splits.values():
        found |= {split.place(key): note for key, note in spare.notes(list(split.entries)).items()}
    return found


def _read(row: Mapping[str, Any], options: GenerateOptions) -> tuple[Example, dict[str, Any]]:
    example = read_row(row, options)
    others = other_columns(example.row, example)
    if example.privileged_context:
        # Under this name no student reads it, and a teacher beside the store can.
        others[GenerateOptions.privileged_context_column] = example.privileged_context
    if example.completion is None or not example.prompt:
        return example, others
    # An answer keeps its own name too, so that one reward function serves both the source and the store.
    for name, value in example.row.items():
        plain = str(name).strip().lower()
        if plain in example.columns and plain in ANSWER_COLUMNS and plain != "completion":
            others.setdefault(name, value)
    if options.seq_kd:
        has_parts = example.last_turn is not None
        others.setdefault("source_completion", example.last_turn if has_parts else example.completion)
        example = replace(example, completion=None, last_turn=None, is_cut_off=False)
    return example, others


def _scan(
    rows: RowSource,
    name: str,
    tokenizer: PreTrainedTokenizerBase | None,
    turns_of: _TurnSplitter,
    options: GenerateOptions,
    quiet: bool,
) -> Scan:
    def check(example: Example) -> None:
        texts = [example.prompt, example.last_turn or example.completion, example.template_options]
        if _characters([*texts, example.privileged_context]) > MOST_ROW_CHARACTERS:
            raise ValueError(f"it is longer than a store's limit of {MOST_ROW_CHARACTERS:,} characters a row")
        if len(turns_of(example)) > MOST_SPLIT_TURNS:
            raise ValueError(
                f"its answers each need a row, but are more than the limit of {MOST_SPLIT_TURNS}"
            )
        if (
            tokenizer is None
            and not example.conversational
            and (example.completion is None or options.seq_kd)
        ):
            raise RefusedRowError("a chat server takes no raw text. Set chat_prompts=True")

    reading = DataOptions(**{entry.name: getattr(options, entry.name) for entry in fields(ColumnOptions)})
    reading.prompt_rules = options.prompt_rules
    validator = RowValidator(reading, True, [] if tokenizer is None else [tokenizer], check)
    validator.refusal_of_images = "it has an image, which a store cannot hold. Train from the teacher itself"
    scan = scan_dataset(rows, name, validator, False, quiet)
    check_contexts(scan, options)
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


def _characters(value: object) -> int:
    """How much text there is in nested lists and mappings."""
    if isinstance(value, dict | list):
        return sum(map(_characters, value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, str) else 0


def _find_teacher(options: GenerateOptions, spare: Spare) -> _Teacher:
    """Weights load only once the rows have been checked."""
    if options.teacher_model_server_url is None:
        tokenizer = engines.own_tokenizer(options)
        start, size = (engines.in_vllm, 256) if options.use_vllm else (engines.in_transformers, 16)
        return _Teacher(
            tokenizer, lambda is_chat: TokenAuthor(start(options, tokenizer), options, is_chat), size
        )
    client, model = connect(options)
    if options.teacher_server_api == "chat" or (
        options.teacher_server_api == "auto" and model.get("owned_by") != "vllm"
    ):
        return _Teacher(None, lambda _: ChatAuthor(client, model, options, spare), 16)
    engine = engines.on_server(options, client, spare)
    return _Teacher(engine.tokenizer, lambda is_chat: TokenAuthor(engine, options, is_chat), 256)


def connect(
    options: GenerateOptions, kind: type[TeacherClient] = TeacherClient
) -> tuple[TeacherClient, dict[str, Any]]:
    """A client for the server, and the teacher's `id` there, with what else the server says of it."""
    name, api = options.teacher_model_name_or_path, options.teacher_server_api
    client = kind(options.teacher_server_root, options.teacher_server_timeout)
    try:
        with client.expecting("an OpenAI-compatible server"):
            model = pick_model(client, name)
            listed = client.get("/v1/models")["data"]
            is_listed_name = name is None or model.get("owned_by") == "vllm"
            found = {"id": str(model["id"] if is_listed_name else name), "owned_by": model.get("owned_by")}
    except AccountError:
        raise
    except (RefusedError, ValueError):
        # A chat server need not list its models.
        if name is None or api == "vllm":
            raise
        return client, {"id": name}
    if name is not None and _is_another_model(name, model, api):
        raise ValueError(f"{client.name} does not run {name!r}, but {[each['id'] for each in listed]!r:.300}")
    if isinstance(model.get("max_model_len"), int):
        found["context"] = model["max_model_len"]
    if len(listed) == 1:
        found["only_model"] = str(model.get("root") or model["id"])
        # llama.cpp tells the size of its file, by which another model under the same alias shows.
        if isinstance(model.get("meta"), dict):
            found["size"] = model["meta"].get("size")
    return client, found


def _is_another_model(name: str, listed: dict[str, Any], api: str) -> bool:
    """Whether a server that would answer to any `name` has `listed` some other model."""
    if listed.get("owned_by") == "sglang":
        # It lists the hub name or the folder that it was started with. Its own examples ask for "default".
        return "/" in name and Path(name).name.partition(":")[0].lower() not in str(listed["id"]).lower()
    is_listed = name in (listed["id"], listed.get("root"))
    return api == "chat" and listed.get("owned_by") == "vllm" and not is_listed
