import copy
import math
import re
from collections import defaultdict

import pytest
import torch
from datasets import Dataset
from peft import AutoPeftModelForCausalLM, LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorWithPadding, TrainerCallback

from gold import GOLDCollator, GOLDConfig, GOLDTrainer
from gold.data.tensors import unpad_prompts
from gold.generation import local as generation
from oracle import dense_loss
from support import (
    ONE_SGD_STEP,
    ROOT,
    UNEQUAL,
    Recording,
    aligner,
    chat,
    demo_rows,
    losses,
    save_model,
    spell,
    tiny_model,
    tokenizer,
    weights,
)

pytestmark = pytest.mark.slow

PROMPTS = [chat(f"Question {number}") for number in range(8)]


def spy_on_sampling(monkeypatch):
    """Returns a dict from each model to a list with the samples of each call."""
    outputs, decode = defaultdict(list), generation.decode

    def spy(model, *arguments):
        outputs[model].append(decode(model, *arguments))
        return outputs[model][-1]

    monkeypatch.setattr(generation, "decode", spy)
    return outputs


@pytest.mark.parametrize("objective", ["jsd", "uld", "hybrid", "prefix"])
@pytest.mark.parametrize(("rows", "accumulation"), [(4, 1), (2, 2), (1, 4), (3, 5)])
def test_any_batch_layout_gives_the_gradient_of_the_definition(
    make_trainer, tmp_path, objective, rows, accumulation
):
    same = (
        {"teacher_model": save_model(tmp_path / "same", "bytes", seed=2, padding=3)}
        if objective == "jsd"
        else {}
    )
    trainer = make_trainer(
        objective=objective,
        uld_crossentropy_weight=0.3,
        train_dataset=UNEQUAL,
        per_device_train_batch_size=rows,
        gradient_accumulation_steps=accumulation,
        **ONE_SGD_STEP,
        **same,
    )
    model, batch = copy.deepcopy(trainer.model), trainer.data_collator(UNEQUAL)
    logits = (
        model(batch["input_ids"]).logits,
        trainer.teacher_model(batch["teacher_input_ids"]).logits.detach(),
    )
    expected = dense_loss(trainer._run.parts.pairings[0].criterion, *logits, batch)
    gradient = torch.cat([part.flatten() for part in torch.autograd.grad(expected, list(model.parameters()))])
    trainer.train()
    assert losses(trainer) == [pytest.approx(expected.item(), rel=1e-4)]
    assert (weights(model) - weights(trainer.model) - gradient).norm() < 1e-3 * gradient.norm()


@pytest.mark.parametrize("objective", ["auto", "hybrid"])
def test_training_lowers_the_held_out_loss(make_trainer, objective):
    trainer = make_trainer(objective=objective, max_steps=15, eval_dataset=demo_rows()[100:108])
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    assert trainer.evaluate()["eval_loss"] < 0.95 * before


def test_eval_loss_is_one_ratio_over_the_whole_set(make_trainer):
    rows = [{**row, "weight": weight} for row, weight in zip(UNEQUAL, [1, 2, 0, 0.5], strict=True)]
    trainer = make_trainer(
        uld_crossentropy_weight=0.5,
        per_device_eval_batch_size=3,
        train_dataset=None,
        eval_dataset={"a": rows},
    )
    whole = trainer.compute_loss(trainer.model, trainer.data_collator(rows))
    assert trainer.evaluate()["eval_a_loss"] == pytest.approx(whole.item(), rel=1e-5)


def test_an_evaluation_stream_is_read_as_a_set_of_known_size(make_trainer):
    trainer, stream = make_trainer(), Dataset.from_list(UNEQUAL).to_iterable_dataset()
    assert len(trainer.get_eval_dataloader(stream).dataset) == 4
    assert trainer.evaluate(stream)["eval_loss"] == trainer.evaluate(UNEQUAL)["eval_loss"]


