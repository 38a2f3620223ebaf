"""Images: each model reads them as its own processor would have it."""

import base64
import functools
import http.server
import io
import json
import shutil
import threading
from itertools import islice
from pathlib import Path
from unittest.mock import patch

import datasets
import numpy as np
import pytest
import torch
from peft import LoraConfig
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor, pipeline
from vision_models import picture, save_vision_model

from gold import Aligner, DistillationLoss, GOLDCollator, evaluate
from gold.cli import main
from gold.data.holdout import Prompts
from gold.data.images import open_image, unread_image_columns
from gold.data.rows import read_row
from gold.data.scan import STREAM_PREVIEW
from gold.data.sources import open_splits
from gold.data.tensors import last_turns, unpad
from gold.evaluation.comparison import prepare_comparison
from gold.evaluation.options import JudgingOptions
from gold.options.data import ColumnOptions
from gold.rollout.rollout import draw_teacher
from oracle import dense_loss
from proving import proves
from support import ONE_SGD_STEP, Recording, chat, losses, weights

RED, BLUE, WIDE = picture("red"), picture("blue"), picture("green", (90, 40))

pytestmark = pytest.mark.slow


def turn(role, *parts):
    content = [
        {"type": "text", "text": p} if isinstance(p, str) else {"type": "image", "image": p} for p in parts
    ]
    return {"role": role, "content": content}


ROWS = [
    {"messages": [turn("user", RED, "What colour?"), turn("assistant", "It is red.")]},
    {"messages": [turn("user", "Name a number."), turn("assistant", "204")]},
    {
        "messages": [
            turn("user", WIDE, BLUE, "Two?"),
            turn("assistant", "Yes."),
            turn("user", RED, "And?"),
            turn("assistant", "No."),
        ]
    },
]
ONE_BATCH = {**ONE_SGD_STEP, "per_device_train_batch_size": 3, "train_sampling_strategy": "sequential"}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return functools.cache(functools.partial(save_vision_model, tmp_path_factory.mktemp("vision")))


@pytest.fixture
def make(make_trainer, models):
    def make(**options):
        pair = {"model": models("idefics3"), "teacher_model": models("llava"), "train_dataset": ROWS}
        return make_trainer(Recording, **{**pair, **ONE_BATCH, **options})

    return make


def collator_of(models, student="idefics3", teacher="llava", **options):
    return GOLDCollator(
        Aligner(*(AutoProcessor.from_pretrained(models(kind)) for kind in (student, teacher))), **options
    )


def own_logits(folder, model, row, ids):
    """By the model's own processor, on one row."""
    processor = AutoProcessor.from_pretrained(folder)
    images = [part["image"] for each in row["messages"] for part in each["content"] if "image" in part]
    text = processor.apply_chat_template(row["messages"], tokenize=False)
    inputs = processor(
        text=[text], images=[images] if images else None, add_special_tokens=False, return_tensors="pt"
    )
    assert inputs["input_ids"][0, : ids.shape[1]].tolist() == ids[0].tolist()
    return model(**inputs).logits[:, : ids.shape[1]]


@pytest.mark.parametrize(
    ("student", "teacher"), [("idefics3", "llava"), ("llava", "gemma3"), ("gemma3", "idefics3")]
)
def test_a_mixed_batch_gives_the_reference_of_each_row_alone(make, models, student, teacher):
    folders, collator = (models(student), models(teacher)), collator_of(models, student, teacher)
    pair = [AutoModelForImageTextToText.from_pretrained(folder) for folder in folders]
    loss, total = DistillationLoss(collator.aligner), 0
    groups = loss.count(collator(ROWS))[0]
    for row in ROWS:
        batch = collator([row])
        logits = [
            own_logits(*side, row, batch[key])
            for *side, key in zip(folders, pair, ("input_ids", "teacher_input_ids"), strict=True)
        ]
        total = total + dense_loss(loss, logits[0], logits[1].detach(), batch) * loss.count(batch)[0] / groups
    total.backward()
    trainer = make(model=folders[0], teacher_model=folders[1], freeze_vision_tower=False)
    trainer.train()
    assert losses(trainer) == pytest.approx([total.item()], rel=1e-4)
    expected = torch.cat(
        [(each if each.grad is None else each - each.grad).flatten() for each in pair[0].parameters()]
    )
    torch.testing.assert_close(weights(trainer.model), expected, atol=2e-4, rtol=1e-3)
    assert loss.from_models(*pair, collator(ROWS)).item() == pytest.approx(total.item(), rel=1e-4)


