{{- with (.Values.monitoring).podMonitors }}
{{- if .enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ $.Release.Name }}-operator
  namespace: {{ $.Release.Namespace }}
  labels: {{ include "specrelease.labels" $ | fromYaml | merge (deepCopy .labels) | toJson }}
spec:
  selector:
    matchLabels: {{- include "specrelease.selector" $ | nindent 6 }}
  podMetricsEndpoints:
    - {port: health, interval: {{ .interval }}}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ $.Release.Name }}-releases
  namespace: {{ $.Release.Namespace }}
  labels: {{ include "specrelease.labels" $ | fromYaml | merge (deepCopy .labels) | toJson }}
spec:
  {{- with $.Values.watchNamespaces }}
  namespaceSelector: {matchNames: {{ toJson . }}}
  {{- else }}
  namespaceSelector: {any: true}
  {{- end }}
  selector:
    matchExpressions:
      - {key: specrelease.io/release, operator: Exists}
      - {key: app.kubernetes.io/component, operator: In, values: [runtime, drafter]}
  podTargetLabels: [specrelease.io/release, specrelease.io/revision]
  podMetricsEndpoints:
    - {port: http, interval: {{ .interval }}}
{{- end }}
{{- end }}
