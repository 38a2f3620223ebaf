import doctest

import pytest
import torch

import gold

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", gold.__all__)
def test_a_public_names_example_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"torch": torch, **{name: getattr(gold, name) for name in gold.__all__}}
    example = doctest.DocTestParser().get_doctest(names[name].__doc__, names, name, None, 0)
    failed, attempted = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(example)
    assert (failed, attempted > 0) == (0, True)
