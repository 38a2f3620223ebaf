"""Calls are read back as each template writes them, and nothing else is taken for one."""

import random

import pytest
from families import TEMPLATES, family

from gold.tokens.calls import tool_call, with_arguments_as
from gold.tokens.chat import after_question
from gold.tokens.turn import probe_turn

KINDS = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array", dict: "object"}
TEXTS = ["12", "true", "None", "[1]", 'a "b" c', "it's", "x\ny", "a\\b", "é 東", "k=1, j:2", "{", "f(x)", ""]
VALUES = [*TEXTS, 0, -7, 1.5, 1e-9, True, False, [], ["a", 1], [[1], {"k": "v w"}], {"j": False, "k": "v"}]


def form(name):
    return probe_turn(family(name)).calls


def schema(name, arguments):
    properties = {key: {"type": KINDS[type(value)]} for key, value in arguments.items()}
    return {"type": "function", "function": {"name": name, "parameters": {"properties": properties}}}


@pytest.mark.parametrize("name", [name for name in TEMPLATES if "training" not in name])
def test_what_a_template_writes_is_read_back(name):
    if (turn := probe_turn(family(name))).call_arguments is None:
        pytest.skip("it writes no calls")
    chance = random.Random(0)
    for _ in range(40):
        wanted = {
            function: {f"key_{n}": chance.choice(VALUES) for n in range(chance.randrange(4))}
            for function in ["get.it-1", "other"][: chance.randint(1, 1 + bool(turn.calls.next_opening))]
        }
        calls = [tool_call(*each, number) for number, each in enumerate(wanted.items())]
        message = {"role": "assistant", "content": "", "tool_calls": calls}
        text = after_question(family(name), with_arguments_as(turn.call_arguments, message))
        assert turn.calls.parse(text, [schema(*each) for each in wanted.items()])[1] == calls, text


def tagged(*calls):
    return "".join(f"<tool_call>\n{call}\n</tool_call>" for call in calls)


GOOD = '{"name": "f", "arguments": {"a": 1}}'


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("qwen2_5", tagged('{\n  "name": "f",\n  "arguments": {\n    "a": 1\n  }\n}')),
        ("qwen2_5", tagged('{"arguments":{"a":1},"name":"f"}')),
        ("llama3_1", '{\n "name": "f",\n "parameters": {"a": 1}}'),
        ("llama3_1", '<|python_tag|>{"type": "function", "name": "f", "parameters": {"a": 1}}'),
        ("gptoss", '<|channel|>commentary to=functions.f json<|message|>{"a": 1}'),
        ("lfm2_2_5", "<|tool_call_start|>[f(a=1)]<|tool_call_end|>Now, f(a=5) is next."),
        ("olmo3_instruct", "<function_calls>f(a=1)</function_calls>\nprint(x=3)"),
        ("olmo3_instruct", "<function_calls>f( a = 1 )</function_calls>"),
        ("qwen3_coder", tagged("<function=f><parameter=a>1</parameter></function>")),
        ("gptoss", '<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"a": 1}'),
    ],
)
def test_a_call_is_read_as_models_write_it(name, text):
    assert form(name).parse(text)[1] == [tool_call("f", {"a": 1})]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("qwen2_5", tagged(GOOD.replace('"f"', '"f/g"'))),
        ("qwen2_5", tagged(GOOD.replace('"f"', '"f g"'))),
        ("qwen2_5", tagged(GOOD.replace("arguments", "banana"))),
        ("qwen2_5", tagged(GOOD.replace("1", r'"\ud83d"'))),
        ("qwen2_5", tagged('{"name": "g", "arguments": null}', GOOD)),
        ("qwen2_5", tagged("f(1)", GOOD)),
        ("qwen2_5", tagged(GOOD, "f(1)")),
        ("mistral_large_4", '[TOOL_CALLS]f g[ARGS]{"a": 1}'),
        ("olmo3_instruct", "<function_calls>f(1, 2)</function_calls>"),
        ("olmo3_instruct", "<function_calls>f(a=1+x)</function_calls>"),
        ("lfm2_v2", r"<|tool_call_start|>[f(a='\x')]"),
        ("gemma4", "<|tool_call>call:f{a:[1,2}<tool_call|>"),
        ("qwen3_coder", tagged("<function=f>\n<parameter=a>\n1\n</function>")),
        (
            "qwen3_coder",
            tagged("<function=f>\n<parameter=a>\n1\n<parameter=b>\n2\n</parameter>\n</function>"),
        ),
        ("qwen2_5", tagged(f"{GOOD}, oops")),
        ("llama3_1", "; ".join([GOOD.replace("arguments", "parameters")] * 2)),
        ("mistral_large_4", '[TOOL_CALLS]f[ARGS][TOOL_CALLS]g[ARGS]{"a": 1}'),
        ("glm4moe", "<tool_call>f(a=1)</tool_call>"),
    ],
)
def test_a_broken_call_is_not_guessed_at(name, text):
    with pytest.raises(ValueError):  # noqa: PT011
        form(name).parse(text)


@pytest.mark.parametrize("text", [r"print(\"x\")", 'print("x")'])
def test_quotes_may_be_escaped_or_not_where_the_template_escapes_none(text):
    assert form("lfm2_2_5_vl_v2").parse(f'<|tool_call_start|>[f(a="{text}")]')[1] == [
        tool_call("f", {"a": 'print("x")'})
    ]


def test_objects_side_by_side_are_all_calls():
    assert len(form("qwen2_5").parse(tagged(f"{GOOD}\n{GOOD}"))[1]) == 2


@pytest.mark.parametrize(
    ("text", "value"), [("123", "123"), ("True", "True"), ("['a']", ["a"]), ("None", None)]
)
def test_a_union_takes_only_its_own_types(text, value):
    either = {"anyOf": [{"type": "string"}, {"type": "array"}], "nullable": True}
    tools = [{"name": "f", "parameters": {"properties": {"a": either}}}]
    call = tagged(f"<function=f>\n<parameter=a>\n{text}\n</parameter>\n</function>")
    assert form("qwen3_coder").parse(call, tools)[1] == [tool_call("f", {"a": value})]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("muse_spark", " to=user<|message|>Hi."),
        ("llama3_1", '{"name": "Ann", "age": 3}'),
        ("gemma3", f"Write {GOOD} to call."),
    ],
)
def test_an_answer_that_begins_like_a_call_is_none(name, text):
    assert form(name).parse(text) is None
