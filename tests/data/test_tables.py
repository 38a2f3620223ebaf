"""Arrow's tables and spreadsheets teach what the same rows teach as JSON."""

import copy
import datetime
import json
import pickle
import shutil
from decimal import Decimal
from zipfile import ZipFile

import datasets
import openpyxl
import pyarrow.feather
import pyarrow.parquet
import pytest
from datasets import ClassLabel, Dataset
from PIL import Image

from gold.data.images import open_image
from gold.data.messages import typed_rows
from gold.data.rows import read_row
from gold.data.sources import open_splits
from gold.options.data import ColumnOptions, PromptRules

ROUTES = ["file", "stream", "archive", "two schemas", "two schemas, streamed", "saved", "object", "iterable"]


def opened(path, streaming=False):
    return list(open_splits(str(path), None, streaming, "train")["train"])


def examples(rows, **columns):
    return [read_row(row, ColumnOptions(**columns)) for row in rows]


def by_route(table, route, folder):
    """The rows of `table`, as gold gets them that way."""
    if route in ("object", "iterable"):
        return list(typed_rows(table if route == "object" else table.to_iterable_dataset()))
    (files := folder / "files").mkdir()
    if route == "saved":
        table.save_to_disk(files)
    elif route.startswith("two schemas"):
        table.take(1).to_parquet(files / "train-0.parquet")
        table.skip(1).add_column("note", ["more"] * (len(table) - 1)).to_parquet(files / "train-1.parquet")
    else:
        table.to_parquet(files / "train.parquet")
    path = shutil.make_archive(folder / "packed", "zip", files) if route == "archive" else files
    return opened(path, "stream" in route)


def calling(**arguments):
    call = {"type": "function", "function": {"name": "tide", "arguments": arguments}}
    properties = {name: {"type": "string"} for name in arguments}
    properties["port"] |= {"default": "Oban"} if "hour" in arguments else {}
    return {
        "prompt": [{"role": "user", "content": "When?"}],
        "completion": [{"role": "assistant", "content": "", "tool_calls": [call]}],
        "tools": [{"name": "tide", "parameters": {"properties": properties}}],
    }


@pytest.mark.parametrize("route", ROUTES)
def test_no_row_is_taught_another_rows_keys(tmp_path, route):
    rows = [calling(port="Oban", days=[{"from": 1}]), calling(port="Leith", days=[{"to": 2}], hour=3)]
    assert examples(by_route(Dataset.from_list(rows), route, tmp_path)) == examples(rows)


def test_an_answer_and_a_context_are_without_filler_but_a_reward_gets_the_whole_struct(tmp_path):
    rows = [{"question": "Q", "answer": {key: 1}, "privileged_context": {key: 2}} for key in "ab"]
    found = examples(by_route(Dataset.from_list(rows), "file", tmp_path), use_privileged_context=True)
    assert [(each.completion, each.privileged_context) for each in found] == [
        ('{"a": 1}', '{"a": 2}'),
        ('{"b": 1}', '{"b": 2}'),
    ]
    assert found[0].row["answer"] == {"a": 1, "b": None}


@pytest.mark.parametrize("as_text", [False, True])
def test_a_null_that_was_written_in_json_stays(tmp_path, as_text):
    arguments = {"port": "Oban", "hour": None}
    row = calling(**arguments)
    # OpenAI's client writes an answer so.
    row["completion"].insert(0, {"role": "assistant", "content": "Wait.", "tool_calls": None})
    if as_text:
        row["completion"][1]["tool_calls"][0]["function"]["arguments"] = json.dumps(arguments)
        rows = by_route(Dataset.from_list([row]), "file", tmp_path)
    else:
        (tmp_path / "a.jsonl").write_text(json.dumps(row))
        rows = opened(tmp_path / "a.jsonl")
    assert examples(rows)[0].last_turn["tool_calls"][0]["function"]["arguments"] == arguments


