"""Runs the manual's code, with tiny models in place of the named ones."""

import dataclasses
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from transformers import TrainingArguments

from gold import GOLDConfig
from gold.cli import main
from gold.cli.arguments import DataArguments, ModelArguments
from gold.evaluation.options import JudgingOptions
from gold.generate.options import GenerateOptions
from support import HUB, ROOT

pytestmark = pytest.mark.slow

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCKS = {page: re.findall(r"^```(\w+)\n(.*?)^```", page.read_text("utf-8"), re.M | re.S) for page in PAGES}
SHORT = {
    "train": ["--max_steps=1", "--max_completion_length=4"],
    **{command: ["--max_completion_length=4"] for command in ("generate", "eval")},
}


@pytest.fixture
def shrink(student, teacher, tmp_path, monkeypatch):
    """Works in a folder with the examples. Returns what puts the tiny models into a text."""
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "100")

    def replace(text):
        text = re.sub(rf"{HUB['pythia']}|meta-llama/[\w.-]+", student, text)
        # The tiny models have one layer, of 48 neurons.
        text = re.sub(r"--num_layers \d+", "--intermediate_size 32", text).replace("size=1120", "size=32")
        text = re.sub(r"(gold derive (?:(?!--dataset_name|\\).)*)$", r"\1 --num_texts 24", text, flags=re.M)
        text = text.replace(
            'GOLDConfig("runs/student")', 'GOLDConfig("runs/student", max_steps=2, max_completion_length=4)'
        )
        return re.sub(
            r"max_steps=\d+",
            "max_steps=2",
            re.sub(rf"{HUB['smollm2']}|distilbert/distilgpt2|Qwen/[\w.-]+", teacher, text),
        )

    for recipe in tmp_path.glob("examples/*/*.yaml"):
        recipe.write_text(replace(recipe.read_text()))
    return replace


@pytest.mark.parametrize("page", [page for page in PAGES if BLOCKS[page]], ids=lambda page: page.stem)
def test_a_pages_code_runs(page, shrink, capsys):
    names = {}
    for language, code in BLOCKS[page]:
        if language == "python":
            # A block that asserts something needs the tokenizers that it names.
            exec(code if "assert" in code else shrink(code), names)
        elif language == "csv":
            assert set(code.splitlines()) <= set(Path("examples/demo/prompts.csv").read_text().splitlines())
        elif language == "console":
            command, _, shown = code.removeprefix("$ ").partition("\n")
            capsys.readouterr()
            assert main(shlex.split(command)[1:]) == 0
            assert capsys.readouterr().out == shown
        elif language == "sh":
            for line in shrink(code).replace("\\\n", "").splitlines():
                words = shlex.split(line, comments=True)
                if words[:1] == ["python"] and words[1].startswith("examples/"):
                    subprocess.run([sys.executable, *words[1:]], check=True)
                if words[:1] == ["gold"] and {"--use_vllm", "--teacher_model_server_url"}.isdisjoint(words):
                    assert main([*words[1:], *SHORT.get(words[1], ())]) == 0, line


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading).replace(" ", "-").lower() for heading in headings
            ]


def test_every_option_is_in_the_manual():
    manual = "".join(
        (ROOT / f"docs/{name}.md").read_text("utf-8") for name in ("options", "vllm", "teachers")
    )
    names = {
        entry.name
        for cls in (GOLDConfig, ModelArguments, DataArguments, GenerateOptions, JudgingOptions)
        for entry in dataclasses.fields(cls)
    }
    names -= {entry.name for entry in dataclasses.fields(TrainingArguments)}
    assert {name for name in names if f"`{name}`" not in manual and not name.startswith("xtoken_")} == set()
