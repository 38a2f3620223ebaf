"""Rewards: TRL's calling convention, and the policy gradient by its definition."""

import copy
import json
import runpy
import sys
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest
import torch
from families import family
from transformers import AutoModelForCausalLM

from gold import Aligner, GOLDCollator
from gold.cli import main
from gold.data.samples import with_sample
from gold.data.stored import TeacherInfo, write_text
from gold.data.tensors import last_turns
from gold.generate.filtering import with_rewards
from gold.rollout.answers import as_written
from gold.rollout.functions import load_function
from gold.rollout.rewards import Rewards
from proving import proves
from support import ONE_SGD_STEP, ROOT, Recording, chat, losses, tokenizer, weights

ROWS = [{**chat("A"), "level": 1}, {"prompt": "Why so?", "weight": 2.0}, {**chat("B", "12"), "level": 3}]
SAMPLING = {
    "train_dataset": ROWS,
    "lmbda": 1.0,
    "num_generations": 3,
    "per_device_train_batch_size": 9,
    "train_sampling_strategy": "sequential",
    **ONE_SGD_STEP,
}


def first_id(completion_ids, **_):
    return [None if ids[0] % 5 == 0 else ids[0] / 100 for ids in completion_ids]


async def last_id(completion_ids, **_):
    return np.array([ids[-1] % 7 for ids in completion_ids])


@pytest.fixture
def make(make_trainer):
    return lambda **options: make_trainer(Recording, **{**SAMPLING, "reward_funcs": first_id, **options})


def update(trainer):
    before = weights(trainer.model)
    trainer.train()
    return before - weights(trainer.model)


@proves("reward_weights", "distillation_weight")
@pytest.mark.parametrize(("rows", "accumulation", "temperature"), [(9, 1, 0.6), (1, 9, 1.0)])
def test_the_gradient_is_the_teachers_share_and_the_policys(
    make, student, rows, accumulation, temperature, monkeypatch
):
    # Several chunks to a batch, each of which looks back at the one before.
    monkeypatch.setattr("gold.loss.criterion.chunk_size_for", lambda *_: 5)
    layout = {"per_device_train_batch_size": rows, "gradient_accumulation_steps": accumulation}
    layout["temperature"] = temperature
    trainer = make(
        reward_funcs=[first_id, last_id], reward_weights=[2.0, -0.5], distillation_weight=0.3, **layout
    )
    actual, turns = update(trainer), trainer.samples()
    ids = [turn.completion for turn in turns]
    rewards = torch.tensor([2 * (each or 0) for each in first_id(ids)]) - 0.5 * torch.tensor(
        [each[-1] % 7 for each in ids]
    )
    groups = rewards.view(3, 3)
    advantages = ((groups - groups.mean(1, keepdim=True)) / (groups.std(1, keepdim=True) + 1e-4)).flatten()
    model = AutoModelForCausalLM.from_pretrained(student)
    for (context, completion), advantage, weight in zip(
        turns, advantages, [1] * 3 + [2] * 3 + [1] * 3, strict=True
    ):
        logits = model(torch.tensor([context + completion])).logits[0, len(context) - 1 : -1] / temperature
        surprisal = torch.nn.functional.cross_entropy(logits, torch.tensor(completion), reduction="sum")
        (weight * advantage * surprisal / sum(map(len, ids))).backward()
    policy, plain = (
        torch.cat([each.grad.flatten() for each in model.parameters()]),
        make(reward_funcs=None, **layout),
    )
    torch.testing.assert_close(actual, 0.7 * policy + 0.3 * update(plain), atol=2e-5, rtol=1e-3)
    assert losses(trainer) == pytest.approx([0.3 * losses(plain)[0]], rel=1e-4)
    assert trainer.state.log_history[0]["reward"] == pytest.approx(rewards.mean().item())


@pytest.mark.parametrize(
    "options", [{"objective": "uld"}, {"objective": "hybrid"}, {"teacher_model": None}], ids=str
)
def test_reward_alone_is_the_same_under_any_objective_and_needs_no_teacher(make, options):
    trainer = make(distillation_weight=0.0, **options)
    assert (trainer.teacher_model is None) == ("teacher_model" in options)
    torch.testing.assert_close(
        update(trainer), expected := update(make(distillation_weight=0.0)), atol=1e-5, rtol=1e-3
    )
    assert expected.abs().max() > 0.01


