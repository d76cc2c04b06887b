"""The sandbox gives every pod every library, so only this tells that a small image lacks one."""

import re
import sys
from importlib.metadata import packages_distributions, requires

import grimp
import pytest

from hack.images.distil import PROGRAMS
from hack.images.requirements import requirements
from hack.support import ROOT


def name_of(requirement):
    return re.split(r"[^\w.-]", requirement)[0].lower().replace("_", "-")


@pytest.mark.parametrize("image", PROGRAMS)
def test_it_has_each_library_that_its_code_imports_however_late(image):
    ours = [f"specrelease_{it}" for it in ("api", "evidence", "operator", "pod", "runtime")]
    graph = grimp.build_graph(
        *ours, include_external_packages=True, exclude_type_checking_imports=True, cache_dir=None
    )
    starts = [it for it in graph.modules if it.startswith(tuple(PROGRAMS[image]))]
    reached = {module for it in starts for module in graph.find_upstream_modules(it)}
    foreign = {it for it in reached if not it.startswith("specrelease_")} - sys.stdlib_module_names
    listed = {name_of(it) for it in requirements(ROOT / "pyproject.toml")[image]}
    brought = {name_of(it) for name in listed for it in requires(name) or () if "extra" not in it}
    owners = packages_distributions()
    assert {name_of(owners[it][0]) for it in foreign} - listed - brought == set()
    assert "torch" not in listed | brought
