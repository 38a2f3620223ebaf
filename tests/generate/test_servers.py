"""`gold generate` with a teacher elsewhere."""

import shutil
import time
from email.utils import formatdate

import pytest
from tokenizers import Tokenizer, decoders
from tokenizers.models import BPE
from transformers import AutoTokenizer, PreTrainedTokenizerFast

import gold
from gold.data.encoder import Encoder
from gold.data.example import read_parts
from gold.data.rows import read_row
from gold.data.sources import open_splits
from gold.generate.chat import _ids_by_spelling
from gold.options.credentials import key_variable_for
from gold.options.data import ColumnOptions
from gold.tokens.chat import QUESTION
from gold.tokens.vocabulary import Vocabulary
from serving import serving
from support import chat, tiny_model

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:.*answers are cut off", "ignore:the store will hold only text. For"),
]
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


def test_a_hosted_apis_ways_are_followed(ask, served, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "made-up")
    monkeypatch.setenv("OPENAI_BASE_URL", served.url + "/v1")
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
    example, body = read_row(rows[0], ColumnOptions()), served.requests[-1][1]
    assert (example.completion, example.is_cut_off, served.key) == ("<think>\nHm", True, "Bearer made-up")
    assert (body["model"], body["temperature"], body["max_completion_tokens"]) == ("big", 0, 6)
    assert body["tools"] == [{"type": "function", "function": {"name": "f"}}]


def says(content, reason="stop", **fields):
    return 200, {"choices": [{"message": {"content": content, **fields}, "finish_reason": reason}]}


def by_prompt(served, answers):
    """Has the server give each prompt in `answers` the listed ones first, and then its usual answer."""

    def fault(path, body):
        waiting = answers.get(body["messages"][0]["content"]) if path == CHAT else None
        return waiting.pop(0) if waiting else None

    served.fault = fault


def prompts(served):
    """Those that the server has been asked since the last call, without gold's own probes."""
    asked = [body["messages"][0] for path, body in served.requests if path == CHAT]
    served.requests.clear()
    return sorted(turn["content"] for turn in asked if turn != QUESTION)


def questions(*texts):
    return [{"question": text} for text in texts]


def stored(rows):
    return [row["messages"][0]["content"] for row in rows]


OUT_OF_TOKENS = "Could not finish the message because max_tokens or model output limit was reached."
PAID_FOR = {
    "refusal": says(None, refusal="I cannot help with that."),
    "refusal as a part": says([{"type": "refusal", "refusal": "No."}]),
    "filtered": says("Well, first", "content_filter"),
    "a guardrail": says("I cannot.", "guardrail_intervened"),
    "no message": (200, {"choices": [{"finish_reason": "content_filter: OTHER"}]}),
    "broken call": says(None, "tool_calls", tool_calls=[{"function": {"name": "f", "arguments": "{"}}]),
    "hidden reasoning": says("", "length"),
    "out of tokens": (400, {"error": {"message": OUT_OF_TOKENS}}),
}
FAILED = {
    "policy": (400, {"error": {"message": "against the policy"}}),
    "moderation": (403, {"error": {"code": 403, "message": "flagged"}}),
    "moderation under 200": (200, {"error": {"code": 403, "message": "flagged"}}),
    "large": (413, b"<html>Request Entity Too Large</html>"),
    "invalid": (422, {"detail": "invalid"}),
    "llama.cpp's context": (500, {"error": {"code": 500, "type": "exceed_context_size_error"}}),
    "empty": says(None),
}


def test_a_row_with_no_answer_is_named_and_asked_again_only_if_that_was_free(ask, served):
    by_prompt(served, {text: [answer] for text, answer in (PAID_FOR | FAILED).items()})
    rows = questions(*PAID_FOR, *FAILED, "fine", "good")
    with pytest.warns(UserWarning, match="15 of 17 rows have no answer") as warned:
        assert stored(ask(rows=rows)) == ["fine", "good"]
    report = "".join(str(warning.message) for warning in warned)
    assert all(f"line {line}): " in report for line in range(1, 16))
    assert "line 1): the teacher refused: 'I cannot help with that.'" in report
    assert len(prompts(served)) == 17
    with pytest.warns(UserWarning, match="8 of 17 rows have no answer"):
        assert stored(ask(rows=rows)) == [*FAILED, "fine", "good"]
    assert prompts(served) == sorted(FAILED)


@pytest.mark.parametrize(
    "answer",
    [(500, "oops"), (404, "no provider"), (429, "too large"), (200, {"choices": []}), says("Ha", "abort")],
)
def test_a_prompt_that_fails_every_time_does_not_block_the_store(ask, served, answer):
    by_prompt(served, {"stuck": [answer] * 50})
    with pytest.warns(UserWarning, match=r"1 of 3 rows have no answer.*\n.*line 1\)"):
        rows = ask("--teacher_server_timeout", 1, "--batch_size", 1, rows=questions("stuck", "fine", "good"))
    assert stored(rows) == ["fine", "good"]


def stall_on(served, *texts):
    def stall(path, body):
        if path == CHAT and body["messages"][-1]["content"] in texts:
            time.sleep(2)

    served.fault = stall


def test_a_prompt_that_is_never_answered_in_time_does_not_block_the_store(ask, served):
    stall_on(served, "stuck")
    with pytest.warns(UserWarning, match=r"1 of 3 rows have no answer.*\n.*line 1\).*teacher_server_timeout"):
        rows = ask("--teacher_server_timeout", 1, "--batch_size", 1, rows=questions("stuck", "fine", "good"))
    assert stored(rows) == ["fine", "good"]


