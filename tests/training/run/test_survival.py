"""Runs that are killed, signalled, short of disk, or gone wrong."""

import copy
import json
import os
import resource
import shutil
import signal
from importlib.metadata import version

import pytest
import torch
from transformers import AutoModelForCausalLM

from gold import GOLDCollator
from gold.cli import main
from gold.options.credentials import without_credentials
from gold.training.run import record
from proving import proves
from support import aligner, demo_rows, save_model, tokenizer, weights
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

KILLED_IN_SECOND_SAVE = """
import torch
save = torch.save
def save_or_die(value, path, *rest, **options):
    save(value, path, *rest, **options)
    if str(path).endswith("checkpoint-4/optimizer.pt"):
        os.truncate(path, 100)
        os.kill(os.getpid(), 9)
torch.save = save_or_die
"""
KILLED_IN_ROTATION = """
unlink = os.unlink
def unlink_and_die(path, **options):
    unlink(path, **options)
    if str(path).endswith("optimizer.pt"):
        os.kill(os.getpid(), 9)
os.unlink = unlink_and_die
"""
KILLED_IN_START = """
import gold.training.trainer
gold.training.trainer.GOLDTrainer.__init__ = lambda *_, **__: os.kill(os.getpid(), 9)
"""
ALL_SIGNALLED = """
import multiprocessing, signal, gold.training.trainer
step = gold.training.trainer.GOLDTrainer.training_step
def signal_and_step(self, *arguments):
    if self.state.global_step == 2:
        (worker,) = multiprocessing.active_children()
        os.kill(worker.pid, signal.SIGTERM)
        os.kill(os.getpid(), signal.SIGTERM)
    return step(self, *arguments)
gold.training.trainer.GOLDTrainer.training_step = signal_and_step
"""


@pytest.mark.parametrize(
    ("trap", "code", "left"),
    [
        (KILLED_IN_SECOND_SAVE, -9, ["_saving", "checkpoint-2"]),
        (KILLED_IN_ROTATION, -9, ["_saving", "checkpoint-4"]),
        (ALL_SIGNALLED, 143, ["checkpoint-3"]),
    ],
    ids=["save", "rotation", "SIGTERM"],
)
def test_a_killed_run_resumes_to_the_same_weights(student, teacher, tmp_path, unbroken, trap, code, left):
    flags = train_flags(student, teacher, tmp_path, save_total_limit=1, dataloader_num_workers=1)
    assert (exit_code(trap, flags), checkpoints(tmp_path / "run")) == (code, left)
    assert main([*flags, "--resume_from_checkpoint"]) == 0
    assert torch.equal(weights(AutoModelForCausalLM.from_pretrained(tmp_path / "run")), unbroken)
    assert checkpoints(tmp_path / "run") == ["checkpoint-6"]


def test_a_run_killed_as_it_starts_does_not_resume_the_run_before(student, teacher, tmp_path, unbroken):
    assert main(train_flags(student, teacher, tmp_path, learning_rate=1e-3)) == 0
    flags = train_flags(student, teacher, tmp_path)
    assert exit_code(KILLED_IN_START, flags) == -9
    assert main([*flags, "--resume_from_checkpoint"]) == 0
    assert torch.equal(weights(AutoModelForCausalLM.from_pretrained(tmp_path / "run")), unbroken)
    assert record.read(tmp_path / "run/_earlier/1/checkpoint-6")["settings"]["learning_rate"] == 1e-3


@pytest.mark.parametrize("size", [0, 100])
def test_a_checkpoint_with_a_truncated_record_is_passed_over(make_trainer, tmp_path, unbroken, size):
    make_trainer(**SAVING).train()
    for folder in ("run", "run/checkpoint-6"):
        os.truncate(tmp_path / folder / record.FILE_NAME, size)
    with pytest.warns(UserWarning, match=r"passing over .*checkpoint-6: its gold_run\.json is damaged"):
        assert torch.equal(resumed(make_trainer), unbroken)


