"""`gold.evaluate`, with models in this process and behind servers, and a trainer's own report."""

import json
import re
import time
from pathlib import Path

import httpx
import pytest
from datasets import ClassLabel, Dataset, Features, Value
from peft import LoraConfig

import gold
from gold.cli import main
from gold.evaluation.pairwise import _choice
from gold.generation.base import Generations
from gold.generation.local import ModelGenerator
from support import HUB, chat, save_model, tiny_model, tokenizer

pytestmark = pytest.mark.slow
ROWS = [chat(f"What is {number} and 1?", str(number + 1)) for number in range(12)]
SHORT = {"max_completion_length": 4}


def replying(served, answer):
    """Has the server give `answer(the last turn's text)`. Returns the texts that it was asked."""
    served.card |= {"owned_by": "someone"}
    asked = []

    def fault(path, body):
        if "messages" not in (body or {}):
            return None
        asked.append(body["messages"])
        reply = answer(body["messages"][-1]["content"])
        is_error = isinstance(reply, tuple)
        return (
            reply
            if is_error
            else (200, {"choices": [{"message": {"content": reply}, "finish_reason": "stop"}]})
        )

    served.fault = fault
    return asked


def adding(question):
    return str(sum(map(int, re.findall(r"\d+", question))))


def test_python_gets_what_the_command_prints(student, teacher, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    report = gold.evaluate(student, Dataset.from_list(ROWS), teacher, **SHORT)
    assert not list(tmp_path.iterdir())
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    flags = (
        f"--model={student}",
        f"--teacher={teacher}",
        "--dataset_name=rows.jsonl",
        "--max_completion_length=4",
    )
    capsys.readouterr()
    assert main(["eval", *flags, "--json"]) == 0
    printed, own = json.loads(capsys.readouterr().out), report.as_json()
    for model, weights in zip(own["models"], (tiny_model("bytes"), tiny_model("pieces")), strict=True):
        assert model["costs"].pop("tokens_per_second") > 0
        size = sum(weight.numel() for weight in weights.parameters()) / 1e6
        assert model["costs"] == {"million_parameters": size, "megabytes": 4 * size}
        low, high = model["intervals"]["bits_per_byte"]
        assert low < model["bits_per_byte"] < high
    for model in printed["models"]:
        del model["costs"]["tokens_per_second"]
    assert printed == own
    assert str(report).startswith("held-out ")
    assert "seed" in str(report)


def test_a_model_in_memory_is_refused():
    with pytest.raises(TypeError, match="Save one that is in memory"):
        gold.evaluate(tiny_model("bytes"), ROWS)


def test_a_stopped_evaluation_goes_on_from_its_answers(student, teacher, tmp_path, monkeypatch):
    usual, batches = ModelGenerator.generate, []

    def generate(generator, prompts, config):
        if config.eos_token_id:
            batches.append(len(prompts))
        if len(batches) == 5:
            raise KeyboardInterrupt
        return usual(generator, prompts, config)

    whole = gold.evaluate([student, teacher], ROWS, batch_size=4, **SHORT)
    monkeypatch.setattr(ModelGenerator, "generate", generate)
    with pytest.raises(KeyboardInterrupt):
        gold.evaluate([student, teacher], ROWS, output_dir=tmp_path, batch_size=4, **SHORT)
    batches.clear()
    resumed = gold.evaluate([student, teacher], ROWS, output_dir=tmp_path, batch_size=4, **SHORT)
    assert batches == [4, 4]
    assert list(resumed.comparison.answer_lines()) == list(whole.comparison.answer_lines())
    assert sorted(path.name for path in tmp_path.iterdir()) == ["gold_eval.html", "gold_eval.jsonl"]


def test_a_served_model_is_judged_and_is_paid_once(student, served, tmp_path):
    outage = {"What is 9 and 1?": (400, "try later")}
    asked = replying(served, lambda text: outage.get(text) or adding(text))
    with pytest.raises(ConnectionError, match="gave no answer to the prompt 'What is 9"):
        gold.evaluate([student, served.url], ROWS, output_dir=tmp_path, **SHORT)
    outage.clear()
    asked.clear()
    _, model = gold.evaluate([student, served.url], ROWS, output_dir=tmp_path, **SHORT).as_json()["models"]
    assert model["exact"] == 1
    assert [turns for turns in asked if "and 1?" in str(turns)] == [ROWS[9]["messages"][:1]]


def test_a_served_teacher_reads_its_context_and_gives_the_references(student, served):
    asked = replying(served, adding)
    bare = [{"prompt": row["messages"][0]["content"]} for row in ROWS]
    report = gold.evaluate(student, bare, served.url, teacher_system_prompt="Be exact.", **SHORT)
    assert report.comparison.references == [row["messages"][1]["content"] for row in ROWS]
    assert asked[-1][0] == {"role": "system", "content": "Be exact."}
    assert report.as_json()["differences"] == []


def longer_wins(question):
    answers = re.search(r"(?s)\[Answer 1]\n(.*)\n\n\[Answer 2]\n(.*)\n\nWhich", question)
    return "1" if answers and len(answers[1]) > len(answers[2]) else "2"


@pytest.mark.parametrize(
    ("judge", "words"), [(lambda _: "1", "chose by place"), (lambda _: "Hmm.", "the judge is left out")]
)
def test_a_judge_that_tells_nothing_decides_nothing(student, teacher, served, judge, words):
    replying(served, judge)
    report = gold.evaluate([student, teacher], ROWS, judge=served.url, **SHORT)
    assert words in str(report)
    assert all(each["value"] == 0 for each in report.as_json()["differences"] if each["score"] == "judge")


def test_a_judge_is_asked_in_both_orders(student, teacher, served):
    asked = replying(served, longer_wins)
    report = gold.evaluate([student, teacher], ROWS, judge=served.url, **SHORT)
    first, second = (
        [len(each.text.strip()) for each in model.answers] for model in report.comparison.results
    )
    lead = sum((own > other) - (own < other) for other, own in zip(first, second, strict=True)) / len(ROWS)
    assert lead != 0
    assert report.as_json()["differences"][-1]["value"] == pytest.approx(lead)
    assert sum("[Answer 1]" in str(turns) for turns in asked) == 2 * len(ROWS)
    assert "By the judge" in str(report)


@pytest.mark.parametrize(
    ("reply", "choice"),
    [
        ("1", 1),
        ("**2**.", 0),
        ("Answer 2 is better than answer 1", 0),
        ("I prefer 1", 1),
        ("Answer 1 is incorrect, so the other one is better.", None),
        *(
            (reply, 0)
            for reply in ("2. It is right", "2, as it is right", r"$\boxed{2}$", "The answer is 2.")
        ),
        ("1. Correctness: Answer 2 is better.", 0),
        *((reply, 0) for reply in (r"It is $\boxed{\text{Answer 2}}$.", "The best answer is 2")),
        *((reply, None) for reply in (r"The share is $\boxed{1/2}$.", "The answer is 2.5")),
        ("Answer 1, while concise, is wrong.", None),
        ("1\n\nFive minus three is two.\nThe answer is 2.", 1),
        ("Neither is perfect, but Answer 2 is better, as Answer 1 does not say why.", 0),
        ("I don't think Answer 1 is better.", None),
        ("I do not think 1 is better. I prefer 2", 0),
        ("Of 1 and 2, none", None),
        ("Answer 1 is better written, but its sum is wrong. Answer 2 is correct.\n\n**2**", 0),
        ("Answer 1 is better written, but its sum is wrong.", None),
        ("**Answer 1**\nIt is wrong.\n\n**Answer 2**\nIt is right.\n\nAnswer 2 is better.", 0),
        ("Answer 1 is better in style. Answer 2 is better in substance.", None),
        ("2\n\nReasons:\n1. It is correct.\n2. It is concise.", 0),
        ("1\n\nAnswer 1 is correct and concise.\n\nAnswer 2", 1),
        ("Answer 2 is better suited to the request.", 0),
        ("Let me compare them.\n\n**Answer 1:**", None),
        ("Both add up.\nFinal answer: [[1]]", 1),
        *(
            (f"Answer 2 is {how}", 0)
            for how in ("the better response.", "better for this", "better and shorter")
        ),
        *((f"Answer 2 is better.\n\nScores:\n{bullet} Answer 1", 0) for bullet in "-*•"),
        *((f"One miscounts.\n{last}", 0) for last in ("-> 2", "--> Answer 2", "Verdict:\n- Answer 2")),
        ("Answer 1 is better in style, but its sum is wrong. Answer 2 is correct.", None),
        ("Answer 1 is better at explaining, but only Answer 2 is right.", None),
        ("Answer 1 is better in tone. However, Answer 2 is better overall.", 0),
        ("Answer 1 is better at formatting. I prefer Answer 2.", 0),
        ("Answer 2 is better in terms of accuracy and completeness.", 0),
        ("1.\nIt miscounts.\n\n2.\nIt is right.\n\nVerdict: 2", 0),
        ("**1**\nWrong sum.\n**2**\nRight sum.\n\nAnswer 2 is better.", 0),
        ("1\n\nWait, that sum is wrong.\n\nFinal answer: 2", 0),
        ("Answer 1 is better organized, but only Answer 2 is correct.", None),
        ("Answer 1 is better structured, but wrong. Answer 2 is better.", 0),
        *((f"One miscounts.\n{last}", 0) for last in ('Answer: "2"', "`2`", "Verdict: (2)", "$2$", "→ 2")),
    ],
)
def test_a_judges_reply_is_read(reply, choice):
    assert _choice(reply) == pytest.approx(float("nan") if choice is None else choice, nan_ok=True)


def test_the_last_line_of_a_cut_off_reply_is_no_verdict():
    assert _choice("Answer 2 is better, for these reasons:\n\n1.", is_whole=False) == 0


def test_a_real_chat_model_can_be_the_judge(student, teacher):
    report = gold.evaluate([student, teacher], ROWS[:2], judge=HUB["smollm2"], **SHORT)
    assert "judge" in str(report)


@pytest.mark.parametrize("more", [{}, {"peft_config": LoraConfig()}], ids=["plain", "adapter"])
def test_a_trainer_writes_the_report_and_puts_the_table_on_the_card(make_trainer, student, tmp_path, more):
    trainer = make_trainer(train_dataset=ROWS[:8], eval_dataset=ROWS[8:], **SHORT, **more)
    trainer.train()
    trainer.save_model()
    card = tmp_path / "run/README.md"
    trainer.write_report()
    card.write_text(card.read_text() + "\nMine.\n")
    before, after, _ = trainer.write_report(scorers=["exact"]).as_json()["models"]
    alone = gold.evaluate([student, tmp_path / "run"], ROWS[8:], scorers=["exact"], **SHORT).as_json()[
        "models"
    ]
    for own, other in zip((before, after), alone, strict=True):
        assert own["intervals"]["bits_per_byte"] == pytest.approx(
            other["intervals"]["bits_per_byte"], rel=1e-3
        )
    assert (card.read_text().count("| held-out |"), "token_f1" in card.read_text()) == (1, False)
    assert card.read_text().endswith("\nMine.\n")
    assert 'id="verdict"' in (tmp_path / "run/gold_report.html").read_text()


def test_it_judges_the_student_in_memory_and_not_an_earlier_one_in_its_folder(make_trainer, tmp_path):
    save_model(tmp_path / "run", "bytes", seed=5)
    model = {"model": tiny_model("bytes"), "processing_class": tokenizer("bytes")}
    trainer = make_trainer(train_dataset=ROWS[:8], eval_dataset=ROWS[8:], **model, **SHORT)
    trainer.train()
    after = trainer.write_report().as_json()["models"][1]
    assert after["bits_per_byte"] == pytest.approx(trainer.evaluate()["eval_bits_per_byte"])


@pytest.mark.parametrize("refusal", ["", (400, {"error": {"code": "content_filter", "param": "prompt"}})])
def test_a_served_models_refusal_is_no_reference_and_its_empty_answer_is_wrong(student, served, refusal):
    replying(served, lambda text: refusal if "is 1" in text else adding(text))
    bare = [{"messages": row["messages"][:1]} for row in ROWS]
    report = gold.evaluate(student, bare, served.url, **SHORT)
    assert report.comparison.references.count(None) == 3
    assert "refused 3 of them, or gave an empty answer" in str(report)
    assert gold.evaluate(served.url, ROWS).as_json()["exact"] == 9 / 12


def test_bits_per_byte_and_the_judge_are_broken_down_too(student, teacher, served):
    texts = [{"text": f"Story {number}. It went on.", "kind": number % 2} for number in range(6)]
    groups = gold.evaluate(student, texts, group_by="kind").as_json()["groups"]
    assert groups[1]["value"] == pytest.approx(gold.evaluate(student, texts[1::2]).as_json()["bits_per_byte"])
    with pytest.raises(ValueError, match="no prompt to answer"):
        gold.evaluate(student, texts, scorers=["accuracy"])
    replying(served, longer_wins)
    rows = [row | {"kind": number % 2} for number, row in enumerate(ROWS)]
    assert "judge by kind" in str(
        gold.evaluate([student, teacher], rows, judge=served.url, group_by="kind", **SHORT)
    )


def test_copies_of_one_row_make_nothing_clear(student, teacher):
    differences = gold.evaluate([student, teacher], ROWS[:1] * 20, **SHORT).as_json()["differences"]
    assert [each["is_clear"] for each in differences] == [False] * 3


def test_class_labels_go_by_their_names_and_a_scorer_may_be_a_function(student):
    features = Features({"question": Value("string"), "answer": ClassLabel(names=["no", "yes"])})
    rows = Dataset.from_list([{"question": f"Is {n} odd?", "answer": n % 2} for n in range(4)], features)

    def is_yes(completions, rows):
        return [row["reference"] == "yes" for row in rows]

    found = gold.evaluate(student, rows, scorers=[is_yes, "exact"], group_by="answer", **SHORT).as_json()
    assert {each["group"]: each["value"] for each in found["groups"] if each["score"] == "is_yes"} == {
        "no": 0,
        "yes": 1,
    }


def test_a_server_that_takes_no_temperature_is_sampled_from(served):
    replying(served, adding)
    usual = served.fault
    served.fault = lambda path, body: (
        (400, "no temperature") if "temperature" in (body or {}) else usual(path, body)
    )
    report = gold.evaluate(served.url, ROWS)
    assert (report.as_json()["exact"], "replies are samples" in str(report)) == (1, True)


def test_the_untrained_student_is_loaded_as_the_run_loaded_it(make_trainer):
    run = {"learning_rate": 1e-12, "model_init_kwargs": {"rms_norm_eps": 0.5}}
    trainer = make_trainer(train_dataset=ROWS[:8], eval_dataset=ROWS[8:], **run, **SHORT)
    trainer.train()
    before, after, _ = trainer.write_report().as_json()["models"]
    assert before["bits_per_byte"] == pytest.approx(after["bits_per_byte"])


def test_a_test_split_is_known_again_beside_more_training_rows_than_are_recorded(
    make_trainer, tmp_path, monkeypatch
):
    monkeypatch.setattr("gold.data.lineage.MOST_RECORDED_ROWS", 6)
    trainer = make_trainer(train_dataset=ROWS[:9], eval_dataset=ROWS[9:])
    trainer.train()
    trainer.save_model()
    with pytest.warns(UserWarning, match="only the 3 rows that were held out"):
        assert gold.evaluate(tmp_path / "run", ROWS, **SHORT).comparison.references == ["10", "11", "12"]


def test_other_rows_get_no_numbers_of_the_runs_own(make_trainer):
    run = {"learning_rate": 1e-12, "eval_on_start": True, "eval_strategy": "steps"}
    trainer = make_trainer(train_dataset=ROWS[:8], eval_dataset=ROWS[8:], **run, **SHORT)
    trainer.train()
    trainer.eval_dataset = [chat("Name a lake.", "Ohrid, of course."), chat("Why?", "Because.")]
    before, after, _ = trainer.write_report().as_json()["models"]
    assert before["bits_per_byte"] == pytest.approx(after["bits_per_byte"])
    assert "loss" not in before


def test_a_runs_rewards_are_its_main_score(make_trainer):
    def total(completion_ids, **_):
        return list(map(sum, completion_ids))

    run = {"reward_funcs": total, "lmbda": 1.0, "num_generations": 2}
    trainer = make_trainer(train_dataset=ROWS[:8], eval_dataset=ROWS[8:], **run, **SHORT)
    trainer.train()
    report = trainer.write_report()
    for model in report.comparison.results:
        assert model.scores["reward"] == [sum(answer.ids) for answer in model.answers]
    assert 'By reward, "after"' in str(report)


def test_an_environments_rows_differ_though_they_have_one_prompt(make_trainer, recwarn):
    class Game:
        def reset(self, seed, **_):
            return f" Seed {seed}."

        def get_reward(self):
            return 1.0

    rows = [chat("Play.") | {"seed": seed} for seed in range(12)]
    run = {"environment_factory": Game, "lmbda": 1.0, "num_generations": 2}
    trainer = make_trainer(train_dataset=rows[:4], eval_dataset=rows[3:], **run, **SHORT)
    trainer.train()
    found = trainer.write_report().as_json()
    assert "1 of the 9 rows of eval_dataset" in str([str(each.message) for each in recwarn])
    assert (found["rows"], found["models"][1]["intervals"]["reward"][0] > 0.6) == (8, True)
    folder = Path(trainer.args.output_dir)
    lines = map(json.loads, (folder / "gold_answers.jsonl").read_text().splitlines())
    asked = [line["answers"]["after"]["question"] for line in lines]
    assert asked == [f"Play. Seed {seed}." for seed in range(4, 12)]
    assert asked[-1] in (folder / "gold_report.html").read_text()


def test_a_scorer_never_gets_another_reference_than_the_datas_column(student, teacher):
    def is_long(completions, rows):
        return [len(row["reference"]) > 3 for row in rows]

    rows = [{"prompt": "Why?", "reference": "Because."}]
    with pytest.raises(ValueError, match="--answer_column reference"):
        gold.evaluate(student, rows, teacher, scorers=is_long, **SHORT)
    assert (
        gold.evaluate(student, rows, scorers=is_long, answer_column="reference", **SHORT).as_json()["is_long"]
        == 1
    )


def test_a_users_scorer_may_be_called_exact_match(student, teacher):
    def exact_match(completions, rows):
        return [0.5] * len(rows)

    rows = [{"question": "Why?", "answer": "Because."}]
    report = gold.evaluate([student, teacher], rows, scorers=[exact_match], **SHORT)
    assert report.comparison.main_score == "exact_match"
    with pytest.raises(TypeError, match="scorers is a list"):
        gold.evaluate(student, rows, scorers={"exact": exact_match})


def test_kept_answers_are_not_those_of_another_model_at_the_address(served, tmp_path):
    def failing(completions, rows):
        raise KeyError

    replying(served, lambda _: "Wrong.")
    with pytest.raises(ValueError, match="the scorer failing"):
        gold.evaluate(served.url, ROWS, scorers=[failing], output_dir=tmp_path)
    replying(served, adding)
    (model,) = httpx.get(f"{served.url}/v1/models").json()["data"]
    answering, other = served.fault, {"data": [model | {"root": "another"}]}
    served.fault = lambda path, body: (200, other) if path == "/v1/models" else answering(path, body)
    assert gold.evaluate(served.url, ROWS, output_dir=tmp_path).as_json()["exact"] == 1


def test_the_baseline_is_picked_by_a_scorer_whose_name_begins_with_eval(student, teacher, tmp_path, capsys):
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    (tmp_path / "own.py").write_text("def eval_sql(completions, rows):\n    return [0.5] * len(rows)")
    flags = [f"--model_name_or_path={student}", f"--teacher_model_name_or_path={teacher}", "--max_steps=2"]
    flags += [
        f"--dataset_name={tmp_path}/rows.jsonl",
        f"--output_dir={tmp_path}/run",
        "--dataset_test_size=2",
    ]
    flags += [f"--scorers={tmp_path}/own.py:eval_sql", "--max_completion_length=4", "--baseline"]
    assert main(["train", *flags]) == 0
    assert re.search(r"eval_sql( +0\.500){3}", capsys.readouterr().out)


def with_reasoning(content):
    message = {"content": content, "reasoning_content": "Hm."}
    return 200, {"choices": [{"message": message, "finish_reason": "stop"}]}


@pytest.mark.parametrize(
    "failure",
    [
        with_reasoning(None),
        (400, {"error": {"message": "Content Exists Risk"}}),
        (403, {"error": {"message": "This model requires moderation. Your input was flagged"}}),
    ],
)
def test_one_prompt_that_a_model_never_answers_counts_as_wrong(served, failure):
    replying(served, lambda text: failure if "is 9" in text else adding(text))
    assert gold.evaluate(served.url, ROWS).as_json()["exact"] == 11 / 12


def test_a_server_that_takes_all_for_reasoning_is_not_scored(served):
    asked = replying(served, lambda _: with_reasoning(None))
    with pytest.raises(ConnectionError, match="Check its reasoning parser"):
        gold.evaluate(served.url, ROWS, batch_size=4)
    assert sum("and 1?" in str(turns) for turns in asked) == 4


@pytest.mark.parametrize(("limit", "asked_again"), [(200, 1), (2, 12)])
def test_answers_from_before_a_stop_serve_only_a_limit_that_they_fit(served, tmp_path, limit, asked_again):
    replying(served, lambda text: (400, "try later") if "is 11" in text else adding(text))
    with pytest.raises(ConnectionError):
        gold.evaluate(served.url, ROWS, output_dir=tmp_path, max_completion_length=100)
    asked = replying(served, adding)
    with pytest.warns(UserWarning, match="are used again"):
        gold.evaluate(served.url, ROWS, output_dir=tmp_path, max_completion_length=limit)
    assert sum("and 1?" in str(turns) for turns in asked) == asked_again


def test_an_answer_begins_after_the_blank_line_that_ends_its_reasoning(served):
    replying(served, lambda _: with_reasoning("\n\nSeven."))
    (result,) = gold.evaluate(served.url, ROWS[:1]).comparison.results
    assert (result.answers[0].reasoning, result.answers[0].text) == ("Hm.", "Seven.")


def test_another_model_is_not_scored_in_place_of_the_one_that_is_named(served):
    with pytest.raises(ValueError, match="does not run 'my-student'"):
        gold.evaluate(f"{served.url}#my-student", ROWS)


def test_a_slow_server_gets_the_time_that_it_is_given(served):
    replying(served, lambda text: time.sleep("is 0" in text) or adding(text))
    with pytest.raises(ConnectionError, match=r"server_timeout=0\.5"):
        gold.evaluate(served.url, ROWS[:1], server_timeout=0.5)
    assert gold.evaluate(served.url, ROWS[:1]).as_json()["exact"] == 1


def test_a_judge_is_shown_the_tools(student, teacher, served):
    asked, tool = replying(served, longer_wins), {"name": "add_up", "parameters": {"type": "object"}}
    gold.evaluate([student, teacher], [row | {"tools": [tool]} for row in ROWS], judge=served.url, **SHORT)
    assert "add_up" in asked[-1][0]["content"]


def test_a_judge_is_shown_the_whole_conversation(student, teacher, served):
    call = {"type": "function", "function": {"name": "weather", "arguments": {"city": "Ohrid"}}}
    turns = [
        {"role": "system", "content": "Use French."},
        *chat("A", "B")["messages"] * 10,
        {"role": "user", "content": "And now?"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "21"},
        {"role": "assistant", "content": "Beau."},
    ]
    asked = replying(served, longer_wins)
    gold.evaluate([student, teacher], [{"messages": turns}], judge=served.url, **SHORT)
    assert all(text in asked[-1][0]["content"] for text in ("Use French.", "weather", "Ohrid"))


def test_a_judge_leaves_out_the_rows_that_the_teacher_did_not_answer(student, served):
    def reply(question):
        if "[Answer 1]" in question:
            return "1" if "[Answer 1]\nGood" in question else "2"
        return "Good" if question == ROWS[0]["messages"][0]["content"] else ""

    asked = replying(served, reply)
    report = gold.evaluate(student, ROWS, served.url, judge=served.url, **SHORT)
    assert report.as_json()["differences"][-1]["value"] == -1
    assert sum("[Answer 1]" in str(turns) for turns in asked) == 2
    assert f"leaves out {len(ROWS) - 1} rows" in " ".join(report.comparison.caveats)


def test_a_judge_decides_nothing_that_it_could_not_read(student, teacher, tmp_path, monkeypatch):
    judge = save_model(tmp_path / "judge", "bytes", max_position_embeddings=1024)
    monkeypatch.setattr("gold.evaluation.pairwise._choice", lambda *_: 1.0)
    comparison = gold.evaluate(
        [student, teacher], [chat("Why? " * 400, "So.")], judge=judge, **SHORT
    ).comparison
    assert not comparison.preferences
    assert "too long for it to read" in " ".join(comparison.caveats)


def test_a_judge_gets_the_batch_size_and_its_earlier_replies_are_named(student, teacher, served, tmp_path):
    asked = replying(served, lambda question: (402, "no credit") if "[Answer" in question else "Hi")
    options = {"judge": served.url, "batch_size": 1, "output_dir": tmp_path, **SHORT}
    with pytest.raises(Exception, match="no credit"):
        gold.evaluate([student, teacher], ROWS, **options)
    assert sum("[Answer 1]" in str(turns) for turns in asked) == 1
    replying(served, longer_wins)
    with pytest.warns(UserWarning, match="before an earlier stop"):
        gold.evaluate([student, teacher], ROWS, **options)


def test_the_page_has_the_answer_after_long_reasoning(student, teacher, tmp_path, monkeypatch):
    own = tokenizer("bytes")
    ids = own.encode(f"<think>{'Hm. ' * 150}</think>It is 4242.", add_special_tokens=False)
    monkeypatch.setattr(
        ModelGenerator,
        "generate",
        lambda _, prompts, __: Generations([[*ids, own.eos_token_id]] * len(prompts)),
    )
    other = save_model(tmp_path / "other", "bytes", seed=1)
    gold.evaluate(student, ROWS[:1], other, max_completion_length=700, output_dir=tmp_path / "eval")
    assert (tmp_path / "eval/gold_eval.html").read_text().count("It is 4242.") == 2


def test_a_prompt_is_read_as_far_as_a_model_can_and_else_said_to_be_cut(tmp_path, monkeypatch):
    models = [
        save_model(tmp_path / name, "bytes", max_position_embeddings=positions)
        for name, positions in (("short", 2048), ("long", 2**17))
    ]
    lengths = []

    def generate(self, prompts, config):
        lengths.append(len(prompts[0]))
        return Generations([[40]] * len(prompts))

    monkeypatch.setattr(ModelGenerator, "generate", generate)
    rows = [{"question": "🦓" * 9000, "label": "yes"}]
    report = gold.evaluate(models, rows, answer_column="label", output_dir=tmp_path / "out", **SHORT)
    assert lengths[0] < 2048
    assert lengths[-1] > 32_768
    assert 'For "short", 1 of these prompts were too long' in str(report)
    answers = json.loads((tmp_path / "out/gold_eval.jsonl").read_text("utf-8"))["answers"]
    assert ["prompt_was_cut" in answers[name] for name in ("short", "long")] == [True, False]


def test_embeddings_are_kept_only_for_a_users_scorer(student):
    def width(completions, rows):
        return [len(row["embedding"]) for row in rows]

    rows = [row | {"embedding": [0.5] * 100} for row in ROWS[:2]]
    comparison = gold.evaluate(student, rows, **SHORT).comparison
    assert list(comparison.rows[0]) == list(comparison.examples[0].row) == ["messages"]
    assert gold.evaluate(student, rows, scorers=[width], **SHORT).as_json()["models"][0]["width"] == 100
