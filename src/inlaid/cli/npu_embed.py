"""`inlaid npu-embed`. Its flags and keys are those of AXERA's multimodal embedding script."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from enum import StrEnum
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from inlaid.cli import output
from inlaid.cli.flags import MediaFlags
from inlaid.cli.terminal import note, print_json, progress_bar
from inlaid.errors import InlaidError, InputError, one_line

if TYPE_CHECKING:
    from inlaid.media import Media
    from inlaid.npu.session import Array

PREVIEW = 8  # Values of the vector that are printed.


class Mode(StrEnum):
    """The values of --mode. Each member has the name of its modality."""

    image = "vision_embedding"
    audio = "audio_embedding"
    video = "video_embedding"


class Role(StrEnum):
    query = "query"
    document = "document"


def npu_embed(
    file: Annotated[
        str | None, Argument(help="A picture, sound or video, in place of the two prepared files.")
    ] = None,
    *,
    hf_model: Annotated[
        str | None, Option(help="The tokenizer and config: a folder or Hub id. Else the package's.")
    ] = None,
    llm_axmodel_path: Annotated[Path, Option(help="The package's folder.")],
    encoder_axmodel_path: Annotated[
        Path | None, Option(help="An .axmodel or .onnx encoder, or tower. Else the package's.")
    ] = None,
    mode: Annotated[Mode | None, Option(help="By default, what the inputs hold.")] = None,
    prepared_inputs: Annotated[Path | None, Option(help="The encoder's inputs, as .npz.")] = None,
    meta_json: Annotated[
        Path | None, Option(help="JSON with the prompt at prompt_meta.prompt.")
    ] = None,
    role: Annotated[Role | None, Option(help="Embed FILE as a query or as a document.")] = None,
    max_frames: Annotated[int | None, Option(help="Frames to take from a video; else 8.")] = None,
    track: Annotated[int | None, Option(min=1, help="Which sound track of FILE, from 1.")] = None,
    embed_file: Annotated[
        Path | None,
        Option("--embed-file", "--embed-npy", help="The embedding table. Else the package's."),
    ] = None,
    slice_len: Annotated[
        int | None, Option(min=0, help="By default, or with 0, the package's.")
    ] = None,
    task: Annotated[str | None, Option(help="The adapter of a multi-task package.")] = None,
    approximate: Annotated[
        bool, Option("--approximate", help="Hide later slices under a bidirectional mask: faster.")
    ] = False,
    reference_npy: Annotated[Path | None, Option(help="Compare the vector with this.")] = None,
    reference_token_npy: Annotated[
        Path | None, Option(help="Compare the encoder's tokens with these.")
    ] = None,
    save_npy: Annotated[Path | None, Option(help="Save the vector, [1, width].")] = None,
    save_token_npy: Annotated[
        Path | None, Option(help="Save the encoder's tokens, [1, n, width].")
    ] = None,
) -> None:
    """Embed a picture, sound or video with a package compiled for an AXERA NPU."""
    import numpy as np

    from inlaid.npu import Package

    item = None
    if file and not (prepared_inputs or meta_json):
        item = _open(file, mode, MediaFlags(max_frames=max_frames, track=track))
        mode = Mode[item.modality]
    elif file or not (prepared_inputs and meta_json):
        raise InputError("give either a media file, or both --prepared-inputs and --meta-json")
    elif role or max_frames or track:
        raise InputError("--track, --role and --max-frames are for a media file, not prepared ones")
    else:
        arrays, prompt = _read_arrays(prepared_inputs), _read_prompt(meta_json)
        mode = mode or _mode_of(arrays, prepared_inputs)
    references = {
        key: (path, _read_reference(path))
        for key, path in (
            ("reference_compare", reference_npy),
            ("reference_token_compare", reference_token_npy),
        )
        if path
    }
    save_npy, save_token_npy = _with_npy_suffix(save_npy), _with_npy_suffix(save_token_npy)
    outputs = [path for path in (save_npy, save_token_npy) if path]
    for path in outputs:
        output.require_vector_file(path)
    with (
        progress_bar(),
        Package(
            llm_axmodel_path,
            model=hf_model,
            table=embed_file,
            encoder=encoder_axmodel_path,
            slice_length=slice_len,
            exact=not approximate,
        ) as package,
    ):
        output.require_distinct(outputs, [package.table_path, reference_npy, reference_token_npy])
        if item:
            from inlaid.models import prepare_for_npu

            token_ids, arrays, places = prepare_for_npu(package, item, role.value if role else None)
            encoded = package.encode(mode.name, arrays, task)
            rows = encoded.rows[: len(places)]
            inlays = {places.start: rows}
        else:
            token_ids = package.tokenizer.encode(prompt, framed=True)
            encoded = package.encode(mode.name, arrays, task)
            rows = encoded.rows
            token_ids, inlays = package.place(token_ids, mode.name, rows)
        vector, tokens = package.embed(token_ids, inlays, task)[None], rows[None]
        approximations = package.approximations(token_ids, [mode.name])

    results = (save_npy, vector), (save_token_npy, tokens)
    output.save({path: output.as_npy(array) for path, array in results if path})
    report: dict[str, Any] = {
        "hf_model": package.checkpoint.name,
        "llm_axmodel_path": str(llm_axmodel_path),
        "encoder_axmodel_path": str(encoded.encoder),
        "embed_file": str(package.table_path),
        "mode": mode.value,
        "prepared_inputs": prepared_inputs and str(prepared_inputs),
        "meta_json": meta_json and str(meta_json),
        "sequence_length": len(token_ids),
        "multimodal_token_count": len(rows),
        "shape": vector.shape,
        "dtype": str(vector.dtype),
        "preview": vector[0, :PREVIEW].tolist(),
        "l2_norm": float(np.linalg.norm(vector)),
        "runtime_input_shapes": encoded.input_shapes,
        "slice_len": package.slice_length,
        "mask_mode": package.mask_mode,
    }
    if file:
        report["file"] = file
    for key, (path, reference) in references.items():
        report[key] = _compare(vector if key == "reference_compare" else tokens, reference, path)
    if approximations:
        report["approximate"] = approximations
        note(f"The vector is approximate: {'; '.join(approximations)}.")
    print_json(report)


def _open(file: str, mode: Mode | None, media_flags: MediaFlags) -> "Media":
    if not find_spec("av"):
        raise InlaidError("a media file needs Inlaid's full install; else give --prepared-inputs")
    from inlaid.media import Audio

    item = replace(media_flags, track=None).open(file)
    if item.modality == "audio" or (mode, item.modality) == (Mode.audio, "video"):
        item = Audio(item.source, track=media_flags.track)
    if mode not in (None, Mode[item.modality]):
        raise InputError(f"{file}: is {item.modality}, which does not fit --mode {mode}")
    return item


@contextmanager
def _reading(path: Path, form: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or one_line(error)}") from None
    except Exception as error:  # A damaged archive fails in zipfile, zlib, tokenize or numpy.
        raise InputError(f"cannot read {path} as {form}: {one_line(error)}") from None


def _read_arrays(path: Path) -> dict[str, "Array"]:
    from numpy import asarray
    from numpy.lib.npyio import NpzFile

    with _reading(path, "an .npz file"), path.open("rb") as file, NpzFile(file) as archive:
        return {name: asarray(archive[name]) for name in archive}


def _read_reference(path: Path) -> "Array":
    import numpy as np

    with _reading(path, "an .npy file of numbers"), path.open("rb") as file:
        reference = np.lib.format.read_array(file).astype(np.float64)
    if not (np.isfinite(reference).all() and reference.any()):
        raise InputError(f"reference {path} must hold finite numbers, not all zero")
    return reference


def _read_prompt(path: Path) -> str:
    with _reading(path, "JSON"):
        meta = json.loads(path.read_bytes())
    match meta:
        case {"prompt_meta": {"prompt": str(prompt)}}:
            return prompt
    raise InputError(f"{path} has no text at prompt_meta.prompt")


def _mode_of(arrays: dict[str, "Array"], path: Path) -> Mode:
    from inlaid.npu.encoders import ARRAYS

    for modality, name in ARRAYS.items():
        if name in arrays:
            return Mode[modality]
    raise InputError(f"{path} holds none of {', '.join(ARRAYS.values())}; give --mode")


def _compare(ours: "Array", reference: "Array", path: Path) -> dict[str, float]:
    import numpy as np

    if ours.squeeze().shape != reference.squeeze().shape:
        raise InputError(
            f"reference {path} has shape {list(reference.shape)}, but the package gave "
            f"{list(ours.shape)}; was it made from the same input?"
        )
    ours, reference = ours.ravel().astype(np.float64), reference.ravel()
    difference = np.abs(ours - reference)
    lengths = np.linalg.norm(ours) * np.linalg.norm(reference)
    return {
        "cosine": float(ours @ reference / lengths) if lengths else 0.0,
        "max_abs_diff": float(difference.max()),
        "mean_abs_diff": float(difference.mean()),
    }


def _with_npy_suffix(path: Path | None) -> Path | None:
    """The name that `numpy.save`, and so AXERA's script, gives the file."""
    return path if path is None or path.name.endswith(".npy") else Path(f"{path}.npy")
