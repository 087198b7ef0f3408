"""The model of stock_transformer.py under PyTorch's FSDP2 on two ranks. Arguments: a way, and a precision.

Started by mpirun. Prints tokens/s. Each layer is a unit of sharding, as PyTorch's documentation advises.
Inside a model, Keras's `ReversibleEmbedding` always projects in float32, and so does the way `same`. The way
`fastest` projects in the given precision.
"""

import sys
import time

import torch
import torch_ranks
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

WORDS, WIDTH, DEPTH, HEADS, LENGTH, BATCH, STEPS = 50_257, 768, 6, 12, 128, 16, 7


class Decoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first_norm, self.second_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.heads, self.output = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        heads = self.heads(self.first_norm(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.output(attended.transpose(1, 2).flatten(2))
        return x + self.down(nn.functional.gelu(self.up(self.second_norm(x))))


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words = nn.Parameter(0.02 * torch.randn(WORDS, WIDTH))
        self.places = nn.Parameter(torch.zeros(LENGTH, WIDTH))
        self.stack, self.norm = nn.Sequential(*(Decoder() for _ in range(DEPTH))), nn.LayerNorm(WIDTH)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        x = self.stack(nn.functional.embedding(ids, self.words) + self.places)
        dtype = torch.float32 if sys.argv[1] == "same" else x.dtype
        return nn.functional.linear(self.norm(x).to(dtype), self.words.to(dtype))


torch_ranks.join()
model, mesh = Transformer(), init_device_mesh("cpu", (2,))
for unit in (*model.stack, model):
    fully_shard(unit, mesh=mesh, mp_policy=MixedPrecisionPolicy(getattr(torch, sys.argv[2]), torch.float32))
optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
seconds = []
for _ in range(STEPS):
    ids = torch.randint(WORDS, [BATCH // 2, LENGTH + 1])
    start = time.perf_counter()
    loss = nn.functional.cross_entropy(model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    seconds.append(time.perf_counter() - start)
torch_ranks.finish(BATCH * LENGTH, seconds)
