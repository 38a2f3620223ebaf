"""Gives a model the embeddings and the head for another vocabulary.

A new token is a few pieces to the source. The source's own tokens can be cut into pieces too, and they have
rows. So they are examples from which a regression learns what row a token with given pieces should have.
"""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from itertools import compress
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError
from torch import Tensor
from torch.nn.functional import normalize
from transformers import PreTrainedModel
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from gold.derivation.stack import Stack, refusal
from gold.derivation.tokenizer import never_written
from gold.models.origin import weights_in
from gold.tokens.adapters import find_file
from gold.tokens.chat import leading_bos_id
from gold.tokens.vocabulary import Vocabulary

MEAN, REGRESSION = "the mean of their pieces", "a regression on the source's own tokens"
# The last tokens of a vocabulary are its rarest, and so are most like those that it lacks.
_MOST_EXAMPLES = 24_000
# The hidden states of a token's last piece are read at these shares of the model's depth.
_DEPTHS = (0.07, 0.17, 0.3)
_MOST_FEATURES_A_KIND, _TOKENS_AT_A_TIME, _ROWS_AT_A_TIME = 768, 1024, 4096
_RIDGE = 0.05
# Times the usual distance of a row from the mean.
_FARTHEST = 2.0
# A regression's results lie nearer to their mean than real rows do, which makes all new tokens too unlikely.
_SPREAD = 1.2
_EMBEDDINGS = re.compile(r"(^|\.)(embed_tokens|wte|embed_in|word_embeddings|tok_embeddings)\.weight$")


class Donor(NamedTuple):
    """The embeddings of the model that a tokenizer comes from. They tell what its tokens mean."""

    embeddings: Tensor
    by_bytes: dict[bytes, int]

    @classmethod
    def find(cls, name: str, vocabulary: Vocabulary) -> "Donor | None":
        """None for a tokenizer that comes without a model. Of one in shards, only one shard is fetched."""
        file, index = SAFE_WEIGHTS_NAME, find_file(name, SAFE_WEIGHTS_INDEX_NAME, {})
        if index is not None:
            shards = json.loads(index.read_bytes())["weight_map"]
            file = next((shard for key, shard in shards.items() if _EMBEDDINGS.search(key)), file)
        path = find_file(name, file, {})
        try:
            weights = (
                weight for key, weight in (weights_in(path) if path else ()) if _EMBEDDINGS.search(key)
            )
            found = next(weights, None)
        except SafetensorError as error:
            raise ValueError(f"{path} cannot be read: {error}. Fetch it again, or remove it") from error
        if found is None or not found.is_floating_point():
            return None
        return cls(found, {text: id for text, id in ids_by_bytes(vocabulary).items() if id < len(found)})


def ids_by_bytes(vocabulary: Vocabulary) -> dict[bytes, int]:
    """Of two tokens with the same bytes it has the later, since fallback bytes come first."""
    spellings, untrained = (
        map(vocabulary.core.token_bytes, range(len(vocabulary.core))),
        never_written(vocabulary),
    )
    return {text: id for id, text in enumerate(spellings) if text and id not in untrained}


def weights_by_token(model: PreTrainedModel) -> list[Tensor]:
    """Returns the embeddings, and any head and bias of its own, each with one row for a token."""
    embeddings, head = model.get_input_embeddings(), model.get_output_embeddings()
    weights = [embeddings.weight, getattr(head, "weight", None), getattr(head, "bias", None)]
    distinct = dict.fromkeys(weight for weight in weights if weight is not None)
    return [weight.data.view(len(weight), -1) for weight in distinct]


def check_can_take_other_tokens(model: PreTrainedModel) -> None:
    if model.get_output_embeddings() is None:
        raise refusal(model, "change the tokens of", "it has no output layer of its own")
    own = {weight.data_ptr() for weight in weights_by_token(model)}
    rows = len(weights_by_token(model)[0])
    for name, module in model.named_modules():
        is_table = isinstance(module, torch.nn.Embedding) and module.weight.data_ptr() not in own
        if is_table and (module.num_embeddings == rows or "token" in name):
            raise refusal(model, "change the tokens of", f"{name} goes by the token too")


class Transplant(NamedTuple):
    new_ids: list[int]
    start: str | None
    """How the rows of those began."""
    marker_ids: Sequence[int] = ()
    """Special tokens that are new too. They spell nothing, so they have no such start."""


