"""`lstm_lm`'s step in PyTorch on one GPU, with cuDNN's LSTM. Prints its time and memory in each precision."""

import statistics
import time

import torch
from torch import nn

WORDS, BATCH, LENGTH = 32_000, 64, 32


def measure(dtype: torch.dtype) -> str:
    parts = nn.ModuleList([nn.Embedding(WORDS, 512), nn.LSTM(512, 1024, 2), nn.Linear(1024, WORDS)]).cuda()
    embedding, lstm, output = parts
    optimizer = torch.optim.Adam(parts.parameters(), 1e-3, fused=True)
    ids = torch.randint(WORDS, [LENGTH + 1, BATCH], device="cuda")
    torch.cuda.reset_peak_memory_stats()
    seconds = []
    for _ in range(30):
        start = time.perf_counter()
        optimizer.zero_grad()
        with torch.autocast("cuda", dtype, enabled=dtype != torch.float32):
            hidden = lstm(embedding(ids[:-1]))[0]
            loss = nn.functional.cross_entropy(output(hidden).flatten(0, 1), ids[1:].flatten())
        loss.backward()
        nn.utils.clip_grad_norm_(parts.parameters(), 1.0)
        optimizer.step()
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    return (
        f"{dtype}: {1e3 * statistics.median(seconds[10:]):.2f} ms, {torch.cuda.max_memory_allocated() >> 20} "
        f"MiB; the LSTM ran in {hidden.dtype}, as {hidden.grad_fn.name()}"
    )


if __name__ == "__main__":
    torch.backends.cudnn.allow_tf32 = False  # As in mgpu, float32 means float32.
    print(f"PyTorch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}")
    for precision in (torch.bfloat16, torch.float32):
        print(measure(precision))
