"""One real sandbox, without the chart, owned by a child process that the last test kills."""

import json
import os
import signal
import sys
import tempfile
import urllib.parse
from contextlib import suppress
from pathlib import Path

import pytest

from specrelease_sandbox.cluster import Sandbox
from specrelease_sandbox.errors import SandboxError
from tests.sandbox.owned import (
    SERVER,
    KubectlError,
    connect,
    container,
    fetch,
    is_ready,
    mounts,
    pod,
    process_table,
    thing,
    until,
)

pytestmark = pytest.mark.cluster


def test_the_node_is_ready_and_holds_a_lease(cluster):
    cluster.kubectl("wait", "node/sandbox", "--for=condition=Ready")
    assert cluster.get("lease", "sandbox", "-n", "kube-node-lease")["spec"]["renewTime"]
    tools = Path(cluster.sandbox.env()["PATH"].split(":")[0])
    assert sorted(tool.name for tool in tools.iterdir()) == ["helm", "kubectl"]


def test_a_second_up_changes_nothing(cluster):
    before = cluster.get("node", "sandbox")["metadata"]["uid"]
    Sandbox(cluster.home).up(None, detach=True)
    assert cluster.get("node", "sandbox")["metadata"]["uid"] == before


def test_a_tag_that_is_pushed_again_moves_and_the_digest_that_a_pod_reported_does_not(cluster):
    def push(value):
        (folder := cluster.folder / f"source-{value}").mkdir()
        (folder / "on_the_path.py").write_text(f"VALUE = {value}")
        return cluster.sandbox.push_image("host:5000/app:1", [folder])

    def run(name, image):
        code = "import on_the_path; print(on_the_path.VALUE)"
        cluster.apply(pod(name, container(code, image=image)))
        return cluster.result(name), cluster.until_container(name, bool)["imageID"]

    first = f"host:5000/app@{push(1)}"
    assert run("first-push", "host:5000/app:1") == (1, first)
    second = f"host:5000/app@{push(2)}"
    assert run("second-push", "host:5000/app:1") == (2, second)
    assert run("by-digest", first) == (1, first)


def test_a_pod_waits_for_its_config_then_sees_its_own_files_and_environment(cluster):
    code = """
        import json, os, sys, on_the_path, specrelease_sandbox
        def writable(folder):
            return os.access(folder, os.W_OK)
        print(json.dumps({
            "args": sys.argv[1:], "env": dict(os.environ), "uid": os.getuid(),
            "files": [open(path).read() for path in (
                "/etc/specrelease/seal", "/var/run/specrelease/key", "/info/name", "/cache/seeded"
            )],
            "writable": list(filter(writable, ["/", "/etc", "/etc/specrelease", "/cache", "/tmp",
                                               sys.prefix])),
        }))
    """
    name = {"fieldRef": {"fieldPath": "metadata.name"}}
    main = container(
        code,
        args=["$(GREETING)", "$$(NAME)"],
        envFrom=[{"prefix": "ALL_", "configMapRef": {"name": "late"}}],
        env=[
            {"name": "NAME", "valueFrom": name},
            {"name": "ADDRESS", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}},
            {"name": "KEY", "valueFrom": {"secretKeyRef": {"name": "key", "key": "key"}}},
            {"name": "GREETING", "value": "hello $(NAME)"},
        ],
        volumeMounts=mounts(
            seal="/etc/specrelease",
            key="/var/run/specrelease",
            info="/info",
            cache="/cache",
            tmp="/tmp",
        ),
        securityContext={"readOnlyRootFilesystem": True, "runAsNonRoot": True, "runAsUser": 1234},
    )
    volumes = [
        {"name": "seal", "configMap": {"name": "late"}},
        {"name": "key", "secret": {"secretName": "key"}},
        {"name": "info", "downwardAPI": {"items": [{"path": "name", **name}]}},
        {"name": "cache", "emptyDir": {}},
        {"name": "tmp", "emptyDir": {}},
    ]
    seed = container(
        "open('/cache/seeded', 'w').write('first')", "seed", volumeMounts=mounts(cache="/cache")
    )
    cluster.apply(
        thing("Secret", "key", stringData={"key": "s3cret"}),
        pod("files", main, volumes=volumes, initContainers=[seed]),
    )
    cluster.until_waiting("files", 'configMap "late" not found')
    cluster.apply(thing("ConfigMap", "late", data={"seal": "sealed"}))

    seen = cluster.result("files")
    assert seen["args"] == ["hello files", "$(NAME)"]
    assert seen["files"] == ["sealed", "s3cret", "files", "first"]
    assert seen["writable"] == ["/cache", "/tmp"]
    assert seen["uid"] == 1234
    assert (seen["env"]["KEY"], seen["env"]["ALL_seal"]) == ("s3cret", "sealed")
    assert seen["env"]["ADDRESS"] == cluster.get("pod", "files")["status"]["podIP"]
    assert "HOST_SECRET" not in seen["env"]
    assert not Path("/etc/specrelease").exists()


