"""A run with few bare prompts trains on variations of them, which the teacher answers."""

import copy
import json
import re
import shutil
from html import unescape

import pytest
import torch
from datasets import Dataset, load_dataset
from peft import LoraConfig
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, TrainerCallback

from gold import GOLDCollator, GOLDConfig, GOLDTrainer
from gold.cli import main
from gold.data.variation import form_of
from gold.generation.base import Generations
from gold.generation.local import ModelGenerator
from gold.training.batch import StepBatch
from hooks import HOOKS
from processes import run_in_two
from support import THINKING_TEMPLATE, Recording, aligner, chat, save_model, tokenizer, weights

pytestmark = pytest.mark.slow

ANIMALS = ["cats", "dogs", "owls", "bees"]
QUESTIONS = [f"Count the {ANIMALS[n % 4]} among {11 * n} {ANIMALS[n // 4 % 4]}?" for n in range(12)]
BARE = [chat(question) for question in QUESTIONS]
# Three steps an epoch.
RUN = {"train_dataset": BARE, "per_device_train_batch_size": 4, "max_steps": 6, "vary_prompts": 1.0}


def watch(trainer):
    """Returns a list that gets the examples of each batch that reaches the loss in training."""
    seen, measure = [], trainer._measure

    def noting(scored, batch, dataset):
        if dataset is not None:
            seen.extend(batch.examples)
        return measure(scored, batch, dataset)

    trainer._measure = noting
    return seen


def taught(trainer):
    seen = watch(trainer)
    trainer.train()
    return seen


def chosen(student, teacher, rows, **settings):
    args = GOLDConfig("unused", use_cpu=True, max_completion_length=4, **settings)
    return GOLDTrainer(student, teacher, args, train_dataset=rows).args


