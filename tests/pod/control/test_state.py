from specrelease_api.blocks import Block, Pair
from specrelease_api.control import Meter
from specrelease_pod.control.disables import Disables
from specrelease_pod.control.state import PodState


def confirm(state, trial, *times):
    pairs = tuple(Pair(ended_at=it, speculative=Block(), baseline=Block()) for it in times)
    state.confirm(state.report.replace(meter=Meter(trial=trial), pairs=pairs))


async def carried(feed, reports):
    return [[pair.ended_at for pair in (await feed.next()).pairs] for _ in range(reports)]


async def test_each_connection_carries_each_of_the_trial_s_pairs_once():
    state = PodState("id", Disables(None))
    confirm(state, "a", 1, 2)
    with state.feed() as first:
        assert await carried(first, 1) == [[1, 2]]
        confirm(state, "a", 3)
        assert await carried(first, 1) == [[3]]
        with state.feed() as second:
            assert await carried(second, 1) == [[1, 2, 3]]


async def test_a_pair_never_travels_under_another_trial_s_name():
    state = PodState("id", Disables(None))
    with state.feed() as feed:
        confirm(state, "a", 1)
        confirm(state, "b", 2)
        assert await carried(feed, 3) == [[], [], [2]]


def test_a_damaged_record_of_disables_does_not_stop_the_pod(tmp_path, caplog):
    (tmp_path / "disables.json").write_text("{")
    assert Disables(tmp_path).unseen == ()
    assert "earlier disables are lost" in caplog.text
