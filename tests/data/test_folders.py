"""A folder, an archive or a workbook loses, swaps and adds nothing in silence."""

import datetime
import json
import os
import shutil
import warnings
from itertools import product

import openpyxl
import pytest
from datasets import Dataset, DatasetDict
from openpyxl import load_workbook

from gold.cli import main
from gold.data.readers import sheets_of_notes
from gold.data.sources import open_splits


def fill(folder, *names):
    """Each file has one row, which names it."""
    for name in names:
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        if name.endswith(".parquet"):
            Dataset.from_list([{"text": name}]).to_parquet(path)
        else:
            path.write_text(f"text\n{name}" if name.endswith(".csv") else json.dumps({"text": name}))
    return folder


def read(path):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        splits = open_splits(str(path), None, False, "train")
    said = " ".join(str(entry.message) for entry in caught if "reading" in str(entry.message))
    return {name: [row["text"] for row in rows] for name, rows in splits.items()}, said


@pytest.mark.parametrize("packing", [None, "zip", "gztar"])
@pytest.mark.parametrize(
    ("splits", "others", "warning"),
    [
        ({"train": ["a.jsonl"]}, ["LICENSE.txt", "notes.txt", ".hidden.json"], "leaves out notes.txt:"),
        ({"test": ["Test.jsonl"], "train": ["Train.jsonl"]}, ["README.md", "__MACOSX/Train.jsonl"], ""),
        ({"train": ["city.json", "license.json", "state.json"]}, ["config.json"], "city.json"),
        ({"train": ["train.jsonl"]}, ["train.jsonl.bak", "state.json", "metadata.json"], ""),
        ({"train": [f"data/part-0000{n}-of-00002.jsonl" for n in "01"]}, [], "joins data/part"),
        ({"train": ["a.jsonl", "b.parquet", "c.csv"]}, [], "joins a.jsonl, b.parquet, c.csv into the train"),
        ({"train": ["latest.csv"], "test": ["MyTestSet.jsonl"]}, [], "takes latest.csv as the train split"),
        (
            {"train": ["TRAIN/1.csv", "TRAIN/2.json"], "validation": ["dev1.csv"]},
            ["x.csv"],
            "TRAIN/2.json into the train split reading",
        ),
        ({"train_sft": ["data/train_sft-00000-of-00001.parquet"]}, ["README.md"], None),
    ],
)
def test_each_file_goes_to_its_split_or_is_named(tmp_path, packing, splits, others, warning):
    path = fill(tmp_path / "test rows", *others, *(name for names in splits.values() for name in names))
    found, said = read(shutil.make_archive(tmp_path / "packed", packing, path) if packing else path)
    if warning is None and packing:
        splits = {"train": splits["train_sft"]}
    assert found == splits
    assert warning in said if warning else not said


def test_a_file_named_for_two_splits_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"train/test\.csv is named for more than one split"):
        read(fill(tmp_path, "train/test.csv", "train/a.csv"))


def test_an_archives_top_folder_names_no_split(tmp_path):
    fill(tmp_path / "train_test_split", "train.csv", "test.csv")
    packed = shutil.make_archive(tmp_path / "packed", "zip", tmp_path, "train_test_split")
    assert read(packed) == ({"train": ["train.csv"], "test": ["test.csv"]}, "")


def test_parquet_files_keep_their_own_types(tmp_path):
    for name, row in enumerate([{"text": 1}, {"text": "007", "note": "more"}]):
        Dataset.from_list([row]).to_parquet(tmp_path / f"train-{name}.parquet")
    assert read(tmp_path) == ({"train": [1, "007"]}, "")


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.remove(book.active)
    book.save(path)
    return book


