"""A pretend `cuda:0`, so that whole models can be held to a GPU's rules without one.

Its tensors are CPU tensors whose storage is marked. It refuses to mix them with the host's, notes
whatever would make the host wait, and replays a graph from the very tensors and numbers that were
captured. It knows nothing of streams, races or a device's limits.
"""

import threading
import traceback
from contextlib import contextmanager, nullcontext
from functools import partial

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten
DEVICE = torch.device("cuda", 0)
READS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
INDEXING = {aten.index, aten.index_put, aten.index_put_}


def mark(tensor, place="device"):
    tensor.untyped_storage().place = place
    return tensor


def place_of(tensor):
    return getattr(tensor.untyped_storage(), "place", "host")


def tensors_in(*trees):
    return [leaf for leaf in tree_leaves(trees) if isinstance(leaf, Tensor)]


@contextmanager
def unwatched():
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        yield


class Graph:
    def __init__(self):
        self.work = []
        self.replays = 0

    def replay(self):
        self.replays += 1
        with unwatched():
            for call in self.work:
                call()


class Cuda(threading.local):
    """`waits` holds the source line of each wait, from any thread."""

    capturing = None

    def __init__(self, waits, graphs):
        self.waits, self.graphs = waits, graphs

    def wait(self):
        assert not self.capturing, "a capture cannot wait for the device"
        frames = traceback.extract_stack()
        ours = [frame for frame in frames if "/inlaid/" in frame.filename] or frames
        self.waits.append(f"{ours[-1].filename.split('/inlaid/')[-1]}: {ours[-1].line}")

    @contextmanager
    def watching(self):
        with Transfers(self), Operations(self):
            yield

    @contextmanager
    def capture(self, graph, **options):
        self.capturing = graph
        self.graphs.append(graph)
        try:
            yield
        finally:
            self.capturing = None

    def install(self, monkeypatch):
        from triton.runtime.interpreter import InterpretedFunction

        from inlaid.core.engine_core import EngineCore

        run, serve = InterpretedFunction.run, EngineCore._serve

        def launch(kernel, *arguments, **options):
            with unwatched():
                assert {place_of(tensor) for tensor in tensors_in(arguments)} == {"device"}
                call = partial(run, kernel, *arguments, **options)
                self.capturing.work.append(call) if self.capturing else call()

        monkeypatch.setattr(InterpretedFunction, "run", launch)
        monkeypatch.setattr(EngineCore, "_serve", self.watching()(serve))
        monkeypatch.setattr("inlaid.ops.gpu.launch.require_support", lambda device: None)
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (1 << 30, 1 << 30))
        monkeypatch.setattr(torch.cuda, "device", nullcontext)
        monkeypatch.setattr(torch.cuda, "Stream", object)
        monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
        monkeypatch.setattr(torch.cuda, "graph", self.capture)


def is_cuda(device):
    return isinstance(device, str | torch.device) and torch.device(device).type == "cuda"


class Transfers(TorchFunctionMode):
    """Answers for the name `cuda`, before torch looks for a driver."""

    def __init__(self, cuda):
        super().__init__()
        self.cuda = cuda

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        place = place_of(args[0]) if args and isinstance(args[0], Tensor) else None
        if place == "device" and func == Tensor.device.__get__:
            return DEVICE
        if place == "device" and func in (Tensor.numpy, Tensor.__array__):
            raise TypeError("numpy cannot read a tensor on the device")
        if place == "device" and func in (Tensor.cpu, Tensor.tolist):
            self.cuda.wait()
            with unwatched():
                return func(args[0].clone())
        if func is Tensor.pin_memory:
            return mark(args[0].clone(), "pinned")
        if func is Tensor.to and (others := tensors_in(args[1:])):
            device = DEVICE if place_of(others[0]) == "device" else "cpu"
            return self.__torch_function__(func, types, (args[0], device, others[0].dtype))
        if func is Tensor.to and any(map(is_cuda, [*args, kwargs.get("device")])):
            dtype = next((given for given in args if isinstance(given, torch.dtype)), args[0].dtype)
            if place == "device":
                return args[0].to(dtype)
            assert not self.cuda.capturing, "a graph would copy the same values every time"
            if place != "pinned" or not kwargs.get("non_blocking"):
                self.cuda.wait()
            return mark(args[0].to(dtype, copy=True))
        if is_cuda(kwargs.get("device")):
            if func in (torch.tensor, torch.as_tensor):
                self.cuda.wait()
            return mark(func(*args, **kwargs | {"device": "cpu"}))
        return func(*args, **kwargs)


class Operations(TorchDispatchMode):
    def __init__(self, cuda):
        super().__init__()
        self.cuda = cuda

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunction():
            return self._run(func, args, kwargs or {})

    def _run(self, func, args, kwargs):
        given = tensors_in(args, kwargs)
        if not any(place_of(tensor) == "device" for tensor in given):
            return func(*args, **kwargs)
        indexing = func.overloadpacket in INDEXING
        if any(place_of(tensor) != "device" and tensor.ndim for tensor in given):
            if func is not aten.copy_.default and not (indexing and place_of(args[0]) == "device"):
                raise RuntimeError(f"{func} mixes tensors of the host and the device")
            self.cuda.wait()
        elif indexing:
            if any(index.dtype == torch.bool for index in tensors_in(args[1])):
                self.cuda.wait()
        elif READS_VALUES & set(func.tags):
            self.cuda.wait()

        graph, call = self.cuda.capturing, partial(func, *args, **kwargs)
        if func._schema.is_mutable and graph:
            graph.work.append(call)
            return args[0]
        result = call()
        if not func._schema.is_mutable and not func.is_view:
            outputs = list(map(mark, tensors_in(result)))
            if graph:
                graph.work.append(lambda: torch._foreach_copy_(outputs, tensors_in(call())))
        return result
