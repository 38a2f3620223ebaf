"""What must hold for any run, in seeded combinations in which every two features meet."""

import json
import os
import random
from collections import Counter
from itertools import combinations

import pytest
from vision_models import picture, save_vision_model

from combinations import run
from gold.cli import main
from processes import run_in_two
from support import demo_rows, save_model

pytestmark = pytest.mark.slow

FEATURES = ("store", "several teachers", "adapter", "rewards", "tools", "images", "resuming", "two processes")
# `gold generate` takes no images.
REFUSED = {("store", "images")}
ROWS = 17


def draw(seed):
    """Returns random sets of features, each with some pair that those before it lack."""
    generator, drawn = random.Random(seed), []
    missing = set(combinations(FEATURES, 2)) - REFUSED
    while missing:
        candidates = [[name for name in FEATURES if generator.random() < 0.45] for _ in range(8)]
        allowed = [each for each in candidates if REFUSED.isdisjoint(combinations(each, 2))]
        best = max(allowed, key=lambda each: len(missing.intersection(combinations(each, 2))), default=[])
        if missing.intersection(combinations(best, 2)):
            missing.difference_update(combinations(best, 2))
            drawn.append(best)
    return drawn


def prepare(features, student, teacher, folder):
    """Writes the rows, and any models and store that the features need. Returns the job."""
    rows = [
        {
            "question": f"What of item {number}?",
            "answer": row["messages"][1]["content"][:24],
            "number": number,
        }
        for number, row in enumerate(demo_rows()[:ROWS])
    ]
    if "images" in features:
        student, teacher, other = (
            save_vision_model(folder, kind) for kind in ("idefics3", "llava", "gemma3")
        )
        picture("red").save(folder / "red.png")
        rows = [row | {"image": str(folder / "red.png")} if row["number"] % 3 else row for row in rows]
    else:
        other = save_model(folder / "other", "bytes", seed=2)
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    if "store" in features:
        paths = [f"--dataset_name={folder}/rows.jsonl", f"--output_dir={folder}/store"]
        assert main(["generate", f"--teacher_model_name_or_path={teacher}", *paths]) == 0
    models = {"student": student, "teacher": teacher, "other_teacher": other}
    return {"features": features, "folder": str(folder), **models}


def in_two_processes(job, path):
    path.write_text(json.dumps(job))
    run_in_two("from combinations import run; run.main()", path)
    return [json.loads(path.with_suffix(f".{rank}").read_text()) for rank in "01"]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("features", draw(int(os.environ.get("GOLD_TEST_SEED", 0))), ids=" + ".join)
def test_what_holds_for_any_run(features, student, teacher, tmp_path, capsys):
    job = prepare(features, student, teacher, tmp_path)
    results = in_two_processes(job, tmp_path / "job.json") if "two processes" in features else [run.run(job)]
    held_out, first, last = (results[0][key] for key in ("held_out", "first", "last"))

    assert first["step"] == 0
    assert last["eval_loss"] < first["eval_loss"], "the student moves towards its teacher"

    copies = run.EPOCHS * (2 if "rewards" in features else 1)
    taught = Counter(number for result in results for number in result["taught"])
    assert len(held_out) == run.HELD_OUT
    assert taught == {number: copies for number in range(ROWS) if number not in held_out}

    assert [result["changed"] for result in results] == [[]] * len(results)

    capsys.readouterr()
    flags = [f"--model={tmp_path}/run", f"--dataset_name={tmp_path}/rows.jsonl"]
    flags += [f"--output_dir={tmp_path}/eval", "--max_answers=0", "--json"]
    assert main(["eval", *flags, f"--dataset_test_size={run.HELD_OUT}"]) == 0
    scored = json.loads(capsys.readouterr().out)
    assert scored["bits_per_byte"] == pytest.approx(last["eval_bits_per_byte"], rel=1e-4)
