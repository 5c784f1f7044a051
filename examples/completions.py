# SPDX-License-Identifier: Apache-2.0
"""OpenAI's format for completions, as far as server.py supports it: requests, choices, errors."""

import random
from typing import Annotated, Any, Literal

from aiohttp import web
from aiohttp.typedefs import Handler
from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

import kvshm

FINISH_REASONS: dict[int, str] = {kvshm.Finish.LENGTH: "length", kvshm.Finish.STOP: "stop"}


class Strict(BaseModel):
    """Refuses unknown fields and wrong types. A null stands for the default."""

    model_config = ConfigDict(extra="forbid", strict=True)

    @model_validator(mode="before")
    @classmethod
    def drop_nulls(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        return {name: value for name, value in fields.items() if value is not None}


class StreamOptions(Strict):
    include_usage: bool = False


class Request(Strict):
    model: str
    prompt: str | list[Annotated[int, Field(ge=0)]]
    max_tokens: int = Field(default=16, ge=1, lt=2**31)
    temperature: float = Field(default=1, ge=0, le=2)
    seed: int = Field(default_factory=lambda: random.getrandbits(63), ge=-(2**63), lt=2**63)
    n: int = Field(default=1, ge=1, le=16)
    logprobs: int | None = Field(default=None, ge=0, le=5)
    priority: int = Field(default=0, ge=-(2**31), lt=2**31)  # As in vLLM, lower is more urgent.
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    # These are not supported, but many clients send the values at which they do nothing.
    top_p: float = Field(default=1, ge=1, le=1)
    frequency_penalty: float = Field(default=0, ge=0, le=0)
    presence_penalty: float = Field(default=0, ge=0, le=0)
    echo: Literal[False] = False


class Refusal(Exception):
    """Ends a request with an error for the client."""

    def __init__(self, message: str, param: str | None = None, status: int = 400) -> None:
        kind = "invalid_request_error" if status < 500 else "server_error"
        self.status = status
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": None}}


@web.middleware
async def report_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except ValidationError as invalid:
        error = invalid.errors()[0]
        param = str(error["loc"][0]) if error["loc"] else None
        refusal = Refusal(f"{param or 'the body'}: {error['msg']}", param)
    except web.HTTPClientError as error:
        refusal = Refusal(error.text or error.reason, status=error.status)
    except Refusal as error:
        refusal = error
    return web.json_response(refusal.body, status=refusal.status)


class Choice:
    """Turns one sample's outputs into text."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self.anchor = tokenizer.token_to_id("a")
        self.held: list[int] = []  # Tokens that end within a character.
        self.n_characters = 0

    def decode(self, tokens: list[int], *, special: bool = False) -> str:
        """Decode behind another token, since some tokenizers drop a text's first space."""
        return str(self.tokenizer.decode([self.anchor, *tokens], not special)[1:])

    def add(self, output: kvshm.Output, logprobs: list[tuple[int, float]] | None) -> dict[str, Any]:
        """Return the choice of a streamed chunk for the next token."""
        self.held.append(output.token)
        text = self.decode(self.held)
        if text.endswith("\N{REPLACEMENT CHARACTER}") and not output.finish:
            text = ""
        else:
            self.held.clear()

        details = None
        if logprobs:
            named = [(self.decode([token], special=True), value) for token, value in logprobs]
            details = {
                "tokens": [named[0][0]],
                "token_logprobs": [named[0][1]],
                "top_logprobs": [dict(named)],
                "text_offset": [self.n_characters],
            }
        self.n_characters += len(text)
        reason = FINISH_REASONS.get(output.finish)
        return {"index": output.sample, "text": text, "logprobs": details, "finish_reason": reason}


def join(pieces: list[dict[str, Any]]) -> dict[str, Any]:
    """Make one choice of the results of a sample's calls of Choice.add()."""
    whole = {**pieces[-1], "text": "".join(piece["text"] for piece in pieces)}
    if keys := whole["logprobs"]:
        whole["logprobs"] = {key: [piece["logprobs"][key][0] for piece in pieces] for key in keys}
    return whole
