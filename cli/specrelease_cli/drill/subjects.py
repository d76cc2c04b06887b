"""What a drill is aimed at: a standalone server, or one pod of a release."""

import json
import subprocess
import urllib.error
import urllib.request
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from specrelease_api.disable_event import DisableEventSpec
from specrelease_api.drill import DRILL_PATH, DrillAnswer, DrillRequest
from specrelease_api.names import COMPONENT_LABEL, RELEASE_LABEL, REVISION_LABEL, RUNTIME_CONTAINER
from specrelease_api.pod import HTTP_PORT
from specrelease_api.status import ReleaseStatus

_ANSWER_SECONDS = 3600


class DrillError(Exception):
    """The drill could not be run, which says nothing about the triggers."""


@dataclass(frozen=True)
class Server:
    url: str
    token: str

    def __str__(self) -> str:
        return self.url

    def ask(self, fault: str | None = None) -> DrillAnswer:
        if not self.url.startswith(("http://", "https://")):
            raise DrillError(f"{self.url} is not a URL such as http://127.0.0.1:8000")
        url = self.url.rstrip("/").removesuffix("/v1") + DRILL_PATH
        body = DrillRequest(token=self.token, fault=fault).model_dump_json().encode()
        try:
            with urllib.request.urlopen(url, body, _ANSWER_SECONDS) as response:
                return _parse(response.read(), self)
        except urllib.error.HTTPError as error:
            why = error.read(1000).decode(errors="replace")
            raise DrillError(f"{self} answered {error.code}: {why}") from None
        except (OSError, ValueError) as error:
            raise DrillError(f"cannot reach {self}: {getattr(error, 'reason', error)}") from None


@dataclass(frozen=True)
class Release:
    """Reached through kubectl, so with the user's own context and rights."""

    name: str
    namespace: str | None

    def status(self) -> ReleaseStatus:
        return ReleaseStatus.model_validate(
            self._get("speculativereleases", "--", self.name)["status"]
        )

    def events(self) -> list[DisableEventSpec]:
        items = self._get("disableevents", f"--selector={RELEASE_LABEL}={self.name}")["items"]
        return [DisableEventSpec.model_validate(item["spec"]) for item in items]

    def pod(self, name: str | None, token: str) -> "DrilledPod":
        """One that serves the stable revision."""
        if (stable := self.status().stable) is None:
            raise DrillError(f"release {self.name} has no promoted revision")
        selector = f"--selector={RELEASE_LABEL}={self.name},{REVISION_LABEL}={stable.revision}"
        selector += f",{COMPONENT_LABEL}={RUNTIME_CONTAINER}"
        for item in self._get("pods", selector, "--field-selector=status.phase=Running")["items"]:
            pod = item["metadata"]
            if name in (None, pod["name"]) and "deletionTimestamp" not in pod:
                return DrilledPod(self, pod["namespace"], pod["name"], token)
        which = f"pod {name}" if name else "pod"
        raise DrillError(f"revision {stable.revision} of {self.name} has no running {which}")

    def _get(self, *arguments: str) -> Any:
        namespace = [f"--namespace={self.namespace}"] if self.namespace else []
        return json.loads(_kubectl("get", "--output=json", *namespace, *arguments))


@dataclass(frozen=True)
class DrilledPod:
    release: Release
    namespace: str
    name: str
    token: str

    def __str__(self) -> str:
        return f"pod {self.name}"

    def ask(self, fault: str | None = None) -> DrillAnswer:
        path = f"/api/v1/namespaces/{self.namespace}/pods/{self.name}:{HTTP_PORT}/proxy{DRILL_PATH}"
        body = DrillRequest(token=self.token, fault=fault).model_dump_json()
        return _parse(_kubectl("create", f"--raw={path}", "--filename=-", stdin=body), self)


def _parse(answer: str | bytes, subject: Server | DrilledPod) -> DrillAnswer:
    try:
        return DrillAnswer.model_validate_json(answer)
    except ValidationError:
        raise DrillError(f"{subject} did not answer as a specrelease runtime does") from None


def _kubectl(*arguments: str, stdin: str = "") -> str:
    try:
        done = subprocess.run(["kubectl", *arguments], input=stdin, capture_output=True, text=True)
    except FileNotFoundError:
        raise DrillError("a drill in a cluster needs kubectl on the PATH") from None
    if done.returncode:
        raise DrillError(done.stderr.strip().rpartition("\n")[2])
    return done.stdout
