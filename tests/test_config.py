import dataclasses

import numpy as np
import pytest

from gold import GOLDConfig

EIGHT_ROWS = {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 1}


def test_defaults(tmp_path):
    args = GOLDConfig(tmp_path, per_device_train_batch_size=4, gradient_accumulation_steps=3, use_cpu=True)
    assert (args.learning_rate, args.logging_steps, args.generation_batch_size) == (None, 10, 12)
    assert (args.gradient_checkpointing, args.bf16) == (None, None)
    assert dataclasses.replace(
        GOLDConfig(tmp_path, gradient_checkpointing=True), seed=1
    ).gradient_checkpointing


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_checkpointing_can_be_turned_off(tmp_path):
    args = GOLDConfig(tmp_path, gradient_checkpointing=False)
    assert not args.gradient_checkpointing
    assert not getattr(args, "activation_checkpointing", False)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"lmbda": 1.5}, "lmbda must be between 0 and 1, got 1.5"),
        ({"lmbda_warmup_steps": -1}, "lmbda_warmup_steps must be at least 0"),
        ({"lmbda_warmup_steps": 0.5, "lmbda": 0}, "needs lmbda above 0"),
        ({"beta": float("nan")}, "beta must be a finite number"),
        ({"temperature": 0}, "temperature must be above 0"),
        ({"seq_kd": "false"}, "seq_kd must be true or false, got 'false'"),
        ({"num_generations": 2.5}, "num_generations must be a whole number"),
        ({"push_to_hub": "no"}, "push_to_hub must be true or false"),
        ({"top_p": 0}, "top_p must be above 0"),
        ({"objective": "kl"}, "objective must be one of"),
        ({"objective": "jsd", "use_uld_loss": True}, "contradicts"),
        ({"uld_use_hybrid_loss": True}, "needs use_uld_loss"),
        ({"uld_hybrid_matched_weight": 1.0}, "or neither"),
        ({"uld_distillation_weight": 0, "uld_crossentropy_weight": 0}, "there is no loss"),
        ({"num_generations": 3, **EIGHT_ROWS}, "does not divide"),
        ({"generation_batch_size": 5, **EIGHT_ROWS}, "must be 8 or unset"),
        ({"max_length": 128, "max_completion_length": 128, "lmbda": 0.5}, "no room for a prompt"),
        ({"defaults": "none"}, "defaults must be one of"),
        ({"dataset_test_size": -1}, "dataset_test_size must be at least 0"),
        ({"truncation_mode": "middle"}, "truncation_mode"),
        ({"completion_only_loss": False}, "its own prompt"),
        ({"label_smoothing_factor": 0.1}, "not supported"),
        ({"bf16_full_eval": True}, "not supported"),
        ({"use_liger_kernel": True}, "not supported"),
        ({"log_completions_steps": 5}, "needs log_completions"),
        ({"wandb_project": "mine"}, "needs report_to"),
    ],
)
def test_bad_values_are_explained(settings, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        GOLDConfig(tmp_path, **settings)


def test_numpys_numbers_train_and_save_as_pythons(make_trainer):
    trainer = make_trainer(beta=np.float64(0.5), lmbda=np.float32(0), per_device_train_batch_size=np.int64(2))
    trainer.train()
    trainer.save_model()
    assert (type(trainer.args.beta), type(trainer.args.per_device_train_batch_size)) == (float, int)
