"""An output folder holds one run. It is locked while that runs, and an earlier run is set aside."""

import filecmp
import logging
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

from gold import disk
from gold.models import derived
from gold.models.origin import adapter_fingerprint
from gold.rollout import new_prompts, teacher_answers
from gold.tokens.adapters import BASE, EARLIER
from gold.training import reporting
from gold.training.run import checkpoints, record

logger = logging.getLogger(__name__)

# A push to the hub leaves out names that begin with an underscore.
_LOCK, _STARTING, _MOVING = "_lock", "_starting", "moving"
REPORT, ANSWERS, FIRST_ANSWERS = "gold_report.html", "gold_answers.jsonl", "_first_answers.json"
BASELINE, JUDGES_REPLIES = "_baseline", "_judge"
EVAL_REPORT, EVAL_ANSWERS = "gold_eval.html", "gold_eval.jsonl"
_REPORTS = (REPORT, ANSWERS, EVAL_REPORT, EVAL_ANSWERS, new_prompts.FILE_NAME)
QUOTING = (reporting.FILE_NAME, teacher_answers.FILE_NAME, *_REPORTS)
"""The files that quote the data."""
_WEIGHTS = ("model*.safetensors*", "pytorch_model*.bin*", "adapter_model.*", "adapter_config.json")
_COMPANIONS = (
    *("config.json", "generation_config.json", "training_args.bin", "trainer_state.json", "all_results.json"),
    *("tokenizer.json", "tokenizer_config.json", "vocab.json", "vocab.txt", "merges.txt"),
    *("special_tokens_map.json", "added_tokens.json", "chat_template.*", "additional_chat_templates"),
    *("tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "*processor_config.json"),
    *("train_results.json", "eval_results.json", *_REPORTS, BASE, derived.FILE_NAME),
)
_CODE = ("modeling_*.py", "configuration_*.py", "tokenization_*.py")
CARD = "README.md"
_KEY_OF_A_MODEL_CARD = re.compile(rb"^(base_model|library_name|pipeline_tag|model-index):", re.MULTILINE)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """The system frees the lock when its process dies."""
    lock = FileLock(folder / _LOCK)
    try:
        # Long enough for another process's `check_free`.
        lock.acquire(timeout=0.5)
    except Timeout:
        raise BlockingIOError(
            f"another run is using {folder}. Wait for it to end, or choose another output_dir"
        ) from None
    try:
        yield
    finally:
        lock.release()


def check_free(folder: Path) -> None:
    if (folder / _LOCK).exists():
        with locked(folder):
            pass


def begin_start(folder: Path, settings: record.Record) -> None:
    """Until `end_start`, `was_starting` tells that the folder's files are not this run's."""
    if outputs(folder):
        disk.replace(folder / _STARTING, _start_digest(settings).encode())


def end_start(folder: Path) -> None:
    (folder / _STARTING).unlink(missing_ok=True)


def was_starting(folder: Path, settings: record.Record) -> bool:
    path = folder / _STARTING
    return path.exists() and path.read_text() == _start_digest(settings)


def _start_digest(settings: record.Record) -> str:
    # On a CPU, the precision is chosen only once the student is loaded.
    return record.settings_digest(settings | {"bf16": None})


def _matching(folder: Path, patterns: Sequence[str]) -> list[Path]:
    return sorted({path for pattern in patterns for path in folder.glob(pattern)})


def student_files(folder: Path) -> list[Path]:
    """What a saved student consists of. The folder may hold anything else beside it."""
    adapters = [path.parent for path in folder.glob("*/adapter_config.json")]
    weights = _matching(folder, _WEIGHTS) + list(filter(_is_named_adapter, adapters))
    if not (weights or (folder / EARLIER / _MOVING).exists()):
        return []
    cards = [folder / CARD] if has_model_card(folder) else []
    has_code = any(b'"auto_map"' in path.read_bytes() for path in folder.glob("*config.json"))
    return weights + _matching(folder, _COMPANIONS + _CODE * has_code) + cards


def has_model_card(folder: Path) -> bool:
    """Whether the folder's README is a model's. That of a project or of a data set must stay as it is."""
    text = (folder / CARD).read_bytes() if (folder / CARD).is_file() else b""
    return text.startswith(b"---") and bool(_KEY_OF_A_MODEL_CARD.search(text.split(b"---")[1]))


def check_log_is_golds(folder: Path) -> None:
    """Refuses a folder in which a user's file has the name of the log of samples, and would be moved."""
    log = folder / reporting.FILE_NAME
    if log.is_file() and not reporting.is_log(log):
        raise ValueError(f"{log} is where a run logs its samples. Rename it, or choose another output_dir")


def clashing(staged: Path, folder: Path) -> list[Path]:
    """The user's own files, or edits to the saved student's settings, that `staged` would overwrite."""
    paths = _matching(folder, _COMPANIONS)
    if student_files(folder):
        paths = [path for path in paths if path.suffix in (".json", ".jinja")]
    return [
        path
        for path in paths
        if (staged / path.name).is_file() and not filecmp.cmp(path, staged / path.name, shallow=False)
    ]


def follow(name: str, folder: Path) -> str:
    """Returns where the model `name` went, if it lay in `folder` and the run there has set it aside."""
    place, root = Path(name).expanduser().resolve(), folder.resolve()
    if not place.is_relative_to(root):
        return name
    run = record.read_if_whole(folder)
    moved = [earlier / place.relative_to(root) for earlier in folder.glob(f"{EARLIER}/[0-9]*")]
    moved = [path for path in moved if _matching(path, _WEIGHTS)]
    models = [run["student"], *record.teachers_of(run).values()] if run else []
    # An adapter is recorded under its base's name, and is known by its weights.
    adapters = {model.get("adapter") for model in models} - {None}
    for path in moved:
        if place == root and adapters and adapter_fingerprint(path) in adapters:
            return str(path)
    recorded = {Path(str(model.get("name"))).expanduser().resolve() for model in models}
    for path in moved:
        # The run has been resumed before.
        if path.resolve() in recorded and place not in recorded:
            return str(path)
    # A run that began from its own folder may since have saved its student or a checkpoint over that name.
    is_own = place == root or record.run_id(record.read_if_whole(place)) == record.run_id(run)
    is_overwritten = place in recorded and is_own
    if _matching(place, _WEIGHTS) and not is_overwritten:
        return name
    if is_overwritten:
        moved = [path for path in moved if record.run_id(record.read_if_whole(path)) != record.run_id(run)]
    return str(max(moved, key=lambda path: (len(str(path)), path), default=name))


def _is_named_adapter(folder: Path) -> bool:
    """peft saves a student's further adapters in subfolders, and one card for all of them above."""
    stands_alone = (folder / CARD).exists() or (folder / record.FILE_NAME).exists()
    return (folder.parent / CARD).exists() and not (
        stands_alone or folder.name.startswith(("checkpoint-", "_"))
    )


def outputs(folder: Path) -> list[Path]:
    others = _matching(folder, [reporting.FILE_NAME, BASELINE, JUDGES_REPLIES])
    return [*checkpoints.listed(folder), *student_files(folder), *others]


def set_aside(folder: Path, paths: Sequence[Path]) -> Path | None:
    """Moves `paths` to a new folder, with a copy of the record and of the completions, and says where."""
    moving = folder / EARLIER / _MOVING
    if not (paths or moving.exists()):
        return None
    # After a kill, the rest of a run joins what was moved before.
    moving.mkdir(parents=True, exist_ok=True)
    for path in _matching(folder, [record.FILE_NAME, reporting.FILE_NAME]):
        if path not in paths:
            shutil.copyfile(path, moving / path.name)
    for path in paths:
        path.replace(moving / path.name)
    place = next(path for number in count(1) if not (path := moving.with_name(str(number))).exists())
    moving.rename(place)
    disk.sync(place, place.parent, folder)
    logger.warning(f"{folder} held earlier results, which are now in {place}")
    return place


def install_student(staged: Path, folder: Path) -> None:
    """Moves a student that is whole in `staged` over any that `folder` has."""
    disk.sync(*staged.rglob("*"))
    stale = [path for path in _matching(folder, _WEIGHTS) if not (staged / path.name).exists()]
    for path in list(filter(Path.is_file, staged.rglob("*"))):
        target = folder / path.relative_to(staged)
        # The user may have written or edited the card.
        if not (target == folder / CARD and target.exists()):
            target.parent.mkdir(parents=True, exist_ok=True)
            path.replace(target)
    for path in stale:
        path.unlink()
    disk.sync(folder)
