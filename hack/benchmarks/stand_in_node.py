"""A node whose pods only pretend: one process that speaks the control protocol for all of them.

It runs as a pod in the sandbox. Each of its pods has this process's address, and the server name
in TLS says which one the operator is dialling.
"""

import asyncio
import base64
import contextlib
import json
import os
import ssl
import time
from pathlib import Path

from aiohttp import web

from specrelease_api import pod as contract
from specrelease_api.bundle import Bundle, release_id
from specrelease_api.compatibility import SealResult
from specrelease_api.control import (
    CONTROL_PATH,
    Directive,
    Meter,
    Report,
)
from specrelease_api.ladder import LADDER, Rung
from specrelease_api.receipts import CorrectnessReport, DrillReport, Profile, Receipt, ReplayReport
from specrelease_api.tls import Identity
from specrelease_sandbox.node.api import Api, NodeApiError, timestamp

NODE, HARDWARE = "stand-ins", "stand-in"
ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
pods, contexts = {}, {}
lowered = {}
"""When each pod last left ENABLED."""


def receipt_for(identity):
    return Receipt(
        release_id=identity,
        hardware=HARDWARE,
        row_invariant=True,
        kv_tokens=2,
        kv_tokens_needed=1,
        # About as large as a real one.
        profile=Profile(hardware=HARDWARE, kernel_build="", surface={"rounds": [0.0123] * 600}),
        correctness=CorrectnessReport(requests=1, failures=0, proposed=0, accepted=0),
        drill=DrillReport(rungs=LADDER[1:5], requests=1, failures=0, freed_bytes=0),
        replay=ReplayReport(baseline_tokens_per_second=1, speculative_tokens_per_second=1),
    )


def choose(tls, name, _):
    tls.context, tls.pod = contexts[name], name


async def connect(request):
    name = request.get_extra_info("ssl_object").pod
    socket = web.WebSocketResponse(compress=False)
    await socket.prepare(request)
    report = pods[name]
    while not socket.closed:
        await socket.send_str(report.model_dump_json(exclude_none=True))
        # As under traffic, no two heartbeats are alike.
        report = report.replace(meter=report.meter.replace(tokens=report.meter.tokens + 50))
        with contextlib.suppress(TimeoutError, TypeError):
            told = Directive.model_validate_json(
                await socket.receive_str(timeout=report.heartbeat_seconds)
            )
            if report.rung is Rung.ENABLED and told.rung is not Rung.ENABLED:
                lowered[name] = time.time()
            pods[name] = report = report.replace(
                rung=told.rung,
                stamp=told.stamp,
                meter=Meter(trial=told.grant.trial),
                receipt=receipt_for(told.release_id) if told.certify else None,
            )
    return socket


async def tell_stops():
    """For the benchmark, which must not time a stop by the status that the operator writes."""
    told = None
    while True:
        await asyncio.sleep(1)
        enabled = sum(it.rung is Rung.ENABLED for it in pods.values())
        if (line := json.dumps([enabled, max(lowered.values(), default=0)])) != told:
            print(told := line, flush=True)


async def run(api, pod):
    """A sealing Job's pod answers at once, and a serving pod is ready at once."""
    (container,), metadata = pod["spec"]["containers"], pod["metadata"]
    namespace = f"/api/v1/namespaces/{metadata['namespace']}"
    env = {it["name"]: it["value"] for it in container["env"]}
    if contract.BUNDLE_VARIABLE in env:
        bundle = Bundle.model_validate_json(env[contract.BUNDLE_VARIABLE])
        runtime = bundle.runtime.replace(image_generation=contract.IMAGE_GENERATION)
        sealed = SealResult(bundle=bundle.replace(runtime=runtime))
        phase, state = "Succeeded", {"exitCode": 0, "message": json.dumps(sealed.to_json())}
    else:
        (seal,) = (it["configMap"]["name"] for it in pod["spec"]["volumes"] if "configMap" in it)
        (secret,) = (it["secret"]["secretName"] for it in pod["spec"]["volumes"] if "secret" in it)
        stored = await read(api, f"{namespace}/configmaps/{seal}")
        files = (await read(api, f"{namespace}/secrets/{secret}"))["data"]
        parts = (files[contract.CERTIFICATE_FILE], files[contract.KEY_FILE])
        identity = Identity(*(base64.b64decode(it).decode() for it in parts))
        contexts[metadata["name"]] = identity.accepting(env[contract.OPERATOR_VARIABLE])
        pods[metadata["name"]] = Report(
            release_id=release_id(Bundle.model_validate_json(stored["data"]["bundle.json"])),
            boot_id=metadata["uid"],
            hardware=HARDWARE,
            rung=Rung.UNLOADED,
        )
        phase, state = "Running", {"startedAt": timestamp()}
    ready = phase == "Running"
    image = {"image": "", "imageID": f"stand-in@sha256:{'0' * 64}"}
    own = image | {"name": container["name"], "restartCount": 0, "ready": ready}
    status = {
        "phase": phase,
        "podIP": os.environ["ADDRESS"],
        "conditions": [{"type": "Ready", "status": str(ready), "lastTransitionTime": timestamp()}],
        "containerStatuses": [own | {"state": {"running" if ready else "terminated": state}}],
    }
    await api.patch(f"{namespace}/pods/{metadata['name']}/status", {"status": status})


async def read(api, path):
    """Once it exists."""
    while True:
        with contextlib.suppress(NodeApiError):
            return await api.get(path)
        await asyncio.sleep(1)


async def main():
    server = "https://{KUBERNETES_SERVICE_HOST}:{KUBERNETES_SERVICE_PORT}".format(**os.environ)
    api = Api(server, ACCOUNT / "ca.crt", (ACCOUNT / "token").read_text())
    app = web.Application()
    app.router.add_get(CONTROL_PATH, connect)
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.verify_mode, tls.sni_callback = ssl.CERT_REQUIRED, choose
    await web.TCPSite(runner, port=contract.CONTROL_PORT, backlog=2048, ssl_context=tls).start()

    room = {"cpu": "10000", "memory": "100Ti", "pods": "10000"}
    node = {
        "metadata": {"name": NODE, "labels": {"kubernetes.io/hostname": NODE}},
        "spec": {"taints": [{"key": NODE, "effect": "NoSchedule"}]},
        "status": {"allocatable": room, "conditions": [{"type": "Ready", "status": "True"}]},
    }
    await api.create("/api/v1/nodes", node)
    seen = set()
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(tell_stops())
        async for pod, exists in api.follow("/api/v1/pods", fieldSelector=f"spec.nodeName={NODE}"):
            if exists and pod["metadata"]["uid"] not in seen:
                seen.add(pod["metadata"]["uid"])
                tasks.create_task(run(api, pod))


if __name__ == "__main__":
    asyncio.run(main())
