"""An image is read as it looks, and a download that fails costs only its row."""

import http.server
import io
import json
import threading
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from gold.cli import main
from gold.data.images import content_fingerprint, open_image, unread_image_columns
from gold.data.messages import RefusedRowError
from gold.data.rows import downloading_ahead, read_row
from gold.options.data import ColumnOptions

GREYS = np.array([[0, 78, 255]])
FETCHING = ColumnOptions(fetch_images=True)


def saved(image, kind="png", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def greys(source):
    return np.array(open_image(source, FETCHING))[0, :, 1].tolist()


@pytest.mark.parametrize(
    ("values", "kind"),
    [
        *(((GREYS * 257).astype("<u2"), kind) for kind in ("png", "tiff", "ppm", None)),
        ((GREYS * 257).astype(">u2"), "tiff"),
        ((GREYS * 257).astype("i4"), "tiff"),
        (GREYS.astype("i4"), None),
        ((GREYS * 10**6).astype("i4"), None),
        ((GREYS * 8 - 1024).astype("i4"), None),
        ((GREYS / 255).astype("f4"), "tiff"),
        (GREYS.astype("f4"), None),
    ],
)
def test_a_deep_grey_image_keeps_its_greys(values, kind):
    image = Image.fromarray(values)
    assert greys(saved(image, kind) if kind else image) == [0, 78, 255]


@pytest.mark.parametrize(
    "mode", ["L", "LA", "La", "P", "PA", "RGBA", "RGBa", "RGBX", "CMYK", "YCbCr", "HSV", "LAB"]
)
def test_every_mode_is_read(mode):
    image = Image.fromarray(GREYS.astype("u1"))
    for step in ({"La": "LA", "RGBa": "RGBA", "LAB": "RGB"}.get(mode, mode), mode):
        image = image.convert(step)
    assert greys(image) == pytest.approx([0, 78, 255], abs=1)


@pytest.mark.parametrize("values", [GREYS.astype("u1"), (GREYS * 257).astype("u2")])
def test_a_transparent_grey_is_white(values):
    assert greys(saved(Image.fromarray(values), transparency=0)) == [255, 78, 255]


@pytest.fixture
def server(monkeypatch):
    """Answers a path with the next of its `replies`, a status or a grey, and then with 404."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            server.requests[self.path] += 1
            reply = (server.replies.get(self.path) or [404]).pop(0)
            self.send_response(200 if reply < 256 else reply)
            if reply == 429:
                self.send_header("Retry-After", "5")
            self.end_headers()
            if reply < 256:
                self.wfile.write(saved(Image.new("L", (1, 1), reply)))

    monkeypatch.setattr("tenacity.nap.time", SimpleNamespace(sleep=lambda _: None))
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.replies, server.requests = {}, Counter()
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_a_download_is_tried_again_and_then_kept(server):
    server.replies["/a"] = [503, 429, 78]
    assert [greys(f"{server.url}/a") for _ in range(2)] == [[78], [78]]
    assert server.requests == {"/a": 3}


def test_a_copy_from_an_earlier_program_is_not_used(server, monkeypatch):
    server.replies["/a"] = [1, 2, 3]
    assert greys(f"{server.url}/a") == [1]
    assert open_image(f"{server.url}/a", FETCHING, refresh=True).getpixel((0, 0)) == (2, 2, 2)
    monkeypatch.setattr("gold.data.images._program_start", lambda: float("inf"))
    assert greys(f"{server.url}/a") == [3]


def test_a_server_that_limits_its_clients_gets_the_pauses_that_it_asks_for(server, monkeypatch):
    server.replies["/a"], pauses = [429] * 5 + [78], []
    monkeypatch.setattr("tenacity.nap.time", SimpleNamespace(sleep=pauses.append))
    assert greys(f"{server.url}/a") == [78]
    assert pauses == [5, 5, 5, 5, 8]


def test_an_earlier_copy_stands_in_for_a_link_that_has_died(server, monkeypatch):
    server.replies["/a"] = [1]
    assert greys(f"{server.url}/a") == [1]
    monkeypatch.setattr("gold.data.images._program_start", lambda: float("inf"))
    assert (greys(f"{server.url}/a"), server.requests) == ([1], {"/a": 2})


def test_a_run_stops_if_most_images_do_not_download(server, make_trainer):
    server.replies["/a"] = [1]
    rows = [{"question": "Q", "answer": "A", "image": f"{server.url}/{name}"} for name in "abc"]
    with pytest.raises(ValueError, match=r"(?s)2 of 3 rows.*Most images did not download"):
        make_trainer(train_dataset=rows, fetch_images=True)


@pytest.mark.filterwarnings("ignore:.*reads only text")
def test_gold_eval_leaves_out_a_dead_link(server, student, tmp_path, capsys):
    server.replies["/a"] = [1]
    rows = [{"question": "Q", "answer": "A", "image": f"{server.url}/{name}"} for name in "ab"]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    with pytest.warns(UserWarning, match="1 of 2 rows cannot be scored, such as row 1"):
        assert not main(
            [
                "eval",
                f"--model={student}",
                f"--dataset_name={tmp_path}/rows.json",
                "--fetch_images",
                f"--output_dir={tmp_path}",
                "--max_completion_length=2",
                "--json",
            ]
        )
    assert json.loads(capsys.readouterr().out)["rows"] == 1


def test_a_dead_link_is_a_fault_of_only_its_row(server):
    with pytest.raises(ValueError, match="404") as caught:
        greys(f"{server.url}/gone")
    assert not isinstance(caught.value, RefusedRowError)
    assert server.requests == {"/gone": 1}


def test_a_file_has_a_limit(server, tmp_path, monkeypatch):
    server.replies["/a"] = [1]
    (tmp_path / "a.png").write_bytes(saved(Image.new("L", (1, 1))))
    monkeypatch.setattr("gold.data.images.MAX_IMAGE_BYTES", 10)
    for source in (f"{server.url}/a", tmp_path / "a.png"):
        with pytest.raises(ValueError, match="its file is larger than the limit"):
            greys(source)


def test_rows_that_share_an_address_download_it_once(server):
    server.replies = {"/a": [1], "/b": [2]}
    rows = [{"question": "Q", "image": f"{server.url}/{name}"} for name in "aba"]
    found = [open_image(row["image"], FETCHING, refresh=True) for row in downloading_ahead(rows, FETCHING)]
    assert [image.getpixel((0, 0))[0] for image in found] == [1, 2, 1]
    assert server.requests == {"/a": 1, "/b": 1}


def test_a_picture_is_the_same_in_any_form_and_another_in_other_colours(tmp_path):
    red, blue = (Image.new("RGB", (4, 4), colour).quantize() for colour in ("red", "blue"))
    red.save(tmp_path / "red.png")
    forms = red, red.convert("RGB"), str(tmp_path / "red.png"), {"bytes": saved(red, "bmp")}
    found = {content_fingerprint(form, FETCHING) for form in forms}
    assert len(found) == 1
    assert content_fingerprint(blue, FETCHING) not in found


@pytest.mark.parametrize(
    "value", [saved(Image.new("RGB", (1, 1))), "iVBORw0KGgoAAAA", "https://example.com/1.png?w=640", "1.avif"]
)
def test_a_picture_in_a_column_of_another_name_is_noticed(value):
    assert unread_image_columns(read_row({"question": "What?", "shot": value}, FETCHING)) == ["shot"]
