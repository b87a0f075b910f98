# Shards on Kubernetes. docs/running.md has the steps, of which the first is to make the tokens.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

# The number of shards. Stored data must be resharded for another number.
replicas:
  - name: replay
    count: 3

# Where you pushed the image of docker/Dockerfile.
images:
  - name: replay-server
    newName: registry.example.com/replay-server
    newTag: "0.1.0"

resources:
  - shards.yaml
  - service.yaml
  - disruption-budget.yaml

configMapGenerator:
  - name: replay
    files: [replay.toml]

# A pod can't ask how many there are, so the count is copied to it.
replacements:
  - source:
      kind: StatefulSet
      fieldPath: spec.replicas
    targets:
      - select:
          kind: StatefulSet
        fieldPaths:
          - spec.template.spec.containers.[name=shard].env.[name=REPLICAS].value
