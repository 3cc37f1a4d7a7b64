"""The weight cache gives what packing gives, whatever has happened to its inputs or its files."""

import errno
import gc
import os
import shutil
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

import inlaid
from inlaid import Engine, cancellation, progress
from inlaid.config import EngineConfig, weight_cache
from inlaid.errors import InputError
from inlaid.models.llama import Llama
from inlaid.ops import instruction_sets
from inlaid.scheduling import machine
from inlaid.weights.cache import CacheFolder, code, file
from inlaid.weights.tensors import TensorFiles, read_header
from tests import families, tiny
from tests.models.test_outside_family import folder as outside  # noqa: F401
from tests.weights.test_lora import DECODER, adapt
from tests.weights.test_quantized import FORMATS, plain, twins  # noqa: F401

pytestmark = pytest.mark.skipif(not instruction_sets(), reason="only the kernels' weights are kept")
posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX's files")
linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
SEEN = {"max_tokens": 3, "ignore_eos": True, "top_logprobs": 20}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """`reads` counts the tensors that were read from a checkpoint."""
    cache = SimpleNamespace(path=tmp_path / "cache", reads=0)
    cache.entries = lambda: sorted(cache.path.glob("*"))
    monkeypatch.setenv("INLAID_WEIGHT_CACHE", str(cache.path))
    monkeypatch.delenv("INLAID_WEIGHT_CACHE_SIZE", raising=False)
    monkeypatch.setattr(weight_cache, "MIN_BYTES", 0)
    monkeypatch.setattr(file, "BLOCK", 1 << 14)  # So that a tiny model has many.
    read = TensorFiles.read

    def counted(*arguments):
        cache.reads += 1
        return read(*arguments)

    monkeypatch.setattr(TensorFiles, "read", counted)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "packed weights")
        yield cache


def generate(engine, **options):
    return engine.generate(tiny.token_ids(9), **SEEN, **options).logprobs


def answer(folder, ask=generate, **options):
    with Engine(folder, device="cpu", **options) as engine:
        return ask(engine)


def uncached(folder, ask=generate, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("INLAID_WEIGHT_CACHE", "off")
        return answer(folder, ask, **options)


def is_hit(cache, folder, **options):
    before = cache.reads
    EngineConfig(folder, device="cpu", **options).load()
    return cache.reads == before


def check_both_starts(cache, folder, ask=generate, **options):
    expected = uncached(folder, ask, **options)
    assert answer(folder, ask, **options) == expected
    before = cache.reads
    assert answer(folder, ask, **options) == expected
    assert cache.reads == before
    return expected


def edit_in_place(path, name):
    """Changes the signs of some values, and keeps the file's size and time of modification."""
    stat, tensor = path.stat(), next(x for x in read_header(path) if name in x.name)
    changed = (-tensor.read()).tobytes()
    with path.open("r+b") as stored:
        stored.seek(tensor.offset)
        stored.write(changed)
    if sys.platform != "win32":  # There, nothing else tells of a write.
        os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))


# The same weights.


@pytest.mark.parametrize("precision", ["int4", "int8", "bf16", "fp32"])
def test_each_precision_on_each_instruction_set(cache, llama, monkeypatch, precision):
    for isa in instruction_sets():
        monkeypatch.setenv("INLAID_ISA", isa)
        check_both_starts(cache, llama.folder, precision=precision)
    assert len(cache.entries()) == len(instruction_sets())


@pytest.mark.parametrize("name", families.NAMES)
def test_each_family_that_chats(cache, tmp_path, name):
    family = import_module(f"tests.families.{name}")
    family.write(folder := tmp_path / name)

    def ask(engine):
        return [engine.chat([item, "hi"], **SEEN).logprobs for item in family.media() or ["Oh."]]

    check_both_starts(cache, folder, ask)


def test_a_model_of_encoders(cache, siglip):
    inputs = ["A cat.", inlaid.Image(tiny.picture(40, 30))]
    check_both_starts(cache, siglip.folder, lambda engine: engine.embed(inputs).tolist())


def test_a_model_on_torch_tensors(cache, ming):
    check_both_starts(cache, ming.folder, lambda engine: engine.speak("Hi.", seed=3).codes)


