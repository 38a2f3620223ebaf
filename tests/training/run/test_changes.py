"""A setting that is changed on resuming takes effect or is named, and the record says what ran."""

import json
import logging
import shutil
import warnings

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from gold.cli import main
from gold.models.loading import load_model
from gold.training.defaults.choices import Choices
from gold.training.run import record
from support import Recording, demo_rows, save_model, weights
from training.run.stopping import SAVING, After, CrashError, checkpoints, crash, resumed, train_flags

pytestmark = pytest.mark.slow


@pytest.fixture
def _stopped(make_trainer):
    with pytest.raises(CrashError):
        make_trainer(**SAVING, callbacks=[After(3, crash)]).train()


def rates(trainer):
    return [entry["learning_rate"] for entry in trainer.state.log_history if "learning_rate" in entry]


@pytest.mark.usefixtures("_stopped")
@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("learning_rate", 0.01, 0.001),
        ("lr_scheduler_type", "linear", "cosine"),
        ("warmup_steps", 0, 4),
        ("max_steps", 6, 8),
        ("objective", "prefix", "hybrid"),
        ("beta", None, 0.5),
        ("lmbda", 0.5, 0.0),
    ],
)
def test_a_change_takes_effect(make_trainer, tmp_path, unbroken, name, old, new):
    settings = {**SAVING, name: new}
    fresh = make_trainer(**settings, output_dir=str(tmp_path / "fresh"))
    fresh.train()
    trainer = make_trainer(**settings)
    with pytest.warns(
        UserWarning, match=f"after step 2, the resumed run changes .*{name} from .* to {new!r}"
    ):
        trainer.train(resume_from_checkpoint=True)
    assert rates(trainer)[2:] == pytest.approx(rates(fresh)[2:])
    assert not torch.equal(weights(trainer.model), unbroken)
    saved = record.read(tmp_path / "run")
    (earlier,) = saved["earlier_settings"]
    assert (saved["settings"][name], earlier["until_step"], earlier["settings"][name]) == (new, 2, old)


@pytest.mark.usefixtures("_stopped")
@pytest.mark.parametrize(
    ("name", "old", "new"),
    [("weight_decay", 0.0, 0.5), ("adam_beta1", 0.9, 0.5), ("optim", "adamw_torch_fused", "sgd")],
)
def test_the_optimizers_settings_stay_and_are_named(make_trainer, tmp_path, unbroken, name, old, new):
    with pytest.raises(ValueError, match=f"{name} stays {old!r}.*resume_despite_changes"):
        resumed(make_trainer, **{name: new})
    with pytest.warns(UserWarning, match=f"{name} stays {old!r}"):
        assert torch.equal(resumed(make_trainer, **{name: new}, resume_despite_changes=True), unbroken)
    saved = record.read(tmp_path / "run")
    assert (saved["settings"][name], saved["earlier_settings"]) == (old, [])


@pytest.mark.usefixtures("_stopped")
def test_new_intervals_take_effect_without_a_warning(make_trainer, tmp_path, unbroken, caplog):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*(resumed run|stays)")
        assert torch.equal(resumed(make_trainer, save_steps=5), unbroken)
    assert "earlier run" not in caplog.text
    assert checkpoints(tmp_path / "run") == ["checkpoint-2", "checkpoint-5", "checkpoint-6"]


def test_a_change_that_comes_too_late_is_not_recorded(make_trainer, tmp_path, unbroken):
    make_trainer(**SAVING).train()
    with pytest.raises(ValueError, match="no step left to take, so these changes do nothing: learning_rate"):
        resumed(make_trainer, learning_rate=1.0)
    with pytest.warns(UserWarning, match="no step left to take, so these changes do nothing: learning_rate"):
        assert torch.equal(resumed(make_trainer, learning_rate=1.0, resume_despite_changes=True), unbroken)
    assert record.read(tmp_path / "run")["settings"]["learning_rate"] == 0.01


