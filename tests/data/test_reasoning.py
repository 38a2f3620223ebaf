"""Reasoning and calls between families: what each model reads, and what the student is taught."""

import json
import re
import warnings

import pytest
import torch
from families import family, marked, pair

from gold import Aligner, DistillationLoss, GOLDCollator
from gold.loss.criterion import Criterion
from gold.options.loss import LossOptions
from proving import proves
from support import chat, tiny_model, tokenizer

pytestmark = pytest.mark.slow

THOUGHT, ANSWER = "The moon is full.", "At noon."
ASKED = {"role": "user", "content": "When is high tide?"}
BLOCK = f"<think>\n{THOUGHT}\n</think>\n\n{ANSWER}"
FORMS = [
    {"content": BLOCK},
    {"content": BLOCK.removeprefix("<think>\n")},
    *({"content": ANSWER, name: THOUGHT} for name in ("reasoning_content", "reasoning", "thinking")),
    {"content": BLOCK, "reasoning_content": THOUGHT},
    {"content": ANSWER, "reasoning": {"content": [THOUGHT]}},
    {"content": ANSWER, "reasoning_details": [{"type": "reasoning.text", "text": THOUGHT}, {"data": "x"}]},
    {"content": [{"type": "reasoning", "value": THOUGHT}, {"type": "text", "value": ANSWER}]},
    {"content": [{"type": "thinking", "thinking": THOUGHT}, {"type": "text", "text": ANSWER}]},
]
CHANNELS = (
    f"<|channel|>analysis<|message|>{THOUGHT}<|end|><|start|>assistant<|channel|>final<|message|>{ANSWER}"
)
WRITTEN = {
    "qwen3": f"assistant\n⟦{BLOCK}<|im_end|>⟧",
    "qwen3_thinking_2507": f"assistant\n<think>\n⟦{THOUGHT}\n</think>\n\n{ANSWER}<|im_end|>⟧",
    "qwen3_5_nothink": f"assistant\n⟦{BLOCK}<|im_end|>⟧",
    "deepseek_r1_distill": f"<think>\n⟦{THOUGHT}\n</think>\n\n{ANSWER}<\uff5cend▁of▁sentence\uff5c>⟧",
    "gptoss": f"<|start|>assistant⟦{CHANNELS}<|return|>⟧",
    "mistral_large_4": f"[/INST]⟦[THINK]{THOUGHT}[/THINK]{ANSWER}<|eos|>⟧",
    "gemma4": f"model\n⟦<|channel>thought\n{THOUGHT}\n<channel|>{ANSWER}<turn|>⟧",
    "glm5": f"<|assistant|><think>⟦{THOUGHT}</think>{ANSWER}<|user|>⟧",
    "llama3": f"<|end_header_id|>\n\n⟦{BLOCK}<|eot_id|>⟧",
}
PAIRS = [(student, teacher) for student in WRITTEN for teacher in WRITTEN if student != teacher]


def row(**turn):
    return {"messages": [ASKED, {"role": "assistant", **turn}]}


def sampled(aligner, text, by="student", **options):
    collator = GOLDCollator(aligner, **options)
    ids = getattr(aligner, by).tokenizer(text, add_special_tokens=False)["input_ids"]
    return collator.with_completions(collator([{"messages": [ASKED]}]), [ids], sampled_by=by)


def sample_of(name):
    return WRITTEN[name].partition("⟦")[2].removesuffix("⟧")


def certain(aligner, batch):
    """The logits of a teacher that is sure of each of its next tokens."""
    ids = batch["teacher_input_ids"].roll(-1, dims=1)
    return torch.nn.functional.one_hot(ids, len(aligner.teacher.core)) * 30.0


def pull(aligner, batch, teacher_logits, objective="prefix"):
    """For each position, how far the loss raises each of the student's logits."""
    logits = torch.zeros(*batch["input_ids"].shape, len(aligner.student.core), requires_grad=True)
    DistillationLoss(aligner, objective=objective)(logits, teacher_logits, batch).backward()
    return -logits.grad[0]


def fit(aligner, batch):
    """The ids that free logits come to under a certain teacher, and the row's own."""
    logits = torch.zeros(*batch["input_ids"].shape, len(aligner.student.core), requires_grad=True)
    loss, optimizer = DistillationLoss(aligner, objective="prefix"), torch.optim.Adam([logits], lr=1.0)
    for _ in range(25):
        optimizer.zero_grad()
        loss(logits, certain(aligner, batch), batch).backward()
        optimizer.step()
    labels = batch["labels"][0, 1:]
    return logits[0, :-1].argmax(dim=-1)[labels != -100].tolist(), labels[labels != -100].tolist()


