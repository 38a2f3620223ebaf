"""Everything before the first step, in the order that finds mistakes soonest: tokenizers, data, models."""

import copy
import warnings
from collections.abc import Mapping
from itertools import islice
from typing import Any, NamedTuple

from torch.utils.data import IterableDataset
from transformers import GenerationConfig, set_seed

from gold.config import GOLDConfig
from gold.data.cells import typed_rows
from gold.data.collator import GOLDCollator, Run
from gold.data.holdout import VERSION
from gold.data.multi_teacher import MultiTeacherCollator
from gold.data.order import UsableRows
from gold.data.rows import prompt_rules
from gold.data.scan import (
    NOTHING_TO_SAMPLE,
    STREAM_PREVIEW,
    RowValidator,
    Scan,
    check_contexts,
    preview,
)
from gold.data.stored import SCORE_COLUMNS, TEACHER_COLUMN, TeacherInfo, is_stored, read_teacher
from gold.data.turn_rows import TurnSplitter
from gold.data.windows import Splitter
from gold.models import setup
from gold.models.collectives import on_main_process
from gold.models.loading import hub_options, is_name, load_model
from gold.models.profile import Profile, usable_length
from gold.options.data import ColumnOptions, PromptRules
from gold.options.fields import refuse_without
from gold.options.several import about_teacher
from gold.rollout.rewards import Rewards
from gold.rollout.tools import Toolbox
from gold.teachers.protocol import Teacher
from gold.tokens.adapters import record_of
from gold.tokens.chat import plain_template
from gold.training.advice import advise_on_run, advise_on_tools
from gold.training.choosing import choose_teachers
from gold.training.defaults import adapter, deepspeed, rate
from gold.training.defaults.choices import Choices
from gold.training.defaults.lengths import MOST_TOKENS, Longest, choose_lengths, readable_length
from gold.training.defaults.memory import choose_batch
from gold.training.defaults.recipe import Means, choose_recipe, describe_reading
from gold.training.defaults.schedule import choose_evaluations, choose_held_out, choose_steps
from gold.training.distiller import Pairing
from gold.training.footprint import Footprint, largest_batch
from gold.training.loaders import Datasets
from gold.training.own_collator import adopt_settings, check_tokenizers
from gold.training.pairing import make_collator, make_pairing, sampling_configs
from gold.training.rewarding import check_rewards
from gold.training.roster import Roster
from gold.training.seeing import find_processors, refuse_image_options, refuse_unread_images
from gold.training.trial import Trial, try_rows


class Parts(NamedTuple):
    student: Any
    pairings: list[Pairing]
    roster: Roster
    collator: GOLDCollator
    sampling: dict[str, GenerationConfig]
    """By the collator's name for each writer."""
    datasets: Datasets
    training: Scan | None
    trials: dict[str | None, Trial]
    """By teacher. There are none without training rows, or if a user's collator reads them."""
    rewards: Rewards
    toolbox: Toolbox
    eval_dataset: Any
    """The user's, or else the rows that are held out."""
    choices: Choices
    footprint: Footprint
    nothing_to_learn: str | None
    """Why training must not start, as when the student would only be compared with itself."""

    def peak_memory(self) -> dict[str, float]:
        """Bytes by purpose, for the largest batch that the run is likely to meet."""
        args, tokens = self.footprint.args, None
        rows = args.per_device_train_batch_size
        lengths = [length for trial in self.trials.values() for length in trial.lengths[0]]
        if lengths and not (args.can_sample or (self.training and self.training.unanswered)):
            tokens = largest_batch(lengths, rows)
        return self.footprint.by_purpose(rows, bool(args.gradient_checkpointing), tokens)

    def collator_of(self, id: str | None) -> GOLDCollator:
        """For that teacher alone."""
        return (
            self.collator.pairs[str(id)] if isinstance(self.collator, MultiTeacherCollator) else self.collator
        )


