"""Tokenizers and random models in the shapes of Llama 3.2 1B and Qwen3 4B, made with no network."""

from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import torch
import transformers
from common import demo_answers, make_rows
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

ROLES = ("student", "teacher")
STOP = "<|end_of_text|>"
_WORDS = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,DIGITS}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"


@dataclass(frozen=True)
class Shape:
    kind: str
    ids: int
    digits: int
    """The most in one token."""
    hidden_size: int
    intermediate_size: int
    layers: int
    heads: int
    head_size: int


REAL = Shape("llama", 128256, 3, 2048, 8192, 16, 32, 64), Shape("qwen3", 151936, 1, 2560, 9728, 36, 32, 128)
REDUCED = Shape("llama", 1024, 3, 64, 128, 2, 4, 16), Shape("qwen3", 1280, 1, 96, 128, 2, 4, 16)


def learn_tokenizer(shape: Shape) -> Any:
    """From the demo's prose and installed source files. Each kind reads other files, so the two differ."""
    files = sorted(
        path for library in (torch, transformers) for path in Path(library.__file__).parent.rglob("*.py")
    )
    files = [path for place, path in enumerate(files) if place % 8 != shape.digits][: shape.ids // 20]
    texts = [*demo_answers() * 20, *(path.read_text("utf-8") for path in files)]
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(_WORDS.replace("DIGITS", str(shape.digits))), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=shape.ids,
        special_tokens=[STOP],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        max_token_length=64,
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=STOP)


@dataclass(frozen=True)
class Standins:
    """The two models. `folders` hold their tokenizers, and copies of them with only two layers."""

    scratch: Path
    reduced: bool

    @property
    def device(self) -> str:
        return "cpu" if self.reduced else "cuda"

    @property
    def shapes(self) -> tuple[Shape, Shape]:
        return REDUCED if self.reduced else REAL

    @property
    def folders(self) -> list[str]:
        return [str(self.scratch / role) for role in ROLES]

    @property
    def tokens(self) -> int:
        """In a benchmark's batch."""
        return 256 if self.reduced else 8192

    def save(self, side: int, given_tokenizer: str | None) -> dict[str, int]:
        shape = self.shapes[side]
        tokenizer = (
            AutoTokenizer.from_pretrained(given_tokenizer) if given_tokenizer else learn_tokenizer(shape)
        )
        tokenizer.save_pretrained(self.folders[side])
        build_model(replace(shape, layers=2), tokenizer, self.device, torch.bfloat16).save_pretrained(
            self.folders[side]
        )
        return {"ids": len(tokenizer)}

    def tokenizer(self, side: int = 0) -> Any:
        return _load_tokenizer(self.folders[side])

    def model(self, side: int) -> Any:
        """With all its layers, as a bfloat16 run holds it: the student in float32."""
        dtype = (torch.float32, torch.bfloat16)[side]
        return build_model(self.shapes[side], self.tokenizer(side), self.device, dtype)

    def rows(self, lengths: list[int]) -> list[dict[str, str]]:
        return make_rows(self.tokenizer(), lengths)

    def options(self, folder: str) -> dict[str, Any]:
        """What every run of the check has."""
        return {
            "output_dir": str(self.scratch / folder),
            "use_cpu": self.reduced,
            "bf16": True,
            "learning_rate": 1e-4,
            "save_strategy": "no",
            "disable_tqdm": True,
        }


@cache
def _load_tokenizer(folder: str) -> Any:
    return AutoTokenizer.from_pretrained(folder)


def build_model(shape: Shape, tokenizer: Any, device: str, dtype: torch.dtype) -> Any:
    config = AutoConfig.for_model(
        shape.kind,
        vocab_size=max(shape.ids, len(tokenizer)),
        hidden_size=shape.hidden_size,
        intermediate_size=shape.intermediate_size,
        num_hidden_layers=shape.layers,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.heads // 4,
        head_dim=shape.head_size,
        max_position_embeddings=8192,
        tie_word_embeddings=True,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
    )
    with torch.device(device):
        return AutoModelForCausalLM.from_config(config, dtype=dtype)
