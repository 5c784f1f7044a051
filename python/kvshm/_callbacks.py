# SPDX-License-Identifier: Apache-2.0
"""Let the library call Python, and keep what that raises, since it cannot pass through C."""

from collections.abc import Callable

from ._library import CData, ffi


class Callbacks:
    """The C function pointers of one object of the library. It must outlive that object."""

    def __init__(self) -> None:
        self.failures: list[BaseException] = []  # Oldest first. The owner raises them later.
        self._pointers: list[CData] = []

    def wrap(self, struct_name: str, field: str, function: Callable[..., object]) -> CData:
        """Return `function` as a value for a struct's field. If it raises, C gets a result of 0."""
        failures = self.failures
        # Unlike a `try` in the function, `onerror` also gets a Ctrl-C that comes as it is entered.
        pointer = ffi.callback(
            dict(ffi.typeof(f"struct {struct_name}").fields)[field].type,
            function,
            onerror=lambda _kind, error, traceback: failures.append(
                error.with_traceback(traceback)
            ),
        )
        self._pointers.append(pointer)
        return pointer
