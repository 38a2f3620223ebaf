"""Makes a student's tokenizer, and finds which of the source's tokens each of its own takes the place of."""

import copy
import json
import os
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from tempfile import TemporaryDirectory
from typing import Any

from tokenizers import Tokenizer
from transformers import PreTrainedModel, PreTrainedTokenizerBase, PreTrainedTokenizerFast

from gold import _core
from gold.data.encoder import Encoder
from gold.data.example import Example
from gold.derivation import merges
from gold.derivation.options import DeriveOptions
from gold.derivation.stack import refusal
from gold.models.profile import Profile, first_misfit
from gold.tokens.chat import ANSWER, QUESTION, render
from gold.tokens.vocabulary import Vocabulary, load_tokenizer

_ROLES = ("unk_token", "pad_token", "bos_token", "eos_token")
_SETTINGS = (
    "response_template",
    *("name_or_path", "chat_template", "extra_special_tokens", "model_max_length", "model_input_names"),
    *("padding_side", "truncation_side", "clean_up_tokenization_spaces"),
)
_VARIED_TEXT = "It's 2048, and WE'LL see:\n\n    x = f(10.5)  # cafe\u0301\t中文 नमस्ते 🎉\n"
# Every role that a template may write the name of.
_CONVERSATIONS = (
    [QUESTION, ANSWER, QUESTION],
    [{"role": "system", "content": "ProbeSystem"}, QUESTION],
)


def other_vocabulary(source: Vocabulary, name: str, options: dict[str, Any]) -> tuple[Vocabulary, int]:
    """Returns the tokenizer `name` as a student of `source` gets it, and how many rows that has to have.

    One with a chat template is taken as it is, with its model's number of rows, as a draft model needs.
    One without gets the source's template, and the special tokens that go with that.
    """
    if os.path.isfile(os.path.expanduser(name)):
        raise ValueError(f"{name} is a file. Name the tokenizer's folder, which has its special tokens too")
    tokenizer = load_tokenizer(name, **options)
    profile = Profile.without_weights(name, tokenizer, options)
    own_size = len(tokenizer)
    # `Vocabulary` refuses one that has no backend.
    if (
        source.tokenizer.chat_template
        and not tokenizer.chat_template
        and hasattr(tokenizer, "backend_tokenizer")
    ):
        tokenizer = _with_template_of(source, tokenizer)
    elif tokenizer.eos_token is None and source.tokenizer.eos_token:
        tokenizer.add_special_tokens({"eos_token": source.tokenizer.eos_token})
    vocabulary = Vocabulary("student", tokenizer, profile.stop_ids, None, bool(tokenizer.chat_template))
    rows = max(profile.head_width, len(vocabulary.core))
    # Gemma 3's text models have no row for their tokenizer's last special token.
    if len(tokenizer) == own_size and first_misfit(vocabulary, profile.head_width) is None:
        rows = profile.head_width
    return vocabulary, rows


def _with_template_of(source: Vocabulary, tokenizer: PreTrainedTokenizerBase) -> PreTrainedTokenizerFast:
    """Returns `tokenizer` with the source's chat template, and the special tokens that this writes."""
    own, backend = source.tokenizer, tokenizer.backend_tokenizer
    # A template may put a token together from parts, or only name it in a branch that the probe misses.
    text = f"{own.chat_template} {render(own, _CONVERSATIONS[0])}"
    # It may also name a token by its role. The tokenizer's own BOS does that job as well.
    roles = {
        role: token for role, token in own.special_tokens_map.items() if role in text or role == "eos_token"
    }
    if tokenizer.bos_token:
        roles.pop("bos_token", None)
    backend.add_tokens(
        [
            token
            for id, token in own.added_tokens_decoder.items()
            if id in source.stop_ids
            or token.content in roles.values()
            or (token.content.strip() and token.content in text)
        ]
    )
    return _with_backend(
        tokenizer,
        backend,
        chat_template=own.chat_template,
        response_template=own.response_template,
        model_max_length=own.model_max_length,
        **roles,
    )


