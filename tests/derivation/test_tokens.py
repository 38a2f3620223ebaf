"""Another tokenizer, and a vocabulary that is fitted to the data."""

import copy
import json
import random

import pytest
import torch
from families import family
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig, pipeline

import gold
from gold.derivation import embeddings, merges
from gold.derivation.tokenizer import shared_ids
from gold.models.derived import Derived
from gold.tokens.vocabulary import Vocabulary
from support import FOLDERS, LOSSY, TEXTS, chat, demo_rows, random_pair, save_model, tiny_model, tokenizer

ROWS = demo_rows()[:40]
WORDS = ["नमस्ते", "दुनिया", "पानी", "किताब", "घर", "सूरज"]
HINDI = [{"text": " ".join(random.Random(seed).choices(WORDS, k=12))} for seed in range(30)]
PARSING = {"start_anchor": "assistant\n", "fields": {"content": {"content": "text"}}}


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)


def rows_of(model):
    return torch.cat([model.get_input_embeddings().weight, model.get_output_embeddings().weight], dim=1)


def ids_of(tokens, text):
    return tokens(text, add_special_tokens=False)["input_ids"]


def bare(name, folder):
    """That tokenizer with no chat template, and with no model beside it."""
    tokens = copy.deepcopy(tokenizer(name))
    tokens.chat_template = None
    tokens.save_pretrained(folder)
    return folder


@pytest.mark.parametrize("is_tied", [True, False])
@pytest.mark.parametrize(("own", "other"), [("bytes", "pieces"), ("pieces", "bytes")])
def test_shared_tokens_keep_their_rows_and_the_stop_token_its_role(own, other, is_tied, tmp_path):
    source = save_model(tmp_path / "source", own, tie_word_embeddings=is_tied)
    donor = save_model(tmp_path / "donor", other, padding=24)
    summary = gold.derive(source, tmp_path / "new", ROWS, tokenizer=donor)
    (old, _), (new, tokens) = load(source), load(tmp_path / "new")
    aligner = gold.Aligner(tokens, source)
    assert len(aligner.matches) > 300
    assert torch.equal(rows_of(new)[aligner.matches[:, 0]], rows_of(old)[aligner.matches[:, 1]])
    assert set(summary.transplant.new_ids).isdisjoint(aligner.matches[:, 0].tolist())
    assert (new.get_input_embeddings().weight is new.get_output_embeddings().weight) == is_tied
    # As a draft of the other model needs it.
    assert tokens.get_vocab() == tokenizer(other).get_vocab()
    assert tokens.chat_template == tokenizer(other).chat_template
    assert new.config.vocab_size == len(tokens) + 24
    stops = torch.tensor(new.generation_config.eos_token_id).reshape(-1).tolist()
    assert stops[0] == aligner.student.stop_ids[0]
    assert new.config.bos_token_id == new.generation_config.bos_token_id == tokens.bos_token_id


def test_a_tokenizer_without_a_template_gets_the_sources_and_its_special_tokens(tmp_path):
    model = tiny_model("bytes")
    the = tokenizer("bytes").convert_tokens_to_ids("Ġthe")
    model.generation_config = GenerationConfig(
        eos_token_id=[2, 0], suppress_tokens=[the], repetition_penalty=1.1
    )
    model.save_pretrained(tmp_path / "source")
    tokenizer("bytes").save_pretrained(tmp_path / "source")
    gold.derive(tmp_path / "source", tmp_path / "new", ROWS, tokenizer=bare("pieces", tmp_path / "pieces"))
    new, tokens = load(tmp_path / "new")
    assert tokens.chat_template == tokenizer("bytes").chat_template
    for special in ("<|turn|>", "<|end|>", "<|eos|>"):
        ids = [each.convert_tokens_to_ids(special) for each in (tokens, tokenizer("bytes"))]
        assert ids_of(tokens, special) == ids[:1]
        assert torch.equal(rows_of(new)[ids[0]], rows_of(model)[ids[1]])
    generation = new.generation_config
    assert tokens.convert_ids_to_tokens(generation.eos_token_id)[:2] == ["<|end|>", "<|eos|>"]
    assert tokens.convert_ids_to_tokens(generation.suppress_tokens) == ["▁the"]
    assert generation.repetition_penalty == 1.1
    reply = pipeline("text-generation", tmp_path / "new")(chat("Hi")["messages"], max_new_tokens=2)
    assert reply[0]["generated_text"][-1]["role"] == "assistant"


