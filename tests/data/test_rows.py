"""Rows as other tools write them."""

import json
from functools import reduce

import pandas
import pytest
from datasets import Dataset

from gold import GOLDCollator
from gold.data.example import Example
from gold.data.layout import why_prompts_lack_their_input
from gold.data.messages import RefusedRowError
from gold.data.rows import prompt_rules, read_row
from gold.data.sources import open_splits
from gold.data.tensors import unpad_turns
from gold.options.data import ColumnOptions
from gold.tokens.markup import Markup
from support import Recording, aligner, chat

CALL = {"name": "tide", "arguments": {"port": "Oban", "day": None}}


def read(row, **columns):
    return read_row(row, ColumnOptions(**columns))


def from_file(path, text):
    path.write_text(text)
    return [read(row) for row in open_splits(str(path), None, False, "train")["train"]]


def supervised(row):
    pair = aligner("bytes", "pieces")
    (turns,) = unpad_turns(GOLDCollator(pair)([row]), "")
    return [pair.student.core.decode(turn.completion) for turn in turns if turn.completion]


@pytest.mark.parametrize("form", ["{}", "[{}]", "<tool_call>\n{}\n</tool_call>"])
def test_a_function_call_is_an_assistants_turn(form):
    turns = {
        "human": "When?",
        "function_call": form.format(json.dumps(CALL)),
        "observation": "12",
        "gpt": "Noon.",
    }
    row = {"conversations": [{"from": role, "value": text} for role, text in turns.items()]}
    assert supervised(row) == [json.dumps(CALL), "Noon."]


@pytest.mark.parametrize("key", ["parameters", "args", "input"])
def test_arguments_may_have_another_name(key):
    turn = {"role": "assistant", "tool_calls": [{"name": "tide", key: CALL["arguments"]}]}
    assert supervised({"messages": [*chat("Q")["messages"], turn]}) == [json.dumps(CALL)]


@pytest.mark.parametrize("name", ["loss_weight", "Loss Weight", "loss-weight", "lossWeight"])
def test_a_row_may_have_a_loss_weight(name):
    assert read({"text": "a", name: 0}).weight == 0


def test_null_arguments_survive_but_arrows_filler_does_not():
    def row(call):
        return {"messages": [{"role": "user", "content": "Q"}, {"role": "assistant", "tool_calls": [call]}]}

    assert supervised(row(CALL)) == [json.dumps(CALL)]
    calls = [{"name": "f", "arguments": {name: 1}} for name in "ab"]
    table = Dataset.from_list(
        [
            {"messages": [{"content": "", "tool_calls": None} | turn for turn in row(call)["messages"]]}
            for call in calls
        ]
    )
    assert list(map(supervised, table)) == [[json.dumps(call)] for call in calls]


@pytest.mark.parametrize("key", ["weight", "loss_weight"])
@pytest.mark.parametrize(
    ("weights", "taught", "weight"),
    [((1, 1), ["A", "B"], 1), ((0, 2), ["B"], 2), ((1, 0), ["A"], 1), ((0, 0), ["B"], 0)],
)
def test_turns_are_taught_by_their_weights(key, weights, taught, weight):
    turns = []
    for text, value in zip("AB", weights, strict=True):
        turns += [
            {"role": "user", "content": "Q", key: 0},
            {"role": "assistant", "content": [{"type": "text", "value": text}], key: value},
        ]
    assert (supervised({"messages": turns}), read({"messages": turns}).weight) == (taught, weight)


@pytest.mark.parametrize("mark", [{"label": False}, {"Label": "FALSE"}, {"kto_tag": False}, {"kto_tag": 0}])
def test_a_bad_example_is_left_out_aloud(make_trainer, mark):
    with pytest.warns(UserWarning, match="(?s)1 of 2 rows.*not to be imitated"):
        make_trainer(train_dataset=[chat("Q", "Bad") | mark, chat("Q", "Good") | {"label": True}])
    assert read({"question": "Q", "label": "false"}, dataset_completion_field="label").completion == "false"


