# A small model on CPU, with a canary sized to finish in about a minute under steady load.
apiVersion: specrelease.io/v1alpha1
kind: SpeculativeRelease
metadata:
  name: chat
spec:
  bundle:
    target: {model: HuggingFaceTB/SmolLM2-135M-Instruct}
    proposer: {method: ngram, maxDepth: 5}
  canary:
    stages:
      - {name: shadow, exposure: 0}
      - {name: small, exposure: 40, weight: 50, durationSeconds: 0}
      - {name: full, exposure: 90, weight: 50}
    gate:
      # For a quick demo. In production, keep the defaults.
      blockSeconds: 1.5
      blockDecodeTimes: 0
      looks: [10, 20, 40, 80]
      alpha: 0.05
      tailQuantile: 0.9
      shadowProposals: 50
      # The demo has two clients.
      peakConcurrency: 2
