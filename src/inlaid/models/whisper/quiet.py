"""Where nobody can be speaking. Given silence, Whisper makes words up."""

import numpy as np
from numpy.typing import NDArray

from inlaid.models.whisper.trunk import ROW_SAMPLES

# Levels are root mean squares, where full scale is 1.
INAUDIBLE = 5e-5  # Above the dither of 16 bits.
FAINT = 1e-3  # Counts as silence only beside sound that is `CONTRAST` times as loud.
CONTRAST = 100


def sounding(samples: NDArray[np.float32]) -> NDArray[np.bool_]:
    """For each row's worth of samples, whether anything is to be heard."""
    filled = np.pad(samples, (0, -len(samples) % ROW_SAMPLES), mode="edge")
    levels = filled.reshape(-1, ROW_SAMPLES).std(axis=1)
    return levels > np.clip(levels.max() / CONTRAST, INAUDIBLE, FAINT)
