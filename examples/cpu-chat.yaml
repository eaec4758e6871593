# A small chat model behind a gateway, with no GPU. See docs/serving.md.
apiVersion: gateway.networking.k8s.io/v1
kind: Gateway
metadata:
  name: chat
spec:
  gatewayClassName: traefik  # any class that your cluster has
  listeners:
    - {name: http, protocol: HTTP, port: 80}
---
apiVersion: workload.serving.volcano.sh/v1alpha1
kind: ModelServing
metadata:
  name: smollm
spec:
  replicas: 2
  schedulerName: default-scheduler
  plugins:
    - name: gateway-route
      config:
        gateways: [{name: chat}]
        pathPrefix: /smollm
    - name: request-drain  # a pod is stopped only once its answers have ended
  template:
    roles:
      - name: server
        replicas: 1
        workerReplicas: 0
        entryTemplate:
          spec:
            containers:
              - name: engine
                image: ghcr.io/ggml-org/llama.cpp:server
                args:
                  - --hf-repo
                  - bartowski/SmolLM2-135M-Instruct-GGUF:Q8_0  # each pod downloads its 145 MB
                  - --alias
                  - smollm
                  - --host
                  - 0.0.0.0
                  - --port
                  - "8000"
                  - --ctx-size
                  - "1024"
                  - --threads
                  - "1"
                  - --parallel
                  - "1"
                  - --metrics  # for request-drain
                ports:
                  - containerPort: 8000
                readinessProbe:
                  httpGet: {path: /health, port: 8000}
                  periodSeconds: 2
                resources:
                  requests: {cpu: 250m, memory: 512Mi}
