"""How often a teacher would accept a model's tokens, if that drafted them in assisted generation."""

from collections.abc import Sequence

import torch

from gold.evaluation.answers import Answer, in_batches
from gold.evaluation.intervals import Tally
from gold.evaluation.models import Loaded
from gold.models.backbone import Backbone
from gold.rollout.answers import Row


@torch.no_grad()
def acceptance(draft: Loaded, teacher: Loaded, rows: Sequence[Row], answers: Sequence[Answer]) -> Tally:
    """Returns the share of the tokens in the teacher's greedy `answers` that the draft would choose too.

    Both have one vocabulary. As in assisted generation, the draft reads the teacher's own prompt.
    """
    backbone, model = Backbone(draft.model, "model"), draft.model

    def count(numbers: list[int]) -> list[tuple[int, int]]:
        (number,) = numbers
        prompt, answer = teacher.teachers_prompt(rows[number]), answers[number].ids
        # A draft has nothing to offer beyond its context, or after an id of the teacher's padding.
        ids = (prompt + answer)[: draft.profile.context_length]
        ids = ids[: next((at for at, id in enumerate(ids) if id >= draft.profile.head_width), None)]
        if len(ids) <= len(prompt):
            return [(0, len(answer))]
        inputs = torch.tensor([ids], device=model.device)
        states = backbone.hidden_states(model, inputs, torch.ones_like(inputs))[0, len(prompt) - 1 : -1]
        guesses = [(backbone.head or torch.nn.Identity())(part).argmax(dim=-1) for part in states.split(256)]
        return [(int((torch.cat(guesses) == inputs[0, len(prompt) :]).sum()), len(answer))]

    return Tally.of_ratio(in_batches("Drafting the teacher's answers", count, range(len(rows)), 1))