def test_evaluation_samples_only_rows_without_a_completion(make_trainer):
    def metrics(prediction):
        return {"tokens": (prediction.label_ids != -100).sum(), "width": prediction.predictions.shape[-1]}

    trainer = make_trainer(lmbda=1.0, eval_dataset=[chat("Q", "a"), PROMPTS[0]], compute_metrics=metrics)
    first, second = trainer.evaluate(), trainer.evaluate()
    assert (first["eval_tokens"], first["eval_width"]) == (2 + 8, trainer.model.config.vocab_size)
    assert first["eval_loss"] == second["eval_loss"]


def test_a_short_last_batch_is_trained_on(make_trainer):
    rows = Dataset.from_list(demo_rows()[:7])
    trainer = make_trainer(
        Recording, train_dataset=rows, gradient_accumulation_steps=3, max_steps=-1, num_train_epochs=2
    )
    trainer.train()
    contexts = [tuple(sample.context) for sample in trainer.samples()]
    assert (trainer.state.global_step, len(contexts)) == (4, 14)
    assert len(set(contexts[:7])) == len(set(contexts[7:])) == 7
    assert contexts[:7] != contexts[7:]


@pytest.mark.parametrize("stream", [False, True])
def test_on_policy_steps_generate_once_and_train_on_those_ids(make_trainer, stream, monkeypatch):
    rows = Dataset.from_list(PROMPTS).to_iterable_dataset() if stream else PROMPTS
    trainer = make_trainer(
        Recording, train_dataset=rows, lmbda=1.0, num_generations=2, gradient_accumulation_steps=3
    )
    outputs = spy_on_sampling(monkeypatch)[trainer.model]
    trainer.train()
    assert [len(output) for output in outputs] == [6, 6]
    ours, theirs, pair = (
        trainer.samples(),
        trainer.samples("teacher_"),
        trainer._run.parts.collators[0].aligner,
    )
    for sample, read, generated in zip(
        ours, theirs, [row for output in outputs for row in output], strict=True
    ):
        assert sample.completion == generated
        text = spell(pair.student, sample.completion).decode(errors="ignore")
        text = re.sub(r"^<think>\s*", "<think>\n", text)
        assert spell(pair.teacher, read.completion).decode() == (text and " " + text)
    for first, second in zip(ours[::2], ours[1::2], strict=True):
        assert first.context == second.context
        assert first.completion != second.completion


def test_under_seq_kd_the_teacher_generates(make_trainer, monkeypatch):
    trainer = make_trainer(Recording, seq_kd=True, max_steps=1)
    outputs = spy_on_sampling(monkeypatch)
    ours, theirs = outputs[trainer.model], outputs[trainer.teacher_model]
    trainer.train()
    assert (len(ours), len(theirs)) == (0, 1)
    assert [sample.completion for sample in trainer.samples("teacher_")] == theirs[0]


@pytest.mark.parametrize(("warmup", "seq_kd"), [(2, False), (0.4, False), (0.3, True)])
@pytest.mark.filterwarnings("error:seq_kd never applies")
def test_no_step_of_the_warm_start_is_on_policy(make_trainer, warmup, seq_kd):
    rows = PROMPTS if seq_kd else UNEQUAL
    options = {"lmbda": 1.0, "lmbda_warmup_steps": warmup, "seq_kd": seq_kd}
    trainer = make_trainer(Recording, train_dataset=rows, max_steps=5, **options)
    trainer.train()
    assert [bool(batch["on_policy"].any()) for batch in trainer.batches] == [False] * 2 + [True] * 3


def test_a_steps_batches_can_be_drawn_before_training(make_trainer):
    trainer = make_trainer(lmbda=1.0)
    (batch,), _ = trainer.get_batch_samples(iter([trainer.data_collator(PROMPTS)]), 1, trainer.args.device)
    assert batch["on_policy"].all()


