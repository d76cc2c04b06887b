"""What the demo does not show, on the real API server with a tiny model. In order."""

import asyncio
import json
import os
import subprocess
from dataclasses import replace
from datetime import UTC, datetime
from unittest import mock

import pytest
from kubernetes.aio.client import ApiClient, Configuration
from typer.testing import CliRunner
from yarl import URL

from hack.support import ROOT
from hack.support.kubectl import StepFailed, is_steady, wait_for
from hack.support.tiny import write_checkpoint
from hack.support.traffic import Ask, Stream
from specrelease_api.drill import TOKEN_VARIABLE
from specrelease_api.ladder import Rung
from specrelease_api.names import PROMOTE, RETRY, ROLLBACK
from specrelease_api.pod import CONTROL_PORT
from specrelease_api.reasons import Reason
from specrelease_api.status import Phase
from specrelease_cli.main import app
from specrelease_operator import main
from specrelease_operator.act.actor import Actor
from specrelease_operator.act.outbox import Outbox
from specrelease_operator.cluster import ClusterError, Namespace
from specrelease_operator.decide import decide
from specrelease_operator.links import Links
from specrelease_operator.manifests.owned import Manifests
from specrelease_operator.observe.lister import Lister
from specrelease_operator.observe.objects import Reader
from specrelease_operator.observe.snapshot import observe
from tests.api.samples import BUNDLE
from tests.chaos.probes import DRILL_TOKEN, UNREACHABLE, Probes
from tests.end_to_end.stalling import StallingProxy
from tests.links import CHART, OURS

pytestmark = pytest.mark.cluster

NAME = "tiny"
SYSTEM = "specrelease-system"


def release(name=NAME, **spec):
    return json.dumps(
        {
            "apiVersion": "specrelease.io/v1alpha1",
            "kind": "SpeculativeRelease",
            "metadata": {"name": name},
            "spec": {"bundle": BUNDLE} | spec,
        }
    )


def helm(sandbox, *arguments):
    command = ["helm", *map(str, arguments), "--namespace", SYSTEM]
    subprocess.run(command, env=os.environ | sandbox.env(), check=True, capture_output=True)


def drill(sandbox, *faults):
    arguments = ["drill", "--release", NAME, "--token", DRILL_TOKEN, *faults]
    return CliRunner().invoke(app, arguments, env=sandbox.env())


def pod_uids(kubectl):
    return {pod["metadata"]["uid"] for pod in kubectl.parts("pods", NAME)}


def promote_again(kubectl):
    attempt = kubectl.follow(NAME, is_steady).attempt
    kubectl("annotate", "specrel", NAME, f"{RETRY}={attempt}")
    kubectl.follow(NAME, lambda status: status.attempt > attempt)
    kubectl("annotate", "specrel", NAME, f"{PROMOTE}={attempt + 1}")
    kubectl.follow(NAME, lambda s: (s.phase, s.state) == (Phase.PROMOTED, Rung.ENABLED))


def configuration(probes, server):
    found = Configuration(server, api_key={"BearerToken": f"Bearer {probes.token}"})
    found.ssl_ca_cert = probes.authority
    return found


async def end_other_tasks():
    """One cancellation is not enough: a timeout that falls due with it can swallow it."""
    while others := asyncio.all_tasks() - {asyncio.current_task()}:
        for task in others:
            task.cancel()
        await asyncio.wait([asyncio.gather(*others, return_exceptions=True)], timeout=0.2)


@pytest.fixture(scope="module")
def probes(sandbox):
    return Probes(sandbox, NAME)


@pytest.mark.parametrize(
    ("document", "words"),
    [
        (release(bundle=BUNDLE | {"proposer": {"method": "Guess"}}), 'Invalid value: "Guess"'),
        (release(bundle=BUNDLE | {"proposer": {"method": "draft"}}), "draft needs a model"),
        (release(canary={"stages": [{"name": "a", "exposure": 0}]}), "nothing would be proven"),
        (release(canary={"stages": [{"name": "a", "exposure": 5}] * 2}), "names must differ"),
        (release(rollout={"maxSurge": 0, "maxUnavailable": "0%"}), "cannot both be 0"),
        (release(rollout={"maxSurge": "lots"}), "maxSurge"),
        (release(rollout={"maxSurge": -1}), "maxSurge"),
        (release(maxState="PRIOR_RELEASE"), "UNLOADED at most"),
        (release(bundle=BUNDLE | {"runtime": {"image": "a\xa0"}}), "runtime.image"),
        (release(replica=2), "unknown field"),
        (release("a" * 41), "at most 40 characters"),
    ],
    ids=lambda value: "" if value.startswith("{") else value,
)
def test_the_api_server_refuses(kubectl, document, words):
    with pytest.raises(StepFailed, match=words):
        kubectl("apply", "--dry-run=server", "-f", "-", stdin=document)


