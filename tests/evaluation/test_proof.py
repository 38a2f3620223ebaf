"""What a comparison says about answers that are known: its tables, its verdict and its page."""

import html
import json
import re

import pytest

from gold.data.rows import read_row
from gold.evaluation import tables
from gold.evaluation.answers import Answer
from gold.evaluation.comparison import ModelResult, prepare_comparison
from gold.evaluation.estimates import Estimates
from gold.evaluation.options import JudgingOptions
from gold.evaluation.report import Report, visible
from gold.evaluation.tables import all_tables
from gold.options.data import ColumnOptions


def compared(references, answers, columns=None, prompts=None, **options):
    """`answers` are by model. One that is named "teacher" is that."""
    prompts = prompts or [f"Row {number}?" for number in range(len(references))]
    rows = [
        {"question": prompt, "answer": text} | (columns[number] if columns else {})
        for number, (prompt, text) in enumerate(zip(prompts, references, strict=True))
    ]
    examples = [read_row(row, ColumnOptions()) for row in rows]
    comparison = prepare_comparison(rows, examples, JudgingOptions(**options), None)
    comparison.has_teacher = "teacher" in answers
    comparison.results = [
        ModelResult(name, [Answer(text, "", True, []) for text in texts]) for name, texts in answers.items()
    ]
    comparison.score()
    return comparison


def counting(rows, **right):
    """Each model has so many of the first rows right."""
    references = [f"item {number}" for number in range(rows)]
    answers = {name: references[:count] + ["no"] * (rows - count) for name, count in right.items()}
    return compared(references, answers, scorers=["exact"])


def verdict(comparison):
    return str(tables.verdict(Estimates(comparison)))


def cells(comparison, kind):
    table = next(each for each in all_tables(Estimates(comparison)) if each.kind == kind)
    return {line[0].text: [cell.text for cell in line[1:]] for line in table.lines}


def test_two_rows_in_24_could_be_chance_and_the_verdict_says_how_many_would_tell():
    lines = verdict(counting(24, before=0, tuned=21, after=23, teacher=23)).splitlines()
    assert lines == [
        'By exact, "after":',
        '- is clearly better than "before", by 0.958.',
        '- is 0.083 ahead of "tuned", which could be chance. About 72 rows in all would tell.',
        '- is level with "teacher", but the rows leave room for -0.14 to +0.14.',
    ]
    assert 'clearly better than "tuned"' in verdict(counting(72, tuned=63, after=69))


def test_the_gap_closed_is_blank_where_the_gap_could_be_chance():
    assert cells(counting(24, before=0, after=12, teacher=24), "scores")["exact"][-1] == "50%"
    assert cells(counting(24, before=0, after=24, teacher=12), "scores")["exact"][-1] == ">100%"
    assert cells(counting(24, before=20, after=21, teacher=22), "scores")["exact"][-1] == ""


def test_rows_with_one_prompt_count_as_one():
    answers = {"a": ["no"] * 30, "b": ["yes"] * 30}
    assert "clearly" in verdict(compared(["yes"] * 30, answers))
    assert "could be chance" in verdict(compared(["yes"] * 30, answers, prompts=["Why?", "How?"] * 15))


def test_a_classifier_gets_accuracy_macro_f1_and_a_confusion_matrix():
    references = ["cat"] * 4 + ["dog"] * 2 + ["A+", "A+"]
    comparison = compared(references, {"model": ["Cat.", "cat", "cat", "dog", "dog", "fish", "A-", "a+"]})
    metrics = comparison.results[0].metrics
    assert (comparison.main_score, metrics["accuracy"]) == ("accuracy", 5 / 8)
    assert metrics["macro_f1"] == pytest.approx((6 / 7 + 2 / 4 + 2 / 3) / 3)
    assert cells(comparison, "confusion") == {"a+": list("1001"), "cat": list("0310"), "dog": list("0011")}


def test_json_gets_its_validity_and_a_score_for_each_field():
    references = [
        '{"name": "Ann", "home": {"city": "Oslo"}}',
        '{"name": "Bo"}',
        '{"name": "Cy"}',
        '{"name": "Di"}',
    ]
    answers = [
        references[0],
        '{"name": "Bo", "home": {"city": "Rome"}}',
        'So: {"name": "Cy"}',
        '{"name": "Di"',
    ]
    comparison = compared(references, {"model": answers})
    assert (comparison.main_score, comparison.results[0].metrics["json_valid"]) == ("json_fields", 0.5)
    assert cells(comparison, "fields") == {"name": ["0.750"], "home.city": ["0.500"]}


def test_other_answers_get_neither():
    comparison = counting(8, model=4)
    assert compared(comparison.references, {"model": ["x"] * 8}).score_names == [
        "exact",
        "contains",
        "token_f1",
    ]


