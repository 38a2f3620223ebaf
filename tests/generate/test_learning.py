"""Training from a store."""

import json
import shutil
from pathlib import Path

import pytest
from datasets import Dataset, concatenate_datasets

from gold.cli import main
from gold.cli.job import read_job
from gold.data.messages import typed_rows
from gold.data.sources import open_splits
from gold.data.store import find_tokenizer
from hooks import HOOKS
from support import Recording, chat, demo_rows, losses, save_model

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*answers are cut off")]
CALL = {"role": "assistant", "content": "", "tool_calls": [{"name": "f", "arguments": {"a": None}}]}
YES = chat("Is it?", "Yes, it is.")["messages"]
ROWS = [
    *demo_rows()[:2],
    {"messages": YES + chat("And 204 zebras?", "Yes, it is.")["messages"], "weight": 2.0},
    {
        "messages": [
            YES[0],
            CALL | {"weight": 0},
            {"role": "tool", "content": "12"},
            YES[1] | {"loss_weight": 0.5},
        ],
        "tools": [],
    },
    {"prompt": "Count:", "completion": ' [{"a": 1}] </s>'},
    {"text": "Once upon a time"},
]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"beta": 1.0, "teacher_top_k": 4, "dataloader_num_workers": 1},
        {"objective": "hybrid", "completion_only_loss": True},
        {"max_length": 72},
    ],
)
def test_a_store_teaches_what_its_teacher_does(generate, make_trainer, settings):
    rows, settings = generate(ROWS, "--teacher_top_k", 8), settings | {"max_steps": 3, "optim": "sgd"}
    live = make_trainer(**{"teacher_top_k": 8} | settings, train_dataset=ROWS)
    stored = make_trainer(**settings, train_dataset=rows, teacher_model=None)
    for trainer in (live, stored):
        trainer.train()
    assert losses(stored) == pytest.approx(losses(live), rel=3e-3)
    assert stored.teacher_model is None
    for name in ("teacher_top_k_mass", "teacher_bits_per_byte", "supervised_share"):
        assert stored.state.log_history[0][name] == pytest.approx(live.state.log_history[0][name], rel=3e-3)


def test_the_end_of_a_long_row_keeps_its_own_scores(generate, make_trainer):
    rows = generate(ROWS[2:3])
    trainer = make_trainer(train_dataset=rows, teacher_model=None, max_length=5, truncation_mode="keep_end")
    count = (trainer.data_collator(list(rows))["teacher_labels"] != -100).sum().item()
    tails = rows.with_format("torch")[0]["tail_logprobs"][-count:]
    assert trainer.evaluate(rows)["eval_teacher_top_k_mass"] == pytest.approx(
        1 - tails.exp().mean().item(), abs=1e-5
    )


def test_an_answer_that_was_cut_off_teaches_no_stop(generate, make_trainer):
    rows = generate([chat("Why?"), chat("A", "B")])
    trainer = make_trainer(train_dataset=rows, teacher_model=None)
    assert trainer.evaluate(rows)["eval_stop_rate"] == 0.5


@pytest.mark.parametrize("flags", ["", "--dataset_streaming --shuffle_dataset"])
def test_the_command_needs_only_the_store(generate, student, tmp_path, flags, capsys, monkeypatch):
    # `datasets` waits five seconds after each shuffled pass, and these few rows take many.
    monkeypatch.setattr("datasets.config.SLEEP_TIME_ON_THREADS_SHUTDOWN", 0)
    generate(ROWS, teacher=save_model(tmp_path / "gone", "pieces"))
    shutil.rmtree(tmp_path / "gone")
    for name, model in (("other", student), ("same", save_model(tmp_path / "twin", "pieces", seed=3))):
        named = f"--model_name_or_path {model} --dataset_name {tmp_path}/store --output_dir {tmp_path}/{name}"
        for command in ("check", "train"):
            assert main(f"{command} {named} --max_steps 2 {flags}".split()) == 0
        record = json.loads((tmp_path / name / "gold_run.json").read_text())
        assert (record["teacher"]["name"], record["settings"]["lmbda"]) == (str(tmp_path / "gone"), 0)
    assert "teacher: 0.00 GB" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("answer", "names"), [(None, ["before", "after", "teacher"]), ("Yes.", ["before", "after"])]
)
def test_only_its_own_answers_are_shown_as_the_teachers(generate, student, tmp_path, answer, names):
    generate([chat(question, answer) for question in "ABC"])
    flags = f"--model_name_or_path {student} --dataset_name {tmp_path}/store --lmbda 0"
    flags += f" --output_dir {tmp_path}/run"
    assert main(f"train {flags} --max_steps 1 --max_completion_length 4 --dataset_test_size 1".split()) == 0
    assert list(json.loads((tmp_path / "run/gold_answers.jsonl").read_bytes())["answers"]) == names