def test_a_workbook_is_read_as_it_is_shown(tmp_path):
    path, values = tmp_path / "rows.xlsx", [3.1, 7, 0.25, 0.1 + 0.2, datetime.date(2024, 3, 4), "007"]
    book = workbook(
        path, Train=[[], ["text", "note"], *([value] for value in values)], Test=[["text"], ["x"]]
    )
    for row, form in enumerate(["0.00", "000", "0%"], 3):
        book["Train"].cell(row, 1).number_format = form
    book.save(path)
    assert read(path) == ({"train": ["3.10", "007", "25%", "0.3", "2024-03-04", "007"], "test": ["x"]}, "")


def test_a_format_rounds_text_as_a_spreadsheet_does_but_never_a_weight(tmp_path):
    book = workbook(tmp_path / "a.xlsx", Sheet1=[["text", "Weight"], [2.5, 0.4], [1234.125, 0.5]])
    for place, form in {"A2": "0", "B2": "0", "A3": "#,##0.00", "B3": "0%"}.items():
        book["Sheet1"][place].number_format = form
    book.save(tmp_path / "a.xlsx")
    rows = open_splits(str(tmp_path / "a.xlsx"), None, False, "train")["train"]
    assert list(rows) == [{"text": "3", "Weight": 0.4}, {"text": "1,234.13", "Weight": 0.5}]


@pytest.mark.parametrize(
    ("cell", "message"), [("=1+1", "the formula in A2 has no value"), ("#N/A", "A2 holds the error")]
)
def test_a_cell_with_no_value_is_named(tmp_path, cell, message):
    workbook(tmp_path / "rows.xlsx", Sheet1=[["text"], [cell]])
    with pytest.raises(ValueError, match=f"Sheet1, line 2: .*{message}"):
        read(tmp_path / "rows.xlsx")


def write(path, texts):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".parquet":
        Dataset.from_dict({"text": texts}).to_parquet(path)
    elif path.suffix == ".txt":
        path.write_text("\n".join(texts))
    else:
        path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))


def card(folder, typed=False, **files):
    """As `push_to_hub` writes it, if `typed`."""
    listed = [{"split": split, "path": path} for split, path in files.items()]
    header = f"configs: {json.dumps([{'config_name': 'default', 'data_files': listed}])}\n"
    if typed:
        splits = [{"name": split, "num_examples": 3, "num_bytes": 1} for split in files]
        info = {"features": [{"name": "text", "dtype": "string"}], "splits": splits}
        header += f"dataset_info: {json.dumps(info)}\n"
    (folder / "README.md").write_text(f"---\n{header}---\n")


@pytest.mark.parametrize(
    ("suffix", "kind"),
    [
        *product([".jsonl", ".parquet"], ["no card"]),
        *product([".jsonl", ".parquet", ".txt"], ["card", "typed card"]),
    ],
)
def test_a_folder_is_known_by_its_content(tmp_path, suffix, kind):
    first, second = (tmp_path / name / "data" / f"train{suffix}" for name in "ab")
    for path, texts in ((first, ["a"] * 3), (second, ["b"] * 7), (second, ["c"] * 7)):
        write(path, texts)
        # As after unpacking an archive, or `cp -p`.
        os.utime(path, (1e9, 1e9))
        if kind != "no card":
            card(path.parent, kind == "typed card", train=path.name)
        assert read(path.parent)[0] == {"train": texts}


def test_the_files_that_a_card_names_keep_their_text(tmp_path):
    (tmp_path / "sums.csv").write_text("text\n007\n12\n")
    card(tmp_path, train="sums.csv")
    assert read(tmp_path)[0] == {"train": ["007", "12"]}


