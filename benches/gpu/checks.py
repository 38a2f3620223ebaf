"""The parts that pass or fail. Their stand-ins have two layers, of real widths and vocabularies."""

import gc
import math
import warnings
from typing import Any
from unittest.mock import patch

import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, GenerationConfig, TrainerCallback

from gold import Aligner, DistillationLoss, GOLDCollator, GOLDConfig, GOLDTrainer
from gold.generation import local
from gold.generation.local import sample
from gold.loss import backends, criterion
from gpu.standins import Standins

Figures = dict[str, Any]
# The most that the kernels' loss and gradient may differ from the definition's, as shares of them.
KERNEL_TOLERANCES = {torch.float32: 1e-3, torch.float16: 5e-3, torch.bfloat16: 2e-2}
# A GPU's attention sums its gradient in no fixed order, so the same step may differ by this share.
STEP_TOLERANCE = 0.05


def require(condition: object, figures: Figures, fault: str) -> Figures:
    if not condition:
        raise SystemExit(f"{fault}: {figures}")
    return figures


def kernels(standins: Standins) -> Figures:
    """Each objective, from whole logits and from a top k, against its definition in float64."""
    cases = [(name, None) for name in ("prefix", "hybrid", "uld", "jsd")] + [("prefix", 20), ("jsd", 20)]
    dtypes = [torch.bfloat16] if standins.reduced else list(KERNEL_TOLERANCES)
    rows, (student, teacher) = standins.rows([3] if standins.reduced else [40, 24]), standins.folders
    aligners, errors = (Aligner(student, teacher), Aligner(student, student)), {}
    for name, k in cases:
        aligner = aligners[name == "jsd"]
        batch = GOLDCollator(aligner)(rows)
        loss = DistillationLoss(aligner, objective=name, teacher_top_k=k, chunk_size=32)
        for dtype in dtypes:
            logits = [
                (3 * torch.randn(*batch[key].shape, len(side.core), device=standins.device)).to(dtype)
                for side, key in ((aligner.student, "labels"), (aligner.teacher, "teacher_labels"))
            ]
            # The CUDA back end takes float64 to the definition, and on the CPU it interprets its kernels.
            with patch.object(criterion, "backend_for", lambda _, goal: backends.backend_for("cuda", goal)):
                ours = _loss_and_gradient(loss, *logits, batch)
                exact = _loss_and_gradient(loss, *(side.double() for side in logits), batch)
            error = max(float((a - b).norm() / b.norm()) for a, b in zip(ours, exact, strict=True))
            errors[f"{name}, {f'top {k}' if k else 'whole'}, {dtype}"] = error
            require(error <= KERNEL_TOLERANCES[dtype], errors, "the last case differs from the definition")
    return errors


def _loss_and_gradient(
    loss: Any, student: torch.Tensor, teacher: torch.Tensor, batch: Any
) -> list[torch.Tensor]:
    student = student.detach().requires_grad_()
    # As under a gradient scaler, since float16 would lose the small entries.
    value = 1024 * loss(student, teacher, batch)
    return [value.detach().double(), torch.autograd.grad(value, student)[0].double()]


def sampling(standins: Standins) -> Figures:
    """Greedy tokens against the model's own logits, and draws over a whole vocabulary against the nucleus."""
    model = AutoModelForCausalLM.from_pretrained(standins.folders[0], dtype=torch.float32).to(standins.device)
    # Or else the model would only repeat its last token, whatever it attends to.
    model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.lm_head.weight) / 20)
    prompts = [[*range(300, 340), *range(400, 400 + 7 * row)] for row in range(6)]
    config = GenerationConfig(max_new_tokens=40 if standins.reduced else 300)
    with torch.autocast(standins.device, torch.bfloat16):
        samples = sample(model, prompts, config).ids
    shortfall = 0.0
    for prompt, ids in zip(prompts, samples, strict=True):
        with torch.no_grad():
            logits = model(torch.tensor([prompt + ids], device=model.device)).logits[0, len(prompt) - 1 : -1]
        shortfall = max(shortfall, float((logits.amax(dim=1) - logits[range(len(ids)), ids]).max()))

    masses = (logits[0] * 3 / logits[0].std()).div(0.9).softmax(dim=0).double()
    ordered, order = masses.sort(descending=True)
    nucleus = ordered.where(ordered.cumsum(dim=0) - ordered < 0.95, 0)
    draws = [local.draw_without_waiting(masses.log().expand(200, -1) * 0.9, 0.9, 0, 0.95) for _ in range(100)]
    shares = torch.cat(draws)[:, 0].bincount(minlength=len(masses))[order] / 20_000
    # The Kolmogorov-Smirnov distance, which chance takes past 0.014 once in a thousand times.
    distance = float((shares - nucleus / nucleus.sum()).cumsum(dim=0).abs().max())
    outside = float(shares[nucleus == 0].sum())
    figures = {"greedy_shortfall_nats": shortfall, "draws_distance": distance, "outside_nucleus": outside}
    return require(shortfall < 0.25 and distance < 0.014 and outside < 2e-4, figures, "the samples are wrong")


