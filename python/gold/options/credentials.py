"""Says which key is meant for which server, and keeps tokens and keys out of what a run writes down."""

import os
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

_SECRET = re.compile(r"(?<!eos_)(?<!pad_)token$|(^|[_-])key$|secret|password|authorization", re.IGNORECASE)
_URL_SECRETS = re.compile(r"(?<=://)[^/@\s]*@|(?<=[?&])[^=&\s]*(token|key)=[^&\s]*", re.IGNORECASE)
_HOSTED_APIS = {
    "https://api.openai.com": "OPENAI_API_KEY",
    "https://openrouter.ai": "OPENROUTER_API_KEY",
    "https://api.deepseek.com": "DEEPSEEK_API_KEY",
}


def key_variable_for(url: str) -> str:
    """The environment variable whose key is meant for the server at `url`.

    A provider's key goes only to that provider, and VLLM_API_KEY to none of them.
    """
    variables = {_origin(address): variable for address, variable in _HOSTED_APIS.items()}
    # This is how users of OpenAI's own client say that their key is for another server.
    variables[_origin(os.environ.get("OPENAI_BASE_URL", ""))] = "OPENAI_API_KEY"
    return variables.get(_origin(url), "VLLM_API_KEY")


def _origin(url: str) -> tuple[str, str]:
    parts = urlsplit(url.strip().lower())
    return parts.scheme, parts.netloc.removesuffix(":443" if parts.scheme == "https" else ":80")


def without_credentials(value: object) -> Any:
    """A copy of nested settings, with None for each secret."""
    if isinstance(value, Mapping):
        return {
            key: None if _SECRET.search(str(key)) else without_credentials(item)
            for key, item in value.items()
        }
    if type(value) is list:
        return list(map(without_credentials, value))
    return _URL_SECRETS.sub("", value) if type(value) is str else value
