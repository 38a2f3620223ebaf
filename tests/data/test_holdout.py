import copy
import json
import re
from pathlib import Path

import pytest
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from gold.cli import main
from gold.data.holdout import Prompts, trained_on
from gold.data.lineage import Seen, seen_in_training, unseen_keys
from gold.data.sources import open_splits
from gold.evaluation.comparison import TRAINED_ON
from gold.options.data import ColumnOptions
from gold.training.build import Builder
from gold.training.defaults.schedule import keys_fit_to_judge, usual_held_out_size
from support import chat, demo_rows

ROWS = [{"question": f"Q{number % 20}", "answer": str(number)} for number in range(40)]


def split(rows, size):
    held = Prompts(rows, ColumnOptions()).hold_out(size)
    return [row for number, row in enumerate(rows) if number not in held.numbers], list(held.of(rows))


def questions(rows):
    return {row.get("question") for row in rows}


def conversation(*texts):
    roles = ["user", "assistant"] * len(texts)
    return {"messages": [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]}


@pytest.mark.parametrize("size", [0.2, 4])
def test_no_prompt_is_on_both_sides_whatever_the_order(size):
    kept, held = split([*ROWS, {"note": "unusable"}], size)
    assert (len(kept), len(held)) == (33, 8)
    assert questions(kept).isdisjoint(questions(held))
    assert questions(split(ROWS[::-1], size)[1]) == questions(held)


@pytest.mark.parametrize(
    "form",
    [
        lambda text: {"prompt": text},
        lambda text: {"Prompt": text, "Answer": "A"},
        lambda text: {"instruction": text, "output": "B"},
        lambda text: chat(text, "C"),
    ],
)
def test_the_same_prompts_are_held_out_in_any_form_and_however_often_they_occur(form):
    held = Prompts([form(f"Q{number}") for number in range(20)], ColumnOptions()).hold_out(8)
    assert {f"Q{number}" for number in held.numbers} == questions(split(ROWS, 8)[1])
    assert len(held.numbers) == 8


def test_case_and_spacing_do_not_make_another_prompt():
    rows = [{"prompt": text} for number in range(20) for text in (f"Say {number}", f" say  {number}\n")]
    held = [row["prompt"].split()[-1] for row in split(rows, 4)[1]]
    assert (len(held), len(set(held))) == (8, 4)


def test_distinct_questions_are_picked_as_the_first_version_picked_them():
    first, now = (Prompts(demo_rows(), ColumnOptions(), version).hold_out(0.1) for version in (1, 2))
    assert first.numbers == now.numbers


@pytest.mark.parametrize("first", [1, 2])
def test_the_rows_for_the_turns_of_one_conversation_stay_together(first):
    talks = [[f"{part}{number}" for part in "abcdef"] for number in range(20)]
    rows = [conversation(*talk[: 2 * turns]) for talk in talks for turns in range(first, 4)]
    kept, held = split(rows, 12)
    assert len(held) == 12
    assert not [row for row in held if json.dumps(row["messages"][-1]) in json.dumps(kept)]


def test_a_shared_opening_does_not_hold_out_most_of_the_data():
    few_shot = [conversation("1+1?", "2", f"{number}+1?", "?") for number in range(2, 42)]
    assert len(split(few_shot, 4)[1]) == 4
    others = [chat(f"Q{number}", "A") for number in range(10)]
    for rows in (few_shot, [*few_shot, *others]):
        kept, held = split([chat("1+1?", "2"), *rows], 9)
        assert len(held) == 9
        assert chat("1+1?", "2") in kept


def trace(question, argument, answer):
    call = {"type": "function", "function": {"name": "search", "arguments": {"query": argument}}}
    turns = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": answer}]
    asking, answering = conversation(question, answer)["messages"]
    return {"messages": [asking, *turns, answering]}


