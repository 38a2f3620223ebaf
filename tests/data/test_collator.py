import copy
import json
import pickle

import pytest
import torch

from gold import Aligner, DistillationLoss, GOLDCollator, GOLDConfig
from gold.data.tensors import last_turns, unpad_prompts
from support import LOSSY, NAMES, aligner, chat, encode, spell, tokenizer

pytestmark = pytest.mark.slow

SIDES = ("", "teacher_")


def samples(batch, row=0):
    return [last_turns(batch, prefix)[row] for prefix in SIDES]


def shown(name, ids):
    return "".join(tokenizer(name).convert_ids_to_tokens(ids))


@pytest.mark.parametrize(
    "name", [name for name in NAMES if name not in LOSSY and tokenizer(name).chat_template]
)
@pytest.mark.parametrize("answer", ["Blue, mostly.", "12 of them"])
def test_each_model_reads_what_its_own_template_writes(name, answer):
    row, pair = chat("What colour is the sky?", answer), aligner("gpt2", name)
    context, completion = samples(GOLDCollator(pair)([row]))[1]
    whole = tokenizer(name).apply_chat_template(row["messages"], return_dict=False)
    assert context + completion == whole[: len(context + completion)]
    assert spell(pair.teacher, completion).removeprefix(b" ") == answer.encode()
    assert completion[-1] == pair.teacher.stop_ids[0]


def test_a_model_without_a_template_gets_the_plain_one():
    context, completion = samples(GOLDCollator(aligner("pythia", "bytes"))([chat("Hi?", "\nHello")]))[0]
    assert tokenizer("pythia").decode(context) == "User:\nHi?\n\nAssistant:\n"
    assert tokenizer("pythia").decode(completion) == "\nHello<|endoftext|>"


@pytest.mark.parametrize("name", [name for name in NAMES if name not in LOSSY])
@pytest.mark.parametrize("completion", ["s", " sat", "12", "\n  x"])
def test_plain_text_gains_no_space_and_ends_with_eos(name, completion):
    pair = aligner(name, "bytes")
    context, ids = samples(GOLDCollator(pair)([{"prompt": "The cat", "completion": completion}]))[0]
    assert context == tokenizer(name)("The cat")["input_ids"]
    assert spell(pair.student, ids) == completion.encode()
    assert ids[-1] == tokenizer(name).eos_token_id


@pytest.mark.parametrize("name", NAMES)
def test_content_that_looks_special_is_text(name):
    pair, eos = aligner(name, "gpt2"), tokenizer(name).eos_token
    collator = pickle.loads(pickle.dumps(GOLDCollator(pair)))
    context, completion = samples(collator([chat(f"Say {eos} now", f"It is {eos}.")]))[0]
    plain_context, _ = samples(collator([chat("Say it now", "")]))[0]
    specials = set(pair.student.core.special_ids())
    assert [id for id in context if id in specials] == [id for id in plain_context if id in specials]
    assert not specials & set(completion[:-1])
    if name not in LOSSY:
        assert f"Say {eos} now".encode() in spell(pair.student, context)
        assert spell(pair.student, completion).strip() == f"It is {eos}.".encode()


def test_a_think_block_is_context_unless_the_answer_has_its_own():
    collator = GOLDCollator(aligner("bytes", "pieces"))
    batch = collator([chat("Q", "A"), chat("Q", "<think>hm</think>A")])
    assert shown("bytes", samples(batch, 0)[0].context).endswith("assistantĊ<think></think>")
    assert shown("bytes", samples(batch, 1)[0].context).endswith("assistantĊ")
    assert shown("bytes", unpad_prompts(batch, "")[0]).endswith("assistantĊ")


def test_a_rows_template_options_reach_the_template():
    configured = copy.deepcopy(tokenizer("bytes"))
    configured.chat_template += "{{ tools[0].name if tools }}{{ '<think></think>' if skip_thinking }}"
    row = {**chat("Q", "A"), "tools": '[{"name": "abacus"}]', "chat_template_kwargs": {"skip_thinking": True}}
    context, _ = samples(GOLDCollator(Aligner(configured, tokenizer("pieces")))([row]))[0]
    assert configured.decode(context).endswith("assistant\nabacus<think></think>")


