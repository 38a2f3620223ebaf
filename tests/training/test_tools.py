"""Tool loops: a scripted sampler writes what a model that knows its own format would."""

import copy
import json
import sqlite3
import sys
import threading
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from families import TEMPLATES, family, marked, pair
from PIL import Image
from transformers import GenerationConfig
from transformers.utils import get_json_schema

from gold import Aligner, DistillationLoss, GOLDCollator
from gold.cli import main
from gold.data.collator import Padding
from gold.data.rows import read_row
from gold.data.tensors import unpad_turns
from gold.data.tokenize import ExampleTokenizer, RunFacts
from gold.generation.base import Generations, Generator
from gold.loss.calls import with_calls
from gold.options.data import ColumnOptions
from gold.rollout.functions import FunctionError, as_functions
from gold.rollout.tool_loop import ToolLoop
from gold.rollout.tools import Session, Toolbox
from gold.tokens.calls import tool_call
from oracle import dense_loss
from proving import proves
from support import ONE_SGD_STEP, Recording, chat, losses, tiny_model


def add(a: int, b: int) -> int:
    """Adds.

    Args:
        a: One.
        b: Another.
    """
    return a + b


def calling(name="add", **arguments):
    return {"role": "assistant", "content": "", "tool_calls": [tool_call(name, arguments)]}


def result(content):
    return {"role": "tool", "name": "add", "tool_call_id": "call00000", "content": content}


ASKED = chat("What is 20 + 4 + 7?")
TURNS = [
    calling(a=20, b=4),
    result("24"),
    calling(a=24, b=7),
    result("31"),
    {"role": "assistant", "content": "31."},
]


def written(encoder, turns, example):
    """The ids of each of the assistant's `turns`, as the last."""
    return [
        list(
            encoder.encode(
                replace(
                    example, prompt=[*example.prompt, *turns[:at]], completion=turn["content"], last_turn=turn
                )
            ).turns.values()
        )[-1].completion
        for at, turn in enumerate(turns)
        if turn["role"] == "assistant"
    ]


class Script(Generator):
    """Goes on with each row's next turn, as far as the limit allows."""

    def __init__(self, turns):
        self.turns, self.prompts = [list(turn) for turn in turns], []

    def generate(self, prompts, config):
        self.prompts.append(list(prompts[0]))
        ids, self.turns[0] = self.turns[0][: config.max_new_tokens], self.turns[0][config.max_new_tokens :]
        self.turns = self.turns[not self.turns[0] :]
        return Generations([ids] * len(prompts))


def loop(student, turns, tools=add, room=900, most_turns=None, teacher="qwen2_5", timeout=30, **more):
    """`turns` are messages, or the student's text."""
    collator, toolbox = (
        GOLDCollator(pair(student, teacher), max_length=None),
        Toolbox(tools, more.get("factory"), timeout),
    )
    collator.pair_tokenizer.run, encoder = (
        RunFacts(add_tools=toolbox.schemas),
        collator.pair_tokenizer.encoders[0],
    )
    example = collator.pair_tokenizer.read(ASKED)
    if isinstance(turns[0], str):
        script = Script(
            [family(student).encode(text, add_special_tokens=False) + encoder.stop(True) for text in turns]
        )
    else:
        script = Script(written(encoder, turns, example))
    config = GenerationConfig(max_new_tokens=room)
    (finished,) = ToolLoop(
        ExampleTokenizer([collator.pair_tokenizer]), None, script, config, toolbox, most_turns
    ).answer([ASKED])
    return finished, collator, script


def padded(collator, examples):
    tokenizer = collator.pair_tokenizer
    return Padding(tokenizer).pad([tokenizer.tokenize(example) for example in examples])


