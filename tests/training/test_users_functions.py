"""Tools, environments and rewards as people write them: with shared state, chance and helpers."""

import asyncio
import contextlib
import decimal
import io
import json
import os
import random
import sqlite3
import subprocess
import sys
import threading
import time
from functools import partial

import numpy as np
import pytest
import torch
from datasets import Dataset, load_dataset
from families import pair
from transformers import GenerationConfig, TrainerCallback

from gold import GOLDCollator, GOLDTrainer
from gold.cli import main
from gold.data.tokenize import ExampleTokenizer, RunFacts
from gold.rollout.functions import FunctionError
from gold.rollout.tool_loop import ToolLoop
from gold.rollout.tools import Session, Toolbox
from gold.tokens.calls import tool_call
from support import Recording, chat, weights
from training.test_tools import ASKED, Script, calling, written

QUESTIONS = [{"question": f"Say {number}."} for number in range(12)]


def results_of(tool, samples, timeout=30):
    """What each of several samples reads when all call `tool` in the same turn."""
    tokenizer, toolbox = GOLDCollator(pair("qwen2_5", "qwen2_5")).pair_tokenizer, Toolbox(tool, None, timeout)
    tokenizer.run = RunFacts(add_tools=toolbox.schemas)
    turns = [calling(tool.__name__), {"role": "assistant", "content": "Done."}]
    script = Script(written(tokenizer.encoders[0], turns, tokenizer.read(ASKED)))
    config = GenerationConfig(max_new_tokens=300)
    writer = ToolLoop(ExampleTokenizer([tokenizer]), None, script, config, toolbox, None)
    return [example.prompt[-1]["content"] for example in writer.answer([ASKED] * samples)]


def test_each_sample_reads_what_its_own_code_printed():
    numbers = iter(range(4))

    def run() -> str:
        """Runs code."""
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            time.sleep(0.02)
            print(next(numbers), end="")
        return printed.getvalue()

    stdout = sys.stdout
    assert results_of(run, 4) == ["0", "1", "2", "3"]
    assert sys.stdout is stdout


def test_a_call_that_hangs_leaves_the_folder_and_the_output_as_they_were(tmp_path):
    released, before = threading.Event(), (os.getcwd(), sys.stdout)

    def run() -> str:
        """Runs code."""
        seen = os.getcwd()
        if not released.is_set():
            released.set()
            os.chdir(tmp_path)
            sys.stdout = io.StringIO()
            threading.Event().wait()
        return seen

    assert results_of(run, 2, timeout=0.5)[1] == before[0]
    assert (os.getcwd(), sys.stdout) == before


def test_functions_that_change_the_folder_keep_theirs_and_the_run_its_own(
    make_trainer, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "sandbox").mkdir()
    (tmp_path / "sandbox/score").write_text("1")
    (tmp_path / "rewards.py").write_text(
        "import os, pathlib\nos.chdir('sandbox')\ndef read(completion_ids, **_):\n"
        "    return [ids[0] * int(pathlib.Path('score').read_text()) for ids in completion_ids]\n"
    )
    trainer = make_trainer(output_dir="out", reward_funcs="rewards.py:read", num_generations=2, lmbda=1.0)
    trainer.train()
    trainer.save_model()
    assert (tmp_path / "out/model.safetensors").exists()


def test_a_later_run_starts_in_the_working_folder_and_a_new_output_stays(make_trainer, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "stdout", sys.stdout)
    (tmp_path / "scratch").mkdir()
    output, folders = io.StringIO(), []

    def leaving(completion_ids, **_):
        folders.append(os.getcwd())
        os.chdir(tmp_path / "scratch")
        sys.stdout = output
        return first_id(completion_ids)

    for _ in range(2):
        make_trainer(reward_funcs=leaving, num_generations=2, lmbda=1.0, max_steps=2).train()
    assert folders == [str(tmp_path), str(tmp_path / "scratch")] * 2
    assert sys.stdout is output