@pytest.mark.parametrize("name", ["gptq in activation order", "nf4", "fp8 by block"])
def test_a_quantized_checkpoint(cache, plain, tmp_path, name):  # noqa: F811
    quantized, _ = twins(plain, tmp_path, *FORMATS[name])
    expected = uncached(quantized)
    assert answer(quantized) == expected
    (entry,) = cache.entries()
    with entry.open("rb") as first:
        assert answer(quantized) == expected
        assert os.path.samestat(entry.stat(), os.fstat(first.fileno()))


def test_progress_ends_on_a_hit_too(llama):
    for _ in range(2):
        reports = []
        token = progress.callback.set(lambda *report, seen=reports: seen.append(report))
        EngineConfig(llama.folder, device="cpu").load()
        progress.callback.reset(token)
        shares = [done / total for _, done, total in reports]
        assert shares == sorted(shares)
        assert shares[-1] == 1


# No stale hit.


def test_a_checkpoint_edited_in_place(cache, llama_copy):
    before = answer(llama_copy)
    edit_in_place(llama_copy / "model.safetensors", "up_proj")
    assert check_both_starts(cache, llama_copy) != before
    assert len(cache.entries()) == 1


def test_a_config_that_scales_a_matrix(cache, tmp_path):
    import_module("tests.families.granite").write(folder := tmp_path / "granite")
    before = answer(folder)
    tiny.write_json(folder / "config.json", logits_scaling=0.3)
    assert check_both_starts(cache, folder) != before


def test_a_file_that_appears(cache, llama_copy):
    single = llama_copy / "model.safetensors"
    shard = single.rename(llama_copy / "shard.safetensors")
    shards = {tensor.name: shard.name for tensor in read_header(shard)}
    tiny.write_json(llama_copy / "model.safetensors.index.json", weight_map=shards)
    before = answer(llama_copy)
    edit_in_place(shutil.copy(shard, single), "up_proj")
    assert check_both_starts(cache, llama_copy) != before


@posix
def test_a_link_that_is_pointed_elsewhere(cache, llama, llama_copy, tmp_path):
    edit_in_place(llama_copy / "model.safetensors", "up_proj")
    (latest := tmp_path / "latest").symlink_to(llama.folder)
    waiting = EngineConfig(latest, device="cpu")
    latest.unlink()
    latest.symlink_to(llama_copy)
    waiting.load()
    assert not cache.entries()
    assert check_both_starts(cache, latest) != check_both_starts(cache, llama.folder)


@pytest.mark.parametrize("when", ["before", "while"])
def test_nothing_is_kept_of_files_that_changed_after_they_were_read(cache, llama_copy, when):
    def edit(*_):
        tiny.write_json(llama_copy / "config.json", rms_norm_eps=0.1)

    config = EngineConfig(llama_copy, device="cpu")
    if when == "before":
        edit()
    token = progress.callback.set(edit if when == "while" else progress.ignore)
    assert config.load().decoder.layers[0].qkv.packed
    progress.callback.reset(token)
    assert not cache.entries()


