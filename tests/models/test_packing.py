"""Packed rows against each row alone: on a GPU if there is one."""

import random

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AttentionInterface

from gold.data.tensors import pad
from gold.models.backbone import Backbone
from support import demo_rows, losses, tiny_model

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


class Attention(TorchDispatchMode):
    """Notes the kernel and the queries' shape of each call, and the last two sizes of every tensor."""

    def __init__(self):
        super().__init__()
        self.calls, self.sizes = [], set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if "scaled_dot_product" in function.__name__ and "backward" not in function.__name__:
            assert "cudnn" not in function.__name__
            assert not torch.backends.cuda.cudnn_sdp_enabled()
            self.calls.append(tuple(args[0].shape[::2]))
        if torch.is_tensor(result):
            self.sizes.add(tuple(result.shape[-2:]))
        return result


def batch_of(lengths):
    ids = torch.randint(3, 700, (len(lengths), max(lengths)), generator=torch.Generator().manual_seed(0))
    return ids, (torch.arange(ids.shape[1]) < torch.tensor(lengths)[:, None]).long()


def assert_as_alone(model, lengths, tolerance=1e-4):
    ids, mask = batch_of(lengths)
    backbone, weight = Backbone(model, "student"), model.get_input_embeddings().weight
    packed = backbone.head(backbone.hidden_states(model, ids, mask)[mask.bool().to(DEVICE)])
    rows = (row[None, :length].to(DEVICE) for row, length in zip(ids, lengths, strict=True) if length)
    alone = torch.cat([model(input_ids=row, use_cache=False).logits[0] for row in rows])
    results = []
    for logits in (packed, alone):
        weight.grad = None
        logits.float().logsumexp(-1).sum().backward()
        results.append((logits.float(), weight.grad))
    for ours, exact in zip(*results, strict=True):
        assert (ours - exact).norm() <= tolerance * exact.norm()


@pytest.mark.parametrize(
    ("kind", "seed"), [("llama", 0), ("llama", 1), ("qwen3", 2), ("gpt2", 3), ("gpt_neox", 4)]
)
@pytest.mark.parametrize("checkpointing", [None, {"use_reentrant": True}, {"use_reentrant": False}], ids=str)
def test_rows_and_their_gradients_are_as_they_are_alone(kind, seed, checkpointing):
    settings = {"num_key_value_heads": 1} if kind == "llama" else {}
    settings |= dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0) if kind == "gpt2" else {}
    model = tiny_model("bytes", kind, max_position_embeddings=512, **settings).to(DEVICE).train()
    if checkpointing:
        model.gradient_checkpointing_enable(checkpointing)
    generator = random.Random(seed)
    assert_as_alone(model, [500, *(generator.choice([0, 1, 7, 90, 300, 500]) for _ in range(6))])


@pytest.mark.parametrize(("kind", "seed"), [("llama", 0), ("qwen3", 1), ("gpt2", 2), ("gpt_neox", 3)])
@torch.no_grad()
def test_a_teacher_reads_once_what_rows_begin_with(kind, seed):
    model = tiny_model("bytes", kind, num_hidden_layers=2, max_position_embeddings=128).to(DEVICE).eval()
    generator, rows = random.Random(seed), [[3] * 60]
    for _ in range(9):
        start = generator.choice(rows)[: generator.randint(0, 90)]
        rows.append(start + generator.choices(range(4, 700), k=generator.choice([0, 1, 30])))
    ids, mask = pad(rows, 0), pad([[1] * len(row) for row in rows], 0)
    backbone, read = Backbone(model, "teacher"), []
    with model.get_input_embeddings().register_forward_pre_hook(lambda _, given: read.append(given[0])):
        logits = backbone.head(backbone.hidden_states(model, ids, mask))
    for row, ours in zip(rows, logits, strict=True):
        if row:
            alone = model(torch.tensor([row], device=DEVICE)).logits[0]
            torch.testing.assert_close(ours[: len(row)], alone, atol=1e-3, rtol=1e-3)
    distinct = len({tuple(row[: length + 1]) for row in rows for length in range(len(row))})
    # Lines are filled up to the same width.
    assert distinct <= read[0].numel() <= distinct + 60 * (len(read[0]) - 1) < mask.sum()


