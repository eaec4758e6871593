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
