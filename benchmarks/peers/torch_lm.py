"""`lstm_lm` under PyTorch DDP on two ranks. Arguments: `ddp`, and a precision.

Started by mpirun. Prints tokens/s. It does not clip gradients, which mgpu's recipe does.
"""

import sys
import time

import torch
import torch_ranks
from torch import nn

WORDS, BATCH, LENGTH = 32_000, 64, 32


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(WORDS, 512)
        self.lstm = nn.LSTM(512, 1024, num_layers=2)
        self.output = nn.Linear(1024, WORDS)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.output(self.lstm(self.embedding(ids))[0])


torch_ranks.join()
model = nn.parallel.DistributedDataParallel(Model(), gradient_as_bucket_view=True)
optimizer = torch.optim.Adam(model.parameters(), 1e-3, fused=True)
seconds = []
for _ in range(8):
    ids = torch.randint(WORDS, [LENGTH + 1, BATCH // 2])
    start = time.perf_counter()
    with torch.autocast("cpu", torch.bfloat16, enabled=sys.argv[2] == "bfloat16"):
        loss = nn.functional.cross_entropy(model(ids[:-1]).flatten(0, 1), ids[1:].flatten())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    seconds.append(time.perf_counter() - start)
torch_ranks.finish(BATCH * LENGTH, seconds)