def transplant(
    model: PreTrainedModel,
    old: Vocabulary,
    new: Vocabulary,
    size: int,
    copied: Mapping[int, int],
    donor: Donor | None,
    loss: Callable[[], float],
) -> Transplant:
    """Gives the model `size` rows, for `new`. Those in `copied` are the ones of the source's ids there.

    Each start for the other tokens is tried, and the one that gives the model the lowest `loss` stays.
    """
    speller, weights = Speller(old), weights_by_token(model)
    table = torch.cat(weights, dim=1)
    spellings = {id: new.core.token_bytes(id) for id in range(len(new.core)) if id not in copied}
    # A second token with bytes that a shared one has is never written. Its row must not draw their chance.
    spellings = {id: text for id, text in spellings.items() if text and text not in speller.ids}
    new_ids, texts = list(spellings), list(spellings.values())
    starts = _starts(model, table, speller, texts, donor) if texts else {}

    rows = table[: len(old.core)].mean(dim=0, dtype=torch.float32).to(table).repeat(size, 1)
    rows[list(copied)] = table[list(copied.values())]
    widths = [weight.shape[1] for weight in weights]
    del table, weights
    model.resize_token_embeddings(size, mean_resizing=False)

    def use(start: Tensor | None) -> None:
        if start is not None:
            rows[new_ids] = start
        for weight, part in zip(weights_by_token(model), rows.split(widths, dim=1), strict=True):
            weight.copy_(part)

    losses = {}
    for name, start in starts.items():
        use(start)
        losses[name] = loss()
    best = min(losses, key=losses.__getitem__, default=None)
    use(None if best is None else starts[best])
    return Transplant(new_ids, best)


class Speller:
    """Writes bytes in the source's tokens."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary, self.ids = vocabulary, ids_by_bytes(vocabulary)

    def pieces(self, text: bytes) -> list[int]:
        """Returns `text` as the source reads it. Part of a character is cut into the longest tokens."""
        try:
            ids = self.vocabulary.markup.literal(text.decode())
        except UnicodeDecodeError:
            ids = []
            while text:
                end = next((end for end in range(len(text), 0, -1) if text[:end] in self.ids), 0)
                ids += [self.ids[text[:end]]] if end else []
                text = text[max(end, 1) :]
        return ids or [self.vocabulary.tokenizer.unk_token_id or 0]

    def halves(self, text: bytes) -> list[int] | None:
        """Returns the two commonest tokens that spell `text`, from which BPE has most likely merged it."""
        cuts = ([self.ids.get(text[:at], -1), self.ids.get(text[at:], -1)] for at in range(1, len(text)))
        return min((pair for pair in cuts if min(pair) >= 0), key=max, default=None)


def _starts(
    model: PreTrainedModel, table: Tensor, speller: Speller, texts: list[bytes], donor: Donor | None
) -> dict[str, Tensor]:
    """Returns, by the name of each way to start, the rows for the tokens that spell `texts`."""
    pieces = list(map(speller.pieces, texts))
    means = _means(table, pieces)
    halves = {text: ids for text in speller.ids if (ids := speller.halves(text))}
    if not halves:
        return {MEAN: means}
    rarest = list(halves)[-_MOST_EXAMPLES:]
    is_usual = _have_usual_rows(model, [speller.ids[text] for text in rarest])
    predictor = _Predictor(
        model, table, speller, {text: halves[text] for text in compress(rarest, is_usual)}, donor
    )
    predicted = torch.empty_like(means)
    for first in range(0, len(texts), _ROWS_AT_A_TIME):
        part = slice(first, first + _ROWS_AT_A_TIME)
        predicted[part] = predictor(texts[part], pieces[part], means[part])
    return {MEAN: means, REGRESSION: predicted}


def _have_usual_rows(model: PreTrainedModel, ids: list[int]) -> list[bool]:
    """A token that the model never saw may have a row so far from all others that it would spoil the fit."""
    is_usual = torch.ones(len(ids), dtype=torch.bool, device=model.device)
    for rows in (weight[ids].float() for weight in weights_by_token(model) if weight.shape[1] > 1):
        distances = (rows - rows.mean(dim=0)).norm(dim=1)
        is_usual &= distances <= _FARTHEST * distances.median()
    return is_usual.tolist()


def _means(table: Tensor, pieces: Sequence[list[int]]) -> Tensor:
    return torch.stack([table[ids].mean(dim=0) for ids in pieces])


class _Predictor:
    """Learns what a token's row has beyond the mean of its pieces, from `examples` of bytes and pieces."""

    def __init__(
        self,
        model: PreTrainedModel,
        table: Tensor,
        speller: Speller,
        examples: dict[bytes, list[int]],
        donor: Donor | None,
    ) -> None:
        self._model, self._table, self._source, self._donor = model, table, speller.vocabulary, donor
        texts, pieces = list(examples), list(examples.values())
        real = table[[speller.ids[text] for text in texts]].float()
        self._centre, features = real.mean(dim=0), self._features(pieces)
        lacking = real - _means(table, pieces)
        self._plain, self._with_donor = _Regression(features, lacking), None
        known, features = self._with_meanings(texts, features)
        if len(known) > 1:
            self._with_donor = _Regression(features, lacking[known])

    def __call__(self, texts: list[bytes], pieces: list[list[int]], means: Tensor) -> Tensor:
        """Returns the rows for tokens with those `texts` and `pieces`, whose rows have those `means`."""
        features = self._features(pieces)
        lacking = self._plain(features)
        known, features = self._with_meanings(texts, features)
        if known and self._with_donor is not None:
            lacking[known] = self._with_donor(features)
        return self._centre + _SPREAD * (means + lacking - self._centre)

    def _features(self, pieces: list[list[int]]) -> list[Tensor]:
        """Returns the rows of each token's outer pieces, and what the model makes of all its pieces."""
        ends = [self._table[[ids[end] for ids in pieces]] for end in (0, -1)]
        return ends + _hidden_states(self._model, self._source, pieces)

    def _with_meanings(self, texts: list[bytes], features: list[Tensor]) -> tuple[list[int], list[Tensor]]:
        """Returns which of the tokens the donor has, and their `features` with its embeddings."""
        if self._donor is None:
            return [], []
        known = [number for number, text in enumerate(texts) if text in self._donor.by_bytes]
        meanings = self._donor.embeddings[[self._donor.by_bytes[texts[number]] for number in known]]
        return known, [*(kind[known] for kind in features), meanings.to(self._table.device)]