@pytest.mark.parametrize("route", ROUTES)
def test_class_labels_are_read_by_name(tmp_path, route):
    table = Dataset.from_dict({"text": ["a", "b", "c"], "label": [1, 0, -1], "teacher_id": [0, 1, -1]})
    table = table.cast_column("label", ClassLabel(names=["ham", "spam"]))
    table = table.cast_column("teacher_id", ClassLabel(names=["maths", "code"]))
    rows = copy.deepcopy(pickle.loads(pickle.dumps(by_route(table, route, tmp_path))))
    found = examples(rows, dataset_prompt_field="text", dataset_completion_field="label")
    assert [(each.completion, each.teacher_id) for each in found] == [
        ("spam", "maths"),
        ("ham", "code"),
        (None, None),
    ]
    assert [each.row["label"] for each in found] == [1, 0, -1]


def test_each_file_has_its_own_names_for_classes(tmp_path):
    for number, names in enumerate([["ham", "spam"], ["spam", "ham"]]):
        table = Dataset.from_dict({"question": ["Q"], "answer": [0]})
        table.cast_column("answer", ClassLabel(names=names)).to_parquet(tmp_path / f"train-{number}.parquet")
    assert [each.completion for each in examples(opened(tmp_path))] == ["ham", "spam"]


@pytest.mark.parametrize("route", ROUTES)
def test_images_in_a_table_are_images(tmp_path, route):
    red, blue = (Image.new("RGB", (2, 2), colour) for colour in ("red", "blue"))
    table = Dataset.from_dict({"question": ["Q", "R"], "images": [[red], [blue, red]]})
    table = table.cast_column("images", datasets.List(datasets.Image()))
    rows = by_route(table, route, tmp_path)
    assert [[image.getpixel((0, 0)) for image in each.images] for each in examples(rows)] == [
        [(255, 0, 0)],
        [(0, 0, 255), (255, 0, 0)],
    ]
    assert table.features["images"].feature.decode
    assert table.format["type"] is None


def test_an_image_folders_metadata_names_its_images(tmp_path):
    (tmp_path / "train").mkdir()
    Image.new("RGB", (2, 2), "red").save(tmp_path / "train/red.png")
    (tmp_path / "train/metadata.csv").write_text("file_name,question,answer\nred.png,Colour?,Red\n")
    ((image,),) = (each.images for each in examples(opened(tmp_path)))
    assert open_image(image, ColumnOptions()).getpixel((0, 0)) == (255, 0, 0)


def workbook(path, rows):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    book.save(path)
    return path


@pytest.mark.parametrize(
    ("value", "text"),
    [(True, "true"), (False, "false"), (0.00001, "0.00001"), (datetime.datetime(2024, 3, 4), "2024-03-04")],
)
def test_one_sheet_gives_one_result_in_every_format(tmp_path, value, text):
    table = Dataset.from_dict({"question": [value], "answer": [value]})
    table.to_parquet(tmp_path / "a.parquet")
    pyarrow.feather.write_feather(table.data.table, tmp_path / "a.arrow")
    workbook(tmp_path / "a.xlsx", [["question", "answer"], [value, value]])
    typed = json.dumps(text) if isinstance(value, datetime.date) else text
    (tmp_path / "a.jsonl").write_text(f'{{"question": {typed}, "answer": {typed}}}')
    (tmp_path / "a.csv").write_text(f"question,answer\n{text},{text}\n")
    for path in list(tmp_path.iterdir()):
        packed = shutil.make_archive(tmp_path / f"packed{path.suffix[1:]}", "zip", tmp_path, path.name)
        assert examples(opened(path) + opened(packed)) == examples([{"question": text, "answer": text}] * 2)


@pytest.mark.parametrize("last", [["Total", None], ["TOTAL:", 7], ["Grand total"], [None, "Total: 2 rows"]])
@pytest.mark.parametrize("suffix", [".csv", ".xlsx"])
def test_a_last_line_of_totals_is_left_out_aloud(tmp_path, last, suffix):
    lines = [["question", "answer"], ["Total", "3"], ["Sum?", "4"], [None, None], last, [None, None]]
    path = tmp_path / f"a{suffix}"
    if suffix == ".xlsx":
        workbook(path, lines)
    else:
        path.write_text("\n".join(",".join(str(cell or "") for cell in line) for line in lines))
    # The second time, the rows come from the cache.
    for streaming in (False, False, True):
        with pytest.warns(UserWarning, match="line 5 is a line of totals"):
            assert [row["answer"] for row in opened(path, streaming)] == ["3", "4"]


