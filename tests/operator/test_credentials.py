from specrelease_api.bundle import digest_of
from specrelease_api.names import CONTROL_SUBJECT
from specrelease_operator.credentials import ControlKey
from tests.links import ANOTHER, KEY, OURS


def release(uid, namespace="a"):
    return {"metadata": {"namespace": namespace, "name": "chat", "uid": uid}}


def left_behind(credentials):
    return [{"metadata": {"annotations": {CONTROL_SUBJECT: credentials.subject}}}]


def test_a_release_made_again_keeps_the_token_of_the_pods_that_it_finds():
    first = KEY.grant(release("1"), [])
    assert first.token == OURS.token != KEY.grant(release("2"), []).token
    assert KEY.grant(release("2"), left_behind(first)) == first


def test_a_release_cannot_claim_the_token_of_one_in_another_namespace():
    theirs = KEY.grant(release("1"), [])
    assert KEY.grant(release("2", "b"), left_behind(theirs)).token == ANOTHER.token


def test_any_operator_with_the_key_derives_the_very_same_credentials():
    again = ControlKey(b"k" * 32).grant(release("1"), [])
    assert again.token.startswith("707db812ff6c5408")
    assert again.drafter_key("r", is_first_generation=True).startswith("b38929c5b4ae3fe6")
    certificates = [again.operator.certificate, again.pod.certificate]
    assert digest_of(certificates).startswith("sha256:12a380171de81d1b")


def test_each_revision_of_each_release_has_a_drafter_key_of_its_own():
    keys = [
        it.drafter_key(id_, is_first_generation=False) for it in (OURS, ANOTHER) for id_ in "ab"
    ]
    assert len({*keys, OURS.drafter_key("a", is_first_generation=True)}) == 5
