"""`gold derive` as users run it, and the training and the judging of its students."""

import gc
import json
import math
import shlex
import shutil
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import gold
from gold import GOLDConfig, GOLDTrainer
from gold.cli import main
from gold.data.rows import read_row
from gold.derivation.options import DeriveOptions
from gold.derivation.texts import Texts, bits_per_byte
from gold.evaluation.evaluate import acceptance
from gold.evaluation.models import Loaded
from gold.models.loading import load_model
from gold.options.data import ColumnOptions
from gold.tokens.vocabulary import Vocabulary
from proving import proves
from support import chat, demo_rows, save_model, tiny_model, tokenizer, weights

ROWS = demo_rows()[:40]
QUIET = {"save_strategy": "no", "disable_tqdm": True, "use_cpu": True}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("source"), "bytes", num_hidden_layers=3)


@pytest.fixture(scope="module")
def derived(source, teacher, tmp_path_factory):
    """With the teacher's tokenizer, and so with new tokens."""
    folder = tmp_path_factory.mktemp("derived")
    gold.derive(source, folder, ROWS, tokenizer=teacher)
    return str(folder)


def files(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*")}


def new_ids(folder):
    return json.loads(Path(folder, "gold_derived.json").read_text())["new_ids"]


def run_printed_command(printed, *flags):
    words = shlex.split(printed.partition("To heal the student, run")[2].replace("\\\n", ""))
    assert main([*words[1:], "--max_steps=12", "--max_completion_length=4", "--max_answers=0", *flags]) == 0
    return json.loads(Path(words[-1], "gold_run.json").read_text())


@pytest.mark.slow
@pytest.mark.parametrize("is_chat", [True, False])
def test_without_data_the_model_writes_texts_and_the_printed_command_heals_on_them(
    is_chat, source, teacher, tmp_path, capsys
):
    source = shutil.copytree(source, tmp_path / "the source")
    if not is_chat:
        (source / "chat_template.jinja").unlink()
    before, flags = files(source), ["--num_layers=2", "--intermediate_size=32", "--num_texts=40"]
    flags += [f"--tokenizer={teacher}"] * is_chat
    assert main(["derive", f"--model={source}", f"--output_dir={tmp_path}/cut", *flags]) == 0
    printed = capsys.readouterr().out
    assert files(source) == before
    assert "bits per byte" in printed
    run = run_printed_command(printed)
    assert run["settings"]["uld_crossentropy_weight"] == 0
    report = gold.evaluate(
        [tmp_path / "cut", tmp_path / "cut-healed"], tmp_path / "cut/gold_texts.jsonl", max_answers=0
    )
    unhealed, healed = (model["bits_per_byte"] for model in report.as_json()["models"])
    assert healed < unhealed


def test_the_printed_command_reads_the_sheet_as_derive_did_and_holds_out_the_same_rows(
    source, tmp_path, capsys, monkeypatch
):
    sheet = tmp_path / "my rows.csv"
    sheet.write_text("ask,say\n" + "".join(f"What is {n} doubled?,It is {2 * n}.\n" for n in range(30)))
    fitted, batches = [], gold.derivation.texts.Texts.batches
    monkeypatch.setattr(
        "gold.derivation.texts.Texts.batches",
        lambda texts, *args: fitted.append(texts) or batches(texts, *args),
    )
    flags = ["--dataset_prompt_field=ask", "--dataset_completion_field=say", "--num_layers=2"]
    assert (
        main(
            ["derive", f"--model={source}", f"--output_dir={tmp_path}/cut", f"--dataset_name={sheet}", *flags]
        )
        == 0
    )
    run_printed_command(capsys.readouterr().out, "--max_answers=9")
    lines = (tmp_path / "cut-healed/gold_answers.jsonl").read_text().splitlines()
    judged = {json.loads(line)["reference"] for line in lines}
    assert judged == {example.completion for example in fitted[0].held_out}
    assert judged.isdisjoint(example.completion for example in fitted[0].training)


def test_bare_prompts_are_answered_so_that_their_answers_tokens_stay(source, tmp_path):
    prompts = [chat(f"Name {n} things.") for n in range(9)]
    bare = gold.derive(source, tmp_path / "bare", prompts, drop_unused_tokens=True)
    answered = [chat(f"Name {n} things.", "a") for n in range(9)]
    short = gold.derive(source, tmp_path / "short", answered, drop_unused_tokens=True)
    assert bare.after.vocabulary > short.after.vocabulary + 50


def test_one_seed_gives_one_student(source, tmp_path):
    for name, seed in (("a", 1), ("b", 1), ("c", 2)):
        gold.derive(source, tmp_path / name, num_layers=2, num_texts=12, seed=seed)
    a, b, c = ((tmp_path / name / "model.safetensors").read_bytes() for name in "abc")
    assert a == b != c


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "say what to change"),
        ({"num_layers": 3}, "below the model's own 3"),
        ({"num_layers": 0}, "at least 1"),
        ({"num_layers": 1.5}, "whole number"),
        ({"intermediate_size": 48}, "below the model's own 48"),
        ({"add_tokens": 5, "dataset": None}, "add_tokens needs a dataset_name"),
        ({"num_layers": 2, "num_texts": 5}, "num_texts is for a model that writes"),
        ({"num_layers": 2, "teacher_system_prompt": "Hm."}, "only for training"),
        ({"num_layers": 2, "dataset": []}, "no rows"),
        ({"num_layers": 2, "dataset": [{"colour": "red"}]}, "cannot be read"),
        (
            {"num_layers": 2, "dataset_train_split": "nothing", "dataset": {"train": ROWS}},
            "no split 'nothing'",
        ),
        ({"tokenizer": "./missing"}, "cannot load a tokenizer"),
    ],
)
def test_bad_options_are_refused_and_nothing_is_written(options, message, source, tmp_path):
    with pytest.raises((ValueError, OSError), match=message):
        gold.derive(source, tmp_path / "cut", **{"dataset": ROWS, **options})
    assert list(tmp_path.iterdir()) == []