def test_few_bare_prompts_are_varied_and_fewer_as_they_grow(student, teacher, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sizes = 4, 32, 192, 440, 1200
    runs = [chosen(student, teacher, [chat(f"Add {n} to {n * n}") for n in range(size)]) for size in sizes]
    assert [args.vary_prompts for args in runs] == [0, 0.75, 0.49, 0.2, 0]
    assert runs[1].num_train_epochs == 128


@pytest.mark.parametrize(
    ("rows", "settings", "share"),
    [
        (BARE, {"max_steps": 100}, 0.75),
        (BARE, {"max_steps": 3}, 0),
        (BARE * 40, {}, 0.75),
        (BARE[:1] * 12, {}, 0),
        ([*BARE, chat("word " * 2000), chat("Why?") | {"weight": 0}], {}, 0.75),
        ([{"prompt": f"<s>[INST] {question}[/INST]"} for question in QUESTIONS], {}, 0),
        (BARE, {"num_train_epochs": 2}, 0),
        (BARE, {"vary_prompts": 0}, 0),
        (BARE, {"defaults": "trl"}, 0),
        (BARE, {"lmbda": 0.5}, 0),
        ([*BARE, chat("Why?", "So.")], {"dataset_test_size": 0}, 0),
    ],
)
def test_what_else_decides_whether_they_are(student, teacher, tmp_path, monkeypatch, rows, settings, share):
    monkeypatch.chdir(tmp_path)
    assert chosen(student, teacher, rows, **settings).vary_prompts == share


def test_the_first_epoch_is_as_written_and_later_rows_get_the_teachers_own_answer(make_trainer, teacher):
    system = {"role": "system", "content": "Count 7 cats."}
    rows = [{"messages": [system, *chat(question, "MINE")["messages"]]} for question in QUESTIONS]
    seen = taught(make_trainer(**RUN | {"train_dataset": rows}))
    assert sorted((each.question, each.completion) for each in seen[:12]) == sorted(
        (q, "MINE") for q in QUESTIONS
    )
    varied = [each for each in seen[12:] if each.question not in QUESTIONS]
    assert len(varied) > 6
    assert all(each.prompt[0] == system for each in varied)

    asked = make_trainer(train_dataset=[{"messages": each.prompt} for each in varied], max_steps=6)
    own = {each.question: each.completion for each in taught(asked)}
    assert all(each.completion == own[each.question] for each in varied)


def test_checkpoints_keep_only_the_answers_to_real_prompts(make_trainer, tmp_path):
    make_trainer(**RUN, save_strategy="steps", save_steps=6).train()
    assert len(json.loads((tmp_path / "run/checkpoint-6/teacher_answers.json").read_text())["ids"]) == 12


def test_varied_prompts_are_answered_ahead_in_large_batches_and_each_only_once(make_trainer, monkeypatch):
    batches, usual = [], ModelGenerator.generate

    def noting(generator, prompts, config):
        batches.append([tuple(prompt) for prompt in prompts])
        return usual(generator, prompts, config)

    monkeypatch.setattr(ModelGenerator, "generate", noting)
    seen = taught(make_trainer(**RUN | {"max_steps": 13}))
    asked = [prompt for batch in batches for prompt in batch]
    assert len(asked) == len(set(asked)) == len({each.question for each in seen})
    assert max(map(len, batches[1:])) > 12


@pytest.mark.parametrize("how", ["held out", "given", "assigned", "late in a stream"])
def test_a_prompt_that_judges_the_student_is_never_made(make_trainer, how):
    rows = [chat(f"Count to {n}") for n in range(10)]
    run = RUN | {"max_steps": 20, "eval_strategy": "no", "max_completion_length": 1}
    if how == "held out":
        trainer = make_trainer(**run | {"train_dataset": rows, "dataset_test_size": 4})
    else:
        judged = [chat(f"count  to {n}") for n in (3, 4, 5)]
        if how == "late in a stream":
            judged = Dataset.from_list([chat("Say 3")] * 5000 + judged).to_iterable_dataset()
        run |= {"train_dataset": rows[:3] + rows[6:], "eval_dataset": None if how == "assigned" else judged}
        trainer = make_trainer(**run)
        trainer.eval_dataset = judged
    held = {row["messages"][0]["content"][-1] for row in trainer.eval_dataset}
    seen = taught(trainer)
    assert held.isdisjoint(each.question[-1] for each in seen)
    assert any(each.question != each.row["messages"][0]["content"] for each in seen)


def test_no_word_of_a_held_out_prompt_is_trained_on(make_trainer):
    rows = [chat(f"Count the zq{letter} now") for letter in "abcdefghijkl"]
    trainer = make_trainer(**RUN | {"train_dataset": rows, "dataset_test_size": 4, "max_steps": 12})
    held = {row["messages"][0]["content"].split()[2] for row in trainer.eval_dataset}
    assert held.isdisjoint(word for each in taught(trainer) for word in each.question.split())


def test_no_prompt_of_any_other_split_is_made(student, teacher, tmp_path, monkeypatch):
    for name, numbers in {"train": (0, 1, 2, 3, 8, 9), "validation": (4, 5), "test": (6,)}.items():
        (tmp_path / "data").mkdir(exist_ok=True)
        (tmp_path / f"data/{name}.jsonl").write_text(
            "\n".join(json.dumps(chat(f"Count to {n}")) for n in numbers)
        )
    seen, usual = [], StepBatch.with_prompts

    def noting(batch, examples, tokenizer):
        seen.extend(each.question[-1] for each in examples)
        return usual(batch, examples, tokenizer)

    monkeypatch.setattr(StepBatch, "with_prompts", noting)
    flags = [f"--model_name_or_path={student}", f"--teacher_model_name_or_path={teacher}", "--max_steps=30"]
    flags += [f"--dataset_name={tmp_path}/data", f"--output_dir={tmp_path}/run", "--max_completion_length=1"]
    assert main(["train", *flags, "--vary_prompts=1"]) == 0
    assert set(seen) == set("0123789")


def test_answers_that_are_assigned_later_are_all_taught(make_trainer):
    trainer = make_trainer(**RUN | {"vary_prompts": None, "max_steps": 12})
    assert trainer.args.vary_prompts == 0.75
    trainer.train_dataset = [chat(question, "MINE") for question in QUESTIONS]
    assert {each.completion for each in taught(trainer)} == {"MINE"}


def test_the_rows_of_a_users_loader_are_varied_each_in_its_own_way(make_trainer):
    class PlainLoader(GOLDTrainer):
        def get_train_dataloader(self):
            return DataLoader(self.train_dataset, 8, collate_fn=self.data_collator)

    rows = [chat(f"Add {11 * n + 10} and {97 - 9 * n}") for n in range(8)]
    seen = taught(make_trainer(PlainLoader, **RUN | {"train_dataset": rows}))
    assert all(len({each.question for each in seen[at : at + 8]}) >= 6 for at in range(8, 48, 8))


class Stop(TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, args, state, control, **_):
        if state.global_step == self.step:
            control.should_save = control.should_training_stop = True


@pytest.mark.parametrize("stop", [2, 3, 4])
@pytest.mark.parametrize(
    "more", [{}, {"peft_config": LoraConfig()}, {"lmbda": 0.5}], ids=["plain", "adapter", "samples"]
)
def test_resuming_is_exact(make_trainer, tmp_path, stop, more):
    whole = make_trainer(**RUN, **more, output_dir=str(tmp_path / "whole"))
    whole.train()
    make_trainer(**RUN, **more, callbacks=[Stop(stop)]).train()
    resumed = make_trainer(**RUN | {"vary_prompts": None}, **more)
    resumed.train(resume_from_checkpoint=True)
    assert torch.equal(weights(resumed.model), weights(whole.model))


SCRIPT = """
import json, os, sys, torch
from gold import GOLDConfig, GOLDTrainer
from transformers import TrainerCallback

student, teacher, folder, rows = *sys.argv[1:4], json.loads(sys.argv[4])
rank = int(os.environ["RANK"])
torch.distributed.init_process_group("gloo", f"file://{folder}/rendezvous", rank=rank, world_size=2)

class Stop(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        control.should_save = control.should_training_stop = state.global_step == 4

for name, resume, callbacks in [("whole", None, []), ("parts", None, [Stop()]), ("parts", True, [])]:
    args = GOLDConfig(
        f"{folder}/{name}", vary_prompts=0.5, max_steps=7, per_device_train_batch_size=2, dataset_test_size=0,
        max_completion_length=4, use_cpu=True, disable_tqdm=True,
    )
    trainer = GOLDTrainer(student, teacher, args, train_dataset=rows, callbacks=callbacks)
    trainer.train(resume)
    trainer.save_model()
torch.distributed.destroy_process_group()
"""


def test_resuming_is_exact_in_two_processes(student, teacher, tmp_path):
    run_in_two(SCRIPT, student, teacher, tmp_path, json.dumps(BARE[:11]))
    whole, parts = (
        weights(AutoModelForCausalLM.from_pretrained(tmp_path / name)) for name in ("whole", "parts")
    )
    assert torch.equal(whole, parts)


def test_each_specialists_prompts_are_varied_among_themselves_and_a_stores_are_not(
    make_trainer, teacher, tmp_path
):
    stored = [chat(f"Stored {n} {animal}") for n, animal in enumerate(ANIMALS)]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, stored)))
    paths = [f"--dataset_name={tmp_path}/rows.jsonl", f"--output_dir={tmp_path}/store"]
    assert (
        main(["generate", f"--teacher_model_name_or_path={teacher}", "--max_completion_length=4", *paths])
        == 0
    )
    store = load_dataset(str(tmp_path / "store"), split="train")
    rows = [
        *(row | {"teacher_id": "store"} for row in store),
        *(chat(f"The sum of {n} is") | {"teacher_id": "maths"} for n in (10, 30, 60, 90)),
        *(chat(f"The sound of {animal} is") | {"teacher_id": "zoo"} for animal in ANIMALS),
    ]
    teachers = {
        "store": str(tmp_path / "store"),
        "maths": teacher,
        "zoo": save_model(tmp_path / "zoo", "bytes"),
    }
    seen = taught(make_trainer(**RUN | {"train_dataset": rows, "max_steps": 12}, teacher_model=teachers))
    asked = {id: {each.question for each in seen if each.teacher_id == id} for id in teachers}
    assert asked["store"] == {row["messages"][0]["content"] for row in stored}
    assert len(asked["maths"]) > 4
    assert all(question.split()[3].isdigit() for question in asked["maths"])
    assert all(
        question.startswith("The sound of ") and question.split()[3].isalpha() for question in asked["zoo"]
    )

    with pytest.raises(ValueError, match="vary_prompts needs a teacher that answers"):
        make_trainer(**RUN | {"train_dataset": store}, teacher_model=None)
    beside = taught(make_trainer(**RUN | {"train_dataset": store}))
    assert all(each.stored is None for each in beside if each.question not in asked["store"])
    assert {each.question for each in beside} > asked["store"]


