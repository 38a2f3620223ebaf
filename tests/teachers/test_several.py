"""Several teachers: one mean over their groups, whoever has which rows."""

import json
from pathlib import Path

import pytest
import torch
from datasets import load_dataset
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorWithPadding

from gold import Aligner, DistillationLoss, GOLDCollator, GOLDConfig
from gold.cli import main
from gold.cli.job import read_job
from gold.data.rows import read_row
from gold.data.tensors import last_turns
from gold.generation.base import Generations
from gold.loss import criterion
from gold.options.data import ColumnOptions
from gold.teachers.resolve import choose_teachers
from gold.training.batch import split_views
from oracle import dense_loss
from proving import proves
from serving import serving
from support import ONE_SGD_STEP, UNEQUAL, Recording, chat, losses, save_model, tokenizer, weights

IDS = ["a", None, "b", None, "a"]
ROWS = [{**row, "teacher_id": id} for row, id in zip([*UNEQUAL, chat("C", "the 20")], IDS, strict=True)]
ROWS[1]["weight"] = 0.5
ONE_BATCH = {**ONE_SGD_STEP, "per_device_train_batch_size": 5, "train_sampling_strategy": "sequential"}

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def second(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("second"), "bytes", seed=2)


@pytest.fixture
def make(make_trainer, teacher, second):
    def make(trainer_class=Recording, **options):
        defaults = {"teacher_model_name_or_path": {"a": teacher, "b": second}, "train_dataset": ROWS}
        return make_trainer(trainer_class, **{"teacher_model": None, **defaults, **ONE_BATCH, **options})

    return make


def trained(trainer):
    trainer.train()
    return weights(trainer.model)


def by_definition(student, teachers, shares, **collating):
    """The weights after one step. Each teacher has each row's summed loss, from the dense definition."""
    model, sums, counts = AutoModelForCausalLM.from_pretrained(student), 0, 0
    for id, (name, options) in teachers.items():
        pair, reader = Aligner(student, name), AutoModelForCausalLM.from_pretrained(name)
        loss = DistillationLoss(pair, **options)
        for row in (row for row in ROWS if row["teacher_id"] in (None, id)):
            batch, share = GOLDCollator(pair, **collating)([row]), 1 if row["teacher_id"] else shares[id]
            logits = model(batch["input_ids"]).logits, reader(batch["teacher_input_ids"]).logits.detach()
            groups = share * loss.count(batch)[0]
            sums, counts = sums + groups * dense_loss(loss, *logits, batch), counts + groups
    (sums / counts).backward()
    return (sums / counts).item(), torch.cat([(each - each.grad).flatten() for each in model.parameters()])


@pytest.mark.parametrize(
    ("rows", "accumulation", "chunk", "collating"),
    [
        (5, 1, 1000, {}),
        (5, 1, 4, {}),
        (1, 5, 7, {}),
        (2, 3, 1000, {"max_length": 24}),
        (5, 1, 9, {"max_length": 24, "truncation_mode": "keep_end"}),
    ],
)
def test_any_split_gives_the_gradient_of_the_definition(
    make, student, teacher, second, monkeypatch, rows, accumulation, chunk, collating
):
    monkeypatch.setattr(criterion, "chunk_size_for", lambda *_: chunk)
    own = {"objective": "hybrid", "beta": 0.3}
    trainer = make(
        teacher_model_name_or_path={"a": teacher, "b": {"teacher_model_name_or_path": second, **own}},
        teacher_weights={"a": 3},
        per_device_train_batch_size=rows,
        gradient_accumulation_steps=accumulation,
        **collating,
    )
    teachers = {"a": (teacher, {}), "b": (second, own)}
    loss, expected = by_definition(
        student, teachers, {"a": 0.75, "b": 0.25}, max_completion_length=8, **collating
    )
    torch.testing.assert_close(trained(trainer), expected, atol=2e-5, rtol=1e-4)
    assert losses(trainer) == pytest.approx([loss], rel=1e-4)


