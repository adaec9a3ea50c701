apiVersion: apps/v1
kind: Deployment
metadata: {name: gateway}
spec:
  replicas: 2
  selector: {matchLabels: {app: whisperq-gateway}}
  template:
    metadata:
      labels: {app: whisperq-gateway}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8000"}
    spec:
      # shutdown.grace_s, and time for the last replies.
      terminationGracePeriodSeconds: 75
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, fsGroup: 10001, fsGroupChangePolicy: OnRootMismatch}
      containers:
        - name: gateway
          image: whisperq
          args: [gateway]
          env:
            - {name: WHISPERQ_NATS__URL, value: "nats://nats:4222"}
            - {name: WHISPERQ_GATEWAY__LISTEN, value: "0.0.0.0:8000"}
            - {name: WHISPERQ_GATEWAY__KEYS_FILE, value: /keys/keys.toml}
            # Above the idle time-out of the usual load balancers.
            - {name: WHISPERQ_GATEWAY__HEADER_TIMEOUT_S, value: "75"}
            - {name: WHISPERQ_LOG__FORMAT, value: json}
          ports: [{name: http, containerPort: 8000}]
          livenessProbe: {httpGet: {path: /healthz, port: http}, timeoutSeconds: 5, failureThreshold: 6}
          readinessProbe: {httpGet: {path: /readyz, port: http}, timeoutSeconds: 5, periodSeconds: 5}
          # The service stops sending requests before the gateway stops taking them.
          lifecycle: {preStop: {exec: {command: [sleep, "5"]}}}
          resources: {requests: {cpu: 250m, memory: 256Mi}, limits: {memory: 2Gi}}
          securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
          volumeMounts: [{name: keys, mountPath: /keys, readOnly: true}, {name: tmp, mountPath: /tmp}]
      volumes:
        - {name: keys, secret: {secretName: keys}}
        - {name: tmp, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata: {name: gateway}
spec:
  selector: {app: whisperq-gateway}
  ports: [{name: http, port: 8000}]
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: gateway}
spec:
  maxUnavailable: 1
  selector: {matchLabels: {app: whisperq-gateway}}
