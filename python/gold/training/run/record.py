"""The record of a run: a JSON file in the output folder and in each checkpoint.

`upgrade_record` brings that of an earlier release up to date, so that other code reads only today's form.
"""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import fields
from enum import Enum
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from itertools import islice
from pathlib import Path
from typing import Any

from torch.utils.data import IterableDataset
from transformers import PreTrainedModel, TrainingArguments

import gold
from gold import disk
from gold.config import CHECKPOINTING_NAMES, GOLDConfig
from gold.data.lineage import Seen, lineage_of
from gold.data.rewriting import own_template
from gold.data.stored import is_stored
from gold.models.collectives import as_on_main_process
from gold.models.origin import (
    adapter_fingerprint,
    changed_settings,
    computing_settings,
    describe,
    digest,
    files_fingerprint,
    origin_of,
    weights_fingerprint,
)
from gold.models.sharding import asked_sharding
from gold.options.credentials import without_credentials
from gold.options.data import COLUMN_FIELDS
from gold.options.fields import TRL_DEFAULTS, changed
from gold.options.teachers import OWN_OPTIONS, teacher_name
from gold.teachers.served import ServedTeacher
from gold.tokens.adapters import RECORD, find_file
from gold.tokens.vocabulary import Vocabulary
from gold.training.defaults.memory import batch_for_same_step
from gold.training.parts import Recorded, RunParts
from gold.training.run_data import by_name
from gold.vllm.scoring import are_alike, is_same_model

FILE_NAME = RECORD
FORMAT_VERSION = 1
Record = dict[str, Any]

_PACKAGES = ("torch", "transformers", "tokenizers", "accelerate", "datasets", "peft", "deepspeed", "vllm")
# The starts of the names of settings that do not shape the student, or that a fingerprint covers.
_INCIDENTAL = (
    *("output_dir", "resume_", "run_name", "project", "trackio_", "wandb_", "report_to", "disable_tqdm"),
    *("log_", "logging_", "num_completions", "hub_", "push_", "overwrite_hub", "save_", "do_", "eval_"),
    *("per_device_eval", "local_rank", "ddp_", "dataset_num_proc", "generation_batch_size", "vllm_server_"),
    *("dataloader_num", "dataloader_p", "teacher_model_name", "teacher_tokenizer_name", "vllm_group_port"),
    *("teacher_model_server", "teacher_server_", "image_folder", "fetch_images", "dataset_test_size"),
)
_OF_READING = (
    *COLUMN_FIELDS,
    "use_privileged_context",
    "privileged_context_column",
    "teacher_prompt_template",
)
_SAMPLED_ROWS, _SAMPLED_TOKENS = 32, 4096
_SCALES_OF_AN_ADAPTER = ("lora_alpha", "alpha_pattern", "use_rslora", "alpha")


class DamagedError(ValueError):
    pass


def _tokenizer_fingerprint(vocabulary: Vocabulary) -> str:
    """Of what decides a model's input: each id's bytes, the template, and the token that ends a turn."""
    core, tokenizer = vocabulary.core, vocabulary.tokenizer
    shape = json.dumps([own_template(tokenizer), vocabulary.stop_ids[:1]], sort_keys=True)
    return digest([*map(core.token_bytes, range(len(core))), shape.encode()])


def make_record(parts: RunParts, args: GOLDConfig) -> Record:
    is_adapter = hasattr(parts.student, "active_peft_config")
    record = as_json(
        {
            "format_version": FORMAT_VERSION,
            "objective": " and ".join(dict.fromkeys(pairing.criterion.name for pairing in parts.pairings)),
            "student": _describe_student(parts.student, args),
            "fingerprints": parts.base_fingerprint,
            "base_files": origin_of(parts.student).fingerprint if is_adapter else None,
            "functions": {
                "reward_funcs": parts.rewards.names,
                "tools": parts.toolbox.names,
                # A function may read a constant that differs by process, such as its device.
                "the code of reward_funcs": as_on_main_process(parts.rewards.code_fingerprint),
                "the code of tools": as_on_main_process(parts.toolbox.code_fingerprint),
            },
            "reads_images": parts.student_vocabulary.processor is not None,
            "processes": args.world_size,
            "shares_files": False,
            "versions": {"gold": gold.__version__, **_versions()},
        }
    )
    return with_choices(without_credentials(record), parts, args)


def _describe_student(student: PreTrainedModel, args: GOLDConfig) -> Record:
    """For an adapter, this describes its base."""
    described, origin = describe(student, args.student_options), origin_of(student)
    if origin.folder is not None and origin.revision:
        described["commit"] = origin.revision
    if not origin.is_users:
        described["files"] = files_fingerprint(origin.folder)
    subfolder = origin.options.get("subfolder")
    if subfolder:
        described["subfolder"] = subfolder
    if hasattr(student, "active_peft_config"):
        described["config"] = computing_settings(student.config)
        described["adapter"] = origin.adapter_fingerprint
    elif not asked_sharding(args):
        described["fingerprint"] = weights_fingerprint(student.parameters())
    return described