def test_a_reward_that_draws_random_numbers_resumes_exactly(make_trainer):
    def noisy(completions, **_):
        return [random.random() + np.random.random() + torch.rand(()).item() for _ in completions]

    settings = {"num_generations": 2, "lmbda": 1.0, "max_steps": 4, "save_strategy": "steps", "save_steps": 2}
    whole = make_trainer(reward_funcs=noisy, **settings)
    whole.train()
    resumed = make_trainer(reward_funcs=noisy, **settings)
    resumed.train(f"{whole.args.output_dir}/checkpoint-2")
    assert torch.equal(weights(whole.model), weights(resumed.model))


def test_a_tool_has_the_programs_precision():
    def third() -> str:
        """Divides."""
        return str(decimal.Decimal(1) / 3)

    with decimal.localcontext(prec=3):
        assert results_of(third, 1) == ["0.333"]


def test_math_verify_in_a_tool_is_told_to_leave_its_thread():
    from math_verify import parse

    def check() -> str:
        """Reads a number."""
        return str(parse("$3$")[0])

    with pytest.raises(FunctionError, match="Set tool_timeout=0"):
        results_of(check, 1)
    assert results_of(check, 1, timeout=0) == ["3"]


def test_an_async_tool_that_needs_the_trainers_thread_stops_the_run():
    with contextlib.closing(sqlite3.connect(":memory:")) as database:

        async def ask():
            """Asks the database."""
            return database.execute("select 1").fetchall()

        with pytest.raises(FunctionError, match="Make it a plain function"):
            results_of(ask, 1, timeout=0)


def test_a_partial_is_named_as_the_cause():
    with pytest.raises(ValueError, match="is a partial object"):
        Toolbox(partial(results_of, samples=1), None, 30)


def test_a_functions_own_metric_is_not_taken_for_the_reward(make_trainer):
    def logging(completions, log_metric, **_):
        log_metric("reward", 77)
        return [1] * len(completions)

    metrics = make_trainer(reward_funcs=logging, num_generations=2, lmbda=1.0).evaluate(QUESTIONS[:2])
    assert (metrics["eval_reward"], metrics["eval_reward_2"]) == (1, 77)


@pytest.mark.filterwarnings("ignore")
def test_users_functions_read_the_sources_answer_in_a_stores_messages(make_trainer, teacher, tmp_path):
    rows = [chat("Say 1.", "One."), chat("Say 2.", "Two.")]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    flags = f"--dataset_name={tmp_path}/rows.jsonl", f"--output_dir={tmp_path}/store", "--seq_kd"
    assert (
        main(["generate", f"--teacher_model_name_or_path={teacher}", *flags, "--max_completion_length=4"])
        == 0
    )
    seen = set()

    def reward(messages, completion_ids, **_):
        seen.update(turns[-1]["content"] for turns in messages)
        return first_id(completion_ids)

    stored = load_dataset(str(tmp_path / "store"), split="train")
    make_trainer(train_dataset=stored, reward_funcs=reward, num_generations=2, lmbda=1.0).train()
    assert seen == {"One.", "Two."}

    def score(completions, rows):
        return {"own": sum(row["messages"][-1]["content"] in ("One.", "Two.") for row in rows)}

    assert make_trainer(score_completions=score).evaluate(stored)["eval_own"] == 2


def test_async_tools_still_overlap():
    arrived = []

    async def meet() -> int:
        """Waits for the others."""
        arrived.append(None)
        while len(arrived) < 3:
            await asyncio.sleep(0.01)
        return len(arrived)

    assert results_of(meet, 3) == ["3"] * 3


def test_a_tool_that_catches_the_error_of_its_thread_stops_the_run():
    with contextlib.closing(sqlite3.connect(":memory:")) as database:

        def ask():
            try:
                return database.execute("select 1").fetchall()
            except sqlite3.Error as error:
                return f"SQL error: {error}"

        with pytest.raises(FunctionError, match="Set tool_timeout=0"):
            Session({"ask": ask}, None, 30).answer([tool_call("ask", {})])


