"""Reads `prompt_embeds`: base64 of what `torch.save` or `numpy.save` wrote of one matrix.

No code in the file is run, and it cannot expand to more numbers than it holds. Only the first
form needs torch.
"""

import base64
import io
import pickletools
import zipfile
from typing import TYPE_CHECKING

import numpy as np
from numpy.lib import format as npy
from numpy.typing import ArrayLike

from inlaid.errors import InputError
from inlaid.ops import require_torch

if TYPE_CHECKING:
    from torch import Tensor

MAX_ENTRIES = 16
MAX_PICKLE_BYTES = 4096
# All that a dense tensor names. `weights_only` allows more, some of which allocates at will.
NAMES = {
    "collections OrderedDict",
    "torch._utils _rebuild_parameter",
    "torch._utils _rebuild_tensor_v2",
    *(f"torch {kind}Storage" for kind in ("BFloat16", "Half", "Float", "Double")),
}
NPY_HEADERS = {(1, 0): npy.read_array_header_1_0, (2, 0): npy.read_array_header_2_0}


def read_prompt_embeds(text: str) -> ArrayLike:
    """Decode the matrix. The engine checks its shape and values."""
    try:
        data = base64.b64decode("".join(text.splitlines()), validate=True)
    except ValueError:
        raise _refusal("is not base64") from None
    try:
        return _read_npy(data) if data.startswith(npy.MAGIC_PREFIX) else _read_tensor(data)
    except InputError:
        raise
    except Exception:  # A damaged archive, pickle or header can raise anything.
        raise _refusal("is damaged, or in another format") from None


def _read_npy(data: bytes) -> np.ndarray:
    file = io.BytesIO(data)
    shape, by_columns, dtype = NPY_HEADERS[npy.read_magic(file)](file)
    if dtype.kind != "f":
        raise _refusal("holds no floating-point numbers")
    values = np.frombuffer(data, dtype, offset=file.tell())
    return values.reshape(shape, order="F" if by_columns else "C")


def _read_tensor(data: bytes) -> "Tensor":
    """Check the archive, and give torch a copy: two readers may differ over the same bytes."""
    checked = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(data)) as archive, zipfile.ZipFile(checked, "w") as copy:
        entries = archive.infolist()
        if (
            len(entries) > MAX_ENTRIES
            or any(entry.compress_type != zipfile.ZIP_STORED for entry in entries)
            or sum(entry.file_size for entry in entries) > len(data)
        ):
            raise _refusal("is compressed, or holds more than one tensor")
        for entry in entries:
            content = archive.read(entry)
            if entry.filename.lower().endswith(".pkl") and not _is_plain(content):
                raise _refusal("holds something other than a dense floating-point tensor")
            copy.writestr(entry.filename, content)
    checked.seek(0)
    require_torch("prompt_embeds from torch.save (unlike one from numpy.save)")
    import torch

    rows = torch.load(checked, "cpu", weights_only=True)
    if not isinstance(rows, torch.Tensor):
        raise _refusal("holds no tensor")
    if rows.nbytes > len(data):
        raise _refusal("repeats its numbers by a stride of 0")
    return rows


def _is_plain(pickled: bytes) -> bool:
    return len(pickled) <= MAX_PICKLE_BYTES and all(
        argument in NAMES
        for code, argument, _ in pickletools.genops(pickled)
        if "GLOBAL" in code.name
    )


def _refusal(cause: str) -> InputError:
    return InputError(
        f"prompt_embeds {cause}; send base64 of one [n, width] matrix from torch.save or numpy.save"
    )
