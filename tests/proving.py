"""Shows that a test depends on an option: it must fail when gold ignores that option."""

import pytest

PROVEN = set()


def proves(*names):
    PROVEN.update(names)
    failing = (
        pytest.param(name, marks=pytest.mark.xfail(strict=True), id=f"{name} ignored") for name in names
    )
    cases = pytest.mark.parametrize(
        "_ignored_option", [pytest.param(None, id="as set"), *failing], indirect=True
    )
    return lambda test: cases(pytest.mark.usefixtures("_ignored_option")(test))
