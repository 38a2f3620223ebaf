"""The part of the trainer that measures batches, and evaluates."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from gold.data.batch import Batch
from gold.data.pixels import pixels_of
from gold.loss.criterion import Scored
from gold.loss.faults import row_faults
from gold.loss.plan import EpisodeBatch
from gold.models.generation import sample, seeded
from gold.models.precision.centring import PreciseHead
from gold.models.speed import tuned
from gold.models.transfer import for_model
from gold.rollout.answers import (
    Row,
    Scorer,
    answer,
    as_greedy,
    as_written,
    in_shares,
    score_answers,
    without_scores,
)
from gold.rollout.functions import unused_name
from gold.training import metrics, tally
from gold.training.distiller import Distiller
from gold.training.loaders import describe_row, unload
from gold.training.rewarding import entries_by_row
from gold.training.sampling import SamplingTrainer


class EvaluatingTrainer(SamplingTrainer):
    _distiller: Distiller
    _score_completions: Scorer | None
    _read_answer = staticmethod(as_written)
    """Makes the text of a sample that `_score_completions` gets."""
    _training_meter: metrics.Meter
    _evaluation_meter: metrics.Meter
    _evaluation_tally: list[tally.Entry]

    def train(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().train(*args, **kwargs)
        finally:
            self._parts.toolbox.close()

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        self._training_meter.stop()
        self._evaluation_meter = meter = self._new_meter()
        self._evaluation_tally = []
        meter.start()
        # Loading draws from the global generator, and evaluating must not change what is trained.
        with seeded(self.args.device, self.args.seed), tuned(self.args):
            output = super().evaluation_loop(
                dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix
            )
        meter.stop()
        self._guard.check_losses("during evaluation")
        if not output.num_samples:
            raise ValueError("the evaluation set has no rows")
        results = metrics.summarise(meter.totals, self._distiller.criteria, meter.seconds)
        results = tally.means(self._evaluation_tally) | results
        if self._parts.rewards and "reward" not in results and self.args.metric_for_best_model == "reward":
            raise ValueError(
                f"the reward functions ({', '.join(self._parts.rewards.names)}) gave None for every held-out "
                "row, so they can neither teach nor judge the student. Check the columns that they read"
            )
        if self._score_completions is not None:
            rows = list(map(without_scores, dataloader.dataset))
            for name, value in score_answers(self._score_completions, self._answer(rows), rows).items():
                # A score that is called `loss` must not take the place of gold's own.
                results[unused_name(name, ["loss", *results])] = value
        if not self.is_in_train:
            self._parts.toolbox.close()
        output.metrics.update({f"{metric_key_prefix}_{name}": value for name, value in results.items()})
        return output

    def _answer(self, rows: list[Row]) -> list[str]:
        """The student's greedy answers, on every process."""
        greedy = as_greedy(self.generation_config)
        writer = self._writer(self._collator, "student", partial(sample, self.model), greedy)
        with self._answering():
            return in_shares(partial(answer, writer, self._read_answer, self.args.eval_batch_size), rows)

    @property
    def _can_run_in_float32(self) -> bool:
        """Whether the student, without autocast, computes as it does once it is saved and loaded again."""
        model = self.model
        takes_only_half = "flash" in str(model.config._attn_implementation)
        is_float32 = all(weight.dtype == torch.float32 for weight in model.parameters())
        return is_float32 and not (takes_only_half or self.is_fsdp_enabled or self.is_deepspeed_enabled)

    @contextmanager
    def _answering(self) -> Iterator[None]:
        """Turns mixed precision off where it can, since its rounding changes which answers are right."""
        if not self._can_run_in_float32:
            with self.accelerator.autocast():
                yield
            return
        # accelerate has put a `forward` with autocast on the model, and can only take it off for good.
        attributes: Any = vars(self.model)
        wrapped = dict(attributes)
        self.accelerator.unwrap_model(self.model, keep_fp32_wrapper=False)
        taken_off = {name: value for name, value in wrapped.items() if attributes.get(name) is not value}
        try:
            yield
        finally:
            attributes.update(taken_off)

    @torch.no_grad()
    def prediction_step(
        self,
        model: nn.Module,
        inputs: Batch,
        prediction_loss_only: bool,
        ignore_keys: list[str] | None = None,
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        args = self.args
        with seeded(args.device, args.seed, zlib.crc32(inputs["prompts"].cpu().numpy().tobytes())):
            batches = self._rollout(None).complete([loaded := unload(inputs)], "data")
            if self._parts.rewards or self._parts.toolbox:
                self._tally_samples(loaded, batches[0])
        self._distiller.submit(batches)
        batch = batches[0].tensors
        with self.accelerator.autocast():
            result = self._distiller.score(model, batch, None)
        self._evaluation_meter.add(self.accelerator.gather_for_metrics(self._measure(result, batch)))
        if prediction_loss_only:
            return result.loss, None, None
        pixels = pixels_of(batch, self._aligner.student, "input_ids", "attention_mask")
        images = for_model(pixels.inputs(batch["input_ids"]), args.device, self.model.dtype) if pixels else {}
        batch = self._prepare_inputs(batch)
        with self.accelerator.autocast(), PreciseHead(self.model.get_output_embeddings()).applied():
            logits = model(
                input_ids=batch["input_ids"],
                attention_mask=batch["attention_mask"],
                use_cache=False,
                **images,
            ).logits
        return result.loss, logits, batch["labels"]

    def _tally_samples(self, loaded: EpisodeBatch, completed: EpisodeBatch) -> None:
        """Rewards and calls are of samples, even where the loss is for the data's completions."""
        if self._on_any_process(not completed.tensors["on_policy"].all()):
            (completed,) = self._rollout(None).complete([loaded], "student")
        rows = entries_by_row(self._parts.rewards, completed, partial(self._describe_row, None), self.state)
        for entries, episode in zip(rows, completed.episodes, strict=True):
            entries += tally.tool_entries(episode)
        for entries in self.accelerator.gather_for_metrics(rows, use_gather_object=True):
            self._evaluation_tally += entries

    def _measure(self, scored: Scored, batch: Batch, train_dataset: Any = None) -> Tensor:
        for id, result in zip(self._teachers, scored.results, strict=True):
            if result is not None:
                faults = row_faults(result, bool(self.args.uld_crossentropy_weight))
                self._guard.watch(
                    faults, partial(describe_row, batch, self._aligner.student, train_dataset, id)
                )
        return metrics.measure(scored, batch, self._distiller.criteria)

    def _new_meter(self) -> metrics.Meter:
        return metrics.Meter(self.args.device, self._distiller.criteria)

    def _describe_row(self, dataset: Any, batch: Batch, row: int) -> str:
        return describe_row(batch, self._aligner.student, dataset, None, row)