def test_a_head_with_a_bias_keeps_it(tmp_path, teacher):
    model = tiny_model("bytes", "phi")
    torch.nn.init.normal_(model.lm_head.bias)
    model.save_pretrained(tmp_path / "source")
    tokenizer("bytes").save_pretrained(tmp_path / "source")
    gold.derive(tmp_path / "source", tmp_path / "new", ROWS, tokenizer=teacher)
    new, old = gold.Aligner(teacher, tmp_path / "source").matches.T
    assert torch.equal(load(tmp_path / "new")[0].lm_head.bias[new], model.lm_head.bias[old])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt2", "t5", *FOLDERS])
def test_real_tokenizers_load_as_they_were_given(name, student, tmp_path):
    tokenizer(name).save_pretrained(tmp_path / "other")
    gold.derive(student, tmp_path / "new", ROWS, tokenizer=tmp_path / "other")
    model, tokens = load(tmp_path / "new")
    assert [ids_of(tokens, text) for text in TEXTS] == [ids_of(tokenizer(name), text) for text in TEXTS]
    prompt = tokens.apply_chat_template(
        chat("Hi")["messages"], add_generation_prompt=True, return_tensors="pt"
    )
    assert model(input_ids=prompt["input_ids"]).logits.isfinite().all()


def test_the_regression_finds_how_rows_follow_from_pieces_and_from_a_donor():
    """Here a token's row is twice its first byte's, plus a part that only the donor knows."""
    old, new = (Vocabulary("model", tokenizer(name), (), None, True) for name in ("smollm2", "gpt2"))
    texts = {**embeddings.ids_by_bytes(old), **embeddings.ids_by_bytes(new)}
    model, generator = tiny_model("smollm2", tie_word_embeddings=True), torch.Generator().manual_seed(0)
    of_bytes, meanings = (
        torch.randn(256, 32, generator=generator),
        torch.randn(len(texts), 32, generator=generator),
    )
    true = {text: 2 * of_bytes[text[0]] + meaning for text, meaning in zip(texts, meanings, strict=True)}
    donor = embeddings.Donor(meanings, {text: number for number, text in enumerate(texts)})
    for text, id in embeddings.ids_by_bytes(old).items():
        model.get_input_embeddings().weight.data[id] = true[text]
    shared = dict(gold.Aligner(tokenizer("gpt2"), tokenizer("smollm2")).matches.tolist())
    wanted = {id: true[text] for text, id in embeddings.ids_by_bytes(new).items() if id not in shared}
    errors = []

    def error():
        found = model.get_input_embeddings().weight[list(wanted)]
        errors.append(float((found - torch.stack(list(wanted.values()))).square().mean()))
        return errors[-1]

    with torch.no_grad():
        result = embeddings.transplant(model, old, new, len(new.core), shared, donor, error)
        assert result.start == embeddings.REGRESSION
        assert error() == min(errors) < 0.3 * errors[0]


@pytest.mark.parametrize("name", ["bytes", "pieces"])
def test_added_tokens_shorten_the_data_and_leave_other_text_alone(name, tmp_path):
    source = save_model(tmp_path / "source", name, padding=0)
    summary = gold.derive(source, tmp_path / "new", HINDI, add_tokens=20)
    (old, old_tokens), (new, tokens) = load(source), load(tmp_path / "new")
    assert len(tokens) == new.config.vocab_size == len(old_tokens) + 20
    assert len(tokens.added_tokens_decoder) == len(old_tokens.added_tokens_decoder), "they are real merges"
    assert summary.transplant.new_ids == list(range(len(old_tokens), len(tokens)))
    assert summary.after.tokens_per_byte < 0.5 * summary.before.tokens_per_byte
    assert torch.equal(rows_of(new)[: len(old_tokens)], rows_of(old))
    turns = demo_rows()[0]["messages"]
    assert tokens.apply_chat_template(turns) == old_tokens.apply_chat_template(turns)
    for text in TEXTS:
        assert tokens.decode(ids_of(tokens, text)) == old_tokens.decode(ids_of(old_tokens, text))


