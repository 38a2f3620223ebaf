"""The adapter for users' own code: their collators and loaders, and the trainer's methods that they override.

That code reads and writes padded tensors, as it does in TRL. This file hands it tensors, and makes a
`StepBatch` of what comes back. Without such code, batches pass through it untouched.
"""

import copy
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, Trainer

from gold.config import GOLDConfig
from gold.data.collator import (
    COLLATOR_OPTIONS,
    EXAMPLES,
    GOLDCollator,
    Padding,
    pack_examples,
    unpack_examples,
    unpad_pairs,
)
from gold.data.example import Example
from gold.data.rows import TEACHER_ID
from gold.data.tensors import IGNORE_INDEX, IMAGES, PIXELS, SHARE, Tensors, joined_pixels, pad_prompts, unpad
from gold.data.tokenize import ExampleTokenizer, TokenizedExample
from gold.generation.base import Generations, Generator
from gold.generation.local import ModelGenerator
from gold.models.transfer import Mirror, to_host
from gold.options.fields import changed, is_unset
from gold.training.batch import StepBatch, join_views, slice_rows, split_views, with_step_fields
from gold.training.parts import RunParts
from gold.vllm.sampling import refuse_unsent_settings

Rows = Sequence[Mapping[str, Any]]
Collate = Callable[[Any], Tensors]

# TRL's trainer keeps these options as attributes of its own, where scripts set them.
_LIVE_OPTIONS = ("lmbda", "seq_kd", "log_completions")
_TRLS_OTHER_MEMBERS = (
    *("beta", "temperature", "top_p", "num_generations", "use_uld_loss", "use_vllm"),
    *("use_privileged_context", "privileged_context_column", "teacher_prompt_template"),
)
_NO_EXAMPLES = (
    "rewards, tools, stores and vary_prompts read the rows themselves, but this batch holds only ids. "
    "Make it with "
    f"trainer.data_collator, and keep its {EXAMPLES!r}"
)


class TensorBatch(StepBatch):
    """A batch that a user's code has made or changed. Its tensors hold, unless a row is sampled for."""

    def __init__(
        self, given: Tensors, paddings: Sequence[Padding] = (), examples: Sequence[Example] | None = None
    ) -> None:
        """`given` is on the host. Without `examples`, the rows' text is unknown."""
        super().__init__((), paddings, given)
        self._examples = examples

    @property
    def examples(self) -> Sequence[Example]:
        if self._examples is None:
            self._examples = examples_of(self._extra)
        return self._examples

    @cached_property
    def rows(self) -> Sequence[TokenizedExample]:
        views, rows = split_views(self._extra), []
        pairs_by_teacher = [unpad_pairs(view) for view in views]
        for row, example in enumerate(self.examples):
            shares = [float(view[SHARE][row]) if SHARE in view else 1.0 for view in views]
            pairs = [own[row] if share else None for own, share in zip(pairs_by_teacher, shares, strict=True)]
            rows.append(TokenizedExample(example, shares, pairs))
        return rows

    @cached_property
    def views(self) -> Sequence[Tensors]:
        return with_step_fields(split_views(self._extra), self._examples or ())

    def with_examples(self, examples: Sequence[Example], tokenizer: ExampleTokenizer) -> StepBatch:
        changed = [(new, old) for new, old in zip(examples, self.examples, strict=True) if new is not old]
        if changed and all(new.sample is old.sample for new, old in changed):
            return TensorBatch(self._extra, self._paddings, examples)
        return super().with_examples(examples, tokenizer)

    def part(self, rows: slice) -> StepBatch:
        given = slice_rows(self._extra, rows, len(self.examples))
        return TensorBatch(given, self._paddings, self.examples[rows])


