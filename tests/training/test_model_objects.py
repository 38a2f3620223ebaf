"""Models and rows that a notebook passes as objects, changes, and hands from one trainer to the next."""

import copy

import pytest
import torch
from peft import AdaptionPromptConfig, LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from gold import DistillationLoss
from gold.cli import main
from support import chat, demo_rows, save_model, tiny_model, tokenizer, weights
from training.test_varied_prompts import taught

pytestmark = pytest.mark.slow
LORA = LoraConfig(r=2, target_modules=["q_proj", "v_proj"])
SFT = {"objective": "sft", "uld_crossentropy_weight": None, "lmbda": None, "teacher_model": None}
LABELS = [f"<label{number}>" for number in range(5)]


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder)


def with_labels(folder):
    """Returns the model and the tokenizer in `folder`, with more new tokens than its padding holds."""
    model, own = load(folder), AutoTokenizer.from_pretrained(folder)
    own.add_tokens([*LABELS, *(f"<more{number}>" for number in range(8))])
    if len(own) % 8 == 0:
        own.add_tokens(["<odd>"])
    model.resize_token_embeddings(len(own), mean_resizing=False)
    return model, own


def test_an_unloaded_adapter_is_not_saved_over_the_trained_one(make_trainer, tmp_path):
    trainer = make_trainer(peft_config=LORA)
    trainer.train()
    trainer.save_model()
    saved = tmp_path / "run" / "adapter_model.safetensors"
    before = saved.read_bytes()
    merged = trainer.model.merge_and_unload()
    with pytest.raises(ValueError, match="adapter has been unloaded"):
        trainer.save_model()
    assert saved.read_bytes() == before
    trainer.model = merged
    trainer.save_model(tmp_path / "merged")
    torch.testing.assert_close(weights(load(tmp_path / "merged")), weights(merged))


def test_a_trained_object_brings_its_own_tokenizer(make_trainer, student, teacher, tmp_path):
    model, own = with_labels(student)
    own.chat_template = "Task: " + own.chat_template
    make_trainer(model=model, processing_class=own, train_dataset=[chat("Which?", LABELS[1])]).train()
    next_run = {"output_dir": str(tmp_path / "next")}
    as_student = make_trainer(model=model, **next_run).processing_class
    taught = make_trainer(model=teacher, teacher_model=model, **next_run)
    for found in (as_student, taught._run.parts.teachers.specs[0].tokenizer):
        assert (found.get_vocab(), found.chat_template) == (own.get_vocab(), own.chat_template)


def test_an_object_with_new_tokens_needs_their_tokenizer(make_trainer, student, teacher):
    model, _ = with_labels(student)
    with pytest.raises(ValueError, match="Pass their tokenizer as processing_class"):
        make_trainer(model=model)
    with pytest.raises(ValueError, match="Set teacher_tokenizer_name_or_path"):
        make_trainer(model=teacher, teacher_model=model)
    model.resize_token_embeddings(pad_to_multiple_of=64, mean_resizing=False)
    assert make_trainer(model=model).train().global_step == 2


def test_an_adapter_that_has_no_layers_of_pefts_usual_kind_is_saved(make_trainer, tmp_path):
    config = AdaptionPromptConfig(adapter_len=2, adapter_layers=1, task_type="CAUSAL_LM")
    make_trainer(peft_config=config).save_model()
    assert load_file(tmp_path / "run" / "adapter_model.safetensors")


@pytest.mark.parametrize("name", [None, "teacher_model_name_or_path", "teacher_tokenizer_name_or_path"])
def test_an_adapters_base_teaches_without_the_adapter(make_trainer, student, name):
    base, settings = load(student), {"uld_crossentropy_weight": 1.0} | ({name: student} if name else {})
    trainer = make_trainer(model=get_peft_model(base, LORA), teacher_model=base, **settings)
    trainer.train()
    ids = torch.tensor([[5, 6, 7]])
    torch.testing.assert_close(trainer.teacher_model(ids).logits, load(student)(ids).logits)
    assert not torch.allclose(trainer.model(ids).logits, load(student)(ids).logits)