class _Data(NamedTuple):
    datasets: Datasets
    training: Scan | None
    eval_dataset: Any
    scans: list[Scan]
    """Of the training rows, and of each evaluation set."""

    @property
    def lacks_answers(self) -> bool:
        return any(scan.unanswered for scan in self.scans)


class Preparation:
    """Finds a run's teachers when it is made. `parts` then reads the data, loads the models and chooses.

    `args` is a copy of the user's options, in which those that were unset are filled in.
    """

    def __init__(
        self,
        args: GOLDConfig,
        student: Any,
        teacher: Any,
        train_dataset: Any,
        eval_dataset: Any,
        *,
        tokenizer: Any = None,
        peft_config: Any = None,
        own_collator: GOLDCollator | None = None,
        optimizer: Any = None,
        weights: bool = True,
        reward_funcs: Any = None,
        tools: Any = None,
        environment_factory: Any = None,
    ) -> None:
        """Without `weights`, named models are built empty from their configurations."""
        self.args = args = copy.copy(args)
        self._student, self._peft_config, self._optimizer = student, peft_config, optimizer
        self._train_dataset, self._eval_dataset = train_dataset, eval_dataset
        self._own_collator, self._given_tokenizer, self._weights = own_collator, tokenizer, weights
        if own_collator is not None:
            adopt_settings(own_collator, args)
        args.check()
        self._toolbox = Toolbox(tools, environment_factory, args.tool_timeout)
        self._rewards = Rewards(reward_funcs, args.reward_weights, self._toolbox.rewarding)
        self._has_collator_subclass = type(own_collator) not in (GOLDCollator, type(None))
        if (self._rewards or self._toolbox) and self._has_collator_subclass:
            raise ValueError(
                "rewards and tools need gold's reading of the rows, so they take no GOLDCollator subclass"
            )
        named = _by_name(train_dataset, eval_dataset)
        store = next((find_store(rows, name) for name, rows in named.items()), None)
        wanted = choose_teachers(student, teacher, args, store)
        self._tokenizer = setup.student_tokenizer(student, tokenizer, args)
        self._roster = Roster(student, self._tokenizer, wanted, args)
        if self._roster.router and own_collator is not None:
            raise ValueError(
                "a GOLDCollator knows one teacher. With several, pass an ordinary collator or none"
            )
        self._schemas = self._toolbox.schemas if self._toolbox else None
        name = student if is_name(student) else getattr(student, "name_or_path", None)
        earlier_run = record_of(name, hub_options(args.student_options))
        self._held_before = (earlier_run.get("held_out") or {}).get("keys", ())
        self._choices: Choices | None = None
        self._loaded: tuple[Any, list[Teacher]] | None = None
        # What the first call of `parts` changes in the student, for a second one to take back.
        self._adopted_template = self._adapts_all_layers = False
        self._own_stop_ids: Any = None

    def parts(self, recorded: Mapping[str, Any] | None = None, holdout_version: int = VERSION) -> Parts:
        """All processes call this together.

        A run learns only in `train` that it is resumed. It then calls this again with the `recorded`
        settings, which take the place of gold's choices, and with the way that it picked its held-out rows.
        The models are loaded only once.
        """
        args, roster = self.args, self._roster
        choices = self._start_choosing(recorded)
        data = self._read_data(choices, holdout_version)
        sees = any(scan.pictured for scan in data.scans)
        processors = self._find_processors(data, sees)
        main_scans = [data.training] if data.training else data.scans
        conversational = sum(scan.conversations - scan.texts for scan in main_scans) >= 0
        if conversational and not self._tokenizer.chat_template:
            # Saved with the student, so that it is later prompted the way it was trained.
            self._tokenizer.chat_template = plain_template(self._tokenizer)
            self._adopted_template = True

        model, teachers = self._load_models(choices, sees)
        share = args.teachers_share if self._rewards else 1
        pairings = [
            make_pairing(
                member,
                teacher,
                (processors[0] or self._tokenizer, processor or member.found.tokenizer),
                Profile.of(model),
                conversational,
                share,
            )
            for member, teacher, processor in zip(roster.members, teachers, processors[1:], strict=True)
        ]
        longest = self._choose_lengths(choices, data, model, pairings)
        collator = self._make_collator(data, model, pairings)
        self._split_rows(choices, data, collator, pairings)
        # The saved student must stop at the token that it is trained to end with.
        stop_ids = collator.aligner.student.stop_ids
        if not set(stop_ids[:1]) <= set(Profile.of(model).stop_ids):
            model.generation_config.eos_token_id = list(stop_ids)
        teacher_writes = bool(args.seq_kd or (args.teacher_fills_in and data.lacks_answers))
        footprint = Footprint(
            model, pairings, args, self._row_length(data, longest, collator), teacher_writes
        )
        self._choose_schedule(choices, data, footprint)
        args.check()
        if recorded is None:
            deepspeed.fill_in_choices(args)

        sampling = sampling_configs(pairings, model, args, sees)
        parts = Parts(
            student=model,
            pairings=pairings,
            roster=roster,
            collator=collator,
            sampling=sampling,
            datasets=data.datasets,
            training=data.training,
            trials={},
            rewards=self._rewards,
            toolbox=self._toolbox,
            eval_dataset=data.eval_dataset,
            choices=choices,
            footprint=footprint,
            nothing_to_learn=self._why_nothing_is_learnt(choices, data, pairings),
        )
        advice = advise_on_run(roster.members, pairings, model, data.training)
        for message in advice + advise_on_tools(pairings, self._toolbox):
            warnings.warn(message, stacklevel=3)
        if data.training is not None and self._own_collator is None:
            parts.trials.update(on_main_process(lambda: _try_each(parts, self._train_dataset, args)))
        return parts

    def suited_rate(self, model: Any) -> float:
        """The learning rate that gold would choose for `model`, the loaded student."""
        return rate.suited_rate(self._as_student(model))[0]

    def _why_nothing_is_learnt(self, choices: Choices, data: _Data, pairings: list[Pairing]) -> str | None:
        args, members = self.args, self._roster.members
        if self._has_collator_subclass or (self._rewards and args.teachers_share < 1):
            return None
        if idle := self._roster.why_a_teacher_is_idle(pairings, data.training):
            return idle
        for member, pairing in zip(members, pairings, strict=True):
            has_rows = member.id is None or data.training is None or member.id in data.training.by_teacher
            may_get_rows = has_rows or isinstance(self._train_dataset, IterableDataset)
            if may_get_rows and not self._roster.mirrors_student(member, pairing, data.training):
                return None
        remedy = "teacher_system_prompt, use_privileged_context or uld_crossentropy_weight"
        first = members[0]
        is_forgotten = first.found.source is None and not (first.found.store or first.args.teacher_model_kind)
        # gold's own choice of cross-entropy would turn a forgotten teacher into fine-tuning, without a word.
        if args.uld_crossentropy_weight and not (
            is_forgotten and "uld_crossentropy_weight" in choices.replaced
        ):
            return None
        if is_forgotten:
            return (
                "no teacher is given, so the student would be compared with a copy of itself. Name one with "
                f"teacher_model_name_or_path. For the student to teach itself, set {remedy}"
            )
        if first.is_only_a_store:
            return (
                "the store holds the student's own scores, so there is nothing to learn. Write it with "
                "another teacher or with a teacher_system_prompt, or set uld_crossentropy_weight"
            )
        return (
            "the teacher is the student itself and both read the same, so there is nothing to learn. "
            f"Name another teacher, or set {remedy}"
        )

    def _start_choosing(self, recorded: Mapping[str, Any] | None) -> Choices:
        if self._choices is not None:
            self._choices.undo()
        if self._adopted_template:
            self._tokenizer.chat_template, self._adopted_template = None, False
        self._choices = choices = Choices(self.args, recorded)
        choices.share_with([member.args for member in self._roster.members])
        if recorded is None:
            deepspeed.adopt_numbers(choices)
        if not self._roster.has_live_teacher:
            choices.insist(lmbda=0.0, lmbda_warmup_steps=0, seq_kd=False)
        return choices

    def _read_data(self, choices: Choices, holdout_version: int) -> _Data:
        """Scans the rows, holds some out, and chooses the recipe."""
        args, roster, rows = self.args, self._roster, self._train_dataset
        tokenizers = [self._tokenizer, *(member.found.tokenizer for member in roster.members)]
        rules = PromptRules() if args.defaults == "trl" else prompt_rules(tokenizers)
        args.prompt_rules = rules._replace(judged_column=args.prompt_rules.judged_column)
        has_eval_rows = self._eval_dataset is not None
        held_out = choose_held_out(choices, rows, has_eval_rows, holdout_version, self._held_before)
        may_sample = args.lmbda != 0 or args.seq_kd is not False
        validator = RowValidator(
            args, may_sample, tokenizers, roster.check_episode, roster.router, self._schemas
        )
        datasets = Datasets(args, validator, self._own_collator is not None)
        datasets.held_out = held_out
        skipped = held_out.numbers if held_out else ()
        training = None if rows is None else datasets.scan(rows, "train_dataset", skipped)
        eval_dataset = self._eval_dataset if held_out is None else held_out.of(_indexable(rows))
        scans = [datasets.scan(each, name) for name, each in _by_name(None, eval_dataset).items()]
        for name, each in _by_name(None, self._eval_dataset).items():
            datasets.warn_of_overlap(each, name, rows)
        scans = [*filter(None, [training]), *scans]

        has_context = any(member.args.has_teacher_context for member in roster.members)
        can_write = roster.has_live_teacher and args.distillation_weight != 0
        means = Means(can_write, roster.is_own_teacher, has_context, bool(self._rewards), bool(self._toolbox))
        choose_recipe(choices, scans[0] if scans else Scan("no rows"), means)
        validator.can_sample = args.can_sample or args.teacher_fills_in
        _check_tools(self._toolbox, args)
        check_rewards(self._rewards, args)
        if training is not None:
            _check_training(training, rows, args)
            roster.check_rows(training, not isinstance(rows, IterableDataset))
            describe_reading(choices, training)
        return _Data(datasets, training, eval_dataset, scans)

    def _find_processors(self, data: _Data, sees: bool) -> list[Any]:
        """The student's and each teacher's, or None for a model that is shown no images."""
        members = self._roster.members
        if sees:
            return find_processors(
                self._student, self._given_tokenizer, self._tokenizer, members, self.args, data.training
            )
        refuse_unread_images(self._student, self.args, data.scans)
        refuse_image_options(self.args)
        data.datasets.refuse_images("it has an image, but none of the rows that the run began by reading had")
        return [None] * (1 + len(members))

    def _load_models(self, choices: Choices, sees: bool) -> tuple[Any, list[Teacher]]:
        """The student, ready to train, and the teachers. It also chooses the rate."""
        if self._loaded is not None:
            model, teachers = self._loaded
            model.generation_config.eos_token_id = self._own_stop_ids
            rate.choose_rate(choices, self._as_student(model), self._optimizer)
            has_pefts_targets = adapter.choose_targets(choices, self._peft_config, model) is self._peft_config
            if has_pefts_targets and self._adapts_all_layers:
                adapter.narrow_to_pefts_targets(model, teachers)
            return self._loaded
        # Adapters and new heads are initialised before Trainer seeds anything.
        set_seed(self.args.seed)
        options, saves_whole = setup.student_options(self.args), self._peft_config is None
        model = load_model(self._student, "student", options, self._weights, sees, saves_whole)
        self._own_stop_ids = model.generation_config.eos_token_id
        rate.choose_rate(choices, self._as_student(model), self._optimizer)
        peft_config = adapter.choose_targets(choices, self._peft_config, model)
        self._adapts_all_layers = peft_config is not self._peft_config
        self._loaded = self._roster.load(model, peft_config, self._weights, sees)
        return self._loaded

    def _as_student(self, model: Any) -> rate.Student:
        config = self._peft_config or getattr(model, "active_peft_config", None)
        return rate.Student(
            self._student, model, self.args.student_options, config, self._roster.is_own_teacher
        )

    def _choose_lengths(self, choices: Choices, data: _Data, model: Any, pairings: list[Pairing]) -> Longest:
        args, teachers = self.args, [pairing.teacher for pairing in pairings]
        uncut = {"max_length": MOST_TOKENS, "max_completion_length": 1}
        collator = make_collator(self._roster, pairings, Profile.of(model), args, uncut, self._schemas)
        rows: list[Any] = []
        for dataset, _, scan in data.datasets.scans:
            indices = {index for _, index in scan.longest_prompts + scan.longest_answers}
            rows += map(_indexable(dataset).__getitem__, indices)
        longest = on_main_process(lambda: Longest.of(rows, collator))
        limits = [
            profile.context_length for profile in (Profile.of(model), *(each.profile for each in teachers))
        ]
        readable = readable_length([model, *(teacher.model for teacher in teachers)], limits)
        is_open = args.can_sample or data.lacks_answers
        reasons = any(pairing.criterion.aligner.teacher.turn.reasoning.is_own for pairing in pairings)
        if self._toolbox.has_environments:
            choices.choose("lengths", "an environment may add any text to a prompt", max_length=readable)
        choose_lengths(choices, longest, readable, is_open, reasons)
        return longest

    def _make_collator(self, data: _Data, model: Any, pairings: list[Pairing]) -> GOLDCollator:
        args, profile = self.args, Profile.of(model)
        profiles = [pairing.teacher.profile for pairing in pairings]
        max_length = usable_length(
            args.max_length, args.max_completion_length * args.can_sample, profile, *profiles
        )
        changes: dict[str, Any] = {"max_length": max_length}
        training = data.training
        teacher_writes = args.seq_kd or (args.teacher_fills_in and training and training.unanswered)
        if args.reasoning is None and (teacher_writes or (training and training.reasoned)):
            # Or else the student's own samples would teach it not to reason, while other steps teach it to.
            changes["reasoning"] = "keep"
        collator = make_collator(self._roster, pairings, profile, args, changes, self._schemas)
        if (own := self._own_collator) is not None:
            check_tokenizers(own.aligner, collator.aligner, args)
            own.max_length, own.prompt_rules = max_length, args.prompt_rules
            own._run = Run((profile.context_length, profiles[0].context_length), self._schemas)
        return collator

    def _split_rows(
        self, choices: Choices, data: _Data, collator: GOLDCollator, pairings: list[Pairing]
    ) -> None:
        """Has long documents taught in windows, and conversations turn by turn where that teaches more."""
        args, datasets = self.args, data.datasets
        if args.truncation_mode == "split" and collator.max_length is not None:
            vocabularies = [collator.aligner.student, *(each.criterion.aligner.teacher for each in pairings)]
            datasets.splitter = Splitter(ColumnOptions.columns_of(args), vocabularies, collator.max_length)
        # Rewards and tools are about a row's last turn, and so is a run that only samples.
        teaches_earlier_turns = args.teaches_data and not (self._rewards or self._toolbox)
        if teaches_earlier_turns and not self._has_collator_subclass and args.defaults != "trl":
            pairs = collator.pairs.values() if isinstance(collator, MultiTeacherCollator) else [collator]
            datasets.turn_splitter = TurnSplitter(list(pairs))
        if data.training is None:
            return
        excerpts = datasets.find_excerpts(_indexable(self._train_dataset), data.training, is_training=True)
        conversations = excerpts.keys() & set(data.training.several_answers)
        if documents := excerpts.keys() - conversations:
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

    def _choose_schedule(self, choices: Choices, data: _Data, footprint: Footprint) -> None:
        rows = None
        if data.training is not None and not isinstance(self._train_dataset, IterableDataset):
            rows = len(data.datasets.training_rows(self._train_dataset))
        choose_batch(choices, footprint, rows)
        steps = choose_steps(choices, rows)
        if self._rewards and self.args.lmbda_warmup_steps >= max(steps, 1) and data.training is not None:
            raise ValueError(f"lmbda_warmup_steps leaves none of the {steps} steps to be rewarded")
        choose_evaluations(choices, steps, data.eval_dataset is not None, self._best_metric(data))

    def _best_metric(self, data: _Data) -> str | None:
        """The held-out metric that tells the best student, if one measures the same thing at every step."""
        if isinstance(data.eval_dataset, Mapping):
            return None
        if self._rewards:
            return "reward"
        kinds = {member.args.teacher_model_kind for member in self._roster.members}
        teacher_writes = self.args.seq_kd is not False and self.args.has_off_policy_steps
        is_on_own_samples = not teacher_writes and any(scan.unanswered for scan in data.scans[-1:])
        return None if is_on_own_samples or kinds & {"live", "ema"} else "loss"