def examples_of(tensors: Tensors, known: Sequence[Example] | None = None) -> list[Example]:
    """Returns an example for each row, with the weight, number and images that the tensors give it.

    Its text is that of the `known` example, or else empty.
    """
    examples = []
    for row in range(len(tensors["labels"])):
        is_chat = "conversational" in tensors and bool(tensors["conversational"][row])
        example = known[row] if known else Example([] if is_chat else "", None)
        weight = float(tensors["weight"][row]) if "weight" in tensors else 1.0
        number = int(tensors["row_number"][row]) if "row_number" in tensors else None
        images = tuple(tensors[IMAGES].rows[row]) if IMAGES in tensors else ()
        examples.append(replace(example, weight=weight, number=number, images=images))
    return examples


@dataclass(frozen=True)
class Collation:
    """Makes batches of rows, with any collator of the user's. Loaders' workers get a copy of it."""

    tokenizer: ExampleTokenizer
    users_collator: Collate | None = None
    """A `GOLDCollator` subclass, which makes the whole batch, or an ordinary collator, which adds to it."""

    def __call__(self, rows: Rows) -> dict[str, Any]:
        """Returns the batch as plain tensors, from which `from_tensors` can make it again."""
        batch = self.collate(rows)
        packed = {EXAMPLES: pack_examples(batch.examples)} if self._needs_examples else {}
        return {**batch, **packed}

    def collate(self, rows: Rows) -> StepBatch:
        if isinstance(self.users_collator, GOLDCollator):
            return self.from_tensors(self.users_collator(rows))
        batch = StepBatch.of_rows(self.tokenizer, rows)
        if self.users_collator is None:
            return batch
        tensors = self._add_users_fields(self.users_collator, batch, rows)
        return self.with_tensors(tensors, examples_of(tensors, batch.examples))

    def from_tensors(self, tensors: Tensors) -> StepBatch:
        """Returns the batch that `tensors` stand for, wherever they were made and on whichever device."""
        if isinstance(tensors, StepBatch):
            return tensors
        given = to_host(tensors)
        packed = given.pop(EXAMPLES, None)
        # Only what gold packed is unpickled. A data set's column of that name would not be bytes.
        if self._needs_examples and isinstance(packed, Tensor) and packed.dtype == torch.uint8:
            return self.with_tensors(given, examples_of(given, unpack_examples(packed)))
        return self.with_tensors(given, None)

    def with_tensors(self, tensors: Tensors, examples: Sequence[Example] | None) -> StepBatch:
        return TensorBatch(tensors, list(map(Padding, self.tokenizer.pairs)), examples)

    @property
    def _needs_examples(self) -> bool:
        return self.tokenizer.pairs[0].run.needs_examples

    def _add_users_fields(self, collator: Collate, batch: StepBatch, rows: Rows) -> Tensors:
        """Gives `collator` the student's ids and the unread columns, and keeps what it adds."""
        name, ids = type(collator).__name__, [row.student.ids for row in batch.rows]
        unread = [
            self._unread_columns(row, example) for row, example in zip(rows, batch.examples, strict=True)
        ]
        # Collators take their keys from the first row, so every row gets them all.
        columns = list(dict.fromkeys(column for own in unread for column in own))
        features = []
        for own, row_ids, weight in zip(unread, ids, batch["weight"].tolist(), strict=True):
            values = {column: weight if column == "weight" else own.get(column) for column in columns}
            features.append({**values, "input_ids": list(row_ids), "attention_mask": [1] * len(row_ids)})
        try:
            added = collator(features)
        except (ValueError, TypeError, KeyError, RuntimeError) as error:
            raise ValueError(
                f"data_collator {name} failed on input_ids, attention_mask and the columns {columns}: "
                f"{error!r}"
            ) from error
        if not isinstance(added, Mapping):
            raise TypeError(f"data_collator {name} must return a mapping of fields, got {added!r:.80}")
        if "input_ids" in added:
            padded = torch.as_tensor(added["input_ids"])
            if unpad(padded, torch.as_tensor(added.get("attention_mask", torch.ones_like(padded)))) != ids:
                raise ValueError(
                    f"data_collator {name} changed or reordered the student's tokens, which the teacher must "
                    "read too. To change the text, subclass GOLDCollator"
                )
        clashes = [
            key for key in added if key in batch and key not in ("input_ids", "attention_mask", "weight")
        ]
        if clashes:
            warnings.warn(f"gold keeps its own {', '.join(clashes)} in place of {name}'s", stacklevel=2)
        weight = torch.as_tensor(added["weight"]).float() if "weight" in added else batch["weight"]
        return {**added, **batch, "weight": weight}

    def _unread_columns(self, row: Mapping[str, Any], example: Example) -> dict[str, Any]:
        read = example.columns | {TEACHER_ID} if self.tokenizer.router.reads_teacher_id else example.columns
        return {
            key: value for key, value in row.items() if key.strip().lower() not in read and value is not None
        }


