"""The shared Hub cache, with the real client against a Hub that is a function in this process."""

import hashlib
import os
import socket
import subprocess
import sys
from contextvars import copy_context
from functools import partial
from types import SimpleNamespace

import httpx2
import huggingface_hub as hub
import pytest
from huggingface_hub.utils import _http

from inlaid import progress
from inlaid.errors import CheckpointError
from inlaid.weights import Checkpoint, hub_cache
from inlaid.weights.lora import Lora

NAME, OLD, NEW = "owner/model", "a" * 40, "b" * 40
FILES = ("config.json", "model.safetensors", "adapter_config.json", "adapter_model.safetensors")


def content(commit):
    return f'{{"commit": "{commit}"}}'.encode()


@pytest.fixture
def remote(tmp_path, monkeypatch):
    """`commits` are its history, oldest first. With none, it is out of reach."""
    remote = SimpleNamespace(commits=[OLD], requests=0, error_code="RevisionNotFound")
    remote.ref = tmp_path / "models--owner--model/refs/main"

    def answer(request):
        remote.requests += 1
        if not remote.commits:
            raise httpx2.ConnectError("no network")
        path = request.url.path.removeprefix("/api/models").removeprefix(f"/{NAME}")
        kind, revision, *_ = [*path.split("/")[1:3], "main", "main"]
        commit = remote.commits[-1] if revision == "main" else revision
        if commit not in remote.commits:
            return httpx2.Response(404, headers={"X-Error-Code": remote.error_code})
        body = content(commit)
        etags = {file: hashlib.sha1(body + file.encode()).hexdigest() for file in FILES}
        if kind == "tree":
            listing = [
                {"type": "file", "path": f, "size": len(body), "oid": etags[f]} for f in FILES
            ]
            return httpx2.Response(200, json=listing)
        if kind == "resolve":
            etag = etags[path.split("/", 3)[3]]
            return httpx2.Response(
                200, content=body, headers={"X-Repo-Commit": commit, "ETag": etag}
            )
        return httpx2.Response(200, json={"id": NAME, "sha": commit})

    def looked_up(host, *_, **__):
        pytest.fail(f"a request for {host} went past the mock")

    # The library makes a new client after a failed connection, so its factory is replaced.
    factory = partial(httpx2.Client, transport=httpx2.MockTransport(answer))
    monkeypatch.setattr(_http, "_GLOBAL_CLIENT_FACTORY", factory)
    monkeypatch.setattr(_http, "_GLOBAL_CLIENT", None)
    monkeypatch.setattr(socket, "getaddrinfo", looked_up)
    monkeypatch.setattr(hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(hub.constants, "HF_HUB_OFFLINE", False)
    return remote


def model_commit():
    checkpoint = Checkpoint(NAME)
    assert checkpoint.weight_files()[0].read_bytes() == content(checkpoint.config["commit"])
    return checkpoint.config["commit"]


def adapter_commit():
    return Lora.open(NAME)._require("adapter_model.safetensors").parent.name


@pytest.mark.parametrize(
    ("cached", "opened"),
    [
        (FILES, model_commit),
        (["config.json"], model_commit),
        (["model.safetensors"], model_commit),
        (["adapter_config.json"], adapter_commit),
        (["config.json"], adapter_commit),
    ],
)
def test_what_another_program_cached_stays_at_its_commit(remote, cached, opened):
    for file in cached:
        hub.hf_hub_download(NAME, file)
    remote.commits.append(NEW)
    assert (opened(), remote.ref.read_text()) == (OLD, OLD)
    remote.commits, remote.requests = [], 0
    assert (opened(), remote.requests) == (OLD, 0)


def test_a_first_download_is_reused_offline_until_another_program_updates_it(remote):
    assert (model_commit(), remote.ref.read_text()) == (OLD, OLD)
    remote.commits = []
    assert model_commit() == OLD
    remote.commits = [OLD, NEW]
    hub.hf_hub_download(NAME, "config.json")
    assert model_commit() == NEW


def test_the_cache_is_read_as_the_client_reads_it(remote):
    """If this fails, the client has changed its format, and every start has become slower."""
    assert hub_cache.cached_snapshot(NAME) is None
    folder = hub.snapshot_download(NAME, allow_patterns="config.json")
    snapshot = hub_cache.cached_snapshot(NAME)
    assert str(snapshot) == folder
    assert hub_cache.cached_listing(snapshot) == set(FILES)
    assert hub_cache.cached_snapshot(NAME.replace("/", "--")) is None


def test_a_cached_model_opens_without_importing_the_client_or_torch(remote, tmp_path):
    model_commit()
    program = f"""import sys, inlaid.weights
inlaid.weights.Checkpoint({NAME!r}).weight_files()
print(*{{"httpx2", "huggingface_hub.file_download", "torch"}} & sys.modules.keys())"""
    env = os.environ | {"HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    assert subprocess.check_output([sys.executable, "-c", program], env=env).strip() == b""


def test_a_list_of_files_in_another_format_is_left_to_the_client(remote, monkeypatch):
    Checkpoint(NAME)
    monkeypatch.setattr("inlaid.weights.hub.cached_listing", lambda snapshot: None)
    remote.requests = 0
    assert (Checkpoint(NAME).has("model.safetensors"), remote.requests) == (True, 0)


def test_a_cache_without_a_list_of_files_opens_offline(remote):
    for file in FILES:
        hub.hf_hub_download(NAME, file)
    remote.commits, remote.requests = [], 0
    assert (model_commit(), remote.requests) == (OLD, 1)  # With no retries to wait for.


def test_a_commit_that_the_hub_has_dropped_is_used_if_it_is_cached(remote):
    for file in FILES:
        hub.hf_hub_download(NAME, file)
    remote.commits = [NEW]
    assert (model_commit(), remote.ref.read_text()) == (OLD, OLD)


@pytest.mark.parametrize("code", ["RevisionNotFound", ""], ids=["the Hub", "a mirror"])
@pytest.mark.parametrize("cached", ["config.json", "adapter_config.json"])
def test_otherwise_the_newest_is_used_and_the_ref_stays(remote, cached, code):
    hub.hf_hub_download(NAME, cached)
    remote.commits, remote.error_code = [NEW], code
    with pytest.warns(UserWarning, match=f"does not serve the cached revision.*hf download {NAME}"):
        assert (model_commit(), remote.ref.read_text()) == (NEW, OLD)


@pytest.mark.parametrize("cached", [[], ["model.safetensors"]])
def test_with_no_config_cached_and_no_network_the_cause_is_named(remote, cached):
    for file in cached:
        hub.hf_hub_download(NAME, file)
    remote.commits = []
    with pytest.raises(CheckpointError, match="check the name and network"):
        Checkpoint(NAME)


def test_all_that_may_be_read_is_fetched_ahead_with_progress(remote, monkeypatch):
    unread = "onnx/model.onnx", "pytorch_model.bin", "README.md", "other.safetensors"
    read = "config.json", "model.safetensors", "tokenizer.json", "2_Dense/model.safetensors"
    monkeypatch.setitem(globals(), "FILES", read + unread)
    reports, size = [], len(content(OLD))

    def pull():
        progress.callback.set(lambda *report: reports.append(report))
        return Checkpoint(NAME).fetch_all()

    assert copy_context().run(pull) == len(read) * size
    assert ("Downloading tokenizer.json", size, size) in reports
    folder = hub_cache.cached_snapshot(NAME)
    assert {name for name in FILES if (folder / name).exists()} == set(read)
