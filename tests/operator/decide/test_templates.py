"""A revision keeps the template that it was proven with."""

import pytest

from specrelease_api.ladder import Rung
from specrelease_api.release import ReleaseSpec
from specrelease_api.status import Phase
from tests.operator.stand_in import bundle


def gpus(count):
    limits = {"nvidia.com/gpu": count}
    return {"spec": {"containers": [{"name": "runtime", "resources": {"limits": limits}}]}}


def template_of(cluster, revision):
    return cluster.plan.desired.records[revision].template.to_json()


@pytest.fixture
def serving(cluster):
    cluster.promote(bundle(1), template=gpus(4))
    return cluster


def test_the_serving_revision_and_a_rollback_keep_their_own_template(serving):
    first = serving.revision
    serving.promote(bundle(2), template=gpus(2))
    assert serving.annotate(rollback="true").stable.revision == first
    assert template_of(serving, first) == gpus(4)


@pytest.mark.parametrize(
    "template",
    [
        gpus(2),
        {"spec": gpus(4)["spec"] | {"volumes": [{"name": "models", "emptyDir": {}}]}},
        {"spec": gpus(4)["spec"] | {"aFieldOfTomorrow": False}},
        {},
    ],
)
def test_an_edit_that_can_alter_serving_is_tried_under_the_same_seal(serving, template):
    before, serving.image = serving.status, "runtime:2"
    status = serving.apply(template=template)
    assert (status.phase, status.release_id) == (Phase.CANARY, before.release_id)
    assert status.stable == before.stable and status.candidate.revision != before.stable.revision
    assert serving.measure(10, gain=0.5).phase is Phase.PROMOTED


def test_a_harmless_edit_reaches_the_revision_in_spec_alone_and_starts_nothing(serving):
    first, attempt = serving.revision, serving.apply(bundle(2)).attempt
    edited = {"metadata": {"labels": {"a": "b"}}, "spec": gpus(4)["spec"] | {"tolerations": [{}]}}
    assert serving.apply(template=edited).attempt == attempt
    assert (template_of(serving, first), template_of(serving, serving.revision)) == (
        gpus(4),
        edited,
    )


def test_a_template_that_fails_takes_only_itself_down(serving):
    serving.apply(template=gpus(2))
    status = serving.measure(10, gain=-0.3)
    assert (status.phase, status.stable.state) == (Phase.ROLLED_BACK, Rung.ENABLED)
    assert serving.apply(template=gpus(3)).phase is Phase.CANARY
    assert serving.apply(template=gpus(2)).phase is Phase.ROLLED_BACK


def test_no_template_lifts_the_latch_on_a_bundle(serving):
    serving.promote(bundle(1), template=gpus(2))
    serving.annotate(rollback="target-only")
    for count in (4, 3):
        status = serving.apply(template=gpus(count))
        assert (status.phase, status.stable.state) == (Phase.DISABLED, Rung.TARGET_ONLY)


def test_revisions_stored_without_a_template_keep_their_names_and_take_the_specs(cluster):
    names = [cluster.promote(bundle(depth)) for depth in (1, 2)]
    stored = tuple(it.replace(bundle=None) for it in cluster.status.revisions)
    cluster.status, cluster.records = cluster.status.replace(revisions=stored, uid=None), {}
    attempt, pods = cluster.status.attempt, set(cluster.pods)
    status = cluster.apply(template=gpus(4))
    assert (status.attempt, status.stable.revision, set(cluster.pods)) == (attempt, names[1], pods)
    assert cluster.apply(template={}).phase is Phase.CANARY
    assert [template_of(cluster, name) for name in names] == [gpus(4)] * 2


def test_a_drafter_keeps_its_template_too(serving):
    first = serving.revision
    serving.apply(bundle(2), drafter={"template": gpus(1)})
    assert serving.plan.desired.records[first].drafter_template is None
    wanted = ReleaseSpec.model_validate(serving.spec).drafter.template
    assert serving.plan.desired.records[serving.revision].drafter_template == wanted


def test_edits_of_the_template_do_not_push_the_prior_release_out_of_the_history(serving):
    first = serving.revision
    for count in (1, 2, 3):
        serving.promote(bundle(2), template=gpus(count), rollout={"historyLimit": 1})
    assert serving.annotate(rollback="true").stable.revision == first
