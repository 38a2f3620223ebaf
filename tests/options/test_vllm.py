import subprocess
import sys

import pytest

from gold import GOLDConfig
from gold.options.vllm import VLLMOptions

SERVER = {"vllm_mode": "server"}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"use_vllm": False, "max_staleness": 2}, "max_staleness needs use_vllm"),
        ({"vllm_mode": "remote"}, "vllm_mode must be one of"),
        ({"vllm_sync_frequency": 0}, "at least 1"),
        ({"vllm_structured_outputs_regex": ""}, "is empty"),
        ({"vllm_server_port": 9000}, "vllm_server_port needs vllm_mode='server'"),
        ({"vllm_gpu_memory_utilization": 1.5}, "between 0 and 1"),
        ({"vllm_model_impl": "onnx"}, "vllm_model_impl must be one of"),
        ({"vllm_enable_sleep_mode": True, "vllm_sync_frequency": 2}, "sleeping discards the weights"),
        ({"vllm_engine_kwargs": '{"max_model_len": 9}'}, "use vllm_max_model_length"),
        ({"vllm_engine_kwargs": "{eager"}, "not valid JSON"),
        ({"vllm_engine_kwargs": "[1]"}, "must be a dict"),
        ({**SERVER, "vllm_tensor_parallel_size": 2}, "needs vllm_mode='colocate'"),
        ({**SERVER, "vllm_engine_kwargs": {"dtype": "half"}}, "needs vllm_mode='colocate'"),
        ({**SERVER, "vllm_server_base_url": "http://127.0.0.1", "vllm_server_port": 1}, "not both"),
        ({**SERVER, "vllm_server_base_url": "127.0.0.1:8000"}, "must look like"),
        ({**SERVER, "vllm_server_host": "127.0.0.1:8000"}, "must look like"),
        ({**SERVER, "vllm_server_base_url": "http://me:word@127.0.0.1"}, "no login"),
        ({**SERVER, "vllm_server_timeout": 0}, "above 0"),
        ({**SERVER, "vllm_group_port": 70000}, "between 1 and 65535"),
    ],
)
def test_bad_options_are_explained(settings, message):
    with pytest.raises(ValueError, match=message):
        GOLDConfig(**{"use_vllm": True, **settings})


@pytest.mark.parametrize(
    ("settings", "url"),
    [
        ({}, "http://127.0.0.1:8001"),
        ({"vllm_server_host": "::1", "vllm_server_port": 9}, "http://[::1]:9"),
        ({"vllm_server_base_url": "https://localhost/vllm/"}, "https://localhost/vllm"),
    ],
)
def test_the_address_of_the_server(settings, url):
    assert VLLMOptions(**settings).vllm_server_url == url


def test_the_options_import_nothing_heavy():
    code = "import sys, gold.options.vllm; print({'torch', 'vllm'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_an_engine_that_could_not_work_is_refused(make_trainer, monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", None)
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
    with pytest.raises(ValueError, match="does nothing with lmbda=0"):
        make_trainer(use_vllm=True)
    with pytest.raises(ValueError, match="must divide the number of training processes"):
        make_trainer(use_vllm=True, lmbda=1.0, vllm_tensor_parallel_size=2)
    with pytest.raises(ImportError, match=r"install gold's \[vllm\] extra"):
        make_trainer(use_vllm=True, lmbda=1.0)
