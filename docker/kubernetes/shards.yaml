apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: replay
spec:
  serviceName: replay
  podManagementPolicy: Parallel  # No shard needs another in order to start.
  selector:
    matchLabels:
      app.kubernetes.io/name: replay-server
  template:
    metadata:
      labels:
        app.kubernetes.io/name: replay-server
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9531"
    spec:
      # Or a service named replay would set REPLAY_PORT, and replay-metrics REPLAY_METRICS_PORT.
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile:
          type: RuntimeDefault
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: replay-server
      containers:
        - name: shard
          image: replay-server
          # The pod replay-1 is shard 1, and its peers are replay-0, replay-1 and so on.
          command:
            - sh
            - -ec
            - |
              name=${POD_NAME%-*}
              peers=$(seq -s , -f "$name-%g.$name.$POD_NAMESPACE.svc:7531" 0 $((REPLICAS - 1)))
              exec replay-server serve --peers "$peers" --shard-index "${POD_NAME##*-}" "$@"
            - sh
          args:
            - --host=0.0.0.0
            - --metrics-port=9531
            - --config=/etc/replay/config/replay.toml
            - --token-file=/etc/replay/token/token
            - --data-dir=/data
          env:
            - name: REPLICAS
              value: set by kustomization.yaml
            - name: POD_NAME
              valueFrom:
                fieldRef:
                  fieldPath: metadata.name
            - name: POD_NAMESPACE
              valueFrom:
                fieldRef:
                  fieldPath: metadata.namespace
            # Without this secret, nobody can change the tables or take a checkpoint.
            - name: REPLAY_ADMIN_TOKEN
              valueFrom:
                secretKeyRef: {name: replay-admin-token, key: token, optional: true}
          ports:
            - name: grpc
              containerPort: 7531
            - name: metrics
              containerPort: 9531
          # A shard uses one core. Its tables stay within about 60% of the memory limit.
          resources:
            requests:
              cpu: "1"
              memory: 4Gi
            limits:
              memory: 4Gi
          # The port opens once the tables are restored, for which this allows half an hour.
          startupProbe:
            grpc:
              port: 7531
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 900
          readinessProbe:
            grpc:
              port: 7531
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            grpc:
              port: 7531
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: data
              mountPath: /data
            - name: config
              mountPath: /etc/replay/config
              readOnly: true
            - name: token
              mountPath: /etc/replay/token
              readOnly: true
      volumes:
        - name: config
          configMap:
            name: replay
        - name: token
          secret:
            secretName: replay-token
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests:
            storage: 10Gi  # Three times what the tables can hold, and some to spare.