class Hooks:
    """Stands between a trainer's step and whatever its user has put in place of gold's own code."""

    def __init__(
        self, trainer: Trainer, own_methods: Mapping[str, Any], parts: RunParts, given: Collate | None
    ) -> None:
        """`own_methods` are the trainer's as gold wrote them, and `given` is its `data_collator`."""
        self._trainer, self._own_methods, self._parts = trainer, own_methods, parts
        self._given, self._mirror = given, Mirror()
        self._handed_over: list[StepBatch] = []
        self.step_counts: Tensor | None = None
        """Within `training_step`, its `num_items_in_batch`."""
        self.data_collator: Collate
        """The trainer's attribute of that name: it makes plain tensors, for a loader of the user's."""
        if isinstance(given, GOLDCollator):
            subclass = None if type(given) is GOLDCollator else given
            self.collation = Collation(ExampleTokenizer([given.pair_tokenizer]), subclass)
            self.data_collator = given
        else:
            self.collation = Collation(parts.tokenizer, given)
            is_plain = given is None and len(parts.collators) == 1
            self.data_collator = parts.collators[0] if is_plain else self.collation

    def overrides(self, *methods: str) -> bool:
        """Whether a subclass or an assignment has replaced any of those methods."""
        return any(
            getattr(getattr(self._trainer, name), "__func__", None) is not self._own_methods[name]
            for name in methods
        )

    def refuse_unread_members(self) -> None:
        """Raises if the user has set or overridden what TRL's trainer reads, and gold would pass over."""
        trainer = self._trainer
        # A loss of the user's own may use the other names itself.
        has_own_loss = self.overrides("compute_loss")
        for name in (*_LIVE_OPTIONS, *(() if has_own_loss else _TRLS_OTHER_MEMBERS)):
            if name in vars(trainer) and vars(trainer)[name] != getattr(trainer.args, name):
                remedy = "GOLDConfig, or on trainer.args" if name in _LIVE_OPTIONS else "GOLDConfig"
                raise ValueError(f"gold does not read trainer.{name}. Set it in {remedy}")
        for name in () if has_own_loss else ("generalized_jsd_loss", "uld_loss_fn", "compute_loss_func"):
            if getattr(trainer, name, None) is not None:
                raise ValueError(f"gold never calls {name}. For a loss of your own, override compute_loss")
        if trainer.args.use_vllm:
            if self.overrides("generate_on_policy_outputs"):
                # One subclass may well serve runs with and without vLLM, as it can in TRL.
                warnings.warn("with use_vllm, no step calls your generate_on_policy_outputs", stacklevel=1)
            refuse_unsent_settings(trainer.generation_config)
        if self.overrides("_get_train_sampler") and not self.overrides("get_train_dataloader"):
            raise ValueError(
                "gold never calls _get_train_sampler. Give the rows a `weight`, or for an order of your own, "
                "override get_train_dataloader"
            )

    def loaders_collate(self) -> Callable[[Rows], StepBatch] | None:
        """Returns what a loader makes its batches with, or None if it must keep to `trainer.data_collator`.

        That is so if a user has replaced it, and if other code than gold's gets the batches first.
        """
        trainer = self._trainer
        if trainer.data_collator is not self.data_collator or trainer.accelerator.dispatch_batches:
            return None
        readers = (
            "get_train_dataloader",
            "get_eval_dataloader",
            "get_batch_samples",
            "evaluation_loop",
            "prediction_step",
        )
        return None if self.overrides(*readers) else self.collation.collate

    def from_loader(self, loaded: Tensors) -> StepBatch:
        """Returns a batch from any loader as a `StepBatch`."""
        batch, parts = self.collation.from_tensors(loaded), self._parts
        was_asked_to_vary = "vary_prompts" not in parts.choices.replaced and parts.choices.args.vary_prompts
        if parts.rewards or parts.toolbox or parts.teachers.has_bare_store or was_asked_to_vary:
            _require_examples(batch)
        return batch

    def with_examples(self, batch: StepBatch, examples: Sequence[Example]) -> StepBatch:
        """`StepBatch.with_examples`, unless the user's collator has its own `with_completions`."""
        collator = self._given
        written = [
            new for new, old in zip(examples, batch.examples, strict=True) if new.sample is not old.sample
        ]
        if (
            not isinstance(collator, GOLDCollator)
            or type(collator).with_completions is GOLDCollator.with_completions
            or not written
            or written[0].is_tool_loop
        ):
            # The run's own tokenizer knows every stop token of the models, which a user's may not.
            return batch.with_examples(examples, self._parts.tokenizer)
        ids = [example.sample.ids if example.sample else None for example in examples]
        tensors = collator.with_completions(dict(batch), ids, sampled_by=str(written[0].sampled_by))
        return self.collation.with_tensors(tensors, examples)

    def student_generator(self) -> Generator:
        trainer = self._trainer
        if self.overrides("generate_on_policy_outputs"):
            return _OverriddenGenerator(trainer)
        return ModelGenerator(trainer.accelerator.unwrap_model(trainer.model), trainer.accelerator.autocast)

    def begin_step(self) -> None:
        self._handed_over = []

    @contextmanager
    def counting(self, num_items_in_batch: Tensor | None) -> Iterator[None]:
        """Keeps the step's counts for an override of `compute_loss` that does not pass them on."""
        self.step_counts = num_items_in_batch
        try:
            yield
        finally:
            self.step_counts = None

    def hand_over(self, batch: StepBatch) -> Tensors:
        """Returns `batch` itself, or a copy of its tensors if a user's code gets it before the loss does."""
        if not self.overrides("get_batch_samples", "training_step", "_prepare_inputs", "compute_loss"):
            return batch
        self._handed_over.append(batch)
        copies = {key: value.clone() if isinstance(value, Tensor) else value for key, value in batch.items()}
        if any(example.stored for example in batch.examples):
            # A store's scores must stay with their rows, however the user's code splits or reorders them.
            copies[EXAMPLES] = pack_examples(list(map(_without_environment, batch.examples)))
        return copies

    def remember_copies(self, on_host: Tensors, on_device: Tensors) -> None:
        """Notes each tensor's original, so that only what is changed on the device is read back."""
        self._mirror.remember(on_host, on_device)

    def take_back(self, inputs: Tensors) -> StepBatch:
        """Returns the batch that was handed over as `inputs`, or a new one if they have been changed."""
        if isinstance(inputs, StepBatch):
            return inputs
        tensors = self._mirror.on_host(inputs)
        # Copies of a prompt can make two batches alike. The one whose scores are unused comes first.
        candidates = sorted(self._handed_over, key=lambda batch: batch.pending_scores is None)
        for batch in candidates:
            if _has_same_tensors(batch, tensors, ""):
                return batch
        for batch in candidates:
            if _has_same_tensors(batch, tensors, "teacher_input_ids"):
                return self.collation.with_tensors(tensors, batch.examples)
        batch = self.collation.from_tensors(tensors)
        if self._parts.teachers.has_bare_store:
            _require_examples(batch)
        return batch

    def split(self, inputs: Tensors, size: int) -> list[Tensors]:
        """Returns what `hand_over` gave, in parts of `size` rows, with any fields that were added since."""
        batch = self.take_back(inputs)
        if batch is not inputs:
            batch = self.collation.with_tensors(to_host(inputs), batch.examples)
        return list(map(self.hand_over, batch.split(size)))