def test_several_teachers_leave_the_policys_term_as_it_is(make, teacher):
    several = make(teacher_model={"a": teacher, "b": teacher})
    torch.testing.assert_close(update(several), update(make()), atol=1e-5, rtol=1e-3)


def test_a_sample_with_no_reward_takes_no_part(make):
    def sparse(completions, **_):
        return [None, 1, 3, None, None, None, 5, None, None]

    (trainer := make(reward_funcs=sparse, log_completions=True, log_completions_steps=1)).train()
    expected = [0, -(0.5**0.5), 0.5**0.5, 0, 0, 0, 0, 0, 0]
    assert (trainer.batches[0]["scaled_advantage"] / 0.5).tolist() == pytest.approx(expected, abs=1e-3)
    assert trainer.state.log_history[0]["rewards/sparse/mean"] == 3
    logged = json.loads(Path(trainer.args.output_dir, "completions.jsonl").read_text().splitlines()[2])
    assert (logged["reward"], logged["advantage"]) == pytest.approx((3, 0.5**0.5), abs=1e-3)


def test_rewards_that_give_no_number_stop_the_run_before_its_first_step(make):
    def nothing(completions, **_):
        return [None] * len(completions)

    trainer = make(reward_funcs=nothing, eval_dataset=[chat("C")], max_steps=16, save_strategy=None)
    with pytest.raises(ValueError, match=r"\(nothing\) gave None for every held-out row"):
        trainer.train()
    assert trainer.state.global_step == 0


def test_functions_are_called_as_trl_calls_them(make):
    calls = []

    def watch(log_metric, log_extra, **arguments):
        calls.append(arguments)
        log_metric("mine", 4)
        return [True] * len(arguments["prompts"])

    trainer = make(
        reward_funcs=[watch, "trl.rewards:think_format_reward"],
        train_dataset=ROWS[::2],
        eval_dataset=ROWS[::2],
    )
    trainer.train()
    (call,), ids = calls, [turn.completion for turn in last_turns(trainer.batches[0], "")]
    assert call["prompts"] == [chat("A")["messages"]] * 3 + [chat("B")["messages"]] * 3
    assert (call["level"], call["completion_ids"], call["trainer_state"]) == (
        [1, 1, 1, 3, 3, 3],
        ids,
        trainer.state,
    )
    texts = tokenizer("bytes").batch_decode(ids, skip_special_tokens=True)
    assert call["completions"] == [[{"role": "assistant", "content": text}] for text in texts]
    expected = {"mine": 4, "reward": 1, "frac_reward_zero_std": 1, "rewards/think_format_reward/mean": 0}
    assert expected.items() <= trainer.state.log_history[0].items()
    assert trainer.evaluate()["eval_rewards/watch/mean"] == 1


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        (lambda level: 1 / (level - 3), r"faulty raised ZeroDivisionError.* on train_dataset\[2\]"),
        (lambda level: float("nan") if level == 3 else 0, r"faulty gave nan for train_dataset\[2\]"),
        (lambda level: torch.tensor(-torch.inf), r"faulty gave tensor\(-inf\) for train_dataset\[0\]"),
        (lambda level: sys.exit(0), r"faulty raised SystemExit\(0\) on train_dataset\[0\]"),
        (lambda level: "1", "faulty gave '1'"),
    ],
)
def test_a_faulty_reward_names_its_function_and_row_and_loses_no_step(make, reward, message):
    def faulty(level, trainer_state, **_):
        return [reward(each or 0) if trainer_state.global_step else 0 for each in level]

    trainer = make(reward_funcs=faulty, max_steps=2)
    with pytest.raises(ValueError, match=message):
        trainer.train()
    assert Path(trainer.args.output_dir, "checkpoint-1").is_dir()


def test_a_scorer_that_exits_is_an_error_and_loses_no_step(make):
    trainer = make(
        score_completions=lambda *_: sys.exit(0), eval_dataset=ROWS, eval_strategy="steps", eval_steps=1
    )
    with pytest.raises(ValueError, match="score_completions raised SystemExit"):
        trainer.train()
    assert Path(trainer.args.output_dir, "checkpoint-1").is_dir()


