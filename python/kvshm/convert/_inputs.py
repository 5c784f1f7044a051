# SPDX-License-Identifier: Apache-2.0
"""Walks through the input files, and pairs a batch's requests with their answers."""

import os
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any

from ._errors import BadRecord, ConvertError
from ._openai import find_response, is_batch_output, logged_requests
from ._records import Record, read_records
from ._requests import Notes, Request
from ._sharegpt import conversation_key, conversation_requests


class Inputs:
    def __init__(self, paths: Sequence[str], time_unit: str | None, notes: Notes) -> None:
        """Open each file once, and load those that hold a batch's output, which is in any order."""
        self._time_unit, self._notes = time_unit, notes
        self._files: list[Iterable[Record]] = []
        # Several batches can use the same custom_id. They are paired in the order of their files.
        self._answers: defaultdict[str, deque[dict[str, Any]]] = defaultdict(deque)
        self._n_conversations = 0
        for path in paths:
            records = read_records(path)
            first = list(islice(records, 1))
            if first and is_batch_output(first[0].fields):
                self._load_answers(chain(first, records))
            elif path != "-" and os.path.isfile(path):  # there can be too many to keep open
                records.close()
                self._files.append(read_records(path))
            else:
                self._files.append(chain(first, records))

    def _load_answers(self, records: Iterable[Record]) -> None:
        for place, fields in records:
            if not is_batch_output(fields):
                raise ConvertError(f"{place}: the file began as a batch's output, but this is none")
            self._answers[str(fields["custom_id"])].append(find_response(fields))

    @property
    def n_unpaired_answers(self) -> int:
        return sum(map(len, self._answers.values()))

    def records(self) -> Iterator[Record]:
        return chain.from_iterable(self._files)

    def requests(self, fields: dict[str, Any]) -> Iterator[Request]:
        if key := conversation_key(fields):
            self._n_conversations += 1
            session = f"conversation {self._n_conversations}"
            return conversation_requests(fields, key, session, self._notes)
        if is_batch_output(fields):
            raise BadRecord("a batch's output must be in a file of its own")
        answers = self._answers.get(str(fields["custom_id"])) if "custom_id" in fields else None
        response = answers.popleft() if answers else find_response(fields)
        return logged_requests(fields, response, self._time_unit, self._notes)
