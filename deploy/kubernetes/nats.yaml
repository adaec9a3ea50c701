# One server. For a cluster, take NATS's own Helm chart and set jobs.replicas to 3.
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: nats}
spec:
  serviceName: nats
  selector: {matchLabels: {app: nats}}
  template:
    metadata: {labels: {app: nats}}
    spec:
      automountServiceAccountToken: false
      securityContext: {runAsUser: 10001, runAsNonRoot: true, fsGroup: 10001}
      containers:
        - name: nats
          image: nats:2.15.1-alpine
          command: [nats-server, --jetstream, --store_dir=/data, --http_port=8222]
          ports: [{name: client, containerPort: 4222}, {name: monitor, containerPort: 8222}]
          readinessProbe: {httpGet: {path: /healthz, port: monitor}}
          resources: {requests: {cpu: 250m, memory: 512Mi}}
          volumeMounts: [{name: data, mountPath: /data}]
  volumeClaimTemplates:
    - metadata: {name: data}
      spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 100Gi}}}
---
apiVersion: v1
kind: Service
metadata: {name: nats}
spec:
  selector: {app: nats}
  ports: [{name: client, port: 4222}, {name: monitor, port: 8222}]
---
# The server has no passwords, so only the pool may call it. KEDA reads the monitoring port.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: nats}
spec:
  podSelector: {matchLabels: {app: nats}}
  ingress:
    - from: [{podSelector: {matchExpressions: [{key: app, operator: In, values: [whisperq, whisperq-gateway]}]}}]
      ports: [{port: 4222}]
    - from: [{namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: keda}}}]
      ports: [{port: 8222}]
