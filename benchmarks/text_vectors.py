"""Paragraphs a second, and agreement, beside sentence-transformers on each of its back ends.

    python -m benchmarks.text_vectors *.md --python PEERS/bin/python --exported FOLDER

The paragraphs are those of the files. `--python` has sentence-transformers, with its extras `onnx`
and `openvino` if `--exported` is given; the int8 models are written there at the first run. A peer
takes the best of its batch sizes. A reranker scores the paragraphs for the start of some of them.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
import warnings
from itertools import combinations
from pathlib import Path

import numpy as np

from inlaid import Engine
from inlaid.models import defaults

PEER = """
import json, os, sys, time
import sentence_transformers as st, torch
name, backend, folder, threads, reranks = json.loads(sys.argv[1])
texts, queries = json.loads(input())
torch.set_num_threads(threads)
if reranks:
    model = st.CrossEncoder(name)
    pairs = [(query, text) for query in queries for text in texts]
    run = lambda size: model.predict(pairs, batch_size=size)
else:
    if backend == "onnx":
        import onnxruntime
        from optimum.onnxruntime import AutoQuantizationConfig
        file = "onnx/model_int8.onnx"
        if not os.path.exists(f"{folder}/{file}"):
            (model := st.SentenceTransformer(name, backend=backend)).save(folder)
            vnni = torch.backends.cpu.get_cpu_capability() == "AVX512"
            kind = AutoQuantizationConfig.avx512_vnni if vnni else AutoQuantizationConfig.avx2
            config = kind(is_static=False)
            st.export_dynamic_quantized_onnx_model(model, config, folder, file_suffix="int8")
        (session := onnxruntime.SessionOptions()).intra_op_num_threads = threads
        options = {"file_name": file, "session_options": session}
    if backend == "openvino":
        import nncf, openvino
        file = "openvino/openvino_model_int8.xml"
        if not os.path.exists(f"{folder}/{file}"):
            (model := st.SentenceTransformer(name, backend=backend)).save(folder)
            graph = model[0].auto_model.model
            given = [model.tokenizer(t, truncation=True, return_tensors="np") for t in texts[:64]]
            names = [port.any_name for port in graph.inputs]
            data = nncf.Dataset([{name: own[name] for name in names} for own in given])
            graph = nncf.quantize(graph, data, model_type=nncf.ModelType.TRANSFORMER)
            openvino.save_model(graph, f"{folder}/{file}")
        options = {"file_name": file, "ov_config": {"INFERENCE_NUM_THREADS": threads}}
    if backend == "torch":
        model = st.SentenceTransformer(name)
    else:
        model = st.SentenceTransformer(folder, backend=backend, model_kwargs=options)
    run = lambda size: model.encode(texts, batch_size=size, normalize_embeddings=True)
for line in sys.stdin:
    start, values = time.perf_counter(), run(int(line))
    print("=", json.dumps([time.perf_counter() - start, values.tolist()]), flush=True)
"""
BATCH_SIZES = (1, 8, 32)


class Peer:
    def __init__(self, python, settings, given):
        command, pipe = [python, "-c", PEER, json.dumps(settings)], subprocess.PIPE
        self.process = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True)
        print(json.dumps(given), file=self.process.stdin, flush=True)

    def run(self, size):
        print(size, file=self.process.stdin, flush=True)
        seconds, values = json.loads(next(a for a in self.process.stdout if a[:2] == "= ")[2:])
        return seconds, np.array(values)


def agreement(ours, reference, queries):
    if ours.ndim == 2:
        cosines = (ours * reference).sum(1)
        return f"cosine {cosines.mean():.5f} on average, and {cosines.min():.5f} at least"
    rows = zip(ours.reshape(queries, -1), reference.reshape(queries, -1), strict=True)
    pairs = [
        (own[a] > own[b]) == (theirs[a] > theirs[b])
        for own, theirs in rows
        for a, b in combinations(range(len(own)), 2)
        if abs(theirs[a] - theirs[b]) > 0.2
    ]
    gap = abs(ours - reference).max()
    return f"{pairs.count(False)} of {len(pairs):,} pairs 0.2 apart swapped; gap {gap:.3f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--model", default=defaults.TEXT_MODEL)
    parser.add_argument("--python", default=sys.executable)
    parser.add_argument("--exported", metavar="FOLDER")
    parser.add_argument("--paragraphs", type=int, default=256)
    parser.add_argument("--words", type=int, help="cut the paragraphs to up to so many")
    parser.add_argument("--rounds", type=int, default=3, help="0 measures only agreement")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    texts = [part for file in args.files for part in file.read_text("utf-8").split("\n\n")]
    texts = [text for text in texts if len(text.split()) >= 20][: args.paragraphs]
    if args.words:
        texts = [" ".join(text.split()[: 1 + n % args.words]) for n, text in enumerate(texts)]
    queries = [" ".join(text.split()[:8]) for text in texts[:: len(texts) // 4][:4]]

    with Engine(args.model, device="cpu") as engine:
        reranks = "rerank" in engine._service.config.abilities

        def ours():
            start = time.perf_counter()
            rows = [engine.rerank(q, texts) for q in queries] if reranks else [engine.embed(texts)]
            return time.perf_counter() - start, np.concatenate(rows)

        (_, values), reference = ours(), None
        for backend in ["torch", *["onnx", "openvino"] * bool(args.exported)]:
            settings = args.model, backend, args.exported, os.cpu_count(), reranks
            peer = Peer(args.python, settings, [texts, queries])
            _, theirs = peer.run(8)
            name, own = ("Inlaid", values) if reference is None else (f"{backend} int8", theirs)
            reference = theirs if reference is None else reference
            print(f"{name}: {agreement(own, reference, len(queries))}", flush=True)
            if args.rounds:
                size = min(BATCH_SIZES, key=lambda size: peer.run(size)[0])
                rounds = [(ours()[0], peer.run(size)[0]) for _ in range(args.rounds)]
                rates = [
                    len(values) / statistics.median(side) for side in zip(*rounds, strict=True)
                ]
                ratio = statistics.median(b / a for a, b in rounds)
                print(
                    f"Inlaid {rates[0]:.1f} a second, {backend} {rates[1]:.1f} "
                    f"in batches of {size}: {ratio:.2f} times"
                )
            peer.process.communicate()


if __name__ == "__main__":
    main()
