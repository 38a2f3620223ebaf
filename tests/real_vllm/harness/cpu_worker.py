"""Lets vLLM's CUDA wheel run on a CPU, as `worker_cls="cpu_worker.Worker"`.

It supplies, in plain PyTorch, the few CPU kernels that the wheel does not ship. The scheduler, the prefix
cache, the weight loaders, structured outputs and the server remain vLLM's.
"""

import store_communicator
import torch
from torch.nn.functional import scaled_dot_product_attention
from vllm import _cpu_ops
from vllm.platforms.cpu import CpuPlatform
from vllm.v1.sample.ops import topk_topp_sampler
from vllm.v1.worker.cpu_worker import CPUWorker


def write_cache(key, value, key_cache, value_cache, slots, *_, **__):
    """The caches are [blocks, heads, block size, head size]."""
    kept = slots >= 0
    slots, size = slots[kept], key_cache.shape[2]
    key_cache[slots // size, :, slots % size] = key[kept]
    value_cache[slots // size, :, slots % size] = value[kept]


def attend(*, query, key_cache, value_cache, output, query_start_loc, seq_lens, block_table, **options):
    assert options["causal"]
    assert not any(options[name] for name in ("alibi_slopes", "softcap", "s_aux"))
    starts, size, window = query_start_loc.tolist(), key_cache.shape[2], options["sliding_window"]
    for row, length in enumerate(seq_lens.tolist()):
        start, end = starts[row : row + 2]
        if start == end:
            continue
        blocks = block_table[row, : -(-length // size)].long()
        keys, values = (
            cache[blocks].transpose(0, 1).flatten(1, 2)[None, :, :length]
            for cache in (key_cache, value_cache)
        )
        distance = torch.arange(length - (end - start), length)[:, None] - torch.arange(length)
        visible = (distance >= 0) & (distance < (window if window > 0 else length))
        output[start:end] = scaled_dot_product_attention(
            query[None, start:end].transpose(1, 2),
            keys,
            values,
            visible,
            scale=options["scale"],
            enable_gqa=True,
        )[0].transpose(0, 1)


torch.ops._C.init_cpu_memory_env = lambda nodes: None
_cpu_ops.cpu_attn_get_scheduler_metadata = lambda **_: None
_cpu_ops.cpu_attn_reshape_and_cache = write_cache
_cpu_ops.cpu_attention_with_kv_cache = attend
# This kernel fails in Triton's interpreter.
topk_topp_sampler.HAS_TRITON = False
CpuPlatform.is_sleep_mode_available = lambda self: True


class Worker(CPUWorker):
    def init_weight_transfer_engine(self, init_info):
        store_communicator.install_in_worker()
        super().init_weight_transfer_engine(init_info)

    def sleep(self, level=1):
        """A GPU discards the weights. Keeping them would hide a missing sync."""
        for weight in self.get_model().parameters():
            weight.data.zero_()
