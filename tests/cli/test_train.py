import json
import re

import pytest
import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer

from gold.cli import main
from support import ROOT

ROWS = [{"prompt": "Two and two:", "completion": " four"}, {"prompt": "Nothing:", "completion": "None"}]


@pytest.fixture
def train(student, teacher, tmp_path):
    Dataset.from_list(ROWS).to_json(tmp_path / "rows.jsonl")
    defaults = [f"--model_name_or_path={student}", f"--teacher_model_name_or_path={teacher}", "--max_steps=1"]
    defaults += [
        f"--dataset_name={tmp_path}/rows.jsonl",
        f"--output_dir={tmp_path}/run",
        "--max_completion_length=4",
    ]
    return lambda *flags: main(["train", *defaults, *flags])


def saved_arguments(tmp_path):
    return torch.load(tmp_path / "run/training_args.bin", weights_only=False)


def test_the_demo_config_trains_saves_at_the_top_and_compares(train, tmp_path, capsys):
    assert (
        train(
            "--config", str(ROOT / "examples/demo/config.yaml"), f"--dataset_name={ROOT}/examples/demo/data"
        )
        == 0
    )
    assert re.search(r"before +after +teacher\nbits_per_byte( +\d+\.\d{3}){3}\n", capsys.readouterr().out)
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "run").config.hidden_size == 32
    assert AutoTokenizer.from_pretrained(tmp_path / "run").eos_token == "<|eos|>"


def test_flags_win_over_the_config_file(train, tmp_path):
    (tmp_path / "run.yaml").write_text(
        """
        learning_rate: 1e-3
        seed: 1
        max_length: null
        save_strategy: no
        report_to: []
        disable_dropout: false
        use_peft: true
        lora_target_modules: [q_proj, lm_head]
        model_init_kwargs: {attn_implementation: eager}
        """
    )
    assert (
        train(
            "--config", str(tmp_path / "run.yaml"), "--seed", "2", "--lora_r", "3", "--gradient_checkpointing"
        )
        == 0
    )
    args, adapter = saved_arguments(tmp_path), json.loads((tmp_path / "run/adapter_config.json").read_text())
    assert (args.learning_rate, args.seed, args.max_length, args.save_strategy) == (1e-3, 2, None, "no")
    assert (args.disable_dropout, args.model_init_kwargs) == (False, {"attn_implementation": "eager"})
    assert (adapter["r"], sorted(adapter["target_modules"])) == (3, ["lm_head", "q_proj"])


def test_every_source_gives_the_same_student(train, tmp_path):
    rows = Dataset.from_list(ROWS)
    rows.to_csv(tmp_path / "rows.csv")
    rows.to_parquet(tmp_path / "rows.parquet")
    rows.save_to_disk(tmp_path / "saved")
    students = set()
    for name, *flags in (
        ["rows.jsonl"],
        ["rows.csv"],
        ["rows.parquet"],
        ["saved"],
        ["rows.jsonl", "--dataset_streaming"],
    ):
        order = [
            "--train_sampling_strategy=sequential",
            "--lmbda=0",
            "--learning_rate=0.1",
            "--per_device_train_batch_size=2",
        ]
        assert train(f"--dataset_name={tmp_path / name}", *order, *flags) == 0
        students.add((tmp_path / "run/model.safetensors").read_bytes())
    assert len(students) == 1


def test_resuming_continues_from_the_last_checkpoint(train, tmp_path):
    assert train() == train("--max_steps=2", "--resume_from_checkpoint=true", "--logging_steps=1") == 0
    state = json.loads((tmp_path / "run/checkpoint-2/trainer_state.json").read_text())
    assert 1 not in [entry["step"] for entry in state["log_history"] if "loss" in entry]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--dataset_name=missing.jsonl"], "there is no file or folder 'missing.jsonl'"),
        (["--eval_strategy=epoch"], "no split 'test'"),
        (["--lora_r=4"], "--lora_r needs --use_peft"),
        (["--lmbda=2"], "lmbda must be between 0 and 1"),
        (["--config=missing.yaml"], "missing.yaml"),
        ([f"--config={ROOT}/Cargo.toml"], "is not valid YAML"),
    ],
)
def test_mistakes_are_explained(train, capsys, flags, message):
    assert train(*flags) == 1
    assert message in capsys.readouterr().err


def test_help_lists_flags(capsys):
    with pytest.raises(SystemExit):
        main(["train", "--help"])
    assert "--uld_token_merge_strategy" in capsys.readouterr().out