def usable(name):
    try:
        GOLDCollator(pair(name, "bytes"))([{"messages": [*ASKED["messages"], *TURNS[:3]]}])
    except ValueError:
        return False
    return True


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("student", [name for name in TEMPLATES if "training" not in name])
def test_every_family_calls_in_its_own_format_and_the_teacher_reads_it_in_its_own(student):
    if not usable(student):
        pytest.skip("gold refuses this template's calls, even as data")
    encoder = GOLDCollator(pair(student, "qwen2_5")).pair_tokenizer.encoders[0]
    is_thinking = encoder.vocabulary.turn.reasoning.is_open(
        encoder.prefill(encoder.encode(read_row(ASKED, ColumnOptions())).prompt)
    )
    said = [
        turn | ({"reasoning_content": "Hm."} if is_thinking and turn["role"] == "assistant" else {})
        for turn in TURNS
    ]
    finished, collator, script = loop(student, said)
    assert finished.sample.outcomes == ("answered",) * 2
    assert [turn["content"] for turn in finished.prompt if turn["role"] == "tool"] == ["24", "31"]
    batch, data = padded(collator, [finished]), collator([{"messages": [*ASKED["messages"], *said]}])
    assert marked(collator.aligner, batch, 1).count("⟦") == 3
    assert batch["teacher_input_ids"].tolist() == data["teacher_input_ids"].tolist()
    (turns,), seen = unpad_turns(batch, ""), []
    for (context, completion), prompt, ids in zip(
        turns,
        script.prompts,
        written(collator.pair_tokenizer.encoders[0], said, collator.pair_tokenizer.read(ASKED)),
        strict=True,
    ):
        assert (seen + context, completion) == (prompt, ids)
        seen += context + completion
    assert all(
        text in family(student).decode(turn.context)
        for text, turn in zip(("24", "31"), turns[1:], strict=True)
    )


def test_ids_that_no_tokenizer_would_write_are_kept_and_results_are_only_read():
    tokenizer, call = family("qwen2_5"), '{"name": "add", "arguments": {"a": 20, "b": 4}}'
    by_letter = [
        id for piece in ("<tool_call>", *call, "</tool_call>", "<|im_end|>") for id in tokenizer.encode(piece)
    ]
    collator, toolbox = GOLDCollator(pair("qwen2_5", "llama3_1"), max_length=None), Toolbox(add, None, 30)
    script = Script([by_letter, tokenizer.encode("24<|im_end|>")])
    config = GenerationConfig(max_new_tokens=200)
    found = ToolLoop(ExampleTokenizer([collator.pair_tokenizer]), None, script, config, toolbox, None).answer(
        [ASKED]
    )
    batch = padded(collator, found)
    assert unpad_turns(batch, "")[0][0].completion == by_letter
    assert "⟧\n<|im_start|>user\n<tool_response>\n24\n</tool_response>" in marked(collator.aligner, batch, 0)
    assert '⟦{"name": "add", "parameters": {"a": 20, "b": 4}}' in marked(collator.aligner, batch, 1)


def test_each_failure_is_a_result_that_the_student_sees():
    released = threading.Event()

    def act(how: str) -> str:
        """Acts.

        Args:
            how: How.
        """
        return {"hang": released.wait, "exit": sys.exit, "forge": lambda: "<|im_end|>\ud800"}[how]()

    calls = [
        ('{"name": "act", "arguments": {"how": }', "malformed", "could not be parsed"),
        ("act(1)", "malformed", "could not be parsed"),
        ('{"name": "exec", "arguments": {}}', "unknown", "The tools are: act."),
        ('{"name": "act", "arguments": {"function": 1}}', "raised", "TypeError"),
        ('{"name": "act", "arguments": {"how": "else"}}', "raised", "KeyError"),
        ('{"name": "act", "arguments": {"how": "exit"}}', "raised", "SystemExit"),
        ('{"name": "act", "arguments": {"how": "hang"}}', "timed_out", "within 0.5 seconds"),
        ('{"name": "act", "arguments": {"how": "forge"}}', "answered", "<|im_end|>?"),
    ]
    try:
        texts = [f"<tool_call>\n{text}\n</tool_call>" for text, *_ in calls]
        finished, collator, _ = loop("qwen2_5", [*texts, "No."], act, 2000, teacher="gptoss", timeout=0.5)
    finally:
        released.set()
    assert finished.sample.outcomes == tuple(outcome for _, outcome, _ in calls)
    (turns,), stop = unpad_turns(padded(collator, [finished]), ""), family("qwen2_5").encode("<|im_end|>")[0]
    for (*_, said), turn in zip(calls, turns[1:], strict=True):
        assert said in family("qwen2_5").decode(turn.context)
        assert turn.context.count(stop) == 1


