"""Mel filter banks."""

import numpy as np
from numpy.typing import NDArray

# Slaney's scale is linear up to 1 kHz, which is 15 mels, and logarithmic from there.
KNEE_HERTZ, KNEE_MELS, MELS_PER_LOG = 1000, 15, 27 / np.log(6.4)


def slaney_filters(sample_rate: int, fft_size: int, count: int) -> NDArray[np.float64]:
    """`[count, fft_size // 2 + 1]` triangles of equal area, from 0 to half the sample rate."""
    top = sample_rate / 2 / KNEE_HERTZ
    mels = np.linspace(
        0, KNEE_MELS * top if top < 1 else KNEE_MELS + MELS_PER_LOG * np.log(top), count + 2
    )
    corners = KNEE_HERTZ * np.where(
        mels < KNEE_MELS, mels / KNEE_MELS, np.exp((mels - KNEE_MELS) / MELS_PER_LOG)
    )
    hertz = np.linspace(0, sample_rate / 2, fft_size // 2 + 1)
    return np.stack(
        [
            np.interp(hertz, (low, peak, high), (0, 2 / (high - low), 0))
            for low, peak, high in zip(corners, corners[1:], corners[2:], strict=False)
        ]
    )


def htk_filters(sample_rate: int, fft_size: int, count: int) -> NDArray[np.float64]:
    """The same on HTK's scale, which is logarithmic throughout, with triangles of height 1."""
    corners = 700 * (np.geomspace(1, 1 + sample_rate / 2 / 700, count + 2) - 1)
    hertz = np.linspace(0, sample_rate / 2, fft_size // 2 + 1)
    return np.stack([np.interp(hertz, corners[i : i + 3], (0, 1, 0)) for i in range(count)])
