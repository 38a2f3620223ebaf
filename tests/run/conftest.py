import pytest
from run.stopping import SAVING

from support import weights


@pytest.fixture
def unbroken(make_trainer, tmp_path):
    trainer = make_trainer(**{**SAVING, "output_dir": str(tmp_path / "unbroken")})
    trainer.train()
    return weights(trainer.model)
