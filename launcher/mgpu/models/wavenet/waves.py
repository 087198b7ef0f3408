"""Recordings as one flat array of quantised samples."""

from pathlib import Path

import numpy as np

from mgpu.data import audio
from mgpu.data.sources import Skipped, SourceDigest, files_in
from mgpu.errors import InputError
from mgpu.units import counted


def quantise(samples: np.ndarray, bins: int, ulaw: bool) -> np.ndarray:
    """The int32 bin of each sample. The μ of the μ-law is `bins - 1`."""
    y = np.clip(samples, -1, 1).astype(np.float64)
    if ulaw:
        y = np.sign(y) * np.log1p((bins - 1) * np.abs(y)) / np.log1p(bins - 1)
    return np.floor((bins - 1) * (y + 1) / 2).astype(np.int32)


def restore(ids: np.ndarray, bins: int, ulaw: bool) -> np.ndarray:
    """The lower edge of each bin, as the original decodes it, in float32."""
    y = np.asarray(ids) / (bins - 1) * 2 - 1
    if ulaw:
        y = np.sign(y) * (bins ** np.abs(y) - 1) / (bins - 1)
    return y.astype(np.float32)


def store(folder: Path, split: str, source: Path, rate: int, bins: int, ulaw: bool, least: int) -> str:
    """Stores the files of more than `least` samples. Returns a line that says how much is used."""
    skipped, sources, lengths = Skipped(), SourceDigest(), []
    with (folder / f"{split}.ids").open("wb") as file:
        for path in files_in(source, audio.SUFFIXES, skipped):
            sources.add(path)
            start, count, reason = file.tell(), 0, "too short"
            try:
                if audio.seconds(path) > audio.LONGEST:
                    reason = f"over {audio.LONGEST // 3600} hours"
                else:
                    for block in audio.blocks(path, rate):
                        file.write(quantise(block, bins, ulaw).data)
                        count += len(block)
            except InputError:
                count, reason = 0, "unreadable"
            if count > least:
                lengths.append(count)
            else:
                skipped.add(reason, path)
                file.truncate(file.seek(start))
    sources.write(folder / f"{split}.digest")
    if not lengths:
        raise InputError(
            f"{source} holds no readable audio of more than {least:,} samples at {rate:,} Hz{skipped}."
        )
    np.save(folder / f"{split}.lengths.npy", np.array(lengths, np.int64))
    return f"{counted(len(lengths), 'file')}, {sum(lengths) / rate:,.0f} s{skipped}"
