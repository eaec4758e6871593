apiVersion: workload.serving.volcano.sh/v1alpha1
kind: ModelServing
metadata:
  name: qwen
spec:
  replicas: 2
  schedulerName: yunikorn
  plugins:
    - name: yunikorn-gang
      config:
        queue: root.inference
  template:
    roles:
      - name: server
        entryTemplate:
          spec: &pod
            containers:
              - name: engine
                image: vllm/vllm-openai:v0.11.0
                args: [--model, Qwen/Qwen3-8B]
                resources:
                  limits: {nvidia.com/gpu: 8}
        workerReplicas: 1
        workerTemplate:
          spec: *pod
