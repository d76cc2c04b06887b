{{/* What the operator and its test share. */}}

{{- define "specrelease.secrets" }}
{{- $secrets := dict }}
{{- $all := dict "prometheus-token" .Values.prometheus.bearerToken "prometheus-ca" .Values.prometheus.ca "webhook" (.Values.webhook | default dict) }}
{{- range $name, $secret := $all }}
{{- if $secret.secretName }}{{ $_ := set $secrets $name $secret }}{{ end }}
{{- end }}
{{- toJson $secrets }}
{{- end }}

{{- define "specrelease.pod" }}
{{- $secrets := include "specrelease.secrets" . | fromJson }}
serviceAccountName: {{ .Release.Name }}
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  seccompProfile: {type: RuntimeDefault}
{{- with .Values.operator.imagePullSecrets }}
imagePullSecrets: {{ toJson . }}
{{- end }}
{{- with .Values.operator.nodeSelector }}
nodeSelector: {{ toJson . }}
{{- end }}
{{- with .Values.operator.tolerations }}
tolerations: {{ toJson . }}
{{- end }}
{{- with .Values.operator.priorityClassName }}
priorityClassName: {{ quote . }}
{{- end }}
{{- with $secrets }}
volumes:
  {{- range $name, $secret := . }}
  - name: {{ $name }}
    secret:
      secretName: {{ quote $secret.secretName }}
      items: [{key: {{ quote $secret.key }}, path: value}]
      # A missing Secret holds up checks or posts, and never the operator.
      optional: true
  {{- end }}
{{- end }}
{{- end }}

{{- define "specrelease.container" }}
{{- $secrets := include "specrelease.secrets" . | fromJson }}
image: {{ include "specrelease.image" (dict "image" .Values.operator.image "chart" .Chart) }}
imagePullPolicy: {{ .Values.operator.image.pullPolicy }}
env:
  - name: SPECRELEASE_NAME
    value: {{ quote .Release.Name }}
  - name: SPECRELEASE_NAMESPACE
    valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
  - name: SPECRELEASE_POD
    valueFrom: {fieldRef: {fieldPath: metadata.name}}
  - name: SPECRELEASE_RUNTIME_IMAGE
    value: {{ include "specrelease.image" (dict "image" .Values.runtime.image "chart" .Chart) }}
  - name: SPECRELEASE_AGENT_IMAGE
    value: {{ include "specrelease.agentImage" . }}
  - name: SPECRELEASE_WATCHED_NAMESPACES
    value: {{ toJson .Values.watchNamespaces | quote }}
  - name: SPECRELEASE_EVENT_DAYS
    value: {{ .Values.disableEvents.retentionDays | int | quote }}
  - name: SPECRELEASE_MOST_EVENTS
    value: {{ .Values.disableEvents.maxPerRelease | int | quote }}
  {{- /* `helm upgrade --reuse-values` leaves out values that the installed chart lacked. */}}
  - name: SPECRELEASE_LATCH_DAYS
    value: {{ dig "retentionDays" 365 (.Values.latches | default dict) | int | quote }}
  - name: SPECRELEASE_KEY_SECRET
    value: {{ (.Values.controlKey).secretName | default "" | quote }}
  - name: SPECRELEASE_WEBHOOK_EVENTS
    value: {{ dig "events" (list "Disabled" "AwaitingApproval") .Values.webhook | toJson | quote }}
  - name: SPECRELEASE_ADMISSION_POLICY
    value: {{ ne (toString (.Values.admissionPolicy).enabled) "false" | quote }}
  - name: SPECRELEASE_PROMETHEUS_URL
    value: {{ quote .Values.prometheus.url }}
  - name: SPECRELEASE_PROMETHEUS_TIMEOUT
    value: {{ .Values.prometheus.timeoutSeconds | int | quote }}
  - name: SPECRELEASE_PROMETHEUS_CONFINES
    value: {{ dig "confineToNamespace" true .Values.prometheus | quote }}
  {{- range $name, $secret := $secrets }}
  - name: SPECRELEASE_{{ upper $name | replace "-" "_" }}_FILE
    value: /run/specrelease/{{ $name }}/value
  {{- end }}
{{- with $secrets }}
volumeMounts:
  {{- range $name, $secret := . }}
  - {name: {{ $name }}, mountPath: /run/specrelease/{{ $name }}, readOnly: true}
  {{- end }}
{{- end }}
resources: {{ toJson .Values.operator.resources }}
securityContext:
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL]}
  readOnlyRootFilesystem: true
{{- end }}