@pytest.mark.parametrize("form", ["jsonl", "parquet", "card", "typed card", "saved"])
def test_a_split_that_a_filter_emptied_is_left_out(tmp_path, form):
    rows = Dataset.from_dict({"text": ["a", "b", "c"]})
    splits = DatasetDict(train=rows, test=rows.filter(lambda _: False))
    if form == "saved":
        splits.save_to_disk(tmp_path)
    for name, each in splits.items() if form != "saved" else ():
        (each.to_json if form == "jsonl" else each.to_parquet)(
            tmp_path / f"{name}.{'jsonl' if form == 'jsonl' else 'parquet'}"
        )
    if "card" in form:
        card(tmp_path, form == "typed card", train="train.parquet", test="test.parquet")
    for streaming in (False, True):
        with pytest.warns(UserWarning, match="the test split of .* has no rows"):
            found = open_splits(str(tmp_path), None, streaming, "train")
        assert {name: list(each) for name, each in found.items()} == {"train": list(rows)}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("output", ["run", "."])
def test_what_the_commands_write_into_the_folder_is_no_data(student, teacher, tmp_path, output):
    folder = tmp_path / "data"
    folder.mkdir()
    rows = [{"question": f"Add {n}.", "answer": str(n), "text": str(n)} for n in range(6)]
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    expected = read(folder)
    data = [f"--dataset_name={folder}", "--max_completion_length=2"]
    teaching = [f"--teacher_model_name_or_path={teacher}", *data]
    training = [f"--model_name_or_path={student}", "--max_steps=1", "--dataset_test_size=2", "--save_steps=1"]
    training += ["--log_completions", "--lmbda=1", "--report_to=tensorboard"]
    for _ in range(2):
        assert not main(["train", *teaching, *training, f"--output_dir={folder / output}"])
        assert read(folder) == expected
    for _ in range(2):
        assert not main(["eval", "--model", student, *data, f"--output_dir={folder}/eval"])
    assert read(folder) == expected
    for _ in range(2):
        assert not main(["generate", *teaching, f"--output_dir={folder}/store"])
    found, said = read(folder)
    assert found == expected[0]
    assert "leaves out the store store" in said
    assert read(shutil.make_archive(tmp_path / "packed", "zip", folder))[0] == expected[0]
    card(folder, train="**/*.jsonl")
    assert read(folder)[0] == expected[0]


def test_stores_with_no_other_data_beside_them_are_read(tmp_path):
    shards = [f"{name}/data/train-00000-of-00001.parquet" for name in "ab"]
    fill(tmp_path, *shards, "a/gold_store.json", "b/gold_store.json", "a/tokenizer/tokenizer_config.json")
    found, said = read(tmp_path)
    assert found == {"train": shards}
    assert "leaves out" not in said


def test_no_row_is_read_twice(tmp_path):
    write(tmp_path / "train.jsonl", ["a", "b"])
    (tmp_path / "train.csv").write_text("text\na\nb\n")
    write(tmp_path / "train.parquet", ["a", "c"])
    (tmp_path / "loop").symlink_to(tmp_path)
    found, said = read(tmp_path)
    assert found == {"train": ["a", "b", "a", "c"]}
    assert "leaves out train.jsonl, whose rows another file has too" in said


@pytest.mark.parametrize("header", [["input", "response"], ["Query", "target"]])
def test_notes_are_left_out_beside_a_sheet_of_inputs(tmp_path, header):
    workbook(
        tmp_path / "a.xlsx", Notes=[["About this file"], ["Made on", "Monday"]], Rows=[header, ["a", "b"]]
    )
    assert sheets_of_notes(load_workbook(tmp_path / "a.xlsx", read_only=True)) == ["Notes"]


def test_a_sheet_of_notes_is_left_out_but_a_table_under_a_title_is_not(tmp_path):
    notes, table = [["About this file"], ["Made on", "Monday"]], [["text"], ["a"]]
    workbook(tmp_path / "a.xlsx", Notes=notes, Rows=table, Empty=[])
    found, said = read(tmp_path / "a.xlsx")
    assert found == {"train": ["a"]}
    assert "leaves out the sheet Notes," in said
    workbook(tmp_path / "a.xlsx", Rows=table, More=[["More rows"], ["text", "note"], ["b", "c"]])
    with pytest.raises(ValueError, match=r"More, line 2: .* must come first"):
        read(tmp_path / "a.xlsx")


