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
