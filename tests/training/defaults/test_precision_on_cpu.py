"""When a run on the CPU gets bfloat16 products without asking for them."""

import pytest
import torch
from peft import LoraConfig
from transformers import BitsAndBytesConfig

from gold import GOLDConfig, GOLDTrainer
from gold.models.cpu_matmul import is_bfloat16_faster
from gold.training.defaults import precision
from gold.training.run import record
from support import demo_rows, save_model


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("wide"), "bytes", hidden_size=512)


@pytest.fixture(autouse=True)
def _fast_processor(monkeypatch):
    monkeypatch.setattr(precision, "is_bfloat16_faster", lambda: True)


def dtypes_of_products(trainer):
    """Trains, and returns the dtypes that one of the student's layers gave."""
    seen = set()
    layer = next(part for name, part in trainer.model.named_modules() if name.endswith("up_proj"))
    layer.register_forward_hook(lambda *call: seen.add(call[2].dtype) if torch.is_grad_enabled() else None)
    trainer.train()
    return seen


@pytest.mark.parametrize(
    ("name", "features", "expected"),
    [
        ("Intel Xeon", "avx512_bf16 amx_bf16", True),
        ("Intel Xeon", "avx512_bf16", False),
        ("AMD EPYC", "avx512_bf16", True),
        ("AMD EPYC", "avx2", False),
    ],
)
def test_the_processors_on_which_bfloat16_is_faster(monkeypatch, name, features, expected):
    found = {"cpu_name": name, **dict.fromkeys(features.split(), True)}
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: found)
    assert is_bfloat16_faster() == expected


@pytest.mark.parametrize("more", [{}, {"lmbda": 1.0}, {"peft_config": LoraConfig()}], ids=list)
def test_a_wide_student_gets_bfloat16_and_is_told_so(make_trainer, wide, capsys, more):
    trainer = make_trainer(model=wide, **more)
    assert dtypes_of_products(trainer) == {torch.bfloat16}
    assert "precision --bf16 true" in capsys.readouterr().out
    assert {weight.dtype for weight in trainer.model.parameters() if weight.requires_grad} == {torch.float32}


def test_each_of_several_teachers_follows(make_trainer, wide, teacher):
    trainer = make_trainer(model=wide, teacher_model={"a": teacher, "b": wide})
    assert {model.dtype for model in trainer.teacher_model.values()} == {torch.bfloat16}


@pytest.mark.parametrize("more", [{"bf16": False}, {"defaults": "trl"}], ids=list)
def test_float32_stays_where_it_is_asked_for(make_trainer, wide, more):
    assert dtypes_of_products(make_trainer(model=wide, **more)) == {torch.float32}


def test_float32_stays_where_bfloat16_gains_nothing(make_trainer, wide, monkeypatch):
    assert dtypes_of_products(make_trainer()) == {torch.float32}
    loading = {"quantization_config": BitsAndBytesConfig(load_in_8bit=True)}
    assert make_trainer(model=wide, model_init_kwargs=loading, peft_config=LoraConfig()).args.bf16 is False
    monkeypatch.setattr(precision, "is_bfloat16_faster", lambda: False)
    assert dtypes_of_products(make_trainer(model=wide)) == {torch.float32}


@pytest.mark.parametrize("is_wide_first", [True, False])
def test_one_config_serves_a_wide_student_and_a_narrow_one(student, wide, teacher, tmp_path, is_wide_first):
    args = GOLDConfig(str(tmp_path), max_steps=1, save_strategy="no", use_cpu=True)
    for model in (wide, student) if is_wide_first else (student, wide):
        trainer = GOLDTrainer(model, teacher, args, train_dataset=demo_rows()[:2])
        assert dtypes_of_products(trainer) == {torch.bfloat16 if is_wide_first else torch.float32}
    assert args.bf16 is None


def test_a_value_that_is_assigned_to_the_config_holds(wide, teacher, tmp_path):
    args = GOLDConfig(str(tmp_path), max_steps=1, save_strategy="no", use_cpu=True)
    args.bf16 = False
    trainer = GOLDTrainer(wide, teacher, args, train_dataset=demo_rows()[:2])
    assert dtypes_of_products(trainer) == {torch.float32}


def test_a_resumed_run_ends_as_the_unbroken_one(make_trainer, wide, tmp_path):
    options = {"model": wide, "save_strategy": "steps", "save_steps": 1, "lmbda": 0.5, "max_steps": 3}
    unbroken = make_trainer(**options)
    unbroken.train()
    resumed = make_trainer(**options)
    resumed.train(str(tmp_path / "run/checkpoint-1"))
    assert all(map(torch.equal, resumed.model.parameters(), unbroken.model.parameters()))
    assert record.read(tmp_path / "run/checkpoint-3")["settings"]["bf16"] is True


@pytest.mark.parametrize("is_elsewhere", [False, True])
def test_a_run_that_began_in_float32_goes_on_in_it(make_trainer, wide, tmp_path, is_elsewhere):
    options = {"model": wide, "save_strategy": "steps", "save_steps": 1}
    unbroken, checkpoint = make_trainer(**options, bf16=False), str(tmp_path / "run/checkpoint-1")
    unbroken.train()
    if is_elsewhere:
        options |= {"output_dir": str(tmp_path / "other"), "resume_from_checkpoint": checkpoint}
    resumed = make_trainer(**options)
    resumed.train(checkpoint)
    assert all(map(torch.equal, resumed.model.parameters(), unbroken.model.parameters()))
