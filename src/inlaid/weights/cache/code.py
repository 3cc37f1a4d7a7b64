"""A digest of the code that turns a checkpoint into packed weights."""

import os
from pathlib import Path

import ml_dtypes
import numpy as np
from xxhash import xxh3_128

import inlaid
from inlaid.weights.stamps import settled_at

PACKAGE = Path(inlaid.__file__).parent


def code_digest(kernels: Path) -> str | None:
    """A digest of every source file and the kernels' binary, so nobody has to raise a version.

    None if one has changed since the package was imported: this process may be running either text.
    """
    digest = xxh3_128(f"{inlaid.__version__} {np.__version__} {ml_dtypes.__version__}".encode())
    try:
        for path in [*sorted(PACKAGE.rglob("*.py")), kernels]:
            with path.open("rb", buffering=0) as file:
                text = file.readall()
                if settled_at(os.fstat(file.fileno())) > inlaid._IMPORTED_NS:
                    return None
            digest.update(os.fsencode(f"{path} {len(text)} ") + text)
    except OSError:
        return None
    return digest.hexdigest()
