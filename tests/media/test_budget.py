"""Who waits for whom, when decoders compete for memory."""

import threading
from contextlib import suppress

import pytest

from inlaid import Image, cancellation
from inlaid.media import budget
from tests import tiny
from tests.media.makers import make_image
from tests.server.running import until

MiB = 1 << 20


class Decoder(threading.Thread):
    """Makes its claims in turn, and holds the last until it is told to leave."""

    def __init__(self, *claims, is_video=False):
        super().__init__(daemon=True)
        self.claims, self.is_video = claims, is_video
        self.granted, self.left = threading.Event(), threading.Event()

    def run(self):
        with suppress(cancellation.Cancelled), cancellation.stopped_by(self.left), budget.lease():
            for nbytes in self.claims:
                budget.claim(nbytes, is_video=self.is_video)
            self.granted.set()
            self.left.wait()

    def leave(self):
        self.left.set()
        self.join(30)
        assert not self.is_alive()


def waiting():
    lanes = budget._SMALL_PICTURES, budget._LARGE_PICTURES, budget._VIDEOS
    return sum(len(lane._queue) for lane in lanes)


@pytest.fixture
def decode():
    """Starts a decoder, and returns once it has its claim or is in line for it."""
    started = []

    def start(*claims, **options):
        before = waiting()
        started.append(decoder := Decoder(*claims, **options))
        decoder.start()
        until(lambda: decoder.granted.wait(0.05) or waiting() > before)
        return decoder

    yield start
    for decoder in started:
        decoder.leave()


def test_large_pictures_wait_in_order_and_small_ones_pass_them(decode):
    first, huge, later, small = (decode(size * MiB) for size in (400, 9000, 100, 1))
    assert [d.granted.is_set() for d in (first, huge, later, small)] == [True, False, False, True]
    first.leave()
    assert huge.granted.wait(30)
    assert not later.granted.is_set()
    huge.leave()
    assert later.granted.wait(30)


def test_videos_leave_room_for_pictures(decode):
    videos = [decode(300 * MiB, is_video=True) for _ in range(2)]
    assert [video.granted.is_set() for video in videos] == [True, False]
    assert decode(150 * MiB).granted.is_set()


def test_a_cancelled_decoder_leaves_the_line(decode):
    _, second, third = (decode(size * MiB) for size in (400, 400, 100))
    second.leave()
    assert third.granted.wait(30)
    assert not second.granted.is_set()


def test_claims_that_grow_do_not_deadlock(decode):
    first, second = (decode(200 * MiB, 600 * MiB) for _ in range(2))
    first.leave()
    assert second.granted.wait(30)


def test_an_engines_picture_waits_for_room_and_gives_it_back(engine, decode):
    others = [decode(1) for _ in range(4)]
    picture = Image(make_image(tiny.picture(40, 40), "PNG"))
    asking = threading.Thread(target=lambda: engine.chat([picture], max_tokens=1))
    asking.start()
    until(waiting, seconds=30)
    others[0].leave()
    asking.join(30)
    assert not asking.is_alive()
    assert decode(1).granted.is_set()