@pytest.mark.parametrize(("lmbda", "sampled"), [(0.0, False), (1.0, True)])
def test_a_conversation_that_ends_on_the_user_teaches_its_earlier_turns(make_trainer, lmbda, sampled):
    row = {"messages": chat("Q", "A")["messages"] + chat("Thanks")["messages"]}
    assert supervised(row) == ["A"]
    trainer = make_trainer(Recording, train_dataset=[row], lmbda=lmbda, seq_kd=False, max_steps=1)
    trainer.train()
    assert ("Thanks" in trainer.processing_class.decode(trainer.samples()[0].context)) == sampled


@pytest.mark.parametrize("column", ["Prompt", "question", "ask"])
@pytest.mark.parametrize("is_chat", [False, True])
def test_one_switch_says_whether_prompts_are_chat(column, is_chat):
    named = {"dataset_prompt_field": column} if column == "ask" else {}
    assert read({column: "Q"}, **named, chat_prompts=is_chat).prompt == (
        chat("Q")["messages"] if is_chat else "Q"
    )


def test_under_trls_defaults_raw_prompts_for_a_chat_model_draw_a_warning(make_trainer, recwarn):
    for choice, count in ((False, 0), (True, 0), (None, 1)):
        make_trainer(train_dataset=[{"Prompt": "Q"}], lmbda=1.0, chat_prompts=choice, defaults="trl")
        assert sum("Set chat_prompts=True" in str(entry.message) for entry in recwarn) == count


def test_weights_as_people_write_them(tmp_path):
    path = tmp_path / "a.csv"
    assert [row.weight for row in from_file(path, "text;Weight\na;1,5\nb;0,125\nc;2\n")] == [1.5, 0.125, 2]
    for value in ("70 kg", "1,500"):
        with pytest.raises(RefusedRowError, match=f"'weight' scales a row's loss.*{value}.*rename it"):
            from_file(path, f"text;Weight\na;{value}\n")


def test_a_conversation_that_pandas_wrote_into_a_cell():
    user, assistant = chat("It's", "b")["messages"]
    assert read({"prompt": str([user]), "completion": str([assistant])}) == Example(
        [user], "b", prompt_turns=1
    )
    assert read({"question": "Q", "answer": str([{"name": "n", **assistant}])}).completion == "b"
    with pytest.raises(ValueError, match="written as a NumPy array"):
        read({"prompt": f"[{user}\n {user}]", "completion": "b"})


def test_numbers_stay_as_typed(tmp_path):
    lines = (
        '{"question": 1e3, "answer": 3.10, "weight": 0.50}\n{"messages": [{"role": "user", "content": 2.0}]}'
    )
    first, second = from_file(tmp_path / "a.jsonl", lines)
    assert (first.prompt[0]["content"], first.completion, first.weight) == ("1e3", "3.10", 0.5)
    assert second.prompt[0]["content"] == "2.0"


def test_deep_nesting_is_refused():
    with pytest.raises(RefusedRowError, match="'tools' is nested more than 64 deep"):
        read(chat("Q", "A") | {"tools": reduce(lambda inner, _: [inner], range(2000), [])})


@pytest.mark.parametrize("mode", ["keep_start", "keep_end"])
def test_the_middle_of_a_vast_message_is_never_tokenized(monkeypatch, mode):
    collator, sizes = GOLDCollator(aligner("bytes", "pieces"), max_length=32, truncation_mode=mode), []
    literal = Markup.literal
    monkeypatch.setattr(Markup, "literal", lambda self, text: sizes.append(len(text)) or literal(self, text))
    short, vast = (
        collator([chat("Q", "Start " + "204 zebras " * count + "end")]) for count in (100, 800_000)
    )
    assert all(short[key].equal(vast[key]) for key in short)
    assert max(sizes) < 10_000


def test_training_gives_the_warnings_of_gold_check(make_trainer):
    with pytest.warns(UserWarning, match="most rows are cut at max_length=24"):
        make_trainer(train_dataset=[chat("Q", "long " * 50)], max_length=24)


@pytest.mark.parametrize("key", ["text", "value", "content"])
def test_a_part_may_hold_its_text_under_several_names(key):
    question, answer = ({"type": "text", key: text} for text in ("Hi", "Hello"))
    for row in (
        chat([question], [answer]),
        chat(question, answer),
        {"question": [question], "answer": [answer]},
    ):
        example = read(row)
        assert (example.prompt, example.completion) == (chat("Hi")["messages"], "Hello")


