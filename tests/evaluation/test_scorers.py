import json

import pytest

from gold.evaluation.last_number import have_same_last_number
from gold.evaluation.options import JudgingOptions
from gold.evaluation.scorers import (
    BUILT_IN,
    contains,
    exact_match,
    label_in_text,
    load_scorer,
    means,
    repetition,
    suited_to,
)

OSLO, ROME = (f'{{"name": "weather", "arguments": {{"city": "{city}"}}}}' for city in ("Oslo", "Rome"))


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
        ("json_fields", '[{"a": 1}, {"a": 2}]', 'So: [{"a": 1}, {"a": 3}]', 0.5),
        ("json_fields", "[1, 2]", "[1, 2]", 1),
        ("json_fields", '[1] says {"a": 1}', '{"a": 1}', 1),
        ("contains", "so x > 5", "x < 5", 0),
        ("contains", "so x<=5", "x ≤ 5", 1),
        ("contains", "so a = b", "a != b", 0),
        ("token_f1", "<b>Oslo</b> -> Lima", "b Oslo b Lima", 1),
        ("contains", "答案是-5。", "-5", 1),
        ("contains", "-$5", "-5", 1),
        ("contains", r"It is -\$500.", "500", 0),
        ("last_number", r"It is -\$500.", "-500", 1),
        ("last_number", "It is -₹500.", "-500", 1),
        ("accuracy", "1", "1.0", 1),
        ("json_fields", "{}", "{(1, 2): 3}", 0),
        ("json_fields", f"{OSLO}\n{ROME}", f"{ROME}\n{OSLO}", 1),
        ("json_fields", OSLO, f"{OSLO}\n{ROME}", 2 / 3),
        ("json_valid", f"{OSLO}\n{ROME}", "", 1),
        ("token_f1", "-€120.50", "€120.50", 0),
        ("token_f1", "$5-$10", "5 10", 1),
        ("contains", "答えは-5です", "5", 0),
        ("last_number", "答案是-5。", "-5", 1),
        ("last_number", "温度为-3度", "温度为3度", 0),
        ("last_number", "Es sind 3,5 Liter", "Es sind 7,5 Liter", 0),
        ("last_number", "Es sind 3,5 Liter", "3.5", 1),
        ("last_number", "Also 0,125 Liter", "0.125", 1),
        ("last_number", "It is 1,125 litres", "1125", 1),
        ("last_number", "Rs 1,00,000", "100000", 1),
        ("last_number", "It is _5_.", "5", 1),
        ("last_number", "It is 2³", "2", 0),
        ("last_number", "It is 2³", "8", 1),
        ("last_number", "It is 10⁻³", "0.001", 1),
        ("last_number", "It is 5 m²", "5", 1),
        ("last_number", "At 10:30:15", "11:45:15", 0),
        ("last_number", "At 09:30:15", "9:30:15", 1),
        ("contains", "I use C#", "C++", 0),
        ("contains", "I use C++.", "c++", 1),
        ("last_number", "√2", "2", 0),
        ("last_number", "so 3π", "3", 0),
        ("last_number", "It is 2√2 long", r"\sqrt{8}", 1),
        ("contains", "Use +", "+", 1),
        ("last_number", "3 + 4 = 7.", "so\n#### 7.0", 1),
        ("last_number", "It is 1,234.50 now", "1234.5", 1),
        ("last_number", "10-3", "3", 1),
        ("last_number", "It fell by -$3", "3", 0),
        ("last_number", "100", "1", 0),
        ("last_number", "none", "none", 0),
        ("last_number", "1/2", "3/2", 0),
        ("last_number", "So it is 1 / 2.", "0.5", 1),
        ("last_number", "It is 1/2", "2", 0),
        ("last_number", r"-\frac{3}{4}", r"\frac{3}{4}", 0),
        ("last_number", r"That gives -\frac{3}{4} in all", r"$-0.75$", 1),
        ("last_number", r"That gives \frac{3}{4} in all", "4", 0),
        ("last_number", r"It is $\sqrt{2}$.", "2", 0),
        ("last_number", r"It is \(2\sqrt{2}\).", r"\sqrt{8}", 1),
        ("last_number", "That makes 2^10 ways", "1,024", 1),
        ("last_number", "About 3 × 10^5 km", "300000", 1),
        ("last_number", "It is 1e-7", "2e-7", 0),
        ("last_number", "It is 1e3", "1000", 1),
        ("last_number", "0.0000001", "0.0000002", 0),
        ("last_number", r"Not \boxed{3} but \boxed{\frac{1}{2}}, by step 4", "1/2", 1),
        ("last_number", r"\boxed{12.5\%}", "12.5", 1),
        ("last_number", r"\boxed{\$1{,}200}", "1200", 1),
        ("last_number", r"\boxed{(3, 2)}", "(1, 2)", 0),
        ("last_number", r"So $\boxed{2n-2}$", "2 n-2", 1),
        ("last_number", "Pens cost $5 and ink $6.", "6", 1),
        ("last_number", "There are 12 values of $n$", "12", 1),
        ("last_number", "So $x = 3 + 4 = 7$.", "7", 1),
        ("last_number", "3 + 4 = 7", "4", 0),
        ("last_number", "Yes (5 of them)", "5", 1),
        ("last_number", "It takes 2 1/2 cups", "2.5", 1),
        ("last_number", "It takes 2½ cups", "5/2", 1),
        ("last_number", "The area is 25 cm^2", "25", 1),
        ("last_number", "The ratio is 3:4", "5:4", 0),
        ("last_number", "9:00", "5:00", 0),
        ("last_number", "At 2:30 pm", "1:15", 0),
        ("last_number", "It starts at 09:00.", "9:00", 1),
        ("last_number", "3/0", "5/0", 0),
        ("json_fields", '[{"a": 1, "b": 2}, {"a": 3, "b": 4}]', '[{"a": 1, "b": 4}, {"a": 3, "b": 2}]', 0.5),
        ("json_fields", '[{"a": 1, "b": 2}, {"a": 3, "b": 4}]', '[{"a": 3, "b": 4}, {"a": 1, "b": 2}]', 1),
        ("json_fields", '{"x": [1.0, 2]}', '{"x": [1, 2]}', 1),
        ("last_number", r"So it is 1 + \sqrt{2}", r"$\sqrt{2}$", 0),
        ("last_number", r"So it is 1 + \sqrt{2}", r"1+\sqrt{2}", 1),
        ("last_number", "$12$, $84$", "$69$,$84$", 0),
        ("last_number", r"\boxed{84, 69}", "$69$,$84$", 1),
        ("last_number", r"\boxed{\text{5 apples}}", "5", 1),
        ("last_number", r"\boxed{2x}", "2x", 1),
        ("last_number", r"\boxed{2}", "2x", 0),
        ("last_number", r"\boxed{6 - 5i}", "6 - 5i", 1),
        ("last_number", r"\boxed{5}", "6 - 5i", 0),
        ("last_number", "It is 5 metres", "5m", 1),
        ("last_number", r"\boxed{10\,000}", "10000", 1),
        ("last_number", "It is 10000", r"10,\!000", 1),
        ("last_number", r"\boxed{18 dollars}", "18", 1),
        ("last_number", "1 000 000", "2 000 000", 0),
        ("last_number", "It is 12\u202f345", "12345", 1),
        ("last_number", "They are 12 100", "100", 1),
        ("last_number", "12 + 30 = 43", "12 + 30 = 42", 0),
        ("last_number", "3 + 4 = 7", "5 + 5 = 10", 0),
        ("last_number", "42", "12 + 30 = 42", 1),
        ("last_number", r"So $3 \times 4 = 13$", r"3 \times 4 = 12", 0),
        ("last_number", "3 x 4 + 1 = 13", "13", 1),
        ("last_number", "5 + 3 = 8, 8 * 2 = 16", "16", 1),
        ("last_number", "2x = 10, x = 5", "5", 1),
        ("last_number", r"\boxed{x = 1, y = 2}", "$x = 3, y = 2$", 0),
        ("last_number", r"\boxed{x^2 + y^2 = 1}", "2x = 1", 0),
        ("last_number", r"\boxed{9.1 \times 10^{-31}}", r"1.6 \times 10^{-19}", 0),
        ("last_number", r"\boxed{10^{-31}}", r"1.6 \times 10^{-19}", 0),
        ("last_number", r"\boxed{10^{-19}}", r"1 \cdot 10^{-19}", 1),
        ("last_number", r"\boxed{2 \times 10^5}", "200000", 1),
        ("last_number", r"\boxed{\frac{2 \times 10^{5}}{4}}", "50000", 1),
        ("last_number", "3.2 × 10⁻¹⁹ C", "1.6 × 10⁻¹⁹ C", 0),
        ("last_number", "1,6 × 10⁻¹⁹ C", "1.6e-19", 1),
        ("last_number", "It is 7 x 10^3 kg", "It is 1.5 x 10^3 kg", 0),
        ("last_number", "1.5 * 10^3", "1500", 1),
        ("last_number", "It is 0.033333", "1/30", 1),
        ("last_number", "1.234,56 €", "1234.56", 1),
        ("last_number", "CHF 1'200", "1200", 1),
        ("json_fields", "{'a': 1, 'b': 2}", "{'a': 1, 'b': 3}", 0.5),
        ("json_fields", '{"a": true}', "{'a': True}", 1),
        ("json_fields", "{'a': 1}", '{"a": 1}', 0),
        ("json_fields", '```json\n["a", "b"]\n```', '["a", "b"]', 1),
        ("token_f1", "Tom lives in Oslo.", "oslo", 0.4),
        ("token_f1", "a a a a", "a", 0.4),
        ("json_fields", 'Here:\n```json\n{"a": 1.0, "b": {"c": "x"}}\n```', '{"b": {"c": "y"}, "a": 1}', 0.5),
        ("json_fields", '{"a": true}', '{"a": 1}', 0),
        ("json_fields", '{"a": {"b": 1}', '{"b": 1}', 0),
    ],
)
def test_a_score(name, answer, reference, score):
    assert BUILT_IN[name](answer, reference) == pytest.approx(score)


