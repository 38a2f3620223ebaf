"""A command that is repeated after a server's fault asks again only for what it lacks."""

from collections import Counter

import pytest

from gold.cli import main

QUESTIONS = [f"What is {number} plus one?" for number in range(6)]


def reply(content, reason="stop", **more):
    message = {"role": "assistant", "content": content, **more}
    return 200, {"choices": [{"message": message, "finish_reason": reason}]}


@pytest.fixture
def chat_server(served):
    """It sends its `first_reply` when it is first asked the last question."""
    served.card["owned_by"], served.asked = "someone", Counter()

    def fault(path, body):
        if not path.endswith("chat/completions"):
            return None
        if body["max_tokens"] >= served.card["max_model_len"]:
            return 400, {"error": {"message": "max_tokens cannot be greater than max_model_len"}}
        question = body["messages"][-1]["content"]
        served.asked[question] += 1
        return served.first_reply if (question, served.asked[question]) == (QUESTIONS[-1], 1) else reply("1")

    served.fault = fault
    return served


@pytest.mark.parametrize(
    "first_reply",
    [
        reply("4", "cancelled"),
        reply("4", "Failed"),
        reply("4", "timeout"),
        reply("", reasoning_content="It is 4"),
    ],
)
def test_eval_asks_again_for_a_faulty_reply_within_the_servers_context(first_reply, chat_server, tmp_path):
    chat_server.first_reply = first_reply
    (tmp_path / "rows.csv").write_text("question,answer\n" + "".join(f"{each},1\n" for each in QUESTIONS))
    flags = [f"--model={chat_server.url}", f"--dataset_name={tmp_path}/rows.csv", f"--output_dir={tmp_path}"]
    assert main(["eval", *flags]) == 0
    assert [chat_server.asked[each] for each in QUESTIONS] == [1, 1, 1, 1, 1, 2]


def test_whole_answers_from_before_a_stop_serve_a_higher_limit(chat_server, tmp_path):
    chat_server.first_reply = 402, {"error": "no credit"}
    (tmp_path / "rows.csv").write_text("\n".join(["question", *QUESTIONS]))
    flags = [f"--teacher_model_server_url={chat_server.url}", f"--dataset_name={tmp_path}/rows.csv"]
    flags += [f"--output_dir={tmp_path}/store"]
    assert [main(["generate", *flags, f"--max_completion_length={limit}"]) for limit in (64, 128)] == [1, 0]
    assert [chat_server.asked[each] for each in QUESTIONS] == [1, 1, 1, 1, 1, 2]
