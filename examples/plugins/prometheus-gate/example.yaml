apiVersion: workload.serving.volcano.sh/v1alpha1
kind: ModelServing
metadata:
  name: qwen
spec:
  replicas: 4
  plugins:
    - name: progressive-rollout
      config:
        stepPercent: 25
        pauseSeconds: 300
    - name: prometheus-gate
      config:
        # 95% of requests to the new revision see their first token within two seconds.
        query: >-
          histogram_quantile(0.95, sum by (le) (rate(
          vllm:time_to_first_token_seconds_bucket{namespace="$namespace", model_serving="$name", revision="$revision"}[2m])))
        max: 2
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
