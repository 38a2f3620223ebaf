"""Runs that share an output folder."""

import json
import resource
import shutil
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM

from gold import GOLDConfig, GOLDTrainer
from gold.cli import main
from gold.models.loading import load_model
from gold.training.run import record
from support import chat, weights
from training.run.stopping import (
    SAVING,
    After,
    CrashError,
    checkpoints,
    crash,
    exit_code,
    resumed,
    train_flags,
)

pytestmark = pytest.mark.slow


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != "_lock")
    return {path.relative_to(folder): path.read_bytes() for path in files}


def finish(trainer):
    trainer.train()
    trainer.save_model()
    return weights(trainer.model)


def saved(folder):
    return weights(AutoModelForCausalLM.from_pretrained(folder))


@pytest.mark.parametrize("adapter", [None, LoraConfig(task_type="CAUSAL_LM")])
def test_an_earlier_run_is_set_aside_whole(make_trainer, tmp_path, adapter, caplog):
    run = tmp_path / "run"
    finish(make_trainer(**SAVING, peft_config=adapter, log_completions=True, log_completions_steps=1))
    first = contents(run)
    (run / "notes.txt").write_text("mine")
    second = finish(make_trainer(save_strategy="steps", save_total_limit=1))
    assert f"earlier results, which are now in {run / '_earlier/1'}" in caplog.text
    assert contents(run / "_earlier/1") == first
    assert (checkpoints(run), (run / "notes.txt").read_text()) == (["_earlier", "checkpoint-2"], "mine")
    assert torch.equal(saved(run), second)


def test_the_same_command_runs_again_and_again(student, teacher, tmp_path):
    flags = train_flags(student, teacher, tmp_path, max_steps=2)
    assert [main(flags) for _ in range(3)] == [0, 0, 0]
    assert checkpoints(tmp_path / "run/_earlier") == ["1", "2"]
    assert torch.equal(saved(tmp_path / "run"), saved(tmp_path / "run/_earlier/1"))


@pytest.mark.parametrize("step", [1, 3])
def test_a_second_run_never_resumes_the_first(make_trainer, unbroken, step):
    finish(make_trainer(**SAVING, learning_rate=1e-3))
    with pytest.raises(CrashError):
        make_trainer(**SAVING, callbacks=[After(step, crash)]).train()
    assert torch.equal(resumed(make_trainer), unbroken)


def test_runs_that_the_release_mixed_are_told_apart(make_trainer, tmp_path, unbroken):
    run = tmp_path / "run"
    make_trainer(**SAVING, learning_rate=1e-3).train()
    shutil.copytree(tmp_path / "unbroken/checkpoint-2", run / "checkpoint-2", dirs_exist_ok=True)
    shutil.copy(tmp_path / "unbroken" / record.FILE_NAME, run)
    for folder in (run, *run.glob("checkpoint-*")):
        record.write(folder, {name: value for name, value in record.read(folder).items() if name != "run_id"})
    assert torch.equal(resumed(make_trainer), unbroken)
    assert checkpoints(run / "_earlier/1") == ["checkpoint-4", "checkpoint-6"]


def test_resuming_from_an_early_checkpoint_loses_no_later_one(make_trainer, tmp_path):
    first = finish(make_trainer(**SAVING))
    make_trainer(**SAVING, learning_rate=1e-3).train(str(tmp_path / "run/checkpoint-2"))
    assert checkpoints(tmp_path / "run/_earlier/1") == ["checkpoint-4", "checkpoint-6"]
    assert torch.equal(saved(tmp_path / "run/_earlier/1"), first)


def test_an_adapter_follows_its_base_when_that_is_set_aside(make_trainer, tmp_path):
    run = tmp_path / "run"
    finish(make_trainer())
    adapted = finish(make_trainer(model=str(run), peft_config=LoraConfig(task_type="CAUSAL_LM")))
    base = LoraConfig.from_pretrained(run).base_model_name_or_path
    assert Path(base) == run / "_earlier/1"
    assert torch.equal(
        weights(PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), run)), adapted
    )


def test_saving_over_another_runs_student_keeps_it(make_trainer, tmp_path):
    first = finish(make_trainer())
    second = make_trainer(output_dir=str(tmp_path / "other"), learning_rate=1e-3)
    second.train()
    second.save_model(str(tmp_path / "run"))
    assert torch.equal(saved(tmp_path / "run/_earlier/1"), first)
    assert torch.equal(saved(tmp_path / "run"), weights(second.model))