def test_a_pod_sees_its_environment_and_nothing_else_of_the_users(cluster):
    code = """
        import json, os, sys
        print(json.dumps([os.path.exists(path) for path in sys.argv[1:]]))
    """
    with tempfile.NamedTemporaryFile(dir=Path.home()) as private:
        paths = [sys.prefix, private.name, str(cluster.home), "/var/log"]
        cluster.apply(pod("looking", container(code, args=paths)))
        assert cluster.result("looking") == [True, False, False, False]


def test_a_pod_reaches_the_api_as_its_service_account_and_has_no_route_out(cluster):
    code = """
        import json, os, ssl, http.client
        folder = "/var/run/secrets/kubernetes.io/serviceaccount/"
        def status(path):
            api = http.client.HTTPSConnection(
                os.environ["KUBERNETES_SERVICE_HOST"], os.environ["KUBERNETES_SERVICE_PORT"],
                context=ssl.create_default_context(cafile=folder + "ca.crt"))
            token = open(folder + "token").read()
            api.request("GET", path, headers={"Authorization": "Bearer " + token})
            return api.getresponse().status
        routes = [line.split()[:3] for line in open("/proc/net/route")][1:]
        print(json.dumps([status("/apis"), status("/api/v1/secrets"), routes]))
    """
    cluster.apply(pod("client", container(code)))
    assert cluster.result("client") == [200, 403, [["eth0", "0000F40A", "00000000"]]]


def test_jobs_return_their_exit_code_and_termination_message(cluster):
    def job(name, code):
        main = container(code, terminationMessagePolicy="FallbackToLogsOnError")
        template = {"spec": pod(name, main)["spec"]}
        return thing("Job", name, "batch/v1", spec={"backoffLimit": 0, "template": template})

    def outcome(name, condition):
        cluster.kubectl("wait", f"job/{name}", f"--for=condition={condition}", "--timeout=60s")
        status = cluster.get("pods", "-l", f"job-name={name}")["items"][0]["status"]
        ended = status["containerStatuses"][0]["state"]["terminated"]
        return status["phase"], ended["exitCode"], ended["message"]

    cluster.apply(
        job("good", "open('/dev/termination-log', 'w').write('x' * 5000)"),
        job("bad", "print('no such model'); raise SystemExit(3)"),
    )
    assert outcome("good", "Complete") == ("Succeeded", 0, "x" * 4096)
    assert outcome("bad", "Failed") == ("Failed", 3, "no such model\n")


def test_a_crashing_container_backs_off_and_keeps_its_empty_dir(cluster):
    code = """
        import os, time
        run = len(os.listdir("/state"))
        open(f"/state/{run}", "w").close()
        print("run", run)
        time.sleep(600) if run == 3 else os._exit(7)
    """
    main = container(code, volumeMounts=mounts(state="/state"))
    cluster.apply(pod("crashing", main, "Always", volumes=[{"name": "state", "emptyDir": {}}]))
    backing_off = cluster.until_waiting("crashing", "back-off")
    assert backing_off["state"]["waiting"]["reason"] == "CrashLoopBackOff"
    status = cluster.until_container("crashing", lambda s: s["restartCount"] == 3 and s["ready"])
    assert status["lastState"]["terminated"]["exitCode"] == 7
    assert cluster.kubectl("logs", "crashing", "--previous") == "run 2\n"


