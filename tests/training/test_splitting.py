"""A batch that gold chose, and that runs out of memory."""

import json
from unittest.mock import Mock

import pytest
import torch
from datasets import load_dataset
from peft import LoraConfig

from gold.cli import main
from gold.generation import local as generation
from support import ONE_SGD_STEP, UNEQUAL, chat, demo_rows, weights
from training.test_varied_prompts import QUESTIONS

pytestmark = pytest.mark.slow

ROWS = [*UNEQUAL, *demo_rows()[2:14]]
CHOSEN = {"per_device_train_batch_size": None, "gradient_accumulation_steps": 2, **ONE_SGD_STEP}


def limit_memory(trainer, most_rows, when, after=0):
    """From the pass `after` on, a batch of more rows fails in the forward pass or halfway back."""
    compute_loss, passes = trainer.compute_loss, []

    def fail(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    def fail_on_the_way_back(layer, inputs, output):
        if output.requires_grad:
            output.register_hook(fail)

    def limited(model, inputs, **options):
        passes.append(len(inputs["labels"]))
        if len(passes) <= after or passes[-1] <= most_rows:
            return compute_loss(model, inputs, **options)
        if when == "forward":
            fail()
        layer = next(
            part for name, part in model.named_modules() if name.endswith("post_attention_layernorm")
        )
        with layer.register_forward_hook(fail_on_the_way_back):
            return compute_loss(model, inputs, **options)

    trainer.compute_loss = limited
    return passes


def assert_same_step(make, when, after):
    whole, split = make(), make()
    whole.train()
    passes = limit_memory(split, 2, when, after)
    with pytest.warns(
        UserWarning, match="4 rows ran out of memory, so a batch is now trained on 2 at a time"
    ):
        split.train()
    assert passes[: after + 1] == [8] * (after + 1)
    assert passes[-8:] == [2] * 8
    torch.testing.assert_close(weights(split.model), weights(whole.model), atol=1e-4, rtol=1e-4)
    ours, theirs = (dict(each.state.log_history[0], tokens_per_second=0) for each in (split, whole))
    assert ours == pytest.approx(theirs, rel=1e-4)


@pytest.mark.parametrize(("when", "after"), [("forward", 0), ("backward", 0), ("backward", 1)])
def test_the_gradient_and_the_metrics_stay_the_same(make_trainer, when, after):
    settings = CHOSEN | {"train_dataset": ROWS, "gradient_checkpointing": False}
    assert_same_step(lambda: make_trainer(**settings), when, after)


@pytest.mark.parametrize("feature", ["store", "teachers", "adapter", "samples", "hidden states"])
def test_so_they_do_with(feature, make_trainer, student, teacher, tmp_path):
    settings = CHOSEN | {"train_dataset": ROWS, "gradient_checkpointing": False}
    if feature == "hidden states":
        settings["hidden_state_weight"] = 1.0
    if feature == "store":
        (sheet := tmp_path / "rows.json").write_text(json.dumps(ROWS))
        paths = ["--dataset_name", str(sheet), "--output_dir", str(tmp_path / "store")]
        assert main(["generate", "--teacher_model_name_or_path", teacher, *paths]) == 0
        settings |= {
            "teacher_model": None,
            "train_dataset": load_dataset(paths[-1], split="train", cache_dir=str(tmp_path / "cache")),
        }
    settings |= {
        "teachers": {"teacher_model": {"a": teacher, "b": student}},
        "adapter": {"peft_config": LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")},
        "samples": {"lmbda": 1.0},
    }.get(feature, {})
    assert_same_step(lambda: make_trainer(**settings), "backward", 1)


def test_a_size_that_the_user_set_holds_and_one_row_cannot_be_split(make_trainer):
    own, chosen = make_trainer(), make_trainer(**CHOSEN, train_dataset=ROWS)
    passes = [limit_memory(trainer, 0, "forward") for trainer in (own, chosen)]
    with pytest.raises(torch.OutOfMemoryError):
        own.train()
    with pytest.raises(torch.OutOfMemoryError), pytest.warns(UserWarning, match="ran out of memory"):
        chosen.train()
    assert passes == [[2], [8, 4, 2, 1]]


@pytest.mark.parametrize("lmbda", [0.0, 1.0])
def test_completions_are_written_in_as_many_calls_as_fit(make_trainer, monkeypatch, lmbda):
    calls, decode = [], generation.decode

    def limited(model, prompts, config):
        calls.append(len(prompts))
        if len(prompts) > 5:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return decode(model, prompts, config)

    monkeypatch.setattr(generation, "decode", limited)
    trainer = make_trainer(**CHOSEN, lmbda=lmbda, train_dataset=[chat(f"Q{number}") for number in range(16)])
    with pytest.warns(UserWarning, match="completions are now written"):
        trainer.train()
    assert calls == [16, 8, 4, 4, 4, 4]
    assert trainer.state.log_history[0]["completion_length"] > 0


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("answer", [None, "A"], ids=["first look", "agreement"])
def test_no_part_of_a_default_run_needs_room_for_many_answers(
    student, teacher, tmp_path, monkeypatch, answer
):
    def limited(model, prompts, config):
        sizes.append(len(prompts))
        if len(prompts) > 4:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return decode(model, prompts, config)

    sizes, decode = [], generation.decode
    monkeypatch.setattr(generation, "decode", limited)
    (tmp_path / "rows.jsonl").write_text("\n".join(json.dumps(chat(text, answer)) for text in QUESTIONS * 2))
    flags = [f"--model_name_or_path={student}", f"--teacher_model_name_or_path={teacher}", "--baseline"]
    flags += [f"--dataset_name={tmp_path}/rows.jsonl", f"--output_dir={tmp_path}/run"]
    assert main(["train", *flags, "--max_steps=4", "--max_completion_length=4", "--vary_prompts=0.5"]) == 0
    assert sizes[0] > 4
    assert (tmp_path / "run/_baseline/model.safetensors").exists()


def test_a_command_that_runs_out_of_memory_says_what_saves_some(student, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(generation, "decode", Mock(side_effect=torch.OutOfMemoryError("CUDA out of memory.")))
    (tmp_path / "rows.jsonl").write_text(json.dumps(chat("Q", "A")))
    flags = [f"--model={student}", f"--dataset_name={tmp_path}/rows.jsonl", f"--output_dir={tmp_path}/scores"]
    assert main(["eval", *flags]) == 1
    assert "error: CUDA out of memory.\nLower --batch_size" in capsys.readouterr().err
