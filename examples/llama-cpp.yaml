# llama.cpp on one thread a pod, with a canary sized for a few minutes of steady load.
apiVersion: specrelease.io/v1alpha1
kind: SpeculativeRelease
metadata:
  name: chat
spec:
  bundle:
    target: {model: HuggingFaceTB/SmolLM2-135M-Instruct, quantization: q8_0}
    proposer: {method: ngram, maxDepth: 8}
    runtime:
      engine: llama.cpp
      maxBatch: 2
      maxContext: 1024
      args: [--threads, "1", --poll, "0"]
  canary:
    stages:
      - {name: full, exposure: 90}
    gate:
      # Sound only under closed-loop load. In production, keep the defaults.
      blockSeconds: 3
      blockDecodeTimes: 0
      tailQuantile: 0.5
      looks: [10, 20, 40]
      podSpreadPercent: 5  # In the sandbox, every pod is on one machine.
      peakConcurrency: 0.3
