"""Conversations with several assistant turns, tools and roles that a template lacks."""

import copy

import pytest
import torch

from gold import Aligner, DistillationLoss, GOLDCollator
from gold.data.tensors import unpad_prompts, unpad_turns
from support import LOSSY, NAMES, aligner, chat, encode, random_logits, spell, tokenizer

ANSWERS = ["Blue, mostly.", "12 of them, or <|end|> </s> 204", "Yes."]
MESSAGES = [turn for number, answer in enumerate(ANSWERS) for turn in chat(f"Q{number}?", answer)["messages"]]
CALL = {
    "id": "a1b2c3d4e",
    "type": "function",
    "function": {"name": "weather", "arguments": '{"city": "Oslo"}'},
}
WITH_TOOLS = {
    "messages": [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Is it cold?"},
        {"role": "assistant", "content": None, "tool_calls": [CALL]},
        {"role": "tool", "content": "minus nine", "tool_call_id": CALL["id"]},
        {"role": "assistant", "content": "Very."},
    ],
    "tools": [{"type": "function", "function": {"name": "weather", "description": "", "parameters": {}}}],
}
EXACT = [name for name in NAMES if name not in LOSSY]


def supervised(pair, batch, side):
    vocabulary = (pair.student, pair.teacher)[side]
    (turns,) = unpad_turns(batch, ("", "teacher_")[side])
    return [spell(vocabulary, turn.completion).decode().removeprefix(" ") for turn in turns]


@pytest.mark.parametrize("name", EXACT)
def test_every_assistant_turn_is_supervised_with_its_stop(name):
    pair = aligner(name, "bytes")
    batch = GOLDCollator(pair)([{"messages": MESSAGES}])
    assert supervised(pair, batch, 0) == supervised(pair, batch, 1) == ANSWERS
    assert {turn.completion[-1] for turn in unpad_turns(batch, "")[0]} == {pair.student.stop_ids[0]}
    alone = [DistillationLoss(pair).count(GOLDCollator(pair)([chat("Q", answer)])) for answer in ANSWERS]
    assert DistillationLoss(pair).count(batch).tolist() == sum(alone).tolist()


@pytest.mark.parametrize("name", [name for name in EXACT if tokenizer(name).chat_template])
def test_the_ids_are_those_of_the_template(name):
    messages = [*MESSAGES[:2], *MESSAGES[4:], *MESSAGES[:2]]
    ids = GOLDCollator(aligner(name, "bytes"))([{"messages": messages}])["input_ids"][0].tolist()
    assert ids == tokenizer(name).apply_chat_template(messages, return_dict=False)[: len(ids)]


@pytest.mark.parametrize("name", EXACT)
@pytest.mark.parametrize("last", [3, 5])
def test_tool_calls_are_supervised_and_other_roles_are_not(name, last):
    pair = aligner(name, "bytes")
    batch = GOLDCollator(pair)([{**WITH_TOOLS, "messages": WITH_TOOLS["messages"][:last]}])
    for side in (0, 1):
        call, *answers = supervised(pair, batch, side)
        assert ('"name": "weather"' in call, '{"city": "Oslo"}' in call) == (True, True)
        assert answers == ["Very."][: last - 3]
    read = spell(pair.student, batch["input_ids"][0].tolist())
    assert b"Be brief." in read
    assert (b"minus nine" in read) == (last == 5)
    assert DistillationLoss(pair)(*random_logits(pair, batch, dtype=torch.float32), batch).isfinite()