@pytest.mark.parametrize("make", [trace, lambda *texts: conversation(*texts[:2], "Sure?", texts[2])])
def test_many_tries_at_one_question_stay_together(make):
    rows = [
        make(f"Q{number}", f"try {attempt}", f"A{number}") for number in range(20) for attempt in range(12)
    ]
    kept, held = ({row["messages"][0]["content"] for row in part} for part in split(rows, 0.1))
    assert (len(kept), len(held)) == (18, 2)


def test_rows_that_get_their_task_from_a_tool_are_held_out_one_by_one():
    assert len(split([trace("Do the next ticket.", "next", f"T{n}") for n in range(40)], 4)[1]) == 4


def test_a_prompt_is_trained_on_also_as_an_earlier_turn():
    rows = [chat("a", "x"), chat("c", "x"), conversation("a", "b", "c", "x"), chat("z", "x")]
    assert trained_on(rows, [conversation("a", "b", "c", "d")], ColumnOptions()) == {0, 2}


def test_evaluation_rows_that_are_trained_on_are_counted(make_trainer):
    rows = demo_rows()
    with pytest.warns(UserWarning, match=r"2 of the 5 rows of eval_dataset .* such as eval_dataset\[0\]"):
        make_trainer(train_dataset=rows[:8], eval_dataset=rows[6:11])


def test_a_run_that_picked_its_rows_in_the_first_way_resumes_with_them(make_trainer, tmp_path, monkeypatch):
    settings = {"train_dataset": ROWS, "dataset_test_size": 8, "save_strategy": "steps", "save_steps": 1}
    with monkeypatch.context() as patch:
        patch.setattr(Builder.build, "__defaults__", (None, 1))
        (first := make_trainer(**settings, max_steps=1)).train()
    for path in tmp_path.glob("run/**/gold_run.json"):
        path.write_text(json.dumps({**json.loads(path.read_text()), "held_out": None}))
    resumed = make_trainer(**settings, max_steps=2)
    assert len(resumed.eval_dataset) == 16
    resumed.train(resume_from_checkpoint=True)
    assert list(resumed.eval_dataset) == list(first.eval_dataset)
    assert len(resumed.eval_dataset) == 8


def test_something_must_be_left_to_train_on():
    with pytest.raises(ValueError, match="leaves none of the 40 rows"):
        split(ROWS, 40)


@pytest.mark.parametrize("streaming", [[], ["--dataset_streaming"]])
def test_gold_eval_scores_only_what_the_run_held_out(student, teacher, tmp_path, streaming):
    """The run has more prompts than the file that is scored, so the same size would pick others there."""
    rows = [{"question": f"Q{number}", "answer": "A"} for number in range(60)]
    for name, part in (("all", rows), ("half", rows[:30])):
        (tmp_path / f"{name}.jsonl").write_text("\n".join(map(json.dumps, part)))
    flags = [f"--model_name_or_path={student}", f"--teacher_model_name_or_path={teacher}", "--max_steps=1"]
    flags += [f"--dataset_name={tmp_path}/all.jsonl", f"--output_dir={tmp_path}/run", *streaming]
    assert main(["train", *flags, "--max_completion_length=2"]) == 0
    scoring = [
        f"--dataset_name={tmp_path}/half.jsonl",
        f"--output_dir={tmp_path}/run",
        "--dataset_test_size=6",
    ]
    assert main(["eval", "--model", student, f"{tmp_path}/run", *scoring, "--max_completion_length=2"]) == 0

    def prompts(name):
        lines = (tmp_path / "run" / name).read_text().splitlines()
        return {json.loads(line)["prompt"][0]["content"] for line in lines}

    assert prompts("gold_eval.jsonl") == prompts("gold_answers.jsonl") & questions(rows[:30])
    assert 0 < len(prompts("gold_eval.jsonl")) < 6


@pytest.fixture
def gold(student, teacher, tmp_path, capsys, monkeypatch):
    """Runs a command in a folder with 24 rows in `a.jsonl`. Returns what it printed."""
    monkeypatch.chdir(tmp_path)
    write("a.jsonl", range(24))
    models = f"--model_name_or_path={student} --teacher_model_name_or_path={teacher}"

    def run(command):
        capsys.readouterr()
        command = command.replace("train ", f"train {models} --max_steps=1 --max_answers=0 ", 1)
        assert main([*command.split(), "--max_completion_length=2"]) == 0
        return capsys.readouterr().out

    return run


