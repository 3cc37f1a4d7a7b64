"""What the command line does differently on Windows, where that can be shown on any system."""

import io
from types import SimpleNamespace

import pytest

from inlaid.cli import chat, flags, streams


@pytest.mark.parametrize(
    ("separator", "typed", "paths"),
    [
        (
            "\\",
            r'''C:\a\#1.jpg Jo's.png "D:\b c.png"''',
            [r"C:\a\#1.jpg", "Jo's.png", r"D:\b c.png"],
        ),
        ("/", r"/a/b\ c.jpg '#1 d.png' #2.png", ["/a/b c.jpg", "#1 d.png", "#2.png"]),
    ],
)
def test_paths_are_split_as_the_system_quotes_them(monkeypatch, separator, typed, paths):
    monkeypatch.setattr(chat, "os", SimpleNamespace(sep=separator))
    assert chat._paths(typed) == paths


def test_patterns_are_expanded(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(flags, "sys", SimpleNamespace(platform="win32"))
    for name in "b.jpg", "a.jpg", "1.png", "[1].png":
        (tmp_path / name).touch()
    kept = ["[1].png", "*.gif", "https://example.com/a.jpg?b"]
    assert flags._expand_patterns(["*.jpg", *kept]) == ["a.jpg", "b.jpg", *kept]


def test_a_redirected_stream_loses_no_script(monkeypatch):
    file = io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True)
    system = SimpleNamespace(platform="win32", stdin=None, stdout=file, stderr=None)
    monkeypatch.setattr(streams, "sys", system)
    monkeypatch.delenv("PYTHONIOENCODING", raising=False)
    streams.use_utf8()
    file.write("猫")
    assert file.buffer.getvalue() == "猫".encode()
