# All that a release needs. The default stages are shadow, small (5%) and full (25%).
apiVersion: specrelease.io/v1alpha1
kind: SpeculativeRelease
metadata:
  name: chat
spec:
  replicas: 2
  bundle:
    target: {model: HuggingFaceTB/SmolLM2-360M-Instruct}
    proposer: {method: ngram, maxDepth: 5}