@pytest.mark.parametrize(
    "options",
    [
        {"uld_crossentropy_weight": 0.5},
        {"lmbda": 1.0},
        {"seq_kd": True, "top_k": 1},
        {"dataloader_num_workers": 1},
    ],
    ids=str,
)
def test_one_teacher_twice_is_that_teacher(make, teacher, options):
    alone = make(teacher_model_name_or_path=teacher, eval_dataset=ROWS, **options)
    twice = make(teacher_model_name_or_path={"a": teacher, "b": teacher}, eval_dataset=ROWS, **options)
    if "seq_kd" in options:
        # The teacher that did not write a sample reads it in its own tokens, which noise need not be in.
        alone.train_dataset = twice.train_dataset = [row for row in ROWS if row["teacher_id"]]
    torch.testing.assert_close(trained(twice), trained(alone), atol=1e-5, rtol=1e-4)
    expected = {
        name: value for name, value in alone.evaluate().items() if "second" not in name and "time" not in name
    }
    assert {name: twice.evaluate()[name] for name in expected} == pytest.approx(expected, rel=1e-3)


@proves("teacher_weights")
def test_a_weight_of_zero_leaves_a_teacher_its_own_rows(make):
    routed = [{**row, "teacher_id": row["teacher_id"] or "b"} for row in ROWS]
    torch.testing.assert_close(trained(make(teacher_weights={"a": 0})), trained(make(train_dataset=routed)))


def test_the_student_samples_and_runs_once_and_each_teacher_reads_only_its_rows(make, monkeypatch):
    trainer = make(lmbda=1.0, max_steps=2, train_dataset=ROWS[:4], per_device_train_batch_size=4, top_k=1)
    calls, sample = [], trainer.generate_on_policy_outputs
    trainer.generate_on_policy_outputs = lambda *given: calls.append("sampled") or sample(*given)
    trainer.model.model.register_forward_hook(lambda *_: calls.extend(["ran"] * torch.is_grad_enabled()))
    for _, teacher, id in trainer._run.parts.pairings:
        teacher.submit = lambda request, id=id, submit=teacher.submit: (
            calls.append((id, len(request.input_ids))) or submit(request)
        )
    forward = criterion.HeadDistributions.logits
    monkeypatch.setattr(
        criterion.HeadDistributions,
        "logits",
        lambda self, tokens: (
            calls.extend(["head"] * bool(self.projection.parameters)) or forward(self, tokens)
        ),
    )
    trainer.train()
    assert calls == ["sampled", ("a", 3), ("b", 3), "ran", "head"] * 2


def test_under_seq_kd_one_teacher_writes_a_row_and_all_of_its_teachers_read_it(make, monkeypatch):
    rows = [chat(f"Question {number}") for number in range(12)]
    trainer = make(train_dataset=rows, seq_kd=True, per_device_train_batch_size=12)
    answers = {
        trainer.teacher_model[id]: tokenizer(name)(f"from {id}", add_special_tokens=False)["input_ids"]
        for id, name in (("a", "pieces"), ("b", "bytes"))
    }
    monkeypatch.setattr(
        "gold.generation.local.sample",
        lambda model, prompts, config: Generations([answers[model]] * len(prompts)),
    )
    trainer.train()
    (batch,) = trainer.batches
    read = [
        [tokenizer(name).decode(turn.completion).strip() for turn in last_turns(view, prefix)]
        for view, prefix, name in (
            (batch, "", "bytes"),
            (split_views(batch)[0], "teacher_", "pieces"),
            (split_views(batch)[1], "teacher_", "bytes"),
        )
    ]
    assert read[0] == read[1] == read[2]
    assert set(read[0]) == {"from a", "from b"}
    assert not batch["on_policy"].any()


def test_metrics_and_the_record_cover_each_teacher(make, make_trainer, teacher):
    trainer = make(eval_dataset=ROWS, save_strategy="steps", save_steps=1)
    scores = trainer.evaluate()
    own_rows = [row for row in ROWS if row["teacher_id"] != "b"]
    alone = make_trainer(train_dataset=own_rows).evaluate(own_rows)
    for name in ("loss", "teacher_bits_per_byte", "top1_agreement", "supervised_share"):
        assert scores[f"eval_{name}/a"] == pytest.approx(alone[f"eval_{name}"], rel=1e-4)
    assert (scores["eval_row_share/a"], scores["eval_row_share/b"]) == (0.8, 0.6)
    trainer.train()
    trainer.save_model()
    record = json.loads(Path(trainer.args.output_dir, "gold_run.json").read_text())
    assert (record["teachers"]["a"]["name"], record["teachers"]["a"]["objective"]) == (teacher, "prefix")
    assert record["teachers"]["b"]["objective"] == "jsd"
    assert Path(teacher).name in Path(trainer.args.output_dir, "README.md").read_text()
    with pytest.raises(ValueError, match=r"differs in .*teacher 'b'"):
        make(teacher_model_name_or_path={"a": teacher, "b": teacher}).train(True)


