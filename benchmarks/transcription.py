"""Whisper's speed and word errors beside faster-whisper in int8, and its memory over an hour.

    python -m benchmarks.transcription talk.mp3 --converted whisper-base-ct2 --words words.json

`--converted` is the model as ct2-transformers-converter writes it; `--python` has faster-whisper.
Without it, Inlaid runs alone.
`--words` maps the paths of clips to what is said in them. Both engines decode greedily and are told
that the language is English. The time includes decoding the file.
"""

import argparse
import json
import os
import re
import resource
import statistics
import subprocess
import sys
import tempfile
import time
import wave
from contextlib import closing
from itertools import islice
from pathlib import Path

import numpy as np

from benchmarks.taking_turns import alternate, print_ratios

RATE = 16_000
PEER = """
import json, sys
from faster_whisper import WhisperModel
model = WhisperModel(sys.argv[1], compute_type="int8", cpu_threads=int(sys.argv[2]))
for line in sys.stdin:
    segments, _ = model.transcribe(json.loads(line), beam_size=1, language="en", temperature=0)
    print(json.dumps("".join(segment.text for segment in segments)), flush=True)
"""


class Contestant:
    def measure(self, path):
        self.prepare(path)
        start = time.perf_counter()
        text = self.transcribe(path)
        seconds, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF)
        return {"seconds": seconds, "text": text, "megabytes": peak.ru_maxrss * 1024 / 1e6}

    def prepare(self, path):
        pass


class Inlaid(Contestant):
    def __init__(self, model, threads):
        self.model, self.threads = model, threads

    def prepare(self, path):
        """A new engine, since one that has heard the file before would answer from its caches. It
        is warmed, as the peer is, but on a quieter copy of the first seconds."""
        from inlaid import Audio, Engine
        from inlaid.media import stream_audio

        self.engine = None
        self.engine = Engine(self.model, device="cpu", threads=self.threads)
        with closing(stream_audio(Audio(path), RATE)) as pieces:
            self.transcribe(Audio(np.concatenate([*islice(pieces, 10)]) / 2, sample_rate=RATE))

    def transcribe(self, path):
        return self.engine.transcribe(path, language="en").text


class FasterWhisper(Contestant):
    def __init__(self, python, model, threads):
        command = [python, "-c", PEER, model, str(threads)]
        pipe = subprocess.PIPE
        self.process = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True)

    def transcribe(self, path):
        print(json.dumps(path), file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline())


def word_errors(said, heard):
    distances = range(len(heard) + 1)
    for count, word in enumerate(said, 1):
        row = [count]
        for other, same, above in zip(heard, distances, distances[1:], strict=False):
            row.append(min(same + (word != other), above + 1, row[-1] + 1))
        distances = row
    return distances[-1]


def compare_words(contestants, truth):
    def words(text):
        """Without case or punctuation, and with numbers spelled out."""
        from num2words import num2words

        spelled = re.sub(r"\d+", lambda digits: num2words(digits[0]), text.lower())
        return re.findall(r"\w+", re.sub(r"\bmr\b", "mister", spelled).replace("'", ""))

    said = [words(text) for text in truth.values()]
    results = alternate(contestants, [next(iter(truth)), *truth])
    for (kind, *_), clips in zip(contestants, results, strict=True):
        errors = sum(map(word_errors, said, (words(clip["text"]) for clip in clips)))
        total = sum(map(len, said))
        print(f"{kind.__name__}: {errors} errors in {total} words, {errors / total:.1%}")


def compare_lengths(contestant, recording, lengths):
    from inlaid import Audio
    from inlaid.media import load_audio

    samples, random = load_audio(Audio(recording), RATE), np.random.default_rng(0)
    for minutes in lengths:
        with tempfile.NamedTemporaryFile(suffix=".wav") as file:
            with wave.open(file, "wb") as writer:
                writer.setparams((1, 2, RATE, 0, "NONE", ""))
                while (left := 60 * minutes * RATE - writer.getnframes()) > 0:
                    gain = random.uniform(16_000, 32_000)  # So that no window is heard twice.
                    writer.writeframes((samples[:left] * gain).astype("<i2").tobytes())
            file.flush()
            ((result,),) = alternate([contestant], [recording, file.name])
        print(f"{minutes} minutes: {result['seconds']:.0f} s, peak {result['megabytes']:.0f} MB")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("recording")
    parser.add_argument("--model", default="openai/whisper-base")
    parser.add_argument("--converted")
    parser.add_argument("--python", default=sys.executable)
    parser.add_argument("--words", type=Path)
    parser.add_argument("--minutes", type=int, nargs="*", default=[6, 60])
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()

    ours = Inlaid, args.model, args.threads
    peer = FasterWhisper, args.python, args.converted, args.threads
    contestants = [ours, peer] if args.converted else [ours]
    results = alternate(contestants, [args.recording] * (args.rounds + 1))
    sides = [[{"seconds": result["seconds"]} for result in side] for side in results]
    if args.converted:
        print_ratios("faster-whisper", *sides)
    else:
        print(f"Inlaid: {statistics.median(figures['seconds'] for figures in sides[0]):.2f} s")
    if args.words:
        compare_words(contestants, json.loads(args.words.read_bytes()))
    compare_lengths(ours, args.recording, args.minutes)


if __name__ == "__main__":
    main()