@pytest.mark.usefixtures("_stopped")
def test_another_student_of_the_same_shape_is_named(make_trainer, student, tmp_path, unbroken):
    other = save_model(tmp_path / "other", "bytes", seed=5)
    with pytest.raises(ValueError, match=r"the student stays.*leave out resume_from_checkpoint"):
        resumed(make_trainer, model=other)
    with pytest.warns(UserWarning, match="the student stays"):
        assert torch.equal(resumed(make_trainer, model=other, resume_despite_changes=True), unbroken)
    assert record.read(tmp_path / "run")["student"]["name"] == student


@pytest.mark.usefixtures("_stopped")
@pytest.mark.filterwarnings("error:the student stays")
def test_the_same_student_in_another_folder_is_no_change(make_trainer, student, tmp_path, unbroken):
    assert torch.equal(
        resumed(make_trainer, model=str(shutil.copytree(student, tmp_path / "copy"))), unbroken
    )


def test_a_refusal_names_the_flag_that_changed_the_rows(make_trainer):
    rows = {"train_dataset": [{"prompt": f"What is {number}?", "completion": "12"} for number in range(8)]}
    make_trainer(**SAVING, **rows).train()
    with pytest.raises(ValueError, match="had no --defaults, and this one has --defaults trl"):
        resumed(make_trainer, **rows, defaults="trl")


def test_a_moved_run_finds_its_best_checkpoint(make_trainer, tmp_path, caplog, monkeypatch):
    best = {**SAVING, "eval_strategy": "steps", "eval_steps": 2, "eval_dataset": [{"text": "204 zebras"}]}
    make_trainer(**best, metric_for_best_model="loss").train()
    moved = shutil.move(tmp_path / "run", tmp_path / "moved")
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    trainer = make_trainer(**best, metric_for_best_model="loss", output_dir=str(moved))
    trainer.train(resume_from_checkpoint=True)
    assert trainer.state.best_model_checkpoint.startswith(str(moved))
    assert "does not exist" not in caplog.text


@pytest.mark.usefixtures("_stopped")
def test_a_changed_config_is_named(make_trainer, tmp_path):
    with pytest.warns(UserWarning, match="changes config.hidden_act from 'silu' to 'relu'"):
        resumed(make_trainer, model=save_model(tmp_path / "other", "bytes", hidden_act="relu"))


@pytest.mark.parametrize(
    ("change", "message"),
    [({"lora_alpha": 256}, "not trained with these changes"), ({"r": 4}, "does not fit")],
)
def test_a_refused_resume_leaves_a_finished_run_as_it_was(make_trainer, tmp_path, change, message):
    def contents():
        return {path: path.read_bytes() for path in (tmp_path / "run").rglob("*.*")}

    trainer = make_trainer(**SAVING, peft_config=LoraConfig(task_type="CAUSAL_LM"))
    trainer.train()
    trainer.save_model()
    before = contents()
    with pytest.raises(ValueError, match=message):
        resumed(make_trainer, peft_config=LoraConfig(task_type="CAUSAL_LM", **change))
    assert contents() == before


def test_a_new_metric_is_not_compared_with_the_old_ones_best(make_trainer, tmp_path):
    best = {**SAVING, "eval_strategy": "steps", "eval_steps": 2, "eval_dataset": [{"text": "204 zebras"}]}
    make_trainer(**best, metric_for_best_model="loss", greater_is_better=True).train()
    trainer = make_trainer(**best, metric_for_best_model="supervised_share", greater_is_better=True)
    trainer.train(str(tmp_path / "run/checkpoint-2"))
    assert trainer.state.best_metric <= 1


@pytest.mark.usefixtures("_stopped")
@pytest.mark.filterwarnings("ignore:after step 2, the resumed run changes")
def test_a_step_keeps_its_rows_when_the_batch_changes(make_trainer):
    with pytest.raises(ValueError, match="a step had 2 rows, and would now have 4"):
        resumed(make_trainer, per_device_train_batch_size=4)
    trainer = make_trainer(Recording, **SAVING, per_device_train_batch_size=1)
    trainer.train(resume_from_checkpoint=True)
    whole = make_trainer(Recording, **SAVING)
    whole.train()
    taught, expected = (
        [n for each in t.batches for n in each["row_number"].tolist()] for t in (trainer, whole)
    )
    assert (trainer.args.gradient_accumulation_steps, taught) == (2, expected[4:])


