"""Runs chosen layers of a model, on given hidden states, without knowing the model's architecture."""

from collections.abc import Callable, Collection
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from gold.models.precision.centring import PreciseHead
from gold.patches import replaced_forward


class Pass(NamedTuple):
    inputs: list[Tensor]
    """The hidden states that reached each layer, as [rows, length, features]."""
    output: Tensor
    """Those that left the last layer."""
    logits: Tensor
    """[rows, the positions that were asked for, ids]."""


def refusal(model: PreTrainedModel, what: str, cause: object) -> ValueError:
    return ValueError(f"gold cannot safely {what} a {type(model).__name__}: {cause}")


class Stack:
    """A model's layers. The model itself makes the masks and the positions that each of them needs."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.model, self._head = model, PreciseHead(model.get_output_embeddings())
        count = getattr(model.config, "num_hidden_layers", None)
        lists = {name: each for name, each in model.named_modules() if isinstance(each, nn.ModuleList)}
        self.name = next((name for name, each in lists.items() if len(each) == count), "")
        """Of the list of layers, as it begins the names of their weights."""
        if not self.name:
            raise refusal(model, "cut", "its layers are not in one list")
        self.layers = lists[self.name]
        self._more_outputs: tuple[None, ...] | None = None
        """Some layers return a tuple that begins with the states. This stands for the rest of it."""
        if self.run(torch.zeros((1, 2), dtype=torch.long), range(len(self.layers))).output.ndim != 3:
            raise refusal(model, "cut", "its layers pass on several hidden states for each token")

    def __len__(self) -> int:
        return len(self.layers)

    def run(
        self,
        ids: Tensor,
        running: Collection[int],
        states: Tensor | None = None,
        positions: Collection[int] = (),
    ) -> Pass:
        """Runs the layers with the indices `running`, and skips the others.

        Any `states` take the place of the embeddings of `ids`. Logits are made only at `positions`.
        """
        seen: list[Tensor] = []

        def forward(index: int, own: Callable[..., Any], hidden_states: Tensor, *args: Any, **kw: Any) -> Any:
            if index == 0:
                seen.append(hidden_states if states is None else states)
            if index not in running:
                seen.append(seen[-1])
                return seen[-1] if self._more_outputs is None else (seen[-1], *self._more_outputs)
            output = own(seen[-1] if index == 0 else hidden_states, *args, **kw)
            if not torch.is_tensor(output):
                self._more_outputs = (None,) * (len(output) - 1)
            seen.append(output if torch.is_tensor(output) else output[0])
            return output

        device = self.model.device
        with ExitStack() as stack:
            for index, layer in enumerate(self.layers):
                stack.enter_context(replaced_forward(layer, partial(forward, index, layer.forward)))
            if positions:
                stack.enter_context(self._head.applied())
            wanted = torch.tensor(list(positions), dtype=torch.long, device=device)
            logits = self.model(input_ids=ids.to(device), use_cache=False, logits_to_keep=wanted).logits
        return Pass(seen[:-1], seen[-1], logits)
