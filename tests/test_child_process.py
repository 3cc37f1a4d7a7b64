import sys
import threading
from subprocess import PIPE

import pytest

from inlaid import cancellation, child_process


def test_a_child_imports_from_where_its_parent_does(tmp_path, monkeypatch):
    (tmp_path / "only_here.py").write_text("print('found'); raise SystemExit(3)")
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path)])
    with child_process.running("-S", "-m", "only_here", stdout=PIPE) as child:
        assert child_process.wait(child) == 3
        assert child.stdout.read().strip() == b"found"


@pytest.mark.parametrize(
    ("code", "limit"),
    [
        ("while True: pass", {"max_seconds": 0.1}),
        ("import time; x = b'x' * (100 << 20); time.sleep(60)", {"max_bytes": 80 << 20}),
    ],
)
def test_a_child_that_passes_a_limit_is_killed(code, limit):
    with child_process.running("-S", "-c", code) as child:
        assert child_process.wait(child, **limit) is None
    assert child.returncode not in (None, 0)


def test_cancellation_kills_the_child():
    (signal := threading.Event()).set()
    with (
        pytest.raises(cancellation.Cancelled),
        cancellation.stopped_by(signal),
        child_process.running("-S", "-c", "import time; time.sleep(60)") as child,
    ):
        child_process.wait(child)
    assert child.returncode not in (None, 0)
