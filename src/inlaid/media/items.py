"""The media that a caller passes: a source and its options. Nothing is read until it is used."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, fields
from numbers import Integral, Real
from typing import ClassVar, Literal, TypeAlias

import PIL.Image

from inlaid.errors import InputError
from inlaid.media import limits
from inlaid.media.document.selection import read_ranges
from inlaid.media.errors import input_error, shorten
from inlaid.media.source import Source, is_encoded, name_of
from inlaid.media.source.deferred import Deferred


@dataclass(frozen=True, eq=False, repr=False)
class _Item:
    modality: ClassVar[str]
    source: Source | Sequence[Source]

    def __post_init__(self) -> None:
        source = self.source
        if is_encoded(source) or isinstance(source, PIL.Image.Image | Sequence | Deferred):
            return  # Asking a Pillow image for its array would load it.
        if not (hasattr(source, "__array__") or hasattr(source, "__array_interface__")):
            remedy = "pass a path, a URL, bytes, a binary file or an array"
            raise input_error(self._name, "is not a source of media", remedy)

    def __repr__(self) -> str:
        options = {field.name: getattr(self, field.name) for field in fields(self)[1:]}
        given = "".join(f", {key}={value!r}" for key, value in options.items() if value is not None)
        return f"{type(self).__name__}({self._name!r}{given})"

    @property
    def _name(self) -> str:
        return name_of(self.source, self.modality)

    def _check_positive(self, option: str, *, whole: bool = True) -> None:
        value = getattr(self, option)
        is_number = isinstance(value, Integral if whole else Real) and not isinstance(value, bool)
        if value is not None and not (is_number and 0 < value < 2**63):
            kind = "integer" if whole else "number"
            raise self._bad_option(option, f"pass a positive {kind} below 2**63")

    def _check_detail(self, detail: object) -> None:
        if detail not in (None, "auto", "low", "high"):
            raise self._bad_option("detail", "use 'auto', 'low' or 'high'")
        self._check_positive("max_pixels")

    def _bad_option(self, option: str, remedy: str) -> InputError:
        value = shorten(repr(getattr(self, option)), 40)
        return input_error(self._name, f"{option} cannot be {value}", remedy)


@dataclass(frozen=True, eq=False, repr=False)
class Image(_Item):
    """A picture. `detail` and `max_pixels` tell the model's processor how closely to look."""

    modality: ClassVar[Literal["image"]] = "image"
    _: KW_ONLY
    detail: str | None = None
    max_pixels: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_detail(self.detail)


@dataclass(frozen=True, eq=False, repr=False)
class Document(_Item):
    """A PDF or a TIFF of several pages. Any other picture is one page.

    `pages` chooses some, as `"1-3,7"` or as numbers, from 1. Each is shown to a model as an `Image`
    with this `detail` and `max_pixels`.
    """

    modality: ClassVar[Literal["document"]] = "document"
    pages: str | int | Iterable[int] | None = None
    _: KW_ONLY
    detail: str | None = None
    max_pixels: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_detail(self.detail)
        if isinstance(self.pages, Iterator):  # A document may be used more than once.
            object.__setattr__(self, "pages", list(self.pages))
        try:
            read_ranges(self.pages)
        except ValueError:
            raise self._bad_option("pages", "count from 1, as in '1-3,7' or '5-'") from None


@dataclass(frozen=True, eq=False, repr=False)
class Audio(_Item):
    """A recording. `sample_rate` is the rate of an array; a file states its own.

    `track` picks one of a file's sound tracks, counted from 1. By default it is the one that a
    player would take.
    """

    modality: ClassVar[Literal["audio"]] = "audio"
    _: KW_ONLY
    sample_rate: int | None = None
    track: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_positive("sample_rate")
        self._check_positive("track")
        if self.track not in (None, 1) and not is_encoded(self.source):
            raise self._bad_option("track", "an array has only one")
        if self.sample_rate is not None:
            limits.check_sample_rate(self._name, self.sample_rate)
        elif not is_encoded(self.source):
            raise input_error(self._name, "samples do not state their rate", "pass sample_rate")


@dataclass(frozen=True, eq=False, repr=False)
class Video(_Item):
    """A moving picture. The options tell the model's processor which frames to take, and how large.

    Frames given as a list or an array are taken to be spaced at `fps`, or one a second.
    """

    modality: ClassVar[Literal["video"]] = "video"
    _: KW_ONLY
    fps: float | None = None
    max_frames: int | None = None
    max_pixels: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_positive("fps", whole=False)
        self._check_positive("max_frames")
        self._check_positive("max_pixels")


Media: TypeAlias = Image | Audio | Video | Document
