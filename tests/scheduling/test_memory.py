import pytest

from inlaid import Engine, InlaidError
from inlaid.config import EngineConfig
from inlaid.scheduling import machine
from inlaid.scheduling.memory import parse_size
from tests import tiny


@pytest.mark.parametrize(
    ("size", "expected"), [(5, 5), ("4GiB", 4 << 30), ("1.5 mb", 1_500_000), ("2k", 2000)]
)
def test_sizes(size, expected):
    assert parse_size(size) == expected


@pytest.mark.parametrize("size", ["lots", "-1", "4 furlongs", True])
def test_what_is_no_size(size):
    with pytest.raises(InlaidError, match="not a size"):
        parse_size(size)


def test_a_model_that_cannot_fit_is_refused_before_its_weights_are_looked_at(llama_copy):
    (llama_copy / "model.safetensors").unlink()
    with pytest.raises(InlaidError, match=r"needs [\d.]+ MiB .* the budget is 1.0 MiB"):
        Engine(llama_copy, memory="1MiB")


def test_a_tight_budget_shortens_the_context(llama):
    roomy = EngineConfig(llama.folder).plan
    budget = roomy.weights + roomy.working + roomy.kv_cache // roomy.pages * 20
    with Engine(llama.folder, memory=budget) as engine:
        reply = engine.generate(tiny.token_ids(600), ignore_eos=True)
        assert (len(reply.token_ids), reply.finish_reason) == (40, "length")
        with pytest.raises(InlaidError, match="context holds 640"):
            engine.generate(tiny.token_ids(640))


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            "0::/pod/app",
            {
                "pod/app/memory.max": "max",
                "pod/app/memory.current": "10",
                "pod/memory.max": "9000",
                "pod/memory.current": "5000",
                "pod/memory.stat": "anon 4000\ninactive_file 1000\n",
                "pod/app/cpu.max": "50000 100000",
            },
        ),
        (
            "3:memory:/gone\n2:cpu,cpuacct:/",
            {
                "memory/memory.limit_in_bytes": "9000",
                "memory/memory.usage_in_bytes": "4000",
                "cpu,cpuacct/cpu.cfs_quota_us": "100000",
                "cpu,cpuacct/cpu.cfs_period_us": "100000",
            },
        ),
    ],
)
def test_a_containers_limits_are_kept(tmp_path, monkeypatch, membership, files):
    for name, text in (files | {"cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(machine, "CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "MEMBERSHIP", tmp_path / "cgroup")
    assert (machine.available_memory(), machine.default_threads()) == (5000, 1)