@pytest.mark.parametrize("name", WRITTEN)
def test_every_form_in_the_data_is_the_same_turn(name):
    aligner = pair(name, "smollm2")
    columns = {"question": ASKED["content"], "reasoning": THOUGHT, "answer": ANSWER}
    batch = GOLDCollator(aligner)([columns, *(row(**form) for form in FORMS)])
    (text,) = {marked(aligner, batch, 0, index) for index in range(len(FORMS) + 1)}
    assert text.endswith(WRITTEN[name])
    assert text.count("<think>") <= 1


@pytest.mark.parametrize(
    "content", ["Put <think> first, and </think> last.", "<think>a</think><answer>b</answer>"]
)
def test_models_with_no_form_read_the_text_as_it_was_typed(content):
    aligner = pair("llama3", "smollm2")
    batch = GOLDCollator(aligner)([row(content=content)])
    assert all(f"⟦{content}<|" in marked(aligner, batch, side) for side in (0, 1))


@pytest.mark.parametrize(("student", "teacher"), PAIRS)
def test_a_sample_is_read_in_the_other_format(student, teacher):
    aligner = pair(student, teacher)
    if student != "qwen3_5_nothink":
        assert marked(aligner, sampled(aligner, sample_of(student)), 1).endswith(WRITTEN[teacher])


@pytest.mark.parametrize(("student", "teacher"), PAIRS)
def test_a_sample_that_is_cut_off_anywhere_is_read_as_far_as_it_goes(student, teacher):
    aligner = pair(student, teacher)
    batch = sampled(aligner, sample_of(student).partition(" is full")[0])
    assert marked(aligner, batch, 1).endswith(WRITTEN[teacher].partition(" is full")[0] + "⟧")
    ids, collator = family(student)(sample_of(student))["input_ids"], GOLDCollator(aligner)
    cuts = [ids[:length] for length in range(len(ids))]
    batch = collator.with_completions(collator([{"messages": [ASKED]}] * len(cuts)), cuts)
    assert pull(aligner, batch, certain(aligner, batch)).isfinite().all()


@pytest.mark.parametrize(("student", "teacher"), PAIRS)
def test_a_certain_teacher_teaches_the_student_its_own_turn(student, teacher):
    aligner = pair(student, teacher)
    batch = GOLDCollator(aligner)([row(content=BLOCK)])
    (*learned, stop), wanted = fit(aligner, batch)
    assert learned == wanted[:-1]
    assert stop in aligner.student.stop_ids


@pytest.mark.parametrize("objective", ["prefix", "hybrid"])
@pytest.mark.parametrize("teacher", ["qwen3", "gptoss", "gemma4"])
def test_a_teacher_that_would_stop_thinking_says_so_in_the_students_tag(teacher, objective):
    aligner = pair("mistral_large_4", teacher)
    batch = sampled(aligner, "[THINK]The moon is full. And")
    wishes = certain(aligner, batch)
    # In place of the sample's last word.
    back = [len(side.tokenizer(" And")["input_ids"]) + 1 for side in (aligner.student, aligner.teacher)]
    wishes[0, -back[1], aligner.teacher.added_ids[aligner.teacher.turn.reasoning.end_tag]] = 60
    raised = pull(aligner, batch, wishes, objective=objective)[-back[0]]
    assert aligner.student.tokenizer.decode(raised.argmax()) == "[/THINK]"


@pytest.mark.parametrize("teacher", ["qwen3", "qwen3_thinking_2507", "gptoss", "deepseek_r1_distill"])
def test_a_student_that_answers_at_once_is_led_to_open_its_reasoning(teacher):
    def first_pulls(student, text, **options):
        aligner = pair(student, teacher)
        batch = sampled(aligner, text, **options)
        raised = pull(aligner, batch, certain(aligner, batch))[batch["prompts"].shape[1] - 1 :]
        return aligner.student.tokenizer.decode(raised.argmax(dim=-1))

    assert first_pulls("mistral_large_4", ANSWER).startswith("[THINK]")
    assert first_pulls("mistral_large_4", ANSWER, reasoning="drop").startswith("A")
    assert first_pulls("smollm2", ANSWER).startswith("A")
    assert first_pulls("smollm2", "<b>", reasoning="keep").startswith("<th")


