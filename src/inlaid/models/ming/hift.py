"""HiFT: a mel to samples, by filtering harmonics of its pitch. In fp32, on `[channels, time]`."""

import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from inlaid.models.ming.rows import Steps, tensor
from inlaid.models.ming.settings import Settings
from inlaid.weights import Weights

SAMPLE_RATE = 24000
PITCH_LAYERS = 5
MAX_MAGNITUDE = 100


def _normalized(kernel: NDArray[np.float32]) -> NDArray[np.float32]:
    return kernel / np.linalg.norm(kernel, axis=(1, 2), keepdims=True).clip(1e-12)


class Filter:
    """A centred convolution, with any weight norm folded in. If `spreading`, a transposed one."""

    def __init__(
        self,
        weights: Weights,
        inputs: int,
        outputs: int | None = None,
        *,
        stride: int = 1,
        dilation: int = 1,
        spreading: bool = False,
    ) -> None:
        normed = weights.has("weight_v") or weights.has("weight_g")
        name = "weight_v" if normed else "weight"
        self.outputs = outputs or weights.size(name, int(spreading))
        taps = weights.size(name, 2)
        channels = (inputs, self.outputs) if spreading else (self.outputs, inputs)
        kernel = weights.source(name, *channels, taps)
        if normed:
            lengths = weights.array("weight_g", channels[0], 1, 1)
            kernel = kernel.mapped(lambda v: _normalized(v.astype(np.float32)) * lengths)
        self.kernel = tensor(weights.keep(kernel))
        self.bias = tensor(weights.tensor("bias", self.outputs))
        self.stride, self.dilation, self.spreading = stride, dilation, spreading
        self.padding = (taps - stride) * dilation // 2

    def __call__(self, x: Tensor) -> Tensor:
        convolve = F.conv_transpose1d if self.spreading else F.conv1d
        return convolve(
            x, self.kernel, self.bias, self.stride, self.padding, dilation=self.dilation
        )


class SnakeFilter:
    """The snake activation, x + sin(ax)^2 / a, and then a convolution."""

    def __init__(self, weights: Weights, place: str, width: int, dilation: int = 1) -> None:
        self.rates = tensor(weights.tensor(f"activations{place}.alpha", width))[:, None]
        self.filter = Filter(weights.at(f"convs{place}"), width, width, dilation=dilation)

    def __call__(self, x: Tensor) -> Tensor:
        return self.filter((x * self.rates).sin_().square_().div_(self.rates + 1e-9).add_(x))


class Residual:
    def __init__(self, weights: Weights, width: int, dilations: Sequence[int]) -> None:
        self.pairs = [
            (SnakeFilter(weights, f"1.{i}", width, dilation), SnakeFilter(weights, f"2.{i}", width))
            for i, dilation in enumerate(dilations)
        ]

    def __call__(self, x: Tensor) -> Steps:
        for first, second in self.pairs:
            yield
            y = first(x)
            yield
            x = second(y).add_(x)
        yield
        return x


class UpsamplingBlock:
    """Upsamples, and adds the excitation's spectrum, which is downsampled to the new rate."""

    def __init__(
        self, weights: Weights, settings: Settings, number: int, inputs: int, spectrum: int
    ) -> None:
        self.slope, self.last = settings.slope, number == len(settings.strides) - 1
        stride, *later = settings.strides[number:]
        self.up = Filter(weights.at(f"ups.{number}"), inputs, stride=stride, spreading=True)
        self.width = width = self.up.outputs
        self.down = Filter(
            weights.at(f"source_downs.{number}"), spectrum, width, stride=math.prod(later)
        )
        if self.up.kernel.shape[2] - 2 * self.up.padding != stride or (
            later and self.down.kernel.shape[2] != 2 * self.down.stride
        ):
            raise ValueError(f"upsample_rates {settings.strides} do not suit stage {number}")
        self.source = Residual(
            weights.at(f"source_resblocks.{number}"), width, settings.source_dilations[number]
        )
        self.branches = [
            Residual(weights.at(f"resblocks.{i}"), width, dilations)
            for i, dilations in enumerate(settings.dilations, number * len(settings.dilations))
        ]

    def __call__(self, x: Tensor, spectrum: Tensor) -> Steps:
        x = self.up(F.leaky_relu(x, self.slope))
        if self.last:  # A centred STFT has one more frame than hops.
            x = F.pad(x, (1, 0), mode="reflect")
        yield
        x += yield from self.source(self.down(spectrum))
        total = torch.zeros_like(x)
        for branch in self.branches:
            total += yield from branch(x)
        return total.div_(len(self.branches))


