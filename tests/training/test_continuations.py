"""A teacher that is not sure of its answers makes up prompts, by going on with a list of the real ones."""

import json

import pytest
import torch

from support import chat, weights
from training.test_contrasts import save_tuned_teacher
from training.test_varied_prompts import Stop, taught

pytestmark = pytest.mark.slow

# The teacher knows three more animals than the rows have, and doubts most about owls.
SOUNDS = {"cats": "12", "bees": "12", "dogs": "12", "mice": "12", "owls": "123456789"}
ROWS = [chat(f"Hear {['cats', 'bees'][number % 2]} {number}") for number in range(10)]


@pytest.fixture(scope="module")
def unsure_teacher(tmp_path_factory):
    def draw_texts(random):
        def prompt(animal):
            return f"Hear {animal} {random.randrange(10)}"

        chats = [chat(prompt(animal), random.choice(SOUNDS[animal])) for animal in 2 * list(SOUNDS)]
        return [*chats, "".join(f"{prompt(animal)}\n" for animal in random.choices(list(SOUNDS), k=8))]

    return save_tuned_teacher(tmp_path_factory.mktemp("unsure"), draw_texts)


@pytest.fixture
def run(unsure_teacher, monkeypatch):
    # So that only a continuation can bring in a new word.
    monkeypatch.setattr("gold.data.variation._SIMILAR_WORD_CHANCE", 0)
    rows = {"train_dataset": ROWS, "per_device_train_batch_size": 10}
    return {"teacher_model": unsure_teacher, "vary_prompts": 1.0, "max_steps": 24, **rows}


def test_new_prompts_are_taught_and_listed_unless_the_teacher_doubts_them(make_trainer, run, tmp_path):
    words = {each.question.split()[1] for each in taught(make_trainer(**run))}
    listed = [json.loads(line)["prompt"] for line in (tmp_path / "run/gold_prompts.jsonl").open()]
    assert {"dogs", "mice"} <= words & {prompt.split()[1] for prompt in listed}
    assert "owls" not in words


def test_a_prompt_that_is_held_out_is_not_taught(make_trainer, run):
    judged = {f"Hear dogs {number}" for number in range(10)}
    seen = taught(make_trainer(**run, eval_dataset=list(map(chat, judged))))
    assert judged.isdisjoint(each.question for each in seen)
    assert any("mice" in each.question for each in seen)


def test_a_resumed_run_has_them_without_asking_again(make_trainer, run, tmp_path, monkeypatch):
    whole = make_trainer(**run, output_dir=str(tmp_path / "whole"))
    whole.train()
    make_trainer(**run, callbacks=[Stop(7)]).train()
    monkeypatch.setattr("gold.training.variation.find_continuations", lambda *_: pytest.fail("asked again"))
    resumed = make_trainer(**run)
    resumed.train(resume_from_checkpoint=True)
    assert torch.equal(weights(resumed.model), weights(whole.model))
