import gc
import os
from functools import cache
from unittest.mock import patch

import pytest
import torch

# Triton reads this once, and importing the trainer imports Triton.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

from gold import GOLDConfig, GOLDTrainer
from serving import serving
from support import demo_rows, save_model


@pytest.fixture(autouse=True, scope="module")
def _short_collections():
    """Trainer collects garbage as it starts.

    Going through all that is imported takes longer than a tiny run.
    """
    gc.collect()
    gc.freeze()


def pytest_sessionfinish():
    gc.unfreeze()


@pytest.fixture(autouse=True)
def _restore_environment():
    """TrainingArguments passes some options to accelerate through the environment."""
    with patch.dict(os.environ):
        yield


@pytest.fixture(autouse=True)
def _own_image_cache(tmp_path_factory):
    """Otherwise a server that gets an earlier one's port would have that one's images for its dead links."""
    folder = cache(lambda *_: tmp_path_factory.mktemp("images"))
    with patch("gold.data.images.cached_assets_path", folder):
        yield


@pytest.fixture
def _ignored_option(request, monkeypatch):
    if name := request.param:
        default = GOLDConfig.__dataclass_fields__[name].default
        monkeypatch.setattr(GOLDConfig, name, property(lambda _: default, lambda *_: None))


@pytest.fixture(scope="session")
def student(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("student"), "bytes")


@pytest.fixture(scope="session")
def teacher(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("teacher"), "pieces", seed=1)


@pytest.fixture
def served(teacher):
    with serving(teacher) as server:
        yield server


@pytest.fixture
def make_trainer(student, teacher, tmp_path):
    """Keyword arguments go to GOLDConfig if it has them, and otherwise to the trainer."""

    def make(trainer_class=GOLDTrainer, **arguments):
        settings = {
            "output_dir": str(tmp_path / "run"),
            "learning_rate": 1e-2,
            "warmup_steps": 0,
            "lmbda": 0.0,
            "uld_crossentropy_weight": 0.0,
            "teach_empty_reasoning": False,
            "dataset_test_size": 0,
            "gradient_checkpointing": True,
            "max_completion_length": 8,
            "per_device_train_batch_size": 2,
            "max_steps": 2,
            "logging_steps": 1,
            "save_strategy": "no",
            "disable_tqdm": True,
            "use_cpu": True,
        }
        for name in set(arguments) & set(GOLDConfig.__dataclass_fields__):
            # The configuration has a field of this name too, which is refused.
            if not (name == "callbacks" and isinstance(arguments[name], list)):
                settings[name] = arguments.pop(name)
        defaults = {"model": student, "teacher_model": teacher, "train_dataset": demo_rows()[:8]}
        return trainer_class(args=GOLDConfig(**settings), **{**defaults, **arguments})

    return make
