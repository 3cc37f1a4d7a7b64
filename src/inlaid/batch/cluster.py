"""Joins a Ray cluster, or starts a private one."""

import logging
import os
import secrets
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from importlib.util import find_spec
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

from inlaid.errors import InputError, one_line
from inlaid.scheduling.machine import default_threads

OBJECT_STORE_BYTES = 512 << 20
QUIET: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}

# Ray reads these when it is imported.
PRIVATE = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # On any system: listen on loopback, and do not ask for a route to 8.8.8.8 to find an address.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # The workers are to use this very environment.
    "RAY_BACKEND_LOG_LEVEL": "fatal",  # Or it warns, wrongly, that actors may fail to restart.
    "RAY_worker_niceness": "0",  # Or any other busy program would starve the engine.
    "RAY_AUTH_MODE": "token",  # The machine's other users can reach loopback too.
}


@contextmanager
def connected(address: str, threads: int | None) -> Iterator[None]:
    if not all(map(find_spec, ("ray", "pandas", "pyarrow"))):
        raise InputError("--ray needs Ray Data; install inlaid[ray]")
    with redirect_stdout(sys.stderr), ExitStack() as stack:  # Ray prints its actors' faults.
        if address == "local":
            secret = {"RAY_AUTH_TOKEN": secrets.token_hex(32)}
            stack.enter_context(patch.dict(os.environ, PRIVATE | secret))
        import ray.data  # It takes seconds, and there is nothing to clean up yet.

        if address == "local":
            folder = stack.enter_context(TemporaryDirectory(ignore_cleanup_errors=True))
        stack.callback(ray.shutdown)
        try:
            if address == "local":
                _start(folder, max(default_threads(), threads or 1))
            else:
                ray.init(address, **QUIET)
        except (OSError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
            raise InputError(f"--ray {address}: {one_line(error)}") from None
        yield


def _start(folder: str, cpus: int) -> None:
    import ray

    # Even with the dashboard and the statistics off, Ray starts the dashboard's process, which
    # asks the clouds' metadata addresses where it is running. No option prevents that.
    with patch("ray._private.node.Node.start_api_server"):
        ray.init(
            "local",
            num_cpus=cpus,
            resources={"TPU": 0},  # Those are described by a metadata address too.
            object_store_memory=OBJECT_STORE_BYTES,
            include_dashboard=False,
            _temp_dir=folder,
            **QUIET,
        )
