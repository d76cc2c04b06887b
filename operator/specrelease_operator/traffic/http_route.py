"""The weights of our two Services in the user's HTTPRoute. Nothing else in it is ours.

Outside a canary the route is as it was written. During one it has a note of the written weights,
and the release has a finalizer, so that they come back however the canary ends.
"""

import json
from dataclasses import dataclass, replace
from typing import Self

from specrelease_api.names import ROUTE_FINALIZER, WRITTEN_WEIGHTS
from specrelease_api.release import Service
from specrelease_api.wire import Json
from specrelease_operator.cluster import (
    FIELD_MANAGER,
    ClusterError,
    Kind,
    Namespace,
    about,
    annotation,
    refusal_of,
)
from specrelease_operator.cluster.conditions import explain
from specrelease_operator.manifests.owned import service_names
from specrelease_operator.traffic.interface import Course, Led
from specrelease_operator.world import Route

_MOST_WEIGHT = 1_000_000
_NO_TIMEOUT = (
    "a rule has no timeouts.request, and a gateway built on Envoy then cuts a reply at 15 s: "
    "set it, to 0s for no limit"
)


async def lead(course: Course) -> Led:
    namespace, release, route = course.namespace, course.release, course.http_route
    if route is None:
        if not course.candidate:
            await _set_finalizer(namespace, release, wanted=False)
        return Led()
    if course.is_blocked and course.percent:  # Taking a share away needs no Service.
        return Led()
    is_named = route["metadata"]["name"] == course.settings.http_route
    wanted = Backends.of(release).split(route, course.percent if is_named else None)
    try:
        if is_split := bool(annotation(wanted, WRITTEN_WEIGHTS)):
            await _set_finalizer(namespace, release, wanted=True)
        await _write(namespace, route, wanted)
        if not is_split:
            await _set_finalizer(namespace, release, wanted=False)
    except ClusterError as error:
        if error.is_conflict:
            raise
        return Led((about(route, error),), holds_pods=course.is_moving)
    return Led()


async def read(namespace: Namespace, release: Json) -> tuple[Json | None, Route | None]:
    if not (name := _name(release)):
        return None, None
    try:
        stored = await namespace.get(Kind.HTTPRoute, name)
    except ClusterError as error:  # No trouble with a route may keep a rollback from the pods.
        was_ours = "route" in release.get("status", {})
        return None, Route(name, f"it cannot be read: {error}", was_ours)
    if stored is None:
        return None, Route(name, "it does not exist in this namespace")
    return stored, Backends.of(release).read(stored)


async def hand_back(namespace: Namespace, release: Json) -> None:
    """For a release that is being deleted. A route that is refused to us does not keep it."""

    async def restore(name: str) -> None:
        if route := await namespace.get(Kind.HTTPRoute, name):
            await _write(namespace, route, Backends.of(release).split(route, None))

    if ROUTE_FINALIZER in release["metadata"].get("finalizers", ()):
        if name := _name(release):
            await refusal_of(release, restore(name))
        await _set_finalizer(namespace, release, wanted=False)


def _name(release: Json) -> str | None:
    """The route in status comes first: one that `spec` has left is handed back first."""
    remembered: str | None = release.get("status", {}).get("route", {}).get("name")
    return remembered or release["spec"].get("service", {}).get("httpRoute")


async def _write(namespace: Namespace, route: Json, wanted: Json) -> None:
    """A write makes us the manager of all its rules, with whom Helm's next one would conflict."""
    if wanted != route:
        route = await namespace.replace(wanted, manager=FIELD_MANAGER)
    managers = route["metadata"].get("managedFields", [])
    if (others := [it for it in managers if it["manager"] != FIELD_MANAGER]) != managers:
        metadata = route["metadata"] | {"managedFields": others or [{}]}
        await namespace.replace(route | {"metadata": metadata})


async def _set_finalizer(namespace: Namespace, release: Json, *, wanted: bool) -> None:
    kind, name = Kind.SpeculativeRelease, release["metadata"]["name"]
    is_set = ROUTE_FINALIZER in release["metadata"].get("finalizers", ())
    if is_set != wanted and (latest := await namespace.get(kind, name)):
        others = [it for it in latest["metadata"].get("finalizers", ()) if it != ROUTE_FINALIZER]
        version = {"resourceVersion": latest["metadata"]["resourceVersion"]}
        changes = version | {"finalizers": others + [ROUTE_FINALIZER] * wanted}
        await namespace.merge(kind, name, {"metadata": changes})