class LossAlone(dict[str, Tensor]):
    """The outputs of `compute_loss`, which say why they have no logits."""

    @property
    def logits(self) -> Tensor:
        raise ValueError(
            "compute_loss returns no logits, since gold's loss never makes them whole. For those, call "
            "model(input_ids=inputs['input_ids'], attention_mask=inputs['attention_mask'])"
        )


def _without_environment(example: Example) -> Example:
    """The loss has no use for it, and it may not be picklable."""
    if example.sample is None:
        return example
    return replace(example, sample=example.sample._replace(environment=None), notes={})


def _require_examples(batch: StepBatch) -> None:
    if not all(example.row for example in batch.examples):
        raise ValueError(_NO_EXAMPLES)


def _has_same_tensors(batch: StepBatch, tensors: Tensors, ending: str) -> bool:
    """Whether `tensors` have the batch's values under every key that ends so."""

    def is_same(own: Tensor, other: object) -> bool:
        if not isinstance(other, Tensor):
            return False
        return own.shape == other.shape and bool(((own == other) | (own.isnan() & other.isnan())).all())

    own = join_views(batch.views)
    return all(
        is_same(own[key], tensors.get(key))
        for key in own
        if key.endswith(ending) and torch.is_tensor(own[key])
    )


@dataclass(frozen=True)
class _OverriddenGenerator(Generator):
    """Samples through the user's own `generate_on_policy_outputs`."""

    trainer: Trainer

    def generate(self, prompts: list[list[int]], config: GenerationConfig) -> Generations:
        # A process with no prompt must still take part in gathering sharded weights.
        inputs: dict[str, Any] = pad_prompts(prompts or [[0]], pad_id=0)
        pixels = joined_pixels(prompts)
        if pixels:
            inputs[PIXELS] = pixels
        _, _, labels, _, _ = self.trainer.generate_on_policy_outputs(self.trainer.model, inputs, config)
        return Generations(unpad(labels, labels != IGNORE_INDEX)[: len(prompts)])


