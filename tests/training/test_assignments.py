"""What is assigned to a trainer gets the choices and the checks that a new trainer would give it."""

import json

import pytest
from datasets import load_dataset
from transformers import AutoModelForCausalLM

from gold import GOLDConfig, GOLDTrainer
from gold.cli import main
from gold.generation.base import Generations
from gold.generation.local import ModelGenerator
from support import chat, save_model, tokenizer
from training.test_varied_prompts import taught

pytestmark = pytest.mark.slow


def sheet(count, verb="Fly"):
    return [{"question": f"{verb} to gate {number}?", "answer": f"Gate {number}."} for number in range(count)]


@pytest.fixture
def plain(student, teacher, tmp_path):
    """Makes a trainer with gold's own defaults."""

    def make(rows, teacher=teacher, **settings):
        args = GOLDConfig(str(tmp_path / "run"), **{"max_steps": 2, "use_cpu": True} | settings)
        return GOLDTrainer(student, teacher, args, train_dataset=rows)

    return make


@pytest.mark.parametrize(
    "rows",
    [sheet(8, "Sail"), [{"question": "word " * 400, "answer": "word " * 20}] * 2, [{"prompt": "Who?"}] * 2],
    ids=["answered", "long", "bare"],
)
def test_other_rows_get_their_own_defaults(plain, rows):
    assigned = plain([{"prompt": "How?"}] * 3, max_completion_length=None if "answer" in rows[0] else 4)
    assigned.train_dataset = rows
    assigned.train()
    new = plain(rows, max_completion_length=None if "answer" in rows[0] else 4)
    for name in ("max_length", "max_completion_length", "uld_crossentropy_weight", "lmbda"):
        assert getattr(assigned.args, name) == getattr(new.args, name)
    assert assigned.generation_config.max_new_tokens == new.generation_config.max_new_tokens


@pytest.mark.parametrize(
    ("more", "message"),
    [({"split": "test"}, "the column 'split' marks"), ({"weight": 0}, "nothing to learn from")],
)
def test_bad_rows_are_refused_and_the_trainer_still_takes_good_ones(plain, more, message):
    trainer = plain(rows := sheet(8))
    trainer.train_dataset = [
        *(row | {"split": "train"} | more for row in rows),
        rows[0] | {"split": "train", "weight": 0},
    ]
    with pytest.raises(ValueError, match=message):
        trainer.train()
    trainer.train_dataset = rows
    assert trainer.train().training_loss > 0


def test_a_held_out_question_stays_out_under_a_new_system_prompt(plain, recwarn):
    trainer = plain(rows := sheet(20), max_steps=3)
    held = {row["question"] for row in trainer.eval_dataset}
    trainer.train_dataset = [row | {"system": "Be brief."} for row in rows]
    assert {each.question for each in taught(trainer)} == {row["question"] for row in rows} - held
    assert not [warning for warning in recwarn if "trained on" in str(warning.message)]


def test_the_held_out_rows_themselves_are_not_trained_on(plain):
    trainer = plain(sheet(20))
    trainer.train_dataset = trainer.eval_dataset
    with pytest.raises(ValueError, match="train_dataset has no"):
        trainer.train()


def test_rows_that_are_scored_after_training_lose_those_that_were_trained_on(make_trainer):
    trainer, unseen = make_trainer(train_dataset=sheet(8)), sheet(2, "Sail")
    trainer.train()
    trainer.eval_dataset = sheet(6) + unseen
    with pytest.warns(UserWarning, match="6 of the 8 rows"):
        loss = trainer.evaluate()["eval_loss"]
    assert loss == trainer.evaluate(unseen)["eval_loss"]
    assert trainer.write_report().as_json()["rows"] == 2


def test_a_resumed_run_does_not_compare_scores_of_other_rows(make_trainer):
    settings = {"eval_strategy": "steps", "eval_steps": 2, "save_strategy": "steps", "save_steps": 2}
    trainer = make_trainer(eval_dataset=sheet(2), load_best_model_at_end=True, max_steps=2, **settings)
    trainer.train()
    trainer.eval_dataset, trainer.args.max_steps = sheet(2, "Sail"), 4
    with pytest.warns(UserWarning, match="evaluation_rows"):
        trainer.train(resume_from_checkpoint=True)
    assert trainer.state.best_global_step == 4


def test_another_teacher_is_asked_again_whether_it_agrees(plain, teacher, tmp_path, monkeypatch):
    def generate(generator, prompts, config):
        answer = "yes" if generator.model.name_or_path == str(teacher) else "no"
        ids = tokenizer("pieces")(answer, add_special_tokens=False)["input_ids"]
        return Generations([[*ids, config.eos_token_id[0]] for _ in prompts])

    monkeypatch.setattr(ModelGenerator, "generate", generate)
    trainer = plain([chat(f"Count to {number}", "yes") for number in range(8)], max_steps=8)
    first = trainer.args.vary_prompts
    trainer.teacher_model = AutoModelForCausalLM.from_pretrained(save_model(tmp_path / "b", "pieces", seed=3))
    assert {each.completion for each in taught(trainer)} == {"yes"}
    assert (first, trainer.args.vary_prompts) == (0.75, 0)


