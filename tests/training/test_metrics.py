import json
import math

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from gold import DistillationLoss
from support import chat, random_logits, tokenizer

ROWS = [chat("A", "Yes."), chat("Why so?", "Because 204 zebras ran."), chat("B", "a▁b 12")]


def logs(trainer):
    return [entry for entry in trainer.state.log_history if "loss" in entry]


@pytest.mark.parametrize("batch_size", [1, 2])
def test_evaluation_reports_what_plain_torch_computes(make_trainer, batch_size):
    trainer = make_trainer(objective="hybrid", eval_dataset=ROWS, per_device_eval_batch_size=batch_size)
    reported, batch, pair = (
        trainer.evaluate(),
        trainer.data_collator(ROWS),
        trainer._run.parts.collators[0].aligner,
    )
    ids, likeliest = [], []
    for side, (prefix, model) in enumerate([("", trainer.model), ("teacher_", trainer.teacher_model)]):
        labels = batch[f"{prefix}labels"][:, 1:]
        logits = model(batch[f"{prefix}input_ids"]).logits[:, :-1][labels != -100]
        ids.append([row[row != -100] for row in labels])
        likeliest.append(logits.argmax(-1))
        surprisals = torch.nn.functional.cross_entropy(logits, labels[labels != -100], reduction="none")
        text_bits = surprisals[labels[labels != -100] != 2].sum().item() / math.log(2)
        # SentencePiece reads the three bytes of ▁ as a space.
        text_bytes = sum(len(row["messages"][1]["content"].encode()) for row in ROWS) - 2 * side
        assert reported[f"eval_{prefix}bits_per_byte"] == pytest.approx(text_bits / text_bytes, rel=1e-5)
        matched_mass = logits.softmax(-1)[:, pair.matches[:, side]].sum(-1).mean().item()
        assert reported[f"eval_{prefix}matched_mass"] == pytest.approx(matched_mass, rel=1e-5)
        if side == 0:
            assert reported["eval_cross_entropy"] == pytest.approx(surprisals.mean().item(), rel=1e-5)
    tokens, left_out = len(likeliest[0]), pair.align(*ids).left_out[:, 0].sum()
    assert left_out > 0
    assert reported["eval_supervised_share"] == pytest.approx((tokens - left_out - 3) / tokens)
    assert reported["eval_completion_length"] == pytest.approx(tokens / 3)
    assert (reported["eval_stop_rate"], reported["eval_truncation_rate"]) == (1, 0)
    share = len(pair.matches) / trainer.teacher_model.config.vocab_size
    parts = share * reported["eval_matched_loss"] + (1 - share) * reported["eval_unmatched_loss"]
    assert reported["eval_loss"] == pytest.approx(parts) == reported["eval_off_policy_loss"]


@pytest.mark.parametrize("objective", ["prefix", "hybrid"])
def test_the_supervised_share_is_that_of_the_tokens_with_a_gradient(make_trainer, objective):
    rows = [*ROWS, chat("C", "A colorful riverside distils 中"), {**chat("D", "Ignored."), "weight": 0}]
    trainer = make_trainer(objective=objective)
    batch, loss = (
        trainer.data_collator(rows),
        DistillationLoss(trainer._run.parts.collators[0].aligner, trainer.args),
    )
    student, teacher = random_logits(loss.aligner, batch)
    taught = torch.autograd.grad(loss(student, teacher, batch), student)[0].abs().amax(-1) > 1e-12
    share = taught.sum() / (batch["labels"] != -100).sum()
    assert trainer.evaluate(rows)["eval_supervised_share"] == pytest.approx(share.item())


def test_agreement_is_full_for_a_copy_and_poor_for_a_stranger(make_trainer):
    assert make_trainer(teacher_model=None).evaluate(ROWS)["eval_top1_agreement"] == 1
    assert make_trainer().evaluate(ROWS)["eval_top1_agreement"] < 0.2


