"""An engine as a step of a Ray Data pipeline."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from inlaid.batch.lines import Line
from inlaid.errors import InputError
from inlaid.server.settings import Settings


class BatchActor:
    """A callable for `Dataset.map_batches` that answers OpenAI batch lines.

    The column `request`, of lines as text, becomes the column `result`, of JSON with `custom_id`,
    `response` and `error`. Other columns pass through. The named options are the flags of
    `inlaid batch`, and the others are those of `Engine`.
    """

    def __init__(
        self,
        *models: str | os.PathLike[str],
        allow_media_folder: str | os.PathLike[str] | None = None,
        allow_media_hosts: Sequence[str] = (),
        max_body: int | str = Settings.max_body,
        **engine_options: Any,
    ) -> None:
        # Imported here, so that a process that only plans a pipeline does not import the engine.
        from inlaid.batch.client import BatchClient
        from inlaid.scheduling.memory import parse_size

        if not models:
            raise InputError("name a model, as in fn_constructor_args=[model]")
        settings = Settings(
            models=[os.fspath(model) for model in models],
            engine_options=engine_options,
            media_hosts=allow_media_hosts,
            media_folder=None if allow_media_folder is None else Path(allow_media_folder),
            max_body=parse_size(max_body, "max_body"),
        )
        self._client = BatchClient(settings)

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        columns = dict(batch)
        texts = columns.pop("request", None)
        if texts is None or not all(isinstance(text, str) for text in texts):
            raise InputError("the column 'request' must hold batch lines, as from json.dumps")
        results = np.empty(len(texts), object)
        for index, outcome in self._client.answer(Line(*entry) for entry in enumerate(texts)):
            results[index] = json.dumps(outcome)
        return columns | {"result": results}

    def close(self) -> None:
        """Free the models. Under Ray, the actor's end frees them."""
        self._client.close()
