import copy

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from specrelease_operator.traffic.http_route import Backends

OURS = Backends("team", "chat", "chat-candidate", 8000)
FILTER = {"type": "RequestHeaderModifier", "requestHeaderModifier": {"remove": ["a"]}}
LOOKALIKES = [
    {"name": "chat", "namespace": "other", "weight": 7},
    {"name": "chat", "kind": "ServiceImport", "group": "multicluster.x-k8s.io", "weight": 3},
]


def route(*rules):
    return {"metadata": {"name": "r"}, "spec": {"rules": [{"backendRefs": it} for it in rules]}}


def weights(document, rule=0):
    return [(it["name"], it["weight"]) for it in document["spec"]["rules"][rule]["backendRefs"]]


@settings(derandomize=True, max_examples=50)
@given(st.lists(st.integers(0, 10_000), min_size=1, max_size=4), st.sampled_from([1, 3, 50, 100]))
def test_alone_in_a_rule_any_share_is_exact_and_setting_it_again_changes_nothing(shares, weight):
    document = written = route([{"name": "chat", "port": 8000, "weight": weight}])
    for hundredths in shares:
        document = OURS.split(document, hundredths / 100)
        stable, candidate = (
            dict(weights(document)).get(it, 0) for it in ("chat", "chat-candidate")
        )
        assert candidate * 10_000 == hundredths * (stable + candidate)
        assert OURS.read(document).percent == hundredths / 100
        assert OURS.split(document, hundredths / 100) == document
    assert OURS.split(document, 0) == OURS.split(document, None) == written


def test_other_backends_and_rules_keep_all_that_they_had():
    ours = {"name": "chat", "port": 8000, "weight": 80, "filters": [FILTER]}
    before = route([LOOKALIKES[0], ours, LOOKALIKES[1]], [{"name": "chat-candidate"}], [])
    untouched = copy.deepcopy(before)
    after = OURS.split(before, 25)
    assert before == untouched
    assert weights(after) == [("chat", 7), ("chat", 60), ("chat-candidate", 20), ("chat", 3)]
    assert after["spec"]["rules"][0]["backendRefs"][2]["filters"] == [FILTER]
    assert after["spec"]["rules"][1:] == before["spec"]["rules"][1:]
    assert OURS.split(after, None) == before


def test_a_candidate_that_the_user_listed_stays_where_it_is():
    listed = route([{"name": "chat-candidate", "weight": 0}, {"name": "chat", "weight": 100}])
    assert OURS.split(listed, 0) == listed
    assert OURS.split(OURS.split(listed, 0.25), 0) == listed
    assert weights(OURS.split(listed, 5)) == [("chat-candidate", 5), ("chat", 95)]


def test_a_share_that_a_shared_rule_cannot_express_is_rounded_down():
    after = OURS.split(route([{"name": "chat", "weight": 4}, {"name": "other", "weight": 1}]), 30)
    assert (OURS.read(after).percent, OURS.read(after).least_percent) == (25, 25)


@pytest.mark.parametrize("document", [route(LOOKALIKES), {"metadata": {"name": "r"}, "spec": {}}])
def test_a_route_without_our_service_is_named_and_left_alone(document):
    assert "Service chat" in OURS.read(document).problem
    assert OURS.split(document, 10) == document


def test_weights_that_were_written_in_mid_canary_are_the_ones_that_come_back():
    document = OURS.split(route([{"name": "chat", "weight": 100}]), 0.25)
    document["spec"] = route([{"name": "chat", "weight": 7}])["spec"]
    assert weights(OURS.split(OURS.split(document, 0.25), 0)) == [("chat", 7)]


def test_another_port_of_the_service_keeps_its_traffic_and_gets_back_what_was_taken():
    main, other = ({"name": "chat", "port": port, "weight": 10} for port in (8000, 9000))
    taken = [other | {"weight": 9}, other | {"name": "chat-candidate", "weight": 1}]
    after = OURS.split(route([main], [other], taken), 10)
    assert after["spec"]["rules"][1:] == route([other], [other])["spec"]["rules"]
    assert "port 8000" in OURS.read(route([other])).problem


def test_what_a_gateway_says_of_the_route_as_it_now_is_is_quoted():
    document = route([{"name": "chat"}])
    assert "timeouts.request" in OURS.read(document).warning
    document["spec"]["rules"][0]["timeouts"] = {"request": "0s"}
    said = {"status": "False", "reason": "Why", "message": "so", "observedGeneration": 2}
    conditions = [said | {"type": it} for it in ("Accepted", "ResolvedRefs")]
    document["status"] = {"parents": [{"parentRef": {"name": "edge"}, "conditions": conditions}]}
    document["metadata"]["generation"] = 2
    read = OURS.read(document)
    assert "Accepted: False, Why: so" in read.problem and "ResolvedRefs: False" in read.warning
    document["metadata"]["generation"] = 3
    assert (OURS.read(document).problem, OURS.read(document).warning) == (None, None)


def rule_for(path, weight, service="chat"):
    backend = {"name": service, "port": 8000, "weight": weight}
    return {"matches": [{"path": {"value": path}}], "backendRefs": [backend]}


def with_rules(document, rules):
    return document | {"spec": {"rules": rules}}


@pytest.mark.parametrize(
    "edit",
    [
        lambda rules: [rule_for("/new", 10), *rules],
        lambda rules: [rule_for("/docs", 1, "docs"), *rules],
        lambda rules: rules[1:],
        lambda rules: rules[::-1],
        lambda rules: [rules[0], rules[1] | {"matches": [{"path": {"value": "/c"}}]}],
        lambda rules: [rules[0] | {"matches": [{"method": "GET"}]}, *rules],
    ],
    ids=["inserted", "another's inserted", "removed", "moved", "matches edited", "copied"],
)
def test_written_weights_come_back_however_rules_are_edited_in_mid_canary(edit):
    rules = [rule_for("/a", 1), rule_for("/b", 10)]  # A tenth makes both 9 and 1.
    during = OURS.split(with_rules(route(), rules), 10)
    edited = with_rules(during, edit(during["spec"]["rules"]))
    for document in (edited, OURS.split(edited, 10), OURS.split(edited, 0.25)):
        assert OURS.split(document, 0) == with_rules(route(), edit(rules))


def test_two_releases_share_a_route_and_each_keeps_its_own_note():
    theirs = Backends("team", "code", "code-candidate", 8000)
    written = with_rules(route(), [rule_for("/a", 1), rule_for("/b", 2, "code")])
    one = OURS.split(written, 10)
    assert theirs.split(one, 0) == one
    both = theirs.split(one, 1)
    assert OURS.split(both, 10) == both
    assert theirs.split(OURS.split(both, 0), 0) == written
