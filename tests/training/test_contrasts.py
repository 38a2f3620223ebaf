"""Before step 1, the teacher is asked which single words change its answer."""

import json
from random import Random

import pytest
import torch
from peft import LoraConfig

from support import chat, tiny_model, tokenizer, weights
from training.test_varied_prompts import Stop, taught

pytestmark = pytest.mark.slow

# The teacher is unsure about owls, and takes mice for cats.
SOUNDS = {"cats": ["1"], "mice": ["1"], "bees": ["2"], "dogs": ["3"], "owls": ["4", "5"]}
ROWS = [chat(f"Hear {number} {['cats', 'bees'][number % 2]}") for number in range(10)]


def save_tuned_teacher(folder, draw_texts):
    """Each step's batch is `draw_texts(random)`, which holds conversations or raw texts."""
    model, pieces, random = tiny_model("pieces", seed=1), tokenizer("pieces"), Random(0)
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(300):
        texts = [
            each if isinstance(each, str) else pieces.apply_chat_template(each["messages"], tokenize=False)
            for each in draw_texts(random)
        ]
        rows = pieces(texts, add_special_tokens=False)["input_ids"]
        labels = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, rows)), True, -100)
        model(labels.clamp(min=0), labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    pieces.save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def sure_teacher(tmp_path_factory):
    def draw_texts(random):
        number = random.randrange(10)
        return [chat(f"Hear {number} {animal}", sound) for animal in SOUNDS for sound in SOUNDS[animal]]

    return save_tuned_teacher(tmp_path_factory.mktemp("sure"), draw_texts)


@pytest.fixture
def run(sure_teacher, monkeypatch):
    monkeypatch.setattr(
        "gold.training.variation.similar_words", lambda *_: {"cats": ["mice", "owls", "dogs"]}
    )
    # So that only a contrast can bring in a new word.
    monkeypatch.setattr("gold.data.variation._TRIED_WORD_CHANCE", 0)
    monkeypatch.setattr("gold.data.variation._SIMILAR_WORD_CHANCE", 0)
    return {"teacher_model": sure_teacher, "train_dataset": ROWS, "vary_prompts": 1.0, "max_steps": 30}


def test_a_word_is_taught_if_it_changes_the_answer_and_leaves_the_teacher_sure(make_trainer, run):
    seen = {(each.question.split()[-1], each.completion) for each in taught(make_trainer(**run))}
    assert seen == {("cats", "1"), ("bees", "2"), ("dogs", "3")}


def test_mixing_leaves_out_a_word_that_made_the_teacher_doubt(make_trainer, run, monkeypatch):
    monkeypatch.setattr("gold.data.variation._TRIED_WORD_CHANCE", 1)
    monkeypatch.setattr("gold.data.variation._SIMILAR_WORD_CHANCE", 1)
    seen = {each.question.split()[-1] for each in taught(make_trainer(**run))}
    assert seen == {"cats", "bees", "dogs", "mice"}


def test_a_contrast_that_is_held_out_is_not(make_trainer, run):
    judged = [chat(f"Hear {number} dogs") for number in range(10)]
    assert not any("dogs" in each.question for each in taught(make_trainer(**run, eval_dataset=judged)))


def test_an_unsure_teacher_is_asked_for_none(make_trainer, run, teacher, tmp_path):
    make_trainer(**run | {"teacher_model": teacher, "max_steps": 6}, save_strategy="steps").train()
    saved = json.loads((tmp_path / "run/checkpoint-6/teacher_answers.json").read_text())
    assert (list(saved["prompts"].values()), len(saved["ids"])) == ([[], []], 10)


@pytest.mark.parametrize("more", [{}, {"peft_config": LoraConfig()}], ids=["plain", "adapter"])
def test_a_resumed_run_has_them_without_asking_again(make_trainer, run, tmp_path, monkeypatch, more):
    whole = make_trainer(**run | more, output_dir=str(tmp_path / "whole"))
    whole.train()
    make_trainer(**run | more, callbacks=[Stop(7)]).train()
    monkeypatch.setattr("gold.training.variation.try_swaps", lambda *_: pytest.fail("asked again"))
    resumed = make_trainer(**run | more)
    resumed.train(resume_from_checkpoint=True)
    assert torch.equal(weights(resumed.model), weights(whole.model))


def test_each_of_several_teachers_finds_its_own(make_trainer, run, teacher):
    rows = [row | {"teacher_id": id} for id in ("sure", "unsure") for row in ROWS]
    teachers = {"unsure": teacher, "sure": run["teacher_model"]}
    seen = taught(make_trainer(**run | {"train_dataset": rows, "teacher_model": teachers, "max_steps": 60}))
    assert {each.teacher_id for each in seen if "dogs" in each.question} == {"sure"}


def test_rows_that_are_assigned_later_need_have_nothing_to_vary(make_trainer, run):
    trainer = make_trainer(**run | {"max_steps": 24, "vary_prompts": None})
    assert trainer.args.vary_prompts
    trainer.train_dataset = [{"text": f"Story {number}."} for number in range(4)]
    assert {each.question for each in taught(trainer)} == {""}


@pytest.mark.parametrize(("doubt", "is_sharpened"), [(0.001, False), (0.08, True), (3.0, False)])
def test_only_a_nearly_sure_teacher_is_sharpened(make_trainer, run, monkeypatch, doubt, is_sharpened):
    monkeypatch.setattr(
        "gold.training.defaults.sureness.doubts_about", lambda _, answers: [doubt] * len(answers)
    )
    run |= {"max_steps": 6}
    chosen = make_trainer(**run)
    by_hand = make_trainer(**run, sharpen_teacher=False, uld_teacher_temperature=0.5 if is_sharpened else 1.0)
    assert chosen.args.sharpen_teacher == is_sharpened
    assert chosen.train().training_loss == by_hand.train().training_loss


@pytest.mark.parametrize(("doubt", "weight"), [(0.001, 0), (0.08, 10), (3.0, 10)])
def test_the_hidden_states_of_a_sure_teacher_are_not_taught(make_trainer, run, monkeypatch, doubt, weight):
    monkeypatch.setattr(
        "gold.training.defaults.sureness.doubts_about", lambda _, answers: [doubt] * len(answers)
    )
    alone = make_trainer(**run).args
    twice = make_trainer(**run | {"teacher_model": dict.fromkeys("ab", run["teacher_model"])}).args
    assert alone.hidden_state_weight == twice.hidden_state_weight == weight
    assert alone.sharpen_teacher == twice.sharpen_teacher


@pytest.mark.parametrize("own", [{"uld_teacher_temperature": 2.0}, {"beta": 1.0}])
def test_a_teacher_with_its_own_loss_is_not_sharpened(make_trainer, run, monkeypatch, own):
    monkeypatch.setattr(
        "gold.training.defaults.sureness.doubts_about", lambda _, answers: [0.08] * len(answers)
    )

    def is_sharpened(entry):
        teachers = {"a": {"teacher_model_name_or_path": run["teacher_model"], **entry}}
        return make_trainer(**run | {"teacher_model": teachers}).args.sharpen_teacher

    assert is_sharpened({})
    assert not is_sharpened(own)


def test_a_resumed_run_stays_sharpened(make_trainer, run, tmp_path):
    run |= {"max_steps": 8}
    whole = make_trainer(**run, sharpen_teacher=True, output_dir=str(tmp_path / "whole"))
    whole.train()
    make_trainer(**run, sharpen_teacher=True, callbacks=[Stop(6)]).train()
    resumed = make_trainer(**run)
    resumed.train(resume_from_checkpoint=True)
    assert torch.equal(weights(resumed.model), weights(whole.model))


def test_an_objective_with_one_temperature_cannot_be_sharpened(make_trainer):
    with pytest.raises(ValueError, match="the sft objective has no teacher's temperature"):
        make_trainer(objective="sft", sharpen_teacher=True, uld_crossentropy_weight=1.0)
