"""The files of a model, in a folder or on the Hugging Face Hub."""

import hashlib
import json
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from inlaid.errors import CheckpointError, one_line
from inlaid.weights.hub import HubRepository
from inlaid.weights.settings import misfit
from inlaid.weights.stamps import FileLog

SINGLE_FILE = "model.safetensors"
SHARD_INDEX = "model.safetensors.index.json"
MODEL_SUFFIXES = (".axmodel", ".bin", ".jinja", ".json", ".model", ".onnx", ".safetensors")
# transformers' keys for the tokens that stand for media, in the config of any model.
PLACEHOLDER_IDS = {"image_token_id", "image_token_index", "video_token_id", "audio_token_id"}
# Files that no family reads: other frameworks' weights, code, and what the model's card shows.
_UNREAD = re.compile(
    r"(^|/)(onnx|openvino|original|coreml|runs)/|(^|/)(pytorch_model|consolidated)[^/]*$"
    r"|\.(onnx|onnx_data|h5|msgpack|ot|gguf|tflite|py|md|pdf|png|jpe?g|gif|svg|mp4)$"
)


class Checkpoint:
    def __init__(self, model: str | os.PathLike[str], subfolders: Iterable[str] = ()) -> None:
        """File names are relative to the first of `subfolders` that has a config.json, if any."""
        if not isinstance(model, str | os.PathLike):
            raise CheckpointError(f"the model must be a folder or a Hub id, not {model!r:.40}")
        self.name = os.fspath(model)
        self._folder = Path(self.name).expanduser()
        is_folder = self.name and os.path.isdir(self._folder)  # noqa: PTH112 (never raises)
        self._hub = None if is_folder else HubRepository(self.name)
        self.log = FileLog(self._hub.folder if self._hub else self._folder)
        self._root = ""
        self._root = next(
            (f"{name}/" for name in subfolders if self.has(f"{name}/config.json")), ""
        )
        self.require("config.json")
        self.config = self.read_json("config.json")
        for key in PLACEHOLDER_IDS & self.config.keys():
            if (token_id := self.config[key]) is None:
                del self.config[key]  # The family's default holds.
            elif not isinstance(token_id, int | list):
                raise self.invalid("config.json", misfit(key, token_id, "a token id"))

    def revision(self) -> str:
        """A fingerprint that changes whenever the model's files may have."""
        if self._hub:
            return f"{self.name}@{self._hub.commit}"
        folder = self._folder.resolve()
        files = sorted(p for p in folder.rglob("*") if p.suffix in MODEL_SUFFIXES and p.is_file())
        stamps = [(path, path.stat().st_size, path.stat().st_mtime_ns) for path in files]
        return hashlib.sha256(repr(stamps).encode()).hexdigest()

    def has(self, name: str) -> bool:
        """Whether the checkpoint has a file. Nothing is fetched."""
        name = self._root + name
        if self._hub and self._hub.has(name):
            return True
        self.log.note(name)
        return not self._hub and (self._folder / name).is_file()

    def find(self, name: str) -> Path | None:
        """A file's local path, after fetching it if need be."""
        name = self._root + name
        path = self._hub.fetch(name) if self._hub else self._folder / name
        self.log.note(name)
        return path if path and path.is_file() else None

    def require(self, name: str) -> Path:
        if path := self.find(name):
            return path
        raise CheckpointError(
            f"model {self.name!r} has no {self._root}{name}; is the checkpoint complete?"
        )

    def read_text(self, name: str) -> str | None:
        path = self.find(name)
        try:
            return path.read_text(encoding="utf-8-sig") if path else None
        except (OSError, UnicodeError) as error:
            raise self.unreadable(name, one_line(error)) from None

    def read_json(self, name: str) -> dict[str, Any]:
        """A JSON object, which is empty if the checkpoint has no such file."""
        text = self.read_text(name)
        try:
            value = {} if text is None else json.loads(text)
        except (ValueError, RecursionError) as error:
            raise self.unreadable(name, one_line(error)) from None
        if not isinstance(value, dict):
            raise self.unreadable(name, "it holds no JSON object")
        return value

    def weight_map(self) -> dict[str, str]:
        """The shard that holds each tensor. Empty if there is no index."""
        shards = self.read_json(SHARD_INDEX).get("weight_map")
        if not shards and (self.has(SINGLE_FILE) or not self.has(SHARD_INDEX)):
            return {}
        if not (shards and isinstance(shards, dict)):
            raise self.invalid(
                SHARD_INDEX, misfit("weight_map", shards, "a map of tensors to files")
            )
        for tensor, file in shards.items():
            if not isinstance(file, str):
                raise self.invalid(
                    SHARD_INDEX, misfit(f"the shard of {tensor}", file, "a file name")
                )
        return shards

    def weight_files(self) -> list[Path]:
        if single := self.find(SINGLE_FILE):
            return [single]
        if shards := self.weight_map():
            return [self.require(name) for name in sorted(set(shards.values()))]
        raise CheckpointError(
            f"model {self.name!r} has no {SINGLE_FILE} or {SHARD_INDEX}; "
            "pickled and GGUF weights are not read, so use a safetensors checkpoint"
        )

    def fetch_all(self) -> int:
        """Fetches every file that the model may read, and returns their bytes."""
        listed = self._hub.files if self._hub else []
        own = [name.removeprefix(self._root) for name in listed if name.startswith(self._root)]
        beside = [name for name in own if "/" in name or not name.endswith(".safetensors")]
        paths = [self.require(name) for name in beside if not _UNREAD.search(name)]
        return sum(path.stat().st_size for path in paths + self.weight_files())

    def invalid(self, name: str, cause: str) -> CheckpointError:
        return CheckpointError(f"model {self.name!r}: in {name}, {cause}")

    def unreadable(self, name: str, cause: str) -> CheckpointError:
        return CheckpointError(f"model {self.name!r}: cannot read {name} ({cause}); fetch it again")