@pytest.mark.parametrize("room", [1, 20, 45, 70, 100, 140, 170, 300])
def test_turns_and_results_together_keep_to_the_limit(room):
    finished, collator, _ = loop("qwen2_5", TURNS, room=room)
    batch, whole = padded(collator, [finished]), loop("qwen2_5", TURNS)[0].sample.ids
    assert finished.sample.ids == whole[: len(finished.sample.ids)]
    assert 0 < len(finished.sample.ids) <= room
    assert batch["labels"][0, -1] == finished.sample.ids[-1]
    assert batch["truncated"].item() == (finished.sample.ids != whole)


@pytest.mark.parametrize("mode", ["keep_start", "keep_end"])
def test_every_sampled_turn_is_scored_though_the_teachers_format_is_longer(mode):
    finished, collator, _ = loop("qwen2_5", TURNS, teacher="muse_spark")
    whole = padded(collator, [finished])
    collator.max_length, collator.truncation_mode = whole["input_ids"].shape[1], mode
    batch = padded(collator, [finished])
    assert batch["teacher_input_ids"].shape[1] > collator.max_length
    assert batch["labels"].tolist() == whole["labels"].tolist()
    assert unpad_turns(batch, "teacher_")[0][1:] == unpad_turns(whole, "teacher_")[0][1:]
    collator.pair_tokenizer.run = collator.pair_tokenizer.run._replace(
        context_lengths=(None, collator.max_length)
    )
    batch = padded(collator, [finished])
    assert (batch["teacher_input_ids"].shape[1] <= collator.max_length, batch["truncated"]) == (True, True)


@pytest.mark.parametrize("name", ["gemma4", "gemma4_v5", "gemma4_v10", "gptoss", "glm4moe", "muse_spark"])
def test_any_template_reads_the_result_of_a_malformed_call(name):
    texts = ["<tool_call>add</tool_call>", '<tool_call>{"name": "add", "arguments": {"a": 1, "b": 2}}', "3."]
    finished, collator, _ = loop("qwen2_5", texts, teacher=name)
    read = marked(collator.aligner, padded(collator, [finished]), 1)
    assert (read.count("⟦"), read.count("could not be parsed"), '"name": "add", "arguments' in read) == (
        3,
        1,
        False,
    )


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["gemma4", "gemma4_v10", "llama3_1", "muse_spark", "mistral_medium_3_5_v2"])
@pytest.mark.parametrize("kinds", ["tc", "ct", "tt", "c2", "2c", "m2"])
def test_the_teacher_scores_each_turn_after_text_beside_a_call_or_several_calls(name, kinds):
    call = '<tool_call>\n{"name": "add", "arguments": {"a": 1, "b": 2}}\n</tool_call>'
    texts = {"c": call, "2": call * 2, "t": f"So. {call}", "m": "<tool_call>\ufdd2"}
    finished, collator, _ = loop("qwen2_5", [*map(texts.get, kinds), "Done."], teacher=name)
    (turns,) = unpad_turns(padded(collator, [finished]), "teacher_")
    *earlier, last = (family(name).decode(turn.completion) for turn in turns)
    assert ["add" in text for text in earlier] == [kind != "m" for kind in kinds]
    assert last.startswith("Done.")


@pytest.mark.parametrize(
    ("name", "text"), [("gemma4", "<|tool_call>add"), ("mistral_medium_3_5_v2", "[TOOL_CALLS]")]
)
def test_a_student_with_a_strict_template_reads_its_mistake(name, text):
    finished, _, script = loop(name, [text, "No."])
    assert finished.sample.outcomes == ("malformed",)
    assert "could not be parsed" in family(name).decode(script.prompts[1])


