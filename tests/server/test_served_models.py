"""Several models in one server share one memory plan."""

import asyncio
import shutil
from contextlib import closing

import pytest

from inlaid import InlaidError, progress
from inlaid.config import EngineConfig
from inlaid.scheduling import memory
from inlaid.server import served_models
from inlaid.server.served_models import ServedModels
from inlaid.server.settings import Settings


@pytest.fixture
def greedy(endless, tmp_path):
    """Three models, each with a context that would fill the machine."""
    return [str(shutil.copytree(endless, tmp_path / name)) for name in "abc"]


@pytest.fixture
def budget(greedy, monkeypatch):
    available = EngineConfig(greedy[0], device="cpu").plan.total
    monkeypatch.setattr(memory, "available_memory", lambda mapped: available)
    return int(available * memory.SHARE_OF_AVAILABLE)


def plans(models, lazy=False, **options):
    async def load_all():
        await asyncio.gather(*(served.get(name, "generate") for name in models))

    settings = Settings(models, lazy, engine_options={"device": "cpu", **options})
    with closing(ServedModels(settings)) as served:
        asyncio.run(load_all())
        return [served.loaded[name].config.plan for name in models]


@pytest.mark.parametrize(("count", "lazy"), [(2, False), (3, False), (3, True)])
def test_the_plans_fit_together_and_none_goes_short(greedy, budget, count, lazy):
    totals = [plan.total for plan in plans(greedy[:count], lazy)]
    assert sum(totals) <= budget
    assert min(totals) > 0.7 * budget / count


def test_what_a_small_model_leaves_goes_to_a_large_one(greedy, llama, budget):
    alone = EngineConfig(llama.folder, device="cpu").plan
    large, small = plans([greedy[0], str(llama.folder)])
    assert small.pages == alone.pages
    assert 0.99 * budget < large.total + small.total <= budget


def test_a_given_budget_is_still_each_models_own(greedy, budget):
    assert [plan.budget for plan in plans(greedy[:2], memory=budget)] == [budget] * 2


def test_models_that_fit_only_alone_are_refused_together(greedy, monkeypatch):
    least = EngineConfig(greedy[0], device="cpu", memory=1).plan.total
    monkeypatch.setattr(memory, "available_memory", lambda mapped: 2 * least)
    with pytest.raises(InlaidError, match="serve fewer models"):
        plans(greedy[:2])


@pytest.fixture
def room_for_two(greedy, monkeypatch):
    least = EngineConfig(greedy[0], device="cpu", memory=1).plan.total
    monkeypatch.setattr(memory, "available_memory", lambda mapped: 3 * least)
    with closing(ServedModels(Settings(greedy, True, engine_options={"device": "cpu"}))) as served:
        yield served


async def use(served, name):
    with served.using(name):
        return await served.get(name, "generate")


def test_the_model_that_has_been_idle_longest_makes_room(room_for_two, greedy):
    served, (a, b, c) = room_for_two, greedy
    services = {name: asyncio.run(use(served, name)) for name in (a, b, a, c)}
    assert set(served.loaded) == {a, c}
    assert services[b].core.closed.is_set()
    assert not asyncio.run(use(served, b)).core.closed.is_set()


def test_a_model_in_use_is_waited_for(room_for_two, greedy, monkeypatch):
    served, (a, b, c), tasks = room_for_two, greedy, []

    async def crowd():
        progress.callback.set(lambda task, done, total: tasks.append(task))
        with served.using(a):
            await use(served, a)
            with served.using(b):
                await use(served, b)
                with monkeypatch.context() as patch:
                    patch.setattr(served_models, "WAIT_SECONDS", 0)
                    with pytest.raises(InlaidError, match="try again"):
                        await use(served, c)
                tasks.clear()
                waiting = asyncio.create_task(use(served, c))
                while "Waiting for memory" not in tasks:
                    await asyncio.sleep(0.01)
                assert set(served.loaded) == {a, b}
            await waiting

    asyncio.run(asyncio.wait_for(crowd(), 60))
    assert set(served.loaded) == {a, c}
