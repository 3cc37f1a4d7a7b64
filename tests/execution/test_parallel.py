"""One decoder in several real processes."""

import json
import subprocess
import sys
from importlib import import_module
from types import SimpleNamespace

import psutil
import pytest

from inlaid import Audio, Engine, InlaidError
from inlaid.config import EngineConfig
from inlaid.errors import InputError
from inlaid.models.family import TranscriptionParams
from inlaid.tasks.transcribe import transcribe
from tests import families, tiny
from tests.compare import OBSERVED, largest_gap, table
from tests.driving import chat_request, run_together
from tests.execution.forked import ForkedWorkers
from tests.families import bert
from tests.families.whisper import babble
from tests.server.running import CHAT, asking, serving, until


def divided(folder, ranks=1, stages=1):
    degrees = {"tensor_parallel": ranks, "pipeline_parallel": stages}
    return Engine(folder, precision="fp32", device="cpu", **degrees)


def workers(engine):
    return [psutil.Process(child.pid) for child in engine._core.workers._local.processes]


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.fixture
def forked(monkeypatch):
    """For tests of the numbers. Those of starting and ending use the real launcher."""
    monkeypatch.setattr("inlaid.execution.parallel.group.LocalWorkers", ForkedWorkers)


@pytest.fixture(scope="module", params=families.NAMES)
def family(request, tmp_path_factory):
    module, folder = import_module(f"tests.families.{request.param}"), tmp_path_factory.mktemp("f")
    module.write(folder)
    conversations = [[*module.media(), "Well?"], "A short one", "a longer one " * 9]

    def answers(*degrees):
        with divided(folder, *degrees) as engine:
            engine._core.scheduler.step_tokens = 50
            requests = [chat_request(engine, asked, **OBSERVED) for asked in conversations]
            return run_together(engine, requests)[0]

    return SimpleNamespace(name=request.param, answers=answers, plain=answers())


@pytest.mark.parametrize(("ranks", "stages"), [(2, 1), (1, 2), (2, 2)])
def test_every_family_equals_its_plain_run(forked, family, ranks, stages):
    if family.name == "gemma4" and stages > 1:
        with pytest.raises(InlaidError, match="pipeline_parallel must be 1"):
            family.answers(ranks, stages)
        return
    for reply, plain in zip(family.answers(ranks, stages), family.plain, strict=True):
        assert reply.token_ids == plain.token_ids
        assert largest_gap(table(reply), table(plain)) <= (1e-4 if ranks > 1 else 0)


def test_whisper(forked, whisper):
    clip = Audio(babble(2), sample_rate=16_000)
    once = TranscriptionParams(temperature=1)  # From 0, babble is read again at each temperature.
    with divided(whisper.folder) as plain, divided(whisper.folder, 3, 2) as engine:
        heard, expected = (transcribe(e._service, clip, once) for e in (engine, plain))
    assert heard.text == expected.text != ""


def test_a_text_encoder(forked, tmp_path):
    bert.write(tmp_path, "mpnet")
    texts = ["a", "the cat sat on the mat"]
    with divided(tmp_path) as plain, divided(tmp_path, 2, 2) as engine:
        assert abs(engine.embed(texts) - plain.embed(texts)).max() < 1e-5


def test_the_talker(forked, ming):
    with divided(ming.folder) as plain, divided(ming.folder, 2, 2) as engine:
        assert engine.speak("Hello.", seed=3).codes == plain.speak("Hello.", seed=3).codes


def test_each_process_plans_for_its_share(tmp_path):
    tiny.text_model(tmp_path, num_hidden_layers=8, intermediate_size=2000)
    whole = EngineConfig(tmp_path, "fp32", "cpu").plan
    plan = EngineConfig(tmp_path, "fp32", "cpu", tensor_parallel=2, pipeline_parallel=2).plan
    assert (whole.pages, whole.kv_cache) == (plan.pages, 4 * plan.kv_cache)
    assert 3.8 < whole.weights / plan.weights < 4


def test_a_killed_rank_fails_requests_and_leaves_nobody(llama):
    with divided(llama.folder, 2, 2) as engine:
        others = workers(engine)
        for process in others:
            assert {c.laddr.ip for c in process.net_connections()} == {"127.0.0.1"}
        stream = engine.stream("hi", max_tokens=900, ignore_eos=True)
        next(stream)
        others[1].kill()
        with pytest.raises(InlaidError, match="process 2 ended on signal 9"):
            list(stream)
        with pytest.raises(InlaidError, match="process 2 ended on signal 9"):
            engine.chat("hi")
        until(lambda: all(map(has_ended, others)), seconds=10)


@pytest.mark.parametrize("victim", ["driver", "worker"])
def test_a_server_that_loses_a_process(llama, tmp_path, victim):
    with serving(tmp_path, llama.folder, "--device=cpu", "--pipeline-parallel=2") as server:
        assert server.call(CHAT, asking("hi")).status == 200
        (worker,) = psutil.Process(server.process.pid).children()
        (server.process if victim == "driver" else worker).kill()
        until(lambda: has_ended(worker), seconds=10)
        if victim == "worker":
            until(lambda: server.call("/health").status == 503, seconds=10)
            assert "process 1 ended" in server.call(CHAT, asking("hi")).json["error"]["message"]


def test_a_torchrun_job_is_joined(llama, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    job = "-m torch.distributed.run --nproc-per-node=2 --rdzv-backend=c10d --local-addr=127.0.0.1"
    ask = "-m inlaid ask hi --json --max-tokens=8 --precision=fp32 --device=cpu --tensor-parallel=2"
    command = [sys.executable, *job.split(), "--rdzv-endpoint=127.0.0.1:0", *ask.split()]
    ran = subprocess.run([*command, "--model", llama.folder], capture_output=True, timeout=120)
    assert ran.returncode == 0, ran.stderr
    with divided(llama.folder) as engine:
        assert json.loads(ran.stdout)["text"] == engine.chat("hi", max_tokens=8).text


@pytest.mark.parametrize(
    ("degrees", "cause"),
    [
        ((3, 1), "tensor_parallel=3 does not divide .* these do: 1, 2$"),
        ((1, 3), "pipeline_parallel=3 does not divide .* 1 to 2 do$"),
        ((0, 1), "whole number from 1"),
    ],
)
def test_a_degree_that_does_not_divide_is_refused(llama, degrees, cause):
    with pytest.raises(InputError, match=cause):
        divided(llama.folder, *degrees)


def test_a_checkpoint_that_cannot_load_leaves_nobody(llama_copy):
    tiny.write_json(llama_copy / "config.json", intermediate_size=140)
    before = psutil.Process().children()
    with pytest.raises(InlaidError, match="misshapen"):
        divided(llama_copy, 2)
    assert psutil.Process().children() == before