def test_no_more_answers_are_bought_once_most_come_too_late(ask, served, capsys):
    stall_on(served, *"ABCDEFGH")
    assert ask("--teacher_server_timeout", 1, "--batch_size", 4, rows=questions(*"ABCDEFGH")) == 1
    assert "teacher_server_timeout" in capsys.readouterr().err
    assert prompts(served) == list("ABCD")


def test_a_higher_limit_asks_again_only_where_the_old_one_was_reached(ask, served, capsys):
    first = {"whole": says("Yes."), "cut": says("Ye", "length"), "hidden": says("", "length")}
    by_prompt(served, {text: [answer] for text, answer in (first | {"no": PAID_FOR["refusal"]}).items()})
    rows = questions(*first, "no")
    with pytest.warns(UserWarning, match="2 of 4 rows have no answer"):
        ask(rows=rows)
    prompts(served)
    with pytest.warns(UserWarning, match="1 of 4 rows have no answer"):
        longer = ask("--max_completion_length", 60, rows=rows)
    assert [row["messages"][-1]["content"] for row in longer] == ["Yes.", served.reply, served.reply]
    assert prompts(served) == ["cut", "hidden"]
    assert ask(rows=rows) == 1
    assert "max_completion_length=60, not 6" in capsys.readouterr().err


def test_a_local_teacher_goes_on_with_a_higher_limit_too(generate):
    assert all(generate(ROWS)[:]["is_cut_off"])
    longer = generate(ROWS, "--max_completion_length", 12)
    assert longer[:] == generate(ROWS, "--max_completion_length", 12, name="at once")[:]


def test_a_server_that_takes_no_seed_is_asked_without_one(ask, served, capsys):
    served.fault = lambda path, body: (422, "Unknown name: seed") if path == CHAT and "seed" in body else None
    assert ask("--seed", 1) == 1
    assert "seed needs a server that takes one" in capsys.readouterr().err
    assert len(ask()) == 2


@pytest.mark.parametrize("failing", ["one sample", "the scores"])
def test_a_vllm_servers_samples_outlive_a_failure_of_their_batch(served, generate, failing):
    sampled, is_failing = [], True

    def fault(path, body):
        if path == "/v1/completions" and body.get("return_token_ids"):
            if is_failing and failing == "one sample" and "Why" in served.tokenizer.decode(body["prompt"]):
                return 400, "broken"
            sampled.append(body["prompt"])
        elif is_failing and sampled:
            return 400, "broken"
        return None

    served.fault, flags = fault, ["--teacher_model_server_url", served.url]
    assert generate(ROWS, *flags, teacher=None) == 1
    is_failing = False
    rows = generate(ROWS, *flags, teacher=None)
    assert len(sampled) == 2
    assert rows[:] == generate(ROWS, *flags, teacher=None, name="unbroken")[:]


def test_a_reward_gets_the_answer_and_the_reasoning_as_they_were_sent(ask, served, tmp_path):
    (tmp_path / "judge.py").write_text(
        "def right(completions, **_):\n"
        "    sent = ('12', 'Maybe 7'), ('<think>Maybe 7</think>12', None)\n"
        "    return [(c['content'], c.get('reasoning_content')) in sent for (c,) in completions]"
    )
    answers = {
        "field": says("12", reasoning="Maybe 7"),
        "tags": says("<think>Maybe 7</think>12"),
        "cut off": says(None, "length", reasoning="12"),
    }
    by_prompt(served, {text: [answer] for text, answer in answers.items()})
    rows = ask("--reward_funcs", f"{tmp_path}/judge.py:right", rows=questions(*answers))
    assert stored(rows) == ["field", "tags"]


def test_a_fragment_is_stored_as_cut_off(ask, served):
    by_prompt(served, {"short": [says("a\ud83d", "max_tokens")]})
    (row,) = ask(rows=questions("short"))
    assert (row["messages"][-1]["content"], row["is_cut_off"]) == ("a?", True)


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        ((400, {"error": {"message": "Your credit balance is too low"}}), "credit balance is too low"),
        ((402, {"error": {"message": "Insufficient Balance"}}), "status 402"),
        ((429, {"error": {"code": "insufficient_quota"}}), "insufficient_quota"),
        ((401, ""), "set VLLM_API_KEY"),
        ((400, "a cause that gold has never heard of"), "19 of 20 rows have no answer"),
        ((503, "down"), "still after teacher_server_timeout"),
        ((404, "the model is gone"), "the model is gone"),
        ((200, {"choices": []}), "answered with no choices"),
        ((200, {"choices": [{"message": "Hi"}]}), "does not answer as a chat server does"),
        ((200, b"<html>Sign in</html>"), "not JSON"),
    ],
)
def test_an_outage_is_an_error_and_the_same_command_buys_only_the_rest(ask, served, capsys, answer, message):
    texts = [f"Q{number:02}" for number in range(20)]
    by_prompt(served, {text: [answer] * 50 for text in texts if text != "Q07"})
    assert ask("--teacher_server_timeout", 2, rows=questions(*texts)) == 1
    assert message in capsys.readouterr().err
    assert "Q07" in prompts(served)
    by_prompt(served, {})
    rows = ask(rows=questions(*texts))
    assert stored(rows) == texts
    assert {row["messages"][-1]["content"] for row in rows} == {served.reply}
    assert prompts(served) == [text for text in texts if text != "Q07"]


def test_a_server_that_starts_to_refuse_everything_stops_the_command(ask, served, capsys):
    def suspended(path, body):
        return (403, "suspended") if served.paths().count(CHAT) > 3 else None

    served.fault = suspended
    assert ask("--batch_size", 2, rows=questions(*"ABCDEFGH")) == 1
    assert "suspended" in capsys.readouterr().err
    assert prompts(served) == list("ABCD")