def test_each_function_and_each_sample_gets_the_row_as_the_user_has_it(make):
    rows, seen = [{**chat("A"), "items": [1, 2, 3]}], []

    def take(items, prompts, **_):
        seen.extend(
            (each.pop(), prompt.pop()["content"]) for each, prompt in zip(items, prompts, strict=True)
        )
        return [0] * len(items)

    def score(completions, rows):
        return {"loss": rows[0]["items"].pop()}

    trainer = make(reward_funcs=[take, take], train_dataset=rows, score_completions=score)
    trainer.train()
    metrics = trainer.evaluate(rows)
    assert seen == [(3, "A")] * 8
    assert (metrics["eval_loss_2"], metrics["eval_loss"] != 3) == (3, True)
    assert rows == [{**chat("A"), "items": [1, 2, 3]}]


TAGGED = "<think>\nMaybe 7\n</think>\n\n12"
THOUGHT = "<|channel|>analysis<|message|>Maybe 7"
FINAL = "<|channel|>final<|message|>12<|return|>"


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("mistral", "[THINK]Maybe 7[/THINK]12</s>", {"content": "12", "reasoning_content": "Maybe 7"}),
        ("mistral", "[THINK]Maybe 7", {"content": "", "reasoning_content": "Maybe 7"}),
        (
            "gptoss",
            f"{THOUGHT}<|end|><|start|>assistant{FINAL}",
            {"content": "12", "reasoning_content": "Maybe 7"},
        ),
        ("gptoss", FINAL, {"content": "12"}),
        ("qwen3", f"{TAGGED}<|im_end|>", {"content": TAGGED}),
    ],
)
def test_reasoning_in_special_tokens_is_kept_apart_from_the_answer(name, text, message):
    if name == "mistral":
        tokens = copy.deepcopy(tokenizer("pieces"))
        tokens.add_tokens(["[THINK]", "[/THINK]"], special_tokens=True)
        tokens.chat_template += "{# It reasons between [THINK] and [/THINK]. #}"
    else:
        tokens = family(name)
    collator, given = GOLDCollator(Aligner(tokens, tokenizer("bytes"))), []
    encoder, asked = collator.pair_tokenizer.encoders[0], collator.pair_tokenizer.read(chat("Q"))
    ids = tokens.encode(text, add_special_tokens=False)
    example = with_sample(encoder, asked, encoder.encode(asked).prompt, ids)
    rewards = Rewards(lambda completions, **_: given.extend(completions) or [0], None)
    rewards([example], str)
    # gold generate rewards the rows that it is about to store.
    info = TeacherInfo("teacher", None, None, "fingerprint").to_json()
    with_rewards(rewards, [asked], [write_text(example) | {"teacher_info": info}], encoder, str)
    assert given == [[{"role": "assistant", **message}]] * 2
    assert as_written(encoder, example) == message["content"]


POOLED = """
import multiprocessing
import time

def size(text):
    return len(text) + {bonus}

def reward(completions=("abc",), **_):
    context = multiprocessing.get_context("{method}")
    checker = context.Process(target=time.sleep, args=[60], daemon=True)
    checker.start()
    with context.Pool(1) as pool:
        sizes = pool.map(size, map(str, completions))
    checker.terminate()
    checker.join(10)
    assert not checker.is_alive()
    return sizes
"""


def test_a_function_from_a_file_can_use_a_process_pool(make, tmp_path):
    names = []
    for bonus, method in enumerate(["spawn", "fork"]):
        (tmp_path / method).mkdir()
        (tmp_path / method / "pooled.py").write_text(POOLED.format(bonus=bonus, method=method))
        names.append(f"{tmp_path}/{method}/pooled.py:reward")
    assert [load_function(name, "reward function")() for name in names] == [[3], [4]]
    (trainer := make(reward_funcs=names[1])).train()
    assert trainer.state.log_history[0]["reward"] > 0