@torch.no_grad()
def test_a_model_that_goes_by_a_tokens_place_in_its_line_shares_nothing():
    model = tiny_model("bytes").to(DEVICE).eval()
    # Within an unbroken row, rotary positions that do not restart come to the same.
    model.model.rotary_emb.register_forward_pre_hook(
        lambda _, args, kwargs: ((args[0], torch.arange(args[0].shape[1], device=DEVICE)[None]), {}),
        with_kwargs=True,
    )
    ids = torch.tensor([[5] * 20 + [6, 7], [5] * 20 + [8, 9]])
    backbone = Backbone(model, "teacher")
    logits = backbone.head(backbone.hidden_states(model, ids, torch.ones_like(ids)))
    torch.testing.assert_close(logits, model(ids.to(DEVICE)).logits, atol=1e-3, rtol=1e-3)


def test_half_precision_only_rounds():
    with torch.autocast(DEVICE.type, torch.bfloat16):
        assert_as_alone(tiny_model("bytes").to(DEVICE), [90, 7, 30], 0.1)


@pytest.mark.parametrize(("kind", "window"), [("mistral", 8), ("mistral", 30), ("gemma3_text", 8)])
def test_a_sliding_window_is_kept(kind, window):
    assert_as_alone(tiny_model("bytes", kind, sliding_window=window).to(DEVICE), [30, 3, 12, 5])


@pytest.mark.parametrize(
    ("lengths", "calls"),
    [([61, 59], [(2, 61)]), ([61, 9, 0, 20], [(3, 61)]), ([601, 9, 590, 20], [(2, 601), (2, 20)])],
)
def test_attention_is_causal_with_no_dense_mask(lengths, calls):
    model = tiny_model("bytes").to(DEVICE)
    backbone = Backbone(model, "student")
    with Attention() as seen:
        backbone.hidden_states(model, *batch_of(lengths)).sum().backward()
    assert seen.calls == calls
    assert not any(size[0] == size[-1] >= max(lengths) for size in seen.sizes if len(size) == 2)
    assert torch.backends.cuda.cudnn_sdp_enabled()


def test_flash_attention_is_told_where_rows_end(monkeypatch):
    def varlen(module, query, key, value, mask, cu_seq_lens_q=None, max_length_q=None, **_):
        sizes = [query.shape[2]] if cu_seq_lens_q is None else cu_seq_lens_q.diff().tolist()
        assert max_length_q in (None, max(sizes))
        told.append(sizes)
        rows = zip(*(states.split(sizes, dim=2) for states in (query, key, value)), strict=True)
        parts = [torch.nn.functional.scaled_dot_product_attention(*row, is_causal=True) for row in rows]
        return torch.cat(parts, dim=2).transpose(1, 2), None

    told, model = [], tiny_model("bytes").to(DEVICE)
    monkeypatch.setitem(AttentionInterface._global_mapping, "like_flash", varlen)
    model.config._attn_implementation = "like_flash"
    assert_as_alone(model, [4, 30, 9])
    assert [30, 9, 4] in told


@pytest.mark.slow
def test_a_compiled_student_is_whole_and_takes_every_length(make_trainer):
    settings = {
        "max_steps": 12,
        "train_dataset": demo_rows()[:24],
        "use_cpu": DEVICE.type == "cpu",
        "bf16": False,
    }
    eager = make_trainer(**settings)
    eager.train()
    torch.compiler.reset()
    counters = torch._dynamo.utils.counters
    counters.clear()
    compiled = make_trainer(
        **settings, torch_compile_backend="inductor" if DEVICE.type == "cuda" else "eager"
    )
    compiled.train()
    # One graph for the first length, and one for any.
    assert (counters["stats"]["unique_graphs"], dict(counters["graph_break"])) == (2, {})
    assert losses(compiled) == pytest.approx(losses(eager), rel=1e-2 if DEVICE.type == "cuda" else 1e-4)
