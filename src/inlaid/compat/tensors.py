"""Released functions and methods that took or gave torch tensors, over today's numpy ones."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from inlaid.layers.decoder import Batch
from inlaid.layers.rotary import RotaryEmbedding, inverse_frequencies
from inlaid.models import EncoderModel, Model
from inlaid.models.grid import Canvas
from inlaid.models.jina.sound import Sound
from inlaid.models.pixels import Pixels
from inlaid.models.whisper.trunk import log_mel_spectrogram
from inlaid.ops import Ops, Rotation, select_backend
from inlaid.ops.memory import Pool
from inlaid.ops.portable import TorchOps
from inlaid.ops.transfer import as_tensor, upload


def with_tensor_positions(model: Model | EncoderModel) -> None:
    """Makes each `DecoderConfig.positional` get its positions as a tensor."""
    for decoder in {model.decoder, *model.adapted.values()} if isinstance(model, Model) else ():

        def positional(positions: Any, own: Any = decoder.config.positional) -> Any:
            return own(as_tensor(positions))

        if not isinstance(decoder.config.positional, RotaryEmbedding):  # That takes either.
            decoder.config = replace(decoder.config, positional=positional)


def select_ops(device: str, threads: int) -> Ops[Tensor]:
    return select_backend(device, threads).with_tensors()


def pool_tensor(pool: Pool, rows: int, width: int) -> Tensor:
    return as_tensor(pool.floats((rows, width)))


class Rotary(RotaryEmbedding):
    def __call__(self, positions: Any) -> Any:
        tensor = as_tensor(positions)
        return Rotation(*(upload(x, tensor.device) for x in super().__call__(tensor.cpu().numpy())))


def geometric_frequencies(head_size: int, base: float) -> Tensor:
    return as_tensor(inverse_frequencies(head_size, base))


def _modalities(batch: Batch) -> Tensor | None:
    return None if batch.token_types is None else as_tensor(batch.token_types)


modalities = property(_modalities)


def pixels_patches(pixels: Pixels, size: int, device: torch.device) -> Tensor:
    return upload(pixels.patchify(size), device)


def canvas_patches(canvas: Canvas, device: torch.device) -> list[Tensor]:
    return [upload(frame, device) for frame in canvas.patchify()]


def in_token_order(canvas: Canvas, values: Tensor) -> Tensor:
    rows, columns = upload(canvas.places(), values.device).T
    return values[rows, columns]


def rotation(canvas: Canvas, head_size: int, device: torch.device, base: float = 10_000.0) -> Any:
    ops: Any = TorchOps(device)
    return canvas.rotary_tables(ops, head_size, base)


def log_mel(samples: NDArray[np.float32], bins: int) -> Tensor:
    return as_tensor(log_mel_spectrogram(samples, bins))


def sound_mel(sound: Sound, bins: int) -> Tensor:
    return as_tensor(sound.spectrogram(bins))
