"""`specrelease sandbox`: a local cluster that needs neither root nor Docker."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from specrelease_cli import extras

if TYPE_CHECKING:
    from specrelease_sandbox.cluster import Sandbox

CHART = Path(__file__).with_name("chart")

app = typer.Typer(
    no_args_is_help=True,
    help="Run a local cluster, with neither root nor Docker. $SPECRELEASE_SANDBOX names its home.",
)


@contextmanager
def _sandbox() -> Iterator["Sandbox"]:
    from specrelease_sandbox.cluster import Sandbox
    from specrelease_sandbox.errors import SandboxError

    try:
        yield Sandbox()
    except (SandboxError, OSError) as error:
        _say(str(error))
        raise typer.Exit(1) from None


def _say(message: str) -> None:
    typer.echo(message, err=True)


@app.command()
def up() -> None:
    """Start the cluster and install the chart. It runs until `down`.

    It prints the URLs of Prometheus and of Traefik's port 80. On a running cluster it only upgrades
    the chart. If it fails, it shows the log that says why and leaves nothing running.
    """
    extras.require("sandbox", "the sandbox")
    with _sandbox() as sandbox:
        sandbox.up(CHART, detach=True, alerting=True, progress=_say)
        _say(f"The sandbox is ready, with Prometheus at {sandbox.prometheus_url}")
        _say(f"Gateways and Ingresses of your own answer at {sandbox.gateway_url}")
        _say('For kubectl and helm, run: eval "$(specrelease sandbox env)"')


@app.command()
def down() -> None:
    """End everything in the cluster and discard its state."""
    with _sandbox() as sandbox:
        sandbox.down()


@app.command()
def env() -> None:
    """Print the shell exports that point kubectl and helm at the cluster.

    Run `eval "$(specrelease sandbox env)"`. Your own kubeconfig is never read or changed.
    """
    with _sandbox() as sandbox:
        for name, value in sandbox.env().items():
            typer.echo(f"export {name}={shlex.quote(value)}")


@app.command()
def alerts() -> None:
    """Print the alerts that fire or are pending, as a pager would show them.

    The sandbox's Prometheus evaluates the chart's rules every 5 seconds, with the default SLO.
    There is no Alertmanager, so nothing is sent or can be silenced.
    """
    with _sandbox() as sandbox:
        typer.echo("\n\n".join(map(str, sandbox.alerts())) or "No alert is firing or pending.")


@app.command()
def url(
    name: Annotated[str, typer.Argument(help="The release's name.")],
    namespace: Annotated[
        str, typer.Option("--namespace", "-n", help="The release's namespace.")
    ] = "default",
) -> None:
    """Print a loopback URL that reaches a release through the proxy.

    It waits up to 20 seconds for the release's Service, and the URL answers 503 until a pod is
    ready. Streams are unbuffered and have no time limit.
    """
    with _sandbox() as sandbox:
        typer.echo(sandbox.url(name, namespace))