def write(path, numbers):
    rows = ({"prompt": f"Add {n}.", "completion": f" {n} it is", "context": f"Note {n}"} for n in numbers)
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text("\n".join(map(json.dumps, rows)))


@pytest.mark.parametrize(
    "flags",
    [
        "",
        "--chat_prompts=false",
        "--defaults=trl --lmbda=0",
        "--use_privileged_context --privileged_context_column=context",
        "--dataloader_drop_last",
        "--dataset_prompt_field=context",
        "--dataset_completion_field=context",
    ],
)
def test_gold_eval_on_the_training_file_gives_the_runs_own_score(gold, flags):
    table = gold(f"train --dataset_name=a.jsonl --output_dir=run --dataset_test_size=3 {flags}")
    with pytest.warns(UserWarning, match="only the 3 rows that were held out or added since are scored"):
        scores = json.loads(gold("eval --json --model=run --dataset_name=a.jsonl"))
    assert re.search(rf"bits_per_byte +\S+ +{scores['bits_per_byte']:.3f}", table)
    assert (
        json.loads(gold("eval --json --model=run --dataset_name=a.jsonl --dataset_test_size=0"))["rows"] == 24
    )


def test_gold_eval_leaves_out_the_test_rows_that_the_run_did(gold):
    write("data/train.jsonl", range(20))
    write("data/test.jsonl", range(16, 24))
    table = gold("train --dataset_name=data --output_dir=run")
    scores = json.loads(gold("eval --json --model=run --dataset_name=data"))
    assert scores["rows"] == 4
    assert re.search(rf"bits_per_byte +\S+ +{scores['bits_per_byte']:.3f}", table)


def test_a_second_run_holds_out_only_what_the_first_did(gold):
    write("more.jsonl", range(200))
    gold("train --dataset_name=a.jsonl --output_dir=first")
    gold("train --dataset_name=more.jsonl --output_dir=second --model_name_or_path=first")
    first, second = (json.loads(Path(name, "gold_run.json").read_text()) for name in ("first", "second"))
    assert first["held_out"] == second["held_out"]


def test_a_store_that_is_joined_to_the_data_does_not_teach_its_test_prompts(gold, teacher):
    write("data/train.jsonl", range(20))
    write("data/test.jsonl", range(20, 24))
    gold(f"generate --teacher_model_name_or_path={teacher} --dataset_name=a.jsonl --output_dir=store")
    teachers = json.dumps({"a": "store", "b": teacher}, separators=",:")
    with pytest.warns(UserWarning, match="4 training rows have test prompts") as seen:
        gold(f"train --dataset_name=data --output_dir=run --teacher_model_name_or_path={teachers}")
    assert not [warning for warning in seen if "are trained on" in str(warning.message)]


def test_a_teachers_column_is_hidden_whichever_student_comes_last(gold):
    flags = "--use_privileged_context --privileged_context_column=context"
    gold(f"train --dataset_name=a.jsonl --output_dir=told {flags}")
    gold("train --dataset_name=a.jsonl --output_dir=plain --dataset_test_size=0")
    with pytest.warns(UserWarning, match="plain learnt from this data, and none of it was held out"):
        scores = json.loads(
            gold(f"eval --model told plain --dataset_name=a.jsonl --output_dir=scores --json {flags}")
        )
    assert scores["rows"] == 2
    assert "Note" not in Path("scores/gold_eval.html").read_text()


def test_a_student_is_not_judged_unawares_on_what_any_of_its_runs_trained_on(gold):
    write("b.jsonl", range(100, 124))
    gold("train --dataset_name=a.jsonl --output_dir=first --dataset_test_size=3")
    gold("train --dataset_name=b.jsonl --output_dir=second --model_name_or_path=first --dataset_test_size=0")
    assert json.loads(gold("eval --json --model=second --dataset_name=a.jsonl"))["rows"] == 3
    with pytest.warns(UserWarning, match="trained on this data and held none of it out"):
        table = gold("train --dataset_name=b.jsonl --output_dir=third --model_name_or_path=second")
    assert TRAINED_ON in " ".join(table.split())