def test_any_score_is_broken_down_by_a_column():
    columns = [{"Topic": topic} for topic in ("b", "a", "a", None)]
    answers = {"model": ["1", "2", "no", "4"]}
    comparison = compared(list("1234"), answers, columns, scorers=["exact"], group_by="topic")
    assert cells(comparison, "groups") == {"(none)": ["1", "1.000"], "a": ["2", "0.500"], "b": ["1", "1.000"]}
    assert [each["value"] for each in Estimates(comparison).as_json()["groups"]] == [1, 0.5, 1]
    with pytest.raises(ValueError, match="no column 'theme'"):
        compared(list("1234"), answers, columns, group_by="theme")


def test_the_page_opens_with_the_verdict_and_the_losses_and_reaches_every_row(tmp_path):
    page = Report("Title", counting(250, before=240, after=228)).save(tmp_path).read_text()
    order = [
        page.index(text) for text in ('id="verdict"', 'id="scores"', "is worse: 12 of 250", 'id="row-0"')
    ]
    assert order == sorted(order)
    assert re.findall(r"Row (\d+), worse than", page) == [str(number) for number in range(229, 239)]
    assert re.findall(r'href="#row-(\d+)"', page) == ["238", "239"]
    assert re.findall(r'id="row-(\d+)"', page) == [str(number) for number in range(250)]
    assert len((tmp_path / "gold_eval.jsonl").read_text().splitlines()) == 250


def test_names_and_answers_stay_text_everywhere(tmp_path):
    evil = "<img src=x>\x1b[2J|*"
    references = [json.dumps({evil: number}) for number in range(4)]
    columns = [{"group": evil}] * 4
    report = Report(
        evil, compared(references, {evil: [evil] * 4, "b": references}, columns, group_by="group")
    )
    frame = html.unescape(report._repr_html_().partition('srcdoc="')[2].partition('"')[0])
    for text in (report.save(tmp_path).read_text(), frame):
        assert "<img" not in text
        assert "&lt;img" in text
    assert "\x1b" not in str(report) + report.as_markdown()
    assert r"\<img src=x\>\\x1b\[2J\|\*" in report.as_markdown()
    assert "by group" not in report.as_markdown()


def scored_by(tmp_path, expression, answers, *more):
    """Compares `answers` by a scorer that is `expression` of the `completions`."""
    (tmp_path / "own.py").write_text(f"def own(completions, rows):\n    return {expression}")
    references = ["yes"] * len(answers["a"])
    return compared(references, answers, scorers=[f"{tmp_path}/own.py:own", *more])


def test_a_difference_is_over_the_rows_that_both_models_have(tmp_path):
    answers = {"a": ["yes"] * 20 + ["no"] * 40, "b": ["yes"] * 20 + [""] * 40}
    comparison = scored_by(
        tmp_path, "[float(each == 'yes') if each else None for each in completions]", answers
    )
    assert 'is level with "a"' in verdict(comparison)
    assert "own leaves other rows out for each model, up to 40" in str(Report("", comparison))


@pytest.mark.parametrize(("rows", "words"), [(2, "could be chance"), (12, "clearly better")])
def test_the_scale_of_a_score_does_not_change_the_verdict(tmp_path, rows, words):
    answers = {"a": ["no"] * rows, "b": ["yes"] * rows}
    assert words in verdict(scored_by(tmp_path, "[100 * (each == 'yes') for each in completions]", answers))


def test_the_verdict_is_on_the_first_scorer_even_if_that_has_no_interval(tmp_path):
    answers = {"a": ["yes"] * 12, "b": ["no"] * 12}
    said = verdict(scored_by(tmp_path, "float('no' in completions)", answers, "exact"))
    assert said == 'By own, "b":\n- has 1.000, and "a" 0.000. With no interval, that could be chance.'


def test_labels_may_be_wrapped_or_end_in_another_full_stop_and_a_group_has_its_own_classes():
    references, columns = ['["正面"]'] * 4 + ['["负面"]'] * 2, [{"kind": kind} for kind in "aaaabb"]
    answers = {"model": ["正面。"] * 3 + ["负面"] * 3}
    comparison = compared(references, answers, columns, scorers=["macro_f1"], group_by="kind")
    assert cells(comparison, "confusion") == {"正面": list("310"), "负面": list("020")}
    assert cells(comparison, "groups") == {"a": ["4", f"{6 / 7:.3f}"], "b": ["2", "1.000"]}


def test_an_invented_field_and_nan_are_mistakes():
    comparison = compared(
        ['{"a": 1}', "{}"], {"model": ['{"a": 1}', '{"a": NaN}']}, scorers=["json_by_field,json_valid"]
    )
    assert (comparison.results[0].metrics["field: a"], comparison.results[0].metrics["json_valid"]) == (
        0.5,
        0.5,
    )


