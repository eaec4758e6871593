apiVersion: workload.serving.volcano.sh/v1alpha1
kind: ModelServing
metadata:
  name: qwen
spec:
  replicas: 2
  plugins:
    - name: service-registry
      config: {port: 8000, settleSeconds: 10}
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
