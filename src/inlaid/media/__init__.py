"""Bytes to upright RGB pixels, mono samples and timed frames. Knows no model."""

from inlaid.media.audio import load_audio, stream_audio
from inlaid.media.clip import Clip, Frame
from inlaid.media.detect import from_file
from inlaid.media.identity import identified
from inlaid.media.image import load_image
from inlaid.media.items import Audio, Image, Media, Video
from inlaid.media.video import open_video

__all__ = [
    "Audio",
    "Clip",
    "Frame",
    "Image",
    "Media",
    "Video",
    "from_file",
    "identified",
    "load_audio",
    "load_image",
    "open_video",
    "stream_audio",
]
