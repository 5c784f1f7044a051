# SPDX-License-Identifier: Apache-2.0
"""A class for --worker-extension-cls, whose methods keep a worker waiting while a file exists."""

import os
import time


def wait_while(path):
    while os.path.exists(path):
        time.sleep(0.01)


class Extension:
    def hang_in_model(self, path, rank):
        if self.rank == int(rank):
            self.get_model().register_forward_pre_hook(lambda *unused: wait_while(path))

    def load_slowly(self, path):
        wait_while(path)