def test_a_served_teacher_answers_and_scores_them(make_trainer, served):
    seen = taught(make_trainer(**RUN, teacher_model=None, teacher_model_server_url=served.url))
    assert any(each.question not in QUESTIONS and each.sampled_by == "teacher" for each in seen)


@pytest.mark.parametrize("hook", HOOKS)
def test_a_users_code_gets_the_varied_rows(make_trainer, hook):
    trainer = make_trainer(**RUN, **HOOKS[hook]())
    texts, loss = [], trainer._run.step.distiller.loss

    def noting(student, batch, counts):
        texts.extend(trainer.processing_class.batch_decode(batch["input_ids"]))
        return loss(student, batch, counts)

    trainer._run.step.distiller.loss = noting
    trainer.train()
    is_real = [any(question in text for question in QUESTIONS) for text in texts]
    assert all(is_real[:12])
    assert not all(is_real[12:])


def test_rows_that_cannot_be_varied_stay_beside_those_that_can(make_trainer):
    talk = {
        "messages": [*chat("Count 1 cat?", "One.")["messages"], *chat("Count 2 owls?", "Two.")["messages"]]
    }
    noted = chat("Count 3 bees?") | {"privileged_context": "Three."}
    rows = [*BARE[:9], talk, noted, {"text": "Count 4 dogs."}]
    seen = taught(make_trainer(**RUN | {"train_dataset": rows}, use_privileged_context=True))
    kept = [(each.question, each.completion) for each in seen if each.number >= 9]
    assert {question for question, _ in kept} <= {"Count 1 cat?", "Count 2 owls?", "Count 3 bees?", ""}
    assert ("Count 2 owls?", "Two.") in kept


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"vary_prompts": 1.5}, "vary_prompts must be between 0 and 1"),
        ({"max_steps": 3}, "the first epoch is never varied"),
        ({"train_dataset": [{"text": "Once upon a time"}]}, "finds no prompt to vary"),
        ({"train_dataset": [chat("Why?", "So.")], "seq_kd": False}, "needs a teacher that answers"),
        ({"train_dataset": Dataset.from_list(BARE).to_iterable_dataset()}, "a stream has only some"),
        ({"reward_funcs": lambda **_: [0, 1], "lmbda": 1.0, "num_generations": 2}, "rewards or tools"),
    ],
)
def test_what_cannot_be_varied_is_refused(make_trainer, settings, message):
    with pytest.raises(ValueError, match=message):
        make_trainer(**RUN | settings)