@pytest.mark.parametrize("kind", ["idefics3", "llava", "gemma3"])
@pytest.mark.parametrize("writer", ["student", "teacher"])
def test_a_sample_is_what_the_model_writes_on_seeing_its_image(make, models, kind, writer):
    other = models("idefics3" if kind == "llava" else "llava")
    source = (
        {"model": models(kind), "teacher_model": other, "lmbda": 1.0}
        if writer == "student"
        else {"model": other, "teacher_model": models(kind), "seq_kd": True}
    )
    asked = [[turn("user", image, "What?")] for image in (RED, WIDE)] + [[turn("user", "Hm?")]]
    trainer = make(
        train_dataset=[{"messages": each} for each in asked], top_k=1, dataloader_num_workers=1, **source
    )
    trainer.train()
    model, processor = (
        AutoModelForImageTextToText.from_pretrained(models(kind)),
        AutoProcessor.from_pretrained(models(kind)),
    )
    samples, config = (
        trainer.samples("teacher_" * (writer == "teacher")),
        trainer._run.parts.sampling[0 if writer == "teacher" else None],
    )
    for messages, sample in zip(asked, samples, strict=True):
        inputs = processor.apply_chat_template(
            messages,
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
            processor_kwargs={"add_special_tokens": False},
        )
        output = model.generate(
            **inputs,
            max_new_tokens=len(sample.completion),
            do_sample=False,
            suppress_tokens=config.suppress_tokens,
        )
        assert output[0].tolist() == sample.context + sample.completion
    assert samples[0].completion != samples[1].completion