@pytest.mark.parametrize("name", ["model.safetensors", "optimizer.pt", "trainer_state.json"])
def test_a_file_that_was_only_half_copied_is_noticed(make_trainer, tmp_path, unbroken, name):
    make_trainer(**SAVING).train()
    size = (path := tmp_path / "run/checkpoint-6" / name).stat().st_size
    for length in (size // 2, size):
        os.truncate(path, length)
    with pytest.warns(UserWarning, match=f"passing over .*{name} has changed"):
        assert torch.equal(resumed(make_trainer), unbroken)


def test_a_checkpoint_is_on_the_disk_before_the_last_one_goes(make_trainer, tmp_path, monkeypatch):
    run, synced = tmp_path / "run", set()

    def note(descriptor):
        if (run / "checkpoint-2").exists():
            synced.add((os.fstat(descriptor).st_ino, (run / "checkpoint-4").exists()))

    monkeypatch.setattr(os, "fsync", note)
    make_trainer(**{**SAVING, "max_steps": 4}, save_total_limit=1).train()
    unnamed = {(path.stat().st_ino, False) for path in [run / "checkpoint-4", *run.glob("checkpoint-4/*")]}
    assert unnamed | {(run.stat().st_ino, True)} <= synced


def test_a_resumed_run_logs_no_completion_twice(make_trainer, tmp_path):
    logging = {**SAVING, "log_completions": True, "log_completions_steps": 1}
    make_trainer(**logging, output_dir=str(tmp_path / "unbroken")).train()
    with pytest.raises(CrashError):
        make_trainer(**logging, callbacks=[After(4, crash)]).train()
    with (tmp_path / "run/completions.jsonl").open("a") as file:
        file.write('{"step": 4, "on_')
    resumed(make_trainer, **logging)
    whole, mended = ((tmp_path / name / "completions.jsonl").read_text() for name in ("unbroken", "run"))
    assert (mended, len(whole.splitlines())) == (whole, 12)


def test_a_damaged_checkpoint_is_passed_over_or_refused(make_trainer, tmp_path, unbroken):
    make_trainer(**SAVING).train()
    (tmp_path / "run/checkpoint-6/optimizer.pt").unlink()
    os.truncate(tmp_path / "run/checkpoint-4/model.safetensors", 100)
    with pytest.raises(ValueError, match=r"model\.safetensors has 100 bytes"):
        make_trainer(**SAVING).train(str(tmp_path / "run/checkpoint-4"))
    with pytest.warns(UserWarning, match="passing over"):
        assert torch.equal(resumed(make_trainer), unbroken)


@pytest.mark.parametrize("has_begun", [False, True])
def test_a_run_that_made_no_checkpoint_starts_over(make_trainer, unbroken, has_begun):
    if has_begun:
        make_trainer(max_steps=1).train()
    with pytest.warns(UserWarning, match="starts over"):
        assert torch.equal(resumed(make_trainer), unbroken)


def test_resuming_a_finished_run_takes_no_step(make_trainer):
    finished = make_trainer(**SAVING, lr_scheduler_type="constant")
    finished.train()
    assert torch.equal(resumed(make_trainer, lr_scheduler_type="constant"), weights(finished.model))


def test_loader_workers_are_out_of_reach_of_a_signal_to_the_group(make_trainer):
    class Grouped(GOLDCollator):
        def torch_call(self, rows):
            return {**super().torch_call(rows), "group": torch.tensor(os.getpgid(0))}

    trainer = make_trainer(
        data_collator=Grouped(aligner("bytes", "pieces"), max_completion_length=8), dataloader_num_workers=1
    )
    assert next(iter(trainer.get_train_dataloader()))["group"] != os.getpgid(0)


def test_a_checkpoint_with_no_record_resumes(make_trainer, tmp_path, unbroken):
    shutil.copytree(tmp_path / "unbroken/checkpoint-2", tmp_path / "run/checkpoint-2")
    (tmp_path / "run/checkpoint-2" / record.FILE_NAME).unlink()
    assert torch.equal(resumed(make_trainer), unbroken)


def test_a_full_disk_costs_no_earlier_checkpoint(make_trainer, tmp_path, unbroken):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    fill = After(3, lambda _: resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, limits[1])))
    try:
        with pytest.raises(OSError, match=r"cannot save .*checkpoint-4"):
            make_trainer(**SAVING, save_total_limit=1, callbacks=[fill]).train()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert checkpoints(tmp_path / "run") == ["checkpoint-2"]
    assert torch.equal(resumed(make_trainer), unbroken)


@pytest.mark.parametrize(
    ("number", "handler", "ending"),
    [
        (signal.SIGINT, signal.default_int_handler, KeyboardInterrupt),
        (signal.SIGTERM, signal.SIG_DFL, SystemExit),
        (signal.SIGHUP, signal.SIG_DFL, SystemExit),
    ],
)
def test_a_signal_saves_the_step_and_stops(make_trainer, tmp_path, unbroken, number, handler, ending):
    # A shell starts background jobs with Ctrl-C ignored.
    signal.signal(number, handler)
    with pytest.raises(ending):
        make_trainer(**SAVING, callbacks=[After(2, lambda _: signal.raise_signal(number))]).train()
    assert (checkpoints(tmp_path / "run"), signal.getsignal(number)) == (
        ["checkpoint-2", "checkpoint-3"],
        handler,
    )
    assert torch.equal(resumed(make_trainer), unbroken)


def test_ctrl_c_saves_the_step_though_it_has_ended_the_reader_of_the_output(student, teacher, tmp_path):
    prelude = """
import signal, transformers
def interrupt(self, args, state, control, **_):
    if state.global_step == 2:
        reader, writer = os.pipe()
        os.close(reader), os.dup2(writer, 1), os.dup2(writer, 2)
        signal.raise_signal(signal.SIGINT)
signal.signal(signal.SIGINT, signal.default_int_handler)
transformers.DefaultFlowCallback.on_step_begin = interrupt
"""
    assert exit_code(prelude, train_flags(student, teacher, tmp_path, logging_steps=1)) == 130
    assert checkpoints(tmp_path / "run") == ["checkpoint-2", "checkpoint-3"]


