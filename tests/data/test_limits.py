"""Small files that stand for vast ones are read or refused at once."""

import bz2
import gzip
import io
import tarfile
import zipfile
from unittest.mock import Mock

import datasets
import fsspec
import openpyxl
import pyarrow.parquet
import pytest
from PIL import Image, ImageFile

from gold.data import readers
from gold.data.images import fingerprint, open_image
from gold.data.messages import RefusedRowError, typed_rows
from gold.data.rows import read_row
from gold.data.sources import open_splits
from gold.options.data import ColumnOptions


def opened(path):
    return list(open_splits(str(path), None, False, "train")["train"])


def test_formats_in_a_sheets_far_corners_cost_nothing(tmp_path):
    book = openpyxl.Workbook()
    for row in (["text"], ["a"]):
        book.active.append(row)
    for place in ("XFD1", "XFD2", "XFD9", "A1048576"):
        book.active[place].number_format = "0.00"
    book.save(tmp_path / "a.xlsx")
    assert opened(tmp_path / "a.xlsx") == [{"text": "a"}]


def test_a_header_has_a_limit(tmp_path):
    (tmp_path / "a.csv").write_text(",".join(map(str, range(readers.MAX_COLUMNS + 1))))
    with pytest.raises(ValueError, match=r"line 1: .* limit of 16,384 columns"):
        opened(tmp_path / "a.csv")


@pytest.mark.parametrize(
    "name", ["a.csv.gz", "a.jsonl.bz2", "a.zip", "a.xlsx", "a.tar.gz", "a.tgz", "a.parquet"]
)
def test_a_file_that_unpacks_to_far_more_is_refused(tmp_path, monkeypatch, name):
    monkeypatch.setattr("gold.data.readers.ALWAYS_ALLOWED_BYTES", 2_000_000)
    path, content = tmp_path / name, b"\n" * 8_000_000
    if name.endswith((".zip", ".xlsx")):
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("a.csv", content)
    elif name.endswith((".tar.gz", ".tgz")):
        member = tarfile.TarInfo("a.csv")
        member.size = len(content)
        with tarfile.open(path, "w:gz") as archive:
            archive.addfile(member, io.BytesIO(content))
    elif name.endswith(".parquet"):
        pyarrow.parquet.write_table(pyarrow.table({"text": [content.decode()]}), path, compression="zstd")
    else:
        path.write_bytes((gzip if name.endswith(".gz") else bz2).compress(content))
    with pytest.raises(ValueError, match=rf"{name}: it unpacks to .* limit of 500 times its size"):
        opened(path)


def test_the_limit_of_a_row_is_for_its_columns_together():
    half = "a" * 5_000_001
    with pytest.raises(RefusedRowError, match="'question' with 'answer' is larger than the limit"):
        read_row({"question": half, "answer": half}, ColumnOptions())


@pytest.mark.parametrize(
    ("size", "limit"),
    [
        ((13_000, 13_000), "80,000,000 pixels"),
        ((14_000, 14_000), "80,000,000 pixels"),
        ((1, 2000), "1,000 times"),
    ],
)
def test_a_vast_image_is_refused_without_being_decoded(tmp_path, monkeypatch, size, limit):
    Image.new("1", size).save(path := tmp_path / "vast.png")
    table = datasets.Dataset.from_dict({"image": [{"bytes": path.read_bytes(), "path": None}]})
    table = table.cast_column("image", datasets.Image())
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("it was decoded"))
    for source in (
        path,
        typed_rows(table)[0]["image"],
        next(iter(typed_rows(table.to_iterable_dataset())))["image"],
    ):
        fingerprint(source)
        with pytest.raises(RefusedRowError, match=f"more than the limit of {limit}"):
            open_image(source, ColumnOptions())


@pytest.mark.parametrize(
    ("turns", "size", "limit"),
    [(10_002, 1, "limit of 10,000"), (2_004, 1000, "limit of 2,000,000 characters")],
)
def test_a_conversation_has_limits(turns, size, limit):
    messages = [{"role": role, "content": "a" * size} for role in ("user", "assistant")] * (turns // 2)
    with pytest.raises(ValueError, match=limit):
        read_row({"messages": messages}, ColumnOptions())


def test_an_archive_is_indexed_once_for_all_its_members(tmp_path, monkeypatch):
    with zipfile.ZipFile(tmp_path / "rows.zip", "w") as archive:
        for number in range(20):
            archive.writestr(f"row{number}.json", f'{{"text": "{number}"}}')
    opening = Mock(wraps=fsspec.filesystem)
    monkeypatch.setattr(fsspec, "filesystem", opening)
    with pytest.warns(UserWarning, match="joins"):
        assert len(open_splits(str(tmp_path / "rows.zip"), None, False, "train")["train"]) == 20
    assert [call.args[0] for call in opening.call_args_list].count("zip") == 1