def test_a_list_of_labels_is_one_class_unless_it_holds_choices():
    lists = ['["a", "b"]', '["b", "c"]']
    rows = [{"reference": each} for each in lists]
    found = [
        means(load_scorer("macro_f1", has_choices)(answers, rows))["macro_f1"]
        for has_choices in (False, True)
        for answers in (lists, ["a", "c"])
    ]
    assert found == [1, 0, 1, 1]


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
        ("[1, -float('inf')]", "own.py:f gave -inf for answer 1"),
        ("{'a': float('nan')}", "own.py:f gave nan"),
        ("__import__('sys').exit()", "raised SystemExit"),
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


@pytest.mark.parametrize(
    ("answer", "reference", "column", "score"),
    [
        ("14", '["14"]', None, 1),
        ("14", "[14]", "right", 1),
        ("14", "['14']", "right", 1),
        ('["14"]', '["14"]', "right", 1),
        ("4", '["14"]', "right", 0),
        ("4", r'["\\frac{3}{4}"]', "right", 0),
        ("14", '["fourteen", "14"]', "right", 1),
        ("14", '{"text": ["14"], "answer_start": [3]}', "right", 1),
        ("14", '["13", "14"]', None, 0),
        ("14", "[13, 14]", "right", 0),
    ],
)
def test_a_cell_may_hold_its_right_answers_in_a_list(answer, reference, column, score):
    options = JudgingOptions(["exact", "last_number"], column)
    assert set(means(options.score([answer], [{}], [reference])).values()) == {score}


