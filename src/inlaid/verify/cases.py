"""The prompts for the comparison, and synthetic media for when the user gives none."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from PIL import Image as Pillow
from PIL import ImageDraw

from inlaid.media import Audio, Image, Media, Video

# With digits, accents, another script and odd spacing, where tokenizers part ways.
QUESTION = "A café in 東京 sold 1,204 cups  in 2019.\nWhat else might it sell, and why?"
MEDIA_QUESTION = "Describe this in detail."
SAMPLE_RATE = 16_000


@dataclass(frozen=True)
class Case:
    name: str
    item: Media | None = None

    @property
    def question(self) -> str:
        return MEDIA_QUESTION if self.item else QUESTION


def made_up(modalities: Iterable[str], options: Mapping[str, Any]) -> list[Case]:
    """A case of text alone, and a case of each modality with the options that apply to it."""
    items: dict[str, Media] = {
        "image": Image(_scene(0)),
        "video": Video([_scene(step) for step in range(3)]),
        "audio": Audio(_sweep(), sample_rate=SAMPLE_RATE),
    }
    cases = [Case("text")]
    for modality in modalities:
        item = items[modality]
        own = {name: value for name, value in options.items() if hasattr(item, name)}
        cases.append(Case(modality, replace(item, **own)))
    return cases


def _scene(step: int) -> Pillow.Image:
    """A ball that rolls towards a house. No flip or swap of channels leaves it the same."""
    sky = np.linspace((70, 130, 220), (215, 230, 250), 131).astype(np.uint8)
    picture = Pillow.fromarray(sky[:, None].repeat(301, axis=1))
    draw = ImageDraw.Draw(picture)
    draw.rectangle((0, 100, 300, 130), "forestgreen")
    draw.rectangle((210, 55, 275, 110), "wheat")
    draw.polygon([(200, 55), (242, 20), (285, 55)], "saddlebrown")
    draw.circle((40 + 55 * step, 95), 20, "red")
    draw.text((12, 10), "Open at 9", "black", font_size=24)
    return picture


def _sweep() -> np.typing.NDArray[np.float32]:
    """A rising tone in noise, which reaches every band."""
    time = np.arange(int(1.53 * SAMPLE_RATE)) / SAMPLE_RATE
    noise = np.random.default_rng(0).normal(0, 0.02, len(time))
    return (0.3 * np.sin(2 * np.pi * 2500 * time**2) + noise).astype(np.float32)