def test_the_api_server_takes_the_examples_and_fills_in_defaults(kubectl):
    for example in ("gpu", "cpu", "minimal"):
        path = str(ROOT / f"examples/{example}.yaml")
        stored = json.loads(kubectl("apply", "--dry-run=server", "-o", "json", "-f", path))
    assert [stage["exposure"] for stage in stored["spec"]["canary"]["stages"]] == [0, 5, 25]
    assert "token" in kubectl("explain", "specrel.spec.canary.stages.exposure")


def test_a_service_of_someone_else_is_left_alone_and_reported(kubectl, tmp_path_factory):
    model = write_checkpoint(tmp_path_factory.mktemp("model") / "tiny")
    kubectl("create", "service", "clusterip", NAME, "--tcp=80")
    bundle = BUNDLE | {"target": {"model": str(model)}}
    kubectl("apply", "-f", "-", stdin=release(bundle=bundle))
    status = kubectl.follow(NAME, lambda status: status.holds("Stalled"))
    assert "Service tiny: it exists, and belongs to something else" in status.message
    assert kubectl.get("service", NAME)["spec"]["ports"][0]["port"] == 80

    kubectl.patch(NAME, {"service": {"name": "tiny-api"}})
    status = kubectl.follow(NAME, lambda status: is_steady(status) and status.stage == "shadow")
    kubectl("annotate", "specrel", NAME, f"{PROMOTE}={status.attempt}")
    kubectl("wait", "specrel", NAME, "--for=condition=Promoted", "--timeout=120s")


def test_a_template_that_the_api_server_refuses_is_reported(kubectl):
    kubectl.patch(NAME, {"template": {"spec": {"nodeSelecter": {"a": "b"}}}})
    assert "nodeSelecter" in kubectl.follow(NAME, lambda status: status.holds("Stalled")).message
    kubectl.patch(NAME, {"template": None})
    kubectl.follow(NAME, lambda status: not status.holds("Stalled"))


def test_a_seal_that_cannot_be_stored_is_reported_and_blocks_no_rollback(kubectl):
    kubectl("create", "quota", "full", "--hard=count/controllerrevisions.apps=1")
    bundle = kubectl.get("specrel", NAME)["spec"]["bundle"]
    kubectl.patch(NAME, {"bundle": {"proposer": {"maxDepth": 2}}})
    status = kubectl.follow(NAME, lambda status: status.holds("Stalled"))
    assert (status.phase, "quota" in status.message) == (Phase.PENDING, True)
    kubectl("annotate", "specrel", NAME, f"{ROLLBACK}=true")
    kubectl.follow(NAME, lambda status: status.commands[-1].annotation == ROLLBACK)
    kubectl.patch(NAME, {"bundle": {"proposer": {"maxDepth": None}}})
    kubectl("delete", "quota", "full")
    kubectl.follow(NAME, lambda status: status.holds("Promoted"))
    assert kubectl.get("specrel", NAME)["spec"]["bundle"] == bundle


def test_drift_is_repaired(kubectl):
    uid = kubectl.get("service", "tiny-api")["metadata"]["uid"]
    kubectl("delete", "service", "tiny-api")
    (service,) = wait_for("the Service", lambda: kubectl.parts("services", NAME))
    assert service["metadata"]["uid"] != uid


def test_a_pod_that_was_not_started_for_drills_refuses_them(sandbox):
    result = drill(sandbox, "InvalidVerdict")
    assert (result.exit_code, "drills are off" in result.output) == (2, True), result.output


