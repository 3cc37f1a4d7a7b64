"""Decodes media to upright RGB pixels, mono samples and timed frames. No model is known here.

`items` has the types that callers pass. `source/` opens their bytes, and `image/`, `audio/`,
`video/` and `document/` decode them, within `limits` and the memory `budget`. FFmpeg and the other
large libraries are imported when a file first needs them.
"""

from inlaid.media.audio.load import load_audio, stream_audio
from inlaid.media.detect import from_file
from inlaid.media.hashing import open_hashed
from inlaid.media.image.load import load_image
from inlaid.media.items import Audio, Document, Image, Media, Video
from inlaid.media.video.clip import Clip, Frame
from inlaid.media.video.load import open_video

__all__ = [
    "Audio",
    "Clip",
    "Document",
    "Frame",
    "Image",
    "Media",
    "Video",
    "from_file",
    "load_audio",
    "load_image",
    "open_hashed",
    "open_video",
    "stream_audio",
]
