"""Builds a run from its options, in the order that finds mistakes soonest: tokenizers, data, models."""

import copy
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from torch.utils.data import IterableDataset
from transformers import GenerationConfig, PreTrainedModel, set_seed

from gold.config import GOLDConfig
from gold.data.collator import GOLDCollator
from gold.data.example import Example
from gold.data.lineage import Seen, lineage_of, record_in_memory, with_fitted_data
from gold.data.messages import typed_rows
from gold.data.order import UsableRows
from gold.data.prompt_keys import VERSION
from gold.data.scan import (
    Scan,
)
from gold.data.tokenize import ExampleTokenizer
from gold.loss.criterion import Criterion
from gold.models import setup
from gold.models.adapter_checks import has_trained_lora
from gold.models.collectives import on_main_process
from gold.models.derived import Derived
from gold.models.loading import hub_options, is_name, load_model
from gold.models.objects import without_compilation
from gold.models.origin import base_fingerprint
from gold.models.precision.weights import round_adapter_base
from gold.models.profile import Profile, check_fit
from gold.models.sharding import asked_sharding
from gold.models.vision import refuse_unread_images
from gold.options.loss import LossOptions
from gold.options.teachers import about_teacher
from gold.rollout.rewards import Rewards
from gold.rollout.tools import Toolbox
from gold.teachers.base import Teacher
from gold.teachers.resolve import Teachers, TeacherSpec, choose_teachers
from gold.tokens.adapters import last_record
from gold.tokens.aligner import Aligner
from gold.tokens.chat import plain_template
from gold.training.advice import advise_on_run, advise_on_sampling, advise_on_tools, advise_on_weights
from gold.training.assigned import check_same_teacher
from gold.training.defaults import adapter, deepspeed, healing, rate
from gold.training.defaults.agreement import Agreement, answered_examples, find_agreement, variable_examples
from gold.training.defaults.choices import Choices
from gold.training.defaults.memory import Footprint, advise_on_memory, choose_batch
from gold.training.defaults.precision import choose_precision
from gold.training.defaults.recipe import (
    choose_empty_reasoning,
    choose_variation_beside_answers,
    needs_agreement,
)
from gold.training.defaults.schedule import choose_evaluations, choose_steps
from gold.training.defaults.sureness import (
    FirstLook,
    choose_hidden_state_weight,
    choose_sharpening,
    look_at_teachers,
    sharpened,
)
from gold.training.distiller import Pairing
from gold.training.new_tokens import with_trainable_tokens
from gold.training.parts import Recorded, RunParts
from gold.training.preflight import (
    DryRun,
    check_can_be_read_again,
    dry_run,
)
from gold.training.processors import (
    blind_teachers,
    find_processors,
    refuse_image_options,
)
from gold.training.readers import Readers
from gold.training.row_lengths import fit_lengths, row_length, split_rows
from gold.training.run_data import DataReader, RunData, by_name, find_store, indexable
from gold.training.teaching import Teaching, why_teachers_are_idle
from gold.training.unfinished_reasoning import check_tried_rows
from gold.types import ModelSource, RowSource

if TYPE_CHECKING:
    from peft import PeftConfig


