# SPDX-License-Identifier: Apache-2.0
"""Finds the requests and answers in the records of OpenAI logs and batch files."""

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime, timezone
from typing import Any

from ._errors import BadRecord
from ._requests import Notes, Request, count, for_template, objects, shown, unpacked

MS_PER_UNIT = {"s": 1e3, "ms": 1.0, "us": 1e-3, "ns": 1e-6}

_TIME_KEYS = "timestamp", "start_time", "startTime", "created_at", "created", "time"
_EPOCH_MS = 1e12, 4e12  # the years 2001 to 2096


def _inner(fields: dict[str, Any], *keys: str) -> dict[str, Any]:
    """The object under the first of the keys that has one, or an empty one."""
    return next((v for key in keys if isinstance(v := unpacked(fields.get(key)), dict)), {})


def _find_body(fields: dict[str, Any]) -> dict[str, Any] | None:
    request = _inner(fields, "request", "request_body")
    for body in _inner(request, "body"), request, _inner(fields, "body"), fields:
        if body.get("messages") is not None or body.get("prompt") is not None:
            return body
    return None


def find_response(fields: dict[str, Any]) -> dict[str, Any]:
    response = _inner(fields, "response", "response_body")
    return _inner(response, "body") or response


def is_batch_output(fields: dict[str, Any]) -> bool:
    has_result = "response" in fields or "error" in fields
    return "custom_id" in fields and has_result and _find_body(fields) is None


def _date_ms(text: str) -> float:
    # Before Python 3.11, fromisoformat() takes no "Z", and only 3 or 6 decimals.
    plain = re.sub(r"[.,](\d+)", lambda digits: "." + digits[1].ljust(6, "0")[:6], text)
    date = datetime.fromisoformat(re.sub("(Z| UTC)$", "+00:00", plain))
    return 1000 * (date if date.tzinfo else date.replace(tzinfo=timezone.utc)).timestamp()


def _time_ms(key: str, value: Any, time_unit: str | None) -> float:
    try:
        if isinstance(value, str) and not re.fullmatch(r"[\d.]+", value):
            return _date_ms(value)
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not abs(number) < 1e20:
        raise BadRecord(f"{key} is {shown(value)}, neither a number nor an ISO 8601 time")
    if time_unit:
        return number * MS_PER_UNIT[time_unit]
    for ms in MS_PER_UNIT.values():
        if _EPOCH_MS[0] <= number * ms < _EPOCH_MS[1]:
            return number * ms
    raise BadRecord(f"{key} is {shown(value)}, which is no Unix time; give --time-unit")


def _find_time_ms(fields: dict[str, Any], time_unit: str | None) -> float | None:
    for key in _TIME_KEYS:
        if fields.get(key) is not None:
            return _time_ms(key, fields[key], time_unit)
    # A batch's answers are created whenever the provider gets to them.
    created = None if "custom_id" in fields else find_response(fields).get("created")
    return None if created is None else _time_ms("created", created, "s")


def _find_session(fields: dict[str, Any], body: dict[str, Any]) -> str | None:
    for holder in fields, body, _inner(body, "metadata"):
        for key in "session_id", "conversation_id":
            if holder.get(key) not in (None, ""):
                return f"named {holder[key]}"
    return None


def _template_options(body: dict[str, Any]) -> dict[str, Any]:
    options = dict(_inner(body, "chat_template_kwargs"))
    if body.get("tools"):
        options["tools"] = objects(body["tools"], "tools")
    for key in "documents", "reasoning_effort", "add_generation_prompt", "continue_final_message":
        if body.get(key) is not None:
            options[key] = body[key]
    return options


def _are_tokens(value: Any) -> bool:
    return isinstance(value, list) and all(type(t) is int and 0 <= t < 1 << 32 for t in value)


def _prompts(value: Any) -> list[str | list[int]]:
    prompts = [value] if isinstance(value, str) or _are_tokens(value) else value
    if isinstance(prompts, list) and all(isinstance(p, str) or _are_tokens(p) for p in prompts):
        return prompts
    raise BadRecord(f"prompt is {shown(value)}, not a text, tokens, or an array of those")


def logged_requests(
    fields: dict[str, Any], response: dict[str, Any], time_unit: str | None, notes: Notes
) -> Iterator[Request]:
    """One request for each prompt of the record, with its first choice as the answer."""
    body = _find_body(fields)
    if body is None:
        raise BadRecord(
            "the record has no messages, prompt or conversations; only chat and completions "
            f"requests are read, and its keys are {shown(list(fields))}"
        )
    listed = objects(response.get("choices") or [], "choices")
    choices = {count({"index": i, **c}, "index"): c for i, c in enumerate(listed)}
    n_choices = count(body, "n") or 1
    usage = _inner(response, "usage") or _inner(fields, "usage")
    common = Request(
        "",
        max_tokens=count(body, "max_completion_tokens") or count(body, "max_tokens"),
        has_hidden_reasoning=bool(
            _inner(usage, "completion_tokens_details").get("reasoning_tokens")
        ),
        cache_salt=str(body.get("cache_salt") or ""),
        session=_find_session(fields, body),
        timestamp_ms=_find_time_ms(fields, time_unit),
    )
    # The usage is a sum over all prompts and choices.
    output_tokens = count(usage, "completion_tokens") if n_choices == 1 else None

    if body.get("messages") is not None:
        message = _inner(choices.get(0, {}), "message")
        yield replace(
            common,
            prompt=[for_template(m, notes) for m in objects(body["messages"], "messages")],
            answer=for_template({"role": "assistant", **message}, notes) if message else None,
            template_options=_template_options(body),
            output_tokens=output_tokens,
        )
        return
    prompts = _prompts(body["prompt"])
    for i, prompt in enumerate(prompts):
        text = choices.get(i * n_choices, {}).get("text")
        yield replace(
            common,
            prompt=prompt,
            answer=text if isinstance(text, str) and not body.get("echo") else None,
            output_tokens=output_tokens if len(prompts) == 1 else None,
        )
