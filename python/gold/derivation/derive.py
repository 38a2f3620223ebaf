"""`gold.derive`, which `gold derive` calls: reads the source, makes each change, and saves the student."""

import gc
import json
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from gold import disk
from gold.data.example import Example
from gold.data.rows import prompt_rules, read_row
from gold.data.stored import TEACHER_COLUMN, TeacherInfo, text_checksum, write_text
from gold.derivation import embeddings, layers, mlps, tokenizer
from gold.derivation.options import DeriveOptions
from gold.derivation.stack import Stack
from gold.derivation.summary import Figures, Summary
from gold.derivation.texts import Texts, bits_per_byte, tokens_per_byte
from gold.derivation.writing import Author
from gold.evaluation.costs import size_of
from gold.models.cpu_matmul import (
    fast_products,
)
from gold.models.derived import TEXTS, Derived, shape_of
from gold.models.loading import load_model
from gold.models.origin import describe, weights_fingerprint
from gold.models.profile import Profile, check_fit
from gold.models.saving import write_student
from gold.quiet import without_unasked_messages
from gold.tokens.adapters import find_adapter
from gold.tokens.vocabulary import Vocabulary, load_tokenizer
from gold.training.run.record import copy_record
from gold.types import RowSource

Name = str | os.PathLike[str]
_ROWS_TO_COMPARE_STARTS = 24


def derive(model: Name, output_dir: Name, dataset: Name | RowSource | None = None, **options: Any) -> Summary:
    """Makes a student from `model`, and saves it in `output_dir` as a plain transformers folder.

    `options` are the other flags of `gold derive`, such as `tokenizer`, `add_tokens` and `num_layers`.
    `dataset` is a name or a path, or the rows themselves. Without one, the model writes its own texts.
    The result prints as the command's table, and its `healing_command` says how to train the student.

    >>> rows = [{"text": f"The river is {miles} miles long."} for miles in range(20)]
    >>> summary = derive("distilbert/distilgpt2", "cut", rows, num_layers=5)
    >>> summary.before.layers, summary.after.layers
    (6, 5)
    """
    if not all(isinstance(name, str | os.PathLike) for name in (model, options.get("tokenizer") or "")):
        raise TypeError("a model or a tokenizer must be a name or a folder. Save one that is in memory first")
    if options.get("tokenizer"):
        options["tokenizer"] = str(options["tokenizer"])
    is_named = isinstance(dataset, str | os.PathLike)
    args = DeriveOptions(
        model=str(model),
        output_dir=str(output_dir),
        dataset_name=str(dataset) if is_named else None,
        **options,
    )
    with without_unasked_messages(), torch.random.fork_rng(devices=[]):
        return Derivation(args, None if is_named else dataset).run()


