"""What gold chooses for the options that are left unset, before any step."""

import copy
import dataclasses
import json
import os

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, HfArgumentParser, LlamaConfig

from gold import DistillationLoss, GOLDCollator, GOLDConfig, GOLDTrainer
from gold.options.fields import TRL_DEFAULTS
from gold.training.build import Builder
from gold.training.defaults import memory, rate
from support import Recording, aligner, chat, save_model, tiny_model, tokenizer

pytestmark = pytest.mark.filterwarnings("ignore")


def chosen(trainer, *names):
    return tuple(getattr(trainer.args, name) for name in names)


def test_the_rate_follows_the_size_of_the_weights_and_falls_with_the_width(plain_trainer, tmp_path):
    def rate_for(name, scale=1.0, **sizes):
        model = tiny_model("bytes", **sizes)
        for weight in model.parameters():
            weight.data *= scale
        model.save_pretrained(tmp_path / name)
        tokenizer("bytes").save_pretrained(tmp_path / name)
        return plain_trainer(model=str(tmp_path / name)).args.learning_rate

    assert rate_for("usual", 0.1) == pytest.approx(2 * 0.03 / 32, rel=0.05)
    assert rate_for("small", 0.01) == pytest.approx(2 * 0.003 / 32, rel=0.05)
    assert rate_for("wide", 0.1, hidden_size=128) == pytest.approx(2 * 0.03 / 128, rel=0.05)


def test_a_student_gets_one_rate_by_name_as_an_object_and_in_shards(plain_trainer, tmp_path):
    model = tiny_model("bytes", hidden_size=128, num_hidden_layers=4)
    model.save_pretrained(tmp_path / "shards", max_shard_size="200KB")
    tokenizer("bytes").save_pretrained(tmp_path / "shards")
    sources = [str(tmp_path / "shards"), AutoModelForCausalLM.from_pretrained(tmp_path / "shards")]
    assert len(list((tmp_path / "shards").glob("*.safetensors"))) > 2
    assert [plain_trainer(model=each).args.learning_rate for each in sources] == [0.0047, 0.0047]


@pytest.mark.parametrize(("width", "in_full", "with_lora"), [(2048, 2e-5, 2e-4), (8192, 4.9e-6, 4.9e-5)])
def test_large_students_get_the_rates_that_are_usual_for_them(width, in_full, with_lora):
    config = LlamaConfig(hidden_size=width, num_hidden_layers=1)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    adapters = None, LoraConfig(r=16, lora_alpha=32)
    rates = [rate.suited_rate(rate.Student(model, model, {}, each, False))[0] for each in adapters]
    assert rates == [in_full, with_lora]


def test_an_adapter_covers_all_linear_layers_unless_told_otherwise(plain_trainer):
    def adapted(config, **settings):
        names = dict(plain_trainer(peft_config=config, **settings).model.named_modules())
        return {name.split(".")[-2].removesuffix("_proj") for name in names if name.endswith("lora_A")}

    assert adapted(LoraConfig()) == {"q", "k", "v", "o", "gate", "up", "down"}
    assert adapted(LoraConfig(), defaults="trl") == {"q", "v"}
    assert adapted(LoraConfig(target_modules=["k_proj"])) == {"k"}


def test_a_plain_run_at_golds_rate_is_clipped_alike_with_and_without_cross_entropy(plain_trainer, rows):
    def clip(answers=False, **settings):
        return plain_trainer(train_dataset=rows(12, answers), **settings).args.max_grad_norm

    assert (clip(), clip(answers=True), clip(uld_crossentropy_weight=1.0)) == (0.25, 1.0, 0.5)
    assert clip(learning_rate=1e-4) == clip(lmbda=1.0) == clip(defaults="trl") == 1.0
    assert clip(max_grad_norm=0.0) == 0.0


def test_the_rate_of_the_users_own_optimizer_is_the_runs(plain_trainer, student):
    model = AutoModelForCausalLM.from_pretrained(student)
    trainer = plain_trainer(model=model, optimizers=(torch.optim.SGD(model.parameters(), lr=0.25), None))
    assert trainer.args.learning_rate == 0.25


@pytest.mark.parametrize("name", [name for name, value in TRL_DEFAULTS.items() if value is not None])
def test_what_the_user_sets_holds_though_it_equals_an_old_default(plain_trainer, name):
    assert chosen(plain_trainer(**{name: TRL_DEFAULTS[name]}), name) == (TRL_DEFAULTS[name],)


def test_one_option_asks_for_all_of_trls_defaults(plain_trainer, student):
    trainer = plain_trainer(defaults="trl", teacher_model=student, train_dataset=[{"prompt": "A"}] * 30)
    assert chosen(trainer, *TRL_DEFAULTS) == tuple(TRL_DEFAULTS.values())
    assert trainer.eval_dataset is None
    assert not trainer.data_collator([{"prompt": "A"}])["conversational"]
    assert plain_trainer(defaults="trl", learning_rate=0.5).args.learning_rate == 0.5