@proves("freeze_vision_tower")
@pytest.mark.parametrize("lora", [False, True])
def test_the_tower_is_frozen_unless_it_is_asked_for(make, lora):
    for is_frozen in (True, False):
        config = LoraConfig(target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM") if lora else None
        trainer = make(peft_config=config, freeze_vision_tower=is_frozen)
        before = {name: weight.clone() for name, weight in trainer.model.named_parameters()}
        trainer.train()
        moved = {
            "vision_model" in name
            for name, weight in trainer.model.named_parameters()
            if (weight != before[name]).any()
        }
        assert moved == {False, not is_frozen}


@pytest.mark.parametrize(
    "options", [{"teacher_model_kind": "ema"}, {"teacher_model_kind": "live"}, {"bf16": True}], ids=str
)
def test_a_student_that_sees_can_teach_itself(make, options):
    trainer = make(
        teacher_model=None,
        teacher_system_prompt="Look.",
        lmbda=0.5,
        max_steps=3,
        learning_rate=0.01,
        eval_dataset=ROWS,
        **options,
    )
    trainer.train()
    other = [{"messages": [turn("user", BLUE, "What colour?"), ROWS[0]["messages"][1]]}]
    first, second = (trainer.evaluate(rows)["eval_teacher_bits_per_byte"] for rows in (ROWS[:1], other))
    assert first != pytest.approx(second, rel=1e-4)


def test_a_teacher_of_text_reads_a_caption_in_place_of_the_image(make, teacher, models):
    rows = [{"question": "What colour?", "image": RED, "privileged_context": "A red disc."}] * 3
    trainer = make(teacher_model=teacher, train_dataset=rows, use_privileged_context=True, lmbda=1.0)
    trainer.train()
    assert (
        trainer._run.parts.collators[0]
        .aligner.teacher.tokenizer.decode(trainer.samples("teacher_")[0].context)
        .endswith("What colour?\n\nA red disc.[/INST]")
    )
    both = {"teacher_model": {"text": teacher, "sees": models("llava")}, "seq_kd": True}
    make(**both, train_dataset=rows, use_privileged_context=True).train()
    with pytest.raises(ValueError, match="teacher 'text': the teacher reads only text, so in 2 rows"):
        make(**both)


def test_no_model_that_sees_is_an_error(make, student, teacher):
    with pytest.raises(ValueError, match="no model reads them"):
        make(model=student, teacher_model=teacher)
    with pytest.raises(ValueError, match="neither model reads images"):
        GOLDCollator(Aligner(student, teacher))(ROWS)


def test_every_way_to_give_an_image_gives_the_same_batch(models, tmp_path):
    RED.save(path := tmp_path / "red é.png")
    data, asked = path.read_bytes(), {"question": "What colour?", "answer": "It is red."}
    url = {
        "type": "image_url",
        "image_url": {"url": "data:image/png;base64," + base64.b64encode(data).decode()},
    }
    source = {"type": "image", "source": {"type": "base64", "data": base64.b64encode(data).decode()}}
    answer = ROWS[0]["messages"][1]
    rows = [
        *(
            {**asked, "image": image}
            for image in (RED, RED.convert("RGBA"), path, path.name, data, {"bytes": data, "path": "x"})
        ),
        {**asked, "Images": json.dumps([path.name]), "image": float("nan")},
        {**asked, "images": str([path.name])},
        {"prompt": "What colour?", "completion": "It is red.", "images": [RED]},
        {**chat("<image>What colour?", "It is red."), "image": RED},
        {"messages": [{"role": "user", "content": "What colour?", "images": [RED]}, answer]},
        {"messages": [{"role": "user", "content": [url, {"type": "text", "text": "What colour?"}]}, answer]},
        {"messages": [turn("user", None, "What colour?"), answer], "images": [RED]},
        {
            "messages": [
                {"role": "user", "content": [source, {"type": "text", "text": "What colour?"}]},
                answer,
            ]
        },
        {**asked, "image": path.as_uri()},
        *datasets.Dataset.from_list([{**asked, "image": RED}]),
    ]
    collator = collator_of(models, image_folder=str(tmp_path))
    batch, expected = collator(rows), collator(ROWS[:1])
    for key in ("input_ids", "teacher_input_ids", "labels"):
        assert batch[key].tolist() == expected[key].tolist() * len(rows)
    assert {image.tobytes() for (image,) in batch["row_images"].rows} == {RED.tobytes()}


@pytest.mark.parametrize("mode", ["keep_start", "keep_end"])
@pytest.mark.parametrize("max_length", [8, 17, 30, 45, 60])
@pytest.mark.parametrize("lmbda", [0.0, 1.0])
def test_truncation_never_cuts_through_an_image(make, mode, max_length, lmbda):
    long = {
        "messages": [
            turn("user", "Look here. " * 9, RED, " And then? " * 9),
            turn("assistant", "It is red. " * 9),
        ]
    }
    trainer = make(
        train_dataset=[ROWS[0], long, ROWS[2]],
        max_length=max_length,
        truncation_mode=mode,
        max_completion_length=4,
        lmbda=lmbda,
        teacher_system_prompt="Look.",
    )
    trainer.train()
    (batch,) = trainer.batches
    for side, prefix in (
        (trainer._run.parts.collators[0].aligner.student, ""),
        (trainer._run.parts.collators[0].aligner.teacher, "teacher_"),
    ):
        rows, token = (
            unpad(batch[f"{prefix}input_ids"], batch[f"{prefix}attention_mask"]),
            side.processor.image_token_id,
        )
        for ids, images in zip(rows, batch["row_images"].rows, strict=True):
            found = list(side.vision.find(ids, images))
            assert found
            assert ids.count(token) == sum(ids[span.start : span.stop].count(token) for span in found)
            assert prefix or len(ids) - sum(map(len, found)) <= max_length
    assert all(each.completion for each in last_turns(batch, ""))


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"question": "Q", "image": "gone.png"}, "its image 'gone.png' cannot be read"),
        ({"question": "Q", "image": b"junk"}, "its image b'junk' cannot be read"),
        ({"question": "Q", "image": "cut.png"}, "its image 'cut.png' cannot be read"),
        (
            {"question": "Q", "image": "http://127.0.0.1/a.png"},
            "is an address. To download such, set fetch_images",
        ),
        ({"messages": [turn("user", None, "Q")]}, "room for 1 of the row's images, but it has 0"),
        ({"messages": [turn("user", "Q"), turn("assistant", RED)]}, "an assistant's turn holds an image"),
        ({"question": "<image>Q", "image": None}, "its text has <image>, but its image is missing"),
        ({"question": "Q", "image": "iVBO" * 99}, "If it is base64, put 'data:;base64,' before it"),
        ({"text": "Q", "image": RED}, "needs a conversation"),
    ],
)
def test_a_missing_or_broken_image_names_its_row_before_any_weights_load(
    make, monkeypatch, tmp_path, row, message
):
    RED.save(whole := io.BytesIO(), "png")
    (tmp_path / "cut.png").write_bytes(whole.getvalue()[:90])
    monkeypatch.setattr("gold.models.loading._pretrained", None)
    with pytest.raises(ValueError, match=rf"train_dataset\[1\]: .*{message}"):
        make(train_dataset=[ROWS[0], row], image_folder=str(tmp_path), lmbda=1.0)


