"""What every HTML page shares: escaping, and one style sheet."""

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined


def templates_of(package: str) -> Environment:
    return Environment(
        loader=ChoiceLoader([PackageLoader(it, ".") for it in (package, "specrelease_evidence")]),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
