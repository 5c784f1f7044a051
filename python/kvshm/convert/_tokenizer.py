# SPDX-License-Identifier: Apache-2.0
"""Gets a request's tokens from the model's own tokenizer and chat template."""

from typing import Any, cast

from ._errors import BadRecord, ConvertError
from ._requests import Message, Request


class Tokenizer:
    def __init__(self, model: str, chat_template: str | None) -> None:
        from transformers import AutoTokenizer

        try:
            self._tokenizer = AutoTokenizer.from_pretrained(model, trust_remote_code=False)
        except Exception as error:  # transformers and its hub raise many kinds
            raise ConvertError(f"cannot load the tokenizer of {model}: {error}") from None
        self._template = chat_template
        self._model = model

    def _encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        # Scraped text has halves of surrogate pairs, which no tokenizer takes.
        text = text.encode(errors="replace").decode()
        return list(
            self._tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)
        )

    def _render(self, messages: list[Message], options: dict[str, Any]) -> str:
        if not (self._template or self._tokenizer.chat_template):
            raise ConvertError(f"{self._model} has no chat template; give --chat-template")
        options = {**options, "chat_template": self._template, "tokenize": False}
        try:
            return str(self._tokenizer.apply_chat_template(messages, **options))
        except Exception as error:  # a template can raise anything
            raise BadRecord(f"the chat template refuses the messages: {error}") from None

    def _chat_answer(self, request: Request, messages: list[Message], prompt: str) -> str:
        """What the template adds for the answer: its text, tool calls and end of turn."""
        assert isinstance(request.answer, dict)
        if not request.template_options.get("continue_final_message"):
            options = {**request.template_options, "add_generation_prompt": False}
            whole = self._render([*messages, request.answer], options)
            if whole.startswith(prompt):
                return whole[len(prompt) :].rstrip()
        # The template writes a past turn differently, as those of reasoning models do.
        parts = (request.answer.get(key) for key in ("reasoning_content", "reasoning", "content"))
        return "".join(dict.fromkeys(str(part) for part in parts if part))

    def tokens(self, request: Request) -> tuple[list[int], list[int] | None]:
        """The prompt's tokens, and the answer's if its text is known."""
        answer = request.answer
        match request.prompt:
            case str(text):
                prompt = self._encode(text, add_special_tokens=True)
            case [dict(), *_]:
                messages = cast(list[Message], request.prompt)
                opens_turn = not request.template_options.get("continue_final_message")
                options = {"add_generation_prompt": opens_turn, **request.template_options}
                text = self._render(messages, options)
                prompt = self._encode(text)
                answer = answer and self._chat_answer(request, messages, text)
            case _:
                prompt = cast(list[int], request.prompt)
        return prompt, self._encode(answer) if isinstance(answer, str) else None
