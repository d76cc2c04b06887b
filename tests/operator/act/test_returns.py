import asyncio
from unittest import mock

import pytest

from specrelease_api.names import LENT_LABEL, RELEASE_LABEL, WRITTEN_SELECTOR
from specrelease_api.release import Service
from specrelease_operator.act import returns
from specrelease_operator.cluster import ClusterError, Kind, Listing
from specrelease_operator.settings import ChartValues
from specrelease_operator.traffic import inference_pool, service
from specrelease_operator.traffic.http_route import Backends

METADATA = {"namespace": "a", "name": "theirs", "resourceVersion": "1"}
OURS = {"selector": {RELEASE_LABEL: "chat"}, "ports": [{"port": 8000, "targetPort": "http"}]}
WRITTEN = {
    Kind.HTTPRoute: {"rules": [{"backendRefs": [{"name": "chat", "port": 8000, "weight": 1}]}]},
    Kind.InferencePool: {
        "selector": {"matchLabels": {"app": "old"}},
        "targetPorts": [{"number": 1}],
    },
    Kind.Service: {"selector": {"app": "old"}, "ports": [{"port": 8000, "targetPort": 1}]},
}
NAMING = {"metadata": {"name": "chat"}, "spec": {"service": {"httpRoute": "theirs"}}}


def merged(item, patch):
    if not isinstance(patch, dict):
        return patch
    both = (item or {}) | {key: merged((item or {}).get(key), it) for key, it in patch.items()}
    return {key: it for key, it in both.items() if it not in (None, {})}


class Store(dict):
    """A namespace with at most one object of each kind."""

    name = "a"

    def beside(self, _):
        return self

    async def get(self, kind, _):
        return super().get(kind)

    async def find(self, kind, _):
        return Listing([self[kind]] if kind in self else [], 1)

    async def replace(self, item, **_):
        self[Kind[item["kind"]]] = item
        return item

    async def merge(self, kind, _, patch):
        self[kind] = merged(self[kind], patch)


@pytest.fixture
def written():
    items = {kind: kind.manifest(dict(METADATA), spec=spec) for kind, spec in WRITTEN.items()}
    items[Kind.Service]["metadata"]["labels"] = {RELEASE_LABEL: "chat"}
    return items


@pytest.fixture
async def store(written):
    """All three, as the release has changed them."""
    store = Store(written)
    store[Kind.HTTPRoute] = Backends.of(
        NAMING | {"metadata": {"namespace": "a", "name": "chat"}}
    ).split(store[Kind.HTTPRoute], 10)
    course = mock.Mock(namespace=store, release=NAMING, service={"spec": OURS}, candidate=None)
    course.settings, course.adopted = Service(inference_pool="theirs"), store[Kind.Service]
    for provider in (service, inference_pool):
        await provider.lead(course)
    assert all(LENT_LABEL in it["metadata"]["labels"] for it in store.values())
    assert all(store[kind]["spec"] != spec for kind, spec in WRITTEN.items())
    return store


def restored(store, written):
    return {kind for kind, it in written.items() if store[kind] == it}


async def test_all_that_a_deleted_release_had_changed_is_as_it_was_written(store, written):
    await returns.give_back(store, {("a", "other")})
    assert not restored(store, written)
    await returns.give_back(store)
    assert store == written


@pytest.mark.parametrize(
    ("release", "seal", "expected"),
    [
        (NAMING, {}, set()),
        (NAMING | {"spec": {}}, {}, {Kind.HTTPRoute}),
        ({"metadata": {"deletionTimestamp": "now"}}, {"ownerReferences": [{}]}, set(WRITTEN)),
        (
            {"metadata": {"deletionTimestamp": "now", "finalizers": ["orphan"]}},
            {},
            {Kind.HTTPRoute},
        ),
        (None, {}, {Kind.HTTPRoute}),
    ],
    ids=["running", "made again without it", "going", "orphaning", "orphaned"],
)
async def test_traffic_stays_with_pods_that_go_on_serving(store, written, release, seal, expected):
    store |= {Kind.SpeculativeRelease: release, Kind.ControllerRevision: {"metadata": seal}}
    await returns.give_back(store)
    assert restored(store, written) == expected


async def test_what_its_owner_has_led_elsewhere_since_only_loses_the_note(store):
    store[Kind.Service]["spec"]["selector"] = labels = {"app": "new"}
    store[Kind.InferencePool]["spec"]["selector"] = {"matchLabels": labels}
    specs = {kind: store[kind]["spec"] for kind in (Kind.Service, Kind.InferencePool)}
    await returns.give_back(store)
    for kind, spec in specs.items():
        assert store[kind]["spec"] == spec and "annotations" not in store[kind]["metadata"]


@pytest.mark.parametrize(
    "text", ["", "[]", '{"chat": 3}', '{"chat": {"port": 3}}', '{"a/b": {"port": {}}}']
)
async def test_a_note_that_cannot_be_read_changes_no_traffic(store, text):
    store[Kind.Service]["metadata"]["annotations"][WRITTEN_SELECTOR] = text
    await returns.give_back(store)
    assert store[Kind.Service]["spec"] == OURS


async def test_it_looks_everywhere_at_first_and_then_once_for_all_that_went_together(monkeypatch):
    asked, outage = asyncio.Queue(), [ClusterError(503, "away")]

    async def give_back(place, only):
        if outage:
            raise outage.pop()
        asked.put_nowait((place.name, only))

    for name, it in {"give_back": give_back, "_RETRY_SECONDS": 0, "_GATHER_SECONDS": 0}.items():
        monkeypatch.setattr(returns, name, it)
    duty = returns.Returns()
    task = asyncio.create_task(duty.keep_making(mock.Mock(), ChartValues("a", "b", "c")))
    assert await asked.get() == ("", None)
    for name in "xy":
        duty.expect("a", name)
    assert await asked.get() == ("a", {("a", "x"), ("a", "y")})
    task.cancel()
