apiVersion: v1
kind: ServiceAccount
metadata:
  name: offing
automountServiceAccountToken: false
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: offing
  labels:
    app.kubernetes.io/name: offing
spec:
  # The autoscaler sets the number of replicas.
  selector:
    matchLabels:
      app.kubernetes.io/name: offing
  strategy:
    rollingUpdate:
      maxUnavailable: 0
      maxSurge: 1
  template:
    metadata:
      labels:
        app.kubernetes.io/name: offing
    spec:
      serviceAccountName: offing
      # Service links for the Service "offing" would inject OFFING_* variables, which Offing reads as configuration.
      enableServiceLinks: false
      # Covers limits.stop_delay, up to 30 s to drain requests, and up to 30 s to flush the store.
      terminationGracePeriodSeconds: 80
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        seccompProfile:
          type: RuntimeDefault
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: offing
      containers:
        - name: offing
          image: offing
          args: [serve, --config, /etc/offing/offing.toml]
          env:
            - name: OFFING_ADMIN_TOKEN # Without it, a replica would write the initial admin token to an ephemeral volume.
              valueFrom:
                secretKeyRef: {name: offing, key: OFFING_ADMIN_TOKEN}
            - name: GOMEMLIMIT
              value: 1536MiB
          envFrom:
            - secretRef: {name: offing}
          ports:
            - name: http
              containerPort: 7447
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          # A replica stays ready during an outage of an upstream, OSV or the store, and serves cached data.
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 3
            timeoutSeconds: 3
          resources:
            requests: {cpu: "1", memory: 1Gi, ephemeral-storage: 24Gi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: config, mountPath: /etc/offing, readOnly: true}
            - {name: data, mountPath: /data}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: config
          configMap: {name: offing}
        - name: data
          emptyDir: {sizeLimit: 30Gi}
        - name: tmp
          emptyDir: {sizeLimit: 4Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: offing
  labels:
    app.kubernetes.io/name: offing
spec:
  selector:
    app.kubernetes.io/name: offing
  ports:
    - name: http
      port: 7447
      targetPort: http
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: offing
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: offing}
  minReplicas: 2
  maxReplicas: 10
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: 70}
  behavior:
    scaleDown:
      stabilizationWindowSeconds: 1800 # Removing a replica discards its cache.
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: offing
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: offing
