"""A student whose template has an empty think block before each answer, as Qwen3's does."""

import numpy as np
import pytest
import torch
from families import family, marked, pair
from peft import LoraConfig

import gold
from gold import Aligner, GOLDCollator
from gold.data.collator import Padding
from gold.data.samples import with_sample
from gold.data.tokenize import TEACHER, ExampleTokenizer, TokenizedExample
from gold.generation.base import Generations
from gold.generation.local import ModelGenerator
from gold.loss.criterion import Criterion
from gold.loss.plan import Tokens
from gold.options.loss import LossOptions
from gold.rollout.answers import as_written
from gold.training.metrics import text_sizes
from support import chat, demo_rows, tiny_model, tokenizer

CALL = {
    "role": "assistant",
    "tool_calls": [{"type": "function", "function": {"name": "now", "arguments": {}}}],
}
ROWS = [
    chat("Is it?", "no"),
    chat("Why?", "<think>\nHm.\n</think>\n\nSo."),
    {"messages": [*chat("When?")["messages"], CALL]},
    {"messages": [*chat("One?", "Two.")["messages"], *chat("Three?", "Four.")["messages"]]},
    chat("How?", 'Use "</think>" to close.'),
    *demo_rows()[:6],
]
CHOSEN = {"teach_empty_reasoning": None}


def collator_for(aligner, is_taught=True, **options):
    collator = GOLDCollator(aligner, reasoning="keep", **options)
    if is_taught and aligner.student.must_write_empty_block:
        collator.pair_tokenizer.set_empty_reasoning_apart(is_taught=True)
    return collator


def collated(aligner, is_taught):
    return collator_for(aligner, is_taught)(ROWS)


@pytest.mark.parametrize("teacher", ["pieces", "llama3", "qwen3", "gemma3"])
@pytest.mark.parametrize("student", ["bytes", "qwen3"])
def test_the_block_is_dictated_and_all_else_is_paired_as_without_it(student, teacher):
    aligner = pair(student, teacher)
    batches = [collated(aligner, is_taught) for is_taught in (False, True)]
    read, taught = (Criterion(aligner, LossOptions.of(None)).plan(batch) for batch in batches)
    assert torch.equal(batches[0]["input_ids"], batches[1]["input_ids"])
    assert "⟦<think>" in marked(aligner, batches[1], 0)
    assert taught.forced[~np.isin(taught.student.positions, read.student.positions)].all()
    assert np.array_equal(read.groups[:, 2:], taught.groups[:, 2:])
    assert np.array_equal(*(plan.student.positions[plan.groups[:, 0]] for plan in (read, taught)))


@pytest.mark.parametrize("objective", ["prefix", "sft"])
def test_the_student_answers_the_prompt_that_its_template_writes(make_trainer, objective):
    settings = {"objective": objective, "uld_crossentropy_weight": float(objective == "sft"), "max_steps": 40}
    trainer = make_trainer(**CHOSEN, **settings, train_dataset=[chat("Is it?", "no")] * 2)
    trainer.train()
    own = trainer.processing_class
    prompt = own.apply_chat_template(
        chat("Is it?")["messages"], add_generation_prompt=True, return_tensors="pt"
    )
    ids = trainer.model.generate(**prompt, max_new_tokens=2, do_sample=False)[0, -2:]
    assert own.decode(ids) == "<think></think>"


def test_the_block_does_not_count_in_bits_per_byte(make_trainer):
    trainers = (
        make_trainer(teach_empty_reasoning=each, eval_dataset=demo_rows()[8:12]) for each in (False, True)
    )
    read, taught = (trainer.evaluate()["eval_bits_per_byte"] for trainer in trainers)
    assert taught == pytest.approx(read)


def test_the_block_is_known_however_its_line_breaks_are_split():
    aligner = Aligner(family("qwen3", "pythia"), tokenizer("pieces"))
    tokens = Tokens.from_labels(collated(aligner, True)["labels"][:1])
    _, sizes = text_sizes(aligner.student, tokens, np.array([True]))
    assert sizes.sum() == len("no")


def test_it_is_chosen_only_where_it_can_be_taught(make_trainer, student, teacher):
    def is_chosen(**settings):
        return make_trainer(**CHOSEN, **settings).args.teach_empty_reasoning

    assert is_chosen(peft_config=LoraConfig(task_type="CAUSAL_LM"), lmbda=0.5)
    assert not is_chosen(defaults="trl")
    assert not is_chosen(lmbda=1.0)
    assert not is_chosen(model=teacher, teacher_model=student)
    with pytest.raises(ValueError, match="needs a student whose template"):
        make_trainer(teach_empty_reasoning=True, model=teacher, teacher_model=student)