def test_one_tokenizer_gets_forward_kl():
    pair = aligner("bytes", "bytes")
    batch, models = (
        GOLDCollator(pair)([chat("Why?", "Because.")]),
        [tiny_model("bytes", seed=n) for n in (0, 1)],
    )

    def loss(**options):
        return DistillationLoss(pair, **options).from_models(*models, batch).item()

    assert loss() == loss(beta=0.0) != loss(beta=0.5) == loss(defaults="trl")


def test_the_users_config_is_left_as_it_was(student, teacher, rows, tmp_path):
    args = GOLDConfig(str(tmp_path), use_cpu=True)
    before = copy.deepcopy(args.to_dict())
    first = GOLDTrainer(student, teacher, args, train_dataset=rows(30))
    second = GOLDTrainer(student, teacher, args, train_dataset=rows(400))
    assert args.to_dict() == before
    assert (first.args.num_train_epochs, second.args.num_train_epochs) == (20, 3)


def test_options_stay_unset_through_a_users_parser_and_through_replace(tmp_path):
    (args,) = HfArgumentParser(GOLDConfig).parse_args_into_dataclasses(["--output_dir", str(tmp_path)])
    for each in (args, dataclasses.replace(args, seed=1)):
        assert (each.learning_rate, each.lmbda, each.seq_kd, each.gradient_checkpointing) == (None,) * 4


RECIPE = "lmbda", "lmbda_warmup_steps", "seq_kd", "uld_crossentropy_weight"


@pytest.mark.parametrize(
    ("answers", "settings", "recipe"),
    [
        (True, {}, (0, 0, None, 3)),
        (False, {}, (0, 0, None, 0)),
        (False, {"seq_kd": False}, (1, 0, False, 0)),
        (True, {"lmbda": 0.5}, (0.5, 0, None, 0)),
        (True, {"objective": "hybrid"}, (0, 0, None, 0)),
        (True, {"teacher_system_prompt": "Be brief."}, (0, 0, None, 0)),
        (True, {"num_generations": 2}, (1, 0.5, None, 0)),
        (False, {"num_generations": 2, "reward_funcs": [lambda completions, **_: []]}, (1, 0, None, 0)),
        (
            False,
            {"teacher_model": None, "teacher_model_kind": "base", "teacher_system_prompt": "Be brief."},
            (1, 0, None, 0),
        ),
        (False, {"teacher_model": None, "teacher_system_prompt": "Hm.", "seq_kd": True}, (0, 0, True, 0)),
        (
            True,
            {"teacher_model": None, "teacher_system_prompt": "Hm.", "uld_crossentropy_weight": 1},
            (0, 0, None, 1),
        ),
    ],
)
def test_the_recipe_follows_the_data_and_the_teacher(plain_trainer, rows, answers, settings, recipe):
    assert chosen(plain_trainer(train_dataset=rows(30, answers), **settings), *RECIPE) == recipe


def test_a_student_is_its_own_teacher_however_it_is_named_twice(plain_trainer, rows, student):
    options = {"teacher_system_prompt": "Hm.", "model_init_kwargs": {"attn_implementation": "eager"}}
    assert plain_trainer(train_dataset=rows(30, True), teacher_model=f"{student}/", **options).args.lmbda == 1


def test_one_teachers_own_objective_leaves_the_answers_taught(plain_trainer, rows, teacher):
    teachers = {"a": teacher, "b": {"teacher_model_name_or_path": teacher, "objective": "uld"}}
    trainer = plain_trainer(train_dataset=rows(30, True), teacher_model=teachers)
    assert trainer.args.uld_crossentropy_weight == 3


class Many:
    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return {"prompt": str(index), "completion": "a"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("count", "held", "epochs", "warmup"),
    [(30, 3, 20, 8), (192, 19, 6, 13), (2000, 200, 3, 67), (40_000, 256, 1, 200)],
)
def test_few_rows_get_enough_steps_and_many_are_read_once(plain_trainer, count, held, epochs, warmup):
    trainer = plain_trainer(train_dataset=Many(count))
    assert (len(trainer.eval_dataset), *chosen(trainer, "num_train_epochs", "warmup_steps")) == (
        held,
        epochs,
        warmup,
    )


def test_no_long_answer_is_cut_and_a_sample_has_room_for_one(plain_trainer, rows):
    long = {"Prompt": "Count.", "Answer": " ".join(map(str, range(330)))}
    trainer = plain_trainer(train_dataset=[*rows(200), long], dataset_test_size=0)
    batch = trainer.data_collator([long])
    assert batch["teacher_input_ids"].shape[1] > 1024
    assert not batch["truncated"].any()
    assert trainer.args.max_completion_length > (batch["labels"] != -100).sum()


def test_lengths_stay_within_a_models_positions(plain_trainer, rows, tmp_path):
    short = save_model(tmp_path / "short", "bytes", kind="gpt2", max_position_embeddings=96)
    trainer = plain_trainer(model=short, train_dataset=rows(30, answers=False))
    assert trainer.args.max_length == 96
    assert 48 < trainer.args.max_completion_length < 96
    assert not trainer.data_collator(rows(30, answers=False))["prompt_truncated"].any()


