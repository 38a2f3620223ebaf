"""A student whose template has an empty think block before each answer, as Qwen3's does."""

import numpy as np
import pytest
import torch
from families import family, marked, pair
from peft import LoraConfig

from gold import Aligner, GOLDCollator
from gold.loss.criterion import Criterion
from gold.loss.plan import Tokens
from gold.options.loss import LossOptions
from gold.training.metrics import text_sizes
from support import chat, demo_rows, tokenizer

CALL = {
    "role": "assistant",
    "tool_calls": [{"type": "function", "function": {"name": "now", "arguments": {}}}],
}
ROWS = [
    chat("Is it?", "no"),
    chat("Why?", "<think>\nHm.\n</think>\n\nSo."),
    {"messages": [*chat("When?")["messages"], CALL]},
    {"messages": [*chat("One?", "Two.")["messages"], *chat("Three?", "Four.")["messages"]]},
    *demo_rows()[:6],
]
CHOSEN = {"teach_empty_reasoning": None}


def collated(aligner, is_taught):
    collator = GOLDCollator(aligner, reasoning="keep")
    collator.pair_tokenizer.encoders[0].teaches_empty_reasoning = is_taught
    return collator(ROWS)


@pytest.mark.parametrize("teacher", ["pieces", "llama3", "qwen3", "gemma3"])
@pytest.mark.parametrize("student", ["bytes", "qwen3"])
def test_the_block_is_dictated_and_all_else_is_paired_as_without_it(student, teacher):
    aligner = pair(student, teacher)
    batches = [collated(aligner, is_taught) for is_taught in (False, True)]
    read, taught = (Criterion(aligner, LossOptions.of(None)).plan(batch) for batch in batches)
    assert torch.equal(batches[0]["input_ids"], batches[1]["input_ids"])
    assert "⟦<think>" in marked(aligner, batches[1], 0)
    assert taught.forced[~np.isin(taught.student.positions, read.student.positions)].all()
    assert np.array_equal(read.groups[:, 2:], taught.groups[:, 2:])
    assert np.array_equal(*(plan.student.positions[plan.groups[:, 0]] for plan in (read, taught)))


@pytest.mark.parametrize("objective", ["prefix", "sft"])
def test_the_student_answers_the_prompt_that_its_template_writes(make_trainer, objective):
    settings = {"objective": objective, "uld_crossentropy_weight": float(objective == "sft"), "max_steps": 40}
    trainer = make_trainer(**CHOSEN, **settings, train_dataset=[chat("Is it?", "no")] * 2)
    trainer.train()
    own = trainer.processing_class
    prompt = own.apply_chat_template(
        chat("Is it?")["messages"], add_generation_prompt=True, return_tensors="pt"
    )
    ids = trainer.model.generate(**prompt, max_new_tokens=2, do_sample=False)[0, -2:]
    assert own.decode(ids) == "<think></think>"


def test_the_block_does_not_count_in_bits_per_byte(make_trainer):
    trainers = (
        make_trainer(teach_empty_reasoning=each, eval_dataset=demo_rows()[8:12]) for each in (False, True)
    )
    read, taught = (trainer.evaluate()["eval_bits_per_byte"] for trainer in trainers)
    assert taught == pytest.approx(read)


def test_the_block_is_known_however_its_line_breaks_are_split():
    aligner = Aligner(family("qwen3", "pythia"), tokenizer("pieces"))
    tokens = Tokens.from_labels(collated(aligner, True)["labels"][:1])
    _, sizes = text_sizes(aligner.student, tokens, np.array([True]))
    assert sizes.sum() == len("no")


def test_it_is_chosen_only_where_it_can_be_taught(make_trainer, student, teacher):
    def is_chosen(**settings):
        return make_trainer(**CHOSEN, **settings).args.teach_empty_reasoning

    assert is_chosen(peft_config=LoraConfig(task_type="CAUSAL_LM"), lmbda=0.5)
    assert not is_chosen(defaults="trl")
    assert not is_chosen(lmbda=1.0)
    assert not is_chosen(model=teacher, teacher_model=student)
    with pytest.raises(ValueError, match="needs a student whose template"):
        make_trainer(teach_empty_reasoning=True, model=teacher, teacher_model=student)