def test_a_second_live_run_is_refused(make_trainer, teacher, tmp_path, unbroken):
    second = make_trainer()

    def intrude(_):
        before = contents(tmp_path / "run")
        with pytest.raises(BlockingIOError, match="another run is using"):
            second.train()
        # Before it would find that its student is not there.
        noting = f"sys.stderr = open({str(tmp_path / 'errors')!r}, 'w')"
        assert exit_code(noting, train_flags(tmp_path / "absent", teacher, tmp_path)) == 1
        assert "another run is using" in (tmp_path / "errors").read_text()
        assert contents(tmp_path / "run") == before

    assert torch.equal(finish(make_trainer(**SAVING, callbacks=[After(3, intrude)])), unbroken)


def test_a_failed_final_save_is_one_error_and_leaves_no_half(student, teacher, tmp_path, capsys):
    flags = train_flags(student, teacher, tmp_path, save_strategy="no")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        assert main(flags) == 1
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    error = capsys.readouterr().err
    assert (error.count("cannot save the student to"), "Traceback" in error) == (1, False)
    assert list(contents(tmp_path / "run")) == [Path(record.FILE_NAME)]


def test_the_users_own_files_are_neither_moved_nor_overwritten(make_trainer, tmp_path):
    run, own = tmp_path / "run", ["my_results.json", "ngram.model", "modeling_notes.py"]
    run.mkdir()
    for name in [*own, "config.json"]:
        (run / name).write_text("mine")
    for _ in range(2):
        finish(make_trainer())
    assert {(run / name).read_text() for name in [*own, "_earlier/1/config.json"]} == {"mine"}


def test_a_run_that_began_from_its_own_folder_resumes(student, teacher, tmp_path, unbroken):
    run = shutil.copytree(student, tmp_path / "run")
    with pytest.raises(ValueError, match="output_dir is the teacher's folder"):
        GOLDTrainer(student, run, GOLDConfig(str(run)))
    flags = train_flags(run, teacher, tmp_path)
    with patch.object(GOLDTrainer, "save_model", side_effect=KeyboardInterrupt):
        assert main(flags) == 130
    assert main([*flags, "--resume_from_checkpoint"]) == 0
    assert torch.equal(saved(run), unbroken)


def test_a_start_that_fails_does_not_lead_to_the_earlier_run(student, teacher, tmp_path, unbroken):
    assert main(train_flags(student, teacher, tmp_path, learning_rate=1e-3)) == 0
    assert main(train_flags(student, tmp_path / "mistyped", tmp_path)) == 1
    assert main([*train_flags(student, teacher, tmp_path), "--resume_from_checkpoint"]) == 0
    assert torch.equal(saved(tmp_path / "run"), unbroken)


def test_saving_before_resuming_keeps_the_checkpoints(make_trainer, tmp_path):
    make_trainer(**SAVING).train()
    make_trainer(**SAVING).save_model()
    assert checkpoints(tmp_path / "run") == ["checkpoint-2", "checkpoint-4", "checkpoint-6"]


def test_a_limit_of_one_checkpoint_deletes_no_folder_of_the_users(make_trainer, tmp_path):
    (mine := tmp_path / "run/checkpoint-1-good").mkdir(parents=True)
    (mine / "notes.txt").write_text("mine")
    evaluating = {"eval_dataset": [chat("Q", "A")], "eval_strategy": "steps", "eval_steps": 1}
    best = {"metric_for_best_model": "loss", "save_strategy": "steps", "save_steps": 1, "save_total_limit": 1}
    trainer = make_trainer(**evaluating, **best)
    trainer.train()
    assert set((tmp_path / "run").glob("checkpoint-*")) == {mine, Path(trainer.state.best_model_checkpoint)}
    assert trainer.args.save_total_limit == 1


def test_an_adapter_that_was_saved_on_its_own_stays_in_the_folder(make_trainer, teacher, tmp_path):
    mine = tmp_path / "run/teacher"
    get_peft_model(AutoModelForCausalLM.from_pretrained(teacher), LoraConfig()).save_pretrained(mine)
    before = contents(mine)
    for _ in range(2):
        finish(make_trainer(teacher_model=str(mine)))
    assert contents(mine) == before


def test_a_students_further_adapters_are_set_aside_with_it(make_trainer, student, tmp_path):
    earlier = get_peft_model(AutoModelForCausalLM.from_pretrained(student), LoraConfig())
    earlier.add_adapter("second", LoraConfig())
    earlier.save_pretrained(tmp_path / "run")
    make_trainer().train()
    assert [path.parent for path in tmp_path.rglob("second")] == [tmp_path / "run/_earlier/1"]


