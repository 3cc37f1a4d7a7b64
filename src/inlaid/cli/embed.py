"""`inlaid embed`"""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Annotated, BinaryIO

from typer import Argument, Option

from inlaid.cli import flags, output
from inlaid.cli.terminal import note, note_skipped, print_json, print_row, progress_bar
from inlaid.errors import InlaidError, InputError
from inlaid.models import defaults

ROWS_VERSION = 1

Row = tuple[str, str]  # "path" or "text", and that path or text.


@flags.with_flag_groups
def embed(
    files: Annotated[list[str] | None, Argument(help="Files, folders or URLs.")] = None,
    *,
    text: Annotated[list[str] | None, Option(help="Text to embed; repeatable.")] = None,
    out: Annotated[
        Path | None, Option(help="Where to save the array. Without --json, vectors.npy.")
    ] = None,
    model: flags.Model = defaults.EMBED_MODEL,
    role: Annotated[str | None, Option(help="query or document.")] = None,
    save_token_npy: Annotated[
        Path | None, Option(help="Save the encoder's tokens for one file, [1, n, width].")
    ] = None,
    picture_size: Annotated[
        int | None, Option(min=1, help="Squeeze pictures into this square, as an NPU package does.")
    ] = None,
    audio_seconds: Annotated[
        float | None, Option(help="Pad sound to this length, as an NPU package does.")
    ] = None,
    as_json: flags.AsJson = False,
    vector_flags: flags.VectorFlags,
    engine_flags: flags.EngineFlags,
    media_flags: flags.MediaFlags,
) -> None:
    """Save a vector for each file and each text, and list what each row stands for."""
    import numpy as np

    from inlaid.config import EngineConfig
    from inlaid.config.recording import RecordingConfig
    from inlaid.search import vectors_of
    from inlaid.tasks.embed import Embedder

    rows = [*_file_rows(files or []), *(("text", given) for given in text or ())]
    if not rows:
        raise InputError("there is nothing to embed; name files or folders with files, or --text")
    out = out or (None if as_json else Path("vectors.npy"))
    if save_token_npy and [kind for kind, _ in rows] != ["path"]:
        raise InputError("--save-token-npy takes exactly one file, and no --text")
    arrays = [path for path in (out, save_token_npy) if path]
    for path in arrays:
        output.require_vector_file(path)  # This also protects the inputs, which are no .npy files.
    if listing := _listing_of(out):
        output.require_replaceable(listing, "a list of rows from inlaid embed", _lists_rows)
    output.require_distinct([*arrays, listing] if listing else arrays)
    contents: dict[Path, bytes] = {}
    sources = [
        (f"{given!r:.40}", partial(str, given))
        if kind == "text"
        else (given, partial(media_flags.open, given))
        for kind, given in rows
    ]
    skip = note_skipped if len(rows) > 1 else _refuse
    fitting = {"picture_size": picture_size, "audio_seconds": audio_seconds}
    options = {name: value for name, value in fitting.items() if value is not None}
    plan = partial(RecordingConfig if save_token_npy else EngineConfig, processor_options=options)
    with engine_flags.serving(model, "embed", plan) as service, progress_bar():
        embedder, config = Embedder(service, role=role, **asdict(vector_flags)), service.config
        if save_token_npy and isinstance(config, RecordingConfig):
            vector, prompt = embedder.one(media_flags.open(rows[0][1]))
            done, (tokens,) = [(rows[0], vector)], config.rows_of([prompt])
            width = config.spec.width  # Further columns are for later layers.
            contents[save_token_npy] = output.as_npy(tokens[None, :, :width])
        else:
            done = [(rows[index], vector) for index, vector in vectors_of(sources, embedder, skip)]
    if not done:
        raise InputError("none of the inputs could be embedded")

    if out:
        contents[out] = output.as_npy(np.stack([vector for _, vector in done]))
    if listing:
        listed = {"version": ROWS_VERSION, "model": model, "rows": [dict([r]) for r, _ in done]}
        contents[listing] = json.dumps(listed, indent=1).encode()
    output.save(contents)
    for number, ((kind, source), vector) in enumerate(done):
        if as_json:
            print_json({"row": number, kind: source, "embedding": vector.tolist()})
        else:
            print_row(str(number), source)
    if out:
        note(f"[{len(done)} x {embedder.dimensions} in {out}, {len(rows) - len(done)} skipped]")


def _file_rows(files: list[str]) -> Iterator[Row]:
    from inlaid.search import files_under

    for given in files:
        is_folder = os.path.isdir(given)  # noqa: PTH112 (never raises)
        for path in files_under(given, note_skipped) if is_folder else [given]:
            yield "path", path


def _listing_of(out: Path | None) -> Path | None:
    if out is None or output.is_stream(out):
        return None
    return out.with_name(f"{out.name.removesuffix('.npy')}.rows.json")


def _lists_rows(file: BinaryIO) -> bool:
    with suppress(ValueError, RecursionError):
        match json.load(file):
            case {"version": int(), "model": str(), "rows": list()}:
                return True
    return False


def _refuse(error: InlaidError) -> None:
    raise error
