"""A store holds what the teacher said with its own context, and rows that have none of it."""

import json

import pytest
import torch

from gold.cli import main
from support import ONE_SGD_STEP, Recording, chat, save_model, tokenizer, weights

ROWS = [{"question": "Why?", "context": "okapi"}, {"question": "How?", "output": "So.", "context": "So."}]
OPTIONS = {
    "use_privileged_context": True,
    "privileged_context_column": "context",
    "teacher_system_prompt": "giraffe",
}
FLAGS = [f"--{name}={value}" for name, value in OPTIONS.items()]


def test_the_store_teaches_as_the_teacher_with_its_context(generate, make_trainer):
    store = generate(ROWS, *FLAGS)
    read = tokenizer("pieces").decode(store[0]["teacher_input_ids"])
    assert "giraffe\n\nWhy?\n\nokapi" in read
    assert store[0]["messages"][0]["content"] == "Why?"
    stored = make_trainer(Recording, teacher_model=None, train_dataset=store.select([1]), **ONE_SGD_STEP)
    live = make_trainer(train_dataset=ROWS[1:], teacher_top_k=32, **OPTIONS, **ONE_SGD_STEP)
    for trainer in (stored, live):
        trainer.train()
    torch.testing.assert_close(weights(stored.model), weights(live.model), atol=5e-3, rtol=0)

    beside = make_trainer(Recording, train_dataset=store, lmbda=1.0, max_steps=1, **OPTIONS)
    beside.train()
    assert any("okapi" in tokenizer("pieces").decode(turn.context) for turn in beside.samples("teacher_"))
    with pytest.raises(ValueError, match="teacher_system_prompt does nothing"):
        make_trainer(teacher_model=None, train_dataset=store, teacher_system_prompt="a")


@pytest.mark.parametrize("flags", [[], ["--teacher_system_prompt", "b"]])
def test_a_store_does_not_go_on_with_another_context(generate, capsys, flags):
    generate([chat("Q")], "--teacher_system_prompt", "a")
    assert generate([chat("Q")], *flags)
    assert "teacher_system_prompt='a'" in capsys.readouterr().err


def test_a_live_teacher_reads_the_stores_context(generate, student, teacher, tmp_path):
    generate([chat("Q")], "--teacher_system_prompt", "a")
    flags = [f"--model_name_or_path={student}", f"--teacher_model_name_or_path={teacher}", "--max_steps=1"]
    assert not main(["train", *flags, f"--dataset_name={tmp_path}/store", f"--output_dir={tmp_path}/run"])
    assert (
        json.loads((tmp_path / "run/gold_run.json").read_text())["settings"]["teacher_system_prompt"] == "a"
    )


def test_the_rows_themselves_tell_a_live_teacher_their_context(generate, make_trainer):
    store = generate(ROWS, *FLAGS)
    (trainer := make_trainer(Recording, train_dataset=store, lmbda=1.0, max_steps=1)).train()
    read = [tokenizer("pieces").decode(turn.context) for turn in trainer.samples("teacher_")]
    assert any("giraffe\n\nWhy?\n\nokapi" in text for text in read)
    assert make_trainer(train_dataset=store, teacher_system_prompt="own").args.teacher_system_prompt == "own"


def test_a_context_that_no_teacher_would_read_is_refused(generate, make_trainer):
    store = generate(ROWS, *FLAGS)
    with pytest.raises(ValueError, match="no teacher would read this run's own context"):
        make_trainer(train_dataset=store, teacher_system_prompt="own").train()


TURNS = [turn for number in "123" for turn in chat(f"ask{number}", f"say{number}")["messages"]]


