# SPDX-License-Identifier: Apache-2.0
"""A request and its answer, whatever file they came from, and the checks of their parts."""

import hashlib
import json
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from ._errors import BadRecord

Message = dict[str, Any]

# For each warning, the number of records that it is about.
Notes = Counter[str]


@dataclass
class Request:
    prompt: list[Message] | str | list[int]
    answer: Message | str | None = None
    # What the chat template gets besides the messages, such as the tools.
    template_options: dict[str, Any] = field(default_factory=dict)
    output_tokens: int | None = None  # as the server counted them
    max_tokens: int | None = None
    has_hidden_reasoning: bool = False
    cache_salt: str = ""
    session: str | None = None
    timestamp_ms: float | None = None


def shown(value: object) -> str:
    return json.dumps(value)[:40]


def unpacked(value: Any) -> Any:
    """Logs often hold a JSON value as a string."""
    if isinstance(value, str) and value.lstrip()[:1] in ("{", "["):
        try:
            return json.loads(value)
        except (ValueError, RecursionError):
            pass
    return value


def objects(value: Any, name: str) -> list[dict[str, Any]]:
    value = unpacked(value)
    if not isinstance(value, list) or not all(isinstance(item, dict) for item in value):
        raise BadRecord(f"{name} is {shown(value)}, not an array of objects")
    return value


def count(fields: dict[str, Any], key: str) -> int | None:
    value = fields.get(key)
    if value is None:
        return None
    if type(value) not in (int, float) or not 0 <= value < 1 << 32 or value != int(value):
        raise BadRecord(f"{key} is {shown(value)}, not a whole number from 0 to 2^32 - 1")
    return int(value)


def _part_text(part: Any, notes: Notes) -> str:
    if isinstance(part, str):
        return part
    if not isinstance(part, dict):
        raise BadRecord(f"a content part is {shown(part)}, not an object")
    for key in "text", "refusal":
        if isinstance(text := part.get(key), str):
            return text
    notes["content parts that are not text, and count as a few tokens each"] += 1
    return hashlib.sha256(json.dumps(part, sort_keys=True).encode()).hexdigest()[:16]


def _tool_call(call: dict[str, Any]) -> dict[str, Any]:
    function = call.get("function")
    if not isinstance(function, dict):
        return call
    return {
        **call,
        "function": {**function, "arguments": unpacked(function.get("arguments") or {})},
    }


def for_template(message: dict[str, Any], notes: Notes) -> Message:
    """Chat templates expect the content as one string, and a tool call's arguments as an object."""
    content = message.get("content")
    if not isinstance(message.get("role"), str):
        raise BadRecord(f"a message's role is {shown(message.get('role'))}, not a text")
    if isinstance(content, list):
        content = "\n".join(_part_text(part, notes) for part in content)
    if not isinstance(content, str | None):
        raise BadRecord(f"a message's content is {shown(content)}, neither a text nor an array")

    result = {key: value for key, value in message.items() if value not in (None, [])}
    result["content"] = content or ""
    if "tool_calls" in result:
        result["tool_calls"] = [_tool_call(c) for c in objects(result["tool_calls"], "tool_calls")]
    return result
