"""What a chat template writes around an assistant's answer."""

from dataclasses import dataclass
from typing import Any

from jinja2 import TemplateError

Message = dict[str, Any]

PLAIN_TEMPLATE = (
    "{{ bos }}"
    "{% for message in messages %}"
    "{{ message['role'] | capitalize }}{{ ':\\n' }}{{ message['content'] }}"
    "{% if message['role'] == 'assistant' %}{{ eos_token }}{% endif %}{{ '\\n\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ 'Assistant:\\n' }}{% endif %}"
)


@dataclass(frozen=True)
class Turn:
    """An assistant turn is: generation prompt, `preamble`, `lead`, the answer, `end_id`."""

    preamble: str = ""
    """Context that the template inserts, such as Qwen3's empty think block."""
    lead: str = ""
    """A space that joins the answer's first token, as in Mistral's template."""
    end_id: int | None = None


def leading_bos_id(tokenizer: Any) -> int | None:
    """The BOS that `tokenizer(text)` adds, if it adds one."""
    return tokenizer.bos_token_id if tokenizer("a")["input_ids"][:1] == [tokenizer.bos_token_id] else None


def plain_template(tokenizer: Any) -> str:
    """The template for a model that has none."""
    return PLAIN_TEMPLATE.replace("{{ bos }}", "" if leading_bos_id(tokenizer) is None else "{{ bos_token }}")


def render(tokenizer: Any, messages: list[Message], **options: Any) -> str:
    template = None if tokenizer.chat_template else plain_template(tokenizer)
    try:
        return tokenizer.apply_chat_template(messages, chat_template=template, tokenize=False, **options)
    except (TemplateError, TypeError) as error:
        roles = [message["role"] for message in messages]
        raise ValueError(
            f"the chat template of {tokenizer.name_or_path!r} rejects turns with roles {roles}: {error}"
        ) from error


def probe_turn(tokenizer: Any) -> Turn:
    """Finds the shape of a turn by rendering one, since spellings cannot be guessed."""
    if not tokenizer.chat_template:
        return Turn()
    question, answer = [{"role": "user", "content": "Question"}], "ProbeAnswer"
    prompt = render(tokenizer, question, add_generation_prompt=True)
    whole = render(tokenizer, [*question, {"role": "assistant", "content": answer}])
    before, found, after = whole.rpartition(answer)
    if not found:
        raise ValueError("its chat template leaves out the assistant's answer")
    between = before.removeprefix(prompt) if before.startswith(prompt) else ""
    lead = " " if between.endswith(" ") else ""
    markers = {id for id, token in tokenizer.added_tokens_decoder.items() if token.content.strip(" ▁\n\t")}
    closing = tokenizer(after, add_special_tokens=False, split_special_tokens=False)["input_ids"]
    ends = (id for id in closing if id in markers and id != tokenizer.unk_token_id)
    return Turn(between.removesuffix(lead), lead, next(ends, None))
