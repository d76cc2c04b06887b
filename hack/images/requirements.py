"""Writes each image's requirements, with the versions that the project allows."""

import re
import sys
import tomllib
from pathlib import Path


def requirements(pyproject: Path) -> dict[str, list[str]]:
    document = tomllib.loads(pyproject.read_text())
    project = document["project"]
    everything = [*project["dependencies"], *project["optional-dependencies"]["runtime"]]
    by_name = {re.split(r"[^\w.-]", it)[0]: it for it in everything}
    small = document["tool"]["specrelease"]["images"]
    return {"runtime": everything} | {
        image: [by_name[name] for name in names] for image, names in small.items()
    }


if __name__ == "__main__":
    pyproject, folder = map(Path, sys.argv[1:])
    folder.mkdir()
    for image, lines in requirements(pyproject).items():
        (folder / f"{image}.txt").write_text("\n".join(lines) + "\n")