def test_layers_that_the_config_does_not_describe_are_refused_before_step_1(make_trainer):
    model = tiny_model("bytes", num_hidden_layers=2)
    model.model.layers = model.model.layers[:1]
    run = {"model": model, "processing_class": tokenizer("bytes")}
    with pytest.raises(
        ValueError, match=r"not trained: its config describes 2 of 'model\.layers', but it has 1"
    ):
        make_trainer(**run).train()
    model.config.num_hidden_layers = 1
    assert make_trainer(**run).train().global_step == 2


def test_resuming_does_not_overwrite_an_object_that_another_run_trained(make_trainer, student, tmp_path):
    own, other = load(student), load(student)
    make_trainer(model=own, save_strategy="steps", save_steps=1).train()
    make_trainer(model=other, output_dir=str(tmp_path / "other"), learning_rate=0.1).train()
    before = weights(other)
    with pytest.raises(ValueError, match="has other weights than when the run began"):
        make_trainer(model=other, max_steps=3).train(resume_from_checkpoint=True)
    torch.testing.assert_close(weights(other), before)
    assert make_trainer(model=own, max_steps=3).train(resume_from_checkpoint=True).global_step == 3


def test_rows_that_are_mended_in_place_are_trained_on(make_trainer):
    rows = [*copy.deepcopy(demo_rows()[:4]), {"qestion": "Why?", "answer": "So."}, chat("How?", "So.")]
    rows[-1]["messages"][0]["content"] = 7j
    with pytest.warns(UserWarning, match="2 of 6 rows"):
        trainer = make_trainer(train_dataset=rows)
    rows[-2]["question"] = rows[-2].pop("qestion")
    with pytest.warns(UserWarning, match="1 of 6 rows"):
        trainer.train()
    rows[-1]["messages"][0]["content"] = "How?"
    trainer.train()
    assert len(trainer._run.parts.training.usable) == 6


def test_a_merged_model_does_not_go_on_with_frozen_layers(make_trainer, tmp_path):
    first = make_trainer(peft_config=LoraConfig(r=2, target_modules=["q_proj"], modules_to_save=["lm_head"]))
    first.train()
    run = {"model": first.model.merge_and_unload(), "output_dir": str(tmp_path / "next")}
    with pytest.raises(ValueError, match="left all its layers frozen"):
        make_trainer(**run)
    run["model"].requires_grad_(True)
    assert make_trainer(**run).train().global_step == 2


def test_an_adapter_whose_base_has_no_name_is_pointed_out(make_trainer):
    with pytest.warns(UserWarning, match="saved without a base to load it onto"):
        make_trainer(model=tiny_model("bytes"), processing_class=tokenizer("bytes"), peft_config=LORA)


@pytest.mark.parametrize("has_adapter", [False, True])
def test_a_compiled_student_is_saved_as_the_plain_one(make_trainer, student, tmp_path, has_adapter):
    model = get_peft_model(load(student), LORA) if has_adapter else load(student)
    with pytest.warns(UserWarning, match="without its compilation"):
        trainer = make_trainer(model=torch.compile(model, backend="eager"))
    trainer.train()
    trainer.save_model()
    ids = torch.tensor([[5, 6, 7]])
    torch.testing.assert_close(load(tmp_path / "run")(ids).logits, model.eval()(ids).logits)


def test_a_student_with_compiled_parts_is_refused(make_trainer, student):
    model = load(student)
    model.model.layers[0] = torch.compile(model.model.layers[0], backend="eager")
    with pytest.raises(ValueError, match="parts of the student are compiled"):
        make_trainer(model=model)


def test_a_teacher_with_a_compiled_forward_has_no_dropout(make_trainer, teacher):
    model = AutoModelForCausalLM.from_pretrained(teacher, attention_dropout=0.5).train()
    model.forward = torch.compile(model.forward, backend="eager")
    found, wanted = (make_trainer(teacher_model=each).evaluate(demo_rows()[:4]) for each in (model, teacher))
    assert found["eval_loss"] == pytest.approx(wanted["eval_loss"], rel=1e-5)
    assert model.training


