"""The API server, spoken to in plain JSON through the Kubernetes client."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import contextmanager
from enum import Enum
from http import HTTPStatus
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from aiohttp import ClientError, ClientTimeout
from kubernetes.aio import config
from kubernetes.aio.client import ApiClient, Configuration
from pydantic_core import from_json, to_jsonable_python

from specrelease_api.names import API_VERSION
from specrelease_api.wire import Json

FIELD_MANAGER = "specrelease"
_TIMEOUT_SECONDS = 10
_PAGE_ITEMS = 250
_QUOTED_CHARACTERS = 200
_LONGEST_WAIT_SECONDS = 60
_resumes_at: WeakKeyDictionary[ApiClient, float] = WeakKeyDictionary()
"""When each client that was told to wait may ask again."""


class Kind(Enum):
    """Named as in a manifest; the value is (apiVersion, plural)."""

    ClusterHold = (API_VERSION, "clusterholds")
    ConfigMap = ("v1", "configmaps")
    ControllerRevision = ("apps/v1", "controllerrevisions")
    Deployment = ("apps/v1", "deployments")
    DisableEvent = (API_VERSION, "disableevents")
    Event = ("v1", "events")
    Hold = (API_VERSION, "holds")
    HTTPRoute = ("gateway.networking.k8s.io/v1", "httproutes")
    InferencePool = ("inference.networking.k8s.io/v1", "inferencepools")
    Job = ("batch/v1", "jobs")
    Latch = (API_VERSION, "latches")
    LeaderWorkerSet = ("leaderworkerset.x-k8s.io/v1", "leaderworkersets")
    Lease = ("coordination.k8s.io/v1", "leases")
    LogEntry = (API_VERSION, "logentries")
    NetworkPolicy = ("networking.k8s.io/v1", "networkpolicies")
    Pod = ("v1", "pods")
    PodDisruptionBudget = ("policy/v1", "poddisruptionbudgets")
    ResourceQuota = ("v1", "resourcequotas")
    Secret = ("v1", "secrets")
    SecurityContextConstraints = ("security.openshift.io/v1", "securitycontextconstraints")
    SelfSubjectReview = ("authentication.k8s.io/v1", "selfsubjectreviews")
    Service = ("v1", "services")
    SpeculativeRelease = (API_VERSION, "speculativereleases")

    def __init__(self, api_version: str, plural: str) -> None:
        self.api_version = api_version
        self.plural = plural

    def manifest(self, metadata: Json, **body: Any) -> Json:
        return {"apiVersion": self.api_version, "kind": self.name, "metadata": metadata, **body}


class ClusterError(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status

    @property
    def is_conflict(self) -> bool:
        return self.status == HTTPStatus.CONFLICT

    @property
    def is_outage(self) -> bool:
        """Whether the server, and not the request, is at fault."""
        is_failing = self.status >= HTTPStatus.INTERNAL_SERVER_ERROR and not self.is_refusal
        return is_failing or self.status == HTTPStatus.TOO_MANY_REQUESTS

    @property
    def is_refusal(self) -> bool:
        """Whether asking again would get the same answer."""
        return self.status in (
            HTTPStatus.BAD_REQUEST,
            HTTPStatus.FORBIDDEN,
            HTTPStatus.UNPROCESSABLE_ENTITY,
        ) or "failed to create typed patch object" in str(self)


CALL_ERRORS = (ClusterError, ClientError, TimeoutError)
"""All that a call to the API server raises."""


def in_cluster() -> Configuration:
    configuration = Configuration()
    config.load_incluster_config(configuration)  # type: ignore[no-untyped-call]
    # Or each request would look for a .netrc, on a thread.
    configuration.client_session_kwargs = {"trust_env": False}
    return configuration


class Listing(NamedTuple):
    items: list[Json]
    version: int


class Namespace:
    """Every call stays within one namespace, so a release has no reach into another."""

    EVERY = ""

    def __init__(self, client: ApiClient, name: str) -> None:
        self._client = client
        self.name = name
        self.after_write: Callable[[Kind, str, Json | None], None] = lambda *_: None
        """Is told the name, and the object as it now is, if that is known."""

    def beside(self, name: str) -> "Namespace":
        return Namespace(self._client, name)

    async def get(self, kind: Kind, name: str) -> Json | None:
        try:
            return await self._call("GET", kind, name)
        except ClusterError as error:
            if error.status == HTTPStatus.NOT_FOUND:
                return None
            raise

    async def find(self, kind: Kind, labels: str = "", fields: str = "") -> Listing:
        query = {"labelSelector": labels, "fieldSelector": fields}
        listing = await self._call("GET", kind, query={key: it for key, it in query.items() if it})
        items = [kind.manifest(**item) for item in listing["items"]]
        return Listing(items, int(listing["metadata"]["resourceVersion"]))

    async def each(self, kind: Kind) -> AsyncIterator[Json]:
        """Page by page, however many there are."""
        query = {"limit": str(_PAGE_ITEMS)}
        while query.get("continue") != "":
            page = await self._call("GET", kind, query=query)
            query["continue"] = page["metadata"].get("continue", "")
            for item in page["items"]:
                yield item

    async def create(self, manifest: Json) -> bool:
        """False where an object of that name exists."""
        try:
            await self._call("POST", Kind[manifest["kind"]], body=manifest)
        except ClusterError as error:
            if error.is_conflict:
                return False
            raise
        return True

    async def replace(self, manifest: Json, subresource: str = "", *, manager: str = "") -> Json:
        """Fails with a conflict unless the manifest's resource version is the latest."""
        path = f"{manifest['metadata']['name']}/{subresource}".rstrip("/")
        with _gone_as_conflict():
            query = {"fieldManager": manager} if manager else None
            return await self._call("PUT", Kind[manifest["kind"]], path, body=manifest, query=query)

    async def apply(self, manifest: Json) -> None:
        await self._call(
            "PATCH",
            Kind[manifest["kind"]],
            manifest["metadata"]["name"],
            query={"fieldManager": FIELD_MANAGER, "force": "true"},
            body=manifest,
            content_type="application/apply-patch+yaml",
        )

    async def rehearse(self, manifest: Json) -> Json:
        """What would be stored, by a dry run. A pod that has no name yet is created."""
        kind, query = Kind[manifest["kind"]], {"dryRun": "All", "fieldManager": FIELD_MANAGER}
        if not (name := manifest["metadata"].get("name")):
            return await self._call("POST", kind, query=query, body=manifest)
        more = {"body": manifest, "content_type": "application/apply-patch+yaml"}
        return await self._call("PATCH", kind, name, query=query | {"force": "true"}, **more)

    async def merge(self, kind: Kind, name: str, patch: Json) -> Json:
        content_type = "application/merge-patch+json"
        with _gone_as_conflict():
            return await self._call("PATCH", kind, name, body=patch, content_type=content_type)

    async def delete(self, live: Json) -> None:
        """Only this very object, and not a later one of the same name."""
        metadata = live["metadata"]
        options = {"preconditions": {"uid": metadata["uid"]}, "propagationPolicy": "Background"}
        try:
            await self._call("DELETE", Kind[live["kind"]], metadata["name"], body=options)
        except ClusterError as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise

    async def evict(self, pod: Json) -> None:
        """Nothing happens while a disruption budget forbids it."""
        name, uid = pod["metadata"]["name"], pod["metadata"]["uid"]
        eviction = {
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": {"name": name},
            "deleteOptions": {"preconditions": {"uid": uid}},
        }
        try:
            await self._call("POST", Kind.Pod, f"{name}/eviction", body=eviction)
        except ClusterError as error:
            if error.status not in (HTTPStatus.NOT_FOUND, HTTPStatus.TOO_MANY_REQUESTS):
                raise

    async def serves(self, kind: Kind) -> bool:
        """Whether the API server has that kind. Anyone may ask."""
        reply = await self._request("GET", f"/apis/{kind.api_version}")
        text = (await reply.read()).decode(errors="replace")
        if reply.status == HTTPStatus.NOT_FOUND:
            return False
        return any(it["name"] == kind.plural for it in _document(reply.status, text)["resources"])

    async def assigns_users(self) -> bool:
        return await self.serves(Kind.SecurityContextConstraints)

    async def user(self) -> str:
        """Who the API server takes us for."""
        kind = Kind.SelfSubjectReview
        review = await self.beside(self.EVERY)._call("POST", kind, body=kind.manifest({}))
        return str(review["status"]["userInfo"]["username"])

    async def log_of(self, pod: str, query: dict[str, str]) -> AsyncIterator[str]:
        """Line by line, for as long as they come. A pod that has gone has none."""
        patience = ClientTimeout(sock_connect=_TIMEOUT_SECONDS)
        reply = await self._send("GET", Kind.Pod, f"{pod}/log", query=query, patience=patience)
        if reply.status == HTTPStatus.NOT_FOUND:
            return
        if reply.status >= HTTPStatus.BAD_REQUEST:
            _document(reply.status, (await reply.read()).decode(errors="replace"))
        rest = b""
        async for chunk in reply.response.content.iter_any():
            *lines, rest = (rest + chunk).split(b"\n")
            for line in lines:
                yield line.decode(errors="replace")
        if rest:
            yield rest.decode(errors="replace")

    async def _call(self, method: str, kind: Kind, name: str = "", **more: Any) -> Json:
        answer: Json = {}
        try:
            reply = await self._send(method, kind, name, **more)
            answer = _document(reply.status, (await reply.read()).decode(errors="replace"))
            return answer
        finally:
            if method != "GET":
                written = name.partition("/")[0] or more["body"]["metadata"].get("name", "")
                is_stored = method != "DELETE" and answer.get("kind") == kind.name
                self.after_write(kind, written, answer if is_stored else None)

    async def _send(self, method: str, kind: Kind, name: str = "", **more: Any) -> Any:
        root = "apis" if "/" in kind.api_version else "api"
        scope = f"/namespaces/{self.name}" if self.name != self.EVERY else ""
        path = f"/{root}/{kind.api_version}{scope}/{kind.plural}/{name}"
        return await self._request(method, path.rstrip("/"), **more)

    async def _request(
        self,
        method: str,
        path: str,
        *,
        query: dict[str, str] | None = None,
        body: Json | None = None,
        content_type: str = "application/json",
        patience: float | ClientTimeout = _TIMEOUT_SECONDS,
    ) -> Any:
        client: Any = self._client  # Its methods carry no annotations.
        while (wait := _resumes_at.get(client, 0) - time.monotonic()) > 0:  # noqa: ASYNC110
            await asyncio.sleep(wait)
        _, url, headers, *_ = await client.param_serialize(
            method,
            path,
            query_params=list((query or {}).items()),
            header_params={"Content-Type": content_type, "Accept": "application/json"},
            auth_settings=["BearerToken"],
        )
        plain = to_jsonable_python(body)  # The client would walk it in Python.
        reply = await client.call_api(method, url, headers, plain, _request_timeout=patience)
        # To an eviction, 429 is a disruption budget's answer, and says nothing of the server.
        if reply.status == HTTPStatus.TOO_MANY_REQUESTS and not path.endswith("/eviction"):
            asked = reply.response.headers.get("Retry-After", "")
            seconds = min(int(asked), _LONGEST_WAIT_SECONDS) if asked.isdecimal() else 0
            _resumes_at[client] = max(_resumes_at.get(client, 0), time.monotonic() + seconds)
        return reply


