# Training goes on with the other shards, so drains may take one at a time.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: replay
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: replay-server