def test_passing_faults_are_retried_and_no_other_answer_is_bought_again(ask, served):
    faults = {
        "OpenRouter": (200, {"error": {"code": 502, "message": "Provider returned error"}}),
        "no code": (200, {"error": "busy"}),
        "in a choice": (200, {"choices": [{"message": {"content": "Ha"}, "error": {"code": 502}}]}),
        "credit in flight": (402, "wait", ("Retry-After", "0")),
        "overloaded": (529, "Overloaded"),
        "DeepSeek": says("Half an ans", "insufficient_system_resource"),
        "only keep-alive lines": (200, b"\n\n\n"),
        "SGLang": says("Half", "abort"),
        "odd header": (429, "", ("Retry-After", "nan")),
    }
    by_prompt(served, {text: [fault] for text, fault in faults.items()})
    rows = ask(rows=questions(*faults, "fine"))
    assert [row["messages"][-1]["content"] for row in rows] == [served.reply] * 10
    assert prompts(served) == sorted([*faults, *faults, "fine"])


def test_retry_after_may_be_a_date(ask, served):
    times = []

    def limited(path, body):
        if path == CHAT and body["messages"][0] != QUESTION:
            times.append(time.time())
            if len(times) == 1:
                return 429, "", ("Retry-After", formatdate(times[0] + 2, usegmt=True))
        return None

    served.fault = limited
    assert len(ask(rows=ROWS[:1])) == 1
    assert times[1] - times[0] >= 0.99


def test_a_reply_of_too_many_bytes_is_refused(ask, served, monkeypatch, capsys):
    monkeypatch.setattr("gold.generate.chat.MOST_REPLY_BYTES", 1000)
    by_prompt(served, {"Why?": [says("a" * 1000)]})
    assert ask() == 1
    assert "with more than 1,000 bytes" in capsys.readouterr().err


@pytest.mark.parametrize("has_tokenizer", [False, True])
@pytest.mark.parametrize("answer", [PAID_FOR["out of tokens"], PAID_FOR["hidden reasoning"]])
def test_a_model_that_reasons_past_the_probe_goes_on(ask, served, teacher, answer, has_tokenizer):
    served.fault = lambda path, body: answer if path == CHAT and body["max_tokens"] <= 16 else None
    rows = ask("--max_completion_length", 100, *["--teacher_tokenizer_name_or_path", teacher] * has_tokenizer)
    assert (len(rows), "top_ids" in rows.column_names) == (2, has_tokenizer)


def with_tokens(served, change, prompt="Why?"):
    """Has the server `change` the list of scored tokens in its answer to `prompt`, or to every prompt."""

    def fault(path, body):
        if path != CHAT or not body.get("logprobs") or prompt not in (None, body["messages"][0]["content"]):
            return None
        status, answer = served.answer(path, body)
        scores = answer["choices"][0]["logprobs"]
        scores["content"] = change(scores["content"])
        return status, answer

    served.fault = fault


def unknown(tokens):
    return [token | {"logprob": -9999.0, "top_logprobs": []} for token in tokens]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (unknown, "gave -9999 or null"),
        (lambda tokens: [token | {"logprob": None} for token in tokens], "gave -9999 or null"),
        (lambda tokens: tokens[::2], "none or only some"),
        (lambda tokens: None, "none or only some"),
    ],
)
def test_scores_that_are_missing_are_no_scores(ask, served, teacher, change, message):
    with_tokens(served, change)
    with pytest.warns(UserWarning, match=message):
        lacking, whole = ask("--teacher_tokenizer_name_or_path", teacher)
    assert not any(lacking["top_ids"])
    assert any(whole["top_ids"])


def test_a_server_that_lists_no_other_tokens_is_named(ask, served, teacher, capsys):
    with_tokens(served, lambda tokens: [each | {"top_logprobs": []} for each in tokens], prompt=None)
    assert ask("--teacher_tokenizer_name_or_path", teacher, "--temperature", 0.5) == 1
    assert "list no other tokens, and so may depend on the temperature" in capsys.readouterr().err
    with pytest.warns(UserWarning, match="scores only the tokens that it writes"):
        rows = ask("--teacher_tokenizer_name_or_path", teacher)
    assert max(len(ids or ()) for ids in rows[0]["top_ids"]) == 1


def test_a_server_that_only_ever_gives_minus_9999_writes_text(ask, served, teacher):
    with_tokens(served, unknown, prompt=None)
    with pytest.warns(UserWarning, match="only text, since .* returns no scores"):
        assert "top_ids" not in ask("--teacher_tokenizer_name_or_path", teacher).column_names


def entry(spelling, log=-0.01, id=0):
    return {"id": id, "token": spelling.decode(errors="replace"), "bytes": list(spelling), "logprob": log}


def pieced_by_llama_cpp(character):
    return [entry(character) | {"top_logprobs": [entry(character[-1:]), entry(b"\x80", -9, 1)]}]


def pieced_by_vllm(character):
    others = [entry(chr(0x4E00 + id).encode(), -9, id) for id in range(1, 20)]
    return [entry(b"") | {"top_logprobs": [entry(b"")]}, entry(character) | {"top_logprobs": others}]


