# The draft is nearly three times the target's size.
apiVersion: specrelease.io/v1alpha1
kind: SpeculativeRelease
metadata:
  name: chat
spec:
  bundle:
    target: {model: HuggingFaceTB/SmolLM2-135M-Instruct, dtype: float32}
    proposer: {method: draft, model: HuggingFaceTB/SmolLM2-360M-Instruct, maxDepth: 3}
    runtime:
      engine: vllm
      image: vllm/vllm-openai-cpu:v0.33.0
      maxBatch: 4
      maxContext: 1024
      args: [--enforce-eager, --kv-cache-memory-bytes, 400M]
  template:
    spec:
      containers:
        - name: runtime
          env: [{name: OMP_NUM_THREADS, value: "1"}]
  canary:
    stages:
      - {name: full, exposure: 90, weight: 50, durationSeconds: 0}
    gate:
      # Sound only under closed-loop load. In production, keep the defaults.
      blockSeconds: 3
      blockDecodeTimes: 0
      tailQuantile: 0.5
      looks: [10, 20, 40]
      peakConcurrency: 1
