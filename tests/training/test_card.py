"""A saved student is asked, by its card's example, as the run asked it."""

import re
from pathlib import Path

import pytest
from peft import LoraConfig
from transformers import AutoModelForCausalLM, GenerationConfig
from vision_models import save_vision_model

from gold.cli import main
from support import chat, tokenizer


def call_on_card(trainer):
    """The exported student's card must have the same."""
    trainer.save_model()
    folder = Path(trainer.args.output_dir)
    assert main(["export", f"--model={folder}", f"--output_dir={folder}-plain"]) == 0
    own, exported = (
        re.search(r"^ask\((.*)\)$", Path(each, "README.md").read_text(), re.MULTILINE)[1]
        for each in (folder, f"{folder}-plain")
    )
    assert own == exported
    return own


def test_a_student_of_chats_is_asked_in_a_chat(make_trainer):
    expected = '[{"role": "user", "content": "Hello"}], max_new_tokens=128, do_sample=False'
    assert call_on_card(make_trainer()) == expected


def test_a_student_of_raw_prompts_is_asked_without_its_template(make_trainer):
    trainer = make_trainer(train_dataset=[{"prompt": "def f(", "completion": "):"}], chat_prompts=False)
    assert call_on_card(trainer).startswith('"Hello",')


def test_the_rows_decide_how_a_student_is_asked(make_trainer):
    assert call_on_card(make_trainer(train_dataset=[chat("Is it?", "No.")], chat_prompts=False)).startswith(
        "["
    )


def test_a_student_of_documents_is_asked_without_its_template(make_trainer):
    assert call_on_card(make_trainer(train_dataset=[{"text": "It rained."}])).startswith('"Hello",')


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_an_export_keeps_the_scores_unless_it_rounds(make_trainer, dtype):
    trainer = make_trainer(dataset_test_size=2)
    trainer.save_model()
    trainer.write_report()
    folder = Path(trainer.args.output_dir)
    assert main(["export", f"--model={folder}", f"--output_dir={folder}-plain", f"--dtype={dtype}"]) == 0
    own, exported = (
        Path(each, "README.md").read_text().partition("## Held-out scores")[2]
        for each in (folder, f"{folder}-plain")
    )
    assert "bits_per_byte" in own
    assert exported == (own if dtype == "float32" else "")


def test_an_export_keeps_the_users_edits_and_no_word_of_the_adapter(make_trainer):
    trainer = make_trainer(peft_config=LoraConfig(task_type="CAUSAL_LM"))
    trainer.save_model()
    folder = Path(trainer.args.output_dir)
    card = (folder / "README.md").read_text().replace("---\n", "---\nlicense: mit\n", 1)
    (folder / "README.md").write_text(
        f"{card}\nFor invoices only.\n".replace("Distillation", "How"), "utf-8-sig"
    )
    assert main(["export", f"--model={folder}", f"--output_dir={folder}-plain"]) == 0
    exported = Path(f"{folder}-plain/README.md").read_text()
    assert all(text in exported for text in ("license: mit", "For invoices only.", "name: transformers"))
    assert all(text in card and text not in exported for text in ("is an adapter", "peft", "tokenizer="))


def test_an_export_does_not_copy_a_blank_form_and_names_a_broken_card(make_trainer, capsys):
    trainer = make_trainer(peft_config=LoraConfig(task_type="CAUSAL_LM"))
    trainer.save_model()
    trainer.create_model_card()
    folder = Path(trainer.args.output_dir)
    assert main(["export", f"--model={folder}", f"--output_dir={folder}-plain"]) == 0
    exported = Path(f"{folder}-plain/README.md").read_text()
    assert "pipeline_tag" in exported
    assert not re.search("adapter|lora|automatically", exported)
    (folder / "README.md").write_text("---\nname: Tiny: a student\n---\n")
    assert main(["export", f"--model={folder}", f"--output_dir={folder}-other"]) == 1
    assert "README.md is not YAML" in capsys.readouterr().err


def test_a_template_that_takes_only_parts_gets_them(make_trainer, tmp_path):
    trainer = make_trainer(model=save_vision_model(tmp_path, "llava"), train_dataset=[chat("Is it?", "No.")])
    assert '"content": [{"type": "text", "text": "Hello"}]' in call_on_card(trainer)


def test_the_bases_penalties_and_beams_are_turned_off(make_trainer, student):
    model = AutoModelForCausalLM.from_pretrained(student)
    model.generation_config.update(repetition_penalty=1.1, no_repeat_ngram_size=2, num_beams=2)
    trainer = make_trainer(model=model, processing_class=tokenizer("bytes"))
    assert call_on_card(trainer).endswith("repetition_penalty=1.0, no_repeat_ngram_size=0, num_beams=1")


@pytest.mark.parametrize("peft_config", [None, LoraConfig(task_type="CAUSAL_LM")])
def test_a_checkpoint_stops_where_the_student_does(make_trainer, peft_config):
    trainer = make_trainer(peft_config=peft_config, save_strategy="steps", save_steps=2)
    trainer.train()
    saved = GenerationConfig.from_pretrained(Path(trainer.args.output_dir, "checkpoint-2"))
    assert saved.eos_token_id == trainer.model.generation_config.eos_token_id
