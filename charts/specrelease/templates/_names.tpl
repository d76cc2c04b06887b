{{- define "specrelease.selector" -}}
app.kubernetes.io/name: specrelease
app.kubernetes.io/instance: {{ .Release.Name }}
{{- end }}

{{- define "specrelease.labels" -}}
{{ include "specrelease.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "specrelease.image" -}}
{{ printf "%s:%s" .image.repository (.image.tag | default .chart.AppVersion | toString) | quote }}
{{- end }}

{{/* Whoever names only a runtime image of their own may be able to pull no other. */}}
{{- define "specrelease.agentImage" -}}
{{- $image := .Values.runtime.image }}
{{- $own := (.Values.agent).image | default dict }}
{{- $registry := get (.Chart.Annotations | toJson | fromJson | default dict) "specrelease.io/registry" }}
{{- if $own.repository }}
{{- $image = $own }}
{{- else if and $registry (eq $image.repository (print $registry "/specrelease-runtime")) }}
{{- $version := $image.tag | toString | splitList "@" | first }}
{{- $image = dict "repository" (print $registry "/specrelease-agent") "tag" ($own.tag | default $version) }}
{{- end }}
{{- include "specrelease.image" (dict "image" $image "chart" .Chart) }}
{{- end }}
