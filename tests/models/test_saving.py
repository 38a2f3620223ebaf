"""Every saved folder answers chat messages in plain transformers."""

import copy
import json
import shutil

import pytest
import torch
from peft import LoraConfig, PromptTuningConfig
from transformers import AutoModelForCausalLM, pipeline

from gold import Aligner, save_student
from gold.cli import main
from gold.data.tensors import IGNORE_INDEX
from gold.generation.base import as_greedy
from gold.generation.local import generate
from gold.tokens.vocabulary import load_tokenizer
from support import chat, tiny_model, tokenizer

pytestmark = pytest.mark.slow
QUESTIONS = ["Why?", "How many of the 204 zebras ran?"]


def make_base(folder, shard="1GB", **settings):
    """With no template and no pad token, as distilgpt2."""
    tiny_model("bytes", **settings).save_pretrained(folder, max_shard_size=shard)
    tokens = copy.deepcopy(tokenizer("bytes"))
    tokens.chat_template = None
    tokens.save_pretrained(folder)
    return str(folder)


def assert_answers_as_trained(trainer, folder, rows):
    labels = generate(trainer.model, trainer.data_collator(rows), as_greedy(trainer.generation_config))[2]
    expected = [
        trainer.processing_class.decode(row[row != IGNORE_INDEX], skip_special_tokens=True) for row in labels
    ]
    served = pipeline("text-generation", str(folder))
    chats, options = [chat(text)["messages"] for text in QUESTIONS], {"max_new_tokens": 8, "do_sample": False}
    for results in (served(chats, batch_size=2, **options), [served(each, **options) for each in chats]):
        assert [result[0]["generated_text"][-1]["content"] for result in results] == expected
    assert served.model.generation_config.use_cache


def lora(*modules, **settings):
    return LoraConfig(
        task_type="CAUSAL_LM", target_modules=list(modules), init_lora_weights=False, **settings
    )


@pytest.mark.parametrize(
    ("adapter", "base"),
    [
        (None, {}),
        (lora("q_proj"), {}),
        (lora("q_proj", use_dora=True), {"shard": "50KB"}),
        (lora("lm_head"), {"tie_word_embeddings": True}),
    ],
    ids=["full", "lora", "dora on shards", "tied head"],
)
def test_a_student_and_its_export_answer_as_it_was_trained(make_trainer, tmp_path, adapter, base):
    trainer = make_trainer(model=make_base(tmp_path / "base", **base), peft_config=copy.deepcopy(adapter))
    trainer.train()
    trainer.save_model()
    assert trainer.processing_class.pad_token is None
    shutil.rmtree(tmp_path / "base")
    assert main(f"export --model {tmp_path}/run --output_dir {tmp_path}/plain".split()) == 0
    assert main(f"export --model {tmp_path}/run --output_dir {tmp_path}/plain".split()) == 1
    for folder in (shutil.move(tmp_path / "run", tmp_path / "moved"), tmp_path / "plain"):
        assert_answers_as_trained(trainer, folder, list(map(chat, QUESTIONS)))
        assert json.loads((folder / "config.json").read_text())["use_cache"]
        card = (folder / "README.md").read_text()
        assert "Distilled from `teacher" in card
        assert "More Information Needed" not in card
        assert str(tmp_path) not in card
    assert not list(tmp_path.glob("plain/adapter*")) + list(tmp_path.glob("plain/_base"))


def test_an_adapter_whose_base_is_ready_stays_alone(make_trainer, tmp_path):
    tokens = copy.deepcopy(tokenizer("pieces"))
    tokens.pad_token = "<unk>"
    tokens.save_pretrained(tmp_path / "base")
    tiny_model("pieces").save_pretrained(tmp_path / "base")
    make_trainer(model=str(tmp_path / "base"), peft_config=lora("q_proj")).save_model()
    assert not list(tmp_path.glob("run/config.json")) + list(tmp_path.glob("run/_base"))


def test_a_student_of_raw_prompts_is_given_messages_raw(make_trainer, tmp_path):
    rows = [{"prompt": text, "completion": " Yes"} for text in QUESTIONS]
    trainer = make_trainer(model=make_base(tmp_path / "base"), train_dataset=rows, chat_prompts=False)
    trainer.save_model()
    assert_answers_as_trained(trainer, tmp_path / "run", rows)
    assert load_tokenizer(tmp_path / "run").chat_template is None


def test_a_custom_loop_saves_its_template(make_trainer, teacher, tmp_path):
    base = make_base(tmp_path / "base")
    save_student(AutoModelForCausalLM.from_pretrained(base), Aligner(base, teacher), tmp_path / "own")
    assert_answers_as_trained(make_trainer(model=base), tmp_path / "own", list(map(chat, QUESTIONS)))


def test_export_takes_a_dtype_and_refuses_what_has_no_weights(make_trainer, student, tmp_path, capsys):
    assert main(f"export --model {student} --output_dir {tmp_path}/half --dtype bfloat16".split()) == 0
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "half").dtype == torch.bfloat16
    make_trainer(peft_config=PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)).save_model()
    assert main(f"export --model {tmp_path}/run --output_dir {tmp_path}/plain".split()) == 1
    assert "PROMPT_TUNING adapter changes no weights" in capsys.readouterr().err


def test_an_export_has_the_name_that_llama_cpp_reads(tmp_path):
    base = make_base(tmp_path / "base", kind="gpt_neox", rotary_pct=0.5)
    assert main(f"export --model {base} --output_dir {tmp_path}/plain".split()) == 0
    assert json.loads((tmp_path / "plain/config.json").read_text())["rotary_pct"] == 0.5
    assert (
        AutoModelForCausalLM.from_pretrained(tmp_path / "plain").config.rope_parameters[
            "partial_rotary_factor"
        ]
        == 0.5
    )


@pytest.mark.parametrize("adapter", [None, LoraConfig(task_type="CAUSAL_LM")])
def test_whoever_may_read_the_tokenizer_may_read_the_weights(make_trainer, tmp_path, teacher, adapter):
    trainer = make_trainer(peft_config=adapter)
    trainer.save_model(tmp_path / "trained")
    save_student(trainer.model, Aligner(trainer.processing_class, teacher), tmp_path / "saved")
    assert main(["export", f"--model={tmp_path}/trained", f"--output_dir={tmp_path}/exported"]) == 0
    for folder in ("trained", "saved", "exported"):
        (weights,) = (tmp_path / folder).glob("*.safetensors")
        assert weights.stat().st_mode == (tmp_path / folder / "tokenizer_config.json").stat().st_mode
