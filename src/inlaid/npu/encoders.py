"""The encoders of pictures and sound: one model each, or a tower and then a head for the task."""

import re
from collections.abc import Callable, Mapping
from contextlib import closing
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from inlaid.errors import CheckpointError, InputError
from inlaid.npu.layout import PackageLayout, for_task, task_name
from inlaid.npu.session import ANY, Array, Session, Shape, open_session

FRAMES = "pixel_values_frames"
# The array that holds each modality. Video is first: its arrays may come with a picture's.
ARRAYS = {"video": FRAMES, "audio": "input_features", "image": "pixel_values"}

_SUFFIXES = (".axmodel", ".onnx")  # Best first.
_HEAD = re.compile(r"(?P<stem>.+)_(?:merger|projector)_(?P<task>.+)_(?P<size>[^_]+)")


class Encoded(NamedTuple):
    rows: Array  # [tokens, width], float32
    encoder: Path
    input_shapes: dict[str, Shape]  # Of the arrays that were read.


class Encoders:
    """A package's encoders. Each is loaded at its first run, and stays until the package closes."""

    def __init__(
        self,
        layout: PackageLayout,
        chosen: Path | None,
        keep: Callable[[Session], Session],
        width: int,
        max_tokens: int,
    ) -> None:
        self._layout, self._chosen = layout, chosen
        self._width, self._max_tokens = width, max_tokens
        self._session = cache(lambda path: keep(open_session(path)))
        self._shapes = cache(_read_shapes)

    def input_shapes(self, modality: str) -> list[dict[str, Shape]]:
        return [self._shapes(path) for path in self._candidates(modality)]

    def encode(self, modality: str, arrays: Mapping[str, Array], task: str | None) -> Encoded:
        candidates = self._candidates(modality)
        if not candidates:
            raise self._layout.fault(f"has no encoder for {modality}; name its file")
        stills = _stills(arrays) if modality == "video" else [arrays]
        main = ARRAYS["image" if modality == "video" else modality]
        path = candidates[0] if len(candidates) == 1 else self._choose(candidates, stills[0], main)
        head = self._head(path, task)
        tower = self._session(path)
        shapes = {name: port.shape for name, port in tower.inputs().items()}

        rows = []
        for still in stills:
            tokens = _first_output(tower, _feed(path, shapes, still, main))
            if head:
                tokens = self._project(tokens, self._session(head))
            rows.append(self._as_rows(tokens, head or path))
            if (total := len(rows[0]) * len(stills)) > self._max_tokens:
                raise InputError(
                    f"the {modality} takes {total} tokens, but the package holds at most "
                    f"{self._max_tokens}; shorten it"
                )
        read = [ARRAYS[modality] if n == main else n for n in _sources(shapes, stills[0], main)]
        return Encoded(np.concatenate(rows), path, {name: arrays[name].shape for name in read})

    def _candidates(self, modality: str) -> list[Path]:
        if modality not in ARRAYS:
            raise InputError(f"a package encodes {', '.join(ARRAYS)}, not {modality!r}")
        if self._chosen:
            return [self._chosen]
        kind = "audio" if modality == "audio" else "vision"
        paths = [p for p in _models(self._layout.folder, f"*_{kind}*") if not _HEAD.match(p.stem)]
        named = self._layout.setting("filename_image_encoder_axmodel", kind=str)
        if not paths and named and kind == "vision":
            return [self._layout.require(named, "the picture encoder")]
        return paths

    def _choose(self, candidates: list[Path], arrays: Mapping[str, Array], main: str) -> Path:
        refusals = []
        for path in candidates:
            try:
                _feed(path, self._shapes(path), arrays, main)
                return path
            except InputError as error:
                refusals.append(str(error))
        raise InputError("; ".join(refusals))

    def _head(self, tower: Path, task: str | None) -> Path | None:
        """The head of <stem>_tower_<size>, which is <stem>_{merger,projector}_<task>_<size>."""
        stem, _, size = tower.stem.rpartition("_tower_")
        matches = ((_HEAD.fullmatch(path.stem), path) for path in _models(tower.parent, "*"))
        heads = {
            task_name(match["task"]): path
            for match, path in matches
            if match and (match["stem"], match["size"]) == (stem, size)
        }
        if task is None:
            return heads.popitem()[1] if len(heads) == 1 else None
        return for_task(heads, task, f"head on {tower.name}") if stem else None

    @staticmethod
    def _project(tokens: Array, head: Session) -> Array:
        name, port = next(iter(head.inputs().items()))
        if (fitted := _fitted(tokens, port.shape)) is None:
            raise CheckpointError(
                f"{head.path} takes {_spell(port.shape)}, but its tower gives {list(tokens.shape)}"
            )
        return _first_output(head, {name: fitted})

    def _as_rows(self, tokens: Array, path: Path) -> Array:
        if not tokens.size or tokens.shape[-1:] != (self._width,):
            raise CheckpointError(
                f"{path} gives {list(tokens.shape)}, not rows of {self._width}; "
                "is it this model's encoder?"
            )
        return tokens.reshape(-1, self._width).astype(np.float32)


