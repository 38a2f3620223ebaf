import json
import shutil
from pathlib import Path

import pytest
import torch
from bitsandbytes.functional import dequantize_4bit
from peft import LoraConfig
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from proving import proves
from support import ONE_SGD_STEP, demo_rows, save_model

REMOTE_CODE = """
from transformers import LlamaForCausalLM
class OwnModel(LlamaForCausalLM):
    pass
"""


@proves("teacher_model_revision")
def test_the_teachers_revision_is_the_one_that_loads(make_trainer, teacher, tmp_path):
    cached, commit = tmp_path / "models--tester--teacher", "a" * 40
    shutil.copytree(teacher, cached / "snapshots" / commit)
    (cached / "refs").mkdir()
    (cached / "refs/v2").write_text(commit)
    options = {"cache_dir": str(tmp_path), "local_files_only": True}
    named = {"teacher_model": "tester/teacher", "teacher_model_init_kwargs": options}
    make_trainer(**named, teacher_model_revision="v2").save_model()
    recorded = json.loads((tmp_path / "run/gold_run.json").read_text())["teacher"]
    assert recorded.pop("files")
    assert recorded.pop("config")["hidden_size"] == 32
    assert recorded == {"name": "tester/teacher", "commit": commit, "revision": "v2", "adapter": None}
    with pytest.raises((OSError, ValueError), match="tester/teacher"):
        make_trainer(**named)


@proves("trust_remote_code")
def test_a_models_own_code_runs_only_if_trusted(make_trainer, teacher, tmp_path):
    folder = Path(shutil.copytree(teacher, tmp_path / "own"))
    (folder / "own.py").write_text(REMOTE_CODE)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps({**config, "auto_map": {"AutoModelForCausalLM": "own.OwnModel"}})
    )
    for trusted in (False, True):
        trainer = make_trainer(teacher_model=str(folder), trust_remote_code=trusted)
        assert (type(trainer.teacher_model).__name__ == "OwnModel") == trusted


@pytest.mark.parametrize("bits", [4, 8])
def test_a_quantised_teacher_teaches_a_quantised_adapter(make_trainer, bits):
    quantised = {"quantization_config": {f"load_in_{bits}bit": True, "quant_method": "bitsandbytes"}}
    adapter = {
        "peft_config": LoraConfig(task_type="CAUSAL_LM"),
        # Enough text that no single token decides the mean.
        "eval_dataset": demo_rows()[:8],
    }
    exact = make_trainer(**adapter).evaluate()["eval_loss"]
    trainer = make_trainer(
        **adapter, model_init_kwargs=quantised, teacher_model_init_kwargs=quantised, lmbda=0.5
    )
    assert trainer.teacher_model.is_quantized
    assert exact != trainer.evaluate()["eval_loss"] == pytest.approx(exact, rel=0.1)
    assert trainer.train().training_loss > 0
    assert any(weight.any() for name, weight in trainer.model.named_parameters() if "lora_B" in name)


@pytest.mark.parametrize("has_run", [False, True])
def test_a_qlora_student_gets_the_gradient_of_its_dequantised_twin(make_trainer, tmp_path, has_run):
    folder = save_model(tmp_path / "wide", "bytes", hidden_size=64, intermediate_size=64, head_dim=32)
    student = AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=BitsAndBytesConfig(load_in_4bit=True)
    )
    twin = AutoModelForCausalLM.from_pretrained(folder)
    for name, weight in student.named_parameters():
        if hasattr(weight, "quant_state"):
            twin.get_parameter(name).data = dequantize_4bit(weight.data, weight.quant_state)
    twin.save_pretrained(save_model(tmp_path / "twin", "bytes"))
    if has_run:
        with torch.no_grad():
            student(torch.tensor([[5, 6]]))

    def step(model):
        adapter = LoraConfig(task_type="CAUSAL_LM")
        trainer = make_trainer(model=model, peft_config=adapter, eval_dataset=demo_rows()[:2], **ONE_SGD_STEP)
        trainer.evaluate()
        trainer.train()
        return torch.cat([w.flatten() for name, w in trainer.model.named_parameters() if "lora_B" in name])

    exact = step(AutoModelForCausalLM.from_pretrained(tmp_path / "twin"))
    # Repacking rounds the scales to bfloat16.
    assert (step(student) - exact).norm() < (0.05 if has_run else 1e-3) * exact.norm()
