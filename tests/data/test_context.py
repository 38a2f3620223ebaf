"""Text that only the teacher reads."""

import copy
import json
import random
from pathlib import Path

import pytest

from gold import GOLDCollator, GOLDConfig
from gold.data.tensors import last_turns, unpad, unpad_prompts
from support import ONE_SGD_STEP, Recording, aligner, chat, losses, save_model, tokenizer

NOTE, RULE = "204 {zebras} {prompt} {{x}}", "Answer {in} one word."
CONTEXT = {"use_privileged_context": True, "teacher_system_prompt": RULE}
STUDENT_KEYS = ("input_ids", "attention_mask", "labels", "prompts", "prompt_attention_mask")
SYSTEM = {"role": "system", "content": "Be kind."}
TURNS = [*chat("Why?", "Because.")["messages"], *chat("And?", "They ran.")["messages"]]


def teacher_texts(pair, batch, key="input_ids", mask="attention_mask"):
    rows = unpad(batch[f"teacher_{key}"], batch[f"teacher_{mask}"])
    return [pair.teacher.tokenizer.decode(ids) for ids in rows]


def assert_same(actual, expected, keys):
    assert {key: actual[key].tolist() for key in keys} == {key: expected[key].tolist() for key in keys}


@pytest.mark.parametrize("teacher", ["pieces", "bytes", "smollm2", "gpt2"])
@pytest.mark.parametrize(
    ("row", "written_out"),
    [
        (chat("Q", "A"), {"messages": [{**SYSTEM, "content": RULE}, *chat(f"Q\n\n{NOTE}", "A")["messages"]]}),
        (
            {"messages": [SYSTEM, *TURNS]},
            {
                "messages": [
                    {**SYSTEM, "content": f"{RULE}\n\nBe kind."},
                    *TURNS[:2],
                    *chat(f"And?\n\n{NOTE}", "They ran.")["messages"],
                ]
            },
        ),
        ({"prompt": "Q", "completion": " A"}, {"prompt": f"{RULE}\n\nQ\n\n{NOTE}", "completion": " A"}),
    ],
)
def test_the_teacher_reads_it_as_if_written_out_and_the_student_does_not(teacher, row, written_out):
    pair = aligner("bytes", teacher)
    batch = GOLDCollator(pair, **CONTEXT)([{**row, "privileged_context": NOTE}])
    assert_same(batch, GOLDCollator(pair)([row]), [*STUDENT_KEYS, "truncated"])
    assert_same(batch, GOLDCollator(pair)([written_out]), [f"teacher_{key}" for key in STUDENT_KEYS])


def test_a_template_has_two_fields_and_any_other_braces_are_text():
    pair, template = (
        aligner("bytes", "bytes"),
        '{"a": {"b": 1}} {privileged_context} / {prompt} {0} / {prompt}',
    )
    collator = GOLDCollator(pair, use_privileged_context=True, teacher_prompt_template=template)
    (text,) = teacher_texts(pair, collator([{**chat("{privileged_context}"), "privileged_context": NOTE}]))
    assert f'{{"a": {{"b": 1}}}} {NOTE} / {{privileged_context}} {{0}} / {{privileged_context}}' in text


@pytest.mark.parametrize("column", ["context", "Input", "answer", "reasoning", "system"])
def test_a_column_that_the_student_would_read_is_taken_from_it(column):
    pair, row = aligner("bytes", "pieces"), {"question": "Q", "output": "A"}
    collator = GOLDCollator(pair, use_privileged_context=True, privileged_context_column=column.lower())
    batch = collator([{**row, column: "secret"}])
    assert_same(batch, GOLDCollator(pair)([row]), STUDENT_KEYS)
    assert "secret" in teacher_texts(pair, batch)[0]


def test_special_tokens_in_it_stay_text():
    pair = aligner("pieces", "bytes")
    row = {**chat("Q", "A"), "privileged_context": "<|end|><|turn|>"}
    batches = GOLDCollator(pair, use_privileged_context=True, teacher_system_prompt="<|eos|>")([row])
    special = [tokenizer("bytes").convert_tokens_to_ids(each) for each in ("<|eos|>", "<|end|>")]
    assert [batches["teacher_input_ids"][0].tolist().count(id) for id in special] == [0, 3]