def test_adapters(cache, llama, tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    adapt(llama.reference, first, DECODER)
    adapt(llama.reference, second, DECODER, seed=1)

    def each():
        merged = [check_both_starts(cache, llama.folder, lora=x) for x in (None, first, second)]
        return merged + [
            check_both_starts(cache, llama.folder, lambda e: generate(e, adapter="a"), lora=named)
            for named in ({"a": first, "b": second}, {"b": first, "a": second})
        ]

    before = each()
    assert len(set(map(repr, before))) == 5
    edit_in_place(first / "adapter_model.safetensors", "lora_B")
    tiny.write_json(second / "adapter_config.json", lora_alpha=50)
    assert [old == new for old, new in zip(before, each(), strict=True)] == [True] + [False] * 4


def test_options_and_shares_have_entries_of_their_own(cache, smolvlm):
    variants = [
        {},
        {"precision": "bf16"},
        {"processor_options": {"do_image_splitting": False}},
        *(
            {name: 2, "process": n}
            for name in ("tensor_parallel", "pipeline_parallel")
            for n in (0, 1)
        ),
    ]
    assert not any(is_hit(cache, smolvlm.folder, **options) for options in variants)
    assert all(is_hit(cache, smolvlm.folder, **options) for options in variants)
    assert is_hit(cache, smolvlm.folder, threads=3, memory="1GiB", speculate=False)


@pytest.mark.parametrize("changed", ["models/family.py", "kernels"])
def test_changed_code(cache, llama, tmp_path, monkeypatch, changed):
    package = tmp_path / "package"
    (package / "models").mkdir(parents=True)
    monkeypatch.setattr(code, "PACKAGE", package)
    monkeypatch.setattr("inlaid.ops.cpu.KernelOps.kernels_file", package / "kernels")

    def restart():
        monkeypatch.setattr(inlaid, "_IMPORTED_NS", time.time_ns() + 3 * 10**9)

    for name in ("models/family.py", "kernels"):
        (package / name).write_text("1")
    restart()
    assert [is_hit(cache, llama.folder) for _ in range(2)] == [False, True]

    # This process may still run the old code, so it neither reads the entry nor writes one.
    monkeypatch.setattr(inlaid, "_IMPORTED_NS", time.time_ns())
    (package / changed).write_text("2")
    assert [is_hit(cache, llama.folder) for _ in range(2)] == [False, False]
    restart()
    assert [is_hit(cache, llama.folder) for _ in range(2)] == [False, True]
    assert len(cache.entries()) == 1


def test_a_build_that_asks_in_another_order(cache, llama, monkeypatch):
    expected, build = answer(llama.folder), Llama.build

    def reordered(self, weights):
        weights.tensor("model.norm.weight", tiny.TEXT["hidden_size"])
        return build(self, weights)

    monkeypatch.setattr(Llama, "build", reordered)
    assert answer(llama.folder) == expected


def test_an_outside_family_is_not_cached(cache, outside):  # noqa: F811
    assert EngineConfig(outside, device="cpu").load().encoders
    assert not cache.entries()


# Damage, and other processes.


def test_damage_anywhere_is_noticed_and_repaired(cache, llama):
    expected = answer(llama.folder)
    (entry,) = cache.entries()
    intact = entry.read_bytes()
    size, footer = len(intact), file.FOOTER.size

    def flipped(place):
        return intact[:place] + bytes([intact[place] ^ 1]) + intact[place + 1 :]

    places = [0, size // 2, size - footer - 1, *range(size - footer, size, 8)]
    cut = [intact[:length] for length in (0, 5, size // 2, size - 1)]
    unwritten = bytes(file.BLOCK) + intact[file.BLOCK :]
    for damaged in [*map(flipped, places), *cut, unwritten, intact[file.BLOCK :], intact + b"\0"]:
        entry.unlink()
        entry.write_bytes(damaged)
        assert answer(llama.folder) == expected
        assert entry.read_bytes() == intact


def test_engines_that_start_together_pack_once(cache, llama):
    expected, once, cache.reads = uncached(llama.folder), cache.reads, 0
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(answer, [llama.folder] * 3)) == [expected] * 3
    assert (cache.reads, len(cache.entries())) == (once, 1)


def test_a_writer_that_stalls_holds_nobody_up(cache, llama, monkeypatch):
    expected = answer(llama.folder)
    (entry,) = cache.entries()
    gc.collect()
    entry.unlink()
    monkeypatch.setattr("inlaid.weights.cache.EXTRA_SECONDS", 0.2)
    folder = CacheFolder(cache.path, 1 << 30)
    with folder.turn_to_write(entry.stem, 1), folder.writing(entry.stem, 100) as stalled:
        assert answer(llama.folder) == expected
        stalled.write(entry.read_bytes())
        gc.collect()
    assert is_hit(cache, llama.folder)


def test_an_interrupted_write_leaves_nothing(cache, llama):
    stop = threading.Event()
    token = progress.callback.set(lambda _, done, total: done > total / 2 and stop.set())
    with pytest.raises(cancellation.Cancelled), cancellation.stopped_by(stop):
        EngineConfig(llama.folder, device="cpu").load()
    progress.callback.reset(token)
    assert not cache.entries()


@posix
def test_deleting_it_while_in_use(cache, llama):
    expected = uncached(llama.folder)
    with Engine(llama.folder, device="cpu") as engine:
        shutil.rmtree(cache.path)
        assert generate(engine) == expected
    assert [is_hit(cache, llama.folder) for _ in range(2)] == [False, True]


@linux
def test_weights_lie_in_the_file_from_the_first_start(cache, llama):
    config = EngineConfig(llama.folder, device="cpu")
    decoder = config.load().decoder
    (entry,) = cache.entries()
    (line,) = (x for x in Path("/proc/self/maps").read_text().splitlines() if str(entry) in x)
    first, end = (int(address, 16) for address in line.split()[0].split("-"))
    matrix = decoder.layers[0].qkv
    for array in config.ops.export(matrix)[0], config.ops.download(decoder.embeddings):
        assert first <= array.ctypes.data < end
        assert array.ctypes.data % 64 == 0


# The folder.


@pytest.mark.parametrize("fault", ["no folder", "nearly full", "fills up", "too small"])
def test_a_disk_that_fails_costs_one_line(cache, llama, monkeypatch, fault):
    def fill_up(self, record):
        if "layers.1" in record.label:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    match fault:
        case "no folder":
            cache.path.touch()
        case "nearly full":
            monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10**9))
        case "fills up":
            monkeypatch.setattr(file.Writer, "add", fill_up)
        case "too small":
            monkeypatch.setenv("INLAID_WEIGHT_CACHE_SIZE", "1kB")
    with pytest.warns(UserWarning, match="packed weights are not kept in") as said:
        assert answer(llama.folder) == uncached(llama.folder)
    assert (len(said), cache.entries()) == (1, [])


@posix
def test_only_its_owner_reads_an_entry_and_only_the_owners_is_read(cache, llama, monkeypatch):
    umask = os.umask(0)
    answer(llama.folder)
    os.umask(umask)
    (entry,) = cache.entries()
    assert [path.stat().st_mode & 0o777 for path in (cache.path, entry)] == [0o700, 0o600]
    monkeypatch.setattr(os, "geteuid", lambda: entry.stat().st_uid + 1)
    with pytest.raises(PermissionError), CacheFolder(cache.path, 0).reading(entry.stem):
        pass


@posix
def test_the_least_recently_used_goes_first_unless_it_is_in_use(
    cache, llama, tmp_path, monkeypatch
):
    a, b, c, d = (shutil.copytree(llama.folder, tmp_path / name) for name in "abcd")
    in_use = EngineConfig(a, device="cpu").load()
    size = cache.entries()[0].stat().st_size
    monkeypatch.setenv("INLAID_WEIGHT_CACHE_SIZE", str(int(3.5 * size)))
    (other := cache.path / "notes.weights").write_bytes(bytes(size))
    (crashed := cache.path / f"{'0' * 32}-0.x1_y.partial").touch()
    for folder in b, c, b, d:
        is_hit(cache, folder)
        gc.collect()
        time.sleep(0.02)  # A tick of the file system's clock.
    assert (other.exists(), crashed.exists(), len(cache.entries())) == (True, False, 4)
    assert [is_hit(cache, folder) for folder in (a, b, d, c)] == [True, True, True, False]
    del in_use


@linux
def test_the_plan_counts_other_models_weights_as_taken(cache, llama, llama_copy, monkeypatch):
    def budget(folder):
        gc.collect()
        return EngineConfig(folder, device="cpu").plan.budget

    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=10**8))
    monkeypatch.setattr(machine, "MEMBERSHIP", cache.path / "no groups")
    free = budget(llama_copy)
    model = EngineConfig(llama.folder, device="cpu").load()
    size = cache.entries()[0].stat().st_size
    assert free - budget(llama_copy) == pytest.approx(0.85 * size, abs=1)
    assert budget(llama.folder) == free
    del model
    assert budget(llama_copy) == free