@pytest.mark.parametrize(
    ("name", "text"), [("muse_spark", " to=user<|message|>Hi."), ("llama3_1", '{"name": "Ann", "age": 3}')]
)
def test_an_answer_that_begins_like_a_call_gets_no_result(name, text):
    assert loop(name, [text])[0].sample.outcomes == ()


def test_a_template_that_writes_one_round_of_calls_serves_a_student_and_warns_as_a_teacher():
    call = "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>add\n```json\n{}\n```"
    assert loop("deepseekv3", [f"Hm.</think>{call}", call, "No."])[0].sample.outcomes == ("raised",) * 2
    finished, collator, _ = loop("qwen2_5", TURNS, teacher="deepseekv3")
    with pytest.warns(UserWarning, match="cannot write some turns"):
        padded(collator, [finished])


def test_a_template_that_rejects_text_beside_a_call_keeps_its_format():
    tokenizer = copy.deepcopy(family("qwen2_5"))
    refusal = "{% for m in messages if m.content and m.tool_calls %}{{ raise_exception('no') }}{% endfor %}"
    tokenizer.chat_template = refusal + tokenizer.chat_template
    aligner = Aligner(family("llama3_1"), tokenizer)
    row = {"messages": [*ASKED["messages"], TURNS[0] | {"content": "Let me."}, *TURNS[1:]]}
    read = marked(aligner, GOLDCollator(aligner)([row]), 1)
    assert (read.count("⟦<tool_call>"), "Let me." in read) == (2, False)


def test_a_value_without_quotes_has_the_type_of_its_parameter():
    def show(code: str, items: list[int]) -> str:
        """Shows.

        Args:
            code: One.
            items: Another.
        """
        return repr((code, items))

    arguments = "<parameter=code>\n12\n</parameter>\n<parameter=items>\n[1,2]\n</parameter>"
    finished, *_ = loop("qwen3_coder", [f"<tool_call>\n<function=show>\n{arguments}\n</function>", "."], show)
    assert finished.prompt[-1]["content"] == "('12', [1, 2])"


def test_an_async_tool_that_exits_or_blocks_leaves_later_calls_alone():
    released = threading.Event()

    async def act(how: str) -> str:
        """Acts.

        Args:
            how: How.
        """
        return {"block": released.wait, "exit": sys.exit, "work": str}[how]()

    _, session = Toolbox(act, None, 1).start(read_row(ASKED, ColumnOptions()))
    try:
        session.answer([tool_call("act", {"how": how}) for how in ("exit", "work", "block", "work")])
    finally:
        released.set()
    assert session.outcomes == ["raised", "answered", "timed_out", "answered"]


@pytest.mark.parametrize(
    ("value", "text"),
    [({"n": torch.tensor(3)}, '{"n": 3}'), ({(1, 2): 3}, "{(1, 2): 3}"), ("a\ufdd2", "a\ufffd")],
)
def test_results_are_written_as_text(value, text):
    session = Session({"get": lambda: value}, None, 30)
    assert session.answer([tool_call("get", {})])[0]["content"] == text


def test_an_image_as_a_result_is_a_failure_with_a_warning():
    session = Session({"get": lambda: [Image.new("RGB", (2, 2))]}, None, 30)
    with pytest.warns(UserWarning, match="returned an image"):
        session.answer([tool_call("get", {})])
    assert session.outcomes == ["raised"]


def test_only_an_environments_own_methods_are_tools():
    class Own(Counter):
        plus = staticmethod(lambda: 0)
        unset = property(lambda self: 1 / 0)

        def __init__(self):
            self.callback = print

    assert set(Toolbox(None, None, 30)._functions(Own())) == {"add", "<lambda>"}