@proves("fetch_images", "image_folder", "processor_kwargs", "teacher_processor_kwargs")
def test_addresses_folders_and_processor_arguments(make, tmp_path):
    RED.save(tmp_path / "red.png")
    server = http.server.HTTPServer(
        ("127.0.0.1", 0), functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    )
    threading.Thread(target=server.serve_forever, daemon=True).start()
    try:
        sources = "red.png", f"http://127.0.0.1:{server.server_port}/red.png", RED
        rows = [{**chat("Q", "A"), "image": source} for source in sources]
        options = {
            "processor_kwargs": {"do_image_splitting": False},
            "teacher_processor_kwargs": {"do_normalize": False},
        }
        (
            trainer := make(train_dataset=rows, fetch_images=True, image_folder=str(tmp_path), **options)
        ).train()
    finally:
        server.shutdown()
        server.server_close()
    assert {image.tobytes() for (image,) in trainer.batches[0]["row_images"].rows} == {RED.tobytes()}
    assert (
        trainer.batches[0]["input_ids"]
        == trainer._run.parts.collators[0].aligner.student.processor.image_token_id
    ).sum() == 3 * 4
    assert not trainer._run.parts.collators[0].aligner.teacher.processor.image_processor.do_normalize


def test_the_commands_go_from_a_sheet_of_pictures_to_a_pipeline(models, tmp_path, capsys):
    colours = ["red", "blue", "green", "black"]
    for colour in colours:
        picture(colour).save(tmp_path / f"{colour}.png")
    (tmp_path / "rows.csv").write_text(
        "image,question,answer\n" + "".join(f"{c}.png,What colour?,{c}\n" for c in colours)
    )
    data, run, merged = (
        [f"--dataset_name={tmp_path}/rows.csv", "--max_completion_length=4"],
        tmp_path / "run",
        tmp_path / "merged",
    )
    flags = [
        f"--model_name_or_path={models('idefics3')}",
        f"--teacher_model_name_or_path={models('gemma3')}",
        *data,
    ]
    flags += [
        "--use_peft",
        "--max_steps=2",
        "--dataset_test_size=2",
        f"--output_dir={run}",
    ]
    assert not main(["check", *flags])
    assert not main(["train", *flags, "--save_steps=1"])
    assert "[image] What colour?" in capsys.readouterr().out
    assert not main(["train", *flags, "--max_steps=3", "--resume_from_checkpoint"])
    assert not main(["export", f"--model={run}", f"--output_dir={merged}", "--dtype=float32"])
    capsys.readouterr()
    assert not main(
        [
            "eval",
            "--model",
            str(run),
            str(merged),
            f"--teacher={models('gemma3')}",
            *data,
            "--json",
            f"--output_dir={tmp_path}/eval",
        ]
    )
    assert Path(tmp_path, "eval/gold_eval.html").exists()
    (answer,) = pipeline("image-text-to-text", str(merged))(
        text=[turn("user", RED, "What?")], max_new_tokens=2
    )
    assert answer["generated_text"][-1]["role"] == "assistant"
    assert main(
        [
            "generate",
            f"--teacher_model_name_or_path={models('gemma3')}",
            *data,
            f"--output_dir={tmp_path}/store",
        ]
    )
    assert "a store cannot hold" in capsys.readouterr().err


