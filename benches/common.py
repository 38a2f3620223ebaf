"""What the benchmarks share: models, text, timing, the hardware line and tables."""

import itertools
import json
import platform
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, TrainerCallback
from transformers.modeling_outputs import BaseModelOutputWithPastAndCrossAttentions

STUDENT = "EleutherAI/pythia-70m"
TEACHER = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEMO_DATA = Path(__file__).parent.parent / "examples/demo/data"


def demo_answers() -> list[str]:
    lines = (DEMO_DATA / "train.jsonl").read_text().splitlines()
    return [json.loads(line)["messages"][-1]["content"] for line in lines]


def make_rows(tokenizer: Any, lengths: Sequence[int], text: str | None = None) -> list[dict[str, str]]:
    """Plain-text rows whose completions have that many tokens, stop included."""
    ids = tokenizer(text or " ".join(demo_answers()), add_special_tokens=False, verbose=False)["input_ids"]
    endless = itertools.cycle(ids)
    pieces = (tokenizer.decode(list(itertools.islice(endless, length - 1))) for length in lengths)
    return [{"prompt": "Write down some facts.\n", "completion": piece} for piece in pieces]


def two_layer_models(tokenizers: Sequence[str]) -> list[Any]:
    sizes = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 2, "num_attention_heads": 4}
    widths = (len(AutoTokenizer.from_pretrained(name)) for name in tokenizers)
    configs = (LlamaConfig(vocab_size=width, **sizes, max_position_embeddings=32768) for width in widths)
    return list(map(AutoModelForCausalLM.from_config, configs))


def memoise_body(teacher: Any, known: dict[tuple[int, ...], torch.Tensor]) -> None:
    """Runs show a frozen teacher the same rows, so its hidden states are computed once, into `known`."""
    forward = teacher.base_model.forward
    # Only then is it told where each row ends.
    teacher.set_attn_implementation("eager")

    def body(input_ids: torch.Tensor, attention_mask: torch.Tensor, **_: Any) -> Any:
        mask = attention_mask.bool()
        rows = [tuple(ids[real].tolist()) for ids, real in zip(input_ids, mask, strict=True)]
        if new := [row for row in rows if row not in known]:
            padded = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, new)), batch_first=True)
            for row, states in zip(new, forward(padded, use_cache=False).last_hidden_state, strict=True):
                known[row] = states[: len(row)].clone()
        states = torch.zeros(*input_ids.shape, teacher.config.hidden_size)
        states[mask] = torch.cat([known[row] for row in rows])
        return BaseModelOutputWithPastAndCrossAttentions(last_hidden_state=states)

    teacher.base_model.forward = body


def wait_for_device() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


class Stopwatch(TrainerCallback):
    """Times the steps of `train`, all but the first."""

    def __init__(self, waits: bool = True) -> None:
        """Unless it `waits`, the host may run ahead of the device, as far as its queue of kernels allows."""
        self._waits = waits
        self._ends: list[float] = []

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if self._waits:
            wait_for_device()
        self._ends.append(time.perf_counter())

    @property
    def median(self) -> float:
        return statistics.median(end - start for start, end in itertools.pairwise(self._ends))


def median_seconds(
    steps: Mapping[Any, Callable[[], object]], repeats: int, before: Callable[[], object] = lambda: None
) -> dict[Any, float]:
    """Interleaved, so that a drift in the machine's speed falls on all alike. A first round warms up."""
    seconds: dict[Any, list[float]] = {name: [] for name in steps}
    for _ in range(repeats + 1):
        for name, step in steps.items():
            before()
            wait_for_device()
            start = time.perf_counter()
            step()
            wait_for_device()
            seconds[name].append(time.perf_counter() - start)
    return {name: statistics.median(times[1:]) for name, times in seconds.items()}


def hardware() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    name = next((line.split(":")[1].strip() for line in lines if "model name" in line), platform.processor())
    return (
        f"{name} ({torch.backends.cpu.get_cpu_capability()}), {torch.get_num_threads()} threads, "
        f"torch {torch.__version__}, transformers {transformers.__version__}"
    )


def print_table(title: str, header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    print(f"\n{title}\n")
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(row)} |", flush=True)
