"""Develops a camera's raw file with LibRaw. Read as a TIFF, the file gives only a thumbnail."""

import io
from typing import Any

import PIL.Image
import PIL.ImageFile

from inlaid.media.errors import input_error, reason
from inlaid.media.source import Reader

_EXPORT = "export it as JPEG or TIFF"


class RawImageFile(PIL.ImageFile.ImageFile):
    """A Pillow image plugin: opening reads the header, and loading develops the pixels."""

    format = "RAW"

    def __init__(self, reader: Reader) -> None:
        self._name = reader.content.name
        reader.seek(0)
        super().__init__(io.BytesIO(reader.read()))

    def _open(self) -> None:
        try:
            import rawpy  # type: ignore[import-not-found, import-untyped, unused-ignore]
        except ImportError:
            remedy = f"{_EXPORT}, or run `pip install rawpy` to have it developed"
            raise input_error(self._name, "is a camera raw file", remedy) from None
        self._raw: Any = rawpy.RawPy()  # type: ignore[attr-defined, unused-ignore]
        self._failure: type[Exception] = rawpy.LibRawError  # type: ignore[attr-defined, unused-ignore]
        self._call(self._raw.open_buffer, self.fp)
        self._mode, self._size = "RGB", (self._raw.sizes.width, self._raw.sizes.height)

    def load(self) -> Any:
        if self._raw is not None:
            with self._raw:  # it comes upright, with sRGB's curve
                pixels = self._call(self._raw.postprocess, use_camera_wb=True, gamma=(2.4, 12.92))
            developed = PIL.Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
            self.im, self._mode, self._size = developed.im, developed.mode, developed.size
            self._raw = None
        return PIL.Image.Image.load(self)

    def _call(self, function: Any, *args: Any, **options: Any) -> Any:
        try:
            return function(*args, **options)
        except self._failure as error:
            cause = f"is a camera raw file that cannot be developed ({reason(error)})"
            raise input_error(self._name, cause, _EXPORT) from error
