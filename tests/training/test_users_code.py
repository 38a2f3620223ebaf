"""A user's collators, loaders and assignments to a trainer either take effect or are refused."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from datasets import Dataset, load_dataset
from peft import LoraConfig, get_peft_model
from torch.utils.data import DataLoader, IterableDataset
from transformers import AutoModelForCausalLM, TrainerCallback

from gold import GOLDCollator, GOLDTrainer, save_student
from gold.cli import main
from hooks import HOOKS
from support import Recording, aligner, chat, demo_rows, losses, save_model, weights

pytestmark = pytest.mark.slow

NUMBERED = [chat(f"Question {number}") | {"number": number} for number in range(4)]


@pytest.mark.parametrize("hook", HOOKS)
def test_rewards_and_environments_get_each_samples_own_row(make_trainer, hook):
    seen = []

    class Noting:
        def reset(self, number, **_):
            self.number = number

    def reward(prompts, number, environments, **_):
        seen.extend(zip(prompts, number, environments, strict=True))
        assert [each.number for each in environments] == number
        return list(range(len(prompts)))

    run = {"train_dataset": NUMBERED, "lmbda": 1.0, "num_generations": 2, "per_device_train_batch_size": 4}
    make_trainer(**run, reward_funcs=reward, environment_factory=Noting, **HOOKS[hook]()).train()
    assert sorted(number for _, number, _ in seen) == [0, 0, 1, 1, 2, 2, 3, 3]
    assert all(prompt[0]["content"] == f"Question {number}" for prompt, number, _ in seen)


def test_a_batch_of_bare_ids_cannot_be_rewarded(make_trainer):
    trainer = make_trainer(
        train_dataset=NUMBERED, lmbda=1.0, num_generations=2, reward_funcs=lambda **_: [0, 1]
    )
    batch = GOLDCollator(aligner("bytes", "pieces"))(NUMBERED[:2])
    with pytest.raises(ValueError, match="this batch holds only ids"):
        trainer.get_batch_samples(iter([batch]), 1, trainer.args.device)


def test_a_collators_own_with_completions_is_used(make_trainer):
    class Shortening(GOLDCollator):
        def with_completions(self, batch, completions, **options):
            return super().with_completions(batch, [ids[:2] for ids in completions], **options)

    collator = Shortening(aligner("bytes", "pieces"), max_completion_length=8)
    trainer = make_trainer(Recording, data_collator=collator, lmbda=1.0)
    trainer.train()
    assert [len(sample.completion) for sample in trainer.samples()] == [2] * 4


def test_a_new_rate_holds_for_the_next_call_of_train(make_trainer):
    trainer = make_trainer(lr_scheduler_type="constant")
    trainer.train()
    trainer.args.learning_rate = 1e-6
    trainer.train()
    assert trainer.state.log_history[0]["learning_rate"] == 1e-6


@pytest.mark.parametrize("name", ["beta", "temperature", "max_completion_length", "distillation_weight"])
def test_an_assignment_that_would_do_nothing_is_refused(make_trainer, name):
    class Annealing(TrainerCallback):
        def on_step_end(self, args, *_, **__):
            setattr(args, name, 0.75)

    with pytest.raises(ValueError, match=f"{name} was .* cannot become 0.75"):
        make_trainer(callbacks=[Annealing()]).train()


def test_a_new_teacher_is_recorded_and_must_have_the_same_tokenizer(make_trainer, tmp_path):
    trainer = make_trainer()
    with pytest.raises(ValueError, match="has another tokenizer"):
        trainer.teacher_model = AutoModelForCausalLM.from_pretrained(
            save_model(tmp_path / "a", "bytes", padding=200)
        )
    trainer.teacher_model = AutoModelForCausalLM.from_pretrained(save_model(tmp_path / "b", "pieces", seed=3))
    trainer.train()
    assert json.loads((tmp_path / "run/gold_run.json").read_text())["teacher"]["name"] == str(tmp_path / "b")


def test_a_stream_has_the_same_rows_with_any_number_of_workers(make_trainer, caplog):
    stream = Dataset.from_list(demo_rows()[:7]).to_iterable_dataset(num_shards=2)
    usual, spread = (
        make_trainer(train_dataset=stream, max_steps=4, dataloader_num_workers=n) for n in (0, 2)
    )
    usual.train()
    spread.train()
    assert "one worker reads the stream" in caplog.text
    assert losses(spread) == losses(usual)


def test_a_stream_that_can_be_read_only_once_is_refused(make_trainer):
    rows = iter(demo_rows())

    class Once(IterableDataset):
        def __iter__(self):
            return rows

    with pytest.raises(ValueError, match="train_dataset can be read only once"):
        make_trainer(train_dataset=Once())
    assert len(list(rows)) == len(demo_rows())


def test_resuming_with_other_windows_is_refused(make_trainer):
    run = {
        "train_dataset": [{"text": "Rosa plays football. " * 40}],
        "save_strategy": "steps",
        "save_steps": 1,
    }
    make_trainer(**run, max_length=40).train()
    with pytest.raises(ValueError, match=r"differs in the split of long rows.*max_length"):
        make_trainer(**run, max_length=120, max_steps=3).train(resume_from_checkpoint=True)


def test_a_tool_that_yields_and_a_shared_environment_are_refused(make_trainer):
    async def count() -> int:
        """Counts."""
        yield 1

    class Shared:
        def reset(self, **_):
            pass

    with pytest.raises(ValueError, match="the tool count yields"):
        make_trainer(tools=[count], lmbda=1.0)
    shared = Shared()
    with pytest.raises(ValueError, match="returns the same object each time"):
        make_trainer(environment_factory=lambda: shared, lmbda=1.0).train()


def test_save_student_leaves_no_earlier_student_in_charge(student, tmp_path, caplog):
    adapted = get_peft_model(
        AutoModelForCausalLM.from_pretrained(student), LoraConfig(init_lora_weights=False)
    )
    whole = AutoModelForCausalLM.from_pretrained(save_model(tmp_path / "whole", "bytes", seed=4))
    save_student(adapted, aligner("bytes", "pieces"), tmp_path / "out")
    save_student(whole, aligner("bytes", "pieces"), tmp_path / "out")
    assert "are now in" in caplog.text
    assert torch.equal(weights(AutoModelForCausalLM.from_pretrained(tmp_path / "out")), weights(whole))
    assert (tmp_path / "out/_earlier/1/adapter_config.json").exists()


@pytest.fixture
def flags(student, teacher, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, demo_rows()[:4])))
    shutil.copytree(student, "own")
    return ["--model_name_or_path=own", "--dataset_name=rows.jsonl", "--max_steps=1", "--output_dir=own"]


def test_a_student_that_taught_itself_in_place_resumes_from_its_original(flags, capsys):
    flags += ["--teacher_model_kind=base", "--teacher_system_prompt=Hm.", "--max_completion_length=2"]
    assert main(["train", *flags]) == 0
    assert main(["train", *flags, "--max_steps=2", "--resume_from_checkpoint"]) == 0, capsys.readouterr().err
    assert main(["train", *flags, "--max_steps=3", "--resume_from_checkpoint"]) == 0, capsys.readouterr().err


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--output_dir=rows.jsonl", "output_dir is a file"),
        ("--resume_from_checkpoint=gone", "cannot resume from 'gone'"),
        ("--lr_scheduler_type=cosine_with_min_lr", "min_lr"),
    ],
)
def test_gold_check_refuses_what_gold_train_would(flags, teacher, capsys, flag, message):
    assert main(["check", *flags, f"--teacher_model_name_or_path={teacher}", flag]) == 1
    assert message in capsys.readouterr().err


def test_a_method_that_is_assigned_to_the_class_is_called(make_trainer, monkeypatch):
    calls, usual = [], GOLDTrainer.generate_on_policy_outputs
    monkeypatch.setattr(
        GOLDTrainer, "generate_on_policy_outputs", lambda *given: calls.append(1) or usual(*given)
    )
    make_trainer(lmbda=1.0).train()
    assert len(calls) == 2


def test_a_loader_that_a_user_asks_for_gives_plain_tensors(make_trainer):
    batch = next(iter(make_trainer().get_train_dataloader()))
    assert type(batch) is dict
    assert all(map(torch.is_tensor, batch.values()))


def test_the_record_knows_all_the_data_that_one_trainer_has_trained_on(make_trainer, tmp_path):
    collator = GOLDCollator(aligner("bytes", "pieces"), max_completion_length=8)
    trainer = make_trainer(data_collator=collator, train_dataset=demo_rows()[:12], dataset_test_size=2)
    trainer.train()
    trainer.train_dataset = demo_rows()[12:20]
    trainer.train()
    lineage = json.loads((tmp_path / "run/gold_run.json").read_text())["lineage"]
    assert [(len(run["trained"]), len(run["held_out"])) for run in lineage] == [(10, 2), (8, 2)]


def test_save_student_leaves_the_adapters_of_earlier_epochs(student, tmp_path):
    adapted = get_peft_model(AutoModelForCausalLM.from_pretrained(student), LoraConfig())
    for folder in (tmp_path / "epoch-1", tmp_path, tmp_path):
        save_student(adapted, aligner("bytes", "pieces"), folder)
    assert (tmp_path / "epoch-1/adapter_config.json").exists()
    assert not (tmp_path / "_earlier").exists()


class PlainLoader(GOLDTrainer):
    def get_train_dataloader(self):
        return DataLoader(self.train_dataset, 2, collate_fn=self.data_collator)


def test_a_users_loader_never_trains_on_held_out_rows(make_trainer):
    run = {"train_dataset": [chat(f"Question {number}") for number in range(120)]}
    assert len(make_trainer(**run, dataset_test_size=None).eval_dataset) == 12
    assert make_trainer(PlainLoader, **run, dataset_test_size=None).eval_dataset is None
    with pytest.raises(ValueError, match=r"would train on the rows .* that are held out"):
        make_trainer(PlainLoader, **run, dataset_test_size=4).train()


def test_a_users_loader_must_repeat_the_rows_that_are_rewarded(make_trainer):
    run = {"train_dataset": NUMBERED, "lmbda": 1.0, "num_generations": 2}
    with pytest.raises(ValueError, match="no row came twice"):
        make_trainer(PlainLoader, **run, reward_funcs=lambda **_: [0, 1]).train()


def test_rows_keep_their_numbers_when_a_collator_reorders_them(make_trainer):
    run = {"train_dataset": NUMBERED, "train_sampling_strategy": "sequential", "shuffle_dataset": False}
    trainer = make_trainer(**run, **HOOKS["a collator subclass"]())
    assert next(iter(trainer.get_train_dataloader()))["row_number"].tolist() == [1, 0]


def test_held_out_rows_stay_out_of_a_list_that_is_reordered(make_trainer):
    rows = demo_rows()[:12]
    trainer = make_trainer(train_dataset=rows, dataset_test_size=3)
    held_out = list(trainer.eval_dataset)
    rows.reverse()
    trainer.train()
    trained = [dict(row) for row in trainer.get_train_dataloader().dataset]
    assert list(trainer.eval_dataset) == held_out
    assert trained == [row for row in rows if row not in held_out]


def test_a_new_model_is_refused(make_trainer, student):
    trainer = make_trainer()
    trainer.model = AutoModelForCausalLM.from_pretrained(student)
    with pytest.raises(ValueError, match="model and args cannot be replaced"):
        trainer.train()


def test_a_store_teaches_a_batch_that_compute_loss_reorders(make_trainer, store, tmp_path):
    class Flipping(GOLDTrainer):
        def compute_loss(self, model, inputs, *args, **kwargs):
            return super().compute_loss(model, {k: v.flip(0) for k, v in inputs.items()}, *args, **kwargs)

    run = {"train_dataset": store, "teacher_model": None}
    plain, flipping = make_trainer(**run), make_trainer(Flipping, **run, output_dir=str(tmp_path / "other"))
    plain.train()
    flipping.train()
    assert losses(flipping) == pytest.approx(losses(plain), rel=1e-4)


def test_an_adapter_is_not_put_on_the_base_that_an_earlier_one_linked(student, tmp_path):
    pair, out = aligner("bytes", "pieces"), tmp_path / "out"
    save_student(
        AutoModelForCausalLM.from_pretrained(save_model(tmp_path / "b", "bytes", seed=4)),
        pair,
        tmp_path / "served",
    )
    earlier = AutoModelForCausalLM.from_pretrained(student)
    earlier.generation_config.eos_token_id = [1, 2, 3]
    save_student(get_peft_model(earlier, LoraConfig()), pair, out)
    assert (out / "_base").exists()
    later = get_peft_model(AutoModelForCausalLM.from_pretrained(tmp_path / "served"), LoraConfig())
    save_student(later, pair, out)
    loaded = AutoModelForCausalLM.from_pretrained(out)
    assert torch.equal(loaded.get_input_embeddings().weight, later.get_input_embeddings().weight)


def test_gold_eval_scores_what_no_run_trained_on_in_joined_data_or_a_test_split(flags, teacher, capsys):
    def write(name, rows):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text("\n".join(map(json.dumps, rows)))

    def scored(data):
        capsys.readouterr()
        assert main(["eval", "--model=second", f"--dataset_name={data}", "--max_answers=0", "--json"]) == 0
        return json.loads(capsys.readouterr().out)["rows"]

    rows = [{"question": f"Question {number}", "answer": "Yes."} for number in range(24)]
    for name, part in {"a": rows[:10], "b": rows[10:20], "both": rows[:20]}.items():
        write(f"{name}.jsonl", part)
    write("splits/train.jsonl", rows[20:])
    write("splits/test.jsonl", rows[:10])
    flags += [f"--teacher_model_name_or_path={teacher}", "--dataset_test_size=2", "--max_answers=0"]
    assert main(["train", *flags, "--dataset_name=a.jsonl", "--output_dir=first"]) == 0
    assert (
        main(["train", *flags, "--model_name_or_path=first", "--dataset_name=b.jsonl", "--output_dir=second"])
        == 0
    )
    assert (scored("both.jsonl"), scored("splits")) == (4, 2)


def test_evaluating_on_what_an_earlier_run_trained_on_is_said(make_trainer):
    rows = demo_rows()
    first = make_trainer(train_dataset=rows[:4])
    first.train()
    with pytest.warns(UserWarning, match="2 of the 3 rows of eval_dataset have prompts that are trained on"):
        make_trainer(model=first.model, train_dataset=rows[8:12], eval_dataset=rows[2:5])


@pytest.mark.parametrize("assigned", ["train_dataset", "eval_dataset"])
def test_assigned_rows_that_are_both_trained_and_judged_on_are_counted(make_trainer, assigned):
    rows = demo_rows()
    trainer = make_trainer(train_dataset=rows[:4], eval_dataset=rows[4:7])
    setattr(trainer, assigned, rows[2:6])
    with pytest.warns(
        UserWarning, match="2 of the [34] rows of eval_dataset have prompts that are trained on"
    ):
        trainer.train()


@pytest.mark.filterwarnings("ignore:.*have prompts that are trained on")
def test_rows_of_an_eval_dataset_that_are_trained_on_are_not_scored(make_trainer):
    rows = demo_rows()

    def trainer_with(evaluated, **settings):
        return make_trainer(train_dataset=rows[:4], eval_dataset=evaluated, **settings)

    def loss(*arguments, **settings):
        return trainer_with(*arguments, **settings).evaluate()["eval_loss"]

    assert loss(rows[2:7]) == loss(rows[4:7])
    assert loss(rows[2:7], defaults="trl") != loss(rows[4:7], defaults="trl")
    assert loss(rows[:2]) == make_trainer(train_dataset=rows[4:8]).evaluate(rows[:2])["eval_loss"]
    trainer = trainer_with(rows[2:7], compute_metrics=lambda _: {})
    assert len(trainer.predict(trainer.eval_dataset).predictions) == 5


def test_held_out_rows_that_are_assigned_again_are_not_counted_as_trained_on(make_trainer, recwarn):
    trainer = make_trainer(train_dataset=demo_rows()[:12], dataset_test_size=3)
    trainer.eval_dataset = list(trainer.eval_dataset)
    trainer.train()
    assert not [warning for warning in recwarn if "trained on" in str(warning.message)]


def test_the_record_knows_a_stream_that_was_assigned(make_trainer, tmp_path):
    trainer = make_trainer()
    trainer.train_dataset = Dataset.from_list(demo_rows()[12:18]).to_iterable_dataset()
    trainer.train()
    (run,) = json.loads((tmp_path / "run/gold_run.json").read_text())["lineage"]
    assert (len(run["trained"]), run["is_complete"]) == (6, False)


@pytest.fixture
def store(teacher, tmp_path):
    (tmp_path / "stored.jsonl").write_text("\n".join(map(json.dumps, demo_rows()[:4])))
    flags = [f"--dataset_name={tmp_path}/stored.jsonl", f"--output_dir={tmp_path}/store"]
    assert main(["generate", f"--teacher_model_name_or_path={teacher}", *flags]) == 0
    return load_dataset(str(tmp_path / "store"), split="train")


def test_lmbda_cannot_be_raised_where_samples_would_be_taught_wrongly(make_trainer, store):
    of_a_store = make_trainer(train_dataset=store, teacher_model=None)
    with_chosen_cross_entropy = make_trainer(uld_crossentropy_weight=None)
    for trainer in (of_a_store, with_chosen_cross_entropy):
        trainer.args.lmbda = 0.5
        with pytest.raises(ValueError, match=r"lmbda was 0\.0 when the trainer was made"):
            trainer.train()


def test_a_teacher_beside_a_store_cannot_be_replaced(make_trainer, store, teacher):
    trainer = make_trainer(train_dataset=store)
    with pytest.raises(ValueError, match="not a store's"):
        trainer.teacher_model = AutoModelForCausalLM.from_pretrained(teacher)


def test_a_collator_serves_a_rewarded_run_after_a_plain_trainer_got_it_too(make_trainer):
    class Own(GOLDCollator):
        pass

    def reward(number, **_):
        seen.extend(number)
        return [0, 1]

    seen, collator = [], Own(aligner("bytes", "pieces"), max_completion_length=8)
    run = {"data_collator": collator, "train_dataset": NUMBERED, "lmbda": 1.0}
    rewarded = make_trainer(**run, num_generations=2, reward_funcs=reward)
    make_trainer(**run)
    rewarded.train()
    assert len(seen) == 4
    assert seen[::2] == seen[1::2]


def test_gold_eval_asks_how_to_read_prompts_that_its_students_read_differently(flags, teacher, capsys):
    Path("rows.jsonl").write_text(json.dumps({"prompt": "Why?", "completion": "So."}))
    flags += [f"--teacher_model_name_or_path={teacher}"]
    assert main(["train", *flags, "--output_dir=chat"]) == 0
    assert main(["train", *flags, "--output_dir=raw", "--chat_prompts=false"]) == 0
    command = ["eval", "--model", "chat", "raw", "--dataset_name=rows.jsonl", "--max_completion_length=2"]
    assert main(command) == 1
    assert "only raw read prompts as raw text" in capsys.readouterr().err
    assert main([*command, "--chat_prompts=false"]) == 0


def test_a_sampler_of_the_users_is_not_passed_over(make_trainer):
    class Weighted(GOLDTrainer):
        def _get_train_sampler(self, *_):
            return torch.utils.data.WeightedRandomSampler([0, 1], 2)

    with pytest.raises(ValueError, match="never calls _get_train_sampler"):
        make_trainer(Weighted).train()


def test_a_base_teacher_is_the_base_to_a_users_code(make_trainer, student):
    options = {"teacher_model_kind": "base", "teacher_system_prompt": "Be brief.", "teacher_model": None}
    trainer, ids = make_trainer(peft_config=LoraConfig(), **options), torch.arange(5, 25)[None]
    trainer.train()
    base = AutoModelForCausalLM.from_pretrained(student)(ids).logits
    torch.testing.assert_close(trainer.teacher_model(ids).logits, base)
    assert not torch.allclose(trainer.model(ids).logits, base)
