"""A stock engine's pod, made from the one that our own runtime would have.

The container `runtime` keeps the user's settings and becomes the engine. The agent takes over
its ports, and an init container checks the models first.
"""

from collections.abc import Iterable, Mapping

from specrelease_api import pod
from specrelease_api.bundle import Bundle
from specrelease_api.engines import driver_of
from specrelease_api.names import AGENT_CONTAINER, STAGE_CONTAINER
from specrelease_api.wire import Json, within
from specrelease_operator.manifests.pod_template import (
    IDENTITY_VOLUME,
    PROBES,
    escaped,
    literal,
    merge,
    without_devices,
)

ENGINE_CONTAINER = "specrelease-engine"
"""In the sealing pod."""
_USER = {"runAsUser": 65532}  # The engines' images run as root unless they are told otherwise.
_AGENT_RESOURCES = {
    "requests": {"cpu": "250m", "memory": "512Mi"},
    "limits": {"cpu": "2", "memory": "2Gi"},
}
_FIRST_AGENT_RESOURCES = {"requests": {"cpu": "250m", "memory": "128Mi"}}
_HOOK, _SERVING = (f"{pod.STATE_FOLDER}/{it}" for it in (pod.HOOK_FILE, pod.SERVING_FILE))
_HOOK_THEN_DRAIN = f': >{_HOOK}; "$@"; rm {_HOOK}; while [ -e {_SERVING} ]; do sleep 1; done'
_LARGEST_BODY = {"name": "SPECRELEASE_MAX_BODY_BYTES", "value": str(64 << 20)}  # For images.
_SHARED_MEMORY = "specrelease-shm"
_SHIM = literal(pod.SHIM_VARIABLE, pod.SHIM_FOLDER)
_SCRIPT = f'export PYTHONPATH={pod.SHIM_FOLDER}${{PYTHONPATH:+:$PYTHONPATH}}; exec "$@"'
_EXTEND_PATH = ("/bin/sh", "-c", escaped(_SCRIPT), "sh")
"""A pod's variable would replace the image's own, which only the container can read."""
_KUBELET_PORT = {"name": "kubelet", "containerPort": pod.KUBELET_PORT}


