"""Finds a package's files by their names, and reads its settings."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from inlaid.errors import CheckpointError, InputError, one_line
from inlaid.weights import Checkpoint

TABLE = "model.embed_tokens.weight.bfloat16.bin"
MASK_MODES = ("causal", "bidirectional")

_LAYER = re.compile(r"(?P<prefix>.+)_p(?P<length>\d+)_l(?P<index>\d+)_together\.axmodel")
_LAYERS = "*_p*_l*_together.axmodel"


class PackageFiles(Checkpoint):
    """The tokenizer and config that a package brings, at its top or in a folder of it."""

    def __init__(self, package: str | os.PathLike[str]) -> None:
        self.folder = Path(package).expanduser()
        inner = _tokenizer_folder(self.folder)
        super().__init__(inner)
        # Its name and revision are those of the whole.
        self.name, self._folder = os.fspath(package), self.folder
        self._root = "" if inner == self.folder else f"{inner.name}/"


class PackageLayout:
    """A package's folder. Settings come from its config.json, then from the original model's."""

    def __init__(self, folder: Path, model: str | os.PathLike[str] | None) -> None:
        if not folder.is_dir():
            raise CheckpointError(f"package {str(folder)!r} is not a folder")
        self.folder = folder
        self.checkpoint = Checkpoint(model) if model else PackageFiles(folder)
        original = self.checkpoint.config
        self._configs = [_read_config(folder), original, original.get("text_config") or {}]

    def setting(self, *names: str, kind: type = int) -> Any:
        for config in self._configs:
            for name in names:
                if (value := config.get(name)) is None:
                    continue
                if not isinstance(value, kind):
                    raise self.fault(f"has {name} = {value!r} in its config, not {kind.__name__}")
                return value
        return None

    def required(self, *names: str) -> Any:
        if (value := self.setting(*names)) is None:
            raise self.fault(f"has no {' or '.join(names)} in its config, or its model's")
        return value

    def mask_mode(self) -> str:
        mode = (self.setting("prefill_mask_mode", kind=str) or "").strip().lower()
        if not mode:
            eurobert = any("eurobert" in str(c.get("model_type")) for c in self._configs)
            nano = eurobert or self.setting("image_token_index") is not None
            causal = not nano and self.setting("is_causal") in (None, True)
            return "causal" if causal else "bidirectional"
        if mode not in MASK_MODES:
            raise self.fault(f"has prefill_mask_mode {mode!r}; use {' or '.join(MASK_MODES)}")
        return mode

    def table(self) -> Path:
        return self.folder / (self.setting("filename_tokens_embed", kind=str) or TABLE)

    def decoder(self, slice_length: int | None) -> tuple[list[Path], Path]:
        """The files of the layers, in order, and of the post model."""
        count = self.setting("axmodel_num", "num_hidden_layers")
        template = self.setting("template_filename_axmodel", kind=str)
        if not (template and count):
            template, found = self._find_layers(slice_length)
            count = count or found
        layers = [self.require(self.numbered(template, i), f"layer {i}") for i in range(count)]
        prefix = re.sub(r"_p\d+_l.*", "", template)
        post = self.setting("filename_post_axmodel", kind=str) or f"{prefix}_post.axmodel"
        return layers, self.require(post, "the post model")

    def adapters(self) -> dict[str, str]:
        """For each task, the template of its LoRA files' names."""
        folders = sorted(path.name for path in self.folder.glob("lora/*/"))
        templates = {name: f"lora/{name}/layer_%02d.bf16.bin" for name in folders}
        for entry in self.setting("shared_weight_adapters", kind=list) or ():
            match entry:
                case {"task_id": str(task), "lora_adapter_template_filename": str(template)}:
                    templates[task] = template
        return {task_name(task): template for task, template in templates.items()}

    def numbered(self, template: str, index: int) -> str:
        try:
            return template % index
        except (TypeError, ValueError):
            raise self.fault(f"names files {template!r}, which needs one %d") from None

    def require(self, name: str, role: str) -> Path:
        if not (path := self.folder / name).is_file():
            raise self.fault(f"lacks {name} ({role}); is the package complete?")
        return path

    def fault(self, cause: str) -> CheckpointError:
        return CheckpointError(f"package {str(self.folder)!r} {cause}")

    def _find_layers(self, slice_length: int | None) -> tuple[str, int]:
        sets: dict[tuple[str, int], list[int]] = defaultdict(list)
        for path in self.folder.glob(_LAYERS):
            if match := _LAYER.fullmatch(path.name):
                sets[match["prefix"], int(match["length"])].append(int(match["index"]))
        if not sets:
            raise self.fault("has no layers named <prefix>_p<length>_l<index>_together.axmodel")
        fitting = [key for key in sets if key[1] == slice_length] or list(sets)
        if len(fitting) > 1:
            names = ", ".join(sorted(f"{prefix}_p{length}" for prefix, length in fitting))
            raise self.fault(f"has several sets of layers ({names}); choose by slice length")
        prefix, length = fitting[0]
        template = f"{prefix.replace('%', '%%')}_p{length}_l%d_together.axmodel"
        return template, max(sets[prefix, length]) + 1


def task_name(spelling: str) -> str:
    """One spelling for a task, which is text-matching in folders and text_matching in files."""
    return spelling.replace("-", "_")


def for_task(choices: Mapping[str, Any], task: str, what: str) -> Any:
    if task not in choices:
        known = ", ".join(sorted(choices)) or "none"
        raise InputError(f"the package has no {what} for the task {task!r}; it has: {known}")
    return choices[task]


def _tokenizer_folder(folder: Path) -> Path:
    for path in (folder / "tokenizer.json", *sorted(folder.glob("*/tokenizer.json"))):
        if path.is_file() and path.with_name("config.json").is_file():
            return path.parent
    raise CheckpointError(
        f"package {str(folder)!r} has no tokenizer.json beside a config.json; "
        "copy the original model's into a folder of it, or give npu-embed --hf-model"
    )


def _read_config(folder: Path) -> dict[str, Any]:
    path = folder / "config.json"
    try:
        # An empty one says nothing.
        config = json.loads(path.read_bytes().strip() or b"{}") if path.is_file() else {}
    except (OSError, ValueError) as error:
        raise CheckpointError(f"cannot read {path} ({one_line(error)}); fetch it again") from None
    if not isinstance(config, dict):
        raise CheckpointError(f"{path} holds no JSON object; fetch it again")
    return config
