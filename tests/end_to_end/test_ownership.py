"""Deleting, replacing, orphaning and restoring a release, and stopping one. In order."""

import json
from contextlib import contextmanager
from dataclasses import replace

import pytest
from kubernetes.aio.client import ApiClient
from typer.testing import CliRunner

from hack.support.kubectl import is_steady, wait_for
from hack.support.tiny import write_checkpoint
from specrelease_api.ladder import Rung
from specrelease_api.names import PROMOTE, RECORD, RELEASE_LABEL, RETRY, ROLLBACK
from specrelease_api.status import Phase
from specrelease_cli.main import app
from specrelease_cli.on_call import staleness, steering
from specrelease_operator.cluster import Namespace
from tests.chaos.probes import SYSTEM, Probes, is_serving
from tests.end_to_end.test_operator import NAME, configuration, helm, release

pytestmark = pytest.mark.cluster

REVISIONS = "/apis/apps/v1/namespaces/default/controllerrevisions"


@pytest.fixture(scope="module")
def probes(sandbox):
    return Probes(sandbox, NAME)


@pytest.fixture(scope="module")
def manifest(tmp_path_factory):
    """Its bundles hold what JSON can spell in more than one way."""
    model = write_checkpoint(tmp_path_factory.mktemp("model") / "<t&é>")

    def at(depth):
        proposer = {"method": "ngram", "maxDepth": depth, "minConfidence": 1e-7}
        bundle = {"target": {"model": str(model)}, "proposer": proposer, "runtime": {"maxBatch": 1}}
        return release(bundle=bundle | {"verifier": {"auditPercent": 1.0}})

    return at


@pytest.fixture(scope="module")
def cli(sandbox):
    return lambda *words: CliRunner().invoke(app, words, env=sandbox.env())


def serving_pods(probes):
    return {
        it["metadata"]["name"] for it in probes.pods() if "deletionTimestamp" not in it["metadata"]
    }


def rung(probes):
    (pod,) = serving_pods(probes)
    return probes.scrape(pod).rung


def settled(kubectl, phase, state):
    return kubectl.follow(NAME, lambda it: (it.phase, it.state) == (phase, state) and is_steady(it))


def promote(kubectl, document):
    kubectl("apply", "-f", "-", stdin=document)
    attempt = kubectl.follow(NAME, lambda status: status.release_id).attempt
    kubectl("annotate", "specrel", NAME, f"{PROMOTE}={attempt}")
    return settled(kubectl, Phase.PROMOTED, Rung.ENABLED)


def restore(kubectl):
    kubectl("annotate", "specrel", NAME, f"{RETRY}={kubectl.follow(NAME, is_steady).attempt}")
    return settled(kubectl, Phase.PROMOTED, Rung.ENABLED)


@contextmanager
def no_operator(kubectl):
    system = replace(kubectl, namespace=SYSTEM)
    system("scale", "deployment", "specrelease", "--replicas=0")
    wait_for("the operator to end", lambda: not system.get("pods")["items"])
    yield
    system("scale", "deployment", "specrelease", "--replicas=1")


def test_one_apply_that_reverts_and_rolls_back_latches_what_was_running(kubectl, manifest):
    good, bad = (promote(kubectl, manifest(depth)).stable.revision for depth in (1, 2))
    nervous = json.loads(manifest(1))
    nervous["metadata"]["annotations"] = {ROLLBACK: "true"}
    kubectl("apply", "-f", "-", stdin=json.dumps(nervous))
    status = kubectl.follow(NAME, lambda it: it.holds("Promoted") and it.state is Rung.ENABLED)
    assert (status.stable.revision, [it.revision for it in status.latches]) == (good, [bad])


@pytest.mark.parametrize("kind", ["controllerrevisions", "configmaps", "latches"])
def test_what_remembers_a_revision_is_repaired(kubectl, kind):
    def kept():
        items = (
            it for it in kubectl.parts(kind, NAME) if "-receipt-" not in it["metadata"]["name"]
        )
        return {it["metadata"]["name"]: (it.get("data"), it.get("spec")) for it in items}

    before = kept()
    assert before
    kubectl("delete", kind, *before)
    wait_for("the repair", lambda: kept() == before, 60)


