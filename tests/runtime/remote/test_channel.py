import pytest

from specrelease_runtime.remote import channel
from specrelease_runtime.remote.channel import Channel, LinkError


def ends():
    return Channel("key", is_drafter=False), Channel("key", is_drafter=True)


def shake_hands(target, drafter):
    for _ in range(2):
        drafter.feed(target.outgoing())
        target.feed(drafter.outgoing())
    return target, drafter


def test_frames_arrive_whole_however_the_bytes_are_cut():
    (target, drafter), frames = shake_hands(*ends()), [b"a", b"long" * 50_000, b"c"]
    for frame in frames:
        target.write(frame)
    sent, taken = target.outgoing(), []
    for start in range(0, len(sent), 999):
        drafter.feed(sent[start : start + 999])
        taken += iter(lambda: drafter.next_frame(1 << 20), None)
    assert taken == frames


def test_a_frame_over_the_limit_is_refused():
    target, drafter = shake_hands(*ends())
    target.write(b"12345")
    drafter.feed(target.outgoing())
    with pytest.raises(LinkError, match="over the limit"):
        drafter.next_frame(4)


def test_another_version_makes_no_link(monkeypatch):
    target, _ = ends()
    monkeypatch.setattr(channel, "_PROTOCOL", "specrelease-drafter/99")
    with pytest.raises(LinkError, match="version"):
        shake_hands(target, ends()[1])