def test_a_student_that_goes_on_in_memory_keeps_its_held_out_rows(make_trainer):
    rows = [{"question": f"Add {number}.", "answer": "So."} for number in range(200)]
    first = make_trainer(train_dataset=rows[:24], dataset_test_size=None)
    first.train()
    second = make_trainer(model=first.model, train_dataset=rows, dataset_test_size=None)
    assert list(second.eval_dataset) == list(first.eval_dataset)


def test_held_out_rows_stay_out_of_a_train_dataset_that_is_assigned(make_trainer):
    trainer = make_trainer(train_dataset=ROWS, dataset_test_size=4)
    before = trainer._run.files.record["fingerprints"]["training_data"]
    trainer.train_dataset = ROWS[::-1]
    trainer.train()
    assert questions(trainer.get_train_dataloader().dataset) == questions(ROWS) - questions(
        trainer.eval_dataset
    )
    assert trainer._run.files.record["fingerprints"]["training_data"] != before


def test_the_last_part_of_a_large_data_set_is_known_by_its_held_out_prompts(monkeypatch):
    monkeypatch.setattr("gold.data.lineage.MOST_RECORDED_ROWS", 1024)
    rows, columns = [{"question": f"Question {number}"} for number in range(1500)], ColumnOptions()
    held_out = Prompts(rows, columns).hold_out(150)
    lineage = [seen_in_training(rows, columns, held_out, is_stream=False)]
    unseen = unseen_keys(lineage, Prompts(rows[1200:], columns))
    assert len(unseen) == sum(number >= 1200 for number in held_out.numbers)


def test_rows_that_differ_only_in_their_input_are_distinct_as_raw_text_too():
    rows = [{"instruction": "Shout:", "input": word} for word in ("one", "two", "three")]
    assert Prompts(rows, ColumnOptions(chat_prompts=False)).count == 3


def with_system(system, question):
    return {"messages": [{"role": "system", "content": system}, {"role": "user", "content": question}]}


def test_a_question_is_held_out_under_all_its_system_prompts():
    rows = [with_system(system, f"Q{number}") for number in range(20) for system in ("Be brief.", "Be kind.")]
    kept, held = split(rows + [chat(f"Q{number}") for number in range(20)], 0.2)
    assert len(held) == 12
    assert {row["messages"][-1]["content"] for row in kept}.isdisjoint(
        row["messages"][-1]["content"] for row in held
    )


def test_rows_that_differ_only_in_their_system_turn_are_not_all_held_out():
    assert len(split([with_system(f"Page {number}", "Summarise this.") for number in range(20)], 4)[1]) == 4


def test_a_test_row_that_only_has_another_system_prompt_counts_as_trained_on():
    def rows(system, numbers):
        return [with_system(system, f"Q{number}") | {"answer": f"A{number}"} for number in numbers]

    test = [*rows("Be kind.", range(8)), with_system("Be odd.", "Q9") | {"answer": "Another."}]
    assert trained_on(test, rows("Be brief.", range(6, 12)), ColumnOptions()) == {6, 7}


