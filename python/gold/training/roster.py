"""A run's teachers, one or several: first found and checked against the rows, and only then loaded."""

import warnings
from collections.abc import Callable, Sequence
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple

from accelerate.utils import gather_object

from gold.config import GOLDConfig
from gold.data.episode import Episode
from gold.data.routing import Router
from gold.data.scan import Scan
from gold.models import setup
from gold.models.identity import weights_fingerprint
from gold.models.loading import is_name
from gold.models.profile import Profile
from gold.models.sharing import share_frozen_weights
from gold.options.context import CONTEXT_OPTIONS
from gold.options.fields import changed
from gold.options.several import about_teacher
from gold.teachers import Found, begin_own_teacher, find_teacher, load_teacher
from gold.teachers.absent import AbsentTeacher
from gold.teachers.protocol import Teacher
from gold.teachers.stored import check_episode
from gold.tokens.chat import plain_template
from gold.training.choosing import Wanted
from gold.training.distiller import Pairing


class Member(NamedTuple):
    id: str | None
    """None for a run's only teacher."""
    args: GOLDConfig
    """As if it were the only one."""
    found: Found

    @property
    def is_only_a_store(self) -> bool:
        return self.found.store is not None and self.found.source is None


class Roster:
    def __init__(self, student: Any, tokenizer: Any, wanted: Sequence[Wanted], args: GOLDConfig) -> None:
        """Loads the teachers' tokenizers and reaches their servers."""
        self._student, self._args = student, args
        self._named_models: list[Any] = []
        """Those that gold has loaded, and may therefore rearrange."""
        self._student_fingerprint: str | None = None
        self.members = [_find(student, tokenizer, each) for each in wanted]
        self.has_live_teacher = not all(member.is_only_a_store for member in self.members)
        """Whether some teacher can score a text that no store holds."""
        self.is_own_teacher = all(member.args.teacher_model_kind for member in self.members)
        if not self.has_live_teacher:
            _check_stores_alone(args)
        weights = {id: args.weights_by_teacher.get(id, 1.0) for id, *_ in self.members if id is not None}
        stores = {id: found.store for id, _, found in self.members if id is not None and found.store}
        self.router = Router(weights, stores) if weights else None

    def check_episode(self, episode: Episode) -> None:
        for member in compress(self.members, self.router.shares(episode) if self.router else [1]):
            if member.found.store:
                check_episode(member.found.store, not member.is_only_a_store, episode)

    def check_rows(self, training: Scan, is_whole: bool) -> None:
        """Of a stream, `training` is not the whole."""
        for id, args, found in self.members:
            if found.store and found.store.top_k and training.reasoned and args.reasoning == "drop":
                raise ValueError(
                    "the store's scores were made with the reasoning in view, so reasoning='drop' cannot use "
                    "them. Give the store to `gold generate --reasoning drop`"
                )
            if id is not None and id not in training.by_teacher and is_whole:
                remedy = ": add its store's rows to them" * bool(found.store)
                warnings.warn(f"none of the training rows learns from teacher {id!r}{remedy}", stacklevel=4)

    def load(self, model: Any, peft_config: Any, weights: bool, sees: bool) -> tuple[Any, list[Teacher]]:
        """The student, ready to train, and the teachers, which may copy it before or need it after."""
        name = self._student if is_name(self._student) else None
        # Under FSDP, only the first process may have the weights yet.
        self._student_fingerprint = gather_object(
            [weights_fingerprint(model.parameters()) if weights else None]
        )[0]
        loaded: list[Teacher] = []
        own: dict[int, Callable[[Any], Teacher]] = {}
        for index, (id, args, found) in enumerate(self.members):
            with about_teacher(id):
                if args.teacher_model_kind:
                    own[index] = begin_own_teacher(model, name, peft_config, args, weights, sees)
                    continue
                if args.distillation_weight == 0 and found.source is None and found.store is None:
                    loaded.append(AbsentTeacher(Profile.of(model)))
                    continue
                loaded.append(teacher := load_teacher(found, model, name, args, weights, sees))
                if is_name(found.source) and teacher.model is not None:
                    share_frozen_weights(teacher.model, self._named_models)
                    self._named_models.append(teacher.model)
        model = setup.make_trainable(model, peft_config, self._args, sees)
        for index, finish in own.items():
            loaded.insert(index, teacher := finish(model))
            if teacher.model is not model:
                self._named_models.append(teacher.model)
        return model, loaded

    def mirrors_student(self, member: Member, pairing: Pairing, training: Scan | None) -> bool:
        """Whether a loaded teacher has the student's weights and reads its text, and so agrees with it."""
        args, source, store = member.args, member.found.source, member.found.store
        if args.has_teacher_context or args.uld_distillation_weight == 0:
            return False
        if args.uld_student_temperature != args.uld_teacher_temperature:
            return False
        if store is not None:
            is_students_own = store.fingerprint == self._student_fingerprint and store.context == {}
            return is_students_own and member.is_only_a_store and _is_all_scored(training)
        if source is None:
            return True
        aligner = pairing.criterion.aligner
        reads_alike = (
            aligner.shares_vocabulary
            and _template(aligner.student.tokenizer) == _template(aligner.teacher.tokenizer)
            and args.processor_kwargs == args.teacher_processor_kwargs
        )
        if self._student_fingerprint is None:
            # `gold check` loads no weights, and has only names to go by.
            return reads_alike and source == self._student and args.teacher_options == args.student_options
        has_same_weights = pairing.teacher.describe()["fingerprint"] == self._student_fingerprint
        return reads_alike and gather_object([has_same_weights])[0]

    def why_a_teacher_is_idle(self, pairings: Sequence[Pairing], training: Scan | None) -> str | None:
        """Returns an error's text if a teacher is named beside another's store, and would get no row."""
        for member, pairing in zip(self.members, pairings, strict=True):
            store, args = member.found.store, member.args
            if store is None or member.is_only_a_store or args.can_sample or not _is_all_scored(training):
                continue
            live = pairing.teacher.describe()
            if live["fingerprint"] != store.fingerprint and Path(live["name"]).name != Path(store.name).name:
                return (
                    f"every row has the scores of {store.name!r}, so {live['name']!r} would teach nothing. "
                    "Leave it out, set lmbda for it to judge the student's samples, or have it score the "
                    "rows with `gold generate`"
                )
        return None

    def share_with(self, student: Any) -> None:
        """An adapter's base, once it is rounded and placed, may be a teacher's too."""
        if self.router or self._args.teacher_model_kind:
            for model in self._named_models:
                share_frozen_weights(model, [student])


def _find(student: Any, tokenizer: Any, wanted: Wanted) -> Member:
    id, args, source, store = wanted
    with about_teacher(id):
        member = Member(id, args, find_teacher(student, source, tokenizer, store, args, args.teacher_top_k))
        if member.is_only_a_store and store and store.top_k is None:
            warnings.warn(
                "the store has text but no scores, so on its rows this run is fine-tuning", stacklevel=5
            )
            if args.objective == "auto" and not args.use_uld_loss:
                args.objective = "prefix"
    return member


def _is_all_scored(training: Scan | None) -> bool:
    return training is not None and training.scored == len(training.usable)


def _template(tokenizer: Any) -> Any:
    return tokenizer.chat_template or plain_template(tokenizer)


def _check_stores_alone(args: GOLDConfig) -> None:
    for name in changed(args, ["lmbda", "lmbda_warmup_steps", "seq_kd", "use_vllm", "shard_teacher"]):
        if value := getattr(args, name):
            raise ValueError(
                f"{name}={value!r} needs a teacher beside the store: name it, or give its server"
            )
    for name in changed(args, CONTEXT_OPTIONS):
        raise ValueError(
            f"{name} does nothing, since the store's scores are made. Give it to `gold generate`"
        )