@pytest.mark.usefixtures("_stopped")
@pytest.mark.filterwarnings("ignore:after step 2, the resumed run changes")
def test_the_rows_keep_their_order_within_an_epoch(make_trainer):
    stream = Dataset.from_list(demo_rows()[:8]).to_iterable_dataset()
    for change in ({"seed": 1}, {"data_seed": 1}, {"train_sampling_strategy": "sequential"}):
        with pytest.raises(ValueError, match="rows came shuffled by the seed 42"):
            resumed(make_trainer, **change)
    with pytest.raises(ValueError, match="not streamed before"):
        resumed(make_trainer, train_dataset=stream)
    assert make_trainer(**SAVING, seed=1, data_seed=42).train(True).global_step == SAVING["max_steps"]


def test_a_run_is_built_for_a_checkpoint_only_once(make_trainer, tmp_path, monkeypatch):
    """Or else its judge would have other rows than the trainer, and lose the scores of step 0."""
    make_trainer(**SAVING).train()
    monkeypatch.setattr(Choices, "differ_from", lambda *_: True)
    trainer = make_trainer(**SAVING)
    checkpoint, parts = trainer._run.find_checkpoint(True), trainer._run.parts
    trainer.train(checkpoint)
    assert trainer._run.parts is parts


def test_an_edited_reward_or_answer_key_is_noticed(make_trainer, tmp_path):
    def run(sign, key, **settings):
        (tmp_path / "reward.py").write_text(
            f"def size(completions, **_):\n    return [{sign}len(str(each)) for each in completions]"
        )
        rows = [{"question": "Why?", "key": key}, {"question": "How?", "key": "b"}]
        given = {"train_dataset": rows, "reward_funcs": f"{tmp_path}/reward.py:size", "num_generations": 2}
        make_trainer(**SAVING | given | {"lmbda": 1.0, "max_steps": 2} | settings).train(
            resume_from_checkpoint=(tmp_path / "run/checkpoint-2").exists()
        )

    run("+", "a")
    run("+", "a")
    with pytest.raises(ValueError, match="do nothing: the code of reward_funcs"):
        run("-", "a")
    with pytest.raises(ValueError, match="differs in the columns that functions may read"):
        run("+", "z", max_steps=3)
    with pytest.warns(UserWarning, match="the resumed run changes .*the code of reward_funcs"):
        run("-", "a", max_steps=3)


def test_other_weights_in_the_students_folder_are_noticed(make_trainer, tmp_path):
    folder = save_model(tmp_path / "own", "bytes")
    make_trainer(**SAVING, model=folder).train()
    save_model(tmp_path / "own", "bytes", seed=7)
    with pytest.raises(ValueError, match="has other weights than when the run began"):
        make_trainer(**SAVING, model=folder).train(resume_from_checkpoint=True)


def test_a_changed_config_of_an_adapters_base_is_named(make_trainer, tmp_path):
    settings = {**SAVING, "model": save_model(tmp_path / "base", "bytes"), "peft_config": LoraConfig()}
    with pytest.raises(CrashError):
        make_trainer(**settings, callbacks=[After(3, crash)]).train()
    save_model(tmp_path / "base", "bytes", hidden_act="relu")
    with pytest.warns(UserWarning, match="changes config.hidden_act from 'silu' to 'relu'"):
        make_trainer(**settings).train(resume_from_checkpoint=True)


@pytest.mark.usefixtures("_stopped")
def test_a_teacher_with_its_weights_but_another_config_is_another_teacher(make_trainer, tmp_path):
    other = save_model(tmp_path / "other", "pieces", seed=1, rms_norm_eps=0.5)
    with pytest.raises(ValueError, match=r"differs in the config of the teacher \(rms_norm_eps\)"):
        resumed(make_trainer, teacher_model=other)


