"""The chat templates of the installed trl, each on a small tokenizer that has its special tokens."""

import functools
import json
import re
from importlib.metadata import distribution

from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerFast

from gold import Aligner
from gold.data.tensors import unpad_turns
from support import tokenizer

TEMPLATES = {
    path.stem: path for path in sorted(distribution("trl").locate_file("trl/chat_templates").glob("*.jinja"))
}
_SPECIAL = re.compile(
    r"<[|\uff5c][^<>\s{}'\"]+[|\uff5c]>|<\|\w+>|<\w+\|>|\[/?[A-Z_]{4,}\]|<(?:start|end)_of_\w+>|</assistant>"
)
_ADDED = re.compile(r"</?(?:think|tool_call)>")
# Templates that put these together from pieces, or write them only as part of a longer one.
_UNSPELLED = {"phi": ["<|system|>", "<|user|>", "<|assistant|>"], "llava": ["</s>"]}


@functools.cache
def _merges():
    pipeline = json.loads(tokenizer("bytes").backend_tokenizer.to_str())
    pipeline["added_tokens"] = pipeline["added_tokens"][:3]
    return json.dumps(pipeline)


@functools.cache
def family(name, base=None):
    """With `base`, on that pretrained tokenizer."""
    template = TEMPLATES[name].read_text("utf-8")
    backend = Tokenizer.from_str(tokenizer(base).backend_tokenizer.to_str() if base else _merges())
    backend.add_special_tokens(
        [
            "<bos>",
            *dict.fromkeys(_SPECIAL.findall(template)),
            *_UNSPELLED.get(re.split(r"[\d_]", name)[0], []),
        ]
    )
    backend.add_tokens(list(dict.fromkeys(_ADDED.findall(template))))
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<bos>", eos_token="<|eos|>", chat_template=template
    )


@functools.cache
def pair(student, teacher):
    return Aligner(*(family(name) if name in TEMPLATES else tokenizer(name) for name in (student, teacher)))


def marked(aligner, batch, side, row=0):
    """What a side reads, with each supervised span in brackets."""
    decode = (aligner.student, aligner.teacher)[side].tokenizer.decode
    turns = unpad_turns(batch, ("", "teacher_")[side])[row]
    return "".join(decode(context) + (f"⟦{decode(ids)}⟧" if ids else "") for context, ids in turns)
