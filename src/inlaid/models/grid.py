"""What families share that see a picture at its own size, as a grid of merged patches."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from inlaid.layers.rotary import Rotary, geometric_frequencies
from inlaid.models.pixels import Pixels
from inlaid.ops import Rotation, upload
from inlaid.prompt import Prompt, Span, digest_of


@dataclass(frozen=True, eq=False)
class Canvas:
    """The frames behind one grid of tokens: a still, or neighbours in a video. All of one size."""

    frames: Sequence[Pixels]
    patch_size: int
    merge: int  # Squares of this many patches a side become one token.
    step: int = 0  # Its place on the time axis. Step 0 begins a block of positions.

    @property
    def nbytes(self) -> int:
        return sum(frame.nbytes for frame in self.frames)

    @property
    def grid(self) -> tuple[int, int]:
        """Rows and columns of patches."""
        height, width, _ = self.frames[0].values.shape
        return height // self.patch_size, width // self.patch_size

    def span(self, modality: str) -> Span:
        digests = np.frombuffer(b"".join(frame.digest() for frame in self.frames), np.uint8)
        length = math.prod(self.grid) // self.merge**2
        return Span(modality, digest_of(digests, self.step), length, self)

    def in_token_order(self, values: Tensor) -> Tensor:
        """From `[rows, columns, width]` to `[patches, width]`, with each token's side by side."""
        (rows, columns), merge = self.grid, self.merge
        squares = values.view(rows // merge, merge, columns // merge, merge, -1)
        return squares.transpose(1, 2).reshape(rows * columns, -1)

    def patches(self, device: torch.device) -> list[Tensor]:
        """`[patches, 3 * size * size]` for each frame."""
        return [
            self.in_token_order(frame.patches(self.patch_size, device)) for frame in self.frames
        ]

    def rotation(self, head_size: int, device: torch.device, base: float = 10_000.0) -> Rotation:
        """Half of a head's pairs turn with the patch's row, and half with its column."""
        frequencies = geometric_frequencies(head_size // 2, base)
        rotary = Rotary(
            frequencies.repeat(2), axes=torch.arange(2).repeat_interleave(len(frequencies))
        )
        places = torch.stack(torch.meshgrid(*map(torch.arange, self.grid), indexing="ij"), dim=-1)
        return Rotation(*(upload(table, device) for table in rotary(self.in_token_order(places))))


def with_grid_positions(prompt: Prompt) -> Prompt:
    """Positions as (time, row, column). Text counts up on all three; a block of canvases spreads
    out from where the count stands, which then goes on past the block's largest."""
    if not (spans := [span for span in prompt.spans if isinstance(span.payload, Canvas)]):
        return prompt
    positions = np.empty((len(prompt.token_ids), 3), np.int64)
    cursor = count = origin = 0
    for span in spans:
        canvas = span.payload
        positions[cursor : span.start] = np.arange(count, count + span.start - cursor)[:, None]
        count += span.start - cursor
        origin = origin if canvas.step else count
        rows, columns = (side // canvas.merge for side in canvas.grid)
        places = np.indices((1, rows, columns)).reshape(3, -1).T + np.array([canvas.step, 0, 0])
        positions[span.start : span.end] = origin + places
        cursor, count = span.end, max(count, origin + int(places.max()) + 1)
    positions[cursor:] = np.arange(count, count + len(positions) - cursor)[:, None]
    return replace(prompt, positions=positions)