def test_the_teacher_reads_its_context_before_each_stored_answer(generate, make_trainer):
    rows = [{"messages": TURNS, "context": "okapi"}, {"messages": TURNS[2:]}]
    with pytest.warns(UserWarning, match="1 of 2 rows"):
        store = generate(rows, *FLAGS)
    assert store[:]["source_row"] == [0, 0, 0, 1]
    for number, row in enumerate(store.select(range(3)), 1):
        ids = row["teacher_input_ids"]
        scored = [id for id, top in zip(ids, row["top_ids"], strict=True) if top is not None]
        assert tokenizer("pieces").decode(scored, skip_special_tokens=True).strip() == f"say{number}"
        assert f"ask{number}\n\nokapi" in tokenizer("pieces").decode(ids)

    with pytest.warns(UserWarning, match="(?s)2 of 4 rows.*an earlier turn"):
        only_last = make_trainer(
            Recording, teacher_model=None, train_dataset=store, completion_only_loss=True
        )
    only_last.train()
    assert {number for batch in only_last.batches for number in batch["row_number"].tolist()} == {2, 3}

    settings = {"eval_dataset": None, **ONE_SGD_STEP, "per_device_train_batch_size": 3}
    stored = make_trainer(teacher_model=None, train_dataset=store.select(range(3)), **settings)
    live = make_trainer(train_dataset=rows[:1], teacher_top_k=32, **OPTIONS, **settings)
    for trainer in (stored, live):
        trainer.train()
    torch.testing.assert_close(weights(stored.model), weights(live.model), atol=5e-3, rtol=0)


def test_earlier_reasoning_is_stored_a_turn_at_a_time_up_to_a_limit(generate):
    reasoned = [
        turn | {"reasoning_content": "Hm."} if turn["role"] == "assistant" else turn for turn in TURNS
    ]
    with pytest.warns(UserWarning, match=r"train\[1\].*more than the limit of 256"):
        store = generate([{"messages": reasoned}, {"messages": reasoned * 100}])
    assert [len(messages) for messages in store[:]["messages"]] == [2, 4, 6]
    assert len(generate([{"messages": reasoned}], "--reasoning", "drop", name="dropped")) == 1


@pytest.mark.filterwarnings("ignore")
def test_eval_hides_the_column_that_one_of_several_stores_read(generate, student, tmp_path):
    generate([{"question": f"Q{number}"} for number in range(4)], name="plain")
    generate([{"question": f"Where is {number}?", "context": "okapi"} for number in range(12)], *FLAGS)
    teachers = json.dumps({"a": str(tmp_path / "store"), "b": str(tmp_path / "plain")})
    command = f"train --model_name_or_path={student} --output_dir={tmp_path}/run"
    assert (
        main(
            [
                *command.split(),
                "--max_steps=1",
                "--dataset_test_size=6",
                "--teacher_model_name_or_path",
                teachers,
            ]
        )
        == 0
    )
    command = (
        f"eval --model={tmp_path}/run --dataset_name={tmp_path}/rows.jsonl --output_dir={tmp_path}/scores"
    )
    assert main([*command.split(), "--max_completion_length=4"]) == 0
    answers = (tmp_path / "scores/gold_eval.jsonl").read_text()
    assert "okapi" not in answers
    assert 0 < len(answers.splitlines()) <= 6


@pytest.mark.parametrize(
    ("place", "rows"), [("loop.first", 1), ("m.role == 'user' and loop.revindex < 3", 3)]
)
def test_turns_are_stored_apart_if_the_instruction_goes_into_the_last_question(
    generate, tmp_path, place, rows
):
    folder = save_model(tmp_path / "own", "pieces")
    (tmp_path / "own/chat_template.jinja").write_text(
        "<s>{% for m in messages if m.role != 'system' %}"
        f"{{% if {place} and messages[0].role == 'system' %}}{{{{ messages[0].content }}}} {{% endif %}}"
        "{% if m.role == 'user' %}[INST] {{ m.content }}[/INST]{% else %} {{ m.content }}</s>{% endif %}"
        "{% endfor %}"
    )
    assert len(generate([{"messages": TURNS}], "--teacher_system_prompt=giraffe", teacher=folder)) == rows


def test_a_store_is_scored_again_with_its_context(generate, tmp_path):
    first = generate(ROWS, *FLAGS)
    for _ in range(2):
        again = generate(tmp_path / "store", name="again")
        assert again[1]["teacher_input_ids"] == first[1]["teacher_input_ids"]
        assert "okapi" in tokenizer("pieces").decode(again[0]["teacher_input_ids"])