def with_choices(record: Record, parts: RunParts, args: GOLDConfig) -> Record:
    """`record` with the settings, and with all else that depends on what gold chose."""
    fingerprints = {
        "student_tokenizer": _tokenizer_fingerprint(parts.student_vocabulary),
        "training_data": parts.training and parts.training.fingerprint,
    }
    if parts.training and parts.training.num_image_rows:
        fingerprints["training_images"] = parts.training.images_fingerprint
    if parts.training and (parts.rewards or parts.toolbox):
        fingerprints["columns_that_functions_may_read"] = parts.training.other_columns_fingerprint
    teachers, excerpts = _teachers(parts), parts.training and parts.training.excerpts
    return {
        **record,
        **without_credentials(as_json(teachers)),
        "fingerprints": {**record["fingerprints"], **teachers["fingerprints"], **fingerprints},
        "settings": settings(args),
        "reads_raw_prompts": _reads_raw_prompts(parts, args),
        "has_read_chats": parts.student_vocabulary.conversational,
        "data_with_paths": parts.training and parts.training.fingerprint_with_paths,
        "evaluation_rows": evaluation_fingerprint(parts),
        "stored_scores": _scores_fingerprint(parts),
        "held_out": parts.datasets.held_out and parts.datasets.held_out.as_json(),
        "is_stream": isinstance(parts.datasets.training_source, IterableDataset),
        "excerpts": digest([repr(sorted((excerpts or {}).items())).encode()]),
        "lineage": as_json([run._asdict() for run in _lineage(parts, args)]),
        "chosen": sorted(parts.choices.replaced),
        "choices": as_json([choice._asdict() for choice in parts.choices.made]),
    }


