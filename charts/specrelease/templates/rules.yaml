{{- with (.Values.monitoring).rules }}
{{- if .enabled }}
{{- /* Prometheus has templates of its own, so the file's placeholders are filled in as text. */}}
{{- $text := $.Files.Get "files/rules.yaml" }}
{{- range $name, $value := .slo }}
{{- $text = replace (printf "${%s}" $name) (toString $value) $text }}
{{- end }}
{{- $spec := fromYaml $text }}
{{- with $url := .runbookUrl }}
{{- range $rule := (last $spec.groups).rules }}
{{- $_ := set $rule.annotations "runbook_url" (printf "%s#%s" $url (lower $rule.alert)) }}
{{- end }}
{{- end }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ $.Release.Name }}
  namespace: {{ $.Release.Namespace }}
  labels: {{ include "specrelease.labels" $ | fromYaml | merge (deepCopy .labels) | toJson }}
spec: {{- toYaml $spec | nindent 2 }}
{{- end }}
{{- end }}
