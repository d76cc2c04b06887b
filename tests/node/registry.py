"""A real registry that asks for a password, so that every pod of ours must bring the Secret."""

import base64
import json
import socket
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from hack.support.kubectl import wait_for
from specrelease_sandbox import linux

LOGIN = "tester:only-for-tests"
_HASHED = "tester:$2b$04$P3XupyW3GmlAxG9VWzPxn.X.9eysKcJ9shgtBMYWX6LhPy.LXe.bu"


def docker_config(address: str) -> str:
    return json.dumps({"auths": {address: {"auth": base64.b64encode(LOGIN.encode()).decode()}}})


def start(address: str, storage: Path, scratch: Path) -> subprocess.Popen[bytes]:
    (users := scratch / "htpasswd").write_text(_HASHED + "\n")
    config = {
        "version": "0.1",
        "log": {"level": "error", "accesslog": {"disabled": True}},
        "storage": {"filesystem": {"rootdirectory": str(storage)}},
        "http": {"addr": address},
        "auth": {"htpasswd": {"realm": "tests", "path": str(users)}},
    }
    (path := scratch / "registry.yaml").write_text(json.dumps(config))
    with (scratch / "registry.log").open("w") as log:
        return subprocess.Popen(
            ["docker-registry", "serve", path], stderr=log, preexec_fn=linux.die_with_parent
        )


@contextmanager
def on_loopback(storage: Path, scratch: Path) -> Iterator[str]:
    """Its address."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        host, port = probe.getsockname()

    def listens() -> bool:
        with socket.socket() as client:
            return not client.connect_ex((host, port))

    with start(address := f"{host}:{port}", storage, scratch) as process:
        try:
            wait_for("the registry", listens, 60)
            yield address
        finally:
            process.terminate()