def _by_name(train_dataset: Any, eval_dataset: Any) -> dict[str, Any]:
    """The data sets that there are, under the names that messages use."""
    named = {"train_dataset": train_dataset}
    if isinstance(eval_dataset, Mapping):
        named |= {f"eval_dataset[{name!r}]": rows for name, rows in eval_dataset.items()}
    else:
        named["eval_dataset"] = eval_dataset
    return {name: rows for name, rows in named.items() if rows is not None}


def _indexable(dataset: Any) -> Any:
    """Of a stream, the rows that are scanned."""
    rows = typed_rows(dataset)
    return list(islice(rows, STREAM_PREVIEW)) if isinstance(rows, IterableDataset) else rows


def _try_each(parts: Parts, dataset: Any, args: GOLDConfig) -> dict[str | None, Trial]:
    trials, scan = {}, parts.training
    assert scan is not None
    for criterion, _, id in parts.pairings:
        if numbers := scan.usable if id is None else scan.by_teacher.get(id):
            rows = UsableRows(_indexable(dataset), numbers, scan.excerpts)
            with about_teacher(id):
                trials[id] = try_rows(rows, parts.collator_of(id), criterion, args.teaches_data)
    return trials


def find_store(rows: Any, name: str) -> TeacherInfo | None:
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