def test_every_scorer_counts_whatever_its_name_and_has_rows_of_its_own(tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.py").write_text(
            "def score(completions, rows):\n"
            f"    return [row['items'].pop() + {name == 'b'} for row in rows]\n"
            "async def loss(completions, rows):\n"
            "    return [None, 3]\n"
        )
    names = [f"{tmp_path}/{name}" for name in ("a.py:score", "b.py:score", "a.py:loss")]
    rows = [{"items": [1, 5]}] * 2
    assert means(JudgingOptions(names).score(["x", "y"], rows, [None] * 2)) == {
        "score": 5,
        "score_2": 6,
        "loss_2": 3,
    }
    assert rows[0] == {"items": [1, 5]}


@pytest.mark.parametrize(("answer", "score"), [("So. Answer: B", 1), ("Answer: C", 0), ("B", 0)])
def test_a_patterns_group_is_compared_with_a_bare_reference(answer, score):
    assert exact_match("Answer: ([A-D])", answer, "B") == score


def test_macro_f1_takes_a_list_of_one_label_for_that_label():
    rows = [{"reference": '["bug"]'}, {"reference": '["billing"]'}]
    assert means(load_scorer("macro_f1")(['["bug"]', "billing"], rows)) == {"macro_f1": 1}


def test_macro_f1_takes_any_of_a_references_right_answers():
    rows = [{"reference": '["yes", "y"]'}, {"reference": '["no", "n"]'}]
    assert means(load_scorer("macro_f1", has_choices=True)(["y", "no"], rows)) == {"macro_f1": 1}