class KeepWeights(TrainerCallback):
    """Keeps a sample of the trained weights before and after each step. It saves after `save_after`."""

    def __init__(self, save_after: int | None = None) -> None:
        self.weights: dict[int, torch.Tensor] = {}
        self._save_after = save_after

    def on_train_begin(self, args: Any, state: Any, control: Any, model: Any, **_: Any) -> None:
        trained = (part.detach().flatten()[::97] for part in model.parameters() if part.requires_grad)
        self.weights[state.global_step] = torch.cat(list(trained))

    def on_step_end(self, args: Any, state: Any, control: Any, model: Any, **_: Any) -> None:
        control.should_save = state.global_step == self._save_after
        self.on_train_begin(args, state, control, model)


def _trainer(standins: Standins, folder: str, peft_config: Any = None, **options: Any) -> GOLDTrainer:
    """Six steps on one batch of the data, and then two on samples."""
    recipe = {"max_steps": 8, "lmbda": 1.0, "lmbda_warmup_steps": 6, "max_completion_length": 32}
    recipe |= {
        "per_device_train_batch_size": 4,
        "dataset_test_size": 0,
        "logging_steps": 1,
        "warmup_steps": 0,
    }
    args = GOLDConfig(**standins.options(folder) | recipe | {"chat_prompts": False} | options)
    rows = standins.rows([standins.tokens // share for share in (16, 32, 32, 64)])
    return GOLDTrainer(*standins.folders, args, train_dataset=rows, peft_config=peft_config)


def _learns(trainer: GOLDTrainer) -> Figures:
    trainer.train()
    losses = [log["loss"] for log in trainer.state.log_history if "loss" in log]
    is_sound = all(map(math.isfinite, losses)) and losses[5] < losses[0]
    return require(is_sound, {"losses": losses}, "the loss does not fall")


def bf16(standins: Standins) -> Figures:
    """The last step, which samples, is then taken again from a checkpoint."""
    whole, resumed = KeepWeights(save_after=7), KeepWeights()
    trainer = _trainer(standins, "bf16")
    trainer.add_callback(whole)
    figures = _learns(trainer)
    del trainer
    gc.collect()
    trainer = _trainer(standins, "bf16")
    trainer.add_callback(resumed)
    trainer.train(resume_from_checkpoint=str(standins.scratch / "bf16/checkpoint-7"))
    difference = (resumed.weights[8] - whole.weights[8]).norm() / (whole.weights[8] - whole.weights[7]).norm()
    figures["resumed_update_differs_by"] = float(difference)
    return require(difference <= STEP_TOLERANCE, figures, "the resumed step differs")


def fp16(standins: Standins) -> Figures:
    return _learns(_trainer(standins, "fp16", bf16=False, fp16=True))


def top_k(standins: Standins) -> Figures:
    return _learns(_trainer(standins, "top_k", teacher_top_k=20))


def lora_config() -> Any:
    from peft import LoraConfig

    return LoraConfig(task_type="CAUSAL_LM", r=16, target_modules="all-linear")


def lora(standins: Standins) -> Figures:
    return _learns(_trainer(standins, "lora", lora_config(), learning_rate=1e-3))


def four_bits(standins: Standins) -> Figures:
    """An adapter on a 4-bit student, from a 4-bit teacher."""
    quantisation = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype="bfloat16"
    )
    loading = {
        name: {"quantization_config": quantisation}
        for name in ("model_init_kwargs", "teacher_model_init_kwargs")
    }
    return _learns(_trainer(standins, "four_bits", lora_config(), learning_rate=1e-3, **loading))


def out_of_memory(standins: Standins) -> Figures:
    """A step of gold's own batch size, and the same with less memory than its peak."""
    options = {
        "optim": "sgd",
        "learning_rate": 1.0,
        "max_steps": 1,
        "warmup_steps": 0,
        "dataset_test_size": 0,
    }
    options |= {"gradient_checkpointing": False, "chat_prompts": False}
    rows, updates = standins.rows([standins.tokens // 4] * 8), []
    for is_limited in (False, True):
        args = GOLDConfig(**standins.options("out_of_memory") | options)
        trainer, keeper = GOLDTrainer(*standins.folders, args, train_dataset=rows), KeepWeights()
        trainer.add_callback(keeper)
        if is_limited:
            _limit_memory(trainer)
        with warnings.catch_warnings(record=True) as caught:
            trainer.train()
        updates.append(keeper.weights[1] - keeper.weights[0])
        del trainer
        gc.collect()
    splits = [str(each.message) for each in caught if "ran out of memory" in str(each.message)]
    figures = {
        "splits": splits,
        "update_differs_by": float((updates[1] - updates[0]).norm() / updates[0].norm()),
    }
    return require(splits and figures["update_differs_by"] <= STEP_TOLERANCE, figures, "no equal, split step")


def _limit_memory(trainer: GOLDTrainer) -> None:
    if trainer.args.device.type == "cuda":
        limit = 0.9 * torch.cuda.max_memory_allocated()
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.get_device_properties().total_memory)
        return

    # The CPU's allocator has no such limit.
    def refuse_large(_: Any, inputs: tuple[torch.Tensor, ...]) -> None:
        if inputs[0].numel() > 400:
            raise torch.OutOfMemoryError

    trainer.model.get_input_embeddings().register_forward_pre_hook(refuse_large)
