"""The language model, at a step a second for as long as the file that $PACE names exists."""

import os
import time

from mgpu.models.lstm_lm.task import Data, LstmLm, Model


class Paced(LstmLm):
    def __init__(self, model: Model, data: Data):
        super().__init__(model, data)

    def examples(self, folder, split):
        windows = super().examples(folder, split)
        if split != "train":
            return windows
        plain = windows.collate

        def collate(indices, rows, lengths):
            time.sleep(len(indices) > 0 and os.path.exists(os.environ.get("PACE", "")))
            return plain(indices, rows, lengths)

        windows.collate = collate
        return windows
