"""Stands in for NCCL alone, so that the rest of vLLM's native weight transfer runs without a GPU."""

import torch

TARGET = "vllm.distributed.device_communicators.pynccl.PyNcclCommunicator"


class StoreCommunicator:
    """Broadcasts through the TCP store at which the trainer and the workers meet."""

    disabled = False

    def __init__(self, group, device):
        self.group = group

    def broadcast(self, tensor, src, stream=None):
        # NCCL moves bare bytes, so a wrong dtype, shape or stride must go wrong here too.
        memory = tensor.view(-1).view(torch.uint8)
        sent = self.group.broadcast_obj(memory.numpy().tobytes() if self.group.rank == src else None, src)
        memory.copy_(torch.frombuffer(bytearray(sent), dtype=torch.uint8))

    def destroy(self):
        self.group = None


def install_in_worker():
    from vllm.distributed.device_communicators import pynccl

    pynccl.PyNcclCommunicator = StoreCommunicator
    torch.accelerator.current_device_index = lambda: 0
    torch.accelerator.empty_cache = torch.cuda.current_stream = lambda: None
