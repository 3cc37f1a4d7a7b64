"""ERNIE 4.5 VL, in transformers' format and in Baidu's."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import font_roboto  # type: ignore[import-untyped]
import torch
from torch import Tensor

from inlaid.errors import CheckpointError, InputError
from inlaid.media import Media, Video
from inlaid.models.ernie.config import nested
from inlaid.prompt import Span
from inlaid.verify.adapter import Inputs, MediaAdapter, area_limit, hf
from inlaid.verify.cases import Case
from inlaid.verify.frames import with_pillow
from inlaid.weights import Checkpoint

# Baidu's file holds other keys too, which its own processor overrides.
SETTINGS = (
    *("resample", "do_rescale", "rescale_factor", "do_normalize", "image_mean", "image_std"),
    *("fps", "num_frames", "min_frames", "max_frames", "draw_on_frames"),
)


class Ernie(MediaAdapter):
    named_tokens: ClassVar[Mapping[str, str]] = {
        f"{kind}{part}_token": f"<|{kind.upper()}_{word}|>"
        for kind in ("image", "video")
        for part, word in [("", "PLACEHOLDER"), ("_start", "START"), ("_end", "END")]
    }

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        vision = self.config.vision_config
        if vision.temporal_merge_size != 2:
            raise CheckpointError(
                f"model {checkpoint.name!r} has no temporal stage, and transformers cannot run "
                "that variant, so there is nothing to compare it with"
            )
        image, video = self.settings("image"), self.settings("video")
        if video == image:  # A picture's size is not a frame's.
            video.pop("size", None)
        grid = {"patch_size": vision.patch_size, "merge_size": vision.spatial_merge_size}
        font = checkpoint.find(video.get("font") or "Roboto-Regular.ttf") or font_roboto.Roboto
        self.processor = hf.Ernie4_5_VLMoeProcessor(
            hf.Ernie4_5_VLMoeImageProcessorPil(**_usable(image), **grid),
            self.tokenizer,
            with_pillow(hf.Ernie4_5_VLMoeVideoProcessor)(**_usable(video), **grid, font=str(font)),
        )

    def render(self, case: Case) -> str:
        text = super().render(case)
        for kind in ("image", "video"):
            text = text.replace(f"<|{kind}@placeholder|>", self.named_tokens[f"{kind}_token"])
        return text

    def process(self, item: Media, keywords: dict[str, Any]) -> Inputs:
        own = getattr(self.processor, f"{item.modality}_processor")
        if limit := area_limit(item, low_detail=256 * (own.patch_size * own.merge_size) ** 2):
            keywords["size"] = {
                e: min(own.size[e], limit) for e in ("shortest_edge", "longest_edge")
            }
        inputs = super().process(item, keywords)
        if limit and inputs[f"{item.modality}_grid_thw"][0, 1:].prod() * own.patch_size**2 > limit:
            raise InputError(
                f"transformers cannot keep this {item.modality} within {limit:,} pixels; "
                "verify it with another --max-pixels, or with none"
            )
        return inputs

    def choose_frames(self, item: Video, metadata: Any) -> Sequence[int]:
        videos = self.processor.video_processor
        least, most = (videos.num_frames or n for n in (videos.min_frames, videos.max_frames))
        free = type(videos)(font=videos.font)  # With `num_frames`, it would obey nothing else.
        fps = item.fps or videos.fps or 2
        return free.sample_frames(metadata, least, item.max_frames or most, fps=fps)

    def values(self, modality: str, spans: Sequence[Span], inputs: Inputs) -> tuple[Tensor, Tensor]:
        if modality == "image":
            return torch.from_numpy(spans[0].payload.patchify()[0]), inputs["pixel_values"]
        # A last frame may be alone, and transformers repeats it.
        pairs = [list(map(torch.from_numpy, span.payload.patchify())) for span in spans]
        return torch.cat([p[i] for p in pairs for i in (0, -1)]), inputs["pixel_values_videos"]


class BaidusErnie(Ernie):
    """Baidu's format has one token for pictures and frames; transformers needs a second."""

    def read_config(self, stored: dict[str, Any]) -> Any:
        self.tokenizer.add_tokens([self.named_tokens["video_token"]], special_tokens=True)
        return super().read_config(
            nested(stored) | {"video_token_id": self.tokenizer.video_token_id}
        )

    def token_ids(self, inputs: Inputs) -> list[int]:
        image, video = self.config.image_token_id, self.config.video_token_id
        return [image if token == video else token for token in super().token_ids(inputs)]


def _usable(settings: Mapping[str, Any]) -> dict[str, Any]:
    names = [*SETTINGS, "size"] if "longest_edge" in (settings.get("size") or ()) else SETTINGS
    return {name: settings[name] for name in names if settings.get(name) is not None}
