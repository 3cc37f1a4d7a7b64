"""dMel: a log-mel spectrogram rounded to a few levels, one token for each frame."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral, Real

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import ArrayLike, NDArray

from inlaid.errors import InputError
from inlaid.models.mel import slaney_filters

FRAMES_AT_ONCE = 256


@dataclass(frozen=True)
class Dmel:
    sample_rate: int = 16_000
    audio_token_duration_s: float = 0.05
    window_size_multiplier: float = 2.0
    n_fft: int | None = None
    n_mels: int = 80
    num_dmel_bins: int = 16
    dmel_min_value: float = -7.0
    dmel_max_value: float = 2.0

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if name.startswith("dmel_"):
                valid, wanted = isinstance(value, Real) and math.isfinite(value), "a finite number"
            elif name in ("audio_token_duration_s", "window_size_multiplier"):
                valid = isinstance(value, Real) and 0 < float(value) < math.inf
                wanted = "a number above 0"
            else:
                valid, wanted = isinstance(value, Integral) and int(value) > 0, "a positive integer"
            if not valid and (name, value) != ("n_fft", None):
                raise InputError(f"{name} must be {wanted}, not {value!r}")
        if self.dmel_min_value >= self.dmel_max_value:
            raise InputError("dmel_min_value must be below dmel_max_value")
        _, window = self.hop, self.window  # Each is refused unless it is a whole number of samples.
        if self.size < window:
            raise InputError(f"n_fft must hold the window of {window} samples")

    @property
    def hop(self) -> int:
        return self._samples("audio_token_duration_s", self.audio_token_duration_s)

    @property
    def window(self) -> int:
        seconds = self.audio_token_duration_s * self.window_size_multiplier
        return self._samples("audio_token_duration_s * window_size_multiplier", seconds)

    @property
    def size(self) -> int:
        """The samples in one Fourier transform."""
        return self.n_fft or self.window

    def blocks(self, chunks: Iterable[NDArray[np.float32]]) -> Iterator[NDArray[np.int32]]:
        """`[frames, n_mels]` levels, in the same blocks however the samples were cut."""
        lead, step = max(self.size - self.hop, 0), FRAMES_AT_ONCE * self.hop
        held, count = [np.zeros(lead, np.float32)], 0
        for chunk in chunks:
            held.append(chunk)
            count += len(chunk)
            if count >= step:
                samples = np.concatenate(held)
                for start in range(0, count - step + 1, step):
                    yield self._levels(samples[start : start + lead + step])
                held, count = [samples[count - count % step :]], count % step
        if count:
            yield self._levels(np.concatenate([*held, np.zeros(-count % self.hop, np.float32)]))

    def _levels(self, samples: NDArray[np.float32]) -> NDArray[np.int32]:
        spectrum = np.fft.rfft(sliding_window_view(samples, self.size)[:: self.hop] * self._taper)
        # einsum stays on this thread, where a matrix product would start BLAS's own.
        mel = np.einsum("tf,mf->tm", np.maximum(np.abs(spectrum), 1e-5), self._filters)
        levels = np.linspace(self.dmel_min_value, self.dmel_max_value, self.num_dmel_bins)
        midpoints = (levels[:-1] + levels[1:]) / 2
        return np.searchsorted(midpoints, np.log10(np.maximum(mel, 1e-10))).astype(np.int32)

    @cached_property
    def _taper(self) -> NDArray[np.float64]:
        """A periodic Hann window, in the middle of the transform."""
        spare = self.size - self.window
        return np.pad(np.hanning(self.window + 1)[:-1], (spare // 2, spare - spare // 2))

    @cached_property
    def _filters(self) -> NDArray[np.float64]:
        return slaney_filters(self.sample_rate, self.size, self.n_mels)

    def _samples(self, name: str, seconds: float) -> int:
        exact = seconds * self.sample_rate
        if abs(exact - round(exact)) > 1e-6 or round(exact) < 1:
            raise InputError(f"{name} must be a whole, positive number of samples, not {exact:g}")
        return round(exact)


def dmel(
    samples: ArrayLike,
    *,
    sample_rate: int = 16_000,
    audio_token_duration_s: float = 0.05,
    window_size_multiplier: float = 2.0,
    n_fft: int | None = None,
    n_mels: int = 80,
    num_dmel_bins: int = 16,
    dmel_min_value: float = -7.0,
    dmel_max_value: float = 2.0,
) -> NDArray[np.int32]:
    """`[frames, n_mels]` levels for float samples that are already at `sample_rate`.

    Of two axes, the shorter is the channels, which are averaged.
    """
    settings = Dmel(
        sample_rate,
        audio_token_duration_s,
        window_size_multiplier,
        n_fft,
        n_mels,
        num_dmel_bins,
        dmel_min_value,
        dmel_max_value,
    )
    values = np.asarray(samples)
    if values.dtype.kind != "f" or values.ndim not in (1, 2) or not np.isfinite(values).all():
        raise InputError("samples must be finite floats, on one axis or two")
    if values.ndim == 2:
        values = values.mean(int(np.argmin(values.shape))) if values.size else values.ravel()
    blocks = settings.blocks([values.astype(np.float32)])
    return np.concatenate([np.empty((0, n_mels), np.int32), *blocks])