def test_a_latch_outlasts_a_new_operator_and_new_pods(kubectl, sandbox, chart):
    kubectl("annotate", "specrel", NAME, f"{ROLLBACK}=target-only")
    before = kubectl.follow(
        NAME, lambda s: (s.phase, s.state) == (Phase.DISABLED, Rung.TARGET_ONLY)
    )
    pods = pod_uids(kubectl)
    system = replace(kubectl, namespace=SYSTEM)
    term = system.get("lease", "specrelease")["spec"]["leaseTransitions"]

    helm(sandbox, "upgrade", "specrelease", chart, "--set=runtime.image.tag=next", "--wait")
    wait_for(
        "a new term", lambda: system.get("lease", "specrelease")["spec"]["leaseTransitions"] > term
    )
    kubectl("annotate", "specrel", NAME, f"{ROLLBACK}=sideways")
    kubectl.follow(NAME, lambda status: not status.commands[-1].accepted)
    assert pod_uids(kubectl) == pods, "an upgrade restarts no runtime pod"

    kubectl.patch(NAME, {"template": {"metadata": {"annotations": {"restarted": "now"}}}})
    wait_for("the pods to roll", lambda: not pods & pod_uids(kubectl))
    after = kubectl.follow(NAME, lambda s: is_steady(s) and s.state is not Rung.UNLOADED)
    assert after.state.is_below(Rung.DRAINING)
    assert (after.phase, after.attempt) == (Phase.DISABLED, before.attempt)
    assert len(kubectl.disable_events(NAME, after.release_id)) == 2

    kubectl("annotate", "specrel", NAME, f"{RETRY}={after.attempt}")
    kubectl.follow(NAME, lambda s: (s.phase, s.state) == (Phase.PROMOTED, Rung.ENABLED))


def test_an_edit_of_the_pods_variables_is_tried_beside_the_pods_that_serve(kubectl):
    before, pods = kubectl.follow(NAME, is_steady), pod_uids(kubectl)
    runtime = {"name": "runtime", "env": [{"name": TOKEN_VARIABLE, "value": DRILL_TOKEN}]}
    kubectl.patch(NAME, {"template": {"spec": {"containers": [runtime]}}})
    status = kubectl.follow(NAME, lambda status: status.stage and is_steady(status))
    assert status.release_id == before.release_id and pods < pod_uids(kubectl)
    kubectl("annotate", "specrel", NAME, f"{PROMOTE}={status.attempt}")
    wait_for("the old pods to end", lambda: not pods & pod_uids(kubectl))
    kubectl.follow(NAME, lambda status: status.holds("Promoted") and status.state is Rung.ENABLED)


async def test_a_plan_made_from_a_stale_release_is_refused_before_it_has_any_effect(probes):
    async with ApiClient(configuration(probes, probes.server)) as client:
        namespace, links = Namespace(client, "default"), Links(None, OURS, None)
        objects = await Reader(namespace, NAME, Lister()).read()
        probes.patch({"metadata": {"labels": {"changed": "since"}}})
        world = replace(observe(objects, links, {}, ()), pods=(), annotations={ROLLBACK: "true"})
        plan, events = decide(world, datetime.now(UTC)), probes.events()
        assert plan.state.latch_of(plan.state.current) and plan.state.disable_events
        manifests = Manifests(objects.release, world.spec, OURS, CHART)
        with pytest.raises(ClusterError, match="has been modified"):
            await Actor(
                plan,
                objects,
                manifests,
                namespace,
                links,
                mock.AsyncMock(),
                Outbox(namespace, None),
            ).finish()
    assert probes.events() == events
    assert probes.stored()["status"]["latches"] == objects.release["status"]["latches"]


async def test_a_watch_that_stalls_in_silence_is_made_again_and_misses_nothing(
    probes, monkeypatch, kubectl
):
    woken = asyncio.Queue()
    reconcilers = mock.Mock(hear=lambda it, is_gone: woken.put(it["metadata"]["name"]))
    monkeypatch.setattr(main, "WATCH_SECONDS", 2)
    async with StallingProxy(URL(probes.server).port).running() as proxy, asyncio.timeout(60):
        through_proxy = configuration(probes, f"https://127.0.0.1:{proxy.port}")
        monkeypatch.setattr(main, "in_cluster", lambda: through_proxy)
        watches = await main.start_watching(reconcilers, ())
        assert await woken.get() == NAME
        proxy.stall()
        kubectl("apply", "-f", "-", stdin=release("unheard", replicas=0))
        while await woken.get() != "unheard":
            pass
        assert not any(task.done() for task in watches)
        await end_other_tasks()
    kubectl("delete", "specrel", "unheard")


def test_a_drilled_pod_recovers_until_its_fault_recurs_and_latches_the_release(kubectl, sandbox):
    pods = pod_uids(kubectl)
    kubectl.patch(NAME, {"triggers": {"recovery": {"backoffSeconds": 1, "latchAfter": 2}}})
    assert kubectl.follow(NAME, is_steady).phase is Phase.PROMOTED
    result = drill(sandbox, "SamplerNotCertified", "ProposerFailed", "ProposerFailed")
    assert result.output.endswith("3 passed, 0 failed, 0 skipped\n"), result.output
    assert "back-off of 1 s" in result.output and "latched at TARGET_ONLY" in result.output

    status = kubectl.follow(NAME, lambda status: status.holds("Stalled"))
    assert (status.phase, pod_uids(kubectl)) == (Phase.DISABLED, pods)
    specs = [item["spec"] for item in kubectl.parts("disableevents", NAME)]
    drilled = [spec for spec in specs if spec.get("drill")]
    assert sorted(spec["scope"] for spec in drilled) == ["Pod", "Release", "Release", "Request"]
    (pod,) = kubectl.parts("pods", NAME)
    path = f"/api/v1/namespaces/default/pods/{pod['metadata']['name']}:8000/proxy/decisions"
    fetched = kubectl("get", "--raw", f"{path}/{drilled[0]['controllerDecisionId']}")
    assert json.loads(fetched) == drilled[0]["controllerDecision"]