def test_probes_gate_readiness_and_restart_a_container_that_is_not_live(cluster):
    flags = cluster.folder / "flags"
    flags.mkdir()
    (flags / "live").touch()
    quick = {"periodSeconds": 1, "timeoutSeconds": 10, "failureThreshold": 1}
    main = container(
        "import http.server as s; s.test(s.SimpleHTTPRequestHandler, port=8001, bind='0.0.0.0')",
        workingDir="/flags",
        ports=[{"name": "control", "containerPort": 8001}],
        volumeMounts=mounts(flags="/flags"),
        startupProbe=quick | {"tcpSocket": {"port": 8001}, "failureThreshold": 60},
        readinessProbe=quick | {"httpGet": {"port": "control", "path": "/ready"}},
        livenessProbe=quick | {"exec": {"command": ["test", "-e", "/flags/live"]}},
    )
    volumes = [{"name": "flags", "hostPath": {"path": str(flags)}}]
    cluster.apply(pod("probed", main, "Always", volumes=volumes, terminationGracePeriodSeconds=1))
    assert not cluster.until_container("probed", lambda status: status["started"])["ready"]
    (flags / "ready").touch()
    cluster.until_container("probed", is_ready)
    (flags / "ready").unlink()
    assert cluster.until_container("probed", lambda s: not s["ready"])["restartCount"] == 0
    (flags / "live").unlink()
    restarted = cluster.until_container("probed", lambda status: status["restartCount"])
    assert restarted["lastState"]["terminated"]["exitCode"] == 137
    cluster.kubectl("delete", "pod", "probed", "--wait=false")


def test_what_cannot_run_says_why(cluster):
    cluster.apply(
        pod("image", {"name": "main", "image": "nginx"}),
        pod("typo", {"name": "main", "image": "any", "command": ["pythn"]}),
        pod("nfs", container(""), volumes=[{"name": "a", "nfs": {"server": "a", "path": "/"}}]),
    )
    cluster.until_waiting("image", "pulls no images")
    cluster.until_waiting("nfs", "does not support nfs volumes")
    ended = cluster.until_container("typo", lambda s: "terminated" in s["state"])["state"]
    assert "Cannot start pythn" in ended["terminated"]["message"]
    cluster.kubectl("delete", "pod", "image", "nfs", "typo", "--timeout=20s")


def test_deletion_kills_a_pod_that_ignores_sigterm_along_with_its_children(cluster):
    code = """
        import os, signal, time
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        os.fork() or os.setsid()
        open("/proc/self/comm", "w").write(os.environ["HOSTNAME"])
        time.sleep(600)
    """

    def count(name):
        return list(cluster.processes().values()).count(name)

    cluster.apply(
        pod("stubborn", container(code), terminationGracePeriodSeconds=1),
        pod("forced", container(code), terminationGracePeriodSeconds=600),
    )
    until(lambda: count("stubborn") == count("forced") == 2)
    cluster.kubectl("delete", "pod", "forced", "--force")
    cluster.kubectl("delete", "pod", "stubborn", "--timeout=30s")
    assert count("stubborn") == 0
    until(lambda: count("forced") == 0)


def test_a_url_follows_the_endpoints_and_an_open_stream_outlives_its_pod_leaving_them(cluster):
    shared = cluster.folder / "shared"
    labels = {"specrelease.io/release": "chat"}
    scrape = {"scrape": "true", "port": "8000", "path": "/stats"}
    main = container(
        SERVER,
        volumeMounts=mounts(shared="/shared"),
        readinessProbe={"httpGet": {"port": 8000}, "periodSeconds": 1},
    )
    template = {
        "metadata": {
            "labels": labels,
            "annotations": {f"prometheus.io/{key}": value for key, value in scrape.items()},
        },
        "spec": {
            "containers": [main],
            "volumes": [{"name": "shared", "hostPath": {"path": str(shared)}}],
        },
    }
    deployment = {"replicas": 2, "selector": {"matchLabels": labels}, "template": template}
    service = {"selector": labels, "ports": [{"name": "http", "port": 8000}]}
    cluster.apply(
        thing("Deployment", "chat", "apps/v1", spec=deployment),
        thing("Service", "renamed", labels=labels, spec=service),
    )
    url = cluster.sandbox.url("chat")
    assert cluster.sandbox.url("chat") == url
    cluster.kubectl("rollout", "status", "deployment/chat", "--timeout=60s")
    pods = cluster.get("pods", "-l", "specrelease.io/release=chat")["items"]
    names = {each["metadata"]["name"] for each in pods}
    until(lambda: {fetch(url) for _ in range(4)} == names)

    def scraped():
        query = urllib.parse.urlencode({"query": 'answer{specrelease_io_release="chat"} == 42'})
        reply = fetch(cluster.sandbox.prometheus_url, f"/api/v1/query?{query}")
        return {series["metric"]["pod"] for series in json.loads(reply)["data"]["result"]}

    until(lambda: scraped() == names)

    with connect(url) as connection:
        connection.request("GET", "/stream")
        stream = connection.getresponse()
        leaving = stream.readline().decode().strip()
        cluster.kubectl("delete", "pod", leaving, "--wait=false")
        assert stream.readline() == b"terminating\n"
        until(lambda: (name := fetch(url)).startswith("chat-") and name not in names)
        (shared / "finish").touch()
        assert stream.read() == b"done\n"
    cluster.kubectl("wait", "--for=delete", f"pod/{leaving}", "--timeout=20s")


