"""A pod's configuration, from its arguments, its variables and its mounted seal."""

import argparse
import os
import re
import ssl
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from specrelease_api import pod
from specrelease_api.bundle import Bundle
from specrelease_api.drill import TOKEN_VARIABLE
from specrelease_api.tls import Identity
from specrelease_pod.serving import config
from specrelease_pod.serving.listening import FatalError


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m specrelease_runtime.pod", description="Serve a sealed bundle."
    )
    parser.add_argument("--seal-file", type=Path, default=pod.SEAL_FILE)
    parser.add_argument("--state-folder", type=Path, default=pod.STATE_FOLDER)
    parser.add_argument("--identity-folder", type=Path, default=pod.IDENTITY_FOLDER)
    parser.add_argument("--termination-file", type=Path, default=pod.TERMINATION_FILE)
    parser.add_argument("--host", help="every interface by default")
    parser.add_argument("--port", type=int, default=pod.HTTP_PORT)
    parser.add_argument("--control-port", type=int, default=pod.CONTROL_PORT)
    parser.add_argument("--kubelet-port", type=int, default=pod.KUBELET_PORT)
    return parser.parse_args()


def configure(arguments: argparse.Namespace) -> config.Config:
    key_file = os.environ.get(config.API_KEY_FILE_VARIABLE)
    if key_file == "":
        raise FatalError(f"{config.API_KEY_FILE_VARIABLE} is empty")
    routes = re.split(r"[,\n]", os.environ.get(config.RELAY_ROUTES_VARIABLE, ""))
    return config.Config(
        bundle=_read_seal(arguments.seal_file),
        host=arguments.host,
        port=arguments.port,
        control=config.ControlPort(
            arguments.control_port,
            _control_tls(arguments.identity_folder),
            arguments.state_folder,
            arguments.kubelet_port,
        ),
        served_names=_served_names(),
        api_key=os.environ.get(config.API_KEY_VARIABLE),
        api_key_file=Path(key_file) if key_file else None,
        allow_priority=_switch(config.ALLOW_PRIORITY_VARIABLE, default=False),
        prefix_cache=_switch(config.PREFIX_CACHE_VARIABLE, default=True),
        access_log=_switch(config.ACCESS_LOG_VARIABLE, default=False),
        relay_routes=tuple(filter(None, map(str.strip, routes))),
        max_queue=_count(config.MAX_QUEUE_VARIABLE, config.DEFAULT_MAX_QUEUE, least=0),
        max_body_bytes=_count(config.MAX_BODY_VARIABLE, config.DEFAULT_MAX_BODY_BYTES, least=1),
        hang_seconds=_count(config.HANG_VARIABLE, config.DEFAULT_HANG_SECONDS, least=1),
        proxy_lag_seconds=_count(
            config.PROXY_LAG_VARIABLE, config.DEFAULT_PROXY_LAG_SECONDS, least=0
        ),
        drill_token=os.environ.get(TOKEN_VARIABLE),
    )


def _control_tls(folder: Path) -> ssl.SSLContext:
    if not (operator := os.environ.get(pod.OPERATOR_VARIABLE)):
        raise FatalError(
            f"{pod.OPERATOR_VARIABLE} is not set, and this image takes no orders in plain text: "
            "if its tag has moved since it was sealed, give the bundle the image by another name"
        )
    try:
        parts = ((folder / name).read_text() for name in (pod.CERTIFICATE_FILE, pod.KEY_FILE))
        return Identity(*parts).accepting(operator)
    except (OSError, ValueError, TypeError) as error:
        what = f"the identity in {folder} with {pod.OPERATOR_VARIABLE}"
        raise FatalError(f"cannot use {what}: {error}") from error


def _read_seal(path: Path) -> Bundle:
    try:
        return Bundle.model_validate_json(path.read_bytes())
    except OSError as error:
        raise FatalError(f"cannot read the sealed bundle {path}: {error.strerror}") from error
    except ValidationError as error:
        fault = error.errors()[0]
        where = ".".join(map(str, fault["loc"]))
        raise FatalError(f"{path} is not a bundle: {where} {fault['msg']}") from error


def _served_names() -> tuple[str, ...]:
    names = os.environ.get(pod.SERVED_NAMES_VARIABLE) or "[]"
    try:
        return tuple(TypeAdapter(list[str]).validate_json(names))
    except ValidationError as error:
        raise FatalError(f"{pod.SERVED_NAMES_VARIABLE} must be a JSON list of names") from error


def _switch(variable: str, *, default: bool) -> bool:
    text = os.environ.get(variable)
    try:
        return TypeAdapter(bool).validate_python(text or default)
    except ValidationError as error:
        raise FatalError(f"{variable} must be true or false, not {text!r}") from error


def _count(variable: str, default: int, *, least: int) -> int:
    text = os.environ.get(variable) or str(default)
    if not text.isdecimal() or int(text) < least:
        raise FatalError(f"{variable} must be a whole number of at least {least}, not {text!r}")
    return int(text)
