"""Media through the server. URLs point only at a loopback server that the test runs."""

import base64
import http.server
import threading
from urllib.parse import quote_from_bytes

import numpy as np
import pytest
from PIL import Image as Pillow
from pillow_heif import from_pillow

from inlaid import InlaidError
from inlaid.server.settings import Settings
from inlaid.server.sources import Sources, is_public
from tests import tiny
from tests.families import inkling
from tests.media.makers import make_video, make_wav
from tests.server.running import CHAT, asking, data_url, encoded, part, serving

PICTURE = tiny.picture(64, 40, 9)
PNG = encoded(PICTURE)


def fingerprint(server, *content):
    """Equal only if the model saw the same."""
    response = server.call(CHAT, asking(*content, logprobs=True, ignore_eos=True))
    assert response.status == 200, response.text
    return response.json["usage"]["prompt_tokens"], response.json["choices"][0]["logprobs"]


@pytest.fixture(scope="module")
def origin():
    visits = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            visits.append(self.path)
            targets = {
                "/hop": "/picture",
                "/loop": "/loop",
                "/away": f"http://127.0.0.1:{port}/behind",
            }
            self.send_response(302 if self.path in targets else 200)
            self.send_header("Location", targets.get(self.path, ""))
            self.end_headers()
            self.wfile.write(bytes(200_000) if self.path == "/large" else PNG)
            if self.path == "/slow":
                released.wait(60)

        def log_message(self, *_):
            pass

    released = threading.Event()
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as site:
        port, site.visits = site.server_port, visits
        threading.Thread(target=site.serve_forever, daemon=True).start()
        yield site
        released.set()
        site.shutdown()


@pytest.mark.parametrize("kind", ["image", "video"])
def test_every_way_of_sending_bytes_is_one_cached_item(server, tmp_path, kind):
    make_video(tmp_path / "clip.mp4", [np.array(tiny.picture(64, 48, i)) for i in range(20)], 10)
    data = PNG if kind == "image" else (tmp_path / "clip.mp4").read_bytes()
    bare = base64.b64encode(data).decode()
    expected = fingerprint(server, part(kind, data_url(data, "text/plain")))
    misses = server.metric("inlaid_media_cache_misses_total")
    forms = [
        part(kind, bare),
        part(kind, base64.encodebytes(data).decode()),
        part(
            kind, f"DATA:a/b;charset=x;BASE64,{base64.urlsafe_b64encode(data).decode().rstrip('=')}"
        ),
        part(kind, f"data:,{quote_from_bytes(data)}"),
        {"type": f"{kind}_url", f"{kind}_url": bare},
    ]
    forms += [{"type": "input_video", "input_video": {"data": bare}}] * (kind == "video")
    assert all(fingerprint(server, form) == expected for form in forms)
    assert server.metric("inlaid_media_cache_misses_total") == misses
    fewer = {"detail": "low"} if kind == "image" else {"max_frames": 1}
    assert fingerprint(server, part(kind, bare, **fewer))[0] < expected[0]


def test_the_model_sees_what_a_person_sees(server):
    def seen(data):
        return fingerprint(server, part("image", data_url(data)))

    exif = Pillow.Exif()
    exif[0x0112] = 6
    assert seen(encoded(PICTURE.transpose(Pillow.Transpose.ROTATE_90), exif=exif)) == seen(PNG)
    hidden = PICTURE.copy()
    hidden.putalpha(0)
    assert (
        seen(encoded(hidden))
        == seen(encoded(Pillow.new("RGB", PICTURE.size, "white")))
        != seen(PNG)
    )


def test_awkward_pictures_share_one_request(server, tmp_path):
    from_pillow(PICTURE).save(tmp_path / "a.heic")
    files = [
        *(encoded(PICTURE.convert(mode), "JPEG") for mode in ("L", "RGB", "CMYK")),
        *(encoded(PICTURE, kind) for kind in ("WEBP", "AVIF")),
        *(encoded(tiny.picture(*size)) for size in [(1, 1), (257, 27)]),
        encoded(PICTURE.convert("P"), transparency=0),
        (tmp_path / "a.heic").read_bytes(),
    ]
    parts = [part("image", data_url(data), detail="low") for data in files]
    assert fingerprint(server, "<image>", *parts)[0] == fingerprint(server, "x" * 7)[0] + 12 * len(
        files
    )


