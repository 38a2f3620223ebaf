"""Every chat template that trl ships, as student and as teacher, on each kind of conversation."""

import re

import pytest
from families import TEMPLATES, family, marked, pair
from jinja2 import TemplateError

from gold import GOLDCollator
from gold.data.tensors import last_turns
from gold.data.validators import RowValidator
from gold.loss.criterion import Criterion
from gold.options.data import DataOptions
from gold.options.loss import LossOptions

pytestmark = pytest.mark.slow

THOUGHT, ANSWER = "The moon is full.", "At noon."
ASKED = {"role": "user", "content": "When is high tide?"}
ANSWERED = {"role": "assistant", "content": ANSWER}
REASONED = ANSWERED | {"reasoning_content": THOUGHT}
FUNCTION = {"name": "tide_table", "arguments": {"days": 2, "port": "Oslo"}}
CALLED = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"id": "call00000", "type": "function", "function": FUNCTION}],
}
RESULT = {"role": "tool", "content": "twelve sharp", "name": "tide_table", "tool_call_id": "call00000"}
PARAMETERS = {"type": "object", "properties": {"port": {"type": "string", "description": "Where"}}}
TOOLS = [
    {"type": "function", "function": {"name": "tide_table", "description": "Tides", "parameters": PARAMETERS}}
]
AGAIN = [{"role": "user", "content": "And the ebb?"}, {"role": "assistant", "content": "Before dark."}]
CONVERSATIONS = {
    "plain": [ASKED, ANSWERED],
    "several turns": [ASKED, ANSWERED, *AGAIN, *AGAIN],
    "reasoning": [ASKED, REASONED],
    "earlier reasoning": [ASKED, REASONED, *AGAIN],
    "call": [ASKED, CALLED],
    "reasoning and call": [ASKED, CALLED | {"reasoning_content": THOUGHT}],
    "call and result": [ASKED, CALLED, RESULT, ANSWERED, *AGAIN],
    "answer to a result": [ASKED, CALLED, RESULT, ANSWERED],
}
NEEDS_PARTS = re.compile(r"idefics|llava_next|smolvlm(_training)?$")
USABLE = [name for name in TEMPLATES if not NEEDS_PARTS.match(name)]
PARTNER = "qwen3"


def written(name, messages, tools=None):
    """The template's own text, or nothing if it rejects `messages`."""
    messages = [turn | ({"thinking": THOUGHT} if "reasoning_content" in turn else {}) for turn in messages]
    try:
        return family(name).apply_chat_template(messages, tools=tools, tokenize=False)
    except (TemplateError, TypeError):
        return ""


def reference(name, messages, tools):
    """None where the template leaves out a call, a result or the last reasoning, however they are given."""
    has_field = any(THOUGHT in written(name, [ASKED, turn | REASONED]) for turn in ({}, CALLED))
    if not has_field and "reasoning_content" in str(messages):
        # These have a form of their own, but a default that never writes it.
        if re.match("gemma4|laguna|deepseekv3_v[56]", name):
            return None
        thinking = {key: value for key, value in messages[1].items() if key != "reasoning_content"}
        thinking["content"] = f"<think>\n{THOUGHT}\n</think>\n\n{thinking['content']}"
        messages = [ASKED, thinking, *messages[2:]]
    text = written(name, messages, tools)
    words = ["Oslo", "twelve sharp", *[THOUGHT] * (len(messages) == 2)]
    return text if all(word in text for word in words if word in str(messages)) else None


def test_the_manual_counts_the_templates():
    assert (len(TEMPLATES), len(USABLE)) == (202, 194)


@pytest.mark.parametrize("name", sorted(set(TEMPLATES) - set(USABLE)))
def test_a_template_that_takes_no_plain_text_is_given_parts(name):
    batch = GOLDCollator(aligner := pair(name, PARTNER), max_length=None)([{"messages": [ASKED, ANSWERED]}])
    read = marked(aligner, batch, 0)
    assert ANSWERED["content"] in read.partition("⟦")[2]
    parts = [{**turn, "content": [{"type": "text", "text": turn["content"]}]} for turn in (ASKED, ANSWERED)]
    assert written(name, parts).startswith(re.sub("[⟦⟧]", "", read).removesuffix("<|eos|>"))