class Builder:
    """Finds a run's teachers when it is made. `build` then reads the data, loads the models and chooses.

    `args` is a copy of the user's options, in which those that were unset are filled in.
    """

    def __init__(
        self,
        args: GOLDConfig,
        student: ModelSource,
        teacher: Any,
        train_dataset: RowSource | None,
        eval_dataset: Any,
        *,
        tokenizer: Any = None,
        peft_config: "PeftConfig | None" = None,
        own_collator: GOLDCollator | None = None,
        optimizer: Any = None,
        weights: bool = True,
        reward_funcs: Any = None,
        tools: Any = None,
        environment_factory: Any = None,
        has_own_loss: bool = False,
    ) -> None:
        """Without `weights`, named models are built empty from their configurations.

        `has_own_loss` says that a user has overridden `compute_loss`.
        """
        self.args = args = copy.copy(args)
        is_own_teacher = teacher is student
        student = without_compilation(student, args.torch_compile)
        teacher = student if is_own_teacher else teacher
        self._student, self._peft_config, self._optimizer = student, peft_config, optimizer
        self._own_collator, self._given_tokenizer, self._weights = own_collator, tokenizer, weights
        self._has_own_loss = has_own_loss
        args._forget_derived_batch()
        args.check()
        self._toolbox = Toolbox(tools, environment_factory, args.tool_timeout)
        self._rewards = Rewards(reward_funcs, args.reward_weights, self._toolbox.rewarding)
        self._has_collator_subclass = type(own_collator) not in (GOLDCollator, type(None))
        named = by_name(train_dataset, eval_dataset)
        check_can_be_read_again(named)
        self._store = next((find_store(rows, name) for name, rows in named.items()), None)
        specs = choose_teachers(student, teacher, args, self._store)
        self._tokenizer = setup.student_tokenizer(student, tokenizer, args)
        self._teachers = Teachers(specs, student, self._tokenizer, args)
        if self._teachers.router.reads_teacher_id and own_collator is not None:
            raise ValueError(
                "a GOLDCollator knows one teacher. With several, pass an ordinary collator or none"
            )
        self._schemas = self._toolbox.schemas if self._toolbox else None
        name = student if is_name(student) else getattr(student, "name_or_path", None)
        earlier_run = None if is_name(student) else record_in_memory(student)
        hub = hub_options(args.student_options)
        self._has_unknown_past = not (is_name(student) or earlier_run) and has_trained_lora(student)
        self.derived = None if earlier_run else Derived.find(name, hub)
        """How `gold derive` made the student, if it did."""
        self._is_healing = healing.is_healing(self.derived, self._teachers.specs, args.defaults)
        self.reader = DataReader(
            args,
            train_dataset,
            eval_dataset,
            self._teachers,
            self._tokenizer,
            rewards=self._rewards,
            toolbox=self._toolbox,
            has_own_collator=own_collator is not None,
            is_healing=self._is_healing,
            lineage=lineage_of(earlier_run or with_fitted_data(last_record(name, hub), self.derived)),
        )
        self._choices: Choices | None = None
        self._loaded: tuple[Any, list[Teacher]] | None = None
        self._base_fingerprint: dict[str, Any] = {}
        # What the first call of `build` changes in the student, for a second one to take back.
        self._adopted_template = self._adapts_all_layers = False
        self._own_stop_ids: Any = None

    def rebuild_for(self, recorded: Recorded) -> RunParts | None:
        """Returns new parts with the `recorded` choices, or None if those are the ones that were made.

        A trainer learns only in `train` that its run is a resumed one. The models are not loaded again.
        """
        assert self._choices is not None
        is_held_out_alike = self.reader.holds_out_as(recorded.holdout_version)
        if is_held_out_alike and not (recorded.lineage or self._choices.differ_from(recorded.settings)):
            return None
        self.reader.lineage = recorded.lineage or self.reader.lineage
        return self.build(recorded.settings, recorded.holdout_version)

    def rebuild_with(
        self, train_dataset: RowSource | None, eval_dataset: Any, parts: RunParts, lineage: list[Seen] | None
    ) -> RunParts:
        """Returns new parts in the place of `parts`, chosen and checked for rows that a user has assigned.

        The prompts that were held out stay so. `lineage` is the student's, if this trainer has added to it.
        """
        check_can_be_read_again(by_name(train_dataset, eval_dataset))
        store = None if train_dataset is None else find_store(train_dataset, "train_dataset")
        if store and not self._teachers.router.reads_teacher_id:
            check_same_teacher(store, self._store)
        self.reader.assign(train_dataset, eval_dataset, parts.datasets)
        if lineage is not None:
            self.reader.lineage = lineage
        # The student keeps its template and its stop tokens, which it may have learnt or been given since.
        self._adopted_template, self._own_stop_ids = False, parts.student.generation_config.eos_token_id
        return self.build()

    def build(self, recorded: Mapping[str, Any] | None = None, holdout_version: int = VERSION) -> RunParts:
        """Reads the data, loads the models and chooses the unset options.

        All processes call this together.
        """
        args, specs = self.args, self._teachers.specs
        choices = self._start_choosing(recorded)
        data = self.reader.read(choices, holdout_version)
        use_vision = any(scan.num_image_rows for scan in data.scans)
        if self.reader.first:
            self.reader.first.check_images(use_vision)
            use_vision = self.reader.first.has_images
        processors = self._find_processors(data, use_vision)
        main_scans = [data.training] if data.training else data.scans
        conversational = sum(scan.conversations - scan.texts for scan in main_scans) >= 0
        if conversational and not self._tokenizer.chat_template:
            # Saved with the student, so that it is later prompted the way it was trained.
            self._tokenizer.chat_template = plain_template(self._tokenizer)
            self._adopted_template = True

        model, teachers = self._load_models(choices, use_vision)
        pairings = []
        for spec, teacher, processor in zip(specs, teachers, processors[1:], strict=True):
            tokenizers = processors[0] or self._tokenizer, processor or spec.tokenizer
            pairings.append(self._pair(spec, teacher, tokenizers, Profile.of(model), conversational))
        choose_empty_reasoning(choices, pairings, self._own_collator is not None)
        has_functions = bool(self._rewards or self._toolbox)
        readers = Readers(args, model, self._teachers, pairings, self._schemas, has_functions)
        uncut = readers.tokenizer(readers.uncut_collators())
        agreement = self._choose_by_agreement(choices, data.training, uncut, pairings)
        data = data._replace(varies_prompts=bool(args.vary_prompts))
        # Images and the results of tools need all of an answer's room.
        may_keep_prompts = args.defaults != "trl" and not (use_vision or self._toolbox or self._own_collator)
        longest, readable = fit_lengths(choices, data, model, pairings, uncut, may_keep_prompts)
        readers = replace(readers, readable=readable)
        collators = readers.collators(data.training, self._own_collator)
        tokenizer, sampling = readers.tokenizer(collators), readers.sampling_configs(use_vision)
        look = self._look_at_teachers(choices, data.training, tokenizer, pairings, sampling)
        choose_sharpening(choices, look, pairings)
        pairings = list(map(sharpened, pairings)) if args.sharpen_teacher else pairings
        choose_hidden_state_weight(choices, model, [teacher.model for teacher in teachers], look.is_sure)
        # Rewards and tools are about a row's last turn.
        may_split_turns = not (has_functions or self._has_collator_subclass)
        split_rows(choices, data, tokenizer, may_split_turns)
        # The saved student must read turns as it does here, and stop at the token that it learns to end with.
        vocabulary = collators[0].aligner.student
        vocabulary.has_rewritten_turns |= any(scan.has_rewritten_turns for scan in data.scans)
        stop_ids = vocabulary.stop_ids
        if not set(stop_ids[:1]) <= set(Profile.of(model).stop_ids):
            model.generation_config.eos_token_id = list(stop_ids)
        teacher_writes = bool(args.seq_kd or (args.teacher_fills_in and data.lacks_answers))
        footprint = Footprint(
            model, pairings, args, row_length(args, data, longest, collators[0]), teacher_writes
        )
        teaching = self._find_teaching(choices, data, pairings)
        steps = self._choose_schedule(choices, data, footprint, teaching)
        args.check()
        if recorded is None:
            deepspeed.fill_in_choices(args)

        advice = advise_on_run(specs, pairings, model, data.training)
        advice += advise_on_memory(footprint, choices, self._optimizer is not None)
        advice += advise_on_weights(args, data.training)
        advice += advise_on_tools(pairings, self._toolbox) + advise_on_sampling(
            args, pairings, data.lacks_answers
        )
        if self._has_unknown_past and data.datasets.held_out:
            advice.append(
                "the student's adapter has been trained before, and a loaded one does not tell on which "
                "rows. Pass its folder as the model, so that none of those is held out"
            )
        for message in advice:
            warnings.warn(message, stacklevel=4)
        return RunParts(
            student=model,
            base_fingerprint=self._base_fingerprint,
            teachers=self._teachers,
            pairings=pairings,
            collators=collators,
            tokenizer=tokenizer,
            sampling=sampling,
            first_answers=look.answers,
            datasets=data.datasets,
            training=data.training,
            agreement=agreement,
            dry_runs=on_main_process(lambda: self._dry_runs(data.training, tokenizer, pairings)),
            rewards=self._rewards,
            toolbox=self._toolbox,
            eval_dataset=data.eval_dataset,
            choices=choices,
            footprint=footprint,
            teaching=teaching,
            steps=steps,
        )

    def suited_rate(self, model: PreTrainedModel) -> float:
        """The learning rate that gold would choose for `model`, the loaded student."""
        return rate.suited_rate(self._as_student(model))[0]

    def has_suited_rate(self) -> bool:
        """Whether the built run has the learning rate that gold would choose."""
        assert self._loaded is not None
        return self.args.learning_rate == self.suited_rate(self._loaded[0])

    def _find_teaching(self, choices: Choices, data: RunData, pairings: list[Pairing]) -> Teaching:
        why_idle = None
        if not self._has_collator_subclass:
            is_stream = isinstance(self.reader.train_dataset, IterableDataset)
            why_idle = why_teachers_are_idle(self._teachers, pairings, choices, data.training, is_stream)
        held_out = None if data.eval_dataset is None else data.scans[-1]
        return Teaching(self.args, bool(self._rewards), why_idle, data.training, held_out)

    def _dry_runs(
        self, scan: Scan | None, tokenizer: ExampleTokenizer, pairings: list[Pairing]
    ) -> dict[int, DryRun]:
        found: dict[int, DryRun] = {}
        if scan is None or self._own_collator is not None:
            return found
        too_long = set() if scan.fitting is None else set(scan.usable).difference(scan.fitting)
        for index, (criterion, _, id) in enumerate(pairings):
            numbers: Sequence[int] = scan.by_teacher.get(id, ())
            if too_long:
                numbers = [number for number in numbers if number not in too_long]
            if numbers:
                rows = UsableRows(indexable(self.reader.train_dataset), numbers, scan.excerpts)
                with about_teacher(id):
                    tried = dry_run(rows, tokenizer.pairs[index], criterion, self.args.teaches_data)
                    found[index] = tried
                    if tokenizer.pairs[index].run.readable:
                        check_tried_rows(tried.cut_thoughts, len(tried.student_lengths), self.args)
        return found

    def _start_choosing(self, recorded: Mapping[str, Any] | None) -> Choices:
        if self._choices is not None:
            self._choices.undo()
        if self._adopted_template:
            self._tokenizer.chat_template, self._adopted_template = None, False
        self._choices = choices = Choices(self.args, recorded)
        choices.share_with([spec.args for spec in self._teachers.specs])
        if recorded is None:
            deepspeed.adopt_numbers(choices)
        if not self._teachers.has_live_teacher:
            choices.insist(lmbda=0.0, lmbda_warmup_steps=0, seq_kd=False)
        return choices

    def _find_processors(self, data: RunData, use_vision: bool) -> list[Any]:
        """The student's and each teacher's, or None for a model that is shown no images."""
        specs = self._teachers.specs
        if use_vision:
            processors = find_processors(
                self._student, self._given_tokenizer, self._tokenizer, specs, self.args, data.training
            )
            data.datasets.blind_teachers = blind_teachers(specs, processors[1:])
            return processors
        unread = {column for scan in data.scans for column in scan.unread_images}
        refuse_unread_images(self._student, self.args.student_options, unread)
        refuse_image_options(self.args)
        data.datasets.refuse_images("it has an image, but none of the rows that the run began by reading had")
        return [None] * (1 + len(specs))

    def _load_models(self, choices: Choices, use_vision: bool) -> tuple[Any, list[Teacher]]:
        """The student, ready to train, and the teachers. It also chooses the rate and the precision."""
        healing.choose_new_token_rate(choices, self.derived)
        if self._loaded is not None:
            model, teachers = self._loaded
            model.generation_config.eos_token_id = self._own_stop_ids
            rate.choose_rate(choices, self._as_student(model), self._optimizer)
            choose_precision(choices, model)
            has_pefts_targets = adapter.choose_targets(choices, self._peft_config, model) is self._peft_config
            if has_pefts_targets and self._adapts_all_layers:
                adapter.narrow_to_pefts_targets(model, teachers)
            return self._loaded
        # Adapters and new heads are initialised before Trainer seeds anything.
        set_seed(self.args.seed)
        options, saves_whole = setup.student_options(self.args), self._peft_config is None
        model = load_model(self._student, "student", options, self._weights, use_vision, saves_whole)
        self._own_stop_ids = model.generation_config.eos_token_id
        rate.choose_rate(choices, self._as_student(model), self._optimizer)
        choose_precision(choices, model)
        peft_config = adapter.choose_targets(choices, self._peft_config, model)
        self._adapts_all_layers = peft_config is not self._peft_config
        if self.args.disable_dropout:
            peft_config = adapter.without_dropout_on_experts(peft_config, model)
        # FSDP cannot shard the layer in which peft trains single rows.
        if self.derived and not asked_sharding(self.args):
            peft_config = with_trainable_tokens(peft_config, model, self.derived.new_ids)
        self._loaded = self._teachers.load(model, peft_config, self._weights, use_vision)
        # A record knows an adapter's base as it was saved. The batch is chosen for it as it is held.
        self._base_fingerprint = base_fingerprint(self._loaded[0])
        round_adapter_base(self._loaded[0], self.args)
        return self._loaded

    def _as_student(self, model: PreTrainedModel) -> rate.Student:
        config = self._peft_config or getattr(model, "active_peft_config", None)
        return rate.Student(
            source=self._student,
            model=model,
            options=self.args.student_options,
            adapter=config,
            is_own_teacher=self._teachers.is_self_teaching,
            healed=self.derived if self._is_healing else None,
        )

    def _choose_by_agreement(
        self, choices: Choices, scan: Scan | None, tokenizer: ExampleTokenizer, pairings: list[Pairing]
    ) -> Agreement | None:
        """Decides whether prompts that have answers are varied. Returns what the teacher made of those."""
        if scan is None or not needs_agreement(self.args, scan):
            return None
        answered = answered_examples(typed_rows(self.reader.train_dataset), scan.usable, tokenizer)
        agreement = find_agreement(answered, tokenizer, pairings, self.args) if self._weights else None
        choose_variation_beside_answers(choices, scan, agreement.rows if agreement else 0)
        if self._weights and answered and self.args.vary_prompts and not agreement:
            warnings.warn(
                "the teacher does not answer as the data does, and its answers to new and varied prompts "
                "will outnumber the data's. For the data's to win, set --vary_prompts 0",
                stacklevel=2,
            )
        return agreement

    def _look_at_teachers(
        self,
        choices: Choices,
        scan: Scan | None,
        tokenizer: ExampleTokenizer,
        pairings: list[Pairing],
        sampling: Mapping[int | None, GenerationConfig],
    ) -> FirstLook:
        examples: Iterable[Example] = ()
        if scan is not None and self._weights:
            examples = variable_examples(typed_rows(self.reader.train_dataset), scan.usable, tokenizer)
        return look_at_teachers(choices, examples, tokenizer, pairings, sampling)

    def _pair(
        self,
        spec: TeacherSpec,
        teacher: Teacher,
        tokenizers: tuple[Any, Any],
        student: Profile,
        conversational: bool,
    ) -> Pairing:
        """Returns the teacher with the criterion that compares it with the student."""
        aligner = Aligner(
            *tokenizers,
            student_stop_ids=student.stop_ids,
            teacher_stop_ids=teacher.profile.stop_ids,
            student_head_width=student.head_width,
            teacher_head_width=teacher.profile.head_width,
            conversational=conversational,
        )
        check_fit(aligner.student, student.head_width)
        with about_teacher(spec.id):
            check_fit(aligner.teacher, teacher.profile.head_width)
            options = LossOptions.of(spec.args)
            if self._rewards:
                # The rest of the loss goes to the rewards: `Step` scales their advantages by it.
                options.uld_distillation_weight *= self.args.teachers_share
            return Pairing(Criterion(aligner, options), teacher, spec.id)

    def _choose_schedule(
        self, choices: Choices, data: RunData, footprint: Footprint, teaching: Teaching
    ) -> int:
        """Chooses the batch, the length and the evaluations. Returns the run's steps."""
        rows = None
        if data.training is not None and not isinstance(self.reader.train_dataset, IterableDataset):
            rows = len(data.datasets.training_rows(self.reader.train_dataset))
        choose_batch(choices, footprint, rows)
        steps = choose_steps(choices, rows, self._is_healing)
        if self._rewards and self.args.lmbda_warmup_steps >= max(steps, 1) and data.training is not None:
            raise ValueError(f"lmbda_warmup_steps leaves none of the {steps} steps to be rewarded")
        has_several_sets = isinstance(data.eval_dataset, Mapping)
        metric = None if has_several_sets else teaching.best_metric(self._teachers.specs, self._has_own_loss)
        choose_evaluations(choices, steps, data.eval_dataset is not None, metric)
        return steps