@pytest.mark.filterwarnings("error:.*gave -9999")
@pytest.mark.parametrize("pieced", [pieced_by_llama_cpp, pieced_by_vllm])
def test_a_character_of_several_tokens_is_taught_as_text(ask, served, teacher, pieced):
    ending = "🎉你好" * 20

    def fault(path, body):
        if path != CHAT or body["messages"][0]["content"] != "Why?":
            return None
        status, answer = served.answer(path, body)
        choice = answer["choices"][0]
        choice["message"]["content"] += ending
        choice["logprobs"]["content"] += [token for each in ending for token in pieced(each.encode())]
        return status, answer

    served.fault = fault
    row, plain = ask("--teacher_tokenizer_name_or_path", teacher)
    assert row["messages"][1]["content"].endswith(ending)
    assert sum(map(bool, row["top_ids"])) == sum(map(bool, plain["top_ids"])) > 0


def test_llama_cpp_gets_the_penalty_by_its_own_name(ask, served):
    served.card |= {"owned_by": "llamacpp"}
    ask("--repetition_penalty", 2)
    assert served.requests[-1][1].items() >= {"repeat_penalty": 2, "repeat_last_n": -1}.items()


@pytest.mark.parametrize(
    "change",
    [
        lambda token: token | {"logprob": 3.5},
        lambda token: token | {"logprob": float("nan")},
        lambda token: token | {"top_logprobs": [each | {"logprob": -0.1} for each in token["top_logprobs"]]},
    ],
)
def test_scores_that_are_no_log_probabilities_are_an_error(ask, served, teacher, capsys, change):
    with_tokens(served, lambda tokens: list(map(change, tokens)))
    assert ask("--teacher_tokenizer_name_or_path", teacher) == 1
    assert "not log-probabilities" in capsys.readouterr().err
    served.fault = lambda *_: None
    prompts(served)
    assert len(ask("--teacher_tokenizer_name_or_path", teacher)) == 2
    assert prompts(served) == ["Why?"]


def test_scores_are_at_temperature_1_whatever_the_server_samples_at(ask, served, teacher, tmp_path, capsys):
    def scores(*flags):
        shutil.rmtree(tmp_path / "store", ignore_errors=True)
        rows = ask("--teacher_tokenizer_name_or_path", teacher, *flags)
        return rows if rows == 1 else rows[:]["top_logprobs"]

    plain = scores()
    assert "temperature" not in served.requests[-1][1], "a server that scores first keeps its own"
    assert scores("--temperature", 0.9) == plain
    served.own_temperature = 0.6
    assert scores() == scores("--temperature", 0) == plain
    assert scores("--temperature", 0.9) == 1
    assert "depend on the temperature" in capsys.readouterr().err


def test_a_store_does_not_go_on_with_another_model_behind_the_same_name(served, generate, capsys):
    flags = ["--teacher_model_server_url", served.url]
    assert generate(ROWS[:1], *flags, teacher=None)[0] == generate(ROWS, *flags, teacher=None)[0]
    served.model = tiny_model("pieces", seed=5)
    assert generate(ROWS, *flags, teacher=None) == 1
    assert "the server had other weights" in capsys.readouterr().err


