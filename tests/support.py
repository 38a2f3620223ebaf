"""Tokenizers, texts and tiny models for the tests."""

import functools
import json
import os
import random
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

from gold import Aligner, GOLDTrainer
from gold.data.tensors import last_turns

ROOT = Path(__file__).parent.parent
HUB = {
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "pythia": "EleutherAI/pythia-70m",
    "gpt2": "openai-community/gpt2",
    "t5": "google-t5/t5-small",
    "xlm-r": "FacebookAI/xlm-roberta-base",
}
LOSSY = ("t5", "xlm-r")

# A folder with `tokenizers/NAME/` and `texts.jsonl` widens the tests that run on every pair.
EXTRA = Path(os.environ["GOLD_TEST_DATA"]) if os.environ.get("GOLD_TEST_DATA") else None
FOLDERS = {path.name: path for path in sorted(EXTRA.glob("tokenizers/*"))} if EXTRA else {}
NAMES = [*HUB, "bytes", "pieces", *FOLDERS]

TEXTS = [
    "Hugging Face distils 204 apples into 20.",
    "12 + 345 = 357\n\n\tdef f(x):\n        return x  # done\n",
    " one leading space",
    "\nleading newline",
    "今天天气很好，我们去公园散步吧。 GitHub 上见",
    "Привет, мир! Ça va? Grüße aus Köln.",
    "مرحبا بالعالم שלום עולם नमस्ते दुनिया",
    "👩‍👩‍👧 🎉🎉 ∑ x² ≠ ∞",
    "cafe\u0301 \u09df \u0644\u0651\u064e a▁b a\x04b",
    "=>" * 200,
]
if EXTRA:
    TEXTS += [json.loads(line)["text"] for line in (EXTRA / "texts.jsonl").read_text("utf-8").splitlines()]

# Both trim the answer. One inserts a think block and has an end of turn that is not its EOS.
THINKING_TEMPLATE = (
    "{% for m in messages %}<|turn|>{{ m.role + '\n' }}"
    "{% if m.role == 'assistant' and '<think>' not in m.content %}<think></think>{% endif %}"
    "{{ m.content | trim }}<|end|>{{ '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>{{ 'assistant\n' }}{% endif %}"
)
SPACED_TEMPLATE = (
    "<s>{% for m in messages %}{% if m.role == 'system' %}{{ raise_exception('no system role') }}"
    "{% elif m.role == 'user' %}[INST] {{ m.content }}[/INST]"
    "{% else %} {{ m.content | trim }}</s>{% endif %}{% endfor %}"
)


def demo_rows():
    return [json.loads(line) for line in (ROOT / "examples/demo/data/train.jsonl").read_text().splitlines()]


def chat(question, answer=None):
    turns = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    return {"messages": turns[: 1 if answer is None else 2]}


def _corpus():
    return [turn["content"] for row in demo_rows() for turn in row["messages"]] + ["12 204 20 345"] * 40


def _byte_level():
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=700,
        special_tokens=["<|eos|>", "<|turn|>", "<|end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
    )
    backend.train_from_iterator(_corpus(), trainer)
    backend.add_tokens(["<think>", "</think>"])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|eos|>", chat_template=THINKING_TEMPLATE
    )


def _sentencepiece():
    specials = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]"]
    backend = Tokenizer(models.BPE(unk_token="<unk>", byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Metaspace(prepend_scheme="first"), pre_tokenizers.Digits(individual_digits=True)]
    )
    backend.normalizer = normalizers.Sequence([])
    reserved = specials + [f"<0x{byte:02X}>" for byte in range(256)]
    backend.train_from_iterator(
        _corpus()[::2] + _corpus()[1:99:2], trainers.BpeTrainer(vocab_size=800, special_tokens=reserved)
    )
    pipeline = json.loads(backend.to_str())
    pipeline["added_tokens"] = pipeline["added_tokens"][: len(specials)]
    backend = Tokenizer.from_str(json.dumps(pipeline))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    backend.decoder = decoders.Sequence(steps)
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<s>",
        eos_token="</s>",
        unk_token="<unk>",
        chat_template=SPACED_TEMPLATE,
    )