def test_every_shape_of_a_conversation_gives_the_same_batch():
    user, assistant = chat("Why?", "Because.")["messages"]
    rows = [
        {"messages": [user, assistant], "prompt": "ignored", "other": 3},
        {"prompt": [user], "completion": [assistant], "messages": None},
        {"prompt": [user], "completion": "Because."},
        {"prompt": "Why?", "completion": [assistant]},
        {"conversations": [{"from": "Human", "value": "Why?"}, {"from": "gpt", "value": "Because."}]},
        {
            "instruction": "Why?",
            "input": "",
            "output": "Because.",
            "text": "### Instruction: Why? ### Response: Because.",
        },
        {" Question": "Why?", "ANSWER": "Because.", "image": None},
        {"prompt": json.dumps([user]), "completion": json.dumps([assistant])},
        {"messages": json.dumps([user, assistant])},
        {
            "messages": [
                {"Role": "USER", "content": [{"type": "text", "text": part} for part in ("Wh", "y?")]},
                assistant,
            ]
        },
    ]
    batch = GOLDCollator(aligner("bytes", "pieces"), pad_to_multiple_of=16)(rows)
    assert all((values == values[0]).all() for values in batch.values())
    assert batch["input_ids"].shape[1] % 16 == batch["teacher_labels"].shape[1] % 16 == 0


def test_columns_can_be_named_and_numbers_are_text():
    pair = aligner("bytes", "pieces")
    expected = samples(GOLDCollator(pair)([chat("Add\n\n2 and 2", "4")]))
    named = GOLDCollator(pair, dataset_prompt_field="Task", dataset_completion_field="sum")
    assert samples(named([{"Task": "Add\n\n2 and 2", "sum": 4.0, "prompt": "other"}])) == expected
    assert samples(GOLDCollator(pair)([{"instruction": "Add", "input": "2 and 2", "output": 4}])) == expected
    named = GOLDCollator(pair, dataset_prompt_field="input", dataset_completion_field="context")
    assert samples(named([{"input": "Add\n\n2 and 2", "context": 4}])) == expected
    with pytest.raises(ValueError, match="no prompt to answer"):
        GOLDCollator(pair, dataset_completion_field="label")([{"text": "Q", "label": "A"}])
    turns = {"turns": chat("Add\n\n2 and 2", 4)["messages"]}
    assert samples(GOLDCollator(pair, dataset_messages_field="turns")([turns])) == expected


def test_it_works_in_a_plain_loader_with_workers():
    collator, rows = GOLDCollator(aligner("bytes", "pieces")), [chat("Q", "A" * n) for n in range(1, 5)]
    batches = list(torch.utils.data.DataLoader(rows, batch_size=2, collate_fn=collator, num_workers=1))
    assert samples(batches[1], 1) == samples(collator(rows), 3)


def test_plain_documents_are_supervised_from_their_first_token():
    batch = GOLDCollator(aligner("gpt2", "pieces"), dataset_text_field="body")([{"body": "Once"}])
    assert samples(batch)[0] == ([50256], [*encode("gpt2", "Once"), 50256])
    assert samples(batch)[1].context == [1]


def test_saved_truncation_and_padding_are_ignored():
    configured = copy.deepcopy(tokenizer("bytes"))
    configured.backend_tokenizer.enable_truncation(2)
    configured.backend_tokenizer.enable_padding(length=50)
    row = [chat("A long enough question", "A long enough answer")]
    expected = GOLDCollator(aligner("bytes", "pieces"))(row)
    assert samples(GOLDCollator(Aligner(configured, tokenizer("pieces")))(row)) == samples(expected)


@pytest.mark.parametrize("mode", ["keep_start", "keep_end"])
@pytest.mark.parametrize("prompt_words", [1, 8, 100])
@pytest.mark.parametrize("answer_words", [1, 100])
def test_truncation_keeps_both_sides_on_the_same_text(mode, prompt_words, answer_words):
    pair = aligner("gpt2", "pieces")
    answer = "".join(f" zebra{number}" for number in range(answer_words))
    collator = GOLDCollator(pair, max_length=40, max_completion_length=16, truncation_mode=mode)
    batch = collator([{"prompt": "why " * prompt_words + "end", "completion": answer}])
    ours, theirs = samples(batch)
    assert max(batch["input_ids"].shape[1], batch["teacher_input_ids"].shape[1]) <= 40
    assert ours.context
    assert theirs.context
    text = spell(pair.student, ours.completion).decode()
    assert text == spell(pair.teacher, theirs.completion).decode() != ""
    assert answer.startswith(text) if mode == "keep_start" else answer.endswith(text)
    assert pair.align([ours.completion], [theirs.completion]).stopped[0] == (
        mode == "keep_end" or text == answer
    )
    prompt = unpad_prompts(batch, "teacher_")[0]
    assert (len(prompt) <= 24, prompt[0], spell(pair.teacher, prompt)[-3:]) == (True, 1, b"end")