BLOCK = "<think>\n\n</think>\n\n"


@pytest.mark.parametrize("teacher", ["pieces", "llama3", "qwen2_5"])
def test_a_teacher_with_no_form_for_reasoning_never_reads_the_block(teacher):
    aligner = pair("qwen3", teacher)
    collator = collator_for(aligner)
    plain = collator([chat("Is it?", "no")])
    sample = plain["labels"][0][plain["labels"][0] >= 0]
    assert aligner.student.tokenizer.decode(sample).startswith(BLOCK)
    for batch in (collator.with_completions(plain, [sample]), collator([chat("Is it?", f"{BLOCK}no")])):
        assert torch.equal(batch["labels"], plain["labels"])
        assert torch.equal(batch["teacher_input_ids"], plain["teacher_input_ids"])


@pytest.mark.parametrize("second", ["pieces", "qwen3"])
def test_a_second_teacher_reads_the_first_ones_answer_as_it_would_the_datas(second):
    collators = [collator_for(pair("qwen3", teacher)) for teacher in ("llama3", second)]
    writing, reading = pairs = [collator.pair_tokenizer for collator in collators]
    example = writing.read(chat("Is it?"))
    row = TokenizedExample(example, [0.5, 0.5], [each.tokenize(example) for each in pairs])
    ((prompt, ids),) = writing.tokenize(writing.read(chat("Is it?", "no"))).teacher.turns
    finished = with_sample(writing.encoders[1], example, prompt, ids, teacher=0)
    told = Padding(reading).pad(ExampleTokenizer(pairs).tokenize_sample(row, finished).pairs[1:])
    expected = collators[1]([chat("Is it?", "no")])
    for key in ("input_ids", "labels", "teacher_input_ids", "teacher_labels"):
        assert torch.equal(told[key], expected[key])


@pytest.mark.parametrize(("written", "given"), [(f"{BLOCK}no", "no"), ("<think>\nHm.\n</think>\n\nno", None)])
def test_the_users_functions_get_an_answer_without_the_block(written, given):
    tokenizer = collator_for(pair("qwen3", "llama3")).pair_tokenizer
    encoder, example = tokenizer.encoders[0], tokenizer.read(chat("Is it?"))
    ids = encoder.markup.piecewise(written) + encoder.stop(True)
    finished = with_sample(encoder, example, encoder.encode(example).prompt, ids)
    assert as_written(encoder, finished) == finished.sample.text == (given or written)


def test_a_long_prompt_leaves_room_for_the_answer_after_the_block():
    aligner = pair("qwen3", "llama3")
    for words in range(1, 40):
        batch = collator_for(aligner, max_length=48, max_completion_length=4)([chat("word " * words, "no")])
        assert f"⟦{BLOCK}no" in marked(aligner, batch, 0)


@pytest.mark.parametrize(("defaults", "given"), [(None, "no"), ("trl", "<think></think>no")])
def test_rewards_get_no_block_in_a_run_that_only_samples(make_trainer, monkeypatch, defaults, given):
    own, seen = tokenizer("bytes"), set()
    ids = own("<think></think>no", add_special_tokens=False)["input_ids"]

    def generate(_, prompts, config):
        return Generations([[*ids, config.eos_token_id[0]] for _ in prompts])

    def reward(completions, **_):
        seen.update(turns[-1]["content"] for turns in completions)
        return list(range(len(completions)))

    monkeypatch.setattr(ModelGenerator, "generate", generate)
    make_trainer(**CHOSEN, defaults=defaults, lmbda=1.0, num_generations=2, reward_funcs=reward).train()
    assert seen == {given}


@pytest.mark.parametrize("teacher", ["pieces", "llama3", "deepseek_r1_distill"])
@pytest.mark.parametrize("student", ["deepseek_r1_distill", "qwen3_thinking_2507"])
def test_a_block_that_the_prompt_opens_is_closed_before_a_plain_answer(student, teacher):
    aligner = pair(student, teacher)
    batch = collator_for(aligner)(ROWS[:1])
    served = family(student).apply_chat_template(chat("Is it?")["messages"], add_generation_prompt=True)
    assert batch["input_ids"][batch["labels"] == -100].tolist() == served["input_ids"]
    assert "⟦</think>\n\nno" in marked(aligner, batch, 0)
    plan = Criterion(aligner, LossOptions.of(None)).plan(batch)
    assert aligner.student.markup.decode(plan.student.ids[plan.forced].tolist()).startswith("</think>")
    assert plan.taught_tokens.sum() == len(plan.student.ids)