def test_with_no_operator_a_rollback_fails_and_status_says_it_is_stale(
    kubectl, cli, probes, monkeypatch
):
    assert "Out of date" not in cli("status", NAME).output
    monkeypatch.setattr(steering, "ANSWER_SECONDS", 0)
    monkeypatch.setattr(staleness, "_SILENT_SECONDS", 0)
    with no_operator(kubectl):
        result = cli("rollback", NAME, "--to", "target-only")
        assert (result.exit_code, rung(probes)) == (1, Rung.ENABLED), result.output
        stale = json.loads(cli("status", NAME, "-o", "json").output)["stale"]
        assert "no operator" in stale and "the rollback is not taken yet" in stale
    settled(kubectl, Phase.DISABLED, Rung.TARGET_ONLY)
    monkeypatch.undo()
    result = cli("rollback", NAME, "--to", "target-only")
    assert (result.exit_code, "nothing changes" in result.output) == (1, True), result.output
    restore(kubectl)


def test_an_orphaning_ends_though_its_revisions_were_stored_with_spaces(kubectl, probes):
    with no_operator(kubectl):
        for stored in kubectl.parts("controllerrevisions", NAME):
            kubectl("delete", "controllerrevision", stored["metadata"]["name"])
            del stored["metadata"]["resourceVersion"], stored["metadata"]["annotations"][RECORD]
            probes.call("POST", REVISIONS, stored)
        with pytest.raises(ConnectionError, match="immutable"):
            probes.call(
                "PATCH",
                f"{REVISIONS}/{stored['metadata']['name']}",
                {"metadata": {"labels": {"a": "b"}}},
            )
        kubectl("delete", "specrel", NAME, "--cascade=orphan", "--wait=false")
    wait_for("the deletion", lambda: not kubectl.get("specrel")["items"], 120)
    assert len(kubectl.parts("controllerrevisions", NAME)) == 2


def test_applied_over_its_orphans_it_restarts_no_pod_and_a_rollback_reaches_them(
    kubectl, manifest, probes, cli
):
    pods = serving_pods(probes)
    kubectl("apply", "-f", "-", stdin=manifest(1))
    settled(kubectl, Phase.PROMOTED, Rung.ENABLED)
    uid = probes.stored()["metadata"]["uid"]
    for item in kubectl.parts("deployments,services,configmaps,controllerrevisions,pdb", NAME):
        assert [owner["uid"] for owner in item["metadata"]["ownerReferences"]] == [uid]
    assert cli("rollback", NAME, "--to", "target-only").exit_code == 0
    assert (rung(probes), serving_pods(probes)) == (Rung.TARGET_ONLY, pods)


def test_restored_with_a_status_from_before_its_rollback_it_stays_at_its_rung(
    kubectl, manifest, probes
):
    pods, backup = serving_pods(probes), restore(kubectl)
    kubectl("annotate", "specrel", NAME, f"{ROLLBACK}=unloaded")
    settled(kubectl, Phase.DISABLED, Rung.UNLOADED)
    kubectl("delete", "specrel", NAME, "--cascade=orphan", "--timeout=120s")
    kubectl("apply", "-f", "-", stdin=manifest(1))
    settled(kubectl, Phase.DISABLED, Rung.UNLOADED)
    patch = json.dumps([{"op": "replace", "path": "/status", "value": backup.to_json()}])
    kubectl("patch", "specrel", NAME, "--subresource=status", "--type=json", "-p", patch)
    kubectl.follow(NAME, lambda status: status.uid != backup.uid)
    settled(kubectl, Phase.DISABLED, Rung.UNLOADED)
    assert (rung(probes), serving_pods(probes)) == (Rung.UNLOADED, pods)
    restore(kubectl)


def test_pods_are_lowered_while_the_release_cannot_be_read(kubectl, probes):
    year_zero = json.dumps(
        [
            {
                "op": "add",
                "path": "/status/progress/stages",
                "value": [{"name": "a", "intendedWeight": 1, "startedAt": "0000-01-01T00:00:00Z"}],
            }
        ]
    )
    kubectl("patch", "specrel", NAME, "--subresource=status", "--type=json", "-p", year_zero)
    kubectl("annotate", "specrel", NAME, f"{ROLLBACK}=target-only")
    wait_for("the pod to stop", lambda: rung(probes) is Rung.TARGET_ONLY, 60)
    stored = wait_for(
        "the stall", lambda: "cannot read" in (it := probes.stored())["status"]["message"] and it
    )
    assert ROLLBACK in stored["metadata"]["annotations"]
    repair = json.dumps([{"op": "remove", "path": "/status/progress/stages"}])
    kubectl("patch", "specrel", NAME, "--subresource=status", "--type=json", "-p", repair)
    kubectl("annotate", "specrel", NAME, "repaired=yes")
    wait_for("the latch", lambda: ROLLBACK not in probes.stored()["metadata"]["annotations"])
    settled(kubectl, Phase.DISABLED, Rung.TARGET_ONLY)
    restore(kubectl)


