"""The cluster that kubectl would talk to."""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

from aiohttp import ClientError
from kubernetes.aio import config
from kubernetes.aio.client import ApiClient, Configuration

from specrelease_operator.cluster import ApiError, Namespace


class ClusterError(Exception):
    pass


@asynccontextmanager
async def connect(namespace: str | None, context: str | None) -> AsyncIterator[Namespace]:
    """Raises ClusterError, also for what goes wrong in the body."""
    loader: Any = config  # Its functions carry no annotations.
    configuration = Configuration()
    path = os.environ.get("KUBECONFIG") or str(Path.home() / ".kube/config")
    try:
        try:
            loaded = await loader.load_kube_config(path, context, configuration)
            default = loaded.current_context["context"].get("namespace", "default")
            async with ApiClient(configuration) as client:
                yield Namespace(client, namespace or default)
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
    except loader.ConfigException as error:
        raise ClusterError(f"{path}: {error}") from None
    except ApiError as error:
        raise ClusterError(str(error)) from None
    except (ClientError, TimeoutError) as error:
        raise ClusterError(f"cannot reach {configuration.host}: {error}") from None