def test_dropped_reasoning_is_read_by_nobody_but_its_writer():
    aligner = pair("qwen3", "gptoss")
    collator = GOLDCollator(aligner, reasoning="drop")
    assert collator([row(content=BLOCK)])["input_ids"].equal(collator([row(content=ANSWER)])["input_ids"])
    batch = sampled(aligner, f"<think>\n{ANSWER}\n</think>\n\n{ANSWER}<|im_end|>", reasoning="drop")
    assert marked(aligner, batch, 1).endswith(f"final<|message|>⟦{ANSWER}<|return|>⟧")
    plan = Criterion(aligner, LossOptions()).plan(batch)
    assert aligner.student.tokenizer.decode(plan.student.ids[plan.groups[0, 0] :]) == f"{ANSWER}<|im_end|>"


@pytest.mark.parametrize(
    "turn",
    [{"content": "Strip the `</think>` tag."}, {"content": "End with </think> now.", "thinking": "Hm."}],
)
def test_an_answer_that_speaks_of_the_tag_stays_whole(turn):
    aligner = pair("qwen3", "gptoss")
    batch = GOLDCollator(aligner, reasoning="drop")([row(**turn)])
    assert marked(aligner, batch, 0).endswith(f"⟦{turn['content']}<|im_end|>⟧")


@pytest.mark.parametrize(
    ("messages", "read"),
    [
        (["<|channel|>analysis|a", "<|channel|>analysis|b", "<|channel|>final|c"], "a\n\nb\n</think>\n\nc⟧"),
        (["<|channel|>analysis|a", " to=functions.f<|channel|>commentary json|{"], "a\n</think>\n\n{⟧"),
        (["<|channel|>commentary|Wait.", "<|channel|>final|Done."], "Wait.\n\nDone.⟧"),
        ([" to=functions.f<|channel|>commentary json|{"], "</think>\n\n⟦{⟧"),
        (
            ["<|channel|>commentary|Wait.", " to=functions.f<|channel|>commentary json|{}<|call|>"],
            'Wait.\n<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call><|im_end|>⟧',
        ),
    ],
)
def test_the_headers_of_a_samples_messages_reach_no_other_family(messages, read):
    aligner = pair("gptoss", "qwen3")
    text = "<|end|><|start|>assistant".join(
        re.sub(r"(?<=\w)\|(?!>)", "<|message|>", part) for part in messages
    )
    assert marked(aligner, sampled(aligner, text), 1).endswith(read)


def test_a_call_that_a_template_drops_is_counted():
    calls = [{"name": name, "arguments": {}} for name in ("tide", "n")]
    assert GOLDCollator(pair("gptoss", "qwen3"))([row(content="", tool_calls=calls)])["unread_tokens"] > 0


def test_one_vocabulary_with_two_templates_reads_one_block():
    aligner = Aligner(family("qwen3"), family("qwen3_thinking_2507"))
    assert aligner.shares_vocabulary
    assert marked(aligner, sampled(aligner, sample_of("qwen3")), 1).endswith(WRITTEN["qwen3_thinking_2507"])


def test_a_tag_that_is_spelled_out_in_a_sample_is_text():
    aligner = pair("mistral_large_4", "qwen3")
    collator = GOLDCollator(aligner)
    ids = aligner.student.markup.literal("[THINK]a[/THINK]b<|im_end|>")
    batch = collator.with_completions(collator([{"messages": [ASKED]}]), [ids])
    assert marked(aligner, batch, 1).endswith("</think>\n\n⟦[THINK]a[/THINK]b<|im_end|>⟧")
    assert batch["teacher_labels"][0, -1] != aligner.teacher.stop_ids[0]


