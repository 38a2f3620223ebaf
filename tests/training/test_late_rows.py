"""What holds for a data set holds for a stream too, though only its first rows are looked at beforehand."""

import datetime
import decimal
import json
import random
import re

import numpy as np
import pytest
from datasets import Dataset
from torch.utils.data import IterableDataset
from transformers import TrainerCallback

from gold import GOLDConfig, GOLDTrainer
from gold.data.holdout import Prompts
from gold.data.lineage import lineage_of
from gold.data.order import StreamError
from gold.data.prompt_keys import PromptKeys
from gold.data.scan import STREAM_PREVIEW, stable_text
from gold.options.data import ColumnOptions
from support import Recording, chat, save_model


def items(count):
    return [chat(f"Item {number}?", "Yes.") for number in range(count)]


def stream(rows):
    return Dataset.from_list(rows).to_iterable_dataset()


def under(system, row):
    return {"messages": [{"role": "system", "content": system}, *row["messages"]]}


def test_a_held_out_question_stays_out_under_a_later_system_prompt():
    first, later = ([under(system, row) for row in items(40)] for system in ("Be brief.", "Be kind."))
    held_out = Prompts(first, ColumnOptions()).hold_out(4)
    assert held_out.numbers_in(later) == held_out.numbers


def test_an_instruction_is_not_held_out_with_its_system_prompt():
    rows = [under(f"Text {number}.", chat("Summarise this.", "No.")) for number in range(40)]
    held_out = Prompts(rows, ColumnOptions()).hold_out(4)
    assert len(held_out.numbers_in(rows)) == 4


def test_a_late_test_row_stops_the_run_and_the_steps_before_it_are_saved(make_trainer, tmp_path):
    rows = [row | {"split": "train"} for row in items(STREAM_PREVIEW + 70)]
    rows[-1]["split"] = "test"
    trainer = make_trainer(train_dataset=stream(rows), per_device_train_batch_size=64, max_steps=6)
    with pytest.raises(StreamError, match=r"(?s)train_dataset\[325\]: its column 'split'.*Saved "):
        trainer.train()
    assert (tmp_path / f"run/checkpoint-{trainer.state.global_step}/model.safetensors").exists()


def test_a_stream_that_is_lost_stays_an_os_error_and_the_steps_before_it_are_saved(make_trainer):
    class Fragile(IterableDataset):
        is_lost = False

        def __iter__(self):
            yield from items(6)
            if self.is_lost:
                raise ConnectionError("the network is down")

    class Unplug(TrainerCallback):
        def on_step_end(self, *_, **__):
            Fragile.is_lost = True

    with pytest.raises(OSError, match=r"(?s)the network is down.*Saved "):
        make_trainer(train_dataset=Fragile(), max_steps=9, callbacks=[Unplug()]).train()


def test_a_record_knows_a_streams_rows_beyond_those_that_are_scanned(make_trainer, tmp_path):
    rows = items(STREAM_PREVIEW + 20)
    make_trainer(train_dataset=stream(rows), max_steps=1).train()
    (run,) = lineage_of(json.loads((tmp_path / "run/gold_run.json").read_text()))
    assert PromptKeys(ColumnOptions())(rows[-1])[-1] in run.trained


@pytest.mark.parametrize(
    "values",
    [
        (datetime.date(2024, 1, 1), datetime.date(2025, 2, 2)),
        (decimal.Decimal("1.5"), decimal.Decimal("2.5")),
        (np.arange(2000), np.arange(2000) * (np.arange(2000) != 1000)),
        (b"a", b"b"),
    ],
)
def test_typed_cells_that_rewards_read_are_known_by_their_values(values):
    assert len({stable_text({"due": value}) for value in values}) == 2


def test_a_stream_stops_once_most_of_its_rows_are_faulty(make_trainer):
    rows = [
        *items(STREAM_PREVIEW),
        *[{"messages": [{"role": "asistant", "content": "Hm?"}]}] * 2 * STREAM_PREVIEW,
    ]
    trainer = make_trainer(train_dataset=stream(rows), per_device_train_batch_size=64, max_steps=8)
    with pytest.raises(StreamError, match="most rows of train_dataset cannot be used"):
        trainer.train()


