import pytest

from gold.data.holdout import Prompts
from gold.options.data import ColumnOptions

ROWS = [{"question": f"Q{number % 20}", "answer": str(number)} for number in range(40)]


def split(rows, size):
    held = Prompts(rows, ColumnOptions()).hold_out(size)
    kept = [row for number, row in enumerate(rows) if number not in held.numbers]
    return [[row.get("question") for row in part] for part in (kept, held.of(rows))]


@pytest.mark.parametrize("size", [0.2, 8])
def test_no_prompt_is_on_both_sides_whatever_the_order(size):
    kept, held = split([*ROWS, {"note": "unusable"}], size)
    assert (len(kept), len(held)) == (33, 8)
    assert set(kept).isdisjoint(held)
    assert set(split(ROWS[::-1], size)[1]) == set(held)


def test_something_must_be_left_to_train_on():
    with pytest.raises(ValueError, match="leaves none of the 40 rows"):
        split(ROWS, 40)