@pytest.mark.parametrize(
    "address",
    [
        *("127.0.0.1", "127.9.9.9", "0.0.0.0", "10.1.2.3", "172.16.0.1", "192.168.1.1"),
        *("169.254.1.1", "100.64.0.1", "224.0.0.1", "255.255.255.255"),
        *("::1", "::", "fe80::1%1", "fc00::1", "fec0::1", "ff0e::1", "::127.0.0.1"),
        *("::ffff:127.0.0.1", "64:ff9b::10.0.0.1", "2002:7f00:1::"),
    ],
)
def test_addresses_that_are_not_public(address):
    assert not is_public(address)


@pytest.mark.parametrize("address", ["1.2.3.4", "172.32.0.1", "2600::1", "::ffff:1.2.3.4"])
def test_addresses_that_are_public(address):
    assert is_public(address)


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "2130706433", "[::ffff:127.0.0.1]"])
def test_by_default_loopback_is_never_contacted(server, origin, host):
    origin.visits.clear()
    response = server.call(
        CHAT, asking(part("image", f"http://{host}:{origin.server_port}/picture"))
    )
    assert (response.status, origin.visits) == (400, [])
    assert "loopback" in response.text


def test_by_default_no_file_is_read(server, tmp_path):
    (tmp_path / "a.png").write_bytes(PNG)
    for url in (str(tmp_path / "a.png"), (tmp_path / "a.png").as_uri(), f" file:{tmp_path}/a.png"):
        response = server.call(CHAT, asking(part("image", url)))
        assert (response.status, "--allow-media-folder" in response.text) == (400, True)


def test_an_allowed_host_and_folder(tmp_path, smolvlm, origin):
    folder, site = tmp_path / "open", f"http://localhost:{origin.server_port}"
    folder.mkdir()
    for path in (folder / "a b.png", tmp_path / "private.png"):
        path.write_bytes(PNG)
    (folder / "link.png").symlink_to(tmp_path / "private.png")
    flags = "--allow-media-host=localhost", f"--allow-media-folder={folder}", "--max-body=100kB"
    with serving(tmp_path, smolvlm.folder, *flags) as server:
        expected = fingerprint(server, part("image", data_url(PNG)))
        for url in (
            f"{site}/hop",
            "a b.png",
            str(folder / "a b.png"),
            (folder / "a b.png").as_uri(),
        ):
            assert fingerprint(server, part("image", url)) == expected
        refused = {
            f"{site}/away": "loopback",
            f"{site}/loop": "more than 5 times",
            f"{site}/large": "limit of 100,000 bytes",
            "../private.png": "--allow-media-folder",
            "link.png": "--allow-media-folder",
        }
        for url, cause in refused.items():
            assert cause in server.call(CHAT, asking(part("image", url))).json["error"]["message"]
        assert "/behind" not in origin.visits

        (folder / "a b.png").write_bytes(encoded(tiny.picture(64, 40, 1)))
        assert fingerprint(server, part("image", "a b.png")) != expected


@pytest.mark.parametrize("host", ["localhost:9000", "http://localhost", "[::1]:9000"])
def test_an_allowed_host_that_could_never_match_is_refused(host):
    with pytest.raises(InlaidError, match="a name or an address alone"):
        Sources(Settings([], media_hosts=[host]))


def test_every_way_of_sending_sound_gives_the_same(tmp_path):
    inkling.write(tmp_path / "model")
    tone, other = (make_wav((inkling.sound(8000, s) * 32767).astype("i2"), 16_000) for s in (0, 1))
    bare = base64.b64encode(tone).decode()
    forms = [
        part("audio", bare),
        {"type": "input_audio", "input_audio": {"data": bare, "format": "mp3"}},
        {"type": "input_audio", "input_audio": {"data": data_url(tone)}},
    ]
    with serving(tmp_path, tmp_path / "model") as server:
        expected = fingerprint(server, part("audio", data_url(tone)))
        assert [fingerprint(server, form) for form in forms] == [expected] * len(forms)
        assert fingerprint(server, part("audio", data_url(other))) != expected


def test_a_download_that_never_ends_is_cut_off(origin):
    sources = Sources(Settings([], media_hosts=["127.0.0.1"]))
    with pytest.raises(InlaidError, match=r"longer than|timed out"):
        sources.resolve(f"http://127.0.0.1:{origin.server_port}/slow", 10**6, seconds=0.2)
