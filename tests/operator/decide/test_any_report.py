"""Whatever a pod says within the protocol, its release can still be rolled back."""

import contextlib
import copy
import json
import random

import pytest

from specrelease_api.status import Phase
from specrelease_operator.links import read_report
from tests.api.samples import pairs, receipt
from tests.operator.stand_in import Cluster, bundle

EXTREMES = [0, -1, 2**47, 2**63, 1e-320, 1e300, "", "x" * 100_000]


def numbers_and_words(node, path=()):
    if isinstance(node, dict | list):
        for key in node if isinstance(node, dict) else range(len(node)):
            yield from numbers_and_words(node[key], (*path, key))
    else:
        yield path


def start():
    cluster = Cluster()
    cluster.promote(bundle(1))
    cluster.apply(bundle(2))
    (pod,) = cluster.pods_of(cluster.revision)
    cluster.plans = cluster.plans[-1:]
    sample = copy.deepcopy(cluster)
    sample.disable_locally(pod)
    report = sample.pods[pod.name].report
    full = report.replace(last_speculative_round=1.0, pairs=pairs(1, 0.5), receipt=receipt())
    return cluster, pod, full.replace(obstacle="x").to_json()


CLUSTER, POD, REPORT = start()


def changed(document, path, value):
    node = document = copy.deepcopy(document)
    for key in path[:-1]:
        node = node[key]
    node[path[-1]] = value
    return document


@pytest.mark.parametrize("seed", range(10))
def test_no_report_keeps_a_release_from_being_rolled_back(seed):
    choose, document = random.Random(seed), REPORT
    for path in numbers_and_words(REPORT):
        with contextlib.suppress(ValueError):
            trial = changed(document, path, choose.choice(EXTREMES))
            read_report(json.dumps(trial))
            document = trial
    report = read_report(json.dumps(document | ({"disables": []} if seed % 2 else {})))
    assert report != read_report(json.dumps(REPORT))
    cluster = copy.deepcopy(CLUSTER)
    cluster.report(POD, **dict(report))
    cluster.pairs[cluster.plan.state.trial] = report.pairs * 10
    assert len(cluster.step().summary.status.model_dump_json()) < 50_000
    assert cluster.annotate(rollback="true").phase in (Phase.ROLLED_BACK, Phase.REJECTED)
    assert not cluster.pods_of(cluster.revision)
