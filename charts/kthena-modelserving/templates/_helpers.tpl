{{/* Names are fixed: the controller looks for its Lease, Secret and webhook by them. */}}
{{- define "kthena.labels" -}}
app.kubernetes.io/name: kthena-modelserving
{{- end }}

{{/* Ends the names of cluster-scoped objects, which installs in several namespaces must not share. */}}
{{- define "kthena.suffix" -}}
{{ if ne .Release.Namespace "kthena-system" }}-{{ .Release.Namespace }}{{ end }}
{{- end }}

{{- define "kthena.metadata" -}}
metadata:
  name: {{ .name }}
  {{- with .namespace }}
  namespace: {{ quote . }}
  {{- end }}
  labels:
    {{- range $key, $value := omit (.labels | default dict) "app.kubernetes.io/name" }}
    {{ quote $key }}: {{ quote $value }}
    {{- end }}
    {{ include "kthena.labels" . }}
{{- end }}

{{/* A role and its binding: for the cluster, or for `namespace` when that is given. */}}
{{- define "kthena.granted" }}
{{- $kind := ternary "ClusterRole" "Role" (empty .namespace) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
{{ include "kthena.metadata" . }}
rules: {{- toYaml .rules | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
{{ include "kthena.metadata" . }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ .name }}}
subjects:
  - {kind: ServiceAccount, name: kthena-modelserving, namespace: {{ quote .home }}}
{{- end }}

{{- define "kthena.keptByName" -}}
- {apiGroups: [{{ quote .group }}], resources: [{{ .resource }}], verbs: [create]}
- {apiGroups: [{{ quote .group }}], resources: [{{ .resource }}], verbs: [get, update], resourceNames: [{{ .name }}]}
{{- end }}