def test_one_chance_repeat_does_not_make_answers_labels():
    answers = ["Sure.", "Sure.", "I can help you", "Paris is nice", "Hello there friend"]
    assert "accuracy" not in compared(answers, {"model": answers}).results[0].scores


def test_passages_in_system_turns_count_each_under_a_few_stock_questions():
    rows = [{"system": f"Text {n}", "question": f"Question {n % 3}?", "answer": "So."} for n in range(24)]
    examples = [read_row(row, ColumnOptions()) for row in rows]
    assert len(set(prepare_comparison(rows, examples, JudgingOptions(), None).prompts)) == 24


def test_three_held_out_labels_are_scored_as_labels():
    comparison = compared(["spam", "not spam", "spam"], {"model": ["ot spam", "spam", "ot spam"]})
    assert comparison.results[0].scores["accuracy"] == [0, 0, 0]


@pytest.mark.parametrize(
    ("questions", "systems", "count"),
    [(["Why?", "why? ", "How?"], 3, 2), (["Summarise this."], 3, 3), (["Summarise.", "Translate."], 20, 40)],
)
def test_one_question_counts_once_unless_its_system_turn_holds_the_matter(questions, systems, count):
    rows = [
        {"system": f"Text {n}", "question": each, "answer": "So."}
        for each in questions
        for n in range(systems)
    ]
    examples = [read_row(row, ColumnOptions()) for row in rows]
    assert len(set(prepare_comparison(rows, examples, JudgingOptions(), None).prompts)) == count


@pytest.mark.parametrize(
    ("asked", "count"),
    [
        ([(f"Text {n}", each) for n in range(40) for each in ("Summarise this.", f"Who is {n}?")], 80),
        (
            [*((f"Text {n}", "Summarise this.") for n in range(40)), *(("", f"Why {n}?") for n in range(45))],
            85,
        ),
        ([(f"Be {n}.", f"Why {each}?") for n in range(4) for each in range(3)], 3),
        ([(f"Text {n}", f"Why {each}?") for n in range(10) for each in range(5)], 50),
    ],
)
def test_each_question_is_found_to_be_a_stock_one_or_not(asked, count):
    rows = [{"system": system, "question": question, "answer": "So."} for system, question in asked]
    examples = [read_row(row, ColumnOptions()) for row in rows]
    assert len(set(prepare_comparison(rows, examples, JudgingOptions(), None).prompts)) == count


def test_only_control_characters_are_escaped():
    ordinary = "Ça va\xa0? 1\u202f000 今日は\u3000晴れ\u200b \u200f \xad"
    assert visible(f"{ordinary}\x1b\u202e\n", kept="\n") == f"{ordinary}\\x1b\\u202e\n"


def test_labels_in_sentences_are_judged_by_the_label_that_they_name():
    labels = ["spam", "not spam"] * 12
    answers = {
        "before": ["Is it spam or not spam or ham?"] * 24,
        "after": [f"It is {label}." for label in labels],
        "teacher": [f"That is {label}!" for label in labels],
    }
    comparison = compared([*labels[:-2], "ham", "ham"], answers)
    assert verdict(comparison).startswith('By label_in_text, "after":\n- is clearly better than "before"')
    assert comparison.last_student.metrics["label_in_text"] == 22 / 24
    bare = compared(labels, {"before": ["no"] * 24, "after": labels})
    assert verdict(bare).startswith("By accuracy")
    assert "label_in_text" not in cells(bare, "scores")


def test_a_plain_reply_among_json_is_scored_by_its_words():
    references = ['{"a": 1}'] * 16 + ["I cannot help."] * 8
    comparison = compared(references, {"inventing": ['{"a": 1}'] * 24, "after": references})
    assert [result.metrics["json_fields"] for result in comparison.results] == [16 / 24, 1]


def test_a_teacher_that_says_nothing_or_is_cut_off_is_no_sound_reference():
    silent = compared([None] * 4, {"after": [""] * 4, "teacher": [""] * 4})
    assert (silent.references, "exact" in silent.last_student.metrics) == ([None] * 4, False)
    cut = compared([None] * 4, {"after": ["a b"] * 4, "teacher": ["a"] * 4})
    cut.results[-1].answers[0] = Answer("a", "", False, [])
    assert "The teacher's own answers are unfinished in 1" in tables.note(Estimates(cut))


def test_a_difference_too_small_to_print_is_not_called_clear():
    comparison = compared(["a"] * 24, {"before": [], "after": []})
    for result, bits in zip(comparison.results, (1.0, 1.0001), strict=True):
        result.bits, result.metrics = [(bits * n, 12.5) for n in range(1, 25)], {"bits_per_byte": bits}
    assert verdict(comparison).endswith('is level with "before".')
    assert cells(comparison, "differences")["bits_per_byte"] == ["+0.000 next to nothing"]
