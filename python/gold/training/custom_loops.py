"""The loss and the saving that people use in their own training loops."""

import json
import os
import warnings
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import extract_model_from_parallel
from torch import Tensor, nn
from transformers import PreTrainedModel

from gold.data.tensors import Tensors
from gold.loss.criterion import Criterion
from gold.loss.plan import check_shape
from gold.loss.projections import HeadDistributions, LogitBuffer, project
from gold.models.adapter_checks import saving_faults, unsaved_weights
from gold.models.backbone import Backbones
from gold.models.loading import adapter_config, base_of, sharing_copy
from gold.models.objects import refuse_shared_base
from gold.models.saving import write_student
from gold.models.transfer import to_device, to_host
from gold.options.fields import Range
from gold.options.loss import LossOptions
from gold.teachers.local import LocalTeacher
from gold.teachers.self_teaching import SelfTeacher, leaves_base_alone
from gold.tokens.adapters import RECORD
from gold.tokens.aligner import Aligner
from gold.training.distiller import Distiller, Pairing
from gold.training.hooks import TensorBatch
from gold.training.run.folder import set_aside, student_files


class DistillationLoss(Criterion):
    """The distillation objective plus the student's cross-entropy.

    Args:
        aligner: The two tokenizers.
        config: A `GOLDConfig` to take the loss options from.
        chunk_size: How many tokens' logits exist at a time. By default 256 to 1,024, by device and size.
        **options: Loss options under their `GOLDConfig` names, which win over `config`.

    >>> aligner = Aligner("EleutherAI/pythia-70m", "HuggingFaceTB/SmolLM2-135M-Instruct")
    >>> batch = GOLDCollator(aligner)([{"prompt": "Count:", "completion": " 204"}])
    >>> DistillationLoss(aligner).count(batch)  # " 204" and the stop are two groups, and two student tokens
    tensor([2, 2])
    """

    def __init__(
        self,
        aligner: Aligner,
        config: LossOptions | None = None,
        *,
        chunk_size: int | None = None,
        **options: Any,
    ) -> None:
        super().__init__(aligner, LossOptions.of(config, **options), chunk_size)
        for name in ("hidden_state_weight", "sharpen_teacher", "teach_empty_reasoning"):
            if getattr(config, name, None):
                warnings.warn(
                    f"{name} is applied by GOLDTrainer, and does nothing in this loss", stacklevel=2
                )
        Range(1).check("chunk_size", chunk_size)
        self._backbones, self._teacher_buffer = (
            Backbones(getattr(config, "pad_to_multiple_of", None)),
            LogitBuffer(),
        )

    def count(self, batch: Tensors) -> Tensor:
        """[supervised groups, completion tokens] of a batch, on its device. Sum these over a step."""
        return to_device(self.plan(batch).counts, batch["labels"].device, torch.long)

    def __call__(
        self,
        student: Tensor,
        teacher: Tensor,
        batch: Tensors,
        *,
        student_head: nn.Module | None = None,
        teacher_head: nn.Module | None = None,
        counts: Tensor | None = None,
    ) -> Tensor:
        """This batch's share of the loss.

        Args:
            student, teacher: [rows, length, features], as each model returned them: logits, or the
                hidden states that its head reads.
            batch: `labels` and `teacher_labels`, unshifted and -100 outside the completion, and
                optionally a `weight` for each row. `GOLDCollator` makes such batches.
            student_head, teacher_head: The module that maps hidden states to logits.
            counts: The sum of `count` over the whole optimizer step. By default, this batch's own.
        """
        plan = self.plan(batch)
        check_shape(batch, "labels", student.shape[:-1])
        check_shape(batch, "teacher_labels", teacher.shape[:-1])
        projection = project(teacher_head, self._teacher_buffer, False)
        distributions = HeadDistributions(teacher.detach(), plan.teacher.positions, projection)
        return self.score(student, student_head, distributions, plan, counts).loss

    def from_models(
        self, student: nn.Module, teacher: nn.Module, batch: Tensors, *, counts: Tensor | None = None
    ) -> Tensor:
        """The same, from two causal language models and a `GOLDCollator`'s batch, as the trainer does it.

        It finds each model's head, and spends no work on padding. A model may be wrapped or sharded. The
        teacher has no dropout, and if it is the base of the student's adapter, it runs without that.
        """
        if not isinstance(teacher, nn.Module):
            raise TypeError(f"the teacher must be a model, got {type(teacher).__name__}")
        distiller = Distiller([Pairing(self, self._as_teacher(teacher, student))], self._backbones)
        return distiller.loss(student, TensorBatch(to_host(batch)), counts).loss

    def _as_teacher(self, teacher: nn.Module, student: nn.Module) -> LocalTeacher:
        bare_student, bare_teacher = _unwrapped(student), _unwrapped(teacher)
        _refuse_swapped(bare_student, bare_teacher, self.aligner)
        adapter = getattr(bare_student, "active_peft_config", None)
        is_base = adapter is not None and base_of(bare_student) is bare_teacher
        if is_base and getattr(adapter, "peft_type", None) == "LORA" and not leaves_base_alone(adapter):
            raise ValueError("the student's adapter changes its base, so load a second copy as the teacher")
        if not is_base:
            refuse_shared_base(bare_teacher, bare_student, "the student")
        if is_base or teacher.training:
            # This kind turns dropout off while it teaches, and then gives the model its own mode again.
            return SelfTeacher(teacher, self._backbones, self._teacher_buffer, without_adapter=is_base)
        return LocalTeacher(teacher, self._backbones, self._teacher_buffer)