@pytest.fixture
def r1(tmp_path):
    own = family("deepseek_r1_distill")
    model = tiny_model("bytes")
    model.resize_token_embeddings(len(own), mean_resizing=False)
    model.save_pretrained(tmp_path / "r1")
    own.save_pretrained(tmp_path / "r1")
    return str(tmp_path / "r1")


@pytest.mark.parametrize("is_taught", [True, False])
def test_gold_eval_reads_an_open_block_as_the_run_did_for_every_model(make_trainer, r1, tmp_path, is_taught):
    trainer = make_trainer(model=r1, train_dataset=demo_rows()[:4], teach_empty_reasoning=is_taught)
    before = trainer.evaluate(ROWS[:1])["eval_bits_per_byte"]
    trainer.train()
    trainer.save_model()
    models = gold.evaluate([r1, tmp_path / "run"], ROWS[:1], max_completion_length=2).as_json()["models"]
    after = trainer.evaluate(ROWS[:1])["eval_bits_per_byte"]
    assert [each["bits_per_byte"] for each in models] == pytest.approx([before, after], rel=1e-4)


def test_every_turn_is_taught_after_the_block_that_its_prompt_opens(make_trainer, r1):
    trainer = make_trainer(**CHOSEN, model=r1, train_dataset=ROWS[3:4])
    batch = next(iter(trainer.get_train_dataloader()))
    taught = {
        trainer.processing_class.decode(row[row != -100], skip_special_tokens=True) for row in batch["labels"]
    }
    assert taught == {"</think>\n\nTwo.", "</think>\n\nFour."}


@pytest.mark.parametrize(
    ("name", "block"), [("deepseek_r1_distill", "\n</think>\n\n"), ("glm4moe", "\n<think></think>\n")]
)
def test_a_line_break_before_the_block_reaches_no_reward(name, block):
    encoder = collator_for(pair(name, "llama3")).pair_tokenizer.encoders[0]
    assert encoder.without_empty_block(f"{block}yes") == "yes"


def test_another_student_does_not_change_how_a_model_is_read(make_trainer, r1, tmp_path):
    def bits(*names):
        report = gold.evaluate([folders[name] for name in names], ROWS[:1], max_completion_length=2)
        return report.as_json()["models"][0]["bits_per_byte"]

    folders = {name: tmp_path / name for name in ("r1", "taught", "untaught", "plain")}
    make_trainer(model=r1, teach_empty_reasoning=True, output_dir=str(folders["taught"])).save_model()
    make_trainer(model=r1, output_dir=str(folders["untaught"])).save_model()
    make_trainer(output_dir=str(folders["plain"])).save_model()
    for name, other in (("taught", "plain"), ("r1", "plain"), ("untaught", "taught")):
        assert bits(name, other) == pytest.approx(bits(name))


@pytest.mark.parametrize("student", ["llama3", "pieces"])
@pytest.mark.parametrize("thought", ["", "Hm."])
def test_a_teachers_empty_block_is_not_taught_to_a_plain_student(student, thought):
    aligner = pair(student, "qwen3")
    tokenizer, own = collator_for(aligner).pair_tokenizer, aligner.teacher.tokenizer
    text = f"<think>\n{thought}\n</think>\n\nIt is so."
    ids = [*own(text, add_special_tokens=False)["input_ids"], *aligner.teacher.stop_ids[:1]]
    written = tokenizer.append_sampled_ids(tokenizer.tokenize(tokenizer.read(chat("Is it?"))), ids, TEACHER)
    taught = aligner.student.tokenizer.decode(written.student.turns[0].completion, skip_special_tokens=True)
    assert taught.strip() == (text if thought else "It is so.")
    assert written.teacher.ids == written.teacher.prompt + ids
    assert ("think>" in own.decode(written.teacher.turns[0].completion)) == bool(thought)
    plan = Criterion(aligner, LossOptions.of(None)).plan(Padding(tokenizer).pad([written]))
    assert plan.taught_tokens.all()
