import json
import shutil

import pytest

from gold.cli import main
from support import chat, save_model


@pytest.fixture
def run(student, teacher, tmp_path):
    def run(rows, *flags, command="check"):
        (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
        settings = {
            "model_name_or_path": student,
            "teacher_model_name_or_path": teacher,
            "dataset_name": tmp_path / "rows.jsonl",
            "output_dir": tmp_path / "run",
            "learning_rate": 1e-4,
            "max_completion_length": 4,
            "max_steps": 1,
        }
        return main([command, *(f"--{name}={value}" for name, value in settings.items()), *flags])

    return run


def test_the_report_needs_no_weights(run, student, tmp_path, capsys):
    shutil.copytree(student, tmp_path / "hollow")
    (tmp_path / "hollow/model.safetensors").write_bytes(b"never read")
    rows = [chat("Why?", "So.\x1b"), {"note": 1}, chat("Q", "long " * 50)]
    with pytest.warns(UserWarning, match="1 of 3 rows"):
        assert run(rows, f"--model_name_or_path={tmp_path / 'hollow'}", "--max_length=40") == 0
    report = capsys.readouterr().out
    for expected in (
        "Objective\n  prefix",
        "⟦<think></think>So.\\x1b<|end|>⟧",
        "[/INST]⟦ So.\\x1b</s>⟧",
        "stop token: <|end|> (id 2)",
        "2 usable (2 with a completion), 1 unusable",
        "rows.jsonl, line 2): a row needs",
        "truncated: 1 at max_length=40",
        "supervised: 100.0%",
        "ids match",
        "total, before any sharding",
    ):
        assert expected in report


@pytest.mark.parametrize("command", ["check", "train"])
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--learning_rate=1e-7"], "too small to move"),
        (["--objective=uld"], "which token is right"),
        (["--objective=hybrid"], "tokens for numbers, such as '1"),
    ],
)
def test_both_commands_warn_of_what_spoils_a_run(run, command, flags, message):
    with pytest.warns(UserWarning, match=message):
        assert run([{"question": "Q", "answer": "A"}], *flags, command=command) == 0


@pytest.mark.filterwarnings("error::UserWarning")
def test_sound_settings_draw_no_warning(run):
    assert (
        run(
            [chat("Q", "A")],
            "--use_peft",
            "--objective=uld",
            "--uld_crossentropy_weight=1",
            "--reasoning=keep",
        )
        == 0
    )


@pytest.mark.parametrize(
    ("row", "flag", "message"),
    [
        (chat("Q"), "--lmbda=0 --seq_kd=false", "has no completion"),
        ({"question": "Q", "answr": "A"}, "--dataset_completion_field=reply", "other columns: ['answr']"),
        (chat("Q", "A"), "--objective=jsd", "different bytes"),
        (chat("Q", "A"), "--xtoken_loss_type=p_kl", "only TRL has it"),
        ({"title": "T"}, "--lmbda=1", "1 of 1 rows of train_dataset cannot be used"),
    ],
)
def test_it_fails_where_training_would(run, capsys, row, flag, message):
    assert run([row], *flag.split()) == 1
    assert message in capsys.readouterr().err


def test_a_tokenizer_that_does_not_fit_its_model_fails(run, tmp_path, capsys):
    narrow = save_model(tmp_path / "narrow", "bytes", padding=-50)
    assert run([chat("Q", "A")], f"--model_name_or_path={narrow}") == 1
    assert "embeddings need resizing" in capsys.readouterr().err


def test_vllm_with_nothing_to_sample_is_refused(run, capsys):
    assert run([chat("Q", "A")], "--use_vllm", "--lmbda=0") == 1
    assert "use_vllm does nothing with lmbda=0" in capsys.readouterr().err
