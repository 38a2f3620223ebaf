import io
import json
import subprocess
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM
from wcwidth import wcswidth

from gold import DistillationLoss, GOLDCollator
from gold.cli import main
from support import HUB, TEXTS, aligner, chat, encode

pytestmark = pytest.mark.slow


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


@pytest.fixture
def small(capsys, student, teacher):
    def run(*arguments):
        assert main(["align", "--student", student, "--teacher", teacher, *map(str, arguments)]) == 0
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize("columns", [24, 80])
def test_lines_fit_and_groups_line_up_in_any_script(capsys, monkeypatch, columns):
    monkeypatch.setenv("COLUMNS", str(columns))
    monkeypatch.setenv("NO_COLOR", "")
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    *blocks, _ = align(capsys, " ".join(TEXTS) + "❤️ \u202e\x9b\r").split("\n\n")
    for block in blocks:
        ours, theirs = (
            [wcswidth(cell.partition("m")[2]) for cell in line.split("\x1b[0m")]
            for line in block.split("\n")[-2:]
        )
        assert ours == theirs
        assert min(ours) >= 0
        assert len("student  ") + sum(ours) + len(ours) - 2 <= columns
    assert not {"\u202e", "\x9b", "\r", "\ufe0f"} & set("".join(blocks))
    assert "م\u200e" in "".join(blocks)


def test_every_source_of_a_text_gives_the_same_groups(small, tmp_path, monkeypatch):
    expected = small("--json", "204 café")
    (tmp_path / "text").write_text("204 café", "utf-16")
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO("204 café".encode())))
    ids = ",".join(map(str, encode("bytes", "204 café")))
    for source in (["--file", tmp_path / "text"], [], ["--student_ids", f"[{ids}]"]):
        assert small("--json", *source) == expected


def test_a_row_shows_the_ids_that_training_uses(small, tmp_path):
    row = {"messages": [*chat("One?", "12 <|end|>")["messages"], *chat("Two?", "Yes")["messages"]]}
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, [chat("Q", "A"), row])))
    source = "--dataset_name", tmp_path / "rows.jsonl", "--row", 1
    groups, batch = (
        json.loads(small("--json", *source))["groups"],
        GOLDCollator(aligner("bytes", "pieces"))([row]),
    )
    for role, key in (("student", "labels"), ("teacher", "teacher_labels")):
        assert [id for group in groups for id in group[role]] == batch[key][batch[key] != -100].tolist()
    assert "[[INST]·Two?[/INST]]" in small(*source)


def test_models_add_probabilities_alternatives_and_the_loss(small, student, teacher):
    groups = json.loads(small("--json", "--models", "--prompt", "Q", "204 zebras"))["groups"]
    batch = GOLDCollator(aligner("bytes", "pieces"))([chat("Q", "204 zebras")])
    models = [AutoModelForCausalLM.from_pretrained(name) for name in (student, teacher)]
    loss = DistillationLoss(aligner("bytes", "pieces")).from_models(*models, batch)
    assert sum(group["loss"] for group in groups) / len(groups) == pytest.approx(loss.item(), rel=1e-4)
    for model, role, prefix in zip(models, ("student", "teacher"), ("", "teacher_"), strict=True):
        supervised = batch[f"{prefix}labels"][0, 1:] != -100
        shares = model(batch[f"{prefix}input_ids"]).logits[0, :-1][supervised].softmax(-1)
        first = groups[0][role]
        assert groups[0][f"{role}_probability"] == pytest.approx(
            shares[torch.arange(len(first)), first].prod().item(), rel=1e-3
        )
        assert [id for id, _ in groups[0][f"{role}_alternatives"]] == shares[0].topk(3).indices.tolist()
    assert "the teacher expects" in small("--models", "204 zebras")
    assert "not taught" not in small("--models", "--prompt", "Q", "204")
    assert "not taught: 1," in small("--models", "--objective", "hybrid", "--prompt", "Q", "204")


