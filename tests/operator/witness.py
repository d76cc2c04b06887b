"""Watches an unruly cluster, and holds the operator to its promises after every pass.

It keeps its own account of what was latched, asked for and proven. A bundle is known by its
depth, so nothing here rests on the operator's names for things or on what the operator remembers.
"""

from collections import Counter, defaultdict

from specrelease_api.control import Mode
from specrelease_api.findings import Verdict
from specrelease_api.ladder import Rung, Scope, highest, lowest, steps_down
from specrelease_api.names import FORGET, PROMOTE, RETRY
from tests.operator.unruly import Write

EXPOSURES = {"small": 5, "full": 25}
TOKENS = 1000


class Witness:
    def __init__(self, cluster, seen):
        self.cluster, self.seen = cluster, seen
        self.written = {}
        """Each revision's depth and template, as they were applied."""
        self.held = {}
        """The rung of each latched bundle, by its depth and, if only that is held, its template."""
        self.proven, self.hand_promoted, self.line = set(), set(), []
        self.tokens, self.speculated = Counter(), Counter()
        self.earlier_events = []
        self.forget_events()

    def forget_events(self):
        """Events that wait in a status are lost with it."""
        self.descents, self.steps, self.ordered = {}, defaultdict(set), set()
        self.earlier_events += self.cluster.stored_events.values()
        self.cluster.stored_events.clear()
        for runtime in self.cluster.runtimes.values():
            runtime.raised.clear()

    def ceiling(self, revision):
        depth, template = self.written[revision]
        rungs = (self.held.get(key, Rung.ENABLED) for key in ((depth, ...), (depth, template)))
        return lowest(*rungs)

    def holds_of(self, latches):
        held = {}
        for latch in latches:
            depth, template = self.written[latch.revision]
            key = depth, template if latch.only_template else ...
            held[key] = lowest(latch.rung, held.get(key, latch.rung))
        return held

    def before_pass(self):
        cluster = self.cluster
        pool = cluster.spec.get("template", {}).get("spec", {}).get("nodeSelector", {}).get("pool")
        self.written[cluster.revision] = cluster.spec["bundle"]["proposer"]["maxDepth"], pool
        self.status, self.replicas = cluster.status, dict(cluster.replicas)
        self.serving = len(cluster.behind_the_service)

    def after_pass(self, got_to):
        plan = self.cluster.plan
        new = (
            it for it in plan.summary.status.commands if it.time == plan.state.now and it.accepted
        )
        for command in new if got_to > Write.LIFTS else ():
            self.take_the_word_of_a_person(command)
        if got_to > Write.RECORDS:
            self.nothing_is_promoted_without_proof(plan)
        if got_to > Write.STATUS:
            self.note_status(plan.summary.status)
            self.a_rollback_never_goes_forward(plan)
            self.nothing_latched_is_raised(plan)
        if got_to > Write.WORKLOADS:
            self.nothing_rolled_back_gets_pods()
            self.revisions_keep_their_templates()
            self.no_more_pods_are_evicted_than_allowed(plan)

    def take_the_word_of_a_person(self, command):
        if command.annotation == PROMOTE:
            self.hand_promoted.add(self.written[command.revision])
        elif command.annotation in (RETRY, FORGET):
            named = command.revision if command.annotation == RETRY else command.value
            depth, template = self.written[named]
            self.held.pop((depth, ...), None)
            self.held.pop((depth, template), None)
            self.line = None

    def note_status(self, status):
        self.seen[status.phase] += 1
        for key, rung in self.holds_of(status.latches).items():
            self.held[key] = lowest(rung, self.held.get(key, rung))
        for event in status.unwritten_events:  # A revision may be forgotten as its descent ends.
            self.ordered.add((event.revision, event.failure_epoch))
        for name, descent in status.ledger.descents.items():
            key = name, descent.failure_epoch
            reached = self.descents.get(key, descent.reached)
            self.steps[key] |= set(steps_down(reached, descent.reached))
            self.descents[key] = descent.reached

    def nothing_is_promoted_without_proof(self, plan):
        for revision in (it for it in plan.summary.status.revisions if it.promoted_by):
            written = self.written[revision.name]
            if (written, revision.release_id) in self.proven:
                continue
            is_known = (self.status.revision(revision.name) or revision).promoted_by
            is_frozen = any(it.type == "Freeze" for it in self.cluster.holds)
            assert is_known or not is_frozen, "promoted in a freeze"
            if revision.promoted_by == "Hand":
                assert written in self.hand_promoted, "promoted by hand, and nobody asked"
            else:
                self.check_proof(plan, revision)
            self.proven.add((written, revision.release_id))

    def check_proof(self, plan, revision):
        last = plan.summary.status.progress.stages[-1]
        assert revision.name == plan.summary.status.progress.revision and last.is_proven
        promoted = (it for it in plan.summary.status.revisions if it.succession and it != revision)
        serving = {pod.revision for pod in plan.state.world.pods if pod.serves}
        if any(
            it.name in serving and self.ceiling(it.name) is not Rung.PRIOR_RELEASE
            for it in promoted
        ):
            compared = last.comparison and last.comparison.verdict is Verdict.PASS
            assert compared, "promoted with no passing comparison"
            self.seen["promoted on a comparison"] += 1

    def a_rollback_never_goes_forward(self, plan):
        if self.line is None:  # A person has made the release again, or brought one back.
            self.line = [revision.name for revision in reversed(plan.state.line)]
        standing = {
            it.name for it in plan.summary.status.revisions if it.succession or it.promoted_by
        }
        self.line = [name for name in self.line if name in standing]  # The others start anew.
        if (stable := plan.state.stable) is None or self.line[-1:] == [stable.name]:
            return
        if stable.name in self.line:
            del self.line[self.line.index(stable.name) + 1 :]
            return
        is_known = stable.name == plan.state.world.revision
        assert is_known, "a revision that was left behind took over by itself"
        self.line.append(stable.name)

    def nothing_latched_is_raised(self, plan):
        for name, directive in plan.desired.directives.items():
            is_stopped = any(it.type == "Stop" for it in self.cluster.holds)
            assert not (is_stopped and directive.rung is Rung.ENABLED), "a stop does not hold"
            if directive.seen is None and directive.rung is not Rung.ENABLED:
                continue  # It can only lower, and leaves no speculation.
            ceiling = highest(self.ceiling(self.cluster.pods[name].revision), Rung.UNLOADED)
            assert not ceiling.is_below(directive.rung), "a latched bundle is let up"

    def nothing_rolled_back_gets_pods(self):
        for name, count in self.cluster.replicas.items():
            is_out = self.ceiling(name) is Rung.PRIOR_RELEASE
            assert not (is_out and count > self.replicas.get(name, 0)), (
                "a rolled-back bundle gets pods"
            )

    def revisions_keep_their_templates(self):
        for name, template in self.cluster.templates.items():
            selector = template.to_json().get("spec", {}).get("nodeSelector") if template else None
            pool = (selector or {}).get("pool")
            assert pool == self.written[name][1], "a revision runs under another's template"

    def no_more_pods_are_evicted_than_allowed(self, plan):
        reached = {
            pod.name
            for pod in plan.state.world.pods
            if pod.serves and plan.desired.placement.selected in (None, pod.revision)
        }
        if taken := reached.intersection(plan.desired.evictions):
            self.seen["evictions"] += 1
            assert len(reached - taken) >= plan.state.spec.replicas, "too many pods are evicted"

    def serve(self):
        cluster = self.cluster
        for name, runtime in cluster.running.items():
            grant, speculated = runtime.orders.grant, runtime.serve(TOKENS)
            self.tokens[grant.trial] += TOKENS
            self.status_claims_no_more_than_is_so(cluster.pods[name], runtime)
            if not speculated:
                continue
            self.seen[grant.mode] += 1
            if grant.mode is Mode.ON:
                is_proven = any(runtime.release_id == identity for _, identity in self.proven)
                assert is_proven, "only a promoted revision has no bound"
            else:
                self.speculated[grant.trial] += speculated
                percent = EXPOSURES[grant.trial.rpartition("-")[2]]
                assert 100 * self.speculated[grant.trial] <= percent * self.tokens[grant.trial]

    def status_claims_no_more_than_is_so(self, pod, runtime):
        """Of a revision that is held down. A pod may rise to its ceiling before it reports that."""
        status = self.cluster.status
        if not status.attempt or status.uid != self.cluster.uid:
            return
        revision = status.revision(pod.revision)
        if descent := status.ledger.descents.get(pod.revision):
            claimed = highest(revision.state, descent.goal, Rung.UNLOADED)
        elif status.phase in ("Disabled", "RolledBack") and not (revision and revision.release_id):
            claimed = status.state if pod in self.cluster.behind_the_service else Rung.ENABLED
        else:
            return
        assert not claimed.is_below(runtime.rung), "status gives a rung that a pod is not at"

    def no_step_has_two_events(self):
        steps = Counter(
            (event.revision, event.failure_epoch, event.state_after)
            for event in self.cluster.stored_events.values()
            if event.scope is Scope.RELEASE and event.state_before is not event.state_after
        )
        assert all(count == 1 for count in steps.values()), steps
        # One of a descent that was never stored will be written again under another epoch.
        assert {step[:2] for step in steps} <= self.ordered

    def no_event_is_lost(self):
        events = list(self.cluster.stored_events.values())
        for (revision, epoch), steps in self.steps.items():
            assert steps <= {
                (it.state_before, it.state_after)
                for it in events
                if (it.revision, it.failure_epoch, it.scope) == (revision, epoch, Scope.RELEASE)
            }
        for name, runtime in self.cluster.runtimes.items():
            for disable in (it for it in runtime.raised if it not in runtime.disk.unseen):
                self.seen[disable.scope] += 1
                code = disable.cause.reason_code
                told = [
                    it
                    for it in self.earlier_events + events
                    if (it.pod, it.reason_code) == (name, code)
                ]
                own = [it for it in told if it.message.startswith(disable.cause.message)]
                assert told if disable.latches else len(own) == 1, (name, disable)

    def all_is_in_order(self):
        """Once it has settled."""
        cluster, stable = self.cluster, self.cluster.plan.state.stable
        serving, stall = cluster.behind_the_service, cluster.status.holds("Stalled")
        if not (stall and stall.reason in ("NoPriorRelease", "SealLost")):
            assert len(serving) >= cluster.spec["replicas"], "too few pods serve"
        for name, runtime in cluster.running.items():
            ceiling = highest(self.ceiling(cluster.pods[name].revision), Rung.UNLOADED)
            assert not ceiling.is_below(runtime.rung), "a latched bundle stays up"
        for pod in (it for it in serving if stable and it.revision != stable.name):
            assert self.ceiling(pod.revision) is Rung.ENABLED, "a latched candidate serves"
            assert not stall or stall.reason != "Inconclusive", "an unjudged candidate serves"
