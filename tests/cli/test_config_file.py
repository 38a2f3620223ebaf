import json
import os
import shutil

import pytest

from gold import GOLDConfig
from gold.cli import main
from gold.cli.arguments import ModelArguments, parse

ALIASES = "model_init_kwargs:\n  a0: &a0 [x, x, x, x]\n" + "".join(
    f"  a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}, *a{n}]\n" for n in range(20)
)


def read(tmp_path, text):
    (tmp_path / "a.yaml").write_text(text)
    return parse(["--config", str(tmp_path / "a.yaml")], "train", ModelArguments, GOLDConfig)


@pytest.mark.parametrize("typed", ["1.10", "0123456", "12:30", "1e5", "no", "2024-03-04", "1_0"])
def test_text_stays_as_typed(tmp_path, typed):
    model, args = read(
        tmp_path,
        f"model_revision: {typed}\nrun_name: {typed}\nenv: {{TYPED: {typed}}}\n"
        f"teacher_model_init_kwargs: {{revision: {typed}}}",
    )
    assert {model.model_revision, args.run_name, os.environ["TYPED"], args.teacher_options["revision"]} == {
        typed
    }


def test_other_values_keep_their_types(tmp_path):
    _, args = read(
        tmp_path,
        "seq_kd: on\nmax_length: null\nsave_strategy: no\nreport_to: []\nmodel_init_kwargs: {a: 1.50}",
    )
    assert (args.seq_kd, args.max_length, args.save_strategy, args.model_init_kwargs) == (
        True,
        None,
        "no",
        {"a": 1.5},
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("temperature:", "temperature has no value"),
        ("teacher_model_name_or_path:", "teacher_model_name_or_path has no value. Give it one, write null"),
        ("lmbda: 1\nlmbda: 0", "lmbda is given twice"),
        ("model_init_kwargs: bf16", "model_init_kwargs must hold"),
        ("lmbda: [1, 2]", "lmbda takes a single value"),
        ("run_name: {a: 1}", "run_name takes a single value"),
        ("env: 3", "env must hold"),
        (ALIASES, "more than 100,000 values"),
        ("run_name: &a [*a]", "nested more than 32 deep"),
        ("run_name: " + "[" * 3000 + "]" * 3000, "nested more than 32 deep"),
        ("", "it must hold"),
        ("model_init_kwargs: {a: 1, a: 2}", "a is given twice"),
        ("teacher_model_name_or_path: {a: {beta: }}", "beta in a has no value"),
    ],
    ids=range(13),
)
def test_a_wrong_value_is_named(tmp_path, text, message):
    with pytest.raises(ValueError, match=f"a.yaml: .*{message}"):
        read(tmp_path, text)


def test_every_path_may_start_at_home(student, teacher, tmp_path, monkeypatch):
    for name, folder in (("student", student), ("teacher", teacher)):
        shutil.copytree(folder, tmp_path / name)
    (tmp_path / "rows.csv").write_text("question,answer\nQ,A")
    (tmp_path / "a.yaml").write_text(
        "model_name_or_path: ~/student\nteacher_model_name_or_path: ~/teacher\ndataset_name: ~/rows.csv\n"
        "chat_template_path: ~/teacher/chat_template.jinja\noutput_dir: ~/run\nmax_steps: 1\nlmbda: 0"
    )
    monkeypatch.setenv("HOME", str(tmp_path))
    for command in (
        "train --config ~/a.yaml",
        "train --config ~/a.yaml --resume_from_checkpoint ~/run/checkpoint-1",
        "eval --model ~/run --dataset_name ~/rows.csv --output_dir ~/eval --max_completion_length 2",
        "align --student ~/run --teacher ~/teacher --file ~/rows.csv --html ~/page.html",
    ):
        assert main(command.split()) == 0
    assert (tmp_path / "page.html").exists()


def test_a_repeated_flag_adds_to_its_list_which_replaces_the_files(tmp_path):
    (tmp_path / "a.yaml").write_text("use_peft: true\nlora_target_modules: [a]\nlora_modules_to_save: [b]")
    flags = ["--lora_target_modules", "c", "d", f"--config={tmp_path}/a.yaml", "--lora-target-modules=e"]
    (model,) = parse(flags, "train", ModelArguments)
    assert (model.lora_target_modules, model.lora_modules_to_save) == (["c", "d", "e"], ["b"])


def test_a_nested_number_needs_no_dot_and_a_nested_switch_is_no_text(tmp_path):
    _, args = read(tmp_path, "lr_scheduler_kwargs: {min_lr: 1e-6}\nmodel_init_kwargs: {a: '1e-6'}")
    assert (args.lr_scheduler_kwargs, args.model_init_kwargs) == ({"min_lr": 1e-6}, {"a": "1e-6"})
    with pytest.raises(ValueError, match="use_uld_loss must be true or false"):
        read(
            tmp_path,
            "teacher_model_name_or_path: {a: {teacher_model_name_or_path: T, use_uld_loss: 'false'}}",
        )


def test_a_later_file_adds_to_an_earlier_one_and_wins(tmp_path):
    (tmp_path / "a.yaml").write_text("learning_rate: 0.5\nlmbda: 1\nmax_length: 64")
    (tmp_path / "b.yaml").write_text("lmbda: 0\nmax_length: null")
    (args,) = parse([f"--config={tmp_path}/{name}.yaml" for name in "ab"], "train", GOLDConfig)
    assert (args.learning_rate, args.lmbda, args.max_length) == (0.5, 0, None)


def test_numbers_and_anchors_mean_what_they_look_like(tmp_path):
    _, args = read(
        tmp_path,
        "reward_weights: [1, -1e-1]\n"
        "model_init_kwargs: &first {<<: {a: 1}, a: 010}\n"
        "teacher_model_init_kwargs: *first",
    )
    assert args.reward_weights == [1, -0.1]
    assert args.model_init_kwargs == args.teacher_model_init_kwargs == {"a": 10}


def test_a_variable_that_is_read_at_import_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"HF_HUB_CACHE .* set it in the shell"):
        read(tmp_path, "env: {HF_HUB_CACHE: elsewhere}")


def test_an_emoji_is_read_as_json_writes_it(tmp_path):
    _, args = read(tmp_path, json.dumps({"teacher_system_prompt": "Smile 😀"}))
    assert args.teacher_system_prompt == "Smile 😀"
