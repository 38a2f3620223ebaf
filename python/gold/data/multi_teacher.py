"""Builds one batch for the student and several teachers, from each pair's own."""

import zlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gold.data.batch import (
    IGNORE_INDEX,
    SHARE,
    Batch,
    key_prefix,
    last_turns,
    pad,
    pad_prompts,
    teacher_view,
    unpad,
    unpad_prompts,
)
from gold.data.collator import GOLDCollator
from gold.data.encoder import Encoder
from gold.data.episode import Episode
from gold.data.routing import Router

_TEACHER_IDS = ("input_ids", "attention_mask", "labels", "prompts", "prompt_attention_mask")
_OWN_FLAGS = ("truncated", "prompt_truncated", "must_reason")
_FLAGS = (*_OWN_FLAGS, "weight", "has_completion", "conversational", "on_policy", "unread_tokens")


class _Part(NamedTuple):
    """One teacher's rows, as its pair's collator knows them."""

    rows: list[int]
    batch: Batch


def teacher_name(teacher_id: str | None) -> str:
    """As a writer of completions."""
    return f"{key_prefix(teacher_id)}teacher"


class MultiTeacherCollator(GOLDCollator):
    """The student's keys are as usual. A teacher's, and the student's labels for it, have a prefix."""

    def __init__(self, pairs: Mapping[str, GOLDCollator], router: Router, **options: Any) -> None:
        super().__init__(pairs[router.ids[0]].aligner, **options)
        self.pairs, self.router, self._run = pairs, router, pairs[router.ids[0]]._run
        self.prompt_rules = pairs[router.ids[0]].prompt_rules
        self._ids_by_name = {teacher_name(id): id for id in pairs}

    def _collate(self, episodes: Sequence[Episode]) -> dict[str, Any]:
        shares = torch.tensor(list(map(self.router.shares, episodes)), dtype=torch.float64)
        batch, parts = {}, {}
        for id, own in zip(self.router.ids, shares.T, strict=True):
            batch[key_prefix(id) + SHARE] = own.contiguous()
            if rows := own.nonzero()[:, 0].tolist():
                parts[id] = _Part(rows, self.pairs[id]._encode([episodes[row] for row in rows]))
        return batch | self._join(parts, len(episodes)) | self._images(episodes)

    def with_completions(
        self,
        batch: Batch,
        completions: Sequence[Sequence[int] | None],
        *,
        sampled_by: str = "student",
        reader_max_length: int | None = None,
    ) -> dict[str, Any]:
        parts = self._split(batch)

        def fill(id: str, ids: Sequence[Any], role: str, **changes: Tensor) -> dict[str, Any]:
            rows, own = parts[id]
            return self.pairs[id].with_completions(
                {**own, **changes},
                [ids[row] for row in rows],
                sampled_by=role,
                reader_max_length=reader_max_length,
            )

        if sampled_by == "student":
            filled = {id: _Part(part.rows, fill(id, completions, "student")) for id, part in parts.items()}
            return {**batch, **self._join(filled, len(completions))}
        if (writer := self._ids_by_name[sampled_by]) not in parts:
            return dict(batch)
        # The other teachers read the sample as the student does.
        filled = {writer: _Part(parts[writer].rows, fill(writer, completions, "teacher"))}
        contexts, read = unpad_prompts(batch, ""), list(completions)
        for row, turn in zip(filled[writer].rows, last_turns(filled[writer].batch, ""), strict=True):
            if completions[row] is not None:
                contexts[row], read[row] = turn
        for id, (rows, own) in parts.items():
            if id != writer:
                told = fill(id, read, "student", **pad_prompts([contexts[row] for row in rows], 0))
                kept = ("prompts", "prompt_attention_mask", "on_policy", "must_reason")
                filled[id] = _Part(rows, told | {key: own[key] for key in kept})
        return {**batch, **self._join(filled, len(completions))}

    def _writer(self, name: str) -> tuple[str, Encoder]:
        if name == "student":
            return "", self._encoders[0]
        return f"{name}_", self.pairs[self._ids_by_name[name]]._encoders[1]

    def _choose_writers(self, batch: Batch, role: str) -> list[str | None]:
        """A store's row keeps its text. One with several teachers draws one, by its prompt alone."""
        ids, writers = self.router.ids, []
        shares = torch.stack([batch[key_prefix(id) + SHARE] for id in ids], dim=1).numpy()
        for own, prompt in zip(shares, unpad_prompts(batch, ""), strict=True):
            drawn = np.random.default_rng(zlib.crc32(np.array(prompt).tobytes())).choice(len(ids), p=own)
            is_stored = any(own[ids.index(id)] for id in self.router.stores)
            writers.append(None if is_stored else role if role == "student" else teacher_name(ids[drawn]))
        return writers

    def _split(self, batch: Batch) -> dict[str, _Part]:
        keys = [*(side + key for side in ("", "teacher_") for key in _TEACHER_IDS), *_FLAGS]
        views = {id: teacher_view(batch, id) for id in self.pairs}
        return {
            id: _Part(rows, {key: view[key][rows] for key in keys})
            for id, view in views.items()
            if (rows := view[SHARE].nonzero()[:, 0].tolist())
        }

    def _join(self, parts: Mapping[str, _Part], count: int) -> dict[str, Tensor]:
        batch = self._join_students(parts, count)
        for id in self.pairs:
            rows, own = parts.get(id, _Part([], {}))
            for key in (f"teacher_{key}" for key in _TEACHER_IDS):
                values = own.get(key, torch.zeros((0, 1), dtype=torch.long))
                batch[key_prefix(id) + key] = _spread(
                    values, rows, count, IGNORE_INDEX * key.endswith("labels")
                )
            for key in _OWN_FLAGS:
                batch[key_prefix(id) + key] = _spread(
                    own.get(key, torch.zeros(0, dtype=torch.bool)), rows, count, 0
                )
        for key in _FLAGS:
            batch[key] = torch.stack(
                [_spread(own[key], rows, count, 0) for rows, own in parts.values()]
            ).amax(dim=0)
        return batch

    def _join_students(self, parts: Mapping[str, _Part], count: int) -> dict[str, Tensor]:
        """Pairs may cut a row at different places. The student reads the longest."""
        versions: list[dict[str, tuple[list[int], list[int]]]] = [{} for _ in range(count)]
        prompts: list[list[int]] = [[]] * count
        for id, (rows, own) in parts.items():
            sides = (unpad(own[key], own["attention_mask"]) for key in ("input_ids", "labels"))
            for row, ids, labels, prompt in zip(rows, *sides, unpad_prompts(own, ""), strict=True):
                versions[row][id], prompts[row] = (ids, labels), prompt
        whole = [max(row.values(), key=lambda each: (max(each[1]) >= 0, len(each[0])))[0] for row in versions]
        multiple, pad_id, batch = self.pad_to_multiple_of, self._encoders[0].pad_id, {}
        for id in self.pairs:
            labelled = []
            for longest, row in zip(whole, versions, strict=True):
                ids, labels = row.get(id, ([], []))
                labels = labels if ids == longest[: len(ids)] else []
                labelled.append(labels + [IGNORE_INDEX] * (len(longest) - len(labels)))
            batch[f"{key_prefix(id)}labels"] = pad(labelled, IGNORE_INDEX, multiple=multiple)
        return batch | {
            "labels": torch.stack(list(batch.values())).amax(dim=0),
            "input_ids": pad(whole, pad_id, multiple=multiple),
            "attention_mask": pad([[1] * len(ids) for ids in whole], 0, multiple=multiple),
            **pad_prompts(prompts, pad_id),
        }


def _spread(values: Tensor, rows: list[int], count: int, filler: int) -> Tensor:
    spread = values.new_full((count, *values.shape[1:]), filler)
    spread[rows] = values
    return spread
