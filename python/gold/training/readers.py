"""How a run's models read its rows, and which ids each may write for the others to read."""

from dataclasses import dataclass
from typing import Any

from transformers import GenerationConfig, PreTrainedModel

from gold.config import GOLDConfig
from gold.data.collator import COLLATOR_OPTIONS, GOLDCollator
from gold.data.scan import Scan
from gold.data.tokenize import ExampleTokenizer, RunFacts
from gold.generation.base import sampling_config
from gold.models.profile import Profile, usable_length
from gold.models.vision import image_token_ids
from gold.teachers.base import Teacher
from gold.teachers.resolve import Teachers
from gold.tokens.vocabulary import Vocabulary
from gold.training.defaults.lengths import MOST_TOKENS
from gold.training.distiller import Pairing


@dataclass(frozen=True)
class Readers:
    """A run's loaded models. Its methods read `args` as they are at the time, with all choices so far."""

    args: GOLDConfig
    student: PreTrainedModel
    teachers: Teachers
    pairings: list[Pairing]
    schemas: Any
    """Of the run's tools, if it has any."""
    has_functions: bool
    """Whether rewards or tools read the examples."""
    readable: int | None = None
    """As in `RunFacts`."""

    def uncut_collators(self) -> list[GOLDCollator]:
        """Returns collators that cut no row, with which the lengths are chosen."""
        return self._collators_with({"max_length": MOST_TOKENS, "max_completion_length": 1})

    def collators(self, training: Scan | None, users: GOLDCollator | None) -> list[GOLDCollator]:
        """Returns the run's collator for each teacher. One that is the user's is set up like the first."""
        args = self.args
        profiles = [Profile.of(self.student), *(pairing.teacher.profile for pairing in self.pairings)]
        reserved = args.max_completion_length if args.can_sample else 0
        changes: dict[str, Any] = {"max_length": usable_length(args.max_length, reserved, *profiles)}
        lacks_answers = args.vary_prompts or (training and training.unanswered)
        teacher_writes = args.seq_kd or (args.teacher_fills_in and lacks_answers)
        if args.reasoning is None and (teacher_writes or (training and training.reasoned)):
            # Or else the student's own samples would teach it not to reason, while other steps teach it to.
            changes["reasoning"] = "keep"
        collators = self._collators_with(changes)
        if users is not None:
            _join_run(users, collators[0], args)
        return collators

    def _collators_with(self, changes: dict[str, Any]) -> list[GOLDCollator]:
        """Returns a collator for each teacher, with that teacher's options and the `changes`."""
        specs, collators = self.teachers.specs, []
        needs_examples = bool(
            self.has_functions or self.args.vary_prompts or any(spec.store for spec in specs)
        )
        for spec, (criterion, teacher, _) in zip(specs, self.pairings, strict=True):
            options = {name: getattr(spec.args, name) for name in COLLATOR_OPTIONS}
            # Documents are split before a collator sees them, and it keeps the start of any other long row.
            options["truncation_mode"] = (
                "keep_end" if spec.args.truncation_mode == "keep_end" else "keep_start"
            )
            collator = GOLDCollator(criterion.aligner, **options | changes)
            collator.prompt_rules = self.args.prompt_rules
            collator.pair_tokenizer.run = RunFacts(
                (Profile.of(self.student).context_length, _teachers_positions(teacher, collator)),
                self.schemas,
                has_checked_images=True,
                needs_examples=needs_examples,
                readable=self.readable,
            )
            is_taught = bool(self.args.teach_empty_reasoning)
            if criterion.aligner.student.must_write_empty_block and (
                is_taught or self.args.defaults != "trl"
            ):
                collator.pair_tokenizer.set_empty_reasoning_apart(is_taught)
            collators.append(collator)
        return collators

    def tokenizer(self, collators: list[GOLDCollator]) -> ExampleTokenizer:
        return ExampleTokenizer([collator.pair_tokenizer for collator in collators], self.teachers.router)

    def sampling_configs(self, use_vision: bool) -> dict[int | None, GenerationConfig]:
        """Returns each model's settings for sampling. None of them may draw an id that its reader lacks."""
        args, student, pairings = self.args, self.student, self.pairings
        options = {"temperature": float(args.temperature), "top_p": args.top_p, "top_k": args.top_k}

        def unreadable(writer: Profile, reader: Profile, model: PreTrainedModel) -> set[int]:
            for_images = image_token_ids(model) if use_vision and model is not None else ()
            return {*range(reader.head_width, writer.head_width), *for_images}

        def config(vocabulary: Vocabulary, suppressed: set[int]) -> GenerationConfig:
            return sampling_config(vocabulary, args.max_completion_length, sorted(suppressed), **options)

        own = Profile.of(student)
        configs: dict[int | None, GenerationConfig] = {}
        not_for_student = unreadable(own, own, student)
        for index, (criterion, teacher, _) in enumerate(pairings):
            not_for_teacher = unreadable(teacher.profile, teacher.profile, teacher.model)
            # With one tokenizer the other model reads the sampled ids, so it must have them.
            if criterion.aligner.shares_vocabulary:
                not_for_teacher |= unreadable(teacher.profile, own, student)
                not_for_student |= unreadable(own, teacher.profile, teacher.model)
            configs[index] = config(criterion.aligner.teacher, not_for_teacher)
        return configs | {None: config(pairings[0].criterion.aligner.student, not_for_student)}


def _teachers_positions(teacher: Teacher, collator: GOLDCollator) -> int | None:
    """The most tokens that a teacher may read, with its own context, which `max_length` does not bound.

    Rotary positions have no hard limit, but a model reads badly beyond those that it was trained on.
    """
    if teacher.profile.context_length or teacher.model is None or not collator.has_teacher_context:
        return teacher.profile.context_length
    trained = getattr(teacher.model.config.get_text_config(), "max_position_embeddings", None)
    # A user who sets a higher `max_length` means to go beyond them.
    return trained if trained and trained >= (collator.max_length or trained + 1) else None


def _join_run(given: GOLDCollator, own: GOLDCollator, args: GOLDConfig) -> None:
    """Gives the user's collator what the run has worked out for its `own`.

    Raises if their tokenizers differ.
    """
    theirs, ours = given.aligner, own.aligner
    for vocabulary, expected in ((theirs.student, ours.student), (theirs.teacher, ours.teacher)):
        if not vocabulary.core.spells_like(expected.core):
            raise ValueError(f"data_collator's aligner has another tokenizer than the {expected.role}'s")
        if expected.processor is not None:
            vocabulary.processor = expected.processor = vocabulary.processor or expected.processor
    for name, attribute in (("chat_template_path", "chat_template"), ("eos_token", "eos_token")):
        values = [getattr(aligner.student.tokenizer, attribute) for aligner in (theirs, ours)]
        if getattr(args, name) and values[0] != values[1]:
            raise ValueError(f"{name} is set in args, but data_collator's tokenizer has another {attribute}")
    given.max_length, given.prompt_rules = own.max_length, own.prompt_rules
    run = own.pair_tokenizer.run
    # Another trainer may have the same collator.
    needs_examples = run.needs_examples or given.pair_tokenizer.run.needs_examples
    given.pair_tokenizer.run = run._replace(
        has_checked_images=False, needs_examples=needs_examples, readable=None
    )
