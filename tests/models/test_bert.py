"""Text encoders and cross-encoders, beside transformers."""

import asyncio

import numpy as np
import pytest
import torch
import transformers
from fastapi.testclient import TestClient
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.numpy import save_file

from inlaid import AsyncEngine, Engine, InlaidError
from inlaid.models import defaults
from inlaid.server.app import create_app
from inlaid.server.settings import Settings
from tests import tiny
from tests.families import bert

TEXTS = ["a", "the cat sat", "Why not? " * 17 + "So."]
LONG = "over the hill, " * 5000


def unit(rows):
    return rows / np.linalg.norm(rows, axis=-1, keepdims=True)


def exact(folder, **options):
    return Engine(folder, precision="fp32", device="cpu", **options)


@pytest.mark.parametrize("kind", ["bert", "xlm-roberta", "mpnet"])
def test_vectors_are_the_references(tmp_path, backend, kind):
    reference = bert.write(tmp_path, kind)
    with exact(tmp_path) as engine, pytest.warns(match="input 3: is longer than the model's 200"):
        vectors = engine.embed([*TEXTS, LONG])
    expected = [reference(text).mean(0) for text in [*TEXTS, LONG]]
    assert_allclose(vectors, unit(np.array(expected)), atol=1e-5)


@pytest.mark.parametrize(
    ("settings", "pool"),
    [
        ({"pooling_mode_cls_token": True, "pooling_mode_max_tokens": False}, lambda rows: rows[0]),
        ({"pooling_mode": "max"}, lambda rows: rows.max(0)),
        ({"pooling_mode": "lasttoken"}, lambda rows: rows[-1]),
        ({"pooling_mode": "mean", "include_prompt": False}, lambda rows: rows[3:].mean(0)),
    ],
)
def test_pooling_prompts_and_a_dense_stage(tmp_path, settings, pool):
    reference, random = bert.write(tmp_path), np.random.default_rng(0)
    bert.add_stages(tmp_path, "Dense", "Normalize", **settings)
    weight, bias = random.normal(size=(2, 50, bert.WIDTH)).astype(np.float32) / 6
    tensors = {"linear.weight": weight, "linear.bias": bias[:, 0].copy()}
    save_file(tensors, tmp_path / "2_Dense/model.safetensors")
    tiny.write_json(
        tmp_path / "config_sentence_transformers.json",
        prompts={"query": "q:", "passage": "p:", "other": "o:"},
        default_prompt_name="other",
    )
    calls = {"q:": {"role": "query"}, "p:": {"role": "document"}, "o:": {}}
    with exact(tmp_path) as engine:
        for prefix, options in calls.items():
            expected = [np.tanh(weight @ pool(reference(prefix + t)) + bias[:, 0]) for t in TEXTS]
            assert_allclose(engine.embed(TEXTS, **options), unit(np.array(expected)), atol=1e-5)
        assert_array_equal(engine.embed(TEXTS, task="query"), engine.embed(TEXTS, role="query"))
        with pytest.raises(InlaidError, match="it has: query, passage, other"):
            engine.embed(TEXTS, task="none")


def test_a_vector_does_not_depend_on_its_batch(text_encoder):
    with Engine(text_encoder.folder, device="cpu") as engine:
        alone = [engine.embed([text])[0] for text in TEXTS]
        assert_array_equal(engine.embed(TEXTS * 9), alone * 9)
        assert engine._service.tokenizer.encode_cut(["[SEP]"], 9)[0].ids.count(tiny.END) == 1


@pytest.mark.parametrize("kind", ["bert", "xlm-roberta"])
def test_scores_are_the_references(tmp_path, kind):
    reference = bert.write(tmp_path, kind, reranks=True)
    pairs = [
        (query, [*TEXTS, LONG]) for query in ("who", "which " * 20 + "one", "what " * 50 + "?")
    ]
    with exact(tmp_path) as engine:
        for query, documents in pairs:
            with pytest.warns(match="with the query: is longer"):
                scores = engine.rerank(query, documents)
            logits = np.concatenate([reference(query, text) for text in documents])
            assert_allclose(scores, 1 / (1 + np.exp(-logits)), atol=1e-5)
        assert engine.rerank("who", []).shape == (0,)
        with pytest.raises(InlaidError, match="list of documents"):
            engine.rerank("who", "one document")
        with pytest.raises(InlaidError, match="can only: rerank"):
            engine.embed(["a"])


def test_logits_in_python_and_chances_over_http(tmp_path):
    reference = bert.write_reranker(tmp_path)
    identity = {"activation_fn": "torch.nn.modules.linear.Identity"}
    tiny.write_json(tmp_path / "config.json", sentence_transformers=identity)
    logits = np.concatenate([reference("who", text) for text in TEXTS])

    async def awaited():
        async with AsyncEngine(tmp_path, precision="fp32", device="cpu") as engine:
            return await engine.rerank("who", TEXTS)

    assert_allclose(asyncio.run(awaited()), logits, atol=1e-5)
    settings = Settings([str(tmp_path)], engine_options={"device": "cpu", "precision": "fp32"})
    body = {"query": "who", "documents": [TEXTS[0], {"text": TEXTS[1]}, TEXTS[2]], "top_n": 2}
    best = [*np.argsort(-logits)[:2]]
    with TestClient(create_app(settings), base_url="http://localhost") as client:
        for route in ("/rerank", "/v1/rerank", "/v2/rerank"):
            results = client.post(route, json=body).json()["results"]
            assert [entry["index"] for entry in results] == best
            assert [entry["document"]["text"] for entry in results] == [TEXTS[i] for i in best]
            chances = [entry["relevance_score"] for entry in results]
            assert_allclose(chances, 1 / (1 + np.exp(-logits[best])), atol=1e-5)
        cut = client.post(
            route, json=body | {"documents": [LONG], "return_documents": False}
        ).json()
        assert (cut["usage"]["total_tokens"], len(cut["warnings"])) == (bert.LENGTH, 1)
        assert "document" not in cut["results"][0]


def test_what_is_not_supported_is_named(tmp_path):
    bert.write_reranker(tmp_path)
    tiny.write_json(tmp_path / "config.json", id2label={"0": "bad", "1": "good"})
    with pytest.raises(InlaidError, match="2 classes"):
        Engine(tmp_path)
    bert.write(tmp_path)
    bert.add_stages(tmp_path, pooling_mode="weightedmean")
    with pytest.raises(InlaidError, match="weightedmean"):
        Engine(tmp_path)


@pytest.mark.real_weights
def test_the_published_encoder():
    texts = ["How do I reset my password?", "The terrace opened in March, and it is busy. " * 9]
    tokenizer = transformers.AutoTokenizer.from_pretrained(defaults.TEXT_MODEL)
    model = transformers.AutoModel.from_pretrained(defaults.TEXT_MODEL)
    with torch.no_grad():
        rows = [model(**tokenizer(text, return_tensors="pt"))[0][0].mean(0) for text in texts]
    with Engine(defaults.TEXT_MODEL) as engine:
        assert ((engine.embed(texts) * unit(torch.stack(rows).numpy())).sum(1) > 0.999).all()
