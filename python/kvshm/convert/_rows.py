# SPDX-License-Identifier: Apache-2.0
"""Makes a trace's rows from tokens, so that they show what is shared and nothing else."""

import hashlib
import secrets
from array import array
from typing import Any

from ._requests import Notes, Request


def _as_id(digest: bytes) -> int:
    """53 bits, which survive tools that read every number as a double."""
    return int.from_bytes(digest[:8], "little") >> 11


class RowMaker:
    def __init__(self, tokens_per_id: int, notes: Notes) -> None:
        self._tokens_per_id, self._notes = tokens_per_id, notes
        # It is never stored, so nobody can test a guessed text against the ids.
        self._secret = secrets.token_bytes(32)

    def header(self) -> dict[str, Any]:
        return {"kvshm_trace": 1, "tokens_per_id": self._tokens_per_id}

    def _digest(self, data: bytes) -> bytes:
        return hashlib.blake2b(data, key=self._secret, digest_size=16).digest()

    def _text_digest(self, text: str) -> bytes:
        return self._digest(text.encode(errors="surrogatepass"))

    def _ids(self, tokens: list[int], cache_salt: str) -> list[int]:
        """An id for each whole block, which names the whole prefix up to its end."""
        ids, digest = [], self._text_digest(f"salt {cache_salt}")
        for end in range(self._tokens_per_id, len(tokens) + 1, self._tokens_per_id):
            block = array("I", tokens[end - self._tokens_per_id : end])
            digest = self._digest(digest + block.tobytes())
            ids.append(_as_id(digest))
        return ids

    def _output_length(self, request: Request, answer: list[int] | None) -> int:
        if request.output_tokens is not None:
            return request.output_tokens
        if answer is not None:
            return len(answer)
        if request.max_tokens is None:
            self._notes["requests with no answer, usage or max_tokens, which get no output"] += 1
            return 0
        self._notes["requests with no answer or usage, whose output is max_tokens"] += 1
        return request.max_tokens

    def row(self, request: Request, prompt: list[int], answer: list[int] | None) -> dict[str, Any]:
        row: dict[str, Any] = {}
        output_length = self._output_length(request, answer)
        n_prompt_ids = len(prompt) // self._tokens_per_id
        ids = self._ids(prompt + (answer or [])[:output_length], request.cache_salt)

        if request.timestamp_ms is not None:
            row["timestamp"] = round(request.timestamp_ms, 3)
        if request.session is not None:
            row["session_id"] = _as_id(self._text_digest(request.session))
        row.update(input_length=len(prompt), output_length=output_length)
        row["hash_ids"] = ids[:n_prompt_ids]
        if request.has_hidden_reasoning:
            # The output starts with tokens that no prompt has. One id of its own says so.
            completes_block = (len(prompt) + output_length) // self._tokens_per_id > n_prompt_ids
            row["output_hash_ids"] = [secrets.randbits(53)] * completes_block
        elif answer is not None:
            row["output_hash_ids"] = ids[n_prompt_ids:]
        return row