@pytest.mark.parametrize("teacher", ["bytes", "smollm2"])
def test_only_the_text_that_both_templates_write_is_paired(teacher):
    forgetful = copy.deepcopy(tokenizer(teacher))
    forgetful.chat_template = (
        "{% for m in messages %}{{ m.role }}:\n{{ m.content.split('</think>')[-1] | trim }}{{ eos_token }}"
        "{% endfor %}{% if add_generation_prompt %}assistant:\n{% endif %}"
    )
    pair = Aligner(tokenizer("bytes"), forgetful)
    row = {"messages": [*chat("Q", "<think>hmm</think>\nThe answer")["messages"], *MESSAGES[4:]]}
    batch = GOLDCollator(pair)([row])
    assert supervised(pair, batch, 0) == ["<think>hmm</think>\nThe answer", "Yes."]
    assert supervised(pair, batch, 1) == ["The answer", "Yes."]
    shared = GOLDCollator(pair)([{"messages": [*chat("Q", "The answer")["messages"], *MESSAGES[4:]]}])
    loss = DistillationLoss(pair)
    assert loss.count(batch)[0] == loss.count(shared)[0]
    assert loss.count(batch)[1] > loss.count(shared)[1]


def test_an_answer_is_not_paired_with_its_draft_in_the_other_models_reasoning():
    pair, answer = aligner("bytes", "bytes"), "Paris is the capital of France."
    ours, theirs = (
        encode("bytes", f"<think>Which is the capital of France. Hm</think>{answer}"),
        encode("bytes", answer),
    )
    assert pair.align([ours], [theirs]).groups(0)[0][0] == len(ours) - len(theirs)


def test_a_turn_with_a_weight_of_zero_is_only_read():
    pair = aligner("bytes", "pieces")
    messages = [MESSAGES[0], {**MESSAGES[1], "weight": 0}, *MESSAGES[2:]]
    assert supervised(pair, GOLDCollator(pair)([{"messages": messages}]), 0) == ANSWERS[1:]


def test_a_role_that_a_template_would_drop_is_an_error():
    picky = copy.deepcopy(tokenizer("bytes"))
    picky.chat_template = picky.chat_template.replace("in messages", "in messages if m.role != 'critic'")
    with pytest.raises(ValueError, match="leaves out turns with the role 'critic'"):
        GOLDCollator(Aligner(picky, tokenizer("bytes")))(
            [{"messages": [{"role": "critic", "content": "No"}, *MESSAGES]}]
        )


def test_completion_only_loss_leaves_out_the_turns_of_the_prompt():
    pair = aligner("bytes", "pieces")
    row = {"prompt": MESSAGES[:3], "completion": MESSAGES[3:]}
    assert supervised(pair, GOLDCollator(pair)([row]), 0) == ANSWERS
    assert supervised(pair, GOLDCollator(pair, completion_only_loss=True)([row]), 0) == ANSWERS[1:]


def test_sampling_replaces_the_last_turn_and_leaves_other_rows_whole():
    pair = aligner("bytes", "pieces")
    collator = GOLDCollator(pair)
    batch = collator([{"messages": MESSAGES}] * 2)
    filled = collator.with_completions(batch, [encode("bytes", "No"), None])
    sampled, kept = unpad_turns(filled, "")
    assert sampled == [(unpad_prompts(batch, "")[0], encode("bytes", "No"))]
    assert kept == unpad_turns(batch, "")[1]


@pytest.mark.parametrize("mode", ["keep_start", "keep_end"])
def test_truncation_at_any_length_keeps_the_sides_on_the_same_text(mode):
    pair = aligner("bytes", "pieces")
    for limit in range(4, 130):
        collator = GOLDCollator(pair, max_length=limit, max_completion_length=2, truncation_mode=mode)
        batch = collator([{"messages": MESSAGES}])
        assert supervised(pair, batch, 0) == supervised(pair, batch, 1)
        texts = "".join(supervised(pair, batch, 0))
        assert texts or limit < 6
        assert getattr("".join(ANSWERS), "startswith" if mode == "keep_start" else "endswith")(texts)
        for prefix in ("", "teacher_"):
            assert batch[f"{prefix}input_ids"].shape[1] <= limit
            assert batch[f"{prefix}labels"][0, 0] == -100
    assert (texts, batch["truncated"].item()) == ("".join(ANSWERS), False)
