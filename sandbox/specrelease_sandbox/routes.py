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

    def find_service() -> tuple[str, int] | None:
        selection = (f"--namespace={namespace}", f"--selector={_RELEASE}={name}")
        return choose_service(_list(home, "services", *selection), name)

    found = _within(wait, find_service)
    if found is None:
        raise SandboxError(
            f"Release {name} has no Service in namespace {namespace} after {wait:g} s (one with "
            f"the label {_RELEASE}={name} and a port that leads to its pods). "
            f"See: kubectl describe speculativerelease {name} -n {namespace}"
        )
    service, port = found
    with locked(home.run / "routes.lock"):
        routes = _list(home, "ingresses", "--all-namespaces", f"--selector={_ROUTE}")
        entry_point = choose_entry_point(routes, name, namespace)
        ingress = json.dumps(_ingress(name, namespace, service, port, entry_point))
        run_tool(home, "kubectl", "apply", "--server-side", "-f", "-", stdin=ingress)

    doors = BootPlan.load(home).doors
    backend = f"{namespace}-{service}-{port}"
    if not _within(30, lambda: _is_routed(doors["traefik"].port, entry_point, backend)):
        raise SandboxError(f"Traefik did not take up the route; see {home.logs / 'traefik.log'}")
    return f"http://127.0.0.1:{doors[entry_point].port}"


def choose_service(services: list[Any], release: str) -> tuple[str, int] | None:
    """With its port. Of those that speak HTTP, the one named as the release, or else the oldest.

    One that the release took over has its owner's name for the port, or none.
    """
    ranked = sorted(
        (meta["name"] != release, meta["creationTimestamp"], meta["name"], port["port"])
        for service in services
        for meta in [service["metadata"]]
        for port in service["spec"].get("ports", [])
        if port.get("name") == "http" or port.get("targetPort") in ("http", 8000)
    )
    return ranked[0][-2:] if ranked else None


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


def _ingress(
    release: str, namespace: str, service: str, port: int, entry_point: str
) -> dict[str, Any]:
    backend = {"service": {"name": service, "port": {"number": port}}}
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