def test_lmbda_is_the_share_of_on_policy_steps(make_trainer, monkeypatch):
    trainer = make_trainer(lmbda=0.25, max_steps=40, max_completion_length=2)
    outputs = spy_on_sampling(monkeypatch)[trainer.model]
    trainer.train()
    assert 5 <= len(outputs) <= 15


def test_sampling_follows_the_options_and_not_the_models_own(make_trainer):
    trainer = make_trainer(
        Recording, train_dataset=[chat("Why " * 50)], lmbda=1.0, top_k=1, max_length=24, max_steps=1
    )
    prompt = trainer.data_collator([chat("Why " * 50)])
    greedy = trainer.model.generate(prompt["prompts"], max_new_tokens=8, do_sample=False)[0, 16:].tolist()
    trainer.model.generation_config.suppress_tokens = greedy
    trainer.train()
    assert trainer.samples() == [(unpad_prompts(prompt, "")[0], greedy)]


def test_generate_on_policy_outputs_masks_what_follows_the_stop(make_trainer):
    trainer = make_trainer()
    config = copy.deepcopy(trainer.generation_config)
    config.eos_token_id = list(range(300))
    batch = trainer.data_collator([chat("Short"), chat("A longer question")] * 4)
    ids, mask, labels, prompts, completions = trainer.generate_on_policy_outputs(
        trainer.model, batch, config, 5
    )
    for row, text in zip(labels, completions, strict=True):
        sampled = row[row != -100]
        assert (sampled[:-1] >= 300).all()
        assert sampled[-1] < 300 or len(sampled) == 8
        assert text == tokenizer("bytes").decode(sampled)
    assert ids[mask == 0].unique().tolist() == [5]
    assert prompts[0] == "<|turn|>user\nShort<|end|>\n<|turn|>assistant\n"


def test_ids_that_only_one_head_has_are_never_sampled(make_trainer, tmp_path):
    wide, narrow = (save_model(tmp_path / str(padding), "bytes", padding=padding) for padding in (5000, 0))
    trainer = make_trainer(Recording, model=wide, teacher_model=narrow, lmbda=1.0)
    trainer.train()
    assert max(id for sample in trainer.samples() for id in sample.completion) < len(tokenizer("bytes"))


@pytest.mark.parametrize("checkpoint", [2, 3, 4, 7])
@pytest.mark.parametrize("kind", ["full", "lora", "stream", "workers"])
def test_resuming_is_bit_exact(make_trainer, tmp_path, checkpoint, kind):
    rows, lora = Dataset.from_list(demo_rows()[:9]), kind != "full"

    def run(**resume):
        trainer = make_trainer(
            train_dataset=rows.to_iterable_dataset() if kind == "stream" else rows,
            shuffle_dataset=True,
            dataloader_num_workers=int(kind == "workers"),
            dataloader_persistent_workers=kind == "workers",
            eval_dataset=PROMPTS[:2],
            lmbda=0.5,
            gradient_accumulation_steps=2,
            max_steps=9,
            save_strategy="steps",
            save_steps=checkpoint,
            eval_strategy="epoch",
            disable_dropout=not lora,
            peft_config=LoraConfig(lora_dropout=0.3, task_type="CAUSAL_LM") if lora else None,
        )
        trainer.train(**resume)
        for loader in trainer.accelerator._dataloaders:
            # Left to the garbage collector, each persistent worker takes five seconds to end.
            loader.base_dataloader._iterator = None
        return weights(trainer.model)

    assert torch.equal(run(), run(resume_from_checkpoint=str(tmp_path / f"run/checkpoint-{checkpoint}")))


def test_lora_trains_only_the_adapter_and_saves_it(make_trainer, tmp_path):
    trainer = make_trainer(peft_config=LoraConfig(task_type="CAUSAL_LM"), lmbda=0.5, max_steps=4)
    before = copy.deepcopy(trainer.model.state_dict())
    trainer.train()
    trainer.save_model()
    loaded = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "run").state_dict()
    for name, value in trainer.model.state_dict().items():
        assert torch.equal(value, before[name]) == ("lora_" not in name)
        assert torch.equal(value, loaded[name])

    continued = make_trainer(model=str(tmp_path / "run"))
    assert torch.equal(weights(continued.model), weights(trainer.model))
    continued.train()
    assert not torch.equal(weights(continued.model), weights(trainer.model))