def test_a_users_files_may_have_the_names_of_golds(tmp_path):
    names = ["completions.jsonl", "gold_answers.jsonl", "run/gold_labels.csv", "run/vocab.csv"]
    assert read(fill(tmp_path, *names, "run/gold_run.json", "run/gold_answers.jsonl"))[0] == {"train": names}


@pytest.mark.parametrize(
    "copy", ["train (1).jsonl", "train - Copy.jsonl", "backup/train.jsonl", "train (1).parquet"]
)
def test_a_copy_under_another_name_is_left_out_of_its_split(tmp_path, copy):
    (tmp_path / "backup").mkdir()
    for name in ("train.jsonl", copy, "test.jsonl"):
        write(tmp_path / name, ["a", "b"])
    write(tmp_path / "train2.jsonl", ["a", "c"])
    found, said = read(tmp_path)
    assert found == {"train": ["a", "b", "a", "c"], "test": ["a", "b"]}
    assert f"leaves out {copy}, whose rows" in said


def test_a_compression_that_cannot_be_read_is_named(tmp_path):
    (tmp_path / "train.jsonl.7z").write_bytes(b"7z\xbc\xaf\x27\x1c")
    with pytest.raises(ValueError, match=r"train\.jsonl\.7z is compressed"):
        read(tmp_path)


def test_an_exported_sheet_does_not_take_its_split_away(tmp_path):
    workbook(tmp_path / "qa.xlsx", train=[["text"], ["a"]], test=[["text"], ["b"]])
    (tmp_path / "qa.csv").write_text("text\nb\n")
    assert read(tmp_path)[0] == {"train": ["a"], "test": ["b"]}


def test_a_merged_cell_belongs_to_each_of_its_rows(tmp_path):
    book = openpyxl.Workbook()
    for line in [["text", "number"], ["a", 1], [None, 2], ["b", 3]]:
        book.active.append(line)
    book.active.merge_cells("A2:A3")
    book.save(tmp_path / "rows.xlsx")
    assert read(tmp_path / "rows.xlsx")[0] == {"train": ["a", "a", "b"]}


def test_sidecars_are_no_data_and_versions_of_a_file_are_named(tmp_path):
    fill(
        tmp_path,
        "train.jsonl",
        "train_v2.jsonl",
        "train.jsonl.dvc",
        "train.jsonl.sha256",
        "train.jsonl.backup",
    )
    found, said = read(tmp_path)
    assert found == {"train": ["train.jsonl", "train_v2.jsonl"]}
    assert "joins train.jsonl, train_v2.jsonl into the train split" in said


def test_an_evaluation_shard_judges_the_student(tmp_path, student, teacher, capsys):
    fill(tmp_path / "rows", "data/train-00000-of-00001.parquet", "data/eval-00000-of-00001.parquet")
    command = f"check --model_name_or_path={student} --teacher_model_name_or_path={teacher}"
    assert main([*command.split(), f"--dataset_name={tmp_path}/rows"]) == 0
    assert "the data has rows of its own to judge" in " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize(
    ("train", "test"),
    [("FAQTrain.csv", "FAQTest.csv"), ("TRAINv2.csv", "TESTset.csv"), ("TRAINData.csv", "TESTPrompts.csv")],
)
def test_a_split_is_named_among_capitals(tmp_path, train, test):
    assert read(fill(tmp_path, train, test))[0] == {"train": [train], "test": [test]}


@pytest.mark.parametrize("suffix", [".txt", ".md"])
def test_a_folder_with_no_known_file_and_no_card_is_refused(tmp_path, suffix):
    with pytest.raises(ValueError, match="has no file that gold reads"):
        read(fill(tmp_path, f"Train{suffix}", f"Test{suffix}"))


def test_a_delta_table_is_refused(tmp_path):
    with pytest.raises(ValueError, match="Delta table"):
        read(fill(tmp_path, "train/part-00000.parquet", "train/_delta_log/0.json"))
