"""How any verb fails."""

from typing import NoReturn


class CliError(Exception):
    """Each argument is printed as a line of its own, and the command exits with `code`."""

    def __init__(self, *messages: str, code: int = 1) -> None:
        super().__init__(*messages)
        self.code = code


def fail(*messages: str) -> NoReturn:
    raise CliError(*messages)
