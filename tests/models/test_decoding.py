"""gold's sampling loop against transformers': on a GPU if there is one."""

import functools
from unittest.mock import patch

import pytest
import torch
from peft import LoraConfig, PromptTuningConfig, get_peft_model
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoModelForCausalLM, GenerationConfig

from gold.data.tensors import pad_prompts
from gold.generation import decoder
from gold.generation.local import generate, sample
from support import HUB, encode, tiny_model
from waiting import DEVICE, counting_waits

pytestmark = pytest.mark.filterwarnings("error:this model samples without CUDA graphs")

# So many stop tokens that rows end at many lengths.
STOPS = list(range(3, 700, 12))
MODELS = {
    "llama": lambda: tiny_model("bytes", num_hidden_layers=2),
    "gpt2": lambda: tiny_model("bytes", "gpt2"),
    "a sliding window": lambda: tiny_model("bytes", "mistral", sliding_window=6),
    "two kinds of layer": lambda: tiny_model(
        "bytes",
        "gemma3_text",
        num_hidden_layers=2,
        sliding_window=6,
        layer_types=["sliding_attention", "full_attention"],
    ),
    "shared heads": lambda: tiny_model("bytes", "qwen3", num_key_value_heads=1, num_hidden_layers=2),
    "eager attention": lambda: tiny_model("bytes", "gpt_neox", attn_implementation="eager"),
    "recurrent": lambda: tiny_model("bytes", "mamba"),
    "lora": lambda: get_peft_model(
        tiny_model("bytes"), LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    ),
    "prompt tuning": lambda: get_peft_model(
        tiny_model("bytes"), PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    ),
}
LEFT_TO_GENERATE = {"recurrent", "prompt tuning"}
DRAWING = {"do_sample": True, "temperature": 3.0, "top_k": 0, "top_p": 0.9}


def prompts_of(lengths, copies):
    generator = torch.Generator().manual_seed(0)
    rows = [torch.randint(3, 700, (length,), generator=generator).tolist() for length in lengths]
    prompts = pad_prompts([row for row in rows for _ in range(copies)], 0)
    return {key: values.to(DEVICE) for key, values in prompts.items()}


@pytest.mark.filterwarnings("ignore:Position ids are not supported")
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(
    ("lengths", "copies"), [([1, 9, 4, 20, 2, 3, 3, 8], 1), ([20, 2, 11], 3), ([30, 1], 3)]
)
def test_samples_are_those_of_one_call_to_generate(name, lengths, copies):
    model, inputs = MODELS[name]().double().to(DEVICE).eval(), prompts_of(lengths, copies)
    config = GenerationConfig(max_new_tokens=20, eos_token_id=STOPS, pad_token_id=1)
    expected = model.generate(
        input_ids=inputs["prompts"], attention_mask=inputs["prompt_attention_mask"], generation_config=config
    )
    assert generate(model, inputs, config)[0].tolist() == expected.tolist()
    assert decoder.can_decode(model) == (name not in LEFT_TO_GENERATE)


@pytest.mark.parametrize("name", ["llama", "two kinds of layer"])
def test_long_samples_outgrow_the_cache_and_lose_their_finished_rows(name):
    model, inputs = MODELS[name]().double().to(DEVICE).eval(), prompts_of([3, 9] * 40, 1)
    config = GenerationConfig(max_new_tokens=300, eos_token_id=STOPS[::16], pad_token_id=1)
    expected = model.generate(
        input_ids=inputs["prompts"], attention_mask=inputs["prompt_attention_mask"], generation_config=config
    )
    assert expected.shape[1] == 309
    assert generate(model, inputs, config)[0].tolist() == expected.tolist()


@pytest.mark.parametrize("name", sorted(MODELS.keys() - LEFT_TO_GENERATE))
def test_a_pass_that_is_recorded_once_serves_every_token(name, monkeypatch):
    """As in a CUDA graph, only the operations are replayed, and none of the model's Python."""
    model, config = MODELS[name]().double().eval(), GenerationConfig(max_new_tokens=50)
    prompts, prepare = [[5, 6, 7, 8, 9, 10, 11, 12], [5]], decoder.Decoder._prepare_pass
    expected = sample(model, prompts, config).ids
    monkeypatch.setattr(decoder.Decoder, "_prepare_pass", lambda self: recorded(prepare(self)))
    assert sample(model, prompts, config).ids == expected


def recorded(forward):
    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            assert function is not torch.ops.aten._local_scalar_dense.default, "a graph cannot wait"
            calls.append((function, args, kwargs or {}, result))
            return result

    def replay():
        for function, args, kwargs, result in calls:
            for old, new in zip(tree_leaves(result), tree_leaves(function(*args, **kwargs)), strict=True):
                if torch.is_tensor(old) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)
        return output

    calls = []
    with Recorder():
        output = forward()
    return replay


@pytest.mark.slow
@pytest.mark.ci_only
@pytest.mark.parametrize("name", ["pythia", "smollm2", "gpt2"])
def test_a_pretrained_model_writes_what_generate_does(name):
    model = AutoModelForCausalLM.from_pretrained(HUB[name], dtype=torch.float64)
    endings = "France is", "the United Kingdom of Great Britain is", "Japan, which"
    prompts = [encode(name, f"Here is a fact about the world. The capital of {end}") for end in endings]
    config = GenerationConfig(max_new_tokens=6, pad_token_id=0)
    expected = [model.generate(torch.tensor([ids]), config)[0, len(ids) :].tolist() for ids in prompts]
    assert sample(model, prompts, config).ids == expected
    assert decoder.can_decode(model)