def trained_items(trainer):
    trainer.train()
    prompts = (trainer.processing_class.decode(each.context) for each in trainer.samples())
    return {int(re.search(r"Item (\d+)", prompt)[1]) for prompt in prompts}


def judged_items(trainer):
    rows = trainer.get_eval_dataloader().dataset
    return {int(re.search(r"\d+", row["messages"][0]["content"])[0]) for row in rows}


def test_a_stream_that_shuffles_itself_is_judged_on_what_it_holds_out(make_trainer):
    order = random.Random(0)

    class Shuffling(IterableDataset):
        def __iter__(self):
            return iter(order.sample(items(40), 40))

    sizes = {"per_device_train_batch_size": 36, "max_steps": 1, "dataset_test_size": None}
    trainer = make_trainer(Recording, train_dataset=Shuffling(), **sizes)
    assert trained_items(trainer) == set(range(40)) - judged_items(trainer)


@pytest.mark.parametrize("kind", [list, stream])
def test_a_stream_is_never_judged_on_rows_that_it_trains_on(make_trainer, kind):
    rows, sizes = items(STREAM_PREVIEW + 8), {"per_device_train_batch_size": 66, "max_steps": 4}
    judged = kind(rows[STREAM_PREVIEW - 2 : STREAM_PREVIEW + 3])
    with pytest.warns(UserWarning, match="2 of the 5 rows .* are not scored"):
        trainer = make_trainer(Recording, train_dataset=stream(rows), eval_dataset=judged, **sizes)
    late = set(range(STREAM_PREVIEW, STREAM_PREVIEW + 3))
    with pytest.warns(UserWarning, match="later rows .* are left out"):
        assert trained_items(trainer) == set(range(len(rows))) - late
    trainer._is_evaluating = True
    assert len(trainer.get_eval_dataloader().dataset) == len(late)


@pytest.mark.parametrize("kind", [list, stream])
def test_a_stream_that_is_its_own_evaluation_set_is_trained_on_whole(make_trainer, kind):
    rows, sizes = (
        [row for row in items(66) for _ in range(4)],
        {"per_device_train_batch_size": 66, "max_steps": 4},
    )
    with pytest.warns(UserWarning, match="flatter the student"):
        trainer = make_trainer(Recording, train_dataset=stream(rows), eval_dataset=kind(rows), **sizes)
    assert trained_items(trainer) == set(range(66))


@pytest.mark.filterwarnings("ignore:.*are not scored")
def test_an_evaluation_stream_in_any_order_is_scored_without_its_trained_rows(make_trainer):
    rows, order = items(2 * STREAM_PREVIEW), random.Random(0)

    class Shuffling(IterableDataset):
        def __iter__(self):
            return (row | {"id": order.random()} for row in order.sample(rows, len(rows)))

    for judged in (Shuffling(), stream(rows)):
        trainer = make_trainer(train_dataset=rows[:300], eval_dataset=judged)
        trainer._is_evaluating = True
        assert judged_items(trainer) == set(range(300, len(rows)))


def test_a_streams_lengths_leave_room_for_its_later_rows(make_trainer, tmp_path):
    models = {"model": "bytes", "teacher_model": "pieces"}
    models = {
        role: save_model(tmp_path / role, name, max_position_embeddings=4096) for role, name in models.items()
    }
    for count, lengths in ((STREAM_PREVIEW - 1, (1024, 64)), (STREAM_PREVIEW + 1, (4096, 1024))):
        args = GOLDConfig(str(tmp_path / "run"), max_steps=1, reasoning="drop")
        chosen = GOLDTrainer(**models, args=args, train_dataset=stream(items(count))).args
        assert (chosen.max_length, chosen.max_completion_length) == lengths
    documents = stream([{"text": f"Text {number}."} for number in range(STREAM_PREVIEW + 1)])
    assert (
        GOLDTrainer(**models, args=args, train_dataset=documents, eval_dataset=items(2)).args.max_length
        == 1024
    )