def test_a_signal_after_the_last_step_saves_it(make_trainer, tmp_path, unbroken):
    late = After(6, lambda _: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit):
        make_trainer(**{**SAVING, "save_strategy": "no"}, callbacks=[late]).train()
    assert checkpoints(tmp_path / "run") == ["checkpoint-6"]
    assert torch.equal(resumed(make_trainer), unbroken)


def test_the_best_checkpoint_is_kept_and_loaded(make_trainer, tmp_path):
    best = {"load_best_model_at_end": True, "greater_is_better": True, "metric_for_best_model": "loss"}
    trainer = make_trainer(
        **SAVING,
        **best,
        eval_strategy="steps",
        eval_steps=2,
        eval_dataset=demo_rows()[:2],
        save_total_limit=2,
    )
    trainer.train()
    state = json.loads((tmp_path / "run/checkpoint-2/trainer_state.json").read_text())
    assert state["best_model_checkpoint"] == str(tmp_path / "run/checkpoint-2")
    assert checkpoints(tmp_path / "run") == ["checkpoint-2", "checkpoint-6"]
    assert torch.equal(
        weights(trainer.model), weights(AutoModelForCausalLM.from_pretrained(state["best_model_checkpoint"]))
    )


def test_a_loss_that_is_not_finite_names_its_step_and_row(make_trainer, tmp_path):
    rows = [{"prompt": f"Row {number}", "completion": "@" if number == 5 else "fine"} for number in range(8)]
    trainer = make_trainer(
        **{**SAVING, "lmbda": 0.0},
        train_dataset=rows,
        train_sampling_strategy="sequential",
        chat_prompts=False,
    )
    trainer.teacher_model.get_input_embeddings().weight.data[tokenizer("pieces").encode("@")[-1]] = torch.nan
    with pytest.raises(
        FloatingPointError, match=r"step 3, in:\n  train_dataset\[5\], whose prompt ends 'Row 5'"
    ):
        trainer.train()
    assert checkpoints(tmp_path / "run") == ["checkpoint-2"]
    assert weights(trainer.model).isfinite().all()


def test_weights_that_are_not_finite_reach_no_checkpoint(make_trainer, tmp_path):
    spoil = After(4, lambda model: model.lm_head.weight.data[0].fill_(torch.inf))
    with pytest.raises(FloatingPointError, match="after step 4"):
        make_trainer(**SAVING, callbacks=[spoil]).train()
    assert checkpoints(tmp_path / "run") == ["checkpoint-2"]


def test_the_record_is_readable_and_holds_no_secret(make_trainer, teacher, tmp_path):
    trainer = make_trainer(
        hub_token="hf_one", teacher_model_init_kwargs={"token": "hf_two"}, eos_token="<|eos|>"
    )
    trainer.train()
    text = (tmp_path / "run" / record.FILE_NAME).read_text()
    saved = json.loads(text)
    assert (saved["format_version"], saved["objective"], saved["teacher"]["name"]) == (1, "prefix", teacher)
    assert (saved["settings"]["eos_token"], saved["versions"]["torch"]) == ("<|eos|>", version("torch"))
    assert all(saved["fingerprints"].values())
    trainer.save_model()
    written = text + trainer.args.to_json_string() + str((tmp_path / "run/training_args.bin").read_bytes())
    assert ("hf_one" in written, "hf_two" in written) == (False, False)
    assert copy.deepcopy(trainer.args).hub_token == "hf_one"
    assert without_credentials(["http://me:pw@host/v1?api_key=k"]) == ["http://host/v1?"]
    (tmp_path / "run" / record.FILE_NAME).write_text(json.dumps({**saved, "format_version": 2}))
    with pytest.raises(ValueError, match="needs a newer gold"):
        record.read(tmp_path / "run")


@proves("resume_despite_changes")
def test_resuming_with_something_else_says_so(make_trainer, teacher, tmp_path):
    make_trainer(**SAVING).train()
    changes = {
        "the teacher ": {"teacher_model": save_model(tmp_path / "other", "pieces", seed=2)},
        "the training data": {"train_dataset": demo_rows()[1:9]},
        "the student tokenizer": {"chat_template_path": teacher},
    }
    for message, change in changes.items():
        with pytest.raises(ValueError, match=f"differs in {message}"):
            resumed(make_trainer, **change)
    with pytest.warns(UserWarning, match="differs in the training data"):
        resumed(make_trainer, **changes["the training data"], resume_despite_changes=True)
    shutil.copytree(teacher, tmp_path / "moved")
    make_trainer(**SAVING, teacher_model=str(tmp_path / "moved")).train(str(tmp_path / "run/checkpoint-2"))


def test_shards_that_no_checkpoint_would_hold_stop_the_run_before_it_starts(make_trainer, tmp_path):
    with pytest.raises(ValueError, match="some machines do not see"):
        make_trainer(save_strategy="steps")._run.files._check_shared(tmp_path / "unseen")
    with pytest.warns(UserWarning, match="some machines do not see"):
        make_trainer(save_strategy="no")._run.files._check_shared(tmp_path / "unseen")
