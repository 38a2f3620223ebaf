"""Gathers a sharded model for saving, with one weight in memory at a time."""

import tempfile
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from gold.models.collectives import on_all_processes
from gold.models.sharding.weights import whole


def state_on_disk(model: nn.Module, folder: Path, writes: bool) -> dict[str, Tensor]:
    """The whole state dict, mapped from nameless files in `folder`. It is empty unless this process `writes`.

    All processes call this together. The files go when the tensors do.
    """
    state, mapped = model.state_dict(keep_vars=True), {}
    # Tied weights are one object, and stay one.
    for weight in {id(weight): weight for weight in state.values()}.values():
        gathered = whole(weight)
        mapped[id(weight)] = on_all_processes(partial(_in_file, gathered, folder) if writes else lambda: None)
    return {name: tensor for name, weight in state.items() if (tensor := mapped[id(weight)]) is not None}


def _in_file(tensor: Tensor, folder: Path) -> Tensor:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=folder, prefix=".gathered-") as file:
            file.write(tensor.cpu().reshape(-1).view(torch.uint8).numpy().data)
            file.flush()
            return torch.from_file(file.name, size=tensor.numel(), dtype=tensor.dtype).view(tensor.shape)
    except OSError as error:
        raise OSError(f"cannot gather the student's weights in {folder}: {error}") from error
