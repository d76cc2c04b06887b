"""A pod's volumes, each as a folder on the host."""

import time
from dataclasses import dataclass
from pathlib import Path

from specrelease_sandbox.node.api import Api, NodeApiError, Object
from specrelease_sandbox.node.environment import ConfigError, contents, field, resource


@dataclass(frozen=True)
class File:
    data: bytes
    mode: int | None = None


@dataclass(frozen=True)
class Volume:
    path: Path
    read_only: bool = False
    is_scratch: bool = False


class Volumes:
    def __init__(self, api: Api, namespace: str, folder: Path) -> None:
        self._api, self._folder = api, folder
        self._namespace = f"/api/v1/namespaces/{namespace}"
        self._tokens: dict[tuple[str, str], tuple[str, float]] = {}
        self.by_name: dict[str, Volume] = {}

    async def lookup(self, kind: str, name: str) -> Object | None:
        try:
            return await self._api.get(f"{self._namespace}/{kind.lower()}s/{name}")
        except NodeApiError as error:
            if error.status == 404:
                return None
            raise

    async def sync(self, pod: Object) -> None:
        """Make each volume, or bring it up to date."""
        for spec in pod["spec"].get("volumes", []):
            try:
                self.by_name[spec["name"]] = await self._sync(pod, spec)
            except (ConfigError, OSError) as error:
                raise ConfigError(f"Cannot mount the volume {spec['name']}: {error}") from error

    async def _sync(self, pod: Object, spec: Object) -> Volume:
        folder = self._folder / spec["name"]
        kind, source = next((key, value) for key, value in spec.items() if key != "name")
        match kind:
            case "emptyDir":
                folder.mkdir(parents=True, exist_ok=True)
                return Volume(folder, is_scratch=True)
            case "hostPath":
                return Volume(_host_path(Path(source["path"]), source.get("type", "")))
            case "projected":
                sources = source.get("sources") or []
            case "secret":
                sources = [{kind: source | {"name": source["secretName"]}}]
            case _:
                sources = [{kind: source}]
        files: dict[str, File] = {}
        for each in sources:
            files |= await self._project(pod, spec["name"], each)
        write_files(folder, files, source.get("defaultMode", 0o644))
        return Volume(folder, read_only=True)

    async def _project(self, pod: Object, volume: str, projection: Object) -> dict[str, File]:
        ((kind, source),) = projection.items()
        match kind:
            case "configMap" | "secret":
                return select_keys(await contents(self.lookup, kind, source), source)
            case "downwardAPI":
                return {item["path"]: _describe(pod, item) for item in source.get("items", [])}
            case "serviceAccountToken":
                return {source["path"]: File((await self._token(pod, volume, source)).encode())}
        raise ConfigError(f"the sandbox does not support {kind} volumes")

    async def _token(self, pod: Object, volume: str, source: Object) -> str:
        token, renew_at = self._tokens.get((volume, source["path"]), ("", 0.0))
        if time.time() < renew_at:
            return token
        meta, lifetime = pod["metadata"], source["expirationSeconds"]
        request = {
            "audiences": [source["audience"]] if source.get("audience") else [],
            "expirationSeconds": lifetime,
            "boundObjectRef": {"kind": "Pod", "name": meta["name"], "uid": meta["uid"]},
        }
        account = f"{self._namespace}/serviceaccounts/{pod['spec']['serviceAccountName']}"
        token = str(
            (await self._api.create(f"{account}/token", {"spec": request}))["status"]["token"]
        )
        self._tokens[volume, source["path"]] = token, time.time() + 0.8 * lifetime
        return token


def select_keys(data: dict[str, bytes], source: Object) -> dict[str, File]:
    items = source.get("items") or [{"key": key, "path": key} for key in data]
    missing = [item["key"] for item in items if item["key"] not in data]
    if missing and not source.get("optional"):
        raise ConfigError(f'"{source["name"]}" has no key {missing[0]}')
    return {
        item["path"]: File(data[item["key"]], item.get("mode"))
        for item in items
        if item["key"] in data
    }


def write_files(folder: Path, files: dict[str, File], default_mode: int) -> None:
    """Make the folder hold exactly these files. A reader never sees half of one."""
    folder.mkdir(parents=True, exist_ok=True)
    draft = folder.with_name(f".{folder.name}")
    for name, file in files.items():
        path = folder / name
        if not path.is_file() or path.read_bytes() != file.data:
            path.parent.mkdir(parents=True, exist_ok=True)
            draft.write_bytes(file.data)
            # The container's user owns the file here, where a cluster lets it in by group.
            draft.chmod((default_mode if file.mode is None else file.mode) | 0o400)
            draft.replace(path)
    wanted = {folder / name for name in files}
    for path in folder.rglob("*"):
        if path.is_file() and path not in wanted:
            path.unlink()


def _describe(pod: Object, item: Object) -> File:
    if "fieldRef" in item:
        return File(field(pod, item["fieldRef"]["fieldPath"]).encode(), item.get("mode"))
    return File(resource(pod, "", item["resourceFieldRef"]).encode(), item.get("mode"))


def _host_path(path: Path, kind: str) -> Path:
    if not path.exists() and kind in ("", "DirectoryOrCreate"):
        path.mkdir(parents=True)
    if not path.exists() and kind == "FileOrCreate":
        path.touch()
    if not path.exists():
        raise ConfigError(f"{path} does not exist on the host")
    return path
