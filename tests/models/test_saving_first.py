"""A run that trains can save its student, as the kind of model that went in."""

import json
import shutil
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText
from vision_models import save_qwen3_5

from gold.cli import main
from support import save_model, weights

pytestmark = pytest.mark.slow
SAVING = {"save_strategy": "steps", "save_steps": 1}


def test_sampling_settings_without_do_sample_are_saved(make_trainer, tmp_path):
    base, settings = save_model(tmp_path / "base", "bytes"), {"temperature": 0.6, "length_penalty": 2.0}
    (tmp_path / "base/generation_config.json").write_text(json.dumps(settings))
    trainer = make_trainer(model=base, **SAVING)
    trainer.train()
    trainer.save_model()
    assert main(f"export --model {tmp_path}/run --output_dir {tmp_path}/plain".split()) == 0
    for folder in ("run", "run/checkpoint-1", "plain"):
        saved = json.loads((tmp_path / folder / "generation_config.json").read_text())
        assert settings.items() <= saved.items()
        assert not saved.get("do_sample")


@pytest.mark.parametrize("part", ["config", "generation config", "tokenizer", "shared weights", "options"])
def test_what_would_fail_the_save_fails_before_the_first_step(make_trainer, tmp_path, part):
    trainer = make_trainer()
    if part == "config":
        trainer.model.config.note = object()
    elif part == "generation config":
        trainer.model.generation_config.num_return_sequences = 2
    elif part == "tokenizer":
        trainer.processing_class.init_kwargs["note"] = object()
    elif part == "shared weights":
        mlp = trainer.model.model.layers[0].mlp
        mlp.up_proj.weight = mlp.gate_proj.weight
    else:
        trainer.args.note = lambda: None
    with pytest.raises(ValueError, match=r"could not be saved .* so it is not trained"):
        trainer.train()
    assert trainer.state.global_step == 0
    assert not list(tmp_path.glob("run/_saving*"))


def test_a_disk_that_is_too_small_is_found_before_the_first_step(make_trainer, monkeypatch):
    trainer = make_trainer(**SAVING, max_steps=3)
    room = SimpleNamespace(free=8 * weights(trainer.model).nbytes)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: room)
    with pytest.raises(OSError, match=r"MB free, but needs .* and 3 checkpoints.*save_total_limit"):
        trainer.train()
    assert trainer.state.global_step == 0
    assert make_trainer(**SAVING, max_steps=3, save_total_limit=1).train().global_step == 3


def test_the_disk_must_hold_a_new_checkpoint_beside_those_that_are_kept(make_trainer, monkeypatch):
    trainer = make_trainer(**SAVING, max_steps=3, save_total_limit=2)
    # A checkpoint is three times the student, so this holds the two and the student.
    room = SimpleNamespace(free=8 * weights(trainer.model).nbytes)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: room)
    with pytest.raises(OSError, match="and 3 checkpoints"):
        trainer.train()


@pytest.mark.parametrize("teaching", [{}, {"teacher_model": None, "teacher_model_kind": "ema"}])
def test_a_multimodal_student_of_text_is_saved_whole(make_trainer, tmp_path, teaching):
    base = save_qwen3_5(tmp_path / "base")
    trainer = make_trainer(model=base, lmbda=0.5, teacher_system_prompt="Be brief.", **teaching)
    trainer.train()
    trainer.save_model()
    before, after = (AutoModelForImageTextToText.from_pretrained(each) for each in (base, tmp_path / "run"))
    assert after.config.model_type == "qwen3_5"
    assert (tmp_path / "run/preprocessor_config.json").exists()
    assert torch.equal(weights(after.model.visual), weights(before.model.visual))
    assert not torch.equal(weights(after.get_decoder()), weights(before.get_decoder()))


def test_a_checkpoint_of_the_text_class_resumes_into_the_whole_model(make_trainer, tmp_path):
    base = save_qwen3_5(tmp_path / "base")
    text = make_trainer(model=AutoModelForCausalLM.from_pretrained(base), **SAVING)
    text.train()
    whole = make_trainer(model=base, **SAVING)
    whole.train(str(tmp_path / "run/checkpoint-1"))
    torch.testing.assert_close(weights(whole.model.get_decoder()), weights(text.model.get_decoder()))
