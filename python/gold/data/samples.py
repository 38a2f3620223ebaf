"""Gives one model's sample to the other, part by part, in the form that the reader knows."""

import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from gold.data.encoder import Encoder
from gold.data.example import GAP, EncodedTurn, Example, Parts, Sample, read_parts
from gold.tokens.calls import Tools, checked_call
from gold.tokens.chat import Message
from gold.tokens.turn import FIELDS, ReasoningForm

_LONGEST_EMPTY_BLOCK = 64


def transcribe(
    ids: list[int],
    writer: int,
    encoders: Sequence[Encoder],
    prompts: Sequence[list[int]],
    conversational: bool,
    shares_vocabulary: bool,
) -> list[EncodedTurn]:
    """Returns the student's and the teacher's turn for a sample. The reader's is encoded anew if need be.

    `encoders` and `prompts` have the student's first, and `writer` is the place in them of who sampled.
    """
    author, reader, prompt = encoders[writer], encoders[1 - writer], prompts[1 - writer]
    body, stop = author.vocabulary.split_at_stop(ids)
    parts = parse_sample(author, prompts[writer], body, stop) if conversational else None
    is_alike = shares_vocabulary and (parts is None or _write_alike(encoders, prompts, parts))
    written = EncodedTurn(prompts[writer], body + stop)
    only_author_reasons = (
        author.vocabulary.turn.reasoning.is_own and not reader.vocabulary.turn.reasoning.is_own
    )
    if writer and only_author_reasons and parts and parts.reasoning == "" and parts.is_closed:
        # A teacher's empty think block is only its template's, and this student would learn it as text. As
        # the teacher's context, it leaves both answers beginning with the same word.
        parts, is_alike, block = parts.without_reasoning(), False, _block_length(author, body)
        written = EncodedTurn(prompts[writer] + body[:block], body[block:] + stop)
    if is_alike:
        is_known = not stop or stop[0] in reader.vocabulary.stop_ids
        turn = EncodedTurn(prompt, body + (stop if is_known else reader.stop(conversational)))
    elif parts is None:
        text = author.vocabulary.text(body, False)
        turn = EncodedTurn(prompt, reader.markup.literal(text) + (reader.stop(False) if stop else []))
    else:
        turn = reader.reply(prompt, parts, is_cut_off=not stop)
    return [turn, written] if writer else [written, turn]


def _block_length(author: Encoder, body: list[int]) -> int:
    """Returns how many of a sample's first ids spell its empty think block, with the line breaks after it."""
    spellings, text = author.markup.spellings(body[:_LONGEST_EMPTY_BLOCK]), b""
    closing = author.vocabulary.turn.reasoning.closing.strip().encode()
    for count, spelling in enumerate(spellings):
        if closing in text and spelling.strip(b"\r\n"):
            return count
        text += spelling
    return len(spellings) if closing in text else 0


def _write_alike(encoders: Sequence[Encoder], prompts: Sequence[list[int]], parts: Parts) -> bool:
    """Whether the writer's ids mean the same after the reader's prompt."""
    ours, theirs = (encoder.vocabulary.turn for encoder in encoders)
    if parts.calls and ours.calls != theirs.calls:
        return False
    if parts.reasoning is not None and encoders[0].drops_reasoning:
        return False
    if parts.reasoning == "" and any(encoder.hides_empty_reasoning for encoder in encoders):
        return False
    prefills = [encoder.prefill(prompt) for encoder, prompt in zip(encoders, prompts, strict=True)]
    if parts.reasoning is None:
        return prefills[0] == prefills[1] and ours.preamble == theirs.preamble
    tags = {(turn.reasoning.opening.strip(), turn.reasoning.closing.strip()) for turn in (ours, theirs)}
    return prefills[0] == prefills[1] and len(tags) == 1


def with_sample(
    encoder: Encoder,
    example: Example,
    prompt: list[int],
    ids: list[int],
    log_probabilities: Sequence[float] | None = None,
    teacher: int | None = None,
) -> Example:
    """`example`, finished by the `ids` that the encoder's model sampled after `prompt`."""
    body, stop = encoder.vocabulary.split_at_stop(ids)
    text = encoder.vocabulary.tokenizer.decode(
        body, skip_special_tokens=True, clean_up_tokenization_spaces=False
    )
    sample = Sample(body + stop, encoder.without_empty_block(text), log_probabilities, teacher=teacher)
    example = replace(example, stored=None, sample=sample, sampled_by=encoder.vocabulary.role)
    if not example.conversational:
        return replace(example, completion=encoder.vocabulary.text(body, False), is_cut_off=not stop)
    example = with_turn(example, parse_sample(encoder, prompt, body, stop), not stop)
    if not gives_reasoning_apart(encoder):
        return example
    assert example.last_turn is not None
    return replace(example, sample=sample._replace(text=read_parts(example.last_turn).answer))


def gives_reasoning_apart(encoder: Encoder) -> bool:
    """Whether the user's functions get a sample's answer as its text, without the reasoning.

    Tags such as Qwen3's <think> are text, and stay, since TRL's rewards look for them. Special tokens such as
    [THINK] would vanish and join the reasoning to the answer. TRL too parses by a `response_template`.
    """
    form, tokenizer = encoder.vocabulary.turn.reasoning, encoder.vocabulary.tokenizer
    has_special_tags = form.is_own and encoder.markup.has_special(form.opening + form.closing)
    return has_special_tags or bool(getattr(tokenizer, "response_template", None))


