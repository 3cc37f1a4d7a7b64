"""A pytest plugin that runs the kernels in another Python, such as one under QEMU or Wine.

The tests and their torch twins run here at full speed, and the other Python needs only NumPy.
$REMOTE_PYTHON is its executable; it must be able to import this file and `_native`.

Here the extension is replaced by proxies that log their calls. To run a program, they are pickled
with the memory of their arrays. Unpickling repeats the calls on the real extension, and the memory
that the program has changed is sent back.
"""

import copy
import ctypes
import io
import operator
import os
import pickle
import subprocess
import sys
import threading
from bisect import bisect_right
from enum import Enum
from importlib import import_module
from types import SimpleNamespace

import numpy as np
from numpy.lib.array_utils import byte_bounds


class Call:
    """Becomes `function(*arguments)` when it is unpickled."""

    def __init__(self, function, *arguments):
        self._recipe = function, arguments

    def __reduce__(self):
        return self._recipe


NATIVE = Call(import_module, "_native")


class Proxy(Call):
    """An object of one of the extension's classes. Its methods are logged for later."""

    _remote: "Remote"

    def __init__(self, *arguments):
        self._log = []
        super().__init__(rebuild, type(self).__name__, arguments, self._log)

    def __getattr__(self, name):
        if name in ("words", "pages"):
            return self._remote.evaluate(Call(getattr, self, name))
        if name.startswith("_"):
            raise AttributeError(name)
        return lambda *arguments: self._log.append((name, arguments))

    def assign(self, *lists):
        self._log[:] = [("assign", copy.deepcopy(lists))]

    def run(self):
        self._remote.evaluate(Call(operator.methodcaller("run"), self))

    start = run


class Remote:
    def __init__(self, python):
        command = [python, "-c", f"import {__name__}; {__name__}.serve()"]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._lock = threading.Lock()

    def evaluate(self, call):
        arrays, pickled = [], io.BytesIO()

        class Pickler(pickle.Pickler):
            def reducer_override(self, x):
                if not isinstance(x, Enum):
                    return NotImplemented
                return getattr, (Call(getattr, NATIVE, type(x).__name__), x.name)

            def persistent_id(self, x):
                if not isinstance(x, np.ndarray):
                    return None
                arrays.append(x)
                return x.ctypes.data, x.shape, x.dtype.str, x.strides

        Pickler(pickled).dump(call)
        regions = {start: ctypes.string_at(start, end - start) for start, end in regions_of(arrays)}
        with self._lock:
            send(self._process.stdin, (pickled.getvalue(), regions))
            result, changed = pickle.load(self._process.stdout)
        for start, content in changed.items():
            ctypes.memmove(start, content, len(content))
        if isinstance(result, Exception):
            raise result
        return result

    def extension(self):
        """What stands in for `_native` in this process."""
        module = SimpleNamespace()
        constants, enums, classes, instruction_sets = self.evaluate(Call(describe, NATIVE))
        vars(module).update(constants)
        for name, members in enums.items():
            setattr(module, name, Enum(name, members))
        for name in classes:
            setattr(module, name, type(name, (Proxy,), {"_remote": self}))
        found, sets = Call(operator.methodcaller("instruction_sets"), NATIVE), []
        for index, name in enumerate(instruction_sets):
            sets.append(Call(operator.getitem, found, index))
            sets[-1].name = name
        module.instruction_sets = sets.copy
        return module


def regions_of(arrays):
    """The address ranges that `arrays` cover. Overlapping views must share memory there too."""
    regions = []
    for start, end in sorted(map(byte_bounds, arrays)):
        if regions and start < regions[-1][1]:
            regions[-1][1] = max(end, regions[-1][1])
        else:
            regions.append([start, end])
    return regions


def send(pipe, message):
    pickle.dump(message, pipe)
    pipe.flush()


def pytest_load_initial_conftests():
    assert "inlaid.ops._native" not in sys.modules, "this machine's own kernels are loaded"
    sys.modules["inlaid.ops._native"] = Remote(os.environ["REMOTE_PYTHON"]).extension()


def pytest_terminal_summary(terminalreporter):
    names = [isa.name for isa in sys.modules["inlaid.ops._native"].instruction_sets()]
    terminalreporter.write_line(f"Kernels in {os.environ['REMOTE_PYTHON']}: {', '.join(names)}")


# The rest runs in the other Python.


def describe(native):
    items = vars(native).items()
    return (
        {name: x for name, x in items if isinstance(x, int)},
        {name: list(x.__members__) for name, x in items if hasattr(x, "__members__")},
        [name for name, x in items if isinstance(x, type) and not hasattr(x, "__members__")],
        [isa.name for isa in native.instruction_sets()],
    )


def rebuild(class_name, arguments, log):
    target = getattr(import_module("_native"), class_name)(*arguments)
    for method, method_arguments in log:
        getattr(target, method)(*method_arguments)
    return target


def answer(pickled, regions):
    """The result or the error of a pickled call, and the regions of memory that it changed."""
    memory = {start: bytearray(content) for start, content in regions.items()}
    starts = sorted(memory)

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, view):
            address, shape, dtype, strides = view
            start = starts[bisect_right(starts, address) - 1]
            return np.ndarray(shape, dtype, memory[start], address - start, strides)

    try:
        result = Unpickler(io.BytesIO(pickled)).load()
    except Exception as error:
        result = error
    return result, {start: bytes(now) for start, now in memory.items() if now != regions[start]}


def serve():
    while sys.stdin.buffer.peek():
        send(sys.stdout.buffer, answer(*pickle.load(sys.stdin.buffer)))
