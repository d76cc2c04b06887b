from specrelease_api.blocks import MOST_PAIRS
from specrelease_api.control import Meter, Report
from specrelease_api.ladder import Rung
from specrelease_operator.links import Links
from tests.api.samples import pairs
from tests.links import OURS


def test_a_trial_keeps_its_first_pairs_and_a_holdback_its_latest_apart_from_them():
    links, many = Links(None, OURS, lambda: None), pairs(MOST_PAIRS + 2, gain=0)
    held_back = tuple(pair.replace(holdback=True, pod="a") for pair in many)
    report = Report(release_id="id", boot_id="b", rung=Rung.ENABLED, meter=Meter(trial="2-full"))
    for _ in range(2):  # As after a reconnection.
        links.keep_pairs(
            report.replace(pairs=many + tuple(it.replace(pod=None) for it in held_back)), "a"
        )
    assert links.pairs() == {"2-full": many[:MOST_PAIRS], "id": held_back[2:]}
