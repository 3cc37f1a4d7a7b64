"""For families that see a picture at its own size, as a grid of merged patches."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from inlaid.layers.rotary import RotaryEmbedding, inverse_frequencies
from inlaid.models.pixels import Pixels, digest_of_frames
from inlaid.ops import Ops, Rotation
from inlaid.prompt import Prompt, Span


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
        length = math.prod(self.grid) // self.merge**2
        return Span(modality, digest_of_frames(self.frames, self.step), length, self)

    def places(self) -> NDArray[np.int64]:
        """`[patches, 2]`: each patch's row and column, in token order."""
        return token_order(*self.grid, self.merge)

    def patchify(self) -> list[NDArray[np.float32]]:
        """`[patches, 3 * size * size]` for each frame, in token order."""
        rows, columns = self.places().T
        return [frame.patchify(self.patch_size)[rows, columns] for frame in self.frames]

    def rotary_tables(self, ops: Ops, head_size: int, base: float) -> Rotation:
        """Half of a head's pairs turn with the patch's row, and half with its column."""
        frequencies = inverse_frequencies(head_size // 2, base)
        axes = np.arange(2).repeat(len(frequencies))
        rotary = RotaryEmbedding(np.tile(frequencies, 2), axes=axes)
        return Rotation(*map(ops.upload, rotary(self.places())))


def token_order(rows: int, columns: int, merge: int) -> NDArray[np.int64]:
    """The row and column of each patch of a grid, with each token's square of them side by side."""
    places = np.indices((rows, columns)).reshape(2, rows // merge, merge, columns // merge, merge)
    return places.transpose(1, 3, 2, 4, 0).reshape(-1, 2)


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
