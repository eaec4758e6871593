apiVersion: workload.serving.volcano.sh/v1alpha1
kind: ModelServing
metadata:
  name: llama
spec:
  replicas: 3
  plugins:
    - name: gpu-shaping
      config: {count: 2}
    - name: demo-pod-tweaks
      scope: {roles: [decode]}
      config:
        env: [{name: KV_ROLE, value: consumer}]
    - name: gateway-route
      config:
        gateways: [{name: inference}]
    - name: progressive-rollout
      config: {stepPercent: 34, pauseSeconds: 60}
  template:
    roles:
      - name: prefill
        entryTemplate: &engine
          spec:
            containers:
              - name: engine
                image: vllm/vllm-openai:v0.11.0
        workerReplicas: 0
      - name: decode
        entryTemplate: *engine
        workerReplicas: 1
        workerTemplate: *engine
---
apiVersion: gateway.networking.k8s.io/v1
kind: Gateway
metadata:
  name: inference
spec:
  gatewayClassName: example
  listeners: [{name: http, port: 80, protocol: HTTP}]