def test_a_base_student_learns_its_own_stop_from_its_chat_sibling(make_trainer):
    base = copy.deepcopy(tokenizer("bytes"))
    base.chat_template = None
    teacher = make_trainer(
        teacher_model=None,
        train_dataset=[chat("Q", "a")],
        max_steps=30,
        uld_crossentropy_weight=1.0,
        uld_distillation_weight=0,
    )
    teacher.train()
    trainer = make_trainer(
        teacher_model=teacher.model,
        processing_class=base,
        train_dataset=[chat("Q", "a")],
        max_steps=60,
        beta=0.0,
    )
    trainer.train()
    generated = trainer.model.eval().generate(trainer.data_collator([chat("Q")])["prompts"], max_new_tokens=5)
    assert base.decode(generated[0]).endswith("Assistant:\na<|eos|>")


def test_rows_fit_a_model_with_few_positions(make_trainer):
    short = {"model": tiny_model("bytes", "gpt2", n_positions=32), "processing_class": tokenizer("bytes")}
    trainer = make_trainer(Recording, lmbda=0.5, max_steps=6, **short)
    trainer.train()
    assert max(batch["input_ids"].shape[1] for batch in trainer.batches) == 32
    with pytest.raises(ValueError, match="in 32 positions"):
        make_trainer(lmbda=0.5, max_completion_length=32, **short)


def test_a_student_that_is_loaded_in_bfloat16_trains_in_float32(make_trainer):
    assert make_trainer(model_init_kwargs={"dtype": "bfloat16"}).model.dtype == torch.float32


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_checkpointing_and_bf16_change_little_but_are_on(make_trainer):
    def step(**settings):
        trainer = make_trainer(uld_crossentropy_weight=1.0, **ONE_SGD_STEP, **settings)
        before = weights(trainer.model)
        trainer.train()
        assert trainer.model.is_gradient_checkpointing == settings.get("gradient_checkpointing", True)
        return weights(trainer.model) - before

    exact = step()
    torch.testing.assert_close(step(gradient_checkpointing=False), exact)
    assert 1e-4 < (step(bf16=True) - exact).norm() / exact.norm() < 0.2


def test_without_a_teacher_a_frozen_copy_teaches(make_trainer):
    trainer = make_trainer(
        teacher_model=None,
        model=tiny_model("bytes", "gpt2"),
        processing_class=tokenizer("bytes"),
        uld_crossentropy_weight=1e-9,
    )
    before = weights(trainer.teacher_model)
    trainer.train()
    assert losses(trainer)[0] == pytest.approx(0, abs=1e-5)
    assert torch.equal(weights(trainer.teacher_model), before)
    assert not torch.equal(weights(trainer.model), before)


def test_a_collator_subclass_and_its_fields_reach_the_loss(make_trainer):
    class Scored(GOLDCollator):
        def torch_call(self, rows):
            batch = super().torch_call([chat(str(row["number"])) for row in rows])
            return {**batch, "number": torch.tensor([row["number"] for row in rows])}

    collator, rows = (
        Scored(aligner("bytes", "pieces"), max_completion_length=8),
        Dataset.from_dict({"number": range(4)}),
    )
    trainer = make_trainer(
        Recording, data_collator=collator, train_dataset=rows, lmbda=1.0, dataset_num_proc=2
    )
    trainer.train()
    numbers = torch.cat([batch["number"] for batch in trainer.batches]).tolist()
    assert sorted(numbers) == [0, 1, 2, 3]
    for number, sample in zip(numbers, trainer.samples(), strict=True):
        assert f"user\n{number}<" in tokenizer("bytes").decode(sample.context)


