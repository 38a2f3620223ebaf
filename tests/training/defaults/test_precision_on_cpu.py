"""When a run on the CPU gets bfloat16 products without asking for them."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from gold.cli import main
from gold.models.cpu_matmul import is_bfloat16_faster
from gold.training.defaults import precision
from gold.training.run import record
from gold.training.run.folder import BASELINE
from support import save_model


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("wide"), "bytes", hidden_size=512)


@pytest.fixture(autouse=True)
def _fast_processor(monkeypatch):
    monkeypatch.setattr(precision, "is_bfloat16_faster", lambda: True)


@pytest.fixture
def train(wide, teacher, tmp_path):
    """Runs the command, and returns the dtypes of the products that it took a gradient of."""
    data = tmp_path / "rows.jsonl"
    data.write_text("".join(json.dumps({"question": f"{n}?", "answer": f"{n}!"}) + "\n" for n in range(4)))

    def run(*flags):
        seen = set()

        def note(layer, _, output):
            if getattr(layer, "out_features", None) == 48 and output.requires_grad:
                seen.add(output.dtype)

        words = f"--model_name_or_path={wide}", f"--teacher_model_name_or_path={teacher}", "--use_cpu"
        words += f"--dataset_name={data}", f"--output_dir={tmp_path / 'run'}", "--max_completion_length=4"
        with torch.nn.modules.module.register_module_forward_hook(note):
            assert not main(["train", *words, "--max_steps=2", "--save_steps=1", *flags])
        return seen

    return run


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


@pytest.mark.parametrize("flags", [[], ["--lmbda=1"], ["--use_peft"]], ids=str)
def test_a_wide_student_gets_bfloat16_and_is_told_so(train, capsys, flags):
    assert train(*flags) == {torch.bfloat16}
    assert "precision --bf16 true" in capsys.readouterr().out


def test_several_teachers_and_the_baseline_follow(train, wide, teacher, tmp_path):
    teachers = json.dumps({"a": teacher, "b": wide})
    flags = f"--teacher_model_name_or_path={teachers}", "--baseline", "--dataset_test_size=1"
    assert train(*flags) == {torch.bfloat16}
    assert record.read(tmp_path / "run" / BASELINE)["settings"]["bf16"] is True


@pytest.mark.parametrize("flag", ["--bf16=false", "--defaults=trl"])
def test_float32_stays_where_it_is_asked_for(train, flag):
    assert train(flag) == {torch.float32}


def test_float32_stays_where_bfloat16_gains_nothing(train, student, monkeypatch, tmp_path):
    assert train(f"--model_name_or_path={student}") == {torch.float32}
    train("--use_peft", "--load_in_8bit")
    assert record.read(tmp_path / "run")["settings"]["bf16"] is False
    monkeypatch.setattr(precision, "is_bfloat16_faster", lambda: False)
    assert train() == {torch.float32}


def test_a_program_keeps_float32(make_trainer, wide):
    trainer = make_trainer(model=wide)
    assert (trainer.args.bf16, trainer.accelerator.mixed_precision) == (False, "no")


@pytest.mark.parametrize("first", [[], ["--bf16=false"]], ids=str)
@pytest.mark.parametrize("is_named", [False, True])
def test_a_resumed_run_keeps_its_precision_and_ends_the_same(train, tmp_path, first, is_named):
    dtypes, folder = train("--lmbda=0.5", *first), tmp_path / "run"
    unbroken = load_file(folder / "model.safetensors")
    shutil.rmtree(folder / "checkpoint-2")
    flags = [f"--resume_from_checkpoint={folder / 'checkpoint-1' if is_named else 'true'}"]
    folder = tmp_path / "other" if is_named else folder
    assert train("--lmbda=0.5", f"--output_dir={folder}", *flags) == dtypes
    resumed = load_file(folder / "model.safetensors")
    assert all(torch.equal(resumed[name], weight) for name, weight in unbroken.items())


def test_a_new_run_does_not_follow_the_one_that_its_folder_held(train):
    train("--bf16=false")
    assert train() == {torch.bfloat16}