@pytest.mark.parametrize(
    ("adapter", "fault"), [(None, "tie_word_embeddings=False"), (LORA, "changed after they were loaded")]
)
def test_a_head_that_was_tied_by_hand_is_not_lost(make_trainer, tmp_path, adapter, fault):
    model = load(save_model(tmp_path / "untied", "bytes", tie_word_embeddings=False))
    model.lm_head.weight = model.model.embed_tokens.weight
    with pytest.raises(ValueError, match=fault):
        make_trainer(model=model, peft_config=adapter).train()


def test_adapters_in_one_base_object_are_refused(make_trainer, student, teacher):
    base = load(teacher)
    first, second = (get_peft_model(base, LORA, adapter_name=name) for name in "ab")
    for teachers in ({"a": first, "b": second}, {"a": base, "b": second}):
        with pytest.raises(ValueError, match="the teacher and teacher 'a' have one object as their base"):
            make_trainer(teacher_model=teachers)
    base = load(student)
    frozen = get_peft_model(base, LORA, adapter_name="teacher").requires_grad_(False)
    trained = get_peft_model(base, LORA)
    with pytest.raises(ValueError, match="the teacher and the student have one object as their base"):
        make_trainer(model=trained, teacher_model=frozen)
    collator = make_trainer(teacher_model=student).data_collator
    with pytest.raises(ValueError, match="the teacher and the student have one object as their base"):
        DistillationLoss(collator.aligner).from_models(trained, frozen, collator(demo_rows()[:2]))


def test_the_student_cannot_be_assigned_as_its_own_teacher(make_trainer, student):
    trainer = make_trainer(teacher_model=load(student), uld_crossentropy_weight=1.0)
    with pytest.raises(ValueError, match="training the student would change the teacher"):
        trainer.teacher_model = trainer.model


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_teacher_that_was_trained_further_writes_its_answers_anew(make_trainer, teacher, tmp_path, dtype):
    model, rows = load(teacher).to(dtype), [chat("How?"), chat("Who?")]
    trainer = make_trainer(teacher_model=model, train_dataset=rows)
    before = {each.completion for each in taught(trainer)}
    make_trainer(model=model, learning_rate=0.1, output_dir=str(tmp_path / "teacher"), **SFT).train()
    anew = make_trainer(teacher_model=model, train_dataset=rows, output_dir=str(tmp_path / "anew"))
    wanted = {each.completion for each in taught(anew)}
    trainer.train()
    assert wanted != before
    assert trainer._run.files.teacher_answers.ids == anew._run.files.teacher_answers.ids


def test_the_report_tells_what_a_teacher_object_was_trained_on(make_trainer, teacher, tmp_path):
    model, rows = load(teacher), demo_rows()[:8]
    make_trainer(model=model, train_dataset=rows, output_dir=str(tmp_path / "teacher"), **SFT).train()
    trainer = make_trainer(teacher_model=model, train_dataset=rows[:4], eval_dataset=rows[4:])
    assert any("trained on 4 of these rows" in each for each in trainer.write_report().comparison.caveats)


@pytest.mark.parametrize(
    "settings",
    [
        {"modules_to_save": ["lm_head"]},
        {"target_modules": ["lm_head"]},
        {"trainable_token_indices": [5, 6, 260]},
    ],
)
def test_an_adapter_on_a_head_that_was_untied_is_exported(make_trainer, tmp_path, settings):
    folder = save_model(tmp_path / "tied", "bytes", tie_word_embeddings=True)
    model = AutoModelForCausalLM.from_pretrained(folder, tie_word_embeddings=False)
    config = LoraConfig(**{"r": 2, "target_modules": ["q_proj"]} | settings)
    with pytest.raises(ValueError, match="changed after they were loaded"):
        make_trainer(model=model, peft_config=config)
    model.lm_head.weight.data = model.model.embed_tokens.weight.data.clone()
    trainer = make_trainer(model=model, peft_config=config)
    trainer.train()
    trainer.save_model()
    assert main(["export", "--model", str(tmp_path / "run"), "--output_dir", str(tmp_path / "merged")]) == 0
    ids = torch.tensor([[5, 6, 7]])
    found, wanted = (each(ids).logits for each in (load(tmp_path / "merged"), trainer.model.eval()))
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=1e-4)
