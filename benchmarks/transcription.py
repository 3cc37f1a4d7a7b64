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
import subprocess
import sys
import tempfile
import time
import wave
from contextlib import closing
from difflib import SequenceMatcher
from itertools import islice
from pathlib import Path

import numpy as np

from benchmarks.taking_turns import alternate, print_ratios

RATE = 16_000
PEER = """
import json, sys
from faster_whisper import BatchedInferencePipeline, WhisperModel
model = WhisperModel(sys.argv[1], compute_type="int8", cpu_threads=int(sys.argv[2]))
options = json.loads(sys.argv[3]) | {"beam_size": 1, "language": "en", "temperature": 0}
model = BatchedInferencePipeline(model) if "batch_size" in options else model
for line in sys.stdin:
    segments = list(model.transcribe(json.loads(line), **options)[0])
    starts = [(word.word, word.start) for segment in segments for word in segment.words or ()]
    print(json.dumps({"text": "".join(s.text for s in segments), "starts": starts}), flush=True)
"""


class Contestant:
    def measure(self, path):
        self.prepare(path)
        start = time.perf_counter()
        heard = self.transcribe(path)
        seconds, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF)
        return heard | {"seconds": seconds, "megabytes": peak.ru_maxrss * 1024 / 1e6}

    def prepare(self, path):
        pass


class Inlaid(Contestant):
    def __init__(self, model, threads, words=False):
        self.model, self.threads, self.words = model, threads, words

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
        heard = self.engine.transcribe(path, language="en", words=self.words)
        starts = [(word.text, word.start) for segment in heard.segments for word in segment.words]
        return {"text": heard.text, "starts": starts}


class FasterWhisper(Contestant):
    def __init__(self, python, model, threads, options):
        command = [python, "-c", PEER, model, str(threads), json.dumps(dict(options))]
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


def compare_starts(ours, peer, clips):
    """Of the words that both heard alike."""
    gaps, total = [], 0
    for sides in zip(*alternate([ours, peer], [clips[0], *clips]), strict=True):
        own, theirs = (side["starts"] for side in sides)
        texts = ([re.sub(r"\W", "", word.lower()) for word, _ in side] for side in (own, theirs))
        for a, b, size in SequenceMatcher(None, *texts, autojunk=False).get_matching_blocks():
            gaps += [abs(own[a + i][1] - theirs[b + i][1]) for i in range(size)]
        total += len(theirs)
    near = np.mean(np.round(gaps, 3) <= 0.1)
    print(f"{near:.1%} of the starts of {len(gaps)} words (of {total}) are within 0.1 s")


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
    parser.add_argument("--warm-up", metavar="CLIP", help="by default, the recording")
    parser.add_argument("--model", default="openai/whisper-base")
    parser.add_argument("--converted")
    parser.add_argument("--python", default=sys.executable)
    parser.add_argument("--words", type=Path)
    parser.add_argument("--starts", nargs="+", metavar="CLIP", help="compare word times on these")
    parser.add_argument("--batch-size", type=int, help="race the peer's batched pipeline")
    parser.add_argument("--minutes", type=int, nargs="*", default=[6, 60])
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()

    ours = Inlaid, args.model, args.threads
    peer = FasterWhisper, args.python, args.converted, args.threads
    options = (("batch_size", args.batch_size),) if args.batch_size else ()
    contestants = [ours, (*peer, options)] if args.converted else [ours]
    if args.rounds:
        recordings = [args.warm_up or args.recording, *[args.recording] * args.rounds]
        results = alternate([(*ours, True), *contestants], recordings)
        timed, *sides = [[{"seconds": result["seconds"]} for result in side] for side in results]
        print_ratios("with word times", sides[0], timed)
        if args.converted:
            print_ratios("faster-whisper", *sides)
    if args.starts:
        compare_starts((*ours, True), (*peer, (("word_timestamps", True),)), args.starts)
    if args.words:
        compare_words(contestants, json.loads(args.words.read_bytes()))
    compare_lengths(ours, args.recording, args.minutes)


if __name__ == "__main__":
    main()
