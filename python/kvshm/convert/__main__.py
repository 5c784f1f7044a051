# SPDX-License-Identifier: Apache-2.0
"""The command line of the converter: python -m kvshm.convert."""

import argparse
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from . import ConvertError, convert


def _say(message: str) -> None:
    """Messages quote the input, whose control characters must not reach a terminal."""
    text = "".join(c if c.isprintable() else " " if c == "\n" else "?" for c in message)
    print(f"kvshm.convert: {text}", file=sys.stderr)


def _read_template(path: str) -> str:
    try:
        return Path(path).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise ConvertError(f"cannot read the chat template: {error}") from None


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m kvshm.convert",
        description="Convert OpenAI request logs, batch files and ShareGPT files into a trace for "
        "kvshm replay and kvshm size. The trace has lengths, times and ids, but no text or tokens.",
    )
    add = parser.add_argument
    add("inputs", nargs="+", metavar="INPUT", help="JSON Lines or one JSON array; - for stdin")
    add("--model", required=True, help="a name on Hugging Face, or a folder with the tokenizer")
    add("-o", "--output", default="-", metavar="OUT", help="the trace (default: standard output)")
    add("--tokens-per-id", type=int, default=16, metavar="N", help="under one id (default: 16)")
    add("--chat-template", metavar="FILE", help="use this template in place of the model's")
    add("--time-unit", metavar="s|ms|us|ns", help="of timestamps that are not Unix times")
    add("--skip-bad", action="store_true", help="skip the records that cannot be converted")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_intermixed_args(argv)
    try:
        summary = convert(
            args.inputs,
            args.output,
            args.model,
            tokens_per_id=args.tokens_per_id,
            chat_template=args.chat_template and _read_template(args.chat_template),
            time_unit=args.time_unit,
            skip_bad=args.skip_bad,
        )
    except ConvertError as error:
        _say(str(error))
        return 2
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    for warning in summary.warnings:
        _say(f"warning: {warning}")
    _say(
        f"wrote {summary.requests:,} requests, with {summary.prompt_tokens:,} prompt tokens "
        f"and {summary.output_tokens:,} output tokens"
    )
    return 0


if __name__ == "__main__":
    # An exception lets the unfinished output be removed.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    sys.exit(main())