def test_an_argument_that_the_processor_would_pass_over_is_refused(make):
    with pytest.raises(
        ValueError, match=r"no argument 'do_image_spliting' for images\. Did you mean do_image_splitting"
    ):
        make(processor_kwargs={"do_image_spliting": False})


@pytest.mark.parametrize("kind", ["idefics3", "gemma3"])
def test_a_student_that_was_trained_on_text_alone_still_reads_images(make, models, teacher, kind, tmp_path):
    trainer = make(model=models(kind), teacher_model=teacher, train_dataset=ROWS[1:2])
    trainer.train()
    trainer.save_model(tmp_path / "saved")
    (answer,) = pipeline("image-text-to-text", str(tmp_path / "saved"))(
        text=[turn("user", RED, "What?")], max_new_tokens=2
    )
    assert answer["generated_text"][-1]["role"] == "assistant"


def test_an_image_is_opened_once_for_a_step(make):
    trainer = make(train_dataset=ROWS[:1], lmbda=1.0)
    with patch("gold.data.tokenize.open_image", wraps=open_image) as opened:
        trainer.train()
    assert opened.call_count == 1


def test_an_image_is_read_as_it_looks():
    clear, deep = (
        Image.new("RGBA", (2, 2), (0, 0, 0, 0)),
        Image.fromarray(np.full((2, 2), 257 * 78, np.uint16)),
    )
    assert [open_image(each, ColumnOptions()).getpixel((0, 0)) for each in (clear, deep)] == [
        (255,) * 3,
        (78,) * 3,
    ]


def test_a_part_may_name_its_place_in_the_column():
    parts = [{"type": "image", "index": 1, "text": None}, {"type": "image", "index": 0}]
    row = {"messages": [{"role": "user", "content": parts}], "images": ["a", "b"], "image": "a"}
    assert read_row(row, ColumnOptions()).images == ("b", "a")


@pytest.mark.parametrize(
    "text",
    ["<image>\nWhat?", "<image>What?", "What?\r\n<image>\r\n", "Picture 1: <img>a/red.png</img>\nWhat?"],
)
def test_a_question_about_a_missing_picture_is_refused(make_trainer, text):
    with pytest.raises(ValueError, match=r"its image is missing|names an image as '<img>a/red\.png"):
        make_trainer(train_dataset=[{"question": text, "answer": "Red."}])
    make_trainer(train_dataset=[{"question": "What do <image> and <img>a</img> mean?", "answer": "Tags."}])


def test_addresses_with_no_suffix_count_as_images_by_their_column():
    row = {"question": "Q", "image_url": "http://127.0.0.1/photo-1?w=4", "source": "http://127.0.0.1/page"}
    assert unread_image_columns(read_row(row, ColumnOptions())) == ["image_url"]


