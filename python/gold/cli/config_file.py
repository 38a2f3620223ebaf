"""Reads a YAML file of flags. Text stays as it was typed."""

import json
import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import Field, fields
from pathlib import Path
from typing import Any, get_type_hints

import yaml

from gold import disk

_MOST_VALUES, _MOST_DEPTH = 100_000, 32
# YAML 1.1 takes 1e-6 for text, since it has no dot.
_EXPONENT = re.compile(r"[-+]?[\d.]+[eE][-+]?\d+")
_TEXTS = ("revision", "_prompt", "_template", "name_or_path")
_READ_AT_IMPORT = re.compile(
    r"HF_(HOME|ENDPOINT|TOKEN_PATH|.*_CACHE|HUB_.*|DATASETS_.*)|HUGGINGFACE_HUB_CACHE"
    r"|TRANSFORMERS_(OFFLINE|VERBOSITY)|(OMP|MKL)_NUM_THREADS"
)
_TAG = "tag:yaml.org,2002:"


def read_config(path: str, classes: Sequence[type]) -> tuple[list[list[str]], dict[str, Any]]:
    """Returns the words of each flag that the file sets, and the settings that it unsets.

    Its `env` goes into the environment.
    """
    known = {entry.name: entry for cls in classes for entry in fields(cls)}
    # The parser has narrowed the fields' own types.
    hints = {name: hint for cls in classes for name, hint in get_type_hints(cls).items()}
    text = disk.read_text(Path(path).expanduser())
    try:
        loader = yaml.SafeLoader(text)
        root = loader.get_single_node()
        _check_size(root)
        nodes = {name.replace("-", "_"): node for name, node in _entries(loader, root, "it").items()}
        env = nodes.pop("env", None)
        if env is not None and env.tag != f"{_TAG}null":
            _set_environment({name: _text(node, name) for name, node in _entries(loader, env, "env").items()})
        unknown = [name for name in nodes if name not in known]
        if unknown:
            raise ValueError(f"it has unknown settings: {', '.join(unknown)}")
        values = {name: _value(loader, node, known[name], hints[name]) for name, node in nodes.items()}
    except yaml.YAMLError as error:
        raise ValueError(f"{path} is not valid YAML: {error}") from None
    except RecursionError:
        raise ValueError(f"{path}: it is nested more than {_MOST_DEPTH} deep") from None
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    unset = {name: value for name, value in values.items() if value in (None, [])}
    flags = [
        [f"--{name}", *value] if isinstance(value, list) else [f"--{name}={value}"]
        for name, value in values.items()
        if name not in unset
    ]
    return flags, unset


def _set_environment(variables: dict[str, str]) -> None:
    for name, value in variables.items():
        if _READ_AT_IMPORT.fullmatch(name) and os.environ.get(name) != value:
            raise ValueError(f"{name} is read before this file is, so set it in the shell and not under env")
    os.environ.update(variables)


def _check_size(root: yaml.Node | None) -> None:
    """A few lines of aliases can stand for more values than fit in memory."""
    waiting = [(root, 0)]
    for node, depth in waiting:
        if depth > _MOST_DEPTH:
            raise RecursionError
        if isinstance(node, yaml.CollectionNode):
            waiting += (
                (part, depth + 1)
                for item in node.value
                for part in (item if isinstance(item, tuple) else [item])
            )
        if len(waiting) > _MOST_VALUES:
            raise ValueError(f"with its aliases written out, it has more than {_MOST_VALUES:,} values")


def _entries(loader: yaml.SafeLoader, node: yaml.Node | None, name: str) -> dict[str, yaml.Node]:
    if not isinstance(node, yaml.MappingNode):
        raise ValueError(f"{name} must hold `name: value` lines")
    keys = [_text(key, "a key").replace("-", "_") for key, _ in node.value]
    for key, count in Counter(keys).items():
        if count > 1 and key != "<<":
            raise ValueError(f"{key} is given twice")
    loader.flatten_mapping(node)
    # An anchor is read again wherever it is used, and must not then seem to repeat the keys that it overrode.
    node.value = list({_text(key, "a key"): (key, value) for key, value in node.value}.values())
    return {key.value: value for key, value in node.value}


def _text(node: yaml.Node, name: str) -> str:
    if not isinstance(node, yaml.ScalarNode):
        raise ValueError(f"{name} takes a single value, not several")
    # JSON escapes an emoji as two surrogates, which YAML leaves apart.
    return node.value.encode("utf-16", "surrogatepass").decode("utf-16")


def _check_nested(loader: yaml.SafeLoader, node: yaml.MappingNode, name: str) -> None:
    """Refuses a mapping's repeated keys and blank values, and has numbers and texts read as they look."""
    _entries(loader, node, name)
    for key, item in node.value:
        key.tag = f"{_TAG}str"
        if isinstance(item, yaml.MappingNode):
            _check_nested(loader, item, key.value)
        elif not isinstance(item, yaml.ScalarNode) or item.style is not None:
            continue
        elif not item.value:
            raise ValueError(
                f"{key.value} in {name} has no value. Give it one, write null, or remove the line"
            )
        elif item.tag != f"{_TAG}null" and _holds_text(name, key.value):
            item.tag = f"{_TAG}str"
        elif item.value.isdecimal():
            # YAML 1.1 would read 010 as 8.
            item.tag, item.value = f"{_TAG}int", str(int(item.value))
        elif _EXPONENT.fullmatch(item.value):
            item.tag = f"{_TAG}float"


def _holds_text(mapping: str, key: str) -> bool:
    return mapping == "teacher_model_name_or_path" or (mapping != "teacher_weights" and key.endswith(_TEXTS))


def _value(loader: yaml.SafeLoader, node: yaml.Node, entry: Field[Any], hint: Any) -> str | list[str] | None:
    name, kinds = entry.name, set(re.findall(r"\w+", str(hint).lower()))
    if node.tag == f"{_TAG}null":
        can_be_unset = entry.default is None or bool(kinds & {"none", "optional"})
        if not (can_be_unset and node.value):
            raise ValueError(
                f"{name} has no value. Give it one{', write null' * can_be_unset}, or remove the line"
            )
        return None
    if isinstance(node, yaml.SequenceNode) and ("list" in kinds or not (node.value or entry.default)):
        items = [_text(item, f"an item of {name}") for item in node.value]
        # argparse would take -1e-1 for a flag.
        return [
            f"{float(item):.20f}" if item.startswith("-") and _EXPONENT.fullmatch(item) else item
            for item in items
        ]
    if isinstance(node, yaml.MappingNode) and "dict" in kinds:
        _check_nested(loader, node, name)
        return json.dumps(loader.construct_document(node), default=str)
    if name.endswith("_kwargs") and not _text(node, name).startswith("{"):
        raise ValueError(f"{name} must hold `name: value` lines")
    is_switch = "bool" in kinds or name in ("resume_from_checkpoint", "fsdp")
    return (
        str(loader.construct_document(node)) if is_switch and node.tag == f"{_TAG}bool" else _text(node, name)
    )
