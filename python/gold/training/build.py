"""Builds a run from its options, in the order that finds mistakes soonest: tokenizers, data, models."""

import copy
import warnings
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple

from torch.utils.data import IterableDataset
from transformers import GenerationConfig, PreTrainedModel, set_seed

from gold.config import GOLDConfig
from gold.data.collator import GOLDCollator
from gold.data.example import Example
from gold.data.excerpts import Splitter, TurnSplitter
from gold.data.holdout import VERSION, HeldOut
from gold.data.lineage import Seen, lineage_of, record_in_memory
from gold.data.messages import typed_rows
from gold.data.order import UsableRows
from gold.data.rows import are_mostly_open_chats, prompt_rules
from gold.data.scan import (
    STREAM_PREVIEW,
    RowValidator,
    Scan,
    preview,
    refuse_prompts_without_input,
)
from gold.data.stored import SCORE_COLUMNS, TEACHER_COLUMN, TeacherInfo, is_stored, read_teacher
from gold.data.tokenize import ExampleTokenizer
from gold.loss.criterion import Criterion
from gold.models import setup
from gold.models.collectives import on_main_process
from gold.models.derived import Derived
from gold.models.loading import hub_options, is_name, load_model
from gold.models.profile import Profile, check_fit
from gold.models.sharding import asked_sharding
from gold.models.vision import refuse_unread_images
from gold.options.data import ColumnOptions, PromptRules
from gold.options.loss import LossOptions
from gold.options.teachers import about_teacher
from gold.rollout.rewards import Rewards
from gold.rollout.teacher_answers import Answers
from gold.rollout.tools import Toolbox
from gold.teachers.base import Teacher
from gold.teachers.resolve import Teachers, TeacherSpec, choose_teachers
from gold.tokens.adapters import record_of
from gold.tokens.aligner import Aligner
from gold.tokens.chat import plain_template
from gold.tokens.vocabulary import Vocabulary
from gold.training.advice import advise_on_run, advise_on_sampling, advise_on_tools, advise_on_weights
from gold.training.assigned import FirstRows, check_same_teacher
from gold.training.defaults import adapter, deepspeed, healing, rate
from gold.training.defaults.agreement import Agreement, answered_examples, find_agreement, variable_examples
from gold.training.defaults.choices import Choices
from gold.training.defaults.lengths import (
    MOST_TOKENS,
    Longest,
    choose_lengths,
    has_longer_prompt,
    readable_length,
)
from gold.training.defaults.memory import Footprint, choose_batch, largest_batch
from gold.training.defaults.precision import choose_precision
from gold.training.defaults.recipe import (
    Means,
    choose_empty_reasoning,
    choose_recipe,
    choose_variation_beside_answers,
    describe_reading,
    needs_agreement,
)
from gold.training.defaults.schedule import choose_evaluations, choose_held_out, choose_steps
from gold.training.defaults.sureness import (
    FirstLook,
    choose_hidden_state_weight,
    choose_sharpening,
    look_at_teachers,
    sharpened,
)
from gold.training.distiller import Pairing
from gold.training.loaders import Datasets
from gold.training.new_tokens import with_trainable_tokens
from gold.training.preflight import (
    DryRun,
    check_can_be_read_again,
    check_rewards,
    check_rows,
    check_teachers_rows,
    check_tools,
    check_variation,
    dry_run,
)
from gold.training.processors import (
    blind_teachers,
    find_processors,
    refuse_image_options,
)
from gold.training.readers import Readers
from gold.training.teaching import Teaching, why_teachers_are_idle
from gold.types import ModelSource, RowSource

if TYPE_CHECKING:
    from peft import PeftConfig


class Recorded(NamedTuple):
    """What a run chose, which holds again when it is resumed."""

    settings: Mapping[str, Any]
    holdout_version: int
    """The way in which it picked its held-out rows."""
    lineage: list[Seen] | None
    """The data that it has trained on, if that is more than the resuming run knows of."""


