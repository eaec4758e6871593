{{- if .Values.webhook -}}
apiVersion: v1
kind: Service
{{ include "kthena.metadata" (dict "name" "kthena-modelserving-webhook" "namespace" .Release.Namespace) }}
spec:
  selector: { {{- include "kthena.labels" . -}} }
  ports:
    - {name: webhook, port: 443, targetPort: webhook}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
{{ include "kthena.metadata" (dict "name" (print "kthena-modelserving-webhook" (include "kthena.suffix" .))) }}
webhooks:
  - name: kthena-modelserving.workload.serving.volcano.sh
    admissionReviewVersions: [v1]
    sideEffects: None
    failurePolicy: Ignore
    timeoutSeconds: 10
    clientConfig:
      service: {name: kthena-modelserving-webhook, namespace: {{ quote .Release.Namespace }}, path: /validate}
    rules:
      - apiGroups: [workload.serving.volcano.sh]
        apiVersions: [v1alpha1]
        resources: [modelservings]
        operations: [CREATE, UPDATE]
    {{- with .Values.watchNamespaces }}
    namespaceSelector:
      matchExpressions:
        - {key: kubernetes.io/metadata.name, operator: In, values: {{ toJson . }}}
    {{- end }}
{{- end }}
