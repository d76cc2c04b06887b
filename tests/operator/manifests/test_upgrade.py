"""What a newer operator owes to the pods and objects of an older one. These values never change."""

from unittest import mock

import pytest

from specrelease_api.bundle import Bundle, digest_of, release_id
from specrelease_api.pod import DEVICE_VARIABLE, TOKEN_HASH_VARIABLE
from specrelease_api.release import ReleaseSpec
from specrelease_operator.credentials import takes_a_token
from specrelease_operator.manifests.owned import Manifests
from specrelease_operator.manifests.pod_template import serving_template
from tests.api.samples import BUNDLE
from tests.links import ANOTHER, CHART, OURS

SEALED = Bundle.model_validate(BUNDLE | {"runtime": {"image": "frozen:1"}})


def test_the_pod_template_is_as_it_was_so_that_no_pod_rolls():
    spec, labels = ReleaseSpec(bundle=SEALED), {"ours": "1"}
    template = serving_template(
        "chat", spec, SEALED, labels=labels, seal="s", credentials=mock.Mock(token="secret")
    )
    assert digest_of(template).startswith("sha256:3e3579d1806c109b")
    assert release_id(SEALED).startswith("sha256:7fa90fd95cf05c99")


KINDS = {
    "own": ({"method": "ngram"}, {}),
    "stock": ({"method": "ngram"}, {"engine": "llama.cpp", "agentImage": "a"}),
    "drafter": ({"method": "draft", "model": "org/d", "placement": "remote"}, {}),
}


def rendered(kind, generation=None, template=None):
    proposer, runtime = KINDS[kind]
    runtime = runtime | {"image": "i", "imageGeneration": generation}
    sealed = Bundle(target={"model": "org/t"}, proposer=proposer, runtime=runtime)
    release = {"metadata": {"namespace": "a", "name": "chat", "uid": "1"}}
    manifests = Manifests(release, ReleaseSpec(bundle=sealed, template=template), OURS, CHART)
    if sealed.drafts_remotely:
        return manifests.drafter("r", sealed, 1)["spec"]["template"]
    return manifests.deployment("r", sealed, 1, speculative=sealed.runtime.is_stock)["spec"][
        "template"
    ]


@pytest.mark.parametrize(
    ("kind", "released"),
    [
        ("own", "sha256:0a1827234ebc07a9"),
        ("stock", "sha256:36f96ee62fb0c32e"),
        ("drafter", "sha256:27473df33a6271fe"),
    ],
)
def test_a_seal_of_the_first_generation_keeps_its_template_and_its_token(kind, released):
    template = rendered(kind)
    assert digest_of(template).startswith(released) and takes_a_token(template["spec"])


@pytest.mark.parametrize("kind", KINDS)
def test_no_template_makes_a_newer_seals_pods_take_a_token(kind):
    own = {"name": "runtime", "env": [{"name": TOKEN_HASH_VARIABLE, "value": "0" * 64}]}
    for template in (None, {"spec": {"containers": [own]}}):
        spec = rendered(kind, 2, template)["spec"]
        assert not takes_a_token(spec) and OURS.can_direct(spec) and "PRIVATE" not in str(spec)


@pytest.mark.parametrize("generation", [None, 2])
def test_pods_under_another_key_are_known_by_their_template(generation):
    spec = rendered("own", generation)["spec"]
    assert OURS.can_direct(spec) and not ANOTHER.can_direct(spec)


def test_a_stock_pod_is_probed_beside_its_control_port_and_its_engine_holds_no_key():
    engine, agent = rendered("stock", 2)["spec"]["containers"]
    asked = agent["readinessProbe"], engine["lifecycle"]["preStop"]
    assert [it["httpGet"]["port"] for it in asked] == [8004, 8004]
    assert ["identity" in str(it["volumeMounts"]) for it in (engine, agent)] == [False, True]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("generation", [None, 2])
@pytest.mark.parametrize("resource", ["nvidia.com/gpu", "nvidia.com/mig-1g.10gb", "acme.io/nic"])
def test_our_newer_pods_that_ask_for_a_gpu_must_use_it(kind, generation, resource):
    own = {"name": "runtime", "resources": {"limits": {resource: 1}}}
    spec = rendered(kind, generation, {"spec": {"containers": [own]}})["spec"]
    is_told = {"name": DEVICE_VARIABLE, "value": "cuda"} in spec["containers"][0]["env"]
    assert is_told == bool(generation and kind != "stock" and "nvidia" in resource)
