"""What each teacher and the student need to work together: a criterion, a collator and ways to sample."""

from dataclasses import fields
from typing import Any

from transformers import GenerationConfig

from gold.config import GOLDConfig
from gold.data.collator import GOLDCollator, Run
from gold.data.multi_teacher import MultiTeacherCollator, teacher_name
from gold.loss.criterion import Criterion
from gold.models.generation import sampling_config
from gold.models.profile import Profile, check_fit
from gold.models.vision import image_token_ids
from gold.options.data import ColumnOptions
from gold.options.loss import LossOptions
from gold.options.several import about_teacher
from gold.rollout.tools import Schemas
from gold.teachers.protocol import Teacher
from gold.tokens.aligner import Aligner
from gold.tokens.vocabulary import Vocabulary
from gold.training.distiller import Pairing
from gold.training.roster import Member, Roster

COLLATOR_OPTIONS = (
    *("max_length", "max_completion_length", "truncation_mode", "pad_to_multiple_of", "completion_only_loss"),
    "reasoning",
    *(entry.name for entry in fields(ColumnOptions)),
)


def make_pairing(
    member: Member,
    teacher: Teacher,
    tokenizers: tuple[Any, Any],
    profile: Profile,
    conversational: bool,
    share: float,
) -> Pairing:
    aligner = Aligner(
        *tokenizers,
        student_stop_ids=profile.stop_ids,
        teacher_stop_ids=teacher.profile.stop_ids,
        student_head_width=profile.head_width,
        teacher_head_width=teacher.profile.head_width,
        conversational=conversational,
    )
    check_fit(aligner.student, profile.head_width)
    with about_teacher(member.id):
        check_fit(aligner.teacher, teacher.profile.head_width)
        options = LossOptions.of(member.args)
        options.uld_distillation_weight *= share
        return Pairing(Criterion(aligner, options), teacher, member.id)


def make_collator(
    roster: Roster,
    pairings: list[Pairing],
    student: Profile,
    args: GOLDConfig,
    changes: dict[str, Any],
    with_tools: Schemas | None,
) -> GOLDCollator:
    def options(config: GOLDConfig) -> dict[str, Any]:
        own = {name: getattr(config, name) for name in COLLATOR_OPTIONS}
        # Documents are split before a collator sees them, and it keeps the start of any other long row.
        own["truncation_mode"] = "keep_end" if config.truncation_mode == "keep_end" else "keep_start"
        return own | changes

    pairs = []
    for member, (criterion, teacher, _) in zip(roster.members, pairings, strict=True):
        pairs.append(pair := GOLDCollator(criterion.aligner, **options(member.args)))
        pair.prompt_rules = args.prompt_rules
        pair._run = Run(
            (student.context_length, teacher.profile.context_length), with_tools, has_checked_images=True
        )
    if roster.router is None:
        return pairs[0]
    return MultiTeacherCollator(
        dict(zip(roster.router.ids, pairs, strict=True)), roster.router, **options(args)
    )


def sampling_configs(
    pairings: list[Pairing], student: Any, args: GOLDConfig, sees: bool
) -> dict[str, GenerationConfig]:
    options = {"temperature": float(args.temperature), "top_p": args.top_p, "top_k": args.top_k}

    def unreadable(writer: Profile, reader: Profile, model: Any) -> set[int]:
        for_images = image_token_ids(model) if sees and model is not None else ()
        return {*range(reader.head_width, writer.head_width), *for_images}

    def config(vocabulary: Vocabulary, suppressed: set[int]) -> GenerationConfig:
        return sampling_config(vocabulary, args.max_completion_length, sorted(suppressed), **options)

    own = Profile.of(student)
    configs, not_for_student = {}, unreadable(own, own, student)
    for criterion, teacher, id in pairings:
        not_for_teacher = unreadable(teacher.profile, teacher.profile, teacher.model)
        # With one tokenizer the other model reads the sampled ids, so it must have them.
        if criterion.aligner.shares_vocabulary:
            not_for_teacher |= unreadable(teacher.profile, own, student)
            not_for_student |= unreadable(own, teacher.profile, teacher.model)
        configs[teacher_name(id)] = config(criterion.aligner.teacher, not_for_teacher)
    return configs | {"student": config(pairings[0].criterion.aligner.student, not_for_student)}