async def refusal_of(item: Json, write: Awaitable[object]) -> str | None:
    """Why the API server will not take the write. Other errors are raised, to be retried.

    It also answers 500 to an object that it cannot decode, and to a webhook that is down.
    """
    try:
        await write
    except ClusterError as error:
        is_answer = error.status in (HTTPStatus.NOT_FOUND, HTTPStatus.INTERNAL_SERVER_ERROR)
        if not (error.is_refusal or is_answer):
            raise
        return about(item, error)
    return None


def about(item: Json, problem: object) -> str:
    return f"{' '.join(key_of(item))}: {problem}"


def key_of(item: Json) -> tuple[str, str]:
    return item["kind"], item["metadata"]["name"]


def is_owned(item: Json, owner: Json) -> bool:
    references = item["metadata"].get("ownerReferences", [])
    return any(reference["uid"] == owner["metadata"]["uid"] for reference in references)


def without_managers(item: Json) -> Json:
    """A write that has no managed fields leaves the stored ones to the API server."""
    metadata = {key: it for key, it in item["metadata"].items() if key != "managedFields"}
    return item | {"metadata": metadata}


def label(item: Json, key: str) -> str:
    return str(item["metadata"].get("labels", {}).get(key, ""))


def annotation(item: Json, key: str) -> str:
    return str(item["metadata"].get("annotations", {}).get(key, ""))


@contextmanager
def _gone_as_conflict() -> Iterator[None]:
    """An object that was deleted since it was read has changed like any other."""
    try:
        yield
    except ClusterError as error:
        if error.status == HTTPStatus.NOT_FOUND:
            raise ClusterError(HTTPStatus.CONFLICT, str(error)) from None
        raise


def _document(status: int, text: str) -> Json:
    """A proxy before the API server may answer with anything."""
    try:
        document: Any = from_json(text)  # It shares equal strings between documents.
    except ValueError:
        document = None
    is_ours = isinstance(document, dict) and "kind" in document
    if status >= HTTPStatus.BAD_REQUEST:
        words = document.get("message") if is_ours else None
        raise ClusterError(status, words or f"HTTP {status}: {text[:_QUOTED_CHARACTERS].strip()}")
    if not is_ours:
        raise ClusterError(HTTPStatus.BAD_GATEWAY, "what answered is not a Kubernetes API server")
    return dict(document)