def adopt_collator(collator: Collate | None, args: GOLDConfig) -> tuple[Collate | None, GOLDConfig]:
    """Returns the collator that the run is to use, and a copy of `args` with that collator's settings."""
    if collator is not None and not callable(collator):
        raise TypeError(f"data_collator must be callable with a list of rows, got {collator!r:.80}")
    args, kind = copy.copy(args), type(collator)
    if kind.__name__ == "DataCollatorForChatML" and kind.__module__.startswith("trl."):
        # TRL's GOLD builds its batches with this one, whose job gold does itself.
        _adopt_trls_settings(collator, args)
        return None, args
    if isinstance(collator, GOLDCollator):
        # The run sets its lengths. A subclass is used as it is, since it may keep a state of its own.
        collator = copy.copy(collator) if kind is GOLDCollator else collator
        _adopt_settings(collator, args)
    return collator, args


def _adopt_trls_settings(collator: Any, args: GOLDConfig) -> None:
    if is_unset(args, "max_length"):
        args.max_length = collator.max_length
    if collator.messages_key != "messages" and args.dataset_messages_field is None:
        args.dataset_messages_field = collator.messages_key


def _adopt_settings(collator: GOLDCollator, args: GOLDConfig) -> None:
    """Where `args` has its default, the run takes the collator's value."""
    for name in changed(args, COLLATOR_OPTIONS):
        if getattr(args, name) != getattr(collator, name):
            raise ValueError(
                f"{name} is {getattr(args, name)!r} in args but {getattr(collator, name)!r} in data_collator"
            )
    if args.can_sample:
        collator.max_completion_length = collator.pair_tokenizer.completion_room
    for name in COLLATOR_OPTIONS:
        setattr(args, name, getattr(collator, name))
