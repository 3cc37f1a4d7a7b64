"""Driving an engine's core step for step, where threads alone would race."""

import threading
from contextlib import contextmanager
from queue import SimpleQueue

import numpy as np

from inlaid import InlaidError
from inlaid.prompt import Tools
from inlaid.tasks.chat import prepare_chat
from inlaid.tasks.generation import Request
from tests import tiny


@contextmanager
def paused(core):
    """The core takes all that is submitted meanwhile in one go."""
    arrived, gate = threading.Event(), threading.Event()
    core._inbox.put(lambda: (arrived.set(), gate.wait()))
    assert arrived.wait(60)
    try:
        yield core
    finally:
        gate.set()


def run_together(engine, requests):
    """Each request's reply or error, and which request each event belonged to, in order."""
    events = SimpleQueue()
    with paused(engine._core) as core:
        for index, request in enumerate(requests):
            core.submit(request, lambda event, index=index: events.put((index, event)))
    results, order = {}, []
    while len(results) < len(requests):
        index, event = events.get(timeout=120)
        order.append(index)
        if result := event if isinstance(event, InlaidError) else event.reply:
            results[index] = result
    return [results[index] for index in range(len(requests))], order


def chat_request(engine, conversation, **sampling):
    return Request(prepare_chat(engine._service, conversation, Tools(), None, sampling))


def is_idle(engine):
    with paused(engine._core) as core:
        scheduler = core.scheduler
        pools = scheduler.pool, scheduler.windows.pool, scheduler.snapshots.pool
        return not scheduler.running and all(pool.available == pool.size for pool in pools)


def dictated(engine, text, tools, **sampling):
    """The reply of a model that wants to write `text`, and then to end."""
    request = Request(prepare_chat(engine._service, "hi", tools, None, sampling))
    wishes = iter(engine._service.tokenizer.encode(text))
    while True:
        logits = np.zeros(engine._service.config.choices, np.float32)
        logits[next(wishes, tiny.END)] = 9
        if reply := request.validated(request.step(logits)).reply:
            return reply