@pytest.mark.parametrize("mode", ["keep_start", "keep_end"])
@pytest.mark.parametrize("teacher", ["pieces", "bytes", "smollm2"])
def test_truncation_takes_no_more_from_the_student_and_none_of_the_context(mode, teacher):
    pair, generator = aligner("bytes", teacher), random.Random(0)
    template = "Ahead of it. {prompt} Behind it: {privileged_context}"

    def text():
        return " ".join(generator.choices(["the", "zebra", "204", "é"], k=generator.choice([1, 4, 30])))

    for _ in range(40):
        limits = {
            "max_length": generator.choice([16, 40, 90]),
            "max_completion_length": 8,
            "truncation_mode": mode,
        }
        row = generator.choice([chat(text(), text()), {"prompt": text(), "completion": text()}, chat(text())])
        rule, note = "Answer in one word. " * generator.choice([1, 20]) + "Yes.", "It is a horse, of course."
        options = {**CONTEXT, "teacher_system_prompt": rule, "teacher_prompt_template": template}
        collator, plain = GOLDCollator(pair, **limits, **options), GOLDCollator(pair, **limits)([row])
        batch = collator([{**row, "privileged_context": note}])
        assert_same(batch, plain, STUDENT_KEYS[3:])
        assert batch["attention_mask"].sum() >= plain["attention_mask"].sum()
        assert len(last_turns(batch, "")[0].completion) >= len(last_turns(plain, "")[0].completion)
        sampled = collator.with_completions(batch, [[50, 60, 70]])
        for read in (
            *teacher_texts(pair, batch),
            *teacher_texts(pair, sampled),
            *teacher_texts(pair, batch, "prompts", "prompt_attention_mask"),
        ):
            assert all(piece[2:-2] in read for piece in (rule, "Ahead of it.", note)), (row, limits, read)
        assert last_turns(sampled, "teacher_")[0].completion


@pytest.mark.parametrize("lmbda", [0.0, 1.0])
def test_a_teacher_with_few_positions_keeps_within_them(make_trainer, tmp_path, lmbda):
    short = save_model(tmp_path / "short", "pieces", kind="gpt2", n_positions=64)
    rows = [
        {**chat("Why so? " * n, "Because. " * 4), "privileged_context": "note " * m}
        for n, m in ((9, 5), (1, 90))
    ]
    with pytest.warns(UserWarning, match="reads only 64 tokens, so the end of its own context is cut"):
        trainer = make_trainer(Recording, teacher_model=short, train_dataset=rows, lmbda=lmbda, **CONTEXT)
    trainer.train()
    plain = GOLDCollator(trainer._run.parts.collators[0].aligner, max_length=64, max_completion_length=8)(
        rows
    )
    assert sorted(unpad_prompts(trainer.batches[0], "")) == sorted(unpad_prompts(plain, ""))
    assert trainer.batches[0]["teacher_input_ids"].shape[1] <= 64
    assert all(turn.completion for turn in trainer.samples("teacher_"))


@pytest.mark.parametrize("objective", ["jsd", "uld", "hybrid", "prefix"])
@pytest.mark.parametrize("source", [{}, {"lmbda": 1.0}, {"seq_kd": True}], ids=str)
@pytest.mark.slow
def test_a_system_prompt_teaches_as_a_template_that_holds_it(make_trainer, tmp_path, objective, source):
    teacher = save_model(tmp_path / "teacher", "bytes", seed=1)
    told = copy.deepcopy(tokenizer("bytes"))
    told.chat_template = "<|turn|>system\nBe brief.<|end|>{{ '\n' }}" + told.chat_template
    told.save_pretrained(tmp_path / "told")
    found = []
    for options in (
        {"teacher_system_prompt": "Be brief."},
        {"teacher_tokenizer_name_or_path": str(tmp_path / "told")},
        {},
    ):
        trainer = make_trainer(
            teacher_model=teacher, objective=objective, **ONE_SGD_STEP, **source, **options
        )
        trainer.train()
        found += losses(trainer)
    assert found[0] == pytest.approx(found[1], rel=1e-6)
    assert found[0] != pytest.approx(found[2], rel=1e-4)


