apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata: {name: worker}
spec:
  scaleTargetRef: {name: worker}
  # Requests and streams need a worker, and the first one creates the job stream.
  minReplicaCount: 1
  maxReplicaCount: 10
  triggers:
    - type: nats-jetstream
      metadata:
        natsServerMonitoringEndpoint: nats.whisperq.svc.cluster.local:8222
        account: $G
        stream: whisperq-jobs
        consumer: workers
        # The unfinished jobs for each worker. Lower it if yours are long.
        lagThreshold: "50"
