"""What people are used to doing with `transformers.Trainer` either works or is refused."""

import copy
import multiprocessing
from pathlib import Path

import pytest
import torch
from peft import LoraConfig
from torch.optim import lr_scheduler as schedules
from transformers import AutoModelForCausalLM, get_linear_schedule_with_warmup

from gold import GOLDTrainer
from support import UNEQUAL, chat, losses, tiny_model, tokenizer, weights

pytestmark = pytest.mark.slow


@pytest.fixture
def model(student):
    return AutoModelForCausalLM.from_pretrained(student)


def test_a_layer_that_is_unfrozen_beside_an_adapter_is_not_lost(make_trainer):
    trainer = make_trainer(peft_config=LoraConfig())
    trainer.model.get_base_model().model.norm.requires_grad_()
    with pytest.raises(ValueError, match="would be trained but not saved"):
        trainer.train()


def test_layers_that_are_unfrozen_train_in_the_next_call(make_trainer, model):
    model.model.requires_grad_(False)
    trainer, before = make_trainer(model=model), weights(model.model)
    trainer.train()
    assert torch.equal(weights(model.model), before)
    model.requires_grad_()
    trainer.train()
    assert not torch.equal(weights(model.model), before)


def test_an_optimizer_that_is_assigned_after_a_run_is_used(make_trainer, model):
    model.model.requires_grad_(False)
    trainer = make_trainer(model=model)
    trainer.train()
    trainer.optimizer = own = torch.optim.SGD(model.requires_grad_().parameters(), 1e-5)
    trainer.train()
    assert trainer.optimizer.optimizer is own


def test_an_optimizer_without_the_adapters_weights_is_refused(make_trainer, model):
    optimizers = torch.optim.AdamW(model.parameters(), 1e-2), None
    with pytest.raises(ValueError, match="holds none of the weights"):
        make_trainer(model=model, optimizers=optimizers, peft_config=LoraConfig()).train()


def test_a_schedule_must_last_as_long_as_the_run(make_trainer, model):
    def trainer(steps):
        optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
        optimizers = optimizer, get_linear_schedule_with_warmup(optimizer, 1, 4)
        return make_trainer(model=model, optimizers=optimizers, max_steps=steps, learning_rate=None)

    with pytest.raises(ValueError, match="rate is 0 well before the end of the run's 8 steps"):
        trainer(8).train()
    fitting = trainer(4)
    assert (fitting.args.learning_rate, fitting.train().global_step) == (1e-3, 4)
    fitting.save_model()
    with pytest.raises(ValueError, match="rate is 0 well before"):
        fitting.train()
    assert Path(fitting.args.output_dir, "model.safetensors").exists()


def test_a_resumed_run_must_not_outlast_its_schedule(make_trainer, model):
    def trainer(steps):
        optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
        optimizers = optimizer, get_linear_schedule_with_warmup(optimizer, 0, 2)
        return make_trainer(model=model, optimizers=optimizers, max_steps=steps, save_strategy="steps")

    trainer(2).train()
    with pytest.raises(ValueError, match="rate is 0 well before"):
        trainer(8).train(resume_from_checkpoint=True)


def test_trainers_own_schedule_is_made_anew(make_trainer):
    trainer = make_trainer()
    trainer.create_optimizer_and_scheduler(2)
    assert [trainer.train().global_step for _ in range(2)] == [2, 2]


def test_a_rate_that_the_optimizer_overrules_is_named(make_trainer, model):
    with pytest.warns(UserWarning, match="learning_rate does nothing"):
        make_trainer(model=model, optimizers=(torch.optim.AdamW(model.parameters(), 1e-3), None))


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
def test_an_adapter_must_train_the_tokens_that_were_added(make_trainer, model):
    grown = copy.deepcopy(tokenizer("bytes"))
    grown.add_special_tokens({"pad_token": "<pad>"})

    def train(**lora):
        twin = copy.deepcopy(model)
        return make_trainer(model=twin, processing_class=grown, peft_config=LoraConfig(**lora)).train()

    assert train().global_step == 2
    grown.add_special_tokens({"eos_token": "<stop>"})
    assert train().global_step == 2, "a token that is never taught needs no row"
    grown.chat_template = grown.chat_template.replace("<|end|>", "<stop>")
    ids = [grown.eos_token_id]
    for only_embeddings in ({}, {"trainable_token_indices": ids}, {"modules_to_save": ["embed_tokens"]}):
        with pytest.raises(ValueError, match=r"new tokens \['<stop>'\] frozen.*'embed_tokens'.*'lm_head'"):
            train(**only_embeddings)
    assert train(trainable_token_indices={"embed_tokens": ids, "lm_head": ids}).global_step == 2