@pytest.mark.filterwarnings("ignore:.*line of totals")
@pytest.mark.parametrize(
    ("last", "kept"), [("Total,9\nAverage,3", 0), ("Mean:,3\nSum,9", 0), ("Min,3\nMax,9", 2)]
)
def test_statistics_beside_a_total_are_left_out_too(tmp_path, last, kept):
    (tmp_path / "a.csv").write_text(f"question,answer\nQ,1\n{last}\n")
    assert len(opened(tmp_path / "a.csv")) == 1 + kept


@pytest.mark.parametrize("form", ["0.00_ ", "#,##0.00_);(#,##0.00)", "0.00;[Red]-0.00"])
def test_a_padded_format_keeps_its_decimals(tmp_path, form):
    book = openpyxl.Workbook()
    for row in (["question", "answer"], ["Q", 1 / 3]):
        book.active.append(row)
    book.active["B2"].number_format = form
    book.save(tmp_path / "a.xlsx")
    assert opened(tmp_path / "a.xlsx")[0]["answer"] == "0.33"


@pytest.mark.parametrize("route", ROUTES)
def test_a_float32_is_taught_with_the_digits_that_it_was_given(tmp_path, route):
    single = datasets.Value("float32")
    kinds = datasets.Features(question=datasets.Value("string"), answer=single, facts={"kg": single})
    table = Dataset.from_list([{"question": "Q", "answer": 3.8, "facts": {"kg": 0.1}}] * 2, kinds)
    rows = pickle.loads(pickle.dumps(by_route(table, route, tmp_path)))
    assert examples(rows)[0].completion == "3.8"
    named = {"dataset_prompt_field": "question", "dataset_completion_field": "facts"}
    assert examples(rows, **named)[0].completion == '{"kg": 0.1}'


@pytest.mark.parametrize("streaming", [False, True])
def test_a_partitioned_table_gets_its_columns_back(tmp_path, streaming):
    table = pyarrow.table({"question": list("aabc"), "answer": ["x/1", "y z", None, "x/1"]})
    pyarrow.parquet.write_to_dataset(table, tmp_path / "lr=1" / "rows", partition_cols=["answer"])
    with pytest.warns(UserWarning, match="joins"):
        rows = opened(tmp_path / "lr=1" / "rows", streaming)
    assert sorted(rows, key=lambda row: (row["question"], row["answer"])) == table.to_pylist()


def test_a_map_is_read_as_an_object(tmp_path):
    answers = pyarrow.array([[("k", "v")]], pyarrow.map_(pyarrow.string(), pyarrow.string()))
    table = pyarrow.table({"question": ["Q"], "answer": answers})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    assert examples(opened(tmp_path / "a.parquet"))[0].completion == '{"k": "v"}'


@pytest.mark.parametrize(
    "answer", [[{"text": "Oslo"}, {"text": "Rome"}], [{"type": "text", "label": "Name", "value": "Ann"}]]
)
def test_records_that_look_like_a_messages_parts_are_taught_as_json(answer):
    assert examples([{"question": "Q", "answer": answer}])[0].completion == json.dumps(answer)


def test_a_last_row_about_the_word_total_is_a_row(tmp_path):
    (tmp_path / "a.csv").write_text("question,answer\nTotal,Gesamt\n")
    assert opened(tmp_path / "a.csv") == [{"question": "Total", "answer": "Gesamt"}]


@pytest.mark.parametrize("column", ["weight", "Loss_Weight"])
def test_a_weight_is_not_rounded_to_its_cells_format(tmp_path, column):
    book = openpyxl.Workbook()
    for row in (["question", "answer", column], ["Q", "A", 0.4]):
        book.active.append(row)
    book.active["C2"].number_format = "0"
    book.save(tmp_path / "a.xlsx")
    assert [example.weight for example in examples(opened(tmp_path / "a.xlsx"))] == [0.4]


