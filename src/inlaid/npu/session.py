"""One compiled model: an .axmodel on the NPU, or an .onnx file on the CPU."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from inlaid.errors import CheckpointError, InlaidError, one_line

Array = NDArray[Any]
Shape = tuple[int, ...]

ANY = -1  # An open size in a shape. Only ONNX has them.


class Port(NamedTuple):
    name: str
    shape: Shape
    dtype: np.dtype[Any]


class Session(ABC):
    """A loaded model. Its inputs and outputs are named without their shape group's suffix."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._inner: Any = None

    @abstractmethod
    def inputs(self, group: int = 0) -> dict[str, Port]: ...

    @abstractmethod
    def run(self, feed: Mapping[str, Array], group: int = 0) -> dict[str, Array]: ...

    def close(self) -> None:
        self._inner = None

    @contextmanager
    def _explaining(self, action: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Neither library has an error class of its own to catch.
            raise CheckpointError(f"cannot {action} {self.path}: {one_line(error)}") from None

    def _prepared(self, feed: Mapping[str, Array], group: int) -> dict[str, Array]:
        """The feed in each port's name and dtype, and in C order: axengine ignores strides."""
        ports = self.inputs(group)
        if unknown := ports.keys() - feed.keys():
            raise CheckpointError(
                f"{self.path} takes {', '.join(sorted(unknown))}, which Inlaid does not supply; "
                "is it part of an embedding package?"
            )
        return {p.name: np.ascontiguousarray(feed[name], p.dtype) for name, p in ports.items()}


class AxeraSession(Session):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        with redirect_stdout(sys.stderr):  # It prints as it is imported, and as it loads.
            axengine = _library(
                "axengine",
                "AXERA's driver and the wheel from github.com/AXERA-TECH/pyaxengine",
            )
            with self._explaining("load"):
                self._inner = axengine.InferenceSession(str(path))

    def group_count(self) -> int:
        """The number of shape groups. axengine has no call for it, so they are probed in turn."""
        count = 1
        while True:
            try:
                self._inner.get_inputs(count)
            except (LookupError, ValueError):
                return count
            count += 1

    def inputs(self, group: int = 0) -> dict[str, Port]:
        return _ports(self._inner.get_inputs(group), group)

    def outputs(self, group: int = 0) -> dict[str, Port]:
        return _ports(self._inner.get_outputs(group), group)

    def run(self, feed: Mapping[str, Array], group: int = 0) -> dict[str, Array]:
        named = self._prepared(feed, group)
        for port in self.inputs(0).values():  # axengine demands these, whichever group runs.
            if port.name not in named:
                named[port.name] = np.zeros(port.shape, port.dtype)
        with self._explaining("run"):
            values = self._inner.run(None, named, shape_group=group)
            names = [node.name for node in self._inner.get_outputs(group)]
            results = dict(zip(names, values, strict=True))
        return {name: results[port.name] for name, port in self.outputs(group).items()}

    def close(self) -> None:
        """Unloads the model now. axengine does so only in a finaliser, which a traceback delays."""
        provider = getattr(self._inner, "_sess", None)
        super().close()
        if unload := getattr(provider, "_unload", None):
            unload()
        _free_buffers(provider)


class OnnxSession(Session):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        onnxruntime = _library("onnxruntime", "it with `pip install onnxruntime`")
        with self._explaining("load"):
            self._inner = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
            self._ports = {node.name: _onnx_port(node) for node in self._inner.get_inputs()}

    def inputs(self, group: int = 0) -> dict[str, Port]:
        return self._ports

    def run(self, feed: Mapping[str, Array], group: int = 0) -> dict[str, Array]:
        named = self._prepared(feed, group)
        with self._explaining("run"):
            values = self._inner.run(None, named)
        return dict(zip((node.name for node in self._inner.get_outputs()), values, strict=True))


def open_session(path: Path) -> Session:
    return OnnxSession(path) if path.suffix.lower() == ".onnx" else AxeraSession(path)


def _free_buffers(provider: Any) -> None:
    """Frees the inputs and outputs of a session on a board.

    That provider allocates them in the NPU's memory and never frees them. It lists each as
    pointers to its physical and virtual address. The PCIe provider has no such lists, and frees
    its own as it unloads.
    """
    for name in ("_io_inputs_pool", "_io_outputs_pool"):
        buffers = getattr(provider, name, [])
        while buffers:
            physical, virtual = buffers.pop()
            import_module("axengine._axe_capi").sys_lib.AX_SYS_MemFree(physical[0], virtual[0])


def _library(name: str, remedy: str) -> Any:
    try:
        return import_module(name)
    except (ImportError, OSError, RuntimeError) as error:  # axengine starts the NPU on import.
        raise InlaidError(f"cannot use {name} ({one_line(error)}); install {remedy}") from None


def _ports(nodes: Iterable[Any], group: int) -> dict[str, Port]:
    suffix = f"_{group}" if group else ""
    return {
        node.name.removesuffix(suffix): Port(node.name, tuple(node.shape), np.dtype(node.dtype))
        for node in nodes
    }


def _onnx_port(node: Any) -> Port:
    kind = node.type.removeprefix("tensor(").removesuffix(")")
    shape = tuple(size if isinstance(size, int) else ANY for size in node.shape)
    return Port(node.name, shape, np.dtype("float32" if kind == "float" else kind))
