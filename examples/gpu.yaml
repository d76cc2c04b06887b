# A gated model with a draft, on one GPU for each pod. docs/install.md builds the images.
#   kubectl create secret generic hub-token --from-literal=token="$HF_TOKEN"
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: model-cache
spec:
  # Shared, so that a rollback does not wait for a download.
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 100Gi}
---
apiVersion: specrelease.io/v1alpha1
kind: SpeculativeRelease
metadata:
  name: assistant
spec:
  replicas: 4
  bundle:
    target: {model: meta-llama/Llama-3.1-8B-Instruct}
    proposer: {method: draft, model: meta-llama/Llama-3.2-1B-Instruct, maxDepth: 4}
    runtime: {maxContext: 16384, maxBatch: 64}
  rollout:
    # With no spare GPU, a pod must stop before its replacement can start.
    maxSurge: 0
    maxUnavailable: 1
  service:
    servedModelNames: [llama]
  template:
    spec:
      securityContext: {fsGroup: 65532}  # Leave it out on OpenShift.
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      volumes:
        - name: models
          persistentVolumeClaim: {claimName: model-cache}
      containers:
        - name: runtime
          resources:
            requests: {cpu: "4", memory: 32Gi}
            limits: {nvidia.com/gpu: 1}
          env:
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: hub-token, key: token}
            - {name: HF_HOME, value: /models}
          volumeMounts:
            - {name: models, mountPath: /models}
          # An hour for the first download. The probe asks /health.
          startupProbe: {periodSeconds: 5, failureThreshold: 720}
