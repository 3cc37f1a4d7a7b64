"""The models that a search for places uses. Each is loaded when a file first needs it."""

import hashlib
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from inlaid.models import defaults
from inlaid.prompt import Part
from inlaid.search.places.fusion import UNRELATED
from inlaid.search.ranking import Floats, are_unit
from inlaid.search.store import VectorStore
from inlaid.tasks.embed import Embedder
from inlaid.tasks.service import Service

_UNRELATED = hashlib.sha256(repr(UNRELATED).encode()).digest()


class Space:
    """A model that makes vectors, with its options."""

    def __init__(
        self, service: Service, options: Mapping[str, Any], media: Mapping[str, Any]
    ) -> None:
        self._service, config = service, service.config
        self._queries = Embedder(service, role="query", **options)
        self.documents = Embedder(service, role="document", **options)
        # An unset `track` stays out of the key, so that indexes of version 1 still match.
        media = {name: value for name, value in media.items() if name != "track" or value}
        self.key = json.dumps(
            [config.revision(), config.precisions, options, media], sort_keys=True
        )
        self._last: tuple[Part, Floats] | None = None

    def vector(self, query: Part) -> Floats:
        return self._queries.all([query]).values[0]

    def queries(self, query: Part, index: VectorStore) -> Floats:
        """The query's vector. Those of the unrelated queries follow that of a text."""
        if not self._last or self._last[0] is not query:
            others = self._unrelated(index) if isinstance(query, str) else ()
            self._last = query, np.array([self.vector(query), *others])
        return self._last[1]

    def fits(self, text: str) -> bool:
        """Whether the model takes a text whole, with its special tokens and a short prefix."""
        return len(self._service.tokenizer.encode(text)) <= 0.9 * self._service.prompts.context - 2

    def _unrelated(self, index: VectorStore) -> Floats:
        index, shape = index.of(self.key), (len(UNRELATED), self._queries.dimensions)
        stored = index.get(_UNRELATED)
        if (
            stored is None
            or len(stored) != np.prod(shape)
            or not are_unit(stored.reshape(shape)).all()
        ):
            index.put(_UNRELATED, stored := self._queries.rows(UNRELATED))
        return stored.reshape(shape)


@dataclass
class Models:
    load: Callable[[str, str], Service]  # By name, and the ability that it must have.
    sight_model: str = defaults.EMBED_MODEL
    text_model: str = defaults.TEXT_MODEL
    speech_model: str = defaults.TRANSCRIBE_MODEL
    read_model: str = defaults.READ_MODEL
    options: Mapping[str, Any] = field(default_factory=dict)  # Of `embed`, for `sight`.
    media: Mapping[str, Any] = field(default_factory=dict)

    @cached_property
    def sight(self) -> Space:
        return Space(self.load(self.sight_model, "embed"), self.options, self.media)

    @cached_property
    def text(self) -> Space:
        return Space(self.load(self.text_model, "embed"), {}, {})

    @cached_property
    def ears(self) -> Service:
        return self.load(self.speech_model, "transcribe")

    @cached_property
    def reader(self) -> Service:
        return self.load(self.read_model, "chat")

    @property
    def track(self) -> int | None:
        return self.media.get("track")

    def space_of(self, how: str) -> Space:
        return self.sight if how == "seen" else self.text

    def source_of(self, how: str) -> object:
        """What the words of places depend on. It is known without loading a model."""
        return {"said": (self.speech_model, self.track), "written": self.read_model}.get(how)
