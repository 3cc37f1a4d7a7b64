"""One process beside several: the greedy text, the speed, and each process's peak memory.

    python -m benchmarks.parallel MODEL --tensor-parallel 2 [photo.jpg]

Memory is the resident peak, on Linux. The exit status is 1 if the texts differ.
"""

import argparse
import re
import sys
from pathlib import Path

import psutil

from benchmarks.taking_turns import alternate

NEW_TOKENS = 64


def peak_megabytes(process):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s+(\d+)", status)[1]) * 1024 / 1e6


class Divided:
    def __init__(self, model, precision, ranks, stages):
        from inlaid import Engine

        self.runtime = peak_megabytes(psutil.Process())
        degrees = {"tensor_parallel": ranks, "pipeline_parallel": stages}
        self.engine = Engine(model, precision=precision, device="cpu", speculate=False, **degrees)

    def measure(self, picture):
        from inlaid import Image

        asked = [Image(picture), "Describe this."] if picture else "Why is the sky blue?"
        reply = self.engine.chat(asked, max_tokens=NEW_TOKENS, ignore_eos=True, temperature=0)
        speed = (NEW_TOKENS - 1) / (reply.timings["total"] - reply.timings["first_token"])
        processes = [psutil.Process(), *psutil.Process().children()]
        peaks = " + ".join(f"{peak_megabytes(process):,.0f}" for process in processes)
        return reply.text, f"{speed:.0f} tokens/s, {peaks} MB ({self.runtime:.0f} before loading)"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("picture", nargs="?")
    parser.add_argument("--precision", default="fp32")
    parser.add_argument("--tensor-parallel", type=int, default=1)
    parser.add_argument("--pipeline-parallel", type=int, default=1)
    args = parser.parse_intermixed_args()

    texts = set()
    for degrees in (1, 1), (args.tensor_parallel, args.pipeline_parallel):
        contestant = Divided, args.model, args.precision, *degrees
        (((text, figures),),) = alternate([contestant], [args.picture] * 2)
        print(f"{degrees[0]} x {degrees[1]}: {figures}")
        texts.add(text)
    print("The texts are equal." if len(texts) == 1 else f"The texts differ: {texts}")
    sys.exit(len(texts) > 1)


if __name__ == "__main__":
    main()