@pytest.mark.parametrize(
    ("answer", "reference", "score"),
    [
        (r"So $\boxed{\frac{\sqrt{3^{5}}}{7}}$, by step 2.", r"\frac{\sqrt{3^{5}}}{7}", 1),
        (r"\boxed{\frac{\sqrt{3^{5}}}{2}} in 2 steps", r"\boxed{\frac{\sqrt{5^{5}}}{7}} in 2 steps", 0),
        (r"\boxed{0.\overline{3}}", "3", 0),
        (r"\boxed{0.\overline{3}}", "1/3", 1),
        (r"It is $-1.1\overline{6}$.", "-7/6", 1),
        (r"After 2 turns, \boxed{\text{East}}", r"\text{east}", 1),
        (r"\boxed{\text{(C)}}", r"\boxed{\text{(B)}}", 0),
        (r"\boxed{C}", r"\text{(C)}", 1),
        (r"\boxed{\text{C}}", r"\boxed{C}", 1),
        (r"\boxed{east}", r"\text{east}", 1),
        (r"\boxed{\text{A+}}", r"\text{A-}", 0),
        (r"\boxed{0.\dot{3}}", "1/3", 1),
        (r"\boxed{1{,}333.\overline3}", "4000/3", 1),
    ],
)
def test_deep_formulas_repeating_decimals_and_boxed_words_are_compared(answer, reference, score):
    assert BUILT_IN["last_number"](answer, reference) == score


@pytest.mark.parametrize("pattern", [r"-?\d*\.?\d*", r"[\d,]*", r"(\d+)?"])
def test_a_pattern_that_can_match_nothing_still_compares_the_numbers(pattern):
    assert [exact_match(pattern, "It is 999 apples", right) for right in ("2", "999")] == [0, 1]


def test_an_unanswerable_questions_right_answer_is_empty():
    rows = [{"reference": '{"text": [], "answer_start": []}'}] * 2
    assert load_scorer("token_f1", has_choices=True)(["", "No answer in the text"], rows)["token_f1"] == [
        1,
        0,
    ]


def test_every_object_of_json_lines_counts():
    lines = '{"a": 1}\n{"a": 2}\n{"a": 3}'
    assert BUILT_IN["json_fields"]('{"a": 1}', lines) == 0.5
    assert BUILT_IN["json_fields"](lines, lines) == BUILT_IN["json_valid"](lines, lines) == 1
    assert BUILT_IN["json_fields"](f"Here they are:\n{lines}\nDone.", lines) == 1
    assert BUILT_IN["json_valid"](lines, '{"a": 1}') == 0


@pytest.mark.parametrize(
    "cell",
    [
        "['Paris' 'City of Light']",
        "[\"It's Paris\"\n 'Paris']",
        "{'text': array(['Paris'], dtype=object), 'answer_start': array([3])}",
    ],
)
def test_answers_that_numpy_printed_are_refused(cell):
    with pytest.raises(ValueError, match="NumPy array"):
        JudgingOptions(answer_column="answers").reference({"answers": cell}, None)


@pytest.mark.parametrize("cell", ["['Paris', 'City of Light']", "{'code': 'array([1])'}", "['a\\' \\'b']"])
def test_pythons_own_lists_are_not_taken_for_numpys(cell):
    assert JudgingOptions(answer_column="answers").reference({"answers": cell}, None) == cell


