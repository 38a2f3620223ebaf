"""Runs one part of the check, and writes its figures. Usage: python -m gpu.parts NAME SETTINGS_JSON."""

import json
import math
import sys
import warnings
from argparse import Namespace
from functools import partial
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import cuda_loss
import planning_time
import torch
from common import hardware, make_rows, median_seconds
from step_time import gold_step
from transformers import AutoTokenizer, TrainerCallback

import gold
from gold import Aligner, GOLDConfig, GOLDTrainer
from gpu import standins

ROLES = ("student", "teacher")
LIBRARIES = ("torch", "triton", "transformers", "accelerate", "tokenizers", "numpy", "flash-attn", "vllm")
# A GPU's attention sums its gradient in no fixed order, so a resumed step may differ by this share.
RESUME_TOLERANCE = 0.05


class SaveOnce(TrainerCallback):
    """Keeps a sample of the weights after each step. A second checkpoint would only take time."""

    def __init__(self) -> None:
        self.weights: dict[int, torch.Tensor] = {}

    def on_step_end(self, args: Any, state: Any, control: Any, model: Any, **_: Any) -> None:
        control.should_save = state.global_step == 2
        self.weights[state.global_step] = torch.cat(
            [part.detach().flatten()[::97] for part in model.parameters()]
        )


class Parts:
    def __init__(self, scratch: str, reduced: bool, tokenizers: list[str] | None) -> None:
        self._scratch, self._tokenizers = Path(scratch), tokenizers or [None, None]
        self._folders = [str(self._scratch / role) for role in ROLES]
        self._shapes = standins.REDUCED if reduced else standins.REAL
        self._device, self._tokens, self._repeats = ("cpu", 256, 1) if reduced else ("cuda", 8192, 5)

    def machine(self) -> dict[str, Any]:
        found = {"gold": gold.__version__, "python": sys.version.split()[0], "host": hardware()}
        for name in LIBRARIES:
            try:
                found[name] = version(name)
            except PackageNotFoundError:
                found[name] = None
        if self._device == "cpu":
            return found
        if not torch.cuda.is_available():
            sys.exit(
                f"torch {torch.__version__} finds no CUDA device. --reduced checks the script on the CPU."
            )
        device = torch.cuda.get_device_properties()
        sizes = {"capability": f"{device.major}.{device.minor}", "memory_gb": device.total_memory / 1e9}
        return {**found, "device": device.name, "cuda": torch.version.cuda, **sizes}

    def student(self) -> dict[str, int]:
        return standins.save(self._shapes[0], Path(self._folders[0]), self._device, self._tokenizers[0])

    def teacher(self) -> dict[str, int]:
        return standins.save(self._shapes[1], Path(self._folders[1]), self._device, self._tokenizers[1])

    def training(self) -> dict[str, Any]:
        """One step on the data and two on samples. The last is then taken again from a checkpoint."""
        options = {"lmbda": 1.0, "lmbda_warmup_steps": 1, "max_steps": 3, "max_completion_length": 32}
        options |= {"per_device_train_batch_size": 4, "logging_steps": 1, "save_steps": 2}
        lengths, runs = [self._tokens // share for share in (8, 16, 32, 64)] * 3, []
        for checkpoint in (None, str(self._scratch / "run/checkpoint-2")):
            trainer, saver = self._trainer(lengths, **options), SaveOnce()
            trainer.add_callback(saver)
            trainer.train(resume_from_checkpoint=checkpoint)
            runs.append(([log for log in trainer.state.log_history if "loss" in log], saver.weights))
            del trainer
        (logs, whole), (resumed_logs, resumed) = runs
        difference = float((resumed[3] - whole[3]).norm() / (whole[3] - whole[2]).norm())
        losses = [log["loss"] for log in (*logs, resumed_logs[-1])]
        if not (all(map(math.isfinite, losses)) and difference <= RESUME_TOLERANCE):
            sys.exit(
                f"the losses are {losses}, and the resumed step differs by {difference:.2%} of the update"
            )
        peak = torch.cuda.max_memory_allocated() / 1e9 if self._device == "cuda" else None
        return {
            "logs": logs,
            "resumed_loss": losses[-1],
            "resumed_update_differs_by": difference,
            "peak_gb": peak,
        }

    def loss(self) -> dict[str, Any]:
        sizes = {"hidden": self._shapes[0].hidden_size, "tokens": self._tokens, "chunk_size": None}
        args = Namespace(device=self._device, dtype="bfloat16", repeats=self._repeats, **sizes)
        return {
            "two tokenizers": cuda_loss.compare(Aligner(*self._folders), ["prefix", "hybrid", "uld"], args),
            "one tokenizer": cuda_loss.compare(Aligner(self._folders[0], self._folders[0]), ["jsd"], args),
        }

    def step(self) -> dict[str, float]:
        trainer = self._trainer(
            [self._tokens // 8] * 8, lmbda=0.0, gradient_checkpointing=False, folder="step"
        )
        rows, student = list(trainer.train_dataset), trainer.model.train()
        batch = {key: values.to(self._device) for key, values in trainer.data_collator(rows).items()}
        places = {
            prefix: (batch[f"{prefix}labels"].flatten() != -100).nonzero()[:, 0]
            for prefix in ("", "teacher_")
        }

        def logits(model: Any, prefix: str) -> torch.Tensor:
            # The padding is on the right, so causal attention needs no mask.
            states = model.base_model(batch[f"{prefix}input_ids"], use_cache=False).last_hidden_state
            return model.get_output_embeddings()(states.flatten(0, 1).index_select(0, places[prefix] - 1))

        def plain() -> None:
            with torch.autocast(self._device, torch.bfloat16):
                with torch.no_grad():
                    logits(trainer.teacher_model, "teacher_")
                loss = torch.nn.functional.cross_entropy(
                    logits(student, ""), batch["labels"].flatten()[places[""]]
                )
            loss.backward()

        steps = {"plain": plain, "gold": partial(gold_step, trainer, rows)}
        seconds = median_seconds(steps, self._repeats, student.zero_grad)
        return {
            **{f"{name}_ms": 1000 * time for name, time in seconds.items()},
            "ratio": seconds["gold"] / seconds["plain"],
        }

    def planning(self) -> dict[str, float]:
        return planning_time.run(self._folders, self._tokens, self._repeats)

    def _trainer(self, lengths: list[int], folder: str = "run", **options: Any) -> GOLDTrainer:
        args = GOLDConfig(
            str(self._scratch / folder),
            defaults="trl",
            bf16=True,
            use_cpu=self._device == "cpu",
            learning_rate=1e-4,
            max_length=4096,
            disable_tqdm=True,
            **options,
        )
        rows = make_rows(AutoTokenizer.from_pretrained(self._folders[0]), lengths)
        return GOLDTrainer(*self._folders, args, train_dataset=rows)


if __name__ == "__main__":
    name, settings = sys.argv[1], json.loads(sys.argv[2])
    # Figures of the torch path must not pass for those of the kernels.
    warnings.filterwarnings("error", "gold cannot use its Triton kernels")
    torch.manual_seed(0)
    figures = getattr(Parts(**settings), name)()
    Path(settings["scratch"], f"{name}.json").write_text(json.dumps(figures))
