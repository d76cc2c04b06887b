"""What all of a release's objects take of a ResourceQuota together, which no dry run shows."""

from collections import Counter
from collections.abc import Iterable, Iterator
from decimal import Decimal
from typing import Any, NamedTuple

from kubernetes.utils import parse_quantity

from specrelease_api.wire import Json
from specrelease_operator.cluster import Kind

_amount: Any = parse_quantity
_BOUNDS = ("requests", "limits")
_LOWER = ", or lower spec.replicas or the resources in spec.template"
_MAKE_WAY = ", or let a serving pod make way by spec.rollout.maxUnavailable"
Needs = Counter[str]


class Excess(NamedTuple):
    words: str
    only_in_canary: bool


def needs_of_pod(pod: Json, count: int) -> Needs:
    """As the API server counts: sidecars run beside the rest, and other init containers before."""

    def of(container: Json) -> Needs:
        given = container.get("resources", {})
        amounts = (
            (f"{bound}.{name}", it)
            for bound in _BOUNDS
            for name, it in given.get(bound, {}).items()
        )
        return Counter({name: count * _amount(it) for name, it in amounts})

    sidecars, starting = Needs(), Needs()
    for container in pod["spec"].get("initContainers", ()):
        if container.get("restartPolicy") == "Always":
            sidecars += of(container)
        else:
            starting |= sidecars + of(container)
    running = sum(map(of, pod["spec"]["containers"]), sidecars)
    return (running | starting) + Counter({"pods": count, "count/pods": count})


def needs_of_objects(objects: Iterable[Json]) -> Needs:
    needs = Needs()
    for kind in (Kind[it["kind"]] for it in objects):
        group = kind.api_version.rpartition("/")[0]
        needs.update(
            [f"count/{kind.plural}.{group}"] if group else [f"count/{kind.plural}", kind.plural]
        )
    return needs


def excesses(quota: Json, standing: Needs, canary: Needs) -> Iterator[Excess]:
    """`canary` is what one more replica adds."""
    counts = {name for name in standing if name.startswith("count/")}
    for name, most in quota["spec"].get("hard", {}).items():
        for needs in (standing, standing + canary):
            if (need := Decimal(needs[name] or needs[f"requests.{name}"])) <= _amount(most):
                continue
            who, advice = f"{needs['pods']} pods", _LOWER
            if name.removeprefix("count/") != "pods" and {name, f"count/{name}"} & counts:
                who, advice = "the release's objects", ""
            if needs is not standing:
                who, advice = f"in a canary {who}", _MAKE_WAY
            words = f"{who} take {need.normalize():f} of {name}, and it allows {most}"
            yield Excess(f"{words} (raise it{advice})", needs is not standing)
            break
