"""Turns a row into the ids of both models, turn by turn. Needs no torch."""

from collections.abc import Sequence

from gold.data.encoder import Encoder
from gold.data.rows import Episode
from gold.data.turns import EncodedTurn, Turns
from gold.tokens.aligner import Aligner


class PairEncoder:
    def __init__(self, aligner: Aligner) -> None:
        self.aligner = aligner
        self.sides = Encoder(aligner.student), Encoder(aligner.teacher)

    def prompts(self, example: Episode) -> list[list[int]]:
        return [encoder.prompt(example) for encoder in self.sides]

    def turns(self, example: Episode, prompts: list[list[int]], completion_only: bool = False) -> Turns:
        """Every supervised turn. With `completion_only`, none that the data calls part of the prompt."""
        if example.completion is None:
            return [[EncodedTurn(prompt, []) for prompt in prompts]]
        earlier, contexts = self._earlier_turns(example, completion_only) or ([], prompts)
        student, teacher = (
            encoder.answer(ids, example) for encoder, ids in zip(self.sides, contexts, strict=True)
        )
        if self.aligner.shares_vocabulary and example.last_turn is None:
            ours, theirs = (encoder.stop(example.conversational) for encoder in self.sides)
            teacher = EncodedTurn(
                teacher.context, student.completion[: len(student.completion) - len(ours)] + theirs
            )
        return [*earlier, [student, teacher]]

    def _earlier_turns(self, example: Episode, completion_only: bool) -> tuple[Turns, list[list[int]]] | None:
        """The assistant's turns in the prompt that both templates write, and each side's ids after them."""
        first = example.prompt_turns if completion_only else 0
        if isinstance(example.prompt, str) or all(
            turn["role"] != "assistant" for turn in example.prompt[first:]
        ):
            return None
        found = [encoder.find_turns(example) for encoder in self.sides]
        shared = [index for index in found[0][1] if index >= first and index in found[1][1]]
        # As in OpenAI's format, a turn's weight of 0 makes it context.
        shared = [index for index in shared if example.prompt[index].get("weight") != 0]
        (ours, our_rest), (theirs, their_rest) = (
            encoder.split(text, [spans[index] for index in shared])
            for encoder, (text, spans) in zip(self.sides, found, strict=True)
        )
        return list(map(list, zip(ours, theirs, strict=True))), [our_rest, their_rest]

    def sampled(
        self, writer: int, prompts: Sequence[list[int]], ids: list[int], conversational: bool
    ) -> tuple[list[EncodedTurn], bool]:
        """Both sides' turn for `ids` that side `writer` sampled, and whether they end with a stop token."""
        stop_ids = self.sides[writer].vocabulary.stop_ids
        end = next((position for position, id in enumerate(ids) if id in stop_ids), len(ids))
        body, stop = ids[:end], ids[end : end + 1]
        turn = [EncodedTurn(prompts[writer], body + stop)]
        turn.insert(1 - writer, self._transcribe(1 - writer, prompts[1 - writer], body, stop, conversational))
        return turn, bool(stop)

    def _transcribe(
        self, side: int, prompt: list[int], body: list[int], stop: list[int], conversational: bool
    ) -> EncodedTurn:
        """What `side` reads for a completion that the other side sampled."""
        reader, writer = self.sides[side], self.sides[1 - side]
        if stop and not (self.aligner.shares_vocabulary and stop[0] in reader.vocabulary.stop_ids):
            stop = reader.stop(conversational)
        if self.aligner.shares_vocabulary:
            return EncodedTurn(prompt, body + stop)
        text = writer.vocabulary.text(body, conversational)
        return EncodedTurn(
            reader.context(prompt, text, conversational), reader.completion(text, conversational) + stop
        )
