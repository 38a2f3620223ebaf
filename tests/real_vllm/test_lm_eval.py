"""The manual's command for lm-evaluation-harness runs a student. The harness is too large for `make test`."""

import json
import os
import re
import shlex
import subprocess
import sys

import gold
from gold.cli import main
from support import ROOT, save_model

TASK = """
task: sums
dataset_path: json
dataset_kwargs: {data_files: {test: rows.jsonl}}
test_split: test
output_type: generate_until
doc_to_text: question
doc_to_target: answer
generation_kwargs: {until: [], max_gen_toks: 8, do_sample: false}
filter_list: [{name: stripped, filter: [{function: remove_whitespace}, {function: take_first}]}]
metric_list: [{metric: exact_match}]
"""


def test_the_harness_gets_the_score_that_gold_does(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = [{"question": f"Add 1 to {number}.", "answer": str(number + 1)} for number in range(4)]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (tmp_path / "sums.yaml").write_text(TASK)
    flags = f"--model_name_or_path={save_model(tmp_path / 'base', 'bytes')}", "--dataset_name=rows.jsonl"
    assert (
        main(
            [
                "train",
                *flags,
                "--objective=sft",
                "--max_steps=200",
                "--learning_rate=2e-3",
                "--output_dir=runs/student",
            ]
        )
        == 0
    )
    score = gold.evaluate("runs/student", rows, dataset_test_size=0).as_json()["exact"]
    assert score > 0

    command = re.search(r"^lm_eval .*", (ROOT / "docs/judging.md").read_text(), re.MULTILINE)[0]
    words = [
        *shlex.split(command.replace("gsm8k", "sums")),
        "--include_path=.",
        "--device=cpu",
        "--output_path=out",
    ]
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_DATASETS_CACHE": str(tmp_path / "cache")}
    subprocess.run([sys.executable, "-m", *words], check=True, env=environment, timeout=300)
    (path,) = tmp_path.glob("out/*/results_*.json")
    assert json.loads(path.read_text())["results"]["sums"]["exact_match,stripped"] == score
