"""Judges a training run: its student before and after, and its teacher."""

import json
import math
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from gold import disk
from gold.config import GOLDConfig
from gold.data.example import Example
from gold.data.images import content_fingerprint
from gold.data.rows import read_row
from gold.data.scan import preview
from gold.evaluation.answers import Answer, as_answer, find_disagreements, write_answers
from gold.evaluation.comparison import FORMAT_VERSION, TRAINED_ON, Comparison, ModelResult, prepare_comparison
from gold.evaluation.costs import size_of, speed_of
from gold.evaluation.held_out import teachers_head_start
from gold.evaluation.models import TextScores, text_scores
from gold.evaluation.options import BITS, REWARD, JudgingOptions, final_answer
from gold.evaluation.pairwise import PairwiseJudge
from gold.evaluation.report import SHOWN_ROWS, Report, set_aside
from gold.evaluation.scorers import is_built_in, means
from gold.generation.base import Generator
from gold.generation.local import ModelGenerator
from gold.models.collectives import as_on_main_process, on_any_process
from gold.models.cpu_matmul import torch_optimizations
from gold.models.loading import hub_options, is_name, load_model
from gold.models.origin import Origin, digest, files_fingerprint
from gold.models.precision.dtypes import compute_dtype
from gold.models.sharding import asked_sharding
from gold.options.data import ColumnOptions
from gold.options.teachers import teacher_name
from gold.rollout.answers import AnswerScorer, Row, without_scores
from gold.rollout.functions import fail_together
from gold.rollout.rollout import Writer
from gold.rollout.teacher_answers import answer_room
from gold.teachers.base import Teacher
from gold.training.autocast import as_when_saved, can_run_in_float32
from gold.training.batch import StepBatch
from gold.training.defaults.lengths import Longest, completion_room, readable_length
from gold.training.defaults.memory import device_memory
from gold.training.loaders import describe_example
from gold.training.run import hub
from gold.training.run.folder import ANSWERS, CARD, FIRST_ANSWERS, JUDGES_REPLIES, REPORT, has_model_card
from gold.training.run.record import evaluation_fingerprint
from gold.training.trainer import GOLDTrainer
from gold.types import RowSource

_MOST_ANSWERS, _SHOWN_VARIATIONS = 128, 8
_FLOAT32_BYTES = 4
_FROM_EVALUATION = ("bits_per_byte", "loss", "cross_entropy", "top1_agreement")
_FIRST_TEACHER = "The teacher follows the student, so its answers are those from before training."
_NO_FIRST_TEACHER = (
    "The teacher follows the student, so its answers are no reference. Use gold eval, with the first "
    "student as the teacher."
)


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