def _hidden_states(model: PreTrainedModel, old: Vocabulary, pieces: list[list[int]]) -> list[Tensor]:
    """Returns the states at each token's last piece, for each depth. Early layers join pieces into words."""
    try:
        stack = Stack(model)
    except (ValueError, TypeError):
        return []
    depths = sorted({max(round(share * len(stack)), 1) for share in _DEPTHS})
    # A model treats a text's first token in its own way.
    start = [id for id in [leading_bos_id(old.tokenizer)] if id is not None] or old.markup.literal("\n")[:1]
    by_length = defaultdict(list)
    for number, ids in enumerate(pieces):
        by_length[len(ids)].append(number)
    found: Any = None
    for length, numbers in by_length.items():
        step = max(_TOKENS_AT_A_TIME // length, 1)
        for batch in (numbers[first : first + step] for first in range(0, len(numbers), step)):
            result = stack.run(torch.tensor([start + pieces[each] for each in batch]), range(depths[-1]))
            layers = [*result.inputs, result.output]
            states = normalize(torch.stack([layers[depth][:, -1] for depth in depths]), dim=-1)
            found = states.new_empty(len(depths), len(pieces), states.shape[-1]) if found is None else found
            found[:, batch] = states
    return list(found)


class _Regression:
    """A ridge regression on several kinds of features, each of which is [examples, its own width]."""

    def __init__(self, features: list[Tensor], targets: Tensor) -> None:
        self._means = [kind.mean(dim=0, dtype=torch.float32) for kind in features]
        self._bases = [_basis(kind - mean) for kind, mean in zip(features, self._means, strict=True)]
        self._usual, gram, products = targets.mean(dim=0), torch.tensor(0.0), torch.tensor(0.0)
        for first in range(0, len(targets), _ROWS_AT_A_TIME):
            part = slice(first, first + _ROWS_AT_A_TIME)
            inputs = self._inputs([kind[part] for kind in features])
            gram, products = gram + inputs.T @ inputs, products + inputs.T @ (targets[part] - self._usual)
        gram.diagonal().add_(_RIDGE * len(gram))
        self._weights = torch.linalg.solve(gram, products)

    def __call__(self, features: list[Tensor]) -> Tensor:
        return self._usual + self._inputs(features) @ self._weights

    def _inputs(self, features: list[Tensor]) -> Tensor:
        kinds = zip(features, self._means, self._bases, strict=True)
        return torch.cat([(kind - mean) @ basis for kind, mean, basis in kinds], dim=1)


def _basis(centred: Tensor) -> Tensor:
    """Returns the matrix that keeps only the main directions of some features, at a usual size of 1."""
    variances, directions = torch.linalg.eigh(centred.T @ centred / len(centred))
    main = slice(-_MOST_FEATURES_A_KIND, None)
    return directions[:, main] / variances[main].mean().clamp(min=1e-24).sqrt()