@pytest.mark.parametrize("name", ["bytes", "pieces", "smollm2", *FOLDERS])
def test_dropped_tokens_change_nothing_for_the_data_and_any_text_round_trips(name, tmp_path):
    source = save_model(tmp_path / "source", name)
    rows = ROWS[:9]
    summary = gold.derive(source, tmp_path / "new", rows, drop_unused_tokens=True)
    (old, old_tokens), (new, tokens) = load(source), load(tmp_path / "new")
    assert len(tokens) == new.config.vocab_size < 0.95 * len(old_tokens)
    assert summary.transplant.new_ids == []
    assert summary.after.bits_per_byte <= summary.before.bits_per_byte
    for row in rows if old_tokens.chat_template else ():
        ids, old_ids = (each.apply_chat_template(row["messages"]).input_ids for each in (tokens, old_tokens))
        assert torch.equal(rows_of(new)[ids], rows_of(old)[old_ids])
    for text in TEXTS:
        assert tokens.decode(tokens(text).input_ids) == old_tokens.decode(old_tokens(text).input_ids)
    assert tokens.eos_token_id in torch.tensor(new.generation_config.eos_token_id).reshape(-1)


@pytest.mark.parametrize("seed", range(12))
def test_each_added_merge_saves_the_most_and_dropping_keeps_the_splits(seed):
    pair, texts = random_pair(seed)
    backend = pair.student.tokenizer.backend_tokenizer

    def size(tokens):
        return sum(len(tokens.encode(text).ids) for text in texts)

    sizes, pipeline = [size(backend)], None
    for count in range(1, 6):
        pipeline = json.loads(backend.to_str())
        if merges.add_tokens(pipeline, merges.count_words(backend, texts), count) == count:
            sizes.append(size(Tokenizer.from_str(json.dumps(pipeline))))
    assert sizes == sorted(set(sizes), reverse=True)

    grown = Tokenizer.from_str(json.dumps(pipeline))
    merges.drop_tokens(pipeline, {id for text in texts[:3] for id in grown.encode(text).ids})
    small = Tokenizer.from_str(json.dumps(pipeline))
    assert small.get_vocab_size() < grown.get_vocab_size()
    assert [small.encode(text).tokens for text in texts[:3]] == [
        grown.encode(text).tokens for text in texts[:3]
    ]
    assert [small.decode(small.encode(text).ids) for text in texts + TEXTS] == texts + TEXTS


def test_fewer_tokens_than_were_asked_for_are_reported(student, tmp_path):
    with pytest.warns(UserWarning, match=r"only \d+ new tokens would shorten"):
        summary = gold.derive(student, tmp_path / "new", HINDI, add_tokens=5000)
    assert 0 < len(summary.transplant.new_ids) < 100


def test_only_bpe_can_be_fitted(student, tmp_path):
    tokenizer(LOSSY[0]).save_pretrained(tmp_path / "unigram")
    with pytest.raises(ValueError, match="only in plain BPE"):
        gold.derive(student, tmp_path / "new", HINDI, tokenizer=tmp_path / "unigram", add_tokens=5)


def test_a_family_that_transformers_gives_its_own_rules_is_refused_another_tokenizer(teacher, tmp_path):
    source = save_model(tmp_path / "source", "bytes", kind="qwen2")
    with pytest.raises(ValueError, match="cannot safely give this tokenizer to a Qwen2ForCausalLM"):
        gold.derive(source, tmp_path / "new", tokenizer=teacher)
    assert gold.derive(source, tmp_path / "new", HINDI, add_tokens=5).transplant.new_ids


def test_a_lent_template_keeps_the_tokens_that_it_names_by_their_role(tmp_path):
    source = save_model(tmp_path / "source", "bytes")
    own = AutoTokenizer.from_pretrained(source, eot_token="<|end|>")
    own.chat_template = own.chat_template.replace("<|end|>", "{{ eot_token }}")
    own.save_pretrained(source)
    gold.derive(source, tmp_path / "new", ROWS, tokenizer=bare("pieces", tmp_path / "pieces"))
    (model, tokens), turns = load(tmp_path / "new"), ROWS[0]["messages"]
    assert tokens.apply_chat_template(turns, tokenize=False) == own.apply_chat_template(turns, tokenize=False)
    assert tokens.convert_ids_to_tokens(model.generation_config.eos_token_id)[0] == "<|end|>"