def test_a_store_of_another_teacher_is_refused(make_trainer, teacher, tmp_path):
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, sheet(4))))
    stores = []
    for number, model in enumerate([teacher, save_model(tmp_path / "b", "pieces", seed=3)]):
        flags = [f"--dataset_name={tmp_path}/rows.jsonl", f"--output_dir={tmp_path}/{number}"]
        assert main(["generate", f"--teacher_model_name_or_path={model}", *flags]) == 0
        stores.append(load_dataset(f"{tmp_path}/{number}", split="train"))
    trainer = make_trainer(train_dataset=stores[0], teacher_model=None)
    trainer.train_dataset = stores[1]
    with pytest.raises(ValueError, match="these rows are from the teacher"):
        trainer.train()


def test_rewards_cannot_be_turned_off_by_lmbda(make_trainer):
    trainer = make_trainer(reward_funcs=lambda **_: [0, 1], lmbda=1.0, num_generations=2)
    trainer.args.lmbda = 0
    with pytest.raises(ValueError, match="lmbda must be above 0"):
        trainer.train()


@pytest.mark.parametrize(
    ("name", "value"), [("teacher_update_rate", 0.5), ("teacher_model_name_or_path", "x"), ("use_vllm", True)]
)
def test_an_option_that_would_do_nothing_is_refused(make_trainer, name, value):
    trainer = make_trainer()
    setattr(trainer.args, name, value)
    with pytest.raises(ValueError, match=f"{name} was"):
        trainer.train()


def test_a_teachers_name_is_refused(make_trainer, teacher):
    with pytest.raises(TypeError, match="only a loaded model"):
        make_trainer().teacher_model = teacher


def test_a_users_sampling_settings_outlast_new_rows(make_trainer):
    trainer = make_trainer(lmbda=1.0)
    trainer.generation_config.top_k, trainer.train_dataset = 1, sheet(4)
    trainer.train()
    assert trainer.generation_config.top_k == 1


def test_held_out_prompts_are_not_made_once_other_rows_judge(plain):
    trainer = plain(
        [chat(f"Count to {n}") for n in range(10)], max_steps=20, dataset_test_size=2, max_completion_length=1
    )
    held = {row["messages"][0]["content"] for row in trainer.eval_dataset}
    trainer.eval_dataset = sheet(2)
    seen = taught(trainer)
    assert any(each.question != each.row["messages"][0]["content"] for each in seen)
    assert held.isdisjoint(each.question for each in seen)


def test_the_student_keeps_its_stop_tokens_and_its_template(plain):
    trainer = plain(sheet(8))
    trainer.train()
    trainer.model.generation_config.eos_token_id = stops = [*trainer.generation_config.eos_token_id, 7]
    template, trainer.train_dataset = trainer.processing_class.chat_template, [{"text": "Once upon a time"}]
    trainer.train()
    assert set(stops) <= set(trainer.model.generation_config.eos_token_id)
    assert trainer.processing_class.chat_template == template


def test_a_teacher_is_set_up_and_checked_as_the_first_was(make_trainer, student, tmp_path):
    trainer = make_trainer(teacher_model=save_model(tmp_path / "b", "bytes", seed=3))
    trainer.teacher_model = given = AutoModelForCausalLM.from_pretrained(student).train()
    assert (given.training, trainer.teacher_model.training) == (True, False)
    with pytest.raises(ValueError, match="the teacher is the student itself"):
        trainer.train()


def test_a_shorter_run_gets_a_shorter_warm_up(plain):
    trainer = plain(sheet(40), max_steps=-1)
    assert trainer.args.warmup_steps > 4
    trainer.args.max_steps = 4
    trainer.train()
    assert trainer.args.warmup_steps == 0


def test_rows_that_a_list_once_held_still_count_as_trained_on(make_trainer):
    trainer = make_trainer(train_dataset=(rows := sheet(4)))
    trainer.train()
    rows[:], trainer.eval_dataset = sheet(4, "Walk"), sheet(4) + sheet(2, "Sail")
    with pytest.warns(UserWarning, match="4 of the 6 rows"):
        trainer.train()


def test_a_store_with_a_context_is_refused(make_trainer, teacher, tmp_path):
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, sheet(4))))
    flags = [f"--dataset_name={tmp_path}/rows.jsonl", f"--output_dir={tmp_path}/store"]
    assert (
        main(["generate", f"--teacher_model_name_or_path={teacher}", "--teacher_system_prompt=Arr", *flags])
        == 0
    )
    store, trainer = load_dataset(f"{tmp_path}/store", split="train"), make_trainer()
    trainer.train_dataset = store
    with pytest.raises(ValueError, match="another context of its own"):
        trainer.train()


def test_rows_cannot_be_held_out_of_none(plain):
    with pytest.raises(ValueError, match="dataset_test_size holds rows out of a train_dataset"):
        plain(None, dataset_test_size=4)
