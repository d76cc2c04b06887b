# EAGLE-3 on vLLM, four GPUs to a pod.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: model-cache
spec:
  # Shared, or each pod would download 141 GB.
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 300Gi}
---
apiVersion: specrelease.io/v1alpha1
kind: SpeculativeRelease
metadata:
  name: chat
spec:
  replicas: 8
  bundle:
    target: {model: meta-llama/Llama-3.3-70B-Instruct}
    proposer:
      method: eagle3
      model: yuhuili/EAGLE3-LLaMA3.3-Instruct-70B
      maxDepth: 3
      args: [--speculative-config.draft_tensor_parallel_size=1]
    runtime:
      engine: vllm
      topology: {tp: 4}
      maxContext: 32768
      args: [--kv-cache-dtype, fp8]
  canary:
    gate: {peakConcurrency: 24}
  template:
    spec:
      securityContext: {fsGroup: 65532}  # Leave it out on OpenShift.
      volumes:
        - name: models
          persistentVolumeClaim: {claimName: model-cache}
      containers:
        - name: runtime
          resources: {limits: {nvidia.com/gpu: 4}}
          env:
            - name: HF_TOKEN
              valueFrom: {secretKeyRef: {name: hub, key: token}}
            - {name: HF_HOME, value: /models}
          volumeMounts:
            - {name: models, mountPath: /models}
          # Two hours for the first download.
          startupProbe: {periodSeconds: 5, failureThreshold: 1440}