@pytest.mark.parametrize(
    "change",
    [lambda own: own.add_tokens(["zebra"]), lambda own: setattr(own, "chat_template", "{{ messages }}")],
)
def test_a_change_to_the_tokenizer_is_not_half_taken_up(make_trainer, change):
    trainer = make_trainer()
    change(trainer.processing_class)
    for call in (trainer.train, trainer.evaluate):
        with pytest.raises(ValueError, match="template or tokens have changed"):
            call()


def test_persistent_workers_score_the_rows_that_they_are_given(make_trainer):
    kept, plain = make_trainer(dataloader_num_workers=1, dataloader_persistent_workers=True), make_trainer()
    children = multiprocessing.active_children()
    for rows in (UNEQUAL[:2], UNEQUAL[2:]):
        assert kept.evaluate(rows)["eval_loss"] == plain.evaluate(rows)["eval_loss"]
    assert multiprocessing.active_children() == children


@pytest.mark.filterwarnings("ignore:.*cannot be used")
def test_predict_has_one_result_for_each_row(make_trainer):
    trainer = make_trainer(max_length=32)
    assert len(trainer.predict([{"text": "zq " * 99}, {"text": "Hi."}]).predictions) == 2
    with pytest.raises(ValueError, match=r"(?s)a result for each row.*test_dataset\[0\]"):
        trainer.predict([{"other": 1}, chat("Q", "A")])


def test_a_metric_of_the_users_with_one_of_golds_names_is_kept(make_trainer):
    metrics = make_trainer(compute_metrics=lambda _: {"cross_entropy": -1.0}).evaluate(UNEQUAL)
    assert metrics["eval_cross_entropy"] > 0 > metrics["eval_cross_entropy_2"]


def test_the_configs_checkpoint_is_resumed_from(make_trainer, monkeypatch):
    make_trainer(max_steps=1, save_strategy="steps").train()
    trainer, steps = make_trainer(resume_from_checkpoint="true"), []
    usual = trainer.training_step
    monkeypatch.setattr(trainer, "training_step", lambda *given: steps.append(1) or usual(*given))
    trainer.train()
    assert (len(steps), len(losses(trainer))) == (1, 2)


def test_a_schedule_can_be_assigned_by_its_name(make_trainer):
    trainer = make_trainer()
    trainer.args.lr_scheduler_type, trainer.args.max_steps = "constant", 3
    trainer.train()
    assert [log["learning_rate"] for log in trainer.state.log_history[:3]] == [1e-2] * 3


@pytest.mark.parametrize(
    ("make_schedule", "fault"),
    [
        (lambda optimizer: schedules.PolynomialLR(optimizer, 3), "rate is 0 well before"),
        (lambda optimizer: schedules.OneCycleLR(optimizer, 1e-2, total_steps=4), "shorter than the run"),
        (lambda optimizer: schedules.ChainedScheduler([schedules.LinearLR(optimizer, 1, 0, 2)]), "rate is 0"),
    ],
)
def test_torchs_schedules_are_tried_too(make_trainer, model, make_schedule, fault):
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    schedule = make_schedule(optimizer)
    rate = optimizer.param_groups[0]["lr"]
    with pytest.raises(ValueError, match=fault):
        make_trainer(model=model, optimizers=(optimizer, schedule), max_steps=8, learning_rate=None).train()
    assert (optimizer.param_groups[0]["lr"], optimizer.state) == (rate, {})


