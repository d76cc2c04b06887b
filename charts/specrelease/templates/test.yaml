apiVersion: v1
kind: Pod
metadata:
  name: {{ .Release.Name }}-test
  namespace: {{ .Release.Namespace }}
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation
spec:
  {{- include "specrelease.pod" . | trim | nindent 2 }}
  restartPolicy: Never
  containers:
    - name: test
      command: [python, -m, specrelease_operator.selftest]
      {{- include "specrelease.container" . | trim | nindent 6 }}
