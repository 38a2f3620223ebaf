"""Rows that each can be read are refused where together they show a layout that would be taught wrongly."""

import pytest

from gold.data.rows import read_row
from gold.options.data import ColumnOptions, PromptRules
from support import chat, tokenizer

STRICT = ColumnOptions.columns_of(ColumnOptions(), PromptRules(True, is_strict=True))
TEXTS = [f"Ann {number} wrote it." for number in range(4)]


def templated(text):
    return tokenizer("bytes").apply_chat_template(chat("Who?", text)["messages"], tokenize=False)


@pytest.mark.parametrize(
    ("make_row", "fault"),
    [
        (lambda text: {"text": "<s>[INST] Who? [/INST] " + text}, "written in a chat template"),
        (lambda text: {"text": templated(text)}, "written in a chat template"),
        (lambda text: {"text": text + tokenizer("bytes").eos_token}, "gold adds each model's own stop token"),
        (lambda text: chat("Who?", text + tokenizer("pieces").eos_token), "end with '</s>'"),
    ],
)
def test_a_models_markers_are_not_taught_as_text(make_trainer, make_row, fault):
    with pytest.raises(ValueError, match=fault):
        make_trainer(train_dataset=list(map(make_row, TEXTS)))
    among_others = [make_row(TEXTS[0]), *(chat("Why?", text) for text in TEXTS)]
    assert len(make_trainer(train_dataset=among_others)._run.parts.training.usable) == 5


def test_answers_in_html_may_end_on_a_tag(make_trainer):
    rows = [chat("Strike it.", f"<s>{text}</s>") for text in TEXTS]
    assert len(make_trainer(train_dataset=rows)._run.parts.training.usable) == 4


@pytest.mark.parametrize("column", ["text", "document"])
def test_no_single_row_loses_a_text_that_the_others_are_about(make_trainer, column):
    rows = [{"question": "Which one?", column: f"No. {n}, paid in May", "answer": str(n)} for n in (7, 8)]
    rows.append({"question": "Which one?", column: "Which one? 4471", "answer": "4471"})
    with pytest.raises(ValueError, match=r"in train_dataset\[2\] it seems to repeat the row"):
        make_trainer(train_dataset=rows)


def test_a_querys_passage_is_read_though_it_holds_the_answer():
    example = read_row({"query": "Who wrote it?", "text": "Ann wrote the book.", "answer": "Ann"}, STRICT)
    assert (example.question, example.completion) == ("Who wrote it?\n\nAnn wrote the book.", "Ann")


def test_answers_to_one_prompt_are_not_taught_without_their_input(make_trainer):
    rows = [{"Prompt": "Sum it up.", "Email": text, "Response": text[:5]} for text in TEXTS]
    with pytest.raises(ValueError, match=r"the same prompt, and no model reads the columns \['email'\]"):
        make_trainer(train_dataset=rows)


@pytest.mark.parametrize("choices", [{"opa": "Ann", "opb": "Bob"}, {"Answer A": "Ann", "Answer B": "Bob"}])
@pytest.mark.parametrize(
    "answer", ["B", "B)", "answer_b", "2", "B. Bob did.", "**B**\n\nBob did.", "2) Bob\nHe did.", "Bob", None]
)
def test_choices_are_not_left_unread_under_other_names(choices, answer):
    with pytest.raises(ValueError, match="no model would read its columns"):
        read_row({"question": "Who?", "answer": answer, **choices}, STRICT)


def test_pubmedqas_labels_stay_out_of_the_prompt():
    context = {"contexts": ["It helps."], "labels": ["RESULTS"], "reasoning_required_pred": ["y", "e", "s"]}
    example = read_row({"question": "Does it?", "context": context, "answer": "yes"}, STRICT)
    assert example.question == "Does it?\n\nIt helps."


def test_many_answers_to_each_of_many_prompts_are_no_instruction(make_trainer):
    rows = [{"question": f"Q {n // 32}", "answer": f"A {n}", "feedback": f"Fine {n}!"} for n in range(640)]
    assert len(make_trainer(train_dataset=rows)._run.parts.training.usable) == 640


@pytest.mark.parametrize(
    ("columns", "read"),
    [
        ({"body": "Who wrote the book? Be quick."}, "Be quick."),
        ({"input": {"about": "Acme", "contexts": ["Ann did."], "labels": []}}, "Acme"),
        ({"answer_a": "Bob", "answer_b": "Cy"}, "Who"),
    ],
)
def test_what_only_looks_like_such_a_layout_is_read(columns, read):
    assert read in read_row({"question": "Who wrote the book?", "answer": "Ann", **columns}, STRICT).question


@pytest.mark.parametrize("ending", ["</s>", "\nDid this answer help you?"])
def test_a_body_that_is_the_row_written_out_is_not_read(ending):
    row = {
        "question": "Who?",
        "answer": "Ann wrote all of it.",
        "body": f"Q: Who?\nA: Ann wrote all of it.{ending}",
    }
    assert read_row(row, STRICT).question == "Who?"


def test_bodies_that_are_mostly_their_answers_are_refused(make_trainer):
    answers = [f"Ann wrote {count} of them." for count in range(4)]
    rows = [{"question": f"Who {each[10]}?", "answer": each, "body": f"<p>{each}</p>"} for each in answers]
    with pytest.raises(ValueError, match="'body' of train_dataset seems to give the answer away"):
        make_trainer(train_dataset=rows)