def test_a_served_and_a_stored_teacher_teach_as_their_top_k(make, teacher, second, tmp_path):
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, UNEQUAL[:2])))
    flags = [
        "--dataset_name",
        tmp_path / "rows.jsonl",
        "--output_dir",
        tmp_path / "store",
        "--teacher_top_k",
        20,
    ]
    assert not main(["generate", "--teacher_model_name_or_path", second, *map(str, flags)])
    stored = list(load_dataset(str(tmp_path / "store"), split="train", cache_dir=tmp_path / "cache"))
    options = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 4, "objective": "prefix"}
    local = make(
        train_dataset=[*UNEQUAL[:2], *(row | {"teacher_id": "a"} for row in UNEQUAL[2:])],
        teacher_top_k=20,
        **options,
    )
    with serving(teacher) as server:
        teachers = {"teacher_model_name_or_path": {"a": server.url, "b": str(tmp_path / "store")}, **options}
        absent = make(train_dataset=[*stored, *UNEQUAL[2:]], **teachers)
        torch.testing.assert_close(trained(absent), trained(local), atol=3e-3, rtol=0)
        on_policy = make(train_dataset=[stored[0] | {"teacher_id": "b"}, *UNEQUAL[2:]], lmbda=1.0, **teachers)
        on_policy.train()
        assert [batch["on_policy"].item() for batch in on_policy.batches] == [False, True, True]
        with pytest.raises(ValueError, match=r"train_dataset\[1\]: its teacher 'b' is a store"):
            make(train_dataset=[stored[0], ROWS[2]], **teachers)


def test_the_commands_take_a_yaml_mapping_with_a_store(student, teacher, second, tmp_path, capsys):
    (tmp_path / "rows.csv").write_text("question,answer,Teacher Id\nQ,A,007\nR,B,\nS,C, 007\nT,D,007\n")
    (tmp_path / "more.csv").write_text("question\nU\nV\nW\n")
    flags = [
        "--dataset_name",
        tmp_path / "more.csv",
        "--output_dir",
        tmp_path / "store",
        "--max_completion_length",
        4,
    ]
    assert not main(["generate", "--teacher_model_name_or_path", second, *map(str, flags)])
    (tmp_path / "run.yaml").write_text(
        f"model_name_or_path: {student}\ndataset_name: {tmp_path}/rows.csv\noutput_dir: {tmp_path}/run\n"
        "max_steps: 2\nlearning_rate: 0.01\nmax_completion_length: 4\ndataset_test_size: 3\nuse_cpu: true\n"
        f"teacher_model_name_or_path:\n  007:\n    teacher_model_name_or_path: {teacher}\n"
        f"    teacher_system_prompt: Be brief.\n  kept: {tmp_path}/store\nteacher_weights:\n  007: 2\n"
    )
    capsys.readouterr()
    assert not main(["check", "--config", str(tmp_path / "run.yaml")])
    printed = capsys.readouterr().out
    assert all(
        text in printed for text in ("Teacher '007'", "Teacher 'kept'", "Be brief.", "no teacher_id: 2")
    )
    assert not main(["train", "--config", str(tmp_path / "run.yaml")])
    assert "taught by 007 and kept" in (tmp_path / "run/gold_report.html").read_text()


def test_adapters_on_one_base_share_its_weights(make, student, tmp_path):
    folders = {}
    for seed, id in enumerate("ab"):
        torch.manual_seed(seed)
        config = LoraConfig(target_modules=["q_proj", "lm_head"], init_lora_weights=False)
        adapted = get_peft_model(AutoModelForCausalLM.from_pretrained(student), config)
        adapted.save_pretrained(folders.setdefault(id, str(tmp_path / id)))
        adapted.merge_and_unload().save_pretrained(tmp_path / f"merged {id}")
        tokenizer("bytes").save_pretrained(tmp_path / f"merged {id}")
    lora = {"peft_config": LoraConfig(target_modules=["v_proj"], task_type="CAUSAL_LM")}
    trainer = make(teacher_model_name_or_path=folders, **lora)
    models = [trainer.model, *trainer.teacher_model.values()]
    held = {
        weight.data_ptr()
        for model in models
        for name, weight in model.named_parameters()
        if "lora_" not in name
    }
    assert len(held) == len(list(AutoModelForCausalLM.from_pretrained(student).parameters()))
    merged = make(teacher_model_name_or_path={id: tmp_path / f"merged {id}" for id in "ab"}, **lora)
    merged.model.load_state_dict(trainer.model.state_dict())
    torch.testing.assert_close(trained(trainer), trained(merged), atol=1e-4, rtol=1e-3)


