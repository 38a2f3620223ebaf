"""The part of the trainer that has its models write completions."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor
from torch.utils.data import IterableDataset
from transformers import GenerationConfig

from gold.config import GOLDConfig
from gold.data.batch import IGNORE_INDEX, Batch, unpad
from gold.data.collator import GOLDCollator
from gold.data.multi_teacher import teacher_name
from gold.data.pixels import PIXELS, pixels_of
from gold.loss.plan import EpisodeBatch
from gold.models.generation import Generations, generate, seeded, through_generate
from gold.rollout.answers import as_greedy
from gold.rollout.rollout import Rollout, draw_source
from gold.rollout.teacher_answers import without_loop
from gold.rollout.tool_loop import ToolLoop
from gold.rollout.writer import Sampler, Writer
from gold.teachers.protocol import Teacher
from gold.tokens.aligner import Aligner
from gold.training.preparation import Parts
from gold.training.run.durable import DurableTrainer
from gold.training.splitting import BatchSplitter
from gold.vllm.colocate import ColocatedEngine
from gold.vllm.server import ServerEngine


class SamplingTrainer(DurableTrainer):
    args: GOLDConfig
    generation_config: GenerationConfig
    _parts: Parts
    _aligner: Aligner
    _collator: GOLDCollator
    _splitter: BatchSplitter | None
    _engine: ColocatedEngine | ServerEngine | None

    def generate_on_policy_outputs(
        self, model: Any, inputs: Batch, generation_config: GenerationConfig, pad_token_id: int | None = None
    ) -> tuple[Tensor, Tensor, Tensor, list[str], list[str]]:
        """Samples from `inputs["prompts"]`, which are padded on the left.

        Returns `input_ids`, `attention_mask` and `labels` for the prompts with their completions, then
        the prompts and the completions as text. Training calls this once for each on-policy step.
        """
        if pixels := pixels_of(inputs, self._aligner.student, "prompts", "prompt_attention_mask"):
            inputs = {**inputs, PIXELS: pixels}
        with self.accelerator.autocast():
            ids, mask, labels = generate(self.accelerator.unwrap_model(model), inputs, generation_config)
        if pad_token_id is not None:
            ids = ids.masked_fill(mask == 0, pad_token_id)
        sampled = labels != IGNORE_INDEX
        prompts, completions = (
            [self.processing_class.decode(row) for row in unpad(ids, part)]
            for part in (mask.bool() & ~sampled, sampled)
        )
        return ids, mask, labels, prompts, completions

    def _start_rollout(self, batches: list[EpisodeBatch], step: int) -> Callable[[], list[EpisodeBatch]]:
        args = self.args
        # A run that reads each row once has no use for old answers, and may have millions.
        rows_return = self.state.num_train_epochs > 1 and not isinstance(self.train_dataset, IterableDataset)
        with seeded(args.device, args.seed, step, args.process_index):
            return self._rollout(self._engine, rows_return).submit(
                batches, draw_source(args, args.seed, step, self.state.max_steps)
            )

    def _rollout(self, engine: Any, keeps_answers: bool = True) -> Rollout:
        """Without vLLM's `engine`, the student samples by `generate_on_policy_outputs`."""

        def sample(prompts: list[list[int]], config: GenerationConfig) -> Generations:
            return through_generate(
                lambda batch: self.generate_on_policy_outputs(self.model, batch, config)[2], prompts
            )

        samplers: dict[str, Sampler] = {"student": self._within_memory(sample)}
        if engine is not None:
            start = engine.submit if self.args.max_staleness else engine.sample
            samplers["student"] = partial(start, student=self.model, step=self.state.global_step)
        # gold's own collator knows every stop token of the models, which a user's may not.
        overrides = type(self._collator).with_completions is not GOLDCollator.with_completions
        collator = self._collator if overrides else self._parts.collator
        configs = {**self._parts.sampling, "student": self.generation_config}
        for id, teacher in self._teachers.items():
            name = teacher_name(id)
            if self.args.teacher_fills_in:
                samplers[name], configs[name] = partial(self._fill_in, id, keeps_answers), self._greedy(name)
            else:
                samplers[name] = self._sampler_of(teacher)
        writers = {name: self._writer(collator, name, each, configs[name]) for name, each in samplers.items()}
        return Rollout(self.args, collator, writers, self._on_any_process)

    def _sampler_of(self, teacher: Teacher) -> Callable[..., Generations]:
        sample = self.accelerator.autocast()(teacher.sample)
        return sample if teacher.is_remote else self._within_memory(sample)

    def _within_memory(self, sample: Callable[..., Generations]) -> Callable[..., Generations]:
        return partial(self._splitter.sample, sample) if self._splitter else sample

    def _greedy(self, writer: str) -> GenerationConfig:
        """For the model that the collator knows as `writer`."""
        collator, greedy = self._parts.collator, as_greedy(self._parts.sampling[writer])
        if collator.max_length is not None:
            greedy.max_new_tokens = collator._reserve(collator.max_length)
        return greedy

    def _answer_once(
        self, id: str | None, keeps: bool, prompts: list[list[int]], config: GenerationConfig
    ) -> Generations:
        """The answers of the teacher `id`, which writes only those that the run does not have yet."""
        teacher = self._teachers[id]
        name, write = f"{id} {teacher.describe()['fingerprint']}", self._sampler_of(teacher)
        return self._teacher_answers.answer(name, write, keeps, prompts, config)

    def _fill_in(
        self, id: str | None, keeps: bool, prompts: list[list[int]], config: GenerationConfig
    ) -> Generations:
        answers = self._answer_once(id, keeps, prompts, config).ids
        return Generations([without_loop(ids, config.eos_token_id or []) for ids in answers])

    def _writer(
        self, collator: GOLDCollator, name: str, sampler: Sampler, config: GenerationConfig
    ) -> Writer:
        if not (toolbox := self._parts.toolbox):
            return Writer(collator, name, sampler, config)
        most_turns = self.args.max_tool_calling_iterations
        return ToolLoop(collator, name, sampler, config, toolbox, most_turns, self._on_any_process)