class RunParts(NamedTuple):
    """All that a trainer needs for its steps."""

    student: Any
    teachers: Teachers
    pairings: list[Pairing]
    collators: list[GOLDCollator]
    """For each teacher. `tokenizer` is made of theirs."""
    tokenizer: ExampleTokenizer
    sampling: dict[int | None, GenerationConfig]
    """By each teacher's index, and under None the student's."""
    first_answers: Answers
    """Those that the teacher wrote while gold chose, and need not write again."""
    datasets: Datasets
    training: Scan | None
    agreement: Agreement | None
    """If the run varies prompts that have answers, and the teacher gives most of those itself."""
    dry_runs: dict[int, DryRun]
    """By each teacher's index. There are none without training rows, or if a user's collator reads them."""
    rewards: Rewards
    toolbox: Toolbox
    eval_dataset: Any
    """The user's, or else the rows that are held out."""
    choices: Choices
    footprint: Footprint
    teaching: Teaching
    steps: int

    @property
    def student_vocabulary(self) -> Vocabulary:
        return self.collators[0].aligner.student

    def peak_memory(self) -> dict[str, float]:
        """Bytes by purpose, for the largest batch that the run is likely to meet."""
        args, tokens = self.footprint.args, None
        rows = args.per_device_train_batch_size
        lengths = [length for tried in self.dry_runs.values() for length in tried.student_lengths]
        if lengths and not (
            args.can_sample or args.vary_prompts or (self.training and self.training.unanswered)
        ):
            tokens = largest_batch(lengths, rows)
        return self.footprint.by_purpose(rows, bool(args.gradient_checkpointing), tokens)


