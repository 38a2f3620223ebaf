"""Sets a run's models up to write: under its precision, within its memory, with its tools."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial

from accelerate import Accelerator
from transformers import GenerationConfig

from gold.config import GOLDConfig
from gold.generation.base import Generations, Generator
from gold.models.cpu_matmul import torch_optimizations
from gold.rollout.rollout import BY_STUDENT, Writer, greedy_in_room
from gold.rollout.teacher_answers import (
    AnsweringOnce,
    Answers,
    TeacherAnswers,
    WithinUsualLength,
    WithoutLoops,
)
from gold.rollout.tool_loop import ToolLoop
from gold.training.parts import RunParts
from gold.training.splitting import BatchSplitter, SplittingGenerator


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
