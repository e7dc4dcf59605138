"""A conversation in OpenAI's or ShareGPT's layout, as a chat template takes it. No message here quotes its text."""

from typing import Any

from steadybench.hf.data import cells

Messages = list[dict[str, Any]]

_ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bing", "bard", "model", "function_call"), "assistant"),
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("tool", "function", "observation"), "tool"),
}


def is_chat(value: Any) -> bool:
    """Whether it starts as a list of messages does."""
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and ({"role", "content"} <= first.keys() or {"from", "value"} <= first.keys())


def _content(value: Any, number: int) -> str:
    parts = value if isinstance(value, list) else [value]
    texts: list[Any] = [part.get("text") if isinstance(part, dict) else part for part in parts]
    if not all(isinstance(text, str) for text in texts):
        raise ValueError(f"has something other than text in message {number}. Only text can be read from a chat.")
    return cells.encodable("".join(texts))


def _message(given: Any, number: int) -> dict[str, Any]:
    # Parquet gives each message the keys of all the others.
    found = {key: value for key, value in given.items() if value is not None} if isinstance(given, dict) else {}
    role = _ROLES.get(str(found.pop("role", None) or found.pop("from", None)).strip().lower())
    if not role or not found.keys() & {"content", "value", "tool_calls"}:
        raise ValueError(
            f"lacks a known role or its text in message {number}. Give each message role and content, or from and "
            "value; a role is system, user, assistant or tool."
        )
    content = _content(found.pop("content", found.pop("value", "")), number)
    return found | {"role": role, "content": content}


def messages(value: Any) -> Messages:
    found = cells.unpacked(cells.filled(value))
    if not isinstance(found, list) or not found:
        raise ValueError("is not a list of messages. Correct the row.")
    return [_message(message, number) for number, message in enumerate(found, 1)]


def unanswered(conversation: Messages) -> Messages:
    """Without the answers at its end, which the model is to give."""
    last = max((index for index, message in enumerate(conversation) if message["role"] != "assistant"), default=-1)
    return conversation[: last + 1]
