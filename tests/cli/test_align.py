import json

import pytest

from gold.cli import main
from support import HUB, encode


def align(capsys, *arguments):
    assert main(["align", "--student", HUB["gpt2"], "--teacher", HUB["pythia"], *arguments]) == 0
    return capsys.readouterr().out


def test_json_lists_every_token_and_all_the_text(capsys):
    text = "Hugging cafe\u0301 🎉 中文"
    groups = json.loads(align(capsys, "--json", text))["groups"]
    assert "".join(group["text"] for group in groups) == text
    assert [id for group in groups for id in group["student"]] == encode("gpt2", text)
    assert [id for group in groups for id in group["teacher"]] == encode("pythia", text)
    assert [group["text"] for group in groups if not group["matched"]] == [" cafe\u0301"]


def test_drawing_lines_groups_up_and_obeys_nothing_in_the_text(capsys):
    assert align(capsys, "Tokenizers zebras e\u0301\x1b\n").splitlines() == [
        "student  Token izers ·ze br|as «·e|\\xcc|\\x81» \\x1b ↵",
        "teacher  Token izers ·ze bras  «·é»           \\x1b ↵",
        "",
        "student tokens: 10, teacher tokens: 7, groups: 6 (5 one-to-one), left out: 1",
    ]


@pytest.mark.parametrize("no_colour", ["", "1"])
def test_a_terminal_gets_colour_and_wrapped_lines(capsys, monkeypatch, no_colour):
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    monkeypatch.setenv("COLUMNS", "30")
    monkeypatch.setenv("NO_COLOR", no_colour)
    drawn = align(capsys, "one two three four five six")
    assert ("\x1b[" in drawn, drawn.count("student  ")) == (not no_colour, 2)


def test_a_bad_tokenizer_is_one_line_and_no_traceback(capsys, tmp_path):
    assert main(["align", "--student", str(tmp_path), "--teacher", HUB["gpt2"], "Hi"]) == 1
    assert capsys.readouterr().err.startswith(f"gold align: error: cannot load a tokenizer from '{tmp_path}'")
