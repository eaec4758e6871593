apiVersion: workload.serving.volcano.sh/v1alpha1
kind: ModelServing
metadata:
  name: qwen
spec:
  replicas: 4
  plugins:
    - name: free-nodes-first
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
                  limits: {nvidia.com/gpu: 2}
        workerReplicas: 0
