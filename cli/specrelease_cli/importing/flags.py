"""An engine's arguments, from which those that a bundle has fields for are taken out."""

import re
from dataclasses import dataclass
from decimal import Decimal

from specrelease_api.engines.driver import Driver, is_flag
from specrelease_cli.errors import CliError
from specrelease_cli.importing.variables import referred_to

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "K": 1 << 10, "M": 1 << 20}


@dataclass(frozen=True)
class Flag:
    words: list[str]
    """As they were written."""

    @property
    def name(self) -> str:
        return self.words[0].partition("=")[0].replace("_", "-")

    @property
    def values(self) -> list[str]:
        return [*self.words[0].split("=", 1)[1:], *self.words[1:]]


class Flags:
    def __init__(self, driver: Driver, words: list[str]) -> None:
        self._driver = driver
        self.leading: list[str] = []
        self.left: list[Flag] = []
        for word in words:
            if is_flag(word):
                self.left.append(Flag([word]))
            else:
                (self.left[-1].words if self.left else self.leading).append(word)

    def take_all(self, names: str) -> list[Flag]:
        taken = [it for it in self.left if self._is_among(it.name, names.split())]
        self.left = [it for it in self.left if it not in taken]
        return taken

    def take_list(self, names: str) -> list[str]:
        """The last one's values, which are those that the engine would use."""
        taken = self.take_all(names)
        return known(taken[-1].name, taken[-1].values) if taken else []

    def take(self, names: str) -> str | None:
        if not (taken := self.take_all(names)):
            return None
        if len(values := known(taken[-1].name, taken[-1].values)) != 1:
            raise CliError(f"{taken[-1].name} has {len(values)} values, and takes one")
        return values[0]

    def take_number(self, names: str) -> int | None:
        if (text := self.take(names)) is None:
            return None
        if not (found := re.fullmatch(r"(\d{1,9}(?:\.\d{1,9})?)([kmKM]?)", text, re.ASCII)):
            raise CliError(f"{names.split()[0]} is {text!r:.40}: give it a plain number")
        return int(Decimal(found[1]) * _UNITS[found[2]])

    def _is_among(self, flag: str, names: list[str]) -> bool:
        """An abbreviation counts unless it is the whole name of another flag."""
        whole = (name for group in self._driver.owned for name in group.split())
        may_be_short = self._driver.abbreviates and flag.startswith("--") and flag not in whole
        return flag in names or (may_be_short and any(it.startswith(flag) for it in names))


def known(what: str, values: list[str]) -> list[str]:
    if names := referred_to(values):
        raise CliError(f"{what} comes from {names[0]}, whose value is elsewhere: write it out")
    return values