class _Data(NamedTuple):
    datasets: Datasets
    training: Scan | None
    eval_dataset: Any
    scans: list[Scan]
    """Of the training rows, and of each evaluation set."""
    varies_prompts: bool

    @property
    def lacks_answers(self) -> bool:
        return self.varies_prompts or any(scan.unanswered for scan in self.scans)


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
        self._student, self._peft_config, self._optimizer = student, peft_config, optimizer
        self._train_dataset, self._eval_dataset = train_dataset, eval_dataset
        self._own_collator, self._given_tokenizer, self._weights = own_collator, tokenizer, weights
        self._has_own_loss = has_own_loss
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
        self.derived = None if earlier_run else Derived.find(name, hub)
        """How `gold derive` made the student, if it did."""
        self._is_healing = healing.is_healing(self.derived, self._teachers.specs, args.defaults)
        self._lineage = lineage_of(earlier_run or record_of(name, hub))
        self._choices: Choices | None = None
        self._holdout_version: int | None = None
        self._first: FirstRows | None = None
        """Set once a user has assigned other rows."""
        self._loaded: tuple[Any, list[Teacher]] | None = None
        # What the first call of `build` changes in the student, for a second one to take back.
        self._adopted_template = self._adapts_all_layers = False
        self._own_stop_ids: Any = None

    @property
    def first_held_out_rows(self) -> Any:
        """Once other rows have been assigned, those that were held out of the first. Otherwise None."""
        return self._first.held_out_rows if self._first else None

    def rebuild_for(self, recorded: Recorded) -> RunParts | None:
        """Returns new parts with the `recorded` choices, or None if those are the ones that were made.

        A trainer learns only in `train` that its run is a resumed one. The models are not loaded again.
        """
        assert self._choices is not None
        is_held_out_alike = self._first or self._holdout_version in (None, recorded.holdout_version)
        if is_held_out_alike and not (recorded.lineage or self._choices.differ_from(recorded.settings)):
            return None
        self._lineage = recorded.lineage or self._lineage
        return self.build(recorded.settings, recorded.holdout_version)

    def rebuild_with(
        self, train_dataset: RowSource | None, eval_dataset: Any, parts: RunParts, lineage: list[Seen] | None
    ) -> RunParts:
        """Returns new parts in the place of `parts`, chosen and checked for rows that a user has assigned.

        The prompts that were held out stay so. `lineage` is the student's, if this trainer has added to it.
        """
        self._first = self._first or FirstRows.of(parts.datasets, self.args.dataset_test_size)
        check_can_be_read_again(by_name(train_dataset, eval_dataset))
        store = None if train_dataset is None else find_store(train_dataset, "train_dataset")
        if store and not self._teachers.router.reads_teacher_id:
            check_same_teacher(store, self._store)
        self._lineage = self._lineage if lineage is None else lineage
        # The student keeps its template and its stop tokens, which it may have learnt or been given since.
        self._adopted_template, self._own_stop_ids = False, parts.student.generation_config.eos_token_id
        self._train_dataset, self._eval_dataset = train_dataset, eval_dataset
        return self.build()

    def build(self, recorded: Mapping[str, Any] | None = None, holdout_version: int = VERSION) -> RunParts:
        """Reads the data, loads the models and chooses the unset options.

        All processes call this together.
        """
        args, specs = self.args, self._teachers.specs
        choices = self._start_choosing(recorded)
        data = self._read_data(choices, holdout_version)
        use_vision = any(scan.num_image_rows for scan in data.scans)
        if self._first:
            self._first.check_images(use_vision)
            use_vision = self._first.has_images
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
        readers = Readers(
            args, model, self._teachers, pairings, self._schemas, bool(self._rewards or self._toolbox)
        )
        uncut = readers.tokenizer(readers.uncut_collators())
        agreement = self._choose_by_agreement(choices, data.training, uncut, pairings)
        data = data._replace(varies_prompts=bool(args.vary_prompts))
        longest = self._choose_lengths(choices, data, model, pairings, uncut)
        collators = readers.collators(data.training, self._own_collator)
        tokenizer, sampling = readers.tokenizer(collators), readers.sampling_configs(use_vision)
        look = self._look_at_teachers(choices, data.training, tokenizer, pairings, sampling)
        choose_sharpening(choices, look, pairings)
        pairings = list(map(sharpened, pairings)) if args.sharpen_teacher else pairings
        choose_hidden_state_weight(choices, model, [teacher.model for teacher in teachers], look.is_sure)
        self._split_rows(choices, data, tokenizer)
        # The saved student must read turns as it does here, and stop at the token that it learns to end with.
        vocabulary = collators[0].aligner.student
        vocabulary.has_rewritten_turns |= any(scan.has_rewritten_turns for scan in data.scans)
        stop_ids = vocabulary.stop_ids
        if not set(stop_ids[:1]) <= set(Profile.of(model).stop_ids):
            model.generation_config.eos_token_id = list(stop_ids)
        teacher_writes = bool(args.seq_kd or (args.teacher_fills_in and data.lacks_answers))
        footprint = Footprint(
            model, pairings, args, self._row_length(data, longest, collators[0]), teacher_writes
        )
        teaching = self._find_teaching(choices, data, pairings)
        steps = self._choose_schedule(choices, data, footprint, teaching)
        args.check()
        if recorded is None:
            deepspeed.fill_in_choices(args)

        advice = advise_on_run(specs, pairings, model, data.training)
        advice += advise_on_weights(args, data.training)
        advice += advise_on_tools(pairings, self._toolbox) + advise_on_sampling(
            args, pairings, data.lacks_answers
        )
        for message in advice:
            warnings.warn(message, stacklevel=4)
        return RunParts(
            student=model,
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

    def _find_teaching(self, choices: Choices, data: _Data, pairings: list[Pairing]) -> Teaching:
        why_idle = None
        if not self._has_collator_subclass:
            is_stream = isinstance(self._train_dataset, IterableDataset)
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
                rows = UsableRows(_indexable(self._train_dataset), numbers, scan.excerpts)
                with about_teacher(id):
                    found[index] = dry_run(rows, tokenizer.pairs[index], criterion, self.args.teaches_data)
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

    def _read_data(self, choices: Choices, holdout_version: int) -> _Data:
        """Scans the rows, holds some out, and chooses the recipe."""
        args, teachers, rows = self.args, self._teachers, self._train_dataset
        tokenizers = [self._tokenizer, *(spec.tokenizer for spec in teachers.specs)]
        rules = PromptRules() if args.defaults == "trl" else prompt_rules(tokenizers)
        args.prompt_rules = rules._replace(
            judged_column=args.prompt_rules.judged_column, may_be_blank=self._toolbox.has_environments
        )
        has_teacher = any(spec.source is not None or spec.args.teacher_model_kind for spec in teachers.specs)
        if has_teacher and args.seq_kd is None and args.defaults != "trl":
            self._read_open_chats_as_prompts(choices)
        held_out, eval_dataset = self._hold_out(choices, holdout_version)
        may_sample = args.lmbda != 0 or args.seq_kd is not False
        validator = RowValidator(
            args, may_sample, tokenizers, teachers.check_example, teachers.router, self._schemas
        )
        validator.reads_other_columns = bool(self._rewards or self._toolbox)
        datasets = Datasets(args, validator, self._own_collator is not None, self._lineage)
        datasets.held_out, self._holdout_version = held_out, holdout_version if held_out else None
        if held_out:
            datasets.held_out_rows = self._first.held_out_rows if self._first else eval_dataset
        datasets.has_episodes = self._toolbox.has_environments
        skipped = held_out.numbers if held_out else ()
        training = None if rows is None else datasets.scan(rows, "train_dataset", skipped)
        has_readers = validator.reads_other_columns or self._own_collator is not None
        if rows is not None and training and training.unanswered and rules.is_strict and not has_readers:
            judged = args.prompt_rules.judged_column
            refuse_prompts_without_input(preview(rows, "train_dataset"), args, [judged] if judged else [])
        scans = [datasets.scan(each, name) for name, each in by_name(None, eval_dataset).items()]
        datasets.training_source = rows
        for name, each in by_name(None, self._eval_dataset).items():
            if each is not self.first_held_out_rows:
                datasets.find_overlap(each, name)
        scans = [*filter(None, [training]), *scans]

        has_context = any(spec.args.has_teacher_context for spec in teachers.specs)
        can_write = teachers.can_write and args.distillation_weight != 0
        means = Means(
            teacher_can_write=can_write,
            is_own_teacher=teachers.is_self_teaching,
            has_teacher_context=has_context,
            has_rewards=bool(self._rewards),
            has_tools=bool(self._toolbox),
            has_environments=self._toolbox.has_environments,
            is_stream=isinstance(rows, IterableDataset),
            has_own_collator=self._own_collator is not None,
            is_healing=self._is_healing,
        )
        choose_recipe(choices, scans[0] if scans else Scan("no rows"), means)
        validator.can_sample = args.can_sample or args.teacher_fills_in
        check_tools(self._toolbox, args)
        check_rewards(self._rewards, args)
        if training is not None:
            check_rows(training, rows, args)
            check_teachers_rows(teachers.specs, training, means)
            check_variation(args, training, means)
            describe_reading(choices, training)
        return _Data(datasets, training, eval_dataset, scans, bool(args.vary_prompts))

    def _hold_out(self, choices: Choices, version: int) -> tuple[HeldOut | None, Any]:
        """Returns the training rows that are set aside, and the rows that judge the student."""
        rows, first = self._train_dataset, self._first
        if first is not None:
            choices.insist(dataset_test_size=first.dataset_test_size)
            return first.held_out_of(rows, self.args), self._eval_dataset
        is_stream, has_eval_rows = isinstance(rows, IterableDataset), self._eval_dataset is not None
        if is_stream and not has_eval_rows and self.args.dataset_test_size != 0:
            # Read once for all, since its next pass may have another order.
            rows = on_main_process(partial(list, preview(self._train_dataset, "train_dataset")))
        held_out = choose_held_out(choices, rows, is_stream, has_eval_rows, version, self._lineage)
        return held_out, self._eval_dataset if held_out is None else held_out.of(_indexable(rows))

    def _read_open_chats_as_prompts(self, choices: Choices) -> None:
        """Has the teacher answer conversations that end on a question, if most of the rows are such."""
        args, rows = self.args, self._train_dataset
        first_rows = () if rows is None else islice(preview(rows, "train_dataset"), STREAM_PREVIEW)
        if are_mostly_open_chats(first_rows, args):
            args.prompt_rules = args.prompt_rules._replace(are_open_chats_prompts=True)
            reason = "most conversations end on the user's turn, so their earlier answers are only read"
            choices.note("prompts", f"{reason}. To teach those instead, set --seq_kd false")

    def _find_processors(self, data: _Data, use_vision: bool) -> list[Any]:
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
        answered = answered_examples(typed_rows(self._train_dataset), scan.usable, tokenizer)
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
            examples = variable_examples(typed_rows(self._train_dataset), scan.usable, tokenizer)
        return look_at_teachers(choices, examples, tokenizer, pairings, sampling)

    def _choose_lengths(
        self,
        choices: Choices,
        data: _Data,
        model: PreTrainedModel,
        pairings: list[Pairing],
        tokenizer: ExampleTokenizer,
    ) -> Longest:
        """`tokenizer` cuts no row."""
        args, teachers = self.args, [pairing.teacher for pairing in pairings]
        rows: list[Any] = []
        for dataset, _, scan in data.datasets.scans:
            indices = {index for _, index in scan.longest_prompts + scan.longest_answers}
            rows += map(_indexable(dataset).__getitem__, indices)
        longest = on_main_process(lambda: Longest.of(rows, tokenizer))
        limits = [
            profile.context_length for profile in (Profile.of(model), *(each.profile for each in teachers))
        ]
        readable = readable_length([model, *(teacher.model for teacher in teachers)], limits)
        # Documents are taught in windows, so any length will do for them.
        may_grow = bool(
            data.training and data.training.has_unread_rows and not data.training.longest_document
        )
        is_open = args.can_sample or data.lacks_answers or (may_grow and args.teacher_fills_in)
        reasons = any(pairing.criterion.aligner.teacher.turn.reasoning.is_own for pairing in pairings)
        if self._toolbox.has_environments:
            choices.choose("lengths", "an environment may add any text to a prompt", max_length=readable)
        elif may_grow:
            choices.choose("lengths", "the stream's later rows may be of any length", max_length=readable)
        choose_lengths(choices, longest, readable, is_open, reasons)
        # A user who sets a lower `max_length`, or a way to truncate, has asked for rows to be cut.
        may_cut = args.truncation_mode != "split" or self._own_collator is not None
        if not may_cut and args.max_length and readable <= args.max_length <= longest.prompt + 1:
            data.datasets.is_too_long = partial(has_longer_prompt, tokenizer, args.max_length)
        return longest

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

    def _split_rows(self, choices: Choices, data: _Data, tokenizer: ExampleTokenizer) -> None:
        """Has long documents taught in windows, and conversations turn by turn where that teaches more."""
        args, datasets, max_length = self.args, data.datasets, tokenizer.options.max_length
        if args.truncation_mode == "split" and max_length is not None:
            vocabularies = [
                tokenizer.pairs[0].aligner.student,
                *(pair.aligner.teacher for pair in tokenizer.pairs),
            ]
            datasets.splitter = Splitter(ColumnOptions.columns_of(args), vocabularies, max_length)
        # Rewards and tools are about a row's last turn, and so is a run that only samples.
        teaches_earlier_turns = args.teaches_data and not (self._rewards or self._toolbox)
        if teaches_earlier_turns and not self._has_collator_subclass and args.defaults != "trl":
            datasets.turn_splitter = TurnSplitter(tokenizer.pairs, datasets.is_too_long)
        if data.training is None:
            return
        excerpts = datasets.find_excerpts(_indexable(self._train_dataset), data.training, is_training=True)
        conversations = excerpts.keys() & set(data.training.several_answers)
        documents = excerpts.keys() - conversations
        if documents:
            count = sum(len(excerpts[number]) for number in documents)
            reason = f"{len(documents):,} long documents are taught to their ends, in {count:,} windows"
            choices.note("lengths", reason, truncation_mode="split")
        if conversations:
            reason = "or else their earlier turns would lose their reasoning or the teacher's context"
            choices.note(
                "recipe", f"{len(conversations):,} conversations are taught a turn at a time, {reason}"
            )

    def _row_length(self, data: _Data, longest: Longest, collator: GOLDCollator) -> int:
        """The most tokens that a row of this run is likely to have."""
        args = self.args
        samples = args.can_sample or data.lacks_answers
        # A byte is never less than a token.
        documents = max((scan.longest_document for scan in data.scans), default=0)
        length = max(longest.row, longest.prompt + args.max_completion_length * samples, documents)
        return min(length or MOST_TOKENS, collator.max_length or MOST_TOKENS)

    def _choose_schedule(
        self, choices: Choices, data: _Data, footprint: Footprint, teaching: Teaching
    ) -> int:
        """Chooses the batch, the length and the evaluations. Returns the run's steps."""
        rows = None
        if data.training is not None and not isinstance(self._train_dataset, IterableDataset):
            rows = len(data.datasets.training_rows(self._train_dataset))
        choose_batch(choices, footprint, rows)
        steps = choose_steps(choices, rows, self._is_healing)
        if self._rewards and self.args.lmbda_warmup_steps >= max(steps, 1) and data.training is not None:
            raise ValueError(f"lmbda_warmup_steps leaves none of the {steps} steps to be rewarded")
        has_several_sets = isinstance(data.eval_dataset, Mapping)
        metric = None if has_several_sets else teaching.best_metric(self._teachers.specs, self._has_own_loss)
        choose_evaluations(choices, steps, data.eval_dataset is not None, metric)
        return steps


def by_name(train_dataset: Any, eval_dataset: Any) -> dict[str, Any]:
    """The data sets that there are, under the names that messages use."""
    named = {"train_dataset": train_dataset}
    if isinstance(eval_dataset, Mapping):
        named |= {f"eval_dataset[{name!r}]": rows for name, rows in eval_dataset.items()}
    else:
        named["eval_dataset"] = eval_dataset
    return {name: rows for name, rows in named.items() if rows is not None}


def _indexable(dataset: RowSource) -> Any:
    """Of a stream, the rows that are scanned."""
    rows = typed_rows(dataset)
    return list(islice(rows, STREAM_PREVIEW)) if isinstance(rows, IterableDataset) else rows


def find_store(rows: RowSource, name: str) -> TeacherInfo | None:
    """Returns the teacher of the first row with scores, or else of the first that a store holds as text."""
    columns = getattr(rows, "column_names", None)
    if isinstance(columns, list) and not {TEACHER_COLUMN, *SCORE_COLUMNS} & set(columns):
        return None
    found = None
    for row in preview(rows, name):
        if is_stored(row):
            teacher = read_teacher(row[TEACHER_COLUMN])
            if teacher.top_k:
                return teacher
            found = found or teacher
        elif isinstance(row, Mapping) and all(row.get(column) for column in SCORE_COLUMNS):
            raise ValueError(
                f"{name} has a store's scores but not its {TEACHER_COLUMN!r}, without which they mean nothing"
            )
    return found