def test_the_batch_shrinks_to_fit_and_the_step_stays(plain_trainer, monkeypatch):
    names = "per_device_train_batch_size", "gradient_accumulation_steps", "gradient_checkpointing"
    roomy = plain_trainer()
    assert chosen(roomy, *names) == (8, 1, False)
    monkeypatch.setattr(memory, "device_memory", lambda args: roomy._run.parts.footprint.total(3, True) / 0.7)
    assert chosen(plain_trainer(), *names, "per_device_eval_batch_size") == (2, 4, True, 2)
    assert chosen(plain_trainer(per_device_train_batch_size=4), *names) == (4, 1, True)


def test_a_step_holds_whole_groups_of_samples(plain_trainer):
    assert chosen(
        plain_trainer(num_generations=3), "per_device_train_batch_size", "generation_batch_size"
    ) == (9, 3)


def test_deepspeed_gets_the_choices_and_its_own_numbers_hold(student, teacher, rows, tmp_path):
    pytest.importorskip("deepspeed")

    config = {
        "train_micro_batch_size_per_gpu": 2,
        "gradient_accumulation_steps": "auto",
        "zero_optimization": {"stage": 1},
        "optimizer": {"type": "AdamW", "params": {"lr": "auto"}},
    }
    (tmp_path / "ds.json").write_text(json.dumps(config))
    args = GOLDConfig(str(tmp_path), use_cpu=True, deepspeed=str(tmp_path / "ds.json"))
    builder = Builder(args, student, teacher, rows(30), None)
    builder.build()
    filled = builder.args.hf_deepspeed_config
    assert filled.config["optimizer"]["params"]["lr"] == builder.args.learning_rate > 1e-3
    assert (builder.args.per_device_train_batch_size, filled.mismatches) == (2, [])


@pytest.mark.parametrize("is_stream", [False, True])
def test_held_out_prompts_are_never_trained_on(plain_trainer, rows, is_stream):
    data = Dataset.from_list(rows(30) * 2)
    trainer = plain_trainer(train_dataset=data.to_iterable_dataset() if is_stream else data, max_steps=16)
    held = {row["Prompt"] for row in trainer.eval_dataset}
    batches = zip(range(16), trainer.get_train_dataloader(), strict=False)
    trained = {data[number]["Prompt"] for _, batch in batches for number in batch["row_number"].tolist()}
    assert (len(held), len(trained), held & trained) == (3, 27, set())


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, ("steps", 20, "steps", 20, True)),
        ({"eval_steps": 5}, ("steps", 5, "steps", 5, True)),
        ({"eval_steps": 1}, ("steps", 1, "steps", 500, False)),
        ({"save_steps": 7}, ("steps", 7, "steps", 7, True)),
        ({"eval_strategy": "epoch"}, ("epoch", None, "epoch", 500, True)),
        ({"save_strategy": "epoch"}, ("epoch", None, "epoch", 500, True)),
        ({"save_strategy": "no"}, ("steps", 20, "no", 500, False)),
        ({"load_best_model_at_end": True}, ("steps", 20, "steps", 20, True)),
    ],
)
def test_checkpoints_and_evaluations_fit_themselves_to_each_other(plain_trainer, settings, expected):
    names = "eval_strategy", "eval_steps", "save_strategy", "save_steps", "load_best_model_at_end"
    assert chosen(plain_trainer(**settings), *names) == expected


def test_nothing_is_held_out_of_a_few_rows_or_beside_an_evaluation_set(plain_trainer, rows):
    assert plain_trainer(train_dataset=rows(9)).eval_dataset is None
    assert plain_trainer(dataset_test_size=0).eval_dataset is None
    trainer = plain_trainer(eval_dataset=(own := rows(2)))
    assert trainer.eval_dataset is own
    assert len(trainer.get_train_dataloader().dataset) == 30
    with pytest.raises(ValueError, match="the evaluation set already does"):
        plain_trainer(eval_dataset=own, dataset_test_size=3)


def test_weights_in_torchs_own_format_give_the_same_rate_without_being_loaded(student, teacher, tmp_path):
    old = save_model(tmp_path / "old", "bytes")
    torch.save(load_file(f"{old}/model.safetensors"), f"{old}/pytorch_model.bin")
    os.remove(f"{old}/model.safetensors")
    rates = []
    for name in (student, old):
        builder = Builder(
            GOLDConfig(tmp_path, use_cpu=True), name, teacher, [chat("A", "B")], None, weights=False
        )
        builder.build()
        rates.append(builder.args.learning_rate)
    assert rates[0] == rates[1]


def test_golds_loss_does_not_pick_the_student_of_a_run_with_its_own(plain_trainer):
    assert plain_trainer().args.load_best_model_at_end
    assert not plain_trainer(Recording).args.load_best_model_at_end
    assert plain_trainer(Recording, metric_for_best_model="bits_per_byte").args.load_best_model_at_end
