"""An optimizer step, from a loader's batches to their loss.

`Step.prepare` samples for a step's batches and aligns them. `Distiller.loss` then gives each one's loss.
"""

import zlib
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import islice

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import IterableDataset
from transformers import Trainer

from gold.config import GOLDConfig
from gold.data.example import Example
from gold.data.tensors import Tensors
from gold.generation.base import Generator, StudentCopy, seeded
from gold.models.backbone import Backbones
from gold.models.collectives import on_any_process, sum_over_processes
from gold.rollout.rollout import BY_STUDENT, Pending, Rollout, Source, Writer, draw_source
from gold.rollout.surroundings import all_seeded
from gold.rollout.teacher_answers import Answers
from gold.teachers.stored import StoredTeacher
from gold.training import metrics
from gold.training.advantages import add_advantages, reward_entries
from gold.training.batch import StepBatch
from gold.training.distiller import Distiller
from gold.training.hooks import Hooks
from gold.training.idle import IdleWatch
from gold.training.loaders import Feed, describe_example
from gold.training.parts import RunParts
from gold.training.reporting import log_completions
from gold.training.run.files import RunFiles
from gold.training.sampling import Writers, for_step
from gold.training.splitting import BatchSplitter, may_split_batches
from gold.training.variation import ANSWERS_AT_ONCE, Variation
from gold.training.vllm_sampler import SavingOnFailure


