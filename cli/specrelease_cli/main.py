"""The table of verbs."""

import typer

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False)


@app.callback()
def specrelease() -> None:
    """Turn speculative decoding on safely."""
