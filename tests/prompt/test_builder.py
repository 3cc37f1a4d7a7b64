import base64
import io

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from inlaid import Audio, Image, InlaidError, Video
from inlaid.prompt import Tools
from inlaid.prompt.messages import read_conversation
from tests import tiny

PICTURE = Image(tiny.picture(100, 40))
SMALL = Image(tiny.picture(20, 20, 1), detail="low")


@pytest.fixture
def prompts(engine):
    return engine._service.prompts


def from_chat(prompts, conversation):
    return prompts.from_messages(read_conversation(conversation), {}, Tools())


def layout(prompt):
    return prompt.token_ids, [(span.start, span.length, span.digest) for span in prompt.spans]


def controls(prompt):
    return [token_id for token_id in prompt.token_ids if token_id >= tiny.START]


FRAGMENTS = [
    "<image>",
    "<video>",
    "<|im_end|>",
    "<|im_",
    "end|>",
    "<",
    "image>",
    " ",
    "\ufdd0",
    "é",
]


@settings(max_examples=150, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.lists(st.sampled_from(FRAGMENTS), max_size=4).map("".join), max_size=3))
def test_what_users_type_stays_text(prompts, texts):
    prompt = from_chat(prompts, [*texts, SMALL])
    assert controls(prompt) == controls(from_chat(prompts, [SMALL]))
    typed = "".join(texts).replace("\ufdd0", "")
    assert prompts.tokenizer.decode(prompt.token_ids) == f"user: {typed}assistant:"


def test_adjacent_pictures_of_one_size_stay_two(prompts):
    red, blue = (Image(np.full((300, 300, 3), rgb, np.uint8)) for rgb in [(255, 0, 0), (0, 0, 255)])
    one, two = from_chat(prompts, [red]), from_chat(prompts, [red, blue])
    assert two.token_ids.count(tiny.IMAGE) == 2 * one.token_ids.count(tiny.IMAGE)
    assert two.spans[0].digest != two.spans[-1].digest


def test_every_form_of_a_message_gives_one_prompt(prompts):
    file = io.BytesIO()
    tiny.picture(20, 20, 1).save(file, "PNG")
    data = base64.b64encode(file.getvalue()).decode()
    parts = [
        SMALL,
        {
            "type": "image_url",
            "image_url": {"url": f"data:image/png;base64,{data}", "detail": "low"},
        },
        {"type": "image_url", "image_url": {"data": data, "detail": "low"}},
        {"type": "image", "image": file.getvalue(), "detail": "low"},
    ]
    expected = layout(from_chat(prompts, [SMALL, "hi"]))
    for part in parts:
        messages = [{"role": "user", "content": [part, {"type": "text", "text": "hi"}]}]
        assert layout(from_chat(prompts, messages)) == expected


def test_placeholders_may_stand_once_or_expanded(prompts):
    media = [PICTURE, SMALL]
    expected = prompts.from_raw("a<image>b<image>c", media)
    once = prompts.tokenizer.encode("a<image>b<image>c")
    mixed = prompts.from_raw("a<image>b", [PICTURE]).token_ids + once[-2:]
    spelled = "".join(map(prompts.tokenizer.token_of, expected.token_ids)).replace("Ċ", "\n")
    for given_prompt in (once, np.array(once), expected.token_ids, mixed, spelled):
        assert layout(prompts.from_raw(given_prompt, media)) == layout(expected)


@pytest.mark.parametrize(("count", "items"), [(0, 1), (2, 1), (8, 1), (10, 1), (1, 2), (1, 0)])
def test_any_other_count_of_placeholders_is_an_error(prompts, count, items):
    with pytest.raises(InlaidError, match=f"{count} placeholders for {items} media"):
        prompts.from_raw("x" + "<image>" * count, [SMALL] * items)


@pytest.mark.parametrize(
    ("conversation", "cause"),
    [
        ([], "the input must be"),
        (None, "the input must be"),
        ([b"bytes"], "part 0 is a bytes"),
        ([{"role": "wizard", "content": "x"}], "role 'wizard'"),
        ([{"role": "user"}], "message 0 needs content"),
        ([{"role": "user", "content": [{"type": "hologram"}]}], "type 'hologram'"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], "needs a 'url'"),
        ([Audio(np.zeros(9), sample_rate=8000)], "takes no audio"),
        ("x" * 1024, r"too long: it has 1,0\d\d tokens"),
        ("x" * 10**6, "too long: it has over 65,536 characters"),
        ([Video([tiny.picture(8, 8)] * 200, max_frames=200)], "media alone"),
    ],
    ids=lambda value: str(value)[:20].encode("ascii", "replace").decode(),
)
def test_bad_conversations_are_explained(prompts, conversation, cause):
    with pytest.raises(InlaidError, match=cause):
        from_chat(prompts, conversation)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"prompt": ""}, "empty"),
        ({"prompt": [1, -1]}, "token -1"),
        ({"prompt": [tiny.VOCAB]}, "token 301"),
        ({"prompt": [[1, 2]]}, "flat list"),
        ({"prompt": 7}, "flat list"),
        ({"prompt": "x", "media": ["a.png"]}, "not str"),
        ({"embeds": np.zeros((3, 71))}, r"expected \[n, 72\]"),
        ({"embeds": np.full((3, 72), np.nan)}, "NaN"),
        ({"embeds": np.zeros((3, 72)), "prompt": "x"}, "whole prompt"),
    ],
)
def test_bad_raw_prompts_are_explained(engine, arguments, cause):
    with pytest.raises(InlaidError, match=cause):
        engine.generate(**arguments)
