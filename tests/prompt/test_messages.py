import pytest

from inlaid import Image, InlaidError
from inlaid.prompt.messages import read_conversation
from tests import tiny


@pytest.mark.parametrize(
    "content",
    [
        Image("a.png", detail="low"),
        [{"type": "image_url", "image_url": {"url": "a.png", "detail": "low"}}],
        [{"type": "image_url", "image_url": {"url": "a.png"}, "detail": "low"}],
        [{"type": "image_url", "image_url": "a.png", "detail": "low"}],
        [{"type": "image", "image": "a.png", "detail": "low", "text": None}],
        [{"type": "image", "path": "a.png", "detail": "low"}],
    ],
)
def test_an_option_is_found_wherever_it_stands(content):
    (message,) = read_conversation([{"role": "user", "content": content}])
    assert [(item.source, item.detail) for item in message.parts] == [("a.png", "low")]


@pytest.mark.parametrize(
    ("part", "cause"),
    [
        ({"type": "image_url", "image_url": {"url": "a", "details": "low"}}, "field 'details'"),
        ({"type": "video", "video": "a", "nframes": 4}, "'nframes'; its options are fps"),
        (tiny.picture(8, 8), "Pillow image; wrap it in inlaid.Image"),
    ],
)
def test_a_mistaken_part_is_explained(part, cause):
    with pytest.raises(InlaidError, match=cause):
        read_conversation([part])


def test_a_sound_track_can_be_chosen():
    (message,) = read_conversation([{"type": "audio_url", "audio_url": {"url": "a", "track": 2}}])
    assert message.parts[0].track == 2


@pytest.mark.parametrize("content", [None, "", []])
def test_a_tool_may_have_nothing_to_say(content):
    (message,) = read_conversation([{"role": "tool", "content": content}])
    assert message.parts == [""]
