"""Judges a training run: its student before and after, and its teacher."""

import json
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from gold import disk
from gold.data.example import Example
from gold.data.images import content_fingerprint
from gold.data.rows import read_row
from gold.evaluation.answers import Answer, find_disagreements, write_answers
from gold.evaluation.comparison import FORMAT_VERSION, TRAINED_ON, Comparison, ModelResult, prepare_comparison
from gold.evaluation.models import text_metrics
from gold.evaluation.options import JudgingOptions, final_answer
from gold.evaluation.report import SHOWN_ROWS
from gold.evaluation.scorers import USUAL, means
from gold.generation.local import ModelGenerator
from gold.models.collectives import on_any_process
from gold.models.cpu_matmul import torch_optimizations
from gold.models.loading import load_model
from gold.models.origin import digest
from gold.models.precision.dtypes import compute_dtype
from gold.models.sharding import asked_sharding
from gold.options.data import ColumnOptions
from gold.options.teachers import teacher_name
from gold.rollout.answers import AnswerScorer, Row, without_scores
from gold.rollout.rollout import Writer
from gold.rollout.teacher_answers import answer_room
from gold.teachers.base import Teacher
from gold.teachers.self_teaching import AveragedTeacher, SelfTeacher
from gold.training.batch import StepBatch
from gold.training.defaults.lengths import Longest, completion_room, readable_length
from gold.training.defaults.memory import device_memory
from gold.training.held_out import as_when_saved, can_run_in_float32
from gold.training.run.folder import FIRST_ANSWERS
from gold.training.trainer import GOLDTrainer
from gold.types import RowSource

_MOST_ANSWERS = 128
_FLOAT32_BYTES = 4
_FROM_EVALUATION = ("bits_per_byte", "loss", "cross_entropy", "top1_agreement")


def held_out_comparison(rows: RowSource, columns: ColumnOptions, options: JudgingOptions) -> Comparison:
    """The comparison of a run's held-out `rows`, with no results yet."""
    limit = _MOST_ANSWERS if options.max_answers is None else options.max_answers
    light = list(map(without_scores, rows))
    comparison = prepare_comparison(light, [read_row(row, columns) for row in light], options, limit)
    # Only the rows that the page shows are compared with a store's scores.
    shown = set(comparison.numbers[:SHOWN_ROWS])
    whole = [row for number, row in enumerate(rows) if number in shown]
    comparison.rows = [*whole, *comparison.rows[SHOWN_ROWS:]]
    return comparison


def _is_live(teacher: Teacher) -> bool:
    return teacher.generator is not None


def _stored_answer(example: Example) -> Answer:
    return Answer(final_answer(example), "", not example.is_cut_off, [])


