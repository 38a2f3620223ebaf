"""Shows that a test depends on an option: it must fail when gold ignores that option."""

import pytest

PROVEN = set()
# A failed check, or one of gold's own refusals. Any other error is a broken test, and proves nothing.
_MUST_FAIL = pytest.mark.xfail(
    strict=True, raises=(AssertionError, pytest.fail.Exception, ValueError, OSError)
)


def proves(*names):
    PROVEN.update(names)
    failing = (pytest.param(name, marks=_MUST_FAIL, id=f"{name} ignored") for name in names)
    cases = pytest.mark.parametrize(
        "_ignored_option", [pytest.param(None, id="as set"), *failing], indirect=True
    )
    return lambda test: cases(pytest.mark.usefixtures("_ignored_option")(test))
