from contextlib import suppress
from ipaddress import ip_address
from pathlib import Path

import psutil
import pytest

from inlaid import Engine
from tests import tiny
from tests.batch.files import question, rows, running, text_of, write, written
from tests.server.running import part, until

pytest.importorskip("ray")

LINES = 300
DIE_ON_OPENING = """
import os, sys

def die(event, arguments):
    if event == "open" and str(arguments[0]).endswith("fatal.png"):
        os.kill(os.getpid(), 9)

sys.addaudithook(die)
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


def test_on_a_private_cluster_a_line_that_kills_actors_fails_alone(tmp_path, monkeypatch, smolvlm):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    Path("sitecustomize.py").write_text(DIE_ON_OPENING)
    tiny.picture(8, 8).save("fatal.png")
    lines = [question(number) for number in range(LINES)]
    write("{", *lines[:-20], question("fatal", [part("image", "fatal.png")]), *lines[-20:])
    with running(smolvlm.folder, "--ray", "local") as job:
        until(lambda: written() > 1 or job.poll() is not None, seconds=300)
        cluster = job.children(recursive=True)
        assert titled(cluster, "raylet")
        assert titled(cluster, "ray::")[0].nice() == job.nice()
        assert {address.is_loopback for address in addresses([job, *cluster])} == {True}
        assert not titled(cluster, "dashboard.py")  # It would ask for cloud metadata.
        _, err = job.communicate(timeout=300)
        assert job.returncode == 0, err
        until(lambda: not titled(cluster, "ray"))

    bad, *answered = rows()
    fatal = answered.pop(LINES - 20)
    assert bad["error"]["line"] == 1
    assert (fatal["custom_id"], fatal["error"]["code"]) == ("fatal", "actor_crashed")
    assert [(r["custom_id"], r["error"]) for r in answered] == [(n, None) for n in range(LINES)]
    with Engine(smolvlm.folder, device="cpu") as engine:
        for row in answered[::20]:
            assert text_of(row) == engine.chat(f"Is {row['custom_id']} there?", max_tokens=4).text
