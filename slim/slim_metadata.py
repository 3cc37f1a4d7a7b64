"""Derives inlaid-slim's metadata from inlaid's, so that each fact is written once."""

import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]
SAME_FIELDS = ("description", "license", "requires-python", "scripts")
DEVELOPMENT_EXTRAS = ("lint", "test")


def build_state(state: str) -> None:
    """scikit-build-core's hook: refuses to make a source archive, which would lack the sources."""
    if state == "sdist":
        raise SystemExit("inlaid's source archive contains inlaid-slim; build slim with --wheel")


def dynamic_metadata(settings: Mapping[str, Any], project: Mapping[str, Any]) -> dict[str, Any]:
    """scikit-build-core's hook: returns the dynamic fields of slim's `project`, but its version."""
    full = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    torch = [line for line in full["dependencies"] if re.match(r"torch(?![\w.-])", line)]
    extras = full["optional-dependencies"]
    extras = {name: extras[name] for name in extras if name not in DEVELOPMENT_EXTRAS}
    readme = (ROOT / full["readme"]).read_text("utf-8")
    return {field: full[field] for field in SAME_FIELDS} | {
        "dependencies": [line for line in full["dependencies"] if line not in torch],
        "optional-dependencies": extras | {"torch": torch, "verify": torch + extras["verify"]},
        "readme": {"text": readme, "content-type": "text/markdown"},
    }
