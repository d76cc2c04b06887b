# Each alert on a release has the labels `namespace` and `release`. The runbook is generated from
# the annotations.
groups:
  - name: specrelease.rules
    rules:
      - record: release:specrelease_ttft_seconds:quantile5m
        expr: >-
          histogram_quantile(${quantile}, sum by (namespace, release, le) (label_replace(
          rate(specrelease_time_to_first_token_seconds_bucket[5m]),
          "release", "$1", "specrelease_io_release", "(.+)")))
      - record: release:specrelease_tpot_seconds:quantile5m
        expr: >-
          histogram_quantile(${quantile}, sum by (namespace, release, le) (label_replace(
          rate(specrelease_time_per_output_token_seconds_bucket[5m]),
          "release", "$1", "specrelease_io_release", "(.+)")))
      - record: release_outcome:specrelease_requests:rate5m
        expr: >-
          sum by (namespace, release, outcome) (label_replace(rate(specrelease_requests_total[5m]),
          "release", "$1", "specrelease_io_release", "(.+)"))
      # A side is a revision's pods, or on a stock engine those of one kind.
      - record: pod_outcome:specrelease_requests:increase5m
        expr: >-
          sum by (namespace, release, revision, kind, pod, outcome) (
          label_replace(label_replace(label_replace(increase(specrelease_requests_total[5m]),
          "release", "$1", "specrelease_io_release", "(.+)"),
          "revision", "$1", "specrelease_io_revision", "(.+)"),
          "kind", "$1", "pod", ".*-[0-9a-f]{10}-(spec)-.*"))
      - record: side_outcome:specrelease_turned_away:sqrt5m
        expr: >-
          sqrt(sum without (pod)
          (pod_outcome:specrelease_requests:increase5m{outcome=~"refused|shed|cancelled"}))
      - record: side:specrelease_requests:increase5m
        expr: sum without (pod, outcome) (pod_outcome:specrelease_requests:increase5m) > 0
      - record: side:specrelease_busy_pods:count
        expr: >-
          count without (pod)
          (sum without (outcome) (pod_outcome:specrelease_requests:increase5m) > 0)
      # The worst pod's, of those that mostly speculate: a pod at K=0 keeps its last reading.
      - record: release:specrelease_goodput_ratio_upper:min
        expr: >-
          min by (namespace, release) (label_replace(
          specrelease_goodput_ratio{bound="upper"}
          and on (namespace, pod)
          sum by (namespace, pod) (rate(specrelease_rounds_total{depth!="0"}[2m]))
          > sum by (namespace, pod) (rate(specrelease_rounds_total{depth="0"}[2m])),
          "release", "$1", "specrelease_io_release", "(.+)"))
      - record: release:specrelease_slo_missed:bool
        expr: >-
          group by (namespace, release) (
          release:specrelease_ttft_seconds:quantile5m > ${maxTtftSeconds}
          or release:specrelease_tpot_seconds:quantile5m > ${maxTpotSeconds})
      - record: release:specrelease_ready:max
        expr: >-
          max by (namespace, release) (label_replace(label_replace(specrelease_release_ready,
          "namespace", "$1", "release_namespace", "(.+)"), "release", "$1", "release_name", "(.+)"))
      # Only a leader exports a latch, or can lift one. With none, the last reading stands, or the
      # alerts on it would resolve, and page again.
      - record: release_reason:specrelease_latched:max
        expr: >-
          max by (namespace, release, trigger, reason) (label_replace(label_replace(
          specrelease_release_latched,
          "namespace", "$1", "release_namespace", "(.+)"), "release", "$1", "release_name", "(.+)"))
          or (release_reason:specrelease_latched:max unless on () specrelease_operator_leader == 1)
      - record: release_reason:specrelease_stalled:max
        expr: >-
          max by (namespace, release, reason) (label_replace(label_replace(
          specrelease_release_stalled,
          "namespace", "$1", "release_namespace", "(.+)"), "release", "$1", "release_name", "(.+)"))

  - name: specrelease.alerts
    rules:
      - alert: SpecreleaseSpeculationBreaksSlo
        expr: >-
          release:specrelease_slo_missed:bool
          and release:specrelease_goodput_ratio_upper:min < 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: A release misses its latency SLO, and speculation is surely slower than K=0.
          description: >-
            Stop speculating, which drops no stream:
            `kubectl specrelease rollback {{ $labels.release }} -n {{ $labels.namespace }} --to target-only --wait`.
            During a canary that stops only the candidate, and prints how to stop the rest.

      - alert: SpecreleaseSloMissed
        expr: >-
          release:specrelease_slo_missed:bool unless on (namespace, release)
          ALERTS{alertname="SpecreleaseSpeculationBreaksSlo", alertstate="firing"}
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: A release misses its latency SLO, and nothing shows that speculation is the cause.
          description: >-
            A rollback may make it slower. Look at the queue on the dashboard, and add replicas. If it
            began with a disable, the pods are too slow without speculation:
            `kubectl specrelease why {{ $labels.release }} -n {{ $labels.namespace }}`. A stock engine
            exports no speed over K=0, so there try `stop`, and `start` if that does not help.

      - alert: SpecreleaseSlowerThanBaseline
        expr: >-
          release:specrelease_goodput_ratio_upper:min < 1
          unless release:specrelease_slo_missed:bool
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A release meets its SLO, but a pod is surely slower with speculation than at K=0.
          description: >-
            It wastes capacity. Release the `adaptive` policy or another proposer.

      - alert: SpecreleaseRequestsFailing
        expr: >-
          100 * sum by (namespace, release)
          (release_outcome:specrelease_requests:rate5m{outcome=~"failed|shed"})
          / sum by (namespace, release)
          (release_outcome:specrelease_requests:rate5m{outcome!="refused"}) > ${maxErrorPercent}
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: A release fails or sheds more requests than its SLO allows.
          description: >-
            If they are shed, add replicas. If they fail, read the pods' logs.

      # As in the SLO guard: more than another side, both for each request and for each pod, by more
      # than three standard deviations of each count's square root.
      - alert: SpecreleaseRevisionLosesRequests
        expr: >-
          group by (namespace, release, revision) (
          (clamp_min(side_outcome:specrelease_turned_away:sqrt5m - 1.5, 0) ^ 2
          / ignoring (outcome) group_left () side:specrelease_requests:increase5m
          > ignoring (revision, kind) group_left () ${maxErrorPercent} / 100
          + min without (revision, kind) ((side_outcome:specrelease_turned_away:sqrt5m + 1.5) ^ 2
          / ignoring (outcome) group_left () side:specrelease_requests:increase5m))
          and (clamp_min(side_outcome:specrelease_turned_away:sqrt5m - 1.5, 0) ^ 2
          / ignoring (outcome) group_left () side:specrelease_busy_pods:count
          > ignoring (revision, kind) group_left ()
          min without (revision, kind) ((side_outcome:specrelease_turned_away:sqrt5m + 1.5) ^ 2
          / ignoring (outcome) group_left () side:specrelease_busy_pods:count)))
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Some pods of a release refuse requests, or lose clients, where its others do not.
          description: >-
            Compare the revisions under "Requests not served" on the dashboard. If the candidate is
            the worse, stop it:
            `kubectl specrelease rollback {{ $labels.release }} -n {{ $labels.namespace }} --wait`.

      - alert: SpecreleaseNotServing
        expr: >-
          release:specrelease_ready:max == 0
          and max_over_time(release:specrelease_ready:max[1d]) == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: A release that served in the last day has no ready pod.
          description: >-
            See what its pods wait for:
            `kubectl specrelease status {{ $labels.release }} -n {{ $labels.namespace }}`.

      - alert: SpecreleaseCorrectnessFault
        expr: release_reason:specrelease_latched:max{trigger="Correctness"}
        labels: {severity: critical}
        annotations:
          summary: A release was disabled because speculation could have changed its output.
          description: >-
            That revision no longer speculates. Learn whether any reply was affected, or whether it
            was a drill:
            `kubectl specrelease why {{ $labels.release }} -n {{ $labels.namespace }}`.
            The alert lasts until a retry or another bundle. Silence it; do not retry to clear it.

      - alert: SpecreleaseDisabled
        expr: release_reason:specrelease_latched:max{trigger!~"Correctness|Manual"}
        labels: {severity: warning}
        annotations:
          summary: A release was disabled by its gate or by a trigger, and waits for a person.
          description: >-
            It serves on without that speculation. Read the cause:
            `kubectl specrelease why {{ $labels.release }} -n {{ $labels.namespace }}`.
            The alert lasts until a retry or another bundle, so silence it until the cause is mended.

      - alert: SpecreleaseStalled
        expr: >-
          release_reason:specrelease_stalled:max
          unless on (namespace, release, reason) release_reason:specrelease_latched:max
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A rollout or a rollback cannot go on without a person.
          description: >-
            See what it waits for:
            `kubectl specrelease status {{ $labels.release }} -n {{ $labels.namespace }}`.

      - alert: SpecreleasePodsSuspended
        expr: >-
          max by (namespace, release, reason) (label_replace(
          avg_over_time(specrelease_suspended[30m]),
          "release", "$1", "specrelease_io_release", "(.+)")) > 0.5
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A pod has held itself at K=0 for most of the last half hour.
          description: >-
            Triggers that load can cause never latch, so nothing else will tell you. Read the cause:
            `kubectl specrelease why {{ $labels.release }} -n {{ $labels.namespace }}`.

      - alert: SpecreleaseOperatorDown
        expr: absent(specrelease_operator_leader == 1)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No operator leads.
          description: >-
            Pods serve on and still disable themselves, but rollouts, rollbacks and the alerts on
            status wait. Look at the operator's Deployment, its pods and their logs:
            `kubectl get deployments,pods -A -l app.kubernetes.io/name=specrelease`.

      - alert: SpecreleaseReconcilesFailing
        expr: sum(rate(specrelease_operator_reconciles_total{result="failed"}[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The operator keeps failing to act on some release.
          description: The leader's log names the release and the error.

      - alert: SpecreleaseWebhookFailing
        expr: sum(increase(specrelease_operator_webhook_posts_total{result!="sent"}[1h])) > 0
        labels: {severity: warning}
        annotations:
          summary: A disable was not posted to the webhook.
          description: >-
            The leader's log says why. Find what was missed with `kubectl get disableevents -A`.
