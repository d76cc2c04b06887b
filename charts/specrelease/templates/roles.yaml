{{- /* For people. Bind them in a namespace, with a RoleBinding. */}}
{{- $roles := dict
  "view" (dict "into" (list "view" "edit" "admin") "releases" (list "get" "list" "watch"))
  "steer" (dict "into" (list) "releases" (list "get" "list" "watch" "patch"))
  "approve" (dict "into" (list "admin") "releases" (list "get" "list" "watch" "patch" "approve"))
  "edit" (dict "into" (list "edit" "admin") "releases" (list "get" "list" "watch" "patch" "create" "update" "delete" "deletecollection"))
}}
{{- range $name, $role := $roles }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $.Release.Name }}-{{ $name }}
  labels: {{- include "specrelease.labels" $ | nindent 4 }}
    {{- range $role.into }}
    rbac.authorization.k8s.io/aggregate-to-{{ . }}: "true"
    {{- end }}
rules:
  - apiGroups: [specrelease.io]
    resources: [speculativereleases]
    verbs: {{ toJson $role.releases }}
  - apiGroups: [specrelease.io]
    resources: [disableevents, logentries, latches, holds, clusterholds]
    verbs: [get, list, watch]
  {{- if has $name (list "steer" "approve") }}
  # Not for `edit`, so that no pipeline lifts what holds it. ClusterHolds need a ClusterRoleBinding.
  - apiGroups: [specrelease.io]
    resources: [holds, clusterholds]
    verbs: [create, update, patch, delete]
  - apiGroups: [""]
    resources: [pods/log]
    verbs: [get]
  {{- end }}
  {{- if eq $name "edit" }}
  - apiGroups: [specrelease.io]
    resources: [speculativereleases/scale]
    verbs: [get, update, patch]
  # To forget a latch once its release is deleted, and to restore one.
  - apiGroups: [specrelease.io]
    resources: [latches]
    verbs: [create, delete]
  {{- end }}
  # `kubectl specrelease status` and `history` read these.
  - apiGroups: [""]
    resources: [pods]
    verbs: [list]
  - apiGroups: [apps]
    resources: [controllerrevisions]
    verbs: [list]
{{- end }}
