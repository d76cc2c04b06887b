"""A loopback URL for a release: an entry point of Traefik, tied to its Service by an Ingress."""

import http.client
import json
import re
import time
from collections.abc import Callable
from contextlib import closing
from typing import Any, TypeVar

from specrelease_sandbox.errors import SandboxError
from specrelease_sandbox.home import BootPlan, Home, locked
from specrelease_sandbox.tools import run_tool

# Traefik fixes its entry points when it starts, so there is a pool of them.
ENTRY_POINTS = tuple(f"url{number}" for number in range(64))

_RELEASE = "specrelease.io/release"
_ROUTE = "sandbox.specrelease.io/release"
_ENTRY_POINT = "traefik.ingress.kubernetes.io/router.entrypoints"
_NAME = re.compile(r"[a-z0-9]([-.a-z0-9]{0,61}[a-z0-9])?")

T = TypeVar("T")


def release_url(home: Home, name: str, namespace: str, wait: float) -> str:
    for given in (name, namespace):
        if not _NAME.fullmatch(given):
            raise SandboxError(f"{given!r} is not a valid Kubernetes name")

    def find_service() -> str | None:
        selection = (f"--namespace={namespace}", f"--selector={_RELEASE}={name}")
        return choose_service(_list(home, "services", *selection), name)

    service = _within(wait, find_service)
    if service is None:
        raise SandboxError(
            f"Release {name} has no Service in namespace {namespace} after {wait:g} s (one with "
            f"the label {_RELEASE}={name} and a port named http). "
            f"See: kubectl describe speculativerelease {name} -n {namespace}"
        )
    with locked(home.run / "routes.lock"):
        routes = _list(home, "ingresses", "--all-namespaces", f"--selector={_ROUTE}")
        entry_point = choose_entry_point(routes, name, namespace)
        ingress = json.dumps(_ingress(name, namespace, service, entry_point))
        run_tool(home, "kubectl", "apply", "--server-side", "-f", "-", stdin=ingress)

    doors = BootPlan.load(home).doors
    backend = f"{namespace}-{service}-http"
    if not _within(30, lambda: _is_routed(doors["traefik"].port, entry_point, backend)):
        raise SandboxError(f"Traefik did not take up the route; see {home.logs / 'traefik.log'}")
    return f"http://127.0.0.1:{doors[entry_point].port}"


def choose_service(services: list[Any], release: str) -> str | None:
    """Of those with an `http` port, the one named as the release, or else the oldest."""
    ranked = sorted(
        (meta["name"] != release, meta["creationTimestamp"], meta["name"])
        for service in services
        if any(port.get("name") == "http" for port in service["spec"].get("ports", []))
        for meta in [service["metadata"]]
    )
    return ranked[0][-1] if ranked else None


def choose_entry_point(routes: list[Any], release: str, namespace: str) -> str:
    taken = {
        (meta["namespace"], meta["labels"][_ROUTE]): meta["annotations"][_ENTRY_POINT]
        for meta in (route["metadata"] for route in routes)
    }
    free = (name for name in ENTRY_POINTS if name not in taken.values())
    if chosen := taken.get((namespace, release)) or next(free, None):
        return str(chosen)
    raise SandboxError(
        f"All {len(ENTRY_POINTS)} URLs are in use. "
        f"Free one with: kubectl delete ingress -n NAMESPACE -l {_ROUTE}=RELEASE"
    )


def _ingress(release: str, namespace: str, service: str, entry_point: str) -> dict[str, Any]:
    backend = {"service": {"name": service, "port": {"name": "http"}}}
    return {
        "apiVersion": "networking.k8s.io/v1",
        "kind": "Ingress",
        "metadata": {
            "name": f"sandbox-{release}",
            "namespace": namespace,
            "labels": {_ROUTE: release},
            "annotations": {_ENTRY_POINT: entry_point},
        },
        "spec": {
            "rules": [
                {"http": {"paths": [{"path": "/", "pathType": "Prefix", "backend": backend}]}}
            ]
        },
    }


def _is_routed(traefik_port: int, entry_point: str, backend: str) -> bool:
    try:
        with closing(http.client.HTTPConnection("127.0.0.1", traefik_port, timeout=5)) as traefik:
            traefik.request("GET", "/api/rawdata")
            routers = json.load(traefik.getresponse()).get("routers", {})
    except (OSError, ValueError, http.client.HTTPException):
        return False
    return any(
        entry_point in router["entryPoints"] and router["service"] == backend
        for router in routers.values()
    )


def _list(home: Home, *selection: str) -> list[Any]:
    return list(json.loads(run_tool(home, "kubectl", "get", *selection, "-o", "json"))["items"])


def _within(seconds: float, attempt: Callable[[], T]) -> T:
    deadline = time.monotonic() + seconds
    while not (result := attempt()) and time.monotonic() < deadline:
        time.sleep(0.25)
    return result