@pytest.mark.parametrize(
    ("name", "value"), [("INLAID_WEIGHT_CACHE", "Off"), ("INLAID_WEIGHT_CACHE_SIZE", "0")]
)
def test_turning_it_off(cache, llama, tmp_path, monkeypatch, name, value):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv(name, value)
    assert not is_hit(cache, llama.folder)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["INLAID_WEIGHT_CACHE", "INLAID_WEIGHT_CACHE_SIZE"])
def test_a_setting_that_makes_no_sense(llama, monkeypatch, name):
    monkeypatch.setenv(name, "no")
    with pytest.raises(InputError, match=f"^{name}='no' is"):
        EngineConfig(llama.folder, device="cpu")


@pytest.mark.parametrize(("kind", "kept"), [("ext4", 1), ("nfs4", 0), ("tmpfs", 0)])
def test_the_default_folder_has_to_be_on_a_local_disk(llama, tmp_path, monkeypatch, kind, kept):
    mounts = [(tmp_path.anchor, "xfs"), (tmp_path.resolve(), kind)]
    mounts = [SimpleNamespace(mountpoint=place, fstype=name) for place, name in mounts]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: mounts)
    monkeypatch.delenv("INLAID_WEIGHT_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    answer(llama.folder)
    assert len(list(tmp_path.glob("inlaid/weights/*"))) == kept
