# SPDX-License-Identifier: Apache-2.0
"""Turns a whole conversation, as in ShareGPT files, into one request for each answer."""

from collections.abc import Iterator
from itertools import dropwhile
from typing import Any

from ._errors import BadRecord
from ._requests import Message, Notes, Request, for_template, objects, shown

_ROLES = {
    "system": "system",
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "assistant", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "tool"), "tool"),
}


def conversation_key(fields: dict[str, Any]) -> str | None:
    """The key under which the record has a whole conversation, if it does."""
    for key in "conversations", "conversation":
        if fields.get(key) is not None and "messages" not in fields:
            return key
    # A fine-tuning example ends with its answer. Unlike a request, it names no model.
    match fields:
        case {"messages": [*_, {"role": "assistant"}]}:
            if not fields.keys() & {"model", "response", "continue_final_message"}:
                return "messages"
    return None


def _message(turn: dict[str, Any], notes: Notes) -> Message:
    if "role" in turn:
        return for_template(turn, notes)
    role = _ROLES.get(str(turn.get("from")).lower())
    if role is None:
        raise BadRecord(f"from is {shown(turn.get('from'))}, not one of {', '.join(_ROLES)}")
    if "value" not in turn:
        raise BadRecord("a turn has no value")
    return for_template({"role": role, "content": turn["value"]}, notes)


def conversation_requests(
    fields: dict[str, Any], key: str, session: str, notes: Notes
) -> Iterator[Request]:
    turns = (_message(turn, notes) for turn in objects(fields[key], key))
    # ShareGPT's long conversations were split, so a piece can start with an answer.
    messages = list(dropwhile(lambda message: message["role"] == "assistant", turns))
    options = {"tools": objects(fields["tools"], "tools")} if fields.get("tools") else {}
    if not messages:
        notes["conversations without a question, which are left out"] += 1
    elif fields.get("system") and messages[0]["role"] != "system":
        messages.insert(0, for_template({"role": "system", "content": fields["system"]}, notes))

    for i, message in enumerate(messages):
        if message["role"] == "assistant":
            yield Request(messages[:i], message, options, session=session)
        elif i == len(messages) - 1:
            yield Request(messages, None, options, session=session)
