"""DeepSpeech's input: mel-frequency cepstral coefficients of 32 ms frames, every 20 ms."""

from pathlib import Path

import numpy as np

from mgpu.data import audio

RATE = 16_000
COEFFICIENTS = 26
CONTEXT = 9
"""The network sees this many frames on either side of each."""
WINDOW, HOP = 512, 320


def _filters() -> np.ndarray:
    """[frequency bins, filters]: triangles whose corners are evenly spaced in mel."""
    mels = np.linspace(0, 2595 * np.log10(1 + RATE / 2 / 700), COEFFICIENTS + 2)
    corners = np.floor((WINDOW + 1) * 700 * (10 ** (mels / 2595) - 1) / RATE)
    bins = np.arange(WINDOW // 2 + 1)
    return np.column_stack([np.interp(bins, corners[i : i + 3], [0, 1, 0]) for i in range(COEFFICIENTS)])


def _cepstrum() -> np.ndarray:
    """[filters, coefficients from 1]: the orthonormal DCT-II, times the lifter."""
    n = np.arange(1, COEFFICIENTS)
    cosines = np.cos(np.pi * np.outer(np.arange(COEFFICIENTS) + 0.5, n) / COEFFICIENTS)
    return cosines * np.sqrt(2 / COEFFICIENTS) * (1 + 11 * np.sin(np.pi * n / 22))


_HAMMING, _FILTERS, _CEPSTRUM = np.hamming(WINDOW), _filters(), _cepstrum()


def _log(energies: np.ndarray) -> np.ndarray:
    return np.log(np.where(energies == 0, np.finfo(np.float64).eps, energies))


def mfcc(samples: np.ndarray) -> np.ndarray:
    """[frames, COEFFICIENTS] in float32, of samples at RATE in [-1, 1]."""
    signal = samples.astype(np.float64) * 32768  # The original reads 16-bit integers and does not scale them.
    signal[1:] -= 0.97 * signal[:-1]
    tail = max(WINDOW - len(signal), (WINDOW - len(signal)) % HOP)
    frames = np.lib.stride_tricks.sliding_window_view(np.pad(signal, (0, tail)), WINDOW)[::HOP]
    spectrum = np.fft.rfft(frames * _HAMMING)
    power = (spectrum.real**2 + spectrum.imag**2) / WINDOW
    return np.column_stack([_log(power.sum(axis=1)), _log(power @ _FILTERS) @ _CEPSTRUM]).astype(np.float32)


def of_file(path: Path) -> np.ndarray:
    return mfcc(audio.read(path, RATE))
