# docs/deployment.md says what to prepare. No cluster has run these files.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: whisperq
resources: [nats.yaml, worker.yaml, gateway.yaml, scaling.yaml]
images:
  # Your registry's copy of the image that the Dockerfile builds.
  - {name: whisperq, newName: registry.example.com/whisperq, newTag: 0.1.0}
