"""SigLIP's pictures a second, beside transformers.

    python -m benchmarks.embedding photo.jpg other.jpg

A round is 32 JPEGs, all new to the caches. The time includes decoding and resizing them.
"""

import argparse
import io
import os
import time

from PIL import Image

from benchmarks.taking_turns import alternate, print_ratios, tinted

PICTURES, BATCH = 32, 8


class Contestant:
    def measure(self, jpegs):
        start = time.perf_counter()
        self.embed(jpegs)
        return {"pictures/s": len(jpegs) / (time.perf_counter() - start)}


class Inlaid(Contestant):
    def __init__(self, model, threads):
        from inlaid import Engine

        self.engine = Engine(model, device="cpu", threads=threads)

    def embed(self, jpegs):
        import inlaid

        self.engine.embed(map(inlaid.Image, jpegs))


class Transformers(Contestant):
    def __init__(self, model, threads, dtype):
        import torch
        import transformers

        torch.set_num_threads(threads)
        torch.set_grad_enabled(False)
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self.processor = transformers.AutoImageProcessor.from_pretrained(model)
        self.model = transformers.AutoModel.from_pretrained(model, dtype=dtype)

    def embed(self, jpegs):
        for first in range(0, len(jpegs), BATCH):
            pictures = [Image.open(io.BytesIO(jpeg)) for jpeg in jpegs[first : first + BATCH]]
            inputs = self.processor(pictures, return_tensors="pt").to(self.model.dtype)
            self.model.get_image_features(**inputs)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("pictures", nargs="+")
    parser.add_argument("--model", default="google/siglip-base-patch16-224")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--dtypes", nargs="+", default=["bfloat16", "float32"])
    args = parser.parse_args()

    def round_of(first):
        numbers = range(first, first + PICTURES)
        return [tinted(args.pictures[n % len(args.pictures)], n) for n in numbers]

    peers = [(Transformers, args.model, args.threads, dtype) for dtype in args.dtypes]
    rounds = map(round_of, range(0, PICTURES * (args.rounds + 1), PICTURES))
    ours, *others = alternate([(Inlaid, args.model, args.threads), *peers], rounds)
    for dtype, theirs in zip(args.dtypes, others, strict=True):
        print_ratios(dtype, ours, theirs)


if __name__ == "__main__":
    main()
