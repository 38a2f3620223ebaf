"""A model writes new prompts, for a run or for a store. The prompts here are model-written."""

import json
from itertools import count

import pytest
import torch
from datasets import load_dataset
from peft import LoraConfig

from gold.cli import main
from gold.generation.base import Generations
from gold.generation.local import ModelGenerator
from gold.rollout.new_prompts import write_prompts
from proving import proves
from support import HUB, chat, save_model, tokenizer, weights
from training.test_varied_prompts import QUESTIONS, RUN, Stop, taught

pytestmark = pytest.mark.filterwarnings("ignore:.*answers are cut off", "ignore:the store will hold only")
INSTRUCTION = "Give the sum in words.\n"
SUMS = [
    f"{INSTRUCTION}{number} and {3 * number} {thing}\n" for number, thing in enumerate(["cats", "owls"] * 6)
]


def replying(replies):
    """Gives `replies` in turn, and after them None. It keeps the requests."""
    waiting = iter(replies)

    def ask(requests):
        ask.requests += requests
        return [next(waiting, None) for _ in requests]

    ask.requests = []
    return ask


@pytest.mark.parametrize(
    ("reply", "fault"),
    [
        (None, "were empty"),
        (SUMS[3].upper(), "were duplicates"),
        (f"{INSTRUCTION}99 and  1 bees", "were duplicates"),
        ("Add 7 and 9 cats, and be quick about it", "lacked words"),
        (f"{INSTRUCTION}7 and {'9 ' * 99}cats", "were far shorter or longer"),
        (f'{INSTRUCTION}{{"sum": "7 and 9"}}', "had signs"),
        (f"{INSTRUCTION}7 и 9 кошек", "had signs or a script"),
        (f"Sure: {INSTRUCTION}7 and 9 cats", "had the writer's own words"),
        (f"{INSTRUCTION}7 and 9 cats\n\nWant more", "had the writer's own words"),
        ("Write another in the same form, with other details.", "repeated the request"),
    ],
)
def test_duplicates_and_broken_prompts_are_left_out(reply, fault):
    good = f"{INSTRUCTION}70 and 9 dogs"
    judged = {"give the sum in words. 99 and 1 bees"}
    with pytest.warns(UserWarning, match=f"only 1 of 2 new prompts were usable.* {fault}"):
        written = write_prompts(replying([reply, good, good]), 2, SUMS, None, 0, judged)
    assert written.prompts == [f"{good}\n"]


@pytest.mark.parametrize(
    "form", ["Sure! Here's another one:\n\n{}", 'Here is a message with other details:\n"{}"', '"{}"', "{}"]
)
def test_a_chat_models_own_words_are_no_part_of_a_prompt(form):
    prompt = f"{INSTRUCTION}70 and 9 dogs"
    assert write_prompts(replying([form.format(prompt)]), 1, SUMS, None, 0, ()).prompts == [f"{prompt}\n"]


@pytest.mark.parametrize("real", [["Here is a review:\nGood."], []])
def test_a_prompt_may_introduce_its_own_text(real):
    prompt = "Here is a review:\nToo long. Is it kind?"
    assert write_prompts(replying([prompt]), 1, real, "Reviews", 0, ()).prompts == [prompt]


def test_a_model_that_cannot_write_prompts_is_given_up_after_one_round():
    ask = replying(f'{{"sum": {number}}}' for number in count())
    with pytest.raises(ValueError, match="name a general chat model as prompt_writer"):
        write_prompts(ask, 500, SUMS, None, 0, ())
    assert len(ask.requests) == 32


def test_a_small_task_that_gets_no_prompts_is_named_and_ends_no_run():
    with pytest.warns(UserWarning, match="only 0 of 9 .* They were to be like 'hi'"):
        assert write_prompts(replying(["hi"] * 99), 9, ["hi"], None, 0, (), must_succeed=False).prompts == []


@pytest.mark.slow
def test_a_run_is_long_enough_for_its_new_prompts(make_trainer):
    trainer = make_trainer(**RUN | {"max_steps": -1, "new_prompts": 6000})
    assert trainer.args.num_train_epochs * len(QUESTIONS) > 2 * 6000


@pytest.mark.slow
def test_a_store_varies_prompts_that_have_examples(generate):
    example = chat("Count the cats among 2 cats?", "Two.")["messages"]
    rows = generate(
        [{"messages": example + chat(each)["messages"]} for each in QUESTIONS], "--varied_prompts=4"
    )
    varied = [row["messages"] for row in rows["train"] if row["prompt_source"] == "varied"]
    assert [turns[1]["content"] for turns in varied] == ["Two."] * 4


