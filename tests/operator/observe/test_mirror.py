from itertools import permutations

from specrelease_operator.observe.mirror import Mirror


def pod(version, uid="first", name="a"):
    return {"metadata": {"name": name, "uid": uid, "resourceVersion": str(version)}}


def test_in_whatever_order_it_is_told_it_ends_with_the_latest():
    tellings = (
        lambda it: it.take(pod(9)),
        lambda it: it.take_list([pod(9), pod(8, "other", "b")], 10),
        lambda it: it.take(pod(7, "earlier", "c")),
        lambda it: it.drop("b", 11),
        lambda it: it.drop("a", 12),
        lambda it: it.take(pod(100, "second")),
    )
    for order in permutations(tellings):
        mirror = Mirror()
        for tell in order:
            tell(mirror)
        assert mirror.items == [pod(100, "second")]


def test_the_echo_of_a_write_is_no_news_unless_the_write_ended_it():
    mirror = Mirror()
    assert mirror.take(pod(5)) and not mirror.take(pod(5))
    assert mirror.drop("a", 5) and not mirror.items


def test_a_late_watch_does_not_bring_back_what_was_not_found():
    mirror = Mirror()
    mirror.drop("a", 7)
    assert not mirror.take(pod(6)) and not mirror.items


def test_a_list_from_a_restored_etcd_replaces_all_that_was_known():
    mirror = Mirror()
    mirror.take_list([pod(90), pod(80, "other", "b")], 100)
    mirror.take_list([pod(5)], 10)
    assert mirror.items == [pod(5)] and mirror.take(pod(11))
