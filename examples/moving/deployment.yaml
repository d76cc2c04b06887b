# A plain vLLM service with two adapters, for `specrelease import`.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: llm
spec:
  replicas: 4
  selector:
    matchLabels: {app: llm}
  template:
    metadata:
      labels: {app: llm}
    spec:
      securityContext: {runAsNonRoot: true, runAsUser: 1000}
      containers:
        - name: vllm
          image: vllm/vllm-openai:v0.35.0
          command: [/bin/sh, -c]
          args:
            - >-
              vllm serve /models/base --served-model-name assistant --port 8080
              --max-num-seqs 32 --max-model-len 4k --enable-lora --max-loras 2
              --lora-modules sql=/models/sql support=/models/support
          ports: [{containerPort: 8080}]
          resources: {limits: {nvidia.com/gpu: 1}}
          readinessProbe: {httpGet: {path: /health, port: 8080}, periodSeconds: 2}
          volumeMounts: [{name: models, mountPath: /models}]
      volumes:
        - name: models
          persistentVolumeClaim: {claimName: models}
---
apiVersion: v1
kind: Service
metadata:
  name: llm
spec:
  selector: {app: llm}
  ports: [{port: 80, targetPort: 8080}]