def test_teachers_may_be_objects_and_the_collator_an_ordinary_one(make, teacher, second):
    padder = AutoTokenizer.from_pretrained(second, pad_token="<|eos|>")
    given = {"a": AutoModelForCausalLM.from_pretrained(teacher), "b": second}
    trainer = make(
        teacher_model_name_or_path=None, teacher_model=given, data_collator=DataCollatorWithPadding(padder)
    )
    assert trainer.teacher_model["a"].lm_head.weight.data_ptr() == given["a"].lm_head.weight.data_ptr()
    torch.testing.assert_close(trained(trainer), trained(make()))


@pytest.mark.parametrize("header", ["Teacher_ID", "Teacher Id", "teacherId"])
def test_the_column_is_found_as_a_sheet_spells_it(header):
    assert read_row({**chat("Q"), header: " a"}, ColumnOptions()).teacher_id == "a"


def test_an_unknown_id_names_its_row_before_any_weights_load(make, monkeypatch):
    monkeypatch.setattr("gold.models.loading._pretrained", None)
    with pytest.raises(
        ValueError, match=r"eval_dataset\[1\]: its teacher_id is 'A', but the teachers are \['a', 'b'\]"
    ):
        make(eval_dataset=[ROWS[0], {**chat("Q", "A"), "teacher_id": "A"}])


@pytest.mark.parametrize(
    ("teachers", "options", "message"),
    [
        ({}, {}, "at least one id"),
        ('{"a": "x", "a": "y"}', {}, "'a' is given twice"),
        ("{a: x}", {}, "not a valid JSON object"),
        ({"a": None}, {}, "teacher 'a': it must be a name"),
        ({"a": {"weight": 2}}, {}, "teacher 'a': .*teacher_weights"),
        ({"a": {"beta": 2}}, {}, "teacher 'a': beta must be between"),
        ({"a": "x"}, {"teacher_model_revision": "v2"}, "belongs in the entry"),
        ({"a": "x"}, {"teacher_weights": {"a": -1}}, "not negative"),
        ({"a": "x"}, {"teacher_server_timeout": 5}, "needs a teacher on a server"),
    ],
)
def test_a_bad_mapping_is_refused(teachers, options, message):
    with pytest.raises(ValueError, match=message):
        GOLDConfig("unused", teacher_model_name_or_path=teachers, **options)


def test_what_does_not_fit_several_teachers_is_refused(make, teacher, student):
    for options, message in (
        ({"teacher_weights": {"c": 1}}, "teacher_weights has 'c'"),
        ({"teacher_weights": {"a": 0, "b": 0}}, r"train_dataset\[1\]: it has no teacher_id"),
        ({"teacher_model": teacher}, "is a mapping of teachers, but the other is not"),
        ({"teacher_model_name_or_path": {"a": teacher, "b": {}}}, "teacher 'b': it needs a"),
        (
            {"data_collator": GOLDCollator(Aligner(student, teacher), max_completion_length=8)},
            "knows one teacher",
        ),
    ):
        with pytest.raises(ValueError, match=message):
            make(**options)


def test_ids_as_pandas_writes_them_and_entries_given_to_the_trainer(make, teacher, second):
    rows = [
        {**row, "teacher_id": {"a": "1.0", "b": 2.0, None: float("nan")}[row["teacher_id"]]} for row in ROWS
    ]
    given = {1: {"teacher_model_name_or_path": teacher}, 2: second}
    numbered = make(teacher_model_name_or_path=None, teacher_model=given, train_dataset=rows)
    torch.testing.assert_close(trained(numbered), trained(make()))


def test_a_store_that_only_scored_is_not_credited_with_the_answers(student, second, tmp_path):
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, UNEQUAL)))
    flags = [f"--dataset_name={tmp_path}/rows.jsonl", f"--output_dir={tmp_path}/store"]
    assert not main(["generate", f"--teacher_model_name_or_path={second}", *flags])
    flags = [
        f"--model_name_or_path={student}",
        "--max_steps=1",
        "--dataset_test_size=2",
        "--max_completion_length=4",
    ]
    teachers = json.dumps({"a": str(tmp_path / "store")})
    assert not main(
        ["train", *flags, f"--teacher_model_name_or_path={teachers}", f"--output_dir={tmp_path}/run"]
    )
    answers = (tmp_path / "run/gold_answers.jsonl").read_text()
    assert '"after"' in answers
    assert '"teacher"' not in answers


