"""Which of a run's models read its images, and what cannot be combined with them."""

import logging
from collections.abc import Sequence
from typing import Any

from transformers import PreTrainedTokenizerBase, ProcessorMixin

from gold.config import GOLDConfig
from gold.data.scan import Scan
from gold.models.loading import is_name
from gold.models.sharding import asked_sharding
from gold.models.vision import find_processor
from gold.options.fields import refuse_without
from gold.options.teachers import about_teacher
from gold.teachers.base import ExternalTeacher
from gold.teachers.resolve import TeacherSpec
from gold.types import ModelSource

logger = logging.getLogger(__name__)

_OPTIONS = ("processor_kwargs", "teacher_processor_kwargs", "freeze_vision_tower", "fetch_images")


def find_processors(
    student: ModelSource,
    given: object,
    tokenizer: PreTrainedTokenizerBase,
    specs: Sequence[TeacherSpec],
    args: GOLDConfig,
    training: Scan | None,
) -> list[Any]:
    """The student's and each teacher's, or None for a model that reads only text."""
    own = find_processor(student, given, tokenizer, args.student_options, args._mapping("processor_kwargs"))
    _adopt_template(own, args.chat_template_path)
    if own is None:
        refuse_without(args, "a student that reads images", ["freeze_vision_tower"])
    elif asked_sharding(args) or args.use_vllm:
        raise ValueError("a student cannot read images under FSDP or DeepSpeed, or in vLLM")
    elif args.ddp_find_unused_parameters is None:
        # A batch of text leaves the layers for images unused.
        args.ddp_find_unused_parameters = True
    processors = [own]
    for spec in specs:
        with about_teacher(spec.id):
            students = own if spec.store is None else None
            processors.append(_of_teacher(spec.args, spec.source, spec.tokenizer, students))
    if not any(processors):
        raise ValueError("the rows have images, but no model reads them. If they do not matter, remove them")
    for id in blind_teachers(specs, processors[1:]):
        with about_teacher(id):
            _refuse_blind_teaching(training.uncaptioned[id] if training else 0)
    if own is None:
        logger.warning("the student reads only text, so only a teacher sees the images")
    return processors


def blind_teachers(specs: Sequence[TeacherSpec], processors: Sequence[Any]) -> list[str | None]:
    """Returns the ids of the teachers that teach, but have no processor to read images with."""
    return [
        spec.id
        for spec, processor in zip(specs, processors, strict=True)
        if processor is None and not (spec.is_absent or spec.args.distillation_weight == 0)
    ]


def refuse_image_options(args: GOLDConfig) -> None:
    refuse_without(args, "rows with images", _OPTIONS)


def _refuse_blind_teaching(rows: int) -> None:
    if rows:
        raise ValueError(
            f"the teacher reads only text, so in {rows:,} rows it would teach about images it never saw. "
            "Give each such row a caption with use_privileged_context, or take a teacher that reads images"
        )


def _of_teacher(
    args: GOLDConfig, source: ModelSource | None, tokenizer: PreTrainedTokenizerBase, students: Any
) -> Any:
    if source is None or isinstance(source, ExternalTeacher):
        refuse_without(args, "a local teacher other than the student", ["teacher_processor_kwargs"])
        processor = students if source is None else None
    else:
        name = args.teacher_tokenizer_name_or_path or (
            None if is_name(source) else args.teacher_model_name_or_path
        )
        processor = find_processor(
            source, name, tokenizer, args.teacher_options, args._mapping("teacher_processor_kwargs")
        )
        _adopt_template(processor, None)
    if processor is not None and (
        args.shard_teacher or (asked_sharding(args) and args.shard_teacher is None)
    ):
        raise ValueError("a sharded teacher cannot read images: set shard_teacher=False")
    return processor


def _adopt_template(processor: ProcessorMixin, chosen: str | None) -> None:
    """The tokenizer's own template may know no images. The processor is saved with the one that was used."""
    if processor is not None:
        template = processor.tokenizer.chat_template if chosen else processor.chat_template
        processor.chat_template = processor.tokenizer.chat_template = (
            template or processor.tokenizer.chat_template
        )