class Judge(TrainerCallback):
    """Keeps the student's first answers in the output folder, for a run that is resumed."""

    def __init__(self, trainer: GOLDTrainer, options: JudgingOptions) -> None:
        self._trainer, self._options, self._parts = trainer, options, trainer._parts
        self._writers = trainer._step.writers
        rows = self._parts.datasets.evaluation_rows(trainer.eval_dataset)
        self._comparison = held_out_comparison(rows, trainer.args, options)
        if self._parts.datasets.is_judged_on_trained_rows:
            self._comparison.caveats.append(TRAINED_ON)
        self._path = Path(trainer.args.output_dir) / FIRST_ANSWERS
        self._is_live = all(_is_live(pairing.teacher) for pairing in self._parts.pairings)
        trainer._has_judge = True
        self._references: list[str | None] = []
        self._best_metric = (trainer.args.metric_for_best_model or "loss").removeprefix("eval_")
        if self._best_metric not in _FROM_EVALUATION:
            trainer._files.note_functions(options.describe())
        wants_scores = options.scorers or options.answer_column or self._best_metric in USUAL
        if trainer.args.eval_strategy != "no" and wants_scores:
            trainer._answer_scorer = AnswerScorer(
                self._score_completions, lambda _, example: final_answer(example)
            )

    def _score_completions(self, completions: list[str], rows: list[Row]) -> Mapping[str, float]:
        examples = [read_row(row, self._trainer.args) for row in rows]
        self._references = self._references or self._options.references(rows, examples)
        if all(reference is None for reference in self._references):
            written = [answer.as_reference for answer in self._teachers_answers(rows)]
            self._references = written or self._references
        return means(self._options.score(completions, rows, self._references))

    def on_evaluate(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        metrics: Any = None,
        **_: object,
    ) -> None:
        if args.load_best_model_at_end and f"eval_{self._best_metric}" not in metrics:
            names = ", ".join(name.removeprefix("eval_") for name in metrics)
            raise ValueError(f"metric_for_best_model is {self._best_metric!r}, but the run has only {names}")
        if state.global_step == 0 and self._comparison.rows:
            with as_when_saved(self._trainer):
                answers = self._answers("the untrained student", self._trainer.model)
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
        texts = (
            repr(example.prompt)
            + "".join(content_fingerprint(image, self._trainer.args) for image in example.images)
            for example in self._comparison.examples
        )
        prompts = digest(text.encode(errors="replace") for text in texts)
        return {
            "format_version": FORMAT_VERSION,
            "run_id": self._trainer._files.record["run_id"],
            "prompts": prompts,
        }

    def _first_answers(self) -> list[Answer]:
        with suppress(OSError, ValueError):
            saved = json.loads(self._path.read_bytes())
            if self._key.items() <= saved.items():
                return [Answer(*answer) for answer in saved["answers"]]
        return []

    @property
    def _has_chosen_room(self) -> bool:
        return (
            "max_completion_length" in self._parts.choices.replaced and self._trainer.args.defaults != "trl"
        )

    @cached_property
    def _room(self) -> int | None:
        """The tokens that the student may write, where gold chose a limit with no answers to go by.

        An untrained student seldom stops, and would take long to reach that limit on every row.
        """
        if not self._has_chosen_room:
            return None
        if not (self._is_live and all(example.completion is None for example in self._comparison.examples)):
            return None
        longest = max((len(each.ids) for each in self._teachers_answers(self._comparison.rows)), default=0)
        return answer_room(longest)

    def _room_to_work(self, index: int) -> int:
        """The tokens that `gold eval` would give a teacher that may work an answer out first, or else 0.

        A limit that gold chose from the data's short answers would cut it off before it had given one.
        """
        (criterion, teacher, _), args = self._parts.pairings[index], self._trainer.args
        reasons = criterion.aligner.teacher.turn.reasoning.is_own
        is_from_answers = self._has_chosen_room and all(each.completion for each in self._comparison.examples)
        if not (is_from_answers and (reasons or self._options.answer_column)):
            return 0
        ceiling = readable_length([teacher.model], [teacher.profile.context_length])
        if "max_length" not in self._parts.choices.replaced:
            ceiling = min(ceiling, args.max_length or ceiling)
        return completion_room(
            Longest.of(self._comparison.rows, self._parts.tokenizer), ceiling, True, reasons
        )

    def _write(self, name: str, writer: Writer, rows: Sequence[Row]) -> list[Answer]:
        return write_answers(name, writer, rows, self._trainer.args.eval_batch_size)

    def _answers(self, name: str, model: PreTrainedModel) -> list[Answer]:
        greedy = self._writers.greedy(None)
        greedy.max_new_tokens = min(greedy.max_new_tokens, self._room or greedy.max_new_tokens)
        writer = self._writers.writer(None, self._writers.optimized(ModelGenerator(model)), greedy)
        return self._write(name, writer, self._comparison.rows)

    def _judge_student(self, metrics: dict[str, float]) -> ModelResult:
        """The saved student in float32, as `gold eval` runs it. `metrics` are of its last evaluation."""
        trainer, args = self._trainer, self._trainer.args
        saved = None if can_run_in_float32(trainer) else self._load_saved_student()
        model, is_exact = saved or trainer.model, saved is not None or can_run_in_float32(trainer)
        if not is_exact:
            self._comparison.caveats.append(
                "The student ran as in training, so gold eval's scores may differ."
            )
        with as_when_saved(trainer) if saved is None else nullcontext():
            if is_exact and (compute_dtype(args) or saved is not None):
                metrics = metrics | self._bits_per_byte(model)
            return ModelResult("after", self._answers("the student", model), metrics)

    def _load_saved_student(self) -> Any:
        """In float32. None if it was sharded or quantised to fit, or if there is no room for it."""
        args, student = self._trainer.args, self._trainer.model
        needed = _FLOAT32_BYTES * sum(weight.numel() for weight in student.parameters())
        is_too_large = bool(
            asked_sharding(args)
            or getattr(student, "is_quantized", False)
            or needed > device_memory(args) / 2
        )
        folder = Path(args.output_dir)
        # Another machine may not see the folder.
        is_there = any((folder / name).exists() for name in ("config.json", "adapter_config.json"))
        if on_any_process(is_too_large or not is_there):
            return None
        options = {
            "dtype": "float32",
            "trust_remote_code": args.student_options.get("trust_remote_code", False),
        }
        use_vision = self._parts.student_vocabulary.vision is not None
        saved = None
        with suppress(torch.OutOfMemoryError):
            saved = load_model(str(folder), "model", options, use_vision=use_vision).to(args.device).eval()
        return None if on_any_process(saved is None) else saved

    def _bits_per_byte(self, model: PreTrainedModel) -> dict[str, float]:
        """Of the held-out rows. Empty if some have no completion, which the evaluation then had written."""
        trainer = self._trainer
        held_out: Any = self._parts.datasets.evaluation_rows(trainer.eval_dataset)
        rows = list(map(without_scores, held_out))
        if any(read_row(row, trainer.args).completion is None for row in rows):
            return {}
        was_training = model.training
        found = text_metrics(
            model.eval(),
            partial(StepBatch.of_rows, self._parts.tokenizer),
            self._parts.student_vocabulary,
            rows,
            trainer.args.eval_batch_size,
        )
        model.train(was_training)
        return {name: value for name, value in found.items() if name == "bits_per_byte"}

    def _teachers_answers(self, rows: Sequence[Row]) -> list[Answer]:
        """Each row is answered by its main teacher, or by its store. None is, if a store only scored one."""
        writers, router = self._writers, self._parts.tokenizer.router
        examples = [read_row(row, self._trainer.args) for row in rows]
        answers: dict[int, Answer] = {}
        for index, (_, teacher, id) in enumerate(self._parts.pairings):
            own = [n for n, example in enumerate(examples) if router.main_teacher(example) == index]
            if not _is_live(teacher):
                if not all(examples[n].is_by_teacher for n in own):
                    return []
                answers |= {n: _stored_answer(examples[n]) for n in own}
                continue
            # A teacher that follows the student answers differently at the end than at the start.
            if isinstance(teacher, AveragedTeacher | SelfTeacher):
                generator = writers.teachers_generator(index)
            else:
                generator = writers.answering_once(index, keeps_answers=True)
            greedy = writers.greedy(index)
            greedy.max_new_tokens = max(greedy.max_new_tokens, self._room_to_work(index))
            writer = writers.writer(index, generator, greedy)
            answers |= dict(
                zip(own, self._write(teacher_name(id), writer, [rows[n] for n in own]), strict=True)
            )
        return [answers[n] for n in range(len(rows))]

    def compare(self) -> Comparison:
        """After training. Every process calls it."""
        trainer, comparison, is_live = self._trainer, self._comparison, self._is_live
        last = trainer.evaluate()
        first = next(log for log in trainer.state.log_history if "eval_loss" in log)

        def metrics(log: Mapping[str, float], prefix: str = "eval_") -> dict[str, float]:
            return {name: log[prefix + name] for name in _FROM_EVALUATION if prefix + name in log}

        after, stored = self._judge_student(metrics(last)), []
        if not is_live and all(each.is_by_teacher for each in comparison.examples):
            stored = list(map(_stored_answer, comparison.examples))
        comparison.results = [
            ModelResult("before", self._first_answers(), metrics(first) if first["step"] == 0 else {}),
            after,
            ModelResult(
                "teacher",
                self._teachers_answers(comparison.rows)
                if is_live or self._parts.tokenizer.router.reads_teacher_id
                else stored,
                metrics(last, "eval_teacher_"),
            ),
        ]
        comparison.has_teacher, comparison.marked = (
            True,
            "after" if is_live else "teacher" if stored else "the data",
        )
        # With several teachers, a store has answered only some of the rows.
        has_all_answers = stored or (comparison.results[-1].answers and None in comparison.references)
        if comparison.is_agreement and has_all_answers:
            comparison.references = [None] * len(comparison.rows)
        with trainer.accelerator.autocast(), torch_optimizations(trainer.args):
            comparison.places = find_disagreements(
                trainer._step.distiller,
                trainer.model_wrapped if trainer.is_deepspeed_enabled else trainer.model,
                self._parts.tokenizer,
                # The page shows only the last turn of a tool loop, which cannot be scored by itself.
                [] if self._parts.toolbox else comparison.rows[:SHOWN_ROWS],
                after.answers if is_live else None,
                trainer.args.eval_batch_size,
            )
        self._parts.toolbox.close()
        comparison.score(self._options)
        comparison.verdict = trainer._verdict(comparison.did_answers_improve()) or ""
        return comparison
