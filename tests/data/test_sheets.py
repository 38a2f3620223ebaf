"""Sheets as people have them: any heading for the prompts, answers that are no text, and labels."""

import datetime
import json

import pytest
from datasets import load_dataset
from transformers import AutoTokenizer

from gold.cli import main
from gold.data.rows import prompt_rules, read_row
from gold.options.data import ColumnOptions
from support import tokenizer


def read(row, *names, **options):
    """As a run reads it whose models have those tokenizers."""
    rules = prompt_rules(map(tokenizer, names or ["gpt2", "bytes"]))
    return read_row(row, ColumnOptions.columns_of(ColumnOptions(**options), rules))


@pytest.mark.parametrize("heading", ["Prompt", "prompt", " PROMPT ", "question", "Instruction"])
@pytest.mark.parametrize("answer", ["completion", "Answer", "response", "output"])
def test_a_bare_prompt_is_a_users_turn_whatever_its_heading(heading, answer):
    example = read({heading: "Why?", answer: "Because."})
    assert (example.prompt, example.completion) == ([{"role": "user", "content": "Why?"}], "Because.")


def test_a_prompt_is_raw_if_no_model_has_a_template_or_if_the_user_says_so():
    assert read({"prompt": "The sky is"}, "gpt2", "pythia").prompt == "The sky is"
    assert read({"prompt": "The sky is"}, chat_prompts=False).prompt == "The sky is"


@pytest.mark.parametrize("writer", ["bytes", "pieces", "smollm2"])
@pytest.mark.parametrize("heading", ["prompt", "question"])
def test_a_prompt_that_is_written_in_a_template_stays_as_it_is(writer, heading):
    turns = [{"role": "user", "content": "Why?"}]
    text = tokenizer(writer).apply_chat_template(turns, add_generation_prompt=True, tokenize=False)
    assert read({heading: text}).prompt == text
    assert read({heading: text}, chat_prompts=True).conversational


@pytest.mark.parametrize("text", ["What does <|im_start|> mean?", "<b>Bold</b> text", "[1] Who wrote this?"])
def test_a_prompt_that_only_has_tags_in_it_is_a_turn(text):
    assert read({"prompt": text}).conversational


ANSWERS = [
    {"name": "Café", "stars": 4, "kids": None},
    {},
    ["red", "green"],
    [],
    [1, 2.5],
    [{"type": "CITY", "text": "Oslo"}],
    [{"text": "Oslo", "label": "CITY"}],
    [{"name": "Ann", "role": "chair"}],
    [{"from": "Oslo", "to": "Rome"}],
    [{"from": "A", "value": 3}],
    True,
    False,
    0,
    2.5,
]


@pytest.mark.parametrize("answer", ANSWERS, ids=json.dumps)
@pytest.mark.parametrize("chat_prompts", [None, False])
def test_an_answer_that_is_no_text_is_taught_as_json(answer, chat_prompts):
    text = json.dumps(answer, ensure_ascii=False)
    for given in (answer, text):
        assert read({"prompt": "Q", "answer": given}, chat_prompts=chat_prompts).completion == text


@pytest.mark.parametrize("blank", ["", " ", "\n", None, float("nan")])
def test_a_question_with_a_blank_answer_is_unanswered(blank):
    assert read({"Prompt": "Q", "Answer": blank}).completion is None


def test_a_date_is_taught_as_its_text_and_parts_and_turns_as_what_they_say():
    answers = (
        datetime.date(2024, 3, 4),
        [{"type": "text", "text": "Hi"}],
        [{"role": "assistant", "content": "Hi"}],
    )
    assert [read({"question": "Q", "answer": each}).completion for each in answers] == [
        "2024-03-04",
        "Hi",
        "Hi",
    ]


@pytest.mark.parametrize("label", [False, "FALSE"])
def test_a_false_label_rejects_a_row_only_in_preference_data(label):
    turns = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]
    for row in ({"prompt": "Q", "completion": "A"}, {"messages": turns}):
        with pytest.raises(ValueError, match="not to be imitated"):
            read({**row, "label": label})
    for row in ({"prompt": "Q"}, {"text": "Q"}, {"question": "Q", "answer": "A"}, {"messages": turns[:1]}):
        assert read({**row, "label": label}).weight == 1
    named = {"dataset_prompt_field": "text", "dataset_completion_field": "label"}
    assert read({"text": "Q", "label": label}, **named).completion.lower() == "false"


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_every_command_reads_a_classifiers_sheet_alike(student, teacher, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "sheet.csv").write_text("Prompt,label\nIs it spam?,true\nIs it ham?,false\n")
    short = ["--max_completion_length", "4", "--dataset_name", "sheet.csv"]
    assert main(["generate", "--teacher_model_name_or_path", teacher, *short, "--output_dir", "store"]) == 0
    stored = load_dataset("parquet", data_files="store/data/*", split="train")
    asked = [[{"role": "user", "content": text}] for text in ("Is it spam?", "Is it ham?")]
    assert [turns[0]["content"] for turns in stored["messages"]] == ["Is it spam?", "Is it ham?"]

    capsys.readouterr()
    assert main(["check", "--model_name_or_path", student, "--dataset_name", "store"]) == 0
    assert "2 usable" in capsys.readouterr().out
    assert (
        main(["check", "--model_name_or_path", student, "--teacher_model_name_or_path", teacher, *short]) == 0
    )
    templated = AutoTokenizer.from_pretrained(teacher).apply_chat_template(asked[0], tokenize=False)
    assert templated.removeprefix("<s>") in capsys.readouterr().out

    assert (
        main(["eval", "--model", student, *short, "--answer_column", "label", "--output_dir", "judged"]) == 0
    )
    lines = list(map(json.loads, (tmp_path / "judged/gold_eval.jsonl").read_text("utf-8").splitlines()))
    assert [(line["prompt"], line["reference"]) for line in lines] == list(
        zip(asked, ["true", "false"], strict=True)
    )
