from contextlib import suppress
from ipaddress import ip_address

import psutil
import pytest

from inlaid import Engine
from tests.batch.files import question, rows, running, text_of, write, written
from tests.server.running import until

pytest.importorskip("ray")

LINES = 800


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


def test_a_private_cluster_outlives_a_killed_actor(tmp_path, monkeypatch, llama):
    monkeypatch.chdir(tmp_path)
    write("{", *(question(number) for number in range(LINES)))
    with running(llama.folder, "--ray", "local") as job:
        until(lambda: written() > 1 or job.poll() is not None, seconds=300)
        cluster = job.children(recursive=True)
        (actor,) = titled(cluster, "BatchActor")
        actor.kill()
        assert written() < LINES / 2

        assert {address.is_loopback for address in addresses([job, *cluster])} == {True}
        assert not titled(cluster, "dashboard.py")  # It would ask for cloud metadata.
        _, err = job.communicate(timeout=300)
        assert job.returncode == 0, err
        until(lambda: not titled(cluster, "ray"))

    bad, *answered = rows()
    assert bad["error"]["line"] == 1
    assert [(r["custom_id"], r["error"]) for r in answered] == [(n, None) for n in range(LINES)]
    with Engine(llama.folder, device="cpu") as engine:
        for row in answered[::20]:
            assert text_of(row) == engine.chat(f"Is {row['custom_id']} there?", max_tokens=4).text
