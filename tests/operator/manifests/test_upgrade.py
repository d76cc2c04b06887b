"""What a newer operator owes to the pods and objects of an older one. These values never change."""

from specrelease_api.bundle import Bundle, digest_of, release_id
from specrelease_api.release import ReleaseSpec
from specrelease_operator.manifests.pod_template import serving_template
from tests.api.samples import BUNDLE

SEALED = Bundle.model_validate(BUNDLE | {"runtime": {"image": "frozen:1"}})


def test_the_pod_template_is_as_it_was_so_that_no_pod_rolls():
    spec, labels = ReleaseSpec(bundle=SEALED), {"ours": "1"}
    template = serving_template("chat", spec, SEALED, labels=labels, seal="s", token="secret")
    assert digest_of(template).startswith("sha256:3e3579d1806c109b")
    assert release_id(SEALED).startswith("sha256:7fa90fd95cf05c99")
