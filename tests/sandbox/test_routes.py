import pytest

from specrelease_sandbox.errors import SandboxError
from specrelease_sandbox.home import Home
from specrelease_sandbox.routes import ENTRY_POINTS, choose_entry_point, choose_service, release_url


def service(name, created, port="http"):
    metadata = {"name": name, "creationTimestamp": created}
    return {"metadata": metadata, "spec": {"ports": [{"name": port, "port": 8000}]}}


def route(release, entry_point):
    labels = {"sandbox.specrelease.io/release": release}
    annotations = {"traefik.ingress.kubernetes.io/router.entrypoints": entry_point}
    return {"metadata": {"namespace": "default", "labels": labels, "annotations": annotations}}


def test_the_service_named_as_the_release_is_chosen_or_else_the_oldest_that_speaks_http():
    services = [service("control", "1", port="control"), service("chat", "3"), service("old", "2")]
    assert choose_service(services, "chat") == ("chat", 8000)
    assert choose_service(services, "other") == ("old", 8000)
    assert choose_service(services[:1], "control") is None


@pytest.mark.parametrize("target", ["http", 8000])
def test_a_service_that_was_taken_over_needs_no_name_for_its_port(target):
    theirs = service("llm", "1") | {"spec": {"ports": [{"port": 80, "targetPort": target}]}}
    assert choose_service([theirs], "llm") == ("llm", 80)


def test_a_release_keeps_its_entry_point_even_when_all_are_taken():
    routes = [route(f"release-{name}", name) for name in ENTRY_POINTS]
    assert choose_entry_point(routes, "release-url5", "default") == "url5"
    assert choose_entry_point(routes[:3], "release-url0", "elsewhere") == "url3"
    with pytest.raises(SandboxError, match="All 64 URLs are in use"):
        choose_entry_point(routes, "one-more", "default")


@pytest.mark.parametrize("name", ["", "chat,app=other", "--all", "Chat", "a" * 64])
def test_a_name_that_kubernetes_would_refuse_never_reaches_a_command(name, tmp_path):
    with pytest.raises(SandboxError, match="not a valid Kubernetes name"):
        release_url(Home(tmp_path), name, "default", wait=0)