def test_a_description_alone_will_do_and_a_higher_count_repeats_the_earlier_requests():
    few, many = (replying(f"Prompt {number}" for number in count()) for _ in range(2))
    assert write_prompts(few, 40, [], "Sums {x}.", 0, ()).prompts == [f"Prompt {n}" for n in range(40)]
    write_prompts(many, 90, [], "Sums {x}.", 0, ())
    assert many.requests[:64] == few.requests
    assert len({request.key for request in many.requests}) == 96
    assert all("Sums {x}." in request.turns[0]["content"] for request in many.requests)
    shown = {turn["content"] for request in many.requests for turn in request.turns[1::2]}
    assert shown == {f"Prompt {number}" for number in range(8)}


@pytest.fixture
def writing(monkeypatch):
    """Has the tiny models, whose weights are random, reply well to requests. Gives what they were asked."""
    asked, usual, pieces = [], ModelGenerator.generate, tokenizer("pieces")

    def generate(generator, prompts, config):
        texts = pieces.batch_decode([list(prompt) for prompt in prompts])
        if not (texts and "Write one such message" in texts[0]):
            return usual(generator, prompts, config)
        asked.extend((generator.model.name_or_path, text) for text in texts)
        numbers = torch.randint(10**6, [len(texts)]).tolist()
        replies = [
            f"Fly to gate {number}." if "Fly to" in text else f"Count the bats among {number} bats?"
            for number, text in zip(numbers, texts, strict=True)
        ]
        ids = pieces(replies, add_special_tokens=False)["input_ids"]
        return Generations([[*each, config.eos_token_id[0]] for each in ids])

    monkeypatch.setattr(ModelGenerator, "generate", generate)
    return asked


def listed(folder):
    return [json.loads(line)["prompt"] for line in (folder / "gold_prompts.jsonl").read_text().splitlines()]


@pytest.mark.slow
@proves("new_prompts", "task_description")
def test_a_run_is_taught_new_prompts_that_owe_nothing_to_the_held_out_ones(make_trainer, writing, tmp_path):
    system = {"role": "system", "content": "Be brief."}
    rows = [{"messages": [system, *chat(question)["messages"]]} for question in QUESTIONS]
    settings = {"train_dataset": rows, "vary_prompts": None, "dataset_test_size": 4, "max_steps": 12}
    trainer = make_trainer(**RUN | settings, new_prompts=20, task_description="Counting animals.")
    seen, written = taught(trainer), listed(tmp_path / "run")
    assert len(set(written)) == 20
    new = [each for each in seen if each.question in written]
    assert len(new) > 4
    assert all(each.prompt[0] == system and each.sampled_by == "teacher" for each in new)
    held = [row["messages"][1]["content"] for row in trainer.eval_dataset]
    assert all("Counting animals." in text and not any(map(text.__contains__, held)) for _, text in writing)


@pytest.mark.slow
@pytest.mark.parametrize("more", [{}, {"peft_config": LoraConfig()}], ids=["plain", "adapter"])
def test_a_resumed_run_has_the_same_new_prompts_without_asking_again(make_trainer, writing, tmp_path, more):
    run = RUN | more | {"new_prompts": 10}
    whole = make_trainer(**run, output_dir=str(tmp_path / "whole"))
    whole.train()
    make_trainer(**run, callbacks=[Stop(4)]).train()
    writing.clear()
    resumed = make_trainer(**run)
    resumed.train(resume_from_checkpoint=True)
    assert not writing
    assert torch.equal(weights(resumed.model), weights(whole.model))


