"""The length of an MP3 file, from its frames.

libsndfile takes the length from the first frame. It reads a file that was cut short without complaint, and
stops early in one that was joined from several, or that has a variable rate and no header for it.
"""

import mmap
from pathlib import Path

_KILOBITS_1 = (0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 0)
_KILOBITS_2 = (0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160, 0)
_VERSIONS = {
    0b11: (_KILOBITS_1, (44100, 48000, 32000, 0), 1152),
    0b10: (_KILOBITS_2, (22050, 24000, 16000, 0), 576),
    0b00: (_KILOBITS_2, (11025, 12000, 8000, 0), 576),
}
"""MPEG 1, 2 and 2.5, by their code: the bit rates, the sample rates, and the samples in a frame."""


def _frame(header: bytes) -> tuple[int, int] | None:
    """The bytes and the samples of the layer III frame that starts with these four bytes."""
    if len(header) < 4 or header[0] != 0xFF or header[1] & 0xE6 != 0xE2:
        return None
    if (version := header[1] >> 3 & 3) not in _VERSIONS:
        return None
    kilobits, rates, samples = _VERSIONS[version]
    bits, rate, padding = 1000 * kilobits[header[2] >> 4], rates[header[2] >> 2 & 3], header[2] >> 1 & 1
    return (samples // 8 * bits // rate + padding, samples) if bits and rate else None


def length(path: Path) -> tuple[int, bool]:
    """The samples in all frames, and whether the first states the length. If not, libsndfile's is a guess."""
    at = samples = 0
    declared = False
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        while True:
            if frame := _frame(data[at : at + 4]):
                if not samples:
                    declared = any(mark in data[at : at + 44] for mark in (b"Xing", b"Info"))
                at, samples = at + frame[0], samples + frame[1]
            elif data[at : at + 3] == b"ID3":  # Its size is in four bytes of seven bits.
                at += 10 + sum(byte << 7 * place for place, byte in enumerate(data[at + 6 : at + 10][::-1]))
            elif data[at : at + 3] == b"TAG":
                at += 128
            else:
                return samples, declared  # These bytes are neither a frame nor a tag.