def test_a_store_does_not_go_on_once_llama_cpp_has_loaded_another_file(ask, served, capsys):
    by_prompt(served, {"Why?": [says("So.")]})
    ask("--teacher_model_name_or_path", "served")
    served.card["root"] = "other.gguf"
    assert ask("--teacher_model_name_or_path", "served") == 1
    assert "not other.gguf" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("url", "variable"),
    [
        ("https://api.openai.com", "OPENAI_API_KEY"),
        ("https://API.openai.com:443/", "OPENAI_API_KEY"),
        ("https://openrouter.ai/api", "OPENROUTER_API_KEY"),
        ("https://api.deepseek.com", "DEEPSEEK_API_KEY"),
        ("http://api.openai.com", "VLLM_API_KEY"),
        ("https://api.openai.com.example", "VLLM_API_KEY"),
        ("https://example.org/api.openai.com", "VLLM_API_KEY"),
        ("http://127.0.0.1:8000", "OPENAI_API_KEY"),
        ("http://127.0.0.1:8001", "VLLM_API_KEY"),
    ],
)
def test_each_address_has_its_own_key(url, variable, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", "http://127.0.0.1:8000/v1")
    assert key_variable_for(url) == variable


def test_openais_key_goes_to_no_other_server(ask, served, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "made-up")
    keys = set()
    served.fault = lambda *_: keys.add(served.key)
    assert (len(ask()), keys) == (2, {None})


def test_a_key_follows_no_redirect_and_is_not_stored(ask, served, teacher, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("VLLM_API_KEY", "made-up-key")
    with serving(teacher) as elsewhere:
        by_prompt(served, {"Why?": [(307, "", ("Location", elsewhere.url + CHAT)), (403, "for made-up-key")]})
        assert ask() == 1
    assert "follows no redirect" in capsys.readouterr().err
    assert elsewhere.requests == []
    with pytest.warns(UserWarning, match=r"for \*\*\*"):
        ask()
    assert not any(b"made-up-key" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())


def texts(rows):
    return [row["messages"][-1]["content"] for row in rows]


def test_a_limit_that_the_server_rejects_costs_the_store_no_row(ask, served, capsys):
    def capped(path, body):
        if path != CHAT:
            return None
        room = 50 if "zebras" in body["messages"][0]["content"] else 100
        if body["max_tokens"] > room:
            return 400, "too many tokens"
        return says(f"up to {body['max_tokens']}", "length")

    served.fault = capped
    assert texts(ask()) == ["up to 6", "up to 6"]
    assert ask("--max_completion_length", 200) == 1
    assert "too many tokens" in capsys.readouterr().err
    with pytest.warns(UserWarning, match="line 2.* keeps its cut-off answer"):
        assert texts(ask("--max_completion_length", 80)) == ["up to 80", "up to 6"]
    assert texts(ask("--max_completion_length", 40)) == ["up to 80", "up to 40"]
    assert ask("--max_completion_length", 20) == 1


def test_a_call_or_dropped_reasoning_that_was_cut_off_is_asked_for_again(ask, served):
    call = {"type": "function", "function": {"name": "f", "arguments": '{"a": "hal'}}
    by_prompt(
        served, {"A": [says("", "length", tool_calls=[call])], "B": [says("", "length", reasoning="Hm")]}
    )
    with pytest.warns(UserWarning, match="used up max_completion_length"):
        assert len(ask("--reasoning", "drop", rows=questions("A", "B", "C", "D", "E"))) == 3
    prompts(served)
    assert (
        len(ask("--reasoning", "drop", "--max_completion_length", 9, rows=questions("A", "B", "C", "D", "E")))
        == 5
    )
    assert prompts(served) == ["A", "B"]


def test_a_prompt_about_money_is_no_empty_account(ask, served):
    by_prompt(served, {"insufficient funds": [(403, {"error": {"flagged_input": "insufficient funds"}})]})
    with pytest.warns(UserWarning, match="status 403"):
        assert len(ask(rows=questions("A", "insufficient funds", "B"))) == 2


def test_a_row_that_the_teachers_template_rejects_is_not_paid_for(ask, served, teacher, tmp_path):
    strict = AutoTokenizer.from_pretrained(teacher)
    check = "{% if messages[0].content == 'Odd' %}{{ raise_exception('not that') }}{% endif %}"
    strict.chat_template = check + strict.chat_template
    strict.save_pretrained(own := shutil.copytree(teacher, tmp_path / "strict"))
    with pytest.warns(UserWarning, match="line 2.*not that"):
        assert len(ask("--teacher_tokenizer_name_or_path", own, rows=questions("A", "Odd", "B"))) == 2
    assert prompts(served) == ["A", "B"]


def test_tokens_that_are_listed_without_their_spaces_give_no_scores(ask, served, teacher):
    def stripped(path, body):
        if path != CHAT or body["messages"] == [QUESTION]:
            return None
        status, answer = served.answer(path, body)
        for token in answer["choices"][0]["logprobs"]["content"]:
            token["bytes"] = list(bytes(token["bytes"]).strip()) or [0]
            token["top_logprobs"] = []
        return status, answer

    served.fault = stripped
    with pytest.warns(UserWarning, match="without their spaces"):
        assert not any(ask("--teacher_tokenizer_name_or_path", teacher)[0]["top_ids"])


def test_an_earlier_turn_gets_no_scores_of_words_that_only_quote_it(ask, served, teacher):
    def quoting(path, body):
        if path != CHAT or body["messages"] == [QUESTION]:
            return None
        status, answer = served.answer(path, body)
        answer["choices"][0]["message"]["content"] = "far."
        return status, answer

    served.fault = quoting
    turns = chat("Why?", "204 zebras ran")["messages"] + chat("How?")["messages"]
    (row,) = ask("--teacher_tokenizer_name_or_path", teacher, rows=[{"messages": turns}])
    scored = [id for id, top in zip(row["teacher_input_ids"], row["top_ids"], strict=True) if top]
    assert served.tokenizer.decode(scored).strip() == "far."


def test_a_spelling_means_the_token_that_a_model_would_write():
    tokens = Tokenizer(
        BPE({"</s>": 0, "\n": 1, "<0x0A>": 2, "<0x0B>": 3, "\ufffd": 4}, [], byte_fallback=True)
    )
    tokens.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    wrapped = PreTrainedTokenizerFast(tokenizer_object=tokens, eos_token="</s>")
    ids = _ids_by_spelling(Encoder(Vocabulary("teacher", wrapped, (), None, False)), 5)
    assert (ids[b"\n"], ids[b"\x0b"]) == (1, 3)
    assert "\ufffd".encode() not in ids, "servers list a part of any character so"


def test_parts_of_characters_that_are_listed_as_nothing_do_not_condemn_the_tokenizer(ask, served, teacher):
    part = {"token": "", "bytes": [], "logprob": -0.1}
    status, answer = says("\ufffd" * 30)
    answer["choices"][0]["logprobs"] = {"content": [part] * 30}
    by_prompt(served, {"A": [(status, answer)]})
    assert len(ask("--teacher_tokenizer_name_or_path", teacher, rows=questions("A"))) == 1


def test_with_no_finish_reason_the_tokens_used_tell_a_cut_off_answer(ask, served):
    def used(tokens):
        return [(200, says("So", None)[1] | {"usage": {"completion_tokens": tokens}})]

    by_prompt(served, {"Why?": used(6), "How many zebras?": used(2)})
    assert ask()[:]["is_cut_off"] == [True, False]


@pytest.mark.parametrize("long", ["word " * 3000, "天气" * 9000], ids=["words", "no spaces"])
def test_a_prompt_that_the_server_cut_is_left_out(ask, served, long):
    by_prompt(served, {long: [(200, says("So.")[1] | {"usage": {"prompt_tokens": 2048}})]})
    with pytest.warns(UserWarning, match=r"train\[2\].*read only 2,048 of at least"):
        assert len(ask(rows=[*ROWS, {"question": long}])) == 2


def test_cut_off_reasoning_is_no_answer_where_the_template_opens_it(ask, served):
    by_prompt(
        served, {"Why?": [says("Okay, so", "length")], "How many zebras?": [says("Hm\n</think>\n\n12")]}
    )
    with pytest.warns(UserWarning, match="reasoning used up max_completion_length"):
        (row,) = ask("--reasoning", "drop")
    assert row["messages"][-1]["content"] == "12"


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (says(None, reasoning_content="It is 12."), "reasoning and no answer"),
        ((424, "generation failed"), "status 424"),
        ((200, {"choices": None, "base_resp": {"status_msg": "quota used"}}), "quota used"),
    ],
)
def test_a_row_that_the_server_fails_is_named_with_the_cause_and_asked_again(ask, served, reply, cause):
    by_prompt(served, {"Why?": [reply]})
    with pytest.warns(UserWarning, match=rf"train\[0\].*{cause}"):
        assert len(ask()) == 1
    assert len(ask()) == 2