class Judge(TrainerCallback):
    """Keeps the student's first answers in the output folder, for a run that is resumed."""

    def __init__(self, trainer: GOLDTrainer, options: JudgingOptions) -> None:
        self._trainer, self._options, self._run = trainer, options, trainer._run
        self._parts = self._run.parts
        self._writers, self.rewards = self._run.step.writers, self._parts.rewards
        self._run.follow_eval_dataset()
        rows = self._parts.datasets.evaluation_rows(trainer.eval_dataset)
        self._comparison = held_out_comparison(rows, trainer.args, options)
        if self._parts.toolbox.has_environments:
            # An environment makes another task of each row, even of those with one prompt.
            self._comparison.prompts = range(len(self._comparison.prompts))
        self.caveats = self._comparison.caveats
        if self._parts.datasets.held_out:
            options.suit_scorers_to(preview(trainer.train_dataset, "train_dataset"), trainer.args)
        if self._parts.datasets.is_judged_on_trained_rows:
            self.caveats.append(TRAINED_ON)
        for spec in self._parts.teachers.specs:
            # Only a folder is looked into, since a served teacher's name need not be on the hub.
            is_folder = is_name(spec.source) and Path(str(spec.source)).expanduser().is_dir()
            if (is_folder or isinstance(spec.source, nn.Module)) and not self._comparison.is_agreement:
                self.caveats += teachers_head_start(spec.source, rows, trainer.args)
        self._path = Path(trainer.args.output_dir) / FIRST_ANSWERS
        self._is_live = all(_is_live(pairing.teacher) for pairing in self._parts.pairings)
        self.references: list[str | None] = []
        """For all the held-out rows, by which the scorers run during training."""
        self._best_metric = (trainer.args.metric_for_best_model or "loss").removeprefix("eval_")
        self._last_metrics: Mapping[str, float] = {}
        self._pairwise = None
        if options.judge is not None:
            kept = Path(trainer.args.output_dir) / JUDGES_REPLIES
            self._pairwise = PairwiseJudge(options.judge, trainer.args.trust_remote_code, kept)

    def follow_training(self, answers_first: bool = True) -> None:
        """Has the scorers run at each evaluation, and with `answers_first` the student answer at step 0."""
        trainer, options = self._trainer, self._options
        if answers_first:
            trainer.add_callback(self)
        self._run.has_judge = True
        if self._best_metric not in _FROM_EVALUATION:
            self._run.files.note_functions(options.describe())
        wants_scores = options.scorers or options.answer_column or is_built_in(self._best_metric)
        if self._best_metric == REWARD and self.rewards and not self._parts.rewards:
            # A baseline is not trained with the rewards, and so does not measure them by itself.
            self._run.score_answers = self._mean_reward
        elif trainer.args.eval_strategy != "no" and wants_scores:
            scorer = AnswerScorer(self._score_completions, lambda _, example: final_answer(example))
            self._run.score_answers = scorer.score

    def _mean_reward(self, writer: Writer, *_: object) -> dict[str, float]:
        answers = self._write("the baseline", writer, self._comparison.rows)
        return means({REWARD: [math.nan if each.reward is None else each.reward for each in answers]})

    def _score_completions(self, completions: list[str], rows: list[Row]) -> Mapping[str, float]:
        examples = [read_row(row, self._trainer.args) for row in rows]
        self.references = self.references or self._options.references(rows, examples)
        if all(reference is None for reference in self.references):
            written = [answer.as_reference for answer in self._teachers_references(rows)]
            self.references = written or self.references
        return means(self._options.score(completions, rows, self.references))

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
        if state.global_step == 0:
            with as_when_saved(self._trainer):
                answers = self._answers("the untrained student", self._trainer.model)
            # A scorer that fails should do so before the run, and not after it.
            if answers:
                self._options.score(
                    [each.text for each in answers], self._comparison.rows, self._stand_ins(answers)
                )
            saved = self._key | {
                "answers": answers,
                "bits": self._run.evaluation_meter.bits_and_bytes("student"),
            }
            if self._would_judge_itself:
                saved["teachers_answers"] = self._teachers_answers(self._comparison.rows)
            if args.should_save:
                disk.replace(self._path, json.dumps(saved).encode())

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
            "run_id": self._run.files.record["run_id"],
            "prompts": prompts,
            "rows": evaluation_fingerprint(self._parts),
            "answer_limit": self.answer_limit,
        }

    def _read_first_answers(self) -> tuple[dict[str, Any], bool]:
        """Returns what was saved at step 0, if anything, and whether it is of this run and these rows."""
        saved = {}
        with suppress(OSError, ValueError):
            saved = json.loads(self._path.read_bytes())
        # The first release saved neither the rows' fingerprint nor the limit.
        is_current = bool(saved) and all(saved.get(name, value) == value for name, value in self._key.items())
        # Another machine may not see the file.
        return as_on_main_process((saved, is_current))

    def _untrained_student(self) -> ModelResult:
        """As it was before step 1. If no judge was there then, it is loaded again, where that is possible."""
        trainer = self._trainer
        first = next((log for log in trainer.state.log_history if "eval_loss" in log), {"step": None})
        is_of_these_rows = trainer.eval_dataset is self._parts.eval_dataset
        metrics = _metrics(first) if first["step"] == 0 and is_of_these_rows else {}
        saved, is_current = self._read_first_answers()
        if is_current:
            answers = [Answer(*answer) for answer in saved["answers"]]
            return ModelResult("before", answers, metrics, saved.get("bits", ()))
        is_wanted = (saved or not self._run.has_judge) and not self._run.began_trained
        model = self._load_first_student() if is_wanted else None
        meter = self._run.first_evaluation_meter
        first_bits = meter.bits_and_bytes("student") if meter and metrics else ()
        if model is None:
            return ModelResult("before", metrics=metrics, bits=first_bits)
        found, bits = self._bits_per_byte(model)
        answers = self._answers("the untrained student", model)
        return ModelResult("before", answers, metrics | found, bits or first_bits)

    @property
    def _would_judge_itself(self) -> bool:
        """Whether the references would come from a teacher that follows the student, however it drifts."""
        comparison = self._comparison
        lacks_references = comparison.is_agreement or all(each is None for each in comparison.references)
        return lacks_references and any(spec.follows_student for spec in self._parts.teachers.specs)

    def _teachers_references(self, rows: Sequence[Row]) -> list[Answer]:
        """Returns the teachers' answers. Any that drift give those from before step 1, or else none do."""
        if not (self._would_judge_itself and self._trainer.state.global_step and rows):
            return self._teachers_answers(rows)
        saved, is_current = self._read_first_answers()
        if is_current and len(saved.get("teachers_answers", ())) == len(rows):
            return [Answer(*answer) for answer in saved["teachers_answers"]]
        model = None if self._run.began_trained else self._load_first_student()
        return [] if model is None else self._teachers_answers(rows, first_student=model)

    def _load_first_student(self) -> Any:
        """None for a student that came as an object, or whose files or vocabulary have changed since."""
        args, described = self._trainer.args, self._run.files.record["student"]
        name, options = self._parts.teachers.student, args.student_options
        if not is_name(name) or args.chat_template_path or described.get("adapter"):
            return None
        is_unchanged = described.get("files") == files_fingerprint(
            Origin.of_name(str(name), hub_options(options)).folder
        )
        return self._load_in_float32(str(name), options) if not on_any_process(not is_unchanged) else None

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
        # Rewards and tools may teach the student to write more than its teacher.
        if not self._has_chosen_room or self.rewards or self._parts.toolbox:
            return None
        if not (self._is_live and all(example.completion is None for example in self._comparison.examples)):
            return None
        answers = self._teachers_answers(self._comparison.rows)
        # The student may need several times the teacher's tokens, as in a script that its vocabulary lacks.
        spell = self._parts.student_vocabulary.markup.literal
        lengths = (max(len(each.ids), len(spell(each.reasoning + each.text))) for each in answers)
        return answer_room(max(lengths, default=0))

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
        tokenizer = self._parts.tokenizer
        longest = Longest.of(self._comparison.rows, tokenizer)
        return completion_room(longest, ceiling, True, reasons, bool(tokenizer.pairs[0].run.readable))

    def _write(self, name: str, writer: Writer, rows: Sequence[Row]) -> list[Answer]:
        reward = self._reward if self.rewards else None
        return write_answers(name, writer, rows, self._trainer.args.eval_batch_size, reward)

    def _reward(self, examples: list[Example]) -> list[float | None]:
        """As in training, the rows of a store among several teachers get none."""
        router = self._parts.tokenizer.router
        asked = (read_row(each.row, self._trainer.args) for each in examples)
        places = [at for at, each in enumerate(asked) if not router.has_store(router.shares(each))]
        samples = [examples[at] for at in places]

        def describe(index: int) -> str:
            return describe_example(None, samples[index])

        totals = fail_together(lambda: self.rewards(samples, describe, self._trainer.state)).totals.tolist()
        return list(map(dict(zip(places, totals, strict=True)).get, range(len(examples))))

    @cached_property
    def answer_limit(self) -> int:
        """The most tokens of a student's answer."""
        limit = self._writers.greedy(None).max_new_tokens
        return min(limit, self._room or limit)

    def _students_writer(self, model: PreTrainedModel) -> Writer:
        greedy = self._writers.greedy(None)
        greedy.max_new_tokens = self.answer_limit
        return self._writers.of_student(self._writers.optimized(ModelGenerator(model)), greedy)

    def _answers(self, name: str, model: PreTrainedModel) -> list[Answer]:
        return self._write(name, self._students_writer(model), self._comparison.rows)

    def trained_student(self, name: str) -> ModelResult:
        """Evaluates the saved student, in float32 as `gold eval` runs it. All processes call this."""
        trainer, args, rows = self._trainer, self._trainer.args, self._comparison.rows
        self._last_metrics = trainer.evaluate()
        metrics, bits = _metrics(self._last_metrics), self._run.evaluation_meter.bits_and_bytes("student")
        saved = None if can_run_in_float32(trainer) else self._load_saved_student()
        model, is_exact = saved or trainer.model, saved is not None or can_run_in_float32(trainer)
        if not is_exact:
            self._comparison.caveats.append(
                "The student ran as in training, so gold eval's scores may differ."
            )
        with as_when_saved(trainer) if saved is None else nullcontext():
            if is_exact and (compute_dtype(args) or saved is not None):
                exact = self._bits_per_byte(model)
                metrics, bits = metrics | exact.metrics, exact.bits or bits
            answers = self._answers("the student", model)
            costs = size_of(model) | speed_of(self._students_writer(model), rows)
        if self._run.has_kept_an_earlier_student:
            self.caveats.append(
                f'These rows also picked the checkpoint of "{name}", which flatters it a little.'
            )
        if self._run.training_seconds is not None:
            costs["training_seconds"] = self._run.training_seconds
        return ModelResult(
            name, answers, metrics, bits, costs | {"training_steps": trainer.state.global_step}
        )

    def _load_saved_student(self) -> Any:
        args = self._trainer.args
        # Another machine may not see the folder, and a script may not have saved this run's student yet.
        if on_any_process(not self._run.files.has_saved_student()):
            return None
        trusts = args.student_options.get("trust_remote_code", False)
        return self._load_in_float32(args.output_dir, {"trust_remote_code": trusts})

    def _load_in_float32(self, name: str, options: dict[str, Any]) -> Any:
        """None if the student is sharded or quantised to fit, or if there is no room for another."""
        args, student = self._trainer.args, self._trainer.model
        needed = _FLOAT32_BYTES * sum(weight.numel() for weight in student.parameters())
        is_too_large = bool(
            asked_sharding(args)
            or getattr(student, "is_quantized", False)
            or needed > device_memory(args) / 2
        )
        if on_any_process(is_too_large):
            return None
        use_vision = self._parts.student_vocabulary.vision is not None
        model = None
        with suppress(torch.OutOfMemoryError):
            on_host = load_model(name, "model", options | {"dtype": "float32"}, use_vision=use_vision)
            # A move that fails leaves some of the weights on each device, so only one that ends is kept.
            model = on_host.to(args.device).eval()
        return None if on_any_process(model is None) else model

    def _bits_per_byte(self, model: PreTrainedModel) -> TextScores:
        """Of the held-out rows. Empty if some have no completion, which the evaluation then had written."""
        trainer = self._trainer
        held_out: Any = self._parts.datasets.evaluation_rows(trainer.eval_dataset)
        rows = list(map(without_scores, held_out))
        if any(read_row(row, trainer.args).completion is None for row in rows):
            return TextScores({}, [])
        was_training = model.training
        metrics, bits = text_scores(
            model.eval(),
            partial(StepBatch.of_rows, self._parts.tokenizer),
            self._parts.student_vocabulary,
            rows,
            trainer.args.eval_batch_size,
        )
        model.train(was_training)
        return TextScores({name: value for name, value in metrics.items() if name == BITS}, bits)

    def _teachers_answers(self, rows: Sequence[Row], first_student: Any = None) -> list[Answer]:
        """Each row is answered by its main teacher, or by its store. None is, if a store only scored one.

        Any `first_student` writes for the teachers that follow the student.
        """
        writers, router = self._writers, self._parts.tokenizer.router
        examples = [read_row(row, self._trainer.args) for row in rows]
        answers: dict[int, Answer] = {}
        for index, (_, teacher, id) in enumerate(self._parts.pairings):
            own = [n for n, example in enumerate(examples) if router.main_teacher(example) == index]
            if not _is_live(teacher):
                if not all(examples[n].is_by_teacher for n in own):
                    return []
                answers |= {n: as_answer(examples[n]) for n in own}
                continue
            # A teacher that follows the student answers differently at the end than at the start.
            generator: Generator
            if not self._parts.teachers.specs[index].follows_student:
                generator = writers.answering_once(index, keep_in=writers.answers.ids)
            elif first_student is None:
                generator = writers.teachers_generator(index)
            else:
                generator = writers.optimized(ModelGenerator(first_student))
            greedy = writers.greedy(index)
            greedy.max_new_tokens = max(greedy.max_new_tokens, self._room_to_work(index))
            writer = writers.writer(index, generator, greedy)
            answers |= dict(
                zip(own, self._write(teacher_name(id), writer, [rows[n] for n in own]), strict=True)
            )
        return [answers[n] for n in range(len(rows))]

    def _teachers_costs(self) -> dict[str, float]:
        """Empty for a store, and for several teachers."""
        (_, teacher, _), *others = self._parts.pairings
        if others or not _is_live(teacher):
            return {}
        writer = self._writers.writer(0, self._writers.teachers_generator(0), self._writers.greedy(0))
        return ({} if teacher.model is None else size_of(teacher.model)) | speed_of(
            writer, self._comparison.rows
        )

    def compare(self) -> Comparison:
        """After training. Every process calls it."""
        trainer, comparison, is_live = self._trainer, self._comparison, self._is_live
        after, stored = self.trained_student("after"), []
        if not is_live and all(each.is_by_teacher for each in comparison.examples):
            stored = list(map(as_answer, comparison.examples))
        can_answer = is_live or self._parts.tokenizer.router.reads_teacher_id
        answers = self._teachers_references(comparison.rows) if can_answer else stored
        if self._would_judge_itself and comparison.rows:
            self.caveats.append(_FIRST_TEACHER if answers else _NO_FIRST_TEACHER)
        teacher = ModelResult(
            "teacher",
            answers,
            _metrics(self._last_metrics, "eval_teacher_"),
            self._run.evaluation_meter.bits_and_bytes("teacher"),
            self._teachers_costs(),
        )
        if BITS not in teacher.metrics and any(size for _, size in teacher.bits):
            teacher.bits = ()
            self.caveats.append(f"The teacher has scored only a part of the text, so it has no {BITS}.")
        # Beside rewards, a copy of the student only holds it back, and is nothing to be measured against.
        is_idle = self._parts.teaching.why_teachers_are_idle and self._parts.teaching.do_rewards_teach
        comparison.has_teacher = bool(teacher.answers or teacher.metrics) and not is_idle
        comparison.results = [self._untrained_student(), after, *[teacher] * comparison.has_teacher]
        if all(spec.is_absent for spec in self._parts.teachers.specs):
            for result in comparison.results:
                result.metrics.pop("top1_agreement", None)
        comparison.marked = "after" if is_live else "teacher" if stored else "the data"
        # With several teachers, a store has answered only some of the rows.
        has_all_answers = stored or (teacher.answers and None in comparison.references)
        if comparison.is_agreement and has_all_answers:
            comparison.references = [None] * len(comparison.rows)
        with trainer.accelerator.autocast(), torch_optimizations(trainer.args):
            comparison.places = find_disagreements(
                self._run.step.distiller,
                trainer.model_wrapped if trainer.is_deepspeed_enabled else trainer.model,
                self._parts.tokenizer,
                # The page shows only the last turn of a tool loop, which cannot be scored by itself.
                [] if self._parts.toolbox or trainer.args.is_fine_tuning else comparison.rows[:SHOWN_ROWS],
                after.answers if is_live else None,
                trainer.args.eval_batch_size,
            )
        self._parts.toolbox.close()
        comparison.score()
        comparison.advice = self._run.verdict(comparison.did_answers_improve()) or ""
        return comparison

    def ask_pairwise_judge(self, comparison: Comparison) -> None:
        if self._pairwise is not None:
            self._pairwise.judge(comparison)


