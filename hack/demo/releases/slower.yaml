# The draft is nearly three times the target's size, and fixed_k makes every round pay for it.
apiVersion: specrelease.io/v1alpha1
kind: SpeculativeRelease
metadata:
  name: chat
spec:
  bundle:
    target: {model: HuggingFaceTB/SmolLM2-135M-Instruct}
    proposer: {method: draft, model: HuggingFaceTB/SmolLM2-360M-Instruct, maxDepth: 3}
    controller: {policy: fixed_k}
    runtime: {maxBatch: 4}  # Certification fills the batch, which is slow with this draft.
  canary:
    stages:
      - {name: full, exposure: 90, weight: 50}
    gate: {blockSeconds: 1.5, blockDecodeTimes: 0, looks: [10, 20, 40, 80], alpha: 0.05, tailQuantile: 0.9}