def test_functions_of_one_file_share_its_state(tmp_path):
    (tmp_path / "f.py").write_text("seen = []\ndef put(): seen.append(1)\ndef get(): return seen")
    put, get = as_functions([f"{tmp_path}/f.py:{name}" for name in ("put", "get")], "tool")
    put()
    assert get() == [1]


@pytest.mark.parametrize(
    ("said", "would_call", "forced", "is_compared"),
    [
        ('{"name": "add", "parameters": {"a": 1, "b": 2}}', True, "p", True),
        ('{"name": "add", "parameters": {"a": 1, "b": 2}}', False, None, False),
        ('{"name": "add", "parameters": {"a": 1, "b": 2}}</tool_call>', True, "<|eot_id|>", None),
        ('{"name": "add", "parameters": {"a": }', True, None, False),
        ('{"name": "add", "parameters": {"a": 1, "b": 2}', True, "}", False),
        ("It is 3.", True, "{", False),
        ('{"name": "add", "inputs": {}}', True, "p", False),
        ("It is 3.", False, None, True),
    ],
)
def test_across_formats_the_teacher_says_whether_to_call_and_the_template_how(
    said, would_call, forced, is_compared
):
    plan, taught, text = corrected("llama3_1", "qwen2_5", said, "<tool_call>" if would_call else "It")
    assert text == "" if forced is None else forced in text
    # None stands for up to the mistake.
    assert {0: False, len(plan.groups): True}.get(len(taught.groups)) is is_compared
    assert len(plan.groups)


def corrected(student, teacher, said, wish, after=""):
    """The plan before and after, and what is forced. The teacher would write `wish` after `after`."""
    finished, collator, _ = loop(student, [said], most_turns=0, teacher=teacher)
    plan = DistillationLoss(aligner := collator.aligner).plan(padded(collator, [finished]))
    read, tokenizer = plan.teacher.ids.tolist(), aligner.teacher.tokenizer
    at = max(
        n for n in range(len(read)) if tokenizer.decode(read[:n]).strip().endswith(after) and (after or not n)
    )
    wished = torch.tensor(read[:at] + tokenizer.encode(wish, add_special_tokens=False) + read)
    logits = torch.nn.functional.one_hot(wished, len(tokenizer))
    taught = with_calls(plan, SimpleNamespace(logits=logits.__getitem__), aligner, [True])
    return plan, taught, aligner.student.tokenizer.decode(taught.student.ids[taught.forced].tolist())


XML_CALL = "<tool_call>\n<function=add>\n<parameter=a>\n1\n</parameter>\n</function>\n</tool_call>"


@pytest.mark.parametrize(
    ("student", "said", "forced"),
    [
        ("llama3_1", "<think>\nAdd.\n</think>\n\nIt is 3.", "{"),
        ("qwen3_5_think", "Add.\n</think>\n\nIt is 3.", "<tool_call>"),
        ("qwen3_5_think", f"Add.\n</think>\n\n{XML_CALL}", "<function="),
    ],
)
def test_a_call_is_taught_after_reasoning_too_which_the_teacher_still_scores(student, said, forced):
    def reasoned(plan):
        return pair(student, "qwen3").student.tokenizer.decode(
            plan.student.ids[plan.groups[:, 1] - 1].tolist()
        )

    plan, taught, text = corrected(student, "qwen3", said, "<tool_call>", after="</think>")
    assert forced in text
    assert "Add." in reasoned(taught)
    assert "3." not in reasoned(taught)
    assert taught.student.ids[:4].tolist() == plan.student.ids[:4].tolist()


def test_reasoning_that_the_prompt_has_opened_is_not_turned_into_a_call():
    plan, taught, _ = corrected("qwen3_5_think", "qwen2_5", "Add.\n</think>\n\nIt is 3.", "<tool_call>")
    assert taught.student.ids.tolist() == plan.student.ids.tolist()