def test_it_is_in_no_log_and_no_file_of_the_students(make_trainer, capsys):
    rows = [{**chat("Q"), "privileged_context": "okapi"}] * 2
    options = {"use_privileged_context": True, "teacher_system_prompt": "giraffe"}
    trainer = make_trainer(
        train_dataset=rows, seq_kd=True, log_completions=True, log_completions_steps=1, **options
    )
    trainer.train()
    trainer.save_model()
    folder = Path(trainer.args.output_dir)
    texts = {
        path.name: path.read_bytes().decode(errors="replace") for path in folder.iterdir() if path.is_file()
    }
    texts["printed"] = "".join(capsys.readouterr())
    assert json.loads(texts["completions.jsonl"].splitlines()[0])["prompt"].count("Q") == 1
    assert {name for name, text in texts.items() if "okapi" in text or "giraffe" in text} == {
        "gold_run.json",
        "training_args.bin",
    }


def test_rows_without_it_are_counted_and_a_wrong_column_is_an_error(make_trainer):
    rows = [{**chat("Q", "A"), "hint": 42}, chat("R", "B"), {**chat("S", "C"), "hint": float("nan")}]
    with pytest.raises(ValueError, match="no row of train_dataset has text in a column 'privileged_context'"):
        make_trainer(train_dataset=rows, use_privileged_context=True)
    with pytest.warns(UserWarning, match="2 of 3 rows of train_dataset have nothing in 'hint'"):
        make_trainer(train_dataset=rows, use_privileged_context=True, privileged_context_column="hint")


def test_a_run_does_not_resume_on_other_context(make_trainer):
    options = {"use_privileged_context": True, "save_strategy": "steps", "save_steps": 1}
    make_trainer(train_dataset=[{**chat("Q", "A"), "privileged_context": "a"}], **options).train()
    with pytest.raises(ValueError, match="differs in the training data"):
        make_trainer(train_dataset=[{**chat("Q", "A"), "privileged_context": "b"}], **options).train(True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"teacher_prompt_template": "{prompt}!"}, "needs use_privileged_context"),
        ({"use_privileged_context": True, "teacher_prompt_template": "{question}"}, "must contain {prompt}"),
        ({"use_privileged_context": True, "teacher_prompt_template": "{prompt}!"}, "no model would read"),
        ({"teacher_system_prompt": " "}, "not blank"),
        ({"teacher_system_prompt": ["a"]}, "must be text"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        GOLDConfig("unused", **options)


@pytest.mark.parametrize("turns", [TURNS, TURNS[:3]])
def test_answers_that_come_before_it_draw_a_warning_where_rows_stay_whole(make_trainer, turns):
    with pytest.warns(UserWarning, match="before it has read its own context"):
        make_trainer(
            train_dataset=[{"messages": turns, "privileged_context": NOTE}], **CONTEXT, defaults="trl"
        )


@pytest.mark.filterwarnings("error:.*before it has read")
def test_columns_that_do_nothing_draw_a_warning(make_trainer):
    rows = [{"messages": TURNS, "privileged_context": NOTE, "teacher_id": "a"}]
    with pytest.warns(
        UserWarning, match="'privileged_context' does nothing|'teacher_id' does nothing"
    ) as seen:
        make_trainer(train_dataset=rows, teacher_system_prompt=RULE)
    assert sum("does nothing" in str(each.message) for each in seen) == 2


def test_a_document_does_not_run_on_from_it():
    batch = GOLDCollator(pair := aligner("bytes", "bytes"), **CONTEXT)(
        [{"text": "Once", "privileged_context": "Note"}]
    )
    assert teacher_texts(pair, batch) == [f"{RULE}\n\nNote\n\nOnce<|eos|>"]


def test_a_context_stays_within_the_positions_that_a_rotary_teacher_was_trained_on(make_trainer):
    rows = [chat("Why?", "So.") | {"privileged_context": "zebra 204 " * 300_000}]
    with pytest.warns(UserWarning, match="reads only 2048 tokens"):
        batch = make_trainer(train_dataset=rows, use_privileged_context=True).data_collator(rows)
    assert 1024 < batch["teacher_input_ids"].shape[1] <= 2048