def check_loads_back(model: PreTrainedModel, vocabulary: Vocabulary, options: dict[str, Any]) -> None:
    """Raises if the tokenizer would split text otherwise once it is loaded from the model's folder.

    Beside some kinds of model, such as Qwen2, transformers uses that family's rules whatever the files say.
    """
    with TemporaryDirectory() as folder:
        model.config.save_pretrained(folder)
        vocabulary.tokenizer.save_pretrained(folder)
        try:
            loaded = load_tokenizer(folder, **options)(_VARIED_TEXT).input_ids
        except ValueError:
            loaded = None
    if loaded != vocabulary.tokenizer(_VARIED_TEXT).input_ids:
        cause = "transformers would load it with the rules of the model's own family"
        raise refusal(model, "give this tokenizer to", cause)


def check_can_be_fitted(vocabulary: Vocabulary) -> None:
    tokenizer = vocabulary.tokenizer
    merges.check_is_plain_bpe(json.loads(tokenizer.backend_tokenizer.to_str()), tokenizer.name_or_path)


def fitted_vocabulary(base: Vocabulary, examples: Sequence[Example], options: DeriveOptions) -> Vocabulary:
    """Returns `base` with the tokens that shorten the `examples` most, and without those that they lack."""
    vocabulary = base
    if options.add_tokens:
        backend = vocabulary.tokenizer.backend_tokenizer
        pipeline = json.loads(backend.to_str())
        words = merges.count_words(backend, (text for example in examples for text in texts_of(example)))
        added = merges.add_tokens(pipeline, words, options.add_tokens)
        if not added:
            raise ValueError(
                "no new token would shorten the data twice. Give more text, or leave add_tokens out"
            )
        if added < options.add_tokens:
            warnings.warn(f"only {added:,} new tokens would shorten the data twice or more", stacklevel=1)
        vocabulary = _with_pipeline(vocabulary, pipeline)
    if options.drop_unused_tokens:
        pipeline = json.loads(vocabulary.tokenizer.backend_tokenizer.to_str())
        merges.drop_tokens(pipeline, _used_ids(vocabulary, examples))
        vocabulary = _with_pipeline(vocabulary, pipeline)
    return vocabulary


def texts_of(example: Example) -> Iterator[str]:
    """Yields the example's own words, without any template's."""
    if isinstance(example.prompt, str):
        texts = [example.prompt, example.completion]
    else:
        turns = [*example.prompt, example.last_turn or {"content": example.completion}]
        texts = [turn.get(field) for turn in turns for field in ("reasoning_content", "content")]
        calls = [call["function"] for turn in turns for call in turn.get("tool_calls", ())]
        texts += [json.dumps(call, ensure_ascii=False, default=str) for call in calls]
    # JSON can hold half of a surrogate pair, and `tokenizers` cannot.
    yield from (text.encode(errors="replace").decode() for text in texts if text)


def _used_ids(vocabulary: Vocabulary, examples: Iterable[Example]) -> set[int]:
    encoder, used = Encoder(vocabulary), set(vocabulary.stop_ids)
    for example in examples:
        for context, completion in encoder.encode(example).turns.values():
            used.update(context, completion)
    for turns in _CONVERSATIONS if vocabulary.tokenizer.chat_template else ():
        try:
            used.update(encoder.encode(Example(turns, ANSWER["content"])).prompt)
        except ValueError:
            # Some templates take no system turn.
            continue
    return used


def _with_pipeline(base: Vocabulary, pipeline: merges.Pipeline) -> Vocabulary:
    old = base.tokenizer
    tokenizer = _with_backend(old, Tokenizer.from_str(json.dumps(pipeline)))
    stop_ids = tokenizer.convert_tokens_to_ids(old.convert_ids_to_tokens(list(base.stop_ids)))
    return Vocabulary("student", tokenizer, stop_ids, None, base.conversational)


def _with_backend(
    old: PreTrainedTokenizerBase, backend: Tokenizer, **changes: Any
) -> PreTrainedTokenizerFast:
    """Returns `old` with that `backend`, in a class that loads it as it is. A family's would not."""
    settings = {name: getattr(old, name) for name in _SETTINGS} | old.special_tokens_map
    return PreTrainedTokenizerFast(tokenizer_object=backend, **settings | changes)


def shared_ids(new: Vocabulary, old: Vocabulary) -> dict[int, int]:
    """Returns, for each id of `new` that means what one of `old` does, that one."""
    shared: dict[int, int] = dict(_core.match_ids(new.core, old.core).tolist())
    old_ids = old.tokenizer.get_vocab()
    for token, id in new.tokenizer.get_vocab().items():
        # Special tokens spell nothing, and a fallback byte may have a twin that the encoder prefers.
        if token in old_ids and new.core.token_bytes(id) == old.core.token_bytes(old_ids[token]):
            shared[id] = old_ids[token]
    untrained, unused = never_written(old), never_written(new)
    return {id: theirs for id, theirs in shared.items() if theirs not in untrained or id in unused}