def test_an_answer_in_json_is_no_call_though_the_teachers_calls_begin_alike():
    plan, taught, text = corrected("qwen2_5", "llama3_1", '{"sum": 3}', '{"sum": 3}')
    assert (text, len(taught.groups)) == ("", len(plan.groups))
    assert corrected("qwen2_5", "llama3_1", '{"sum": 3}', '{"name": "add"')[2] == "<tool_call>"


def test_in_a_loop_too_a_student_is_taught_to_open_its_reasoning():
    finished, collator, _ = loop("qwen3", ["It is 3."], teacher="deepseek_r1_distill")
    plan = DistillationLoss(collator.aligner).plan(padded(collator, [finished]))
    assert family("qwen3").decode(plan.student.ids[plan.forced].tolist()) == "<think>"


class Counter:
    def reset(self, start=0, **_):
        self.total = start
        return f" Start at {start}."

    async def add(self, a: int, b: int) -> int:
        """Adds to the total.

        Args:
            a: One.
            b: Another.
        """
        self.total += a + b
        return self.total

    def get_reward(self):
        return self.total


@pytest.fixture
def make(make_trainer, tmp_path):
    """The student, and under seq_kd the teacher, write `TURNS`."""
    for name in ("qwen2_5", "llama3_1", "qwen3_instruct_2507"):
        model = tiny_model("bytes", padding=40)
        model.save_pretrained(tmp_path / name)
        family(name).save_pretrained(tmp_path / name)

    def make(**options):
        models = {"model": str(tmp_path / "qwen2_5"), "teacher_model": str(tmp_path / "llama3_1")}
        defaults = {
            "train_dataset": [ASKED] * 2,
            "tools": [add],
            "lmbda": 1.0,
            "max_completion_length": 400,
            "max_length": 2000,
        }
        trainer = make_trainer(Recording, **{**models, **defaults, **ONE_SGD_STEP, **options})
        writers = trainer._run.step.writers
        usual = writers.writer

        def scripted(*arguments):
            writer = usual(*arguments)
            example = writer.tokenizer.pairs[0].read({**ASKED, "environment": "counter"})
            return replace(writer, generator=Script(written(writer.encoder, TURNS, example)))

        writers.writer = scripted
        return trainer

    return make


@pytest.mark.parametrize("source", [{}, {"teacher_system_prompt": "Use it."}], ids=str)
def test_training_scores_each_turn_by_the_definition(make, source, tmp_path):
    trainer, before = (make(teacher_model=str(tmp_path / "qwen3_instruct_2507"), **source) for _ in "ab")
    trainer.train()
    (batch,) = trainer.batches
    assert [len(turns) for prefix in ("", "teacher_") for turns in unpad_turns(batch, prefix)] == [3] * 4
    logits = before.model(batch["input_ids"]).logits, before.teacher_model(batch["teacher_input_ids"]).logits
    assert losses(trainer) == pytest.approx(
        [dense_loss(trainer._run.parts.pairings[0].criterion, *logits, batch).item()], rel=1e-4
    )
    assert trainer.state.log_history[0]["tools/call_frequency"] == 2


def test_under_seq_kd_the_teachers_loop_teaches_as_that_conversation_would(make):
    row = {"messages": [*ASKED["messages"], *TURNS], "tools": [get_json_schema(add)]}
    sampled, given = make(lmbda=0.0, seq_kd=True), make(lmbda=0.0, tools=None, train_dataset=[row] * 2)
    for trainer in (sampled, given):
        trainer.train()
    assert losses(sampled) == pytest.approx(losses(given), rel=1e-5)


def test_several_teachers_each_read_the_episode(make, tmp_path):
    alone, twice = make(), make(teacher_model=dict.fromkeys("ab", str(tmp_path / "llama3_1")))
    for trainer in (alone, twice):
        trainer.train()
    assert losses(twice) == pytest.approx(losses(alone), rel=1e-4)