def _unwrapped(model: nn.Module) -> Any:
    return extract_model_from_parallel(model, keep_torch_compile=False)


def _refuse_swapped(student: PreTrainedModel, teacher: PreTrainedModel, aligner: Aligner) -> None:
    """Vocabularies of about one size would give a loss that only looks right."""
    student_name, teacher_name = (getattr(each, "name_or_path", None) for each in (student, teacher))
    is_swapped = (
        student_name == aligner.teacher.tokenizer.name_or_path
        and teacher_name == aligner.student.tokenizer.name_or_path
    )
    if is_swapped and student_name != teacher_name and not aligner.shares_vocabulary:
        raise ValueError(
            f"the student is {student_name!r}, but the Aligner has that as the teacher. It comes first"
        )


def save_student(model: PreTrainedModel, aligner: Aligner, folder: str | os.PathLike[str]) -> None:
    """Saves a model or its adapter, with the template and the stop tokens that `aligner`'s batches had.

    >>> from transformers import AutoModelForCausalLM, pipeline
    >>> aligner = Aligner("distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct")
    >>> save_student(AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2"), aligner, "student")
    >>> chat = pipeline("text-generation", "student")
    >>> chat([{"role": "user", "content": "Hi"}], max_new_tokens=1)[0]["generated_text"][1]["role"]
    'assistant'
    """
    model, path = _unwrapped(model), Path(folder).expanduser()
    adapter = adapter_config(model)
    is_base_here = (
        adapter is not None and Path(adapter.base_model_name_or_path or "/").resolve() == path.resolve()
    )
    faults = saving_faults(model) if hasattr(model, "active_peft_config") else []
    if faults:
        model, adapter = _merged_copy(model, faults[0]), None
    saved = path / "adapter_config.json"
    is_other_kind = saved.exists() != (adapter is not None)
    if adapter is not None and saved.exists():
        # The earlier adapter may have linked its base into the folder.
        earlier_base = json.loads(saved.read_bytes())["base_model_name_or_path"]
        is_other_kind = earlier_base != adapter.base_model_name_or_path
    # Files that this student does not overwrite would be taken for its own. A base stays beside its adapter,
    # but a merged student must not overwrite it.
    must_make_way = bool(faults) if is_base_here else is_other_kind or (path / RECORD).exists()
    if must_make_way:
        # Adapters in folders of their own, such as each epoch's, are not in its way.
        earlier = [file for file in student_files(path) if not (file / "adapter_config.json").exists()]
        if any(file.suffix in (".safetensors", ".bin") for file in earlier):
            set_aside(path, [*earlier, *path.glob(RECORD)])
    write_student(model, aligner.student, path)
    if adapter is not None and not hasattr(model, "active_peft_config"):
        faults = list(unsaved_weights(model, model.active_adapters()[0]))
        if faults:
            raise ValueError(f"only the adapter is saved: {faults[0]}. Or add it with peft's get_peft_model")


def _merged_copy(model: PreTrainedModel, fault: str) -> PreTrainedModel:
    """For an adapter that cannot be saved alone. The training is done by now, so a refusal would lose it."""
    twin = sharing_copy(model, ())
    if twin is model or getattr(model, "is_quantized", False) or not hasattr(model, "merge_and_unload"):
        raise ValueError(f"{fault}. This model cannot be merged either, so use its own save_pretrained")
    warnings.warn(f"the student is saved whole, as its adapter would not load alone: {fault}", stacklevel=3)
    # Each layer gets weights of its own, or an update of the embeddings would change a tied head too. In
    # half precision, most of a small update would be rounded away.
    for layer in twin.modules():
        for name, weight in list(layer.named_parameters(recurse=False)):
            setattr(layer, name, nn.Parameter(weight.detach().to("cpu", torch.float32, copy=True)))
    configs = twin.config, twin.config.get_text_config()
    was_tied = getattr(configs[1], "tie_word_embeddings", False)
    for config in configs:
        config.tie_word_embeddings = False
    whole = twin.cpu().merge_and_unload()
    if was_tied and torch.equal(whole.get_input_embeddings().weight, whole.get_output_embeddings().weight):
        for config in configs:
            config.tie_word_embeddings = True
        whole.tie_weights()
    return whole
