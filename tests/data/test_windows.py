"""A long document is taught to its end, in windows."""

import json
import random

import pytest
from datasets import Dataset, load_dataset

from gold import GOLDCollator
from gold.cli import main
from gold.data.excerpts import Splitter
from gold.data.tensors import numbered
from gold.options.data import ColumnOptions
from support import TEXTS, Recording, aligner, demo_rows, losses

PROSE = " ".join(row["messages"][1]["content"] for row in demo_rows()[:12])


def taught(batch, vocabulary, prefix=""):
    """For each row, the text under its labels and whether that ends with a stop token."""
    rows = [labels[labels != -100].tolist() for labels in batch[f"{prefix}labels"]]
    return [
        (vocabulary.core.decode(vocabulary.split_at_stop(ids)[0]), ids[-1] in vocabulary.stop_ids)
        for ids in rows
    ]


@pytest.mark.parametrize("names", [("bytes", "pieces"), ("gpt2", "smollm2")])
@pytest.mark.parametrize("seed", range(8))
def test_windows_fit_both_models_and_teach_every_character_once(names, seed):
    generator, pair = random.Random(seed), aligner(*names)
    pieces = [*TEXTS[:8], PROSE[:300], "今天天气很好" * 30, "1234567890" * 9, "<|endoftext|> </s>", "\n" * 40]
    text, max_length = "".join(generator.choices(pieces, k=24)), generator.choice([32, 64, 200])
    windows = Splitter(ColumnOptions(), [pair.student, pair.teacher], max_length)({"text": text})
    batch = GOLDCollator(pair, max_length=max_length)([numbered({"text": text}, 0, each) for each in windows])
    assert not batch["truncated"].any()
    texts, stops = zip(*taught(batch, pair.student), strict=True)
    assert "".join(texts) == text
    assert stops == (*[False] * (len(windows) - 1), True)


def test_only_a_document_that_does_not_fit_is_split():
    pair = aligner("bytes", "pieces")
    split = Splitter(ColumnOptions(), [pair.student, pair.teacher], 64)
    assert split({"text": PROSE[:80]}) == split({"prompt": "Say:", "completion": PROSE}) == []
    assert all(PROSE[window.start] == " " for window in split({"text": PROSE})[1:])


@pytest.mark.parametrize("is_stream", [False, True])
def test_a_run_teaches_a_document_to_its_end_unless_told_to_cut_it(make_trainer, is_stream):
    def first_rows(**settings):
        rows = Dataset.from_list([{"text": PROSE}])
        trainer = make_trainer(
            Recording,
            train_dataset=rows.to_iterable_dataset() if is_stream else rows,
            max_length=256,
            max_steps=6,
            train_sampling_strategy="sequential",
            **settings,
        )
        trainer.train()
        student = trainer.data_collator.aligner.student
        return "".join(text for batch in trainer.batches for text, _ in taught(batch, student))

    assert first_rows().startswith(PROSE)
    assert PROSE[-80:] not in first_rows(truncation_mode="keep_start")


@pytest.mark.slow
@pytest.mark.parametrize("text", [PROSE, "今天天气很好，我们去公园散步吧。" * 20], ids=["prose", "no spaces"])
def test_a_stores_scores_reach_every_window(make_trainer, teacher, text, tmp_path):
    (tmp_path / "rows.jsonl").write_text(json.dumps({"text": text}))
    paths = ["--dataset_name", str(tmp_path / "rows.jsonl"), "--output_dir", str(tmp_path / "store")]
    assert main(["generate", "--teacher_model_name_or_path", teacher, *paths]) == 0
    rows = load_dataset("parquet", data_files=str(tmp_path / "store/data/*"), split="train")
    trainer = make_trainer(
        Recording, teacher_model=None, train_dataset=rows, max_length=128, max_steps=-1, num_train_epochs=1
    )
    trainer.train()
    student = trainer.data_collator.aligner.student
    assert sum(len(part) for batch in trainer.batches for part, _ in taught(batch, student)) == len(text)
    assert min(losses(trainer)) > 0
