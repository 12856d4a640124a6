# One model on one GPU, with probes and draining. This file has not been applied to a cluster.
# It needs the image of deploy/Dockerfile in your registry, and a key:
#   kubectl create secret generic warpline --from-literal=api-key="$(openssl rand -hex 16)"
apiVersion: apps/v1
kind: Deployment
metadata:
  name: warpline
spec:
  replicas: 1
  # An old pod goes before its successor starts, which may need its card. With one replica that is a gap in service;
  # with a spare GPU, maxSurge: 1 and maxUnavailable: 0 avoid it.
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  # As long as the old pod's grace period and the new one's startup probe allow.
  progressDeadlineSeconds: 1920
  selector:
    matchLabels: {app: warpline}
  template:
    metadata:
      labels: {app: warpline}
    spec:
      # The pause before SIGTERM, then --drain-timeout, and some to spare.
      terminationGracePeriodSeconds: 80
      securityContext: {runAsNonRoot: true, fsGroup: 1000}
      containers:
        - name: warpline
          image: registry.example.com/warpline:0.1.0
          args: [serve, HuggingFaceTB/SmolLM2-360M-Instruct, --host=0.0.0.0, --device=cuda, --drain-timeout=60]
          env:
            - {name: WARPLINE_LOG_FORMAT, value: json}
            - name: WARPLINE_API_KEY
              valueFrom:
                secretKeyRef: {name: warpline, key: api-key}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: warpline, key: hf-token, optional: true}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            # For --tp N, ask for N.
            limits: {nvidia.com/gpu: 1}
          # /health is 503 until the model is loaded. This allows half an hour for the download.
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            failureThreshold: 900
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 2
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 2
          lifecycle:
            # SIGTERM closes the port, so first let the Service stop sending new requests here.
            preStop:
              exec: {command: [sleep, "10"]}
          volumeMounts:
            - {name: cache, mountPath: /cache}
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        # With a persistent volume, a new pod need not download the model again.
        - {name: cache, emptyDir: {}}
        # Under --tp, NCCL may need more than a container's default 64 MiB.
        - {name: shared-memory, emptyDir: {medium: Memory, sizeLimit: 1Gi}}
---
apiVersion: v1
kind: Service
metadata:
  name: warpline
spec:
  selector: {app: warpline}
  ports:
    - {name: http, port: 8000, targetPort: http}
