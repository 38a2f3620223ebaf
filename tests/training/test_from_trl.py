"""What scripts for TRL's trainers pass works, or is said to do nothing."""

import copy

import pytest
import torch
from transformers import AutoTokenizer

from gold import GOLDCollator, GOLDConfig, GOLDTrainer
from gold.cli.job import read_job
from support import ONE_SGD_STEP, ROOT, Recording, aligner, demo_rows, losses, weights


def test_vllm_options_can_stay_while_use_vllm_is_off(tmp_path):
    with pytest.warns(UserWarning, match="nothing reads vllm_mode, vllm_gpu_memory_utilization"):
        GOLDConfig(tmp_path, use_vllm=False, vllm_mode="server", vllm_gpu_memory_utilization=0.9)


def test_other_trainers_spellings(tmp_path):
    flags = ["--model_name_or_path=a", f"--dataset_name={ROOT}/examples/demo/notes.csv"]
    flags += [f"--output_dir={tmp_path}", "--max_new_tokens=7"]
    for typed, multiple in (("auto", None), ("8", 8)):
        args = read_job([*flags, f"--pad_to_multiple_of={typed}"], "train").args
        assert (args.max_completion_length, args.pad_to_multiple_of) == (7, multiple)
    with pytest.raises(ValueError, match="another name for max_completion_length"):
        GOLDConfig(tmp_path, max_new_tokens=7, max_completion_length=8)


@pytest.mark.parametrize("count", [100, torch.tensor(100)])
def test_one_number_of_items_divides_the_whole_loss(make_trainer, count):
    trainer = make_trainer(uld_crossentropy_weight=1.0)
    batch = trainer.data_collator(demo_rows()[:2])
    summed = trainer.compute_loss(trainer.model, batch, num_items_in_batch=torch.tensor([1, 1]))
    torch.testing.assert_close(
        trainer.compute_loss(trainer.model, batch, num_items_in_batch=count), summed / 100
    )


def test_a_loss_that_drops_the_number_of_items_gives_the_same_step(make_trainer):
    class Forgetful(GOLDTrainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return super().compute_loss(model, inputs, return_outputs)

    plain, own = (
        make_trainer(kind, gradient_accumulation_steps=3, **ONE_SGD_STEP) for kind in (GOLDTrainer, Forgetful)
    )
    plain.train()
    own.train()
    torch.testing.assert_close(weights(own.model), weights(plain.model))
    assert own.state.log_history[0]["cross_entropy"] == plain.state.log_history[0]["cross_entropy"]


def test_trls_chat_collator_gives_its_length_and_its_column(make_trainer, student):
    utils = pytest.importorskip("trl.experimental.utils")
    padder = AutoTokenizer.from_pretrained(student, pad_token="<|eos|>")
    collator = utils.DataCollatorForChatML(padder, max_length=40, messages_key="talk")
    rows = [{"talk": row["messages"]} for row in demo_rows()[:8]]
    (trainer := make_trainer(Recording, data_collator=collator, train_dataset=rows)).train()
    (plain := make_trainer(max_length=40)).train()
    assert losses(trainer) == losses(plain)


def test_a_config_is_unchanged_by_the_runs_that_it_is_given_to(student, teacher, tmp_path):
    args = GOLDConfig(tmp_path, max_steps=1, save_strategy="no", use_cpu=True, max_completion_length=4)
    before = copy.deepcopy(args.to_dict())
    for teachers in (teacher, {"a": teacher, "b": student}):
        Recording(student, teachers, args, train_dataset=demo_rows()[:12]).train()
        assert args.to_dict() == before


def test_a_length_that_is_typed_counts_though_it_is_trls_default(make_trainer):
    collator = GOLDCollator(aligner("bytes", "pieces"), max_length=512, max_completion_length=8)
    with pytest.raises(ValueError, match="max_length is 1024 in args but 512 in data_collator"):
        make_trainer(data_collator=collator, max_length=1024)


def test_a_collator_is_unchanged_by_the_run_that_it_is_given_to(make_trainer):
    collator = GOLDCollator(aligner("bytes", "pieces"), max_length=None, max_completion_length=8)
    before = dict(vars(collator))
    make_trainer(data_collator=collator, max_steps=1).train()
    assert vars(collator) == before
