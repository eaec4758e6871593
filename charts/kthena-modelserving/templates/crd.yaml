{{- $crds := .Values.pluginCrds | default list }}
{{- if .Values.crd }}
{{- $crds = prepend $crds (.Files.Get "files/crd.yaml" | fromYaml) }}
{{- end }}
{{- range $crd := deepCopy $crds }}
{{- /* Deleting a CRD would delete its objects, and with a ModelServing its pods, so an uninstall leaves them. */}}
{{- $_ := set $crd.metadata "annotations" (merge (dict "helm.sh/resource-policy" "keep") ($crd.metadata.annotations | default dict)) }}
---
{{ toYaml $crd }}
{{- end }}
