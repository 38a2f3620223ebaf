"""`gold check`: what `gold train` would do with the same flags, without loading any weights."""

import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path

import psutil
import torch
from torch.utils.data import IterableDataset
from transformers import get_scheduler

from gold.cli.job import check_baseline, check_held_out, read_job
from gold.config import GOLDConfig
from gold.data.example import EncodedTurn
from gold.data.scan import Scan
from gold.data.tokenize import TokenizedPair
from gold.evaluation.pairwise import PairwiseJudge
from gold.evaluation.report import shortened, visible
from gold.evaluation.run import held_out_comparison
from gold.tokens.aligner import Aligner
from gold.tokens.vocabulary import Vocabulary, load_tokenizer
from gold.training.defaults.choices import HEADING
from gold.training.parts import RunParts
from gold.training.preflight import DryRun
from gold.training.run.resuming import check_named_checkpoint, wanted_checkpoint
from gold.training.variation import variation_of

_SHOWN_CHARACTERS, _SHOWN_VARIATIONS = 400, 3


def main(argv: Sequence[str]) -> None:
    job = read_job(argv, "check")
    rows, checkpoint = job.train_dataset, wanted_checkpoint(job.args.resume_from_checkpoint)
    if isinstance(checkpoint, str):
        check_named_checkpoint(checkpoint)
    if checkpoint:
        job = job.as_resumed()
    builder = job.builder()
    args, parts = builder.args, builder.build()
    if parts.teaching.nothing_to_learn:
        raise ValueError(parts.teaching.nothing_to_learn)
    _try_schedule(args)
    if args.prompt_writer:
        load_tokenizer(args.prompt_writer, trust_remote_code=args.trust_remote_code)
    check_held_out(parts, args, job)
    if job.has_baseline:
        check_baseline(job, builder)
    if job.judging.judge:
        PairwiseJudge(job.judging.judge, args.trust_remote_code, Path(args.output_dir))
    if parts.eval_dataset is not None:
        held_out_comparison(parts.datasets.evaluation_rows(parts.eval_dataset), args, job.judging)
    scans = [found for *_, found in parts.datasets.scans]
    is_stream = isinstance(rows, IterableDataset)
    sections: dict[str, list[str]] = {}
    for index in range(len(parts.pairings)):
        sections |= _about_teacher(parts, index)
    # Each of several teachers has its lengths in its own section.
    own = _lengths(parts, parts.dry_runs[0]) if parts.dry_runs and parts.pairings[0].id is None else ()
    sections["Rows"] = [*_rows(scans, is_stream), *own]
    variation = variation_of(parts, rows, job.other_splits)
    if variation is not None:
        sections["Prompts and their variations"] = [
            f"{label} {shortened(visible(text), _SHOWN_CHARACTERS)}"
            for pair in variation.samples(_SHOWN_VARIATIONS)
            for label, text in zip(("real:  ", "varied:"), pair, strict=True)
        ]
    sections["Memory for each process, at its peak"] = _memory(parts, args)
    choices = parts.choices.text()
    if choices:
        sections[HEADING] = choices.split("\n")
    for title, lines in sections.items():
        print(f"{title}\n" + "".join(f"  {line}\n" for line in lines))


def _try_schedule(args: GOLDConfig) -> None:
    """transformers checks a schedule's options only as it makes one."""
    optimizer = torch.optim.SGD([torch.zeros(1)], args.learning_rate)
    try:
        get_scheduler(
            args.lr_scheduler_type, optimizer, 0, max(args.max_steps, 10**9), args.lr_scheduler_kwargs
        )
    except TypeError as error:
        raise ValueError(f"lr_scheduler_kwargs do not fit {args.lr_scheduler_type.value}: {error}") from error


