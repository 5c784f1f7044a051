# SPDX-License-Identifier: Apache-2.0
"""Run the examples of docs/python.md."""

import subprocess
import sys
import unittest
from pathlib import Path

PAGE = Path(__file__).resolve().parents[2] / "docs/python.md"


def check_example(test: unittest.TestCase, heading: str) -> None:
    """Assert that the first block under a heading prints the second."""
    blocks = PAGE.read_text().partition(f"## {heading}\n")[2].split("```")
    example, printed = blocks[1].removeprefix("python\n"), blocks[3].removeprefix("text\n")
    output = subprocess.check_output([sys.executable, "-c", example], text=True, timeout=120)
    test.assertEqual(output, printed)
