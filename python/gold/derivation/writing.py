"""Has a model write the text that its student is measured and healed on, so that no data is needed.

A chat model that is given its template only as far as the user's words goes on with a question of its own.
"""

import sys
from collections.abc import Sequence
from itertools import cycle, islice
from typing import Any

from tqdm.auto import tqdm
from transformers import PreTrainedModel

from gold.data.encoder import Encoder
from gold.data.example import Example
from gold.data.samples import with_sample
from gold.generation.base import sampling_config, seeded
from gold.generation.local import sample
from gold.models.profile import Profile
from gold.tokens.chat import QUESTION, render
from gold.tokens.vocabulary import Vocabulary

# Left to itself, a chat model nearly always asks for advice. Half of the texts begin with one of these.
_OPENINGS = (
    *("Maria has", "A shop sells", "There are", "A farmer has", "If a train", "Tom bought", "Each day,"),
    *("In a class of", "Calculate", "Solve", "How many", "Convert", "A recipe needs", "Last year,"),
    *(
        "Write a Python",
        "Fix this code:",
        "Write a story",
        "Write an email",
        "Rewrite this",
        "Summarize this",
    ),
    *("Translate", "Classify", "Extract", "Make a table", "List the", "Who was", "In which year", "Why does"),
)
# The others begin with a token that is drawn almost evenly from the likeliest.
_FIRST_TOKEN = {"temperature": 3.0, "top_k": 1000, "top_p": 1.0}
_TEXT = {"temperature": 0.8, "top_k": 0, "top_p": 1.0}
_PROMPT_TOKENS, _ANSWER_TOKENS, _ROWS_AT_A_TIME = 64, 96, 128
MOST_TOKENS = 1024
"""Of a longer row, only so many are read."""


class Author:
    def __init__(self, model: PreTrainedModel, vocabulary: Vocabulary, seed: int) -> None:
        self._model, self._vocabulary, self._seed = model, vocabulary, seed
        self._encoder, self._context = Encoder(vocabulary), Profile.of(model).context_length
        rows = range(Profile.of(model).head_width)
        self._unreadable = [id for id in rows if id >= len(vocabulary.core)]

    def write(self, count: int) -> list[Example]:
        """Returns up to `count` conversations, or plain texts if the model has no chat template."""
        openings, examples = cycle(_OPENINGS), []
        for first in _progress(range(0, count, _ROWS_AT_A_TIME), "Writing texts"):
            size = min(count - first, _ROWS_AT_A_TIME)
            with seeded(self._model.device, self._seed, first):
                examples += self._answer(self._prompts(list(islice(openings, size // 2)), size))
        examples = [example for example in examples if example.completion or example.last_turn]
        if not examples:
            raise ValueError("the model wrote no text of its own. Give it some, with --dataset_name")
        return examples

    def answer(self, examples: Sequence[Example]) -> list[Example]:
        """Returns `examples`, with the model's answer in each that has none."""
        bare = [number for number, example in enumerate(examples) if example.completion is None]
        answered = list(examples)
        for first in _progress(range(0, len(bare), _ROWS_AT_A_TIME), "Answering prompts"):
            numbers = bare[first : first + _ROWS_AT_A_TIME]
            with seeded(self._model.device, self._seed, first):
                written = self._answer([examples[number] for number in numbers])
            for number, example in zip(numbers, written, strict=True):
                answered[number] = example
        return answered

    def _prompts(self, openings: list[str], count: int) -> list[Example]:
        """Returns up to `count` bare prompts. The first begin with the `openings`."""
        vocabulary, markup = self._vocabulary, self._vocabulary.markup
        if vocabulary.conversational:
            text = render(vocabulary.tokenizer, [QUESTION], add_generation_prompt=True)
            before, _, after = text.partition(QUESTION["content"])
            start = markup.encode(before)
            # In Mistral's template, a user's turn ends with another token than an answer does.
            ends = [id for id in markup.encode(after) if not vocabulary.core.token_bytes(id)][:1]
        else:
            start, ends = self._encoder.encode(Example("", None)).prompt, []
        begun = list(map(markup.literal, openings))
        begun += self._sample([start] * (count - len(openings)), 1, _FIRST_TOKEN)
        rests = self._sample([start + ids for ids in begun], _PROMPT_TOKENS, _TEXT, ends)
        texts = [vocabulary.core.decode(ids + rest) for ids, rest in zip(begun, rests, strict=True)]
        if vocabulary.conversational:
            return [
                Example([{"role": "user", "content": text.strip()}], None) for text in texts if text.strip()
            ]
        return [Example(text, None) for text in texts if text.strip()]

    def _answer(self, examples: list[Example]) -> list[Example]:
        room = self._room(_ANSWER_TOKENS)
        most = min(self._context or MOST_TOKENS, MOST_TOKENS) - room
        prompts = [self._encoder.keep_end(self._encoder.encode(each).prompt, most) for each in examples]
        answers = self._sample(prompts, room, _TEXT)
        return [
            with_sample(self._encoder, example, prompt, ids)
            for example, prompt, ids in zip(examples, prompts, answers, strict=True)
        ]

    def _room(self, tokens: int) -> int:
        return min(tokens, max(self._context // 4, 1)) if self._context else tokens

    def _sample(
        self, prompts: list[list[int]], tokens: int, settings: dict[str, Any], ends: Sequence[int] = ()
    ) -> list[list[int]]:
        config = sampling_config(self._vocabulary, self._room(tokens), self._unreadable, **settings)
        config.eos_token_id = [*self._vocabulary.stop_ids, *ends] or None
        return sample(self._model, prompts, config).ids


def _progress(starts: range, title: str) -> Any:
    """Without a terminal, one line stands for the bar."""
    bar = tqdm(starts, title, unit="batch", leave=False, disable=None)
    if bar.disable and starts:
        bar.write(f"{title}: {starts.stop:,}", sys.stderr)
    return bar
