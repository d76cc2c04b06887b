"""What a newer operator owes to the pods and objects of an older one. These values never change."""

import json
from pathlib import Path

from specrelease_api.bundle import Bundle, digest_of, release_id
from specrelease_api.control import Directive, Grant, Mode
from specrelease_api.release import ReleaseSpec
from specrelease_api.status import Phase
from specrelease_operator.links import read_report
from specrelease_operator.pod_template import serving_template
from tests.api.samples import BUNDLE
from tests.operator.stand_in import ONE_STAGE, Cluster, bundle

SEALED = Bundle.model_validate(BUNDLE | {"runtime": {"image": "frozen:1"}})
FIRST_PROTOCOL = Path(__file__).with_name("protocol_1")


def holds_all_of(new, old):
    if isinstance(old, list):
        return len(new) == len(old) and all(map(holds_all_of, new, old))
    if isinstance(old, dict):
        return all(key in new and holds_all_of(new[key], old[key]) for key in old)
    return new == old


class Older(Cluster):
    def step(self):
        for pod in self.pods.values():
            if pod.report:
                self.report(pod, protocol=1)
        return super().step()


def test_the_pod_template_is_as_it_was_so_that_no_pod_rolls():
    spec, labels = ReleaseSpec(bundle=SEALED), {"ours": "1"}
    template = serving_template("chat", spec, SEALED, labels=labels, seal="s", token="secret")
    assert digest_of(template).startswith("sha256:3e3579d1806c109b")
    assert release_id(SEALED).startswith("sha256:7fa90fd95cf05c99")


def test_the_first_protocols_messages_keep_every_field_and_a_receipt_its_digest():
    text = (FIRST_PROTOCOL / "report.json").read_text()
    report = read_report(text)
    assert report.protocol == 1 and holds_all_of(report.to_json(), json.loads(text))
    assert digest_of(report.receipt.to_json()).startswith("sha256:a4941838e6259c41")
    directive = json.loads((FIRST_PROTOCOL / "directive.json").read_text())
    assert holds_all_of(Directive.model_validate(directive).to_json(), directive)


def test_older_pods_are_promoted_and_rolled_back():
    cluster = Older()
    cluster.promote(bundle(1))
    cluster.promote(bundle(2))
    assert cluster.status.phase is Phase.PROMOTED
    assert cluster.annotate(rollback="true").phase is Phase.ROLLED_BACK


def test_an_older_pod_is_not_granted_what_it_would_misread():
    cluster = Older()
    cluster.apply(bundle(), canary=ONE_STAGE | {"replay": {}})
    (directive,) = cluster.plan.directives.values()
    assert directive.grant == Grant(mode=Mode.OFF, trial=cluster.plan.trial)
    assert cluster.condition("Stalled").reason == "RuntimeTooOld"