def test_a_batch_of_bare_ids_is_refused(make_trainer):
    trainer = make_trainer(Recording, **RUN)
    trainer.data_collator = GOLDCollator(aligner("bytes", "pieces"))
    with pytest.raises(ValueError, match="this batch holds only ids"):
        trainer.train()


def test_check_and_the_report_show_variations_as_text(student, teacher, tmp_path, capsys):
    rows = [chat(f"<b>\x1b[2J {question}") for question in QUESTIONS]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    flags = [f"--model_name_or_path={student}", f"--teacher_model_name_or_path={teacher}", "--max_steps=8"]
    flags += [
        f"--dataset_name={tmp_path}/rows.jsonl",
        f"--output_dir={tmp_path}/run",
        "--max_completion_length=2",
    ]
    assert main(["check", *flags]) == 0
    printed = capsys.readouterr().out
    assert "--vary_prompts 0.75" in printed
    assert printed.count("varied: <b>\\x1b[2J Count the ") == 3

    assert main(["train", *flags]) == 0
    page = (tmp_path / "run/gold_report.html").read_text()
    table = page.partition('id="variations"')[2].partition("</table>")[0]
    assert "<b>" not in table
    assert unescape(table).count("<b>\\x1b[2J Count the ") >= 10
    assert "75% of the prompts were varied" in (tmp_path / "run/README.md").read_text()


