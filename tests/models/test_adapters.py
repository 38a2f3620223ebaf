"""An adapter is loaded whole, onto the base that it was trained on, or not at all."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants
from peft import LoraConfig, PromptEncoderConfig, PromptTuningConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText
from vision_models import save_qwen3_5

from gold.cli import main
from gold.models.loading import load_model
from support import save_model, tiny_model, tokenizer, weights

pytestmark = pytest.mark.slow
IDS = torch.tensor([[5, 300, 301, 6]])
SAVING = {"save_strategy": "steps", "save_steps": 1}


def lora(**settings):
    return LoraConfig(task_type="CAUSAL_LM", **settings)


@torch.no_grad()
def assert_same(model, other):
    first, second = (each.eval()(input_ids=IDS).logits for each in (model, other))
    torch.testing.assert_close(first, second, atol=1e-4, rtol=1e-4)


def export(source, target):
    return main(["export", f"--model={source}", f"--output_dir={target}"])


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """Gives the folder of a new commit on a branch, in a cache of the hub that is offline."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    def commit(name, branch, digit):
        root = tmp_path / "hub" / f"models--tester--{name}"
        (root / "refs").mkdir(parents=True, exist_ok=True)
        (root / "refs" / branch).write_text(digit * 40)
        return root / "snapshots" / (digit * 40)

    save_model(commit("base", "main", "a"), "bytes", seed=2)
    save_model(commit("base", "v2", "b"), "bytes", seed=3)
    return commit


@pytest.mark.parametrize("given", ["name", "object"])
def test_an_adapter_keeps_the_revision_of_its_base(make_trainer, publish, tmp_path, given):
    def make():
        student = {"model": "tester/base", "model_init_kwargs": {"revision": "v2"}}
        if given == "object":
            student = {"model": AutoModelForCausalLM.from_pretrained("tester/base", revision="v2")}
        return make_trainer(**student, peft_config=lora(), **SAVING)

    make().train()
    trainer = make()
    trainer.train(str(tmp_path / "run/checkpoint-1"))
    trainer.save_model()
    save_model(publish("base", "v2", "c"), "bytes", seed=4)
    for number, folder in enumerate([tmp_path / "run", tmp_path / "run/checkpoint-2"]):
        assert export(folder, tmp_path / f"plain{number}") == 0
        assert_same(AutoModelForCausalLM.from_pretrained(tmp_path / f"plain{number}"), trainer.model)
        later = make_trainer(model=str(folder), teacher_model=str(folder), output_dir=str(tmp_path / "later"))
        assert_same(later.model, trainer.model)
        assert_same(later.teacher_model, trainer.model)
    assert_same(AutoModelForCausalLM.from_pretrained(tmp_path / "run"), trainer.model)


def test_an_adapter_with_no_revision_takes_that_of_its_record(make_trainer, publish, tmp_path):
    student = {"model": "tester/base", "model_init_kwargs": {"revision": "v2"}}
    trainer = make_trainer(**student, peft_config=lora(), **SAVING)
    trainer.train()
    path = tmp_path / "run/checkpoint-2/adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"revision": None}))
    assert_same(load_model(path.parent, "model", {}), trainer.model)


def test_an_adapter_on_the_hub_is_a_student_as_from_a_folder(make_trainer, publish, tmp_path):
    base = AutoModelForCausalLM.from_pretrained("tester/base", revision="v2")
    adapter = get_peft_model(base, lora(init_lora_weights=False), revision="v2")
    adapter.save_pretrained(folder := publish("adapter", "best", "d"))
    from_hub = make_trainer(model="tester/adapter", model_init_kwargs={"revision": "best"})
    assert_same(from_hub.model, adapter)
    from_folder = make_trainer(model=str(folder))
    for trainer in (from_hub, from_folder):
        trainer.train()
    assert torch.equal(weights(from_hub.model), weights(from_folder.model))
    from_hub.save_model()
    assert export(tmp_path / "run", tmp_path / "plain") == 0


