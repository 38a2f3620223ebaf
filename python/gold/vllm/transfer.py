"""The two ways to get weights into a server."""

import os
import shutil
import socket
import uuid
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from gold.vllm.client import Client, RefusedError
from gold.vllm.weights import Weights, in_buckets


class FolderTransfer:
    """Writes a checkpoint that the server reads from the same path."""

    def __init__(self, client: Client, output_dir: str) -> None:
        self._client = client
        # Uploads to the hub leave out names that begin with an underscore.
        self._root = Path(output_dir).resolve() / "_vllm_weights"

    def send(self, weights: Weights) -> None:
        # Under a new name, a server that does not share the folder cannot find old weights instead.
        folder = self._root / uuid.uuid4().hex
        shutil.rmtree(self._root, ignore_errors=True)
        folder.mkdir(parents=True)
        try:
            for index, bucket in enumerate(in_buckets(weights)):
                # Tensors that were split from one share its memory, which safetensors refuses.
                tensors = {name: tensor.to("cpu", copy=True) for name, tensor in bucket.items()}
                save_file(tensors, folder / f"model-{index:05}.safetensors", metadata={"format": "pt"})
            call = {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}
            self._client.post("/collective_rpc", call)
        except SafetensorError as error:
            raise OSError(f"cannot write the weights for vLLM to {folder}: {error}") from error
        except RefusedError as error:
            raise RefusedError(
                f"{error}. Without NCCL, the server must be able to read {self._root}"
            ) from error
        finally:
            shutil.rmtree(self._root, ignore_errors=True)

    def close(self) -> None:
        """Nothing outlives a `send`."""


def can_use_nccl(server_config: dict[str, Any], device: torch.device) -> bool:
    backend = (server_config["weight_transfer_config"] or {}).get("backend")
    on_gpus = device.type == server_config["device_config"]["device"] == "cuda"
    return backend == "nccl" and on_gpus and find_spec("vllm") is not None


class NCCLTransfer:
    """vLLM's own transfer. The trainer is rank 0 of a group with the server's workers."""

    def __init__(self, client: Client, port: int, device: torch.device) -> None:
        from vllm.distributed.weight_transfer.nccl_common import stateless_init_process_group

        self._client, self._device = client, device
        self._backend = torch.get_device_module(device)
        size = client.get("/get_world_size")["world_size"] + 1
        address = os.environ.get("VLLM_HOST_IP") or client.local_address
        group = {"master_address": address, "master_port": port, "rank_offset": 1, "world_size": size}

        def join() -> Any:
            self._backend.set_device(device)
            return stateless_init_process_group(address, port, 0, size, device)

        try:
            # Once asked, the server would wait for minutes at a port that this process cannot open.
            socket.create_server((address, port)).close()
            self._communicator = client.post_once(
                "/init_weight_transfer_engine", {"init_info": {**group, "packed": False}}, join
            )
        except (OSError, RuntimeError) as error:
            raise ConnectionError(
                f"cannot form an NCCL group with {client.name}: {error}. It needs GPUs of its own, and must "
                f"reach this process at {address}, on vllm_group_port={port}, which must be free"
            ) from error

    def send(self, weights: Weights) -> None:
        try:
            self._client.post_once("/start_weight_update", {})
            for bucket in in_buckets(weights):
                self._send_bucket({name: tensor.to(self._device) for name, tensor in bucket.items()})
            self._client.post_once("/finish_weight_update", {})
        except (OSError, RuntimeError) as error:
            raise ConnectionError(
                f"sending weights over NCCL failed: {error}. Restart the server, then resume"
            ) from error

    def close(self) -> None:
        """Aborts a broadcast that is stuck, which would block the device, and frees the port."""
        self._communicator.destroy()
        self._communicator.group = None

    def _send_bucket(self, bucket: dict[str, Tensor]) -> None:
        # The gathers must have ended, since two NCCL groups that run at once can deadlock.
        self._backend.synchronize(self._device)
        contents = {
            "names": list(bucket),
            "dtype_names": [str(tensor.dtype).removeprefix("torch.") for tensor in bucket.values()],
            "shapes": [list(tensor.shape) for tensor in bucket.values()],
        }
        self._client.post_once("/update_weights", {"update_info": contents}, partial(self._broadcast, bucket))

    def _broadcast(self, bucket: dict[str, Tensor]) -> None:
        self._backend.set_device(self._device)
        for tensor in bucket.values():
            self._communicator.broadcast(tensor, src=0, stream=self._backend.current_stream(self._device))
        self._backend.synchronize(self._device)
