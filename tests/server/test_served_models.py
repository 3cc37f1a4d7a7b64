"""Several models in one server share one memory plan."""

import asyncio
import shutil
from contextlib import closing

import pytest

from inlaid import InlaidError
from inlaid.config import EngineConfig
from inlaid.scheduling import memory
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
