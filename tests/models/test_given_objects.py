"""A model, a tokenizer or a configuration that the user passes in is checked, and stays theirs."""

import copy
import json

import pytest
import torch
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoProcessor, AutoTokenizer
from transformers.models.auto import tokenization_auto as auto
from vision_models import picture, save_vision_model

from gold import Aligner
from support import HUB, save_model, tiny_model, tokenizer

pytestmark = pytest.mark.slow


def state_of(model):
    weights = {name: (weight.requires_grad, weight.dtype) for name, weight in model.named_parameters()}
    modules = [(part.training, getattr(part, "p", None), sorted(vars(part))) for part in model.modules()]
    return weights, modules, model.config.to_dict(), [weight.tolist() for weight in model.parameters()]


def test_a_teacher_stays_as_it_was(make_trainer, tmp_path):
    teacher = AutoModelForCausalLM.from_pretrained(save_model(tmp_path / "t", "pieces", kind="gpt2")).train()
    before = state_of(teacher)
    trainer = make_trainer(teacher_model=teacher, bf16=True, seq_kd=True)
    trainer.train()
    assert state_of(teacher) == before
    assert not trainer.teacher_model.training


def test_a_teacher_is_not_held_twice(make_trainer, teacher):
    given = AutoModelForCausalLM.from_pretrained(teacher)
    pairs = zip(make_trainer(teacher_model=given).teacher_model.parameters(), given.parameters(), strict=True)
    assert all(ours.data_ptr() == theirs.data_ptr() for ours, theirs in pairs)


@pytest.mark.parametrize("kind", [None, "base", "ema"])
def test_an_adapters_base_and_configuration_stay_as_they_were(make_trainer, student, kind):
    base, adapter = AutoModelForCausalLM.from_pretrained(student), LoraConfig(target_modules="all-linear")
    weights, settings = {weight: weight.clone() for weight in base.parameters()}, copy.deepcopy(adapter)
    teacher = {"teacher_model": None, "teacher_model_kind": kind, "teacher_system_prompt": "Be brief."}
    make_trainer(model=base, peft_config=adapter, bf16=True, **(teacher if kind else {})).train()
    assert all(weight.dtype == old.dtype and torch.equal(weight, old) for weight, old in weights.items())
    assert adapter == settings


def test_a_tokenizer_stays_as_it_was(make_trainer):
    given = copy.deepcopy(tokenizer("bytes"))
    given.chat_template = None
    trainer = make_trainer(processing_class=given, eos_token="<|end|>", pad_token="<|turn|>")
    trainer.train()
    assert (given.chat_template, given.eos_token, given.pad_token) == (None, "<|eos|>", None)
    assert trainer.processing_class.eos_token == "<|end|>"


def test_a_processor_stays_as_it_was(make_trainer, tmp_path):
    folder = save_vision_model(tmp_path, "llava")
    given = AutoProcessor.from_pretrained(folder)
    tokens, given.tokenizer.chat_template = given.tokenizer, None
    rows = [{"prompt": "What?", "completion": "Red.", "image": picture("red")}] * 2
    teacher = save_vision_model(tmp_path, "gemma3")
    make_trainer(model=folder, teacher_model=teacher, processing_class=given, train_dataset=rows).train()
    assert Aligner(given, given).student.tokenizer.chat_template == given.chat_template
    assert given.tokenizer is tokens
    assert tokens.chat_template is None


@pytest.mark.parametrize("is_object", [False, True])
def test_another_models_tokenizer_is_refused(make_trainer, student, teacher, is_object):
    model = AutoModelForCausalLM.from_pretrained(teacher) if is_object else teacher
    with pytest.raises(ValueError, match=r"processing_class is not the tokenizer.*To change a model's tok"):
        make_trainer(model=model, processing_class=tokenizer("bytes"))
    with pytest.raises(ValueError, match="is not the tokenizer of the teacher"):
        make_trainer(teacher_model=model, teacher_tokenizer_name_or_path=student)


def test_a_tokenizer_with_added_tokens_is_the_models_own(make_trainer, student):
    given = AutoTokenizer.from_pretrained(student)
    given.add_tokens(["<new>"])
    assert "<new>" in make_trainer(processing_class=given).processing_class.get_vocab()


@pytest.mark.filterwarnings("error:the teacher has no name")
def test_a_nameless_teacher_must_read_the_students_tokens(make_trainer):
    teacher = AutoModelForCausalLM.from_pretrained(HUB["pythia"], dtype=torch.float32)
    teacher.config.name_or_path = ""

    def make(name):
        student = tiny_model(name, padding=teacher.config.vocab_size - len(tokenizer(name)))
        return make_trainer(model=student, teacher_model=teacher, processing_class=tokenizer(name))

    make("pythia")
    with pytest.raises(
        ValueError, match="no better than shuffled tokens: set teacher_tokenizer_name_or_path"
    ):
        make("gpt2")


def test_a_mistral_folder_gets_the_tokenizer_with_a_template(make_trainer, tmp_path, monkeypatch):
    class MistralCommonBackend:
        """What transformers prefers for a folder with tekken.json, where mistral-common is installed."""

        @classmethod
        def from_pretrained(cls, *_, **__):
            return cls()

    folder = save_model(tmp_path / "mistral", "bytes", kind="mistral")
    (tmp_path / "mistral/tekken.json").write_text(json.dumps({"vocab": []}))

    monkeypatch.setattr(
        "transformers.integrations.mistral.tokenizer.is_mistral_common_available", lambda: True
    )
    monkeypatch.setitem(auto.TOKENIZER_MAPPING_NAMES, "mistral", "MistralCommonBackend")
    monkeypatch.setitem(auto.REGISTERED_TOKENIZER_CLASSES, "MistralCommonBackend", MistralCommonBackend)
    assert isinstance(AutoTokenizer.from_pretrained(folder), MistralCommonBackend)
    trainer = make_trainer(model=folder, teacher_model=folder)
    assert trainer.processing_class.chat_template == tokenizer("bytes").chat_template