def test_a_url_for_a_release_with_no_service_says_what_is_missing(cluster):
    with pytest.raises(SandboxError, match="Release absent has no Service in namespace default"):
        cluster.sandbox.url("absent", wait=0)


def test_a_release_s_pods_wait_for_its_models_and_start_even_if_a_fetch_fails(cluster):
    cluster.define_releases()
    repository, folder = cluster.folder / "hub/models--some--cached", cluster.folder / "local"
    for place in (repository / "snapshots" / ("a" * 40), folder):
        place.mkdir(parents=True)
        for file in ("config.json", "tokenizer.json", "model.safetensors"):
            (place / file).write_text("{}")
    code = f"""
        import json, os, huggingface_hub
        cached = huggingface_hub.snapshot_download("some/cached", revision="a" * 40)
        print(json.dumps([len(os.listdir(cached)), len(os.listdir({str(folder)!r}))]))
    """

    def release(name, target):
        spec = {"bundle": {"target": target, "proposer": {"model": str(folder)}}}
        return (
            thing("SpeculativeRelease", name, "specrelease.io/v1alpha1", spec=spec),
            pod(name, container(code), labels={"specrelease.io/release": name}),
        )

    cluster.apply(
        *release("slow", {"model": "some/slow"}),
        *release("cached", {"model": "some/cached", "revision": "a" * 40}),
    )
    cluster.until_waiting("slow", "Fetching the model some/slow")
    assert cluster.result("cached") == [3, 3]
    cluster.until_waiting("slow", "Fetching the model some/slow")
    cluster.hub.close()
    assert cluster.result("slow") == [3, 3]
    until(lambda: "Cannot fetch the model some/slow" in cluster.kubectl("events", "--for=pod/slow"))


def test_exec_is_refused_in_words(cluster):
    cluster.apply(pod("idle", container("import time; time.sleep(600)")))
    cluster.until_container("idle", is_ready)
    with pytest.raises(KubectlError, match="serves logs, but not exec"):
        cluster.kubectl("exec", "idle", "--", "true")


def test_a_killed_api_server_comes_back_and_the_node_catches_up(cluster):
    def answers():
        with suppress(KubectlError):
            return cluster.kubectl("get", "--raw", "/readyz")

    (server,) = (pid for pid, name in cluster.processes().items() if name == "kube-apiserver")
    os.kill(server, signal.SIGKILL)
    until(answers)
    cluster.apply(pod("after", container("print(1)"), nodeName="sandbox"))
    assert cluster.result("after") == 1


def test_a_failed_up_shows_why_and_leaves_nothing_running(cluster, tmp_path):
    chart = tmp_path / "chart"
    (chart / "templates").mkdir(parents=True)
    (chart / "Chart.yaml").write_text("{apiVersion: v2, name: broken, version: 0.1.0}")
    (chart / "templates/fail.yaml").write_text('{{ fail "this chart is broken" }}')
    second = Sandbox(tmp_path / "home")
    with pytest.raises(SandboxError, match="this chart is broken"):
        second.up(chart, detach=True)
    assert not second.running
    children = {pid for pid, (parent, _) in process_table().items() if parent == os.getpid()}
    assert not [
        pid for pid in children if str(tmp_path) in Path(f"/proc/{pid}/cmdline").read_text()
    ]
    assert cluster.sandbox.running


def test_nothing_is_left_running_after_the_owner_is_killed(cluster):
    cluster.apply(pod("last", container("import time; time.sleep(600)")))
    cluster.until_container("last", is_ready)
    processes = cluster.processes()
    assert {"etcd", "kube-apiserver", "traefik", "prometheus"} <= set(processes.values())
    cluster.owner.kill()
    until(lambda: not processes.keys() & process_table().keys())
    assert not cluster.sandbox.running
    with pytest.raises(SandboxError, match="No sandbox is running"):
        cluster.sandbox.env()
    cluster.sandbox.down()
    cluster.sandbox.down()