@pytest.mark.parametrize("lmbda", [0.0, 1.0])
def test_an_ordinary_collator_adds_fields_beside_their_rows(make_trainer, lmbda):
    class Scored(DataCollatorWithPadding):
        def __call__(self, features):
            assert features[0].keys() == {"input_ids", "attention_mask", "label_text"}
            scores = [float(feature.pop("label_text")) for feature in features]
            return {**super().__call__(features), "score": torch.tensor(scores)}

    padder = copy.deepcopy(tokenizer("bytes"))
    padder.pad_token, padder.padding_side = "<|eos|>", "left"
    rows = [{"question": "7" * n, "answer": "A", "label_text": str(n)} for n in range(1, 5)]
    trainer = make_trainer(Recording, data_collator=Scored(padder), train_dataset=rows, lmbda=lmbda)
    trainer.train()
    scores = torch.cat([batch["score"] for batch in trainer.batches]).tolist()
    assert [padder.decode(sample.context).count("7") for sample in trainer.samples()] == scores
    plain = make_trainer(train_dataset=rows, lmbda=lmbda)
    plain.train()
    assert losses(trainer) == losses(plain)


def test_a_collator_that_changes_the_students_tokens_is_refused(make_trainer):
    trainer = make_trainer(data_collator=lambda rows: {"input_ids": [row["input_ids"][:3] for row in rows]})
    with pytest.raises(ValueError, match="changed or reordered"):
        trainer.train()


@pytest.mark.parametrize("stream", [False, True])
def test_unusable_rows_are_reported_and_left_out(make_trainer, stream):
    rows = [UNEQUAL[0], {"messages": []}, UNEQUAL[1], {"messages": UNEQUAL[0]["messages"][1:]}, *UNEQUAL[2:]]
    data = Dataset.from_list(rows).to_iterable_dataset() if stream else rows
    options = {"max_steps": 1, "per_device_train_batch_size": 1, "gradient_accumulation_steps": 4}

    def run():
        trainer = make_trainer(
            Recording, train_dataset=data, eval_dataset={"a": rows, "b": UNEQUAL}, **options
        )
        trainer.train()
        return trainer, trainer.evaluate()

    with pytest.warns(UserWarning, match=r"train_dataset\[3\].*a turn before"):
        trainer, results = run()
    assert sorted(batch["row_number"].item() for batch in trainer.batches) == [0, 2, 4, 5]
    assert results["eval_a_loss"] == pytest.approx(results["eval_b_loss"])


