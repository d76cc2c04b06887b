apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "specrelease.labels" . | nindent 4 }}
spec:
  replicas: {{ .Values.operator.replicas }}
  selector:
    matchLabels: {{- include "specrelease.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "specrelease.labels" . | nindent 8 }}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8080"}
    spec:
      {{- include "specrelease.pod" . | trim | nindent 6 }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "specrelease.selector" . | nindent 14 }}
      containers:
        - name: operator
          command: [python, -m, specrelease_operator.main]
          {{- include "specrelease.container" . | trim | nindent 10 }}
          ports:
            - {name: health, containerPort: 8080}
          startupProbe:
            httpGet: {path: /health, port: health}
            periodSeconds: 1
            failureThreshold: 600
          livenessProbe:
            httpGet: {path: /health, port: health}
            # Patient with a busy node, since the Lease is what replaces a leader that hangs.
            timeoutSeconds: 10
            failureThreshold: 6
{{- if gt (int .Values.operator.replicas) 1 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ .Release.Name }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "specrelease.labels" . | nindent 4 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "specrelease.selector" . | nindent 6 }}
{{- end }}
{{- if .Values.operator.networkPolicy }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ .Release.Name }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "specrelease.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "specrelease.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: health}]
{{- end }}