@pytest.mark.parametrize("changed", ["model.layers.0.mlp.up_proj.weight", "model.embed_tokens.weight"])
@pytest.mark.parametrize(
    "loading",
    [
        {},
        {"dtype": "float16"},
        {"quantization_config": {"load_in_4bit": True, "quant_method": "bitsandbytes"}},
    ],
    ids=["float32", "float16", "4 bits"],
)
def test_a_base_is_known_by_its_content(make_trainer, tmp_path, capsys, changed, loading):
    base, checkpoint = save_model(tmp_path / "base", "bytes"), tmp_path / "run/checkpoint-1"
    training = {"model": base, "model_init_kwargs": loading, "peft_config": lora(), "max_steps": 1, **SAVING}
    make_trainer(**training).train()
    model = tiny_model("bytes")
    shutil.rmtree(base)
    model.save_pretrained(base, max_shard_size="50KB")
    assert export(checkpoint, tmp_path / "same") == 0
    model.get_parameter(changed).data *= 1.01
    model.save_pretrained(base, max_shard_size="50KB")
    assert export(checkpoint, tmp_path / "other") == 1
    assert "was trained on other weights" in capsys.readouterr().err
    assert not (tmp_path / "other").exists()
    tokenizer("bytes").save_pretrained(base)
    with pytest.raises(ValueError, match="differs in the base model"):
        make_trainer(**training).train(resume_from_checkpoint=True)


def test_a_record_without_the_hash_of_the_files_still_knows_its_base(make_trainer, tmp_path):
    base, checkpoint = save_model(tmp_path / "base", "bytes"), tmp_path / "run/checkpoint-1"
    make_trainer(model=base, model_init_kwargs={}, peft_config=lora(), max_steps=1, **SAVING).train()
    run = json.loads((checkpoint / "gold_run.json").read_text())
    del run["base_files"]
    (checkpoint / "gold_run.json").write_text(json.dumps(run))
    load_model(checkpoint, "model", {"dtype": torch.bfloat16})
    save_model(tmp_path / "base", "bytes", seed=1)
    with pytest.raises(ValueError, match="was trained on other weights"):
        load_model(checkpoint, "model", {})