@pytest.mark.parametrize(("limit", "longest"), [(None, 80), (200, 200)])
def test_a_teacher_cannot_ramble_on_about_a_varied_prompt(make_trainer, monkeypatch, limit, longest):
    def generate(_, prompts, config):
        # The real prompts get 40 tokens, and any other as many as it may.
        is_real = trainer.state.epoch < 1
        answer = (
            [*range(300, 339), config.eos_token_id[0]] if is_real else range(300, 300 + config.max_new_tokens)
        )
        return Generations([list(answer) for _ in prompts])

    monkeypatch.setattr(ModelGenerator, "generate", generate)
    trainer = make_trainer(**RUN, max_completion_length=limit, sharpen_teacher=False, hidden_state_weight=0)
    assert {len(example.sample.ids) for example in taught(trainer)} == {40, longest}


@pytest.mark.parametrize(("corrected", "share"), [(0, 0.75), (3, 0.75), (7, 0)])
def test_answered_prompts_are_varied_where_the_teacher_gives_those_answers(
    make_trainer, monkeypatch, tmp_path, corrected, share
):
    def generate(_, prompts, config):
        answer = tokenizer("pieces")("Seven.", add_special_tokens=False)["input_ids"]
        return Generations([[*answer, config.eos_token_id[0]] for _ in prompts])

    monkeypatch.setattr(ModelGenerator, "generate", generate)
    rows = [chat(question, "MINE" if n < corrected else "Seven.") for n, question in enumerate(QUESTIONS)]
    run = RUN | {"train_dataset": rows, "vary_prompts": None, "max_steps": 12}
    whole = make_trainer(**run, output_dir=str(tmp_path / "whole"))
    assert whole.args.vary_prompts == share
    seen = taught(whole)
    assert any(each.question not in QUESTIONS for each in seen) == bool(share)
    own = [each.completion for each in seen if each.question in QUESTIONS[:corrected]]
    assert own == ["MINE"] * 4 * corrected

    make_trainer(**run, callbacks=[Stop(5)]).train()
    resumed = make_trainer(**run)
    resumed.train(resume_from_checkpoint=True)
    assert torch.equal(weights(resumed.model), weights(whole.model))