def test_a_data_set_gets_a_report(capsys, tmp_path):
    rows = [chat("Q", "It is 204, or 204."), {"text": "=>" * 9}, {"note": 1}]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    flags = "--teacher", HUB["smollm2"], "--dataset_name", str(tmp_path / "rows.jsonl")
    with pytest.warns(UserWarning, match="row 2: a row needs"):
        report, drawn = json.loads(align(capsys, *flags, "--json")), align(capsys, *flags)
    assert (report["rows"], report["matched_ids"]) == (2, len(aligner("gpt2", "smollm2").matches))
    assert report["student"]["unmatched"] == [
        {"kind": "punctuation and symbols", "tokens": 9, "commonest": [["=>", 9]]},
        {"kind": "digits", "tokens": 2, "commonest": [["·204", 2]]},
    ]
    assert {"student": 1, "teacher": 4, "text": " 204"} in report["longest_groups"]
    assert "·204 ×2" in drawn


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--student_ids", "1,x"], "got 'x'"),
        (["--student_ids", "99999"], "out of range"),
        (["--file", "/none"], "/none"),
    ],
)
def test_bad_input_is_explained(capsys, student, arguments, message):
    assert main(["align", "--student", student, "--teacher", student, *arguments]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(("command", "unwanted"), [("train --help", "transformers"), ("align", "torch._C")])
def test_a_command_loads_only_what_it_needs(student, tmp_path, command, unwanted):
    (tmp_path / "rows.jsonl").write_text(json.dumps(chat("Q", "A")))
    flags = ["--student", student, "--teacher", student, "--dataset_name", tmp_path / "rows.jsonl"]
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "gold", *command.split(), *flags],
        capture_output=True,
        text=True,
        check=True,
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "gold.cli" in imported
    assert not imported & {unwanted, "torch._C"}


def test_a_character_in_bytes_is_shown_above_them(student, teacher, capsys):
    assert main(["align", "--student", student, "--teacher", teacher, "Hi 谢谢"]) == 0
    above, tokens, *_ = capsys.readouterr().out.splitlines()
    assert above.split() == ["谢", "谢"]
    assert above.index("谢") == tokens.index(r"\xe8")


def test_rows_with_no_completion_are_counted(student, teacher, tmp_path, capsys):
    command = ["align", "--student", student, "--teacher", teacher, "--dataset_name", str(tmp_path / "a.csv")]
    (tmp_path / "a.csv").write_text("question,answer\nQ,\nR,A\n")
    for flags, message in (([], "1 of 2 rows have no completion"), (["--row=0"], "row 0 has no completion")):
        with pytest.warns(UserWarning, match=message):
            assert main(command + flags) == 0
    assert main([*command, "--max_rows=1"]) == 1
    assert "gold generate" in capsys.readouterr().err


def test_only_the_teacher_reads_its_own_context(capsys, tmp_path):
    (tmp_path / "rows.jsonl").write_text(json.dumps({**chat("Q", "A"), "privileged_context": "hint"}))
    row = "--dataset_name", str(tmp_path / "rows.jsonl"), "--row", "0"

    def readers(word, *flags):
        lines = align(capsys, *flags).splitlines()
        return {line.split()[0] for line in lines if word in line}

    assert readers("brief", *row, "--teacher_system_prompt", "Be brief") == {"teacher"}
    assert readers("brief", "--prompt", "Q", "A", "--teacher_system_prompt", "Be brief") == {"teacher"}
    assert readers("hint", *row, "--use_privileged_context") == {"teacher"}
    assert readers("hint", *row, "--use_privileged_context", "false") == set()
    models = f"--student={HUB['gpt2']}", f"--teacher={HUB['pythia']}"
    assert main(["align", *models, *row, "--use_privileged_context", "--privileged_context_column=hint"]) == 1
    assert "finds nothing in a column 'hint'" in capsys.readouterr().err
    assert align(capsys, *row, "--chat_prompts", "false") == align(capsys, *row, "--no-chat_prompts")


def test_models_are_not_compared_on_a_row_without_its_image(student, teacher, tmp_path, capsys):
    (tmp_path / "a.jsonl").write_text(json.dumps({"question": "What?", "image": "a.png", "answer": "Red."}))
    flags = f"--student={student}", f"--teacher={teacher}", f"--dataset_name={tmp_path}/a.jsonl"
    assert main(["align", *flags, "--row=0", "--models"]) == 1
    assert "no images" in capsys.readouterr().err
