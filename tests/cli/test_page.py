"""The page of `gold align --html`, in headless Chromium."""

import html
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
