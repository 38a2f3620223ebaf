"""The student as its own teacher: as it is now, without its adapter, or as a moving average."""

import copy
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import PreTrainedModel

from gold.generation.base import Generator
from gold.generation.local import ModelGenerator
from gold.loss.projections import HeadDistributions, LogitBuffer, project
from gold.models.backbone import Backbones
from gold.models.loading import import_peft, is_adapter_layer, sharing_copy
from gold.models.precision.weights import round_adapter_base
from gold.models.sharding import gather_param, is_partitioned, only_first_process_loads, place_teacher
from gold.options.models import ModelOptions
from gold.patches import WRAPPED_NAMES, switched_off
from gold.teachers.base import Request
from gold.teachers.local import LocalTeacher, load_unplaced

if TYPE_CHECKING:
    from peft import PeftConfig

# The student as its own teacher, with no second model: as it is now, or without its adapter.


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

    @cached_property
    def as_model(self) -> Any:
        """The teacher for a user's own code to call. It shares the student's weights, but not its adapter."""
        if not self.without_adapter:
            return self.model
        twin = sharing_copy(self.model, ())
        if twin is self.model:
            raise ValueError("the teacher is the student under `with model.disable_adapter()`, and no model")
        return twin.unload().eval().requires_grad_(False)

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
        adapters = [part for part in module.modules() if self.without_adapter and is_adapter_layer(part)]
        was_training = module.training
        try:
            with switched_off(adapters), torch.no_grad():
                module.eval()
                yield
        finally:
            module.train(was_training)
            # Some versions of torch would reuse the weights cast here, which pass no gradient.
            torch.clear_autocast_cache()


# A teacher whose weights are an exponential moving average of the student's.


FORMAT_VERSION = 1


@dataclass
class AveragedTeacher(LocalTeacher):
    """Only what the student trains is averaged, in float32, since half precision would lose the updates."""

    student: Any = None
    names: tuple[str, ...] = ()
    rate: float = 1.0
    period: int = 1

    @classmethod
    def begin(
        cls,
        student: PreTrainedModel,
        student_name: str | os.PathLike[str] | None,
        peft_config: "PeftConfig | None",
        args: ModelOptions,
        weights: bool,
        use_vision: bool,
    ) -> Callable[[Any], "AveragedTeacher"]:
        """Copies `student` as it is loaded. The result takes it again once it is ready to train."""
        # ZeRO-3 would round the teacher, so FSDP splits it instead.
        whole_args, placed_args = copy.copy(args), copy.copy(args)
        whole_args.shard_teacher = False
        if args.shard_teacher is None:
            placed_args.shard_teacher = any(map(is_partitioned, student.parameters()))
        with torch.random.fork_rng(devices=[]):
            model, identity = load_unplaced(None, student, student_name, whole_args, weights, use_vision)
        if peft_config is not None and not hasattr(model, "peft_config"):
            with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
                # The student's adapter draws the same warnings, and the same random numbers.
                warnings.simplefilter("ignore")
                model = import_peft("peft_config").get_peft_model(model, copy.deepcopy(peft_config))

        def finish(student: PreTrainedModel) -> "AveragedTeacher":
            names = tuple(name for name, weight in student.named_parameters() if weight.requires_grad)
            own = _by_name(model)
            if any(own[name].dtype != torch.float32 for name in names):
                model.float()
            for name, weight in model.named_parameters():
                vars(weight.requires_grad_(name in names))["is_averaged"] = name in names
            round_adapter_base(model, args)
            model.eval().requires_grad_(False)
            parts = (
                model,
                Backbones(args.pad_to_multiple_of),
                LogitBuffer(),
                identity | {"fingerprint": "ema"},
            )
            teacher = cls(*parts, student, names, args.teacher_update_rate, args.teacher_sync_steps)
            if weights:
                place_teacher(model, placed_args)
                if not only_first_process_loads():
                    teacher.update(1.0)
            return teacher

        return finish

    def update(self, rate: float) -> None:
        """All processes call this together, and `save` too."""
        weights = _by_name(self.student)
        self._blend(lambda name: gather_param(weights[name]), rate)

    def save(self, path: Path, writes: bool) -> None:
        """Whole, so that any number of processes can read it."""
        own, tensors = _by_name(self.model), {}
        for name in self.names:
            gathered = gather_param(own[name])
            if writes:
                tensors[name] = gathered.cpu().contiguous()
        if writes:
            path.parent.mkdir(parents=True, exist_ok=True)
            save_file(tensors, path, {"format_version": str(FORMAT_VERSION)})

    def restore(self, path: Path) -> None:
        with safe_open(path, "pt") as file:
            version = file.metadata()["format_version"]
            if int(version) > FORMAT_VERSION:
                raise ValueError(f"{path} has format {version}, which needs a newer gold")
            own = _by_name(self.model)
            shapes = {name: list(own[name].shape) for name in self.names}
            if {name: file.get_slice(name).get_shape() for name in file.keys()} != shapes:  # noqa: SIM118
                raise ValueError(f"{path} averages other weights than those that the student now trains")
            self._blend(file.get_tensor, 1.0)

    @torch.no_grad()
    def _blend(self, source: Callable[[str], Tensor], rate: float) -> None:
        own = _by_name(self.model)
        for name in self.names:
            target = own[name]
            value = source(name).to(target.device, target.dtype)
            if hasattr(target, "to_local"):
                from torch.distributed.tensor import distribute_tensor

                value = distribute_tensor(
                    value, target.device_mesh, target.placements, src_data_rank=None
                ).to_local()
                target = target.to_local()
            target.lerp_(value, rate)


def _by_name(model: PreTrainedModel) -> dict[str, Any]:
    """Sharding replaces a model's parameters, and wraps its modules."""
    return {
        ".".join(part for part in name.split(".") if part not in WRAPPED_NAMES): weight
        for name, weight in model.named_parameters(remove_duplicate=False)
    }