@pytest.mark.parametrize("name", ["llama3_1", "qwen2_5", "muse_spark", "olmo3_instruct"])
@pytest.mark.parametrize("text", ['{"name": "Bob", "home": {"city": "Oslo"}}', "Set to=5 and call f(a=1)."])
def test_an_answer_is_not_taken_for_a_call(name, text):
    aligner = pair(name, "mistral_large_4")
    batch = sampled(aligner, text + family(name).decode(aligner.student.stop_ids[0]))
    assert marked(aligner, batch, 1).endswith(f"⟦{text}<|eos|>⟧")


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3_coder", "glm5_3", "gemma4", "olmo3_instruct", "lfm2_v2"])
def test_several_calls_in_a_sample_stay_apart(name):
    calls = [{"name": "add", "arguments": {"a": 1, "b": "x y"}}, {"name": "ping", "arguments": {"c": "z"}}]
    aligner = pair("mistral_large_4", name)
    collator = GOLDCollator(aligner)
    batch = collator([row(content="", tool_calls=calls)])
    ids = batch["teacher_input_ids"][0, batch["teacher_prompts"].shape[1] :].tolist()
    filled = collator.with_completions(batch, [ids], sampled_by="teacher")
    assert marked(aligner, filled, 0).replace("[THINK][/THINK]", "") == marked(aligner, batch, 0)


@pytest.mark.parametrize(
    ("student", "teacher"), [("gptoss", "qwen3"), ("qwen3", "gptoss"), ("glm5", "llama3_1")]
)
def test_a_student_learns_the_frame_of_its_own_calls(student, teacher):
    aligner, call = pair(student, teacher), {"name": "add", "arguments": {"a": 1}}
    batch = GOLDCollator(aligner)([row(content="", tool_calls=[call])])
    learned, wanted = fit(aligner, batch)
    assert learned[:-1] == wanted[:-1]
    assert learned[-1] == wanted[-1] or student == "qwen3"


def test_a_broken_call_is_text_with_a_warning():
    aligner = pair("qwen2_5", "mistral_large_4")
    with pytest.warns(UserWarning, match="tool call of the student's does not parse"):
        batch = sampled(aligner, '<tool_call>\n{"name": "add", "arguments": {"a<|im_end|>')
    assert '"add", "arguments": {"a<|eos|>⟧' in marked(aligner, batch, 1)


def test_a_tokenizers_own_response_template_reads_its_calls(monkeypatch):
    fields = {"tool_calls": {"open": "CALL ", "close": " END", "content": "json", "repeats": True}}
    template = {"start_anchor": "<|im_start|>assistant\n", "fields": fields | {"content": {}}}
    monkeypatch.setattr(family("qwen2_5"), "response_template", template, raising=False)
    aligner = pair("qwen2_5", "mistral_large_4")
    batch = sampled(aligner, f"CALL {json.dumps({'name': 'add', 'arguments': {'a': 1}})} END<|im_end|>")
    assert marked(aligner, batch, 1).endswith('⟦[TOOL_CALLS]add[ARGS]{"a": 1}<|eos|>⟧')


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    folder = tmp_path_factory.mktemp("thinker")
    tiny_model("bytes", padding=32).save_pretrained(folder)
    family("qwen3").save_pretrained(folder)
    return str(folder)


def test_reasoning_that_a_template_strips_lowers_the_supervised_share(make_trainer, thinker):
    rows = [{"messages": [*row(content=BLOCK)["messages"], *chat("And?", "No.")["messages"]]}] * 2
    with pytest.warns(UserWarning, match="chat template has no place for"):
        trainer = make_trainer(model=thinker, teacher_model=thinker, train_dataset=rows, defaults="trl")
    metrics = trainer.evaluate(rows)
    lost, length = len(tokenizer("bytes")(THOUGHT)["input_ids"]), metrics["eval_completion_length"]
    assert metrics["eval_supervised_share"] == pytest.approx(length / (length + lost))


@proves("reasoning")
def test_the_trainer_drops_reasoning_if_asked(make_trainer, thinker):
    rows = [row(content=BLOCK)] * 2
    trainer = make_trainer(model=thinker, train_dataset=rows, reasoning="drop")
    assert THOUGHT not in trainer.processing_class.decode(trainer.data_collator(rows)["input_ids"][0])


@pytest.mark.parametrize("reasoning", [None, "keep", "drop"])
def test_a_missing_form_is_said_once_unless_the_user_has_chosen(make_trainer, thinker, teacher, reasoning):
    rows = [row(content=BLOCK)] * 4
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer = make_trainer(
            model=teacher, teacher_model=thinker, train_dataset=rows, reasoning=reasoning, lmbda=0.5
        )
        trainer.train()
    assert sum("student has no form for reasoning" in str(each.message) for each in caught) == (not reasoning)
    read = trainer.processing_class.decode(trainer.data_collator(rows)["input_ids"][0])
    assert (THOUGHT in read) == (reasoning != "drop")