def test_with_a_teacher_too_only_samples_go_to_it(generate, make_trainer):
    trainer = make_trainer(Recording, train_dataset=generate(ROWS), lmbda=0.5, max_steps=6)
    trainer.train()
    from_store = ["teacher_top_k_mass" in entry for entry in trainer.state.log_history[:6]]
    assert from_store == [not batch["on_policy"].any() for batch in trainer.batches]
    assert len(set(from_store)) == 2


def test_a_filtered_copy_trains_and_an_edited_row_is_named_and_can_be_scored_again(
    generate, make_trainer, tmp_path
):
    def edit(row):
        return {"completion": "Twice"} if row["source_row"] == 5 else {}

    generate(ROWS).filter(lambda row: row["source_row"] > 2).map(edit).to_parquet(tmp_path / "copy.parquet")
    copy = open_splits(str(tmp_path / "copy.parquet"), None, False, "train")["train"]
    assert make_trainer(train_dataset=copy.select([1, 0]), teacher_model=None).train().global_step == 2
    with pytest.raises(ValueError, match=r"train_dataset\[2\]: its text was edited"):
        make_trainer(train_dataset=copy, teacher_model=None)
    again = generate(tmp_path / "copy.parquet", name="again")
    assert again[2]["completion"] == "Twice"
    assert again[0]["messages"] == copy[0]["messages"]
    assert make_trainer(train_dataset=again, teacher_model=None).train().global_step == 2


@pytest.mark.parametrize("same_tokenizer", [False, True])
def test_a_plain_row_beside_a_store_is_taught_as_written_and_the_scores_still_teach(
    generate, make_trainer, student, same_tokenizer, tmp_path
):
    model = save_model(tmp_path / "model", "pieces") if same_tokenizer else student
    plain, stored = chat("New?", "Quite new."), list(generate(ROWS))
    mixed = make_trainer(model=model, teacher_model=None, train_dataset=[plain, *stored])
    alone = make_trainer(model=model, teacher_model=None, train_dataset=stored)
    assert mixed.evaluate(stored)["eval_loss"] == alone.evaluate(stored)["eval_loss"] > 0.1
    for trainer in (mixed, alone):
        trainer.args.max_steps = 12
        trainer.train()
    assert mixed.evaluate([plain])["eval_cross_entropy"] < 0.8 * alone.evaluate([plain])["eval_cross_entropy"]


def test_a_file_of_plain_rows_in_a_stores_data_folder_does_not_hide_its_scores(generate, student, tmp_path):
    generate(ROWS)
    (tmp_path / "store/data/a_train_extra.jsonl").write_text(json.dumps(chat("New?", "Quite new.")))
    flags = [f"--model_name_or_path={student}", f"--dataset_name={tmp_path}/store/data", "--max_steps=1"]
    assert not main(["train", *flags, f"--output_dir={tmp_path}/run"])
    record = json.loads((tmp_path / "run/gold_run.json").read_text())
    assert record["teacher"]["store"]["top_k"] == 32
    assert "the 1 rows that have no stored scores" in json.dumps(record["choices"])


def test_a_damaged_or_missing_shard_is_named(generate, tmp_path, monkeypatch):
    monkeypatch.setattr("gold.generate.job.ROWS_A_SHARD", 4)
    whole, shard = generate(ROWS)[:], tmp_path / "store/data/train-00001-of-00002.parquet"
    shard.write_bytes(shard.read_bytes()[:-100])
    with pytest.raises(ValueError, match=f"{shard.name}.*cut short"):
        open_splits(str(tmp_path / "store"), None, True, "train")
    shard.unlink()
    with pytest.raises(ValueError, match=r"only 1 of the 2 shards.*name .*store/data instead"):
        open_splits(str(tmp_path / "store"), None, False, "train")
    assert len(open_splits(str(tmp_path / "store/data"), None, False, "train")["train"]) == 4
    assert find_tokenizer(str(tmp_path / "store/data")) == str(tmp_path / "store/tokenizer")
    assert generate(ROWS)[:] == whole


def test_what_a_store_cannot_do_is_refused(generate, make_trainer, student):
    rows, other = generate(ROWS), generate(ROWS, name="other", teacher=student)
    thought = generate([chat("Q", "<think>Hm.</think>A")], name="thought")
    newer = [
        row | {"teacher_info": row["teacher_info"].replace('version": 1', 'version": 2')} for row in rows
    ]
    for arguments, message in (
        ({"lmbda": 1.0}, "lmbda=1.0 needs a teacher"),
        ({"seq_kd": True}, "seq_kd=True needs a teacher"),
        ({"teacher_model": student}, "whose tokenizer is not that of"),
        ({"eval_dataset": Dataset.from_list([chat("New?")])}, r"eval_dataset\[0\]: the row has no answer"),
        ({"train_dataset": concatenate_datasets([rows, other])}, r"\[6\].*has another tokenizer"),
        ({"train_dataset": rows.remove_columns("top_ids")}, "has lost some of"),
        ({"train_dataset": rows.remove_columns("teacher_info")}, "scores but not its 'teacher_info'"),
        ({"train_dataset": thought, "reasoning": "drop"}, "made with the reasoning in view"),
        ({"train_dataset": newer}, "format 2, which needs a newer gold"),
    ):
        with pytest.raises(ValueError, match=message):
            make_trainer(**{"train_dataset": rows, "teacher_model": None} | arguments).train()


