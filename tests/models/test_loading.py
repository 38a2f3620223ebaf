"""Folders that hold something other than a plain causal model."""

import json

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from gold.cli import main
from shrinking import shrunk_model
from support import demo_rows, losses, tiny_model, tokenizer, weights

pytestmark = pytest.mark.slow


def checks(student, teacher, folder):
    (folder / "rows.jsonl").write_text(json.dumps(demo_rows()[0]))
    models = [f"--model_name_or_path={student}", f"--teacher_model_name_or_path={teacher}"]
    return (
        main(["check", *models, f"--dataset_name={folder / 'rows.jsonl'}", f"--output_dir={folder / 'run'}"])
        == 0
    )


@pytest.mark.parametrize("kind", ["mistral3", "llava", "gemma3"])
@pytest.mark.parametrize("role", ["model", "teacher_model"])
def test_a_multimodal_folder_is_the_model_that_it_holds(make_trainer, tmp_path, kind, role):
    model, folder = shrunk_model(kind, image_size=56, mm_tokens_per_image=1), tmp_path / kind
    model.save_pretrained(folder)
    tokenizer("bytes").save_pretrained(folder)
    tokens = (
        {"processing_class": tokenizer("bytes")}
        if role == "model"
        else {"teacher_tokenizer_name_or_path": str(folder)}
    )
    trainers = []
    for given in (str(folder), model):
        trainers.append(make_trainer(**{role: given}, **tokens, lmbda=0.5, max_steps=3))
        trainers[-1].train()
    assert losses(trainers[0]) == pytest.approx(losses(trainers[1]))
    assert checks(folder, folder, tmp_path)
    trainers[0].save_model()
    flags = [
        f"--dataset_name={tmp_path}/rows.jsonl",
        f"--output_dir={tmp_path}/eval",
        "--max_completion_length=2",
    ]
    assert main(["eval", f"--model={tmp_path}/run", *flags]) == 0


@pytest.mark.parametrize(
    "settings",
    [
        {"modules_to_save": ["embed_tokens", "lm_head"]},
        {"target_modules": ["embed_tokens", "lm_head", "v_proj"]},
        {"trainable_token_indices": [720, 721]},
        {},
    ],
    ids=["saved", "adapted", "trainable tokens", "frozen"],
)
@pytest.mark.parametrize("is_tied", [False, True])
def test_an_adapter_with_added_tokens_loads(make_trainer, tmp_path, settings, is_tied):
    base, folder = tmp_path / "base", tmp_path / "adapter"
    tiny_model("bytes", padding=0, tie_word_embeddings=is_tied).save_pretrained(base)
    tokenizer("bytes").save_pretrained(base)
    model, tokens = AutoModelForCausalLM.from_pretrained(base), AutoTokenizer.from_pretrained(base)
    tokens.add_tokens([f"<new{number}>" for number in range(24)])
    model.resize_token_embeddings(len(tokens))
    model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, **settings))
    model.save_pretrained(folder)
    tokens.save_pretrained(folder)
    trainer, ids = (
        make_trainer(model=str(folder), teacher_model=str(folder)),
        torch.tensor([[5, 720, 721, 6]]),
    )
    for loaded in (trainer.model, trainer.teacher_model):
        torch.testing.assert_close(loaded.eval()(ids).logits, model.eval()(ids).logits)
    assert checks(folder, folder, tmp_path)
    unbroken, again = (make_trainer(model=str(folder), save_strategy="steps", save_steps=1) for _ in range(2))
    unbroken.train()
    again.train(str(tmp_path / "run/checkpoint-1"))
    assert torch.equal(weights(again.model), weights(unbroken.model))
