import pytest

from support import weights
from training.run.stopping import SAVING


@pytest.fixture
def unbroken(make_trainer, tmp_path):
    trainer = make_trainer(**{**SAVING, "output_dir": str(tmp_path / "unbroken")})
    trainer.train()
    return weights(trainer.model)
