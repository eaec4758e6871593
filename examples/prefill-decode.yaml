# Two groups, each with two prefill pods and one decode pod, behind a gateway: 8 GPUs. See docs/serving.md.
apiVersion: gateway.networking.k8s.io/v1
kind: Gateway
metadata:
  name: inference
spec:
  gatewayClassName: istio  # with ENABLE_GATEWAY_API_INFERENCE_EXTENSION; or any class that supports InferencePools
  listeners:
    - {name: http, protocol: HTTP, port: 80}
---
apiVersion: workload.serving.volcano.sh/v1alpha1
kind: ModelServing
metadata:
  name: qwen
spec:
  replicas: 2
  schedulerName: volcano
  plugins:
    - name: gpu-shaping
      config: {count: auto}  # from --tensor-parallel-size
    - name: gateway-route
      config:
        gateways: [{name: inference}]
        pathPrefix: /qwen
    - name: endpoint-picker
    - name: progressive-rollout
      config: {strategy: resourceUtil}  # an update needs no spare GPU
  template:
    restartGracePeriodSeconds: 60
    roles:
      - name: prefill
        replicas: 2
        workerReplicas: 0
        entryTemplate:
          spec:
            containers:
              - name: engine
                image: ghcr.io/llm-d/llm-d-cuda:v0.6.0
                command: [vllm, serve, Qwen/Qwen3-8B]
                args:
                  - --port=8000
                  - --tensor-parallel-size=1
                  - '--kv-transfer-config={"kv_connector": "NixlConnector", "kv_role": "kv_both"}'
                env:
                  - name: VLLM_NIXL_SIDE_CHANNEL_HOST
                    valueFrom: {fieldRef: {fieldPath: status.podIP}}
                  - {name: HF_HOME, value: /models}
                ports:
                  - containerPort: 8000
                readinessProbe:
                  httpGet: {path: /health, port: 8000}
                volumeMounts:
                  - {name: models, mountPath: /models}
                  - {name: shm, mountPath: /dev/shm}
            volumes:
              - {name: models, emptyDir: {}}
              - {name: shm, emptyDir: {medium: Memory}}
      - name: decode
        replicas: 1
        workerReplicas: 0
        entryTemplate:
          spec:
            terminationGracePeriodSeconds: 120
            containers:
              - name: engine
                image: ghcr.io/llm-d/llm-d-cuda:v0.6.0
                command: [vllm, serve, Qwen/Qwen3-8B]
                args:
                  - --port=8001  # 8000 is the routing sidecar's
                  - --tensor-parallel-size=2
                  - '--kv-transfer-config={"kv_connector": "NixlConnector", "kv_role": "kv_both"}'
                env:
                  - name: VLLM_NIXL_SIDE_CHANNEL_HOST
                    valueFrom: {fieldRef: {fieldPath: status.podIP}}
                  - {name: HF_HOME, value: /models}
                ports:
                  - containerPort: 8001
                readinessProbe:
                  httpGet: {path: /health, port: 8001}
                volumeMounts:
                  - {name: models, mountPath: /models}
                  - {name: shm, mountPath: /dev/shm}
            volumes:
              - {name: models, emptyDir: {}}
              - {name: shm, emptyDir: {medium: Memory}}
