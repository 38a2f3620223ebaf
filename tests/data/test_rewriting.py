"""A saved template writes the turns that it has no place for as gold wrote them in training."""

import copy
import json
import random

import pytest
from families import TEMPLATES, family, marked
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoProcessor, AutoTokenizer, pipeline
from vision_models import picture, save_vision_model

from gold import Aligner, GOLDCollator, save_student
from gold.cli import main
from gold.data.rewriting import rewriting_in_jinja
from gold.data.template import Template
from gold.tokens.calls import tool_call
from gold.tokens.chat import needs_parts, render
from support import chat, tokenizer

SYSTEM = {"role": "system", "content": "Be brief."}
ASKED, ANSWERED = chat("When is high tide?", "At noon.")["messages"]
CALLED = {"role": "assistant", "content": "", "tool_calls": [tool_call("tide", {"port": "Tromsø <'a'>"})]}
RESULT = {"role": "tool", "content": "twelve", "name": "tide", "tool_call_id": "call00000"}
WITH_TOOLS = [ASKED, CALLED, RESULT, ANSWERED]
CALL_AS_TEXT = '{"name": "tide", "arguments": {"port": "Tromsø <\'a\'>"}}'


def with_rewriting(original):
    saved = copy.copy(original)
    head = rewriting_in_jinja(Template(original).places, needs_parts(original))
    saved.chat_template = head + original.chat_template
    return saved


def draw_conversation(generator, has_tools):
    turns = [SYSTEM] * generator.randrange(3)
    for _ in range(generator.randint(1, 2)):
        turns += [ASKED, *[SYSTEM] * generator.randrange(2)]
        if has_tools and generator.random() < 0.5:
            count = generator.randint(1, 2)
            calls = {"tool_calls": CALLED["tool_calls"] * count, "content": generator.choice(["", "Wait."])}
            turns += [CALLED | calls, *[RESULT] * count]
        turns += [ANSWERED, *[SYSTEM] * generator.randrange(2)]
    return [*turns, ASKED]


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(name for name in TEMPLATES if "training" not in name))
def test_a_saved_template_writes_what_gold_did(name):
    original, generator = family(name), random.Random(name)
    template, saved = Template(original), with_rewriting(original)
    for _ in range(6):
        turns = draw_conversation(generator, has_tools=not template.places.calls)
        assert render(saved, turns, add_generation_prompt=True) == template.write(turns, {}), turns


@pytest.mark.parametrize("name", ["gemma", "gemma3", "phi3", "gptoss", "llama3"])
def test_gold_reads_a_saved_template_as_the_original(name):
    rows = [{"messages": turns} for turns in (WITH_TOOLS, [SYSTEM, ASKED, ANSWERED, SYSTEM, ASKED, ANSWERED])]
    aligners = [Aligner(each, tokenizer("bytes")) for each in (family(name), with_rewriting(family(name)))]
    for row in rows:
        original, saved = (marked(aligner, GOLDCollator(aligner)([row]), 0) for aligner in aligners)
        assert saved == original
    assert all(Template(aligners[1].student.tokenizer).places)


def served(folder, turns):
    return AutoTokenizer.from_pretrained(folder).apply_chat_template(turns, tokenize=False)


@pytest.mark.parametrize("peft_config", [None, LoraConfig(task_type="CAUSAL_LM")])
def test_a_student_is_served_with_its_calls(make_trainer, teacher, student, peft_config):
    rows = [chat(f"Is it {number}?", "No.") for number in range(40)] + [{"messages": WITH_TOOLS}]
    trainer = make_trainer(model=teacher, teacher_model=student, train_dataset=rows, peft_config=peft_config)
    trainer.save_model()
    folder = trainer.args.output_dir
    expected = Template(trainer.processing_class).write(WITH_TOOLS, {}, is_prompt=False)
    assert CALL_AS_TEXT in expected
    assert (
        pipeline("text-generation", folder).tokenizer.apply_chat_template(WITH_TOOLS, tokenize=False)
        == expected
    )
    assert main(["export", f"--model={folder}", f"--output_dir={folder}-plain"]) == 0
    assert served(f"{folder}-plain", WITH_TOOLS) == expected
    # As OpenAI's clients send them.
    as_sent = copy.deepcopy(WITH_TOOLS)
    function = as_sent[1]["tool_calls"][0]["function"]
    as_sent[1]["content"], function["arguments"] = None, json.dumps(function["arguments"], ensure_ascii=False)
    assert served(folder, as_sent) == expected


def test_a_template_that_had_a_place_for_all_turns_is_unchanged(make_trainer, teacher, student):
    trainer = make_trainer(model=teacher, teacher_model=student)
    trainer.save_model()
    saved, original = (AutoTokenizer.from_pretrained(each) for each in (trainer.args.output_dir, teacher))
    assert saved.chat_template == original.chat_template


def test_a_run_resumes_with_the_template_of_its_checkpoint(make_trainer, teacher, student):
    options = {
        "teacher_model": student,
        "train_dataset": [{"messages": WITH_TOOLS}],
        "save_strategy": "steps",
    }
    (first := make_trainer(model=teacher, save_steps=2, **options)).train()
    checkpoint = f"{first.args.output_dir}/checkpoint-2"
    assert CALL_AS_TEXT in served(checkpoint, WITH_TOOLS)
    assert make_trainer(model=checkpoint, max_steps=3, **options).train(checkpoint).global_step == 3


def test_a_loop_of_ones_own_saves_it_too(teacher, student, tmp_path):
    aligner = Aligner(teacher, student)
    GOLDCollator(aligner)([{"messages": WITH_TOOLS}])
    save_student(AutoModelForCausalLM.from_pretrained(teacher), aligner, tmp_path)
    assert CALL_AS_TEXT in served(tmp_path, WITH_TOOLS)


@pytest.mark.parametrize("kind", ["gemma3", "llava"])
def test_an_image_keeps_its_place_in_a_joined_turn(make_trainer, tmp_path, kind):
    parts = [
        {"type": "text", "text": "Is"},
        {"type": "image", "text": None},
        {"type": "text", "text": "the sea?"},
    ]
    turns = [ASKED, CALLED, RESULT, {"role": "user", "content": parts}, ANSWERED]
    model = save_vision_model(tmp_path, kind)
    rows = [{"messages": turns, "images": [picture((0, 0, 255))]}]
    trainer = make_trainer(model=model, teacher_model=model, train_dataset=rows, uld_crossentropy_weight=1)
    trainer.save_model()
    joined = {"role": "user", "content": [{"type": "text", "text": "twelve\n\nIs"}, *parts[1:]]}

    def as_parts(turn):
        return turn | {"content": [{"type": "text", "text": turn["content"]}]}

    called = {"role": "assistant", "content": CALL_AS_TEXT}
    expected = AutoProcessor.from_pretrained(model).apply_chat_template(
        [as_parts(ASKED), as_parts(called), joined, as_parts(ANSWERED)]
    )
    sent = [turn if turn["content"] is parts else as_parts(turn) for turn in turns]
    assert AutoProcessor.from_pretrained(trainer.args.output_dir).apply_chat_template(sent) == expected
