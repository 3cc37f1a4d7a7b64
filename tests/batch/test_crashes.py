"""The search for a line that crashes its actor, with the supervisor in this process."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from inlaid.server.settings import Settings
from tests.batch.files import question

pytest.importorskip("ray")

from inlaid.batch import crashes


class Death(BaseException):
    pass


class Cluster:
    """Restarts an actor and repeats its call, as Ray does. A dead actor reaches no supervisor."""

    def __init__(self, monkeypatch, is_fatal, loads=True):
        self.deaths, self._is_fatal, self._loads, self._is_dead = 0, is_fatal, loads, False
        supervisor = crashes.Supervisor()
        self._supervisor = SimpleNamespace(
            **{
                name: self._remote(getattr(supervisor, name))
                for name in ("enlist", "crashes", "begin", "finish")
            }
        )
        context = SimpleNamespace(get_actor_id=lambda: "actor", current_actor=None)
        ray = SimpleNamespace(get=lambda value: value, get_runtime_context=lambda: context)
        monkeypatch.setattr(crashes, "ray", ray)

    def call(self, count):
        batch = {"line": np.arange(count), "request": [question(n) for n in range(count)]}
        for _ in range(20):
            self._is_dead = False
            try:
                actor = crashes.GuardedBatchActor(Settings(["model"]), self._supervisor, self._load)
                return actor(batch)
            except Death:
                self.deaths += 1
        pytest.fail("it is retried without end")

    def answer(self, lines):
        if any(self._is_fatal(line.number, self.deaths) for line in lines):
            self._die()
        return [(line.number, {"custom_id": line.number, "error": None}) for line in lines]

    def _load(self, _):
        return self if self._loads else self._die()

    def _die(self):
        self._is_dead = True
        raise Death

    def _remote(self, method):
        return SimpleNamespace(remote=lambda keys: None if self._is_dead else method(keys))


@pytest.mark.parametrize(
    ("is_fatal", "failed", "deaths"),
    [
        (lambda number, _: number == 3, [3], 3),
        (lambda number, _: number in (0, 5), [0, 5], 5),
        (lambda _, deaths: deaths < 2, [], 2),  # The machine is at fault, for a while.
    ],
)
def test_only_a_line_that_crashes_alone_fails(monkeypatch, is_fatal, failed, deaths):
    cluster = Cluster(monkeypatch, is_fatal)
    results = list(map(json.loads, cluster.call(6)["result"]))
    assert [result["custom_id"] for result in results] == list(range(6))
    assert [result["custom_id"] for result in results if result["error"]] == failed
    assert cluster.deaths == deaths


def test_a_model_that_kills_its_actor_is_given_up(monkeypatch):
    cluster = Cluster(monkeypatch, None, loads=False)
    assert "died 3 times while loading" in cluster.call(1)["load_error"][0]


def test_stopping_kills_each_actor_and_any_that_comes_later(monkeypatch):
    killed = []
    monkeypatch.setattr(crashes, "ray", SimpleNamespace(kill=killed.append))
    supervisor = crashes.Supervisor()
    supervisor.enlist("busy")
    assert killed == []
    supervisor.stop()
    supervisor.enlist("late")
    assert killed == ["busy", "late"]


def test_a_suspect_waits_until_the_actor_is_idle():
    lock, entered = crashes._ReadWriteLock(), threading.Event()

    def alone():
        with lock.exclusive():
            entered.set()

    with ThreadPoolExecutor(1) as threads:
        with lock.shared():
            threads.submit(alone)
            assert not entered.wait(0.05)
        assert entered.wait(60)
