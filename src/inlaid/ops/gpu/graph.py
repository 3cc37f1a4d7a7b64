"""A step that comes again and again becomes a CUDA graph."""

from collections.abc import Callable

import torch
from torch import Tensor

# The first run compiles kernels and uploads tables, which a capture must not do. The others keep a
# batch size that is only passing from paying for one.
EAGER_RUNS = 3


class Graph:
    """Each call runs the step exactly once: it changes caches, so there can be no warm-up run."""

    def __init__(self, step: Callable[[], Tensor], device: torch.device) -> None:
        self._step = step
        self._device = device
        self._runs = 0
        self._captured: tuple[torch.cuda.CUDAGraph, Tensor] | None = None

    def __call__(self) -> Tensor:
        if self._runs < EAGER_RUNS:
            result = self._step()
            self._runs += 1
            return result
        with torch.cuda.device(self._device):
            self._captured = self._captured or self._capture()
            graph, result = self._captured
            graph.replay()
        return result

    def _capture(self) -> tuple[torch.cuda.CUDAGraph, Tensor]:
        graph = torch.cuda.CUDAGraph()
        # Callers' threads may use the device meanwhile.
        with torch.cuda.graph(graph, stream=torch.cuda.Stream(), capture_error_mode="thread_local"):
            return graph, self._step()
