# SPDX-License-Identifier: Apache-2.0
"""The entry point of the `kvshm` command, which a wheel bundles with the library."""

import os
import signal
import sys

from ._library import BUNDLE


def main() -> None:
    """Replace this process with the bundled command."""
    command = BUNDLE / "kvshm"
    if not command.exists():
        sys.exit("kvshm: this copy of the package has no command; install it with pip")
    # Python ignores SIGPIPE, and the command would inherit that.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    os.execv(command, [str(command), *sys.argv[1:]])


if __name__ == "__main__":
    main()
