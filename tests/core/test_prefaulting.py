import time

from inlaid import Engine
from inlaid.core import engine_core
from inlaid.ops import PAGE_TOKENS
from inlaid.ops.cpu import KernelOps
from inlaid.scheduling.pages import PagePool
from tests import tiny
from tests.driving import paused


def test_only_pages_that_were_never_used_are_offered_and_each_once():
    pool = PagePool(6)
    assert list(iter(lambda: pool.to_prefault(2), None)) == [0, 1]
    pool.release([pool.allocate() for _ in range(3)])
    assert list(iter(lambda: pool.to_prefault(9), None)) == [3, 4, 5]


def test_an_idle_engine_readies_the_next_pages_and_keeps_its_prefixes(llama, monkeypatch):
    readied, prefault = set(), KernelOps.prefault

    def noting(ops, cache, page):
        prefault(ops, cache, page)
        readied.add(page)

    monkeypatch.setattr(KernelOps, "prefault", noting)
    monkeypatch.setattr(engine_core, "PREFAULT_BYTES", 0)
    prompt = tiny.token_ids(3 * PAGE_TOKENS + 5)
    with Engine(llama.folder, device="cpu") as engine:
        with paused(engine._core):
            engine._core._prefault_pages = 2
        first = engine.generate(prompt, max_tokens=2, top_logprobs=3)
        deadline = time.monotonic() + 30
        while 5 not in readied and time.monotonic() < deadline:
            time.sleep(0.01)
        assert readied - {0, 1} == {4, 5}
        again = engine.generate(prompt, max_tokens=2, top_logprobs=3)
    assert again.cached_tokens == 3 * PAGE_TOKENS
    assert again.logprobs == first.logprobs
