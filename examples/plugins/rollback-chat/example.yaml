apiVersion: workload.serving.volcano.sh/v1alpha1
kind: ModelServing
metadata:
  name: qwen
spec:
  replicas: 2
  plugins:
    - name: progressive-rollout
    - name: rollback-chat
  template:
    roles:
      - name: server
        entryTemplate:
          spec:
            containers:
              - name: engine
                image: vllm/vllm-openai:v0.11.0
                args: [--model, Qwen/Qwen3-8B]
                resources:
                  limits: {nvidia.com/gpu: 1}
        workerReplicas: 0
