# SPDX-License-Identifier: Apache-2.0
"""The converter's exceptions."""


class ConvertError(Exception):
    """A file, a model or an option cannot be used. The message says where and why."""


class BadRecord(Exception):
    """One record cannot be converted. The caller knows its file and line."""