def test_a_store_that_the_student_wrote_has_nothing_to_teach_it(generate, make_trainer, teacher):
    rows = [{"question": "Why?"}, {"question": "How?"}]
    run = {"model": teacher, "teacher_model": None, "max_steps": 1}
    with pytest.raises(ValueError, match="the store holds the student's own scores"):
        make_trainer(**run, train_dataset=generate(rows)).train()
    instructed = generate(rows, "--teacher_system_prompt", "Be brief.", name="instructed")
    assert make_trainer(**run, train_dataset=instructed).train().training_loss > 1e-3


@pytest.mark.filterwarnings("ignore:the store's rows teach as")
def test_another_teacher_beside_a_store_must_get_some_rows(generate, make_trainer, tmp_path):
    other = save_model(tmp_path / "other", "pieces", seed=5)
    run = {"teacher_model": other, "train_dataset": generate([{"question": "Why?"}]), "max_steps": 1}
    with pytest.raises(ValueError, match="other' would teach nothing"):
        make_trainer(**run).train()
    assert make_trainer(**run, lmbda=1.0).train().training_loss > 1e-3


@pytest.mark.filterwarnings("ignore:the store's rows teach as")
def test_a_teacher_beside_a_store_is_known_by_its_weights(generate, make_trainer, teacher, tmp_path):
    run = {"train_dataset": generate([{"question": "Why?"}]), "max_steps": 1}
    renamed = shutil.copytree(teacher, tmp_path / "renamed")
    assert make_trainer(**run, teacher_model=str(renamed)).train().training_loss > 1e-3
    namesake = save_model(tmp_path / "new" / Path(teacher).name, "pieces", seed=5)
    with pytest.raises(ValueError, match="would teach nothing"):
        make_trainer(**run, teacher_model=namesake).train()


def test_a_run_does_not_resume_on_a_store_with_other_scores(generate, make_trainer, teacher, tmp_path):
    """The teacher has the same weights, and the rows the same text."""
    rows, run = demo_rows()[:4], {"teacher_model": None, "save_strategy": "steps", "save_steps": 1}
    make_trainer(**run, train_dataset=generate(rows)).train()
    checkpoint, rescaled = (
        str(tmp_path / "run/checkpoint-1"),
        '--teacher_model_init_kwargs={"rms_norm_eps": 1.0}',
    )
    with pytest.raises(ValueError, match="differs in the store's scores"):
        make_trainer(**run, train_dataset=generate(rows, rescaled, name="other")).train(checkpoint)
    assert make_trainer(**run, train_dataset=generate(rows, name="same")).train(checkpoint).global_step == 2


def test_a_store_keeps_an_answer_under_its_own_name(generate):
    (row,) = generate([{"question": "Two and two?", "answer": "four"}])
    assert (row["answer"], row["messages"][-1]["content"]) == ("four", "four")


def test_a_higher_limit_keeps_the_answer_of_a_row_that_has_no_room_for_it(generate):
    prompts = [chat("Why?"), chat("Why so? " * 8)]
    short = generate(prompts, "--max_length", 80, "--temperature", 0)
    longer = generate(prompts, "--max_length", 80, "--temperature", 0, "--max_completion_length", 50)
    assert list(short["is_cut_off"]) == [True, True]
    assert len(longer[0]["teacher_input_ids"]) > len(short[0]["teacher_input_ids"])
    assert longer[1] == short[1]


@pytest.mark.parametrize("hook", HOOKS)
def test_a_stores_scores_follow_their_rows_through_a_users_code(generate, make_trainer, hook):
    run = {"train_dataset": generate(ROWS), "teacher_model": None, "train_sampling_strategy": "sequential"}
    usual, hooked = make_trainer(**run), make_trainer(**run, **HOOKS[hook]())
    for trainer in (usual, hooked):
        trainer.train()
    assert losses(hooked) == pytest.approx(losses(usual), rel=1e-4)


def test_a_store_among_several_teachers_takes_no_context(generate, make_trainer, teacher, tmp_path):
    rows = generate(ROWS)
    entry = {"teacher_model_name_or_path": str(tmp_path / "store"), "teacher_system_prompt": "Hm."}
    with pytest.raises(ValueError, match="teacher 'a': teacher_system_prompt does nothing"):
        make_trainer(teacher_model={"a": entry, "b": teacher}, train_dataset=rows)


