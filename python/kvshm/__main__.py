# SPDX-License-Identifier: Apache-2.0
"""The kvshm command, which a wheel has beside the library."""

import os
import signal
import sys

from ._library import BUNDLE


def main() -> None:
    command = BUNDLE / "kvshm"
    if not command.exists():
        sys.exit("kvshm: this copy of the package has no command; install it with pip")
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and exec would keep that
    os.execv(command, [str(command), *sys.argv[1:]])


if __name__ == "__main__":
    main()