@pytest.mark.slow
@proves("prompt_writer")
def test_each_specialist_writes_its_own_unless_another_model_is_named(
    make_trainer, writing, teacher, tmp_path
):
    other, writer = (save_model(tmp_path / name, "pieces", seed=3) for name in ("other", "writer"))
    # As pandas writes a column of whole numbers that has a gap.
    rows = [chat(question) | {"teacher_id": f"{number % 2}.0"} for number, question in enumerate(QUESTIONS)]
    run = RUN | {"train_dataset": rows, "teacher_model": {"0": teacher, "1": other}, "new_prompts": 8}
    make_trainer(**run).train()
    for name, own in ((teacher, QUESTIONS[::2]), (other, QUESTIONS[1::2])):
        texts = "".join(text for model, text in writing if model == str(name))
        assert [question for question in QUESTIONS if question in texts] == own
    writing.clear()
    make_trainer(**run, prompt_writer=str(writer)).train()
    assert {model for model, _ in writing} == {str(writer)}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"new_prompts": 4, "vary_prompts": 0}, "vary_prompts must be above 0"),
        ({"new_prompts": 10**6}, "over the limit"),
        ({"task_description": "Sums."}, "task_description needs new_prompts"),
        ({"new_prompts": 4, "vary_prompts": None, "max_steps": 3}, "new_prompts would do nothing"),
        ({"new_prompts": 4, "prompt_writer": "http://127.0.0.1:1"}, "make it the teacher"),
        ({"new_prompts": 4}, "only 0 of 4 new prompts were usable"),
    ],
)
def test_a_run_that_would_get_no_new_prompts_does_not_start(make_trainer, settings, message):
    with pytest.raises(ValueError, match=message):
        make_trainer(**RUN | settings).train()


@pytest.fixture
def generate(teacher, tmp_path):
    """Runs the command, on `rows` if there are any. Returns the store's splits, or else the exit status."""

    def run(rows, *flags, teacher=teacher):
        (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
        flags = [*flags, "--max_completion_length=4", f"--output_dir={tmp_path}/store"]
        flags += [f"--dataset_name={tmp_path}/rows.jsonl"] * bool(rows)
        flags += [f"--teacher_model_name_or_path={teacher}"] * bool(teacher)
        return main(["generate", *flags]) or load_dataset(f"{tmp_path}/store", cache_dir=tmp_path / "cache")

    return run


def questions(split):
    return [row["messages"][-2]["content"] for row in split]


@pytest.mark.slow
def test_a_store_gains_rows_and_holds_out_what_a_run_would(
    generate, writing, make_trainer, student, tmp_path
):
    rows = [chat(question, "MINE") | {"note": "Of this row."} for question in QUESTIONS]
    store = generate(rows, "--new_prompts=7", "--varied_prompts=9")
    held = make_trainer(train_dataset=rows, dataset_test_size=None).eval_dataset
    assert questions(store["test"]) == questions(held)
    assert not any(question in text for question in questions(held) for _, text in writing)
    assert list(store["train"]["prompt_source"]) == [None] * 10 + ["written"] * 7 + ["varied"] * 9
    assert len({*questions(store["train"]), *questions(held)}) == 28
    new = store["train"].select(range(10, 26))
    assert questions(new) == listed(tmp_path / "store")
    assert {(row["is_by_teacher"], row["note"], row["source_row"]) for row in new} == {(True, None, None)}

    flags = [f"--model_name_or_path={student}", f"--dataset_name={tmp_path}/store", "--max_steps=2"]
    assert main(["train", *flags, f"--output_dir={tmp_path}/student"]) == 0
    answers = (tmp_path / "student/gold_answers.jsonl").read_text().splitlines()
    assert [json.loads(line)["prompt"][0]["content"] for line in answers] == questions(held)


@pytest.mark.slow
def test_a_store_can_be_topped_up_but_not_from_other_prompts(generate, writing, capsys):
    rows = list(map(chat, QUESTIONS))
    first = questions(generate(rows, "--new_prompts=7")["train"])
    assert questions(generate(rows[::-1], "--new_prompts=40")["train"])[10:17] == first[10:]
    assert len(writing) == 64
    assert generate([*rows, chat("Count the ants?")], "--new_prompts=40") == 1
    assert "were made from other prompts" in capsys.readouterr().err
    assert len(writing) == 64


@pytest.mark.slow
def test_a_chat_server_writes_a_store_from_a_description_and_is_paid_once(generate, served):
    served.card |= {"owned_by": "someone"}
    served.reply, numbers, seeds = "Seven.", count(), []

    def fault(path, body):
        if "Write one such message" not in str(body):
            return None
        number = next(numbers)
        if number == 40:
            return 401, "no credit"
        seeds.append(body["seed"])
        return 200, {"choices": [{"message": {"content": f"Sum {number}?"}, "finish_reason": "stop"}]}

    served.fault = fault
    flags = f"--teacher_model_server_url={served.url}", "--task_description=Sums.", "--new_prompts=40"
    assert generate([], *flags, teacher=None) == 1
    store = generate([], *flags, teacher=None)
    assert len(seeds) == len(set(seeds)) == 64
    assert (len(store["train"]), len(store["test"])) == (36, 4)
    requests = [body["messages"] for _, body in served.requests if "Write one such" in str(body)]
    assert {turn["content"] for turns in requests for turn in turns}.isdisjoint(questions(store["test"]))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:the store will hold only text")
def test_a_servers_failure_to_write_prompts_is_named_and_asked_again(generate, served, capsys):
    served.card |= {"owned_by": "someone"}
    served.reply, numbers, errors = "Seven.", count(), [(400, "exceeds the context size")]

    def fault(path, body):
        choice = {"message": {"content": f"Sum {next(numbers)}?"}, "finish_reason": "stop"}
        return next(iter(errors), (200, {"choices": [choice]})) if "Write one such" in str(body) else None

    served.fault = fault
    flags = f"--teacher_model_server_url={served.url}", "--task_description=Sums.", "--new_prompts=20"
    assert generate([], *flags, teacher=None) == 1
    assert "exceeds the context size" in capsys.readouterr().err
    errors.clear()
    assert len(generate([], *flags, teacher=None)["train"]) == 18


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rows", "flags", "message"),
    [
        ([chat("Why?")], ["--varied_prompts=4"], "at least 10 prompts"),
        ([{"text": "Once upon a time"}], ["--new_prompts=4"], "no row has a prompt"),
        ([chat("Why?")], ["--new_prompts=4", "--reward_funcs=a.py:b"], "cannot be used with reward_funcs"),
        ([], ["--new_prompts=4"], "--dataset_name is required, or else --task_description"),
    ],
)
def test_what_cannot_give_a_store_new_prompts_is_refused(generate, capsys, rows, flags, message):
    assert generate(rows, *flags) == 1
    assert message in capsys.readouterr().err


