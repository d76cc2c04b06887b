from specrelease_api.drafter import DRAFTER_COMMAND
from specrelease_api.release import ReleaseSpec
from specrelease_operator.manifests.drafter_template import drafter_template
from tests.links import OURS

BUNDLE = {
    "target": {"model": "org/target"},
    "proposer": {"method": "draft", "model": "org/draft", "placement": "remote"},
}
SERVING = {"metadata": {"labels": {"app": "chat"}}, "spec": {"nodeSelector": {"gpu": "large"}}}


def template(**more):
    spec = ReleaseSpec.model_validate({"bundle": BUNDLE, "template": SERVING} | more)
    return drafter_template(
        "chat", spec, spec.bundle, labels={"ours": "1"}, seal="s", credentials=OURS
    )


def test_a_drafter_takes_the_serving_pods_settings_but_no_label_that_a_service_may_select():
    made = template()
    assert made["metadata"]["labels"] == {"ours": "1"}
    assert made["spec"]["nodeSelector"] == {"gpu": "large"}
    assert made["spec"]["automountServiceAccountToken"] is False
    assert made["spec"]["containers"][0]["command"] == list(DRAFTER_COMMAND)


def test_its_own_template_replaces_theirs():
    assert "nodeSelector" not in template(drafter={"template": {"spec": {}}})["spec"]
