"""The server as a process: its socket, its log and its signals."""

import ctypes
import gc
import logging
import platform
import signal
import socket
import sys
from collections.abc import Callable

import uvicorn
from fastapi import FastAPI

from inlaid.errors import InputError
from inlaid.server.middleware import log
from inlaid.server.settings import Settings


def run(settings: Settings, create: Callable[[Settings], FastAPI]) -> None:
    """Serve until SIGTERM or Ctrl-C, and then finish the requests under way."""
    _keep_the_heap_small()
    # Bound first, so that a taken port is reported at once; it listens only once the models are in.
    with _bind(settings.host, settings.port) as listener:
        app = create(settings)
        gc.collect()
        gc.freeze()  # Or all streams would wait while a collection walks every module.
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
        log.addHandler(handler)
        log.setLevel(logging.INFO)
        config = uvicorn.Config(
            app,
            log_level="warning",
            access_log=False,
            server_header=False,
            ws="none",
            timeout_keep_alive=75,  # Longer than clients keep theirs, or reusing one could fail.
            timeout_graceful_shutdown=round(settings.drain_seconds),
        )
        server = uvicorn.Server(config)
        # uvicorn raises the signal again when it has drained, which would make that a failure.
        signal.signal(signal.SIGTERM, server.handle_exit)
        listener.listen(config.backlog)
        host, port = listener.getsockname()[:2]
        address = f"[{host}]" if ":" in host else host
        names = ", ".join(dict.fromkeys([*settings.models, *settings.adapters, *settings.aliases]))
        log.info("Serving %s at http://%s:%d", names, address, port)
        server.run([listener])


def _keep_the_heap_small() -> None:
    """glibc gives each thread a heap, which keeps what it frees. Make all share one, and return
    freed blocks of a picture's size."""
    if sys.platform == "linux" and platform.libc_ver()[0] == "glibc":
        mallopt, mmap_threshold, arena_max = ctypes.CDLL(None).mallopt, -3, -8
        mallopt(mmap_threshold, 256 << 10)
        mallopt(arena_max, 1)


def _bind(host: str, port: int) -> socket.socket:
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(
            host, port, type=socket.SOCK_STREAM
        )[0]
        listener = socket.socket(family, kind, protocol)
        if sys.platform != "win32":  # There it would let two servers take one port.
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", error)
        raise InputError(
            f"cannot listen on {host}:{port}: {cause}; change --host or --port"
        ) from None
    return listener