def test_one_text_that_needs_no_edit_is_read_like_the_others(make_trainer):
    rows = [
        {"prompt": "Mend it.", "body": f"She go to {n}.", "completion": f"She goes to {n}."} for n in "AB"
    ]
    rows.append(
        {
            "prompt": "Mend it.",
            "body": "It is already quite right.",
            "completion": "It is already quite right.",
        }
    )
    assert len(make_trainer(train_dataset=rows)._run.parts.training.usable) == 3
    assert read_row(rows[-1], STRICT).question == "Mend it.\n\nIt is already quite right."


@pytest.mark.parametrize(
    ("question", "answer", "article"),
    [
        ("How do I log in?", "", "Help. How do I log in? Press the red button."),
        (
            "Where is it?",
            "Oslo",
            "Where is it? The hall stands in Oslo, and has done so for a hundred years.",
        ),
        ("Total", "441", "Invoice 7\nTotal: 441"),
        ("Date of birth", "3 May 1990", "Name: Ann Lee\nDate of birth: 3 May 1990\nPhone: 0113"),
        ("Seller", "Acme Ltd", "Seller\nName: Acme Ltd\nCity: Leeds"),
        ("Дата рождения", "3 мая", "Имя: Анна\nДата рождения: 3 мая"),
        ("E-mail", "ann@lee.org", "Name: Ann Lee\nE-mail\nann@lee.org"),
        ("What is the capital of Peru?", "Lima", "What is the capital of Chile? Its neighbour has Lima."),
    ],
)
def test_an_article_that_is_like_the_question_is_read(question, answer, article):
    assert article in read_row({"question": question, "answer": answer, "article": article}, STRICT).question


@pytest.mark.parametrize(
    ("question", "answer"),
    [
        ("Capital of France", "Paris"),
        ("请说出法国的首都", "巴黎"),
        ("ما عاصمة مصر؟", "القاهرة"),
        ("20 + 27 =", "47"),
    ],
)
@pytest.mark.parametrize(
    "form",
    [
        *("Q: {}\nA: {}", "Q: {} A: {}", "问：{}\n答：{}", "### Question: {}\nCorrect answer: {}", "{}\n{}"),
        *("[INST] {} [/INST] {}</s>", "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n{}<|im_end|>"),
    ],
)
def test_a_document_that_only_repeats_a_short_question_and_its_answer_is_not_read(question, answer, form):
    row = {"question": question, "answer": answer, "document": form.format(question, answer)}
    assert read_row(row, STRICT).question == question


def test_many_answers_to_many_conversations_are_no_instruction(make_trainer):
    greeting = chat("Hi", "Hello")["messages"]
    rows = [
        {
            "messages": greeting + chat(f"Topic {topic}?", f"Fact {at}")["messages"],
            "critique": f"Good {topic} {at}",
        }
        for topic in range(20)
        for at in range(32)
    ]
    assert make_trainer(train_dataset=rows)._run.parts.training.unusable == 0


def test_an_article_may_be_the_answer(make_trainer):
    rows = [{"prompt": f"Write of {text}", "article": f"{text} It is long."} for text in TEXTS]
    trainer = make_trainer(train_dataset=rows, dataset_completion_field="article")
    assert trainer._run.parts.training.completions == len(rows)


def test_pages_that_have_their_question_and_answer_among_much_else_are_refused(make_trainer):
    footer = "Did this page help you? Write to our help centre if it did not. " * 2
    rows = [
        {"question": f"Who {at}?", "answer": text, "body": f"Who {at}? {text} {footer}"}
        for at, text in enumerate(TEXTS)
    ]
    with pytest.raises(ValueError, match="seems to give the answer away in 4 rows"):
        make_trainer(train_dataset=rows)


@pytest.mark.parametrize("answer", ["1. Boil water.\n2. Add tea.", "Boil the water. " * 9])
def test_other_models_answers_are_no_choices(answer):
    row = {"question": "How?", "answer": answer, "answer_a": answer, "answer_b": "No idea."}
    assert read_row(row | {"answer_a": answer + " Go." * (len(answer) < 99)}, STRICT).question == "How?"


@pytest.mark.parametrize("column", ["context", "documents", "document"])
@pytest.mark.parametrize("form", [str, lambda text: [text], lambda text: [{"id": "a", "text": text}]])
def test_a_conversation_is_not_answered_without_its_passages(make_trainer, column, form):
    rows = [chat(f"Who {number}?") | {column: form(text)} for number, text in enumerate(TEXTS)]
    with pytest.raises(ValueError, match=f"without the column '{column}'.* write it into them"):
        make_trainer(train_dataset=rows)


@pytest.mark.parametrize(("answer", "blank"), [("So.", None), ("So.", ""), (None, "")])
def test_an_instruction_in_only_its_groups_first_row_is_refused(make_trainer, answer, blank):
    rows = [{"Instruction": blank, "Input": text, "Output": answer, "Context": "Of books."} for text in TEXTS]
    rows[0]["Instruction"] = "Who is it?"
    with pytest.raises(
        ValueError, match=r"3 rows such as train_dataset\[1\] have an input but no instruction"
    ):
        make_trainer(train_dataset=rows)
    assert make_trainer(train_dataset=rows, dataset_prompt_field="Input")._run.parts.training.unusable == 0


def test_a_spreadsheets_errors_are_not_taught(make_trainer):
    rows = [*(chat("Who?", text) for text in TEXTS), chat("Why?", "#N/A"), chat("#REF!", "So.")]
    with pytest.warns(UserWarning, match="(?s)2 of 6 rows.*spreadsheet's error, #N/A.*#REF!"):
        make_trainer(train_dataset=rows)