def _models(folder: Path, pattern: str) -> list[Path]:
    """The model files that match `pattern`. An .axmodel hides an .onnx file of the same name."""
    found = {p.stem: p for suffix in _SUFFIXES[::-1] for p in folder.glob(pattern + suffix)}
    return sorted(found.values())


def _read_shapes(path: Path) -> dict[str, Shape]:
    with closing(open_session(path)) as session:
        return {name: port.shape for name, port in session.inputs().items()}


def _stills(arrays: Mapping[str, Array]) -> list[Mapping[str, Array]]:
    frames = arrays.get(FRAMES)
    if frames is None or not frames.ndim or not frames.size:
        raise InputError(f"the video has no frames; give at least one, under {FRAMES}")
    return [{**arrays, ARRAYS["image"]: frame} for frame in frames]


def _sources(shapes: Mapping[str, Shape], arrays: Mapping[str, Array], main: str) -> list[str]:
    """The name of each input's array. A lone input gets `main`, whatever its exporter called it."""
    known = shapes.keys() & (arrays.keys() | ARRAYS.values())
    return [main] if len(shapes) == 1 and not known else list(shapes)


def _feed(
    path: Path, shapes: Mapping[str, Shape], arrays: Mapping[str, Array], main: str
) -> dict[str, Array]:
    feed = {}
    for (name, shape), source in zip(shapes.items(), _sources(shapes, arrays, main), strict=True):
        if (array := arrays.get(source)) is None:
            raise InputError(
                f"{path.name} needs {source}, but got {', '.join(arrays) or 'nothing'}"
            )
        if array.dtype.kind not in "biuf" or not np.isfinite(array).all():
            raise InputError(f"{source} must hold finite numbers")
        if (fitted := _fitted(array, shape)) is None:
            raise InputError(
                f"{path.name} takes {source} of shape {_spell(shape)}, not {list(array.shape)}"
            )
        feed[name] = fitted
    return feed


def _fitted(array: Array, shape: Shape) -> Array | None:
    """`array` in `shape`, if they differ only by leading axes of size one; else None."""
    while array.ndim > len(shape) and len(array) == 1:
        array = array[0]
    array = array[(None,) * (len(shape) - array.ndim)]
    if array.ndim == len(shape) and all(
        wanted in (ANY, size) for wanted, size in zip(shape, array.shape, strict=True)
    ):
        return array
    return None


def _first_output(session: Session, feed: Mapping[str, Array]) -> Array:
    first, *others = session.run(feed).values()
    if any(other.shape == first.shape for other in others):
        raise CheckpointError(
            f"{session.path} gives rows for several layers (deepstack), which the NPU path lacks"
        )
    return first


def _spell(shape: Shape) -> str:
    return f"[{', '.join('any' if size == ANY else str(size) for size in shape)}]"
