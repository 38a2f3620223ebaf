"""The pages that gold writes, in headless Chromium."""

import html
import json
import os
import re
import shutil
import subprocess

import pytest

from gold.cli import main

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
pytestmark = pytest.mark.skipif(CHROMIUM is None and not os.environ.get("CI"), reason="needs Chromium")

TEXT = '<script>document.title="run"</script><img src=x> &amp; {{ 7 * 7 }} 中文 שלום'
# Runs in a copy of the page, and leaves what it measured in the title.
PROBE = """<script>
const spans = [...document.querySelectorAll(".span")], shown = span => span.lastElementChild.offsetHeight > 0;
const box = (span, side) => span.children[side].getBoundingClientRect();
const before = spans.some(shown);
spans[1].focus();
// :focus matches only once the window has the focus, which a headless one gets at no set time.
location.hash = document.activeElement.id ||= "focused";
document.title = JSON.stringify([
  spans.every(span => box(span, 0).left == box(span, 1).left && box(span, 0).bottom <= box(span, 1).top),
  document.documentElement.scrollWidth <= innerWidth, before, spans.filter(shown).length,
  document.querySelectorAll("main :is(script, img)").length,
]);
</script>"""


def rendered(path):
    flags = ["--headless", "--no-sandbox", "--disable-gpu", "--disable-background-networking", "--dump-dom"]
    flags += ["--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={path.parent / 'profile'}"]
    return subprocess.run(
        [CHROMIUM, *flags, path.as_uri()], capture_output=True, check=True, timeout=120
    ).stdout.decode()


def test_the_page_lines_groups_up_and_keeps_text_as_text(student, teacher, tmp_path):
    page = tmp_path / "page.html"
    assert (
        main(["align", "--student", student, "--teacher", teacher, "--models", "--html", str(page), TEXT])
        == 0
    )
    source = page.read_text("utf-8")
    assert not re.search(r"<script|<link|src=\"|url\(", source)
    # Without its policy, so that the probe runs, and so would any script of the text.
    page.write_text(re.sub(r"<meta http-equiv[^>]*>", "", source) + PROBE, "utf-8")
    dom = rendered(page)
    assert "<title>[true,true,false,1,0]</title>" in dom
    student_side = "".join(re.findall(r'<div class="side">(.*)</div>', dom)[::2])
    assert html.unescape(re.sub("</?bdi[^>]*>", "", student_side)).startswith(TEXT[:-8].replace(" ", "·"))
    assert "mean loss" in dom
    assert re.search(r"<th>student</th><td>\d+\s*</td><td>3c\s", dom)


def test_a_long_text_is_capped(student, teacher, tmp_path):
    (tmp_path / "long.txt").write_text("204 zebras ran. " * 10_000)
    flags = (
        f"--student {student} --teacher {teacher} --file {tmp_path}/long.txt --html {tmp_path}/a.html --json"
    )
    assert main(["align", *flags.split()]) == 0
    assert 'id="cut"' in (tmp_path / "a.html").read_text()
    assert (tmp_path / "a.html").stat().st_size < 2_000_000


REPORT_PROBE = """<script>
const count = selector => document.querySelectorAll(selector).length;
const tops = [...document.querySelectorAll("#row-0 h4")].map(each => each.getBoundingClientRect().top);
document.title = JSON.stringify([
  document.documentElement.scrollWidth <= innerWidth, tops.length, tops[0] == tops[1], count("article"),
  count("svg polyline") > 2, count("#worst mark") > 0, count("article mark") > 0, count("script, img"),
]);
</script>"""


def test_a_runs_report_has_its_parts_and_keeps_text_as_text(student, teacher, tmp_path):
    rows = [{"question": TEXT + "\x1b[2J", "answer": TEXT}, {"question": "x" * 500_000, "answer": "y"}]
    for split in ("train", "test"):
        (tmp_path / f"{split}.json").write_text(json.dumps(rows))
    flags = f"--model_name_or_path {student} --teacher_model_name_or_path {teacher} --dataset_name {tmp_path}"
    assert (
        main(f"train {flags} --output_dir {tmp_path}/run --max_steps 2 --max_completion_length 8".split())
        == 0
    )
    source = (page := tmp_path / "run/gold_report.html").read_text("utf-8")
    assert len(source) < 30_000
    assert not re.search(r"<script|<link|src=\"|url\(|\x1b", source)
    page.write_text(re.sub(r"<meta http-equiv[^>]*>", "", source) + REPORT_PROBE, "utf-8")
    dom = rendered(page)
    assert "<title>[true,4,true,2,true,true,true,1]</title>" in dom
    assert TEXT in html.unescape(dom)
