"""Pages a minute with granite-docling, beside llama.cpp and transformers.

    python -m benchmarks.reading *.pdf --llama-server build/bin/llama-server \\
        --gguf model-q8_0.gguf mmproj-q8_0.gguf --transformers

Each contestant is loaded and warmed on a small picture, and then reads all the pages once. The
peers are given the pages already rendered, and check nothing. Inlaid's time includes rendering, its
checks and any second readings. Where `NAME.md` lies beside `NAME.pdf`, its words are looked for.
"""

import argparse
import base64
import io
import json
import os
import re
import shlex
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from difflib import SequenceMatcher
from pathlib import Path

import PIL.Image

from benchmarks.race import served
from inlaid import Document, Engine
from inlaid.documents import doctags, markdown
from inlaid.media.document.load import open_document
from inlaid.models.defaults import READ_MODEL
from inlaid.tasks.read import scans

MAX_TOKENS = 2048  # Of a peer's page, in case it loops.
SLOTS = 4
STRIP = PIL.Image.new("RGB", (1024, 64), "white")


@contextmanager
def inlaid(files, speculate):
    def read(_):
        documents = map(Document, files)
        return [scan.page.markdown for scan in scans(engine._service, documents)]

    with Engine(READ_MODEL, speculate=speculate) as engine:
        engine.chat([Document(STRIP), doctags.PROMPT], max_tokens=4)
        yield read


@contextmanager
def llama_cpp(command):
    def ask(picture, tokens=MAX_TOKENS):
        picture.save(file := io.BytesIO(), "PNG", compress_level=1)
        url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
        content = [
            {"type": "image_url", "image_url": {"url": url}},
            {"type": "text", "text": doctags.PROMPT},
        ]
        body = {"messages": [{"role": "user", "content": content}], "max_tokens": tokens}
        with server.posted("/v1/chat/completions", body | {"temperature": 0}) as response:
            return _markdown(json.load(response)["choices"][0]["message"]["content"])

    with served.started(command) as server, ThreadPoolExecutor(SLOTS) as pool:
        ask(STRIP, 4)
        yield lambda pictures: list(pool.map(ask, pictures))


@contextmanager
def in_transformers(dtype):
    import torch
    import transformers

    processor = transformers.AutoProcessor.from_pretrained(READ_MODEL, padding_side="left")
    model = transformers.AutoModelForImageTextToText.from_pretrained(READ_MODEL, dtype=dtype)
    content = [{"type": "image"}, {"type": "text", "text": doctags.PROMPT}]
    prompt = processor.apply_chat_template(
        [{"role": "user", "content": content}], add_generation_prompt=True
    )

    @torch.inference_mode()
    def read(pictures, tokens=MAX_TOKENS):
        """All pages are one batch. The checkpoint's config would turn the KV cache off."""
        images, texts = [[picture] for picture in pictures], [prompt] * len(pictures)
        inputs = processor(text=texts, images=images, padding=True, return_tensors="pt")
        answers = model.generate(**inputs, max_new_tokens=tokens, do_sample=False, use_cache=True)
        return list(map(_markdown, processor.batch_decode(answers[:, inputs.input_ids.shape[1] :])))

    read([STRIP], 4)
    yield read


def _markdown(tags):
    return markdown.to_markdown(doctags.parse(tags.replace("<|end_of_text|>", "")))


def _words(text):
    return re.findall(r"\w+", re.sub(r"<!--.*?-->", "", text).casefold())


def _agreement(file, text):
    true, read = _words(file.with_suffix(".md").read_text("utf-8")), _words(text)
    ordered = SequenceMatcher(None, true, read, autojunk=False).get_matching_blocks()
    shares = (Counter(true) & Counter(read)).total(), sum(match.size for match in ordered)
    return "{:.1%} of the words, {:.1%} in order".format(*(share / len(true) for share in shares))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--llama-server", default="llama-server")
    parser.add_argument("--llama-flags", default="", help="more of them, in one string")
    parser.add_argument("--gguf", nargs=2, metavar=("MODEL", "PROJECTOR"))
    parser.add_argument("--transformers", nargs="?", const="float32", metavar="DTYPE")
    parser.add_argument("--no-drafts", action="store_true", help="also time Inlaid without them")
    args = parser.parse_args()

    pictures, owners = [], []
    for file in args.files:
        with open_document(Document(file)) as document:
            pictures += [document.render(number).picture for number in document.numbers]
            owners += [file] * len(document.numbers)
    contestants = {"Inlaid": inlaid(args.files, True)}
    if args.no_drafts:
        contestants["Inlaid without drafts"] = inlaid(args.files, False)
    if args.gguf:
        command = [args.llama_server, "-m", args.gguf[0], "--mmproj", args.gguf[1], "--special"]
        command += ["-t", str(os.cpu_count()), "-np", str(SLOTS), "-c", str(4096 * SLOTS)]
        contestants["llama.cpp"] = llama_cpp(command + shlex.split(args.llama_flags))
    if args.transformers:
        contestants["transformers"] = in_transformers(args.transformers)

    ours = 0
    for name, contestant in contestants.items():
        with contestant as read:
            start, texts = time.perf_counter(), read(pictures)
            rate = 60 * len(pictures) / (time.perf_counter() - start)
        ours = ours or rate
        print(f"{name}: {rate:.2f} pages a minute; Inlaid is {ours / rate:.2f} times that")
        for file in (file for file in args.files if file.with_suffix(".md").exists()):
            own = (text for text, owner in zip(texts, owners, strict=True) if owner == file)
            print(f"  {file.name}: {_agreement(file, ' '.join(own))}", flush=True)


if __name__ == "__main__":
    main()