@pytest.mark.slow
def test_a_real_chat_model_writes_prompts_of_the_task(generate):
    cities = ["Oslo", "Lima", "Rome", "Cairo", "Delhi", "Seoul", "Paris", "Tokyo", "Bern", "Quito"]
    rows = [chat(f"What is the weather in {city}?") for city in cities]
    store = generate(rows, "--new_prompts=4", f"--prompt_writer={HUB['smollm2']}")
    written = questions(store["train"])[8:]
    assert len(set(written)) >= 2
    assert all(prompt.startswith("What is the weather in ") for prompt in written)


def under(system, question):
    return {"messages": [{"role": "system", "content": system}, *chat(question)["messages"]]}


TWO_TASKS = [under("Count.", each) for each in QUESTIONS] + [
    under("Book.", f"Fly to gate {97 * number}.") for number in range(12)
]


def keeps_to_its_task(turns):
    return (turns[0]["content"] == "Book.") == turns[1]["content"].startswith("Fly")


@pytest.mark.slow
def test_a_run_keeps_new_and_varied_prompts_under_their_own_system_turn(make_trainer, writing):
    seen = taught(make_trainer(**RUN | {"train_dataset": TWO_TASKS, "max_steps": 18}, new_prompts=12))
    assert len({each.question for each in seen}) > 50
    assert all(keeps_to_its_task(each.prompt) for each in seen)


@pytest.mark.slow
@pytest.mark.parametrize(
    "rows", [TWO_TASKS, [under(f"Be {n}.", each) for n, each in enumerate(QUESTIONS)]], ids=["tasks", "own"]
)
def test_so_does_a_store_which_keeps_its_rows_when_they_move_or_grow(generate, writing, rows):
    first = generate(rows, "--new_prompts=5", "--varied_prompts=20")["train"]
    second = generate(rows[::-1], "--new_prompts=30", "--varied_prompts=25")["train"]
    assert set(first["row_key"]) <= set(second["row_key"])
    assert list(second["prompt_source"]).count("written") == 30
    assert rows is not TWO_TASKS or all(map(keeps_to_its_task, second["messages"]))


@pytest.mark.slow
def test_a_stores_writer_is_known_by_its_weights(generate, writing, tmp_path, capsys):
    rows, writer = list(map(chat, QUESTIONS)), save_model(tmp_path / "writer", "pieces", seed=3)
    first = questions(generate(rows, "--new_prompts=4", f"--prompt_writer={writer}")["train"])
    assert questions(generate(rows, "--new_prompts=4", f"--prompt_writer={writer}/")["train"]) == first
    save_model(tmp_path / "writer", "pieces", seed=4)
    assert generate(rows, "--new_prompts=4", f"--prompt_writer={writer}") == 1
    assert "another writer" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("failure", ["rejected", "cut off"])