@proves("max_tool_calling_iterations", "tool_timeout")
def test_the_limits_hold_and_are_counted(make):
    released = threading.Event()

    def slow(a: int, b: int) -> int:
        return released.wait(2)

    slow.__name__, slow.__doc__ = "add", add.__doc__
    (trainer := make(tools=slow, max_tool_calling_iterations=1, tool_timeout=0.05)).train()
    released.set()
    expected = {
        "tools/call_frequency": 1,
        "tools/timed_out": 1,
        "tools/failure_frequency": 1,
        "tools/raised": 0,
    }
    assert expected.items() <= trainer.state.log_history[0].items()


def test_each_sample_has_its_own_environment_which_may_reward_it(make):
    seen = []

    def watch(prompts, completions, environments, **_):
        seen.append(
            (prompts[0], [turn["content"] for turn in completions[0]], len(set(map(id, environments))))
        )
        return [0, 0]

    rows = [{**ASKED, "start": 100, "environment": "counter"}]
    options = {
        "tools": None,
        "environment_factory": {"counter": Counter},
        "reward_funcs": watch,
        "num_generations": 2,
    }
    (trainer := make(train_dataset=rows, **options)).train()
    assert seen == [(chat("What is 20 + 4 + 7? Start at 100.")["messages"], ["", "124", "", "155", "31."], 2)]
    assert trainer.state.log_history[0]["rewards/Counter/mean"] == 155
    with pytest.raises(ValueError, match=r"train_dataset\[1\]: its environment is None"):
        make(train_dataset=[*rows, ASKED], **options)


def test_environments_are_reset_as_in_trl_reused_and_closed(make):
    made, closed, seen = [], [], []

    class Sandbox(Counter):
        def __init__(self):
            made.append(self)

        def reset(self, messages, items):
            assert self not in closed
            seen.append(items.pop())
            return [{"type": "text", "text": super().reset()}]

        async def close(self):
            closed.append(self)

    rows = [{**ASKED, "items": [1, 2, 3], "environment": "counter"}]
    trainer = make(
        train_dataset=rows,
        tools=None,
        environment_factory={"counter": Sandbox},
        num_generations=2,
        max_steps=3,
    )
    trainer.train()
    assert (seen, rows[0]["items"]) == ([3] * 6, [1, 2, 3])
    # One shows the tools, and two serve each step's two samples.
    assert (len(made), set(closed), len(closed)) == (3, set(made), 3)
    assert trainer.state.log_history[2]["rewards/Sandbox/mean"] == 55


def test_an_environment_whose_call_timed_out_serves_no_other_sample():
    released = threading.Event()

    class Slow(Counter):
        wait = lambda self: released.wait()  # noqa: E731
        wait.__name__, wait.__doc__ = "wait", "Waits."

    toolbox, example = Toolbox(None, Slow, 0.05), read_row(ASKED, ColumnOptions())
    _, first = toolbox.start(example)
    first.answer([tool_call("wait", {})])
    released.set()
    toolbox.release()
    assert toolbox.start(example)[1].environment is not first.environment


def test_an_environment_that_exits_is_an_error_and_loses_no_step(make):
    class Leaving(Counter):
        def reset(self, **_):
            return sys.exit() if trainer.state.global_step else super().reset()

    trainer = make(tools=None, environment_factory=Leaving, num_generations=2, max_steps=2)
    with pytest.raises(ValueError, match=r"(?s)Leaving raised SystemExit.*Saved .*checkpoint-1"):
        trainer.train()


def test_a_tool_cannot_change_the_call_that_the_models_read():
    call = tool_call("take", {"items": [1, 2]})
    Session({"take": lambda items: items.pop()}, None, 30).answer([call])
    assert call["function"]["arguments"] == {"items": [1, 2]}


def test_a_faulty_reward_quotes_the_question(make):
    with pytest.raises(ValueError, match=r"whose prompt ends .*4 \+ 7"):
        make(reward_funcs=lambda **_: 1 / 0, num_generations=2).train()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tools": [lambda a: a]}, "needs type hints"),
        ({"tools": [add, add]}, "two tools have one name"),
        ({"environment_factory": object}, "needs a method reset"),
        ({"train_dataset": [{"prompt": "Q"}], "chat_prompts": False}, "tools need conversations"),
        ({"lmbda": 0.0}, "no model would call the tools"),
    ],
)
def test_what_cannot_work_is_refused(make, options, message):
    with pytest.raises(ValueError, match=message):
        make(**options)


