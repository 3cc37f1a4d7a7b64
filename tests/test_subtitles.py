"""The rules of subtitles."""

import re
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from inlaid import InlaidError, Segment, Transcript, Word
from inlaid.results import cues_of
from inlaid.scripts import columns
from inlaid.subtitles import Cue, Limits, cut_into_cues

TEXTS = st.one_of(
    st.from_regex(r" [a-z]{1,9}[,.]?", fullmatch=True),
    st.sampled_from(["你", "好。", "「今日", "เรา", " " + "x" * 90, " é́"]),
)
# The pause before a word, and its length, in hundredths of a second. Times may run back.
WORDS = st.lists(
    st.tuples(
        st.sampled_from([0, 0, 0, -30, 40, 149, 500]), st.sampled_from([0, 20, 45, 900]), TEXTS
    ),
    max_size=60,
)
LIMITS = st.just(Limits()) | st.builds(
    Limits, st.integers(2, 60), st.integers(1, 3), st.floats(0.1, 9)
)


def said(*phrases, language="en"):
    """A transcript in which each word takes 0.3 s. A number is a pause."""
    segments, at = [], 0
    for phrase in phrases:
        if not isinstance(phrase, str):
            at += phrase
            continue
        texts = phrase.split() if language == "en" else re.findall(r".\W?", phrase)
        words = [Word(start=at, end=(at := at + 0.3), text=text, probability=1) for text in texts]
        rest = {"token_ids": [], "logprob": 0, "no_speech": 0, "temperature": 0, "words": words}
        segments.append(Segment(start=words[0].start, end=at, text=phrase, **rest))
    return Transcript(text="", language=language, segments=segments, duration=at + 5)


@given(WORDS, LIMITS)
def test_every_cue_keeps_the_rules_and_every_word_comes_once(drawn, limits):
    spoken, at = [], 100
    for pause, length, text in drawn:
        spoken.append(Cue((start := max(0, at + pause)) / 100, (at := start + length) / 100, text))
    cues = cut_into_cues(spoken, limits)
    assert "".join(cue.text for cue in cues).replace("\n", "").replace(" ", "") == "".join(
        word.text.strip() for word in spoken
    )
    for start, end, text in cues:
        assert 0 < round(1000 * (end - start)) <= round(1000 * limits.max_seconds)
        assert len(lines := text.split("\n")) <= limits.max_lines
        assert all(0 < len(line.strip()) <= columns(line) <= limits.line_width for line in lines)
    assert all(one.end <= other.start for one, other in pairwise(cues))
    for index, word in enumerate(spoken[1:], 1):
        # Words that overlap are moved apart, which can take a little of a silence.
        if (quiet := max(before.end for before in spoken[:index])) + 4 <= word.start:
            assert not any(cue.start < word.start and cue.end > quiet + 3 for cue in cues)


def test_cuts_fall_at_punctuation_and_pauses():
    transcript = said(
        "And so, my fellow Americans, ask not what your country can do for you, ask what you",
        "can do for your country. Mr. Smith said so.",
        4,
        "Thanks.",
    )
    assert [(cue.text, round(cue.start, 1)) for cue in cues_of(transcript, {})] == [
        ("And so, my fellow Americans,\nask not what your country can do for you,", 0),
        ("ask what you can do for your country.\nMr. Smith said so.", 4.2),
        ("Thanks.", 11.8),
    ]
    assert transcript.to_srt().endswith("3\n00:00:11,800 --> 00:00:12,633\nThanks.\n\n")


def test_a_script_without_spaces_gets_none_and_no_line_begins_with_punctuation():
    phrases = (
        "今天的天气非常好、我们一起去公园散步吧。",
        "明天可能会下大雨、所以最好留在家里看书或者听音乐。",
    )
    lines = [
        line for cue in cues_of(said(*phrases, language="zh"), {}) for line in cue.text.split("\n")
    ]
    assert "".join(lines) == "".join(phrases)
    assert all(len(line) <= 21 and line[-1] in "、。" for line in lines)


def test_markup_that_spans_lines_stays_text():
    transcript = said("a <b c> d")
    assert "<\u2060b\nc>" in transcript.to_srt(line_width=4)
    with pytest.raises(InlaidError, match="max_lines must be from 1 to 5"):
        transcript.to_vtt(max_lines=0)