@pytest.mark.parametrize("cross_entropy", [0.0, 1.0])
def test_a_copied_word_is_renamed_in_both_texts_unless_that_would_be_taught_as_right(
    make_trainer, monkeypatch, cross_entropy
):
    pieces, asked = tokenizer("pieces"), set()

    def generate(_, prompts, config):
        words = [re.search(r"Count the (\w+)", pieces.decode(list(prompt)))[1] for prompt in prompts]
        asked.update(words)
        answers = pieces([f"Count: {word}" for word in words], add_special_tokens=False)["input_ids"]
        return Generations([[*answer, config.eos_token_id[0]] for answer in answers])

    monkeypatch.setattr(ModelGenerator, "generate", generate)
    rows = [chat(f"Count the zq{letter} among {n} cats?") for n, letter in enumerate("abcdefghijkl")]
    run = RUN | {"train_dataset": rows, "max_steps": 15}
    seen = taught(make_trainer(**run, uld_crossentropy_weight=cross_entropy))
    assert all(each.completion.strip() == f"Count: {each.question.split()[2]}" for each in seen)
    assert any(each.question.split()[2] not in asked for each in seen) == (not cross_entropy)


def test_a_new_name_is_a_word_of_the_rows_own_teacher(make_trainer, teacher, tmp_path, monkeypatch):
    pieces = tokenizer("pieces")

    def generate(_, prompts, config):
        words = [re.search(r"Count the (\w+)", pieces.decode(list(prompt)))[1] for prompt in prompts]
        answers = pieces([f"Count: {word}" for word in words], add_special_tokens=False)["input_ids"]
        return Generations([[*answer, config.eos_token_id[0]] for answer in answers])

    def names(vocabulary):
        is_first = vocabulary is trainer._run.parts.tokenizer.pairs[0].aligner.teacher
        return {form_of("word"): ["first" if is_first else "second"]}

    monkeypatch.setattr(ModelGenerator, "generate", generate)
    monkeypatch.setattr("gold.training.variation.names_by_form", names)
    teachers = {"first": teacher, "second": save_model(tmp_path / "second", "pieces", seed=5)}
    rows = [
        chat(f"Count the zq{letter} among {n} {id}s?") | {"teacher_id": id}
        for id in teachers
        for n, letter in enumerate("abcdefgh")
    ]
    trainer = make_trainer(**RUN | {"train_dataset": rows, "max_steps": 16}, teacher_model=teachers)
    used = {(each.teacher_id, each.question.split()[2]) for each in taught(trainer)}
    assert {pair for pair in used if pair[1] in teachers} == {("first", "first"), ("second", "second")}


def test_renaming_does_not_depend_on_how_a_step_is_divided(make_trainer, monkeypatch):
    pieces = tokenizer("pieces")

    def generate(_, prompts, config):
        # Some answers have a word that others copy.
        words = [re.search(r"Count the (\w+)", pieces.decode(list(prompt)))[1] for prompt in prompts]
        texts = [f"Count: {word} zqb zqc zqd" if word == "zqa" else f"Count: {word}" for word in words]
        answers = pieces(texts, add_special_tokens=False)["input_ids"]
        return Generations([[*answer, config.eos_token_id[0]] for answer in answers])

    monkeypatch.setattr(ModelGenerator, "generate", generate)
    rows = [chat(f"Count the zq{letter} among {n} cats?") for n, letter in enumerate("abcdefghijkl")]
    run = RUN | {"train_dataset": rows, "max_steps": 12, "max_completion_length": 24}
    whole, divided = (
        taught(
            make_trainer(
                **run | {"per_device_train_batch_size": size}, gradient_accumulation_steps=12 // size
            )
        )
        for size in (12, 2)
    )
    assert [each.question for each in whole] == [each.question for each in divided]


SUMS = [f"Add {first} and {second}" for first in range(1, 6) for second in range(1, 6)]


@pytest.fixture
def teacher_says_seven(monkeypatch):
    def generate(_, prompts, config):
        answer = tokenizer("pieces")("Seven.", add_special_tokens=False)["input_ids"]
        return Generations([[*answer, config.eos_token_id[0]] for _ in prompts])

    monkeypatch.setattr(ModelGenerator, "generate", generate)


