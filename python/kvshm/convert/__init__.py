# SPDX-License-Identifier: Apache-2.0
"""Convert OpenAI request logs, batch files and ShareGPT files into a trace for the kvshm command.

It needs the package's `convert` extra. docs/traces.md describes the inputs.
"""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec

from ._errors import BadRecord, ConvertError
from ._inputs import Inputs
from ._openai import MS_PER_UNIT
from ._output import check_is_no_input, open_output
from ._requests import Notes
from ._rows import RowMaker
from ._tokenizer import Tokenizer

__all__ = ["ConvertError", "Summary", "convert"]

_Path = str | os.PathLike[str]


@dataclass
class Summary:
    """What `convert` wrote, and what it had to leave out or assume."""

    requests: int = 0
    prompt_tokens: int = 0
    output_tokens: int = 0
    warnings: list[str] = field(default_factory=list)


def _check_arguments(tokens_per_id: int, time_unit: str | None) -> None:
    if not 1 <= tokens_per_id < 1 << 32:
        raise ConvertError(f"the tokens per id must be from 1 to 2^32 - 1, not {tokens_per_id}")
    if time_unit not in (None, *MS_PER_UNIT):
        raise ConvertError(f"the time unit must be s, ms, us or ns, not {time_unit}")
    for module in "transformers", "jinja2", "fsspec":
        if not find_spec(module):
            raise ConvertError(f"converting needs {module}: install kvshm with its [convert] extra")


def convert(
    inputs: _Path | Sequence[_Path],
    output: _Path,
    model: _Path,
    *,
    tokens_per_id: int = 16,
    chat_template: str | None = None,
    time_unit: str | None = None,
    skip_bad: bool = False,
) -> Summary:
    """Write one trace from all inputs. After a `ConvertError`, the output is as it was before.

    Args:
        inputs: The files, or "-" for standard input. Only within one call do equal prompts get
            equal ids.
        output: The trace's file, or "-" for standard output.
        model: A model's name on Hugging Face, or a folder with its tokenizer.
        tokens_per_id: The trace shows shared prefixes in steps of this many tokens.
        chat_template: The text of a template to use in place of the model's.
        time_unit: "s", "ms", "us" or "ns", for numeric timestamps that are not Unix times.
        skip_bad: Count and skip the records that are valid JSON but cannot be converted.
    """
    paths = [os.fspath(p) for p in ([inputs] if isinstance(inputs, str | os.PathLike) else inputs)]
    summary, notes = Summary(), Notes()
    first_skipped = ""

    _check_arguments(tokens_per_id, time_unit)
    check_is_no_input(os.fspath(output), paths)
    with open_output(os.fspath(output)) as file:
        files = Inputs(paths, time_unit, notes)
        tokenizer = Tokenizer(os.fspath(model), chat_template)
        maker = RowMaker(tokens_per_id, notes)
        print(json.dumps(maker.header()), file=file)
        for place, fields in files.records():
            try:
                rows = [maker.row(r, *tokenizer.tokens(r)) for r in files.requests(fields)]
            except BadRecord as error:
                if not skip_bad:
                    raise ConvertError(f"{place}: {error} (--skip-bad skips it)") from None
                first_skipped = first_skipped or f"{place}: {error}"
                notes[f"skipped records, of which the first is {first_skipped}"] += 1
                continue
            for row in rows:
                print(json.dumps(row, separators=(",", ":")), file=file)
                summary.requests += 1
                summary.prompt_tokens += row["input_length"]
                summary.output_tokens += row["output_length"]

        if files.n_unpaired_answers and not summary.requests:
            raise ConvertError("a batch's output has no prompts; give its input file too")
        if not summary.requests:
            raise ConvertError(f"the input has no requests. {first_skipped}".strip(". "))
    notes["batch answers without a request, which are left out"] += files.n_unpaired_answers
    summary.warnings = [f"{n} {what}" for what, n in notes.items() if n]
    return summary