def test_conversations_are_known_as_held_out_after_a_run_on_their_turns():
    whole = [conversation(f"Q{number}", "A", "And?", "B", "Then?", "C") for number in range(20)]
    turns = [{"messages": row["messages"][:end]} for row in whole for end in (2, 4, 6)]
    held = Prompts(turns, ColumnOptions()).hold_out(6)
    source = Prompts(whole, ColumnOptions())
    unseen = unseen_keys([seen_in_training(turns, ColumnOptions(), held, False)], source)
    assert source.pick(6, unseen).numbers == {number // 3 for number in held.numbers}


@pytest.mark.slow
def test_a_second_run_holds_out_none_of_the_few_prompts_that_it_shares_with_the_first(make_trainer, tmp_path):
    rows = [{"question": f"Q{number}", "answer": "A"} for number in range(85)]
    first = make_trainer(train_dataset=rows[:40], max_steps=1)
    first.train()
    second = make_trainer(model=first.model, train_dataset=rows[25:], dataset_test_size=16)
    assert len(second.eval_dataset) == 16
    assert questions(second.eval_dataset).isdisjoint(questions(rows[:40]))


def test_new_prompts_are_known_as_unseen_among_many_that_were_trained_on():
    rows, columns = [{"question": f"Q{number}"} for number in range(10)], ColumnOptions()
    lineage = [seen_in_training(rows[:6], columns, None, is_stream=False)]
    prompts = Prompts(rows, columns)
    assert prompts.pick(10, unseen_keys(lineage, prompts)).numbers == {6, 7, 8, 9}


def talk(*texts):
    return {
        "messages": [{"role": ["user", "assistant"][n % 2], "content": text} for n, text in enumerate(texts)]
    }


def test_conversations_that_branch_from_one_answer_are_held_out_together():
    rows = [
        talk(f"Q{tree}", f"A{tree}", f"More {branch}", "So.") for tree in range(10) for branch in range(3)
    ]
    held = Prompts(rows, ColumnOptions()).hold_out(4).numbers
    assert held == {3 * tree + branch for tree in {number // 3 for number in held} for branch in range(3)}
    assert len(held) == 6


def test_a_conversation_is_known_without_the_reasoning_of_its_earlier_answers():
    source, stored = (talk("Q", f"{thought}A", "More", "So.") for thought in ("<think>hm</think>\n", ""))
    assert trained_on([source], [stored], ColumnOptions()) == {0}


def first_run(count, size):
    """The lineage of a student of `count` numbered questions, and the rows that it held out."""
    rows = [{"question": f"Q{number}"} for number in range(count)]
    held = Prompts(rows, ColumnOptions()).hold_out(size)
    return [seen_in_training(rows, ColumnOptions(), held, is_stream=False)], list(held.of(rows))


def test_a_new_sheet_with_one_held_out_prompt_is_other_data():
    lineage, held = first_run(12, 2)
    rows = [held[0], *({"question": f"New {number}"} for number in range(40))]
    assert unseen_keys(lineage, Prompts(rows, ColumnOptions())) is None


def test_the_new_prompts_of_a_grown_sheet_make_up_a_larger_test_size():
    lineage, _ = first_run(30, 3)
    prompts = Prompts([{"question": f"Q{number}"} for number in range(80)], ColumnOptions())
    assert [len(unseen_keys(lineage, prompts, size)) for size in (None, 3, 16, 0.2)] == [3, 3, 16, 16]
    assert set(lineage[0].held_out) < unseen_keys(lineage, prompts, 16) - lineage[0].asked
    # A run whose record lists only its first rows may have been trained on any of the others.
    assert len(unseen_keys([Seen(["other"], []), *lineage], prompts, 16)) == 3


def turns_of(talk, steps=6):
    chats = (chat(f"Q {talk} {step}", f"A {talk} {step}") for step in range(steps))
    return [turn for each in chats for turn in each["messages"]]


def in_one_text(turns, ending=""):
    history = "\n".join(f"{turn['role'].title()}: {turn['content']}" for turn in turns[:-1])
    return [{"role": "user", "content": history + ending}, turns[-1]]


@pytest.mark.parametrize(
    "cut",
    [
        lambda turns, end: turns[max(end - 4, 0) : end],
        lambda turns, end: [{"role": "system", "content": f"It is {end} o'clock."}, *turns[:end]],
        lambda turns, end: in_one_text(turns[:end]),
        lambda turns, end: in_one_text(turns[max(end - 6, 0) : end], "\nAssistant:"),
    ],
)
@pytest.mark.parametrize("steps", [6, 40])
def test_a_conversations_turns_are_held_out_together_however_their_rows_begin(cut, steps):
    talks = [turns_of(talk, steps) for talk in range(20)]
    rows = [{"messages": cut(turns, end)} for turns in talks for end in range(2, 2 * steps + 1, 2)]
    held = Prompts(rows, ColumnOptions()).hold_out(2 * steps).numbers
    assert (len(held), len({number // steps for number in held})) == (2 * steps, 2)


def test_a_store_with_new_answers_holds_out_the_conversations_that_its_source_does(teacher, tmp_path):
    talks = [turns_of(talk, 4) for talk in range(6)]
    rows = [{"messages": turns[max(end - 4, 0) : end]} for turns in talks for end in (2, 4, 6, 8)]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    files = f"--dataset_name={tmp_path}/rows.jsonl", f"--output_dir={tmp_path}/store"
    flags = f"--teacher_model_name_or_path={teacher}", "--seq_kd", "--max_completion_length=2"
    assert main(["generate", *files, *flags]) == 0
    store = open_splits(str(tmp_path / "store"), None, False, "train")["train"]
    of_store, of_source = (Prompts(each, ColumnOptions()).hold_out(4).numbers for each in (store, rows))
    assert of_store == of_source
    assert len({number // 4 for number in of_store}) == 1


def test_conversations_that_open_with_one_greeting_are_still_held_out_whole():
    greeting = chat("Hi", "Hello!")["messages"]
    rows = [
        {
            "messages": [
                {"role": "system", "content": f"It is {talk}:{end}."},
                *(greeting + turns_of(talk))[:end],
            ]
        }
        for talk in range(20)
        for end in range(2, 15, 2)
    ]
    held = {number for number in Prompts(rows, ColumnOptions()).hold_out(30).numbers if number % 7}
    assert len(held) == 6 * len({number // 7 for number in held}) > 0


def test_a_prompt_is_known_as_trained_on_wherever_it_stood():
    rows, columns = [{"question": f"Question {number}"} for number in range(3000)], ColumnOptions()
    lineage = [seen_in_training(rows, columns, None, is_stream=False)]
    assert trained_on([{"question": "A new one"}, rows[-1]], (), columns, lineage) == {1}


def test_examples_that_are_drawn_from_other_rows_leave_rows_to_hold_out():
    shots = [chat(f"Q {number}", f"A {number}")["messages"] for number in range(400)]
    rows = [{"messages": shots[number - 1] + shots[number]} for number in range(400)]
    assert 40 <= len(Prompts(rows, ColumnOptions()).hold_out(40).numbers) < 72
    assert len(Prompts(rows, ColumnOptions(), version=2).families) == 400
    by_subject = [{"messages": shots[(number + 4) % 400] + shots[number]} for number in range(400)]
    assert len(Prompts(by_subject, ColumnOptions()).hold_out(40).numbers) == 40


def per_turn(talks, steps=4):
    return [{"messages": turns_of(talk)[: 2 * step]} for talk in talks for step in range(1, steps + 1)]


def run_on(rows, lineage=(), size=None):
    """Returns the lineage after a run on `rows`, and the rows that it held out."""
    prompts = Prompts(rows, ColumnOptions())
    unseen = keys_fit_to_judge(prompts, lineage, size)
    held = None if size == 0 else prompts.hold_out(size or usual_held_out_size(prompts, unseen), unseen or ())
    seen = seen_in_training(rows, ColumnOptions(), held, is_stream=False)
    return [*lineage, seen], [] if held is None else list(held.of(rows))


def test_going_on_from_a_student_keeps_all_the_held_out_turns():
    rows = per_turn(range(100))
    lineage, first = run_on(rows)
    lineage, second = run_on(rows, lineage)
    assert second == first == run_on(rows, lineage)[1]
    assert run_on(per_turn(range(150)), lineage, len(first))[1] == first


def test_a_new_branch_does_not_make_a_trained_conversation_new():
    rows = [conversation(f"Q {talk}", "A", "And?", "B") for talk in range(50)]
    lineage, first = run_on(rows)
    grown = [*rows, *(conversation(f"Q {talk}", "A", "Or?", "C") for talk in range(50))]
    prompts = Prompts(grown, ColumnOptions())
    unseen = prompts.pick(100, keys_fit_to_judge(prompts, lineage, 40)).of(grown)
    assert [row for row in unseen if row in rows] == first


def test_after_a_run_on_all_rows_the_new_ones_judge():
    rows = [{"question": f"Q{number}"} for number in range(140)]
    lineage, _ = run_on(rows[:100], run_on(rows[:100])[0], size=0)
    held = run_on(rows, lineage)[1]
    assert len(held) == 14
    assert all(row in rows[100:] for row in held)


def test_a_conversation_that_goes_on_from_a_trained_one_is_not_scored():
    training, columns = [conversation("Q", "A")], ColumnOptions()
    rows = [conversation("Q", "A", "And?", "B"), conversation("R", "A", "And?", "B")]
    assert (
        trained_on(rows, training, columns)
        == {0}
        == trained_on(rows, (), columns, run_on(training, size=0)[0])
    )
    with_an_example = [conversation("Q", "A", f"And {number}?", "B") for number in range(8)]
    assert not trained_on(with_an_example, training, columns)


@pytest.mark.parametrize("pass_on", [copy.deepcopy, lambda model: model.merge_and_unload().requires_grad_()])
def test_a_students_past_goes_with_its_copies(make_trainer, pass_on):
    rows = [chat(f"Question {number}", "Yes.") for number in range(24)]
    first = make_trainer(train_dataset=rows, dataset_test_size=2, peft_config=LoraConfig())
    first.train()
    with pytest.warns(UserWarning, match="held out only 2 of these prompts"):
        make_trainer(model=pass_on(first.model), train_dataset=rows, dataset_test_size=8)


def test_an_adapter_has_its_bases_past_and_a_loaded_one_says_that_its_own_is_lost(make_trainer, tmp_path):
    rows = [chat(f"Question {number}", "Yes.") for number in range(24)]
    run = {"train_dataset": rows, "output_dir": str(tmp_path / "later"), "dataset_test_size": 8}
    make_trainer(train_dataset=rows, dataset_test_size=2).save_model()
    adapted = get_peft_model(AutoModelForCausalLM.from_pretrained(tmp_path / "run"), LoraConfig())
    adapted.save_pretrained(tmp_path / "plain")
    with pytest.warns(UserWarning, match="held out only 2 of these prompts"):
        make_trainer(model=str(tmp_path / "plain"), **run)
    next(weight for name, weight in adapted.named_parameters() if "lora_B" in name).data += 1
    with pytest.warns(UserWarning, match="Pass its folder as the model"):
        make_trainer(model=adapted, **run)


def test_whole_conversations_are_held_out_as_their_first_turns_were():
    lineage, first = run_on([conversation(f"Q {talk}", "A") for talk in range(30)])
    held = run_on([conversation(f"Q {talk}", "A", "And?", "B") for talk in range(30)], lineage)[1]
    assert [{"messages": row["messages"][:2]} for row in held] == first


@pytest.mark.parametrize("flag", ["--dataset_prompt_field=context", "--dataset_completion_field=context"])
def test_gold_eval_reads_a_stores_source_as_gold_generate_did(gold, teacher, flag):
    gold(f"generate --teacher_model_name_or_path={teacher} --dataset_name=a.jsonl --output_dir=store {flag}")
    gold("train --dataset_name=store --output_dir=run --dataset_test_size=3")
    with pytest.warns(UserWarning, match="only the 3 rows that were held out"):
        found, wanted = (
            json.loads(gold(f"eval --model=run --dataset_name=a.jsonl --json {more}"))["models"][0]
            for more in ("", flag)
        )
    assert found["bits_per_byte"] == wanted["bits_per_byte"]


@pytest.mark.parametrize("flag", ["", "--dataset_completion_field=prompt"])
def test_gold_eval_reads_the_columns_of_the_latest_run(gold, flag):
    gold("train --dataset_name=a.jsonl --output_dir=v1 --dataset_completion_field=context")
    write("a.jsonl", range(26))
    gold(f"train --dataset_name=a.jsonl --output_dir=v2 --model_name_or_path=v1 {flag}")
    found, wanted = (
        json.loads(gold(f"eval --model=v2 --dataset_name=a.jsonl --json {more}"))["models"][0]
        for more in ("", flag or "--dataset_completion_field=completion")
    )
    assert found["bits_per_byte"] == wanted["bits_per_byte"]


@pytest.mark.parametrize(
    "edit",
    [
        lambda text, number: text.replace("one short sentence", "a line"),
        lambda text, number: text.replace("? Thanks.", ""),
        lambda text, number: text.replace("?", "") if number < 10 else text,
    ],
)
def test_a_prompt_that_was_only_tidied_is_still_known_as_trained_on(edit):
    texts = [
        f"Say in one short sentence: {row['messages'][0]['content']}? Thanks." for row in demo_rows()[:40]
    ]
    rows, edited = list(map(chat, texts)), [chat(edit(text, number)) for number, text in enumerate(texts)]
    held = Prompts(rows, ColumnOptions()).hold_out(4)
    run, prompts = seen_in_training(rows, ColumnOptions(), held, False), Prompts(edited, ColumnOptions())
    assert prompts.pick(40, unseen_keys([run], prompts, 40)).numbers == held.numbers


def unseen_after(trained, scored):
    """Returns the numbers of the `scored` prompts that count as unseen, or None if they are other data."""
    rows = list(map(chat, trained))
    run = seen_in_training(rows, ColumnOptions(), Prompts(rows, ColumnOptions()).hold_out(4), False)
    prompts = Prompts(list(map(chat, scored)), ColumnOptions())
    keys = unseen_keys([run], prompts, len(scored))
    return None if keys is None else prompts.pick(len(scored), keys).numbers


def test_an_edited_sheet_passes_no_trained_prompt_off_as_new(monkeypatch):
    bodies = [f"{number} zebras ran to gate {7 * number}" for number in range(38)] + ["Hi", "No"]
    old, new = ([f"{instruction}: {body}" for body in bodies] for instruction in ("Solve", "Work out"))
    held = unseen_after(old, old)
    assert unseen_after(old, new) <= held
    assert unseen_after(old, [*(f"{text}." for text in old[:38]), "An odd row"]) <= held | {38}
    assert unseen_after(old, [f"¿{text.replace(' ran ', ' (ran) ')}?" for text in old]) <= held
    monkeypatch.setattr("gold.data.prompt_keys._MOST_GISTS", 45)
    added = [f"Work out: what {number} owls saw at night" for number in range(10)]
    assert unseen_after(old, added + new) <= {*range(10), *(number + 10 for number in held)}
    monkeypatch.setattr("gold.data.prompt_keys._MOST_GISTS", 30)
    assert unseen_after(old, new) is None


@pytest.mark.parametrize(
    "signs",
    [
        ("x / y", "x * y"),
        ("x × y", "x ÷ y"),
        ("x - y", "x × y"),
        ("(x+4)*2", "(x+4)/2"),
        ("x^2", "x*2"),
        ("x - 3", "x % 3"),
    ],
)
def test_another_sum_of_the_same_numbers_is_a_new_prompt(signs):
    old, new = ([f"What is {985440 + n}{sign} + sin({503958 * n})?" for n in range(1, 40)] for sign in signs)
    assert unseen_after(old, new) is None


@pytest.mark.parametrize(
    ("trained", "edited"),
    [("**both**", "both"), ("red/blue", "red, blue"), ("COVID-19", "COVID 19"), ("ticket - 7", "ticket: 7")],
)
def test_a_sign_in_prose_is_only_punctuation(trained, edited):
    old, new = ([f"{n} zebras {word} ran to gate {7 * n}" for n in range(40)] for word in (trained, edited))
    assert unseen_after(old, new) <= unseen_after(old, old)
