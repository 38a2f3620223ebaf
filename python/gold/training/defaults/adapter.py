"""Which layers a LoRA adapter covers, where its configuration names none."""

import copy
from collections.abc import Sequence
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from gold.models.adapter_checks import expert_names
from gold.models.loading import import_peft
from gold.teachers.base import Teacher
from gold.teachers.self_teaching import AveragedTeacher
from gold.training.defaults.choices import Choices

_ALL = "all-linear"


def choose_targets(choices: Choices, peft_config: Any, student: PreTrainedModel) -> Any:
    """`peft_config`, or a copy for all linear layers. PEFT's own choice, of attention alone, learns less."""
    is_lora = getattr(peft_config, "peft_type", None) == "LORA"
    if not is_lora or peft_config.target_parameters or peft_config.target_modules is not None:
        return peft_config
    # A state-space layer has a convolution, and reads the weights of its linear layers past any adapter.
    has_state_spaces = any(isinstance(module, nn.Conv1d) for module in student.modules())
    if _pefts_targets(student) and (choices.args.defaults == "trl" or has_state_spaces):
        return peft_config
    choices.note("adapter", "it learns more than one on attention alone", lora_target_modules=_ALL)
    peft_config = copy.copy(peft_config)
    peft_config.target_modules = _ALL
    return peft_config


def without_dropout_on_experts(peft_config: Any, student: PreTrainedModel) -> Any:
    """For a run with dropout turned off. PEFT refuses any for bare weights, as a mixture's experts are."""
    if not getattr(peft_config, "lora_dropout", 0):
        return peft_config
    experts, targets = expert_names(student), peft_config.target_modules or ()
    has_experts = experts and (isinstance(targets, str) or experts.intersection(targets))
    if has_experts or getattr(peft_config, "target_parameters", None):
        peft_config = copy.copy(peft_config)
        peft_config.lora_dropout = 0.0
    return peft_config


def _pefts_targets(student: PreTrainedModel) -> list[str]:
    """The layers that PEFT adapts by default. It knows only some architectures."""
    return import_peft("peft_config").LoraModel.target_module_mapping.get(student.config.model_type, [])


def narrow_to_pefts_targets(student: PreTrainedModel, teachers: Sequence[Teacher]) -> None:
    """Takes the adapter off all other layers, to resume a run that had PEFT's choice."""
    targets = _pefts_targets(student)
    _keep_adapters(student, targets)
    for teacher in teachers:
        if isinstance(teacher, AveragedTeacher):
            _keep_adapters(teacher.model, targets)
            teacher.names = tuple(name for name, weight in student.named_parameters() if weight.requires_grad)


def _keep_adapters(model: PreTrainedModel, targets: list[str]) -> None:
    adapted = import_peft("peft_config").tuners.lora.LoraLayer
    model.active_peft_config.target_modules = set(targets)
    for name, module in list(model.named_modules()):
        if isinstance(module, adapted) and not name.endswith(tuple(f".{each}" for each in targets)):
            model.set_submodule(name, module.get_base_layer())
