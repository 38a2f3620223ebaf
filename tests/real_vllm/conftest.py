import os
import sys
from pathlib import Path

import pytest

HARNESS = Path(__file__).parent / "harness"
sys.path.insert(0, str(HARNESS))
os.environ.update(
    PYTHONPATH=os.pathsep.join([str(HARNESS), str(HARNESS.parents[1])]),
    VLLM_NO_USAGE_STATS="1",
    DO_NOT_TRACK="1",
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    VLLM_TARGET_DEVICE="cpu",
    VLLM_CPU_OMP_THREADS_BIND="nobind",
    CUDA_VISIBLE_DEVICES="",
    TRITON_INTERPRET="1",
)
pytest.register_assert_rewrite("engines")
