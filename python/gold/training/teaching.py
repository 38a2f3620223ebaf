"""What teaches a run's student, if anything does, and which held-out metric can show it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from transformers import PreTrainedTokenizerBase

from gold.config import GOLDConfig
from gold.data.rewriting import own_template
from gold.data.scan import Scan
from gold.models.collectives import as_on_main_process
from gold.teachers.base import Teacher
from gold.teachers.resolve import Teachers, TeacherSpec
from gold.teachers.stored import wrote_store
from gold.tokens.chat import plain_template
from gold.training.defaults.choices import Choices
from gold.training.distiller import Pairing


class Teaching(NamedTuple):
    args: GOLDConfig
    has_rewards: bool
    why_teachers_are_idle: str | None
    training: Scan | None
    held_out: Scan | None

    @property
    def do_rewards_teach(self) -> bool:
        """At a `distillation_weight` of 1 they are only logged."""
        return self.has_rewards and self.args.teachers_share < 1

    @property
    def nothing_to_learn(self) -> str | None:
        """Why training must not start, as when the student would only be compared with itself."""
        return None if self.do_rewards_teach else self.why_teachers_are_idle

    @property
    def only_rewards_teach(self) -> bool:
        args = self.args
        if not self.do_rewards_teach or args.uld_crossentropy_weight:
            return False
        return args.distillation_weight == 0 or bool(
            self.why_teachers_are_idle and not args.has_off_policy_steps
        )

    @property
    def held_out_rows_lack_context(self) -> bool:
        """Whether the teacher reads a privileged context in training, but none on the held-out rows."""
        if not (self.args.use_privileged_context and self.training and self.held_out):
            return False
        return bool(self.training.contexts and not self.held_out.contexts)

    def best_metric(self, specs: Sequence[TeacherSpec], has_own_loss: bool) -> str | None:
        """The held-out metric that tells the best student, if one measures the same thing at every step."""
        if self.do_rewards_teach:
            return "reward"
        if self.held_out_rows_lack_context:
            # The held-out loss is then towards a teacher that lacks what the student is to learn.
            return None
        if has_own_loss:
            # The held-out loss is gold's, which may well rise as the user's falls.
            return None
        learns_answers = self.training and self.training.own_answers and self.args.uld_crossentropy_weight
        if learns_answers and self.held_out and not self.held_out.completions:
            # The held-out loss is then on the teacher's wording, and rises as the student learns the data's.
            return None
        is_moving = any(spec.follows_student for spec in specs)
        teacher_writes = self.args.seq_kd is not False and self.args.has_off_policy_steps
        is_on_own_samples = not teacher_writes and self.held_out and self.held_out.unanswered
        return None if is_on_own_samples or is_moving else "loss"


def why_teachers_are_idle(
    teachers: Teachers, pairings: Sequence[Pairing], choices: Choices, found: Scan | None, is_stream: bool
) -> str | None:
    """Returns an error's text if the student would only be compared with itself, or a teacher has no row."""
    args = choices.args
    if args.is_fine_tuning:
        return None
    for spec, pairing in zip(teachers.specs, pairings, strict=True):
        idle = _why_a_teacher_is_idle(spec, pairing.teacher, found)
        idle = idle or (None if is_stream else _why_its_context_is_unread(spec, found))
        if idle:
            return idle
    for spec, pairing in zip(teachers.specs, pairings, strict=True):
        may_get_rows = found is None or is_stream or spec.id in found.by_teacher
        if may_get_rows and not _mirrors_student(teachers, spec, pairing, found):
            return None
    remedy = "teacher_system_prompt, use_privileged_context or uld_crossentropy_weight"
    first = teachers.specs[0]
    is_forgotten = first.source is None and not (first.store or first.args.teacher_model_kind)
    # gold's own choice of cross-entropy would turn a forgotten teacher into fine-tuning, without a word.
    if args.uld_crossentropy_weight and not (is_forgotten and "uld_crossentropy_weight" in choices.replaced):
        return None
    if is_forgotten:
        return (
            "no teacher is given, so the student would be compared with a copy of itself. Name one with "
            "teacher_model_name_or_path. For plain fine-tuning, set objective='sft'. For the student to "
            f"teach itself, set {remedy}"
        )
    if first.is_bare_store:
        return (
            "the store holds the student's own scores, so there is nothing to learn. Write it with "
            "another teacher or with a teacher_system_prompt, or set uld_crossentropy_weight"
        )
    return (
        "the teacher is the student itself and both read the same, so there is nothing to learn. "
        f"Name another teacher, or set {remedy}"
    )


def _why_its_context_is_unread(spec: TeacherSpec, found: Scan | None) -> str | None:
    """Returns an error's text if a teacher has another context than its store, and would get no row."""
    args, store = spec.args, spec.store
    if not (store and args.has_teacher_context) or args.has_context_of(store.context):
        return None
    if not _is_all_scored(found) or args.can_sample or args.seq_kd or args.vary_prompts:
        return None
    return (
        "every row has a store's scores, so no teacher would read this run's own context, such as its "
        "teacher_system_prompt. Give that to `gold generate`, or let the student sample with lmbda"
    )


def _why_a_teacher_is_idle(spec: TeacherSpec, teacher: Teacher, found: Scan | None) -> str | None:
    """Returns an error's text if a teacher is named beside another's store, and would get no row."""
    store = spec.store
    if store is None or spec.is_bare_store or spec.args.can_sample or not _is_all_scored(found):
        return None
    if wrote_store(teacher, store):
        return None
    live = teacher.describe()
    weights = " with other weights" * (live["name"] == store.name)
    return (
        f"every row has the scores of {store.name!r}, so {live['name']!r}{weights} would teach nothing. "
        "Leave it out, set lmbda for it to judge the student's samples, or have it score the "
        "rows with `gold generate`"
    )


def _mirrors_student(teachers: Teachers, spec: TeacherSpec, pairing: Pairing, found: Scan | None) -> bool:
    """Whether a loaded teacher has the student's weights and reads its text, and so agrees with it."""
    args, store, aligner = spec.args, spec.store, pairing.criterion.aligner
    if args.has_teacher_context or args.uld_distillation_weight == 0:
        return False
    if args.uld_student_temperature != pairing.criterion.options.uld_teacher_temperature:
        return False
    if store is not None:
        is_students_own = store.fingerprint == teachers.student_fingerprint and store.context == {}
        return is_students_own and spec.is_bare_store and _is_all_scored(found)
    if spec.source is None:
        return True
    reads_alike = (
        aligner.shares_vocabulary
        and _template(aligner.student.tokenizer) == _template(aligner.teacher.tokenizer)
        and args.processor_kwargs == args.teacher_processor_kwargs
    )
    if teachers.student_fingerprint is None:
        # `gold check` loads no weights, and has only names to go by.
        return (
            reads_alike and spec.source == teachers.student and args.teacher_options == args.student_options
        )
    has_same_weights = pairing.teacher.describe()["fingerprint"] == teachers.student_fingerprint
    return reads_alike and as_on_main_process(has_same_weights)


def _is_all_scored(found: Scan | None) -> bool:
    return found is not None and found.scored == len(found.usable)


def _template(tokenizer: PreTrainedTokenizerBase) -> Any:
    return own_template(tokenizer) or plain_template(tokenizer)