@dataclass(frozen=True)
class Backends:
    namespace: str
    stable: str
    candidate: str
    port: int | None
    """None stands for any."""

    @classmethod
    def of(cls, release: Json) -> Self:
        port = release["spec"].get("service", {}).get("port", Service().port)
        return cls(release["metadata"]["namespace"], *service_names(release), port)

    def read(self, route: Json) -> Route:
        name, rules = route["metadata"]["name"], route["spec"].get("rules", [])
        if not (ours := [rule for rule in rules if self._find(rule, self.stable)]):
            backend = f"port {self.port} of the Service {self.stable}"
            return Route(name, f"none of its rules has {backend} as a backend")
        weights = [self._weights(rule) for rule in ours]
        fixed_totals = [self._weights(rule)[1] for rule in ours if self._is_shared(rule)]
        is_timed = all("request" in rule.get("timeouts", {}) for rule in ours)
        return Route(
            name,
            _denial(route, "Accepted"),
            has_candidate=any(self._find(rule, self.candidate) for rule in ours),
            percent=round(max(100 * part / (total or 1) for part, total in weights), 2),
            least_percent=max((100 / total for total in fixed_totals if total), default=0),
            warning=_denial(route, "ResolvedRefs") or (None if is_timed else _NO_TIMEOUT),
        )

    def split(self, route: Json, percent: float | None) -> Json:
        """The route with `percent` of our share for the candidate. None takes its backend out."""
        noted, notes, rules = _notes(route), dict[str, list[int]](), []
        for index, rule in enumerate(route["spec"].get("rules", [])):
            if not self._find(rule, self.stable):
                # The second Service has one port, so a backend on another leads nowhere.
                stray = replace(self, port=None)._find(rule, self.candidate)
                there = replace(self, port=stray.get("port"))
                is_stray = stray and there._find(rule, self.stable)
                rules.append(there._with(rule, there._weights(rule)[1], None) if is_stray else rule)
                continue
            # Weights that are not as we left them have been written since.
            as_it_is = [self._weights(rule)[1], int(bool(self._find(rule, self.candidate)))]
            total, is_listed = noted.get(self._key(index, rule), as_it_is)
            if percent:
                rules.append(self._with(rule, *self._shares(rule, total, percent)))
                notes[self._key(index, rules[-1])] = [total, is_listed]
            else:
                rules.append(self._with(rule, total, 0 if is_listed and percent == 0 else None))
        metadata = dict(route["metadata"])
        theirs = {
            k: it for k, it in metadata.pop("annotations", {}).items() if k != WRITTEN_WEIGHTS
        }
        if annotations := theirs | ({WRITTEN_WEIGHTS: json.dumps(notes)} if notes else {}):
            metadata["annotations"] = annotations
        spec = route["spec"] | {"rules": rules} if rules else route["spec"]
        return route | {"metadata": metadata, "spec": spec}

    def _shares(self, rule: Json, total: int, percent: float) -> tuple[int, int]:
        hundredths = round(100 * percent)
        if not self._is_shared(rule):
            while total * hundredths % 10_000 and 10 * total <= _MOST_WEIGHT:
                total *= 10
        part = total * hundredths // 10_000
        return total - part, part

    def _with(self, rule: Json, weight: int, candidates: int | None) -> Json:
        stable, candidate = self._find(rule, self.stable), self._find(rule, self.candidate)
        ours = [stable | {"weight": weight}]
        if candidates is not None:
            ours.append((candidate or stable) | {"name": self.candidate, "weight": candidates})
        replaced = {id(stable): ours[:1] if candidate else ours, id(candidate): ours[1:]}
        refs = [new for ref in rule["backendRefs"] for new in replaced.get(id(ref), [ref])]
        return rule | {"backendRefs": refs}

    def _key(self, index: int, rule: Json) -> str:
        part, total = self._weights(rule)
        return f"rule {index} at {part}/{total}"

    def _is_shared(self, rule: Json) -> bool:
        """Beside another backend our total is the user's choice. Alone, any total will do."""
        return len(rule["backendRefs"]) > 1 + bool(self._find(rule, self.candidate))

    def _weights(self, rule: Json) -> tuple[int, int]:
        """The candidate's, and the sum of both of ours."""
        stable, candidate = (
            ref.get("weight", 1) if ref else 0
            for ref in (self._find(rule, self.stable), self._find(rule, self.candidate))
        )
        return candidate, stable + candidate

    def _find(self, rule: Json, service: str) -> Json:
        defaults = {"group": "", "kind": "Service", "namespace": self.namespace, "port": self.port}
        wanted = {key: it for key, it in defaults.items() if it is not None} | {"name": service}
        refs: list[Json] = rule.get("backendRefs", [])
        return next((ref for ref in refs if wanted.items() <= (defaults | ref).items()), {})


def _notes(route: Json) -> dict[str, list[int]]:
    """For each rule as we left it: our written total, and whether it listed the candidate."""
    try:
        noted = json.loads(annotation(route, WRITTEN_WEIGHTS))
        return {key: [int(total), int(is_listed)] for key, (total, is_listed) in noted.items()}
    except (AttributeError, OverflowError, TypeError, ValueError):
        return {}


def _denial(route: Json, type_: str) -> str | None:
    """What a gateway says against the route as it now is."""
    generation = route["metadata"].get("generation")
    for parent in route.get("status", {}).get("parents", ()):
        for it in parent.get("conditions", ()):
            is_current = it.get("observedGeneration", generation) == generation
            if (it["type"], it["status"]) == (type_, "False") and is_current:
                words = explain(it["reason"], it.get("message"))
                field = "parentRefs and hostnames" if type_ == "Accepted" else "backendRefs"
                gateway = parent["parentRef"]["name"]
                return f"{gateway} says {type_}: False, {words} (check the route's {field})"
    return None
