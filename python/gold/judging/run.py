"""Judges a training run: its student before and after, and its teacher."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from transformers import GenerationConfig, TrainerCallback

from gold.data.episode import Episode
from gold.data.multi_teacher import teacher_name
from gold.data.rows import read_row
from gold.judging.answers import Answer, find_disagreements, write_answers
from gold.judging.comparison import FORMAT_VERSION, Comparison, Entrant, prepare_comparison
from gold.judging.options import JudgingOptions, final_answer
from gold.judging.report import SHOWN_ROWS
from gold.judging.scorers import USUAL, means
from gold.models.generation import sample
from gold.models.identity import digest
from gold.models.speed import tuned
from gold.options.data import ColumnOptions
from gold.rollout.answers import Row
from gold.rollout.writer import Sampler
from gold.teachers.averaged import AveragedTeacher
from gold.teachers.own import OwnTeacher
from gold.teachers.protocol import Teacher
from gold.training.run import disk
from gold.training.run.folder import FIRST_ANSWERS
from gold.training.trainer import GOLDTrainer

_MOST_ANSWERS = 128
_LEAST_ROOM = 64
_FROM_EVALUATION = ("bits_per_byte", "loss", "cross_entropy", "top1_agreement")


def held_out_comparison(rows: Any, columns: ColumnOptions, options: JudgingOptions) -> Comparison:
    rows, limit = list(rows), _MOST_ANSWERS if options.max_answers is None else options.max_answers
    return prepare_comparison(rows, [read_row(row, columns) for row in rows], options, limit)


def _is_live(teacher: Teacher) -> bool:
    return teacher.model is not None or teacher.is_remote


def _stored_answer(episode: Episode) -> Answer:
    return Answer(final_answer(episode), "", not episode.is_cut_off, [])


class Judge(TrainerCallback):
    """Keeps the student's first answers in the output folder, for a run that is resumed."""

    def __init__(self, trainer: GOLDTrainer, options: JudgingOptions) -> None:
        self._trainer, self._options, self._parts = trainer, options, trainer._parts
        rows = self._parts.datasets.evaluation_rows(trainer.eval_dataset)
        self._comparison = held_out_comparison(rows, trainer.args, options)
        self._path = Path(trainer.args.output_dir) / FIRST_ANSWERS
        self._is_live = all(_is_live(pairing.teacher) for pairing in self._parts.pairings)
        trainer._has_judge = True
        self._references: list[str | None] = []
        self._best_metric = (trainer.args.metric_for_best_model or "loss").removeprefix("eval_")
        wants_scores = options.scorers or options.answer_column or self._best_metric in USUAL
        if trainer.args.eval_strategy != "no" and wants_scores:
            trainer._score_completions = self._score_completions

    def _score_completions(self, completions: list[str], rows: list[Row]) -> Mapping[str, float]:
        episodes = [read_row(row, self._trainer.args) for row in rows]
        self._references = self._references or list(map(self._options.reference, rows, episodes))
        if all(reference is None for reference in self._references):
            self._references = [answer.text for answer in self._teachers_answers(rows)] or self._references
        texts = [
            final_answer(replace(each, completion=text, last_turn=None))
            for each, text in zip(episodes, completions, strict=True)
        ]
        return means(self._options.score(texts, rows, self._references))

    def on_evaluate(self, args: Any, state: Any, control: Any, metrics: Any = None, **_: Any) -> None:
        if args.load_best_model_at_end and f"eval_{self._best_metric}" not in metrics:
            names = ", ".join(name.removeprefix("eval_") for name in metrics)
            raise ValueError(f"metric_for_best_model is {self._best_metric!r}, but the run has only {names}")
        if state.global_step == 0 and self._comparison.rows:
            answers = self._answers("the untrained student")
            # A scorer that fails should do so before the run, and not after it.
            self._options.score(
                [each.text for each in answers], self._comparison.rows, self._stand_ins(answers)
            )
            if args.should_save:
                disk.replace(self._path, json.dumps({**self._key, "answers": answers}).encode())

    def _stand_ins(self, answers: list[Answer]) -> list[str | None]:
        references = self._comparison.references
        return references if any(each is not None for each in references) else [each.text for each in answers]

    @property
    def _key(self) -> dict[str, Any]:
        prompts = digest(
            repr(episode.prompt).encode(errors="replace") for episode in self._comparison.episodes
        )
        return {
            "format_version": FORMAT_VERSION,
            "run_id": self._trainer._record["run_id"],
            "prompts": prompts,
        }

    def _first_answers(self) -> list[Answer]:
        with suppress(OSError, ValueError):
            saved = json.loads(self._path.read_bytes())
            if self._key.items() <= saved.items():
                return [Answer(*answer) for answer in saved["answers"]]
        return []

    def _greedy(self, role: str, id: str | None) -> GenerationConfig:
        greedy = self._trainer._greedy("student" if role == "student" else teacher_name(id))
        if role == "student" and self._room is not None:
            greedy.max_new_tokens = min(greedy.max_new_tokens, self._room)
        return greedy

    @cached_property
    def _room(self) -> int | None:
        """The tokens that the student may write, where gold chose a limit with no answers to go by.

        An untrained student seldom stops, and would take long to reach that limit on every row.
        """
        trainer = self._trainer
        if "max_completion_length" not in self._parts.choices.replaced or trainer.args.defaults == "trl":
            return None
        if not (self._is_live and all(episode.completion is None for episode in self._comparison.episodes)):
            return None
        longest = max((len(each.ids) for each in self._teachers_answers(self._comparison.rows)), default=0)
        return max(2 * longest, _LEAST_ROOM)

    def _write(
        self, name: str, sampler: Sampler, id: str | None, role: str, rows: Sequence[Row]
    ) -> list[Answer]:
        trainer, greedy = self._trainer, self._greedy(role, id)
        collator = self._parts.collator if role == "student" else self._parts.collator_of(id)
        with trainer.accelerator.autocast(), tuned(trainer.args):
            writer = trainer._writer(collator, role, sampler, greedy)
            return write_answers(name, writer, rows, trainer.args.eval_batch_size)

    def _answers(self, name: str) -> list[Answer]:
        return self._write(name, partial(sample, self._trainer.model), None, "student", self._comparison.rows)

    def _teachers_answers(self, rows: Sequence[Row]) -> list[Answer]:
        """Each row is answered by its main teacher, or by its store. None is, if a store only scored one."""
        trainer, router = self._trainer, self._parts.roster.router
        episodes = [read_row(row, trainer.args) for row in rows]
        answers: dict[int, Answer] = {}
        for _, teacher, id in self._parts.pairings:
            own = [n for n, each in enumerate(episodes) if router is None or router.main_teacher(each) == id]
            if not _is_live(teacher):
                if not all((stored := episodes[n].stored) and stored.is_by_teacher for n in own):
                    return []
                answers |= {n: _stored_answer(episodes[n]) for n in own}
                continue
            name = "the teacher" if id is None else f"teacher {id!r}"
            # A teacher that follows the student answers differently at the end than at the start.
            is_fixed = not isinstance(teacher, AveragedTeacher | OwnTeacher)
            sampler = partial(trainer._answer_once, id, True) if is_fixed else teacher.sample
            written = self._write(name, sampler, id, "teacher", [rows[n] for n in own])
            answers |= dict(zip(own, written, strict=True))
        return [answers[n] for n in range(len(rows))]

    def compare(self) -> Comparison:
        """After training. Every process calls it."""
        trainer, comparison, is_live = self._trainer, self._comparison, self._is_live
        last = trainer.evaluate()
        first = next(log for log in trainer.state.log_history if "eval_loss" in log)

        def metrics(log: Mapping[str, float], prefix: str = "eval_") -> dict[str, float]:
            return {name: log[prefix + name] for name in _FROM_EVALUATION if prefix + name in log}

        answers, stored = self._answers("the student"), []
        if not is_live and all(each.stored and each.stored.is_by_teacher for each in comparison.episodes):
            stored = list(map(_stored_answer, comparison.episodes))
        comparison.entrants = [
            Entrant("before", self._first_answers(), metrics(first) if first["step"] == 0 else {}),
            Entrant("after", answers, metrics(last)),
            Entrant(
                "teacher",
                self._teachers_answers(comparison.rows) if is_live or self._parts.roster.router else stored,
                metrics(last, "eval_teacher_"),
            ),
        ]
        comparison.has_teacher, comparison.marked = (
            True,
            "after" if is_live else "teacher" if stored else "the data",
        )
        if stored and self._options.answer_column is None:
            comparison.references = [None] * len(stored)
        with trainer.accelerator.autocast(), tuned(trainer.args):
            comparison.places = find_disagreements(
                trainer._distiller,
                trainer.model_wrapped if trainer.is_deepspeed_enabled else trainer.model,
                self._parts.collator,
                # The page shows only the last turn of a tool loop, which cannot be scored by itself.
                [] if self._parts.toolbox else comparison.rows[:SHOWN_ROWS],
                answers if is_live else None,
                trainer.args.eval_batch_size,
            )
        comparison.score(self._options)
        comparison.verdict = trainer._verdict(comparison.did_answers_improve()) or ""
        return comparison