@pytest.mark.parametrize(
    ("name", "split"),
    [
        *((name, "test") for name in ("held_out", "faq-hold-out", "HeldOut", "evals")),
        ("validate", "validation"),
    ],
)
def test_a_file_that_is_named_for_judging_is_not_trained_on(tmp_path, name, split):
    for stem in ("train", name):
        (tmp_path / f"{stem}.csv").write_text(f"question,answer\n{stem}?,Yes\n")
    splits = open_splits(str(tmp_path), None, False, "train")
    assert {key: [row["question"] for row in rows] for key, rows in splits.items()} == {
        "train": ["train?"],
        split: [f"{name}?"],
    }


def strictly(row):
    """As a run reads it, unless that has TRL's defaults."""
    columns = ColumnOptions()
    columns.prompt_rules = PromptRules(is_chat=True, is_strict=True)
    return read_row(row, columns)


def test_a_text_to_edit_is_read_though_it_is_its_own_answer():
    text = "The last train leaves at noon."
    example = strictly({"instruction": "Correct the grammar.", "text": text, "output": text})
    assert example.question == f"Correct the grammar.\n\n{text}"


def test_numbers_are_choices_if_the_answer_names_their_column():
    row = {"Question": "What is 3 x 8?", "A": "22", "B": "24"}
    assert strictly(row | {"Answer": "24"}).completion == "24"
    with pytest.raises(ValueError, match="no model would read its columns a, b"):
        strictly(row | {"Answer": "B"})


def test_a_conversation_that_ends_in_a_blank_answer_is_unanswered():
    turns = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": " "}]
    example = strictly({"messages": turns})
    assert (example.prompt, example.completion) == (turns[:1], None)


@pytest.mark.filterwarnings("ignore:.*joins")
def test_a_partitions_value_names_no_split(tmp_path):
    table = pyarrow.table({"question": list("abc"), "topic": ["training", "unit-testing", "web-dev"]})
    pyarrow.parquet.write_to_dataset(table, tmp_path, partition_cols=["topic"])
    assert sorted(opened(tmp_path), key=lambda row: row["question"]) == table.to_pylist()


@pytest.mark.parametrize(
    ("name", "text", "row"),
    [
        (
            "a.csv",
            'completion,"Notes, if any"\n    return 1,x\n',
            {"completion": "    return 1", "Notes, if any": "x"},
        ),
        ("a.tsv", "prompt\tNotes, if any\nHi\tx\n", {"prompt": "Hi", "Notes, if any": "x"}),
        ("a.tsv", "prompt\nYes, or no?\n", {"prompt": "Yes, or no?"}),
    ],
)
def test_a_comma_that_is_no_delimiter_changes_no_cell(tmp_path, name, text, row):
    (tmp_path / name).write_text(text)
    assert opened(tmp_path / name) == [row]


@pytest.mark.parametrize(("column", "values"), [("set", ["train", "test"]), ("fold", ["training", "eval"])])
def test_a_partition_of_any_name_may_hold_the_splits(tmp_path, column, values):
    table = pyarrow.table({"question": list("ab"), column: values})
    pyarrow.parquet.write_to_dataset(table, tmp_path, partition_cols=[column])
    splits = open_splits(str(tmp_path), None, False, "train")
    assert {name: rows[0]["question"] for name, rows in splits.items()} == {"train": "a", "test": "b"}


CLEAN = [{"question": "One?", "answer": "1"}, {"question": "Two?", "answer": "2"}]


@pytest.mark.filterwarnings("ignore:.*total")
@pytest.mark.parametrize(
    "text",
    [
        "\ufeffquestion,answer\nOne?,1\n\ufeffquestion,answer\nTwo?,2\n",
        '\ufeff"question","answer"\nOne?,1\n\ufeff"question","answer"\nTwo?,2\n',
        'question,answer,size (")\nOne?,1,2\nTwo?,2,"small; light"\n',
        ",question,answer\n0,One?,1\n1,Two?,2\n2,Total,\n",
        '"row\nnumber";question;answer\n1;One?;1\n2;Two?;2\n',
    ],
)
def test_only_the_rows_of_a_table_are_read(tmp_path, text):
    (tmp_path / "a.csv").write_text(text, encoding="utf-8")
    assert [{name: row[name] for name in CLEAN[0]} for row in opened(tmp_path / "a.csv")] == CLEAN


