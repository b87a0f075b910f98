# Gives each shard a name of its own, and clients one name to start from.
apiVersion: v1
kind: Service
metadata:
  name: replay  # The pods take this to be the StatefulSet's name too.
spec:
  clusterIP: None
  # Or a shard that is back would stay nameless until a probe, and then DNS caches, had caught up.
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: replay-server
  ports:
    - name: grpc
      port: 7531
    - name: metrics
      port: 9531
