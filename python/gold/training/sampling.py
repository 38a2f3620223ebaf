"""Sets a run's models up to write: under its precision, within its memory, with its tools."""

import pkgutil
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

from accelerate import Accelerator
from torch.utils.data import IterableDataset
from transformers import GenerationConfig, Trainer

from gold.config import GOLDConfig
from gold.data.messages import typed_rows
from gold.data.scan import place
from gold.generation.base import Generations, Generator, StudentCopy
from gold.models.collectives import on_main_process
from gold.models.cpu_matmul import torch_optimizations
from gold.options.vllm import ENGINES
from gold.rollout.rollout import BY_STUDENT, Writer, greedy_in_room
from gold.rollout.teacher_answers import (
    AnsweringOnce,
    Answers,
    TeacherAnswers,
    WithinUsualLength,
    WithoutLoops,
)
from gold.rollout.tool_loop import ToolLoop
from gold.teachers.base import UnavailableError
from gold.teachers.served import ServedTeacher
from gold.training.build import RunParts
from gold.training.splitting import BatchSplitter, SplittingGenerator
from gold.types import RowSource

T = TypeVar("T")


class Writers:
    """Makes the `Writer` of the student and of each teacher. A teacher is known by its index."""

    def __init__(
        self,
        parts: RunParts,
        args: GOLDConfig,
        accelerator: Accelerator,
        splitter: BatchSplitter | None,
        answers: TeacherAnswers,
    ) -> None:
        self._parts, self._args, self._accelerator = parts, args, accelerator
        self._splitter, self.answers = splitter, answers

    def writer(self, teacher: int | None, generator: Generator, config: GenerationConfig) -> Writer:
        """Returns a writer that takes one turn, or with tools as many as its calls need."""
        tokenizer, toolbox = self._parts.tokenizer, self._parts.toolbox
        if not toolbox:
            return Writer(tokenizer, teacher, generator, config)
        most_turns, seed = self._args.max_tool_calling_iterations, (self._args.seed,)
        return ToolLoop(tokenizer, teacher, generator, config, toolbox, most_turns, seed)

    def of_student(self, generator: Generator, config: GenerationConfig) -> Writer:
        return self.writer(BY_STUDENT, generator, config)

    def of_teacher(self, teacher: int, keep_in: Answers | None, is_varying: bool) -> Writer:
        """Returns a teacher's writer for training: it samples under `seq_kd`, and otherwise answers once."""
        if not self._args.teacher_fills_in:
            return self.writer(teacher, self.teachers_generator(teacher), self._parts.sampling[teacher])
        generator = self.answering_once(teacher, keep_in)
        if is_varying and self._has_chosen_room:
            generator = replace(generator, generator=WithinUsualLength(generator.generator, self.answers))
        return self.writer(teacher, WithoutLoops(generator), self.greedy(teacher))

    @property
    def _has_chosen_room(self) -> bool:
        return "max_completion_length" in self._parts.choices.replaced

    def room_for_varied_answers(self) -> int:
        """The most tokens that a teacher writes for a varied prompt."""
        configs = map(self.greedy, range(len(self._parts.pairings)))
        return max(
            self.answers.usual_room(each) if self._has_chosen_room else each.max_new_tokens
            for each in configs
        )

    def teachers_generator(self, index: int) -> Generator:
        teacher = self._parts.pairings[index].teacher
        if teacher.generator is None:
            raise ValueError(
                f"seq_kd needs a teacher that can write, and {teacher.describe()['name']!r} cannot"
            )
        generator = _InContext(teacher.generator, self._accelerator.autocast)
        return generator if teacher.is_remote else self.within_memory(generator)

    def answering_once(self, index: int, keep_in: Answers | None) -> AnsweringOnce:
        """Returns a teacher's generator, which writes only the answers that the run does not have yet."""
        signature = self._parts.pairings[index].signature
        return AnsweringOnce(self.teachers_generator(index), self.answers, signature, keep_in)

    def optimized(self, generator: Generator) -> Generator:
        """Returns a generator of this process that runs under the fastest settings of torch."""
        return _InContext(generator, partial(torch_optimizations, self._args))

    def within_memory(self, generator: Generator) -> Generator:
        """As `optimized`, and it takes fewer prompts at a time if the memory runs out."""
        generator = self.optimized(generator)
        return generator if self._splitter is None else SplittingGenerator(generator, self._splitter)

    def greedy(self, teacher: int | None) -> GenerationConfig:
        return greedy_in_room(self._parts.sampling[teacher], self._parts.tokenizer)


@dataclass(frozen=True)
class _InContext(Generator):
    generator: Generator
    context: Callable[[], AbstractContextManager[object]]

    def generate(self, prompts: list[list[int]], config: GenerationConfig) -> Generations:
        with self.context():
            return self.generator.generate(prompts, config)


def for_step(writer: Writer, step: int) -> Writer:
    """Returns a writer whose environments draw new tasks. Those of a held-out row stay the same."""
    return replace(writer, seed=(*writer.seed, step + 1)) if isinstance(writer, ToolLoop) else writer


@dataclass(frozen=True)
class SavingOnFailure(Generator):
    """Has the trainer save its steps when vLLM fails, which all processes learn together."""

    vllm: StudentCopy

    def generate(self, prompts: list[list[int]], config: GenerationConfig) -> Generations:
        return self.submit(prompts, config)()

    def submit(self, prompts: list[list[int]], config: GenerationConfig) -> Callable[[], Generations]:
        return partial(_or_unavailable, _or_unavailable(partial(self.vllm.submit, prompts, config)))


def _or_unavailable(action: Callable[[], T]) -> T:
    try:
        return action()
    except (OSError, ValueError) as error:
        raise UnavailableError(str(error)) from error


def start_vllm(trainer: Trainer, parts: RunParts) -> StudentCopy | None:
    """Returns the generator that samples in the student's place, if the run has one."""
    args: GOLDConfig = trainer.args
    if not args.use_vllm:
        return None
    teachers = [each.teacher for each in parts.pairings if isinstance(each.teacher, ServedTeacher)]
    addresses = [spec.args.teacher_server_root for spec in parts.teachers.specs]
    if args.vllm_mode == "server" and args.vllm_server_url in addresses:
        raise ValueError(
            f"{args.vllm_server_url} runs a teacher, whose weights use_vllm would replace with the "
            "student's. Give the student a server of its own, or use vllm_mode='colocate'"
        )
    engine = pkgutil.resolve_name(ENGINES[args.vllm_mode])
    vllm = engine(trainer.model, trainer.processing_class, args, trainer.accelerator)
    # One server may have two addresses. It has only been labelled so far.
    for teacher in teachers:
        on_main_process(teacher.server.check_is_no_sampler)
    return vllm


def check_prompts_fit(vllm: StudentCopy, parts: RunParts, rows: RowSource) -> None:
    """Refuses training `rows` whose longest prompt would end the run when its turn came."""
    if vllm.context is None or parts.training is None or isinstance(rows, IterableDataset):
        return
    trained = parts.training.fitting or parts.training.usable
    for number in (number for _, number in parts.training.longest_prompts if number in trained):
        (row,) = parts.tokenizer.tokenize_rows([typed_rows(rows)[number]])
        if len(row.student.prompt) >= vllm.context:
            raise ValueError(
                f"{place(rows, 'train_dataset', number)} has a prompt of {len(row.student.prompt):,} tokens, "
                f"which fills vLLM's context of {vllm.context:,}. Raise vllm_max_model_length or the "
                "server's --max-model-len, or lower max_length"
            )
