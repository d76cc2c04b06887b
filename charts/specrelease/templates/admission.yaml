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
# The operator believes the names in a release's annotations, and an approval, because of this.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ .Release.Name }}-names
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
    - {name: user, expression: request.userInfo.username}
    - {name: notes, expression: "object.metadata.?annotations.orValue({})"}
    - name: written
      expression: >-
        ['applied-by', 'signed', 'approve'].filter(it, ('specrelease.io/' + it) in variables.notes
          && (oldObject == null || variables.notes['specrelease.io/' + it]
            != oldObject.metadata.?annotations[?('specrelease.io/' + it)].orValue('')))
    - name: edits
      expression: >-
        oldObject == null
        || [object.spec, oldObject.spec].exists(spec, dyn(spec).exists(key,
          !(key in ['maxState', 'canary', 'replicas']) && dyn(object.spec)[?key] != dyn(oldObject.spec)[?key]))
        || [object.spec.canary, oldObject.spec.canary].exists(canary, dyn(canary).exists(key,
          key != 'paused' && dyn(object.spec.canary)[?key] != dyn(oldObject.spec.canary)[?key]))
    # A backup is restored with the names in it, by someone who could act under them anyway.
    - name: restores
      expression: oldObject == null && authorizer.group('').resource('users').check('impersonate').allowed()
    - {name: signed, expression: "variables.notes[?'specrelease.io/signed'].orValue('')"}
  validations:
    - expression: >-
        !('applied-by' in variables.written || variables.edits)
        || variables.notes[?'specrelease.io/applied-by'].orValue(variables.user) == variables.user
        || variables.restores
      reason: Forbidden
      messageExpression: >-
        'set the annotation specrelease.io/applied-by to your own name, ' + variables.user + ', or remove it'
    - expression: >-
        !('signed' in variables.written)
        || (variables.signed.contains(' ') && variables.signed.split(' ', 2)[1] == variables.user)
        || variables.restores
      reason: Forbidden
      messageExpression: >-
        'specrelease.io/signed must be the command, a space and your own name, ' + variables.user
    - expression: >-
        !('approve' in variables.written)
        || authorizer.group('specrelease.io').resource('speculativereleases').namespace(request.namespace)
          .name(object.metadata.name).check('approve').allowed()
      reason: Forbidden
      message: an approval needs the right to `approve` releases
    - expression: >-
        !('approve' in variables.written) || (!variables.edits
          && variables.signed == 'approve=' + variables.notes['specrelease.io/approve'] + ' ' + variables.user)
      reason: Forbidden
      messageExpression: >-
        'an approval must come by itself, with specrelease.io/signed="approve=RELEASE_ID ' + variables.user + '"'
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ .Release.Name }}-holds
  labels: {{- include "specrelease.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [specrelease.io]
        apiVersions: ["*"]
        resources: [holds, clusterholds]
        operations: [CREATE, UPDATE, DELETE]
  variables:
    - {name: user, expression: request.userInfo.username}
    - {name: new, expression: "object == null ? dyn({}) : dyn(object.spec)"}
    - {name: old, expression: "oldObject == null ? dyn({}) : dyn(oldObject.spec)"}
    - name: changed
      expression: >-
        variables.new.filter(key, variables.new[?key] != variables.old[?key])
        + variables.old.filter(key, !(key in variables.new))
    - name: restores
      expression: oldObject == null && authorizer.group('').resource('users').check('impersonate').allowed()
  validations:
    - expression: >-
        ((variables.changed.all(key, key == 'lifted') || variables.new.?by.orValue(variables.user) == variables.user)
          && (!('lifted' in variables.changed) || variables.new.?lifted.?by.orValue(variables.user) == variables.user))
        || variables.restores
      reason: Forbidden
      messageExpression: >-
        'set `by` to your own name, ' + variables.user + ', or remove it'
    - expression: object == null || !('lifted' in variables.old) || size(variables.changed) == 0
      reason: Forbidden
      message: a hold that was lifted cannot be changed; make a new one
    - expression: >-
        variables.old.?type.orValue('') != 'Approval' || size(variables.changed) == 0
        || (namespaceObject != null && namespaceObject.status.phase == 'Terminating')
        || authorizer.group('specrelease.io').resource('speculativereleases')
          .namespace(oldObject.metadata.?namespace.orValue('')).check('approve').allowed()
      reason: Forbidden
      message: changing or deleting a hold of type Approval needs the right to `approve` releases
{{- range list "spec" "names" "holds" }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $.Release.Name }}-{{ . }}
  labels: {{- include "specrelease.labels" $ | nindent 4 }}
spec:
  policyName: {{ $.Release.Name }}-{{ . }}
  validationActions: [Deny]
{{- end }}
{{- end }}