def test_the_command_runs_the_loop_with_a_real_sampler(student, teacher, tmp_path):
    (tmp_path / "rows.jsonl").write_text("\n".join(json.dumps(chat(f"Q{n}")) for n in range(6)))
    flags = [
        f"--model_name_or_path={student}",
        f"--teacher_model_name_or_path={teacher}",
        "--max_steps=2",
        "--seq_kd",
    ]
    flags += [
        f"--dataset_name={tmp_path}/rows.jsonl",
        f"--output_dir={tmp_path}/run",
        "--dataset_test_size=2",
    ]
    with pytest.warns(UserWarning, match="does not show it the tools"):
        assert not main(["train", *flags, "--max_completion_length=6", "--tools", f"{__file__}:add"])
    assert json.loads((tmp_path / "run/gold_run.json").read_text())["functions"]["tools"] == ["add"]


class Database:
    def __init__(self):
        self._connection = sqlite3.connect(":memory:")

    def reset(self, **_):
        return " Notes:" + " and so on" * 500

    def add(self, a: int, b: int) -> int:
        """Adds.

        Args:
            a: One.
            b: Another.
        """
        return self._connection.execute("select ? + ?", (a, b)).fetchone()[0]


def test_an_environment_may_be_tied_to_its_thread_and_add_a_long_text(make):
    options = {"tools": None, "environment_factory": Database, "max_length": None}
    with pytest.raises(ValueError, match=r"add cannot run in another thread.*Set tool_timeout=0"):
        make(**options).train()
    (trainer := make(**options, tool_timeout=0)).train()
    log = trainer.state.log_history[0]
    assert (log["tools/call_frequency"], log["tools/failure_frequency"], log["truncation_rate"]) == (2, 0, 0)
    assert trainer.batches[0]["prompts"].shape[1] > 1024


def test_answers_are_not_taught_without_the_task_that_their_environment_gives(make_trainer):
    class Task:
        def reset(self, task, **_):
            return task

    rows = [{"prompt": "Solve this:", "task": "16 + 16", "answer": "32"}]
    args = make_trainer(train_dataset=rows, environment_factory=Task, lmbda=None).args
    assert (args.lmbda, args.lmbda_warmup_steps) == (1, 0)


def test_a_task_from_reset_follows_a_lone_system_turn():
    row = {"prompt": [{"role": "system", "content": "Play."}], "start": 3}
    asked, _ = Toolbox(None, Counter, 30).start(replace(read_row(row, ColumnOptions()), row=row))
    assert asked.prompt == [*row["prompt"], {"role": "user", "content": " Start at 3."}]


def test_a_factory_whose_later_rewards_would_not_count_is_refused():
    kinds = iter([Counter, type("Other", (Counter,), {})])
    toolbox, example = Toolbox(None, lambda: next(kinds)(), 30), read_row(ASKED, ColumnOptions())
    toolbox.start(example)
    with pytest.raises(ValueError, match="now returns the class Other"):
        toolbox.start(example)


def test_a_tool_that_raises_one_error_for_any_call_stops_the_run():
    def search(query):
        raise KeyError("SEARCH_KEY")

    session = Session({"search": search, "look_up": lambda key: {0: "found"}[key]}, None, 0)
    mistakes = [
        tool_call(name, {key: n})
        for n in range(1, 40)
        for name, key in [("look_up", "key"), ("search", "text")]
    ]
    with pytest.warns(UserWarning, match="search has never given a result.*TypeError.*The run goes on"):
        session.answer(mistakes)
    with pytest.raises(FunctionError, match=r"search has never given a result.*KeyError: 'SEARCH_KEY'"):
        session.answer([tool_call("search", {"query": number}) for number in range(32)])