def test_pictures_that_are_pasted_into_a_sheet_are_refused(tmp_path):
    from openpyxl import Workbook, drawing

    workbook = Workbook()
    for line in (["Picture", "question"], [None, "Which?"], [None, "And this?"]):
        workbook.active.append(line)
    RED.save(tmp_path / "red.png")
    workbook.active.add_image(drawing.image.Image(tmp_path / "red.png"), "A2")
    workbook.save(tmp_path / "pasted.xlsx")
    with pytest.raises(ValueError, match="line 2: pasted pictures cannot be read"):
        open_splits(str(tmp_path / "pasted.xlsx"), None, False, "train")
    workbook.create_sheet("About").add_image(workbook.active._images.pop())
    workbook.save(tmp_path / "logo.xlsx")
    assert len(open_splits(str(tmp_path / "logo.xlsx"), None, False, "train")["train"]) == 2


def test_a_student_that_reads_images_is_not_trained_without_them(make_trainer, models):
    with pytest.raises(ValueError, match="the column 'photo' seems to hold images"):
        make_trainer(model=models("idefics3"), train_dataset=[{**chat("Q", "A"), "photo": RED}])


def test_copies_of_a_picture_are_held_out_together_wherever_they_lie(tmp_path):
    held = []
    for folder in (tmp_path / "here", tmp_path / "there"):
        folder.mkdir()
        for number in range(12):
            picture((number // 2 * 40, 0, 0)).save(folder / f"{number}.png")
        rows = [{"question": "What is it?", "image": str(folder / f"{number}.png")} for number in range(12)]
        held.append(Prompts(rows, ColumnOptions()).hold_out(3).numbers)
    assert held[0] == held[1]
    assert len(held[0]) == 6
    assert {number ^ 1 for number in held[0]} == held[0]


def test_a_run_does_not_resume_once_a_picture_has_changed(make_trainer, models, tmp_path):
    RED.save(tmp_path / "a.png")
    rows = [{**chat("Q", "A"), "image": str(tmp_path / "a.png")}]
    run = {"model": models("idefics3"), "teacher_model": models("llava"), "train_dataset": rows}
    make_trainer(**run, max_steps=1, save_strategy="steps").train()
    BLUE.save(tmp_path / "a.png")
    with pytest.raises(ValueError, match="differs in the training images"):
        make_trainer(**run).train(resume_from_checkpoint=True)


def test_a_run_resumes_once_its_pictures_have_moved(make_trainer, models, tmp_path):
    def trainer(name, **options):
        RED.save(tmp_path / name)
        rows = [{**chat("Q", "A"), "image": str(tmp_path / name)}]
        run = {"model": models("idefics3"), "teacher_model": models("llava"), "train_dataset": rows}
        return make_trainer(**run, eval_dataset=rows, save_strategy="steps", **options)

    trainer("a.png", max_steps=1).train()
    assert trainer("b.png", max_steps=2).train(resume_from_checkpoint=True).global_step == 2


def test_a_run_that_knew_its_pictures_by_their_paths_resumes(make_trainer, models, tmp_path):
    RED.save(tmp_path / "a.png")
    rows = [{**chat("Q", "A"), "image": str(tmp_path / "a.png")}]
    run = {"model": models("idefics3"), "teacher_model": models("llava"), "train_dataset": rows}
    first = make_trainer(**run, max_steps=1, save_strategy="steps")
    first.train()
    path = Path(first.args.output_dir) / "checkpoint-1/gold_run.json"
    saved = json.loads(path.read_text())
    assert saved["fingerprints"]["training_data"] != saved["data_with_paths"]
    saved["fingerprints"]["training_data"] = saved.pop("data_with_paths")
    path.write_text(json.dumps(saved))
    for steps in (2, 3):
        trainer = make_trainer(**run, max_steps=steps, save_strategy="steps")
        assert trainer.train(resume_from_checkpoint=True).global_step == steps


def test_a_run_does_not_resume_once_an_address_gives_another_picture(make, tmp_path):
    RED.save(tmp_path / "a.png")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        rows = [{**chat("Q", "A"), "image": f"http://127.0.0.1:{server.server_port}/a.png"}]
        run = {"train_dataset": rows, "fetch_images": True}
        try:
            make(**run, save_strategy="steps").train()
            BLUE.save(tmp_path / "a.png")
            with pytest.raises(ValueError, match="differs in the training images"):
                make(**run).train(resume_from_checkpoint=True)
        finally:
            server.shutdown()


@pytest.mark.parametrize("value", ["a.PNG", RED, [{"bytes": None, "path": "a.jpg"}]])
def test_images_under_another_name_draw_a_warning(make_trainer, value):
    with pytest.warns(UserWarning, match="no model sees the images in the column 'file_name'"):
        make_trainer(train_dataset=[{**chat("Q", "A"), "file_name": value}])


def test_what_a_frozen_tower_rules_out_is_named(make_trainer, models):
    run = {"model": models("idefics3"), "teacher_model": models("llava"), "train_dataset": ROWS[:1]}
    with pytest.raises(ValueError, match="only the student's vision tower would train"):
        make_trainer(**run, peft_config=LoraConfig(target_modules=["fc1"]))
    make_trainer(**run, max_steps=1, save_strategy="steps").train()
    with pytest.raises(ValueError, match="freeze_vision_tower cannot change"):
        make_trainer(**run, freeze_vision_tower=False).train(resume_from_checkpoint=True)


def test_a_picture_under_two_system_prompts_is_held_out_whole():
    pictures = [picture((8 * number, 0, 0)) for number in range(20)]
    rows = [
        {"messages": [turn("system", system), turn("user", each, "What colour?"), turn("assistant", "Red.")]}
        for system in ("Be brief.", "Be kind.")
        for each in pictures
    ]
    numbers = Prompts(rows, ColumnOptions()).hold_out(4).numbers
    assert numbers == {(number + 20) % 40 for number in numbers}


def test_pictures_with_one_question_are_shared_between_the_teachers_that_answer(make, models):
    rows = [{"messages": [turn("user", picture((8 * number, 0, 0)), "What colour?")]} for number in range(30)]
    trainer = make(teacher_model={"a": models("llava"), "b": models("gemma3")}, train_dataset=rows)
    tokenizer = trainer._run.parts.tokenizer
    writers = [draw_teacher(tokenizer.tokenize(read_row(row, tokenizer.options))) for row in rows]
    assert 8 <= sum(writers) <= 22


def test_a_template_that_only_the_processor_has_is_trained_with_and_saved(make, models, tmp_path):
    old = shutil.copytree(models("llava"), tmp_path / "old")
    template = (old / "chat_template.jinja").read_text()
    (old / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    (old / "chat_template.jinja").unlink()
    make(model=old, train_dataset=ROWS[1:2]).save_model()
    assert main(["export", f"--model={old}", f"--output_dir={tmp_path}/plain"]) == 0
    for saved in ("run", "plain"):
        assert AutoProcessor.from_pretrained(tmp_path / saved).chat_template == template


def test_a_streams_late_picture_needs_a_caption_for_a_teacher_that_reads_only_text(make, teacher):
    row = {"question": "What colour?", "answer": "Red.", "image": RED, "privileged_context": "Red."}
    rows = [row] * STREAM_PREVIEW + [row | {"privileged_context": ""}]
    stream = datasets.Dataset.from_list(rows).to_iterable_dataset()
    trainer = make(teacher_model=teacher, train_dataset=stream, use_privileged_context=True)
    with pytest.raises(ValueError, match=r"train_dataset\[256\]: it has an image and no caption"):
        list(islice(trainer._run.parts.datasets.training_rows(stream), len(rows)))


def test_eval_has_the_teacher_read_images_as_it_did_in_the_run(make, models, tmp_path):
    rows = [{"question": "What colour?", "answer": "Green.", "image": WIDE}]
    teacher, bits = models("idefics3"), []
    for keywords in (None, {"do_image_splitting": False}):
        trainer = make(model=models("llava"), teacher_model=teacher, teacher_processor_kwargs=keywords)
        trainer.save_model()
        report = evaluate(tmp_path / "run", rows, teacher, max_answers=0)
        bits.append(report.as_json()["models"][-1]["bits_per_byte"])
    assert bits[0] != bits[1]


def saved_rows(folder, count, **columns):
    """Each has its own picture, as a path."""
    for number in range(count):
        picture((20 * number, 0, 0)).save(folder / f"{number}.png")
    question = "What colour is the thing number {} in this picture?"
    return [{"question": question.format(n), "image": f"{n}.png", **columns} for n in range(count)]


def test_an_adapter_that_goes_on_with_text_keeps_its_own_processor(make, tmp_path):
    first = make(
        peft_config=LoraConfig(target_modules=["q_proj"]), processor_kwargs={"do_image_splitting": False}
    )
    first.save_model(tmp_path / "first")
    make(model=str(tmp_path / "first"), train_dataset=ROWS[1:2]).save_model(tmp_path / "second")
    assert not AutoProcessor.from_pretrained(tmp_path / "second").image_processor.do_image_splitting


@pytest.mark.parametrize("columns", [{}, {"answer": "Red."}])
def test_prompts_are_varied_beside_images_in_files(make, tmp_path, columns):
    rows = saved_rows(tmp_path, 6, **columns)
    opened = [row | {"image": Image.open(tmp_path / row["image"])} for row in rows]
    settings = {
        "vary_prompts": 0.75,
        "max_steps": 6,
        "image_folder": str(tmp_path),
        "max_completion_length": 3,
    }
    trainers = [make(train_dataset=each, **settings) for each in (rows, opened)]
    for trainer in trainers:
        trainer.train()
    assert losses(trainers[0]) == losses(trainers[1])


def test_evaluation_refuses_images_in_a_column_of_another_name(models):
    with pytest.raises(ValueError, match="'image_path' seems to hold images"):
        evaluate(models("idefics3"), [{"question": "What?", "image_path": "a.png", "answer": "Red."}])


def test_an_option_that_the_processor_reads_off_its_tokenizer_counts(make, models):
    wide, options = picture("red", (900, 280)), {"do_pan_and_scan": True}
    trainer = make(model=models("gemma3"), processor_kwargs=options)
    own, theirs = (
        len(processor(text=[processor.boi_token], images=[[wide]])["pixel_values"])
        for processor in (
            trainer.data_collator.aligner.student.processor,
            AutoProcessor.from_pretrained(models("gemma3"), **options),
        )
    )
    assert own == theirs > 1


def test_a_teacher_of_text_gives_no_references_for_images(models, teacher, tmp_path, capsys):
    (tmp_path / "train.jsonl").write_text(json.dumps(chat("Name a number.", "204")))
    (tmp_path / "test.jsonl").write_text("\n".join(map(json.dumps, saved_rows(tmp_path, 2))))
    flags = f"--model_name_or_path={models('idefics3')}", f"--teacher_model_name_or_path={teacher}"
    assert main(["train", *flags, f"--dataset_name={tmp_path}", f"--output_dir={tmp_path}/run"]) == 1
    assert "cannot be the references" in capsys.readouterr().err


def test_rows_that_ask_the_same_about_one_picture_count_once():
    rows = [{"question": "What?", "image": image, "answer": "It."} for image in (RED, BLUE)] * 3
    examples = [read_row(row, ColumnOptions()) for row in rows]
    assert prepare_comparison(rows, examples, JudgingOptions(), None).prompts == [0, 1] * 3


def test_a_column_of_file_names_does_not_stop_an_evaluation_of_text(models, student):
    rows, short = [{"question": "Which page?", "file": "p0.png"}], {"max_completion_length": 2}
    assert evaluate(models("idefics3"), rows, answer_column="file", **short).as_json()["rows"] == 1
    assert evaluate(student, rows, teacher=models("gemma3"), **short).as_json()["rows"] == 1