def test_an_api_whose_base_does_not_end_in_v1_is_found(served, generate):
    served.fault = lambda path, _: says("So.") if path == "/v1beta/openai/chat/completions" else (404, "")
    flags = "--teacher_model_server_url", served.url + "/v1beta/openai", "--teacher_model_name_or_path", "big"
    assert [row["messages"][-1]["content"] for row in generate(ROWS, *flags, teacher=None)] == ["So."] * 2


@pytest.mark.parametrize(
    "text",
    [
        "[THINK]Hm.[/THINK]Four.",
        "<|channel>thought\nHm.<channel|>Four.",
        [
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}]},
            {"type": "text", "text": "Four."},
        ],
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Four.",
    ],
)
def test_reasoning_that_the_server_did_not_parse_is_no_answer(ask, served, text):
    by_prompt(served, {"Why?": [says(text)]})
    assert ask("--reasoning", "drop")[0]["messages"][-1]["content"] == "Four."


def test_calls_and_tools_reach_the_server_in_openais_form(ask, served):
    turns = [
        {"role": "user", "content": "When?"},
        {"role": "assistant", "tool_calls": [{"name": "today", "arguments": {}}]},
        {"role": "tool", "content": "7"},
    ]
    served.fault = lambda path, _: says("So.") if path == CHAT else None
    ask(rows=[{"prompt": turns, "tools": [{"name": "today", "input_schema": {"type": "object"}}]}])
    body = served.requests[-1][1]
    (call,), result = body["messages"][1]["tool_calls"], body["messages"][2]
    function = {"name": "today", "arguments": "{}"}
    assert call == {"id": result["tool_call_id"], "type": "function", "function": function}
    assert body["tools"][0]["function"] == {"name": "today", "parameters": {"type": "object"}}


@pytest.mark.parametrize("mention", ["The tag `</think>` closes it.", "Write </think> to close it."])
def test_an_answer_that_speaks_of_a_tag_leaves_the_other_answers_alone(ask, served, mention):
    by_prompt(served, {"Why?": [says("Okay, so", "length")], "How many zebras?": [says(mention)]})
    assert ask()[0]["messages"][-1]["content"] == "Okay, so"


@pytest.mark.parametrize(
    ("sent", "kept"),
    [
        ("7.</s>", "7."),
        ("Yes </s>", "Yes "),
        ("Yes <|im_end|>\n<|im_start|>user\nWhy?", "Yes "),
        ("7.<|im_end|>\n", "7."),
        *((text, text) for text in ("Not <s>8</s>", "It is <|endoftext|>", "```\nHi<|im_end|><|user|>\n```")),
    ],
)
def test_a_stop_token_that_the_server_left_in_an_answer_is_not_stored(ask, served, sent, kept):
    by_prompt(served, {"Why?": [says(sent)]})
    assert ask()[0]["messages"][-1]["content"] == kept


def test_an_empty_think_block_is_not_stored(ask, served):
    by_prompt(served, {"Why?": [says("<think>\n\n</think>\n\nIt is so.")]})
    turn = ask()[0]["messages"][-1]
    assert (turn["content"], turn["reasoning_content"]) == ("It is so.", None)


def test_an_answer_that_would_be_taken_for_reasoning_is_named_and_not_cut(ask, served):
    by_prompt(served, {"Why?": [says("Split it on </think> and keep the rest.")]})
    with pytest.warns(UserWarning, match="speaks of </think>"):
        assert stored(ask()) == ["How many zebras?"]


def test_a_server_that_gives_only_a_few_scores_is_asked_for_those(ask, served, teacher):
    served.max_logprobs = 5
    row = ask("--teacher_tokenizer_name_or_path", teacher, "--teacher_top_mass", 1)[0]
    assert 5 <= max(len(ids or ()) for ids in row["top_ids"]) <= 6


@pytest.mark.parametrize("hides_cached", [False, True])
def test_a_low_count_is_a_cut_prompt_unless_the_server_hides_what_it_had_cached(ask, served, hides_cached):
    seen = set()

    def counting(path, body):
        if path == CHAT:
            text = body["messages"][0]["content"]
            read = 1 if hides_cached and text in seen else 60
            seen.add(text)
            return 200, says("So.")[1] | {"usage": {"prompt_tokens": read}}

    served.fault = counting
    assert len(ask(rows=[*ROWS, {"question": "word " * 3000}])) == 2 + hides_cached


@pytest.mark.parametrize("max_logprobs", [0, 20])
def test_with_a_tokenizer_a_cut_prompt_is_known_by_its_tokens(ask, served, teacher, max_logprobs):
    long = "zqxj7 " * 1000
    cut, served.max_logprobs = (200, says("So.")[1] | {"usage": {"prompt_tokens": 2048}}), max_logprobs
    served.fault = lambda path, body: cut if path == CHAT and long in str(body) else None
    row = {"messages": [*chat("Write.", long)["messages"], *chat("Why so?")["messages"]]}
    with pytest.warns(UserWarning, match="read only 2,048"):
        assert len(ask("--teacher_tokenizer_name_or_path", teacher, rows=[*ROWS, row])) == 2


