"""Adapters, beside PEFT."""

import copy
import json
import warnings
from importlib import import_module
from types import SimpleNamespace

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from inlaid import Engine
from inlaid.errors import CheckpointError, InputError
from inlaid.prompt import Tools
from inlaid.tasks.chat import prepare_chat, prepare_completion
from inlaid.tasks.generation import Request
from tests import families, tiny
from tests.compare import OBSERVED, largest_gap, reference_table, table
from tests.driving import run_together
from tests.server.running import CHAT, asking, serving

PROMPT = tiny.token_ids(70)
DECODER = r"(model|.*language_model|.*text_model)\.layers\..*(self_attn|mlp)\.[a-z]+_proj"


def adapt(model, folder, targets, seed=0, train=lambda model: None, **settings):
    """Saves an adapter, and returns PEFT's model with it."""
    torch.manual_seed(seed)
    config = peft.LoraConfig(
        target_modules=targets,
        **{"r": 3, "lora_alpha": 5, "init_lora_weights": False} | settings,
    )
    with warnings.catch_warnings(action="ignore"):  # Of tied weights.
        adapted = peft.get_peft_model(copy.deepcopy(model), config).eval()
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):  # Of the copies that it adds.
        train(adapted)
        adapted.save_pretrained(folder)
    return adapted


@pytest.fixture(scope="module")
def pair(llama, tmp_path_factory):
    folders = {name: tmp_path_factory.mktemp(name) for name in "ab"}
    unusual = {"use_rslora": True, "rank_pattern": {"v_proj": 7}, "alpha_pattern": {"up_proj": 2}}
    references = {
        None: llama.reference,
        "a": adapt(llama.reference, folders["a"], DECODER),
        "b": adapt(llama.reference, folders["b"], ["q_proj", "v_proj", "up_proj"], 1, **unusual),
    }
    return SimpleNamespace(folders=folders, references=references)


def gap(reference, reply):
    return largest_gap(table(reply), reference_table(reference, reply, PROMPT))


@pytest.mark.parametrize("name", ["a", "b"])
def test_merged(llama, pair, name):
    with Engine(llama.folder, precision="fp32", device="cpu", lora=pair.folders[name]) as engine:
        reply = engine.generate(PROMPT, **OBSERVED)
    assert gap(pair.references[name], reply) < 2e-4 < 0.1 < gap(llama.reference, reply)


def together(engine, names):
    jobs = [prepare_completion(engine._service, PROMPT, (), None, OBSERVED, name) for name in names]
    return run_together(engine, list(map(Request, jobs)))[0]


@pytest.mark.parametrize("ranks", [1, 2])
def test_side_by_side_in_one_batch_and_then_from_the_cache(llama, pair, backend, ranks):
    options = {"precision": "fp32", "device": "cpu", "tensor_parallel": ranks}
    with Engine(llama.folder, lora=pair.folders, **options) as engine:
        run, sizes = engine._core._runner.run, []
        engine._core._runner.run = lambda chunks: sizes.append(len(chunks)) or run(chunks)
        for names, cached in (["a", None, "b"], 0), ([None, "b", "a"], 64):
            for name, reply in zip(names, together(engine, names), strict=True):
                assert gap(pair.references[name], reply) < 2e-4
                assert reply.cached_tokens == cached
    assert set(sizes) == {3}


def test_an_adapter_changes_no_bit_of_its_neighbours_answers(llama, pair):
    with Engine(llama.folder, device="cpu") as engine:
        plain = engine.generate(PROMPT, **OBSERVED)
    with Engine(llama.folder, device="cpu", lora=pair.folders) as engine:
        alone = engine.generate(PROMPT, adapter="b", **OBSERVED)
    with Engine(llama.folder, device="cpu", lora=pair.folders) as engine:
        mixed = together(engine, [None, "a", "b"])
    assert (mixed[0].logprobs, mixed[2].logprobs) == (plain.logprobs, alone.logprobs)


@pytest.mark.parametrize("name", families.NAMES)
def test_all_linear_in_every_family_both_ways_equals_pefts_own_merge(tmp_path, name):
    family, (base, adapter, whole) = (
        import_module(f"tests.families.{name}"),
        [tmp_path / part for part in ("base", "adapter", "whole")],
    )
    adapted = adapt(family.write(base), adapter, "all-linear")
    family.write(whole)
    adapted.merge_and_unload().save_pretrained(whole)

    def scores(folder, lora=None, names=(None,)):
        with Engine(folder, precision="fp32", device="cpu", lora=lora) as engine:
            asked = [*family.media(), "Well?"]
            jobs = [
                prepare_chat(engine._service, asked, Tools(), None, OBSERVED, name)
                for name in names
            ]
            return [table(reply) for reply in run_together(engine, list(map(Request, jobs)))[0]]

    (plain,), (expected,), (merged,) = scores(base), scores(whole), scores(base, adapter)
    without, beside = scores(base, {"a": adapter}, [None, "a"])
    assert largest_gap(plain, expected) > 0.1
    assert largest_gap(merged, expected) < 2e-4
    assert largest_gap(beside, expected) < 2e-4
    assert largest_gap(without, plain) == 0


def test_faults_are_named(llama, pair, tmp_path):
    with (
        Engine(llama.folder, lora=pair.folders) as engine,
        pytest.raises(InputError, match="no adapter 'c'; there are: a, b"),
    ):
        engine.chat("hi", adapter="c")
    with pytest.raises(InputError, match="lora must be a path, or"):
        Engine(llama.folder, lora=[pair.folders["a"]])
    with pytest.raises(CheckpointError, match="has no adapter_"):
        Engine(llama.folder, lora=tmp_path)

    adapt(llama.reference, tmp_path, ["q_proj"])
    factors = load_file(path := tmp_path / "adapter_model.safetensors")
    save_file({name: x * torch.inf for name, x in factors.items()}, path)
    with pytest.raises(CheckpointError, match="is not finite"):
        Engine(llama.folder, lora={"a": tmp_path})
    adapt(llama.reference, tmp_path, ["q_proj"], use_dora=True)
    with pytest.raises(CheckpointError, match="use_dora is not supported"):
        Engine(llama.folder, lora=tmp_path)


def test_the_command_line_and_the_server_choose_by_name(llama, pair, inlaid, tmp_path):
    with Engine(llama.folder, lora=pair.folders) as engine:
        texts = {n: engine.chat("hi", adapter=n, max_tokens=12).text for n in (None, "a", "b")}
    assert len(set(texts.values())) == 3

    flags = [f"--lora={name}={folder}" for name, folder in pair.folders.items()]
    asked = "hi", "--json", "--max-tokens=12", "--adapter=b"
    assert json.loads(inlaid("ask", *asked, *flags, model=llama.folder)[1])["text"] == texts["b"]
    assert "need a name each" in inlaid("ask", "hi", "--lora=x", "--lora=y")[2]

    with serving(tmp_path, llama.folder, *flags) as server:
        assert [model["id"] for model in server.call("/v1/models").json["data"]][1:] == ["a", "b"]
        for name, text in texts.items():
            answer = server.call(CHAT, asking("hi", model=name, max_tokens=12)).json
            assert answer["choices"][0]["message"]["content"] == text
