"""Distillation in a hand-written accelerate loop: `python custom_loop.py STUDENT TEACHER ROWS.jsonl`."""

import json
import random
import sys
from itertools import islice

import torch
from accelerate import Accelerator
from transformers import AutoModelForCausalLM

from gold import Aligner, DistillationLoss, GOLDCollator


def distil(
    names: list[str], rows: list[dict], steps: int = 20, lmbda: float = 0.5, top_k: int = 50
) -> list[float]:
    accelerator, aligner = Accelerator(), Aligner(*names)
    student, teacher = (AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32) for name in names)
    collator, loss_fn = GOLDCollator(aligner, max_completion_length=32), DistillationLoss(aligner)
    optimizer = torch.optim.AdamW(student.parameters(), lr=2e-5, weight_decay=0.0, fused=True)
    loader = torch.utils.data.DataLoader(rows, batch_size=4, collate_fn=collator)
    student, optimizer, loader = accelerator.prepare(student.eval(), optimizer, loader)  # no dropout
    teacher.to(accelerator.device)
    stops = {"eos_token_id": list(aligner.student.stop_ids), "pad_token_id": aligner.student.stop_ids[0]}
    sampling = {"do_sample": True, "temperature": 0.9, "top_k": top_k, "max_new_tokens": 32, **stops}

    coin, losses = random.Random(0), []  # seeded, so that all processes take the same branch
    for batch in islice(loader, steps):
        if coin.random() < lmbda:
            prompts, mask = batch["prompts"], batch["prompt_attention_mask"]
            sampled = accelerator.unwrap_model(student).generate(prompts, attention_mask=mask, **sampling)
            batch = collator.with_completions(batch, sampled[:, prompts.shape[1] :])
        counts = accelerator.reduce(loss_fn.count(batch), "sum")
        with accelerator.autocast():
            loss = loss_fn.from_models(student, teacher, batch, counts=counts)
        accelerator.backward(loss * accelerator.num_processes)  # DDP averages, and the shares must add up
        accelerator.clip_grad_norm_(student.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(accelerator.reduce(loss.detach(), "sum").item())
    return losses


if __name__ == "__main__":
    with open(sys.argv[3], encoding="utf-8") as file:
        print(distil(sys.argv[1:3], list(map(json.loads, file))))