def later_prompts(trainer, epochs=40):
    trainer._run.prepare_variation()
    return {each.question for each in trainer._run.step.variation.varied_in(range(1, epochs))}


@pytest.mark.usefixtures("teacher_says_seven")
def test_a_rare_corrected_row_in_a_long_log_keeps_its_answer(make_trainer):
    rows = [chat(question, "Seven.") for question in SUMS[:20]] * 110
    rows[1:1] = [chat(question, "MINE") for question in SUMS[20:]]
    trainer = make_trainer(train_dataset=rows, vary_prompts=None, max_steps=-1)
    assert trainer.args.vary_prompts == 0.75
    made = later_prompts(trainer)
    assert made & set(SUMS[:20])
    assert not made & set(SUMS[20:])


@pytest.mark.usefixtures("teacher_says_seven")
@pytest.mark.parametrize("own", [{"answer": "MINE"}, {"weight": 0}])
def test_a_variation_never_contradicts_a_real_row(make_trainer, own, recwarn):
    rows = [{"question": question} | (own if number % 2 else {}) for number, question in enumerate(SUMS)]
    made = later_prompts(make_trainer(**RUN | {"train_dataset": rows, "max_steps": 99}))
    assert made & set(SUMS[::2])
    assert not made & set(SUMS[1::2])
    assert any("outnumber the data's" in str(each.message) for each in recwarn) == ("answer" in own)


@pytest.mark.filterwarnings("ignore")
def test_the_turns_of_a_conversation_that_is_split_are_not_varied(make_trainer, student, tmp_path):
    folder, stripping = shutil.copytree(student, tmp_path / "student"), copy.deepcopy(tokenizer("bytes"))
    kept = "(m.content if loop.last or m.role != 'assistant' else m.content.split('</think>')[-1])"
    stripping.chat_template = THINKING_TEMPLATE.replace("{{ m.content | trim }}", f"{{{{ {kept} | trim }}}}")
    stripping.save_pretrained(folder)
    talks = [{"messages": 2 * chat(each, "<think>Hm.</think>MINE")["messages"]} for each in QUESTIONS[:2]]
    trainer = make_trainer(**RUN | {"model": str(folder), "train_dataset": BARE[2:] + talks, "max_steps": 12})
    own = [each.completion for each in taught(trainer) if each.number >= 10]
    assert len(own) == 3 * 4
    assert all(answer.endswith("MINE") for answer in own)


@pytest.mark.filterwarnings("ignore")
def test_a_prompt_that_was_taught_as_a_variation_judges_no_later_run(make_trainer):
    rows = [chat(question) for question in SUMS]
    first = make_trainer(**RUN | {"train_dataset": rows[::3], "max_steps": 15})
    asked = {each.question for each in taught(first)}
    assert asked & set(SUMS) - set(SUMS[::3])
    first.save_model()
    later = make_trainer(model=first.args.output_dir, train_dataset=rows, dataset_test_size=3)
    assert not asked & {row["messages"][0]["content"] for row in later.eval_dataset}


def test_a_resumed_run_is_not_its_own_ancestor_and_keeps_its_variations(make_trainer):
    first = make_trainer(**RUN, callbacks=[Stop(4)])
    first.train()
    resumed = make_trainer(**RUN)
    parts = resumed._run.parts
    resumed.train(resume_from_checkpoint=True)
    assert resumed._run.parts is parts
    assert resumed._run.files.record["lineage"] == first._run.files.record["lineage"]
    assert [run["is_made"] for run in first._run.files.record["lineage"]] == [True, False]


def test_a_variation_that_would_lose_its_start_is_not_used(make_trainer, monkeypatch):
    monkeypatch.setattr("gold.data.variation.PromptMixer.vary", lambda _, prompt, *__: prompt * 9)
    seen = taught(make_trainer(**RUN, max_length=100))
    assert {each.question for each in seen} == set(QUESTIONS)
