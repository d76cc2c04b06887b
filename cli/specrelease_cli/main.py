"""The table of verbs."""

from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from specrelease_cli import drill, evaluate, init, profile, sandbox, seal, serve, validate
from specrelease_cli.errors import CliError
from specrelease_cli.evaluate_help import EPILOG
from specrelease_cli.importing.verb import import_
from specrelease_cli.on_call import hold_verbs, verbs
from specrelease_cli.options import PLACE_FLAGS, with_place_flags
from specrelease_cli.text import printable

_PANELS: dict[str, tuple[Any, ...]] = {
    "See": (
        *(verbs.list_, verbs.status, verbs.wait, verbs.why, verbs.history),
        *(verbs.latches, verbs.diff, verbs.report, verbs.logs),
    ),
    "Steer": (
        *(verbs.rollback, verbs.undo, verbs.promote, verbs.approve, verbs.retry),
        *(verbs.forget, verbs.pause, verbs.resume, verbs.restart),
    ),
    "Hold": (hold_verbs.stop, hold_verbs.start, hold_verbs.freeze, hold_verbs.thaw),
    "Prepare": (init.init, import_, validate.validate, seal.seal, drill.drill),
    "Without a cluster": (serve.serve, profile.profile, evaluate.evaluate),
}
_EPILOGS = {evaluate.evaluate: EPILOG}


class _Verbs(TyperGroup):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """kubectl's flags may also come before the verb."""
        at = 0
        while at < len(args) and args[at].startswith(PLACE_FLAGS):
            at += 2 if args[at] in PLACE_FLAGS else 1
        return super().parse_args(ctx, [*args[at : at + 1], *args[:at], *args[at + 1 :]])

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except CliError as error:
            for message in error.args:
                typer.echo(f"error: {printable(message)}", err=True)
            raise typer.Exit(error.code) from None


app = typer.Typer(
    cls=_Verbs,
    rich_markup_mode="markdown",  # It fits any width, and is also the manual's page.
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.add_typer(sandbox.app, name="sandbox", rich_help_panel="Without a cluster")
for panel, commands in _PANELS.items():
    for command in commands:
        name, epilog = command.__name__.rstrip("_"), _EPILOGS.get(command)
        app.command(name, rich_help_panel=panel, epilog=epilog)(with_place_flags(command))


def _print_version(is_asked: bool) -> None:
    if is_asked:
        from importlib.metadata import version

        typer.echo(f"specrelease {version('specrelease')}")
        raise typer.Exit


@app.callback()
def _before_any_verb(
    _: Annotated[
        bool,
        typer.Option("--version", help="Show the version.", callback=_print_version, is_eager=True),
    ] = False,
) -> None:
    """Turn speculative decoding on safely.

    `kubectl specrelease` is the same program, and kubectl's completion covers it, release names
    included. `-n`, `--context` and `--kubeconfig` go before or after the verb. In a pod with no
    kubeconfig it uses the service account.

    With `-o json` or `-o yaml`, progress goes to standard error, and fields are only ever added. A
    pipe gets no colour and no wrapping. Unless a verb says otherwise, it exits with 1 for an error,
    a refusal or a timeout, and with 2 for wrong usage.

    A verb that steers logs your name and its `--reason`. It fails if it is refused, as when there
    is nothing to change, or if, without `--wait`, it gets no answer from the operator in 20
    seconds. `stop`, `start`, `freeze` and `thaw` always wait.

    A TIME is in UTC unless it has an offset: `13:29` (today), `2027-12-20` or
    `2028-01-03T08:00+01:00`. A DURATION is as in kubectl: `30s`, `1h30m`.
    """