class Derivation:
    """Checks the options and reads the data when it is made. `run` then loads the model."""

    def __init__(self, options: DeriveOptions, rows: RowSource | None = None) -> None:
        """`rows` stand in for a `dataset_name`."""
        self._options, self._name = options, os.path.expanduser(str(options.model))
        self._folder = Path(str(options.output_dir)).expanduser().resolve()
        dataset = options.dataset_name if rows is None else rows
        options.check_source_of_text(has_data=dataset is not None)
        _check_folder(self._folder, self._name)
        source = load_tokenizer(self._name, **options.hub_options)
        _check_source(self._name)
        stop_ids = Profile.without_weights(self._name, source, options.hub_options).stop_ids
        self._source = self._vocabulary = Vocabulary(
            "model", source, stop_ids, None, bool(source.chat_template)
        )
        self._rows = 0
        """That the student's embeddings are to have."""
        if options.tokenizer:
            self._vocabulary, self._rows = tokenizer.other_vocabulary(
                self._source, options.tokenizer, options.hub_options
            )
        self._is_fitted = bool(options.add_tokens or options.drop_unused_tokens)
        if self._is_fitted:
            tokenizer.check_can_be_fitted(self._vocabulary)
        options.prompt_rules = prompt_rules([source, self._vocabulary.tokenizer])
        self._texts = None if dataset is None else Texts.of(dataset, options)
        self._donor = (
            embeddings.Donor.find(options.tokenizer, self._vocabulary) if options.tokenizer else None
        )
        self._written: list[dict[str, Any]] = []
        """The rows that the model has written, where there is no data."""

    @torch.no_grad()
    def run(self) -> Summary:
        options = self._options
        model, dtype = self._load(self._name)
        source = {"name": describe(model, {})["name"], "shape": shape_of(model.config.to_dict())}
        with fast_products(model.device, model.dtype == torch.bfloat16):
            # All that can be refused is, before any long work.
            self._check_model(model)
            texts = self._gather_texts(model)
            measured = texts.held_out or texts.training[:_ROWS_TO_COMPARE_STARTS]
            before = _figures(model, self._source, measured, dtype)
            kept = list(range(before.layers))
            if options.num_layers or options.intermediate_size:
                model, kept = self._cut(model, texts)
            transplant = embeddings.Transplant([], None)
            if options.tokenizer or self._is_fitted:
                transplant = self._change_tokens(model, texts)
            # Not always, since a model in bfloat16 may keep some weights in float32.
            if model.dtype != dtype:
                model.to(dtype)
            if not all(weight.isfinite().all() for weight in model.parameters()):
                raise FloatingPointError(f"some of the student's weights are not finite in {dtype}")
            is_cut = bool(options.num_layers or options.intermediate_size)
            new_ids = sorted([*transplant.new_ids, *transplant.marker_ids])
            with disk.staged(self._folder) as folder:
                self._save(model, Derived(source, is_cut, kept, new_ids, texts.seen._asdict()), folder)
                # What is measured is what was saved, and one model at a time is in memory.
                del model
                gc.collect()
                after = _figures(self._load(str(folder))[0], self._vocabulary, measured, dtype)
                # Windows renames nothing onto a folder, even an empty one.
                with suppress(FileNotFoundError):
                    self._folder.rmdir()
        can_be_a_draft = bool(
            self._donor and len(self._donor.embeddings) == self._rows and not self._is_fitted
        )
        return Summary(
            options, before, after, kept, transplant, len(texts.held_out), len(self._written), can_be_a_draft
        )

    def _load(self, name: str) -> tuple[PreTrainedModel, torch.dtype]:
        """Returns the model where it is to run, and the dtype that it was saved in."""
        device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
        options = {"dtype": "auto", "device_map": {"": device}, **self._options.hub_options}
        model = load_model(name, "model", options).eval()
        dtype = model.dtype
        if device.type == "cpu" and dtype == torch.float16:
            # Few processors multiply it, and float32 holds each of its values exactly.
            model.float()
        return model, dtype

    def _check_model(self, model: PreTrainedModel) -> None:
        options = self._options
        check_fit(self._source, Profile.of(model).head_width)
        if options.tokenizer or self._is_fitted:
            embeddings.check_can_take_other_tokens(model)
            tokenizer.check_loads_back(model, self._vocabulary, options.hub_options)
        if options.intermediate_size:
            mlps.narrower_settings(Stack(model), options.intermediate_size)
        if options.num_layers:
            layers.check_can_cut(Stack(model), options.num_layers)

    def _gather_texts(self, model: PreTrainedModel) -> Texts:
        options, source = self._options, self._source
        author = Author(model, source, options.seed)
        if self._texts is not None:
            return self._texts.answered(author)
        writer = TeacherInfo(
            **describe(model, {}), fingerprint=weights_fingerprint(model.parameters()), context={}
        )
        for example in author.write(options.num_texts):
            row = write_text(example) | {TEACHER_COLUMN: writer.to_json(), "is_by_teacher": True}
            self._written.append(row | {"text_checksum": text_checksum(read_row(row, options))})
        return Texts.of(self._written, options)

    def _cut(self, model: PreTrainedModel, texts: Texts) -> tuple[PreTrainedModel, list[int]]:
        """Returns the model with fewer layers or narrower MLPs, and which of the source's layers it has."""
        options, stack = self._options, Stack(model)
        batches = texts.batches(self._source, Profile.of(model).context_length)
        kept, width = list(range(len(stack))), options.intermediate_size
        settings = mlps.narrower_settings(stack, width) if width else {}
        if options.num_layers:
            kept = layers.choose_layers(stack, batches[0], options.num_layers)
        mlps.refit(stack, batches, kept, width)
        return layers.rebuilt(stack, kept, settings), kept

    def _change_tokens(self, model: PreTrainedModel, texts: Texts) -> embeddings.Transplant:
        options, old = self._options, self._source
        if self._is_fitted:
            self._vocabulary = tokenizer.fitted_vocabulary(self._vocabulary, texts.training, options)
            self._rows = len(self._vocabulary.core)
            tokenizer.check_loads_back(model, self._vocabulary, options.hub_options)
        new, tried = self._vocabulary, texts.training[:_ROWS_TO_COMPARE_STARTS]
        shared = tokenizer.shared_ids(new, old)
        copied = shared | tokenizer.ids_by_role(new, old, shared)
        copied = {id: theirs for id, theirs in copied.items() if id < self._rows}
        transplant = embeddings.transplant(
            model, old, new, self._rows, copied, self._donor, lambda: bits_per_byte(model, new, tried)
        )
        tokenizer.adopt_ids(model, new, shared)
        markers = tokenizer.markers_to_learn(new, shared, self._rows)
        return transplant._replace(marker_ids=markers)

    def _save(self, model: PreTrainedModel, derived: Derived, folder: Path) -> None:
        folder.mkdir()
        write_student(model, self._vocabulary, folder)
        derived.write(folder)
        # The student knows all that its source was trained on, and must not be judged on that.
        copy_record(self._name, folder)
        if self._written:
            lines = (json.dumps(row, ensure_ascii=False) + "\n" for row in self._written)
            (folder / TEXTS).write_bytes("".join(lines).encode(errors="replace"))