def test_resuming_into_a_new_folder_deletes_nothing_in_the_old_one(student, teacher, tmp_path):
    judged = {
        "dataset_test_size": 2,
        "eval_strategy": "steps",
        "eval_steps": 2,
        "load_best_model_at_end": True,
    }
    assert not main(train_flags(student, teacher, tmp_path, **judged))
    before = contents(tmp_path / "run")
    new = {"output_dir": tmp_path / "new", "resume_from_checkpoint": tmp_path / "run/checkpoint-4"}
    worse = {"learning_rate": 10, "resume_despite_changes": True, "save_total_limit": 1}
    assert not main(train_flags(student, teacher, tmp_path, **judged, **new, **worse))
    assert contents(tmp_path / "run") == before


@pytest.mark.parametrize("role", ["student", "teacher", "one of several teachers"])
def test_a_checkpoint_that_a_run_began_from_is_not_taken_for_its_own(student, teacher, tmp_path, role):
    assert not main(train_flags(student, teacher, tmp_path))
    old = str(tmp_path / "run/checkpoint-4")
    models = {
        "student": (old, teacher),
        "teacher": (student, old),
        "one of several teachers": (student, json.dumps({"a": old, "b": teacher})),
    }[role]
    assert not main(train_flags(*models, tmp_path, use_peft=True))
    for steps in (8, 10):
        more = {"use_peft": True, "max_steps": steps, "resume_from_checkpoint": True}
        assert not main(train_flags(*models, tmp_path, **more))
        assert (tmp_path / f"run/checkpoint-{steps}").is_dir()


def test_a_base_that_was_set_aside_is_found_after_its_folder_has_moved(make_trainer, tmp_path):
    finish(make_trainer())
    adapted = finish(make_trainer(model=str(tmp_path / "run"), peft_config=LoraConfig(task_type="CAUSAL_LM")))
    assert torch.equal(
        weights(load_model((tmp_path / "run").rename(tmp_path / "moved"), "model", {})), adapted
    )


@pytest.mark.filterwarnings("ignore")
def test_the_best_student_outlives_its_checkpoint(student, teacher, tmp_path):
    best = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    flags = train_flags(student, teacher, tmp_path, **best, dataset_test_size=2, max_answers=0)
    assert main(flags) == 0
    run, first = tmp_path / "run", saved(tmp_path / "run")
    assert torch.equal(first, saved(run / "checkpoint-2"))
    shutil.rmtree(run / "checkpoint-2")
    assert main([*flags, "--resume_from_checkpoint"]) == 0
    assert torch.equal(first, saved(run / "_earlier/1"))


@pytest.mark.filterwarnings("ignore")
def test_a_refused_command_leaves_a_run_to_be_resumed(student, teacher, tmp_path):
    flags = train_flags(student, teacher, tmp_path, max_steps=2)
    assert main(flags) == 0
    assert main([*flags, "--max_steps=4", f"--model_name_or_path={tmp_path}/typo"]) == 1
    assert main([*flags, "--max_steps=4", "--resume_from_checkpoint"]) == 0
    assert record.read(tmp_path / "run")["earlier_settings"][0]["until_step"] == 2


@pytest.mark.filterwarnings("ignore")
def test_a_stopped_run_in_its_students_folder_is_named_or_followed(make_trainer, teacher, tmp_path, capsys):
    run = tmp_path / "run"
    finish(make_trainer())
    with pytest.raises(CrashError):
        make_trainer(**SAVING, model=str(run), callbacks=[After(3, crash)]).train()
    flags = train_flags(run, teacher, tmp_path)
    data = f"--dataset_name={tmp_path}/rows.jsonl"
    for command in (
        flags,
        ["eval", f"--model={run}", data],
        ["export", f"--model={run}", f"--output_dir={run}2"],
    ):
        assert main(command) == 1
        assert "has not finished" in capsys.readouterr().err
    assert main(["check", *flags[1:], "--resume_from_checkpoint"]) == 0


@pytest.mark.filterwarnings("ignore")
def test_a_run_does_not_replace_its_teachers_base(make_trainer, tmp_path):
    finish(make_trainer())
    lora, tuned = LoraConfig(task_type="CAUSAL_LM"), str(tmp_path / "tuned")
    finish(make_trainer(model=str(tmp_path / "run"), peft_config=lora, output_dir=tuned))
    with pytest.raises(ValueError, match="holds the base of the teacher"):
        make_trainer(teacher_model=tuned).train()


@pytest.mark.filterwarnings("ignore")
def test_an_adapter_that_was_set_aside_finds_its_base_in_a_renamed_folder(make_trainer, tmp_path):
    run = tmp_path / "run"
    finish(make_trainer())
    finish(make_trainer(model=str(run), peft_config=LoraConfig(task_type="CAUSAL_LM")))
    finish(make_trainer(model=str(run)))
    before = weights(load_model(str(run / "_earlier/2"), "model", {}))
    run.rename(tmp_path / "renamed")
    assert torch.equal(weights(load_model(str(tmp_path / "renamed/_earlier/2"), "model", {})), before)