def test_a_stores_context_is_not_given_to_several_other_teachers(
    generate, student, teacher, tmp_path, capsys
):
    generate(ROWS, "--teacher_system_prompt", "PIRATE")
    flags = [
        f"--model_name_or_path={student}",
        f"--dataset_name={tmp_path}/store",
        f"--output_dir={tmp_path}/run",
    ]
    capsys.readouterr()
    assert (
        main(["check", *flags, "--teacher_model_name_or_path", json.dumps({"a": teacher, "b": student})]) == 0
    )
    assert "PIRATE" not in capsys.readouterr().out


def test_a_store_of_few_shot_prompts_teaches_what_its_teacher_does(generate, make_trainer):
    rows = [
        {"messages": chat("Sky?", "Blue.")["messages"] + chat(text)["messages"]} for text in ("Why?", "How?")
    ]
    stored = make_trainer(Recording, teacher_model=None, train_dataset=generate(rows), max_steps=1)
    stored.train()
    assert all("Blue." in stored.processing_class.decode(turn.context) for turn in stored.samples())


def test_gold_eval_reads_a_stores_source_as_the_store_did(generate, student, teacher, tmp_path):
    rows = [{"question": f"Where is {number}?", "context": "SECRET"} for number in range(12)]
    generate(rows, "--use_privileged_context", "--privileged_context_column", "context")
    run = [f"--output_dir={tmp_path}/run", "--max_completion_length=2"]
    assert not main(
        [
            "train",
            f"--model_name_or_path={student}",
            f"--dataset_name={tmp_path}/store",
            "--max_steps=1",
            *run,
        ]
    )
    with pytest.warns(UserWarning, match="only the 2 rows that were held out"):
        assert not main(
            [
                "eval",
                f"--model={tmp_path}/run",
                f"--teacher={teacher}",
                f"--dataset_name={tmp_path}/rows.jsonl",
                *run,
            ]
        )
    assert "SECRET" not in (tmp_path / "run/gold_eval.jsonl").read_text()


def test_scores_on_rows_that_a_reward_has_picked_say_so(generate, student, tmp_path, capsys):
    (tmp_path / "pick.py").write_text("def every(completions, **_):\n    return [1] * len(completions)")
    generate([{"question": "Why?"}], "--reward_funcs", f"{tmp_path}/pick.py:every")
    flags = [f"--dataset_name={tmp_path}/store", "--dataset_test_split=train", f"--output_dir={tmp_path}/out"]
    assert not main(["eval", f"--model={student}", *flags, "--max_completion_length=2"])
    assert "easier than most" in capsys.readouterr().out


def test_rewards_need_a_row_that_is_not_a_stores(generate, make_trainer, teacher, tmp_path):
    rows = [row | {"teacher_id": "a"} for row in generate(ROWS)]
    teachers = {"a": str(tmp_path / "store"), "b": teacher}
    rewarded = {"reward_funcs": [lambda completions, **_: [1.0] * len(completions)], "num_generations": 2}
    with pytest.raises(ValueError, match="every training row is a store's"):
        make_trainer(teacher_model=teachers, train_dataset=rows, lmbda=1.0, **rewarded)


def test_two_stores_are_both_judged_though_they_name_their_splits_differently(generate, student, tmp_path):
    for id, split in (("a", "validation"), ("b", "test")):
        (folder := tmp_path / f"data {id}").mkdir()
        for name in ("train", split):
            (folder / f"{name}.jsonl").write_text(json.dumps({"question": f"{id} {name}?"}))
        generate(folder, name=id)
    teachers = json.dumps({id: str(tmp_path / id) for id in "ab"})
    flags = [f"--model_name_or_path={student}", f"--teacher_model_name_or_path={teachers}", "--use_cpu"]
    job = read_job([*flags, f"--output_dir={tmp_path}/run"], "train")
    assert [row["teacher_id"] for row in job.eval_dataset] == ["a", "b"]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_long_documents_windows_leave_its_other_scores_unread(generate, make_trainer, monkeypatch, workers):
    store = generate([{"text": "204 zebras ran far. " * 40}, *ROWS[:2]]).select([2, 0, 1])
    settings = {"teacher_model": None, "max_length": 96, "max_steps": 4, "dataloader_num_workers": workers}
    (whole := make_trainer(train_dataset=store, **settings)).train()
    monkeypatch.setattr("gold.data.arrow._MOST_SCORED_TOKENS", 64)
    (lazy := make_trainer(train_dataset=store, **settings)).train()
    assert not isinstance(typed_rows(store)[1]["top_ids"], list)
    assert losses(lazy) == losses(whole)
    assert lazy._run.files.record["stored_scores"] == whole._run.files.record["stored_scores"]
