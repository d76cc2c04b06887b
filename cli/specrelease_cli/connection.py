"""The cluster that kubectl would talk to."""

import asyncio
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from aiohttp import ClientError
from kubernetes.aio import config
from kubernetes.aio.client import ApiClient, Configuration

from specrelease_cli.errors import CliError
from specrelease_cli.place import Place
from specrelease_operator.cluster import CALL_ERRORS, ClusterError, Kind, Namespace, in_cluster

_T = TypeVar("_T")
_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
_COMPLETION_SECONDS = 2


def on_cluster(place: Place, work: Callable[[Namespace], Awaitable[_T]]) -> _T:
    """Raises CliError, also for what goes wrong in `work`."""

    async def connected() -> _T:
        async with _connect(place) as cluster:
            return await work(cluster)

    return asyncio.run(connected())


async def names_in(cluster: Namespace) -> list[str]:
    return [item["metadata"]["name"] async for item in cluster.each(Kind.SpeculativeRelease)]


async def own_name(cluster: Namespace) -> str | None:
    """None if the API server will not say, which must not hold a rollback up."""
    with suppress(*CALL_ERRORS):
        return await cluster.user()
    return None


def release_names(place: Place) -> list[str]:
    """For completion, which must be quick and silent."""
    with suppress(CliError):
        return on_cluster(place, lambda it: asyncio.wait_for(names_in(it), _COMPLETION_SECONDS))
    return []


@asynccontextmanager
async def _connect(place: Place) -> AsyncIterator[Namespace]:
    configuration, default = await _configure(place)
    try:
        try:
            async with ApiClient(configuration) as client:
                yield Namespace(client, place.namespace or default)
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
    except ClusterError as error:
        raise CliError(str(error)) from None
    except (ClientError, TimeoutError) as error:
        raise CliError(f"cannot reach {configuration.host}: {str(error) or 'no answer'}") from None


async def _configure(place: Place) -> tuple[Configuration, str]:
    """With the namespace to use where none is given."""
    loader: Any = config  # Its functions carry no annotations.
    given, usual = place.kubeconfig or os.environ.get("KUBECONFIG"), Path.home() / ".kube/config"
    path, configuration = given or str(usual), Configuration()
    try:
        if not (given or place.context) and (own := _namespace_of_this_pod(unless=usual)):
            return in_cluster(), own
        loaded = await loader.load_kube_config(path, place.context, configuration)
    except Exception as error:  # The loader trusts the file to have the right shape.
        # A YAML error's own words would quote the file, with its credentials.
        why = error if isinstance(error, loader.ConfigException | OSError) else "not a kubeconfig"
        raise CliError(f"{path}: {why}") from None
    return configuration, loaded.current_context["context"].get("namespace", "default")


def _namespace_of_this_pod(*, unless: Path) -> str | None:
    return _OWN_NAMESPACE.read_text() if _OWN_NAMESPACE.exists() and not unless.exists() else None