def test_oumis_parts_give_their_images():
    parts = [
        {"type": "image_path", "content": "a.png"},
        {"type": "image_url", "content": "https://example.org/b.png"},
        {"type": "image_binary", "binary": "AAAA"},
    ]
    assert read(chat(parts)).images == ("a.png", "https://example.org/b.png", "data:;base64,AAAA")


def test_a_role_with_punctuation_is_named():
    with pytest.raises(ValueError, match=r"is from 'user:'\. Did you mean 'user'"):
        read({"messages": [{"role": "User:", "content": "Q"}]})


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"instruction": "Be brief.", "question": "Why?"}, "Be brief.\n\nWhy?"),
        ({"prompt": "Be brief.", "Question": "Why?"}, "Be brief.\n\nWhy?"),
        ({"prompt": "Be brief. Why?", "question": "Why?"}, "Be brief. Why?"),
        ({"instruction": "Read.", "input": "Why?", "context": "So."}, "Read.\n\nWhy?\n\nSo."),
        ({"instruction": "Read.", "context": "So.", "question": "Why?"}, "Read.\n\nSo.\n\nWhy?"),
    ],
)
def test_no_part_of_a_question_is_dropped(row, expected):
    assert read_row(row | {"answer": "A"}, ColumnOptions(chat_prompts=True)).question == expected


def test_a_system_prompt_opens_the_conversation():
    row = {"system_prompt": "Be brief.", "question": "Why?", "response": "So."}
    assert read(row).prompt[0] == {"role": "system", "content": "Be brief."}


def read_as_a_run_does(row, **columns):
    options = ColumnOptions(**columns)
    options.prompt_rules = prompt_rules([None])
    return read_row(row, options)


@pytest.mark.parametrize("row", [{"question": " ", "answer": "So."}, {"prompt": ""}, chat("\n", "So.")])
def test_a_blank_question_is_not_taught(row):
    with pytest.raises(ValueError, match="its prompt is blank"):
        read_as_a_run_does(row)


CHOICES = [
    ["red", "blue"],
    "['red', 'blue']",
    {"text": ["red", "blue"], "label": ["A", "B"]},
    [{"label": "A", "text": "red"}],
    {"a": "red", "b": "blue"},
    [3, 4],
]


@pytest.mark.parametrize("choices", CHOICES)
def test_a_question_is_not_asked_without_its_choices(choices):
    row = {"question": "Which?", "Choices": choices, "answer": "A"}
    with pytest.raises(RefusedRowError, match="no model would read its choices"):
        read_as_a_run_does(row)
    assert read_as_a_run_does(row, dataset_prompt_field="question").question == "Which?"


@pytest.mark.parametrize("choices", CHOICES)
def test_choices_may_repeat_what_the_question_holds(choices):
    row = {"question": "3 red or 4 blue?", "options": choices, "answer": "red"}
    assert read_as_a_run_does(row).question == "3 red or 4 blue?"


def test_an_answer_beside_a_text_is_not_dropped():
    row = {"text": "Lovely.", "answer": "positive"}
    with pytest.raises(RefusedRowError, match="set dataset_prompt_field='text'"):
        read_as_a_run_does(row)
    assert read_as_a_run_does(row, dataset_prompt_field="text").completion == "positive"
    assert read_as_a_run_does({"text": "Q: Why? A: So.", "answer": "So."}).is_document


def test_choices_in_columns_of_their_own_are_not_dropped():
    with pytest.raises(RefusedRowError, match="columns a, b, c"):
        read_as_a_run_does({"question": "Which?", "A": "red", "B": "blue", "C": "teal", "answer": "A"})


ORDER = "The order was placed on Monday. Please send it to 2 Baker Street, London NW1."


