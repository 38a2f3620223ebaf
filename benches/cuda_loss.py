"""Times both heads plus the loss on a GPU, against the heads plus plain cross-entropy.

The target, on an H100 with the tokenizers of Llama 3 and Qwen3 and the default sizes, is at most 1.15
times the plain time, with under 2 GB of memory beyond the inputs and the head's gradient.
"""

import argparse
import warnings
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from typing import Any

import torch
from common import hardware, make_rows, median_seconds, print_table
from torch import nn

from gold import Aligner, DistillationLoss, GOLDCollator
from gold.loss.top_k import TopK

ROW_LENGTH = 1024
LOGIT_SPREAD = 3.0
TOP_K = 20
PLAIN = "heads and cross-entropy"
Step = Callable[[], None]


class Workload:
    """Random states and heads, on a batch of real text."""

    def __init__(self, aligner: Aligner, args: argparse.Namespace) -> None:
        self.aligner, self.device = aligner, torch.device(args.device)
        lengths = [min(ROW_LENGTH, args.tokens - start) for start in range(0, args.tokens, ROW_LENGTH)]
        # It stays on the host, as in the trainer.
        self.batch = batch = GOLDCollator(aligner)(make_rows(aligner.student.tokenizer, lengths))
        like = {"device": self.device, "dtype": getattr(torch, args.dtype)}
        self.states, self.heads, self.positions = [], [], []
        for vocabulary, key in ((aligner.student, "labels"), (aligner.teacher, "teacher_labels")):
            # Real heads are padded like this, which matrix products need to be fast.
            head = nn.Linear(args.hidden, -(-len(vocabulary.core) // 128) * 128, bias=False, **like)
            nn.init.normal_(head.weight, std=LOGIT_SPREAD / args.hidden**0.5)
            self.heads.append(head)
            self.states.append(torch.randn(*batch[key].shape, args.hidden, **like))
            self.positions.append((batch[key].flatten() != -100).nonzero()[:, 0].to(self.device) - 1)
        self.labels = batch["labels"].flatten().to(self.device)[self.positions[0] + 1]
        self.states[0].requires_grad_()
        self.heads[1].requires_grad_(False)

    def _logits(self, side: int) -> torch.Tensor:
        return self.heads[side](self.states[side].flatten(0, 1).index_select(0, self.positions[side]))

    def heads_alone(self) -> None:
        self._logits(1)
        logits = self._logits(0)
        logits.backward(logits.detach())

    def plain(self) -> None:
        """In float32, as transformers takes it."""
        self._logits(1)
        nn.functional.cross_entropy(self._logits(0).float(), self.labels).backward()

    def distil(self, loss: DistillationLoss) -> None:
        loss(*self.states, self.batch, student_head=self.heads[0], teacher_head=self.heads[1]).backward()

    def top_k(self, loss: DistillationLoss) -> TopK:
        """The teacher's scores as a store or a server gives them, on the host."""
        ids, parts = loss.plan(self.batch).teacher.ids, []
        states = self.states[1].flatten(0, 1).index_select(0, self.positions[1])
        for start in range(0, len(ids), ROW_LENGTH):
            tokens = slice(start, start + ROW_LENGTH)
            top = TopK.of_logits(self.heads[1](states[tokens]), ids[tokens], TOP_K)
            parts.append((top.ids, top.log_probabilities, top.tails))
        return TopK(*(torch.cat(column).cpu() for column in zip(*parts, strict=True)), top.width)

    def distil_top_k(self, loss: DistillationLoss, top: TopK) -> None:
        loss.score(self.states[0], self.heads[0], top, loss.plan(self.batch)).loss.backward()

    def clear(self) -> None:
        self.states[0].grad = self.heads[0].weight.grad = None

    def extra_gigabytes(self, step: Step) -> float | None:
        if self.device.type != "cuda":
            return None
        self.clear()
        torch.cuda.reset_peak_memory_stats(self.device)
        held = torch.cuda.memory_allocated(self.device) + self.heads[0].weight.nbytes
        step()
        return (torch.cuda.max_memory_allocated(self.device) - held) / 1e9


def compare(aligner: Aligner, objectives: list[str], args: argparse.Namespace) -> dict[str, dict[str, Any]]:
    work = Workload(aligner, args)
    steps: dict[str, Step] = {"heads alone": work.heads_alone, PLAIN: work.plain}
    for name in objectives:
        loss = DistillationLoss(aligner, objective=name, chunk_size=args.chunk_size)
        steps[name] = partial(work.distil, loss)
        if name in ("prefix", "jsd"):
            steps[f"{name}, top {TOP_K}"] = partial(work.distil_top_k, loss, work.top_k(loss))
    seconds = median_seconds(steps, args.repeats, work.clear)
    figures = {
        name: {
            "ms": 1000 * time,
            "ratio": time / seconds[PLAIN],
            "extra_gb": work.extra_gigabytes(steps[name]),
        }
        for name, time in seconds.items()
    }
    table = [
        [name, *("not measured" if value is None else f"{value:.2f}" for value in row.values())]
        for name, row in figures.items()
    ]
    widths = " and ".join(f"{head.out_features:,}" for head in work.heads)
    title = f"{widths} ids, hidden size {args.hidden:,}, {len(work.positions[0]):,} tokens, {args.dtype}"
    print_table(title, ["step", "ms", "× plain", "extra GB"], table)
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--tokenizers", nargs=2, required=True, metavar=("LLAMA3", "QWEN3"), help="names or folders"
    )
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    parser.add_argument("--dtype", default="bfloat16", choices=["bfloat16", "float16", "float32"])
    parser.add_argument("--hidden", type=int, default=2048)
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--chunk-size", type=int, help="by default, the loss's own choice")
    parser.add_argument("--repeats", type=int, default=10)
    args = parser.parse_args()
    if torch.device(args.device).type != "cuda":
        print(hardware())
    elif torch.cuda.is_available():
        print(f"{torch.cuda.get_device_name(args.device)}, Triton {version('triton')}, {hardware()}")
    else:
        parser.error("there is no CUDA device; --device cpu with small sizes runs the CPU kernels instead")
    # A table of the torch path must not pass for one of the kernels.
    warnings.filterwarnings("error", "gold cannot use its Triton kernels")
    torch.manual_seed(0)
    student, teacher = args.tokenizers
    compare(Aligner(student, teacher), ["uld", "hybrid", "prefix"], args)
    compare(Aligner(student, student), ["jsd"], args)


if __name__ == "__main__":
    main()
