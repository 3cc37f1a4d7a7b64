"""Answers lines on Ray Data. Only the machine of the command touches the files."""

import json
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from typing import Any

import ray
import ray.data

from inlaid.batch.client import IN_FLIGHT, BatchClient
from inlaid.batch.crashes import GuardedBatchActor, Supervisor
from inlaid.batch.lines import Client, Line, LoadError, Outcomes
from inlaid.cancellation import POLL_SECONDS
from inlaid.errors import InlaidError, InputError
from inlaid.server.settings import Settings

# Results come back a block at a time, so small blocks leave a kill little to undo.
BLOCK_BYTES = 16 << 10
SUPERVISOR_OPTIONS: dict[str, Any] = {"num_cpus": 0, "max_restarts": -1, "max_task_retries": -1}


def answer_on_ray(
    lines: Iterable[Line], settings: Settings, client: Callable[[Settings], Client] = BatchClient
) -> Outcomes:
    """Answer lines in a pool of actors. Ray pickles `lines`, and may read them more than once."""
    logging.getLogger("ray.data").setLevel(logging.CRITICAL)
    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = False
    context.target_max_block_size = BLOCK_BYTES
    context.execution_no_progress_timeout_s = -1  # A download, or one batch, can take an hour.

    def read(_: object) -> Iterator[dict[str, Any]]:
        for number, text in lines:
            yield {"line": number, "request": text}

    here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
    rows = ray.data.from_items([0]).flat_map(read, num_cpus=0, label_selector=here)
    actors, resources = _divide(settings.engine_options)
    supervisor: Any = (
        ray.remote(Supervisor).options(label_selector=here, **SUPERVISOR_OPTIONS).remote()
    )
    results = rows.map_batches(
        GuardedBatchActor,
        fn_constructor_args=[settings, supervisor, client],
        batch_size=IN_FLIGHT // 2,
        # Two batches at once keep the engine busy while one of them waits for its last answers.
        compute=ray.data.ActorPoolStrategy(
            size=actors, max_concurrent_calls_per_actor=2, enable_true_multi_threading=True
        ),
        **resources,
    )
    # Read on another thread: if Ctrl-C landed in Ray's own wait, the actors would work on.
    batches = iter(results.iter_batches(batch_size=None, prefetch_batches=0))
    reader = ThreadPoolExecutor(1, "inlaid-ray")
    try:
        while batch := _result(reader.submit(next, batches, None)):
            if "load_error" in batch:
                raise LoadError(batch["load_error"][0])
            for number, result in zip(batch["line"].tolist(), batch["result"], strict=True):
                yield number, json.loads(result)
    except ray.exceptions.RayError as error:
        last_line = str(error).strip().rpartition("\n")[2]  # Of the actor's traceback.
        raise InlaidError(f"the job failed on Ray: {last_line[:400]}") from error
    finally:
        with suppress(ray.exceptions.RayError):
            ray.get(supervisor.stop.remote())
        reader.shutdown()


def _result(future: Future[Any]) -> Any:
    while not wait([future], POLL_SECONDS).done:  # On Windows, Ctrl-C ends no endless wait.
        pass
    return future.result()


def _divide(options: Mapping[str, Any]) -> tuple[int, dict[str, Any]]:
    """How many actors the cluster has room for, and what each reserves."""
    known = ray.nodes()  # type: ignore[no-untyped-call]
    nodes = [node["Resources"] for node in known if node["Alive"]]
    device = options.get("device", "auto")
    if device.startswith("cuda") or (device == "auto" and any("GPU" in node for node in nodes)):
        kind = "GPU"
        each = options.get("tensor_parallel", 1) * options.get("pipeline_parallel", 1)
    else:
        kind = "CPU"
        each = options.get("threads") or min((n[kind] for n in nodes if kind in n), default=1)
    if not (actors := sum(int(node.get(kind, 0) // each) for node in nodes)):
        raise InputError(f"no machine of the Ray cluster has the {each} {kind}s for an engine")
    return actors, {f"num_{kind.lower()}s": each}
