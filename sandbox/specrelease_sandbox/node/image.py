"""What stands in for every image: the Python environment that runs the sandbox."""

import importlib.metadata
import json
import os
import site
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self
from urllib.parse import unquote, urlsplit

from specrelease_sandbox import programs, vllm_cpu

USER_ID = 65532
_SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


@dataclass(frozen=True)
class Image:
    env: dict[str, str]
    paths: list[Path]  # Those of the host's that it is made of.

    @classmethod
    def of_this_python(cls, hub_cache: Path) -> Self:
        env = {
            "PATH": f"{Path(sys.executable).parent}:{_SYSTEM_PATH}",
            "HOME": "/tmp",
            "LANG": "C.UTF-8",
            "PYTHONUNBUFFERED": "1",
            "HF_HUB_OFFLINE": "1",
            "HF_HUB_CACHE": str(hub_cache),
        }
        if threads := os.environ.get("SPECRELEASE_THREADS"):
            env["SPECRELEASE_THREADS"] = threads
        if search := os.environ.get("PYTHONPATH"):
            env["PYTHONPATH"] = ":".join(str(Path(part).absolute()) for part in search.split(":"))
        if site.ENABLE_USER_SITE:
            env["PYTHONUSERBASE"] = site.getuserbase()
        paths = [sys.executable, sys.prefix, sys.base_prefix, *sys.path, *_editable_checkouts()]
        return cls(env, [Path(path).absolute() for path in paths])

    def with_source(self, folders: list[Path]) -> "Image":
        search = ":".join(filter(None, [*map(str, folders), self.env.get("PYTHONPATH")]))
        return Image(self.env | {"PYTHONPATH": search}, self.paths + folders) if folders else self


def engine_of(container: dict[str, Any]) -> str | None:
    """The package that stands in for the container's image, if that is a stock engine's."""
    command = container.get("command") or [None]
    if "llama.cpp" in container["image"] and not command[0]:
        return programs.LLAMA_CPP[0]
    is_in_script = "vllm serve" in " ".join(filter(None, (*command, *container.get("args", ()))))
    return vllm_cpu.NAME if command[0] == "vllm" or (command[0] and is_in_script) else None


def with_entry_point(container: dict[str, Any]) -> dict[str, Any]:
    engine = engine_of(container)
    if engine == vllm_cpu.NAME:
        folder, (program, *rest) = vllm_cpu.folder() / "bin", container["command"]
        command = [str(folder / program) if program == "vllm" else program, *rest]
        variables = vllm_cpu.ENV | {"PATH": f"{folder}:{_SYSTEM_PATH}"}
        env = [{"name": name, "value": value} for name, value in variables.items()]
        return container | {"command": command, "env": env + container.get("env", [])}
    server = programs.folder(programs.LLAMA_CPP) / "bin/llama-server"
    return container | {"command": [str(server)]} if engine else container


def _editable_checkouts() -> list[str]:
    origins = (
        json.loads(package.read_text("direct_url.json") or "{}")
        for package in importlib.metadata.distributions()
    )
    return [
        unquote(urlsplit(origin["url"]).path)
        for origin in origins
        if origin.get("dir_info", {}).get("editable")
    ]
