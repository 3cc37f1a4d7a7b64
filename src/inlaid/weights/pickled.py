"""Reads the `.pt` files of `torch.save`. Nothing else in this package imports torch."""

import pickle
import re
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from inlaid.errors import one_line
from inlaid.ops.transfer import as_array
from inlaid.weights.checkpoint import Checkpoint
from inlaid.weights.coded import Array
from inlaid.weights.tensors import Stored, Tensors

TYPE_NAMES = {torch.float64: "F64", torch.float32: "F32", torch.half: "F16", torch.bfloat16: "BF16"}


class StateDict(Tensors):
    """The tensors of a `.pt` file: those under `key`, if it has that key."""

    def __init__(self, checkpoint: Checkpoint, name: str, key: str | None = None) -> None:
        path = checkpoint.require(name)
        try:
            saved = read_pickled(path)
        except ValueError as error:
            raise checkpoint.unreadable(name, str(error)) from None
        self._values = saved.get(key, saved)
        if not isinstance(self._values, Mapping):
            raise checkpoint.unreadable(name, f"its {key!r} is no dictionary of tensors")
        self.tensors = [
            Stored(str(entry), tuple(x.shape), TYPE_NAMES.get(x.dtype, str(x.dtype)), path)
            for entry, x in self._values.items()
            if isinstance(x, Tensor)
        ]

    def blocks(self, tensor: Stored, first: int, end: int) -> Iterator[Array]:
        yield as_array(self._values[tensor.name][first:end])


def read_pickled(path: Path) -> Mapping[Any, Any]:
    """A dictionary that `torch.save` wrote on any device. No code in the file is run."""
    try:
        saved = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except OSError as error:
        raise ValueError(error.strerror or one_line(error)) from None
    except Exception as error:  # A damaged pickle can raise anything.
        refused = isinstance(error, pickle.UnpicklingError)
        if refused and (found := re.search(r"GLOBAL ([\w.]+)", str(error))):
            raise ValueError(f"it holds a {found[1]}, and only plain data is loaded") from None
        raise ValueError("it is damaged, or was not written by torch.save") from None
    if not isinstance(saved, Mapping):
        raise ValueError("it holds no dictionary")
    return saved