def test_another_adapter_in_the_students_folder_is_noticed(make_trainer, tmp_path):
    def save_adapter(seed):
        first = make_trainer(peft_config=LoraConfig(), seed=seed, output_dir=str(tmp_path / f"first-{seed}"))
        first.save_model(tmp_path / "adapter")
        return str(tmp_path / "adapter")

    whole = make_trainer(**SAVING | {"output_dir": str(tmp_path / "whole")}, model=save_adapter(1))
    whole.train()
    with pytest.raises(CrashError):
        make_trainer(**SAVING, model=save_adapter(1), callbacks=[After(3, crash)]).train()
    with pytest.raises(ValueError, match="is not the one that the run began with"):
        resumed(make_trainer, model=save_adapter(2))
    for own in (str(tmp_path / "run/checkpoint-2"), save_adapter(1)):
        assert torch.equal(resumed(make_trainer, model=own), weights(whole.model))


@pytest.mark.parametrize("where", ["model_init_kwargs", "the object", "a file that is edited later"])
def test_an_adapter_is_loaded_with_the_config_that_it_was_trained_with(make_trainer, tmp_path, where):
    options = {"hidden_act": "relu", "rope_parameters": {"rope_type": "default", "rope_theta": 7.0}}
    base = save_model(tmp_path / "base", "bytes", experts_per_token=2, **(options if "file" in where else {}))
    given = {
        "model_init_kwargs": {"model": base, "model_init_kwargs": options},
        "the object": {"model": load_model(base, "student", options)},
    }.get(where, {"model": base})
    trainer = make_trainer(**given, peft_config=LoraConfig())
    trainer.train()
    trainer.save_model()
    save_model(tmp_path / "base", "bytes", experts_per_token=2)
    assert main(["export", "--model", str(tmp_path / "run"), "--output_dir", str(tmp_path / "merged")]) == 0
    ids = torch.arange(20)[None]
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    assert merged.config.experts_per_token == 2
    torch.testing.assert_close(merged(ids).logits, trainer.model(ids).logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("change", [{"uld_crossentropy_weight": 50.0}, {"eval_dataset": [{"text": "ǂǂ ǁǁ"}]}])
def test_scores_of_another_loss_or_of_other_rows_are_not_compared(make_trainer, change):
    best = {**SAVING, "eval_strategy": "steps", "eval_steps": 2, "eval_dataset": [{"text": "204 zebras"}]}
    best |= {"load_best_model_at_end": True, "lmbda": 0.0}
    make_trainer(**best | {"max_steps": 2}).train()
    trainer = make_trainer(**best | change)
    with pytest.warns(UserWarning, match="the resumed run changes"):
        trainer.train(resume_from_checkpoint=True)
    assert trainer.state.best_global_step > 2
    assert [log["step"] for log in trainer.state.log_history if "earlier_eval_loss" in log] == [2]
    assert min(log["step"] for log in trainer.state.log_history if "eval_loss" in log) > 2


def test_a_teachers_adapter_with_another_scale_is_another_teacher(make_trainer, teacher, tmp_path):
    def with_teacher(alpha):
        torch.manual_seed(0)
        config = LoraConfig(lora_alpha=alpha, init_lora_weights=False)
        get_peft_model(AutoModelForCausalLM.from_pretrained(teacher), config).save_pretrained(
            tmp_path / "own"
        )
        return make_trainer(**SAVING, teacher_model=str(tmp_path / "own"))

    with_teacher(8).train()
    with pytest.raises(ValueError, match=r"differs in the config of the teacher \(lora_alpha\)"):
        with_teacher(64).train(resume_from_checkpoint=True)


@pytest.mark.filterwarnings("ignore")
def test_the_best_student_is_sought_anew_once_its_scorer_is_edited(student, teacher, tmp_path):
    options = {
        "scorers": f"{tmp_path}/own.py:score",
        "metric_for_best_model": "score",
        "dataset_test_size": 2,
    }
    for steps, score, resume in ((2, "100", []), (4, "1", ["--resume_from_checkpoint"])):
        (tmp_path / "own.py").write_text(f"def score(completions, rows):\n    return {score}\n")
        assert main([*train_flags(student, teacher, tmp_path, **options, max_steps=steps), *resume]) == 0
    state = json.loads((tmp_path / "run/checkpoint-4/trainer_state.json").read_text())
    assert state["best_metric"] == 1