@pytest.mark.parametrize("name", USABLE)
def test_each_model_reads_what_its_template_writes(name):
    as_student, as_teacher = (
        GOLDCollator(pair(name, PARTNER), max_length=None),
        GOLDCollator(pair(PARTNER, name), max_length=None),
    )
    student = as_student.aligner.student
    for kind, messages in CONVERSATIONS.items():
        tools = TOOLS if "Oslo" in str(messages) else None
        rows = [{"messages": messages, "tools": tools}]
        if name.startswith("inkling") and ("reasoning" in kind or tools):
            with pytest.raises(ValueError, match="ends every part of a turn"):
                as_student(rows)
            continue
        batch = as_student(rows)
        text = marked(as_student.aligner, batch, 0)
        assert marked(as_teacher.aligner, as_teacher(rows), 1) == text, kind
        read, spans = re.sub("[⟦⟧]", "", text), re.findall("⟦(.*?)⟧", text, re.DOTALL)
        stop = student.tokenizer.decode(last_turns(batch, "")[0].completion[-1:])
        if whole := reference(name, messages, tools):
            assert (whole + stop).startswith(read), (kind, read[-300:], whole[-300:])
            assert re.fullmatch(r"(\s|<[^<>]+>|assistant)*", whole[len(read) :]), kind
        turns = [turn for turn in messages if turn["role"] == "assistant"]
        assert len(spans) == len(turns), (kind, text[-400:])
        for span, turn in zip(spans, turns, strict=True):
            assert turn["content"] in span, (kind, span)
            assert ("tide_table" in span, "Oslo" in span) == ("tool_calls" in turn,) * 2, (kind, span)
            assert not re.search("high tide|ebb|twelve|Tides", span), (kind, span)
        is_kept = THOUGHT in spans[0]
        assert is_kept == ("reasoning" in kind) or kind == "earlier reasoning", (kind, spans)
        assert bool(batch["unread_tokens"]) == ("reasoning" in kind and not is_kept), kind
        assert read.count(THOUGHT) == is_kept

        plan = Criterion(as_student.aligner, LossOptions()).plan(batch)
        assert sum(id in student.stop_ids for id in plan.student.ids) == len(turns), (kind, spans)
        if kind != "earlier reasoning":
            assert plan.taught_tokens.sum() == len(plan.student.ids), (kind, spans)


@pytest.mark.parametrize("name", [name for name in USABLE if not name.startswith("inkling")])
def test_a_sample_is_read_as_the_same_turn_in_the_data_would_be(name):
    collator = GOLDCollator(pair(PARTNER, name), max_length=None)
    turn, read = collator.aligner.teacher.turn, collator.aligner.student.tokenizer.decode
    for kind in ("plain", "reasoning", *["call", "reasoning and call"] * (turn.call_arguments is not None)):
        batch = collator([{"messages": CONVERSATIONS[kind]}])
        ((context, completion),) = last_turns(batch, "teacher_")
        prompt = batch["teacher_prompts"][0].tolist()
        sample = (context + completion)[len(prompt) :]
        if (context + completion)[: len(prompt)] == prompt:
            filled = collator.with_completions(batch, [sample], sampled_by="teacher")
            assert read(filled["input_ids"][0]) == read(batch["input_ids"][0]), kind
            # An empty think block that a model wrote is its choice, and so is scored.
            assert "reasoning" not in kind or filled["labels"].tolist() == batch["labels"].tolist(), kind


def system(text):
    return {"role": "system", "content": text}


LATER_SYSTEM_TURNS = [
    [system("Be exact."), ASKED, ANSWERED, system("Be brief."), *AGAIN],
    [system("Be exact."), ASKED, ANSWERED, AGAIN[0], system("Be brief."), AGAIN[1]],
    [system("Be exact."), system("Be brief."), ASKED, ANSWERED, *AGAIN],
]


@pytest.mark.parametrize("name", [name for name in USABLE if not name.startswith("inkling")])
def test_no_system_turn_is_lost_wherever_it_stands(name):
    collator = GOLDCollator(pair(name, PARTNER), max_length=None)
    for messages in LATER_SYSTEM_TURNS:
        text = marked(collator.aligner, collator([{"messages": messages}]), 0)
        assert (text.count("Be exact."), text.count("Be brief.")) == (1, 1), text
        first, second = re.findall("⟦(.*?)⟧", text, re.DOTALL)
        assert ANSWER in first
        assert "Before dark." in second


EBB = {"id": "call00001", "type": "function", "function": {"name": "ebb_table", "arguments": {"days": 1}}}
EBB_RESULT = {"role": "tool", "content": "six sharp", "name": "ebb_table", "tool_call_id": "call00001"}
MORE_CALLS = {
    "a second round": [ASKED, CALLED, RESULT, CALLED | {"tool_calls": [EBB]}, EBB_RESULT, ANSWERED],
    "two at once": [
        ASKED,
        CALLED | {"tool_calls": [*CALLED["tool_calls"], EBB]},
        RESULT,
        EBB_RESULT,
        ANSWERED,
    ],
}


@pytest.mark.parametrize("kind", MORE_CALLS)
def test_every_call_is_taught_or_else_the_row_is_refused(kind):
    refused, row = set(), {"messages": MORE_CALLS[kind]}
    for name in (name for name in USABLE if not name.startswith("inkling")):
        try:
            RowValidator(DataOptions(), False, [family(name)])(row)
        except ValueError as error:
            refused.add((name.split("_")[0], "cannot write the call of 'ebb_table'" in str(error)))
            continue
        collator = GOLDCollator(pair(name, PARTNER), max_length=None)
        taught = "".join(re.findall("⟦(.*?)⟧", marked(collator.aligner, collator([row]), 0), re.DOTALL))
        assert taught.count("tide_table") == taught.count("ebb_table") > 0, name
    assert refused == {("deepseekv3" if kind == "a second round" else "gptoss", True)}
