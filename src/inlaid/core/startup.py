"""Loads a model, in as many processes as its config asks for, and starts the engine's loop."""

from inlaid.config import EngineConfig
from inlaid.core.engine_core import EngineCore


def start_core(config: EngineConfig) -> EngineCore:
    if not config.is_divided:
        return EngineCore(config.load(), config.plan)
    from inlaid.execution.parallel.group import WorkerGroup  # It imports torch.

    workers = WorkerGroup(config)
    try:
        return EngineCore(config.load(workers.share), config.plan, workers=workers)
    except BaseException:
        workers.close()
        raise