def test_a_template_that_the_api_server_cannot_decode_blocks_no_other_write(kubectl):
    runtime = {"name": "runtime", "resources": {"requests": {"memory": "2GB"}}}
    kubectl.patch(NAME, {"template": {"spec": {"containers": [runtime]}}, "replicas": 2})
    status = kubectl.follow(NAME, lambda it: it.holds("Stalled") and it.stable.pods == 2)
    assert "quantities must match" in status.message
    kubectl.patch(NAME, {"template": None, "replicas": 1})
    kubectl.follow(NAME, lambda status: is_steady(status) and not status.holds("Stalled"))


async def test_an_eviction_waits_for_the_disruption_budget(kubectl, probes):
    kubectl.patch(NAME, {"disruptionBudget": {"maxUnavailable": 0}})
    wait_for("the budget", lambda: kubectl.get("pdb", NAME)["spec"]["maxUnavailable"] == 0)
    pods = serving_pods(probes)
    async with ApiClient(configuration(probes, probes.server)) as client:
        for pod in (it for it in probes.pods() if it["metadata"]["name"] in pods):
            await Namespace(client, "default").evict(pod)
    assert pods and serving_pods(probes) == pods


def stalled_for(reason):
    """A rollback by hand stalls a release too."""
    return lambda status: (stall := status.holds("Stalled")) and stall.reason == reason


def test_another_control_key_is_reported_and_rolls_nothing(kubectl, sandbox, chart, probes):
    system, pods = replace(kubectl, namespace=SYSTEM), serving_pods(probes)
    system("create", "secret", "generic", "other", f"--from-literal=key={'k' * 32}")
    upgrade = ("upgrade", "specrelease", chart, "--force-conflicts", "--set=operator.replicas=1")
    helm(sandbox, *upgrade, "--set=controlKey.secretName=other")
    stall = kubectl.follow(NAME, lambda status: status.holds("Stalled")).holds("Stalled")
    assert stall.reason == "ControlKeyMismatch"
    helm(sandbox, *upgrade, "--set=controlKey.secretName=specrelease-control-key")
    kubectl.follow(NAME, lambda status: not status.holds("Stalled"))
    kubectl("annotate", "specrel", NAME, f"{ROLLBACK}=draining")
    settled(kubectl, Phase.DISABLED, Rung.DRAINING)
    assert serving_pods(probes) == pods


def test_a_retry_moves_pods_to_a_new_key_and_a_lost_secret_is_made_again(
    kubectl, sandbox, chart, probes
):
    upgrade = ("upgrade", "specrelease", chart, "--force-conflicts", "--set=operator.replicas=1")
    pods = serving_pods(probes)
    helm(sandbox, *upgrade, "--set=controlKey.secretName=other")
    attempt = kubectl.follow(NAME, stalled_for("ControlKeyMismatch")).attempt
    kubectl("annotate", "specrel", NAME, f"{RETRY}={attempt}")
    wait_for("other pods", lambda: not pods & serving_pods(probes))
    settled(kubectl, Phase.DISABLED, Rung.DRAINING)
    restore(kubectl)

    kubectl("delete", "secrets", "-l", f"{RELEASE_LABEL}={NAME}")
    kubectl("delete", "pods", *serving_pods(probes))
    wait_for("another pod", lambda: any(map(is_serving, probes.pods())))
    wait_for("it to be raised", lambda: rung(probes) is Rung.ENABLED)


def test_a_forced_replace_brings_back_no_bundle_that_was_rolled_back(kubectl, manifest, cli):
    (bad,) = (it for it in kubectl.follow(NAME, is_steady).latches if it.rung is Rung.PRIOR_RELEASE)
    kubectl("replace", "--force", "--cascade=foreground", "-f", "-", stdin=manifest(2))
    status = kubectl.follow(NAME, stalled_for("NoPriorRelease"))
    assert status.candidate.pods == 0

    kubectl("delete", "specrel", NAME)
    assert f"{bad.revision}  " in cli("latches", NAME).output
    assert cli("forget", NAME, "ffff").exit_code == 1
    assert cli("forget", NAME, bad.revision).exit_code == 0
    assert bad.revision not in cli("latches", NAME).output