def _metrics(log: Mapping[str, Any], prefix: str = "eval_") -> dict[str, float]:
    return {name: log[prefix + name] for name in _FROM_EVALUATION if prefix + name in log}


def report_of(trainer: GOLDTrainer, comparison: Comparison | None) -> Report:
    student, teacher = (Path(trainer._run.files.record[role]["name"]).name for role in ("student", "teacher"))
    variation = trainer._run.step.variation
    shown = variation.samples(_SHOWN_VARIATIONS) if variation else ()
    return Report(f"{student}, taught by {teacher}", comparison, trainer.state.log_history, shown)


def publish(report: Report, args: GOLDConfig) -> None:
    """Writes a run's page and answers to its folder, and its scores on the card of the student there."""
    if args.process_index > 0:
        return
    folder = Path(args.output_dir)
    report.write(folder / REPORT, folder / ANSWERS)
    if report.comparison is not None and has_model_card(folder):
        hub.put_scores_on_card(folder / CARD, report.as_markdown())


def write_report(trainer: GOLDTrainer, **options: Any) -> Report:
    """Does the work of `GOLDTrainer.write_report`."""
    judging, comparison = JudgingOptions(**options), None
    if isinstance(trainer.eval_dataset, Mapping):
        raise ValueError("a report is of one evaluation set. Assign one of them to trainer.eval_dataset")
    if trainer.eval_dataset is not None:
        judge = Judge(trainer, judging)
        comparison = judge.compare()
        judge.ask_pairwise_judge(comparison)
    elif options:
        raise ValueError(
            f"{next(iter(options))} needs held-out rows: give an eval_dataset or a dataset_test_size"
        )
    report = report_of(trainer, comparison)
    if trainer.args.process_index == 0:
        set_aside(*(Path(trainer.args.output_dir) / name for name in (REPORT, ANSWERS)))
    publish(report, trainer.args)
    return report
