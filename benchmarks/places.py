"""How often `search --places` has a planted fact or scene among its first three.

    python -m benchmarks.places --filler novel.txt --scene cat.png "a tabby cat" --scene ...

The facts lie amid the filler's sentences in notes, PDFs (one of them scanned), recordings and the
sound of videos, which eSpeak NG speaks. Each scene is on screen for 0.4 s, between title cards.
Most queries put their fact in other words. A place counts if it is within 10 s, or on the page.
"""

import argparse
import io
import json
import re
import subprocess
import sys
import tempfile
import textwrap
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import PIL.Image
import PIL.ImageDraw
import PIL.ImageOps
import pypdfium2
from reportlab.pdfgen.canvas import Canvas

from inlaid import Audio
from inlaid.media import load_audio
from tests.media.makers import make_video, make_wav

RATE, FPS, SIZE = 16_000, 10, (448, 336)
FACTS = {
    "notes.md": [
        ("The spare key is hidden under the blue flower pot.", "where do we keep the extra key"),
        ("Invoice INV-20931 was paid twice by mistake.", "INV-20931"),
        ("My dentist appointment has moved to Thursday morning.", "when do I get my teeth checked"),
    ],
    "diary.txt": [
        ("Okonkwo promised to lend us his tent.", "Okonkwo"),
        ("The car needs new brakes before the winter.", "vehicle repairs"),
        ("Bake the bread for forty minutes in a hot oven.", "how long does a loaf take"),
    ],
    "report.pdf": [
        ("Sales in Portugal doubled during the third quarter.", "Portuguese revenue growth"),
        ("Staff may work from home on two days each week.", "remote working policy"),
        ("The serial number of the generator is 88417.", "88417"),
        ("A leak in the roof damaged the warehouse stock.", "water damage to inventory"),
    ],
    "scan.pdf": [
        ("The tenant must not keep dogs or cats in the flat.", "are pets allowed"),
        ("The deposit is returned within thirty days of leaving.", "getting my deposit back"),
    ],
    "meeting.wav": [
        ("We agreed to cut the marketing budget by ten percent.", "spending less on advertising"),
        ("The new office will open in Chicago next spring.", "Chicago"),
        ("Our servers were down for three hours on Monday.", "the outage"),
    ],
    "lecture.wav": [
        ("Bees tell each other where flowers are by dancing.", "how insects communicate"),
        ("The volcano destroyed the Roman city in a single day.", "an ancient eruption"),
        ("Children learn a second language faster than adults.", "kids and foreign languages"),
    ],
    "talk.mp4": [
        ("You should change your password every six months.", "account security advice"),
        ("The battery lasts for about twelve hours.", "how long before it needs charging"),
        ("Our flight to Japan leaves at seven in the morning.", "when is the plane to Tokyo"),
    ],
    "class.mp4": [
        ("The final exam counts for half of your grade.", "how is the course marked"),
        ("Drink plenty of water when you run a marathon.", "hydration for runners"),
        ("The museum is free for students on Sunday.", "cheap gallery tickets"),
    ],
}


def write_text(path, facts, filler):
    paragraphs, lines = [], []
    for fact, _ in facts:
        paragraphs += [" ".join(islice(filler, 3)) for _ in range(12)] + [f"{next(filler)} {fact}"]
        lines.append({"line": 2 * len(paragraphs) - 1})
    path.write_text("\n\n".join(paragraphs), "utf-8")
    return lines


def write_pdf(path, facts, filler):
    is_scan, found = path.stem == "scan", []
    canvas = Canvas(file := io.BytesIO())
    for fact, _ in facts:
        for planted in [fact] if is_scan else ["", fact]:
            text, count = canvas.beginText(60, 770), 3 if is_scan else 9
            page = [*islice(filler, count), planted, *islice(filler, count)]
            text.textLines(textwrap.wrap(" ".join(page), 85))
            canvas.drawText(text)
            canvas.showPage()
        found.append({"page": canvas.getPageNumber() - 1})
    canvas.save()
    path.write_bytes(file.getvalue())
    if is_scan:
        first, *rest = (page.render(2).to_pil() for page in pypdfium2.PdfDocument(file.getvalue()))
        first.save(path, save_all=True, append_images=rest, resolution=144)
    return found


