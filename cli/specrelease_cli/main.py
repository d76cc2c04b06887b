"""The table of verbs."""

from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from specrelease_cli import drill, evaluate, init, profile, sandbox, seal, serve, validate
from specrelease_cli.errors import CliError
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
    help="Turn speculative decoding on safely.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.add_typer(sandbox.app, name="sandbox", rich_help_panel="Without a cluster")
for panel, commands in _PANELS.items():
    for command in commands:
        app.command(command.__name__.rstrip("_"), rich_help_panel=panel)(with_place_flags(command))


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
    pass
