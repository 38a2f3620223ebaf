"""What one of sixteen processes holds of an 8B student and a 70B teacher, on the meta device."""

import psutil
import pytest
import torch
from torch.testing._internal.distributed.fake_pg import FakeStore
from transformers import AutoModelForCausalLM, LlamaConfig

from gold import GOLDConfig
from gold.models import sharding
from gold.models.sharding import _fully_shard
from gold.teachers.local import LocalTeacher
from support import tiny_model

pytestmark = pytest.mark.slow

PROCESSES = 16
SHAPES = {"8B": (4096, 14336, 32, 32), "70B": (8192, 28672, 80, 64)}


@pytest.fixture
def _sixteen_processes():
    torch.distributed.init_process_group("fake", rank=0, world_size=PROCESSES, store=FakeStore())
    yield
    torch.distributed.destroy_process_group()


def sharded_llama(size):
    hidden, inner, layers, heads = SHAPES[size]
    sizes = {"hidden_size": hidden, "intermediate_size": inner, "num_hidden_layers": layers}
    config = LlamaConfig(vocab_size=128256, num_attention_heads=heads, num_key_value_heads=8, **sizes)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    # It is never written to, and so takes no memory.
    model.lm_head.to_empty(device="cpu")
    _fully_shard(model, torch.device("cpu"))
    return model


def is_mapped_from_a_file(tensor):
    for region in psutil.Process().memory_maps(grouped=False):
        start, end = (int(bound, 16) for bound in region.addr.split("-"))
        if start <= tensor.data_ptr() < end:
            return region.path.startswith("/")
    return False


@pytest.mark.usefixtures("_sixteen_processes")
def test_a_process_holds_a_sixteenth_of_a_teacher_and_its_head():
    teacher = sharded_llama("70B")
    held = sum(getattr(weight, "to_local", weight.detach)().nbytes for weight in teacher.parameters())
    whole, head = 2 * teacher.num_parameters(), teacher.lm_head.weight.nbytes
    assert (round(whole / 1e9), held) == (141, (whole - head) / PROCESSES + head)


@pytest.mark.usefixtures("_sixteen_processes")
def test_saving_gathers_one_weight_at_a_time(monkeypatch, tmp_path):
    student, events = sharded_llama("8B"), []
    monkeypatch.setattr(sharding, "gather_param", lambda weight: events.append("gather") or weight)
    monkeypatch.setattr(sharding, "_in_file", lambda weight, _: events.append("write") or weight)
    state = sharding.state_on_disk(student, tmp_path, writes=True)
    sizes = [2 * weight.numel() for weight in state.values()]
    assert events == ["gather", "write"] * len(state)
    assert (round(sum(sizes) / 1e9), round(max(sizes) / 1e9)) == (16, 1)


@pytest.mark.skipif(not psutil.LINUX, reason="reads the process's memory map")
def test_a_teacher_waits_in_its_files_until_it_is_placed(tmp_path):
    tiny_model("bytes").bfloat16().save_pretrained(tmp_path)
    args = GOLDConfig(str(tmp_path / "run"), bf16=True, use_cpu=True)
    teacher = LocalTeacher.load(
        str(tmp_path), tiny_model("bytes"), None, args, weights=True, use_vision=False
    )
    assert all(map(is_mapped_from_a_file, teacher.model.parameters()))
    assert not is_mapped_from_a_file(torch.ones(1000))


@pytest.mark.skipif(not psutil.LINUX, reason="reads the process's memory map")
def test_gathered_weights_lie_in_files_that_leave_no_trace(tmp_path):
    model = tiny_model("bytes", tie_word_embeddings=True).bfloat16()
    state = sharding.state_on_disk(model, tmp_path, writes=True)
    torch.testing.assert_close(state, dict(model.state_dict()), atol=0, rtol=0)
    assert all(map(is_mapped_from_a_file, state.values()))
    assert state["lm_head.weight"] is state["model.embed_tokens.weight"]
    assert list(tmp_path.iterdir()) == []
    assert sharding.state_on_disk(model, tmp_path, writes=False) == {}
