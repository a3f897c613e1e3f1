# Restricts the egress of every pod in the namespace to the mirror and the cluster's DNS.
# It requires a network plugin that enforces NetworkPolicy. Policies are additive: another policy can allow more egress.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: only-offing
spec:
  podSelector: {}
  policyTypes: [Egress]
  egress:
    - to:
        - namespaceSelector:
            matchLabels:
              kubernetes.io/metadata.name: offing
          podSelector:
            matchLabels:
              app.kubernetes.io/name: offing
      ports:
        - {protocol: TCP, port: 7447}
    - to:
        - namespaceSelector:
            matchLabels:
              kubernetes.io/metadata.name: kube-system
          podSelector:
            matchLabels:
              k8s-app: kube-dns
      ports:
        - {protocol: UDP, port: 53}
        - {protocol: TCP, port: 53}
