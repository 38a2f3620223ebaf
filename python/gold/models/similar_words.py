"""Finds words that may take one another's place in a prompt, by a model's embeddings."""

from collections.abc import Sequence
from itertools import chain, zip_longest

import torch
from torch import Tensor
from torch.nn.functional import normalize

from gold.data.variation import words_by_form
from gold.tokens.vocabulary import Vocabulary

_SIMILAR_WORDS, _COMMON_WORDS = 12, 256
# These bound the memory for comparing words.
_MOST_WORDS = _IDS_AT_A_TIME = 4096


@torch.no_grad()
def similar_words(words: Sequence[str], vocabulary: Vocabulary, embeddings: Tensor) -> dict[str, list[str]]:
    """Returns, for each of `words` that is one token, the words with the nearest embeddings.

    They have its script and its capitals, so "Monday" gets other days, and "twenty" other numbers. Few words
    are one token with a capital, so "Highest" also gets the words that are near "highest".
    """
    titles = [word for word in words if word.istitle()]
    nearest = _nearest_tokens(sorted({*words, *map(str.lower, titles)}), vocabulary, embeddings)
    found = {word: nearest[word] for word in words if word in nearest}
    for word in titles:
        in_turn = zip_longest(map(str.title, nearest.get(word.lower(), ())), found.get(word, ()))
        others = list(dict.fromkeys(filter(None, chain.from_iterable(in_turn))))
        if others:
            found[word] = others[:_SIMILAR_WORDS]
    return found


def _nearest_tokens(words: Sequence[str], vocabulary: Vocabulary, embeddings: Tensor) -> dict[str, list[str]]:
    found = {}
    for of_one_form in words_by_form(vocabulary).values():
        known = {word: id for word, id in of_one_form.items() if id < len(embeddings)}
        asked = [word for word in words if word in known][:_MOST_WORDS]
        if asked and len(known) > 1:
            others = list(known)
            nearness = _nearness([known[word] for word in asked], list(known.values()), embeddings)
            nearest = nearness.topk(min(_SIMILAR_WORDS + 1, len(known))).indices.tolist()
            for word, places in zip(asked, nearest, strict=True):
                found[word] = [others[place] for place in places if others[place] != word]
    return found


def _nearness(asked: list[int], ids: list[int], embeddings: Tensor) -> Tensor:
    """Returns the cosine between the embedding of each of the `asked` ids, and that of each of `ids`."""
    # All embeddings share one large part, and those of common words, which have low ids, another. Neither
    # says what a word means: with them, "the" would be similar to everything.
    centre = embeddings.mean(dim=0, dtype=torch.float32)
    commonness = normalize(embeddings[ids[:_COMMON_WORDS]].float().mean(dim=0) - centre, dim=0)

    def meanings(some: list[int]) -> Tensor:
        centred = embeddings[some].float() - centre
        return normalize(centred - torch.outer(centred @ commonness, commonness))

    own = meanings(asked)
    chunks = (ids[start : start + _IDS_AT_A_TIME] for start in range(0, len(ids), _IDS_AT_A_TIME))
    return torch.cat([own @ meanings(chunk).T for chunk in chunks], dim=1)
