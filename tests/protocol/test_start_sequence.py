import dataclasses

import pytest

from tidemill.common.attempt_key import AttemptKey
from tidemill.protocol.framing import Decoder, encode
from tidemill.protocol.messages import Start
from tidemill.protocol.start_sequence import NextStart, StartSequence

FIRST = Start(AttemptKey("1.0", 1, 0), ["a"], {"INDEX": "0", "SAME": "x"}, inherited={"HOME": "/home/ada"})
SECOND = FIRST.but(key=AttemptKey("1.1", 1, 0), argv=["b"], env={"INDEX": "1", "SAME": "x"})


def carry(*starts):
    """Returns the messages, and what the agent makes of them."""
    sender, receiver, sent = StartSequence(), StartSequence(), []
    for start in starts:
        [frame] = Decoder().feed(encode(sender.shorten(start)))
        sender.last = start
        sent.append(frame.message)
    return sent, [receiver.expand(message) for message in sent]


def test_the_next_member_travels_as_what_differs():
    sent, received = carry(FIRST, SECOND, FIRST)
    assert sent[1] == NextStart(SECOND.key, ["b"], {"INDEX": "1"})
    assert received == [FIRST, SECOND, FIRST]


@pytest.mark.parametrize("env", [{"INDEX": "1"}, {"INDEX": "1", "SAME": "x", "NEW": ""}])
def test_a_variable_that_one_job_lacks_is_not_passed_on(env):
    starts = [FIRST, SECOND.but(env=env), FIRST]
    assert carry(*starts)[1] == starts


@pytest.mark.parametrize(
    "name", sorted({x.name for x in dataclasses.fields(Start)} - set(vars(NextStart(0, 0, 0))))
)
def test_any_other_difference_sends_the_whole_start(name):
    sequence, other = StartSequence(), SECOND.but(**{name: object()})
    sequence.last = FIRST
    assert sequence.shorten(other) is other


def test_a_connection_cannot_begin_with_a_shortened_start():
    with pytest.raises(ConnectionError):
        StartSequence().expand(NextStart(FIRST.key, [], {}))
