"""What a step shares between its parts, and the settings that they must agree on."""

import os

import pytest
import torch

from gold import Aligner, GOLDCollator, GOLDTrainer
from support import Recording, aligner, chat, demo_rows, losses, tokenizer, weights

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("lmbda", "workers", "alignments"), [(0.0, 0, 4), (1.0, 0, 4), (0.0, 1, 0)])
def test_a_batch_is_aligned_once_and_by_a_worker_if_there_is_one(
    make_trainer, monkeypatch, lmbda, workers, alignments
):
    trainer = make_trainer(lmbda=lmbda, dataloader_num_workers=workers, gradient_accumulation_steps=2)
    align, processes = Aligner.align, []
    monkeypatch.setattr(Aligner, "align", lambda *ids: processes.append(os.getpid()) or align(*ids))
    trainer.train()
    assert processes == [os.getpid()] * alignments


@pytest.mark.parametrize("workers", [0, 1])
def test_a_batch_that_compute_loss_changes_is_planned_anew(make_trainer, workers):
    class Doubling(GOLDTrainer):
        def compute_loss(self, model, inputs, *args, **kwargs):
            assert all(map(torch.is_tensor, inputs.values()))
            inputs["weight"] *= 2
            return super().compute_loss(model, inputs, *args, **kwargs)

    trainers = [
        make_trainer(kind, max_steps=1, dataloader_num_workers=workers) for kind in (GOLDTrainer, Doubling)
    ]
    for trainer in trainers:
        trainer.train()
    assert losses(trainers[1])[0] == pytest.approx(2 * losses(trainers[0])[0], rel=1e-4)


def test_the_evaluation_set_does_not_change_what_is_trained(make_trainer):
    rows = [{"text": "204 zebras"}] * 2
    trainers = [
        make_trainer(train_dataset=rows, eval_dataset=held_out) for held_out in (None, demo_rows()[:8])
    ]
    for trainer in trainers:
        trainer.train()
    assert torch.equal(*(weights(trainer.model) for trainer in trainers))
    assert [trainer._run.parts.collators[0].aligner.student.stop_ids[0] for trainer in trainers] == [
        tokenizer("bytes").eos_token_id
    ] * 2


def test_a_users_collator_sets_what_the_arguments_leave_open(make_trainer):
    collator = GOLDCollator(aligner("bytes", "pieces"), max_length=64, pad_to_multiple_of=32)
    trainer = make_trainer(Recording, data_collator=collator, lmbda=1.0, max_completion_length=128)
    trainer.train()
    widths = {batch[key].shape[1] for batch in trainer.batches for key in ("input_ids", "teacher_input_ids")}
    assert widths <= {32, 64}
    assert (trainer.args.max_length, trainer.generation_config.max_new_tokens) == (64, 32)


@pytest.mark.parametrize(
    ("names", "options", "message"),
    [
        (("pieces", "pieces"), {}, "another tokenizer than the student's"),
        (("bytes", "bytes"), {}, "another tokenizer than the teacher's"),
        (("bytes", "pieces"), {"eos_token": "<|turn|>"}, "has another eos_token"),
        (("bytes", "pieces"), {"max_length": 99}, "99 in args but 1024"),
    ],
)
def test_a_collator_that_disagrees_is_refused(make_trainer, names, options, message):
    with pytest.raises(ValueError, match=message):
        make_trainer(data_collator=GOLDCollator(aligner(*names), max_completion_length=8), **options)


@pytest.mark.parametrize("settings", [{"lmbda": 1.0}, {"seq_kd": True}])
def test_max_length_bounds_the_model_that_reads_a_sample(make_trainer, settings):
    trainer = make_trainer(
        Recording, train_dataset=[chat("Why " * 50)] * 8, max_length=24, max_steps=4, **settings
    )
    trainer.train()
    assert {
        batch[key].shape[1] for batch in trainer.batches for key in ("input_ids", "teacher_input_ids")
    } == {24}
