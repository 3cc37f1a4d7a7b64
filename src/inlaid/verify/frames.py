"""Gives transformers Inlaid's two deliberate differences in video, so the rest compares exactly.

Inlaid resizes with Pillow, and goes by each frame's own time. transformers still chooses the
sizes, the number of frames and their places.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image as Pillow
from torch import Tensor
from transformers.image_processing_backends import TorchvisionBackend
from transformers.video_utils import VideoMetadata

from inlaid.media import Clip


class _PillowBackend(TorchvisionBackend):
    def resize(self, image: Tensor, size: Any, resample: Any = None, *_: Any, **__: Any) -> Tensor:
        """`image` is `[..., 3, height, width]` bytes."""
        frames = image.reshape(-1, *image.shape[-3:]).permute(0, 2, 3, 1).numpy()
        resized = [Pillow.fromarray(f).resize((size.width, size.height), resample) for f in frames]
        values = torch.from_numpy(np.array(resized)).permute(0, 3, 1, 2).contiguous()
        return values.view(*image.shape[:-2], size.height, size.width)


def with_pillow(processor_class: type) -> Any:
    """A subclass of a video processor that resizes with Pillow in place of torchvision."""
    return type(processor_class.__name__, (processor_class, _PillowBackend), {})


def sampled(clip: Clip, choose: Callable[[Any], Sequence[int]], repeats: bool) -> dict[str, Any]:
    """A processor's keywords for the frames that `choose` wants. No others are decoded."""
    total = len(clip.times)
    places = choose(VideoMetadata(total, fps=clip.rate, duration=clip.duration))
    indices = [int(np.abs(clip.times - int(place) / clip.rate).argmin()) for place in places]
    frames = list(clip.frames(indices if repeats else sorted(set(indices))))
    times: list[Any] = [frame.time for frame in frames]  # At one frame a second, also indices.
    return {
        "videos": [np.stack([np.asarray(frame.image) for frame in frames])],
        "video_metadata": [
            VideoMetadata(total, fps=1, duration=clip.duration, frames_indices=times)
        ],
        "do_sample_frames": False,
    }
