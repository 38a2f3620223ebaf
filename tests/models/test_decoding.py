import pytest
import torch
from peft import LoraConfig, PromptTuningConfig, get_peft_model
from transformers import GenerationConfig

from gold.data.batch import IGNORE_INDEX, pad_prompts, unpad
from gold.models.generation import generate
from support import tiny_model

# So many stop tokens that rows end at many lengths.
STOPS = list(range(3, 700, 12))
MODELS = {
    "llama": lambda: tiny_model("bytes", num_hidden_layers=2),
    "gpt2": lambda: tiny_model("bytes", "gpt2"),
    "a sliding window": lambda: tiny_model("bytes", "mistral", sliding_window=6),
    "recurrent": lambda: tiny_model("bytes", "mamba"),
    "lora": lambda: get_peft_model(
        tiny_model("bytes"), LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    ),
    "prompt tuning": lambda: get_peft_model(
        tiny_model("bytes"), PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    ),
}


def prompts_of(lengths, copies):
    generator = torch.Generator().manual_seed(0)
    rows = [torch.randint(3, 700, (length,), generator=generator).tolist() for length in lengths]
    return pad_prompts([row for row in rows for _ in range(copies)], 0)


@pytest.mark.filterwarnings("ignore:Position ids are not supported")
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(
    ("lengths", "copies"), [([1, 9, 4, 20, 2, 3, 3, 8], 1), ([20, 2, 11], 3), ([30, 1], 3)]
)
def test_samples_are_those_of_one_call_to_generate(name, lengths, copies):
    model, inputs = MODELS[name]().double().eval(), prompts_of(lengths, copies)
    config = GenerationConfig(max_new_tokens=20, eos_token_id=STOPS, pad_token_id=1)
    expected = model.generate(
        input_ids=inputs["prompts"], attention_mask=inputs["prompt_attention_mask"], generation_config=config
    )
    assert generate(model, inputs, config)[0].tolist() == expected.tolist()


def test_no_work_goes_to_finished_rows_or_to_copies_of_a_prompt():
    model, sizes = tiny_model("bytes"), []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: sizes.append(ids[0].numel()))
    config = GenerationConfig(
        max_new_tokens=60,
        eos_token_id=STOPS,
        pad_token_id=3,
        do_sample=True,
        temperature=3.0,
        top_k=0,
        top_p=1.0,
    )
    labels = generate(model, prompts_of([30, 30], 8), config)[2]
    samples = unpad(labels, labels != IGNORE_INDEX)
    lengths = list(map(len, samples))
    assert sizes[0] == 2 * 29
    assert sum(lengths) <= sum(sizes[1:]) <= 1.25 * sum(lengths) < 16 * max(lengths)
    assert len(set(map(tuple, samples))) == 16