def test_fitting_keeps_the_settings_of_the_tokenizer_and_of_generation(tmp_path):
    model = tiny_model("bytes")
    model.generation_config.sequence_bias = [[[tokenizer("bytes").convert_tokens_to_ids("Ġthe")], -2.0]]
    model.save_pretrained(tmp_path / "source")
    tokenizer("bytes").save_pretrained(tmp_path / "source")
    settings = {"truncation_side": "left", "extra_special_tokens": ["<|turn|>"], "response_template": PARSING}
    AutoTokenizer.from_pretrained(tmp_path / "source", **settings).save_pretrained(tmp_path / "source")
    gold.derive(tmp_path / "source", tmp_path / "new", ROWS, add_tokens=3, drop_unused_tokens=True)
    new, tokens = load(tmp_path / "new")
    assert new.generation_config.sequence_bias == [[[tokens.convert_tokens_to_ids("Ġthe")], -2.0]]
    assert (tokens.truncation_side, "<|turn|>" in tokens.all_special_tokens) == ("left", True)
    assert tokens.response_template == PARSING
    gold.derive(tmp_path / "source", tmp_path / "lent", ROWS, tokenizer=bare("pieces", tmp_path / "bare"))
    assert load(tmp_path / "lent")[1].response_template == PARSING


@pytest.mark.parametrize(
    ("name", "tags"),
    [
        ("mistral_medium_3_5", ["[THINK]", "[/THINK]", "[TOOL_CALLS]"]),
        ("gptoss", ["<|start|>", "<|channel|>", "<|message|>", "<|call|>"]),
    ],
)
def test_the_special_tokens_that_a_student_must_write_are_new_tokens(name, tags, student, tmp_path):
    family(name).save_pretrained(tmp_path / "other")
    gold.derive(student, tmp_path / "new", ROWS, tokenizer=tmp_path / "other")
    assert set(family(name).convert_tokens_to_ids(tags)) <= set(
        Derived.find(str(tmp_path / "new"), {}).new_ids
    )


def test_a_draft_has_no_row_that_its_large_model_lacks(student, tmp_path):
    large, tokens = tiny_model("pieces", padding=0), copy.deepcopy(tokenizer("pieces"))
    tokens.add_special_tokens({"additional_special_tokens": ["<image_soft_token>"]})
    for part in (large, tokens):
        part.save_pretrained(tmp_path / "large")
    gold.derive(student, tmp_path / "draft", ROWS, tokenizer=tmp_path / "large")
    prompt, draft = torch.tensor([[1, 300, 301]]), load(tmp_path / "draft")[0]
    assisted = large.generate(prompt, assistant_model=draft, max_new_tokens=4)
    assert torch.equal(assisted, large.generate(prompt, max_new_tokens=4))


def test_tool_calls_count_as_text(student, tmp_path):
    call = {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"name": "f", "arguments": {"to": "Zqxj,Zqxj,Zqxj"}}],
    }
    rows = [{"messages": [{"role": "user", "content": "abcdefghi"[n]}, call]} for n in range(9)]
    gold.derive(student, tmp_path / "new", rows, add_tokens=4)
    assert len(ids_of(load(tmp_path / "new")[1], "Zqxj")) == 1


def test_both_tokenizers_are_measured_on_the_same_bytes(tmp_path, monkeypatch):
    source, scored = save_model(tmp_path / "source", "bytes", kind="gpt2", n_positions=64), []

    def noting(logits, ids, **options):
        scored.append(ids.tolist())
        return torch.nn.functional.cross_entropy(logits, ids, **options)

    monkeypatch.setattr("gold.derivation.texts.cross_entropy", noting)
    gold.derive(source, tmp_path / "new", [{"text": "नमस्ते दुनिया " * 40}], add_tokens=12)
    assert len(scored[-1]) < len(scored[0])
    assert load(tmp_path / "new")[1].decode(scored[-1]) == tokenizer("bytes").decode(scored[0])


@pytest.mark.slow
def test_a_token_that_the_source_has_but_never_writes_starts_as_a_new_one():
    old, new = (Vocabulary("model", tokenizer(name), (), None, True) for name in ("pythia", "smollm2"))
    indent = "ĊĠĠĠ"
    assert tokenizer("pythia").get_vocab()[indent] not in ids_of(tokenizer("pythia"), "a\n   ")
    assert tokenizer("smollm2").get_vocab()[indent] not in shared_ids(new, old)
    assert len(shared_ids(old, old)) == len(tokenizer("pythia"))
