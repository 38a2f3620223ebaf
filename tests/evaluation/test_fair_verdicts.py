"""What a run's student is judged on is what it was taught, and what its card says is what happened."""

import json
from pathlib import Path

import pytest

import gold
from gold.cli import main
from gold.evaluation.options import JudgingOptions
from gold.evaluation.run import Judge
from gold.generation.base import Generations
from gold.generation.local import ModelGenerator
from support import chat, encode, tokenizer

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
QUESTIONS = [{"question": f"What is {number} and 1?"} for number in range(16)]
ANSWERED = [{"question": f"Fly {number}", "answer": f"Go {number}"} for number in range(16)]
REWARD = "def length(completions, **_):\n    return [len(str(each)) % 7 for each in completions]\n"


@pytest.fixture
def train(student, tmp_path, monkeypatch):
    """Runs the command on the files of `splits`, and returns its record."""
    monkeypatch.chdir(tmp_path)
    Path("data").mkdir()
    Path("rewards.py").write_text(REWARD)

    def run(*flags, **splits):
        for name, rows in splits.items():
            Path(f"data/{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
        usual = f"--model_name_or_path={student}", "--dataset_name=data", "--output_dir=run"
        assert main(["train", *usual, "--max_steps=2", "--max_completion_length=4", *flags]) == 0
        return json.loads(Path("run/gold_run.json").read_text())

    return run


def answer_always(monkeypatch, ids):
    monkeypatch.setattr(ModelGenerator, "generate", lambda _, prompts, __: Generations([ids] * len(prompts)))


def test_the_student_has_room_for_the_teachers_text_in_its_own_tokens(make_trainer, monkeypatch):
    text = "🦓" * 40
    answer_always(monkeypatch, [*encode("pieces", "a") * 3, tokenizer("pieces").eos_token_id])
    trainer = make_trainer(train_dataset=QUESTIONS, dataset_test_size=2, max_completion_length=None)
    answers = Judge._teachers_answers
    monkeypatch.setattr(
        Judge, "_teachers_answers", lambda *args: [each._replace(text=text) for each in answers(*args)]
    )
    assert Judge(trainer, JudgingOptions()).answer_limit == 2 * len(encode("bytes", text))


def test_a_test_split_with_no_answers_does_not_judge_a_student_of_the_datas(train, teacher):
    flags = f"--teacher_model_name_or_path={teacher}", "--vary_prompts=0"
    for more in ((), ("--resume_from_checkpoint",)):
        assert train(*flags, *more, train=ANSWERED, test=QUESTIONS)["held_out"]
        lines = map(json.loads, Path("run/gold_answers.jsonl").read_bytes().splitlines())
        assert {line["reference"][:2] for line in lines} == {"Go"}


def test_a_resumed_run_keeps_the_validation_split_that_judged_it(train, teacher):
    flags = f"--teacher_model_name_or_path={teacher}", "--vary_prompts=0"
    first = train(*flags, train=ANSWERED[:12], validation=ANSWERED[12:], test=QUESTIONS)
    assert train(*flags, "--resume_from_checkpoint")["evaluation_rows"] == first["evaluation_rows"]


@pytest.mark.parametrize("repeats", [1, 3])
def test_a_test_split_stays_where_no_prompt_can_be_spared(train, teacher, repeats):
    train(f"--teacher_model_name_or_path={teacher}", train=ANSWERED[:6] * repeats, test=QUESTIONS)
    assert len(Path("run/gold_answers.jsonl").read_bytes().splitlines()) == len(QUESTIONS)


def test_such_rows_pick_no_checkpoint(make_trainer):
    settings = {"uld_crossentropy_weight": None, "max_steps": 16, "save_strategy": None, "vary_prompts": 0}
    for held_out, picks in ((QUESTIONS, False), (ANSWERED[8:], True)):
        trainer = make_trainer(train_dataset=ANSWERED[:8], eval_dataset=held_out, **settings)
        assert trainer.args.load_best_model_at_end == picks


@pytest.mark.parametrize(
    ("text", "stops", "cause"),
    [
        ("", True, "has given no answer. Check its chat template"),
        ("<think>\nHm", False, "cut off in the teacher's reasoning.*Raise max_completion_length"),
    ],
)
def test_a_teacher_that_gives_no_answer_stops_the_run(make_trainer, monkeypatch, text, stops, cause):
    answer_always(monkeypatch, encode("pieces", text) + [tokenizer("pieces").eos_token_id] * stops)
    trainer = make_trainer(train_dataset=QUESTIONS, max_steps=9, max_completion_length=32)
    with pytest.raises(ValueError, match=cause):
        trainer.train()


def test_asking_for_unfinished_reasoning_does_not_excuse_a_silent_teacher(make_trainer, monkeypatch):
    answer_always(monkeypatch, [tokenizer("pieces").eos_token_id])
    with pytest.raises(ValueError, match="in 2 steps the teacher has given no answer"):
        make_trainer(train_dataset=QUESTIONS, reasoning="keep_unfinished").train()


@pytest.mark.parametrize("flags", [[], ["--distillation_weight=0"]])
def test_rewards_with_no_teacher_are_reported_as_that(train, capsys, flags):
    train("--reward_funcs=rewards.py:length", "--num_generations=2", *flags, train=QUESTIONS)
    header, *lines = capsys.readouterr().out.partition("\nheld-out ")[2].splitlines()
    assert header.split() == ["before", "after"]
    assert not any(line.startswith("exact") for line in lines)
    card = Path("run/README.md").read_text()
    assert ("Trained on the rewards of `length` alone" if flags else "rewarded by `length`") in card


def test_the_baseline_is_picked_by_the_reward_too(train, teacher):
    flags = f"--teacher_model_name_or_path={teacher}", "--reward_funcs=rewards.py:length"
    train(*flags, "--num_generations=2", "--baseline", "--max_steps=16", train=QUESTIONS)
    state = json.loads(max(Path("run/_baseline").glob("checkpoint-*/trainer_state.json")).read_text())
    assert state["best_metric"] == max(log.get("eval_reward", 0) for log in state["log_history"])


@pytest.mark.parametrize("instructions", [1, 2])
def test_instructions_are_not_taught_without_their_texts(make_trainer, instructions):
    rows = [{"Prompt": f"Do task {n % instructions}.", "Note": f"It rained on day {n}."} for n in range(12)]
    with pytest.raises(ValueError, match=r"no model reads the columns \['note'\]"):
        make_trainer(train_dataset=rows, dataset_test_size=0)
    make_trainer(train_dataset=rows, dataset_test_size=0, dataset_prompt_field="prompt")


@pytest.mark.parametrize("is_resumed", [False, True])
def test_a_trainers_report_compares_with_the_untrained_student(make_trainer, is_resumed):
    settings = {"dataset_test_size": 4, "eval_on_start": True, "eval_strategy": "steps", "eval_steps": 1}
    trainer = make_trainer(
        train_dataset=QUESTIONS, max_steps=2, save_strategy="steps", save_steps=1, **settings
    )
    trainer.train()
    if is_resumed:
        trainer.train(f"{trainer.args.output_dir}/checkpoint-1")
    before = trainer.write_report().comparison.results[0]
    assert (len(before.answers), len(before.bits)) == (4, 4)
    bits, size = map(sum, zip(*before.bits, strict=True))
    assert bits / size == pytest.approx(before.metrics["bits_per_byte"])


def test_models_that_are_compared_get_the_same_room(make_trainer, student, monkeypatch, tmp_path):
    def generate(_, prompts, config):
        rooms.add(config.max_new_tokens)
        return Generations([encode("bytes", "So.") for _ in prompts])

    make_trainer(train_dataset=ANSWERED[:8], max_completion_length=None).save_model()
    monkeypatch.setattr(ModelGenerator, "generate", generate)
    monkeypatch.setattr("gold.evaluation.models.speed_of", lambda *_: {})
    found = []
    for models in ([tmp_path / "run"], [student, tmp_path / "run"]):
        rooms = set()
        gold.evaluate(models, ANSWERED[8:])
        found.append(rooms)
    (alone,), (together,) = found
    assert alone < together


def test_bytes_that_are_no_character_stay_in_a_scored_answer(student, monkeypatch):
    own = tokenizer("bytes")
    half = own.convert_tokens_to_ids("Ã")
    answer_always(monkeypatch, [*encode("bytes", "So"), half, *encode("bytes", "."), own.eos_token_id])
    (result,) = gold.evaluate(student, [chat("Why?", "So.")]).comparison.results
    assert (result.answers[0].text, result.metrics["exact"]) == ("So\ufffd.", 0)