def test_a_request_that_fails_does_not_block_the_store(generate, served, capsys, failure):
    served.card |= {"owned_by": "someone"}
    served.reply, numbers = "Seven.", count()

    def fault(path, body):
        if "Write one such message" not in str(body):
            return None
        number = next(numbers)
        if failure == "rejected" and number == 3:
            return 400, "the content filter objects"
        reason = "length" if failure == "cut off" and 0 < number < 64 else "stop"
        return 200, {"choices": [{"message": {"content": f"Sum {number}?"}, "finish_reason": reason}]}

    served.fault = fault
    flags = f"--teacher_model_server_url={served.url}", "--task_description=Sums.", "--new_prompts=16"
    if failure == "cut off":
        assert generate([], *flags, teacher=None) == 1
        assert "raise max_completion_length" in capsys.readouterr().err
    store = generate([], *flags, teacher=None)
    assert len(store["train"]) + len(store["test"]) == 16
    assert next(numbers) == (96 if failure == "cut off" else 32)


@pytest.mark.slow
def test_a_run_records_its_new_prompts_as_trained_on_and_keeps_their_list(
    writing, student, teacher, tmp_path
):
    (tmp_path / "rows.jsonl").write_text("\n".join(json.dumps(chat(each)) for each in QUESTIONS))
    run, short = tmp_path / "run", "--max_completion_length=4"
    flags = ["train", f"--model_name_or_path={student}", f"--teacher_model_name_or_path={teacher}", short]
    flags += [f"--dataset_name={tmp_path}/rows.jsonl", f"--output_dir={run}", "--new_prompts=6"]
    assert main([*flags, "--max_steps=4", "--save_steps=4"]) == 0
    written = listed(run)
    assert main([*flags, "--max_steps=6", "--resume_from_checkpoint=true"]) == 0
    assert listed(run) == written
    with pytest.warns(UserWarning, match="learnt from this data, and none of it was held out"):
        main(
            [
                "eval",
                f"--model={run}",
                f"--teacher={teacher}",
                f"--dataset_name={run}/gold_prompts.jsonl",
                short,
            ]
        )
    assert main(["check", *flags[1:], "--max_steps=4", f"--prompt_writer={tmp_path}/none"]) == 1


@pytest.mark.slow
def test_the_training_rows_of_such_a_store_neither_judge_nor_get_rewards(generate, make_trainer):
    rows = generate(list(map(chat, QUESTIONS)), "--varied_prompts=20")["train"]
    assert make_trainer(train_dataset=rows, dataset_test_size=None).eval_dataset is None
    with pytest.raises(ValueError, match="Judge the student on its test split"):
        make_trainer(train_dataset=rows, dataset_test_size=2)
    plain = [chat(f"Spell {number}.") for number in range(20)]
    held = make_trainer(train_dataset=[*rows, *plain], dataset_test_size=None).eval_dataset
    assert [row in plain for row in held] == [True, True]
    with pytest.raises(ValueError, match="20 rows of the store have written or varied prompts"):
        make_trainer(train_dataset=rows, lmbda=1.0, num_generations=2, reward_funcs=lambda prompts, **_: [])


@pytest.mark.slow
@pytest.mark.parametrize(("flags", "held"), [([], 2), (["--dataset_test_size=5"], 5)])
def test_its_test_split_does_not_stand_in_for_that_of_other_data(
    generate, student, teacher, tmp_path, flags, held
):
    generate(list(map(chat, QUESTIONS)), "--varied_prompts=4")
    rows = [chat(f"Spell {number}.") | {"teacher_id": "live"} for number in range(20)]
    (tmp_path / "live.jsonl").write_text("\n".join(map(json.dumps, rows)))
    teachers = json.dumps({"stored": str(tmp_path / "store"), "live": teacher})
    flags = [*flags, f"--model_name_or_path={student}", f"--teacher_model_name_or_path={teachers}"]
    flags += [f"--dataset_name={tmp_path}/live.jsonl", f"--output_dir={tmp_path}/run"]
    assert main(["train", *flags, "--max_steps=1", "--max_completion_length=4"]) == 0
    answers = (tmp_path / "run/gold_answers.jsonl").read_text().splitlines()
    assert sorted("Spell" in line for line in answers) == [False] * 2 + [True] * held
