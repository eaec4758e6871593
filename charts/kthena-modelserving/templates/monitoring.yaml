{{- /* `helm upgrade --reuse-values` from an older chart brings none of these values' defaults. */}}
{{- $monitor := .Values.podMonitor | default dict }}
{{- $alerts := .Values.prometheusRule | default dict }}
{{- if $monitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
{{ include "kthena.metadata" (dict "name" "kthena-modelserving" "namespace" .Release.Namespace "labels" $monitor.labels) }}
spec:
  selector:
    matchLabels: { {{- include "kthena.labels" . -}} }
  podMetricsEndpoints:
    - port: metrics
      interval: {{ $monitor.interval | default "30s" | quote }}
      {{- /* Or the controller's namespace would take the place of each ModelServing's. */}}
      honorLabels: true
{{- end }}
{{- if $alerts.enabled }}
{{- $job := $alerts.job | default (print .Release.Namespace "/kthena-modelserving") }}
{{- $file := .Files.Get "files/alerts.yaml" | replace "kthena-system/kthena-modelserving" $job | fromYaml }}
{{- $group := first $file.groups }}
{{- $disabled := $alerts.disabled | default list }}
{{- $unknown := $disabled }}
{{- $rules := list }}
{{- range $rule := $group.rules }}
{{- $unknown = without $unknown $rule.alert }}
{{- if hasKey $rule.labels "namespace" }}
{{- $_ := set $rule.labels "namespace" $.Release.Namespace }}
{{- end }}
{{- range $key, $value := $alerts.alertLabels }}
{{- $_ := set $rule.labels $key (toString $value) }}
{{- end }}
{{- if not (has $rule.alert $disabled) }}
{{- $rules = append $rules $rule }}
{{- end }}
{{- end }}
{{- if $unknown }}
{{- fail (print "prometheusRule.disabled: there is no alert " (join ", " $unknown)) }}
{{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
{{ include "kthena.metadata" (dict "name" "kthena-modelserving" "namespace" .Release.Namespace "labels" $alerts.labels) }}
spec:
  groups:
    - name: {{ $group.name }}
      rules: {{- toYaml $rules | nindent 8 }}
{{- end }}