def test_no_folder_of_the_users_is_written_over(source, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for folder, message in (
        (tmp_path, "not an empty folder"),
        (Path(source, "cut"), "in the source's folder"),
    ):
        with pytest.raises(ValueError, match=message):
            gold.derive(source, folder, ROWS, num_layers=2)
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_an_adapter_has_to_be_merged_first(source, tmp_path):
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(source), LoraConfig())
    model.save_pretrained(tmp_path / "adapter")
    with pytest.raises(ValueError, match="gold export"):
        gold.derive(tmp_path / "adapter", tmp_path / "cut", ROWS, num_layers=2)


def test_an_unhealed_student_and_a_tokenizers_bare_file_are_refused(derived, source, tmp_path):
    with pytest.raises(ValueError, match="not healed yet"):
        gold.derive(derived, tmp_path / "cut", ROWS, num_layers=2)
    with pytest.raises(ValueError, match="Name the tokenizer's folder"):
        gold.derive(source, tmp_path / "cut", ROWS, tokenizer=f"{derived}/tokenizer.json")


def test_damaged_weights_are_named_before_any_text_is_written(source, teacher, tmp_path, monkeypatch):
    damaged = shutil.copytree(teacher, tmp_path / "pointer")
    (damaged / "model.safetensors").write_text("version https://git-lfs.example/spec/v1")
    monkeypatch.setattr("gold.derivation.writing.Author.write", lambda *_: pytest.fail("it wrote"))
    for model, other in ((source, damaged), (damaged, source)):
        with pytest.raises(ValueError, match=r"pointer.* cannot be read"):
            gold.derive(model, tmp_path / "cut", tokenizer=other)


def test_a_model_that_reads_its_positions_off_the_mask_is_healed(tmp_path):
    settings = {"num_hidden_layers": 3, "ffn_dim": 48, "word_embed_proj_dim": 32}
    source = save_model(tmp_path / "source", "bytes", kind="opt", **settings)
    gold.derive(source, tmp_path / "cut", ROWS, num_layers=2)
    options = {"max_steps": 2, "per_device_train_batch_size": 1}
    assert trainer_of(tmp_path / "cut", source, tmp_path / "run", **options).train().training_loss > 0


