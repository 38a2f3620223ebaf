"""What gold adds to Trainer's evaluation loop: its own measurements, and the scores of greedy answers."""

from functools import partial

from torch import Tensor, nn

from gold.data.tensors import pixels_of
from gold.generation.base import as_greedy
from gold.generation.local import ModelGenerator
from gold.models.cpu_matmul import torch_optimizations
from gold.models.precision.centring import PreciseHead
from gold.models.transfer import for_model, to_device
from gold.rollout.functions import unused_name
from gold.training.autocast import as_when_saved
from gold.training.batch import StepBatch
from gold.training.run.state import Run
from gold.types import RowSource


def add_metrics(metrics: dict[str, float], prefix: str, run: Run, rows: RowSource) -> None:
    """Adds to Trainer's `metrics` what the `run` has just measured on `rows`, and any scores of answers."""
    results, rewards = run.evaluation_meter.summary(), run.parts.rewards
    if rewards and "reward" not in results and run.trainer.args.metric_for_best_model == "reward":
        raise ValueError(
            f"the reward functions ({', '.join(rewards.names)}) gave None for every held-out "
            "row, so they can neither teach nor judge the student. Check the columns that they read"
        )
    for name, value in _answer_scores(run, rows).items():
        # A score that is called `loss` must not take the place of gold's own.
        results[unused_name(name, ["loss", *results])] = value
    for name, value in results.items():
        key = f"{prefix}_{name}"
        if key in metrics and name != "loss":
            # It is from `compute_metrics`.
            metrics[unused_name(key, metrics)] = metrics[key]
        metrics[key] = value


def _answer_scores(run: Run, rows: RowSource) -> dict[str, float]:
    """Returns what any `score_completions` makes of the student's greedy answers to `rows`."""
    if run.score_answers is None:
        return {}
    trainer, writers = run.trainer, run.step.writers
    generator = writers.optimized(ModelGenerator(trainer.model, partial(as_when_saved, trainer)))
    writer = writers.of_student(generator, as_greedy(trainer.generation_config))
    return run.score_answers(
        writer, lambda batch: run.hooks.collation.collate(batch).rows, rows, trainer.args.eval_batch_size
    )


def logits_and_labels(model: nn.Module, batch: StepBatch, run: Run) -> tuple[Tensor, Tensor]:
    """For `compute_metrics` and `predict`. The loss never makes whole logits."""
    trainer, device = run.trainer, run.trainer.args.device
    ids, mask, labels = (to_device(batch[key], device) for key in ("input_ids", "attention_mask", "labels"))
    pixels = pixels_of(batch, run.parts.student_vocabulary, "input_ids", "attention_mask")
    images = for_model(pixels.inputs(batch["input_ids"]), ids.device, trainer.model.dtype) if pixels else {}
    head = PreciseHead(trainer.model.get_output_embeddings())
    with trainer.accelerator.autocast(), torch_optimizations(trainer.args), head.applied():
        return model(input_ids=ids, attention_mask=mask, use_cache=False, **images).logits, labels
