# SPDX-License-Identifier: Apache-2.0
"""The id of a model on Hugging Face."""

import tempfile
import unittest
from pathlib import Path

from huggingface_hub import constants, hf_hub_download

from kvshm import Invalid
from kvshm.identity import resolve_commit, weights_id

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Hub(unittest.TestCase):
    def setUp(self) -> None:
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.cache = folder.name

    def point(self, model: str, branch: str, commit: str) -> None:
        refs = Path(self.cache, f"models--{model.replace('/', '--')}", "refs")
        refs.mkdir(parents=True, exist_ok=True)
        (refs / branch).write_text(commit)

    def test_a_model_that_is_not_cached_gets_the_commit_that_is_then_downloaded(self) -> None:
        found = weights_id(MODEL, download_dir=self.cache)
        commit = Path(hf_hub_download(MODEL, "config.json", cache_dir=self.cache)).parent.name
        self.assertEqual(found, f"{MODEL}@{commit}")

    def test_the_cached_commit_counts_and_not_the_hubs(self) -> None:
        for branch, revision, commit in ("main", None, "a" * 40), ("v2", "v2", "b" * 40):
            self.point(MODEL, branch, commit)
            found = weights_id(MODEL, revision, download_dir=self.cache)
            self.assertEqual(found, f"{MODEL}@{commit}")

    def test_a_resolved_commit_keeps_its_id_when_the_branch_moves(self) -> None:
        self.point(MODEL, "main", "a" * 40)
        commit = resolve_commit(MODEL, download_dir=self.cache)
        self.point(MODEL, "main", "b" * 40)
        self.assertEqual(weights_id(MODEL, commit, download_dir=self.cache), f"{MODEL}@{'a' * 40}")

    def test_a_name_that_cannot_be_resolved_is_refused(self) -> None:
        self.addCleanup(setattr, constants, "HF_HUB_OFFLINE", constants.HF_HUB_OFFLINE)
        constants.HF_HUB_OFFLINE = True
        with self.assertRaisesRegex(Invalid, '"models/missing": it is not a local folder'):
            weights_id("models/missing", download_dir=self.cache)
