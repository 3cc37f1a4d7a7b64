import pytest

from inlaid.ops import instruction_sets, select_backend, self_check
from inlaid.ops.cpu import CpuOps


@pytest.mark.parametrize("isa", instruction_sets())
def test_sound_kernels_pass(isa):
    assert self_check.find_fault(CpuOps(isa, threads=2)) is None


@pytest.mark.parametrize(("op", "name"), [("linear", "a linear layer"), ("attend", "attention")])
@pytest.mark.parametrize("factor", [1.01, float("nan")])
def test_faulty_kernels_are_passed_over(monkeypatch, op, name, factor):
    fastest, *others = instruction_sets()
    sound = getattr(CpuOps, op)

    def faulty(ops, *arguments, **options):
        return ops.scale(sound(ops, *arguments, **options), factor if ops.name == fastest else 1)

    monkeypatch.delenv("INLAID_ISA", raising=False)
    monkeypatch.setattr(CpuOps, op, faulty)
    monkeypatch.setattr(self_check, "EMULATED_ONLY", (fastest,))
    with pytest.warns(RuntimeWarning) as warned:
        chosen = select_backend("cpu", threads=1)
    assert f"{fastest} kernels" in str(warned[0].message)
    assert f"{name} in fp32" in str(warned[0].message)
    assert chosen.name == (others[0] if others else "torch (cpu)")