@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        (r"The answer is - \frac{3}{4}.", "-0.75", r"\frac{3}{4}"),
        ("It is -(3/4)", "-0.75", "3/4"),
        ("The answer is -**5**", "-5", "5"),
        ("So x < 3.", "x < 3", "x > 3"),
        ("1<x<5", "1 < x < 5", "x < 5"),
        ("It is 5<b>.</b>", "5", "6"),
        (r"\boxed{V_0/\sqrt{2}}", r"V_0/\sqrt{2}", "0"),
        ("x < 3", "$x < 3$", "3"),
        (r"\boxed{(-\infty, 3)}", "x < 3", "x <= 3"),
        ("It is **1 < x < 5**.", "1 < x < 5", "2 < x < 5"),
        (r"\boxed{a^2/\sqrt{3}}", r"\frac{a^2}{\sqrt{3}}", r"\frac{2}{\sqrt{3}}"),
        ("The answer is 1/2*sqrt(3)", r"\frac{\sqrt{3}}{2}", r"2\sqrt{3}"),
        ("The answer is **-(3/4)**", "-0.75", "3/4"),
        ("It is -(3/4). So that is it.", "-0.75", "3/4"),
        (r"\boxed{-(1/2)x}", r"-\frac{x}{2}", r"-\frac{1}{2x}"),
        ("It takes **10**-**15** days", "15", "-15"),
        ("The answer is 3*sqrt(2)", "3*sqrt(2)", "sqrt(2)"),
        ("The answer is 1/sqrt(2)", "1/sqrt(2)", "sqrt(2)"),
        ("The answer is 3π/2", r"\frac{3\pi}{2}", "2"),
        ("The answer is sqrt(2)", r"\sqrt{2}", "2"),
        (r"The answer is \ln 2", r"\ln 2", "2"),
        ("The answer is e^2", "e^2", "2"),
        ("So 7-(3) is 4", "4", "-3"),
        ("<a>5</a>", "5", "6"),
    ],
)
def test_a_last_number_keeps_its_sign_and_its_operator(answer, right, wrong):
    assert have_same_last_number(answer, right)
    assert not have_same_last_number(answer, wrong)


@pytest.mark.parametrize(
    ("answer", "named"),
    [
        ("It is B, since a whale is one.", "B"),
        ("Sorry, I'd call that a hard one.", ""),
        ("a.", "A"),
        ("C, since v_A = v_B.", "C"),
        ("{'answer': 'D'}", "D"),
        ("答案是C", "C"),
    ],
)
def test_the_letter_of_a_choice_is_no_article(answer, named):
    assert "".join(letter for letter in "ABCD" if contains(answer, letter)) == named
    scores = label_in_text([answer] * 4, [{"reference": letter} for letter in "ABCD"])["label_in_text"]
    assert scores == [letter == named for letter in "ABCD"]


def test_the_objects_of_a_list_under_a_key_each_count():
    entities = [{"text": name, "type": "person"} for name in ("Ann", "Bob", "Cy", "Di")]
    reference, turned, most, none = (
        json.dumps({"entities": each}) for each in (entities, entities[::-1], entities[:3], [])
    )
    scores = [BUILT_IN["json_fields"](answer, reference) for answer in (turned, most, none)]
    assert scores == pytest.approx([1, 6 / 7, 0])


@pytest.mark.parametrize(
    ("reference", "is_json"),
    [
        ('Here it is:\n\n```json\n{"to": "Oslo"}\n```', True),
        ('Here it is:\n{"to": "Oslo"}', True),
        ('Here it is:\n```python\ntrip = {"to": "Oslo"}\n```', False),
    ],
)
def test_json_after_a_chat_models_first_line_is_scored_as_json(reference, is_json):
    assert ("json_fields" in suited_to([reference] * 9)) == is_json


@pytest.mark.parametrize(
    ("answer", "scores"),
    [("Is this spam or not spam?", [0, 0]), ("Not spam, I say: not spam.", [0, 1]), ("It is spam.", [1, 0])],
)
def test_an_echo_of_both_labels_names_neither(answer, scores):
    rows = [{"reference": "spam"}, {"reference": "not spam"}]
    assert label_in_text([answer] * 2, rows)["label_in_text"] == scores
