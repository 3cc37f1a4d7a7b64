"""A folder of compiled models, as one embedding model."""

import os
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Self, TypeVar

import numpy as np

from inlaid import progress
from inlaid.errors import CheckpointError, InlaidError, InputError
from inlaid.npu.decoder import Decoder, Layer
from inlaid.npu.encoders import Encoded, Encoders
from inlaid.npu.layout import PackageLayout, for_task, task_name
from inlaid.npu.session import Array, AxeraSession, Session, Shape
from inlaid.npu.tensors import LORA_INPUTS, map_adapter, map_table
from inlaid.prompt import Tokenizer

PathLike = str | os.PathLike[str]
S = TypeVar("S", bound=Session)

_IMAGE_IDS = ("image_token_id", "image_token_index")


class Package:
    """An open package. It holds NPU memory until it is closed, and runs one call at a time.

    `model` is the original checkpoint, of which only the tokenizer and config are read. It, the
    `table` and the `encoder` are by default those in the folder. `exact=False` saves nearly half of
    a long bidirectional prompt's work, by hiding later slices from earlier ones.
    """

    def __init__(
        self,
        folder: PathLike,
        *,
        model: PathLike | None = None,
        table: PathLike | None = None,
        encoder: PathLike | None = None,
        slice_length: int | None = None,
        exact: bool = True,
    ) -> None:
        self._layout = layout = PackageLayout(Path(folder).expanduser(), model)
        self.checkpoint = layout.checkpoint
        self.mask_mode = layout.mask_mode()
        self.table_path = _file(table or layout.table(), "embedding table")
        chosen = _file(encoder, "encoder") if encoder else None
        slice_length = slice_length or None  # AXERA's script takes 0 for "detect".
        layers, post = layout.decoder(slice_length)
        self.tokenizer = Tokenizer(self.checkpoint)

        self._lock, self._sessions, self._closed = threading.Lock(), ExitStack(), False
        try:
            self._decoder = decoder = self._load(layers, post, exact)
            self.width, self.max_tokens = decoder.width, decoder.max_tokens
            self.slice_length = decoder.slice_length
            if slice_length not in (None, self.slice_length):
                raise layout.fault(f"takes slices of {self.slice_length}, not of {slice_length}")
            vocabulary = layout.setting("tokens_embed_num", "vocab_size")
            self._table = map_table(self.table_path, vocabulary, self.width)
            self.vocab_size = len(self._table)
            self._adapters = self._find_adapters()
            # The default is first. Empty if one task was merged into the layers.
            self.tasks = self._default_first(list(self._adapters))
            self._encoders = Encoders(layout, chosen, self._keep, self.width, self.max_tokens)
        except BaseException:
            self.close()
            raise

    def input_shapes(self, modality: str) -> list[dict[str, Shape]]:
        """The input shapes of each encoder of `image`, `audio` or `video` (for one frame)."""
        with self._locked():
            return self._encoders.input_shapes(modality)

    def encode(
        self, modality: str, arrays: Mapping[str, Array], task: str | None = None
    ) -> Encoded:
        """Encodes a processor's arrays into rows, with the encoder that takes their shapes."""
        with self._locked():
            return self._encoders.encode(modality, arrays, self._task(task))

    def placeholder(self, modality: str) -> int:
        names = ("audio_token_id",) if modality == "audio" else _IMAGE_IDS
        token = self._layout.setting(f"{modality}_token_id")
        return int(self._layout.required(*names) if token is None else token)

    def place(
        self, token_ids: Sequence[int], modality: str, rows: Array
    ) -> tuple[list[int], dict[int, Array]]:
        """Places `rows` at one placeholder, or at one for each row. Returns `embed`'s arguments."""
        token, ids = self.placeholder(modality), list(token_ids)
        places = [i for i, other in enumerate(ids) if other == token]
        if len(places) == 1:
            ids[places[0] : places[0] + 1] = [token] * len(rows)
            return ids, {places[0]: rows}
        if len(places) != len(rows):
            raise InputError(
                f"the prompt holds {len(places)} of the {modality} placeholder "
                f"{self.tokenizer.token_of(token)}, but the encoder gave {len(rows)} tokens; "
                f"it must hold 1 or {len(rows)}"
            )
        return ids, {place: rows[i : i + 1] for i, place in enumerate(places)}

    def embed(
        self,
        token_ids: Sequence[int],
        inlays: Mapping[int, Array] | None = None,
        task: str | None = None,
    ) -> Array:
        """A prompt's unit vector. `inlays` maps a position to the [n, width] rows placed there."""
        self.check_length(len(token_ids))
        ids, inlays = list(token_ids), inlays or {}
        for start, rows in inlays.items():
            if rows.shape[1:] != (self.width,) or not 0 <= start <= len(ids) - len(rows):
                raise InputError(
                    f"rows of shape {list(rows.shape)} at position {start} do not fit a prompt of "
                    f"{len(ids)} x {self.width}"
                )
            ids[start : start + len(rows)] = [0] * len(rows)  # The table may lack a placeholder.
        prompt = self.look_up(ids)
        for start, rows in inlays.items():
            prompt[start : start + len(rows)] = rows
        return self.pooled(prompt, task)

    def check_length(self, tokens: int) -> None:
        if not 0 < tokens <= self.max_tokens:
            raise InputError(
                f"the prompt has {tokens} tokens, but the package holds from 1 to {self.max_tokens}"
            )

    def look_up(self, token_ids: Sequence[int]) -> Array:
        """The tokens' embeddings: [tokens, width], float32."""
        ids = np.array(token_ids)
        if (outside := ids[(ids < 0) | (ids >= self.vocab_size)]).size:
            raise InputError(
                f"token {outside[0]} is outside the embedding table of {self.vocab_size} rows; "
                "are the tokenizer and the table this model's?"
            )
        return np.array(self._table[ids], np.float32)

    def pooled(
        self, rows: Array, task: str | None, pause: Callable[[], None] | None = None
    ) -> Array:
        """The unit vector of a whole prompt's rows. `pause` is called between layers."""
        with self._locked():
            vector = self._decoder.last_row(rows, self._adapter(self._task(task)), pause)
        norm = np.linalg.norm(vector)
        if not 0 < norm < np.inf:
            raise self._layout.fault(f"gave a vector of length {norm}; are its files intact?")
        return vector / norm

    def approximations(
        self, token_ids: Sequence[int], modalities: Collection[str] = ()
    ) -> list[str]:
        """How this prompt's vector departs from the original model's, quantization aside."""
        reasons = self._decoder.approximations(len(token_ids))
        if "video" in modalities:
            reasons.append("video frames are encoded one by one, not in pairs, and without sound")
        retrained = set(self._layout.setting("special_token_ids", kind=list) or ())
        used = retrained.intersection(token_ids) if self.tasks else set()
        if used and used - set(map(self.placeholder, modalities)):
            reasons.append("special tokens have the table's embeddings, not the task's own")
        return reasons

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._sessions.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @contextmanager
    def _locked(self) -> Iterator[None]:
        with self._lock:
            if self._closed:
                raise InlaidError("the package is closed")
            yield

    def _keep(self, session: S) -> S:
        self._sessions.callback(session.close)
        return session

    def _load(self, paths: list[Path], post: Path, exact: bool) -> Decoder:
        layers = []
        for path in paths:
            layers.append(Layer(self._keep(AxeraSession(path))))
            progress.callback.get()("Loading", len(layers), len(paths))
        return Decoder(layers, self._keep(AxeraSession(post)), self.mask_mode == "causal", exact)

    def _find_adapters(self) -> dict[str, str]:
        if self._decoder.layers[0].session.inputs().keys().isdisjoint(LORA_INPUTS):
            return {}
        if adapters := self._layout.adapters():
            return adapters
        raise self._layout.fault("has layers that take LoRA inputs, but no lora/<task> folder")

    def _default_first(self, tasks: list[str]) -> list[str]:
        stated = self._layout.setting("shared_weight_task_id", kind=str)
        if tasks and stated:
            for_task(self._adapters, task_name(stated), "adapter")
        return sorted(tasks, key=lambda task: task != task_name(stated or "retrieval"))

    def _task(self, asked: str | None) -> str | None:
        if not self.tasks:
            if asked:
                raise InputError(f"the package was compiled for one task; leave out {asked!r}")
            return None
        task = task_name(asked or self.tasks[0])
        for_task(self._adapters, task, "adapter")
        return task

    def _adapter(self, task: str | None) -> list[dict[str, Array]]:
        layout, layers = self._layout, self._decoder.layers
        if task is None:
            return [{} for _ in layers]
        names = [layout.numbered(self._adapters[task], i) for i in range(len(layers))]
        return [
            map_adapter(layout.require(name, "an adapter"), layer.session.inputs())
            for name, layer in zip(names, layers, strict=True)
        ]


def _file(name: PathLike, role: str) -> Path:
    if not (path := Path(name).expanduser()).is_file():
        raise CheckpointError(f"there is no {role} at {path}")
    return path
