"""The pieces for people's own loops teach and save as the trainer does."""

import copy
import json
import shutil

import pytest
import torch
from peft import LoraConfig, PromptTuningConfig, get_peft_model
from transformers import AutoModelForCausalLM, GenerationConfig, pipeline

from gold import Aligner, DistillationLoss, GOLDCollator, save_student
from support import UNEQUAL, aligner, chat, tiny_model, tokenizer, weights

pytestmark = pytest.mark.slow
IDS = torch.arange(5, 25)[None]


def lora(**options):
    return LoraConfig(**{"task_type": "CAUSAL_LM", "target_modules": ["q_proj", "v_proj"], **options})


def loss_of(student, teacher, pair=None):
    pair = pair or aligner("bytes", "pieces")
    return DistillationLoss(pair).from_models(student, teacher, GOLDCollator(pair)(UNEQUAL))


def trained(model):
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 1e-2)
    for _ in range(3):
        loss_of(model, tiny_model("pieces")).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.eval()


def with_trained_norms(base):
    model = get_peft_model(base, lora())
    model.get_base_model().model.norm.requires_grad_()
    return model


@pytest.mark.parametrize(
    "adapt",
    [
        lambda base: get_peft_model(base, lora(), adapter_name="student"),
        lambda base: get_peft_model(base, lora(init_lora_weights="pissa_niter_4")),
        with_trained_norms,
    ],
)
def test_an_adapter_that_would_not_load_alone_is_saved_whole(student, tmp_path, adapt):
    model = trained(adapt(AutoModelForCausalLM.from_pretrained(student)))
    before = weights(model)
    with pytest.warns(UserWarning, match="saved whole"):
        save_student(model, aligner("bytes", "pieces"), tmp_path)
    served = pipeline("text-generation", str(tmp_path)).model
    torch.testing.assert_close(served(IDS).logits, model(IDS).logits, atol=1e-4, rtol=1e-4)
    assert torch.equal(weights(model), before)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("layer", ["embed_tokens", "lm_head", "q_proj"])
def test_an_adapter_on_one_of_two_tied_layers_is_merged_into_that_alone(tmp_path, layer):
    base = tiny_model("bytes", tie_word_embeddings=True)
    model = trained(get_peft_model(base, lora(target_modules=[layer]), adapter_name="student"))
    save_student(model, aligner("bytes", "pieces"), tmp_path)
    saved = AutoModelForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(saved(IDS).logits, model(IDS).logits, atol=1e-4, rtol=1e-4)
    assert base.config.tie_word_embeddings
    assert saved.config.tie_word_embeddings == (layer == "q_proj")


@pytest.mark.filterwarnings("ignore:the student is saved whole")
def test_a_student_that_is_saved_whole_does_not_overwrite_its_base(student, tmp_path):
    folder = shutil.copytree(student, tmp_path / "base")
    model = trained(with_trained_norms(AutoModelForCausalLM.from_pretrained(folder)))
    original = (folder / "model.safetensors").read_bytes()
    save_student(model, aligner("bytes", "pieces"), folder)
    assert (folder / "_earlier/1/model.safetensors").read_bytes() == original


def test_transformers_own_adapter_is_served_with_its_stop_tokens(student, tmp_path):
    model, pair = AutoModelForCausalLM.from_pretrained(student), aligner("bytes", "pieces")
    model.add_adapter(lora(init_lora_weights=False))
    model.generation_config.eos_token_id = [0, 1]
    save_student(model.eval(), pair, tmp_path)
    served = pipeline("text-generation", str(tmp_path)).model
    assert served.generation_config.eos_token_id == [*pair.student.stop_ids, 1]
    torch.testing.assert_close(served(IDS).logits, model(IDS).logits)
    model.model.norm.requires_grad_()
    with pytest.raises(ValueError, match="only the adapter is saved: 1 weights"):
        save_student(model, pair, tmp_path)


def test_an_aligner_from_a_folder_knows_its_generation_config(student, tmp_path):
    folder = shutil.copytree(student, tmp_path / "model")
    GenerationConfig(eos_token_id=[0, 7, 50256]).save_pretrained(folder)
    pair = Aligner(folder, folder, teacher_stop_ids=[])
    assert (7 in pair.student.stop_ids, 7 in pair.teacher.stop_ids) == (True, False)


