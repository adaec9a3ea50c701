# The first worker downloads and converts the models under a lock, and the others find them here.
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: models}
spec: {accessModes: [ReadWriteMany], resources: {requests: {storage: 20Gi}}}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: worker}
# KEDA sets the number of replicas.
spec:
  selector: {matchLabels: {app: whisperq}}
  template:
    metadata:
      labels: {app: whisperq}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9090"}
    spec:
      # shutdown.grace_s, and time for the last replies.
      terminationGracePeriodSeconds: 75
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, fsGroup: 10001, fsGroupChangePolicy: OnRootMismatch}
      containers:
        - name: worker
          image: whisperq
          args: [serve]
          env:
            - {name: WHISPERQ_NATS__URL, value: "nats://nats:4222"}
            - {name: WHISPERQ_HTTP__LISTEN, value: "0.0.0.0:9090"}
            - {name: WHISPERQ_LOG__FORMAT, value: json}
          ports: [{name: http, containerPort: 9090}]
          # /healthz answers while the models are downloaded, so no start-up probe is needed.
          livenessProbe: {httpGet: {path: /healthz, port: http}, timeoutSeconds: 5, failureThreshold: 6}
          readinessProbe: {httpGet: {path: /readyz, port: http}, timeoutSeconds: 5}
          # The worker has a thread for each CPU of its limit.
          resources: {limits: {cpu: "4", memory: 6Gi}}
          securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
          volumeMounts: [{name: models, mountPath: /models}, {name: tmp, mountPath: /tmp}]
      volumes:
        - {name: models, persistentVolumeClaim: {claimName: models}}
        - {name: tmp, emptyDir: {}}