def _check_folder(folder: Path, source: str) -> None:
    disk.check_writable(folder.parent)
    if folder.is_file() or any(folder.glob("*")):
        raise ValueError(f"{folder} is not an empty folder. Choose another output_dir")
    if Path(source).is_dir() and folder.is_relative_to(Path(source).resolve()):
        raise ValueError(f"output_dir lies in the source's folder, {source}. Choose another")
    if folder == Path.cwd().resolve() or os.path.ismount(folder):
        raise ValueError(f"the student's folder cannot take the place of {folder}. Name a new one inside it")


def _check_source(name: str) -> None:
    if find_adapter(name, {}) is not None:
        raise ValueError(f"{name} is an adapter. Merge it first, with `gold export`")
    if Derived.find(name, {}) is not None:
        raise ValueError(
            f"{name} is derived, and not healed yet. Heal it first, or make all changes to its source at once"
        )
    config = PreTrainedConfig.get_config_dict(name)[0]
    if config.get("quantization_config"):
        raise ValueError(f"{name} is quantised, so its weights cannot be changed. Name the unquantised model")
    if "text_config" in config:
        raise ValueError(f"gold derives only from text models, and {name} is a {config['model_type']}")


def _figures(
    model: PreTrainedModel, vocabulary: Vocabulary, examples: Sequence[Example], dtype: torch.dtype
) -> Figures:
    millions = size_of(model)["million_parameters"]
    return Figures(
        million_parameters=millions,
        megabytes=millions * dtype.itemsize,
        layers=model.config.num_hidden_layers,
        vocabulary=len(vocabulary.core),
        tokens_per_byte=tokens_per_byte(vocabulary, examples),
        bits_per_byte=bits_per_byte(model, vocabulary, examples),
    )
