import pytest

from specrelease_runtime.remote.channel import GREETING, LENGTH, Channel, LinkError, greeting


def ends(key="key"):
    ours, theirs = greeting(), greeting()
    return Channel("key", ours, theirs), Channel(key, theirs, ours)


def test_a_frame_hides_its_text_and_opens_once_at_the_other_end():
    target, drafter = ends()
    body = target.encrypt(b"a prompt")[LENGTH.size :]
    assert b"prompt" not in body and drafter.open(body) == b"a prompt"
    for wrong_end in (drafter, target, ends()[1]):
        with pytest.raises(LinkError):
            wrong_end.open(body)


def test_a_frame_of_another_key_or_altered_does_not_open():
    for (target, drafter), suffix in ((ends("other"), b""), (ends(), b"!")):
        with pytest.raises(LinkError):
            drafter.open(target.encrypt(b"a prompt")[LENGTH.size :] + suffix)


def test_another_version_is_named():
    with pytest.raises(LinkError, match="version 1"):
        Channel("key", greeting(), GREETING.pack(b"SRDR", 1, bytes(32)))
