# Three ways to get weights to an engine and keep them. Apply the one that suits you. See docs/weights.md.

# From a hub, into the pod. The weights last as long as the pod, and so through an update of the image.
apiVersion: workload.serving.volcano.sh/v1alpha1
kind: ModelServing
metadata:
  name: from-hub
spec:
  replicas: 2
  plugins:
    - name: gpu-shaping
      config: {count: auto}
    - name: in-place-update
  template:
    roles:
      - name: server
        replicas: 1
        workerReplicas: 0
        entryTemplate:
          spec:
            containers:
              - name: engine
                image: vllm/vllm-openai:v0.11.0
                command: [vllm, serve, Qwen/Qwen3-8B]
                env:
                  - {name: HF_HOME, value: /weights}
                  - name: HF_TOKEN
                    valueFrom: {secretKeyRef: {name: hub, key: token, optional: true}}
                readinessProbe:
                  httpGet: {path: /health, port: 8000}
                volumeMounts:
                  - {name: weights, mountPath: /weights}
            volumes:
              - {name: weights, emptyDir: {}}
---
# From S3, into a claim for each pod. The weights outlive the pod.
apiVersion: workload.serving.volcano.sh/v1alpha1
kind: ModelServing
metadata:
  name: on-claims
spec:
  replicas: 2
  plugins:
    - name: gpu-shaping
      config: {count: auto}
    - name: volume-claims
      config:
        templates:
          - metadata: {name: weights}
            spec:
              accessModes: [ReadWriteOnce]
              resources: {requests: {storage: 50Gi}}
  template:
    roles:
      - name: server
        replicas: 1
        workerReplicas: 0
        entryTemplate:
          spec:
            initContainers:
              - name: fetch
                image: amazon/aws-cli:2.31.0
                command: [aws, s3, sync, "s3://my-models/qwen3-8b", /weights/qwen3-8b]
                envFrom:
                  - secretRef: {name: s3, optional: true}  # AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY
                volumeMounts:
                  - {name: weights, mountPath: /weights}
            containers:
              - name: engine
                image: vllm/vllm-openai:v0.11.0
                command: [vllm, serve, /weights/qwen3-8b, --served-model-name=qwen3-8b]
                readinessProbe:
                  httpGet: {path: /health, port: 8000}
                volumeMounts:
                  - {name: weights, mountPath: /weights, readOnly: true}
---
# From a hub, into a folder on the node. Every pod that lands there later finds the weights.
apiVersion: workload.serving.volcano.sh/v1alpha1
kind: ModelServing
metadata:
  name: node-cache
spec:
  replicas: 2
  plugins:
    - name: gpu-shaping
      config: {count: auto}
  template:
    roles:
      - name: server
        replicas: 1
        workerReplicas: 0
        entryTemplate:
          spec:
            containers:
              - name: engine
                image: vllm/vllm-openai:v0.11.0
                command: [vllm, serve, Qwen/Qwen3-8B]
                env:
                  - {name: HF_HOME, value: /weights}
                readinessProbe:
                  httpGet: {path: /health, port: 8000}
                volumeMounts:
                  - {name: weights, mountPath: /weights}
            volumes:
              - name: weights
                hostPath: {path: /mnt/models, type: DirectoryOrCreate}