def test_a_server_that_hides_only_long_cached_prefixes_loses_no_row(ask, served):
    seen = set()

    def caching(path, body):
        if path == CHAT:
            words = " ".join(turn["content"] for turn in body["messages"]).split()
            prefix = tuple(words[:256]) if len(words) > 256 else ()
            read = len(words) - len(prefix) * (prefix in seen)
            seen.add(prefix)
            return 200, says("So.")[1] | {"usage": {"prompt_tokens": read}}

    served.fault = caching
    assert len(ask(rows=[{"system": "Be kind. " * 150, "question": f"{n}?"} for n in range(4)])) == 4


def test_a_chat_server_that_would_never_be_asked_is_refused(ask, capsys):
    assert ask(rows=[chat("Why?", "So.")]) == 1
    assert "set --seq_kd" in capsys.readouterr().err
    assert ask("--seq_kd", rows=[chat("Why?", "So.")])[0]["is_by_teacher"]


def test_reasoning_that_is_always_cut_off_is_never_the_answer(ask, served, capsys):
    def reasoning(path, body):
        if path == CHAT:
            return says("Okay, so\n</think>\n\n12") if body["max_tokens"] > 6 else says("Okay, so", "length")

    served.fault = reasoning
    assert ask("--reasoning", "drop") == 1
    assert "reasoning used up max_completion_length" in capsys.readouterr().err


def test_sglang_must_run_the_model_that_is_named(ask, served, capsys):
    served.card |= {"owned_by": "sglang", "id": "/models/Small-0.5B"}
    served.fault = lambda path, _: says("So.") if path == CHAT else None
    assert ask("--teacher_model_name_or_path", "maker/Large-72B") == 1
    assert "does not run 'maker/Large-72B'" in capsys.readouterr().err
    assert len(ask("--teacher_model_name_or_path", "maker/small-0.5b")) == 2


def test_a_store_that_lacks_most_answers_is_no_data_until_it_has_them(ask, served, tmp_path):
    rows, store = questions("A", "B", "C"), str(tmp_path / "store")
    by_prompt(served, {"A": [(400, "Not now")], "B": [(400, "Not now")]})
    assert ask(rows=rows) == 1
    with pytest.raises(ValueError, match=r"2 of the 3 rows of .* got no answer"):
        open_splits(store, None, False, "train")
    assert len(open_splits(f"{store}/data", None, False, "train")["train"]) == 1
    shutil.copytree(store, tmp_path / "kept", ignore=shutil.ignore_patterns(".*"))
    ask("--output_dir", tmp_path / "kept", rows=rows)
    with pytest.raises(ValueError, match="got no answer"):
        open_splits(str(tmp_path / "kept"), None, False, "train")
    ask(rows=rows)
    assert len(open_splits(store, None, False, "train")["train"]) == 3


@pytest.mark.parametrize("failure", [(402, "No credit"), says("")])
@pytest.mark.parametrize(("limit", "asked", "answer"), [(6, [], "Half"), (12, ["A"], "204 zebras ran far.")])
def test_a_higher_limit_that_failed_can_be_taken_back(ask, served, limit, asked, answer, failure):
    rows = questions("A", "B")
    by_prompt(served, {"A": [says("Half", "length"), failure]})
    ask(rows=rows)
    ask("--max_completion_length", 64, rows=rows)
    prompts(served)
    assert ask("--max_completion_length", limit, rows=rows)[0]["messages"][-1]["content"] == answer
    assert prompts(served) == asked
    assert ask("--max_completion_length", 3, rows=rows) == 1


@pytest.mark.parametrize("scores_reasoning", [True, False])
def test_reasoning_is_scored_or_else_the_teacher_has_no_bits_per_byte(
    ask, served, teacher, make_trainer, scores_reasoning, recwarn
):
    thought, pieces = "The moon is full and the sea is high.", AutoTokenizer.from_pretrained(teacher)

    def listed(text):
        names = pieces.tokenize(text)
        return [{"token": name.replace("▁", " "), "logprob": -0.5} for name in names]

    def deepseek(path, body):
        if path == CHAT and body["messages"][0] != QUESTION:
            status, reply = says("At noon.", reasoning_content=thought)
            scores = {"content": listed("At noon."), "reasoning_content": listed(thought) * scores_reasoning}
            reply["choices"][0]["logprobs"] = scores
            return status, reply

    served.fault = deepseek
    rows = ask("--teacher_tokenizer_name_or_path", teacher)
    assert any("not score its reasoning" in str(each.message) for each in recwarn) != scores_reasoning
    scored = sum(map(bool, rows[0]["top_ids"]))
    assert (scored > len(listed(thought))) == scores_reasoning
    if not scores_reasoning:
        trainer = make_trainer(teacher_model=None, train_dataset=rows, eval_dataset=rows)
        comparison = trainer.write_report().comparison
        assert "bits_per_byte" not in comparison.results[-1].metrics
        assert any("only a part of the text" in caveat for caveat in comparison.caveats)


@pytest.mark.parametrize("reasoning", [{}, {"reasoning_content": "Hm, well"}])
def test_a_limit_that_leaves_no_answers_stops_the_buying(ask, served, capsys, reasoning):
    rows = questions(*map(str, range(100)))
    by_prompt(served, {row["question"]: [says("", "length", **reasoning)] for row in rows})
    assert ask("--batch_size", 8, rows=rows) == 1
    assert "on its first 32 rows, the teacher used up max_completion_length" in capsys.readouterr().err
    assert len(prompts(served)) == 32
    if reasoning:
        assert ask("--batch_size", 8, "--reasoning", "keep", rows=rows) == 1
        assert len(ask("--reasoning", "keep_unfinished", rows=rows)) == 100
        assert len(prompts(served)) == 68


