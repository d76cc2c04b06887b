# The draft has GPT-2's tokenizer, and the target has SmolLM2's.
apiVersion: specrelease.io/v1alpha1
kind: SpeculativeRelease
metadata:
  name: chat
spec:
  bundle:
    target: {model: HuggingFaceTB/SmolLM2-135M-Instruct}
    proposer: {method: draft, model: distilbert/distilgpt2}
