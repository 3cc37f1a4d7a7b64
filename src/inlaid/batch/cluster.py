"""Joins a Ray cluster, or starts a private one. Only this module uses a private name of Ray."""

import io
import logging
import os
import secrets
import signal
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
# Even with the dashboard and the statistics off, Ray starts the dashboard's process, which asks
# the clouds' metadata addresses where it is running. No public option prevents that.
DASHBOARD_STARTER = "ray._private.node.Node.start_api_server"


class _FaultLog(io.StringIO):
    """Ray prints its actors' faults to stdout. They go to stderr, but for our own kills."""

    def write(self, text: str) -> int:
        if text.strip() and "`ray.kill`" not in text:
            print(text.rstrip("\n"), file=sys.stderr)
        return len(text)


@contextmanager
def connected(address: str, threads: int | None) -> Iterator[None]:
    """Be the driver of the cluster at `address` for the block. "local" starts a private one."""
    if not all(map(find_spec, ("ray", "pandas", "pyarrow"))):
        raise InputError("--ray needs Ray Data; run `pip install 'ray[data]'`")
    with redirect_stdout(_FaultLog()), ExitStack() as stack:
        if address == "local":
            secret = {"RAY_AUTH_TOKEN": secrets.token_hex(32)}
            stack.enter_context(patch.dict(os.environ, PRIVATE | secret))
        import ray.data  # It takes seconds, and there is nothing to clean up yet.

        if address == "local":
            # macOS's own temporary folder has too long a path for Ray's sockets.
            parent = "/tmp" if sys.platform == "darwin" else None
            folder = TemporaryDirectory(dir=parent, ignore_cleanup_errors=True)
            os.environ["RAY_TMPDIR"] = stack.enter_context(folder)
        stack.callback(ray.shutdown)
        try:
            with _keeping_sigterm():
                if address == "local":
                    _start(max(default_threads(), threads or 1))
                else:
                    ray.init(address, **QUIET)
        except (OSError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
            raise InputError(f"--ray {address}: {one_line(error)}") from None
        yield


def _start(cpus: int) -> None:
    import ray

    with patch(DASHBOARD_STARTER):  # It raises if that name is gone, so nothing is probed.
        ray.init(
            "local",
            num_cpus=cpus,
            resources={"TPU": 0},  # Or Ray would ask a metadata address about TPUs.
            object_store_memory=OBJECT_STORE_BYTES,
            include_dashboard=False,
            **QUIET,
        )


@contextmanager
def _keeping_sigterm() -> Iterator[None]:
    """Put back the handler of SIGTERM that `ray.init` replaces."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if signal.getsignal(signal.SIGTERM) is not handler:
            signal.signal(signal.SIGTERM, handler)
