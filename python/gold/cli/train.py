"""`gold train`: trains a student and any baseline, and reports on them."""

import shutil
import warnings
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from torch.utils.data import IterableDataset

from gold.cli.job import Job, check_baseline, check_held_out, read_job
from gold.evaluation.baseline import (
    BASELINE_NAME,
    add_to,
    free_memory,
    pick_by_main_score,
)
from gold.evaluation.comparison import Comparison
from gold.evaluation.report import examples_text, set_aside
from gold.evaluation.run import Judge, publish, report_of
from gold.training.run import checkpoints, record
from gold.training.run.folder import ANSWERS, CARD, JUDGES_REPLIES, REPORT, begin_start, check_free
from gold.training.run.hub import push_card
from gold.training.run.resuming import wanted_checkpoint
from gold.training.trainer import GOLDTrainer


def main(argv: Sequence[str]) -> None:
    job = read_job(argv, "train")
    args, folder = job.args, Path(job.args.output_dir)
    checkpoint = wanted_checkpoint(args.resume_from_checkpoint)
    if checkpoint:
        job = job.as_resumed()
    elif args.process_index == 0:
        check_free(folder)
        begin_start(folder, record.settings(args))
    trainer = job.trainer()
    with trainer._run.files.holding():
        judge = _train(trainer, job, checkpoint)
        report = report_of(trainer, judge.compare() if judge else None)
        if args.process_index == 0 and not job.judging.judge and (folder / JUDGES_REPLIES).exists():
            # The run was resumed without its judge, whose verdicts only the earlier report has.
            set_aside(folder / REPORT, folder / ANSWERS)
        # At once, so that a failure of the baseline or of a judge's server loses nothing.
        publish(report, args)
        if judge and report.comparison and job.has_baseline:
            _add_baseline(report.comparison, trainer, judge, job)
            publish(report, args)
        if judge and report.comparison and job.judging.judge:
            free_memory(trainer)
            judge.ask_pairwise_judge(report.comparison)
            publish(report, args)
        if trainer.is_world_process_zero():
            if args.push_to_hub and report.comparison:
                push_card(folder / CARD, trainer.hub_model_id, args)
            print(f"Wrote the report {folder / REPORT}")
            if report.comparison:
                print(
                    examples_text(report.comparison, shutil.get_terminal_size().columns), report, sep="\n\n"
                )


def _train(trainer: GOLDTrainer, job: Job, checkpoint: str | bool | None) -> Judge | None:
    """Trains and saves the student. Returns its judge, if any rows are held out."""
    run = trainer._run
    # Resuming may change which rows are held out, so it comes before the judge.
    resumed_from = run.find_checkpoint(checkpoint)
    check_held_out(run.parts, trainer.args, job)
    if job.has_baseline:
        check_baseline(job, run.builder)
        run.files.note_functions({"baseline": True})
    judge = None if trainer.eval_dataset is None else Judge(trainer, job.judging)
    if judge is not None:
        judge.follow_training()
        # Inside `train`, since DeepSpeed cannot evaluate before it. A resumed run has it in its history.
        trainer.args.eval_on_start = job.args.eval_on_start is not False
    trainer.train(resume_from_checkpoint=resumed_from or False)
    trainer.save_model()
    if trainer.is_world_process_zero():
        which = f" of step {run.kept_step}, which was the best," if run.has_kept_an_earlier_student else ""
        print(f"Saved the student{which} to {trainer.args.output_dir}")
    return judge


def _add_baseline(comparison: Comparison, trained: GOLDTrainer, runs_judge: Judge, job: Job) -> None:
    """Fine-tunes the student as it was before the run, and puts its scores beside the run's."""
    if trained.is_world_process_zero():
        print("\nFine-tuning the baseline")
    job, checkpoint = job.as_baseline(trained._run.builder, trained.state.max_steps), None
    pick_by_main_score(job.args, comparison)
    free_memory(trained)
    with warnings.catch_warnings():
        # The run has already said what there is to say about the rows and the models.
        warnings.simplefilter("ignore")
        trainer = job.trainer()
        runs, own = (each._run.parts.datasets.held_out for each in (trained, trainer))
        if runs and own and runs.keys != own.keys and not isinstance(job.train_dataset, IterableDataset):
            # The run has kept its held-out rows, though it was resumed on other data.
            free_memory(trainer)
            trainer = job.judged_on(runs, trained.eval_dataset).trainer()
        # A new run has set any earlier baseline aside. One that no longer fits its run starts again.
        with suppress(ValueError):
            checkpoint = trainer._run.find_checkpoint(bool(checkpoints.listed(Path(job.args.output_dir))))
    judge = Judge(trainer, job.judging)
    judge.answer_limit, judge.rewards = runs_judge.answer_limit, runs_judge.rewards
    if len(comparison.rows) == len(comparison.prompts):
        judge.references = comparison.references
    judge.follow_training(answers_first=False)
    if checkpoint and trainer._run.files.has_changed_since(checkpoint):
        checkpoint = None
    trainer.train(resume_from_checkpoint=checkpoint)
    trainer.save_model()
    add_to(comparison, judge.trained_student(BASELINE_NAME))
    comparison.caveats += [each for each in judge.caveats if each not in comparison.caveats]
