"""The life of a revision: entered in `spec`, gone back to, retained and forgotten."""

from specrelease_api.bundle import abbreviate, digest_of
from specrelease_api.status import Progress, Revision
from specrelease_operator.decide.plan import Obstacle, Plan

# Latches outlive their revisions, but status must stay far below what the API server stores.
_MOST_LOOSE_LATCHES = 100


def follow_spec(plan: Plan) -> None:
    """A new revision, or new rules for one that is not promoted, starts a new attempt."""
    world, in_spec = plan.world, plan.world.in_spec
    plan.revisions.setdefault(in_spec.name, in_spec)
    for revision in [it for it in plan.revisions.values() if it.bundle is None]:
        if revision.name == in_spec.name:
            plan.amend(revision, bundle=in_spec.bundle, template=in_spec.template)
        elif revision.name in plan.seals:  # It was stored without a template, and runs the spec's.
            plan.amend(revision, bundle=revision.name, template=in_spec.template)
    _take_up_other_seals(plan)
    _do_without_lost_seals(plan)
    is_open = plan.on_trial or plan.progress.inconclusive
    is_new = not world.has_own_status or plan.progress.revision != in_spec.name
    if is_new or (is_open and plan.progress.rules != _rules(plan)):
        start_attempt(plan)
    go_back(plan)


def go_back(plan: Plan) -> None:
    """A revision in `spec` that was promoted before takes over without stages."""
    current, world = plan.current, plan.world
    if not current.promoted_by or not plan.is_sealed(current):
        return
    if plan.is_stable(current) or plan.is_withdrawn(current):
        return
    serves = world.serving(current.name) and world.selected in (None, current.name)
    if serves or plan.stable is None or not plan.spec.canary.paused:
        plan.hand_over(current)


def start_attempt(plan: Plan) -> None:
    plan.attempt += 1
    origin = plan.world.uid and plan.world.uid[:8]
    plan.progress = Progress(revision=plan.world.revision, rules=_rules(plan), origin=origin)


def forget_old_revisions(plan: Plan) -> None:
    limit, revisions = plan.spec.rollout.history_limit, list(plan.revisions.values())
    held = [r for r in revisions if plan.latch_of(r)]
    passed_over = [r for r in revisions if r.promoted_by and not r.succession]
    # A rollback goes to another bundle, so edits of the template must not push those out.
    promoted = plan.line + passed_over[::-1]
    latest_of_each = {r.release_id: r.name for r in reversed(promoted)}
    bundles = [r for r in promoted if latest_of_each[r.release_id] == r.name]
    history = promoted[: limit + 1] + bundles[: limit + 1] + held[-limit:]
    kept = {plan.world.revision, *(revision.name for revision in history)}
    kept |= {pod.revision for pod in plan.world.pods}
    kept |= {name for name, replicas in plan.replicas.items() if replicas}
    kept |= {r.name for r in revisions if r.descent and not r.descent.finished}
    plan.revisions = {name: r for name, r in plan.revisions.items() if name in kept}
    if len(plan.latches) > _MOST_LOOSE_LATCHES:
        loose = [
            it for it in plan.latches.values() if not any(map(it.holds, plan.revisions.values()))
        ]
        for latch in sorted(loose, key=lambda latch: latch.time)[:-_MOST_LOOSE_LATCHES]:
            del plan.latches[latch.key]
    plan.seals = {name: bundle for name, bundle in plan.seals.items() if name in kept}
    plan.replicas = {name: count for name, count in plan.replicas.items() if name in kept}


def seal_lost(revision: Revision) -> Obstacle:
    message = (
        f"both copies of the seal of revision {revision.name}, which serves, are gone; put its "
        "bundle back in spec to seal it again, or promote another"
    )
    return Obstacle("SealLost", message, stalls=True)


def _take_up_other_seals(plan: Plan) -> None:
    """An operator may have sealed a revision anew, and stopped before it stored status."""
    for name, record in plan.world.records.items():
        known = plan.revisions.get(name)
        if known and name != plan.world.revision and known.release_id != record.standing.release_id:
            under_way = {"raised_pods": known.raised_pods, "descent": known.descent}
            plan.revisions[name] = record.standing.replace(**under_way)


def _do_without_lost_seals(plan: Plan) -> None:
    """Such a revision's pods go on, but no more can start, so it is nothing to go back to."""
    world = plan.world
    for revision in [it for it in plan.revisions.values() if it.name not in plan.seals]:
        if revision.name in world.deployments:
            plan.only_scaled.add(revision.name)
        if revision.name == world.revision or not revision.succession:
            continue
        if plan.is_stable(revision) and world.serving(revision.name):
            plan.obstacles.append(seal_lost(revision))
        else:
            plan.amend(revision, succession=None, promoted_by=None)


def _rules(plan: Plan) -> str:
    canary = plan.spec.canary.to_json()
    judged_by = ("stages", "gate", "prometheus", "replay")
    return abbreviate(digest_of([canary[part] for part in judged_by if part in canary]))