def test_a_correctness_drill_takes_the_release_as_far_down_as_it_goes(kubectl, sandbox):
    promote_again(kubectl)
    result = drill(sandbox, "AuditMismatch")
    assert (result.exit_code, "latched at UNLOADED" in result.output) == (0, True), result.output


def test_a_pod_serves_and_disables_itself_alone_and_a_paused_leader_then_changes_nothing(
    kubectl, sandbox, probes
):
    def is_restarted():
        pod = replace(kubectl, namespace=SYSTEM).get("pod", leader)
        return pod["status"]["containerStatuses"][0]["restartCount"]

    def versions():
        objects = [probes.stored(), *kubectl.parts("deployments,services,disableevents", NAME)]
        return [item["metadata"]["resourceVersion"] for item in objects]

    promote_again(kubectl)
    (pod,) = (it["metadata"]["name"] for it in probes.pods())
    url, leader, ask = sandbox.url(NAME), probes.leader(), Ask(0, 16)
    text = wait_for("the proxy", lambda: Stream(ask).run(url, NAME).text)
    with sandbox.faults.paused(f"{SYSTEM}/{leader}"):
        with sandbox.faults.paused("kube-apiserver"):
            assert Stream(ask).run(url, NAME).text == text
            assert probes.drill(pod, Reason.INVALID_VERDICT).latches
            assert probes.scrape(pod).rung is Rung.TARGET_ONLY
            assert Stream(ask).run(url, NAME).text == text
        kubectl.follow(NAME, lambda s: (s.phase, s.state) == (Phase.DISABLED, Rung.UNLOADED))
        status = kubectl.follow(NAME, is_steady)
        assert probes.leader() != leader
        before = versions()
    wait_for("the old leader to step down", is_restarted)
    assert versions() == before
    events = kubectl.disable_events(NAME, status.release_id)
    steps = [it.state_after for it in events if it.reason_code == Reason.INVALID_VERDICT]
    assert steps == list(Rung)[1:5]


def test_a_pod_that_is_cut_off_holds_a_rollback_back_until_it_is_replaced(kubectl, sandbox, probes):
    kubectl.patch(NAME, {"rollout": {"rungDeadlineSeconds": 2}})
    promote_again(kubectl)
    (pod,) = (it["metadata"]["name"] for it in probes.pods())
    with sandbox.faults.cut(f"default/{pod}", CONTROL_PORT):
        kubectl.follow(NAME, lambda status: f"port {CONTROL_PORT} of pod {pod}" in status.message)
        kubectl("annotate", "specrel", NAME, f"{ROLLBACK}=target-only")
        kubectl.follow(NAME, lambda status: status.state is not Rung.ENABLED)
        with pytest.raises(UNREACHABLE):
            probes.scrape(pod)
    assert [it for it in probes.pods() if it["metadata"]["name"] != pod]


def test_disable_events_cannot_be_edited_and_outlive_their_release(kubectl):
    events = kubectl.parts("disableevents", NAME)
    name = events[0]["metadata"]["name"]
    with pytest.raises(StepFailed, match="cannot be changed"):
        kubectl("patch", "disableevent", name, "--type=merge", "-p", '{"spec":{"message":"no"}}')
    kubectl("delete", "specrel", NAME)
    owned = "pods,deployments,services,configmaps,controllerrevisions"
    wait_for("the garbage collector", lambda: not kubectl.parts(owned, NAME))
    assert kubectl.parts("disableevents", NAME) == events


def test_the_crds_and_their_objects_survive_an_uninstall(kubectl, sandbox):
    events = kubectl.parts("disableevents", NAME)
    system = replace(kubectl, namespace=SYSTEM)
    helm(sandbox, "uninstall", "specrelease", "--wait")
    # Its rights go before its pods do. The sandbox's fixture checks that they end without a fuss.
    wait_for("the operator to end", lambda: not system.get("deployments,pods")["items"])
    assert events and kubectl.parts("disableevents", NAME) == events
    assert kubectl.get("specrel")["items"] == []