def test_a_run_that_is_resumed_with_more_epochs_must_not_outlast_its_schedule(make_trainer, model):
    def trainer(epochs):
        optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
        optimizers = optimizer, get_linear_schedule_with_warmup(optimizer, 0, 2)
        length = {"max_steps": -1, "num_train_epochs": epochs, "train_dataset": UNEQUAL[:4]}
        return make_trainer(model=model, optimizers=optimizers, save_strategy="epoch", **length)

    trainer(1).train()
    with pytest.raises(ValueError, match="rate is 0 well before"):
        trainer(4).train(resume_from_checkpoint=True)


def test_a_schedule_that_a_subclass_makes_anew_is_not_taken_for_used_up(make_trainer):
    class OwnSchedule(GOLDTrainer):
        def create_scheduler(self, num_training_steps, optimizer=None):
            self.lr_scheduler = get_linear_schedule_with_warmup(self.optimizer, 0, num_training_steps)

    trainer = make_trainer(OwnSchedule, max_steps=4)
    assert [trainer.train().global_step for _ in range(2)] == [4, 4]


def test_a_schedule_that_is_assigned_after_a_run_is_used(make_trainer):
    trainer = make_trainer()
    trainer.train()
    trainer.optimizer = torch.optim.AdamW(trainer.model.parameters(), 1e-4)
    trainer.lr_scheduler = schedules.LambdaLR(trainer.optimizer, lambda _: 0.5)
    trainer.train()
    assert [log["learning_rate"] for log in trainer.state.log_history[:2]] == [5e-5, 5e-5]


def test_layers_that_are_unfrozen_beside_an_own_optimizer_are_not_passed_over(make_trainer, model):
    model.model.requires_grad_(False)
    optimizer = torch.optim.AdamW(model.lm_head.parameters(), 1e-2)
    trainer = make_trainer(model=model, optimizers=(optimizer, None))
    model.model.norm.requires_grad_()
    with pytest.raises(ValueError, match=r"model\.norm\.weight has been unfrozen"):
        trainer.train()
    optimizer.add_param_group({"params": model.model.norm.parameters()})
    assert trainer.train().global_step == 2


def test_a_later_trainer_can_have_the_students_dropout(make_trainer):
    model = tiny_model("bytes", attention_dropout=0.25)
    attention, rates = model.model.layers[0].self_attn, []
    for is_disabled in (True, True, False):
        make_trainer(model=model, processing_class=tokenizer("bytes"), disable_dropout=is_disabled)
        rates.append(attention.attention_dropout)
    assert rates == [0, 0, 0.25]


def test_a_batch_size_can_be_assigned_over_a_typed_one(make_trainer):
    trainer = make_trainer(gradient_accumulation_steps=2)
    trainer.args.per_device_train_batch_size = 1
    trainer.train()
    assert trainer.args.generation_batch_size == 2


def test_a_second_report_keeps_the_first(make_trainer):
    trainer = make_trainer(eval_dataset=[chat("Name a lake.", "Ohrid.")])
    trainer.train()
    folder = Path(trainer.args.output_dir)
    trainer.write_report(scorers=["exact"])
    first = (folder / "gold_answers.jsonl").read_text()
    trainer.write_report(scorers=["contains"])
    assert (folder / "_earlier_evals/1/gold_answers.jsonl").read_text() == first
    assert (folder / "gold_answers.jsonl").read_text() != first


def test_trying_a_schedule_neither_copies_the_trainer_nor_changes_the_rate(make_trainer, model):
    class OwnSchedule(GOLDTrainer):
        def create_scheduler(self, num_training_steps, optimizer=None):
            self.lr_scheduler = schedules.LambdaLR(self.optimizer, self.factor)

        def factor(self, _):
            return min(self.state.global_step / 2, 1)

    assert make_trainer(OwnSchedule, max_steps=4).train().global_step == 4
    optimizer = torch.optim.AdamW(model.parameters(), torch.tensor(0.5**7))
    optimizers = optimizer, schedules.ExponentialLR(optimizer, 0.5)
    make_trainer(model=model, optimizers=optimizers, max_steps=4, learning_rate=None).train()
    assert optimizer.param_groups[0]["lr"] == 0.5**11