class Hift:
    def __init__(self, weights: Weights, settings: Settings, bins: int) -> None:
        if len(settings.source_dilations) < len(settings.strides):
            raise ValueError("source_resblock_dilation_sizes is shorter than upsample_rates")
        self.settings = settings
        self.frame_samples = math.prod(settings.strides) * settings.hop

        self.pitch_layers, width = [], bins
        for i in range(PITCH_LAYERS):
            self.pitch_layers.append(Filter(weights.at(f"f0_predictor.condnet.{2 * i}"), width))
            width = self.pitch_layers[-1].outputs
        self.pitch_weights = tensor(weights.tensor("f0_predictor.classifier.weight", 1, width))[0]
        self.pitch_bias = weights.number("f0_predictor.classifier.bias")
        self.harmonics = weights.size("m_source.l_linear.weight", 1)
        self.mix = tensor(weights.tensor("m_source.l_linear.weight", 1, self.harmonics))[0]
        self.mix_bias = weights.number("m_source.l_linear.bias")

        spectrum = weights.size("conv_post.bias", 0)  # Two numbers for each frequency.
        self.window = torch.hann_window(spectrum - 2, device=weights.ops.device)
        self.entry = Filter(weights.at("conv_pre"), bins)
        self.stages, width = [], self.entry.outputs
        for number in range(len(settings.strides)):
            self.stages.append(UpsamplingBlock(weights, settings, number, width, spectrum))
            width = self.stages[-1].width
        self.out = Filter(weights.at("conv_post"), width, spectrum)

    def working_bytes(self, frames: int) -> int:
        samples = frames * self.frame_samples
        widest = samples // self.settings.hop * self.stages[-1].width
        return 4 * (12 * widest + 32 * samples)

    def __call__(self, mel: Tensor, noise: Tensor) -> Steps:
        """`mel` is `[frames, bins]`, and `noise` a standard normal `[harmonics, samples]`."""
        pitch = yield from self.pitch(mel)
        excitation = yield from self.excite(pitch, noise)
        return (yield from self.shape(mel, excitation))

    def pitch(self, mel: Tensor) -> Steps:
        """The pitch of each frame, in Hz."""
        x = mel.T
        for layer in self.pitch_layers:
            x = F.elu(layer(x))
            yield
        return (self.pitch_weights @ x + self.pitch_bias).abs()

    def excite(self, pitch: Tensor, noise: Tensor) -> Steps:
        """A mix of the pitch's harmonics where there is voice, and of noise everywhere."""
        settings, length = self.settings, self.frame_samples
        hertz = pitch.cpu().double()  # In fp32, the phase of a long sentence is coarse.
        voiced = (hertz > settings.voiced_above).repeat_interleave(length)
        noise_level = torch.where(voiced, settings.noise_level, settings.tone_level / 3)
        total = torch.full(voiced.shape, self.mix_bias)
        for harmonic, share in enumerate(self.mix.tolist()):
            turns = ((harmonic + 1) * hertz / SAMPLE_RATE % 1).cumsum(0) * length
            turns = F.interpolate(turns[None, None], len(total), mode="linear")[0, 0]
            tone = (math.tau * turns.frac_().float()).sin_() * voiced
            total += share * (settings.tone_level * tone + noise_level * noise[harmonic])
            yield
        return total.tanh_().to(pitch.device)

    def shape(self, mel: Tensor, excitation: Tensor) -> Steps:
        size, hop = len(self.window), self.settings.hop
        spectrum = torch.stft(excitation, size, hop, window=self.window, return_complex=True)
        spectrum = torch.cat([spectrum.real, spectrum.imag])
        x = self.entry(mel.T)
        yield
        for stage in self.stages:
            x = yield from stage(x, spectrum)
        loudness, angle = self.out(F.leaky_relu(x)).chunk(2)
        yield
        spectrum = torch.polar(loudness.exp().clamp_(max=MAX_MAGNITUDE), angle.sin())
        samples = torch.istft(spectrum, size, hop, window=self.window)
        return samples.clamp_(-self.settings.peak, self.settings.peak)
