# SGLang prefill and decode behind SGLang's own router, each autoscaled by its queue. See docs/sglang.md.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: sglang-router
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: sglang-router
rules:
  - {apiGroups: [""], resources: [pods], verbs: [get, list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: sglang-router
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: sglang-router}
subjects:
  - {kind: ServiceAccount, name: sglang-router}
---
apiVersion: gateway.networking.k8s.io/v1
kind: Gateway
metadata:
  name: inference
spec:
  gatewayClassName: traefik  # any class
  listeners:
    - {name: http, protocol: HTTP, port: 80}
---
apiVersion: workload.serving.volcano.sh/v1alpha1
kind: ModelServing
metadata:
  name: sglang
spec:
  replicas: 2
  schedulerName: volcano
  plugins:
    - name: gpu-shaping
      scope: {roles: [prefill, decode]}
      config: {count: auto}  # from --tp-size
    - name: start-order
      config:
        after: {router: [prefill, decode]}
    - name: gateway-route
      scope: {roles: [router]}
      config:
        gateways: [{name: inference}]
        pathPrefix: /sglang
    - name: autoscaler
      scope: {roles: [prefill]}
      config:
        maxReplicas: 4  # over both groups
        metrics:
          - type: Pods
            pods:
              metric: {name: sglang_queue}
              target: {type: AverageValue, averageValue: 4}
    - name: autoscaler
      scope: {roles: [decode]}
      config:
        maxReplicas: 12
        ratio: {role: prefill, min: 1, max: 4}
        metrics:
          - type: Pods
            pods:
              metric: {name: sglang_queue}
              target: {type: AverageValue, averageValue: 8}
        behavior:
          scaleDown: {stabilizationWindowSeconds: 900}
  template:
    roles:
      - name: router
        replicas: 1
        workerReplicas: 0
        entryTemplate:
          spec:
            serviceAccountName: sglang-router
            terminationGracePeriodSeconds: 200
            containers:
              - name: router
                image: lmsysorg/sgl-model-gateway:v0.3.2
                command: [python3, -m, sglang_router.launch_router]
                args:
                  - --port=8000
                  - --pd-disaggregation
                  - --service-discovery
                  - --service-discovery-namespace=$(NAMESPACE)
                  - --service-discovery-port=30000
                  - --prefill-selector
                  - modelserving.volcano.sh/group-name=$(GROUP)
                  - modelserving.volcano.sh/role=prefill
                  - modelserving.volcano.sh/entry=true
                  - --decode-selector
                  - modelserving.volcano.sh/group-name=$(GROUP)
                  - modelserving.volcano.sh/role=decode
                  - modelserving.volcano.sh/entry=true
                env:
                  - name: NAMESPACE
                    valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
                  - name: GROUP
                    valueFrom: {fieldRef: {fieldPath: "metadata.labels['modelserving.volcano.sh/group-name']"}}
                readinessProbe:
                  httpGet: {path: /readiness, port: 8000}
      - name: prefill
        replicas: 1
        workerReplicas: 0
        entryTemplate:
          metadata:
            annotations: {sglang.ai/bootstrap-port: "8998"}
          spec:
            terminationGracePeriodSeconds: 300
            containers:
              - &engine
                name: engine
                image: lmsysorg/sglang:v0.5.8
                command: [python3, -m, sglang.launch_server, --model-path=Qwen/Qwen3-8B, --host=0.0.0.0, --port=30000]
                args:
                  - --tp-size=1
                  - --enable-metrics
                  - --disaggregation-mode=prefill
                  - --disaggregation-bootstrap-port=8998
                ports:
                  - {name: http, containerPort: 30000}
                readinessProbe:
                  httpGet: {path: /health, port: 30000}
                  timeoutSeconds: 10
                lifecycle:
                  preStop:
                    sleep: {seconds: 60}  # the router lets go of a pod only once it is being deleted
                volumeMounts:
                  - {name: shm, mountPath: /dev/shm}
            volumes: &volumes
              - {name: shm, emptyDir: {medium: Memory}}
      - name: decode
        replicas: 1
        workerReplicas: 0
        entryTemplate:
          spec:
            terminationGracePeriodSeconds: 300
            containers:
              - <<: *engine
                args:
                  - --tp-size=1
                  - --enable-metrics
                  - --disaggregation-mode=decode
            volumes: *volumes
