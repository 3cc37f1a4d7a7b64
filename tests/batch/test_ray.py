import inspect
import os
import signal
from contextlib import suppress
from ipaddress import ip_address
from pathlib import Path
from pkgutil import resolve_name

import psutil
import pytest

from inlaid import Engine
from inlaid.batch.cluster import DASHBOARD_STARTER
from tests import tiny
from tests.batch.files import question, rows, running, text_of, write, written
from tests.server.running import part, until

pytest.importorskip("ray")

LINES = 70  # Three batches.
ON_OPENING = """
import os, sys, time

def hook(event, arguments):
    if event == "open" and str(arguments[0]).endswith("fatal.png"):
        os.kill(os.getpid(), 9)
    if event == "open" and str(arguments[0]).endswith("endless.png"):
        open(str(arguments[0]) + ".opened", "w").close()
        time.sleep(600)

sys.addaudithook(hook)
"""


def titled(processes, title):
    found = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            found += [process] if title in " ".join(process.cmdline()[:4]) else []
    return found


def addresses(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            for connection in process.net_connections():
                for end in filter(None, (connection.laddr, connection.raddr)):
                    yield ip_address(end.ip.removeprefix("::ffff:"))


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """A process that opens its fatal.png dies, and one that opens its endless.png hangs."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    Path("sitecustomize.py").write_text(ON_OPENING)
    for name in "fatal.png", "endless.png":
        tiny.picture(8, 8).save(name)


def test_a_line_that_kills_actors_fails_alone(folder, smolvlm):
    lines = [question(number) for number in range(LINES)]
    write("{", *lines[:-3], question("fatal", [part("image", "fatal.png")]), *lines[-3:])
    with running(smolvlm.folder, "--ray", "local") as job:
        until(lambda: written() > 1 or job.poll() is not None, seconds=300)
        cluster = job.children(recursive=True)
        _, err = job.communicate(timeout=300)
        assert job.returncode == 0, err
        until(lambda: not titled(cluster, "ray"))

    bad, *answered = rows()
    fatal = answered.pop(LINES - 3)
    assert bad["error"]["line"] == 1
    assert (fatal["custom_id"], fatal["error"]["code"]) == ("fatal", "actor_crashed")
    assert [(r["custom_id"], r["error"]) for r in answered] == [(n, None) for n in range(LINES)]
    with Engine(smolvlm.folder, device="cpu") as engine:
        for row in answered[::5]:
            assert text_of(row) == engine.chat(f"Is {row['custom_id']} there?", max_tokens=4).text


def test_a_local_cluster_is_private_and_a_signal_ends_all_of_it(folder, smolvlm):
    write(question("endless", [part("image", "endless.png")]))
    with running(smolvlm.folder, "--ray", "local") as job:
        until(lambda: Path("endless.png.opened").exists() or job.poll() is not None, seconds=300)
        cluster = job.children(recursive=True)
        assert titled(cluster, "raylet")
        assert titled(cluster, "ray::")[0].nice() == job.nice()
        assert {address.is_loopback for address in addresses([job, *cluster])} == {True}
        assert not titled(cluster, "dashboard.py")  # It would ask for cloud metadata.
        job.terminate()
        _, err = job.communicate(timeout=300)
        assert job.returncode == -signal.SIGTERM, err
        assert "ray.kill" not in err
        until(lambda: not titled(cluster, "ray"))


def test_the_private_method_that_is_patched_out_is_what_starts_the_dashboard():
    module, _, method = DASHBOARD_STARTER.rpartition(".Node.")
    start = "services.start_api_server("
    assert start in inspect.getsource(resolve_name(DASHBOARD_STARTER))
    source = inspect.getsource(resolve_name(module))
    assert (source.count(start), f"self.{method}(" in source) == (1, True)