def test_a_model_that_reads_its_cache_in_its_own_way_is_left_to_generate():
    model = tiny_model("bytes").eval()
    attention = model.model.layers[0].self_attn
    # It takes each token's place from the width of the mask.
    attention.register_forward_hook(
        lambda _, args, kwargs, output: (
            output[0] * (1 if kwargs["attention_mask"] is None else 1 + kwargs["attention_mask"].shape[-1]),
            output[1],
        ),
        with_kwargs=True,
    )
    with torch.no_grad():
        assert not decoder.can_decode(model)


def token_counts(model, prompts, config):
    """The samples, and how many tokens each pass read. A first call has made the trials."""
    sample(model, [[5]], config)
    sizes = []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: sizes.append(ids[0].numel()))
    return sample(model, prompts, config).ids, sizes


def test_no_work_goes_to_finished_rows_or_to_copies_of_a_prompt():
    config = GenerationConfig(max_new_tokens=60, eos_token_id=STOPS, pad_token_id=3, **DRAWING)
    samples, sizes = token_counts(tiny_model("bytes"), [[4] * 30] * 8 + [[5] * 30] * 8, config)
    lengths = list(map(len, samples))
    assert sizes[0] == 2 * 30
    assert sum(lengths) <= sum(sizes[1:]) <= 1.25 * sum(lengths) < 16 * max(lengths)
    assert len(set(map(tuple, samples))) == 16


def test_an_instruction_that_prompts_share_is_read_once():
    model, config = MODELS["llama"]().to(DEVICE), GenerationConfig(max_new_tokens=5)
    prompts = [[*range(10, 110), *range(200 + 10 * row, 200 + 11 * row)] for row in range(6)]
    alone = [sample(model, [prompt], config).ids[0] for prompt in prompts]
    samples, sizes = token_counts(model, prompts, config)
    assert (samples, sizes[0]) == (alone, 100 + sum(range(6)))


def test_suppressed_ids_are_never_drawn_and_broken_logits_stop_the_run():
    model = tiny_model("bytes").to(DEVICE)
    config = GenerationConfig(max_new_tokens=30, suppress_tokens=list(range(5, 710)), **DRAWING)
    assert max(sample(model, [[5, 6]], config).ids[0]) < 5
    model.lm_head.weight.data[3] = torch.nan
    with pytest.raises(FloatingPointError, match="not finite"):
        sample(model, [[5, 6]], config)


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names, self.float32_weights = [], 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.names.append(function.overloadpacket.__name__)
        self.float32_weights += self.names[-1] == "_to_copy" and isinstance(args[0], torch.nn.Parameter)
        return function(*args, **kwargs or {})


def costs(model, tokens):
    """The host's waits, its calls beside the model's own, and the weights that it rounds."""
    config, passes = GenerationConfig(max_new_tokens=tokens, eos_token_id=[709], **DRAWING), []
    config.suppress_tokens = [709]
    forward = model.forward

    @functools.wraps(forward)
    def counted(*arguments, **options):
        passes.append(-len(calls.names))
        output = forward(*arguments, **options)
        passes.append(len(calls.names))
        return output

    with (
        counting_waits(model) as waits,
        torch.autocast(DEVICE.type, torch.bfloat16),
        Calls() as calls,
        patch.object(model, "forward", counted),
    ):
        sample(model, [[5, 6, 7], [8]], config)
    return torch.tensor([len(waits), len(calls.names) - sum(passes), calls.float32_weights, len(passes) / 2])


def test_a_token_takes_few_calls_and_the_host_waits_once_in_eight():
    model = MODELS["llama"]().to(DEVICE)
    costs(model, 2)
    waits, calls, roundings, passes = ((costs(model, 48) - costs(model, 16)) / 32).tolist()
    # On a GPU the model's pass is a graph, and Python does not run it.
    assert (waits, roundings, passes) == (1 / 8, 0, DEVICE.type != "cuda")
    assert calls <= 45


def test_a_hook_on_the_whole_model_is_not_run_for_each_token():
    """DeepSpeed has one that waits for the device."""
    model, calls = MODELS["llama"]().to(DEVICE), []
    expected = sample(model, [[5, 6]], GenerationConfig(max_new_tokens=20))
    model.register_forward_pre_hook(lambda *_: calls.append("pass"))
    assert sample(model, [[5, 6]], GenerationConfig(max_new_tokens=20)) == expected
    assert len(calls) == 1


@pytest.mark.skipif(DEVICE.type != "cuda", reason="only a GPU captures")
@pytest.mark.parametrize("wait", [lambda _: torch.cuda.synchronize(), lambda ids: ids.tolist()])
def test_a_capture_that_fails_leaves_draws_memory_and_later_graphs_sound(wait):
    model, config = MODELS["llama"]().to(DEVICE), GenerationConfig(max_new_tokens=30, **DRAWING)

    def draw():
        torch.manual_seed(0)
        return sample(model, [[5, 6, 7], [8]], config)

    expected = draw()
    with model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: wait(ids[0]) and None):
        for _ in range(3):
            with pytest.warns(UserWarning, match="samples without CUDA graphs"):
                assert draw() == expected
    assert draw() == expected
    torch.empty(2**30, dtype=torch.int8, device=DEVICE)
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() < 2**30