def test_a_store_of_unfinished_reasoning_is_taught_only_if_asked_for(ask, served, make_trainer):
    by_prompt(served, {text: [says("", "length", reasoning_content="Hm, well")] for text in "AB"})
    run = {
        "train_dataset": ask(rows=questions(*"ABC")),
        "teacher_model": None,
        "uld_crossentropy_weight": None,
    }
    for reasoning in (None, "keep"):
        with pytest.raises(ValueError, match="2 of the store's 3 answers were cut off in their reasoning"):
            make_trainer(**run, reasoning=reasoning)
    assert make_trainer(**run, reasoning="keep_unfinished").train().global_step == 2


def test_no_answer_is_bought_without_the_rows_document(ask, served, capsys):
    rows = [{"question": f"Who signed contract {n}?", "document": f"Ann {n} signed it."} for n in range(4)]
    assert ask(rows=rows) == 1
    assert "would answer without the column 'document'" in capsys.readouterr().err
    assert not prompts(served)
    assert len(ask("--dataset_prompt_field", "question", rows=rows)) == 4
    assert "does not read the columns ['document']" in capsys.readouterr().err


def test_a_stores_calls_survive_a_copy_of_its_messages(ask, served):
    call = {"type": "function", "function": {"name": "tide", "arguments": '{"port": "Oban"}'}}
    by_prompt(served, {"Why?": [says("Wait.", "tool_calls", tool_calls=[call])]})
    copied = {"messages": ask()[0]["messages"]}
    (read,) = read_row(copied, ColumnOptions()).last_turn["tool_calls"]
    assert read["function"] == {"name": "tide", "arguments": {"port": "Oban"}}


def test_a_served_teacher_is_judged_with_its_system_prompt(ask, served, make_trainer, tmp_path):
    served.card |= {"id": "big"}
    served.fault = lambda path, _: says("So.") if path == CHAT else None
    store = ask("--teacher_system_prompt", "Be brief.")
    make_trainer(train_dataset=store, teacher_model=None, uld_crossentropy_weight=None).save_model()
    for address in (served.url, f"{served.url}#big"):
        served.requests.clear()
        gold.evaluate(tmp_path / "run", questions("Who?"), teacher=address, max_completion_length=4)
        assert prompts(served) == ["Be brief."]


def test_no_answer_is_bought_for_a_conversation_without_its_context(ask, served, capsys):
    rows = [chat(f"Who signed contract {n}?") | {"context": f"Ann {n} signed it."} for n in range(4)]
    assert ask(rows=rows) == 1
    assert "without the column 'context'. If the prompts are about it, write" in capsys.readouterr().err
    assert not prompts(served)
    assert len(ask("--dataset_messages_field", "messages", rows=rows)) == 4


def test_a_context_that_the_system_turn_holds_is_not_missed(ask, served):
    served.fault = lambda path, _: says("So.") if path == CHAT else None

    def row(text):
        turns = [{"role": "system", "content": text}, {"role": "user", "content": f"Who {len(text)}?"}]
        return {"messages": turns, "context": text}

    assert len(ask(rows=[row(f"Ann{'e' * n} signed it.") for n in range(4)])) == 4


@pytest.mark.parametrize("tag", ["thought", "reasoning"])
@pytest.mark.parametrize(("is_asked_for", "is_in_every_reply"), [(False, False), (True, False), (True, True)])
def test_a_tag_is_reasoning_only_if_the_server_writes_it_unasked(
    ask, served, tag, is_asked_for, is_in_every_reply
):
    text, question = f"<{tag}>Hm.</{tag}>\nSo.", f"Why? Show your {tag}." if is_asked_for else "Why?"
    by_prompt(served, {question: [says(text)], QUESTION["content"]: [says(text)] * is_in_every_reply})
    parts = read_parts(ask(rows=questions(question))[0]["messages"][-1])
    is_format = is_asked_for and not is_in_every_reply
    assert (parts.reasoning, parts.answer) == ((None, text) if is_format else ("Hm.", "So."))


def test_a_refusal_is_not_bought_again_at_a_higher_limit(ask, served):
    by_prompt(served, {"A": [says(None, refusal="No.")], "B": [says("Well", "length")]})
    assert len(ask("--max_completion_length", 8, rows=questions(*"ABC"))) == 2
    prompts(served)
    assert len(ask("--max_completion_length", 16, rows=questions(*"ABC"))) == 2
    assert prompts(served) == ["B"]


def test_a_row_that_was_never_answered_does_not_hide_a_low_limit(ask, served, capsys):
    rows = questions(*map(str, range(100)))
    by_prompt(
        served, {row["question"]: [says("", "length")] for row in rows} | {"5": [says(None, refusal="No.")]}
    )
    assert ask("--batch_size", 8, rows=rows) == 1
    assert "on its first 39 rows, the teacher used up" in capsys.readouterr().err


def test_a_store_with_whole_answers_goes_on_through_hard_rows(ask, served):
    rows = questions(*map(str, range(60)))
    hard = {row["question"]: [says("", "length", reasoning_content="Hm")] for row in rows[8:]}
    by_prompt(served, hard | {"8": [(401, {"error": "No key."}), says("", "length")]})
    assert ask("--batch_size", 8, rows=rows) == 1
    assert len(ask("--batch_size", 8, rows=rows)) == 59
