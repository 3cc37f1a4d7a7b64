"""First token about a picture, decode speed and peak memory, beside transformers.

    python -m benchmarks.versus_transformers photo.jpg

Each contestant lives in a process of its own, and they take turns. Every round tints the picture,
so that no cache can answer. The time includes decoding and preprocessing it.
"""

import argparse
import io
import os
import resource
import sys
import time

from PIL import Image

from benchmarks.taking_turns import alternate, print_ratios, tinted

QUESTION = "Describe this in detail."
NEW_TOKENS = 64


class Contestant:
    def measure(self, jpeg):
        start = time.perf_counter()
        times = self.token_times(jpeg)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return {
            "first token, s": times[0] - start,
            "decode, tokens/s": (len(times) - 1) / (times[-1] - times[0]),
            "peak memory, GB": peak / (1e9 if sys.platform == "darwin" else 1e9 / 1024),
        }


class Inlaid(Contestant):
    def __init__(self, model, threads):
        from inlaid import Engine

        self.engine = Engine(model, device="cpu", threads=threads, speculate=False)

    def token_times(self, jpeg):
        from inlaid import Image

        deltas = self.engine.stream([Image(jpeg), QUESTION], max_tokens=NEW_TOKENS, ignore_eos=True)
        return [time.perf_counter() for _ in deltas]


class Transformers(Contestant):
    def __init__(self, model, threads, dtype):
        import torch
        import transformers

        torch.set_num_threads(threads)
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self.processor = transformers.AutoProcessor.from_pretrained(model)
        self.model = transformers.AutoModelForImageTextToText.from_pretrained(model, dtype=dtype)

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


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("picture")
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM2-256M-Video-Instruct")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--dtypes", nargs="+", default=["bfloat16", "float32"])
    args = parser.parse_args()

    peers = [(Transformers, args.model, args.threads, dtype) for dtype in args.dtypes]
    jpegs = [tinted(args.picture, number) for number in range(args.rounds + 1)]
    ours, *others = alternate([(Inlaid, args.model, args.threads), *peers], jpegs)
    for dtype, theirs in zip(args.dtypes, others, strict=True):
        print_ratios(dtype, ours, theirs)


if __name__ == "__main__":
    main()
