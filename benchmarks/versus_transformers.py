"""First token about a picture, decode speed and peak memory, beside transformers in bf16.

    python benchmarks/versus_transformers.py photo.jpg

Each contestant lives in a process of its own, and they take turns. Every round tints the picture,
so that no cache can answer. The time includes decoding and preprocessing it.
"""

import argparse
import io
import multiprocessing
import resource
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from functools import cache

from PIL import Image, ImageOps

QUESTION = "Describe this in detail."
NEW_TOKENS = 64


class Inlaid:
    def __init__(self, model, threads):
        from inlaid import Engine

        self.engine = Engine(model, device="cpu", threads=threads)

    def token_times(self, jpeg):
        from inlaid import Image

        deltas = self.engine.stream([Image(jpeg), QUESTION], max_tokens=NEW_TOKENS, ignore_eos=True)
        return [time.perf_counter() for _ in deltas]


class Transformers:
    def __init__(self, model, threads):
        import torch
        import transformers

        torch.set_num_threads(threads)
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self.processor = transformers.AutoProcessor.from_pretrained(model)
        self.model = transformers.AutoModelForImageTextToText.from_pretrained(
            model, dtype="bfloat16"
        )

    def token_times(self, jpeg):
        content = [{"type": "image"}, {"type": "text", "text": QUESTION}]
        text = self.processor.apply_chat_template(
            [{"role": "user", "content": content}], add_generation_prompt=True
        )
        inputs = self.processor(
            text=text, images=[Image.open(io.BytesIO(jpeg))], return_tensors="pt"
        )
        self.times = []
        self.model.generate(
            **inputs.to(self.model.dtype),
            min_new_tokens=NEW_TOKENS,
            max_new_tokens=NEW_TOKENS,
            do_sample=False,
            use_cache=True,
            streamer=self,
        )
        return self.times[1:]  # The first call hands over the prompt.

    def put(self, _):
        self.times.append(time.perf_counter())

    def end(self):
        pass


@cache
def loaded(contestant, model, threads):
    return contestant(model, threads)


def measure(contestant, model, threads, jpeg):
    runner = loaded(contestant, model, threads)
    start = time.perf_counter()
    times = runner.token_times(jpeg)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return {
        "first token, s": times[0] - start,
        "decode, tokens/s": (len(times) - 1) / (times[-1] - times[0]),
        "peak memory, GB": peak / (1e9 if sys.platform == "darwin" else 1e9 / 1024),
    }


def tinted(picture, number):
    tint = Image.new("RGB", picture.size, (number * 47 % 256, number * 91 % 256, 128))
    file = io.BytesIO()
    Image.blend(picture, tint, 0.06).save(file, "JPEG", quality=92)
    return file.getvalue()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("picture")
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM2-256M-Video-Instruct")
    parser.add_argument("--threads", type=int, default=multiprocessing.cpu_count())
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()

    picture = ImageOps.exif_transpose(Image.open(args.picture)).convert("RGB")
    spawn = multiprocessing.get_context("spawn")
    results = {Inlaid: [], Transformers: []}
    with ProcessPoolExecutor(1, spawn) as ours, ProcessPoolExecutor(1, spawn) as theirs:
        for number in range(args.rounds + 1):  # The first round only warms up.
            for (contestant, rounds), process in zip(results.items(), (ours, theirs), strict=True):
                job = process.submit(
                    measure, contestant, args.model, args.threads, tinted(picture, number)
                )
                rounds.append(job.result())

    print(f"{'':18}{'Inlaid':>10}{'transformers':>14}{'ratio':>8}   ratio by round")
    for name in results[Inlaid][0]:
        a, b = ([entry[name] for entry in rounds[1:]] for rounds in results.values())
        summary = max if "memory" in name else statistics.median
        ratios = [x / y if "decode" in name else y / x for x, y in zip(a, b, strict=True)]
        print(
            f"{name:18}{summary(a):10.2f}{summary(b):14.2f}{statistics.median(ratios):7.1f}x"
            f"   {min(ratios):.1f} to {max(ratios):.1f}"
        )


if __name__ == "__main__":
    main()
