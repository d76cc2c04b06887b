"""The two programs that kubectl looks for on the PATH."""

import os
import shlex
import sys

from specrelease_cli.main import app

# Cobra's directives, which end a list of completions.
_OFFER_FILES, _NO_FILES = ":0", ":4"
_VERBS_ON_FILES = {"diff", "evaluate", "profile", "serve", "validate"}


def run() -> None:
    app(prog_name="kubectl specrelease")


def complete() -> None:
    """Has Typer answer as it would to bash, which is also one candidate to a line."""
    words = sys.argv[1:] or [""]
    os.environ["COMP_WORDS"] = shlex.join(["specrelease", *words])
    os.environ["COMP_CWORD"] = str(len(words))
    os.environ["_SPECRELEASE_COMPLETE"] = "complete_bash"
    try:
        app([], prog_name="specrelease")
    finally:
        print(_OFFER_FILES if _VERBS_ON_FILES.intersection(words[:-1]) else _NO_FILES)
