import pytest

from gold.judging.scorers import BUILT_IN, load_scorer, repetition


@pytest.mark.parametrize(
    ("name", "answer", "reference", "score"),
    [
        ("exact", " Paris\n", "Paris", 1),
        ("exact", "paris", "Paris", 0),
        ("contains", "The capital is **Paris**.", "paris", 1),
        ("contains", "It is 120, or 0.12, or -12.", "12", 0),
        ("contains", "It costs $1,200.00.", "1200", 1),
        ("contains", "I do not know", "no", 0),
        ("contains", "首都是北京。", "北京", 1),
        ("contains", "यह दिल्ली है।", "दिल्ली", 1),
        ("contains", "anything", "", 0),
        ("contains", "It is 5", ".5", 0),
        ("contains", "It is 0.5", ".5", 1),
        ("last_number", "It is –5", "5", 0),
        ("json_fields", 'For {x}: {"a": 1}', '{"a": 1}', 1),
        ("contains", "Use +", "+", 1),
        ("last_number", "3 + 4 = 7.", "so\n#### 7.0", 1),
        ("last_number", "It is 1,234.50 now", "1234.5", 1),
        ("last_number", "10-3", "3", 1),
        ("last_number", "It fell by -$3", "3", 0),
        ("last_number", "100", "1", 0),
        ("last_number", "none", "none", 0),
        ("token_f1", "Tom lives in Oslo.", "oslo", 0.4),
        ("token_f1", "a a a a", "a", 0.4),
        ("json_fields", 'Here:\n```json\n{"a": 1.0, "b": {"c": "x"}}\n```', '{"b": {"c": "y"}, "a": 1}', 0.5),
        ("json_fields", '{"a": true}', '{"a": 1}', 0),
        ("json_fields", '{"a": {"b": 1}', '{"b": 1}', 0),
    ],
)
def test_a_score(name, answer, reference, score):
    assert BUILT_IN[name](answer, reference) == pytest.approx(score)


def test_repetition_counts_runs_of_words_that_came_before():
    assert [repetition(text) for text in ("", "one two three four five", "a b " * 3 + "a")] == [0, 0, 0.5]


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("0.5", {"f": 0.5}),
        ("[c == r['reference'] for c, r in zip(completions, rows)]", {"f": [1, 0]}),
        ("{'a': 1, 'b': [2, 3]}", {"a": 1, "b": [2, 3]}),
        ("[1]", "one for each row"),
        ("'1'", "must return a number"),
        ("1 / 0", "own.py:f, called with .* raised ZeroDivisionError"),
    ],
)
def test_a_users_function(tmp_path, body, expected):
    (tmp_path / "own.py").write_text(f"def f(completions, rows):\n    return {body}")
    score, arguments = load_scorer(f"{tmp_path}/own.py:f"), (["a", "b"], [{"reference": "a"}] * 2)
    if isinstance(expected, dict):
        assert score(*arguments) == expected
    else:
        with pytest.raises(ValueError, match=expected):
            score(*arguments)
