"""What an event loop is woken for while it rests."""

import asyncio

import pytest

from inlaid import Delta, InlaidError
from inlaid.core.client import _Mailbox, _Message

NEVER = 1e9  # Seconds. Rests end on a grid, whose next line is then years away.


def token(number):
    return _Message(0, Delta(token_ids=[number]), is_last=False)


async def resting(seconds):
    """A mailbox that has delivered its first token, and a wait for the next."""
    mailbox = _Mailbox(seconds)
    mailbox.put(token(0))
    assert await asyncio.wait_for(mailbox.take(), 60) == [token(0)]
    return mailbox, asyncio.ensure_future(mailbox.take())


@pytest.mark.parametrize("last", [Delta(reply="the whole answer"), InlaidError("it failed")])
def test_tokens_are_held_until_the_answer_ends(last):
    async def scenario():
        mailbox, taking = await resting(NEVER)
        for number in (1, 2):
            mailbox.put(token(number))
            await asyncio.sleep(0.01)
        assert not taking.done()
        mailbox.put(ending := _Message(0, last, is_last=True))
        assert await asyncio.wait_for(taking, 60) == [token(1), token(2), ending]

    asyncio.run(scenario())


@pytest.mark.parametrize("delay", [0, 0.1], ids=["during the rest", "after it"])
def test_no_token_waits_for_another(delay):
    async def scenario():
        mailbox, taking = await resting(0.02)
        await asyncio.sleep(delay)
        mailbox.put(token(1))
        assert await asyncio.wait_for(taking, 60) == [token(1)]

    asyncio.run(scenario())
