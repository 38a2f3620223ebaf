"""`gold generate` with a teacher elsewhere."""

import pytest

from gold.data.rows import read_row
from gold.options.data import ColumnOptions
from support import chat

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*answers are cut off")]
ROWS, CHAT = [{"question": "Why?"}, {"question": "How many zebras?"}], "/v1/chat/completions"


@pytest.fixture
def ask(served, generate):
    served.card |= {"owned_by": "someone"}
    served.reply = "204 zebras ran far."
    return lambda *flags, rows=ROWS: generate(
        rows, "--teacher_model_server_url", served.url, *flags, teacher=None
    )


def test_a_vllm_server_writes_what_the_local_teacher_does(served, generate):
    local = generate(ROWS, "--teacher_top_k", 20, name="local")
    remote = generate(ROWS, "--teacher_model_server_url", served.url, teacher=None)
    assert all(remote[:][name] == local[:][name] for name in ("messages", "top_ids", "is_cut_off"))


def test_a_chat_server_with_a_tokenizer_gives_scores(ask, served, generate, teacher):
    row = ask("--teacher_tokenizer_name_or_path", teacher)[0]
    (local,) = generate([chat("Why?", served.reply)], "--teacher_top_k", 20, name="local")
    assert row["teacher_input_ids"] == local["teacher_input_ids"]
    assert row["top_ids"][-1] == [], "a chat server does not score its stop token"
    for theirs, own in zip(row["top_logprobs"][:-1], local["top_logprobs"], strict=False):
        assert len(set(theirs or ()) ^ set(own or ())) <= 3


def test_a_chat_server_with_another_tokenizer_is_refused(ask, student, capsys):
    assert ask("--teacher_tokenizer_name_or_path", student) == 1
    assert "that is not its tokenizer" in capsys.readouterr().err


@pytest.mark.parametrize("has_tokenizer", [False, True])
def test_text_alone_is_stored_and_fine_tuned_on(ask, served, teacher, make_trainer, has_tokenizer):
    served.max_logprobs = 0
    with pytest.warns(UserWarning, match="will hold only text"):
        rows = ask(*["--teacher_tokenizer_name_or_path", teacher] * has_tokenizer)
    assert "top_ids" not in rows.column_names
    with pytest.warns(UserWarning, match="this run is fine-tuning"):
        results = make_trainer(teacher_model=None, train_dataset=rows).evaluate(rows)
    assert results["eval_loss"] == pytest.approx(results["eval_cross_entropy"], rel=0.02)
    assert "eval_teacher_bits_per_byte" not in results


@pytest.mark.filterwarnings("ignore:the store will hold only text")
def test_a_hosted_apis_ways_are_followed(ask, served, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "made-up")
    thinking = {"message": {"content": None, "reasoning": "Hm"}, "finish_reason": "length"}

    def hosted(path, body):
        if path != CHAT:
            return 404, ""
        return (
            (400, "use 'max_completion_tokens'") if "max_tokens" in body else (200, {"choices": [thinking]})
        )

    served.fault = hosted
    rows = ask(
        "--teacher_model_name_or_path", "big", "--temperature", 0, rows=[ROWS[0] | {"tools": [{"name": "f"}]}]
    )
    episode, body = read_row(rows[0], ColumnOptions()), served.requests[-1][1]
    assert (episode.completion, episode.is_cut_off, served.key) == ("<think>\nHm", True, "Bearer made-up")
    assert (body["model"], body["temperature"], body["max_completion_tokens"]) == ("big", 0, 6)
    assert body["tools"] == [{"type": "function", "function": {"name": "f"}}]


@pytest.mark.filterwarnings("ignore:the store will hold only text")
def test_an_answer_that_fails_teaches_nothing_and_blocks_no_other(ask, served):
    broken = {"tool_calls": [{"function": {"name": "f", "arguments": "{"}}]}
    answers = {
        "refused": (400, "against the policy"),
        "empty": (200, {"choices": [{"message": {"content": None}, "finish_reason": "stop"}]}),
        "broken": (200, {"choices": [{"message": broken, "finish_reason": "tool_calls"}]}),
        "short": (200, {"choices": [{"message": {"content": "a\ud83d"}, "finish_reason": "max_tokens"}]}),
    }
    served.fault = lambda path, body: answers.get(body["messages"][0]["content"]) if path == CHAT else None
    with pytest.warns(UserWarning, match="answer to 'refused' is stored empty.*against the policy"):
        rows = ask(rows=[{"question": text} for text in [*answers, "fine"]])
    assert [row["messages"][-1]["content"] for row in rows] == ["", "", "", "a?", served.reply]
    assert rows[:]["is_cut_off"] == [True] * 4 + [False]
