from specrelease_api.names import CONTROL_SUBJECT
from specrelease_operator.tokens import ControlKey

KEY = ControlKey(b"k" * 32)


def release(uid, namespace="a"):
    return {"metadata": {"namespace": namespace, "name": "chat", "uid": uid}}


def left_behind(credentials):
    return [{"metadata": {"annotations": {CONTROL_SUBJECT: credentials.subject}}}]


def test_a_release_made_again_keeps_the_token_of_the_pods_that_it_finds():
    first = KEY.grant(release("1"), [])
    assert first.token == KEY.token_for("1") != KEY.grant(release("2"), []).token
    assert KEY.grant(release("2"), left_behind(first)) == first


def test_a_release_cannot_claim_the_token_of_one_in_another_namespace():
    theirs = KEY.grant(release("1"), [])
    assert KEY.grant(release("2", "b"), left_behind(theirs)).token == KEY.token_for("2")