def _random_text(generator, length):
    return "".join(generator.choices(["a", "b", "ab", "c", "1", "2", " ", "é", "中", "\n"], k=length))


def _random_tokenizer(generator):
    """Few letters and many merges, so that two of them cross all the time."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(False, use_regex=generator.random() < 0.5)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=generator.randint(270, 450),
        special_tokens=["<eos>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
    )
    backend.train_from_iterator([_random_text(generator, 40) for _ in range(40)], trainer)
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<eos>")


def random_pair(seed):
    """An aligner of two random tokenizers, and texts for them."""
    generator = random.Random(seed)
    pair = Aligner(_random_tokenizer(generator), _random_tokenizer(generator))
    return pair, [_random_text(generator, 30) for _ in range(8)]


@functools.cache
def tokenizer(name):
    """Shared between tests, so copy it before changing it. "bytes" and "pieces" are trained here."""
    small = {"bytes": _byte_level, "pieces": _sentencepiece}
    return small[name]() if name in small else AutoTokenizer.from_pretrained({**HUB, **FOLDERS}[name])


@functools.lru_cache(maxsize=8)
def aligner(student, teacher):
    return Aligner(tokenizer(student), tokenizer(teacher))


def encode(name, text):
    return tokenizer(name)(text, add_special_tokens=False, verbose=False)["input_ids"]


def spell(vocabulary, ids):
    return b"".join(map(vocabulary.core.token_bytes, ids))


def tiny_model(name, kind="llama", seed=0, padding=8, **settings):
    """A random model over a tokenizer, with a padded head and far from uniform predictions."""
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
    if kind not in ("gpt2", "gpt_neox"):
        sizes |= {"num_key_value_heads": 2, "head_dim": 16}
    tokens = tokenizer(name)
    ids = {"bos_token_id": tokens.bos_token_id, "eos_token_id": tokens.eos_token_id, "pad_token_id": None}
    config = AutoConfig.for_model(
        kind, vocab_size=len(tokens) + padding, initializer_range=0.3, **{**sizes, **ids, **settings}
    )
    torch.manual_seed(seed)
    return AutoModelForCausalLM.from_config(config)


def save_model(folder, name, **settings):
    tiny_model(name, **settings).save_pretrained(folder)
    tokenizer(name).save_pretrained(folder)
    return str(folder)


def random_logits(pair, batch, spread=3.0, dtype=torch.float64, padding=(0, 0)):
    """Logits that favour the realised tokens, so that merged vectors keep a size worth testing."""
    generator, sides = torch.Generator().manual_seed(0), []
    for vocabulary, key, extra in zip(
        (pair.student, pair.teacher), ("labels", "teacher_labels"), padding, strict=True
    ):
        width, following = len(vocabulary.core) + extra, batch[key].roll(-1, 1).clamp(min=0)
        logits = spread * torch.randn(*following.shape, width, generator=generator, dtype=torch.float64)
        likely = logits.logsumexp(-1, keepdim=True) + torch.randn(*following.shape, 1, generator=generator)
        sides.append(logits.scatter(-1, following[..., None], likely).to(dtype))
    return sides[0].requires_grad_(), sides[1]


UNEQUAL = [
    chat("A", "Yes."),
    chat("Why so?", "Because 204 zebras ran far away today."),
    chat("B", "12"),
    demo_rows()[1],
]
ONE_SGD_STEP = {"optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0.0, "max_steps": 1}


class Recording(GOLDTrainer):
    """Keeps the batches that reach the loss."""

    def compute_loss(self, model, inputs, *args, **kwargs):
        self.batches = [*getattr(self, "batches", []), inputs]
        return super().compute_loss(model, inputs, *args, **kwargs)

    def samples(self, prefix=""):
        return [sample for batch in self.batches for sample in last_turns(batch, prefix)]


def weights(model):
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])


def losses(trainer):
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
