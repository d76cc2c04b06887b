# The only namespaces that the operator watches and has rights in. Empty means all.
watchNamespaces: []

operator:
  # One leads, and the others wait to take over.
  replicas: 2
  # A published chart names its images. In a checkout, build them and name them here.
  # An empty tag means the chart's appVersion.
  image:
    repository: specrelease-operator
    tag: ""
    pullPolicy: IfNotPresent
  # For the operator's pods alone. A release's pods take theirs from its template.
  imagePullSecrets: []
  resources:
    requests: {cpu: 100m, memory: 192Mi}
    # A quota on limits wants both. The leader runs on one core, so this one slows nothing.
    limits: {cpu: "2", memory: 768Mi}
  nodeSelector: {}
  tolerations: []
  priorityClassName: ""
  # Admits nothing to the operator's pods but requests to their port for health and metrics.
  networkPolicy: true

runtime:
  # For bundles that name no image. It is frozen into each revision when that is sealed,
  # so changing it restarts no pod.
  image:
    repository: specrelease-runtime
    tag: ""

agent:
  # Runs beside a stock engine, and is frozen in the same way. With no repository it is the
  # published one if the runtime's is, and otherwise the runtime's image, which is far larger.
  image:
    repository: ""
    tag: ""

disableEvents:
  # They and LogEntries are deleted once they pass either limit, in an hourly sweep. 0 is no limit.
  # A release's own DisableEvents are kept before those of its single pods. While it exists, so is
  # the last older LogEntry that says what served.
  retentionDays: 90
  maxPerRelease: 1000

latches:
  # For those of a release that no longer exists, from when each was set. 0 is no limit.
  retentionDays: 365

# Names a Secret in the operator's namespace whose `key` the pods' certificates are derived from.
# Empty, the operator makes <chart release>-control-key. Back it up: running pods obey no other.
controlKey: {secretName: ""}

prometheus:
  # Needed only by releases that set canary.prometheus.
  url: ""
  timeoutSeconds: 10
  # False lets whoever writes a release read any series that the operator can.
  confineToNamespace: true
  # Each names a Secret in the operator's namespace, which is read again for every query.
  bearerToken: {secretName: "", key: token}
  ca: {secretName: "", key: ca.crt}

# Names a Secret in the operator's namespace with a URL that takes Slack's format.
# These events of each release's log are posted there: Disabled, or any `event` of a LogEntry.
webhook: {secretName: "", key: url, events: [Disabled, AwaitingApproval]}

monitoring:
  # These two need the Prometheus Operator, and the labels that your Prometheus selects them by.
  podMonitors: {enabled: false, labels: {}, interval: 15s}
  rules:
    enabled: false
    labels: {}
    runbookUrl: ""
    # For every release. Each limit is on the quantile, over five minutes.
    slo: {quantile: 0.95, maxTtftSeconds: 2.5, maxTpotSeconds: 0.1, maxErrorPercent: 1}
  # A ConfigMap, with the label that Grafana's sidecar looks for.
  dashboard: {enabled: false, labels: {grafana_dashboard: "1"}, annotations: {}}

# Lets only those who can create Deployments in a namespace write a release's spec there.
# It also checks names and approvals: without it the log names nobody, and nothing can be approved.
admissionPolicy: {enabled: true}

crds:
  # The CRDs are upgraded with the chart, and stay when it is uninstalled or pruned.
  install: true