def test_a_base_that_was_changed_in_memory_is_not_its_folder(make_trainer, student, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(student)
    model.model.layers[0].mlp.up_proj.weight.data *= 2
    model.save_pretrained(tmp_path / "changed")
    with pytest.raises(ValueError, match="weights were changed after they were loaded"):
        make_trainer(model=model, peft_config=lora())
    with pytest.warns(UserWarning, match="weights were changed after they were loaded"):
        trainer = make_trainer(model=model, peft_config=lora(), defaults="trl", **SAVING)
    trainer.train()
    path = tmp_path / "run/checkpoint-2/adapter_config.json"
    with pytest.raises(ValueError, match="was trained on other weights"):
        load_model(path.parent, "model", {})
    path.write_text(path.read_text().replace(student, str(tmp_path / "changed")))
    assert_same(load_model(path.parent, "model", {}), trainer.model)


@pytest.mark.parametrize("file", ["model.safetensors", "adapter_model.safetensors"])
@pytest.mark.parametrize("problem", ["lacks 1", "has 1 weights"])
def test_a_weight_that_does_not_load_is_an_error(student, tmp_path, file, problem):
    model = AutoModelForCausalLM.from_pretrained(student)
    (get_peft_model(model, lora()) if "adapter" in file else model).save_pretrained(tmp_path)
    saved = load_file(tmp_path / file)
    name = next(name for name in saved if "q_proj" in name)
    if problem == "lacks 1":
        del saved[name]
    else:
        saved[name.replace("layers.0", "layers.1")] = saved[name].clone()
    save_file(saved, tmp_path / file, {"format": "pt"})
    with pytest.raises(ValueError, match=f"{problem}.*q_proj"):
        load_model(tmp_path, "teacher", {})


def test_layers_that_the_options_leave_out_are_no_error(tmp_path):
    folder = save_model(tmp_path, "bytes", num_hidden_layers=2)
    assert len(load_model(folder, "student", {"num_hidden_layers": 1}).model.layers) == 1


@pytest.mark.parametrize("targets", [["q_proj", "lm_head"], "all-linear"])
@pytest.mark.parametrize("auto", [AutoModelForImageTextToText, AutoModelForCausalLM], ids=["images", "text"])
def test_a_multimodal_adapter_loads_with_and_without_images(tmp_path, auto, targets):
    base = auto.from_pretrained(save_qwen3_5(tmp_path / "base"))
    trained = get_peft_model(base, lora(target_modules=targets, init_lora_weights=False))
    trained.save_pretrained(tmp_path / "adapter")
    for use_vision in (False, True):
        assert_same(load_model(tmp_path / "adapter", "model", {}, use_vision=use_vision), trained)
    assert export(tmp_path / "adapter", tmp_path / "plain") == 0
    assert_same(AutoModelForImageTextToText.from_pretrained(tmp_path / "plain"), trained)
    assert (tmp_path / "plain/preprocessor_config.json").exists()


def test_an_adapter_with_tied_copies_of_the_embeddings_trains(make_trainer, tmp_path):
    base = save_model(tmp_path / "base", "bytes", tie_word_embeddings=True)
    adapter = lora(modules_to_save=["embed_tokens", "lm_head"], ensure_weight_tying=True)
    trainer, again = (make_trainer(model=base, peft_config=adapter, lmbda=0.5, **SAVING) for _ in range(2))
    trainer.train()
    again.train(str(tmp_path / "run/checkpoint-1"))
    assert torch.equal(weights(again.model), weights(trainer.model))
    again.save_model()
    assert export(tmp_path / "run", tmp_path / "plain") == 0
    assert_same(AutoModelForCausalLM.from_pretrained(tmp_path / "plain"), trainer.model)


def test_bitsandbytes_is_refused_for_a_model_of_fused_experts(tmp_path):
    folder = save_model(tmp_path, "bytes", kind="mixtral", intermediate_size=256)
    settings = {"load_in_4bit": True, "quant_method": "bitsandbytes"}
    with pytest.raises(ValueError, match=r"load_in_4bit cannot quantise .* fused experts, which are \d\d%"):
        load_model(folder, "student", {"quantization_config": settings})
    settings["llm_int8_skip_modules"] = ["experts", "lm_head"]
    assert load_model(folder, "student", {"quantization_config": settings}).is_quantized


def test_a_checkpoint_finds_a_relative_base_from_another_folder(make_trainer, student, tmp_path, monkeypatch):
    shutil.copytree(student, tmp_path / "base")
    monkeypatch.chdir(tmp_path)
    trainer = make_trainer(model="base", peft_config=LoraConfig(task_type="CAUSAL_LM"), save_strategy="steps")
    trainer.train()
    trainer.save_model()
    monkeypatch.chdir(tmp_path.parent)
    for name in ("run", "run/checkpoint-2"):
        assert (
            main(["export", f"--model={tmp_path / name}", f"--output_dir={tmp_path / 'out' / name[-1]}"]) == 0
        )
    whole, checkpoint = ((tmp_path / "out" / name / "model.safetensors").read_bytes() for name in "n2")
    assert whole == checkpoint


def test_a_base_with_a_relative_path_is_found_from_elsewhere(make_trainer, student, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(student, "models/own")
    make_trainer(
        model="models/own", peft_config=LoraConfig(task_type="CAUSAL_LM"), save_strategy="steps"
    ).train()
    monkeypatch.chdir(tmp_path / "run")
    assert main(["export", "--model=checkpoint-2", "--output_dir=merged"]) == 0


def test_names_of_layers_that_the_student_lacks_stop_the_run(make_trainer):
    config = LoraConfig(target_modules=["q_proj", "dense"], modules_to_save=["embed_in"])
    with pytest.raises(ValueError, match=r"no layers \['dense'\].*It has .*'o_proj'"):
        make_trainer(peft_config=config)
    with pytest.warns(UserWarning, match="the student has no layers") as caught:
        make_trainer(peft_config=config, defaults="trl")
    said = " ".join(str(each.message) for each in caught)
    assert "['dense'], which target_modules" in said
    assert "['embed_in'], which modules_to_save" in said


@pytest.mark.parametrize("use_vision", [False, True])
def test_a_multimodal_base_gets_the_text_config_that_its_adapter_was_trained_with(
    make_trainer, tmp_path, use_vision
):
    base = save_qwen3_5(tmp_path / "base")
    make_trainer(model=base, peft_config=LoraConfig()).save_model()
    path = Path(base, "config.json")
    config = json.loads(path.read_text())
    trained_with, config["text_config"]["rms_norm_eps"] = config["text_config"]["rms_norm_eps"], 0.5
    path.write_text(json.dumps(config))
    loaded = load_model(str(tmp_path / "run"), "model", {}, use_vision=use_vision)
    assert loaded.config.get_text_config().rms_norm_eps == trained_with


def test_a_student_object_does_not_get_a_second_trainers_adapter(make_trainer, student):
    model = AutoModelForCausalLM.from_pretrained(student)
    first = make_trainer(model=model, peft_config=LoraConfig(r=8))
    for config in (LoraConfig(r=4), None):
        with pytest.raises(ValueError, match="has an adapter's layers in it"):
            make_trainer(model=model, peft_config=config)
    assert first.model.active_peft_config.r == 8


def test_a_student_that_would_train_the_teachers_weights_is_refused(make_trainer, student):
    model, teacher = (AutoModelForCausalLM.from_pretrained(student) for _ in range(2))
    model.model.norm = teacher.model.norm
    with pytest.raises(ValueError, match=r"would change the teacher.*model\.norm\.weight"):
        make_trainer(model=model, teacher_model=teacher)


def _unfrozen(model):
    model.base_model.model.model.norm.requires_grad_(True)


def _changed(model):
    model.base_model.model.model.layers[0].self_attn.q_proj.base_layer.weight.data *= 2


def _renamed(model):
    model.add_adapter("new", LoraConfig())
    model.set_adapter("new")


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (_unfrozen, "trained but not saved, such as .*norm"),
        (_changed, "weights were changed after they were loaded"),
        (_renamed, r"active adapter is \['new'\]"),
        (lambda model: model.merge_adapter(), "Call unmerge_adapter"),
    ],
)
def test_an_adapter_that_would_not_come_back_as_trained_is_refused(make_trainer, student, spoil, message):
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(student), LoraConfig())
    spoil(model)
    with pytest.raises(ValueError, match=message):
        make_trainer(model=model)