def speak(facts, filler):
    parts, found = [], []
    for fact, _ in facts:
        for sentence in [*islice(filler, 6), fact]:
            start = sum(map(len, parts)) / RATE
            command = ["espeak-ng", "--stdout", "-s", "150", "-v", "en-us", sentence]
            sound = subprocess.run(command, capture_output=True, check=True).stdout
            parts += [load_audio(Audio(sound), RATE), np.zeros(RATE // 3, np.float32)]
        found.append({"start": start})
    return np.concatenate(parts), found


def write_video(path, sound, scenes):
    frames, found = [], []
    for number in range(len(sound) // (5 * RATE) + 1):
        card = PIL.Image.new("RGB", SIZE, (40, 40 + 9 * (number % 9), 90))
        PIL.ImageDraw.Draw(card).text((90, 140), f"Part {number + 1}", font_size=56)
        frames += [card] * (5 * FPS)
    for number, (file, _) in enumerate(scenes, 1):
        first = number * len(frames) // (len(scenes) + 1) // FPS * FPS + 3  # Between whole seconds.
        frames[first : first + 4] = [
            PIL.ImageOps.fit(PIL.Image.open(file).convert("RGB"), SIZE)
        ] * 4
        found.append({"start": first / FPS})
    make_video(path, frames, FPS, sound=sound)
    return found


def plant(folder, filler, scenes):
    """Yields each query, with its file and its place."""
    shares = iter([scenes[::2], scenes[1::2]])
    for name, facts in FACTS.items():
        if (path := folder / name).suffix in (".wav", ".mp4"):
            sound, found = speak(facts, filler)
        else:
            found = (write_pdf if path.suffix == ".pdf" else write_text)(path, facts, filler)
        if path.suffix == ".wav":
            path.write_bytes(make_wav(sound, RATE))
        elif path.suffix == ".mp4":
            facts, found = facts + (own := next(shares)), found + write_video(path, sound, own)
        yield from ((query, name, place) for (_, query), place in zip(facts, found, strict=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--filler", nargs="+", type=Path, required=True)
    parser.add_argument("--scene", nargs=2, action="append", default=[], metavar=("FILE", "QUERY"))
    parser.add_argument(
        "--keep", type=Path, help="a new folder, to leave the files and the index in"
    )
    args = parser.parse_args()
    text = " ".join(" ".join(file.read_text("utf-8").split()) for file in args.filler)
    filler = cycle(re.findall(r"(?<=\. )[A-Z][A-Za-z ,']{30,140}\.", text))
    with tempfile.TemporaryDirectory() as scratch:
        (folder := (args.keep or Path(scratch)) / "files").mkdir(parents=True)
        ranks = []
        for query, name, place in list(plant(folder, filler, args.scene)):
            command = [
                sys.executable,
                "-m",
                "inlaid",
                "search",
                query,
                folder,
                "--places",
                "--json",
            ]
            out = subprocess.check_output([*command, "--index", folder.parent / "index"])
            ((key, true),) = place.items()
            hits = [
                Path(match["path"]).name == name
                and abs(match.get(key, -99) - true) <= 10 * (key == "start")
                for match in map(json.loads, out.splitlines())
            ]
            ranks.append([*hits, True].index(True) + 1)
            print(f"{ranks[-1]:2} {query}", flush=True)
    print(
        f"Of {len(ranks)}, {sum(r <= 3 for r in ranks)} in the first three, {ranks.count(1)} first"
    )


if __name__ == "__main__":
    main()