def sampled_messages(example: Example) -> list[Message]:
    """What a model added to a conversation, as reward functions read it."""
    assert example.sample is not None
    assert not isinstance(example.prompt, str)
    last = example.last_turn
    if last is not None and example.is_tool_loop:
        is_in_mid_thought = not read_parts(last).is_closed
        return [*example.prompt[example.prompt_turns :], _apart(last) if is_in_mid_thought else last]
    if last is not None and read_parts(last).answer == example.sample.text:
        return [_apart(last)]
    return [{"role": "assistant", "content": example.sample.text}]


def _apart(message: Message) -> Message:
    """`message` with only its answer as the content, and any reasoning under `reasoning_content`."""
    with_fields = read_parts(message).message(ReasoningForm(has_field=True))
    return {key: value for key, value in with_fields.items() if key not in FIELDS[1:]}


def with_turn(example: Example, parts: Parts, is_cut_off: bool) -> Example:
    """Reasoning that is not closed stays in the content, as a block with no end."""
    message = parts.message(ReasoningForm(has_field=parts.is_closed and not parts.tags))
    message = {key: value for key, value in message.items() if key not in FIELDS[1:]}
    return replace(example, completion=message["content"], last_turn=message, is_cut_off=is_cut_off)


def parse_sample(
    encoder: Encoder, prompt: list[int], body: list[int], stop: list[int], tools: Tools = ()
) -> Parts:
    turn, markup, prefill = encoder.vocabulary.turn, encoder.markup, encoder.prefill(prompt)
    form, text = turn.reasoning, markup.decode(body).removeprefix(turn.lead)
    text = (prefill if form.is_open(prefill) else "") + text.removesuffix(turn.trail if stop else "")
    parts = Parts(text.removeprefix(turn.preamble.removeprefix(prefill)))
    opening = form.opening.strip()
    if text.lstrip().startswith(opening):
        thought, closes, rest = text.lstrip().removeprefix(opening).partition(form.end_tag)
        # What follows the tag is the closing's, as far as a sample that is cut off has got.
        after_tag = form.closing.partition(form.end_tag)[2].rstrip()
        rest = "" if after_tag.startswith(rest) else rest.removeprefix(after_tag)
        gap = GAP.match(rest)
        answer = rest[gap.end() :] if gap else rest
        # A model that knows no other way is read as it wrote.
        tags = None if form.is_own else read_parts({"content": text}).tags
        reasoning = markup.content(thought).strip() if closes else markup.content(thought).lstrip()
        parts = Parts(answer, reasoning, (), tags, bool(closes))
    elif (
        not stop
        and markup.has_special(text)
        and any(s.startswith(text) for s in (form.opening, turn.preamble))
    ):
        parts = Parts("")
    if stop and turn.call_arguments is not None and parts.is_closed:
        parts = _with_calls(encoder, prompt, body + stop, parts, tools)
    answer, *later = form.header.split(parts.answer)
    for header, message in zip(later[::2], later[1::2], strict=True):
        if header.endswith(opening):
            thought = "\n\n".join(filter(None, [parts.reasoning, markup.content(message).strip()]))
            parts = parts._replace(reasoning=thought)
        else:
            answer = "\n\n".join(filter(None, [answer, message]))
    return parts._replace(answer=markup.content(answer))


def _with_calls(encoder: Encoder, prompt: list[int], ids: list[int], parts: Parts, tools: Tools) -> Parts:
    vocabulary, markup = encoder.vocabulary, encoder.markup
    if getattr(vocabulary.tokenizer, "response_template", None):
        # A model in training writes calls that no parser takes.
        with suppress(ValueError, TypeError, KeyError, AttributeError):
            typing = {"tools": list(tools)} if tools else {}
            message = vocabulary.tokenizer.parse_response(ids, prefix=prompt, **typing)
            functions = [call.get("function", call) for call in message.get("tool_calls") or ()]
            if functions:
                calls = [
                    checked_call(f["name"], f["arguments"], number) for number, f in enumerate(functions)
                ]
                answer = (message.get("content") or "").removesuffix(markup.decode(ids[-1:]))
                return parts._replace(answer=markup.escape(answer), calls=calls)
    try:
        parsed = vocabulary.turn.calls.parse(parts.answer, tools)
    except (ValueError, RecursionError):
        warnings.warn(
            f"a tool call of the {vocabulary.role}'s does not parse, so it is read as text", stacklevel=1
        )
        return parts
    if parsed is None:
        return parts
    # Between special tokens stand the names of roles and channels.
    is_header = markup.has_special(parsed[0]) and not vocabulary.turn.reasoning.header.search(parsed[0])
    answer = "" if is_header else parsed[0].rstrip()
    return parts._replace(answer=answer, calls=markup.unescape(parsed[1]))


def must_open(encoders: Sequence[Encoder], prompts: Sequence[list[int]], keeps_reasoning: bool) -> bool:
    """Whether the student has to open its own reasoning, because the teacher's template always does."""
    student, teacher = (encoder.vocabulary.turn for encoder in encoders)
    if encoders[0].drops_reasoning or not teacher.reasoning.is_own:
        return False
    if not (student.reasoning.is_own or keeps_reasoning) or encoders[0].prefill(prompts[0]):
        return False
    prefill = encoders[1].prefill(prompts[1])
    if prefill:
        return teacher.reasoning.is_open(prefill)
    # With the same template, the teacher's own chance of opening is there to be read.
    return bool(teacher.preamble) and teacher != student