def test_joined_files_may_each_declare_their_delimiter(tmp_path):
    (tmp_path / "a.csv").write_text("sep=;\nquestion;answer\nOne?;1\nsep=;\nquestion;answer\nTwo?;2\n")
    assert [row["question"] for row in opened(tmp_path / "a.csv")] == ["One?", "Two?"]


def test_a_merged_cell_may_reach_down_to_the_totals(tmp_path):
    lines = [["topic", "question", "points"], ["Sums", "One?", 1], [None, "Two?", 2], [None, "Total", 3]]
    book = openpyxl.load_workbook(workbook(tmp_path / "a.xlsx", lines))
    book.active.merge_cells("A2:A4")
    book.save(tmp_path / "a.xlsx")
    with pytest.warns(UserWarning, match="line 4 is a line of totals"):
        rows = list(opened(tmp_path / "a.xlsx"))
    assert [(row["topic"], row["question"]) for row in rows] == [("Sums", "One?"), ("Sums", "Two?")]


def test_a_header_of_two_lines_is_named(tmp_path):
    book = openpyxl.load_workbook(
        workbook(tmp_path / "a.xlsx", [["question", "answer", "by"], [None, None, "whom"], ["One?", "1"]])
    )
    for cells in ("A1:A2", "B1:B2"):
        book.active.merge_cells(cells)
    book.save(tmp_path / "a.xlsx")
    with pytest.raises(ValueError, match="merged over several lines"):
        opened(tmp_path / "a.xlsx")


def test_a_workbook_with_styles_that_cannot_be_read_is_named(tmp_path):
    with (
        ZipFile(workbook(tmp_path / "a.xlsx", [["text"], ["One."]])) as clean,
        ZipFile(tmp_path / "b.xlsx", "w") as odd,
    ):
        for name in clean.namelist():
            odd.writestr(name, clean.read(name).replace(b"</fills>", b"<fill/></fills>"))
    with pytest.raises(ValueError, match=r"b\.xlsx.*Save the workbook again"):
        opened(tmp_path / "b.xlsx")


def test_a_decimal_is_written_in_digits():
    assert examples([{"question": "None?", "answer": Decimal("0E-10")}])[0].completion == "0.0000000000"


@pytest.mark.parametrize("history", [[["Hi", "Yo"]], [["It's me", "Yo"]], [("Hi", "Yo")]])
def test_a_history_is_read_as_pandas_writes_it(history):
    row = {"instruction": "And?", "output": "So."}
    written, clean = examples([row | {"history": str(history)}, row | {"history": list(map(list, history))}])
    assert written.prompt == clean.prompt
    assert len(written.prompt) == 3


@pytest.mark.filterwarnings("ignore:.*(leaves out|joins)")
def test_a_sheet_of_inputs_and_outputs_is_data_and_a_legend_is_not(tmp_path):
    def rows_beside(*lines):
        book = openpyxl.load_workbook(workbook(tmp_path / "a.xlsx", [["question", "answer"], ["One?", "1"]]))
        other = book.create_sheet("Other")
        for line in lines:
            other.append(line)
        book.save(tmp_path / "a.xlsx")
        return len(opened(tmp_path / "a.xlsx"))

    assert rows_beside(["input", "output"], ["Two?", "2"]) == 2
    assert rows_beside(["Colour", "Meaning"], ["Yellow", "Input"]) == 1


def test_a_workbook_is_not_loaded_again_for_each_sheet(tmp_path, monkeypatch):
    book, loads, load = openpyxl.Workbook(), [], openpyxl.load_workbook
    for number in range(6):
        sheet = book.create_sheet()
        sheet.append(["question"])
        sheet.append([f"{number}?"])
    book.save(tmp_path / "a.xlsx")
    monkeypatch.setattr(
        openpyxl, "load_workbook", lambda *args, **more: loads.append(1) or load(*args, **more)
    )
    with pytest.warns(UserWarning, match="joins"):
        assert len(opened(tmp_path / "a.xlsx")) == 6
    assert len(loads) == 2
