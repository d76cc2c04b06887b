import re

from hack.support import ROOT


def test_the_tools_and_the_tests_share_only_this_package():
    crossings = []
    for path in [*ROOT.glob("hack/*/**/*.py"), *ROOT.glob("tests/**/*.py")]:
        place = ".".join(path.relative_to(ROOT).parts)
        imported = re.findall(r"^\s*(?:from|import) (tests|hack\.\w+)\b", path.read_text(), re.M)
        crossings += [(place, it) for it in imported if not place.startswith(f"{it}.")]
    assert {name for _, name in crossings} == {"hack.support"}, crossings
