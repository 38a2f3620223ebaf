"""What two models make of each group: probabilities, alternatives and the loss."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from accelerate import PartialState

from gold.cli.viewer.spans import Heat, Opinion, Span, Token
from gold.data.example import Turns
from gold.data.tensors import IGNORE_INDEX, PREFIXES, pad
from gold.data.tokenize import Tokenized
from gold.loss.criterion import Criterion
from gold.loss.projections import HeadDistributions, LogitBuffer, project
from gold.models.backbone import Backbone
from gold.models.loading import load_model
from gold.models.profile import Profile, check_fit, trained_length
from gold.models.setup import frozen_dtype
from gold.options.loss import LossOptions
from gold.tokens.aligner import Aligner

_ALTERNATIVES = 3
_ROWS_AT_A_TIME = 256


@torch.no_grad()
def add_heat(
    spans: Sequence[Span], turns: Turns, aligner: Aligner, names: Sequence[str], objective: str
) -> None:
    """Gives each group that `objective` supervises its `heat`. `names` are the two models'."""
    criterion, device = Criterion(aligner, LossOptions.of(None, objective=objective)), PartialState().device
    vocabularies = aligner.student, aligner.teacher
    batch: dict[str, torch.Tensor] = {}
    for side, prefix in enumerate(PREFIXES.values()):
        own = Tokenized([], [turn[side] for turn in turns])
        batch |= {f"{prefix}input_ids": pad([own.ids], 0), f"{prefix}labels": pad([own.labels], IGNORE_INDEX)}
    plan, outputs, predictions = criterion.plan(batch), [], []
    for name, vocabulary, tokens in zip(names, vocabularies, (plan.student, plan.teacher), strict=True):
        ids = batch[f"{PREFIXES[vocabulary.role]}input_ids"].to(device)
        model = load_model(name, vocabulary.role, {"dtype": frozen_dtype(device, name, {})}).to(device).eval()
        check_fit(vocabulary, Profile.of(model).head_width)
        limit = trained_length(model)
        if ids.shape[1] > limit:
            raise ValueError(
                f"the text has {ids.shape[1]:,} tokens, but the {vocabulary.role} reads only {limit:,}"
            )
        backbone = Backbone(model, vocabulary.role)
        hidden_states = backbone.hidden_states(model, ids, torch.ones_like(ids))
        outputs.append((hidden_states, backbone.head))
        predictions.append(
            HeadDistributions(hidden_states, tokens.positions, project(backbone.head, LogitBuffer(), False))
        )
    (result,) = criterion.score(*outputs[0], predictions[1], plan).results
    assert result is not None

    groups, opinions = plan.groups, []
    for side, statistics in enumerate(result.scores[1:]):
        surprisals, bounds = statistics[:, 0].tolist(), groups[:, 2 * side : 2 * side + 2]
        likeliest: list[Any] = []
        for first in range(0, len(surprisals), _ROWS_AT_A_TIME):
            logits = predictions[side].logits(slice(first, first + _ROWS_AT_A_TIME))
            shares, ids = logits.float().softmax(-1).topk(_ALTERNATIVES)
            likeliest += map(zip, ids.tolist(), shares.tolist())
        alternatives = [
            [(Token.of(vocabularies[side], id), share) for id, share in likeliest[start]]
            for start, _ in bounds
        ]
        probabilities = (math.exp(-sum(surprisals[start:end])) for start, end in bounds)
        opinions.append(list(map(Opinion, probabilities, alternatives)))
    losses = (result.scores.terms @ result.scores.terms.new_tensor(result.objective.part_weights)).tolist()
    by_start = dict(zip(groups[:, 0].tolist(), map(Heat, losses, *opinions), strict=True))
    for span in spans:
        span.heat = by_start.get(span.start) if span.kind == "group" else None