def stock_template(
    template: Json,
    sealed: Bundle,
    names: list[str],
    resources: Mapping[str, Json],
    *,
    speculative: bool,
    shim: bool = False,
    assigns_users: bool = False,
) -> Json:
    """With a shim, the engine has its proposer, and speculates only when the agent says so."""
    spec = template["spec"]
    own, *sidecars = spec["containers"]
    shared = {key: own[key] for key in ("envFrom", "volumeMounts", "securityContext") if key in own}
    kind = [literal(pod.SPECULATIVE_VARIABLE, "1")] if speculative else []
    kind += [_SHIM] * shim
    is_first = sealed.runtime.is_first_generation
    of_agent = shared | {
        "image": sealed.runtime.agent_image,
        "env": merge([_LARGEST_BODY, *kind], own["env"]),
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
    ours = {port["name"]: port for port in own["ports"] if port.get("name") in ("http", "control")}
    agent = of_agent | {
        "name": AGENT_CONTAINER,
        "command": list(pod.FIRST_AGENT_COMMAND if is_first else pod.AGENT_COMMAND),
        "ports": [*ours.values(), *([] if is_first else [_KUBELET_PORT])],
        "resources": _FIRST_AGENT_RESOURCES if is_first else _AGENT_RESOURCES,
        # This is what moves traffic, so it is asked often and believed at once.
        "readinessProbe": _ask_agent(pod.READY_PATH, sealed)
        | {"periodSeconds": 1, "timeoutSeconds": 10, "failureThreshold": 1},
    }
    staging = pod.FIRST_STAGE_COMMAND if is_first else pod.STAGE_COMMAND
    stage = of_agent | {"name": STAGE_CONTAINER, "command": list(staging)}
    if not is_first:  # It ends before the engine starts, so the pod needs no more room for it.
        stage["resources"] = without_devices(within(own, "resources"))
    for name, added in ((AGENT_CONTAINER, agent), (STAGE_CONTAINER, stage)):
        added |= {"resources": resources[name]} if name in resources else {}
    others = [port for port in own["ports"] if port not in ours.values()]
    mounts = [it for it in own["volumeMounts"] if it["name"] != IDENTITY_VOLUME]
    engine = _engine(
        own | {"ports": others, "volumeMounts": mounts}, sealed, names, speculative=speculative
    )
    engine = _with_shim(engine, sealed) if shim else engine
    if not is_first and (hook := within(within(own, "lifecycle"), "preStop")):
        engine, agent = _with_hook(engine, agent, hook)
    user = {} if assigns_users and not is_first else _USER
    memory = {"name": _SHARED_MEMORY, "emptyDir": {"medium": "Memory"}}
    return template | {
        "spec": spec
        | {
            "initContainers": [*spec.get("initContainers", []), stage],
            "containers": [engine, agent, *sidecars],
            "volumes": [*spec["volumes"], memory],
            "securityContext": user | spec["securityContext"],
        }
    }


def with_engine_image(sealing: Json, bundle: Bundle, *, assigns_users: bool) -> Json:
    """The sealing pod, with a container that is there only for the node to report its image.

    The engine's own program is the one that its image is sure to have. How it ends is no matter.
    """
    spec, driver = sealing["spec"], driver_of(bundle)
    (own,) = spec["containers"]
    kept = ("imagePullPolicy", "resources", "securityContext")
    engine: Json = {key: own[key] for key in kept if key in own} | {
        "name": ENGINE_CONTAINER,
        "image": bundle.runtime.image,
        "command": list(driver.command),
        "args": ["--help"],
    }
    user = {} if assigns_users or "runAsUser" in spec["securityContext"] else _USER
    engine["securityContext"] = user | engine["securityContext"]
    return sealing | {"spec": spec | {"containers": [own, engine]}}


def _engine(own: Json, sealed: Bundle, names: list[str], *, speculative: bool) -> Json:
    driver, command = driver_of(sealed), sealed.runtime.command
    arguments = [*driver.target_arguments(sealed, names), *(sealed.runtime.args or ())]
    arguments += driver.proposer_arguments(sealed) if speculative else []
    defaults = {
        "env": [literal("USER", "specrelease")],  # torch asks, and the user has no name.
        "volumeMounts": [{"name": _SHARED_MEMORY, "mountPath": "/dev/shm"}],
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
    variables = driver.variables(sealed, speculative=speculative)
    ours = {
        "command": expandable(driver.command if command is None else command, sealed),
        "args": expandable(arguments, sealed),
        "env": [literal(name, value) for name, value in variables.items()],
    }
    engine: Json = merge(merge(defaults, own), ours)
    # It would cut its streams on SIGTERM, so it gets none until the agent has drained.
    engine["lifecycle"] = own.get("lifecycle", {}) | {
        "preStop": _ask_agent(pod.DRAINED_PATH, sealed)
    }
    for name in PROBES:
        if engine[name].get("httpGet", {}).get("port") == "http":  # A name holds in one container.
            engine[name] = merge(engine[name], {"httpGet": {"port": pod.HTTP_PORT}})
    # An engine that hangs ends no stream, so there is no drain to wait for.
    engine["livenessProbe"] = {"terminationGracePeriodSeconds": 10} | engine["livenessProbe"]
    return engine


def _with_hook(engine: Json, agent: Json, hook: Json) -> tuple[Json, Json]:
    """The user's preStop hook runs while the pod still serves, and the drain comes after it.

    A container has one hook. So a command runs inside the engine's, and any other is the agent's.
    """
    command = within(hook, "exec").get("command", [])
    waiting = {"exec": {"command": ["sh", "-c", _HOOK_THEN_DRAIN, "sh", *command]}}
    if request := within(hook, "httpGet"):
        named = (it for it in engine["ports"] if it.get("name") == request.get("port"))
        hook = {"httpGet": request | next(({"port": it.get("containerPort")} for it in named), {})}
    engine = engine | {"lifecycle": engine["lifecycle"] | {"preStop": waiting}}
    return engine, agent if command else agent | {"lifecycle": {"preStop": hook}}


def _with_shim(engine: Json, sealed: Bundle) -> Json:
    arguments = [*engine["args"], *expandable(driver_of(sealed).shim_arguments(sealed), sealed)]
    engine = engine | {"args": arguments, "env": merge(engine["env"], [_SHIM])}
    theirs: Json = next((it for it in engine["env"] if it["name"] == "PYTHONPATH"), {})
    is_written = bool(theirs) and "valueFrom" not in theirs
    if engine["command"] and not is_written:
        return engine | {"command": [*_EXTEND_PATH, *engine["command"]]}
    path = ":".join(filter(None, (pod.SHIM_FOLDER, theirs.get("value"))))
    return engine | {"env": merge(engine["env"], [{"name": "PYTHONPATH", "value": path}])}


def expandable(given: Iterable[str], sealed: Bundle) -> list[str]:
    """The kubelet expands only the variables that the seal names."""
    words = [escaped(word) for word in given]
    for name in sealed.runtime.expand or ():
        words = [word.replace(f"$$({name})", f"$({name})") for word in words]
    return words


def _ask_agent(path: str, sealed: Bundle) -> Json:
    port = pod.CONTROL_PORT if sealed.runtime.is_first_generation else pod.KUBELET_PORT
    return {"httpGet": {"path": path, "port": port}}
