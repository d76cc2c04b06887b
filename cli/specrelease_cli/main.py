"""The table of verbs."""

import typer

from specrelease_cli import drill, evaluate, profile, sandbox, seal, serve, validate

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False)
app.add_typer(sandbox.app, name="sandbox")
app.command()(drill.drill)
app.command()(evaluate.evaluate)
app.command()(profile.profile)
app.command()(seal.seal)
app.command()(serve.serve)
app.command()(validate.validate)


@app.callback()
def specrelease() -> None:
    """Turn speculative decoding on safely."""
