"""Inlaid beside the peers that you have installed, load by load, and its kernels beside the peak.

    python -m benchmarks.race photo.jpg --llama-server build/bin/llama-server \\
        --gguf Q8_0 lm-q8_0.gguf mmproj-q8_0.gguf --transformers

All contestants stay loaded, and take turns at each load in each round. The first round only warms
up. docs/performance.md says how to prepare the peers.
"""

import argparse
import os
import subprocess
import sys
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path

from benchmarks import kernels, transcription
from benchmarks.race import libraries, loads, report, served
from benchmarks.taking_turns import alternate, tinted
from inlaid.models.defaults import CHAT_MODEL, TRANSCRIBE_MODEL


def inlaid(python, threads):
    """Drafts are off in a release that has them: answers to random prompts repeat themselves."""
    serve = [python, "-m", "inlaid", "serve", CHAT_MODEL, "--device", "cpu", "--threads", threads]
    has_drafts = "speculate" in subprocess.check_output([*serve, "--help"], text=True)
    return served.started(serve + ["--no-speculate"] * has_drafts)


def contestants(args):
    threads = str(args.threads)
    yield report.OURS, inlaid(sys.executable, threads)
    if args.release:
        yield report.RELEASE, inlaid(args.release, threads)
    for name, model, projector in args.gguf:
        room = ["-np", str(loads.STREAMS), "-c", str(2048 * loads.STREAMS)]
        command = [args.llama_server, "-m", model, "--mmproj", projector, "-t", threads, *room]
        yield f"llama.cpp {name}", served.started(command)
    if args.openvino:
        yield "OpenVINO", libraries.started(args.python, "openvino", args.openvino, threads)
    if args.transformers:
        python = args.transformers
        yield "transformers", libraries.started(python, "transformers", CHAT_MODEL, threads)


def race(args):
    results = defaultdict(lambda: defaultdict(list))
    with ExitStack() as stack:
        running = {name: stack.enter_context(start) for name, start in contestants(args)}
        for number in range(args.rounds + 1):
            jpeg = tinted(args.picture, number)
            for load in args.loads:
                for name, contestant in running.items():
                    for figure, value in contestant.measure(load, jpeg).items():
                        print(f"round {number}: {name}: {figure}: {value:.3f}", file=sys.stderr)
                        results[figure][name] += [value] if number else []
    if args.faster_whisper:
        model, recording = args.faster_whisper
        peer = transcription.FasterWhisper, args.python, model, args.threads
        listeners = {
            report.OURS: (transcription.Inlaid, TRANSCRIBE_MODEL, args.threads),
            "faster-whisper": (*peer, ()),
            "faster-whisper, batched": (*peer, (("batch_size", 8),)),
        }
        sides = alternate(list(listeners.values()), [recording] * (args.rounds + 1))
        for name, rounds in zip(listeners, sides, strict=True):
            results[loads.SPEECH][name] = [figures["seconds"] for figures in rounds]
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("picture")
    parser.add_argument("--llama-server", default="llama-server")
    parser.add_argument(
        "--gguf", nargs=3, action="append", default=[], metavar=("NAME", "MODEL", "PROJECTOR")
    )
    parser.add_argument(
        "--transformers", nargs="?", const=sys.executable, metavar="PYTHON", help="with torchvision"
    )
    parser.add_argument("--openvino", metavar="EXPORTED")
    parser.add_argument("--faster-whisper", nargs=2, metavar=("CONVERTED", "RECORDING"))
    parser.add_argument("--python", default=sys.executable, help="has those last two")
    parser.add_argument("--release", metavar="PYTHON", help="has another release of Inlaid")
    parser.add_argument("--loads", nargs="*", choices=loads.NAMES, default=loads.NAMES)
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--chart", type=Path, help="an SVG file to write")
    args = parser.parse_args()

    results = race(args)
    print(report.table(results), end="\n\n", flush=True)
    if args.chart:
        args.chart.write_text(report.chart(results))
    print(kernels.table(args.threads))


if __name__ == "__main__":
    main()
