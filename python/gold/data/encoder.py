"""Turns an example into one model's ids, which never depend on another model."""

import json
import re
from dataclasses import replace
from typing import Any

from gold.data.example import Encoded, EncodedTurn, Example, Parts, read_parts
from gold.data.images import without_images
from gold.data.template import IMAGE_TEXTS, Span, Template
from gold.tokens.chat import ANSWER, QUESTION, Message, leading_bos_id
from gold.tokens.turn import FIELDS
from gold.tokens.vocabulary import Vocabulary

# More than any template puts between the assistant's header and the end of a prompt.
_PREFILL_TOKENS = 32


class Encoder:
    def __init__(
        self,
        vocabulary: Vocabulary,
        drops_reasoning: bool = False,
        *,
        ignores_empty_reasoning: bool = False,
        teaches_empty_reasoning: bool = False,
    ) -> None:
        self.vocabulary, self.drops_reasoning = vocabulary, drops_reasoning
        self.ignores_empty_reasoning = ignores_empty_reasoning
        """Whether an empty think block in a text is only the student's template's, and so means nothing."""
        self.teaches_empty_reasoning = teaches_empty_reasoning
        """Whether an empty think block that the prompt lacks is a part of the answer, and not its context."""
        self.markup = vocabulary.markup
        self._tokenizer = tokenizer = vocabulary.tokenizer
        self._bos_id = leading_bos_id(tokenizer)
        self._turn, self._form = vocabulary.turn, vocabulary.turn.reasoning
        self._template = Template(tokenizer, vocabulary.turn)
        ends = (*vocabulary.stop_ids, vocabulary.renamed_stop)
        self._stops = {spelling: id for spelling, id in vocabulary.added_ids.items() if id in ends}
        pads = (tokenizer.pad_token_id, *vocabulary.stop_ids, 0)
        self.pad_id: int = next(id for id in pads if id is not None)

    @property
    def hides_empty_reasoning(self) -> bool:
        """A model with no form for reasoning would read the block as text, and teach against it."""
        return self.ignores_empty_reasoning and not self._form.is_own

    @property
    def closes_open_block(self) -> bool:
        """Whether it is taught to end the think block that its prompts open, before a plain answer."""
        return self.teaches_empty_reasoning and self.vocabulary.must_close_open_block

    def encode(self, example: Example, completion_only: bool = False) -> Encoded:
        """With `completion_only`, no turn that the data calls part of the prompt is supervised."""
        example = self._as_seen(example)
        last, stop = len(example.prompt), [] if example.is_cut_off else self.stop(example.conversational)
        if isinstance(example.prompt, str):
            prompt = self._tokenizer(example.prompt, verbose=False)["input_ids"] or self._document_start()
            ids = [] if example.completion is None else self.markup.literal(example.completion) + stop
            return Encoded(prompt, {last: EncodedTurn(prompt, ids)})
        messages, options = (
            list(map(self._message, example.prompt)),
            self.markup.escape(example.template_options),
        )
        prompt = self.markup.encode(self._template.write(messages, options)) or self._document_start()
        if self._template.rewrites([*messages, example.last_turn or ANSWER], options):
            self.vocabulary.has_rewritten_turns = True
        encoded, context = Encoded(prompt, {}), prompt
        has_turns = example.completion is not None or example.has_earlier_answers
        if example.is_tool_loop or (has_turns and not example.sampled_by):
            first = example.prompt_turns if completion_only or example.is_tool_loop else 0
            encoded, context = self._earlier_turns(example, prompt, messages, first)
        if example.completion is None:
            return encoded if encoded.turns else replace(encoded, turns={last: EncodedTurn(prompt, [])})
        parts = read_parts(example.last_turn or {"content": example.completion})
        turn = self.reply(context, parts, example.is_cut_off, messages, options)
        unread = self._unread(parts, self.markup.decode(turn.completion)) if parts.calls else 0
        return Encoded(prompt, {**encoded.turns, last: turn}, encoded.unread + unread)

    def _as_seen(self, example: Example) -> Example:
        vision = self.vocabulary.vision
        if not example.images or vision is None:
            return without_images(example)
        texts = vision.placeholder, *map(vision.text, example.images)
        return replace(example, template_options={**example.template_options, IMAGE_TEXTS: texts})

    def reply(
        self,
        prompt: list[int],
        parts: Parts,
        is_cut_off: bool,
        messages: list[Message] | None = None,
        options: dict[str, Any] | None = None,
    ) -> EncodedTurn:
        """The last turn of a conversation, whose `prompt` was written from `messages` and `options`."""
        parts, prefill = self._prepared(parts), self.prefill(prompt)
        if self._form.is_open(prefill) and not parts.text(self._form).startswith(prefill):
            parts = parts._replace(tags=None)
        preamble, text, stop = self._turn.preamble, parts.text(self._form), self.stop(True)
        if parts.calls:
            preamble, text, stop = self._with_calls(parts, messages or [QUESTION], options or {})
        elif parts.reasoning is not None:
            preamble, text = "", ("" if self._form.has_field else self._turn.lead) + text
        else:
            text = text and self._turn.lead + text
            if self._form.is_own and messages and (options or messages[-1]["role"] != "user"):
                preamble = self._written(ANSWER, messages, options or {})[0]
        if not (is_cut_off or parts.calls):
            text += self._turn.trail
        # An answer that was cut off before it began has nothing to teach.
        if self.teaches_empty_reasoning and (text or not is_cut_off):
            if not prefill and self._form.empty_block.fullmatch(preamble):
                preamble, text = "", preamble + text
            elif self._form.is_open(prefill) and parts.reasoning is None:
                preamble, text = "", prefill + self._turn.block_to_write + text
        if not preamble and text.startswith(prefill):
            context, text = prompt, text.removeprefix(prefill)
        else:
            context = prompt if preamble == prefill else self._with_ending(prompt, prefill, preamble)
        return EncodedTurn(context, self.markup.piecewise(text) + ([] if is_cut_off else stop))

    def after_last_turn(self, example: Example) -> list[int]:
        """What lies between the stop token of the prompt's last answer and the next answer."""
        seen = self._as_seen(example)
        assert not isinstance(seen.prompt, str)
        messages, options = list(map(self._message, seen.prompt)), self.markup.escape(seen.template_options)
        text, spans = self._template.find_turns(messages, options, self._stops)
        last = max(index for index, message in enumerate(messages) if message["role"] == "assistant")
        if last not in spans and last > example.prompt_turns:
            # DeepSeek's first template opens only the first round of calls.
            turns: list[Any] = [*example.prompt[: example.prompt_turns], *example.prompt[last:]]
            return self.after_last_turn(replace(example, prompt=turns))
        if last not in spans:
            name = self._tokenizer.name_or_path
            raise ValueError(f"gold cannot find a tool call in what the chat template of {name!r} writes")
        return self._after(text, spans[last], len(text))

    def prefill(self, prompt: list[int]) -> str:
        """What `prompt` has written of the reasoning's tags."""
        return self._form.prefill(self.markup.decode(prompt[-_PREFILL_TOKENS:])) if self._form.is_own else ""

    def without_empty_block(self, text: str) -> str:
        """Returns a sample's text for the user's functions, to which the template's block means nothing."""
        if not self.ignores_empty_reasoning:
            return text
        # GLM's block begins with a line break, and another model may write one before its own.
        block = self._form.empty_block.match(text) or self._form.empty_block.match(text.lstrip())
        return block.string[block.end() :] if block else text

    def _with_ending(self, prompt: list[int], old: str, new: str) -> list[int]:
        kept = len(prompt)
        while len(ending := self.markup.decode(prompt[kept:])) < len(old):
            kept -= 1
        return prompt[:kept] + self.markup.piecewise(ending.removesuffix(old) + new) or self._document_start()

    def _prepared(self, parts: Parts) -> Parts:
        """With its text marked as text, and only the reasoning that this model is to read."""
        if self.drops_reasoning:
            parts = parts.without_reasoning()
        if (parts.reasoning or parts.calls) and self._turn.fault:
            what = "tool calls" if parts.calls else "reasoning, unless it is dropped with reasoning='drop'"
            raise ValueError(f"the {self.vocabulary.role} cannot read {what}: {self._turn.fault}")
        if parts.reasoning == "" and (self.hides_empty_reasoning or (parts.tags and self._form.has_field)):
            parts = parts.without_reasoning()
        answer, reasoning, calls = self.markup.escape([parts.answer, parts.reasoning, list(parts.calls)])
        return parts._replace(answer=answer, reasoning=reasoning, calls=calls)

    def _message(self, message: Message) -> Message:
        if message["role"] != "assistant":
            return self.markup.escape(message)
        others = {key: value for key, value in message.items() if key not in FIELDS}
        return self.markup.escape(others) | self._prepared(read_parts(message)).message(self._form)

    def _with_calls(
        self, parts: Parts, messages: list[Message], options: dict[str, Any]
    ) -> tuple[str, str, list[int]]:
        preamble, text, stop = self._written(parts.message(self._form), messages, options)
        if parts.reasoning and parts.reasoning not in text:
            # Some templates cut the reasoning out of any turn, though their model writes it.
            text = self._written(parts.without_reasoning().message(self._form), messages, options)[1]
            preamble, text = "", parts._replace(answer=text, tags=None).text(self._form)
        return preamble, text, stop

    def _written(
        self, message: Message, messages: list[Message], options: dict[str, Any]
    ) -> tuple[str, str, list[int]]:
        """The preamble, the text and the stop token of `message` as the last turn."""
        text, spans = self._template.find_turns([*messages, message], options, self._stops, is_prompt=False)
        span = spans.get(len(messages))
        if span is None:
            name = self._tokenizer.name_or_path
            raise ValueError(f"gold cannot find the last turn in what the chat template of {name!r} writes")
        stop = self._stop_of(text, span)
        if not stop and "tool_calls" in message and self._turn.call_end_id is not None:
            stop = [self._turn.call_end_id]
        return text[span.preamble : span.start], text[span.start : span.end], stop or self.stop(True)

    def _stop_of(self, text: str, span: Span) -> list[int]:
        spelling = text[span.end : span.stop_end]
        return [self._stops[spelling]] if spelling else []

    def _earlier_turns(
        self, example: Example, prompt: list[int], messages: list[Message], first: int
    ) -> tuple[Encoded, list[int]]:
        """The assistant's turns from `first` on, and the ids of the text that follows the last."""
        assert not isinstance(example.prompt, str)
        wanted = [
            index
            for index, turn in enumerate(messages)
            if index >= max(first, 1) and turn["role"] == "assistant" and turn.get("weight") != 0
        ]
        if not wanted:
            return Encoded(prompt, {}), prompt
        text, spans = self._history(example, messages, self.prefill(prompt))
        turns, last, unread = {}, Span(0, 0, 0, 0), 0
        for index in wanted:
            span = spans.get(index)
            written = text[span.start : span.end] if span else ""
            unread += self._unread(read_parts(example.prompt[index]), written)
            if span:
                ids = self.markup.piecewise(written) + self._stop_of(text, span)
                turns[index], last = EncodedTurn(self._after(text, last, span.start), ids), span
        return Encoded(prompt, turns, unread), self._after(text, last, len(text))

    def _history(
        self, example: Example, messages: list[Message], prefill: str
    ) -> tuple[str, dict[int, Span]]:
        """The text before the last turn. Some templates keep reasoning only until another answer follows."""
        options = self.markup.escape(example.template_options)
        if self._form.is_own and example.completion is not None:
            text, spans = self._template.find_turns(
                [*messages, ANSWER], options, self._stops, is_prompt=False
            )
            last = spans.get(len(messages))
            if last:
                return text[: last.preamble] + prefill, spans
        return self._template.find_turns(messages, options, self._stops)

    def _unread(self, parts: Parts, written: str) -> int:
        """The tokens of a turn's parts that the template has left out."""
        parts = self._prepared(parts)
        missing = [text for text in (parts.reasoning, parts.answer) if text and text.strip() not in written]
        for call in parts.calls:
            found = re.search(rf"(?<!\w){re.escape(str(call['function']['name']))}(?!\w)", written)
            written = written[found.end() :] if found else written
            missing += [] if found else [json.dumps(call["function"], default=str)]
        return sum(len(self.markup.piecewise(text)) for text in missing)

    def _after(self, text: str, turn: Span, end: int) -> list[int]:
        if not turn.stop_end:
            return self.markup.encode(text[:end]) or self._document_start()
        if turn.end == turn.stop_end:
            return self.markup.piecewise(text[turn.end : end])
        # With the stop token in front, since some tokenizers add a space after one.
        return self.markup.encode(text[turn.end : end])[1:]

    def stop(self, conversational: bool) -> list[int]:
        stop_id = self.vocabulary.main_stop_id(conversational)
        return [] if stop_id is None else [stop_id]

    def has_bos(self, prompt: list[int]) -> bool:
        return prompt[:1] == [self._bos_id]

    def keep_end(self, prompt: list[int], length: int) -> list[int]:
        """At most `length` of the last ids, still opening with BOS if the model expects one."""
        if len(prompt) <= length:
            return prompt
        if self.has_bos(prompt) and length > 1:
            return [prompt[0], *prompt[1 - length :]]
        return prompt[-length:]

    def _document_start(self) -> list[int]:
        for id in (self._tokenizer.bos_token_id, self._tokenizer.eos_token_id):
            if id is not None:
                return [id]
        raise ValueError(
            f"the prompt is empty, and the {self.vocabulary.role} has no BOS or EOS to start from"
        )
