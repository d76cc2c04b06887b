{{- with (.Values.monitoring).dashboard }}
{{- if .enabled }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $.Release.Name }}-dashboard
  namespace: {{ $.Release.Namespace }}
  labels: {{ include "specrelease.labels" $ | fromYaml | merge (deepCopy .labels) | toJson }}
  annotations: {{ toJson .annotations }}
data:
  specrelease.json: {{ $.Files.Get "files/dashboard.json" | quote }}
{{- end }}
{{- end }}