def test_tokenizer_options_reach_the_saved_student(make_trainer, tmp_path):
    (tmp_path / "chat.jinja").write_text("{% for m in messages %}{{ m.content }}<|turn|>{% endfor %}")
    trainer = make_trainer(
        chat_template_path=str(tmp_path / "chat.jinja"), eos_token="<|end|>", pad_token="<|eos|>"
    )
    trainer.save_model()
    saved = AutoTokenizer.from_pretrained(tmp_path / "run")
    assert saved.apply_chat_template(chat("Q", "A")["messages"], tokenize=False) == "Q<|turn|>A<|turn|>"
    assert (saved.eos_token, saved.pad_token) == ("<|end|>", "<|eos|>")
    assert 1 in AutoModelForCausalLM.from_pretrained(tmp_path / "run").generation_config.eos_token_id


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (
            {"train_dataset": [*UNEQUAL, PROMPTS[0]], "seq_kd": False},
            ValueError,
            r"train_dataset\[4\]: the row has no completion",
        ),
        ({"eval_dataset": [{"ask": "Q"}]}, ValueError, r"eval_dataset\[0\]: a row needs"),
        (
            {"train_dataset": [chat("Q", ""), {**chat("Q", "A"), "weight": 0}], "defaults": "trl"},
            ValueError,
            "nothing to learn",
        ),
        (
            {"train_dataset": [*UNEQUAL, {**chat("Q", "A"), "images": ["a.png"]}]},
            ValueError,
            r"\[4\].*'a.png' cannot be read",
        ),
        ({"fsdp": True}, ValueError, "FSDP|fsdp"),
        ({"train_dataset": []}, ValueError, "no rows"),
        ({"train_dataset": Dataset.from_list(UNEQUAL).to_pandas()}, TypeError, "is a DataFrame"),
        ({"train_dataset": {"train": UNEQUAL}}, TypeError, "pick one of its splits"),
        ({"train_dataset": [{"text": "T"}], "assistant_only_loss": True}, ValueError, "needs conversations"),
        ({"objective": "jsd"}, ValueError, "different bytes"),
        ({"data_collator": 3}, TypeError, "must be callable"),
        (
            {"model": tiny_model("bytes").requires_grad_(False), "processing_class": tokenizer("bytes")},
            ValueError,
            "no trainable",
        ),
        ({"model": None}, ValueError, "needs a student"),
        ({"teacher_model_name_or_path": "other"}, ValueError, "but teacher_model_name_or_path is 'other'"),
        ({"teacher_model": tiny_model("pieces")}, ValueError, "set teacher_tokenizer_name_or_path"),
        (
            {"model": tiny_model("bytes"), "model_init_kwargs": {"dtype": "auto"}},
            ValueError,
            "not loaded from",
        ),
        ({"processing_class": tokenizer("pieces")}, ValueError, "is not the tokenizer of the student"),
        ({"model": tiny_model("bytes"), "processing_class": tokenizer("pieces")}, ValueError, "only 710 ids"),
        ({"eos_token": "<|none|>"}, ValueError, "is not a token"),
    ],
)
def test_mistakes_are_explained(make_trainer, arguments, error, message):
    with pytest.raises(error, match=message):
        make_trainer(**arguments)


class TestTRLPrograms:
    """The two usual ways to call TRL's trainer, over real tokenizers."""

    @pytest.fixture
    def names(self, tmp_path):
        return save_model(tmp_path / "s", "pythia", kind="gpt_neox"), save_model(tmp_path / "t", "smollm2")

    def check(self, trainer, folder):
        trainer.train()
        trainer.save_model(folder)
        tokens, model = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
        prompt = tokens.apply_chat_template(
            chat("Hi")["messages"], add_generation_prompt=True, return_tensors="pt"
        )
        assert tokens.decode(model.generate(**prompt, max_new_tokens=2)[0]).startswith(
            "User:\nHi\n\nAssistant:\n"
        )
        assert 0 < trainer.state.log_history[-1]["train_loss"] < math.inf
        assert weights(model).isfinite().all()

    def test_models_as_names(self, names, tmp_path):
        args = GOLDConfig(
            output_dir=str(tmp_path),
            use_uld_loss=True,
            teacher_tokenizer_name_or_path=names[1],
            max_completion_length=8,
        )
        rows = Dataset.from_json(str(ROOT / "examples/demo/data/test.jsonl")).select(range(4))
        self.check(
            GOLDTrainer(model=names[0], teacher_model=names[1], args=args, train_dataset=rows), tmp_path
        )

    def test_models_as_objects(self, names, tmp_path, caplog):
        args = GOLDConfig(
            output_dir=str(tmp_path),
            per_device_train_batch_size=1,
            teacher_model_name_or_path=names[1],
            use_uld_loss=True,
            uld_use_hybrid_loss=True,
            max_completion_length=8,
        )
        trainer = GOLDTrainer(
            model=AutoModelForCausalLM.from_pretrained(names[0], dtype="float16"),
            teacher_model=tiny_model("smollm2").bfloat16(),
            args=args,
            processing_class=AutoTokenizer.from_pretrained(names[0]),
            train_dataset=Dataset.from_list(UNEQUAL[:2]),
            callbacks=[TrainerCallback()],
        )
        assert "float16 weights would overflow" in caplog.text
        self.check(trainer, tmp_path)