def _scores_fingerprint(parts: RunParts) -> str | None:
    """Of a few rows' scores. A teacher's weights do not tell all that shaped them, such as `lora_alpha`."""
    rows: Any = parts.datasets.training_source
    if not (parts.training and parts.training.scored):
        return None
    if isinstance(rows, IterableDataset):
        sample = list(islice(rows, _SAMPLED_ROWS))
    else:
        sample = [rows[number] for number in range(0, len(rows), len(rows) // _SAMPLED_ROWS + 1)]
    scores = (row.get("top_logprobs") for row in sample if is_stored(row))
    return digest(repr(each if each is None else each[:_SAMPLED_TOKENS]).encode() for each in scores)


def _lineage(parts: RunParts, args: GOLDConfig) -> list[Seen]:
    """The run's own part says how to read its data, or the source of its store."""
    lineage = parts.datasets.lineage_with(parts.training)
    columns = dict(parts.training.source_columns) if parts.training else {}
    columns |= {name: getattr(args, name) for name in changed(args, _OF_READING)}
    for spec in parts.teachers.specs:
        context = (spec.store and spec.store.context) or {}
        columns |= {name: value for name, value in context.items() if name in _OF_READING}
    return [*lineage[:-1], lineage[-1]._replace(columns=columns)] if parts.training else lineage


def evaluation_fingerprint(parts: RunParts) -> str:
    scans = [parts.datasets.scan(rows, name) for name, rows in by_name(None, parts.eval_dataset).items()]
    return digest(f"{scan.fingerprint} {scan.images_fingerprint}".encode() for scan in scans)


def _reads_raw_prompts(parts: RunParts, args: GOLDConfig) -> bool:
    """Whether the run learnt from raw text, because no model has a template or a store was written so."""
    if parts.training is None or parts.student_vocabulary.conversational:
        return False
    return not args.prompt_rules.is_chat or bool(parts.training.scored)


def _teachers(parts: RunParts) -> Record:
    """With several, `teacher` and its fingerprints stand for all."""
    described, weights, tokenizers = {}, {}, {}
    for (criterion, teacher, id), spec in zip(parts.pairings, parts.teachers.specs, strict=True):
        args = spec.args
        described[id] = dict(teacher.describe()) | (
            {"kind": args.teacher_model_kind} if args.teacher_model_kind else {}
        )
        if teacher.model is not None and not args.teacher_model_kind:
            described[id]["files"] = files_fingerprint(origin_of(teacher.model).folder)
            described[id]["adapter"] = adapter_fingerprint(origin_of(teacher.model).adapter_folder)
            adapter = (
                vars(teacher.model.active_peft_config) if hasattr(teacher.model, "active_peft_config") else {}
            )
            scales = {name: as_json(adapter[name]) for name in _SCALES_OF_AN_ADAPTER if name in adapter}
            described[id]["config"] = computing_settings(teacher.model.config) | scales
        if isinstance(teacher, ServedTeacher):
            described[id]["signature"] = [round(log, 4) for log in teacher.server.signature]
        weights[id] = described[id].pop("fingerprint")
        tokenizers[id] = _tokenizer_fingerprint(criterion.aligner.teacher)
        if id is None:
            fingerprints = {"teacher": weights[id], "teacher_tokenizer": tokenizers[id]}
            return {"teacher": described[id], "fingerprints": fingerprints}
        own = {name: getattr(args, name) for name in OWN_OPTIONS}
        described[id] |= {"objective": criterion.name, "settings": _shaping(own)}
    return {
        "teacher": {"name": " and ".join(map(str, described)), "revision": None, "commit": None},
        "teachers": described,
        "fingerprints": {
            "teacher": digest([json.dumps(weights, sort_keys=True).encode()]),
            "teacher_tokenizer": digest([json.dumps(tokenizers, sort_keys=True).encode()]),
            **{f"teacher {id!r}": fingerprint for id, fingerprint in weights.items()},
        },
    }


def settings(args: GOLDConfig) -> Record:
    return without_credentials(
        as_json({entry.name: getattr(args, entry.name) for entry in fields(args) if entry.init})
    )


def refreshed(record: Record, args: GOLDConfig) -> Record:
    """With the settings that training reads as it goes, which may have been assigned to since."""
    live = {entry.name for entry in fields(TrainingArguments)} | {"lmbda", "lmbda_warmup_steps", "seq_kd"}
    now = {name: value for name, value in settings(args).items() if name in live}
    return {**record, "settings": record["settings"] | now}


def resumed_choices(saved: Record, parts: RunParts) -> Recorded:
    """Returns what the run with the record `saved` chose, for the run of `parts` that resumes it."""
    known = [run.keys for run in parts.datasets.lineage_with(parts.training)]
    lineage = lineage_of(saved) if "lineage" in saved else []
    has_other_data = any(run.keys not in known for run in lineage if not run.is_made)
    saved, args = upgrade_record(saved), parts.choices.args
    settings = saved["settings"]
    settings = settings | batch_for_same_step(settings, saved["processes"], parts.choices)
    if args.can_sample and "uld_crossentropy_weight" in saved["chosen"]:
        # gold chose that weight for the data's answers. On samples it would only harden them.
        settings = settings | {"uld_crossentropy_weight": args.uld_crossentropy_weight}
    return Recorded(
        settings, (saved.get("held_out") or {}).get("version", 1), lineage if has_other_data else None
    )


def typed_settings(record: Record) -> Record:
    """A run's settings as the user gave them, before gold chose the rest."""
    unset = {entry.name: entry.default for entry in fields(GOLDConfig)}
    chosen = {*record["chosen"], *(CHECKPOINTING_NAMES if CHECKPOINTING_NAMES[0] in record["chosen"] else ())}
    return {name: unset[name] if name in chosen else value for name, value in record["settings"].items()}


@cache
def _versions() -> dict[str, str]:
    found = {}
    for name in _PACKAGES:
        try:
            found[name] = version(name)
        except PackageNotFoundError:
            continue
    return found


def as_json(value: object) -> Any:
    if hasattr(value, "to_dict"):
        value = value.to_dict()
    if isinstance(value, Mapping):
        return {str(key): as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(as_json, value))
    if isinstance(value, Enum):
        return value.value
    return value if isinstance(value, int | float | None) else str(value)


def write(folder: Path, record: Record) -> None:
    disk.replace(folder / FILE_NAME, json.dumps(record, indent=2).encode() + b"\n")


def read(folder: Path) -> Record | None:
    """None for a folder with no record."""
    path = folder / FILE_NAME
    if not path.exists():
        return None
    try:
        record = json.loads(path.read_bytes())
        is_newer = record["format_version"] > FORMAT_VERSION
    except (ValueError, KeyError, TypeError) as error:
        raise DamagedError(f"{path} is damaged: {error!r}") from None
    if is_newer:
        raise ValueError(f"{path} has format {record['format_version']}, which needs a newer gold")
    return record


def read_if_whole(folder: Path) -> Record | None:
    with suppress(DamagedError):
        return read(folder)
    return None


def copy_record(name: str, folder: Path) -> Record | None:
    """Copies any record of the model `name` to one in `folder` that was made from it. Returns the record."""
    path = find_file(name, FILE_NAME, {})
    record = None if path is None else read_if_whole(path.parent)
    if record:
        write(folder, {key: value for key, value in record.items() if key not in ("files", "checksums")})
    return record


def _shaping(settings: Record) -> Record:
    return {name: value for name, value in settings.items() if not name.startswith(_INCIDENTAL)}


def settings_digest(settings: Record) -> str:
    return digest([json.dumps(_shaping(settings), sort_keys=True).encode()])


def teachers_of(record: Record) -> Mapping[str | None, Record]:
    """Returns a run's teachers by their ids. That of an only teacher is None."""
    return record.get("teachers", {None: record["teacher"]})


def run_id(record: Record | None) -> str | None:
    """A record from before runs had ids goes by its settings and fingerprints."""
    if record is None:
        return None
    return record.get("run_id") or settings_digest(record["settings"] | record["fingerprints"])


def changes(saved: Record, current: Record) -> dict[str, tuple[Any, Any]]:
    """The old and the new value of each setting that shapes the student."""
    old, new = (
        _shaping(run["settings"])
        | {name: run[name] for name in ("objective", "processes", "evaluation_rows") if name in run}
        | run["functions"]
        | {
            f"{name} of teacher {id!r}": value
            for id, teacher in run.get("teachers", {}).items()
            for name, value in teacher["settings"].items()
        }
        for run in (upgrade_record(saved), current)
    )
    # It shapes no student. It cannot join the incidental settings, since older runs' ids were made with it.
    new.pop("vllm_gpu_memory_utilization", None)
    return changed_settings(old, new)


def differences(saved: Record, current: Record) -> list[str]:
    """What `current` trains on that `saved` did not."""
    found = []
    for name, value in saved["fingerprints"].items():
        if value != current["fingerprints"].get(name, value):
            was = (
                f" (it was {saved['teacher'].get('kind') or saved['teacher']['name']!r})"
                if name == "teacher" and "teachers" not in saved
                else ""
            )
            found.append(name if name.endswith("'") else f"the {name.replace('_', ' ')}{was}")
    old_teachers, new_teachers = teachers_of(saved), teachers_of(current)
    # It decides who answers a shared row, and which probe of hidden states is whose.
    if list(old_teachers) != list(new_teachers) and not found:
        found.append(f"the order of the teachers (it was {', '.join(map(str, old_teachers))})")
    for id in old_teachers.keys() & new_teachers.keys():
        names = changed_settings(old_teachers[id].get("config", {}), new_teachers[id].get("config", {}))
        if names and not found:
            found.append(f"the config of {teacher_name(id)} ({', '.join(names)})")
        if not (found or _is_served_alike(old_teachers[id], new_teachers[id])):
            found.append(f"the served model of {teacher_name(id)} (it was {old_teachers[id]['name']!r})")
        old, new = (teachers[id].get("store") or {} for teachers in (old_teachers, new_teachers))
        # The first stores did not say what their teacher had read.
        names = {
            name: old[name] for name in ("top_k", "context") if old.get(name) not in (None, new.get(name))
        }
        if names and new and not found:
            found.append(f"the store of {teacher_name(id)} (its {' and '.join(names)})")
    # Any of the differences above would also have changed these.
    if not found and len({run.get("stored_scores") for run in (saved, current)} - {None}) > 1:
        found.append("the store's scores")
    if saved.get("excerpts", current["excerpts"]) != current["excerpts"] and "the training data" not in found:
        found.append("the split of long rows")
    # Unlike the fingerprint of the base in memory, that of its files covers the embeddings.
    of_files = {saved.get("base_files"), current.get("base_files")} - {None}
    if len(of_files) > 1 and "the base model" not in found:
        found.append("the base model")
    return found


def _is_served_alike(old: Record, new: Record) -> bool:
    """A served teacher's fingerprint is only of its folder's name. Any other teacher passes."""
    if "signature" not in old or "signature" not in new:
        return True
    return is_same_model(old["name"], new["name"]) and are_alike(old["signature"], new["signature"])


_ONCE_THE_DEFAULT_MEMORY_SHARE = 0.9


def upgrade_record(saved: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `saved` with the settings and facts that its release did not write, as they then were.

    `held_out` and `run_id` stay out where they are missing, since the record cannot tell them.
    """
    settings = dict(saved["settings"])
    if "chosen" not in saved:
        # That release chose nothing, and had TRL's defaults.
        settings = {"defaults": "trl"} | settings
        if settings.get("vllm_gpu_memory_utilization") == _ONCE_THE_DEFAULT_MEMORY_SHARE:
            settings["vllm_gpu_memory_utilization"] = None
    # An option that came later is at TRL's value, or else at its default: both leave a run as it was.
    gained = {entry.name: entry.default for entry in fields(GOLDConfig) if entry.kw_only}
    lacking = {"chosen": [], "shares_files": False, "functions": {}, "earlier_settings": []}
    return lacking | dict(saved) | {"settings": gained | TRL_DEFAULTS | settings}