def never_written(vocabulary: Vocabulary) -> set[int]:
    """Returns the tokens that hold an added one, which is cut out of a text first. Their rows are untrained.

    Pythia has a token for a line break with an indent, but always writes the two apart.
    """
    core = vocabulary.core
    added = {core.token_bytes(id) for id in vocabulary.added_ids.values()} - {b""}
    holds_one = re.compile(b"|".join(map(re.escape, added)) or b"(?!)").search
    spellings = enumerate(map(core.token_bytes, range(len(core))))
    return {id for id, text in spellings if text not in added and holds_one(text)}


def ids_by_role(new: Vocabulary, old: Vocabulary, shared: dict[int, int]) -> dict[int, int]:
    """Returns, for the special tokens of `new` that are not `shared`, the one of `old` with the same job."""
    opener = next(iter(_template_markers(old)), old.tokenizer.bos_token_id)
    found = dict.fromkeys(_template_markers(new), opener)
    for role in _ROLES:
        found[getattr(new.tokenizer, f"{role}_id")] = getattr(old.tokenizer, f"{role}_id")
    # A token with a stop token's row is written as often as that, so it has to stop too.
    found = {
        own: theirs
        for own, theirs in found.items()
        if own not in shared and (theirs not in old.stop_ids or own in new.stop_ids)
    }
    found[next(iter(new.stop_ids), -1)] = next(iter(old.stop_ids), None)
    return {own: theirs for own, theirs in found.items() if own not in (None, -1) and theirs is not None}


def markers_to_learn(new: Vocabulary, shared: dict[int, int], size: int) -> list[int]:
    """Returns the special tokens that the template of `new` writes and that have no row of their own.

    They start alike, so the student cannot tell its reasoning's tags from a call's until they are trained.
    """
    tokenizer = new.tokenizer
    template = f"{tokenizer.chat_template or ''}"
    named = {id for id, token in tokenizer.added_tokens_decoder.items() if token.content in template}
    with_own_role = {tokenizer.bos_token_id, *new.stop_ids[:1]}
    written = {*named, *_template_markers(new), *new.stop_ids} - with_own_role - shared.keys()
    return sorted(id for id in written if id < size and not new.core.token_bytes(id))


def _template_markers(vocabulary: Vocabulary) -> list[int]:
    """Returns the special tokens that a conversation has, but for those that begin it or end a turn."""
    tokenizer = vocabulary.tokenizer
    ids = vocabulary.markup.encode(render(tokenizer, _CONVERSATIONS[0])) if tokenizer.chat_template else []
    others = {*vocabulary.stop_ids, tokenizer.bos_token_id}
    return [id for id in ids if not vocabulary.core.token_bytes(id) and id not in others]


def adopt_ids(model: PreTrainedModel, new: Vocabulary, shared: dict[int, int]) -> None:
    """Puts the ids of `new` into the model's config and its generation config. Other settings stay."""
    new_ids, tokenizer = {old: id for id, old in shared.items()}, new.tokenizer
    generation = model.generation_config = copy.deepcopy(model.generation_config)

    def translated(value: Any) -> Any:
        if not isinstance(value, list):
            return new_ids.get(value)
        # A word of several tokens may be spelled otherwise now, so only those that are whole remain.
        items = [item for item in value if not isinstance(item, list) or all(id in new_ids for id in item)]
        return [item for item in map(translated, items) if item is not None] or None

    others = translated(generation.eos_token_id) or []
    stop_ids = list(dict.fromkeys([*new.stop_ids, *(others if isinstance(others, list) else [others])]))
    for config in (model.config, generation):
        for name, value in config.to_dict().items():
            if name.endswith(("_token_id", "suppress_tokens", "bad_words_ids")) and value is not None:
                setattr(config, name, translated(value))
        config.bos_token_id, config.pad_token_id = tokenizer.bos_token_id, tokenizer.pad_token_id
        config.eos_token_id = stop_ids[0] if len(stop_ids) == 1 else stop_ids or None
    biases = generation.sequence_bias or ()
    whole = [(ids, bias) for ids, bias in biases if all(id in new_ids for id in ids)]
    generation.sequence_bias = [[translated(ids), bias] for ids, bias in whole] or None