def test_a_stores_test_split_is_not_all_that_judges_the_student(student, teacher, second, tmp_path):
    (tmp_path / "data").mkdir()
    for path, numbers in (("data/train", range(4)), ("data/test", range(4, 6)), ("live", range(10, 30))):
        (tmp_path / f"{path}.csv").write_text("question\n" + "".join(f"Item {n}?\n" for n in numbers))
    flags = [f"--dataset_name={tmp_path}/data", f"--output_dir={tmp_path}/store", "--max_completion_length=4"]
    assert not main(["generate", f"--teacher_model_name_or_path={second}", *flags])
    teachers = json.dumps({"live": str(teacher), "kept": f"{tmp_path}/store"})
    flags = [f"--model_name_or_path={student}", f"--teacher_model_name_or_path={teachers}", "--use_cpu"]
    job = read_job([*flags, f"--dataset_name={tmp_path}/live.csv", f"--output_dir={tmp_path}/run"], "train")
    assert [row.get("teacher_id") for row in job.eval_dataset] == [None, None, "kept", "kept"]
    assert len(job.train_dataset) == 18 + 4


def test_resuming_with_the_teachers_in_another_order_is_refused(make, teacher, second):
    make(save_strategy="steps", save_steps=1).train()
    with pytest.raises(ValueError, match=r"order of the teachers \(it was a, b\)"):
        make(teacher_model_name_or_path={"b": second, "a": teacher}).train(resume_from_checkpoint=True)


def test_weights_that_no_row_is_shared_by_are_not_taken_in_silence(make):
    with pytest.warns(UserWarning, match="teacher_weights does nothing"):
        make(train_dataset=[row for row in ROWS if row["teacher_id"]], teacher_weights={"a": 9})


def test_a_teachers_own_arguments_keep_the_flags_for_all_models(student, teacher, tmp_path):
    (tmp_path / "a.csv").write_text("question\nWhy?\n")
    entry = {
        "teacher_model_name_or_path": str(teacher),
        "teacher_model_init_kwargs": {"use_safetensors": True},
    }
    flags = [f"--model_name_or_path={student}", f"--teacher_model_name_or_path={json.dumps({'a': entry})}"]
    flags += [
        f"--dataset_name={tmp_path}/a.csv",
        f"--output_dir={tmp_path}/run",
        "--dtype=bfloat16",
        "--use_cpu",
    ]
    assert read_job(flags, "train").trainer().teacher_model["a"].dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"teacher_model_init_kwargs": {"dtype": "bf16"}}, "dtype must be auto"),
        ({"teacher_top_k": 5.0}, "must be a whole number"),
        ({"teacher_model_server_url": 8000}, "must be text"),
    ],
)
def test_an_entrys_mistyped_value_is_named(make, teacher, options, message):
    entry = {"teacher_model_name_or_path": teacher, **options}
    with pytest.raises(ValueError, match=message):
        make(teacher_model_name_or_path={"a": entry, "b": teacher})


@pytest.mark.parametrize(("own", "weight"), [({}, 3), ({"objective": "hybrid"}, 0)])
def test_a_teachers_own_objective_gets_no_cross_entropy_added(make_trainer, teacher, own, weight):
    teachers = {"a": {"teacher_model_name_or_path": teacher, **own}}
    trainer = make_trainer(teacher_model=teachers, uld_crossentropy_weight=None)
    assert trainer.args.uld_crossentropy_weight == weight


def test_an_average_of_the_student_keeps_the_runs_shard_teacher(teacher):
    teachers = {"average": {"teacher_model_kind": "ema"}, "other": teacher}
    args = GOLDConfig("out", teacher_model_name_or_path=teachers, shard_teacher=False, use_cpu=True)
    assert [spec.args.shard_teacher for spec in choose_teachers(teacher, None, args, None)] == [False, False]


def test_the_column_that_routes_rows_is_not_called_unread(make_trainer, student, teacher):
    rows = [{"question": f"{id}?", "answer": "So.", "teacher_id": id, "note": "x"} for id in "ab"]
    trainer = make_trainer(teacher_model={"a": teacher, "b": student}, train_dataset=rows)
    said = " ".join(trainer._run.parts.choices.text().split())
    assert "no model reads the columns 'note'" in said
    assert "teacher_id" not in said
