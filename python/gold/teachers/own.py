"""The student as its own teacher, with no second model: as it is now, or without its adapter."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gold.generation.base import Generator
from gold.generation.local import ModelGenerator
from gold.loss.distributions import HeadDistributions
from gold.loss.projections import project
from gold.teachers.local import LocalTeacher
from gold.teachers.protocol import Request


def leaves_base_alone(peft_config: Any) -> bool:
    """Whether switching that adapter off gives back the model as it was. PiSSA, for one, rewrites it."""
    return (
        getattr(peft_config, "peft_type", None) == "LORA"
        and peft_config.bias == "none"
        and peft_config.init_lora_weights in (True, False, "gaussian", "orthogonal")
        and not peft_config.layer_replication
    )


@dataclass
class SelfTeacher(LocalTeacher):
    without_adapter: bool = False

    @contextmanager
    def submit(self, request: Request) -> Iterator[Any]:
        inputs, positions = (request.input_ids, request.attention_mask), request.positions
        with self._teaching(self.model):
            backbone = self.backbones.of(self.model, "teacher", *inputs)

            def keep(states: Tensor, head: nn.Module | None) -> Any:
                found = (
                    self._detached(states, head, positions)
                    if backbone.is_sharded
                    else self._reader(states, head, positions)
                )
                return SimpleNamespace(loss=states.new_zeros(()), distributions=found)

            distributions = backbone.score(self.model, *inputs, keep, request.pixels).distributions
        yield distributions

    @property
    def generator(self) -> Generator:
        return ModelGenerator(self.model, partial(self._teaching, self.model))

    def _reader(self, states: Tensor, head: nn.Module | None, positions: np.ndarray) -> Any:
        """The head may have an adapter too, and takes turns with the student's chunks."""
        distributions = HeadDistributions(states, positions, project(head, self.buffer, False))
        if head is None or type(head) is nn.Linear:
            return distributions

        def logits(tokens: slice) -> Tensor:
            with self._teaching(head):
                return distributions.logits(tokens)

        return SimpleNamespace(logits=logits)

    def _detached(self, states: Tensor, head: nn.Module | None, positions: np.ndarray) -> HeadDistributions:
        """A sharded head is whole only now, so its weights are kept, or else all of its logits."""
        if type(head) is nn.Linear:
            kept = nn.Linear(1, 1, bias=False, device="meta")
            for name, weight in head.named_parameters():
                setattr(kept, name, nn.Parameter(weight.data.clone(), requires_grad=False))
            return HeadDistributions(states, positions, project(kept, self.buffer, False))
        logits = HeadDistributions(states, positions, project(head, self.buffer, False)).logits(slice(None))
        return HeadDistributions(logits[None], np.arange(len(logits)), project(None, self.buffer, False))

    @contextmanager
    def _teaching(self, module: nn.Module) -> Iterator[None]:
        # peft's own switch also changes `requires_grad`, which FSDP would take for good.
        adapters = [part for part in module.modules() if self.without_adapter and _has_switch(part)]
        was_training = module.training
        try:
            for adapter in adapters:
                vars(adapter)["_disable_adapters"] = True
            with torch.no_grad():
                module.eval()
                yield
        finally:
            module.train(was_training)
            for adapter in adapters:
                vars(adapter)["_disable_adapters"] = False
            # Some versions of torch would reuse the weights cast here, which pass no gradient.
            torch.clear_autocast_cache()


def _has_switch(module: nn.Module) -> bool:
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils.other import AuxiliaryTrainingWrapper

    return isinstance(module, BaseTunerLayer | AuxiliaryTrainingWrapper)