@pytest.mark.parametrize("options", [{"init_lora_weights": "pissa"}, {"bias": "all"}])
def test_an_adapter_that_saves_or_repeats_its_change_to_the_base_is_taken(make_trainer, tmp_path, options):
    base = AutoModelForCausalLM.from_pretrained(save_model(tmp_path / "base", "bytes", attention_bias=True))
    trainer = make_trainer(model=get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", **options)))
    trainer.train()
    trainer.save_model()
    assert_same(load_model(tmp_path / "run", "model", {}), trainer.model)


VIRTUAL = {"task_type": "CAUSAL_LM", "num_virtual_tokens": 4}


def test_a_prompt_encoder_resumes_exactly_and_says_why_its_prompt_cannot_go_on(make_trainer, tmp_path):
    settings = {
        **SAVING,
        "peft_config": PromptEncoderConfig(**VIRTUAL, encoder_hidden_size=8),
        "max_steps": 4,
    }
    whole, resumed = make_trainer(**settings), make_trainer(**settings, output_dir=str(tmp_path / "again"))
    whole.train()
    resumed.train(str(tmp_path / "run/checkpoint-2"))
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict(), atol=0, rtol=0)
    whole.save_model()
    with pytest.raises(ValueError, match="has only the prompt that its encoder computed"):
        make_trainer(model=str(tmp_path / "run"))
    assert_same(load_model(tmp_path / "run", "model", {}), whole.model)


@pytest.mark.parametrize(
    "config",
    [PromptTuningConfig(**VIRTUAL), LoraConfig(task_type="CAUSAL_LM", layer_replication=[[0, 1], [0, 1]])],
    ids=["virtual tokens", "copied layers"],
)
def test_an_unusual_adapter_goes_on_from_its_folder(make_trainer, tmp_path, config):
    first = make_trainer(peft_config=config)
    first.train()
    first.save_model()
    second = make_trainer(model=str(tmp_path / "run"), output_dir=str(tmp_path / "again"))
    assert_same(second.model, first.model)
    second.train()
    assert not torch.equal(weights(second.model), weights(first.model))


def test_a_start_that_loading_cannot_repeat_is_refused(make_trainer):
    with pytest.raises(ValueError, match="changes the base in a way that cannot be repeated"):
        make_trainer(peft_config=lora(init_lora_weights="pissa_niter_4"))


@pytest.mark.parametrize("targets", [None, ["q_proj", "gate_proj", "up_proj", "down_proj"]])
def test_a_mixtures_experts_are_adapted_with_the_usual_settings(make_trainer, tmp_path, targets):
    experts = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 16}
    student = save_model(tmp_path / "mixture", "bytes", kind="qwen3_moe", **experts)
    trainer = make_trainer(model=student, peft_config=lora(target_modules=targets, lora_dropout=0.05))
    trainer.train()
    named = trainer.model.named_parameters()
    assert any(weight.any() for name, weight in named if "experts" in name and "lora_B" in name)


@pytest.mark.filterwarnings("error:cannot compare")
def test_adapted_experts_are_compared_with_float32(make_trainer, tmp_path):
    experts = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 16}
    mixture = tiny_model("bytes", kind="qwen3_moe", **experts).bfloat16()
    mixture.save_pretrained(student := save_model(tmp_path / "mixture", "bytes"))
    trainer = make_trainer(model=student, peft_config=lora(target_modules=None), bf16=True)
    assert trainer.train().global_step == 2


def test_an_adapter_that_peft_cannot_merge_is_a_plain_error(make_trainer, tmp_path, capsys):
    make_trainer(peft_config=lora(alora_invocation_tokens=[1])).save_model()
    assert main(["export", f"--model={tmp_path}/run", f"--output_dir={tmp_path}/plain"]) == 1
    assert "adapter cannot be merged" in capsys.readouterr().err