def guessing(draw, asked):
    class Guessing:
        def reset(self, **_):
            asked.append(f"Guess {draw()}.")
            return asked[-1]

    return Guessing


DRAWS = [random.random, np.random.random, lambda: torch.rand(()).item()]


@pytest.mark.parametrize("draw", DRAWS)
def test_a_rows_samples_share_a_task_that_is_new_at_each_step(make_trainer, draw):
    asked = []
    options = {"lmbda": 1.0, "num_generations": 2, "per_device_train_batch_size": 4, "max_steps": 3}
    rows = [{"prompt": ""}] * 2
    make_trainer(train_dataset=rows, environment_factory=guessing(draw, asked), **options).train()
    assert asked[::2] == asked[1::2]
    assert (len(asked), len(set(asked))) == (12, 6)


@pytest.mark.parametrize("is_seeded", [True, False])
def test_models_are_compared_only_on_the_same_task(make_trainer, is_seeded):
    draw = random.random if is_seeded else random.Random(0).random
    rows = {"train_dataset": QUESTIONS, "eval_dataset": [{"question": "Which?"}] * 3}
    trainer = make_trainer(environment_factory=guessing(draw, []), lmbda=1.0, **rows)
    trainer.train()
    comparison = trainer.write_report().comparison
    tasks = {tuple(answer.question for answer in result.answers) for result in comparison.results}
    assert (len(tasks) == 1) == is_seeded
    assert all(len(set(each)) == 3 for each in tasks)
    assert any("different tasks" in caveat for caveat in comparison.caveats) != is_seeded
    assert is_seeded or comparison.references == [None] * 3


def first_id(completion_ids, **_):
    return [float(ids[0]) for ids in completion_ids]


def test_copies_that_a_transform_changes_are_still_compared(make_trainer):
    def with_persona(columns):
        return columns | {"system": [f"Be {random.random()}." for _ in columns["question"]]}

    rows = Dataset.from_list(QUESTIONS).with_transform(with_persona)
    asked = []
    functions = {"reward_funcs": first_id, "environment_factory": guessing(random.random, asked)}
    trainer = make_trainer(train_dataset=rows, lmbda=1.0, num_generations=2, **functions)
    trainer.train()
    assert asked[::2] == asked[1::2]
    assert trainer.state.log_history[0]["reward_std"] > 0


def test_rewards_that_are_only_logged_need_no_copies(make_trainer):
    trainer = make_trainer(reward_funcs=first_id, lmbda=1.0, distillation_weight=1.0, num_generations=1)
    trainer.train()
    assert "reward" in trainer.state.log_history[0]


def test_a_reward_is_told_that_a_store_lacks_its_sources_question(make_trainer, teacher, tmp_path):
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, QUESTIONS[:2])))
    files = f"--dataset_name={tmp_path}/rows.jsonl", f"--output_dir={tmp_path}/store"
    assert (
        main(["generate", f"--teacher_model_name_or_path={teacher}", *files, "--max_completion_length=4"])
        == 0
    )
    rows = load_dataset(f"{tmp_path}/store", split="train", cache_dir=tmp_path / "cache")
    options = {"reward_funcs": lambda question, **_: [0] * len(question), "lmbda": 1.0, "num_generations": 2}
    with pytest.raises(ValueError, match=r"'question'.*only as `prompts`"):
        make_trainer(train_dataset=rows, **options).train()


def test_a_rewarded_student_is_judged_with_the_room_that_it_had(make_trainer, monkeypatch):
    monkeypatch.setattr("gold.evaluation.run.answer_room", lambda _: 1)
    options = {"lmbda": 1.0, "num_generations": 2, "max_completion_length": None, "max_length": 48}
    trainer = make_trainer(train_dataset=QUESTIONS, dataset_test_size=2, reward_funcs=first_id, **options)
    comparison = trainer.write_report().comparison
    assert max(len(answer.ids) for answer in comparison.results[1].answers) > 1


