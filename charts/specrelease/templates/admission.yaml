{{- if ne (toString (.Values.admissionPolicy).enabled) "false" }}
# A release's pods can mount any Secret of their namespace. So whoever writes its spec must be able
# to make such pods anyway, and the right to patch a release is only the right to steer it.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ .Release.Name }}-spec
  labels: {{- include "specrelease.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [specrelease.io]
        apiVersions: ["*"]
        resources: [speculativereleases]
        operations: [CREATE, UPDATE]
  variables:
    - name: onlySteers
      expression: >-
        oldObject != null
        && [object.spec, oldObject.spec].all(spec, dyn(spec).all(key, key in ['maxState', 'canary']
          || dyn(object.spec)[?key] == dyn(oldObject.spec)[?key]))
        && [object.spec.canary, oldObject.spec.canary].all(canary, dyn(canary).all(key, key == 'paused'
          || dyn(object.spec.canary)[?key] == dyn(oldObject.spec.canary)[?key]))
        && object.metadata.?ownerReferences.orValue([]).all(owner,
          owner in oldObject.metadata.?ownerReferences.orValue([]))
  validations:
    - expression: >-
        variables.onlySteers
        || authorizer.group('apps').resource('deployments').namespace(request.namespace).check('create').allowed()
      reason: Forbidden
      message: >-
        writing a release needs the right to create Deployments in its namespace; without it you can
        set annotations, spec.maxState and spec.canary.paused
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ .Release.Name }}-spec
  labels: {{- include "specrelease.labels" . | nindent 4 }}
spec:
  policyName: {{ .Release.Name }}-spec
  validationActions: [Deny]
{{- end }}
