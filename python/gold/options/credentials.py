"""Keeps tokens and keys out of what a run writes down."""

import re
from collections.abc import Mapping
from typing import Any

_SECRET = re.compile(r"(?<!eos_)(?<!pad_)token$|(^|[_-])key$|secret|password|authorization", re.IGNORECASE)
_URL_SECRETS = re.compile(r"(?<=://)[^/@\s]*@|(?<=[?&])[^=&\s]*(token|key)=[^&\s]*", re.IGNORECASE)


def without_credentials(value: Any) -> Any:
    """A copy of nested settings, with None for each secret."""
    if isinstance(value, Mapping):
        return {
            key: None if _SECRET.search(str(key)) else without_credentials(item)
            for key, item in value.items()
        }
    if type(value) is list:
        return list(map(without_credentials, value))
    return _URL_SECRETS.sub("", value) if type(value) is str else value
