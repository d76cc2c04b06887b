"""The Argo CD health check, as the docs give it."""

import lupa.lua51
import pytest
import yaml

from specrelease_api.release import ReleaseSpec
from tests.manual import blocks
from tests.operator.stand_in import ONE_STAGE, Cluster, bundle

(BLOCK,) = [it for it in blocks("docs/gitops.md", "yaml") if "argocd-cm" in it]
(SCRIPT,) = [text for key, text in yaml.safe_load(BLOCK)["data"].items() if ".health." in key]


def health(cluster, generation=1):
    lua, spec = lupa.lua51.LuaRuntime(), ReleaseSpec.model_validate(cluster.spec).to_json()
    stored = {
        "metadata": {"generation": generation},
        "spec": spec,
        "status": cluster.status.to_json(),
    }
    lua.globals().obj = lua.table_from(stored, recursive=True)
    return lua.execute(SCRIPT)["status"]


@pytest.mark.parametrize(("gain", "ending"), [(0.5, "Healthy"), (-0.5, "Degraded")])
def test_it_follows_a_release_from_its_first_apply_to_its_verdict(gain, ending):
    cluster = Cluster(spec={"bundle": bundle()})
    assert health(cluster) == "Progressing"
    cluster.step()
    assert health(cluster) == "Progressing"
    cluster.apply(canary=ONE_STAGE | {"paused": False})
    assert (health(cluster), health(cluster, generation=2)) == ("Healthy", "Progressing")
    cluster.apply(canary=ONE_STAGE | {"paused": True})
    assert health(cluster) == "Suspended"
    cluster.apply(canary=ONE_STAGE)
    cluster.measure(10, gain)
    assert health(cluster) == ending


def test_a_release_whose_spec_is_not_what_serves_is_not_healthy():
    cluster = Cluster()
    cluster.promote(bundle(1), canary=ONE_STAGE | {"paused": False})
    cluster.apply(bundle(2))
    assert health(cluster) == "Progressing"
    cluster.hold("Approval")
    cluster.measure(10, 0.5)
    assert health(cluster) == "Suspended"
    cluster.annotate(rollback="true")
    assert health(cluster) == "Degraded"
    cluster.apply(bundle(1))
    assert health(cluster) == "Healthy"