def test_a_file_that_exits_is_an_error_and_an_edit_is_seen(tmp_path):
    (path := tmp_path / "edited.py").write_text("import sys\nsys.exit(0)")
    with pytest.raises(ValueError, match=r"cannot load .* SystemExit"):
        load_function(f"{path}:f", "tool")
    for value in (1, 2):
        path.write_text(f"f = lambda: {value}")
        assert load_function(f"{path}:f", "tool")() == value


def test_an_edit_of_a_helper_beside_the_file_is_seen(tmp_path):
    (tmp_path / "helped.py").write_text("from edited_helper import VALUE\nf = lambda: VALUE")
    for value in (1, 2):
        (tmp_path / "edited_helper.py").write_text(f"VALUE = {value}")
        assert load_function(f"{tmp_path}/helped.py:f", "tool")() == value


def test_a_reward_that_needs_its_whole_batch_shows_its_own_error(make):
    def pairwise(completions, **_):
        return {}[completions[1] and "missing"]

    with pytest.raises(ValueError, match=r"pairwise raised KeyError\('missing'\) on the batch"):
        make(reward_funcs=pairwise).train()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_generations": 1}, "num_generations must be at least 2"),
        ({"lmbda": 0.0, "train_dataset": ROWS[2:]}, "lmbda must be above 0"),
        ({"lmbda": 0.5, "distillation_weight": 0}, "off-policy steps would teach nothing"),
        ({"reward_weights": [1, 2]}, "2 weights for 1 reward_funcs"),
        ({"reward_funcs": None, "distillation_weight": 0.5}, "distillation_weight needs reward_funcs"),
        ({"reward_funcs": "org/reward-model"}, "named as file.py:function"),
        ({"reward_funcs": lambda **_: 1.0}, "must return a list"),
    ],
)
def test_what_cannot_work_is_refused(make, options, message):
    with pytest.raises(ValueError, match=message):
        make(**options).train()


def test_they_filter_what_a_teacher_writes(teacher, student, tmp_path, capsys, monkeypatch):
    # So that a shard is left with no row.
    monkeypatch.setattr("gold.generate.job.ROWS_A_SHARD", 2)
    (tmp_path / "judge.py").write_text(
        "def odd(n, completions, **_):\n    return [None if k == 4 else k % 2 * k for k in n]"
    )
    rows = [{"question": "Q", "n": n} for n in range(5)] + [{"question": "Q", "answer": "A", "n": 0}]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    flags = [
        f"--teacher_model_name_or_path={teacher}",
        f"--dataset_name={tmp_path}/rows.jsonl",
        "--max_completion_length=4",
    ]
    flags += ["--reward_funcs", f"{tmp_path}/judge.py:odd"]
    for name, more, kept in (("all", [], [1, 3, 4, 5]), ("best", ["--min_reward=3"], [3, 4, 5])):
        assert not main(["generate", *flags, f"--output_dir={tmp_path / name}", *more])
        assert pyarrow.parquet.read_table(tmp_path / name / "data")["source_row"].to_pylist() == kept
    assert "without 3 of too low a reward" in capsys.readouterr().out
    assert not main(["generate", *flags, f"--output_dir={tmp_path}/best"])
    assert pyarrow.parquet.read_table(tmp_path / "best/data")["source_row"].to_pylist() == [1, 3, 4, 5]
    training = [f"--model_name_or_path={student}", f"--dataset_name={tmp_path}/best", "--max_steps=1"]
    assert not main(["train", *training, f"--output_dir={tmp_path}/run"])


def test_countdowns_checker_takes_its_own_solutions_and_no_cheat():
    countdown = runpy.run_path(ROOT / "examples/countdown/countdown.py")
    rows = list(countdown["problems"](200, 4, 20, 0))
    columns = {name: [row[name] for row in rows] for name in rows[0]}
    assert countdown["solves"](columns["answer"], **columns) == [1] * 200
    verdicts = {
        "8 / (3 - 8 / 3)": True,
        "8/(3-8/3) = 24": True,
        "8 * 3": False,
        "24": False,
        "8 * 3 * 8 / 8": False,
        "8 / (3 - 3) * 8": False,
        "8 ** 8 ** 3 ** 3": False,
        "exit()": False,
        "(" * 5000: False,
    }
    assert {
        text: countdown["is_solution"](f"<answer>{text}</answer>", [3, 3, 8, 8], 24) for text in verdicts
    } == verdicts
