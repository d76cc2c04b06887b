"""Gets the models that releases name to where pods can see them."""

import asyncio
import json
import logging
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from specrelease_sandbox import programs, vllm_cpu
from specrelease_sandbox.errors import SandboxError
from specrelease_sandbox.node.api import Api, NodeApiError, Object
from specrelease_sandbox.node.image import engine_of

_GROUP = "/apis/specrelease.io/v1alpha1"
_DEFINITIONS = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
_RELEASE = "specrelease.io/release"
# Long enough that a release's pods start on one failure, short enough that a retry tries again.
_FAILURE_SECONDS = 20

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class WantedModel:
    name: str
    revision: str | None

    @property
    def is_folder(self) -> bool:
        return self.name.startswith("/")


def named_models(release: Object) -> list[WantedModel]:
    bundle = release.get("spec", {}).get("bundle", {})
    parts = [bundle.get(role) or {} for role in ("target", "proposer")]
    parts += bundle.get("adapters", {}).get("lora", [])
    named = (WantedModel(it["model"], it.get("revision")) for it in parts if it.get("model"))
    return [it for it in named if "://" not in it.name]


class Hub:
    """The agent's end of the socket to the fetcher."""

    def __init__(self, cache: Path, reader: asyncio.StreamReader, writer: asyncio.StreamWriter):
        self.cache = cache
        self._reader, self._writer = reader, writer
        self._fetches: dict[WantedModel, asyncio.Event] = {}
        self._failures: dict[WantedModel, tuple[str, float]] = {}

    @classmethod
    async def connect(cls, fetcher: socket.socket) -> Self:
        reader, writer = await asyncio.open_connection(sock=fetcher)
        if not (greeting := await reader.readline()):
            raise SandboxError("The model fetcher did not start")
        return cls(Path(json.loads(greeting)), reader, writer)

    def fetch(self, model: WantedModel) -> asyncio.Event:
        """An event that is set once the fetch has finished or failed."""
        if model in self._fetches:
            return self._fetches[model]
        ended = asyncio.Event()
        if self.failure(model) or self._reader.at_eof():
            ended.set()
        else:
            self._fetches[model] = ended
            self._writer.write(json.dumps([model.name, model.revision]).encode() + b"\n")
        return ended

    def failure(self, model: WantedModel) -> str | None:
        """Why its fetch failed, if it has lately."""
        error, until = self._failures.get(model, (None, 0))
        return error if time.monotonic() < until else None

    async def listen(self) -> None:
        async for line in self._reader:
            name, revision, error = json.loads(line)
            if error:
                log.warning("Cannot fetch %s: %s", name, error)
                self._failures[WantedModel(name, revision)] = (
                    error,
                    time.monotonic() + _FAILURE_SECONDS,
                )
            self._fetches.pop(WantedModel(name, revision)).set()
        log.error("The model fetcher has ended; pods get only what is cached")
        for ended in self._fetches.values():
            ended.set()


class Models:
    def __init__(self, api: Api, hub: Hub) -> None:
        self._api, self._hub = api, hub
        # Never forgotten, since pods of a prior revision still load theirs.
        self._folders: set[Path] = set()

    def paths(self) -> list[Path]:
        """What pods must see: the cache, the folders named so far, and what those link to."""
        engines = programs.folder(programs.LLAMA_CPP), vllm_cpu.folder()
        paths = [self._hub.cache, *engines, *self._folders]
        for folder in self._folders:
            paths += [file for file in folder.glob("*") if file.is_symlink()]
        return paths

    async def prefetch(self) -> None:
        """Start each fetch as soon as a release names it."""
        name = "metadata.name=speculativereleases.specrelease.io"
        async for _ in self._api.follow(_DEFINITIONS, fieldSelector=name):
            break
        generations: dict[str, int] = {}
        async for release, exists in self._api.follow(f"{_GROUP}/speculativereleases"):
            meta = release["metadata"]
            if not exists:
                generations.pop(meta["uid"], None)
            elif generations.get(meta["uid"]) != meta["generation"]:
                generations[meta["uid"]] = meta["generation"]
                self._request(release)

    async def wait_for(self, pod: Object, report: Callable[[str], None]) -> list[str]:
        """Wait for the pod's engine and its release's models, and say which could not be had."""
        wanted = self._request(await self._release_of(pod))
        engines = [WantedModel(it, None) for it in map(engine_of, pod["spec"]["containers"]) if it]
        wanted |= {engine: self._hub.fetch(engine) for engine in engines}
        failures = []
        for model, ended in wanted.items():
            what = "the program" if model in engines else "the model"
            if not ended.is_set():
                report(f"Fetching {what} {model.name}")
                await ended.wait()
            if failure := self._hub.failure(model):
                failures.append(f"Cannot fetch {what} {model.name}: {failure}")
        return failures

    async def _release_of(self, pod: Object) -> Object:
        meta = pod["metadata"]
        if not (name := meta.get("labels", {}).get(_RELEASE)):
            return {}
        try:
            # Not from the watch, which may not yet have shown the edit that made this pod.
            path = f"{_GROUP}/namespaces/{meta['namespace']}/speculativereleases/{name}"
            return await self._api.get(path)
        except NodeApiError as error:
            if error.transient:
                raise
            return {}

    def _request(self, release: Object) -> dict[WantedModel, asyncio.Event]:
        models = named_models(release)
        self._folders |= {Path(model.name) for model in models if model.is_folder}
        return {model: self._hub.fetch(model) for model in models if not model.is_folder}
