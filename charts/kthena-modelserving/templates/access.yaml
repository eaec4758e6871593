{{- $home := .Release.Namespace }}
{{- $suffix := include "kthena.suffix" . }}
{{- $cluster := .Values.rules.cluster }}
{{- $namespaced := .Values.rules.namespaced }}
{{- range .Values.translate }}
{{- $rules := get ($.Values.rules.translate | default dict) . }}
{{- if not $rules }}
{{- fail (print "translate: rules.translate has no plugin " .) }}
{{- end }}
{{- $namespaced = concat $namespaced $rules }}
{{- end }}
{{- $own := include "kthena.keptByName" (dict "group" "coordination.k8s.io" "resource" "leases" "name" "kthena-modelserving") | fromYamlArray }}
{{- if .Values.watchNamespaces }}
{{- $own = concat $own .Values.rules.own }}
{{- else }}
{{- $cluster = concat $cluster $namespaced }}
{{- end }}
{{- if .Values.webhook }}
{{- $own = concat $own (include "kthena.keptByName" (dict "group" "" "resource" "secrets" "name" "kthena-modelserving-webhook-certs") | fromYamlArray) }}
{{- $cluster = append $cluster (dict "apiGroups" (list "admissionregistration.k8s.io") "resources" (list "validatingwebhookconfigurations") "verbs" (list "get" "update") "resourceNames" (list (print "kthena-modelserving-webhook" $suffix))) }}
{{- end -}}
apiVersion: v1
kind: ServiceAccount
{{ include "kthena.metadata" (dict "name" "kthena-modelserving" "namespace" $home) }}
{{- include "kthena.granted" (dict "name" (print "kthena-modelserving" $suffix) "rules" $cluster "home" $home) }}
{{- include "kthena.granted" (dict "name" "kthena-modelserving-own" "namespace" $home "rules" $own "home" $home) }}
{{- range .Values.watchNamespaces }}
{{- include "kthena.granted" (dict "name" "kthena-modelserving" "namespace" . "rules" $namespaced "home" $home) }}
{{- end }}
