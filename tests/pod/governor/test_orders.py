import pytest

from specrelease_api.control import Directive, Grant, Mode, Seen
from specrelease_api.ladder import Rung
from specrelease_pod.governor.orders import Orders

SEEN = Seen(boot_id="boot", disable_count=0)
UNSEEN = [None, SEEN.replace(boot_id="earlier"), SEEN.replace(disable_count=1)]
BOOTED = Orders("boot", disable_count=0)


def directive(rung, seen=SEEN, **fields):
    return Directive(release_id="id", rung=rung, seen=seen, **fields)


@pytest.mark.parametrize("seen", UNSEEN)
def test_a_directive_that_has_not_seen_the_pod_can_only_lower_its_rung(seen):
    orders = BOOTED.directed(directive(Rung.TARGET_ONLY), 0)
    bold = directive(Rung.ENABLED, seen, grant=Grant(mode=Mode.ON), certify="now")
    assert orders.directed(bold, 0) == orders
    assert orders.directed(directive(Rung.UNLOADED, seen), 0).goal(0) is Rung.UNLOADED


def test_a_disable_holds_until_a_directive_has_seen_its_epoch():
    orders = BOOTED.directed(directive(Rung.ENABLED), 0).disabled()
    assert orders.directed(directive(Rung.ENABLED), 0).goal(0) is Rung.TARGET_ONLY
    seen = SEEN.replace(disable_count=1)
    assert orders.directed(directive(Rung.ENABLED, seen), 0).goal(0) is Rung.ENABLED


def test_a_grant_expires_from_its_receipt_and_only_a_seeing_directive_renews_it():
    grant = Grant(expires_in=5)
    orders = BOOTED.directed(directive(Rung.ENABLED, grant=grant), 100)
    assert (orders.goal(104), orders.goal(105)) == (Rung.ENABLED, Rung.TARGET_ONLY)
    for seen, goal in ((None, Rung.TARGET_ONLY), (SEEN, Rung.ENABLED)):
        assert orders.directed(directive(Rung.ENABLED, seen, grant=grant), 104).goal(106) is goal


def test_neither_expiry_nor_a_disable_raises_a_lower_pod():
    orders = BOOTED.directed(directive(Rung.PRIOR_RELEASE, grant=Grant(expires_in=1)), 0)
    assert orders.goal(9) is orders.disabled().goal(0) is Rung.UNLOADED


def test_a_readiness_event_voids_no_directive_and_excuses_none():
    assert BOOTED.noted().directed(directive(Rung.ENABLED), 0).goal(0) is Rung.ENABLED
    orders = BOOTED.noted().disabled().noted()
    for epoch, goal in ((1, Rung.UNLOADED), (2, Rung.ENABLED), (3, Rung.ENABLED)):
        seen = SEEN.replace(disable_count=epoch)
        assert orders.directed(directive(Rung.ENABLED, seen), 0).goal(0) is goal