class Step:
    """Does the work of a trainer's steps. `transformers.Trainer` keeps the loop around them."""

    def __init__(
        self,
        trainer: Trainer,
        parts: RunParts,
        hooks: Hooks,
        files: RunFiles,
        vllm: StudentCopy | None,
    ) -> None:
        """`vllm`, if there is one, writes the student's samples in training."""
        args: GOLDConfig = trainer.args
        self._trainer, self._args, self._parts, self._hooks = trainer, args, parts, hooks
        probes = files.probes
        has_tools = bool(parts.toolbox) and args.distillation_weight != 0
        self.distiller = Distiller(
            parts.pairings, Backbones(args.pad_to_multiple_of), args.corrects_stale_samples, has_tools, probes
        )
        self.splitter = BatchSplitter() if may_split_batches(args, parts.choices) else None
        self.writers = Writers(parts, args, trainer.accelerator, self.splitter, files.teacher_answers)
        self._vllm, self._probes = vllm, probes
        self._batches: list[StepBatch] = []
        """The step's."""
        self.meter = self.new_meter()
        """What training has measured since the last log."""
        self._feed = Feed(args, trainer.accelerator, self._read)
        self.variation: Variation | None = None
        """Set when training begins, if the run varies its prompts."""
        self._watch = IdleWatch(parts, files)
        self._rollout_ahead: tuple[list[StepBatch], Pending] | None = None

    def prepare(self, loader: Iterator[Tensors], count: int) -> tuple[list[StepBatch], Tensor | None]:
        """Returns the next `count` batches, and the step's groups and tokens, summed over all processes."""
        step = self._trainer.state.global_step
        batches, ends_epoch = self._feed.take(loader, count, step)
        if not batches:
            return [], None

        # A resumed run gets its random states back only after this, too late for tools and rewards.
        with all_seeded(self._args.seed, step, self._args.process_index):
            examples = self._roll_out(batches, step)
            if ends_epoch:
                examples = self._mark_filler(examples, len(batches[-1].examples))
            examples = self._add_advantages(examples)
        self._watch.check_rewards(examples, self._trainer.state)
        batches = self._tokenize(batches, examples)
        if self.variation and self._is_varying:
            batches = self.variation.rename(batches, step)
        for batch in batches:
            self.distiller.align(batch)
            if not self._is_splitting:
                self.distiller.ask_teachers(batch)

        self._record_samples(batches, step)
        if step + 1 < self._trainer.state.max_steps and not ends_epoch:
            self._work_ahead(loader, step + 1)
        counts = np.sum([plan.counts for batch in batches for plan in batch.plans or ()], axis=0)
        totals = sum_over_processes(torch.from_numpy(counts))
        self._watch.check_step(totals, examples, self._trainer.state)
        self._batches = batches
        return batches, totals

    def survey_states(self, student: nn.Module, batch: StepBatch, counts: Tensor) -> None:
        """Shows the probes the whole step's hidden states first, if `batch` is only a part of it.

        Their term then has the same gradient however a step is divided. All processes call this together.
        """
        is_part = len(batch.examples) < sum(len(each.examples) for each in self._batches)
        if not (self._probes.teachers and is_part) or self._probes.is_surveyed:
            return
        pieces = self._batches
        if self.splitter is not None and (size := self.splitter.most_rows):
            pieces = [piece for each in pieces for piece in each.split(size)]
        with self._trainer.accelerator.autocast():
            self._probes.survey(
                [self.distiller.state_pairs(student, each, float(counts[0])) for each in pieces]
            )

    def prepare_evaluation(self, batch: StepBatch, meter: metrics.Meter) -> StepBatch:
        """Returns a held-out batch with a completion in every row. Its rewards and calls go to `meter`."""
        # The prompts are the seed, so that a row's sample does not depend on the rows before it.
        seed = zlib.crc32(batch["prompts"].numpy().tobytes())
        rollout = self._make_rollout(vllm=None, keep_in=self.writers.answers.ids)
        with seeded(self._args.device, self._args.seed, seed):
            examples = rollout.submit(batch.rows, "data")()
            if self._parts.rewards or self._parts.toolbox:
                # These are of the student's samples, even where the loss is for the data's completions.
                is_sampled = all(example.is_on_policy for example in examples)
                samples = (
                    rollout.submit(batch.rows, "student")() if on_any_process(not is_sampled) else examples
                )
                self._measure_held_out_samples(samples, meter)
        return self._hooks.with_examples(batch, examples)

    def new_meter(self) -> metrics.Meter:
        return metrics.Meter(self._args.device, self._parts.pairings)

    def _read(self, loaded: Tensors) -> StepBatch:
        """Returns a loader's batch, with its prompts varied if the run does that by now."""
        batch = self._hooks.from_loader(loaded)
        return self.variation.vary(batch, self._epoch) if self.variation and self._is_varying else batch

    @property
    def _is_varying(self) -> bool:
        """The first epoch teaches every row as it is written."""
        return self.variation is not None and self._epoch >= 1

    @property
    def _epoch(self) -> int:
        return int(self._trainer.state.epoch or 0)

    def _roll_out(self, batches: list[StepBatch], step: int) -> list[Example]:
        """Returns the examples of all `batches`, with completions from wherever this step takes them."""
        ahead, self._rollout_ahead = self._rollout_ahead, None
        try:
            wait = ahead[1] if ahead and ahead[0] is batches else self._start_rollout(batches, step)
            return wait()
        except FloatingPointError as error:
            rows = [example.number for batch in batches for example in batch.examples]
            raise FloatingPointError(
                f"at step {step + 1}, on rows {rows} of train_dataset, {error}"
            ) from None

    def _start_rollout(self, batches: list[StepBatch], step: int) -> Pending:
        args, trainer = self._args, self._trainer
        if self._vllm is not None:
            self._vllm.follow(trainer.model, trainer.state.global_step)
        # A teacher's answer is kept only if its prompt will come again, as a varied one will not.
        is_stream = isinstance(trainer.train_dataset, IterableDataset)
        prompts_return = trainer.state.num_train_epochs > 1 and not (is_stream or self._is_varying)
        keep_in = self.writers.answers.ids if prompts_return else None
        # Before the first step there is nothing to save.
        vllm = SavingOnFailure(self._vllm) if self._vllm and trainer.state.global_step else self._vllm
        rollout = self._make_rollout(vllm, keep_in, self._is_varying, step)
        with seeded(args.device, args.seed, step, args.process_index):
            if self.variation and self._is_varying and self._may_answer_ahead:
                self._answer_ahead(self.variation)
            return rollout.submit([row for batch in batches for row in batch.rows], self._source(step))

    @property
    def _may_answer_ahead(self) -> bool:
        """Whether the rows of later steps are known, and so are the teachers that will answer them."""
        teachers_change = any(spec.args.teacher_model_kind for spec in self._parts.teachers.specs)
        has_own_rows = self._hooks.overrides("get_train_dataloader")
        return self._args.teacher_fills_in and not (self._args.can_sample or teachers_change or has_own_rows)

    def _answer_ahead(self, variation: Variation) -> None:
        """Has the teachers answer the varied prompts of a few epochs in large batches, which is faster."""
        args, answers, epochs = self._args, self.writers.answers, variation.epochs_around(self._epoch)
        if answers.ahead_from == epochs.start:
            return
        answers.ahead, answers.ahead_from = {}, None
        # Of a last epoch that is cut short, it is not known which rows will come.
        state = self._trainer.state
        whole_epochs = round(state.max_steps * state.epoch / state.global_step, 6)
        left = (epoch for epoch in epochs if epoch + 1 <= whole_epochs)
        rows = list(map(self._parts.tokenizer.tokenize_unopened, variation.varied_in(left)))
        longest = max((len(pair.teacher.prompt) for row in rows for pair in row.pairs if pair), default=1)
        fitting = self._parts.footprint.answers_at_once(longest, self.writers.room_for_varied_answers())
        size = min(fitting, 2 * ANSWERS_AT_ONCE) * args.world_size
        rollout = self._make_rollout(None, answers.ahead, is_varying=True)
        for first in range(0, len(rows), size):
            rollout.submit(rows[first : first + size][args.process_index :: args.world_size], "data")()
        answers.ahead_from = epochs.start

    def _make_rollout(
        self,
        vllm: Generator | None,
        keep_in: Answers | None,
        is_varying: bool = False,
        step: int | None = None,
    ) -> Rollout:
        """Without `vllm`, the student samples by itself. The teachers' new answers go to any `keep_in`."""

        def writer(teacher: int | None) -> Writer:
            if teacher is BY_STUDENT:
                generator = vllm or self.writers.within_memory(self._hooks.student_generator())
                made = self.writers.of_student(generator, self._trainer.generation_config)
            else:
                made = self.writers.of_teacher(teacher, keep_in, is_varying)
            return made if step is None else for_step(made, step)

        return Rollout(self._args, self._parts.tokenizer.router, writer)

    def _source(self, step: int) -> Source:
        return draw_source(self._args, self._args.seed, step, self._trainer.state.max_steps)

    def _mark_filler(self, examples: list[Example], last_batch: int) -> list[Example]:
        """Marks the rows that accelerate repeats to give every process a full last batch in an epoch."""
        trainer = self._trainer
        count = self._parts.datasets.count_filler(trainer.train_dataset, last_batch, trainer.accelerator)
        real = len(examples) - count
        return examples[:real] + [replace(example, is_filler=True) for example in examples[real:]]

    def _add_advantages(self, examples: list[Example]) -> list[Example]:
        if not self._parts.rewards:
            return examples
        describe = partial(describe_example, self._trainer.train_dataset)
        # The teachers' criteria were built with `teachers_share` of the loss, and rewards get the rest.
        return add_advantages(
            self._parts.rewards,
            examples,
            1 - self._args.teachers_share,
            describe,
            self._trainer.state,
            self.meter,
            isinstance(self._trainer.train_dataset, IterableDataset),
        )

    def _tokenize(self, batches: list[StepBatch], examples: list[Example]) -> list[StepBatch]:
        """Puts `examples` back into their batches, and tokenizes the new samples."""
        remaining = iter(examples)
        return [
            self._hooks.with_examples(batch, list(islice(remaining, len(batch.examples))))
            for batch in batches
        ]

    def _record_samples(self, batches: list[StepBatch], step: int) -> None:
        args = self._args
        for batch in batches:
            for example in batch.examples:
                self.meter.entries += metrics.tool_entries(example)
        if args.log_completions and (step + 1) % args.log_completions_steps == 0:
            student = self._parts.student_vocabulary
            log_completions(batches, step + 1, student, args, self._trainer.callback_handler.callbacks)

    def _measure_held_out_samples(self, samples: list[Example], meter: metrics.Meter) -> None:
        describe = partial(describe_example, None)
        by_row = reward_entries(self._parts.rewards, samples, describe, self._trainer.state)
        for entries, example in zip(by_row, samples, strict=True):
            entries += metrics.tool_entries(example)
        for entries in self._trainer.accelerator.gather_for_metrics(by_row, use_gather_object=True):
            meter.entries += entries

    def _work_ahead(self, loader: Iterator[Tensors], step: int) -> None:
        """Gives a server its part of `step`, to do while the step before it trains."""
        source = self._source(step)
        teachers = [pairing.teacher for pairing in self._parts.pairings]
        # Processes agree whether a store or its teacher scores a batch. One whose batch changed would have to
        # ask again, alone.
        must_agree = self._args.world_size > 1 and any(
            isinstance(each, StoredTeacher) and each.live for each in teachers
        )
        if (
            source == "data"
            and any(each.is_remote for each in teachers)
            and not (must_agree or self._is_splitting)
        ):
            for batch in self._feed.peek(loader, step):
                self.distiller.align(batch)
                self.distiller.ask_teachers(batch)
        elif source == "student" and self._args.max_staleness:
            batches = self._feed.peek(loader, step)
            self._rollout_ahead = batches, self._start_rollout(batches, step)

    @property
    def _is_splitting(self) -> bool:
        """Whether batches go through the student in pieces. The teachers are then asked about those."""
        return self.splitter is not None and self.splitter.most_rows is not None