def test_several_teachers_heal_a_student_together(derived, source, tmp_path):
    sibling = save_model(tmp_path / "sibling", "bytes", num_hidden_layers=3, seed=3)
    trainer = trainer_of(derived, {"own": source, "sibling": sibling}, tmp_path / "run", max_steps=8)
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    assert (trainer.args.uld_crossentropy_weight, trainer.args.new_token_rate_factor) == (0, 10)
    assert trainer.evaluate()["eval_loss"] < before


def trainer_of(student, teacher, folder, peft_config=None, **options):
    args = GOLDConfig(str(folder), **QUIET | options)
    return GOLDTrainer(student, teacher, args, train_dataset=ROWS, peft_config=peft_config)


def test_only_a_students_own_source_gets_the_recipe_for_healing(derived, source, teacher, tmp_path):
    plain = shutil.copytree(derived, tmp_path / "plain", ignore=shutil.ignore_patterns("gold_derived.json"))
    usual, healing, drafting, trl = (
        trainer_of(*models, tmp_path / "run", **options).args
        for *models, options in [
            (plain, source, {}),
            (derived, source, {}),
            (derived, teacher, {}),
            (derived, source, {"defaults": "trl"}),
        ]
    )
    assert healing.learning_rate < usual.learning_rate == drafting.learning_rate
    assert (healing.uld_crossentropy_weight, usual.uld_crossentropy_weight) == (0, 3)
    assert [args.new_token_rate_factor for args in (usual, healing, drafting, trl)] == [1, 10, 10, 1]
    with pytest.raises(ValueError, match="needs a student that `gold derive` gave new tokens"):
        trainer_of(plain, source, tmp_path / "run", new_token_rate_factor=5)


def test_a_sharded_run_has_one_rate(derived, source, tmp_path, monkeypatch):
    monkeypatch.setattr("gold.training.defaults.healing.asked_sharding", lambda _: ["FSDP"])
    assert trainer_of(derived, source, tmp_path / "run").args.new_token_rate_factor == 1
    monkeypatch.setattr("gold.training.build.asked_sharding", lambda _: ["FSDP"])
    adapted = trainer_of(derived, source, tmp_path / "run", LoraConfig(task_type="CAUSAL_LM")).model
    assert adapted.active_peft_config.trainable_token_indices is None
    with pytest.raises(ValueError, match="a sharded run has one rate"):
        trainer_of(derived, source, tmp_path / "run", new_token_rate_factor=5)


@proves("new_token_rate_factor")
def test_the_new_tokens_of_a_step_move_faster_and_no_other_row_does(derived, source, tmp_path):
    def moves(factor):
        options = {"new_token_rate_factor": factor, "max_steps": 1, "learning_rate": 1e-3}
        trainer = trainer_of(derived, source, tmp_path / str(factor), **options)
        before = trainer.model.get_input_embeddings().weight.detach().clone()
        trainer.train()
        return (trainer.model.get_input_embeddings().weight.detach() - before).abs().amax(dim=1)

    plain, fast, is_new = moves(1.0), moves(4.0), torch.zeros(808, dtype=torch.bool)
    is_new[new_ids(derived)] = True
    assert torch.equal(plain[~is_new], fast[~is_new])
    assert fast[is_new].max().item() == pytest.approx(4 * plain[is_new].max().item(), rel=0.05)


