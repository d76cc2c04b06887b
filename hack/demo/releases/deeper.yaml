# Another good bundle. With fixed_k it speculates in every round, until it is told to stop.
apiVersion: specrelease.io/v1alpha1
kind: SpeculativeRelease
metadata:
  name: chat
spec:
  bundle:
    target: {model: HuggingFaceTB/SmolLM2-135M-Instruct}
    proposer: {method: ngram, maxDepth: 6}
    controller: {policy: fixed_k}
