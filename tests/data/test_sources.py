import bz2
import gzip
import io
import json
import math

import pytest
from datasets import Dataset, DatasetDict

from gold.data.readers import JSONReader, LineError
from gold.data.rows import read_row
from gold.data.sources import open_splits
from gold.options.data import ColumnOptions

ROWS = [{"question": 'Grüße, "du";\nnext', "answer": "007"}, {"question": "None", "answer": "12"}]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
CSV = 'question,answer\n"Grüße, ""du"";\nnext",007\nNone,12\n'
SEMICOLONS = 'Question;ANSWER\n"Grüße, ""du"";\nnext";007\n;\n\nNone;12'


def examples(path, streaming=False, split="train"):
    return [read_row(row, ColumnOptions()) for row in open_splits(str(path), None, streaming, "train")[split]]


EXPECTED = [read_row(row, ColumnOptions()) for row in ROWS]


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", JSONL.replace("\n{", "\r\n\r\n{").encode("utf-8-sig")),
        ("a.jsonl", JSONL.replace('"12"', '12, "note": [1]').encode("utf-16")),
        ("a.JSONL.gz", gzip.compress(JSONL.encode())),
        ("a.json", json.dumps(ROWS, indent=2).encode()),
        ("a.json", JSONL.replace(" ", " " * 70_000, 1).encode()),
        ("a.csv", CSV.replace("\n", "\r\n").encode("utf-8-sig")),
        ("a.csv", SEMICOLONS.encode("utf-16")),
        ("a.csv", f"sep=;\n{SEMICOLONS}".encode()),
        ("a.csv.bz2", bz2.compress(CSV.encode())),
    ],
    ids=range(9),
)
def test_files_as_people_save_them(tmp_path, name, content, streaming):
    (tmp_path / name).write_bytes(content)
    assert examples(tmp_path / name, streaming) == EXPECTED


def test_tables_and_folders(tmp_path):
    table = Dataset.from_list(ROWS)
    table.to_parquet(tmp_path / "a.parquet")
    DatasetDict(train=table).save_to_disk(tmp_path / "saved")
    (tmp_path / "files").mkdir()
    (tmp_path / "files/train.csv").write_text(SEMICOLONS, "utf-16")
    (tmp_path / "files/test.csv").write_text(CSV, "utf-8")
    (arrow,) = (tmp_path / "saved/train").glob("*.arrow")
    for path in (tmp_path / "a.parquet", tmp_path / "saved", arrow, tmp_path / "files"):
        assert examples(path) == EXPECTED
    assert examples(tmp_path / "files", split="test") == EXPECTED


def test_a_file_that_changes_is_read_again(tmp_path):
    for answer in ("12", "13"):
        (tmp_path / "a.csv").write_text(CSV.replace("12", answer), "utf-8")
        assert examples(tmp_path / "a.csv")[1].completion == answer


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", JSONL + '{"question": "cut\n' + JSONL, "line 3: this row is not valid JSON"),
        ("a.jsonl", JSONL + '{"question": "cut"', "line 3: this row is not valid JSON"),
        ("a.jsonl", JSONL + "\nwords\n", "line 4: a row must be a JSON object, found 'words'"),
        ("a.jsonl", JSONL + '{"a": 1, "a": 2}', "line 3: this row gives 'a' two values"),
        ("a.json", f"[{JSONL}]", "line 2: expected ',' or ']'"),
        ("a.jsonl", "\n", "has no rows"),
        ("a.jsonl.gz", JSONL, "cannot read"),
        ("a.csv", CSV + "one,two,three\n", "line 5: this row has 3 cells"),
        ("a.csv", CSV + '"open,1\n', "line 5: a cell's quotes"),
        ("a.csv", "question;answer,weight\n", "line 1: the header has both"),
        ("a.csv", "text,Text\n", "line 1: the header has 'text' twice"),
        ("a.csv", CSV.encode("cp1252"), "is not UTF-8 after .*Gr"),
        ("a.parquet", "words", "cannot read"),
        ("a.xlsx", "words", "cannot read"),
        ("a.zip", "words", "cannot read"),
        ("a.csv", f"Sums,\n,\n{CSV}", "line 3: the header names only 'Sums'.* must come first"),
        ("a.csv", f"Sums\n{CSV}", "line 2: .* must come first"),
        ("a.csv", "question,answer,\nHow much?,1,5\n", "line 2: this row has a cell past the header"),
        (
            "a.tsv",
            'question\tanswer\nOpen\t"abc\n\nNext\tsize 5"\n',
            "line 2: a quote here joins several lines",
        ),
    ],
    ids=range(19),
)
def test_a_faulty_file_is_explained_by_line(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    with pytest.raises(ValueError, match=message) as caught:
        examples(tmp_path / name)
    assert name in str(caught.value)


def test_a_fault_in_one_vast_line_of_json_is_found_without_reading_on():
    file = io.StringIO('[{"a": 1}, {"a" 2}, ' + '{"a": 3}, ' * 100_000 + "{}]")
    with pytest.raises(LineError, match="not valid JSON"):
        list(JSONReader(file).rows())
    assert file.tell() < 100_000


def test_json_may_be_cut_for_reading_at_any_character():
    row = {"a": [-1.5e-7, True, None, -math.inf], "b": 'é😀"\\', "c": {"d": 12}}
    text = json.dumps(row, indent=20)
    for cut in range(len(text)):
        assert [each for _, each in JSONReader(io.StringIO(" " * (2**16 - cut) + text)).rows()] == [row]


@pytest.mark.parametrize("streaming", [False, True])
def test_a_vast_row_group_is_read_in_batches(tmp_path, monkeypatch, streaming):
    rows = [{"system": "Be brief. " * 100, "question": f"{number}?"} for number in range(3000)]
    Dataset.from_list(rows).to_pandas().to_parquet(tmp_path / "a.parquet")
    monkeypatch.setattr("gold.data.files._MOST_GROUP_BYTES", 1_000_000)
    monkeypatch.setattr("datasets.load_dataset", None)
    assert list(open_splits(str(tmp_path / "a.parquet"), None, streaming, "train")["train"]) == rows
