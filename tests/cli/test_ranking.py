import re

import pytest

from specrelease_cli.ranking import print_ranking
from specrelease_evidence.evaluation.report import report_of
from tests.api.samples import BUNDLE
from tests.evidence.evaluation.made_up import MATRIX, experiment


@pytest.mark.parametrize(
    ("speed", "blocks", "ending"),
    [
        (1.5, 10, r"\+\d\d\.\d% \(.*\), proven\n\nk pays. Apply this bundle:\nspec:\n  bundle:"),
        (1.04, 10, r"k needs about \d+ more blocks. Run again with `looks: \[\d+\]`.*\n$"),
        (1.5, 6, r"k needs about 4 more blocks. The same command goes on from here.\n$"),
        (1.0, 10, r"more blocks would not change that.\n$"),
        (0.5, 10, r"stay at K=0.\n$"),
    ],
)
def test_it_ends_with_what_to_do_next(capsys, speed, blocks, ending):
    manifest, trials = experiment({"k": (speed,)}, matrix=MATRIX[:1])
    print_ranking(report_of(manifest, trials[:blocks]), BUNDLE, None)
    assert re.search(ending, text := capsys.readouterr().out), text
