apiVersion: apps/v1
kind: Deployment
{{ include "kthena.metadata" (dict "name" "kthena-modelserving" "namespace" .Release.Namespace) }}
spec:
  replicas: {{ .Values.replicas }}
  selector:
    matchLabels: { {{- include "kthena.labels" . -}} }
  template:
    metadata:
      labels: { {{- include "kthena.labels" . -}} }
    spec:
      serviceAccountName: kthena-modelserving
      securityContext:
        runAsNonRoot: true
        {{- with int64 .Values.runAsUser }}
        runAsUser: {{ . }}
        {{- end }}
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: { {{- include "kthena.labels" . -}} }
      {{- range $field := list "imagePullSecrets" "nodeSelector" "tolerations" "priorityClassName" }}
      {{- with index $.Values $field }}
      {{ $field }}: {{ toJson . }}
      {{- end }}
      {{- end }}
      containers:
        - name: controller
          image: {{ quote .Values.image }}
          args:
            - run
            - --leader-elect
            - --bind-address=*
            - --metrics-port=8080
            - --log-format=json
            {{- if .Values.webhook }}
            - --enable-webhook
            {{- end }}
            {{- range .Values.watchNamespaces }}
            - --namespace={{ . }}
            {{- end }}
            {{- with .Values.pluginSettingsFile }}
            - {{ printf "--plugin-settings=/etc/kthena/%s" . | quote }}
            {{- end }}
            {{- range .Values.translate }}
            - --translate={{ . }}
            {{- end }}
            {{- range .Values.arguments }}
            - {{ quote . }}
            {{- end }}
          ports:
            - {name: metrics, containerPort: 8080}
            {{- if .Values.webhook }}
            - {name: webhook, containerPort: 8443}
            {{- end }}
          livenessProbe: {httpGet: {path: /healthz, port: metrics}, timeoutSeconds: 5, failureThreshold: 6}
          readinessProbe: {httpGet: {path: /readyz, port: metrics}, timeoutSeconds: 5, periodSeconds: 5}
          resources: {{ toJson .Values.resources }}
          securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            {{- if .Values.pluginSettingsFile }}
            - {name: settings, mountPath: /etc/kthena, readOnly: true}
            {{- end }}
      volumes:
        - {name: tmp, emptyDir: {medium: Memory, sizeLimit: 16Mi}}
        {{- if .Values.pluginSettingsFile }}
        - {name: settings, secret: {secretName: kthena-modelserving-plugin-settings}}
        {{- end }}
