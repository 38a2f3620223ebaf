"""The page on the architecture names files that exist, and that a step really runs."""

import re
import sys
from pathlib import Path

from transformers import TrainerCallback

import gold
from support import ROOT

PAGE = (ROOT / "docs/architecture.md").read_text()
SOURCE = Path(gold.__file__).parent


def files_in(text):
    return set(re.findall(r"`([\w/]+\.py)`", text))


def test_every_file_that_it_names_exists():
    assert [name for name in files_in(PAGE) if not ((SOURCE / name).exists() or (ROOT / name).exists())] == []


def test_an_on_policy_step_runs_each_file_of_its_path(make_trainer):
    run = set()

    class Tracing(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            note = (lambda frame, *_: run.add(frame.f_code.co_filename)) if state.global_step == 1 else None
            sys.setprofile(note)

    make_trainer(lmbda=1.0, max_steps=2, callbacks=[Tracing()]).train()
    path = files_in(PAGE.partition("A plain on-policy step")[2].partition("Three features")[0])
    assert 15 <= len(path) <= 24
    assert [name for name in path if str(SOURCE / name) not in run] == []