def _check_training(found: Scan, rows: Any, args: GOLDConfig) -> None:
    is_stream = isinstance(rows, IterableDataset)
    has_more = is_stream and len(found.usable) + found.unusable + found.held_out == STREAM_PREVIEW
    if not (found.instructive or (found.weighted and args.can_sample) or has_more):
        raise ValueError(
            "train_dataset has nothing to learn from: every completion is empty or has a weight of 0"
        )
    # Naming `completion` is also the way to have no other column read as the answer.
    if (
        args.dataset_completion_field not in (None, "completion")
        and found.unanswered
        and not found.completions
    ):
        raise ValueError(
            f"no row of train_dataset has a completion in {args.dataset_completion_field!r}. Check "
            f"dataset_completion_field against the data's other columns: {sorted(found.other_columns)}"
        )
    if found.unanswered and not (args.can_sample or args.teacher_fills_in):
        raise ValueError(f"a row of train_dataset {NOTHING_TO_SAMPLE}")
    if is_stream and args.max_steps <= 0:
        raise ValueError("a stream has no length, so set max_steps")
    check_contexts(found, args)


def _check_tools(toolbox: Toolbox, args: GOLDConfig) -> None:
    if not toolbox:
        refuse_without(
            args, "tools or an environment_factory", ["max_tool_calling_iterations", "tool_timeout"]
        )
    elif not args.can_sample:
        raise ValueError("with lmbda=0 and no seq_kd, no model would call the tools")
    elif args.max_staleness:
        raise ValueError("max_staleness cannot be used with tools: a server cannot run their loop ahead")