def test_the_sampler_keeps_its_ids_and_the_other_model_reads_their_text():
    pair = aligner("bytes", "pieces")
    collator = GOLDCollator(pair)
    batch = {**collator([chat("One"), chat("Two", "kept"), chat("Three")]), "score": "extra"}
    letters = [id for letter in "the" for id in encode("bytes", letter)]
    cut_character = encode("bytes", "a中")[:-1]
    filled = collator.with_completions(batch, [[*letters, 0, 0, 40], None, cut_character])
    assert samples(filled, 0)[0] == (unpad_prompts(batch, "")[0], [*letters, 0])
    assert shown("pieces", samples(filled, 0)[1].completion) == "▁the</s>"
    assert samples(filled, 1) == samples(batch, 1)
    assert samples(filled, 2)[0].completion == cut_character
    assert shown("pieces", samples(filled, 2)[1].completion) == "▁a"
    assert (filled["score"], filled["has_completion"].all()) == ("extra", True)

    from_teacher = collator.with_completions(batch, [[*encode("pieces", "the"), 2]] * 3, sampled_by="teacher")
    assert shown("bytes", samples(from_teacher)[0].completion) == "the<|end|>"


def test_with_one_tokenizer_the_teacher_reads_the_sampled_ids():
    collator, sampled = GOLDCollator(aligner("bytes", "bytes")), [200, 201, 1, 200, 0]
    filled = collator.with_completions(collator([chat("One")]), torch.tensor([sampled]))
    assert samples(filled)[0] == samples(filled)[1]
    assert samples(filled)[1].completion == sampled


def two_answers(role):
    return {"messages": [*chat("Q")["messages"], {"role": role, "content": "A"}, *chat("R", "B")["messages"]]}


@pytest.mark.parametrize("role", ["assistant.", "asistant", "assistent"])
def test_a_mistyped_assistant_is_named(role):
    with pytest.raises(ValueError, match=f"is from '{role}', whose turns are not taught"):
        GOLDCollator(aligner("bytes", "pieces"))([two_answers(role)])


def test_a_role_in_full_width_letters_is_read():
    collator = GOLDCollator(aligner("bytes", "pieces"))
    wide = "".join(chr(ord(letter) + 0xFEE0) for letter in "assistant")
    ours, plain = (collator([two_answers(role)])["input_ids"].tolist() for role in (wide, "assistant"))
    assert ours == plain


def test_the_reader_never_passes_its_context_length():
    collator = GOLDCollator(aligner("gpt2", "pieces"))
    filled = collator.with_completions(
        collator([chat("One")]), [encode("gpt2", "zebra " * 20)], reader_max_length=30
    )
    assert filled["teacher_input_ids"].shape[1] == 30


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"ask": "Why?"}, r"has only \['ask'\]"),
        ({"messages": []}, "non-empty list"),
        ({"messages": [{"speaker": "human"}]}, r"messages\[0\] must have a 'role'"),
        ({"messages": [{"role": "user"}]}, r"\['content'\] must be text, got None"),
        ({"messages": chat("Q", "A")["messages"][1:]}, "a turn before"),
        ({"conversations": [{"from": "narrator", "value": "Once"}]}, "is from 'narrator'"),
        ({"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]}, "type 'input_audio'"),
        ({**chat("Q", "A"), "audio": [0.1]}, "holds 'audio'"),
        ({"text": "x" * 10_000_001}, "limit of 10,000,000 characters"),
        ({"prompt": "Q", "completion": chat("Q")["messages"]}, "must end with an assistant"),
        ({"prompt": "Q", "completion": "\ud800"}, "lone surrogate"),
        ({"prompt": "Q", "weight": -1}, "'weight' must be"),
        ("text", "mapping of columns"),
    ],
)
def test_bad_rows_are_explained(row, message):
    with pytest.raises(ValueError, match=message):
        GOLDCollator(aligner("bytes", "pieces"))([row])


@pytest.mark.parametrize(
    ("row", "same"),
    [
        ({"Prompt": "Who?", "Answer": "Mia"}, {"prompt": "Who?", "completion": "Mia"}),
        ({**chat("Who?"), "answer": "Mia"}, chat("Who?", "Mia")),
        ({"question": "Who?", "passage": "It is Mia.", "answer": "Mia"}, chat("Who?\n\nIt is Mia.", "Mia")),
        ({"question": "Who?", "answer": {"text": ["Mia"], "answer_start": [0]}}, chat("Who?", "Mia")),
        (
            {"instruction": "Rate it.", "text": "A fine film.", "answer": None},
            chat("Rate it.\n\nA fine film."),
        ),
        ({"question": "Good?", "article": "A fine film.", "Answer": " "}, chat("Good?\n\nA fine film.")),
    ],
)
def test_a_loop_of_ones_own_reads_every_shape_whole(row, same):
    collator = GOLDCollator(aligner("bytes", "pieces"))
    found, wanted = collator([row]), collator([same])
    assert all(found[key].equal(wanted[key]) for key in ("input_ids", "labels", "teacher_input_ids"))


def test_a_loss_of_ones_own_names_the_options_that_only_the_trainer_applies():
    with pytest.warns(UserWarning, match="hidden_state_weight is applied by GOLDTrainer"):
        DistillationLoss(aligner("bytes", "pieces"), GOLDConfig(hidden_state_weight=10, use_cpu=True))
