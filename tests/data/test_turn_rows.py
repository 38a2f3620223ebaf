"""A conversation is taught a turn at a time where its earlier turns would otherwise lose something."""

import re
import warnings

import pytest
from datasets import Dataset
from families import marked, pair

from gold import GOLDCollator
from gold.data.excerpts import TurnSplitter
from gold.data.tensors import numbered
from support import Recording, chat

PLAIN = [turn for number in "123" for turn in chat(f"ask{number}", f"say{number}")["messages"]]
REASONED = [
    turn | {"reasoning_content": turn["content"].replace("say", "mull")} if index % 2 else turn
    for index, turn in enumerate(PLAIN)
]


def taught(collator, row, side=0):
    """For each row that `row` becomes, the numbered words that are supervised."""
    turns = TurnSplitter([collator.pair_tokenizer])(row) or [None]
    batch = collator([numbered(row, 0, turn) for turn in turns])
    texts = (marked(collator.aligner, batch, side, number) for number in range(len(turns)))
    return [re.findall(r"[a-z]+\d", "".join(re.findall("⟦(.*?)⟧", text, re.DOTALL))) for text in texts]


@pytest.mark.parametrize("names", [("qwen3", "llama3"), ("llama3", "qwen3"), ("gptoss", "qwen3")])
def test_each_turns_reasoning_is_taught_once_whichever_template_strips_it(names):
    collator = GOLDCollator(pair(*names))
    expected = [[f"mull{number}", f"say{number}"] for number in "123"]
    assert taught(collator, {"messages": REASONED}) == taught(collator, {"messages": REASONED}, 1) == expected
    assert taught(collator, {"messages": REASONED[:-1]}) == expected[:2]
    unwanted = [REASONED[0], REASONED[1] | {"weight": 0}, *REASONED[2:]]
    assert taught(collator, {"messages": unwanted}) == expected[1:]


def test_a_conversation_that_loses_nothing_stays_whole():
    answers = ["say1", "say2", "say3"]
    assert taught(GOLDCollator(pair("qwen3", "llama3")), {"messages": PLAIN}) == [answers]
    assert taught(GOLDCollator(pair("qwen3", "llama3"), reasoning="drop"), {"messages": REASONED}) == [
        answers
    ]
    only_last = GOLDCollator(pair("qwen3", "llama3"), completion_only_loss=True)
    assert taught(only_last, {"messages": REASONED}) == [["mull3", "say3"]]


@pytest.mark.parametrize("is_stream", [False, True])
def test_the_teacher_reads_its_context_before_every_answer_that_it_scores(make_trainer, is_stream):
    rows = Dataset.from_list([{"messages": PLAIN, "privileged_context": "okapi"}])
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*row of its own")
        trainer = make_trainer(
            Recording,
            train_dataset=rows.to_iterable_dataset() if is_stream else rows,
            use_privileged_context=True,
            per_device_train_batch_size=3,
            max_steps=1,
        )
    trainer.train()
    aligner, (batch,) = trainer.data_collator.aligner, trainer.batches
    read = [marked(aligner, batch, 1, row) for row in range(3)]
    endings = {re.search(r"ask(\d)\s+okapi\[/INST\] ?⟦ ?say(\d)</s>⟧$", text).groups() for text in read}
    assert endings == {(number, number) for number in "123"}
    assert all(text.count("⟦") == 1 for text in read)


def test_a_long_conversation_is_split_after_trying_only_a_few_turns(monkeypatch):
    pair_tokenizer, tried = GOLDCollator(pair("qwen3", "llama3")).pair_tokenizer, []
    count = pair_tokenizer.lost_tokens
    monkeypatch.setattr(
        type(pair_tokenizer), "lost_tokens", lambda _, each: tried.append(each) or count(each)
    )
    assert len(TurnSplitter([pair_tokenizer])({"messages": REASONED * 20})) == 60
    assert len(tried) < 10
