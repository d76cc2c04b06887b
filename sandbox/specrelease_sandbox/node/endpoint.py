"""The part of the kubelet's HTTPS API that `kubectl logs` needs."""

import ssl
from collections.abc import Collection
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path

from aiohttp import web

from specrelease_sandbox.addresses import NODE_ADDRESS
from specrelease_sandbox.node.logs import Log
from specrelease_sandbox.node.pod import Pod

PORT = 10250


async def serve(pods: Collection[Pod], pki: Path) -> None:
    async def container_logs(request: web.Request) -> web.StreamResponse:
        return await _stream(request, _find(request, pods))

    async def refuse(_: web.Request) -> web.StreamResponse:
        message = (
            "the sandbox serves logs, but not exec, attach or port-forward; "
            "reach a release with: specrelease sandbox url NAME"
        )
        status = {"kind": "Status", "apiVersion": "v1", "status": "Failure", "message": message}
        return web.json_response(status | {"code": 400}, status=400)

    app = web.Application()
    app.router.add_get("/containerLogs/{namespace}/{pod}/{container}", container_logs)
    app.router.add_route("*", "/{rest:.*}", refuse)
    # Only the API server holds a client certificate, so RBAC decides who reads logs.
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=pki / "ca.crt")
    tls.verify_mode = ssl.CERT_REQUIRED
    tls.load_cert_chain(pki / "apiserver.crt", pki / "apiserver.key")
    runner = web.AppRunner(app, access_log=None, handler_cancellation=True)
    await runner.setup()
    await web.TCPSite(runner, NODE_ADDRESS, PORT, ssl_context=tls).start()


def _find(request: web.Request, pods: Collection[Pod]) -> Log:
    namespace, name, wanted = (request.match_info[key] for key in ("namespace", "pod", "container"))
    matches = [pod for pod in pods if (pod.namespace, pod.name) == (namespace, name)]
    if not matches or not (container := matches[-1].containers.get(wanted)):
        raise web.HTTPNotFound(text=f'pod "{name}" is not on this node yet')
    waiting = container.status.state.get("waiting")
    if container.log is None:
        why = ": ".join(filter(None, (waiting or {}).values()))
        raise web.HTTPBadRequest(text=f'container "{wanted}" is waiting to start: {why}')
    # Between runs, the one that has just ended is both the latest and the previous.
    if request.query.get("previous") != "true" or waiting:
        return container.log
    if container.previous_log is None:
        raise web.HTTPBadRequest(text=f'container "{wanted}" has not been restarted')
    return container.previous_log


async def _stream(request: web.Request, log: Log) -> web.StreamResponse:
    query = request.query
    since = datetime.fromisoformat(query.get("sinceTime", "1970-01-01T00:00:00Z"))
    if "sinceSeconds" in query:
        since = datetime.now(UTC) - timedelta(seconds=int(query["sinceSeconds"]))
    tail = int(query["tailLines"]) if "tailLines" in query else None
    left = int(query.get("limitBytes", 1 << 62))
    stamped = query.get("timestamps") == "true"

    response = web.StreamResponse(headers={"Content-Type": "text/plain"})
    await response.prepare(request)
    with suppress(ConnectionError):
        async for lines in log.read(tail=tail, follow=query.get("follow") == "true"):
            text = b"".join(
                f"{line.time} ".encode() + line.text if stamped else line.text
                for line in lines
                if datetime.fromisoformat(line.time) >= since
            )
            await response.write(text[:left])
            if (left := left - len(text)) <= 0:
                break
    return response