@pytest.mark.parametrize("is_tied", [True, False])
def test_an_adapter_trains_the_new_rows_too_and_they_are_exported(is_tied, teacher, tmp_path):
    source = save_model(tmp_path / "source", "bytes", tie_word_embeddings=is_tied)
    gold.derive(source, tmp_path / "new", ROWS, tokenizer=teacher)
    trainer = trainer_of(
        tmp_path / "new", source, tmp_path / "run", LoraConfig(task_type="CAUSAL_LM"), max_steps=3
    )
    trainer.train()
    trainer.save_model()
    assert main(["export", f"--model={tmp_path}/run", f"--output_dir={tmp_path}/merged"]) == 0
    before, after = (AutoModelForCausalLM.from_pretrained(tmp_path / name) for name in ("new", "merged"))
    for end in ("get_input_embeddings", "get_output_embeddings"):
        moved = (getattr(before, end)().weight != getattr(after, end)().weight).any(dim=1).nonzero()[:, 0]
        assert set() < set(moved.tolist()) <= set(new_ids(tmp_path / "new"))
    ids = torch.tensor([new_ids(tmp_path / "new")[:20]])
    torch.testing.assert_close(after(ids).logits, trainer.model(ids).logits, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("peft_config", [None, LoraConfig(task_type="CAUSAL_LM")], ids=["full", "lora"])
def test_healing_resumes_exactly(peft_config, derived, source, tmp_path):
    options = {"max_steps": 4, "save_strategy": "steps", "save_steps": 2, "load_best_model_at_end": False}
    whole, resumed = (trainer_of(derived, source, tmp_path / name, peft_config, **options) for name in "ab")
    whole.train()
    resumed.train(resume_from_checkpoint=str(tmp_path / "a/checkpoint-2"))
    assert torch.equal(weights(whole.model), weights(resumed.model))


def test_gold_check_shows_the_recipe_for_an_adapter(derived, source, tmp_path, capsys):
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    flags = [f"--model_name_or_path={derived}", f"--teacher_model_name_or_path={source}", "--use_peft"]
    assert (
        main(["check", *flags, f"--dataset_name={tmp_path}/rows.jsonl", f"--output_dir={tmp_path}/run"]) == 0
    )
    assert "--new_token_rate_factor 10" in capsys.readouterr().out


def test_a_student_that_is_healed_in_its_own_folder_is_no_longer_derived(derived, source, tmp_path):
    folder = shutil.copytree(derived, tmp_path / "student")
    first = trainer_of(folder, source, folder, max_steps=2)
    first.train()
    first.save_model()
    assert (
        first.args.new_token_rate_factor,
        trainer_of(folder, source, tmp_path / "run").args.new_token_rate_factor,
    ) == (10, 1)


def test_a_student_is_not_judged_on_what_its_source_was_trained_on(source, teacher, tmp_path):
    tuned = trainer_of(source, teacher, tmp_path / "tuned", max_steps=1)
    tuned.train()
    tuned.save_model()
    gold.derive(tmp_path / "tuned", tmp_path / "cut", ROWS, num_layers=2)
    with pytest.warns(UserWarning, match="only the 4 rows that were held out"):
        gold.evaluate(tmp_path / "cut", ROWS, max_answers=0)


def test_a_newer_or_damaged_record_of_the_derivation_is_refused(derived, source, tmp_path):
    folder = shutil.copytree(derived, tmp_path / "student")
    for text, message in (('{"format_version": 2}', "needs a newer gold"), ("{", "is damaged")):
        (folder / "gold_derived.json").write_text(text)
        with pytest.raises(ValueError, match=message):
            trainer_of(folder, source, tmp_path / "run")


def test_a_draft_learns_from_the_texts_of_its_source_once_the_large_model_answers_them(
    source, teacher, tmp_path
):
    gold.derive(source, tmp_path / "draft", tokenizer=teacher, num_texts=20)
    flags = [f"--model_name_or_path={tmp_path}/draft", f"--teacher_model_name_or_path={teacher}", "--seq_kd"]
    flags += [f"--dataset_name={tmp_path}/draft/gold_texts.jsonl", f"--output_dir={tmp_path}/run"]
    assert main(["train", *flags, "--max_steps=2", "--max_completion_length=4"]) == 0
    assert json.loads((tmp_path / "run/gold_run.json").read_text())["objective"] == "jsd"


def test_the_acceptance_rate_is_what_assisted_generation_would_accept(source, teacher, tmp_path):
    gold.derive(source, tmp_path / "draft", ROWS, num_layers=2)
    rows = [chat(f"What is {n} doubled?") for n in range(6)]
    report = gold.evaluate([tmp_path / "draft", teacher, source], rows, source, max_completion_length=12)
    draft, other_tokens, itself, _ = (model.get("acceptance_rate") for model in report.as_json()["models"])
    assert (other_tokens, itself) == (None, 1)

    large, small = (AutoModelForCausalLM.from_pretrained(name) for name in (source, tmp_path / "draft"))
    tokens, hits = AutoTokenizer.from_pretrained(source), []
    for row in rows:
        prompt = tokens.apply_chat_template(row["messages"], add_generation_prompt=True, return_tensors="pt")
        options = {"max_new_tokens": 12, "do_sample": False, "eos_token_id": [0, 2]}
        ids = large.generate(**prompt, **options)
        assert torch.equal(ids, large.generate(**prompt, **options, assistant_model=small))
        hits += (small(ids).logits.argmax(-1)[0, :-1] == ids[0, 1:])[
            prompt["input_ids"].shape[1] - 1 :
        ].tolist()
    assert 0 < draft == pytest.approx(sum(hits) / len(hits))
    assert "acceptance_rate" in str(report)


def test_a_student_is_not_judged_on_the_rows_that_it_was_fitted_to(source, tmp_path):
    fitted = gold.derive(source, tmp_path / "cut", ROWS, drop_unused_tokens=True)
    with pytest.warns(UserWarning, match="learnt from this data"):
        report = gold.evaluate([source, tmp_path / "cut"], ROWS, max_answers=0)
    assert 0 < report.as_json()["rows"] == fitted.held_out_rows < len(ROWS)
    assert gold.evaluate(tmp_path / "cut", demo_rows()[80:90], max_answers=0).as_json()["rows"] == 10
    args = GOLDConfig(tmp_path / "run", **QUIET, dataset_test_size=20)
    with pytest.warns(UserWarning, match="has seen|trained on"):
        GOLDTrainer(str(tmp_path / "cut"), source, args, train_dataset=ROWS)


def test_a_test_split_that_asks_the_same_of_other_documents_is_scored_whole(source, tmp_path):
    def about(document, question):
        return {"messages": [{"role": "system", "content": document}, *chat(question, "So.")["messages"]]}

    splits = {
        split: [about(f"{split} report {n}", f"What does it say of topic {n}?") for n in range(count)]
        for split, count in (("train", 30), ("test", 6))
    }
    plain = gold.evaluate(source, splits, max_answers=0).as_json()["rows"]
    gold.derive(source, tmp_path / "cut", splits, num_layers=2)
    assert gold.evaluate(tmp_path / "cut", splits, max_answers=0).as_json()["rows"] == plain == 6


def test_test_rows_that_the_source_was_trained_on_stay_unscored(source, teacher, tmp_path):
    def rows(instruction, numbers):
        system = {"role": "system", "content": instruction}
        return [{"messages": [system, *chat(f"What is {n} doubled?", "So.")["messages"]]} for n in numbers]

    args = GOLDConfig(tmp_path / "first", **QUIET, max_steps=1, dataset_test_size=0, vary_prompts=0)
    trainer = GOLDTrainer(source, teacher, args, train_dataset=rows("Be brief.", range(20)))
    trainer.train()
    trainer.save_model()
    splits = {"train": rows("Be short.", range(100, 130)), "test": rows("Be short.", range(15, 25))}
    gold.derive(tmp_path / "first", tmp_path / "cut", splits, num_layers=2)
    with pytest.warns(UserWarning, match="only the 5 rows"):
        assert gold.evaluate(tmp_path / "cut", splits, max_answers=0).as_json()["rows"] == 5


def test_each_group_has_its_own_acceptance_rate(source):
    rows = [chat(f"What is {n} doubled?", str(2 * n)) | {"kind": "ab"[n % 2]} for n in range(6)]
    report = gold.evaluate(source, rows, source, max_completion_length=6, group_by="kind")
    groups = [each for each in report.as_json()["groups"] if each["score"] == "acceptance_rate"]
    assert [(each["group"], each["value"]) for each in groups] == [("a", 1), ("b", 1)]


def test_on_a_gpu_only_the_students_are_widened(tmp_path, monkeypatch):
    def noting(*args, **kwargs):
        dtypes.append((model := load_model(*args, **kwargs)).dtype)
        return model

    dtypes, folder = [], save_model(tmp_path, "bytes")
    tiny_model("bytes").bfloat16().save_pretrained(folder)
    monkeypatch.setattr("gold.evaluation.models.load_model", noting)
    monkeypatch.setattr("gold.evaluation.models.frozen_dtype", lambda *_: "auto")
    gold.evaluate(folder, [chat("Why?", "So.")], folder, max_completion_length=2)
    assert dtypes == [torch.float32, torch.bfloat16]


def test_drafts_stand_beside_their_teacher_one_at_a_time(source, tmp_path, monkeypatch):
    def counting(draft, *args):
        gc.collect()
        counts.append(sum(type(each) is Loaded for each in gc.get_objects()))
        return acceptance(draft, *args)

    counts, drafts = [], [save_model(tmp_path / str(seed), "bytes", seed=seed) for seed in range(3)]
    monkeypatch.setattr("gold.evaluation.evaluate.acceptance", counting)
    gold.evaluate(drafts, [chat("Why?")], source, max_completion_length=4)
    assert counts == [2, 2, 2]


@pytest.mark.parametrize("is_tied", [True, False])
@pytest.mark.parametrize("plan", [{"modules_to_save": ["lm_head"]}, {"modules_to_save": ["embed_tokens"]}])
def test_an_adapter_that_names_one_end_trains_the_new_rows_of_the_other(plan, is_tied, teacher, tmp_path):
    source = save_model(tmp_path / "source", "bytes", tie_word_embeddings=is_tied)
    gold.derive(source, tmp_path / "new", ROWS, tokenizer=teacher)
    config = LoraConfig(task_type="CAUSAL_LM", **plan)
    trainer = trainer_of(tmp_path / "new", source, tmp_path / "run", config, max_steps=3)
    trainer.train()
    trainer.save_model()
    assert main(["export", f"--model={tmp_path}/run", f"--output_dir={tmp_path}/merged"]) == 0
    before, after = (AutoModelForCausalLM.from_pretrained(tmp_path / name) for name in ("new", "merged"))
    rows = new_ids(tmp_path / "new")
    for end in ("get_input_embeddings", "get_output_embeddings"):
        assert not torch.equal(getattr(before, end)().weight[rows], getattr(after, end)().weight[rows])


def test_an_exported_copy_is_healed_as_the_derived_student_is(derived, tmp_path):
    assert main(["export", f"--model={derived}", f"--output_dir={tmp_path}/copy"]) == 0
    assert new_ids(tmp_path / "copy") == new_ids(derived)


def test_the_rows_that_judge_a_trained_source_are_not_those_that_its_student_is_fitted_to(
    source, teacher, tmp_path
):
    first = trainer_of(source, teacher, tmp_path / "tuned", max_steps=1)
    first.train()
    first.save_model()
    rows = demo_rows()[10:70]
    gold.derive(tmp_path / "tuned", tmp_path / "cut", rows, num_layers=2)
    options = DeriveOptions(model=str(tmp_path / "tuned"), output_dir="cut", num_layers=2)
    args = GOLDConfig(str(tmp_path / "healed"), **QUIET)
    judged = GOLDTrainer(tmp_path / "cut", tmp_path / "tuned", args, train_dataset=rows).eval_dataset
    held_out = {example.question for example in Texts.of(rows, options).held_out}
    assert held_out == {read_row(row, options).question for row in judged}


@pytest.mark.parametrize(
    ("column", "message"),
    [({"split": "test"}, "marks rows of the data"), ({"image": "a.png"}, "have images")],
)
def test_rows_that_healing_would_refuse_are_refused(column, message, source, tmp_path):
    with pytest.raises(ValueError, match=message):
        gold.derive(
            source, tmp_path / "out", {"train": [*ROWS, ROWS[0] | column], "test": ROWS[:1]}, num_layers=2
        )


def test_a_test_row_that_is_fitted_to_is_not_measured_on(source):
    options = DeriveOptions(model=source, output_dir="out", num_layers=2)
    texts = Texts.of({"train": ROWS[:30], "test": ROWS[25:]}, options)
    assert len(texts.held_out) == len(ROWS[30:])


def test_bits_per_byte_leave_out_the_space_that_a_template_adds():
    own = tokenizer("pieces")
    vocabulary, model = Vocabulary("model", own, [own.eos_token_id], None, True), tiny_model("pieces")
    assert vocabulary.turn.lead
    torch.nn.init.zeros_(model.get_output_embeddings().weight)
    bits = len(own.tokenize("no")) * math.log2(model.config.vocab_size)
    with torch.no_grad():
        found = bits_per_byte(model, vocabulary, [read_row(chat("Is it?", "no"), ColumnOptions())])
    assert found == pytest.approx(bits / len("no"))
