# SPDX-License-Identifier: Apache-2.0
"""The command line of a PyTorch stage of scripts/check-gpu, whose last line is its result."""

import argparse
import sys
import traceback


class Failure(Exception):
    """The stage ran, but its results are wrong."""


def main(description, check):
    """Print what check(device) returns, or why it failed, and exit."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--device", choices=("cuda", "cpu"), required=True)
    device = parser.parse_args().device
    try:
        print(check(device))
    except Exception as error:
        traceback.print_exc()
        print(f"{type(error).__name__}: {error}".splitlines()[0])
        sys.exit(1)