def test_the_padding_of_a_sample_is_not_taught():
    padding = copy.deepcopy(tokenizer("bytes"))
    padding.add_special_tokens({"pad_token": "<pad>"})
    collator = GOLDCollator(Aligner(padding, padding))
    batch = collator.with_completions(collator([chat("Q")]), [[40, 41, *[padding.pad_token_id] * 5]])
    assert batch["labels"][batch["labels"] != -100].tolist() == [40, 41]


def test_the_base_of_the_students_adapter_teaches_without_it():
    base, pair = tiny_model("bytes").eval(), aligner("bytes", "bytes")
    twin = copy.deepcopy(base)
    model = get_peft_model(base, lora(init_lora_weights=False))
    assert loss_of(model, base, pair).item() == pytest.approx(loss_of(model, twin, pair).item())
    assert loss_of(model, base, pair) > 0.01
    changed = get_peft_model(twin, lora(init_lora_weights="pissa"))
    with pytest.raises(ValueError, match="changes its base"):
        loss_of(changed, twin, pair)


def test_a_tuned_prompt_learns_from_its_base():
    base, pair = tiny_model("bytes").eval(), aligner("bytes", "bytes")
    model = get_peft_model(base, PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    assert loss_of(model, base, pair) == loss_of(model, tiny_model("bytes").eval(), pair) > 0


def test_a_teacher_has_no_dropout_and_keeps_its_mode():
    model, teacher = tiny_model("bytes").eval(), tiny_model("pieces", kind="gpt2").train()
    found = loss_of(model, teacher).item()
    assert teacher.training
    assert found == pytest.approx(loss_of(model, teacher.eval()).item())


def test_models_in_the_other_order_than_their_tokenizers_are_refused(student, teacher):
    models = map(AutoModelForCausalLM.from_pretrained, (student, teacher))
    with pytest.raises(ValueError, match="has that as the teacher"):
        loss_of(*models, Aligner(teacher, student))


def test_a_head_that_is_replaced_between_steps_learns():
    model, teacher, pair = tiny_model("bytes"), tiny_model("pieces"), aligner("bytes", "pieces")
    loss, batch = DistillationLoss(pair), GOLDCollator(pair)(UNEQUAL)
    first = loss.from_models(model, teacher, batch)
    model.lm_head = copy.deepcopy(model.lm_head)
    second = loss.from_models(model, teacher, batch, counts=loss.count(batch).tolist())
    second.backward()
    assert second == first
    assert model.lm_head.weight.grad.any()


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (chat("Key?", "Pot.") | {"note": "Under the pot."}, "reads no context"),
        (
            {"messages": 2 * chat("Key?", "Pot.")["messages"], "privileged_context": "Under the pot."},
            "a row of its own",
        ),
    ],
)
def test_a_collator_says_where_the_teacher_lacks_its_context(row, message):
    with pytest.warns(UserWarning, match=message):
        GOLDCollator(aligner("bytes", "pieces"), use_privileged_context=True)([row])


def test_a_context_that_pandas_has_read_is_a_list():
    collator = GOLDCollator(aligner("bytes", "bytes"), use_privileged_context=True)
    batch = collator([chat("Q", "A") | {"privileged_context": torch.tensor([1, 2]).numpy()}])
    assert json.dumps([1, 2]) in tokenizer("bytes").decode(batch["teacher_input_ids"][0])


@pytest.mark.parametrize(("writer", "key"), [("student", "prompts"), ("teacher", "teacher_prompts")])
def test_a_sample_that_still_has_its_prompt_is_refused(writer, key):
    collator = GOLDCollator(aligner("bytes", "pieces"))
    batch = collator([chat("Q"), chat("A longer one")])
    whole = torch.cat([batch[key], torch.full((2, 3), 40)], dim=1)
    with pytest.raises(ValueError, match=rf"begins with its prompt.*output\[:, {batch[key].shape[1]}:\]"):
        collator.with_completions(batch, whole, sampled_by=writer)
