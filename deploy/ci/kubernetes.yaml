# A Kubernetes job that installs through the mirror with no secret. Its image must contain offing.
apiVersion: batch/v1
kind: Job
metadata:
  name: build
spec:
  template:
    spec:
      restartPolicy: Never
      containers:
        - name: build
          image: registry.example.test/build
          command: [offing, exec, --, npm, install]
          env:
            - {name: OFFING_SERVER, value: "https://mirror.test"}
            - {name: OFFING_OIDC_TOKEN_FILE, value: /var/run/offing/token}
          volumeMounts:
            - {name: offing, mountPath: /var/run/offing, readOnly: true}
      volumes:
        - name: offing
          projected:
            sources:
              - serviceAccountToken: {path: token, audience: offing, expirationSeconds: 600}
