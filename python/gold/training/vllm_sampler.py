"""Starts the vLLM engine that samples for the student, and guards the run against its limits."""

import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from torch.utils.data import IterableDataset
from transformers import GenerationConfig, Trainer

from gold.config import GOLDConfig
from gold.data.messages import typed_rows
from gold.data.scan import place
from gold.generation.base import Generations, Generator, StudentCopy
from gold.models.collectives import on_main_process
from gold.options.vllm import ENGINES
from gold.teachers.base import or_unavailable
from gold.teachers.served import ServedTeacher
from gold.training.parts import RunParts
from gold.types import RowSource


@dataclass(frozen=True)
class SavingOnFailure(Generator):
    """Has the trainer save its steps when vLLM fails, which all processes learn together."""

    vllm: StudentCopy

    def generate(self, prompts: list[list[int]], config: GenerationConfig) -> Generations:
        return self.submit(prompts, config)()

    def submit(self, prompts: list[list[int]], config: GenerationConfig) -> Callable[[], Generations]:
        return partial(or_unavailable, or_unavailable(partial(self.vllm.submit, prompts, config)))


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
    for number in sorted(parts.training.longest_prompts.indices.intersection(trained)):
        (row,) = parts.tokenizer.tokenize_rows([typed_rows(rows)[number]])
        if len(row.student.prompt) >= vllm.context:
            raise ValueError(
                f"{place(rows, 'train_dataset', number)} has a prompt of {len(row.student.prompt):,} tokens, "
                f"which fills vLLM's context of {vllm.context:,}. Raise vllm_max_model_length or the "
                "server's --max-model-len, or lower max_length"
            )