@pytest.mark.parametrize(
    ("row", "columns", "expected"),
    [
        ({"instruction": "Shout:", "input": "hi"}, {"chat_prompts": False}, "Shout:\n\nhi"),
        ({"prompt": "Explain this: snow", "context": "snow"}, {}, "Explain this: snow"),
        ({"prompt": "Spam or not?", "input": "no"}, {}, "Spam or not?\n\nno"),
        ({"prompt": "Why?", "instruction": "In French."}, {}, "In French.\n\nWhy?"),
        ({"instruction": "Add.", "output": "5", "prompt": "### Add.\n### 5"}, {}, "Add."),
        ({"instruction": "Add.", "output": "5", "text": "### Add.\n### 5"}, {}, "Add."),
        ({"prompt": "Q: Why?", "output": "So. " * 6, "text": "Why? " + "So. " * 6}, {}, "Q: Why?"),
        ({"instruction": "Sum up.", "text": "Long.", "output": "Short."}, {}, "Sum up.\n\nLong."),
        ({"prompt": "Write.", "text": "The answer itself."}, {}, "Write."),
        ({"question": "Is it?", "passage": "It is."}, {}, "Is it?\n\nIt is."),
        ({"question": "Is it?", "documents": ["Is it? Yes"], "answer": "Yes"}, {}, "Is it?\n\nIs it? Yes"),
        *(
            ({"question": "To?", name: ORDER, "answer": ORDER[-27:-1]}, {}, f"To?\n\n{ORDER}")
            for name in ("passage", "article")
        ),
        ({"question": "Who?", "context": {"title": ["A"], "sentences": [["B."]]}}, {}, "Who?\n\nA\n\nB."),
        ({"question": "Why?", "context": ["One.", "Two."]}, {}, "Why?\n\nOne.\n\nTwo."),
    ],
)
def test_a_question_has_its_input_once(row, columns, expected):
    assert read_as_a_run_does(row, **columns).question == expected


@pytest.mark.parametrize(("asking", "answering"), [("User", "Chatbot"), ("customer", "agent")])
def test_other_names_for_the_two_roles(asking, answering):
    turns = [{"role": asking, "content": "Why?"}, {"role": answering, "content": "So."}]
    assert read({"messages": turns}) == read(chat("Why?", "So."))


ASKED, ANSWERED = chat("Why?", "So.")["messages"]
SYSTEM = {"role": "system", "content": "Be brief."}


@pytest.mark.parametrize(
    "row",
    [
        {"question": "Why?", "answer": {"text": ["So.", "Thus."], "answer_start": [0, 4]}},
        {
            "question": "Why?",
            "answer": {"value": "So.", "aliases": ["Thus."], "normalized_aliases": ["thus"]},
        },
        {"question": "Why?", "answer": {"from": "gpt", "value": "So."}},
        {"prompt": "Why?", "completion": [ASKED, ANSWERED]},
        {"messages": [ASKED], "response": "So."},
        {"question": "Why?", "answer": "So.", "reasoning": "on", "Tools": "Spanner", "History": "Asthma"},
    ],
)
def test_a_common_layout_gives_its_question_and_its_answer(row):
    example = read_as_a_run_does(row)
    assert (example.prompt, example.completion, example.last_turn) == ([ASKED], "So.", None)


@pytest.mark.parametrize("system", [{"system": [{"text": "Be brief."}]}, {"System Prompt": "Be brief."}])
def test_a_system_column_opens_messages_too(system):
    assert read_as_a_run_does(system | chat("Why?", "So.")).prompt == [SYSTEM, ASKED]


@pytest.mark.parametrize(
    "turn",
    [
        {"role": "assistant", "content": None, "function_call": CALL},
        {"role": "tool_call", "content": json.dumps(CALL)},
    ],
)
def test_other_ways_to_write_a_call(turn):
    usual = {"role": "assistant", "content": "", "tool_calls": [CALL]}
    assert read({"messages": [ASKED, turn]}) == read({"messages": [ASKED, usual]})


def test_tools_that_the_system_turn_lists_are_not_written_again():
    tools = [{"type": "function", "function": {"name": name, "parameters": {}}} for name in ("tide", "moon")]
    columns = ColumnOptions()
    columns.prompt_rules = prompt_rules([None])

    def tools_written(system):
        turns = [{"from": "system", "value": system}, {"from": "human", "value": "When?"}]
        return read_row({"conversations": turns, "tools": json.dumps(tools)}, columns).template_options.get(
            "tools"
        )

    assert tools_written(f"You may call <tools>{json.dumps(tools)}</tools>") is None
    assert tools_written(f"You may call <tools>{tools}</tools>") is None
    assert tools_written(f"You may call <tools>{tools[:1]}</tools>") == tools
    assert tools_written("Use tide and moon, with the right parameters.") == tools


