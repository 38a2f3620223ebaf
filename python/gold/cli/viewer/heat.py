"""What two models make of each group: probabilities, alternatives and the loss."""

import math
from collections.abc import Sequence

import torch
from accelerate import PartialState

from gold.cli.viewer.spans import Heat, Opinion, Span, Token
from gold.data.batch import PREFIXES, pad_turns
from gold.data.turns import Turns
from gold.loss.chunked import select_positions
from gold.models import setup
from gold.models.backbone import Backbone, head_width
from gold.models.loading import load_model
from gold.tokens.aligner import Aligner
from gold.training.distillation_loss import DistillationLoss

_ALTERNATIVES = 3
_ROWS_AT_A_TIME = 256


@torch.no_grad()
def add_heat(
    spans: Sequence[Span], turns: Turns, aligner: Aligner, names: Sequence[str], objective: str
) -> None:
    """Gives each group that `objective` supervises its `heat`. `names` are the two models'."""
    loss, device = DistillationLoss(aligner, objective=objective), PartialState().device
    vocabularies = aligner.student, aligner.teacher
    batch: dict[str, torch.Tensor] = {}
    states, heads = [], []
    for side, (name, vocabulary) in enumerate(zip(names, vocabularies, strict=True)):
        prefix = PREFIXES[vocabulary.role]
        batch |= pad_turns([[turn[side] for turn in turns]], 0, prefix, None)
        ids = batch[f"{prefix}input_ids"].to(device)
        model = load_model(name, vocabulary.role, {"dtype": setup.frozen_dtype(device)}).to(device).eval()
        setup.check_fit(vocabulary, head_width(model))
        if ids.shape[1] > (limit := setup.context_length(model) or math.inf):
            raise ValueError(
                f"the text has {ids.shape[1]:,} tokens, but the {vocabulary.role} reads only {limit:,}"
            )
        body = Backbone(model, vocabulary.role)
        states.append(body.states(model, ids, torch.ones_like(ids)))
        heads.append(body.head or torch.nn.Identity())
    result = loss._score(states[0], states[1], batch, (heads[0], heads[1]), None)

    groups, opinions = result.targets.groups, []
    sides = zip((result.targets.student, result.targets.teacher), result.scores[1:], strict=True)
    for side, (tokens, statistics) in enumerate(sides):
        surprisals, bounds = statistics[:, 0].tolist(), groups[:, 2 * side : 2 * side + 2]
        alternatives = []
        for rows in select_positions(states[side], tokens)[bounds[:, 0]].split(_ROWS_AT_A_TIME):
            shares, ids = heads[side](rows).float().softmax(-1).topk(_ALTERNATIVES)
            for row_ids, row_shares in zip(ids.tolist(), shares.tolist(), strict=True):
                alternatives.append(
                    [
                        (Token.of(vocabularies[side], id), share)
                        for id, share in zip(row_ids, row_shares, strict=True)
                    ]
                )
        probabilities = (math.exp(-sum(surprisals[start:end])) for start, end in bounds)
        opinions.append(list(map(Opinion, probabilities, alternatives)))
    losses = (result.scores.terms @ result.scores.terms.new_tensor(result.objective.part_weights)).tolist()
    by_start = dict(zip(groups[:, 0].tolist(), map(Heat, losses, *opinions), strict=True))
    for span in spans:
        span.heat = by_start.get(span.start) if span.kind == "group" else None
