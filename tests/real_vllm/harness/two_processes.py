"""Run by torchrun, with a folder and the settings as JSON. Fails unless every check holds on each process."""

import json
import sys
from unittest import mock

import pytest
import torch
from engines import (
    PROMPTS,
    TRAINING,
    assert_follows_training,
    engine_greedy,
    sample,
    student_greedy,
    student_model,
)
from peft import LoraConfig, get_peft_model
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from gold import GOLDConfig, GOLDTrainer
from gold.vllm.transfer import FolderTransfer
from support import demo_rows, tiny_model, tokenizer


def sharded(model):
    mesh = init_device_mesh("cpu", (2,))
    for module in model.modules():
        if type(module).__name__.endswith("DecoderLayer"):
            fully_shard(module, mesh=mesh)
    fully_shard(model, mesh=mesh, reshard_after_forward=True)
    assert all(weight.to_local().numel() < weight.numel() for weight in model.parameters())
    return model


def check_sharded_update(trainer, model, step):
    """One process has no prompt, and must still join the gathers."""
    trainer.model = sharded(model)
    before = engine_greedy(trainer, step=step)
    assert before == student_greedy(trainer)
    ids = torch.tensor(PROMPTS[:1])
    model(input_ids=ids, labels=ids).loss.backward()
    torch.optim.Adam(model.parameters(), lr=0.1).step()
    own = slice(2 if trainer.args.process_index else 0)
    after = engine_greedy(trainer, PROMPTS[own], step=step + 1)
    expected = student_greedy(trainer)
    assert after == expected[own]
    assert expected != before


def main(folder, settings):
    args = GOLDConfig(
        folder,
        use_cpu=True,
        ddp_backend="gloo",
        max_steps=2,
        per_device_train_batch_size=2,
        logging_steps=1,
        save_strategy="no",
        **TRAINING,
        **settings,
    )
    trainer = GOLDTrainer(
        student_model(tie_word_embeddings=True),
        tiny_model("bytes", seed=1),
        args,
        train_dataset=demo_rows()[:8],
        processing_class=tokenizer("bytes"),
    )
    assert_follows_training(trainer)
    own = [PROMPTS[args.process_index]]
    assert engine_greedy(trainer, own) == student_greedy(trainer, own)
    with pytest.raises(ValueError, match="fills vLLM's context"):
        sample(trainer, [[5] * (999 if args.process_index else 1)])

    check_sharded_update(trainer, student_model(tie_word_embeddings=True, seed=2), step=10)
    adapter = LoraConfig(target_modules="all-linear", lora_alpha=64)
    check_sharded_update(trainer, get_peft_model(student_model(tie_word_embeddings=True), adapter), step=20)

    if args.vllm_mode == "server":
        # Only the main process sends, and the other is by then waiting for it in a gather.
        failure = mock.patch.object(FolderTransfer, "send", side_effect=OSError("the disk is full"))
        with failure, pytest.raises(OSError, match="the disk is full"):
            sample(trainer, step=30)
    torch.distributed.barrier()


if __name__ == "__main__":
    main(sys.argv[1], json.loads(sys.argv[2]))
