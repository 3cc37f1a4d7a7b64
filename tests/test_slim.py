"""inlaid-slim's metadata. `.ci/slim.py` installs the distribution and uses it."""

import runpy
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]
FULL, SLIM = (
    tomllib.loads((folder / "pyproject.toml").read_text("utf-8"))
    for folder in (ROOT, ROOT / "slim")
)


def test_slim_differs_only_by_torch():
    derive = runpy.run_path(ROOT / "slim/slim_metadata.py")["dynamic_metadata"]
    full, slim = FULL["project"], derive({}, SLIM["project"])
    assert full.keys() - slim.keys() == {"name", "dynamic", "license-files"}
    (torch,) = slim["optional-dependencies"]["torch"]
    assert torch.startswith("torch>=")
    assert sorted([*slim["dependencies"], torch]) == sorted(full["dependencies"])
    # An extra that named `inlaid[...]` would install the full distribution over this one.
    assert "inlaid" not in str(slim["optional-dependencies"])
