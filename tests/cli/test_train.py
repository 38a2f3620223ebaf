import fcntl
import json
import os
import pty
import re
import struct
import subprocess
import sys
import termios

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
    demo = ROOT / "examples/demo"
    assert (
        train(
            f"--config={demo}/config.yaml",
            f"--dataset_name={demo}/prompts.csv",
            "--max_answers=2",
            "--max_completion_length=4",
        )
        == 0
    )
    assert re.search(
        r"(?s)before +fine-tuning +after +teacher +gap closed\n.*bits_per_byte( +\d+\.\d{3}){4}",
        capsys.readouterr().out,
    )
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
        (["--eval_strategy=epoch"], "eval_strategy needs held-out rows"),
        (["--scorers=exact"], "--scorers needs held-out rows"),
        (["--lora_r=4"], "--lora_r needs --use_peft"),
        (["--do_train=false"], "--do_train false is not supported"),
        (["--do_predict"], "--do_predict is not supported"),
        (["--lmbda=2"], "lmbda must be between 0 and 1"),
        (["--config=missing.yaml"], "missing.yaml"),
        ([f"--config={ROOT}/Cargo.toml"], "is not valid YAML"),
    ],
)
def test_mistakes_are_explained(train, capsys, flags, message):
    assert train(*flags) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("command", ["align", "check", "eval", "export", "generate", "train"])
def test_help_is_short_and_names_only_real_flags(capsys, command):
    shown = []
    for flag in ("--help", "--help_all"):
        with pytest.raises(SystemExit):
            main([command, flag])
        shown.append(capsys.readouterr().out)
    assert len(shown[0].splitlines()) <= 48
    assert max(map(len, shown[0].splitlines())) <= 80
    brief, whole = (set(re.findall(r"--\w+", text)) for text in shown)
    assert brief - whole == {"--help_all"}
    assert whole - brief


def saved_answers(tmp_path):
    return [json.loads(line) for line in (tmp_path / "run/gold_answers.jsonl").read_bytes().splitlines()]


def test_held_out_rows_are_judged_as_gold_eval_judges_them(train, tmp_path, capsys, student, teacher):
    (tmp_path / "a.csv").write_text(
        "question,right\n" + "".join(f"Name {n} things.,{n}\n" for n in range(10))
    )
    data = (
        f"--dataset_name={tmp_path}/a.csv --dataset_test_size=0.3 --answer_column=right --scorers=last_number"
    )
    flags = [*data.split(), "--lmbda=1", "--learning_rate=0.1", "--eval_strategy=steps", "--eval_steps=1"]
    assert train(*flags) == 0
    first = saved_answers(tmp_path)
    assert train(*flags, "--max_steps=2", "--resume_from_checkpoint") == 0
    assert re.search(r"last_number( +\d\.\d{3}){3}", capsys.readouterr().out)
    assert "eval_last_number" in (tmp_path / "run/checkpoint-2/trainer_state.json").read_text()
    models = (
        f"--model {student} {tmp_path}/run {teacher} --output_dir {tmp_path}/run --max_completion_length 4"
    )
    assert main(f"eval {models} {data}".split()) == 0
    alone = map(json.loads, (tmp_path / "run/gold_eval.jsonl").read_bytes().splitlines())
    for earlier, row, expected in zip(first, saved_answers(tmp_path), alone, strict=True):
        assert list(row["answers"].values()) == list(expected["answers"].values())
        assert earlier["answers"]["before"] == row["answers"]["before"] != row["answers"]["after"]
    assert len(first) == 3


@pytest.mark.parametrize("is_terminal", [False, True])
@pytest.mark.slow
def test_a_run_prints_a_bar_or_aligned_lines_and_nothing_of_other_libraries(
    student, teacher, tmp_path, is_terminal
):
    Dataset.from_list([{"question": "Q", "answer": "A"}]).to_json(tmp_path / "a.jsonl")
    flags = f"--model_name_or_path {student} --teacher_model_name_or_path {teacher} --use_peft"
    flags += " --dataset_name a.jsonl"
    flags += " --output_dir run --max_steps 2 --logging_steps 1 --lmbda 0 --learning_rate 1e-3"
    reader, writer = pty.openpty() if is_terminal else os.pipe()
    if is_terminal:
        fcntl.ioctl(writer, termios.TIOCSWINSZ, struct.pack("4H", 24, 100, 0, 0))
    command = [sys.executable, "-m", "gold", "train", *flags.split()]
    subprocess.run(command, cwd=tmp_path, stdout=writer, stderr=writer, check=True, timeout=300)
    text = os.read(reader, 2**16).decode()
    for descriptor in (reader, writer):
        os.close(descriptor)
    choices, _, text = text.replace("\r\n", "\n").partition("\n\n")
    assert choices.startswith("Chosen for this run")
    *lines, saved, report = [line.rpartition("\r")[2] for line in text.split("\n")[:-1]]
    assert (saved, report) == ("Saved the student to run", "Wrote the report run/gold_report.html")
    if is_terminal:
        assert re.fullmatch(r"Training \S+ 2/2 \[.*, loss \d+\.\d+, agreement \d+%\]", "\n".join(lines))
    else:
        assert [line.split()[0] for line in lines] == ["step", "1/2", "2/2"]
        assert len(set(map(len, lines))) == 1


def test_exporting_a_run_that_has_not_finished_names_its_checkpoint(tmp_path, capsys):
    (tmp_path / "run/checkpoint-4").mkdir(parents=True)
    assert main(["export", f"--model={tmp_path}/run", f"--output_dir={tmp_path}/out"]) == 1
    assert "run/checkpoint-4" in capsys.readouterr().err


def test_edits_to_a_finished_student_outlive_a_repeat_of_its_run(train, tmp_path):
    assert not train()
    template = tmp_path / "run/chat_template.jinja"
    template.write_text(edited := template.read_text() + "{# mine #}")
    assert not train("--resume_from_checkpoint")
    assert [path.read_text() for path in tmp_path.glob("run/_earlier/*/chat_template.jinja")] == [edited]


def test_an_adapter_that_goes_on_in_its_own_folder_resumes(train, tmp_path):
    again = f"--model_name_or_path={tmp_path}/run"
    for flags in ([], [again, "--use_peft"], [again], [again, "--resume_from_checkpoint", "--max_steps=2"]):
        assert not train(*flags)
    assert (tmp_path / "run/checkpoint-2/adapter_config.json").exists()