def test_each_log_covers_its_own_steps(make_trainer):
    trainer = make_trainer(lmbda=0.5, max_steps=8, gradient_accumulation_steps=2, uld_crossentropy_weight=0.5)
    trainer.train()
    assert {"on_policy_loss" in entry for entry in logs(trainer)} == {True, False}
    for entry in logs(trainer):
        on_policy = "on_policy_loss" in entry
        assert entry["loss"] == pytest.approx(
            entry["on_policy_loss" if on_policy else "off_policy_loss"], rel=1e-5
        )
        assert entry["loss"] == pytest.approx(
            entry["distillation_loss"] + entry["cross_entropy"] / 2, rel=1e-5
        )
        assert ("bits_per_byte" in entry, entry["completion_length"] <= 8) == (not on_policy, on_policy)
        assert entry["stop_rate"] + entry["truncation_rate"] == 1
        assert entry["tokens_per_second"] > 0


def test_truncated_rows_are_counted(make_trainer):
    reported = make_trainer(max_length=24).evaluate([chat("A", "Yes."), chat("A", "zebra " * 50)])
    assert (reported["eval_truncation_rate"], reported["eval_stop_rate"]) == (0.5, 0.5)


def test_a_scoring_function_gets_greedy_completions_with_their_rows(make_trainer):
    rows, calls = [{**row, "answer": index} for index, row in enumerate(ROWS)], []

    def score(completions, rows):
        calls.append((completions, rows))
        return {"answers": sum(row["answer"] for row in rows)}

    trainer = make_trainer(score_completions=score, per_device_eval_batch_size=2)
    assert trainer.evaluate(rows)["eval_answers"] == 3
    ((completions, given),) = calls
    assert given == rows
    for row, completion in zip(rows, completions, strict=True):
        prompt = trainer.data_collator([row])["prompts"]
        greedy = trainer.model.generate(prompt, max_new_tokens=8)[0, prompt.shape[1] :]
        assert completion == tokenizer("bytes").decode(greedy).replace("\ufffd", "")


def test_completions_go_to_the_terminal_a_file_and_the_tracker(make_trainer, tmp_path, capsys):
    options = {"log_completions": True, "log_completions_steps": 2, "num_completions_to_print": 1}
    make_trainer(train_dataset=ROWS[:2], max_steps=4, report_to="tensorboard", **options).train()
    records = [json.loads(line) for line in (tmp_path / "run/completions.jsonl").read_text().splitlines()]
    assert sorted((record["step"], record["completion"]) for record in records) == [
        (step, text) for step in (2, 4) for text in ("Because 204 zebras ran.", "Yes.")
    ]
    assert capsys.readouterr().out.count("completion: ") == 2
    (events,) = (tmp_path / "run").rglob("events.out.*")
    texts = EventAccumulator(str(events)).Reload().Tensors("completions/text_summary")
    assert [(text.step, b"zebras" in text.tensor_proto.string_val[0]) for text in texts] == [
        (2, True),
        (4, True),
    ]


@pytest.mark.parametrize(("unique", "rows"), [(True, 1), (False, 2)])
def test_completions_reach_weights_and_biases(make_trainer, tmp_path, monkeypatch, unique, rows):
    import wandb

    for name, value in {
        "MODE": "offline",
        "ERROR_REPORTING": "false",
        "PROJECT": "",
        "ENTITY": "",
        "RUN_GROUP": "",
        "DIR": tmp_path,
    }.items():
        monkeypatch.setenv(f"WANDB_{name}", str(value))
    for name in ("DATA", "CACHE", "CONFIG"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path))
    options = {"lmbda": 1.0, "num_generations": 2, "max_steps": 1, "report_to": "wandb"}
    options |= {"wandb_project": "zebras", "wandb_entity": "zoo", "wandb_run_group": "herd"}
    make_trainer(
        log_completions=True, log_completions_steps=1, wandb_log_unique_prompts=unique, **options
    ).train()
    assert (wandb.run.project, wandb.run.entity, wandb.run.group) == ("zebras", "zoo", "herd")
    wandb.finish()
    wandb.teardown()
    (path,) = tmp_path.glob("wandb/offline-*/files/media/table/completions*.json")
    table = json.loads(path.read_text())
    assert (table["columns"], len(table["data"])) == (["step", "on_policy", "prompt", "completion"], rows)