@pytest.mark.parametrize("column", ["Input", "query"])
def test_an_input_or_a_query_is_a_question(column):
    example = read({column: "Why?", "Output": "So."})
    assert (example.prompt, example.completion) == (chat("Why?")["messages"], "So.")
    assert read({column: "Why?"}).completion is None
    assert read({column: "Why?", "text": "A document."}).is_document
    with pytest.raises(ValueError, match="dataset_completion_field"):
        read({column: "Why?", "target": "So."})


def read_as_a_run(row, judged_column=None):
    columns = ColumnOptions()
    columns.prompt_rules = prompt_rules([None])._replace(judged_column=judged_column)
    return read_row(row, columns)


@pytest.mark.parametrize("column", ["input", "context", "schema"])
@pytest.mark.parametrize(
    "data",
    [
        [3, 1, 2],
        {"name": "Aromi", "food": "Thai"},
        [{"text": "Good", "stars": 5}],
        [{"type": "CITY", "id": "A"}],
    ],
)
def test_data_beside_a_question_reaches_the_models_whole(column, data):
    example = read_as_a_run({"instruction": "Look.", column: data, "output": "So."})
    assert example.question == f"Look.\n\n{json.dumps(data)}"


@pytest.mark.parametrize(
    "result",
    [[{"city": "Oslo", "value": 3}], [{"title": "A", "content": "B"}], [{"type": "inn"}], [1, 2], []],
)
def test_a_tools_list_is_written_as_json(result):
    assert read({"messages": [{"role": "tool", "content": result}]}).prompt[0]["content"] == json.dumps(
        result
    )


def test_a_record_is_no_part_of_a_users_turn():
    with pytest.raises(ValueError, match="must be a part"):
        read({"messages": [{"role": "user", "content": [{"city": "Oslo", "value": 3}]}]})


@pytest.mark.parametrize(
    ("mark", "weight"),
    [
        *(({key: False}, 0) for key in ("loss", "train", "training")),
        *(
            ({"masked": True}, 0),
            ({"step_loss_mask": 0}, 0),
            ({"masked": False}, None),
            ({"loss": True}, None),
        ),
    ],
)
def test_a_masked_turn_is_only_read(mark, weight):
    question, answer = chat("Q", "Bad")["messages"]
    example = read_as_a_run({"messages": [question, answer | mark, *chat("Again", "Good")["messages"]]})
    assert (example.prompt[1].get("weight"), example.completion) == (weight, "Good")


@pytest.mark.parametrize("column", ["schema", "Context", "input", "body"])
def test_the_right_answer_never_joins_the_prompt(column):
    row = {"prompt": "Write a table.", column: "CREATE TABLE t", "answer": "So."}
    assert "CREATE" in read_as_a_run(row).question
    assert read_as_a_run(row, column).question == "Write a table."


def test_rows_that_pandas_read_from_parquet(tmp_path):
    call = {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"name": "tide", "arguments": {"days": [1, 2]}}],
    }
    row = {"messages": [chat("When?")["messages"][0], call]}
    Dataset.from_list([row]).to_parquet(tmp_path / "rows.parquet")
    (record,) = pandas.read_parquet(tmp_path / "rows.parquet").to_dict("records")
    assert read(record).last_turn == read(row).last_turn


@pytest.mark.parametrize(
    ("values", "is_input"),
    [
        (["Good food.", "Good food.", "Bad food."], True),
        (["很好吃", "太咸了"], True),
        (["tasty", "salty"], True),
        (["row-1", "row-2"], False),
        (["web", "manual"] * 4, False),
        (["2025-01-01 10:00:00", "2025-01-01 10:00:01"], False),
        (["A note.", "A note."], False),
    ],
)
def test_the_column_that_tells_rows_with_one_prompt_apart_is_found(values, is_input):
    examples = [read_row({"instruction": "Classify.", "review": each}, ColumnOptions()) for each in values]
    assert bool(why_prompts_lack_their_input(examples)) == is_input