def _about_teacher(parts: RunParts, index: int) -> dict[str, list[str]]:
    criterion, teacher, id = parts.pairings[index]
    trial = parts.dry_runs.get(index)
    sections = {
        "Objective": [criterion.name],
        **(_example(criterion.aligner, trial.first_pair) if trial else {}),
        "Vocabularies": _vocabularies(criterion.aligner),
    }
    if id is None:
        return sections
    assert parts.training is not None
    rows, weight = len(parts.training.by_teacher.get(id, ())), parts.tokenizer.router.weights[id]
    about = [
        teacher.describe()["name"],
        f"teaches {rows:,} of {len(parts.training.usable):,} training rows",
        f"weight, in a row with no teacher_id: {weight:g}",
        *(_lengths(parts, trial) if trial else ()),
    ]
    return {f"Teacher {id!r}": about} | {f"{title}, for {id!r}": lines for title, lines in sections.items()}


def _example(aligner: Aligner, pair: TokenizedPair) -> dict[str, list[str]]:
    sections = {}
    for vocabulary, ids in ((aligner.student, pair.student), (aligner.teacher, pair.teacher)):
        text = "".join(_marked(vocabulary, turn) for turn in ids.turns)
        stop_id = vocabulary.main_stop_id(pair.conversational)
        stop = (
            "none"
            if stop_id is None
            else f"{vocabulary.tokenizer.convert_ids_to_tokens(stop_id)} (id {stop_id})"
        )
        title = f"The {vocabulary.role} reads this, and ⟦this⟧ is supervised"
        sections[title] = [*text.split("\n"), "", f"stop token: {stop}"]
    return sections


def _marked(vocabulary: Vocabulary, turn: EncodedTurn) -> str:
    def shown(ids: list[int]) -> str:
        spell = vocabulary.tokenizer.convert_ids_to_tokens
        data = b"".join(vocabulary.core.token_bytes(id) or spell(id).encode() for id in ids)
        return shortened(visible(data.decode(errors="replace"), kept="\n"), _SHOWN_CHARACTERS)

    return shown(turn.context) + (f"⟦{shown(turn.completion)}⟧" if turn.completion else "")


def _vocabularies(aligner: Aligner) -> list[str]:
    matches, sizes = len(aligner.matches), (len(aligner.student.core), len(aligner.teacher.core))
    return [
        f"{matches:,} ids match: {matches / sizes[0]:.0%} of the student's {sizes[0]:,}, "
        f"and {matches / sizes[1]:.0%} of the teacher's {sizes[1]:,}"
    ]


def _rows(scans: list[Scan], is_stream: bool) -> Iterator[str]:
    for found in scans:
        yield (
            f"{found.name}{', at its start' if is_stream else ''}: {len(found.usable):,} usable "
            f"({found.completions:,} with a completion), {found.unusable:,} unusable"
        )
        yield from (f"  {fault}" for fault in found.faults)
        if found.fitting is not None and len(found.fitting) < len(found.usable):
            yield f"  left out, for a prompt that is too long: {len(found.usable) - len(found.fitting):,}"


def _lengths(parts: RunParts, trial: DryRun) -> Iterator[str]:
    yield f"in {len(trial.student_lengths):,} training rows:"
    for role, lengths in (("student", trial.student_lengths), ("teacher", trial.teacher_lengths)):
        yield f"  {role} tokens: median {statistics.median(lengths):,.0f}, longest {max(lengths):,}"
    yield f"  truncated: {trial.truncated_rows:,} at max_length={parts.tokenizer.options.max_length}"
    tokens = trial.completion_tokens + trial.unread_tokens
    if tokens:
        yield f"  supervised: {trial.supervised_tokens / tokens:.1%} of the student's completion tokens"


def _memory(parts: RunParts, args: GOLDConfig) -> list[str]:
    sizes = parts.peak_memory()
    if args.device.type == "cpu":
        # This process holds what the run's will, except for weights and steps.
        sizes["libraries, tokenizers and data"] = psutil.Process().memory_info().rss
    sizes["total, before any sharding"] = sum(sizes.values())
    return [f"{name}: {size / 1e9:.2f} GB" for name, size in sizes.items()]