PROGRAM = """
import functools, re, time
from gold.rollout.functions import code_fingerprint
from beside import weight, other

STEPS, BONUS, WEIGHTS, PATTERN = 10, 1, {"a": 1}, re.compile("a+")
calls, log, start = 0, [], time.time()

@functools.cache
def score(text):
    return BONUS * WEIGHTS["a"] * PATTERN.search(text).start() * weight()

def reward(completions, **_):
    global calls
    calls += 1
    log.append(time.time() - start)
    return [score(each) for each in completions]

class Base:
    def __call__(self, completions, **_):
        return reward(completions)

class Judge(Base):
    def __init__(self, scale=1):
        self.scale, self.began = scale, time.time()

def made(function):
    return lambda **arguments: function(**arguments)

def fingerprints():
    return [code_fingerprint([each]) for each in (reward, judge, made(reward))]

judge = Judge()
for edit in [
    "STEPS = 20; start = judge.began = 0; reward(['a'])",
    "BONUS = 2",
    "WEIGHTS['a'] = 2",
    "PATTERN = re.compile('b+')",
    "weight = other",
    "judge.scale = 2",
]:
    before = fingerprints()
    exec(edit)
    print(sum(one != two for one, two in zip(before, fingerprints())), end="")
"""


def test_a_reward_in_the_program_is_known_by_its_helpers_and_not_by_its_settings(tmp_path):
    (tmp_path / "beside.py").write_text("def weight():\n    return 1\n\ndef other():\n    return 2\n")
    (tmp_path / "train.py").write_text(PROGRAM)
    assert subprocess.check_output([sys.executable, tmp_path / "train.py"], text=True) == "033331"


@pytest.mark.parametrize("name", ["lmbda", "beta", "temperature", "use_uld_loss", "num_generations"])
def test_trls_attributes_are_not_passed_over(make_trainer, name):
    class Schedule(TrainerCallback):
        def on_step_end(self, *_, **__):
            setattr(trainer, name, 0.25)

    trainer = make_trainer(callbacks=[Schedule()])
    with pytest.raises(ValueError, match=f"does not read trainer.{name}"):
        trainer.train()


def test_a_loss_that_gold_would_never_call_is_refused(make_trainer):
    class Mine(GOLDTrainer):
        def generalized_jsd_loss(self, *_):
            return 0

    with pytest.raises(ValueError, match="never calls generalized_jsd_loss"):
        make_trainer(Mine).train()


def test_a_loss_of_ones_own_may_have_its_own_beta_but_gets_no_logits(make_trainer):
    class Mine(Recording):
        def compute_loss(self, model, inputs, **options):
            self.beta = 0.5
            loss, outputs = super().compute_loss(model, inputs, return_outputs=True, **options)
            with pytest.raises(ValueError, match="returns no logits"):
                outputs.logits.sum()
            return self.beta * loss

    assert make_trainer(Mine).train().global_step == 2


def test_a_prefill_is_not_taught_as_the_answer(make_trainer):
    with pytest.raises(ValueError, match="ends with the assistant's turn 'Step by step:'"):
        make_trainer(train_dataset=[{"prompt": chat(f"{n}?", "Step by step:")["messages"]} for n in range(3)])
    answered = [{"prompt": chat(f"{n}?", f"{n}.")["messages"]} for n in range(3)]
    assert make_trainer(train_dataset=answered).train().global_step == 2


def test_a_sharegpt_question_has_the_answer_beside_it(make_trainer):
    trainer = make_trainer()
    row = {"conversations": [{"from": "human", "value": "Why?"}], "answer": "So."}
    assert trainer.data_collator.pair_tokenizer.read(row).completion == "So."
